//! The one parameter of every kernel, which `arguments.h` mirrors.

use crate::MAX_RANK;

/// The threads in a block.
pub(crate) const THREADS: usize = 256;
/// How many positions one thread of a general kernel takes.
pub(crate) const POSITIONS_PER_THREAD: usize = 4;
/// How many vectors a thread of a walk holds at once.
pub(crate) const BATCH_VECTORS: usize = 4;
/// The items across a transposed tile.
pub(crate) const TILE_WIDTH: usize = 64;
/// The side of a tile that is transposed in vectors.
pub(crate) const VECTOR_TILE: usize = 32;

/// One loop of a kernel.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Loop {
    pub extent: u64,
    pub src: i64,
    pub dst: i64,
    /// With `shift`, divides a position below 2^31 by the extent.
    multiplier: u32,
    shift: u32,
}

impl Loop {
    pub(crate) fn new(extent: usize, src: isize, dst: isize) -> Self {
        // Granlund and Montgomery's division by an invariant, as (high(n * multiplier) + n) >> shift.
        let shift = extent.next_power_of_two().ilog2();
        let multiplier = ((((1u128 << shift) - extent as u128) << 32) / extent as u128 + 1) as u32;
        Self { extent: extent as u64, src: src as i64, dst: dst as i64, multiplier, shift }
    }
}

/// How the items on one side of a conversion are stored.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Format {
    /// A [`Family`].
    pub family: u32,
    /// The width of one item, or of one part if it is complex.
    pub bits: u32,
    pub mantissa_bits: u32,
    pub bias: u32,
    pub parts: u32,
    /// Whether offsets count bits.
    pub packed: u32,
    /// Whether every part lies at a multiple of its size.
    pub aligned: u32,
}

/// Numbered as in `general.cu`.
#[derive(Clone, Copy)]
pub(crate) enum Family {
    Bool,
    Signed,
    Unsigned,
    Ieee,
    NanForAllOnes,
    NanForNegativeZero,
    FiniteOnly,
    ExponentOnly,
}

/// How many positions along one direction a block covers.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C, align(8))]
pub(crate) struct Span {
    pub full: u32,
    /// How many the last block covers.
    pub last: u32,
}

/// The distances in bytes on one side of a [`Walk`].
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Steps {
    pub x: i32,
    pub y: i32,
    /// Between the items of a vector, the vectors of a batch, and the batches of a thread.
    pub item: i32,
    pub vector: i32,
    pub batch: i64,
    /// The bytes of one item.
    pub size: u32,
    /// Whether a vector's items are adjacent and aligned for one access.
    pub has_vectors: u32,
    /// 3 or 4 if a batch is four whole pixels of bytes, with each channel in a vector; or else 0.
    pub channels: u32,
}

/// A block's share of a copy: a stack of `z` rectangles, each of `x` by `y` items.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Walk {
    pub x: Span,
    pub y: Span,
    pub z: Span,
    /// The sides of the very last rectangle, which is cut short if `z` carries on along `x` or `y`.
    pub ragged_x: u32,
    pub ragged_y: u32,
    /// In a sweep, the items along `x` that one thread takes, and the threads along `x`.
    pub lanes: u32,
    pub row_threads: u32,
    /// Divides a thread's number by `row_threads`, as `n * row_reciprocal >> 16`.
    pub row_reciprocal: u32,
    /// In a sweep, the slots that one position fills: 4 for a whole pixel, and otherwise 1.
    pub weight: u32,
    /// In a transpose, the base-2 logarithms of the sides at which the tile is folded, so that it
    /// holds a rectangle that is narrower or lower than itself.
    pub fold_x: u32,
    pub fold_y: u32,
    pub src: Steps,
    pub dst: Steps,
}

/// One stage of a fast cast. Numbered as in `casts.cu`, which says what each does.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Stage {
    Nonzero = 1,
    ExtendSign,
    SignedToF32,
    UnsignedToF32,
    SignedToOddF32,
    UnsignedToOddF32,
    F16ToF32,
    F16ToF32AnyNan,
    F16ToBf16,
    Bf16ToF32,
    F32ToF16,
    NumberToF16,
    F32ToBf16,
    NumberToBf16,
    ExactToBf16,
    F32ToSigned,
    F32ToUnsigned,
    SignedToF64,
    UnsignedToF64,
    F32ToF64,
    F64ToF32,
    F64ToOddF32,
    F64ToSigned,
    F64ToUnsigned,
}

/// What a fast cast does to each item.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Recipe {
    /// The source's bits, without the sign if it is a float.
    pub source_mask: u64,
    /// The target's greatest value, if it is an integer.
    pub greatest: u64,
    /// A [`Stage`] in each byte, from the lowest.
    pub stages: u32,
}

/// The one parameter of every kernel.
#[derive(Debug, Clone)]
#[repr(C)]
pub(crate) struct Arguments {
    pub src: u64,
    pub dst: u64,
    /// From those addresses to the first item.
    pub src_offset: i64,
    pub dst_offset: i64,
    /// The product of the loops' extents.
    pub count: u64,
    pub walk: Walk,
    pub recipe: Recipe,
    /// The tiled axes of a transpose in vectors.
    pub columns: Loop,
    pub rows: Loop,
    /// The bytes to fill with.
    pub pattern: [u64; 2],
    pub from: Format,
    pub to: Format,
    pub swapped: u32,
    pub negated: u32,
    pub conjugated: u32,
    pub rank: u32,
    /// Innermost first.
    pub loops: [Loop; MAX_RANK],
}

impl Arguments {
    pub(crate) fn new(dst: *mut u8, src: *const u8, loops: impl IntoIterator<Item = Loop>) -> Self {
        let mut arguments = Self {
            src: src.addr() as u64,
            dst: dst.addr() as u64,
            src_offset: 0,
            dst_offset: 0,
            count: 1,
            walk: Walk::default(),
            recipe: Recipe::default(),
            columns: Loop::default(),
            rows: Loop::default(),
            pattern: [0; 2],
            from: Format::default(),
            to: Format::default(),
            swapped: 0,
            negated: 0,
            conjugated: 0,
            rank: 0,
            loops: [Loop::default(); MAX_RANK],
        };
        for each in loops {
            arguments.loops[arguments.rank as usize] = each;
            arguments.rank += 1;
            arguments.count *= each.extent;
        }
        arguments
    }
}
