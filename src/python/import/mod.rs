//! Any Python object as a [`Source`].

mod nested;

use std::cell::Cell;

pub(super) use nested::scalar;
use pyo3::exceptions::{
    PyBufferError, PyRecursionError, PyRuntimeError, PyTypeError, PyValueError,
};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule, PyString};

use super::frameworks::{Intake, Origin};
use super::object::PyTensor;
use super::protocols::{Copies, Options, buffer, capsule, dlpack, interface, numpy};
use super::values::arguments;
use super::values::errors::{
    copy_required, not_a_producer, raise, refusal, with_operation_name, wrong_type,
};
use super::work::{into_plain_tensor, order_import};
use crate::handover::{Sharing, Source};
use crate::{Request, Tensor};

/// Takes a tensor from any framework or DLPack producer, with the checks of `dlbridge.from_dlpack`.
///
/// What DLPack cannot describe arrives as a private copy, and nothing keeps Python from writing the
/// memory. [`In`](crate::In) and [`Out`](crate::Out) are for kernels that care.
impl FromPyObject<'_, '_> for Tensor {
    type Error = PyErr;

    #[inline]
    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        with_operation_name("from_dlpack", || {
            into_plain_tensor(object.py(), producer(&object, Options::default())?, Request::new())
        })
    }
}

/// A framework's tensor, a DLPack producer or a bare capsule.
#[inline(always)]
pub(super) fn producer(object: &Bound<'_, PyAny>, options: Options) -> PyResult<Source> {
    take(object, options, |object, _| Err(not_a_producer(object)))
}

/// Anything that has elements: a producer, a buffer, an array interface, numbers or nested lists.
#[inline(always)]
pub(super) fn array_like(object: &Bound<'_, PyAny>, options: Options) -> PyResult<Source> {
    take(object, options, without_dlpack)
}

/// `then` of what [`array_like`] gives for `object`, whose origin this is. A NumPy array gets there in
/// registers.
#[inline(always)]
pub(super) fn with_array_like<T>(
    object: &Bound<'_, PyAny>,
    origin: &Origin,
    options: Options,
    then: impl FnOnce(PyResult<Source>) -> T,
) -> T {
    #[inline(never)]
    fn any_other(object: &Bound<'_, PyAny>, options: Options) -> PyResult<Source> {
        array_like(object, options)
    }
    match (origin.intake, origin.is_customised) {
        (Some(Intake::NumPy), false) => then(take_numpy(object)),
        _ => then(any_other(object, options)),
    }
}

#[inline(always)]
fn take_numpy(array: &Bound<'_, PyAny>) -> PyResult<Source> {
    numpy::Api::get(array.py())?.take(array)
}

