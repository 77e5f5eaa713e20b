//! Walking a layout in row-major order.

use super::{Layout, MAX_RANK};

/// The offset of every element, last axis fastest.
#[derive(Debug, Clone)]
pub(crate) struct Offsets<'a> {
    layout: Layout<'a>,
    index: [usize; MAX_RANK],
    next: isize,
    remaining: usize,
}

impl<'a> Layout<'a> {
    /// The extent and stride of the longest evenly spaced run that ends the layout, and the axes
    /// before it. The run is never empty.
    #[inline]
    pub(crate) fn split_off_run(self) -> (Self, (usize, isize)) {
        let (mut rank, mut len, mut step) = (self.rank(), 1, 1);
        for (extent, stride) in self.axes().rev() {
            match extent {
                1 => {}
                2.. if len == 1 => step = stride,
                2.. if step.checked_mul(len as isize) == Some(stride) => {}
                _ => break,
            }
            (rank, len) = (rank - 1, len * extent);
        }
        (Self { shape: &self.shape[..rank], strides: &self.strides[..rank] }, (len, step))
    }

    #[inline]
    pub(crate) fn offsets(self) -> Offsets<'a> {
        Offsets { layout: self, index: [0; MAX_RANK], next: 0, remaining: self.len() }
    }
}

impl Iterator for Offsets<'_> {
    type Item = isize;

    #[inline]
    fn next(&mut self) -> Option<isize> {
        self.remaining = self.remaining.checked_sub(1)?;
        let current = self.next;
        for axis in (0..self.layout.rank()).rev() {
            let (position, stride) = (&mut self.index[axis], self.layout.strides[axis]);
            if *position + 1 < self.layout.shape[axis] {
                *position += 1;
                self.next += stride;
                break;
            }
            self.next -= *position as isize * stride;
            *position = 0;
        }
        Some(current)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.remaining, Some(self.remaining))
    }
}

impl ExactSizeIterator for Offsets<'_> {}
