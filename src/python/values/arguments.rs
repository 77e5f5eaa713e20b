//! Python arguments as Rust values.

use arrayvec::ArrayVec;
use pyo3::exceptions::{PyIndexError, PyOverflowError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyComplex, PyEllipsis, PyFloat, PyInt, PyList, PySlice, PyTuple};

pub(crate) use super::devices::parse as device;
pub(crate) use super::dtype::parse as dtype;
use super::errors::{raise, type_name, wrong_type};
use crate::handover::Wording;
use crate::layout::{PerAxis, check_rank};
use crate::python::daemon;
use crate::python::downcast::Downcast;
use crate::{Complex, CopyMode, Index, MAX_RANK, Request, Scalar};

/// An argument that may be left out or `None`.
pub(crate) type Argument<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

#[inline]
pub(crate) fn copy_mode(copy: Option<bool>) -> CopyMode {
    match copy {
        None => CopyMode::IfNeeded,
        Some(true) => CopyMode::Always,
        Some(false) => CopyMode::Never,
    }
}

/// What the keywords of these names ask for.
#[inline(always)]
pub(crate) fn request(
    to_dtype: Option<&Bound<'_, PyAny>>,
    to_device: Option<&Bound<'_, PyAny>>,
    copy: Option<bool>,
) -> PyResult<Request> {
    Ok(Request {
        dtype: to_dtype.map(dtype).transpose()?,
        device: to_device.map(device).transpose()?,
        copy: copy_mode(copy),
        wording: Wording::Keywords,
        ..Request::new()
    })
}

/// An extent or an axis.
#[inline(always)]
pub(crate) fn integer(object: &Bound<'_, PyAny>) -> PyResult<isize> {
    if !object.is_exact_instance_of::<PyInt>() {
        // Its `__index__` may run before the function that it is an argument of.
        daemon::guard_this_thread();
    }
    object.extract().map_err(|error: PyErr| {
        if error.is_instance_of::<PyOverflowError>(object.py()) {
            raise::<PyValueError>("an extent or axis does not fit in 64 bits; use a smaller one")
        } else {
            wrong_type(object, "integers for extents and axes")
        }
    })
}

/// One integer, or any iterable of them.
#[inline]
pub(crate) fn integers(object: &Bound<'_, PyAny>, out: &mut PerAxis<isize>) -> PyResult<()> {
    if let Some(tuple) = object.if_instance::<PyTuple>() {
        check_rank(out.len() + tuple.len())?;
        for item in tuple.iter_borrowed() {
            out.push(integer(&item)?);
        }
    } else if !object.is_instance_of::<PyInt>()
        && let Ok(items) = object.try_iter()
    {
        for item in items {
            check_rank(out.len() + 1)?;
            out.push(integer(&item?)?);
        }
    } else {
        out.push(integer(object)?);
    }
    Ok(())
}

/// A positional argument that may be left out. Unlike an `Option`, it tells that from `None`.
pub(crate) struct Positional<'a, 'py>(pub Option<Borrowed<'a, 'py, PyAny>>);

impl<'a, 'py> FromPyObject<'a, 'py> for Positional<'a, 'py> {
    type Error = std::convert::Infallible;

    #[inline]
    fn extract(object: Borrowed<'a, 'py, PyAny>) -> Result<Self, Self::Error> {
        Ok(Self(Some(object)))
    }
}

/// `f(2, 3)` and `f((2, 3))` alike, from the `first` few arguments and `more`.
#[inline]
pub(crate) fn spread(
    first: &[Positional<'_, '_>],
    more: &Bound<'_, PyTuple>,
    out: &mut PerAxis<isize>,
) -> PyResult<()> {
    match first {
        [] if more.len() == 1 => return integers(&*more.get_borrowed_item(0)?, out),
        [Positional(Some(only)), Positional(None), ..] => return integers(only, out),
        _ => {}
    }
    for argument in first.iter().map_while(|argument| argument.0) {
        out.push(integer(&argument)?);
    }
    if more.is_empty() { Ok(()) } else { integers(more, out) }
}

