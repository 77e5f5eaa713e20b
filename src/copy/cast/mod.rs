//! Converting runs of scalars from one format to another.
//!
//! Only the machine's own number types convert directly. Any other format is first widened to one
//! of those, exactly, or last narrowed from one. So a cast is a short chain of vectorised steps,
//! which pass their results through the first-level cache.

mod step;
mod steps;

use std::mem::MaybeUninit;

use arrayvec::ArrayVec;
use step::Step;
pub(super) use steps::odd_f32;

use super::Encoding;
use super::simd::Simd;
use crate::dtype::Lane;
use crate::{DType, ErrorKind, Result};

/// Checks that values of one type can become values of the other.
#[inline]
pub(crate) fn check_cast(from: DType, to: DType) -> Result<()> {
    let remedy = match () {
        _ if from == to => return Ok(()),
        _ if from.lanes() != to.lanes() => "view vectors as their scalars first",
        _ if from.lane().is_handle() || to.lane().is_handle() => "view handles as integers first",
        _ if from.is_complex() && !to.is_complex() => "take the real part or the magnitude first",
        _ => return Ok(()),
    };
    Err(ErrorKind::UnsupportedCast { from, to, remedy }.into())
}

/// Every copy writes bools as 0 or 1. This is for those that move them as bytes.
#[inline(always)]
pub(super) fn make_bools_valid(bytes: &mut [u8]) {
    bytes.iter_mut().for_each(|byte| *byte = (*byte).min(1));
}

/// How many items go through the chain at a time.
const BATCH: usize = 256;
const WIDEST_ITEM: usize = 16;

/// A chain of steps, each with the number of its own inputs in one item.
pub(super) struct Cast {
    steps: ArrayVec<(Step, usize), 8>,
    simd: Simd,
    /// The bytes of one item on each side.
    pub src_size: usize,
    pub dst_size: usize,
}

impl Cast {
    /// The chain for a cast that [`check_cast`] allows, or `None` if the bits stay as they are.
    /// Items narrower than a byte have one each.
    #[inline(always)]
    pub(super) fn new(from: Lane, to: Lane, encoding: Encoding, simd: Simd) -> Option<Self> {
        if from == to && from != Lane::Bool && !encoding.changes_values() {
            return None;
        }
        Self::chain(from, to, encoding, simd)
    }

    fn chain(from: Lane, to: Lane, encoding: Encoding, simd: Simd) -> Option<Self> {
        let parts = if from.complex_part().is_some() { 2 } else { 1 };
        let (source, target) =
            (from.complex_part().unwrap_or(from), to.complex_part().unwrap_or(to));
        let mut chain = ArrayVec::new();
        let mut push = |step: Option<Step>, inputs| {
            if let Some(step) = step {
                chain.push((step, inputs));
            }
        };

        if encoding.swapped {
            push(steps::swap_bytes(source.size()), parts);
        }
        if (source, target) == (Lane::Bool, Lane::Bool) {
            push(steps::widen(source).1, 1);
        } else if source != target || encoding.negated || encoding.conjugated {
            let (native, widen) = steps::widen(source);
            push(widen, parts);
            if encoding.negated {
                push(Some(steps::negate(native)), parts);
            }
            if encoding.conjugated && parts == 2 {
                push(Some(steps::conjugate(native)), 1);
            }
            for step in steps::narrow(native, target) {
                push(step, parts);
            }
        }
        if parts == 1 && to != target {
            push(Some(steps::add_imaginary_zero(target.size())), 1);
        }
        (!chain.is_empty()).then(|| Self {
            steps: chain,
            simd,
            src_size: from.size(),
            dst_size: to.size(),
        })
    }

    /// Converts `count` adjacent items, which need not be aligned.
    ///
    /// # Safety
    /// `src` must be readable and `dst` writable for that many, and they must not overlap.
    #[inline]
    pub(super) unsafe fn run(&self, src: *const u8, dst: *mut u8, count: usize) {
        match self.steps[..] {
            // SAFETY: each side has `count` items, and an item is `inputs` of the step's values.
            [(step, inputs)] => unsafe { step.run(self.simd, src, dst, count * inputs) },
            // SAFETY: each side has `count` items, and they lie apart.
            _ => unsafe { self.run_chain(src, dst, count) },
        }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn run_chain(&self, src: *const u8, dst: *mut u8, count: usize) {
        #[repr(align(64))]
        struct Buffers(MaybeUninit<[[u8; BATCH * WIDEST_ITEM]; 2]>);
        let mut buffers = Buffers(MaybeUninit::uninit());
        let buffers = buffers.0.as_mut_ptr().cast::<[u8; BATCH * WIDEST_ITEM]>();
        for start in (0..count).step_by(BATCH) {
            // SAFETY: each step reads what the one before it wrote, and writes the other buffer,
            // which holds a batch of any format, or else its part of `dst`.
            unsafe {
                let mut input = src.add(start * self.src_size);
                for (position, &(step, inputs)) in self.steps.iter().enumerate() {
                    let output = if position + 1 == self.steps.len() {
                        dst.add(start * self.dst_size)
                    } else {
                        buffers.add(position % 2).cast()
                    };
                    step.run(self.simd, input, output, BATCH.min(count - start) * inputs);
                    input = output;
                }
            }
        }
    }
}
