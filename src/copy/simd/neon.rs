//! 64-bit Arm, where every processor has NEON and its `f16` conversions.

use std::arch::aarch64::*;
use std::arch::asm;

use super::{CACHE_LINE, Loop, Shuffle, Strip, Table, Tuning, Vector};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Level;

impl Level {
    pub(super) fn detect(_limit: &str) -> Option<Self> {
        Some(Self)
    }

    #[inline(always)]
    pub(super) fn vectorize<T>(self, body: impl FnOnce() -> T) -> T {
        body()
    }

    #[inline(always)]
    pub(super) fn vectorize_wide<T>(self, body: impl FnOnce() -> T) -> T {
        body()
    }

    pub(super) fn f16_loops(self) -> [Loop; 2] {
        [widen_f16, narrow_to_f16]
    }

    /// These cores notice whole lines being written, and stop reading them first by themselves.
    pub(super) fn has_streaming_stores(self) -> bool {
        false
    }

    pub(super) fn tuning(self) -> Tuning {
        Tuning::CAUTIOUS
    }

    /// # Safety
    /// As for [`Strip::transpose_in_vectors`].
    pub(super) unsafe fn transpose(self, strip: &Strip<'_>) -> bool {
        // SAFETY: the strip's source can be read, and its destination written.
        unsafe { strip.in_blocks_of::<uint8x16_t>() }
    }
}

/// # Safety
/// As for [`Shuffle::rounds`].
pub(super) unsafe fn shuffle<const PIECES: usize, const OUTPUTS: usize>(
    shuffle: &Shuffle,
    src: *const u8,
    dst: *mut u8,
    last: usize,
) -> usize {
    // SAFETY: the columns up to `last` can be read, and `dst` has room for them.
    unsafe { shuffle.rounds::<uint8x16_t, PIECES, OUTPUTS>(src, dst, last) }
}

impl Vector for uint8x16_t {
    const LANES: usize = 1;

    #[inline(always)]
    unsafe fn zero() -> Self {
        // SAFETY: NEON is part of the target.
        unsafe { vdupq_n_u8(0) }
    }

    #[inline(always)]
    unsafe fn load(lane: impl Fn(usize) -> *const u8) -> Self {
        // SAFETY: the pointer is valid for 16 bytes.
        unsafe { vld1q_u8(lane(0)) }
    }

    #[inline(always)]
    unsafe fn store(self, dst: *mut u8) {
        // SAFETY: the pointer is valid for 16 bytes.
        unsafe { vst1q_u8(dst, self) }
    }

    #[inline(always)]
    unsafe fn zip(self, other: Self, size: usize) -> (Self, Self) {
        macro_rules! zip_as {
            ($to:ident, $first:ident, $second:ident, $back:ident) => {
                ($back($first($to(self), $to(other))), $back($second($to(self), $to(other))))
            };
        }
        // SAFETY: NEON is part of the target.
        unsafe {
            match size {
                1 => (vzip1q_u8(self, other), vzip2q_u8(self, other)),
                2 => zip_as!(vreinterpretq_u16_u8, vzip1q_u16, vzip2q_u16, vreinterpretq_u8_u16),
                4 => zip_as!(vreinterpretq_u32_u8, vzip1q_u32, vzip2q_u32, vreinterpretq_u8_u32),
                _ => zip_as!(vreinterpretq_u64_u8, vzip1q_u64, vzip2q_u64, vreinterpretq_u8_u64),
            }
        }
    }
}

impl Table for uint8x16_t {
    #[inline(always)]
    unsafe fn load_with_gaps(lane: impl Fn(usize) -> *const u8) -> Self {
        let bytes;
        // SAFETY: 16 bytes are mapped at the address, and the instruction reads only those.
        unsafe {
            asm!(
                "ldr {bytes:q}, [{address}]",
                bytes = out(vreg) bytes,
                address = in(reg) lane(0),
                options(pure, readonly, nostack, preserves_flags),
            );
        }
        bytes
    }

    #[inline(always)]
    unsafe fn or_lookup(self, table: Self, indices: Self) -> Self {
        // SAFETY: NEON is part of the target.
        unsafe { vorrq_u8(self, vqtbl1q_u8(table, indices)) }
    }

    #[inline(always)]
    unsafe fn store_lane(self, _: usize, dst: *mut u8) {
        // SAFETY: the pointer is valid for 16 bytes.
        unsafe { self.store(dst) }
    }
}

// These two are assembly because the oldest Rust that we support has no `f16` intrinsics.
unsafe fn widen_f16(src: *const u8, dst: *mut u8, count: usize) {
    let convert = |halves: uint8x16_t| {
        let (low, high): (uint8x16_t, uint8x16_t);
        // SAFETY: the instructions touch only these registers and the floating-point status.
        unsafe {
            asm!(
                "fcvtl {low:v}.4s, {halves:v}.4h",
                "fcvtl2 {high:v}.4s, {halves:v}.8h",
                halves = in(vreg) halves, low = out(vreg) low, high = out(vreg) high,
                options(pure, nomem, nostack),
            );
        }
        [low, high]
    };
    // SAFETY: a `Loop` is given `count` values on each side.
    unsafe { super::in_eights(src, dst, count, convert) }
}

unsafe fn narrow_to_f16(src: *const u8, dst: *mut u8, count: usize) {
    let convert = |[low, high]: [uint8x16_t; 2]| {
        let halves: uint8x16_t;
        // SAFETY: the instructions touch only these registers and the floating-point status.
        unsafe {
            asm!(
                "fcvtn {halves:v}.4h, {low:v}.4s",
                "fcvtn2 {halves:v}.8h, {high:v}.4s",
                low = in(vreg) low, high = in(vreg) high, halves = out(vreg) halves,
                options(pure, nomem, nostack),
            );
        }
        halves
    };
    // SAFETY: a `Loop` is given `count` values on each side.
    unsafe { super::in_eights(src, dst, count, convert) }
}

#[inline(always)]
pub(super) fn prefetch_line(address: *const u8) {
    // SAFETY: a prefetch never faults.
    unsafe {
        asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
    }
}

#[inline(always)]
pub(super) fn prefetch_near(address: *const u8) {
    // SAFETY: a prefetch never faults.
    unsafe {
        asm!("prfm pstl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
    }
}

/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
pub(in crate::copy) unsafe fn stream_lines(src: *const u8, dst: *mut u8, lines: usize) {
    // SAFETY: each side has so many lines, and they lie apart.
    unsafe { src.copy_to_nonoverlapping(dst, lines * CACHE_LINE) }
}

pub(in crate::copy) fn fence() {}

/// The floating-point control register, FPCR.
pub(super) fn float_mode() -> u64 {
    let mode;
    // SAFETY: any program may read the register.
    unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nostack, preserves_flags)) };
    mode
}
