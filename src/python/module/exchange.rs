//! The functions that take tensors from frameworks, and that name and add frameworks.

use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::handover::{Imported, Sharing};
use crate::python::casts::losing_digits;
use crate::python::frameworks::in_python::InPython;
use crate::python::frameworks::{ArrayType, Framework, FrameworkRef, catalogue};
use crate::python::import;
use crate::python::object::PyTensor;
use crate::python::protocols::Options;
use crate::python::values::arguments::{self, Argument};
use crate::python::values::errors::{raise, with_operation_name};
use crate::python::values::streams;
use crate::python::work::{into_plain_tensor, on_stream, order_export};
use crate::{CopyMode, DType, Device, Request};

/// The tensor that `request` makes of `source`, which was taken from `x`.
#[inline(always)]
pub(super) fn imported<'py>(
    x: &Bound<'py, PyAny>,
    source: Imported,
    request: Request,
) -> PyResult<Bound<'py, PyTensor>> {
    let (is_borrowed, first) = (source.sharing() == Sharing::Borrowed, source.tensor.data_ptr());
    let tensor = into_plain_tensor(x.py(), source, request)?;
    if is_borrowed && tensor.data_ptr() == first {
        Bound::new(x.py(), PyTensor::lent_by(x, tensor, ArrayType::of(x)?.write_notice))
    } else {
        Bound::new(x.py(), PyTensor::new(tensor))
    }
}

#[doc = include_str!(env!("DOC_from_dlpack"))]
#[pyfunction]
#[pyo3(signature = (x, /, *, device=None, copy=None, stream=None))]
pub(super) fn from_dlpack<'py>(
    x: &Bound<'py, PyAny>,
    device: Argument<'_, '_>,
    copy: Option<bool>,
    stream: Argument<'_, '_>,
) -> PyResult<Bound<'py, PyTensor>> {
    with_operation_name("from_dlpack", || {
        let request = arguments::request(None, device, copy)?;
        if stream.is_none() && device.is_none() {
            imported(x, import::producer(x, Options::of(request))?, request)
        } else {
            from_dlpack_with_device_or_stream(x, request, stream)
        }
    })
}

/// Out of line, so that the call without `device=` and `stream=` stays small.
#[inline(never)]
fn from_dlpack_with_device_or_stream<'py>(
    x: &Bound<'py, PyAny>,
    request: Request,
    stream: Argument<'_, '_>,
) -> PyResult<Bound<'py, PyTensor>> {
    let number = stream.map(streams::number).transpose()?;
    let mut source = import::producer(x, Options { stream: number, ..Options::of(request) })?;
    let (from, to) = (source.tensor.device(), request.device.unwrap_or(source.tensor.device()));
    if from != to
        && !(from.is_reachable() && to.is_reachable())
        && request.copy != CopyMode::Never
        && ArrayType::of(x)?.framework.is_none()
        && x.hasattr("__dlpack__")?
    {
        // We cannot make that copy, but the producer may be able to.
        source = import::with_device(x, number, to)?;
    }
    if let Some(number) = number.filter(|_| from == Device::CPU && to == Device::CPU) {
        return Err(raise::<PyValueError>(format!(
            "the CPU has no stream {number}; pass stream=None"
        )));
    }
    let stream = stream.filter(|_| from.has_streams() || to.has_streams());
    // A producer that works on that very stream, or was given it, has left nothing to order.
    let is_ready = from == to
        && source.stream().is_some_and(|ours| Some(ours.as_raw().addr() as isize) == number);
    let result = on_stream(stream, || imported(x, source, request))?;
    if number.is_some() && !is_ready {
        order_export(x.py(), result.get().tensor(), number)?;
    }
    Ok(result)
}

#[doc = include_str!(env!("DOC_asarray"))]
#[pyfunction]
#[pyo3(signature = (x, /, *, dtype=None, device=None, copy=None))]
pub(super) fn asarray<'py>(
    x: &Bound<'py, PyAny>,
    dtype: Argument<'_, '_>,
    device: Argument<'_, '_>,
    copy: Option<bool>,
) -> PyResult<Bound<'py, PyTensor>> {
    with_operation_name("asarray", || {
        let request = arguments::request(dtype, device, copy)?;
        imported(x, import::array_like(x, Options::of(request))?, request)
    })
}

#[doc = include_str!(env!("DOC_framework_of"))]
#[pyfunction]
#[pyo3(signature = (x, /))]
pub(super) fn framework_of(x: &Bound<'_, PyAny>) -> PyResult<Option<String>> {
    let found = with_operation_name("framework_of", || FrameworkRef::like(x, ArrayType::of(x)?))?;
    // Recorded, so that `convert` takes the name even if no module with `from_dlpack` has it.
    if let Some(FrameworkRef::Other(framework)) = &found
        && catalogue::reserved(framework.name()).is_none()
    {
        catalogue::remember(framework);
    }
    Ok(found.map(|framework| framework.name().into()))
}

/// Whether `float64` has every digit of these integers.
#[pyfunction]
#[pyo3(signature = (integers, /))]
pub(super) fn _has_exact_floats(integers: &Bound<'_, PyAny>) -> PyResult<bool> {
    with_operation_name("asarray", || {
        let source = import::producer(integers, Options::default())?;
        Ok(losing_digits(integers.py(), &source, DType::F64)?.is_none())
    })
}

/// Takes the frameworks of `dlbridge.frameworks`, once.
#[pyfunction]
#[pyo3(signature = (frameworks, /))]
pub(super) fn _set_built_in(frameworks: Vec<Bound<'_, PyAny>>) -> PyResult<()> {
    frameworks.iter().map(InPython::new).collect::<PyResult<_>>().map(catalogue::set_built_in)
}

/// Adds the target that a `dlbridge.frameworks.Framework` describes, and a class for it to import.
#[pyfunction]
#[pyo3(signature = (framework, source, /))]
pub(super) fn _register(
    framework: &Bound<'_, PyAny>,
    source: Option<(Py<PyType>, Py<PyAny>)>,
) -> PyResult<()> {
    with_operation_name("register", || {
        let framework = InPython::new(framework)?;
        let name = &framework.target().name;
        if catalogue::reserved(name).is_some() {
            return Err(raise::<PyValueError>(format!(
                "{name:?} is built in; choose another name"
            )));
        }
        catalogue::register(Arc::new(framework), source);
        Ok(())
    })
}
