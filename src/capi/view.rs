//! Views.

use std::ffi::c_int;

use super::arguments::{array, count, dtype_with, extents, signed_shape};
use super::status::output_tensor;
use super::{borrow, dlb_tensor};
use crate::ffi::DLDataType;
use crate::layout::PerAxis;
use crate::{Error, Index, MAX_RANK, Result};

const DLB_INDEX_AT: i32 = 1;
const DLB_INDEX_SLICE: i32 = 2;
const DLB_INDEX_ELLIPSIS: i32 = 3;
const DLB_INDEX_NEW_AXIS: i32 = 4;
const DLB_NO_BOUND: i64 = i64::MIN;

/// An index can remove every axis, add as many again, and have an ellipsis.
const MAX_INDICES: i32 = 2 * MAX_RANK as i32 + 1;

#[repr(C)]
pub struct dlb_index {
    kind: i32,
    start: i64,
    stop: i64,
    step: i64,
}

impl dlb_index {
    fn read(&self) -> Result<Index> {
        let bound = |bound| (bound != DLB_NO_BOUND).then_some(bound as isize);
        let &Self { kind, start, stop, step } = self;
        match kind {
            DLB_INDEX_AT => Ok(Index::At(start as isize)),
            DLB_INDEX_SLICE => {
                Ok(Index::Slice { start: bound(start), stop: bound(stop), step: step as isize })
            }
            DLB_INDEX_ELLIPSIS => Ok(Index::Ellipsis),
            DLB_INDEX_NEW_AXIS => Ok(Index::NewAxis),
            _ => Err(Error::invalid(format!("{kind} is no kind of index; use a DLB_INDEX_ value"))),
        }
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_slice(
    t: *const dlb_tensor,
    index: *const dlb_index,
    len: i32,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: `t` is live, `index` has `len` entries, and `out` is writable.
    unsafe {
        output_tensor("dlb_slice", out, || {
            if len > MAX_INDICES {
                return Err(Error::invalid(format!("{len} indices suit no tensor; pass fewer")));
            }
            let index = array("the index", index, len)?.iter().map(dlb_index::read);
            borrow(t)?.slice(&index.collect::<Result<Vec<_>>>()?)
        })
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_permute(
    t: *const dlb_tensor,
    axes: *const i32,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: `t` is live, `axes` has an entry for each of its axes, and `out` is writable.
    unsafe {
        output_tensor("dlb_permute", out, || {
            let tensor = borrow(t)?;
            let axes = array("axes", axes, tensor.ndim() as i32)?;
            tensor.permute(&axes.iter().map(|&axis| axis as isize).collect::<PerAxis<_>>())
        })
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_swap_axes(
    t: *const dlb_tensor,
    a: i32,
    b: i32,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: `t` is live, and `out` is writable.
    unsafe { output_tensor("dlb_swap_axes", out, || borrow(t)?.swap_axes(a as isize, b as isize)) }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_transpose(t: *const dlb_tensor, out: *mut *mut dlb_tensor) -> c_int {
    // SAFETY: `t` is live, and `out` is writable.
    unsafe { output_tensor("dlb_transpose", out, || Ok(borrow(t)?.transposed())) }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_squeeze(
    t: *const dlb_tensor,
    axis: i32,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: `t` is live, and `out` is writable.
    unsafe { output_tensor("dlb_squeeze", out, || borrow(t)?.squeeze(axis as isize)) }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_unsqueeze(
    t: *const dlb_tensor,
    axis: i32,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: `t` is live, and `out` is writable.
    unsafe { output_tensor("dlb_unsqueeze", out, || borrow(t)?.unsqueeze(axis as isize)) }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_broadcast_to(
    t: *const dlb_tensor,
    shape: *const i64,
    ndim: i32,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: `t` is live, `shape` has `ndim` extents, and `out` is writable.
    unsafe {
        output_tensor("dlb_broadcast_to", out, || borrow(t)?.broadcast_to(extents(shape, ndim)?))
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_reshape(
    t: *const dlb_tensor,
    shape: *const i64,
    ndim: i32,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: `t` is live, `shape` has `ndim` extents, and `out` is writable.
    unsafe { output_tensor("dlb_reshape", out, || borrow(t)?.reshape(signed_shape(shape, ndim)?)) }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_collapse(t: *const dlb_tensor, out: *mut *mut dlb_tensor) -> c_int {
    // SAFETY: `t` is live, and `out` is writable.
    unsafe { output_tensor("dlb_collapse", out, || Ok(borrow(t)?.collapsed())) }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_flatten(
    t: *const dlb_tensor,
    first: i32,
    last: i32,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: `t` is live, and `out` is writable.
    unsafe {
        output_tensor("dlb_flatten", out, || borrow(t)?.flatten(first as isize, last as isize))
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_flatten_to(
    t: *const dlb_tensor,
    ndim: i32,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: `t` is live, and `out` is writable.
    unsafe {
        output_tensor("dlb_flatten_to", out, || borrow(t)?.flatten_to(count("the shape", ndim)?))
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_flatten_around(
    t: *const dlb_tensor,
    first: i32,
    last: i32,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: `t` is live, and `out` is writable.
    unsafe {
        output_tensor("dlb_flatten_around", out, || {
            borrow(t)?.flatten_around(first as isize, last as isize)
        })
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_view(
    t: *const dlb_tensor,
    dtype: DLDataType,
    flags: u64,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: `t` is live, and `out` is writable.
    unsafe { output_tensor("dlb_view", out, || borrow(t)?.view(dtype_with(dtype, flags)?)) }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_reinterpret(
    t: *const dlb_tensor,
    shape: *const i64,
    ndim: i32,
    dtype: DLDataType,
    flags: u64,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: `t` is live, `shape` has `ndim` extents, and `out` is writable.
    unsafe {
        output_tensor("dlb_reinterpret", out, || {
            borrow(t)?.reinterpret(extents(shape, ndim)?, dtype_with(dtype, flags)?)
        })
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_to_readonly(t: *const dlb_tensor, out: *mut *mut dlb_tensor) -> c_int {
    // SAFETY: `t` is live, and `out` is writable.
    unsafe { output_tensor("dlb_to_readonly", out, || Ok(borrow(t)?.to_readonly())) }
}