pub(crate) fn shape(object: &Bound<'_, PyAny>) -> PyResult<PerAxis<usize>> {
    let mut extents = PerAxis::new();
    integers(object, &mut extents)?;
    let negative =
        |_| raise::<PyValueError>(format!("{extents:?} is not a shape; use extents of 0 or more"));
    extents.iter().map(|&extent| usize::try_from(extent).map_err(negative)).collect()
}

/// Room to pick from every axis, add as many, and have an ellipsis.
pub(crate) type Indices = ArrayVec<Index, { 2 * MAX_RANK + 1 }>;

#[inline]
pub(crate) fn index(entries: &Bound<'_, PyTuple>, out: &mut Indices) -> PyResult<()> {
    if entries.len() > out.capacity() {
        return Err(raise::<PyIndexError>(format!(
            "{} indices are too many; give one for each axis",
            entries.len()
        )));
    }
    for entry in entries.iter_borrowed() {
        out.push(index_entry(&entry)?);
    }
    Ok(())
}

#[inline(always)]
pub(crate) fn index_entry(entry: &Bound<'_, PyAny>) -> PyResult<Index> {
    let py = entry.py();
    if entry.is_exact_instance_of::<PySlice>() {
        let (mut start, mut stop, mut step) = (0, 0, 0);
        // SAFETY: it is a slice, and the outputs are ours.
        if unsafe { ffi::PySlice_Unpack(entry.as_ptr(), &mut start, &mut stop, &mut step) } != 0 {
            return Err(PyErr::fetch(py));
        }
        return Ok(Index::Slice { start: Some(start), stop: Some(stop), step });
    }
    if entry.is_none() {
        return Ok(Index::NewAxis);
    }
    if entry.is(PyEllipsis::get(py)) {
        return Ok(Index::Ellipsis);
    }
    // To NumPy, a bool or an array of one element is a mask or a list of positions.
    let is_advanced = !entry.is_exact_instance_of::<PyInt>()
        && (entry.is_instance_of::<PyBool>()
            || entry.is_instance_of::<PyList>()
            || entry.len().is_ok()
            || entry
                .getattr("dtype")
                .and_then(|name| dtype(&name))
                .is_ok_and(|kind| kind == crate::DType::BOOL));
    match entry.extract() {
        Ok(position) if !is_advanced => Ok(Index::At(position)),
        Err(error) if error.is_instance_of::<PyOverflowError>(py) => {
            Err(raise::<PyIndexError>("an index does not fit in 64 bits; use one below the extent"))
        }
        _ => Err(raise::<PyIndexError>(format!(
            "{} cannot index a view; use integers, slices, ... and None",
            type_name(entry)
        ))),
    }
}

#[inline]
pub(crate) fn whole_number(integer: &Bound<'_, PyInt>) -> PyResult<i128> {
    let too_large =
        |_| raise::<PyValueError>("an integer has more than 128 bits; pass it as a float");
    integer.extract::<i64>().map(i128::from).or_else(|_| integer.extract().map_err(too_large))
}

/// The value of a Python `bool`, `int`, `float` or `complex`.
pub(crate) fn number(object: &Bound<'_, PyAny>) -> PyResult<Option<Scalar>> {
    Ok(Some(if let Some(value) = object.if_instance::<PyFloat>() {
        Scalar::Float(value.value())
    } else if let Some(value) = object.if_instance::<PyBool>() {
        Scalar::Bool(value.is_true())
    } else if let Some(value) = object.if_instance::<PyInt>() {
        Scalar::Int(whole_number(value)?)
    } else if let Some(value) = object.if_instance::<PyComplex>() {
        Scalar::Complex(Complex::new(value.real(), value.imag()))
    } else {
        return Ok(None);
    }))
}
