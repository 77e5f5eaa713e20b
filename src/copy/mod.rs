//! Moving elements: any layout to any layout, with a cast fused in.
//!
//! Every operation comes down to [`transfer`], which [plans](plan) the move and runs it.

mod assign;
mod cast;
mod compare;
mod concat;
mod device;
mod duplicate;
#[cfg(feature = "extension")]
mod fit;
mod host;
mod plan;
mod region;
mod scalar;
mod simd;

pub(crate) use cast::check_cast;
pub use compare::Tolerance;
#[cfg(feature = "extension")]
pub(crate) use compare::allclose;
#[cfg(feature = "extension")]
pub(crate) use concat::Join;
#[cfg(feature = "extension")]
pub(crate) use fit::{Keeps, find_misfit, has_digits_of};
#[cfg(feature = "python")]
pub(crate) use host::{ForeignPool, Work, offer_pool};
#[cfg(feature = "extension")]
pub(crate) use host::{is_for_one_thread, on_each, usable_pool};
pub use host::{num_threads, set_num_threads};
pub(crate) use region::Encoding;
use region::Region;
#[cfg(feature = "extension")]
pub(crate) use scalar::{check_float_fits, check_integer_fits, rounded_to_odd, stored_form};

use crate::cuda::StreamScope;
use crate::{Device, Result};

/// Below this many bytes, letting other Python threads run would cost more than the work.
#[cfg(feature = "python")]
pub(crate) const DETACH_BYTES: usize = 256 << 10;

/// Writes the values of `src` to `dst`, which has the same shape. Unless a GPU fails midway,
/// nothing is written on error.
///
/// # Safety
/// The caller must have the right to write `dst`, which overlaps neither itself nor `src`.
#[inline(always)]
unsafe fn transfer(dst: Region<'_>, src: Region<'_>) -> Result<()> {
    check_cast(src.dtype(), dst.dtype())?;
    dst.prepare_to_write();
    // SAFETY: the caller may write `dst`.
    unsafe {
        if (dst.tensor.device(), src.tensor.device()) == (Device::CPU, Device::CPU) {
            on_host(dst, src)
        } else {
            in_stream_order(dst, src)
        }
    }
}

/// # Safety
/// As for [`transfer`].
#[inline(never)]
unsafe fn in_stream_order(dst: Region<'_>, src: Region<'_>) -> Result<()> {
    dst.tensor.require_reachable()?;
    src.tensor.require_reachable()?;
    // SAFETY: the caller may write `dst`, and each way is taken for its own devices.
    StreamScope::new(Some(dst.tensor), [src.tensor], Device::CPU)?.run(|| unsafe {
        if device::is_involved(dst.tensor.device(), src.tensor.device()) {
            device::copy(dst, src)
        } else {
            on_host(dst, src)
        }
    })
}

/// # Safety
/// As for [`transfer`].
#[inline(always)]
unsafe fn on_host(dst: Region<'_>, src: Region<'_>) -> Result<()> {
    dst.tensor.require_host()?;
    src.tensor.require_host()?;
    // SAFETY: both are on the host, and `dst` may be written and overlaps neither itself nor `src`.
    unsafe { host::copy(&dst, &src, simd::Simd::detect()) }
}
