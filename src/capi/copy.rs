//! Everything that moves elements.

use std::ffi::{c_int, c_void};

use super::arguments::{array, bare, dtype_with, on_stream, pointer};
use super::status::{output_tensor, run};
use super::{borrow, dlb_tensor};
use crate::cuda::Stream;
use crate::ffi::{DLDataType, DLDevice, DLTensor};
use crate::storage::Owner;
use crate::tensor::Memory;
use crate::{Complex, Result, Scalar, Tensor};

/// The caller's buffer, as a tensor with the shape and data type of `like`.
///
/// # Safety
/// `data` must be NULL or point to `nbytes` that outlast the result.
unsafe fn buffer(data: *const c_void, nbytes: usize, like: &Tensor) -> Result<Tensor> {
    if nbytes != 0 {
        pointer("the buffer", data)?;
    }
    let memory = Memory::host(data.cast_mut().cast(), nbytes, Owner::Nobody);
    // SAFETY: the caller keeps `nbytes` at `data` for as long as the result.
    unsafe { Tensor::over(memory, like.shape(), like.dtype()) }
}

/// # Safety
/// `t` and `stream` must each be NULL or live, and nothing else may use the elements meanwhile.
unsafe fn fill(name: &str, t: *mut dlb_tensor, value: Scalar, stream: *mut c_void) -> c_int {
    // SAFETY: the handle and the stream are live, and the caller keeps other uses off the elements.
    run(name, || unsafe { on_stream(stream, || borrow(t)?.assume_exclusive()?.fill(value)) })
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_duplicate(
    t: *const dlb_tensor,
    stream: *mut c_void,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: `t` and `stream` are live, and `out` is writable.
    unsafe { output_tensor("dlb_duplicate", out, || on_stream(stream, || borrow(t)?.copy())) }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_contiguous(
    t: *const dlb_tensor,
    stream: *mut c_void,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: `t` and `stream` are live, and `out` is writable.
    unsafe {
        output_tensor("dlb_contiguous", out, || on_stream(stream, || borrow(t)?.contiguous()))
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_aligned(
    t: *const dlb_tensor,
    alignment: usize,
    stream: *mut c_void,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: `t` and `stream` are live, and `out` is writable.
    unsafe {
        output_tensor("dlb_aligned", out, || on_stream(stream, || borrow(t)?.aligned(alignment)))
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_cast(
    t: *const dlb_tensor,
    dtype: DLDataType,
    flags: u64,
    stream: *mut c_void,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: `t` and `stream` are live, and `out` is writable.
    unsafe {
        output_tensor("dlb_cast", out, || {
            on_stream(stream, || borrow(t)?.astype(dtype_with(dtype, flags)?))
        })
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_to_device(
    t: *const dlb_tensor,
    device: DLDevice,
    stream: *mut c_void,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: `t` and `stream` are live, and `out` is writable.
    unsafe {
        output_tensor("dlb_to_device", out, || {
            on_stream(stream, || borrow(t)?.to(device.try_into()?))
        })
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_concat(
    parts: *const *const dlb_tensor,
    len: i32,
    axis: i32,
    device: *const DLDevice,
    stream: *mut c_void,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: `parts` has `len` live handles, `device` is readable, `stream` is live, and `out`
    // is writable.
    unsafe {
        output_tensor("dlb_concat", out, || {
            let parts = array("parts", parts, len)?.iter().map(|&part| borrow(part));
            let parts = parts.collect::<Result<Vec<_>>>()?;
            let parts = parts.iter().map(|part| &**part);
            on_stream(stream, || {
                if device.is_null() {
                    Tensor::concat(parts, axis as isize)
                } else {
                    Tensor::concat_on(parts, axis as isize, device.read_unaligned().try_into()?)
                }
            })
        })
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_copy(
    dst: *mut dlb_tensor,
    src: *const dlb_tensor,
    stream: *mut c_void,
) -> c_int {
    // SAFETY: both handles and `stream` are live, and the caller keeps other uses off `dst`.
    unsafe {
        run("dlb_copy", || {
            on_stream(stream, || borrow(dst)?.assume_exclusive()?.copy_from(&*borrow(src)?))
        })
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_copy_dltensor(
    dst: *const DLTensor,
    src: *const DLTensor,
    stream: *mut c_void,
) -> c_int {
    // SAFETY: both memories last until `stream` is done, and the caller keeps other uses off `dst`.
    unsafe {
        run("dlb_copy_dltensor", || {
            let (both, theirs) = ([bare(dst)?, bare(src)?], Stream::from_raw(stream));
            // Bare tensors remember no work, so the caller's stream has to come before and after ours.
            both.iter().try_for_each(|tensor| tensor.arrived_on(theirs))?;
            on_stream(stream, || both[0].assume_exclusive()?.copy_from(&both[1]))?;
            both.iter().try_for_each(|tensor| tensor.order_before(theirs))
        })
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_copy_to_bytes(
    t: *const dlb_tensor,
    dst: *mut c_void,
    nbytes: usize,
) -> c_int {
    // SAFETY: `t` is live and `dst` has `nbytes` to write. A tensor that overlaps them is copied first.
    unsafe {
        run("dlb_copy_to_bytes", || {
            let tensor = borrow(t)?;
            let overlaps = buffer(dst, nbytes, &tensor)?.overlaps(&tensor);
            if overlaps { tensor.copy()? } else { Tensor::clone(&tensor) }
                .copy_to_raw(dst.cast(), nbytes)
        })
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_copy_from_bytes(
    t: *mut dlb_tensor,
    src: *const c_void,
    nbytes: usize,
) -> c_int {
    // SAFETY: `t` is live, `src` has `nbytes`, and the caller keeps other uses off the elements.
    unsafe {
        run("dlb_copy_from_bytes", || {
            let tensor = borrow(t)?;
            tensor.assume_exclusive()?.copy_from(&buffer(src, nbytes, &tensor)?)
        })
    }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_fill(t: *mut dlb_tensor, value: f64, stream: *mut c_void) -> c_int {
    // SAFETY: `t` and `stream` are live, and the caller keeps other uses off the elements.
    unsafe { fill("dlb_fill", t, value.into(), stream) }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_fill_int(
    t: *mut dlb_tensor,
    value: i64,
    stream: *mut c_void,
) -> c_int {
    // SAFETY: `t` and `stream` are live, and the caller keeps other uses off the elements.
    unsafe { fill("dlb_fill_int", t, value.into(), stream) }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_fill_uint(
    t: *mut dlb_tensor,
    value: u64,
    stream: *mut c_void,
) -> c_int {
    // SAFETY: `t` and `stream` are live, and the caller keeps other uses off the elements.
    unsafe { fill("dlb_fill_uint", t, value.into(), stream) }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_fill_complex(
    t: *mut dlb_tensor,
    re: f64,
    im: f64,
    stream: *mut c_void,
) -> c_int {
    // SAFETY: `t` and `stream` are live, and the caller keeps other uses off the elements.
    unsafe { fill("dlb_fill_complex", t, Complex::new(re, im).into(), stream) }
}
