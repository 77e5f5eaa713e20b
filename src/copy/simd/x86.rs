//! x86-64, with AVX2 or AVX-512.

use std::arch::asm;
use std::arch::x86_64::*;
use std::sync::OnceLock;

use super::{Loop, Shuffle, Strip, Table, Tuning, Vector};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Level {
    /// AVX2 with F16C.
    Avx2,
    /// AVX-512 with BW, DQ and VL.
    Avx512,
}

impl Level {
    pub(super) fn detect(limit: &str) -> Option<Self> {
        // VBMI leaves out the first generations, which lower their clock for wide registers.
        let is_wide = limit != "avx2"
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vbmi");
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c"))
            .then_some(if is_wide { Self::Avx512 } else { Self::Avx2 })
    }

    #[inline(always)]
    pub(super) fn vectorize<T>(self, body: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2")]
        fn with_avx2<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: every level has AVX2.
        unsafe { with_avx2(body) }
    }

    #[inline(always)]
    pub(super) fn vectorize_wide<T>(self, body: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn with_avx512<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        match self {
            Self::Avx2 => self.vectorize(body),
            // SAFETY: the level is the proof of the instructions.
            Self::Avx512 => unsafe { with_avx512(body) },
        }
    }

    pub(super) fn f16_loops(self) -> [Loop; 2] {
        [widen_f16, narrow_to_f16]
    }

    pub(super) fn has_streaming_stores(self) -> bool {
        true
    }

    pub(super) fn tuning(self) -> Tuning {
        // Asked once, because the instruction traps in a virtual machine.
        static TUNING: OnceLock<Tuning> = OnceLock::new();
        #[allow(unused_unsafe, reason = "safe from Rust 1.94")]
        // SAFETY: every x86-64 processor has the first two leaves.
        let leaf = |number| unsafe { __cpuid(number) };
        *TUNING.get_or_init(|| match (&leaf(0).ebx.to_le_bytes(), leaf(1).eax & 0x0fff_0ff0) {
            (b"Auth", _) => Tuning::AMD,
            // Skylake servers: family 6, model 0x55.
            (_, 0x0005_0650) => Tuning::CAUTIOUS,
            _ => Tuning::INTEL,
        })
    }

    /// # Safety
    /// As for [`Strip::transpose_in_vectors`].
    #[inline]
    pub(super) unsafe fn transpose(self, strip: &Strip<'_>) -> bool {
        /// # Safety
        /// The processor must have AVX2, and the strip be as `transpose` requires.
        #[target_feature(enable = "avx2")]
        unsafe fn narrow(strip: &Strip<'_>) -> bool {
            // SAFETY: the strip's source can be read, and its destination written.
            unsafe { strip.in_blocks_of::<__m256i>() }
        }
        /// # Safety
        /// The processor must have AVX-512, and the strip be as `transpose` requires, with rows of 64 bytes
        /// or more.
        #[target_feature(enable = "avx512f,avx512bw")]
        unsafe fn wide(strip: &Strip<'_>) -> bool {
            // SAFETY: the strip can be read and written, and its rows each fill a register.
            unsafe { strip.in_blocks_of::<__m512i>() }
        }
        let is_wide =
            self == Self::Avx512 && strip.size * strip.columns.len() >= size_of::<__m512i>();
        // SAFETY: the level is the proof of the instructions.
        unsafe { if is_wide { wide(strip) } else { narrow(strip) } }
    }
}

/// # Safety
/// As for [`Shuffle::rounds`], and the processor must have a [`Level`].
#[target_feature(enable = "avx2")]
pub(super) unsafe fn shuffle<const PIECES: usize, const OUTPUTS: usize>(
    shuffle: &Shuffle,
    src: *const u8,
    dst: *mut u8,
    last: usize,
) -> usize {
    // SAFETY: the columns up to `last` can be read, and `dst` has room for them.
    unsafe { shuffle.rounds::<__m256i, PIECES, OUTPUTS>(src, dst, last) }
}

impl Vector for __m256i {
    const LANES: usize = 2;

    #[inline(always)]
    unsafe fn zero() -> Self {
        // SAFETY: the processor has AVX2.
        unsafe { _mm256_setzero_si256() }
    }

    #[inline(always)]
    unsafe fn load(lane: impl Fn(usize) -> *const u8) -> Self {
        // SAFETY: the processor has AVX2, and each pointer is valid for the bytes that are moved.
        unsafe { _mm256_loadu2_m128i(lane(1).cast(), lane(0).cast()) }
    }

    #[inline(always)]
    unsafe fn store(self, dst: *mut u8) {
        // SAFETY: the processor has AVX2, and each pointer is valid for the bytes that are moved.
        unsafe { _mm256_storeu_si256(dst.cast(), self) }
    }

    #[inline(always)]
    unsafe fn zip(self, other: Self, size: usize) -> (Self, Self) {
        // SAFETY: the processor has AVX2.
        unsafe {
            match size {
                1 => (_mm256_unpacklo_epi8(self, other), _mm256_unpackhi_epi8(self, other)),
                2 => (_mm256_unpacklo_epi16(self, other), _mm256_unpackhi_epi16(self, other)),
                4 => (_mm256_unpacklo_epi32(self, other), _mm256_unpackhi_epi32(self, other)),
                _ => (_mm256_unpacklo_epi64(self, other), _mm256_unpackhi_epi64(self, other)),
            }
        }
    }
}

