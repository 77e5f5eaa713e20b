//! Any processor that has no file of its own. It gets the portable kernels.

use super::{CACHE_LINE, Loop, Shuffle, Strip, Tuning};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Level {}

impl Level {
    pub(super) fn detect(_limit: &str) -> Option<Self> {
        None
    }

    pub(super) fn vectorize<T>(self, _: impl FnOnce() -> T) -> T {
        match self {}
    }

    pub(super) fn vectorize_wide<T>(self, _: impl FnOnce() -> T) -> T {
        match self {}
    }

    pub(super) fn f16_loops(self) -> [Loop; 2] {
        match self {}
    }

    pub(super) fn has_streaming_stores(self) -> bool {
        match self {}
    }

    pub(super) fn tuning(self) -> Tuning {
        match self {}
    }

    pub(super) unsafe fn transpose(self, _: &Strip<'_>) -> bool {
        match self {}
    }
}

pub(super) unsafe fn shuffle<const PIECES: usize, const OUTPUTS: usize>(
    _: &Shuffle,
    _: *const u8,
    _: *mut u8,
    _: usize,
) -> usize {
    unreachable!("a shuffle is made only given a level")
}

pub(super) fn prefetch_line(_: *const u8) {}

pub(super) fn prefetch_near(_: *const u8) {}

/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
pub(in crate::copy) unsafe fn stream_lines(src: *const u8, dst: *mut u8, lines: usize) {
    // SAFETY: each side has so many lines, and they lie apart.
    unsafe { src.copy_to_nonoverlapping(dst, lines * CACHE_LINE) }
}

pub(in crate::copy) fn fence() {}

pub(super) fn float_mode() -> u64 {
    0
}
