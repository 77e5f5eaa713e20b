//! Getting handles, giving them up, and both DLPack ABIs.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

use super::arguments::{DLB_PADDED, DLB_READ_ONLY, check_flags, dtype_with, extents, pointer};
use super::status::{output, output_tensor, run};
use super::{borrow, dlb_tensor, for_export, into_handle};
use crate::allocate::Placement;
use crate::dlpack::Managed;
use crate::ffi::{
    DLDataType, DLDevice, DLManagedTensor, DLManagedTensorVersioned, DLTensor, DlpackFlags,
};
use crate::storage::Contents;
use crate::{Result, Tensor};

fn placement(dtype: DLDataType, flags: u64, device: DLDevice) -> Result<Placement> {
    Ok(Placement::new(dtype_with(dtype, flags)?, device.try_into()?))
}

type dlb_release_fn = Option<unsafe extern "C" fn(*mut c_void)>;

/// The caller's release callback, which runs when this is dropped.
struct Release(dlb_release_fn, *mut c_void);

// SAFETY: the header says that the callback may run on any thread.
unsafe impl Send for Release {}

impl Drop for Release {
    fn drop(&mut self) {
        if let Some(release) = self.0 {
            // SAFETY: the callback came with this context, to be called once, and a value is dropped once.
            unsafe { release(self.1) }
        }
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_empty(
    shape: *const i64,
    ndim: i32,
    dtype: DLDataType,
    flags: u64,
    device: DLDevice,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: `shape` has `ndim` extents, and `out` is writable.
    unsafe {
        output_tensor("dlb_empty", out, || {
            placement(dtype, flags, device)?
                .allocate(extents(shape, ndim)?, Contents::Uninitialized)
        })
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_zeros(
    shape: *const i64,
    ndim: i32,
    dtype: DLDataType,
    flags: u64,
    device: DLDevice,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: `shape` has `ndim` extents, and `out` is writable.
    unsafe {
        output_tensor("dlb_zeros", out, || {
            placement(dtype, flags, device)?.allocate(extents(shape, ndim)?, Contents::Zeros)
        })
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_wrap(
    raw: *const DLTensor,
    flags: u64,
    release: dlb_release_fn,
    context: *mut c_void,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: `out` is writable, and the memory that `raw` describes lasts until `release`.
    unsafe {
        output_tensor("dlb_wrap", out, || {
            let release = Release(release, context);
            check_flags(flags, DLB_READ_ONLY | DLB_PADDED)?;
            let raw = pointer("the DLTensor", raw)?.read();
            Tensor::from_foreign(&raw, DlpackFlags::from_bits_retain(flags), || drop(release))
        })
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_retain(t: *const dlb_tensor) -> *mut dlb_tensor {
    // SAFETY: `t` is live.
    unsafe { borrow(t).map_or(ptr::null_mut(), |tensor| into_handle(Tensor::clone(&tensor))) }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_release(t: *mut dlb_tensor) {
    // SAFETY: `t` is live, and the caller gives its reference up.
    unsafe {
        if !t.is_null() {
            run("dlb_release", || borrow(t).map(ManuallyDrop::into_inner).map(drop));
        }
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_from_dlpack(
    src: *mut DLManagedTensor,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: the caller gives up `src`, a live managed tensor, and `out` is writable.
    unsafe { output_tensor("dlb_from_dlpack", out, || Tensor::from_dlpack_legacy(src)) }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_from_dlpack_versioned(
    src: *mut DLManagedTensorVersioned,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: the caller gives up `src`, a live managed tensor, and `out` is writable.
    unsafe { output_tensor("dlb_from_dlpack_versioned", out, || Tensor::from_dlpack(src)) }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_to_dlpack(
    t: *const dlb_tensor,
    out: *mut *mut DLManagedTensor,
) -> c_int {
    // SAFETY: `t` is live, and `out` is writable.
    unsafe {
        output(
            "dlb_to_dlpack",
            (out, ptr::null_mut()),
            || for_export(t),
            |tensor| tensor.to_dlpack_legacy().map(NonNull::as_ptr),
        )
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_to_dlpack_versioned(
    t: *const dlb_tensor,
    out: *mut *mut DLManagedTensorVersioned,
) -> c_int {
    // SAFETY: `t` is live, and `out` is writable.
    unsafe {
        output(
            "dlb_to_dlpack_versioned",
            (out, ptr::null_mut()),
            || for_export(t),
            |tensor| Ok(tensor.into_dlpack().as_ptr()),
        )
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_delete_dlpack(managed: *mut DLManagedTensor) {
    // SAFETY: the caller gives up `managed`, a live managed tensor.
    unsafe { DLManagedTensor::delete(managed.cast()) }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_delete_dlpack_versioned(managed: *mut DLManagedTensorVersioned) {
    // SAFETY: the caller gives up `managed`, a live managed tensor.
    unsafe { DLManagedTensorVersioned::delete(managed.cast()) }
}
