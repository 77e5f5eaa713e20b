//! `__array__`, which may copy and cast.

use pyo3::exceptions::{PyBufferError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use super::{array_like, masks, nested, producer};
use crate::DType;
use crate::handover::{Imported, Sharing};
use crate::py_once::intern;
use crate::python::casts::{Checks, is_inexact};
use crate::python::frameworks::{ArrayType, Route};
use crate::python::protocols::{Copies, Options, numpy, unless_copied};
use crate::python::values::errors::{copy_required, wrong_type};
use crate::python::values::{arguments, typestr};

const COPIES: &str = "the object's __array__ gives only a copy";

/// NumPy's letter for the kind of the object's elements, if it tells.
fn kind_of(object: &Bound<'_, PyAny>) -> Option<char> {
    object.getattr("dtype").and_then(|dtype| dtype.getattr("kind")?.extract()).ok()
}

/// Whether NumPy would cast the object's values to `dtype` as we do. It does not saturate floats into
/// integers, and drops imaginary parts.
fn casts_alike(object: &Bound<'_, PyAny>, dtype: DType) -> bool {
    match kind_of(object) {
        Some('b' | 'i' | 'u') => true,
        Some('f') | None => !dtype.lane().is_integer(),
        Some('c') => dtype.is_complex(),
        _ => false,
    }
}

/// Calls the method. An error of the object's own passes through.
fn call(object: &Bound<'_, PyAny>, options: Options, must_share: bool) -> PyResult<Imported> {
    let py = object.py();
    let method = object.getattr(intern!(py, "__array__"))?;
    let keywords = must_share.then(|| [("copy", false)].into_py_dict(py)).transpose()?;
    let ask_for =
        |dtype| method.call((numpy::Api::get(py)?.descriptor(py, dtype)?,), keywords.as_ref());
    let plainly = || method.call((), keywords.as_ref());

    let is_checked = options.checks != Checks::Nothing;
    let wanted = options.dtype.filter(|&dtype| !is_checked && typestr::format_of(dtype).is_some());
    let mut array = match wanted.filter(|&dtype| casts_alike(object, dtype)).map(ask_for) {
        // The oldest `__array__` methods take no arguments at all.
        Some(Err(error)) if error.is_instance_of::<PyTypeError>(py) => plainly()?,
        Some(array) => array?,
        None => plainly()?,
    };
    // Only the object itself can make numbers of values that have no common type.
    match (options.dtype.filter(|_| kind_of(&array) == Some('O')), wanted) {
        (None, _) => {}
        (_, Some(dtype)) => array = ask_for(dtype)?,
        (Some(dtype), _) if dtype.is_complex() => array = ask_for(DType::COMPLEX128)?,
        (Some(dtype), _) if is_inexact(dtype) => array = ask_for(DType::F64)?,
        // No one type of NumPy's would show both a fraction and every digit of an integer.
        _ => {
            return Ok(nested::from_values(&array.call_method0("tolist")?, options)?.copied(COPIES));
        }
    }
    if array.get_type().is(object.get_type()) {
        return Err(wrong_type(&array, "an object whose __array__ returns an array"));
    }
    take_result(&array)
}

/// Takes the array that such a method has returned.
pub(super) fn take_result(array: &Bound<'_, PyAny>) -> PyResult<Imported> {
    let is_copy = is_unseen(array)?;
    let source = producer(array, Options::default())?;
    Ok(if is_copy { source.copied(COPIES) } else { source })
}

/// Some objects copy even under `copy=False`, which an array that nobody else holds gives away.
fn is_unseen(array: &Bound<'_, PyAny>) -> PyResult<bool> {
    let is_numpy = matches!(ArrayType::of(array)?.route, Some(Route::NumPy));
    Ok(is_numpy && numpy::Api::get(array.py())?.is_sole_holder(array))
}

/// What the copy would be like, if that will do and the object tells.
fn foresee(object: &Bound<'_, PyAny>, options: Options) -> Option<Imported> {
    if !options.foresees() {
        return None;
    }
    let mut shape = arguments::shape(&object.getattr("shape").ok()?).ok()?;
    if let Ok(dtype) = object.getattr("dtype").and_then(|dtype| arguments::dtype(&dtype)) {
        return Imported::foreseen(&shape, dtype, COPIES).ok();
    }
    // A frame has no one data type, but its first row has that of the whole.
    let row = call(&object.call_method1("head", (1,)).ok()?, options, false).ok()?;
    shape.truncate(1);
    shape.extend(row.tensor.shape().iter().skip(1).copied());
    Imported::foreseen(&shape, row.dtype(), COPIES).ok()
}

pub(super) fn take(object: &Bound<'_, PyAny>, options: Options) -> PyResult<Imported> {
    let (py, plainly) = (object.py(), || call(object, options, false));
    if masks::is_lazy(object)? {
        if options.copies == Copies::Forbidden {
            return Err(copy_required(py, COPIES, None));
        }
        if let Some(foreseen) = foresee(object, options) {
            return Ok(foreseen);
        }
        let computed = object.call_method0("compute")?;
        let is_copy = options.copies == Copies::Reported || is_unseen(&computed)?;
        let source = array_like(&computed, options.for_part())?;
        return Ok(if is_copy { source.copied(COPIES) } else { source });
    }
    if options.copies == Copies::Allowed {
        return plainly();
    }
    let error = match call(object, options, true) {
        Ok(source) => {
            return Ok(unless_copied(source, COPIES, || call(object, options, true)));
        }
        Err(error) => error,
    };
    // A method from before NumPy 2 has no `copy` keyword.
    if error.is_instance_of::<PyTypeError>(py) {
        let source = unless_copied(plainly()?, COPIES, plainly);
        return Ok(match source.sharing() {
            Sharing::Borrowed => source.with_sharing(Sharing::Unsure("an __array__ without copy=")),
            _ => source,
        });
    }
    // To refuse `copy=False`, NumPy asks for a `ValueError`, and polars raises a `RuntimeError`.
    let is_refusal = error.is_instance_of::<PyValueError>(py)
        || error.is_instance_of::<PyRuntimeError>(py)
        || error.is_instance_of::<PyBufferError>(py);
    match options.copies {
        _ if !is_refusal => Err(error),
        Copies::Forbidden => Err(copy_required(py, COPIES, Some(error))),
        _ => foresee(object, options).map_or_else(|| Ok(plainly()?.copied(COPIES)), Ok),
    }
}
