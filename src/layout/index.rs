//! Basic indexing, by NumPy's rules.

use std::ops::{Range, RangeFrom, RangeFull, RangeTo};

use super::{Layout, LayoutSink, check_rank};
use crate::{Error, ErrorKind, Result};

/// One entry of the index that [`Tensor::slice`](crate::Tensor::slice) takes. Negative positions
/// count from the end, and integers and ranges of `usize`, `isize` or `i32` convert with `into`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Index {
    /// Picks one position and removes the axis.
    At(isize),
    /// Python's `start:stop:step`. Bounds beyond the axis are clipped.
    Slice {
        /// The first position, or the end that `step` leads away from.
        start: Option<isize>,
        /// The position to stop before, or past the end that `step` leads to.
        stop: Option<isize>,
        /// The distance between positions. Not 0.
        step: isize,
    },
    /// Keeps as many axes as the other entries leave.
    Ellipsis,
    /// Adds an axis of extent 1.
    NewAxis,
}

impl Index {
    /// Every `step`-th position of the whole axis; `Index::step(-1)` reverses it.
    ///
    /// ```
    /// # use dlbridge::{Index, Tensor};
    /// let row = Tensor::from_array([1, 2, 3, 4, 5]);
    /// assert_eq!(row.slice(&[Index::step(-2)])?.to_vec::<i32>()?, [5, 3, 1]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub const fn step(step: isize) -> Self {
        Self::Slice { start: None, stop: None, step }
    }
}

/// No axis is longer than `isize::MAX`, so a greater position means the same as that one.
fn position(value: impl TryInto<isize>) -> isize {
    value.try_into().unwrap_or(isize::MAX)
}

macro_rules! indices_from {
    ($($integer:ty),*) => {$(
        impl From<$integer> for Index {
            fn from(at: $integer) -> Self {
                Self::At(position(at))
            }
        }

        impl From<Range<$integer>> for Index {
            fn from(Range { start, end }: Range<$integer>) -> Self {
                Self::Slice { start: Some(position(start)), stop: Some(position(end)), step: 1 }
            }
        }

        impl From<RangeFrom<$integer>> for Index {
            fn from(range: RangeFrom<$integer>) -> Self {
                Self::Slice { start: Some(position(range.start)), stop: None, step: 1 }
            }
        }

        impl From<RangeTo<$integer>> for Index {
            fn from(range: RangeTo<$integer>) -> Self {
                Self::Slice { start: None, stop: Some(position(range.end)), step: 1 }
            }
        }
    )*};
}

// A literal that could be either of the first two is an `i32`.
indices_from!(isize, usize, i32);

impl From<RangeFull> for Index {
    fn from(_: RangeFull) -> Self {
        Self::step(1)
    }
}

/// The first position and the number of positions that a slice picks from `0..extent`.
#[inline]
fn clip(start: Option<isize>, stop: Option<isize>, step: isize, extent: isize) -> (isize, usize) {
    let (low, high) = if step > 0 { (0, extent) } else { (-1, extent - 1) };
    let bound = |at: isize| if at < 0 { (at + extent).max(low) } else { at.min(high) };
    let (first, last) = if step > 0 { (low, high) } else { (high, low) };
    let (start, stop) = (start.map_or(first, bound), stop.map_or(last, bound));
    let distance = ((stop - start) * step.signum()).max(0) as usize;
    match step.unsigned_abs() {
        1 => (start, distance), // Spares the common case a division.
        step => (start, distance.div_ceil(step)),
    }
}

impl Layout<'_> {
    #[inline(always)]
    pub(crate) fn slice(self, index: &[Index], out: &mut impl LayoutSink) -> Result<()> {
        let (mut picked, mut sliced, mut added, mut ellipses) = (0, 0, 0, 0);
        for entry in index {
            match entry {
                Index::At(_) => picked += 1,
                Index::Slice { .. } => sliced += 1,
                Index::NewAxis => added += 1,
                Index::Ellipsis => ellipses += 1,
            }
        }
        let (count, rank) = (picked + sliced, self.rank());
        if ellipses > 1 {
            return Err(ErrorKind::RepeatedEllipsis.into());
        }
        if count > rank {
            return Err(ErrorKind::IndexCount { count, rank }.into());
        }
        check_rank(rank - picked + added)?;

        // Only strides that never matter can overflow here, so wrapping is harmless.
        let (mut axis, mut offset) = (0, 0isize);
        for &entry in index {
            match entry {
                Index::At(index) => {
                    let extent = self.shape[axis];
                    let position = if index < 0 { index + extent as isize } else { index };
                    if position as usize >= extent {
                        let index = index as i128;
                        return Err(ErrorKind::IndexOutOfRange { index, axis, extent }.into());
                    }
                    offset = offset.wrapping_add(position.wrapping_mul(self.strides[axis]));
                    axis += 1;
                }
                Index::Slice { step: 0, .. } => {
                    return Err(Error::invalid("a slice cannot step by 0; use another step"));
                }
                Index::Slice { start, stop, step } => {
                    let stride = self.strides[axis];
                    let (first, extent) = clip(start, stop, step, self.shape[axis] as isize);
                    offset = offset.wrapping_add(first.wrapping_mul(stride));
                    out.push((extent, if extent > 1 { stride.wrapping_mul(step) } else { stride }));
                    axis += 1;
                }
                Index::Ellipsis => {
                    out.extend(self.axes().skip(axis).take(rank - count));
                    axis += rank - count;
                }
                Index::NewAxis => out.push((1, 0)),
            }
        }
        out.extend(self.axes().skip(axis));
        out.set_offset(offset);
        Ok(())
    }
}
