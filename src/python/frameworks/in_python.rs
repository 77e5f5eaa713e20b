//! Frameworks that a Python class describes. `dlbridge.frameworks.Framework` documents its members.

use std::borrow::Cow;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::streams::note_block;
use super::{ArrayType, Export, Framework, Ordering, Route, immutable, require_dtype_on};
use crate::cuda::Stream;
use crate::handover::{Imported, Sharing, Writes};
use crate::py_once::intern;
use crate::python::object::PyTensor;
use crate::python::owner::{self, Held};
use crate::python::protocols::{Options, arrow, buffer, capsule, dlpack, interface};
use crate::python::values::arguments::{self, Argument};
use crate::python::values::dtype::PyDType;
use crate::python::values::errors::raise;
use crate::python::values::{devices, streams};
use crate::storage::Alignment;
use crate::{DType, Decision, Device, Request, Strides, Target, Tensor};

/// Makes what `receive` is given.
type Package = for<'py> fn(Python<'py>, Tensor) -> PyResult<Bound<'py, PyAny>>;

pub(crate) struct InPython {
    object: Py<PyAny>,
    target: Target,
    is_target: bool,
    pub(super) nicknames: Vec<&'static str>,
    fallback: Option<Target>,
    routes: Vec<(&'static str, Route)>,
    package: Package,
    /// Why it always makes a copy of its own, if it does.
    copies: Option<&'static str>,
    /// These spare a call to a method that the class has merely inherited.
    has_admits: bool,
    has_streams: bool,
    has_default_device: bool,
    releases_early: bool,
}

/// The value that the attribute `name` of `object` chooses by its word.
fn one_of<T: Copy>(object: &Bound<'_, PyAny>, name: &str, choices: &[(&str, T)]) -> PyResult<T> {
    let word: String = object.getattr(name)?.extract()?;
    let found = choices.iter().find(|(known, _)| *known == word);
    found.map(|&(_, value)| value).ok_or_else(|| {
        let known: Vec<_> = choices.iter().map(|(known, _)| format!("{known:?}")).collect();
        raise::<PyValueError>(format!(
            "{name}={word:?} is unknown; use one of {}",
            known.join(", ")
        ))
    })
}

fn each_of<T: Clone>(
    list: Bound<'_, PyAny>,
    parse: impl Fn(&Bound<'_, PyAny>) -> PyResult<T>,
) -> PyResult<Option<Cow<'static, [T]>>> {
    let items: Option<Vec<Bound<'_, PyAny>>> = list.extract()?;
    items.map(|items| items.iter().map(parse).collect()).transpose()
}

fn parse_target(name: &str, target: Bound<'_, PyAny>) -> PyResult<Option<Target>> {
    const STRIDES: &[(&str, Strides)] = &[
        ("any", Strides::Any),
        ("non-negative", Strides::NonNegative),
        ("dense", Strides::Dense),
        ("contiguous", Strides::Contiguous),
    ];
    const WRITES: &[(&str, Writes)] = &[
        ("never", Writes::Never),
        ("assumes none", Writes::AssumesNone),
        ("unless overlapping", Writes::UnlessOverlapping),
        ("anything", Writes::Anything),
        ("asynchronously", Writes::Asynchronously),
    ];
    if target.is_none() {
        return Ok(None);
    }
    let alignment = arguments::integer(&target.getattr("alignment")?)?.max(0) as usize;
    let (least, most) = target.getattr("ranks")?.extract()?;
    Ok(Some(Target {
        name: name.to_string().into(),
        strides: one_of(&target, "strides", STRIDES)?,
        alignment: Some(Alignment::new(alignment)?.bytes()),
        writes: one_of(&target, "writes", WRITES)?,
        dtypes: each_of(target.getattr("dtypes")?, arguments::dtype)?,
        devices: each_of(target.getattr("devices")?, |device| {
            Ok(devices::Named::as_written(device)?.device.kind())
        })?,
        ranks: least..=most,
    }))
}

/// Only built-in frameworks have such texts, and they are loaded once.
fn for_good(text: &Bound<'_, PyAny>) -> PyResult<&'static str> {
    Ok(text.extract::<String>()?.leak())
}

fn texts_in(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Vec<&'static str>> {
    object.getattr(name)?.try_iter()?.map(|text| for_good(&text?)).collect()
}

fn parse_routes(object: &Bound<'_, PyAny>) -> PyResult<Vec<(&'static str, Route)>> {
    let arrays = texts_in(object, "arrays")?.into_iter().map(|class| (class, Route::Framework));
    let table = |class| (class, Route::Table(object.clone().unbind()));
    let mut routes: Vec<_> =
        arrays.chain(texts_in(object, "tables")?.into_iter().map(table)).collect();
    for (class, refused) in object.getattr("refused")?.cast_into::<PyDict>()? {
        let (what, remedy) = (refused.getattr("what")?, refused.getattr("remedy")?);
        let (what, remedy) = (for_good(&what)?, for_good(&remedy)?);
        let is_opaque = refused.getattr("is_opaque")?.extract()?;
        routes.push((for_good(&class)?, Route::Refused { what, remedy, is_opaque }));
    }
    Ok(routes)
}

impl InPython {
    pub(crate) fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        const PACKAGES: &[(&str, Package)] = &[
            ("object", PyTensor::for_framework),
            ("capsule", capsule::versioned),
            ("legacy capsule", capsule::legacy),
            ("early capsule", capsule::early),
        ];
        let name: String = object.getattr("name")?.extract()?;
        let (target, copies) =
            (parse_target(&name, object.getattr("target")?)?, object.getattr("copies")?);
        Ok(Self {
            object: object.clone().unbind(),
            is_target: target.is_some(),
            nicknames: texts_in(object, "nicknames")?,
            fallback: parse_target(&name, object.getattr("fallback")?)?,
            target: target.unwrap_or_else(|| Target::anything(name.into())),
            routes: parse_routes(object)?,
            package: one_of(object, "takes", PACKAGES)?,
            copies: (!copies.is_none()).then(|| for_good(&copies)).transpose()?,
            has_admits: object.call_method1("overrides", ("admits",))?.extract()?,
            has_default_device: object.call_method1("overrides", ("default_device",))?.extract()?,
            releases_early: object.call_method1("overrides", ("finish_work",))?.extract()?,
            has_streams: object.call_method1("overrides", ("current_stream",))?.extract()?,
        })
    }
}

impl Framework for InPython {
    fn target(&self) -> &Target {
        &self.target
    }

