//! The buffer protocol, and `bytes`.

use std::ffi::{CStr, c_int};
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::atomic::AtomicPtr;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyMemoryView, PyType};

use super::strided::Strided;
use crate::handover::Imported;
use crate::py_once::PyOnce;
use crate::python::libtorch::raw_bytes;
use crate::python::values::errors::refusal;
use crate::python::values::typestr;
use crate::python::work::run_on;
use crate::python::{owner, transport};
use crate::{DType, Device, Error, ErrorKind, Tensor};

pub(crate) fn is_buffer(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: any object can be asked.
    unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) != 0 }
}

/// A memoryview of `object` that is ours alone.
pub(super) fn view_of<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyMemoryView>> {
    // A view of a memoryview joins its family, whose count CPython changes without atomics. Through
    // a `PickleBuffer` it is an export instead, and those are counted safely.
    if cfg!(Py_GIL_DISABLED) && object.is_instance_of::<PyMemoryView>() {
        static EXPORT: PyOnce<Py<PyType>> = PyOnce::new();
        let export = EXPORT.import(object.py(), "pickle", "PickleBuffer")?;
        return PyMemoryView::from(&export.call1((object,))?);
    }
    PyMemoryView::from(object)
}

/// An export, to be dropped with the interpreter attached. It stays where it is, as it may point into itself.
struct Export(NonNull<ffi::Py_buffer>);

// SAFETY: any attached thread may release a buffer.
unsafe impl Send for Export {}

impl Export {
    fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let view = NonNull::from(Box::leak(Box::new(ffi::Py_buffer::new())));
        // SAFETY: the view is ours. After a failure there is nothing in it to release.
        unsafe {
            if ffi::PyObject_GetBuffer(object.as_ptr(), view.as_ptr(), ffi::PyBUF_FULL_RO) != 0 {
                drop(Box::from_raw(view.as_ptr()));
                return Err(PyErr::fetch(object.py()));
            }
        }
        Ok(Self(view))
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        // SAFETY: the thread is attached, and the view was filled in and boxed by `of`.
        unsafe {
            ffi::PyBuffer_Release(self.0.as_ptr());
            drop(Box::from_raw(self.0.as_ptr()));
        }
    }
}

/// Shares the buffer of `object`, which cannot be resized or closed until the tensor is gone.
pub(crate) fn take(object: &Bound<'_, PyAny>) -> PyResult<Imported> {
    // The caller's own memoryview can still be released.
    let own_view = object.is_instance_of::<PyMemoryView>().then(|| view_of(object)).transpose()?;
    let export = Export::of(own_view.as_ref().map_or(object, |view| view.as_any()))?;
    // SAFETY: the view is filled in, and its arrays, its format and its memory last until its release.
    unsafe {
        let ffi::Py_buffer {
            buf,
            len,
            itemsize,
            readonly,
            ndim,
            format,
            shape,
            strides,
            suboffsets,
            ..
        } = export.0.read();
        let per_axis = |values: *mut isize| match ndim {
            ..=0 => Some(&[][..]),
            _ => (!values.is_null()).then(|| slice::from_raw_parts(values, ndim as usize)),
        };
        if per_axis(suboffsets).is_some_and(|offsets| offsets.iter().any(|&it| it >= 0)) {
            return Err(refusal(
                "DLPack cannot describe a buffer of pointers to rows; copy it first",
            ));
        }
        // An exporter may leave out a format of bytes, row-major strides, and the shape of one axis.
        let format = if format.is_null() { c"B" } else { CStr::from_ptr(format) };
        let flat = [len / itemsize.max(1)];
        let description = Strided {
            data: buf.cast(),
            device: Device::CPU,
            stored: typestr::parse_format(&format.to_string_lossy(), itemsize as usize)?,
            shape: per_axis(shape).unwrap_or(&flat),
            byte_strides: per_axis(shape).and(per_axis(strides)),
            readonly: readonly != 0,
        };
        Ok(description.into_imported_with(|| owner::released_attached(export))?)
    }
}

/// Shares a contiguous buffer of any format as plain bytes.
pub(crate) fn bytes_of(object: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let view = view_of(object)?;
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
    Ok(take(&view.call_method1("cast", ("B",))?)?.tensor)
}

