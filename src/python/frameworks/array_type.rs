//! What is known of the objects of one Python type.

use pyo3::prelude::*;

use super::Framework;
use crate::handover::Imported;
use crate::python::object::WriteNotice;
use crate::python::protocols::exchange::ExchangeApi;
use crate::python::protocols::{Options, dlpack};
use crate::{DType, Device};

/// It holds no stream and no object, so each question is put to the framework anew.
#[derive(Clone, Copy, Default)]
pub(crate) struct ArrayType {
    pub framework: Option<&'static dyn Framework>,
    /// That framework, if it can be given tensors.
    pub target: Option<&'static dyn Framework>,
    /// `None` if it is left to the protocols.
    pub route: Option<&'static Route>,
    /// The type's C exchange API, and the package that offers it.
    pub exchange: Option<(ExchangeApi, &'static str)>,
    /// Whether a subclass has put a `__dlpack__` of its own in front of the exchange API.
    pub hides_exchange: bool,
    /// Whether a subclass of the framework's class has any way of its own to export.
    pub is_customised: bool,
    /// That of its framework.
    pub write_notice: Option<WriteNotice>,
    pub masks: Masks,
    pub habit: Habit,
}

/// How instances of a class, and of its subclasses, are imported.
pub(crate) enum Route {
    /// By [`Framework::import`].
    Framework,
    /// Likewise, though they are numbers and not arrays.
    Scalar,
    /// Through NumPy's C API, unless a subclass exports in its own way.
    NumPy,
    /// By importing what a registered function gives in their place.
    Registered,
    /// Like any object that has `__array__`, once this `Tables` has been asked about missing values.
    Table(Py<PyAny>),
    Refused {
        what: &'static str,
        remedy: &'static str,
        /// Whether it is a plain array to its own framework, as a traced value is.
        is_opaque: bool,
    },
}

impl Route {
    pub(super) const fn refused(what: &'static str, remedy: &'static str) -> Self {
        Self::Refused { what, remedy, is_opaque: false }
    }

    pub(super) const fn opaque(what: &'static str, remedy: &'static str) -> Self {
        Self::Refused { what, remedy, is_opaque: true }
    }
}

/// Where a type's objects may mark values as missing, in a way that their exports leave out.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Masks {
    /// Its framework is known, or it has no attributes.
    #[default]
    Nowhere,
    InInstance,
    /// Also through the class, or through its `__getattr__`.
    Anywhere,
}

/// Where a type's `__dlpack__` has had its memory so far.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Habit {
    #[default]
    Unknown,
    AlwaysOnCpu,
    SometimesElsewhere,
}

impl ArrayType {
    /// The exchange API, if it is the way to import this type.
    #[inline]
    pub(crate) fn exporter(&self) -> Option<ExchangeApi> {
        self.exchange.filter(|_| !self.hides_exchange).map(|(api, _)| api)
    }

    /// The exchange API, if it is another library's.
    #[inline]
    pub(crate) fn allocator(&self) -> Option<ExchangeApi> {
        self.exchange.filter(|&(_, package)| package != "dlbridge").map(|(api, _)| api)
    }

    /// Whether its framework, if that is known, has such elements.
    #[inline]
    pub(crate) fn holds(&self, dtype: DType) -> bool {
        let held = self.framework.and_then(|framework| framework.target().dtypes.as_deref());
        held.is_none_or(|held| held.contains(&dtype))
    }

    /// Imports `object` through its type's C exchange API if it can, and otherwise by `__dlpack__`.
    #[inline]
    pub(crate) fn import_by_dlpack(
        &self,
        object: &Bound<'_, PyAny>,
        options: Options,
    ) -> PyResult<Imported> {
        if let Some(api) = self.exporter()
            && let Some(imported) = api.ordered(object.py(), api.take_from(object)?)?
        {
            return Ok(imported);
        }
        // An unknown producer's capsule may not hold the memory that the producer wraps.
        let holds_producer = options.holds_producer || self.framework.is_none();
        let expects_cpu = self.habit == Habit::AlwaysOnCpu;
        let imported = dlpack::take(object, Options { holds_producer, expects_cpu, ..options })?;
        let is_on_cpu = imported.tensor.device() == Device::CPU;
        let habit = if is_on_cpu { Habit::AlwaysOnCpu } else { Habit::SometimesElsewhere };
        if habit > self.habit {
            Self::note_habit(object, habit);
        }
        Ok(imported)
    }

    /// Where `object` lives, if that can be told.
    pub(crate) fn device_of(&self, object: &Bound<'_, PyAny>) -> PyResult<Option<Device>> {
        if let Some(framework) = self.framework {
            return framework.device_of(object);
        }
        match (dlpack::device_of(object)?, self.exchange) {
            (None, Some((api, _))) => Ok(Some(api.take_from(object)?.tensor.device())),
            (device, _) => Ok(device),
        }
    }

    /// Tells the framework that the elements of `object` are written, so that its autograd notices.
    #[inline]
    pub(crate) fn note_write(&self, object: &Bound<'_, PyAny>) -> PyResult<()> {
        self.write_notice.map_or(Ok(()), |notice| notice(object))
    }
}
