//! Python: taking tensors from any framework, and giving them to any.
//!
//! The rules live in the rest of the crate. This module translates, and [`profiles`] holds what
//! differs between frameworks.

mod arguments;
mod capsule;
mod class;
mod dtype;
mod errors;
mod export;
mod import;
mod lifetime;
#[cfg(feature = "extension")]
mod module;
mod pickle;
mod profiles;
mod sharing;
mod streams;
mod typestr;

use pyo3::prelude::*;

use crate::handover::Source;
use crate::{Decision, Request, Result, Target, Tensor};
use class::PyTensor;
use errors::named;

/// Below this many bytes, letting other Python threads run would cost more than the work.
const DETACH_BYTES: usize = 256 << 10;

/// Runs `work`, which touches about `bytes`, without the interpreter if that is worth it.
#[inline]
fn bulk<T: Send>(
    py: Python<'_>,
    bytes: usize,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    Ok(if bytes < DETACH_BYTES { work() } else { py.detach(work) }?)
}

#[inline(always)]
fn carry_out(py: Python<'_>, decision: Decision<'_>, source: Source) -> PyResult<Tensor> {
    #[inline(never)]
    fn in_bulk(py: Python<'_>, decision: Decision<'_>, source: Source) -> PyResult<Tensor> {
        let bytes =
            source.tensor.len().saturating_mul(decision.dtype().size().max(source.dtype().size()));
        // Cloned, so that a Python owner is dropped here and need not wait for the interpreter.
        let sources = [source];
        streams::bulk(py, bytes, &sources, decision.device(), || {
            decision.carry_out(sources[0].clone())
        })
    }
    // A change of label may have to wait for the GPU.
    match decision.copies() || decision.device() != source.tensor.device() {
        true => in_bulk(py, decision, source),
        false => Ok(decision.carry_out(source)?),
    }
}

/// `source` as a tensor of our own, copied only if its encoding or the request calls for it.
#[inline(always)]
fn settle(py: Python<'_>, source: Source, request: Request) -> PyResult<Tensor> {
    #[inline(never)]
    fn decide(py: Python<'_>, source: Source, request: Request) -> PyResult<Tensor> {
        static OURSELVES: Target = Target::ANYTHING;
        carry_out(py, Decision::new(&OURSELVES, &source, request)?, source)
    }
    if source.is_plain() && request.is_plain() {
        Ok(source.tensor)
    } else {
        decide(py, source, request)
    }
}

/// Takes a tensor from any framework or DLPack producer, with the checks of `dlbridge.from_dlpack`.
impl FromPyObject<'_, '_> for Tensor {
    type Error = PyErr;

    #[inline]
    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        named("from_dlpack", || {
            settle(object.py(), import::producer(&object, Default::default())?, Request::new())
        })
    }
}

/// Gives Python an object like `dlbridge.Tensor`, which every framework's `from_dlpack` takes. The
/// `dlbridge` package need not be installed.
impl<'py> IntoPyObject<'py> for Tensor {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    #[inline]
    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        Ok(Bound::new(py, PyTensor::new(self))?.into_any())
    }
}
