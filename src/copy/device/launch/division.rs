//! Cutting three axes into the blocks of a fast kernel.
//!
//! A block covers a rectangle of two axes: `x`, along which the destination is nearest to
//! contiguous, and `y`. It repeats that along `z`, which is either of them again or the third axis.

use crate::copy::plan::Axis;
use crate::cuda::kernels::{Span, THREADS, TILE_WIDTH};

const WARP: usize = 32;
/// Stands in for an axis that a plan lacks.
pub(super) const POINT: Axis = Axis { extent: 1, src: 0, dst: 0 };

/// An axis cut into pieces, of which each block takes one.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    pub axis: Axis,
    pub piece: usize,
}

impl Cut {
    fn pieces(self) -> usize {
        self.axis.extent.div_ceil(self.piece)
    }

    pub(super) fn span(self) -> Span {
        Span { full: self.piece as u32, last: ((self.axis.extent - 1) % self.piece + 1) as u32 }
    }

    /// The axis from piece to piece. Its steps can wrap only if there is a single piece.
    pub(super) fn across(self) -> Axis {
        let [src, dst] =
            [self.axis.src, self.axis.dst].map(|step| step.wrapping_mul(self.piece as isize));
        Axis { extent: self.pieces(), src, dst }
    }
}

/// What `z` runs along.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Along {
    X,
    Y,
    Third,
}

/// The three axes that a block may cover.
#[derive(Clone, Copy)]
pub(super) struct Frame {
    pub x: Axis,
    pub y: Axis,
    pub third: Axis,
    /// The rectangles in one batch, and the batches that a thread should take.
    pub batch_depth: usize,
    pub batches: usize,
}

/// One way to cut a frame into blocks.
#[derive(Clone, Copy)]
pub(super) struct Division {
    pub cuts: [Cut; 3],
    pub ragged: [u32; 2],
    /// The frame's third axis, unless `z` runs along it.
    pub spare: Axis,
}

impl Division {
    pub(super) fn blocks(&self) -> usize {
        self.cuts.iter().map(|cut| cut.pieces()).product::<usize>() * self.spare.extent
    }
}

impl Frame {
    fn divide(self, width: usize, height: usize, along: Along) -> Division {
        let mut sides = [Cut { axis: self.x, piece: width }, Cut { axis: self.y, piece: height }];
        let mut ragged = [width as u32, height as u32];
        let (z, spare) = match sides.get_mut(along as usize) {
            Some(side) => {
                ragged[along as usize] = side.span().last;
                let z = side.across();
                side.axis.extent = side.piece;
                (z, self.third)
            }
            None => (self.third, POINT),
        };
        // Stacks of equal depth, so that no block is left with a sliver.
        let wanted = self.batch_depth * self.batches;
        let stacks = ((z.extent + wanted / 2) / wanted).max(1);
        let depth = z.extent.div_ceil(stacks).next_multiple_of(self.batch_depth);
        Division { cuts: [sides[0], sides[1], Cut { axis: z, piece: depth }], ragged, spare }
    }

    /// The division that leaves the fewest threads idle. Earlier rectangles are better for memory,
    /// so a later one must save an eighth of the blocks.
    pub(super) fn best(
        self,
        rectangles: impl Iterator<Item = (usize, usize)>,
        ways: &[Along],
    ) -> Division {
        rectangles
            .flat_map(|(width, height)| ways.iter().map(move |&z| self.divide(width, height, z)))
            .map(|division| (division.blocks(), division))
            .reduce(|best, next| if next.0 < best.0 - best.0 / 8 { next } else { best })
            .expect("there is a rectangle and a way")
            .1
    }

    /// The rectangle that fills a transposed tile, which is folded if an axis is short.
    pub(super) fn tile(self, tile_height: usize) -> (usize, usize) {
        let area = TILE_WIDTH * tile_height;
        let [width, height] = [self.x, self.y].map(|axis| axis.extent.next_power_of_two());
        if width < TILE_WIDTH && height > tile_height {
            (width, area / width)
        } else if height < tile_height && width > TILE_WIDTH {
            (area / height, height)
        } else {
            (TILE_WIDTH, tile_height)
        }
    }

    /// Rectangles that fit in a block, at `lanes` items to a thread. With `keeps_y_whole`, one
    /// block reads all the channels of a pixel, so that they come from one line of its cache.
    pub(super) fn rectangles(
        self,
        lanes: usize,
        keeps_y_whole: bool,
    ) -> impl Iterator<Item = (usize, usize)> {
        // Whole half-warps keep rows on the boundaries of memory's sectors.
        let round =
            |count: usize| if count > WARP / 2 { count - count % (WARP / 2) } else { count };
        let widest = if keeps_y_whole { round(THREADS / self.y.extent) } else { THREADS };
        let row = self.x.extent.div_ceil(lanes);
        let narrower = [THREADS / 2, THREADS / 4, WARP];
        let narrower = narrower.into_iter().filter(move |&threads| threads < widest.min(row));
        [widest.min(row)]
            .into_iter()
            .chain(narrower)
            .map(move |threads| (threads * lanes, round(THREADS / threads).min(self.y.extent)))
    }
}
