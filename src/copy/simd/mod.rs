//! The one place that knows about processors.
//!
//! Each family has a file with the same items. Transposes and shuffles are written once, for any
//! [`Vector`].

#[cfg_attr(target_arch = "x86_64", path = "x86.rs")]
#[cfg_attr(all(target_arch = "aarch64", target_endian = "little"), path = "neon.rs")]
mod arch;
#[allow(dead_code, reason = "a family without vectors uses little of it")]
mod shuffle;
#[allow(dead_code, reason = "a family without vectors uses little of it")]
mod transpose;
mod tuning;

use std::sync::OnceLock;

pub(super) use arch::{fence, stream_lines};
pub(super) use shuffle::Shuffle;
pub(super) use transpose::{Strip, VECTOR_BYTES};
pub(super) use tuning::Tuning;

pub(super) const CACHE_LINE: usize = crate::storage::Alignment::CACHE_LINE.bytes();

/// A register of one or more lanes of 16 bytes, which most operations treat apart.
///
/// Every method needs a processor that has the register, and pointers to as many bytes as it moves.
#[allow(dead_code, reason = "a family without vectors implements none")]
trait Vector: Copy {
    const LANES: usize;

    unsafe fn zero() -> Self;
    /// Each lane from the address that `lane` gives for its number.
    unsafe fn load(lane: impl Fn(usize) -> *const u8) -> Self;
    unsafe fn store(self, dst: *mut u8);
    /// In each lane, the elements of `size` bytes of both in turn: the first half, then the second.
    unsafe fn zip(self, other: Self, size: usize) -> (Self, Self);
}

/// What shuffles need as well.
#[allow(dead_code, reason = "a family without vectors implements none")]
trait Table: Vector {
    /// Like `load`, where some of the bytes are not ours, and another thread may be writing them. That
    /// would be a data race in Rust, so it is assembly, and those bytes must be discarded.
    unsafe fn load_with_gaps(lane: impl Fn(usize) -> *const u8) -> Self;
    /// `self`, plus in each lane the bytes of `table` that `indices` name. 0x80 names none.
    unsafe fn or_lookup(self, table: Self, indices: Self) -> Self;
    unsafe fn store_lane(self, lane: usize, dst: *mut u8);
}

/// A loop over adjacent values, from a source to a destination. Each side must have that many.
pub(super) type Loop = unsafe fn(*const u8, *mut u8, usize);

/// Which instructions the kernels may use. A level is the proof that the processor has them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Simd(Option<arch::Level>);

impl Simd {
    /// The best that this processor offers, unless `DLBRIDGE_SIMD` asks for less.
    #[inline]
    pub(super) fn detect() -> Self {
        static DETECTED: OnceLock<Simd> = OnceLock::new();
        *DETECTED.get_or_init(|| match &*std::env::var("DLBRIDGE_SIMD").unwrap_or_default() {
            "portable" => Self(None),
            limit => Self(arch::Level::detect(limit)),
        })
    }

    /// Runs `body`, which should be `#[inline(always)]`, compiled for this level.
    #[inline(always)]
    pub(super) fn vectorize<T>(self, body: impl FnOnce() -> T) -> T {
        match self.0 {
            Some(level) => level.vectorize(body),
            None => body(),
        }
    }

    /// Like [`vectorize`](Self::vectorize), with the widest registers. Most loops are bound by memory,
    /// and would only split more cache lines.
    #[inline(always)]
    pub(super) fn vectorize_wide<T>(self, body: impl FnOnce() -> T) -> T {
        match self.0 {
            Some(level) => level.vectorize_wide(body),
            None => body(),
        }
    }

    /// The processor's own conversions from `f16` to `f32`, and back.
    pub(super) fn f16_loops(self) -> Option<[Loop; 2]> {
        self.0.map(arch::Level::f16_loops)
    }

    /// Whether [`stream_lines`] writes past the cache.
    pub(super) fn has_streaming_stores(self) -> bool {
        self.0.is_some_and(arch::Level::has_streaming_stores)
    }

    pub(super) fn tuning(self) -> Tuning {
        self.0.map_or(Tuning::CAUTIOUS, arch::Level::tuning)
    }
}

/// How a thread rounds, and whether it flushes tiny floats to zero. Rust code must never change that.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct FloatMode(u64);

impl FloatMode {
    pub(super) fn current() -> Self {
        Self(arch::float_mode())
    }
}

/// Asks for the cache lines of `bytes` from `start`, which need not be valid.
#[inline(always)]
pub(super) fn prefetch(start: *const u8, bytes: usize) {
    for at in (0..bytes).step_by(CACHE_LINE) {
        arch::prefetch_line(start.wrapping_add(at));
    }
}

/// A [`Loop`] that converts eight values at a time. The last few are padded with zeros.
///
/// # Safety
/// `src` must hold `count` values and `dst` have room for as many, and any bits must be a `From`.
#[inline(always)]
#[allow(dead_code, reason = "a family without vectors has no such loop")]
unsafe fn in_eights<From, To>(
    src: *const u8,
    dst: *mut u8,
    count: usize,
    convert: impl Fn(From) -> To,
) {
    let (src, dst, whole, rest) = (src.cast::<From>(), dst.cast::<To>(), count / 8, count % 8);
    // SAFETY: only the bytes of `count` values are touched.
    unsafe {
        for at in 0..whole {
            dst.add(at).write_unaligned(convert(src.add(at).read_unaligned()));
        }
        if rest > 0 {
            let mut input = std::mem::zeroed::<From>();
            (src.add(whole).cast::<u8>())
                .copy_to_nonoverlapping((&raw mut input).cast(), rest * size_of::<From>() / 8);
            let output = convert(input);
            (dst.add(whole).cast::<u8>())
                .copy_from_nonoverlapping((&raw const output).cast(), rest * size_of::<To>() / 8);
        }
    }
}
