//! What differs between frameworks. Each has one file, and one line in [`PROFILES`].

/// A list of [`DType`](crate::DType) constants.
macro_rules! dtypes {
    ($($name:ident)*) => {
        &[$(crate::DType::$name),*]
    };
}

mod cupy;
mod dgl;
mod jax;
mod megengine;
mod megenginelite;
mod mxnet;
mod numpy;
mod pyarrow;
mod registered;
mod scipy;
mod tensorflow;
mod torch;
mod tvm_ffi;

pub(super) use numpy::RECEIVER as NUMPY;
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyType;
#[cfg(feature = "extension")]
pub(super) use registered::register;

use super::errors::raise;
use super::import::{Options, Route};
use super::{carry_out, streams};
use crate::cuda::Stream;
use crate::handover::Source;
use crate::{Decision, Device, DeviceKind, Request, Target, Tensor};

static PROFILES: [&Profile; 12] = [
    &numpy::PROFILE,
    &torch::PROFILE,
    &jax::PROFILE,
    &cupy::PROFILE,
    &tensorflow::PROFILE,
    &mxnet::PROFILE,
    &dgl::PROFILE,
    &pyarrow::PROFILE,
    &tvm_ffi::PROFILE,
    &megengine::PROFILE,
    &megenginelite::PROFILE,
    &scipy::PROFILE,
];

struct Profile {
    /// The top-level package, which is also the name that `convert` takes.
    package: &'static str,
    /// The package's classes that need more than the DLPack protocol, by name.
    sources: &'static [(&'static str, Intake)],
    receiver: Option<&'static Receiver>,
}

/// How instances of a class, and of its subclasses, are taken.
pub(super) enum Intake {
    With(fn(&Bound<'_, PyAny>, Route, Options) -> PyResult<Source>),
    Refused { what: &'static str, remedy: &'static str },
}

/// How a framework is given tensors.
pub(super) struct Receiver {
    target: Target,
    /// Refuses what depends on the framework's version or settings.
    admit: fn(Python<'_>, &Source, &Decision<'_>) -> PyResult<()>,
    /// Stricter needs, which take the place of `target` for what `admit` refuses.
    fallback: Option<&'static Target>,
    deliver: Deliver,
}

type Delivery = fn(Python<'_>, Tensor) -> PyResult<Bound<'_, PyAny>>;

/// How a tensor is given to a framework, and how pending GPU work is ordered before its own.
enum Deliver {
    /// We cannot know its streams, so the host waits.
    With(Delivery),
    /// It calls `__dlpack__`, and names its stream there.
    ByProtocol(Delivery),
    /// It can tell its current stream on a CUDA device.
    OnStream(fn(Python<'_>, Device) -> PyResult<Stream>, Delivery),
    Registered(registered::Consumer),
}

/// For frameworks whose [`Target`] says it all.
fn admit_all(_: Python<'_>, _: &Source, _: &Decision<'_>) -> PyResult<()> {
    Ok(())
}

impl Receiver {
    #[inline(always)]
    pub(super) fn decide(
        &self,
        py: Python<'_>,
        source: &Source,
        request: Request,
    ) -> PyResult<Decision<'_>> {
        let decision = Decision::new(&self.target, source, request)?;
        match (self.admit)(py, source, &decision) {
            Ok(()) => Ok(decision),
            Err(refusal) => self.fall_back(source, request, refusal),
        }
    }

    #[cold]
    fn fall_back(
        &self,
        source: &Source,
        request: Request,
        refusal: PyErr,
    ) -> PyResult<Decision<'_>> {
        Ok(Decision::new(self.fallback.ok_or(refusal)?, source, request)?)
    }

    #[inline(always)]
    pub(super) fn convert<'py>(
        &self,
        py: Python<'py>,
        mut source: Source,
        request: Request,
    ) -> PyResult<Bound<'py, PyAny>> {
        let decision = self.decide(py, &source, request)?;
        let stream = match self.deliver {
            Deliver::OnStream(current, _) if decision.device().kind() == DeviceKind::Cuda => {
                Some(current(py, decision.device())?)
            }
            _ => None,
        };
        source.stream = source.stream.or(stream);
        let tensor = carry_out(py, decision, source)?;
        match (&self.deliver, stream) {
            (_, Some(stream)) => tensor.order_before(stream)?,
            (Deliver::ByProtocol(_), _) => {}
            _ => streams::wait(py, &tensor)?,
        }
        match &self.deliver {
            Deliver::With(deliver)
            | Deliver::ByProtocol(deliver)
            | Deliver::OnStream(_, deliver) => deliver(py, tensor),
            Deliver::Registered(consumer) => consumer.deliver(py, tensor),
        }
    }
}

#[inline(always)]
fn built_in_receiver(name: &str) -> Option<&'static Receiver> {
    PROFILES.iter().find(|profile| profile.package == name)?.receiver
}

/// Calls `action` with the receiver that has this name.
#[inline]
pub(super) fn with_receiver<T>(
    name: &str,
    action: impl FnOnce(&Receiver) -> PyResult<T>,
) -> PyResult<T> {
    let registered;
    action(match built_in_receiver(name) {
        Some(receiver) => receiver,
        None => {
            registered = registered::receiver(name).ok_or_else(|| unknown_target(name))?;
            &registered
        }
    })
}

#[cold]
fn unknown_target(name: &str) -> PyErr {
    let built_in = PROFILES.iter().filter(|profile| profile.receiver.is_some());
    let known: Vec<_> =
        built_in.map(|profile| profile.package.into()).chain(registered::names()).collect();
    raise::<PyValueError>(format!(
        "there is no target {name:?}; use one of {}, or register it",
        known.join(", ")
    ))
}

/// What is known about exactly this class. Going by names imports no framework.
pub(super) fn intake_for(class: &Bound<'_, PyType>) -> PyResult<Option<&'static Intake>> {
    let Some(module) = class.getattr_opt(intern!(class.py(), "__module__"))? else {
        return Ok(registered::intake_for(class));
    };
    let (module, name) = (module.str()?.to_string(), class.name()?.to_string());
    let package = module.split('.').next();
    let sources = PROFILES
        .iter()
        .filter(|profile| Some(profile.package) == package)
        .flat_map(|profile| profile.sources);
    let built_in = sources.into_iter().find(|(known, _)| *known == name).map(|(_, intake)| intake);
    Ok(built_in.or_else(|| registered::intake_for(class)))
}
