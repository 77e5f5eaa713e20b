//! Choosing how a fast kernel goes through a plan.

use super::division::{Along, Cut, Division, Frame, POINT};
use crate::copy::plan::Axis;
use crate::cuda::kernels::{BATCH_VECTORS, Loop, Steps, THREADS, TILE_WIDTH, Walk};

/// A transposed tile is worth its idle threads once both its axes are this long.
const LEAST_TILED_EXTENT: usize = 16;
/// Finding its place costs a thread little beside reading and writing this many bytes.
const THREAD_TRAFFIC: usize = 192;
const VECTOR_BYTES: usize = 16;
const NARROWEST_SLOT: usize = 4;

/// The items on one side of a copy.
#[derive(Clone, Copy)]
pub(super) struct Items {
    pub size: usize,
    /// The address of the first.
    pub first: usize,
}

impl Items {
    /// Whether the first item, and all that `steps` lead to, can begin a vector of `lanes` items.
    fn are_aligned(self, lanes: usize, steps: impl Iterator<Item = isize>) -> bool {
        steps.fold(self.first, |bits, step| bits | step as usize).is_multiple_of(lanes * self.size)
    }
}

/// What a thread holds in one batch.
#[derive(Clone, Copy, PartialEq)]
enum Grouping {
    /// Single items, one from each rectangle.
    Scalars,
    /// A vector along `x` from each rectangle.
    Vectors,
    /// Four pixels of bytes, with a vector for each position along this axis of channels.
    Pixels(Axis),
    /// Part of a row or a column of a transposed tile.
    Tile,
}

/// How a fast kernel goes through a plan.
pub(super) struct Route {
    pub is_transposed: bool,
    pub walk: Walk,
    division: Division,
    /// The positions in the plan of the axes that are divided.
    divided: [Option<usize>; 3],
}

/// The axis along which the source is nearest to contiguous, if it is nearer than along the first.
fn nearer_in_source(axes: &[Axis]) -> Option<usize> {
    let distance = |at: &usize| axes[*at].src.unsigned_abs();
    (1..axes.len()).filter(|at| (1..distance(&0)).contains(&distance(at))).min_by_key(distance)
}

fn grouping_of(
    axes: &[Axis],
    across: Option<usize>,
    src: Items,
    dst: Items,
    lanes: usize,
) -> Grouping {
    let x = axes[0];
    if across.is_some_and(|at| axes[at].extent >= LEAST_TILED_EXTENT) {
        return Grouping::Tile;
    }
    let is_even = x.extent.is_multiple_of(lanes);
    let suits_vectors = x.dst == dst.size as isize
        && dst.are_aligned(lanes, axes[1..].iter().map(|axis| axis.dst))
        // Vectors spread a warp's reads over more lines of the cache.
        && x.src.unsigned_abs() <= src.size.max(NARROWEST_SLOT)
        // Only a walk along `x` can end a row inside a vector, and that walk needs a long row.
        && (is_even || axes.len() == 1 || x.extent >= THREADS * BATCH_VECTORS * lanes);
    if !suits_vectors {
        return Grouping::Scalars;
    }
    let has_pixels = |&at: &usize| {
        let others = (1..axes.len()).filter(|&other| other != at).map(|other| axes[other].src);
        (src.size, axes[at].src, lanes) == (1, 1, 4)
            && matches!((axes[at].extent, x.src), (3, 3) | (4, 4))
            && is_even
            && src.are_aligned(lanes, others)
    };
    across.filter(has_pixels).map_or(Grouping::Vectors, |at| Grouping::Pixels(axes[at]))
}

