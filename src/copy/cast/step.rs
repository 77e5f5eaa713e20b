//! A scalar function as a loop, compiled once for each instruction set.

use crate::copy::simd::Simd;

/// A function between types for which any bits are a value.
pub(super) trait Map {
    type From: Copy;
    type To: Copy;

    fn apply(value: Self::From) -> Self::To;
}

/// A loop that converts adjacent, possibly misaligned values.
#[derive(Clone, Copy)]
pub(super) struct Step(unsafe fn(*const u8, *mut u8, usize));

impl Step {
    pub(super) fn of<M: Map>(simd: Simd) -> Self {
        match simd {
            Simd::Portable => Self(each::<M>),
            #[cfg(target_arch = "x86_64")]
            Simd::Avx2 => Self(avx2::each::<M>),
        }
    }

    /// `self`, which converts `f16` to `f32`, or the processor's instruction for that.
    pub(super) fn or_f16c_widen(self, simd: Simd) -> Self {
        match simd {
            Simd::Portable => self,
            #[cfg(target_arch = "x86_64")]
            Simd::Avx2 => Self(avx2::widen_f16),
        }
    }

    /// `self`, which converts `f32` to `f16`, or the processor's instruction for that.
    pub(super) fn or_f16c_narrow(self, simd: Simd) -> Self {
        match simd {
            Simd::Portable => self,
            #[cfg(target_arch = "x86_64")]
            Simd::Avx2 => Self(avx2::narrow_to_f16),
        }
    }

    /// # Safety
    /// `src` must hold `count` inputs and `dst` have room for as many outputs, without overlap.
    #[inline]
    pub(super) unsafe fn run(self, src: *const u8, dst: *mut u8, count: usize) {
        // SAFETY: an AVX2 loop is stored only given `Simd::Avx2`; the rest is the caller's.
        unsafe { (self.0)(src, dst, count) }
    }
}

#[inline(always)]
unsafe fn each<M: Map>(src: *const u8, dst: *mut u8, count: usize) {
    let (src, dst) = (src.cast::<M::From>(), dst.cast::<M::To>());
    for at in 0..count {
        // SAFETY: see `Step::run`.
        unsafe { dst.add(at).write_unaligned(M::apply(src.add(at).read_unaligned())) }
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn each<M: super::Map>(src: *const u8, dst: *mut u8, count: usize) {
        // SAFETY: see `Step::run`.
        unsafe { super::each::<M>(src, dst, count) }
    }

    #[target_feature(enable = "avx2,f16c")]
    pub(super) unsafe fn widen_f16(src: *const u8, dst: *mut u8, count: usize) {
        let (src, dst) = (src.cast::<u16>(), dst.cast::<f32>());
        // SAFETY: see `Step::run`; vectors cover only whole groups of eight.
        unsafe {
            for at in (0..count / 8).map(|group| group * 8) {
                _mm256_storeu_ps(dst.add(at), _mm256_cvtph_ps(_mm_loadu_si128(src.add(at).cast())));
            }
            for at in count - count % 8..count {
                let half = _mm_cvtsi32_si128(src.add(at).read_unaligned().into());
                dst.add(at).write_unaligned(_mm_cvtss_f32(_mm_cvtph_ps(half)));
            }
        }
    }

    #[target_feature(enable = "avx2,f16c")]
    pub(super) unsafe fn narrow_to_f16(src: *const u8, dst: *mut u8, count: usize) {
        const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;
        let (src, dst) = (src.cast::<f32>(), dst.cast::<u16>());
        // SAFETY: see `Step::run`; vectors cover only whole groups of eight.
        unsafe {
            for at in (0..count / 8).map(|group| group * 8) {
                let halves = _mm256_cvtps_ph::<NEAREST>(_mm256_loadu_ps(src.add(at)));
                _mm_storeu_si128(dst.add(at).cast(), halves);
            }
            for at in count - count % 8..count {
                let half = _mm_cvtps_ph::<NEAREST>(_mm_set_ss(src.add(at).read_unaligned()));
                dst.add(at).write_unaligned(_mm_cvtsi128_si32(half) as u16);
            }
        }
    }
}