/// Fills in `view` for `holder`, the object that holds `tensor`.
///
/// # Safety
/// `view` must be writable, and go to [`release`] if this succeeds.
pub(crate) unsafe fn fill(
    holder: &Bound<'_, PyAny>,
    tensor: &Tensor,
    view: *mut ffi::Py_buffer,
    flags: c_int,
) -> PyResult<()> {
    // SAFETY: the view is writable. The protocol asks for this on failure.
    unsafe { (*view).obj = ptr::null_mut() };
    let asks = |flag| flags & flag == flag;
    if raw_bytes::is_asked_by_torch(holder.py(), flags) {
        return Err(refusal(
            "torch would take the tensor for raw bytes; call convert(t, \"torch\"), or pass memoryview(t) if that is meant",
        ));
    }
    tensor.require_host()?;
    tensor.block.note_export();
    let dtype = tensor.dtype();
    let format = match typestr::format_of(dtype) {
        _ if dtype.is_packed() => None,
        None if !asks(ffi::PyBUF_FORMAT) => Some(c""),
        format => format,
    };
    let format = format.ok_or_else(|| {
        refusal(format!(
            "the buffer protocol has no format for {dtype}; call view(\"uint8\") first"
        ))
    })?;
    if asks(ffi::PyBUF_WRITABLE) && tensor.is_readonly() {
        return Err(refusal("a writable buffer was asked of a read-only tensor; call copy first"));
    }
    let (is_row_major, is_column_major) =
        (tensor.is_contiguous(), || tensor.transposed().is_contiguous());
    let has_order = match () {
        _ if asks(ffi::PyBUF_C_CONTIGUOUS) || !asks(ffi::PyBUF_STRIDES) => is_row_major,
        _ if asks(ffi::PyBUF_F_CONTIGUOUS) => is_column_major(),
        _ if asks(ffi::PyBUF_ANY_CONTIGUOUS) => is_row_major || is_column_major(),
        _ => true,
    };
    if !has_order {
        return Err(refusal(
            "a contiguous buffer was asked of a strided tensor; call contiguous first",
        ));
    }

    let size = dtype.size() as isize;
    let canonical = tensor.clone().with_canonical_strides();
    let mut strides: Box<Vec<isize>> =
        Box::new(canonical.strides().iter().map(|stride| stride.wrapping_mul(size)).collect());
    let if_asked = |flag, pointer: *mut isize| {
        if asks(flag) && tensor.ndim() > 0 { pointer } else { ptr::null_mut() }
    };
    // SAFETY: the view is writable. The shape lives as long as `holder`, the strides until release.
    let view = unsafe { &mut *view };
    view.buf = NonNull::new(tensor.data_ptr().cast())
        .unwrap_or(NonNull::<u128>::dangling())
        .as_ptr()
        .cast();
    view.len = tensor.nbytes() as isize;
    view.itemsize = size;
    view.readonly = tensor.is_readonly().into();
    view.ndim = if asks(ffi::PyBUF_ND) { tensor.ndim() as c_int } else { 1 };
    view.format =
        if asks(ffi::PyBUF_FORMAT) { format.as_ptr().cast_mut() } else { ptr::null_mut() };
    view.shape = if_asked(ffi::PyBUF_ND, tensor.shape().as_ptr().cast_mut().cast());
    view.strides = if_asked(ffi::PyBUF_STRIDES, strides.as_mut_ptr());
    view.suboffsets = ptr::null_mut();
    view.internal = Box::into_raw(strides).cast();
    view.obj = holder.clone().into_ptr();
    Ok(())
}

/// # Safety
/// `view` must have come from [`fill`], and not have been released.
pub(crate) unsafe fn release(view: *mut ffi::Py_buffer) {
    // SAFETY: `fill` leaked this box.
    drop(unsafe { Box::from_raw((*view).internal.cast::<Vec<isize>>()) });
}

pub(crate) fn to_bytes<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    if !tensor.device().is_reachable() {
        return to_bytes(py, &transport::reachable(py, tensor.clone().into())?.tensor);
    }
    let nbytes = tensor.nbytes();
    // SAFETY: a new bytes object may be filled until it is shared, and has room for `nbytes`.
    unsafe {
        let bytes = Bound::from_owned_ptr_or_err(
            py,
            ffi::PyBytes_FromStringAndSize(ptr::null(), nbytes as isize),
        )
        .map_err(|_| Error::from(ErrorKind::OutOfMemory { bytes: nbytes, device: Device::CPU }))?;
        let data = AtomicPtr::new(ffi::PyBytes_AsString(bytes.as_ptr()).cast());
        run_on(py, nbytes, tensor.device(), || tensor.copy_to_raw(data.into_inner(), nbytes))?;
        Ok(bytes)
    }
}
