//! C's arguments, checked and turned into Rust's.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::slice;

use crate::cuda::Stream;
use crate::ffi::{DLDataType, DLTensor, DlpackFlags};
use crate::layout::check_rank;
use crate::storage::Description;
use crate::{DType, Error, Result, Tensor};

pub(crate) const DLB_READ_ONLY: u64 = 1;
pub(crate) const DLB_PADDED: u64 = 4;

const _: () = assert!(
    DLB_READ_ONLY == DlpackFlags::READ_ONLY.bits()
        && DLB_PADDED == DlpackFlags::IS_SUBBYTE_TYPE_PADDED.bits()
);

pub(crate) fn pointer<T>(what: &str, pointer: *const T) -> Result<NonNull<T>> {
    NonNull::new(pointer.cast_mut()).filter(|pointer| pointer.is_aligned()).ok_or_else(|| {
        let fault = if pointer.is_null() { "NULL" } else { "misaligned" };
        Error::invalid(format!("{what} is {fault}; pass a valid pointer"))
    })
}

pub(crate) fn count(what: &str, count: i32) -> Result<usize> {
    usize::try_from(count)
        .map_err(|_| Error::invalid(format!("{what} has a length of {count}; pass 0 or more")))
}

/// # Safety
/// `values` must be NULL, or point to `len` values that last for `'a`.
pub(crate) unsafe fn array<'a, T>(what: &str, values: *const T, len: i32) -> Result<&'a [T]> {
    match count(what, len)? {
        0 => Ok(&[]),
        // SAFETY: the pointer is aligned and not NULL, so by the caller's word it has `len` values.
        len => Ok(unsafe { slice::from_raw_parts(pointer(what, values)?.as_ptr(), len) }),
    }
}

/// A shape in which -1 has a meaning.
///
/// # Safety
/// As for [`array`], unless `ndim` is above the limit.
pub(crate) unsafe fn signed_shape<'a>(shape: *const i64, ndim: i32) -> Result<&'a [isize]> {
    check_rank(count("the shape", ndim)?)?;
    // SAFETY: the shape is NULL or has `ndim` values, and an `isize` is 64 bits wide.
    unsafe { array("the shape", shape.cast(), ndim) }
}

/// # Safety
/// As for [`signed_shape`].
pub(crate) unsafe fn extents<'a>(shape: *const i64, ndim: i32) -> Result<&'a [usize]> {
    // SAFETY: unless `ndim` is above the limit, the shape is NULL or has that many values.
    let shape = unsafe { signed_shape(shape, ndim) }?;
    if shape.iter().any(|&extent| extent < 0) {
        return Err(Error::invalid(format!(
            "shape {shape:?} has a negative extent; use 0 or more"
        )));
    }
    Ok(bytemuck::cast_slice(shape))
}

pub(crate) fn check_flags(flags: u64, allowed: u64) -> Result<()> {
    match flags & !allowed {
        0 => Ok(()),
        other => Err(Error::invalid(format!("flags {other:#x} mean nothing here; leave them out"))),
    }
}

pub(crate) fn dtype_with(dtype: DLDataType, flags: u64) -> Result<DType> {
    check_flags(flags, DLB_PADDED)?;
    Ok(read_flags(flags, dtype)?.0)
}

/// The data type that `flags` make of `dtype`, and whether they say read-only.
pub(crate) fn read_flags(flags: u64, dtype: DLDataType) -> Result<(DType, bool)> {
    check_flags(flags, DLB_READ_ONLY | DLB_PADDED)?;
    Ok(Description::read_flags(DlpackFlags::from_bits_retain(flags), dtype.try_into()?))
}

/// A tensor over a bare `DLTensor`.
///
/// # Safety
/// `raw` must be NULL, or be as [`Tensor::from_unowned`] requires.
pub(crate) unsafe fn bare(raw: *const DLTensor) -> Result<Tensor> {
    // SAFETY: `raw` is NULL or valid, and the caller keeps its elements for as long as the tensor.
    unsafe { Tensor::from_unowned(pointer("the DLTensor", raw)?.as_ref(), DlpackFlags::empty()) }
}

/// Runs `work` with its copies on `stream`. NULL names no stream, so that copies with the host
/// finish before they return.
///
/// # Safety
/// As for [`Stream::from_raw`].
pub(crate) unsafe fn on_stream<T>(stream: *mut c_void, work: impl FnOnce() -> T) -> T {
    // SAFETY: the caller keeps the stream, which is of a primary context, until `work` returns.
    if stream.is_null() { work() } else { unsafe { Stream::from_raw(stream) }.scope(work) }
}
