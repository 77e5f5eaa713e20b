//! Joining array-likes into one batch.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::copy::Join;
use crate::handover::Imported;
use crate::python::borrows::{Access, Borrow};
use crate::python::casts::Checks;
use crate::python::frameworks::ArrayType;
use crate::python::kernel::writable_memory_of;
use crate::python::protocols::Options;
use crate::python::values::arguments::{self, Argument};
use crate::python::values::errors::{raise, with_operation_name};
use crate::python::work::{into_plain_tensor, make_from, on_stream, write_from};
use crate::python::{heap, import, transport};
use crate::storage::{try_push, try_with_capacity};
use crate::{Device, Request, Result};

/// [`Join::concat`] or [`Join::stack`], given the parts and the axis.
type Plan = for<'a> fn(&'a [Imported], isize) -> Result<Join<'a>>;

fn take_all(tensors: &Bound<'_, PyAny>, options: Options) -> PyResult<Vec<Imported>> {
    let mut sources =
        try_with_capacity(tensors.cast_exact::<PyList>().map_or(0, |list| list.len()))?;
    for tensor in tensors.try_iter()? {
        let tensor = tensor?;
        tensors.py().check_signals().and(heap::require_reserve())?;
        import::with_array_like(&tensor, ArrayType::of(&tensor)?, options, |source| {
            PyResult::Ok(try_push(&mut sources, source?)?)
        })?;
    }
    Ok(sources)
}

fn fetch_all(py: Python<'_>, sources: Vec<Imported>) -> PyResult<Vec<Imported>> {
    sources.into_iter().map(|source| transport::reachable(py, source)).collect()
}

fn join<'py>(
    plan: Plan,
    tensors: &Bound<'py, PyAny>,
    axis: isize,
    Request { dtype, device, .. }: Request,
    out: Argument<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = tensors.py();
    let Some(out) = out else {
        let mut sources = take_all(tensors, Options { dtype, ..Options::default() })?;
        if let Some(foreign) =
            (device.into_iter().chain(sources.iter().map(|it| it.tensor.device())))
                .find(|it| !it.is_reachable())
        {
            // The parts meet on the host, and a framework takes the batch where it belongs.
            let is_shared = sources.iter().all(|it| it.tensor.device() == foreign);
            if let Some(device) = device.or(is_shared.then_some(foreign)) {
                sources = fetch_all(py, sources)?;
                let make = || plan(&sources, axis)?.make(dtype, Some(Device::CPU));
                let batch = make_from(py, usize::MAX, &sources, Device::CPU, make)?;
                return into_plain_tensor(py, batch.into(), Request::new().device(device))?
                    .into_pyobject(py);
            }
        }
        let bytes = sources.iter().map(|part| part.tensor.nbytes()).fold(0, usize::saturating_add);
        let make = || plan(&sources, axis)?.make(dtype, device);
        return make_from(py, bytes, &sources, device.unwrap_or(Device::CPU), make)?
            .into_pyobject(py);
    };
    let kind = ArrayType::of(out)?;
    let tensor = writable_memory_of(out)?;
    if dtype.is_some_and(|dtype| dtype != tensor.dtype())
        || device
            .is_some_and(|device| device != tensor.device() && !tensor.device().has_label(device))
    {
        return Err(raise::<PyValueError>(format!(
            "out is {} on {}, which is not what dtype= or device= says; leave those out",
            tensor.dtype(),
            tensor.device()
        )));
    }
    let checks = if dtype.is_some() { Checks::Nothing } else { Checks::RangeAndKind };
    let options = Options { dtype: Some(tensor.dtype()), checks, ..Options::default() };
    let sources = fetch_all(py, take_all(tensors, options)?)?;
    sources.iter().try_for_each(|source| checks.require(py, source, tensor.dtype()))?;
    let _borrow = Borrow::new(&tensor, Access::Assignment)?;
    write_from(py, &tensor, &sources, || {
        // SAFETY: no kernel's argument has this memory. Beyond that, as with every framework's arrays,
        // not racing is the duty of the Python caller.
        plan(&sources, axis)?.write_to(&mut unsafe { tensor.assume_exclusive() }?)
    })?;
    kind.note_write(out)?;
    Ok(out.clone())
}

#[doc = include_str!(env!("DOC_concat"))]
#[pyfunction]
#[pyo3(signature = (tensors, axis=0, *, dtype=None, device=None, out=None, stream=None))]
pub(super) fn concat<'py>(
    tensors: &Bound<'py, PyAny>,
    #[pyo3(from_py_with = arguments::integer)] axis: isize,
    dtype: Argument<'_, 'py>,
    device: Argument<'_, 'py>,
    out: Argument<'_, 'py>,
    stream: Argument<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let plan: Plan = |sources, axis| {
        Join::concat(sources.iter().map(|part| (&part.tensor, part.encoding())), axis)
    };
    with_operation_name("concat", || {
        on_stream(stream, || {
            join(plan, tensors, axis, arguments::request(dtype, device, None)?, out)
        })
    })
}

#[doc = include_str!(env!("DOC_stack"))]
#[pyfunction]
#[pyo3(signature = (tensors, axis=0, *, dtype=None, device=None, out=None, stream=None))]
pub(super) fn stack<'py>(
    tensors: &Bound<'py, PyAny>,
    #[pyo3(from_py_with = arguments::integer)] axis: isize,
    dtype: Argument<'_, 'py>,
    device: Argument<'_, 'py>,
    out: Argument<'_, 'py>,
    stream: Argument<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let plan: Plan = |sources, axis| {
        Join::stack(sources.iter().map(|part| (&part.tensor, part.encoding())), axis)
    };
    with_operation_name("stack", || {
        on_stream(stream, || {
            join(plan, tensors, axis, arguments::request(dtype, device, None)?, out)
        })
    })
}
