//! One thread's share of a copy.
//!
//! A core has only a dozen or so cache misses in flight, reads and writes together. To keep both
//! going, tiles are worked through in pieces of a few hundred bytes, and each piece asks for the
//! memory of a later one.

use std::mem;
use std::ops::Range;

use super::bits;
use super::job::{Job, Scratch, Tile};
use super::line::OVERRUN;
use super::output::Output;
use super::tiling::{Gather, Group};
use super::transpose::transpose;
use crate::copy::plan::{Axis, Offsets};
use crate::copy::simd::{CACHE_LINE, Strip, VECTOR_BYTES, prefetch};

/// Short rows that lie end to end are stored this many bytes at a time, to share the cost of a store.
const ADJACENT_ROWS_BYTES: usize = 256;
/// How far down a transposed tile its source is prefetched. The next strip would be too late.
const STRIPS_AHEAD: usize = 2;

pub(super) struct Worker<'a> {
    job: &'a Job<'a>,
    gathered: *mut u8,
    output: Output<'a>,
    /// The offsets of the current tile's rows.
    rows: &'a mut [Offsets],
    /// The source offsets of a transposed tile's columns, and of the next tile's.
    columns: &'a mut [isize],
    next_columns: &'a mut [isize],
}

impl<'a> Worker<'a> {
    pub(super) fn new(job: &'a Job<'a>, scratch: Scratch<'a>) -> Self {
        let Scratch { gathered, cast, streams, rows, columns } = scratch;
        let (columns, next_columns) = columns.split_at_mut(columns.len() / 2);
        Self { job, gathered, output: Output::new(job, cast, streams), rows, columns, next_columns }
    }

    /// Copies the tiles with these numbers.
    ///
    /// # Safety
    /// The job must be valid, and no other worker may be given any of the same tiles.
    pub(super) unsafe fn run(&mut self, numbers: Range<usize>) {
        let tiling = self.job.tiling;
        let mut tiles = self.job.tiles_from(numbers.start);
        let mut next = tiles.advance();
        let mut listed_rows = 0..0;
        let is_transpose = matches!(tiling.gather, Gather::Transpose { .. });
        if is_transpose {
            list(&tiling.columns, &next.columns, self.next_columns, |offsets| offsets.src);
        }
        for _ in numbers {
            let tile = mem::replace(&mut next, tiles.advance());
            if listed_rows != tile.rows {
                list(&tiling.rows, &tile.rows, self.rows, |offsets| offsets);
                listed_rows = tile.rows.clone();
            }
            // SAFETY: the tile is ours, and its rows and columns are listed.
            unsafe {
                match tiling.gather {
                    Gather::Transpose { row_step } => {
                        mem::swap(&mut self.columns, &mut self.next_columns);
                        list(&tiling.columns, &next.columns, self.next_columns, |offsets| {
                            offsets.src
                        });
                        self.transpose(&tile, &next, row_step);
                    }
                    _ => self.copy_rows(&tile, &next),
                }
            }
        }
        // SAFETY: whatever is waiting belongs to the tiles above.
        unsafe { self.output.finish() };
    }

    /// Works down the tile in strips that are a cache line or so of the source high.
    ///
    /// # Safety
    /// The tile must be this thread's to write, with its rows and columns listed.
    unsafe fn transpose(&mut self, tile: &Tile, next: &Tile, row_step: isize) {
        let job = self.job;
        let (rows, columns) = (tile.rows.len(), tile.columns.len());
        let top = |tile: &Tile| {
            job.from.wrapping_offset(tile.outer.src + tile.rows.start as isize * row_step)
        };
        let dst = tile.outer.dst + tile.columns.start as isize * job.column_step.dst;
        let height = job.tiling.piece_rows.min(rows);
        let mut strip = Strip {
            src: top(tile),
            columns: &self.columns[..columns],
            rows: height,
            row_step,
            size: job.src_width,
            dst: self.gathered,
            pitch: job.pitch(columns),
            is_dst_far: false,
        };
        let rows_at_once = if job.has_adjacent_rows {
            (ADJACENT_ROWS_BYTES / (columns * job.dst_width)).max(1)
        } else {
            1
        };
        let lookahead = (STRIPS_AHEAD * height).min(rows);
        let strip_bytes = if row_step as usize <= CACHE_LINE.max(job.src_width) {
            height * row_step as usize
        } else {
            1
        };
        let prefetches_per_store =
            if job.is_large { (columns * rows_at_once).div_ceil(height) } else { 0 };

        // A destination that is in the cache is written directly, as a buffer would only add a pass.
        let direct_pitch = match job.tiling.rows.0[..] {
            [axis]
                if job.is_direct() && !job.is_large && columns * job.src_width >= VECTOR_BYTES =>
            {
                usize::try_from(axis.dst).ok()
            }
            _ => None,
        };

        strip.is_dst_far = direct_pitch.is_some();

        // The kernel itself goes down rows that are one block wide, as they lie end to end.
        if let Some(pitch) = direct_pitch.filter(|&pitch| pitch <= CACHE_LINE) {
            // SAFETY: the strip is the tile on both sides, and too wide to overrun.
            return unsafe {
                let dst = job.to.offset(dst + self.rows[0].dst);
                transpose(&Strip { rows, dst, pitch, is_dst_far: false, ..strip }, job.simd)
            };
        }

        // A short first strip, so that the others start on a cache line.
        let unaligned = strip.src.wrapping_offset(strip.columns[0]).addr() % CACHE_LINE;
        let (mut row, mut end) = (0, height - unaligned / row_step as usize % height);
        while row < rows {
            let first = row.min(rows - height);
            strip.src = top(tile).wrapping_offset(first as isize * row_step);
            if let Some(pitch) = direct_pitch {
                // SAFETY: the strip is the tile's on both sides, and too wide to overrun.
                unsafe {
                    (strip.dst, strip.pitch) = (job.to.offset(dst + self.rows[first].dst), pitch);
                    transpose(&strip, job.simd);
                }
                (row, end) = (end, rows.min(end + height));
                continue;
            }
            // SAFETY: the strip's elements are the tile's, and the buffer was sized for them.
            unsafe { transpose(&strip, job.simd) };

            let (ahead, mut upcoming) = match (row + lookahead).checked_sub(rows) {
                None => (
                    top(tile).wrapping_offset((row + lookahead) as isize * row_step),
                    strip.columns.iter(),
                ),
                Some(beyond) => (
                    top(next).wrapping_offset(beyond as isize * row_step),
                    self.next_columns[..next.columns.len()].iter(),
                ),
            };
            while row < end {
                for &column in upcoming.by_ref().take(prefetches_per_store) {
                    prefetch(ahead.wrapping_offset(column), strip_bytes);
                }
                let count = rows_at_once.min(end - row);
                let stream = if job.has_adjacent_rows { 0 } else { row };
                // SAFETY: these rows of the strip are in the buffer, end to end if there are several.
                unsafe {
                    let gathered = self.gathered.add((row - first) * strip.pitch);
                    self.output.write::<true>(
                        stream,
                        gathered,
                        dst + self.rows[row].dst,
                        count * columns,
                    );
                }
                row += count;
            }
            end = rows.min(row + height);
        }
    }

