//! A tensor's elements as Python numbers, lists and bytes.
//!
//! These use the C API directly, because PyO3's constructors panic when memory runs out.

use std::ptr;
use std::sync::atomic::AtomicPtr;

use pyo3::ffi;
use pyo3::prelude::*;

use crate::python::streams;
use crate::storage::try_with_capacity;
use crate::{Device, Error, ErrorKind, Scalar, Tensor};

fn number(py: Python<'_>, value: Scalar) -> PyResult<Bound<'_, PyAny>> {
    // SAFETY: each call returns a new reference, or NULL with an exception set.
    unsafe {
        let object = match value {
            Scalar::Bool(value) => ffi::PyBool_FromLong(value.into()),
            Scalar::Float(value) => ffi::PyFloat_FromDouble(value),
            Scalar::Complex(value) => ffi::PyComplex_FromDoubles(value.re, value.im),
            Scalar::Int(value) => match i64::try_from(value) {
                Ok(value) => ffi::PyLong_FromLongLong(value),
                Err(_) => return Ok(value.into_pyobject(py)?.into_any()),
            },
        };
        Bound::from_owned_ptr_or_err(py, object)
    }
}

fn nest<'py>(
    py: Python<'py>,
    shape: &[usize],
    values: &mut impl Iterator<Item = Scalar>,
) -> PyResult<Bound<'py, PyAny>> {
    let Some((&extent, inner)) = shape.split_first() else {
        return number(py, values.next().expect("there is a value for each index"));
    };
    py.check_signals()?;
    // SAFETY: each slot of the new list is given a reference once. A list that is dropped half
    // filled is valid, and nobody else has seen it.
    unsafe {
        let list = Bound::from_owned_ptr_or_err(py, ffi::PyList_New(extent as isize))?;
        for position in 0..extent as isize {
            ffi::PyList_SetItem(list.as_ptr(), position, nest(py, inner, values)?.into_ptr());
        }
        Ok(list)
    }
}

/// Nested lists of a host tensor's values, with one more level for the lanes of a vector.
pub(in crate::python) fn to_list<'py>(
    py: Python<'py>,
    tensor: &Tensor,
) -> PyResult<Bound<'py, PyAny>> {
    let lanes = Some(usize::from(tensor.dtype().lanes())).filter(|&lanes| lanes > 1);
    let shape: Vec<_> = tensor.shape().iter().copied().chain(lanes).collect();
    // A broadcast can have more entries than memory has room for. Find that out before filling it.
    let entries = shape
        .iter()
        .take_while(|&&extent| extent > 0)
        .fold(1usize, |len, &extent| len.saturating_mul(extent));
    std::hint::black_box(try_with_capacity::<usize>(entries)?);
    nest(py, &shape, &mut tensor.scalars()?)
}

pub(in crate::python) fn to_bytes<'py>(
    py: Python<'py>,
    tensor: &Tensor,
) -> PyResult<Bound<'py, PyAny>> {
    let nbytes = tensor.nbytes();
    // SAFETY: a new bytes object may be filled until it is shared, and has room for `nbytes`.
    unsafe {
        let bytes = Bound::from_owned_ptr_or_err(
            py,
            ffi::PyBytes_FromStringAndSize(ptr::null(), nbytes as isize),
        )
        .map_err(|_| Error::from(ErrorKind::OutOfMemory { bytes: nbytes, device: Device::CPU }))?;
        let data = AtomicPtr::new(ffi::PyBytes_AsString(bytes.as_ptr()).cast());
        streams::bulk(py, nbytes, &[], tensor.device(), || {
            tensor.copy_to_raw(data.into_inner(), nbytes)
        })?;
        Ok(bytes)
    }
}