    fn is_target(&self) -> bool {
        self.is_target
    }

    fn routes(&self) -> &[(&'static str, Route)] {
        &self.routes
    }

    fn import(
        &self,
        array: &Bound<'_, PyAny>,
        kind: &ArrayType,
        options: Options,
    ) -> PyResult<Imported> {
        let (py, importer) = (array.py(), Importer { kind: *kind, options });
        let read = self.object.bind(py).call_method1(intern!(py, "read"), (array, importer))?;
        let imported = read.cast::<PyImported>()?.get().0.clone();
        Ok(match (imported.sharing(), self.target.writes) {
            (Sharing::Borrowed, Writes::AssumesNone) => {
                let is_unwritable = imported.tensor.is_readonly();
                immutable::exported(imported, is_unwritable)
            }
            (Sharing::Borrowed, Writes::Asynchronously) => {
                imported.with_sharing(Sharing::Asynchronous)
            }
            _ => imported,
        })
    }

    fn device_of(&self, array: &Bound<'_, PyAny>) -> PyResult<Option<Device>> {
        let py = array.py();
        let device = self.object.bind(py).call_method1(intern!(py, "device_of"), (array,))?;
        Ok(arguments::device(&device).ok())
    }

    fn is_like_export<'py>(
        &self,
        array: &Bound<'py, PyAny>,
        like: Argument<'_, 'py>,
    ) -> PyResult<bool> {
        let py = array.py();
        self.object.bind(py).call_method1(intern!(py, "is_like_received"), (array, like))?.extract()
    }

    fn decide(
        &self,
        py: Python<'_>,
        imported: &Imported,
        mut request: Request,
    ) -> PyResult<Decision<'_>> {
        if self.has_default_device
            && request.device.is_none()
            && !self.target.takes_memory_on(imported.tensor.device())
        {
            let default = self.object.bind(py).call_method0(intern!(py, "default_device"))?;
            request.device = (!default.is_none()).then(|| devices::parse(&default)).transpose()?;
        }
        if let Some(reason) = self.copies {
            return Ok(Decision::new(&self.target, &imported.clone().copied(reason), request)?);
        }
        let decision = Decision::new(&self.target, imported, request)?;
        if self.has_default_device && !decision.device().is_reachable() {
            require_dtype_on(py, self, &decision)?;
        }
        if !self.has_admits {
            return Ok(decision);
        }
        let (dtype, device) = (PyDType(decision.dtype()), decision.device().kind().name());
        let facts = (dtype, device, imported.tensor.len());
        let admits = self.object.bind(py).call_method1(intern!(py, "admits"), facts)?;
        match &self.fallback {
            Some(fallback) if !admits.is_truthy()? => {
                Ok(Decision::new(fallback, imported, request)?)
            }
            _ => Ok(decision),
        }
    }

