//! Shared memory, through a file descriptor.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use super::arguments::{dtype_with, extents, pointer, read_flags, signed_shape};
use super::status::{output, output_tensor};
use super::{borrow, dlb_tensor};
use crate::ffi::DLDataType;
use crate::layout::{LayoutBuf, LayoutSink};
use crate::{Error, ErrorKind, Result, Tensor, TensorSpec};

/// A descriptor of our own. The standard library cannot be given a number that may not be open.
fn duplicate(fd: c_int) -> Result<OwnedFd> {
    // SAFETY: the call takes any number, open or not.
    match unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0) } {
        -1 => {
            let error = io::Error::last_os_error();
            let problem = format!("{error}; pass an open descriptor, and leave room for one more");
            let code = error.raw_os_error().unwrap_or_default();
            Err(ErrorKind::Os { call: "fcntl", code, problem }.into())
        }
        // SAFETY: the descriptor is open and new, so nothing else owns it.
        ours => Ok(unsafe { OwnedFd::from_raw_fd(ours) }),
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_zeros_shared(
    shape: *const i64,
    ndim: i32,
    dtype: DLDataType,
    flags: u64,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: `shape` has `ndim` extents, and `out` is writable.
    unsafe {
        output_tensor("dlb_zeros_shared", out, || {
            Tensor::zeros_shared(extents(shape, ndim)?, dtype_with(dtype, flags)?)
        })
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_share_memory(
    t: *const dlb_tensor,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: `t` is live, and `out` is writable.
    unsafe { output_tensor("dlb_share_memory", out, || borrow(t)?.share_memory()) }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_shared_fd(
    t: *const dlb_tensor,
    fd: *mut c_int,
    offset: *mut usize,
) -> c_int {
    let unshared = || Error::invalid("the tensor is not in shared memory; call dlb_share_memory");
    // SAFETY: `t` is live, both outputs are writable, and the caller keeps writes from racing.
    unsafe {
        output(
            "dlb_shared_fd",
            (fd, -1),
            || borrow(t),
            |tensor| {
                let (fd, first) = tensor.shared_fd().ok_or_else(unshared)?;
                pointer("the offset", offset)?.write(first);
                Ok(fd.as_raw_fd())
            },
        )
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_from_shared_fd(
    fd: c_int,
    offset: usize,
    shape: *const i64,
    strides: *const i64,
    ndim: i32,
    dtype: DLDataType,
    flags: u64,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: both arrays have `ndim` values, `out` is writable, and no write races a read.
    unsafe {
        output_tensor("dlb_from_shared_fd", out, || {
            let (shape, (dtype, readonly)) = (extents(shape, ndim)?, read_flags(flags, dtype)?);
            let spec = TensorSpec::new(shape, dtype)?;
            let mut row_major = LayoutBuf::new();
            row_major.set_contiguous(spec.shape());
            let strides =
                if strides.is_null() { &row_major.strides } else { signed_shape(strides, ndim)? };
            Tensor::from_shared_fd(duplicate(fd)?, offset, &spec, strides, readonly)
        })
    }
}