impl Table for __m256i {
    #[inline(always)]
    unsafe fn load_with_gaps(lane: impl Fn(usize) -> *const u8) -> Self {
        #[target_feature(enable = "avx2")]
        #[inline]
        unsafe fn load(low: *const u8, high: *const u8) -> __m256i {
            let both;
            // SAFETY: the instructions read only 16 bytes at each address.
            unsafe {
                asm!(
                    "vmovdqu {both:x}, [{low}]",
                    "vinserti128 {both}, {both}, [{high}], 1",
                    both = out(ymm_reg) both,
                    low = in(reg) low,
                    high = in(reg) high,
                    options(pure, readonly, nostack, preserves_flags),
                );
            }
            both
        }
        // SAFETY: the processor has AVX2, and 16 bytes are mapped at each address.
        unsafe { load(lane(0), lane(1)) }
    }

    #[inline(always)]
    unsafe fn or_lookup(self, table: Self, indices: Self) -> Self {
        // SAFETY: the processor has AVX2.
        unsafe { _mm256_or_si256(self, _mm256_shuffle_epi8(table, indices)) }
    }

    #[inline(always)]
    unsafe fn store_lane(self, lane: usize, dst: *mut u8) {
        // SAFETY: the processor has AVX2, and each pointer is valid for the bytes that are moved.
        unsafe {
            let half = match lane {
                0 => _mm256_castsi256_si128(self),
                _ => _mm256_extracti128_si256::<1>(self),
            };
            _mm_storeu_si128(dst.cast(), half);
        }
    }
}

impl Vector for __m512i {
    const LANES: usize = 4;

    #[inline(always)]
    unsafe fn zero() -> Self {
        // SAFETY: the processor has AVX-512.
        unsafe { _mm512_setzero_si512() }
    }

    #[inline(always)]
    unsafe fn load(lane: impl Fn(usize) -> *const u8) -> Self {
        // SAFETY: the processor has AVX-512, and each pointer is valid for the bytes that are moved.
        unsafe {
            let lanes = _mm512_castsi128_si512(_mm_loadu_si128(lane(0).cast()));
            let lanes = _mm512_inserti32x4::<1>(lanes, _mm_loadu_si128(lane(1).cast()));
            let lanes = _mm512_inserti32x4::<2>(lanes, _mm_loadu_si128(lane(2).cast()));
            _mm512_inserti32x4::<3>(lanes, _mm_loadu_si128(lane(3).cast()))
        }
    }

    #[inline(always)]
    unsafe fn store(self, dst: *mut u8) {
        // SAFETY: the processor has AVX-512, and each pointer is valid for the bytes that are moved.
        unsafe { _mm512_storeu_si512(dst.cast(), self) }
    }

    #[inline(always)]
    unsafe fn zip(self, other: Self, size: usize) -> (Self, Self) {
        // SAFETY: the processor has AVX-512.
        unsafe {
            match size {
                1 => (_mm512_unpacklo_epi8(self, other), _mm512_unpackhi_epi8(self, other)),
                2 => (_mm512_unpacklo_epi16(self, other), _mm512_unpackhi_epi16(self, other)),
                4 => (_mm512_unpacklo_epi32(self, other), _mm512_unpackhi_epi32(self, other)),
                _ => (_mm512_unpacklo_epi64(self, other), _mm512_unpackhi_epi64(self, other)),
            }
        }
    }
}

#[target_feature(enable = "avx2,f16c")]
unsafe fn widen_f16(src: *const u8, dst: *mut u8, count: usize) {
    // SAFETY: a `Loop` is given `count` values on each side.
    unsafe { super::in_eights(src, dst, count, |halves| _mm256_cvtph_ps(halves)) }
}

#[target_feature(enable = "avx2,f16c")]
unsafe fn narrow_to_f16(src: *const u8, dst: *mut u8, count: usize) {
    let convert = |singles| _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(singles);
    // SAFETY: a `Loop` is given `count` values on each side.
    unsafe { super::in_eights(src, dst, count, convert) }
}

#[inline(always)]
pub(super) fn prefetch_line(address: *const u8) {
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
}

/// Like [`prefetch_line`], into the first-level cache.
#[inline(always)]
pub(super) fn prefetch_near(address: *const u8) {
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}

/// Writes whole cache lines past the cache. They stay unordered until [`fence`].
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`], and `dst` must be the start of a line.
#[inline(always)]
pub(in crate::copy) unsafe fn stream_lines(src: *const u8, dst: *mut u8, lines: usize) {
    // SAFETY: every x86-64 processor has SSE2, and each side has so many lines, which lie apart.
    unsafe {
        for line in 0..lines {
            let (src, dst) =
                (src.cast::<__m128i>().add(4 * line), dst.cast::<__m128i>().add(4 * line));
            let [a, b, c, d] = src.cast::<[__m128i; 4]>().read_unaligned();
            _mm_stream_si128(dst, a);
            _mm_stream_si128(dst.add(1), b);
            _mm_stream_si128(dst.add(2), c);
            _mm_stream_si128(dst.add(3), d);
        }
    }
}

/// Orders this thread's streaming stores before whatever it does next.
pub(in crate::copy) fn fence() {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { _mm_sfence() }
}

/// The control bits of MXCSR. Its others record exceptions.
pub(super) fn float_mode() -> u64 {
    let mut register = 0u32;
    // SAFETY: the instruction writes only these four bytes.
    unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut register, options(nostack, preserves_flags)) };
    u64::from(register & 0xffc0)
}
