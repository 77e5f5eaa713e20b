//! Streams, threads, cached memory and the version.

use std::ffi::{c_char, c_int, c_void};
use std::num::NonZeroUsize;

use super::status::run;
use super::{borrow, dlb_tensor};
use crate::Error;
use crate::cuda::{self, Stream};

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub extern "C" fn dlb_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub extern "C" fn dlb_set_num_threads(threads: i32) -> c_int {
    run("dlb_set_num_threads", || {
        let refusal = || Error::invalid(format!("{threads} threads cannot work; pass 1 or more"));
        let threads = usize::try_from(threads).ok().and_then(NonZeroUsize::new);
        threads.map(crate::set_num_threads).ok_or_else(refusal)
    })
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub extern "C" fn dlb_release_cached_memory() -> c_int {
    run("dlb_release_cached_memory", cuda::release_cached_memory)
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_record_stream(t: *const dlb_tensor, stream: *mut c_void) -> c_int {
    // SAFETY: `t` and `stream` are live.
    unsafe { run("dlb_record_stream", || borrow(t)?.record_stream(Stream::from_raw(stream))) }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_order_before(t: *const dlb_tensor, stream: *mut c_void) -> c_int {
    // SAFETY: `t` and `stream` are live.
    unsafe { run("dlb_order_before", || borrow(t)?.order_before(Stream::from_raw(stream))) }
}

#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dlb_synchronize(t: *const dlb_tensor) -> c_int {
    // SAFETY: `t` is live.
    unsafe { run("dlb_synchronize", || borrow(t)?.synchronize()) }
}
