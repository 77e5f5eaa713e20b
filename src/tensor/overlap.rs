//! Which memory a tensor occupies.

use std::ops::Range;

use super::Tensor;
use crate::layout::share_a_byte;

impl Tensor {
    /// Whether the two have a byte in common, so that writing one could change the other.
    ///
    /// Views that interleave do not overlap. Where that is too hard to tell, they count as
    /// overlapping: for packed elements, and for strides that a million steps do not settle.
    ///
    /// ```
    /// # use dlbridge::{DType, Tensor};
    /// let grid = Tensor::zeros(&[4, 2], DType::F32)?;
    /// let (left, right) = (grid.slice(&[(..).into(), 0.into()])?, grid.slice(&[(..).into(), 1.into()])?);
    /// assert!(grid.overlaps(&left) && !left.overlaps(&right));
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn overlaps(&self, other: &Self) -> bool {
        let (Some(ours), Some(theirs)) = (self.span_in_bytes(), other.span_in_bytes()) else {
            return false;
        };
        let Some(ours) = self.seen_from(other, ours) else { return false };
        if ours.end <= theirs.start || theirs.end <= ours.start {
            return false;
        }
        let sides = [self, other].map(|side| (side.layout(), side.dtype().size()));
        self.dtype().is_packed()
            || other.dtype().is_packed()
            || share_a_byte(sides, theirs.end - 1 - ours.start)
    }

    /// From the lowest byte to just past the highest, if there are elements. These are addresses,
    /// or on a device without them, offsets into the buffer.
    #[inline]
    pub(crate) fn span_in_bytes(&self) -> Option<Range<usize>> {
        let (mut low, mut high) = (0isize, 0isize);
        for (extent, stride) in self.layout().axes() {
            // The strides before an empty axis can be anything.
            let reach = stride.wrapping_mul(extent.checked_sub(1)? as isize);
            (low, high) = (low.wrapping_add(reach.min(0)), high.wrapping_add(reach.max(0)));
        }
        let (first, bits) = (self.position(), self.dtype().bits() as isize);
        let at = |bits: isize| first.wrapping_add_signed(bits >> 3);
        Some(at(low * bits)..at((high + 1) * bits - 1).wrapping_add(1))
    }

    /// The first element's address, or on a device without addresses, its offset into the buffer.
    #[inline]
    pub(super) fn position(&self) -> usize {
        if self.device().is_addressable() {
            self.data_ptr().addr()
        } else {
            self.byte_offset() as usize
        }
    }

    /// Where `other` would find these `bytes` of this tensor, if it can reach them at all.
    pub(crate) fn seen_from(&self, other: &Self, bytes: Range<usize>) -> Option<Range<usize>> {
        let buffer = |side: &Self| {
            (!side.device().is_addressable()).then(|| (side.device(), side.data_ptr()))
        };
        // Shared memory that was received twice is at two addresses.
        #[cfg(target_os = "linux")]
        if let [Some(segment), Some(twin)] =
            [self, other].map(|side| side.block.typed_owner::<crate::storage::Segment>())
            && let Some(distance) = segment.distance_to(twin)
        {
            return Some(bytes.start.wrapping_add(distance)..bytes.end.wrapping_add(distance));
        }
        (buffer(self) == buffer(other)).then_some(bytes)
    }
}