impl Route {
    /// `None` if a step or the number of blocks needs more than 31 bits, or if the axes are so
    /// short that most threads would have nothing to do.
    pub(super) fn new(axes: &[Axis], src: Items, dst: Items) -> Option<Self> {
        let x = axes[0];
        let across = nearer_in_source(axes).filter(|_| x.extent >= LEAST_TILED_EXTENT);
        let y_at = across.or((axes.len() > 1).then_some(1));
        let third_at =
            (1..axes.len()).filter(|&at| Some(at) != y_at).max_by_key(|&at| axes[at].extent);
        let [y, third] = [y_at, third_at].map(|at| at.map_or(POINT, |at| axes[at]));
        let divided_items = x.extent * y.extent * third.extent;

        let vector = VECTOR_BYTES / src.size.max(dst.size).max(NARROWEST_SLOT);
        let batch = BATCH_VECTORS * vector;
        let grouping = grouping_of(axes, across, src, dst, vector);
        let (lanes, batch_depth, y, third) = match grouping {
            Grouping::Scalars => (1, batch, y, third),
            Grouping::Vectors => (vector, BATCH_VECTORS, y, third),
            Grouping::Pixels(_) => (vector, 1, third, POINT),
            Grouping::Tile => (1, 1, y, third),
        };
        let held =
            if let Grouping::Pixels(channels) = grouping { lanes * channels.extent } else { batch };
        let batches = (THREAD_TRAFFIC / (held * (src.size + dst.size))).max(1);
        let frame = Frame { x, y, third, batch_depth, batches };
        let ways = [Along::X, Along::Y, Along::Third];
        let ways = if x.extent.is_multiple_of(lanes) { &ways } else { &ways[..1] };
        let division = match grouping {
            Grouping::Tile => {
                frame.best([frame.tile(THREADS * batch / TILE_WIDTH)].into_iter(), ways)
            }
            Grouping::Pixels(_) => frame.best(frame.rectangles(lanes, false), ways),
            _ => frame.best(frame.rectangles(lanes, across.is_some()), ways),
        };

        let repeats = axes.iter().map(|axis| axis.extent).product::<usize>() / divided_items;
        let blocks = division.blocks() * repeats;
        if blocks > i32::MAX as usize || (blocks > 1 && divided_items / division.blocks() < THREADS)
        {
            return None;
        }

        let z = division.cuts[2].axis;
        // A thread goes along `in_tile` within a transposed tile.
        let steps = |items: Items, step: fn(&Axis) -> isize, in_tile: Axis| {
            let in_line =
                |axis| Some((step(axis), step(axis).checked_mul(vector as isize)?, false, 0));
            let (between_items, between_vectors, has_vectors, channels) = match grouping {
                Grouping::Scalars => in_line(&z)?,
                Grouping::Tile => in_line(&in_tile)?,
                Grouping::Vectors => {
                    let is_aligned = items.are_aligned(lanes, axes[1..].iter().map(step));
                    (step(&x), step(&z), is_aligned && step(&x) == items.size as isize, 0)
                }
                Grouping::Pixels(channels) => (step(&x), step(&channels), true, channels.extent),
            };
            Some(Steps {
                x: step(&x).try_into().ok()?,
                y: step(&y).try_into().ok()?,
                item: between_items.try_into().ok()?,
                vector: between_vectors.try_into().ok()?,
                batch: step(&z).wrapping_mul(batch_depth as isize) as i64,
                size: items.size as u32,
                has_vectors: has_vectors.into(),
                channels: channels as u32,
            })
        };
        let [width, height, _] = division.cuts.map(|cut| cut.piece as u32);
        let row_threads = width / lanes as u32;
        let walk = Walk {
            x: division.cuts[0].span(),
            y: division.cuts[1].span(),
            z: division.cuts[2].span(),
            ragged_x: division.ragged[0],
            ragged_y: division.ragged[1],
            lanes: lanes as u32,
            row_threads,
            row_reciprocal: (1 << 16) / row_threads + 1,
            weight: (batch / (lanes * batch_depth)) as u32,
            fold_x: width.ilog2(),
            fold_y: height.ilog2(),
            src: steps(src, |axis| axis.src, x)?,
            dst: steps(dst, |axis| axis.dst, y)?,
        };
        let is_transposed = grouping == Grouping::Tile;
        Some(Self { is_transposed, walk, division, divided: [Some(0), y_at, third_at] })
    }

    /// The loops over blocks: along `x`, `y` and `z`, and then along the plan's other axes.
    pub(super) fn loops(&self, axes: &[Axis]) -> impl Iterator<Item = Loop> {
        let outer = (0..axes.len()).filter(|&at| !self.divided.contains(&Some(at)));
        let outer = [self.division.spare].into_iter().chain(outer.map(|at| axes[at]));
        let cuts = self.division.cuts.into_iter().map(Cut::across);
        cuts.chain(outer.filter(|axis| axis.extent > 1)).map(|axis| super::loop_of(&axis))
    }
}
