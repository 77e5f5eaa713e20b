//! Memory on devices that we have no driver for. A framework copies it to and from the host.
//!
//! `dlbridge._transport` finds that framework.

use std::borrow::Cow;

use pyo3::call::PyCallArgs;
use pyo3::prelude::*;

use super::object::PyTensor;
use super::owner::Held;
use super::values::errors::refusal;
use crate::handover::Imported;
use crate::py_once::PyOnce;
use crate::storage::{Draft, Owner};
use crate::{DType, Decision, Device, Error, ErrorKind, Index, Tensor, TensorMut};

/// The owner of such memory, which remembers the array that it was taken from.
struct Origin {
    array: Held,
    tensor: Tensor,
}

pub(super) fn call<'py>(
    py: Python<'py>,
    function: &str,
    arguments: impl PyCallArgs<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    static MODULE: PyOnce<Py<PyModule>> = PyOnce::new();
    let import = || py.import("dlbridge._transport").map(Bound::unbind);
    MODULE.get_or_try_init(py, import)?.bind(py).call_method1(function, arguments)
}

/// `tensor`, which has just been taken from `array`, with the way back to it.
#[cold]
pub(super) fn with_origin(array: &Bound<'_, PyAny>, tensor: Tensor) -> Tensor {
    let (layout, description) = (Draft::of(tensor.layout()), tensor.block.description());
    let value = Box::new(Origin { array: Held::new(array), tensor });
    // SAFETY: the layout and the description are those of a tensor that the owner holds.
    let block = unsafe { layout.finish(description, Owner::Typed { value, is_exclusive: false }) };
    Tensor { block }
}

/// The array that the memory of `tensor` was taken from.
fn origin_of<'py>(py: Python<'py>, tensor: &Tensor) -> Option<Bound<'py, PyAny>> {
    tensor.block.typed_owner::<Origin>().map(|origin| origin.array.bind(py))
}

/// `source`, or a copy of it on the host if we cannot read it where it is.
#[inline]
pub(super) fn reachable(py: Python<'_>, source: Imported) -> PyResult<Imported> {
    if source.tensor.device().is_reachable() {
        return Ok(source);
    }
    Ok(source.map(|tensor| fetch(py, &tensor))?.copied("its framework copies it to the host"))
}

/// The elements as they lie in memory, in any layout.
#[cold]
fn fetch(py: Python<'_>, tensor: &Tensor) -> PyResult<Tensor> {
    if tensor.is_empty() {
        return Ok(Tensor::zeros(tensor.shape(), tensor.dtype())?);
    }
    let part = call(py, "fetch_part", (tensor.clone(), origin_of(py, tensor)))?;
    if !part.is_none() {
        return PyTensor::tensor_in(&part);
    }
    let Some(Origin { array, tensor: whole }) = tensor.block.typed_owner() else {
        return Err(Error::from(ErrorKind::UnreachableDevice { device: tensor.device() }).into());
    };
    let copy = PyTensor::tensor_in(&call(py, "fetch_whole", (array.bind(py),))?)?;
    if copy.spec() != whole.spec() || copy.device() != Device::CPU {
        return Err(refusal(format!(
            "the producer of {} on {} has given {} on {} for a copy on the host; copy it with the framework that owns it",
            whole.spec(),
            whole.device(),
            copy.spec(),
            copy.device()
        )));
    }
    let place = |it: &Tensor| (it.block.description().position(), it.dtype());
    if place(tensor) == place(whole) && tensor.layout() == whole.layout() {
        return Ok(copy);
    }
    Ok(same_view(tensor, whole, &copy)?)
}

/// What `view` is of `whole`, of a `copy` of that in any layout.
fn same_view(view: &Tensor, whole: &Tensor, copy: &Tensor) -> crate::Result<Tensor> {
    let span = whole.span_in_bytes().unwrap_or_default();
    let memory = Tensor::zeros(&[span.len()], DType::U8)?;
    let placed = |it: &Tensor| {
        memory.within(
            it.block.description().position().wrapping_sub(span.start),
            &it.spec(),
            it.strides(),
        )
    };
    let once = |&stride: &isize| if stride == 0 { Index::from(..1) } else { Index::from(..) };
    let distinct: Vec<_> = whole.strides().iter().map(once).collect();
    // The memory is new, and elements that overlap get the same value.
    TensorMut { tensor: Cow::Owned(placed(whole)?.slice(&distinct)?) }
        .copy_from(&copy.slice(&distinct)?)?;
    placed(view)
}

/// The function that copies a contiguous host tensor where it was decided, in the place of `source`. It gives the own
/// array of the `target` if that has the device, and otherwise a `dlbridge.Tensor`. The framework of `like`
/// is asked first, or else that of the source.
#[cold]
pub(super) fn sender<'py>(
    py: Python<'py>,
    source: &Tensor,
    decision: &Decision<'_>,
    target: Option<&str>,
    like: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let like = like.filter(|like| !like.is_instance_of::<PyModule>()).cloned();
    let (device, dtype) = (decision.memory().to_string(), decision.dtype().to_string());
    call(py, "sender", (device, dtype, target, like.or_else(|| origin_of(py, source))))
}

/// Waits for the producer's work on `tensor`, unless the `consumer` is that framework itself.
#[cold]
pub(super) fn wait_for_producer(
    py: Python<'_>,
    tensor: &Tensor,
    consumer: Option<&str>,
) -> PyResult<()> {
    origin_of(py, tensor).map_or(Ok(()), |array| call(py, "wait_for", (array, consumer)).map(drop))
}
