//! Tensors of any layout in memory that shows every stray read and write.

use std::slice;

use dlbridge::ffi::DlpackFlags;
use dlbridge::{DType, Tensor};
use proptest::collection::vec;
use proptest::prelude::*;
use region::Protection;

use super::offsets;
use super::producer::describe;

/// A multiple of every page size in use.
const FENCE: usize = 64 << 10;

/// Random bytes between two stretches that fault when touched.
struct Fenced {
    mapping: region::Allocation,
    len: usize,
}

impl Fenced {
    fn new(at_least: usize, seed: u64) -> Self {
        let len = at_least.max(1).next_multiple_of(FENCE);
        // Open at first, since Windows would only reserve pages that start out shut.
        let mapping = region::alloc(len + 2 * FENCE, Protection::READ_WRITE).unwrap();
        let fenced = Self { mapping, len };
        // SAFETY: a new mapping, whose ends are shut and whose middle is written.
        let words = unsafe {
            for fence in [fenced.start().sub(FENCE), fenced.start().add(len)] {
                region::protect(fence, FENCE, Protection::NONE).unwrap();
            }
            slice::from_raw_parts_mut(fenced.start().cast::<u64>(), len / 8)
        };
        let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
        for word in words {
            state ^= state << 13;
            state ^= state >> 7;
            state ^= state << 17;
            *word = state;
        }
        fenced
    }

    fn start(&self) -> *mut u8 {
        self.mapping.as_ptr::<u8>().cast_mut().wrapping_add(FENCE)
    }
}

/// Where a tensor lies between the fences.
#[derive(Debug, Clone, Copy)]
pub enum Place {
    /// Its lowest byte is this far past the first fence.
    FromStart(usize),
    /// Its highest byte is this far before the second.
    FromEnd(usize),
}

pub fn places() -> impl Strategy<Value = Place> {
    let margin = || prop_oneof![Just(0), 0..130usize];
    prop_oneof![margin().prop_map(Place::FromStart), margin().prop_map(Place::FromEnd)]
}

/// A tensor amid random bytes, which also fill the gaps between its elements.
pub struct Arena {
    pub tensor: Tensor,
    /// The position of the first element in [`bytes`](Self::bytes).
    first: usize,
    memory: Fenced,
}

impl Arena {
    pub fn new(dtype: DType, shape: &[usize], strides: &[isize], place: Place, seed: u64) -> Self {
        let bits = dtype.bits() as isize;
        let reaches = || {
            shape
                .iter()
                .zip(strides)
                .map(|(&extent, stride)| (extent.max(1) as isize - 1) * stride * bits)
        };
        let below = reaches().map(|reach| reach.min(0)).sum::<isize>().unsigned_abs().div_ceil(8);
        let above =
            ((reaches().map(|reach| reach.max(0)).sum::<isize>() + bits) as usize).div_ceil(8);
        let (Place::FromStart(margin) | Place::FromEnd(margin)) = place;
        let memory = Fenced::new(below + above + margin, seed);
        let first = match place {
            Place::FromStart(_) => margin + below,
            Place::FromEnd(_) => memory.len - margin - above,
        };
        let mut flags = DlpackFlags::empty();
        flags.set(DlpackFlags::IS_SUBBYTE_TYPE_PADDED, dtype.is_padded());
        let raw = describe(memory.start().wrapping_add(first), dtype, shape, strides);
        // SAFETY: every element is inside the memory, and tests keep no view past the arena.
        let tensor = unsafe { Tensor::from_unowned(&raw, flags) }.unwrap();
        Self { tensor, first, memory }
    }

    /// Everything between the fences.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the memory is initialised, and only `write` changes it.
        unsafe { slice::from_raw_parts(self.memory.start(), self.memory.len) }
    }

    pub fn write<R>(&mut self, write: impl FnOnce(&mut dlbridge::TensorMut<'_>) -> R) -> R {
        // SAFETY: the arena is borrowed mutably.
        write(&mut unsafe { self.tensor.assume_exclusive() }.unwrap())
    }

    /// The first bit of every element in [`bytes`](Self::bytes), in row-major order.
    pub fn positions(&self) -> Vec<usize> {
        let bits = self.tensor.dtype().bits() as isize;
        let offsets = offsets(self.tensor.shape(), self.tensor.strides());
        offsets
            .into_iter()
            .map(|offset| (8 * self.first as isize + offset * bits) as usize)
            .collect()
    }
}

/// How one axis lies in memory.
#[derive(Debug, Clone, Copy)]
pub struct Lie {
    /// Axes of lower rank are further inside.
    rank: u8,
    step: isize,
    gap: isize,
    repeats: bool,
}

/// One for each of up to eight axes. Half the time they are in row-major order.
pub fn lies() -> impl Strategy<Value = Vec<Lie>> {
    let step = prop_oneof![10 => Just(1isize), 3 => Just(-1), 1 => Just(2), 1 => Just(-3)];
    let gap = prop_oneof![4 => Just(0isize), 1 => 1..4isize];
    let lie = (any::<u8>(), step, gap, prop::bool::weighted(0.08))
        .prop_map(|(rank, step, gap, repeats)| Lie { rank, step, gap, repeats });
    (vec(lie, 8), any::<bool>()).prop_map(|(mut lies, is_row_major)| {
        if is_row_major {
            lies.iter_mut().for_each(|lie| lie.rank = 0);
        }
        lies
    })
}

/// Strides under which elements do not overlap, unless axes `may_repeat`.
pub fn strides_of(shape: &[usize], lies: &[Lie], may_repeat: bool) -> Vec<isize> {
    let mut order: Vec<_> = (0..shape.len()).rev().collect();
    order.sort_by_key(|&axis| lies[axis].rank);
    let (mut strides, mut covered) = (vec![0; shape.len()], 1);
    for axis in order {
        let Lie { step, gap, repeats, .. } = lies[axis];
        if !(repeats && may_repeat) {
            strides[axis] = covered * step;
            covered = covered * step.abs() * shape[axis].max(1) as isize + gap;
        }
    }
    strides
}

/// Shapes of at most `limit` elements, with the extents at which kernels change.
pub fn shapes(limit: usize) -> impl Strategy<Value = Vec<usize>> {
    let extent = prop_oneof![
        1 => Just(0usize),
        30 => 1..6usize,
        20 => 6..40usize,
        15 => 40..300usize,
        15 => prop::sample::select(vec![8, 16, 32, 64, 128, 256, 1024]),
        5 => 300..40_000usize,
    ];
    vec(extent, 0..6).prop_map(move |mut shape| {
        while shape.iter().map(|&extent| extent.max(1)).product::<usize>() > limit {
            *shape.iter_mut().max().unwrap() /= 2;
        }
        shape
    })
}
