//! Exporting through the buffer protocol.

use std::ffi::c_int;
use std::ptr::{self, NonNull};

use pyo3::ffi;
use pyo3::prelude::*;

use crate::Tensor;
use crate::python::errors::refusal;
use crate::python::typestr;

/// Fills in `view` for `holder`, the object that holds `tensor`.
///
/// # Safety
/// `view` must be writable, and go to [`release`] if this succeeds.
pub(in crate::python) unsafe fn fill(
    holder: &Bound<'_, PyAny>,
    tensor: &Tensor,
    view: *mut ffi::Py_buffer,
    flags: c_int,
) -> PyResult<()> {
    // SAFETY: passed on to the caller. The protocol asks for this on failure.
    unsafe { (*view).obj = ptr::null_mut() };
    let asks = |flag| flags & flag == flag;
    tensor.require_host()?;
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
    // SAFETY: passed on to the caller. The shape lives as long as `holder`, the strides until release.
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
pub(in crate::python) unsafe fn release(view: *mut ffi::Py_buffer) {
    // SAFETY: `fill` leaked this box.
    drop(unsafe { Box::from_raw((*view).internal.cast::<Vec<isize>>()) });
}
