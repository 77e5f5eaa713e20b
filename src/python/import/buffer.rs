//! Importing through the buffer protocol.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::slice;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use super::strided::Strided;
use crate::handover::Source;
use crate::python::{lifetime, typestr};
use crate::{DType, Device, Tensor};

pub(super) fn is_buffer(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: any object can be asked.
    unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) != 0 }
}

/// Shares the buffer of `object`, which cannot be resized or closed until the tensor is gone.
pub(super) fn from_buffer(object: &Bound<'_, PyAny>) -> PyResult<Source> {
    lifetime::watch_for_exit(object.py())?;
    // A memoryview of our own holds the export, and fills in what an exporter may leave out.
    let holder = PyMemoryView::from(object)?.into_any();
    let mut view = MaybeUninit::<ffi::Py_buffer>::uninit();
    // SAFETY: on success the view is filled in, with arrays and a format that belong to `holder`
    // and so outlast its release.
    unsafe {
        if ffi::PyObject_GetBuffer(holder.as_ptr(), view.as_mut_ptr(), ffi::PyBUF_RECORDS_RO) != 0 {
            return Err(PyErr::fetch(object.py()));
        }
        let ffi::Py_buffer { buf, itemsize, readonly, ndim, format, shape, strides, .. } =
            view.assume_init_read();
        ffi::PyBuffer_Release(view.as_mut_ptr());
        let per_axis = |values: *mut isize| {
            if ndim == 0 { &[] } else { slice::from_raw_parts(values, ndim as usize) }
        };
        let description = Strided {
            data: buf.cast(),
            device: Device::CPU,
            stored: typestr::parse_format(
                &CStr::from_ptr(format).to_string_lossy(),
                itemsize as usize,
            )?,
            shape: per_axis(shape),
            byte_strides: Some(per_axis(strides)),
            readonly: readonly != 0,
        };
        description.into_source(holder)
    }
}

/// Shares a contiguous buffer of any format as plain bytes.
pub(in crate::python) fn bytes_of(object: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let view = PyMemoryView::from(object)?;
    // Writing over object pointers would crash the interpreter.
    let format = view.getattr("format")?.to_string();
    if format.split(':').step_by(2).any(|codes| codes.contains('O')) {
        return Err(typestr::unsupported(b'O', &format!("format {format:?}")));
    }
    // A memoryview with a zero extent cannot be cast.
    if !view.getattr("nbytes")?.is_truthy()? {
        let empty = Tensor::zeros(&[0], DType::U8)?;
        return Ok(if view.getattr("readonly")?.is_truthy()? {
            empty.to_readonly()
        } else {
            empty
        });
    }
    Ok(from_buffer(&view.call_method1("cast", ("B",))?)?.tensor)
}