    fn export<'py>(&self, export: Export<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
        let Export { py, like, .. } = export;
        let is_immutable = self.target.writes == Writes::AssumesNone;
        let mut tensor = if is_immutable { immutable::lend(export) } else { export.tensor };
        // A GPU buffer that was exported waits for the device in any case.
        if self.releases_early && tensor.device() == Device::CPU {
            // The guard's release may be put off, so it has to keep the memory itself.
            let guard = (FinishesWork(Held::new(self.object.bind(py))), tensor.clone());
            tensor = owner::also_holding(tensor, owner::released_attached(guard))?;
        }
        self.object
            .bind(py)
            .call_method1(intern!(py, "receive"), ((self.package)(py, tensor)?, like))
    }

    fn ordering(&self) -> Ordering {
        if self.has_streams { Ordering::OnStream } else { Ordering::HostWaits }
    }

    fn current_stream(&self, py: Python<'_>, device: Device) -> PyResult<Stream> {
        let ask = intern!(py, "current_stream");
        streams::of_object(&self.object.bind(py).call_method1(ask, (device.index(),))?)
    }

    fn note_allocation(&self, array: &Bound<'_, PyAny>, imported: &Imported) -> PyResult<()> {
        let py = array.py();
        let block = self.object.bind(py).call_method1(intern!(py, "block_of"), (array,))?;
        let block: Option<(Bound<'_, PyAny>, usize)> = block.extract()?;
        block.map_or(Ok(()), |(block, bytes)| note_block(&imported.tensor, &block, bytes))
    }

    fn empty<'py>(
        &self,
        py: Python<'py>,
        shape: &[usize],
        dtype: DType,
        device: Device,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let arguments = (PyTuple::new(py, shape)?, PyDType(dtype), device.index());
        let array = self.object.bind(py).call_method1(intern!(py, "empty"), arguments)?;
        Ok(Some(array).filter(|array| !array.is_none()))
    }
}

/// Has a framework finish its queued work, when dropped with the interpreter attached.
struct FinishesWork(Held);

impl Drop for FinishesWork {
    fn drop(&mut self) {
        Python::try_attach(|py| {
            if let Err(error) = self.0.bind(py).call_method0(intern!(py, "finish_work")) {
                error.write_unraisable(py, None);
            }
        });
    }
}

/// The protocols by which a framework's class can import one array.
#[pyclass(frozen, name = "_Importer", module = "dlbridge")]
pub(crate) struct Importer {
    kind: ArrayType,
    options: Options,
}

#[pymethods]
impl Importer {
    #[pyo3(signature = (array, /, *, stream=None, holds_array=false))]
    fn dlpack(
        &self,
        array: &Bound<'_, PyAny>,
        stream: Argument<'_, '_>,
        holds_array: bool,
    ) -> PyResult<PyImported> {
        let options = Options { holds_producer: holds_array, ..self.options };
        let imported = match stream.map(streams::number).transpose()? {
            None => self.kind.import_by_dlpack(array, options),
            stream => {
                dlpack::take(array, Options { stream, copies: Default::default(), ..options })
            }
        };
        imported.map(PyImported)
    }

    #[pyo3(signature = (capsule, /))]
    fn capsule(&self, capsule: &Bound<'_, PyAny>) -> PyResult<PyImported> {
        Ok(PyImported(capsule::consume(capsule)?.into()))
    }

    #[pyo3(signature = (exporter, /))]
    fn buffer(&self, exporter: &Bound<'_, PyAny>) -> PyResult<PyImported> {
        buffer::take(exporter).map(PyImported)
    }

    #[pyo3(signature = (column, /))]
    fn arrow(&self, column: &Bound<'_, PyAny>) -> PyResult<PyImported> {
        Ok(PyImported(arrow::take(column, self.options)?))
    }

    #[pyo3(signature = (holder, interface, /))]
    fn interface<'py>(
        &self,
        holder: &Bound<'py, PyAny>,
        interface: &Bound<'py, PyAny>,
    ) -> PyResult<PyImported> {
        interface::take_host(holder, interface).map(PyImported)
    }

    #[pyo3(signature = (array, /, dtype=None))]
    fn cuda_interface(
        &self,
        array: &Bound<'_, PyAny>,
        dtype: Argument<'_, '_>,
    ) -> PyResult<PyImported> {
        let description = array.getattr(intern!(array.py(), "__cuda_array_interface__"))?;
        interface::take_cuda(array, &description, dtype.map(arguments::dtype).transpose()?)
            .map(PyImported)
    }
}

/// What an `_Importer` has taken.
#[pyclass(frozen, name = "_Imported", module = "dlbridge")]
pub(crate) struct PyImported(Imported);

#[pymethods]
impl PyImported {
    #[pyo3(signature = (reason, /))]
    fn copied(&self, reason: &str) -> Self {
        Self(self.0.clone().copied(super::cache::interned(reason)))
    }

    fn readonly(&self) -> Self {
        Self(self.0.clone().readonly())
    }

    #[pyo3(signature = (shape, /))]
    fn reshaped(&self, shape: Vec<isize>) -> PyResult<Self> {
        Ok(Self(self.0.clone().map(|tensor| tensor.reshape(&shape))?))
    }
}