    /// Works along the tile in pieces, and through all its rows for each piece.
    ///
    /// # Safety
    /// The tile must be this thread's to write, with its rows listed.
    #[inline(always)]
    unsafe fn copy_rows(&mut self, tile: &Tile, next: &Tile) {
        let job = self.job;
        let Job { from, plan, tiling, column_step: step, .. } = *job;
        let start = |tile: &Tile, column: usize| tile.outer.src + column as isize * step.src;
        let lookahead = job.lookahead_columns.min(tile.columns.len());

        let mut column = tile.columns.start;
        while column < tile.columns.end {
            let count = tiling.piece_columns.min(tile.columns.end - column);
            let is_direct =
                job.is_direct() && (tile.columns.end - column - count) * job.src_width >= OVERRUN;
            if lookahead > 0 {
                let ahead = match (column + lookahead).checked_sub(tile.columns.end) {
                    None => start(tile, column + lookahead),
                    Some(beyond) => start(next, next.columns.start + beyond),
                };
                let span = count as isize * step.src;
                for &offset in tiling.gather.streams() {
                    prefetch(
                        from.wrapping_offset(ahead + self.rows[0].src + offset + span.min(0)),
                        span.unsigned_abs(),
                    );
                }
            }
            for (stream, row) in self.rows[..tile.rows.len()].iter().enumerate() {
                let src = start(tile, column) + row.src;
                let dst = tile.outer.dst + column as isize * step.dst + row.dst;
                // SAFETY: the piece's elements are the tile's, and the buffer was sized for them.
                unsafe {
                    match &tiling.gather {
                        // The tile's later columns will overwrite what the gather overruns.
                        Gather::Line(line) if is_direct => {
                            self.output.prepare(dst, count);
                            line.gather(
                                from.offset(src),
                                job.to.offset(dst),
                                count,
                                job.columns - column,
                            );
                            continue;
                        }
                        Gather::Line(line) => line.gather(
                            from.offset(src),
                            self.gathered,
                            count,
                            job.columns - column,
                        ),
                        Gather::Bits => bits::unpack(
                            from,
                            src,
                            step.src,
                            plan.src.item.bits(),
                            self.gathered,
                            count,
                        ),
                        _ => {
                            self.output.write::<false>(stream, from.offset(src), dst, count);
                            continue;
                        }
                    }
                    self.output.write::<true>(stream, self.gathered, dst, count);
                }
            }
            column += count;
        }
    }
}

/// Starts `table` with the offsets of these positions of `group`.
#[inline]
fn list<T>(group: &Group, positions: &Range<usize>, table: &mut [T], entry: impl Fn(Offsets) -> T) {
    let table = &mut table[..positions.len()];
    // Without a cursor's carries the loop vectorises, which a narrow transpose needs.
    if let [Axis { src, dst, .. }] = group.0[..] {
        let offsets =
            (positions.start as isize..).map(|at| Offsets { src: at * src, dst: at * dst });
        return table.iter_mut().zip(offsets).for_each(|(slot, it)| *slot = entry(it));
    }
    let mut cursor = group.at(positions.start);
    for slot in table {
        *slot = entry(cursor.offsets);
        cursor.advance();
    }
}
