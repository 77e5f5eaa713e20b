//! The C library. `include/dlbridge.h` documents every function, and is their safety contract: a
//! pointer is NULL, or is what the header says it is.
//!
//! The rules live in the rest of the crate. This module translates.

#![allow(non_camel_case_types, reason = "the types have their C names")]

mod arguments;
mod copy;
mod exchange;
mod inspect;
mod runtime;
#[cfg(target_os = "linux")]
mod shared;
mod status;
mod view;

use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use crate::ffi::DLTensor;
use crate::storage::Block;
use crate::{Error, Result, Tensor};

/// A handle is the address of a block's `DLTensor`, and stands for one reference to the block.
#[repr(C)]
pub struct dlb_tensor {
    dl: DLTensor,
}

fn into_handle(tensor: Tensor) -> *mut dlb_tensor {
    tensor.block.into_legacy().as_ptr().cast()
}

/// The tensor behind a handle, whose reference stays the caller's.
///
/// # Safety
/// `handle` must be NULL or live.
unsafe fn borrow(handle: *const dlb_tensor) -> Result<ManuallyDrop<Tensor>> {
    let handle = arguments::pointer("the tensor", handle)?;
    // SAFETY: a handle is also a legacy managed tensor, and its reference is not dropped.
    let block = unsafe { Block::reclaim_legacy(NonNull::cast(handle)) }.ok_or_else(|| {
        Error::invalid("the tensor is no handle of this library; make one with dlb_wrap")
    })?;
    Ok(ManuallyDrop::new(Tensor { block }))
}