#[inline(always)]
fn take(
    object: &Bound<'_, PyAny>,
    options: Options,
    otherwise: fn(&Bound<'_, PyAny>, Options) -> PyResult<Source>,
) -> PyResult<Source> {
    if let Ok(ours) = object.cast_exact::<PyTensor>() {
        return Ok(ours.get().tensor().clone().into());
    }
    let origin = Origin::of(object)?;
    let source = match origin.intake {
        Some(Intake::NumPy) if !origin.is_customised => return take_numpy(object),
        Some(Intake::NumPy) => origin.take_by_dlpack(object, options)?,
        Some(Intake::With(take)) => take(object, origin, options)?,
        Some(Intake::Through(stand_in)) => {
            return take_stand_in(object, &stand_in(object)?, options);
        }
        Some(Intake::Refused { what, remedy }) => {
            return Err(refusal(format!("DLPack cannot describe {what}; {remedy}")));
        }
        None if object.is_exact_instance_of::<PyCapsule>() => capsule::consume(object)?.into(),
        None if origin.exporter().is_some()
            || object.hasattr(intern!(object.py(), "__dlpack__"))? =>
        {
            origin.take_by_dlpack(object, options)?
        }
        None => return otherwise(object, options),
    };
    ordered(source, options)
}

#[inline(always)]
fn ordered(source: Source, options: Options) -> PyResult<Source> {
    if source.tensor.device().has_streams() {
        order_import(&source, options.stream)?;
    }
    Ok(source)
}

/// Takes what a registered function has given for `object`.
fn take_stand_in(
    object: &Bound<'_, PyAny>,
    stand_in: &Bound<'_, PyAny>,
    options: Options,
) -> PyResult<Source> {
    /// Python's own limit would let the frames in between overflow the stack.
    const MAX_DEPTH: usize = 64;
    thread_local!(static DEPTH: Cell<usize> = const { Cell::new(0) });

    if stand_in.is_instance(&object.get_type())? {
        return ordered(dlpack::take(stand_in, options)?, options);
    }
    let depth = DEPTH.get();
    if depth == MAX_DEPTH {
        return Err(raise::<PyRecursionError>(format!(
            "registered sources lead to each other more than {MAX_DEPTH} times; make the function return an array"
        )));
    }
    DEPTH.set(depth + 1);
    let source = array_like(stand_in, options);
    DEPTH.set(depth);
    source
}

fn without_dlpack(object: &Bound<'_, PyAny>, options: Options) -> PyResult<Source> {
    let py = object.py();
    if nested::is_sequence(object) || arguments::number(object)?.is_some() {
        nested::from_values(object, options)
    } else if object.is_instance_of::<PyString>() {
        Err(refusal("DLPack cannot describe a string; encode it as bytes first"))
    } else if let Some(description) = object.getattr_opt(intern!(py, "__cuda_array_interface__"))? {
        ordered(interface::take_cuda(object, &description)?, options)
    } else if buffer::is_buffer(object) {
        buffer::take(object)
    } else if let Some(description) = object.getattr_opt(intern!(py, "__array_interface__"))? {
        interface::take_host(object, &description)
    } else if object.hasattr(intern!(py, "__array__"))? {
        by_array_method(object, options)
    } else {
        Err(wrong_type(object, "a tensor, a buffer, a number or nested lists of numbers"))
    }
}

const ARRAY_METHOD_COPIES: &str = "the object's __array__ gives only a copy";

/// What `__array__` returns.
fn by_array_method(object: &Bound<'_, PyAny>, options: Options) -> PyResult<Source> {
    let (py, method) = (object.py(), intern!(object.py(), "__array__"));
    let take = |array: Bound<'_, PyAny>| {
        if array.get_type().is(object.get_type()) {
            return Err(wrong_type(&array, "an object whose __array__ returns an array"));
        }
        // Some copy whatever they are told.
        let is_numpy =
            Origin::of(&array)?.profile.is_some_and(|profile| profile.package == "numpy");
        let is_copy = is_numpy && numpy::Api::get(py)?.is_sole_holder(&array);
        let source = producer(&array, Options::default())?;
        Ok(if is_copy { source.copied(ARRAY_METHOD_COPIES) } else { source })
    };
    if options.copies == Copies::Allowed {
        return take(object.call_method0(method)?);
    }
    match object.call_method(method, (), Some(&[("copy", false)].into_py_dict(py)?)) {
        Ok(array) => take(array),
        // It is older than the keyword, but two copies would not be at one address.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            let source = take(object.call_method0(method)?)?;
            let is_shared = !matches!(source.sharing, Sharing::Copied(_))
                && take(object.call_method0(method)?)?.tensor.data_ptr()
                    == source.tensor.data_ptr();
            Ok(if is_shared { source } else { source.copied(ARRAY_METHOD_COPIES) })
        }
        // NumPy asks for the first of these, and polars raises the second.
        Err(error)
            if error.is_instance_of::<PyValueError>(py)
                || error.is_instance_of::<PyRuntimeError>(py)
                || error.is_instance_of::<PyBufferError>(py) =>
        {
            if options.copies == Copies::Forbidden {
                return Err(copy_required(py, ARRAY_METHOD_COPIES, Some(error)));
            }
            Ok(take(object.call_method0(method)?)?.copied(ARRAY_METHOD_COPIES))
        }
        Err(error) => Err(error),
    }
}
