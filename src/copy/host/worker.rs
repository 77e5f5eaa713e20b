//! One thread's share of a copy: gather, cast and store, tile by tile.

use std::ops::Range;
use std::slice;

use super::line::OVERRUN;
use super::moves::{move_strided, prefetch};
use super::store::{self, CACHE_LINE, Stream};
use super::tiling::{Gather, Group, Tiling};
use super::{bits, transpose::Tile};
use crate::copy::cast::Cast;
use crate::copy::plan::Plan;
use crate::copy::simd::Simd;

/// How many columns of the next tile are known in advance, to be prefetched.
const UPCOMING_COLUMNS: usize = 32;
/// How many bytes are cast at a time, unless one column has more.
const CAST_BYTES: usize = 2048;

/// A copy, ready to run.
pub(super) struct Job<'a> {
    pub from: *const u8,
    pub to: *mut u8,
    pub plan: &'a Plan,
    pub tiling: &'a Tiling,
    pub cast: Option<&'a Cast>,
    pub streaming: bool,
    pub simd: Simd,
}

// SAFETY: threads only read the source, and write separate tiles of the destination.
unsafe impl Sync for Job<'_> {}

impl Job<'_> {
    /// The bytes of one column once gathered.
    fn src_width(&self) -> usize {
        self.tiling.items * self.plan.src.item.size()
    }

    /// The bytes of one column once cast.
    fn dst_width(&self) -> usize {
        self.tiling.items * self.plan.dst.item.size()
    }

    fn is_dst_contiguous(&self) -> bool {
        !self.plan.dst.packed && self.tiling.columns.0[0].dst == self.dst_width() as isize
    }

    /// Whether all rows of a tile make one run of the destination.
    fn has_adjacent_rows(&self) -> bool {
        let Tiling { gather, rows, columns, tile_columns, .. } = self.tiling;
        matches!(gather, Gather::Transpose { .. })
            && self.is_dst_contiguous()
            && *tile_columns == columns.len()
            && matches!(rows.0[..], [row] if row.dst == (columns.len() * self.dst_width()) as isize)
    }

    /// The distance between the rows of a transposed tile in scratch memory.
    fn pitch(&self) -> usize {
        let row = self.tiling.tile_columns * self.src_width();
        // An odd number of lines spreads the rows over all of the cache's sets.
        if self.has_adjacent_rows() { row } else { (row.div_ceil(CACHE_LINE) | 1) * CACHE_LINE }
    }

    fn cast_columns(&self) -> usize {
        (CAST_BYTES / self.dst_width()).max(1)
    }

    /// The sizes of a worker's buffers, in the order of its fields.
    fn buffer_bytes(&self) -> [usize; 5] {
        let Tiling { gather, tile_rows, tile_columns, .. } = self.tiling;
        let (gathered, columns) = match gather {
            Gather::Run => (0, 0),
            Gather::Bits | Gather::Line(_) => (tile_columns * self.src_width(), 0),
            Gather::Transpose { .. } => (tile_rows * self.pitch(), tile_columns + UPCOMING_COLUMNS),
        };
        let cast = if self.cast.is_some() { self.cast_columns() * self.dst_width() } else { 0 };
        let streams = if self.streaming { *tile_rows } else { 0 };
        [
            gathered + OVERRUN,
            cast + CACHE_LINE,
            streams * size_of::<Stream>(),
            tile_rows * 16,
            columns * 8,
        ]
        .map(|bytes| bytes.next_multiple_of(CACHE_LINE))
    }

    pub(super) fn scratch_bytes(&self) -> usize {
        self.buffer_bytes().iter().sum()
    }
}

/// Where a row or a tile starts, as offsets from the job's two pointers.
#[derive(Clone, Copy)]
struct Position {
    src: isize,
    dst: isize,
}

pub(super) struct Worker<'a> {
    job: &'a Job<'a>,
    gathered: *mut u8,
    cast: *mut u8,
    /// One for each row of a tile.
    streams: &'a mut [Stream],
    /// The rows of the current tile.
    rows: &'a mut [Position],
    /// The source offsets of a transposed tile's columns, and of a few after them.
    columns: &'a mut [isize],
    src_width: usize,
    dst_width: usize,
    cast_columns: usize,
    is_dst_contiguous: bool,
}

/// # Safety
/// `start` must be aligned, with room for `len` values, and not otherwise used during `'a`.
unsafe fn filled<'a, T>(start: *mut u8, len: usize, value: impl Fn() -> T) -> &'a mut [T] {
    // SAFETY: passed on to the caller; every value is written before the slice is made.
    unsafe {
        (0..len).for_each(|at| start.cast::<T>().add(at).write(value()));
        slice::from_raw_parts_mut(start.cast(), len)
    }
}

impl<'a> Worker<'a> {
    /// # Safety
    /// `scratch` must be [`Job::scratch_bytes`] long, aligned to a cache line, and this worker's.
    pub(super) unsafe fn new(job: &'a Job<'a>, scratch: *mut u8) -> Self {
        let (sizes, mut next) = (job.buffer_bytes(), scratch);
        let [gathered, cast, streams, rows, columns] = sizes.map(|bytes| {
            next = next.wrapping_add(bytes);
            next.wrapping_sub(bytes)
        });
        // SAFETY: the buffers are aligned, separate, and of the sizes that `buffer_bytes` gave.
        unsafe {
            Self {
                job,
                gathered,
                cast,
                streams: filled(streams, sizes[2] / size_of::<Stream>(), || Stream::IDLE),
                rows: filled(rows, job.tiling.tile_rows, || Position { src: 0, dst: 0 }),
                columns: filled(columns, sizes[4] / 8, || 0),
                src_width: job.src_width(),
                dst_width: job.dst_width(),
                cast_columns: job.cast_columns(),
                is_dst_contiguous: job.is_dst_contiguous(),
            }
        }
    }

    /// Copies the tiles with these numbers.
    ///
    /// # Safety
    /// The job must be valid, and no other worker may be given any of the same tiles.
    pub(super) unsafe fn run(&mut self, tiles: Range<usize>) {
        let Job { plan, tiling, .. } = *self.job;
        let (total_columns, total_rows) = (tiling.columns.len(), tiling.rows.len());
        let (column_blocks, row_blocks) = (tiling.column_blocks(), tiling.row_blocks());
        let mut column = tiles.start % column_blocks * tiling.tile_columns;
        let mut row = tiles.start / column_blocks % row_blocks * tiling.tile_rows;
        let mut outer = tiling.outer.at(tiles.start / column_blocks / row_blocks);
        // One position ahead of the tile, so that the next row can be prefetched.
        let mut here = Position { src: outer.src, dst: outer.dst };
        outer.advance();
        let (mut listed_row, mut listed_column) = (usize::MAX, usize::MAX);

        for _ in tiles {
            let rows = tiling.tile_rows.min(total_rows - row);
            let columns = column..total_columns.min(column + tiling.tile_columns);
            if listed_row != row {
                list(&tiling.rows, row, &mut self.rows[..rows], |src, dst| Position { src, dst });
                listed_row = row;
            }
            let start = Position {
                src: plan.src.offset + here.src,
                dst: plan.dst.offset + here.dst + column as isize * tiling.columns.0[0].dst,
            };
            let is_last_of_row = columns.end == total_columns;
            if let Gather::Transpose { row_step } = tiling.gather {
                if listed_column != column {
                    list(&tiling.columns, column, self.columns, |src, _| src);
                    listed_column = column;
                }
                if is_last_of_row && self.job.streaming {
                    let down = if row + rows < total_rows {
                        rows as isize * row_step
                    } else {
                        outer.src - here.src - self.rows[0].src
                    };
                    list(&tiling.columns, 0, &mut self.columns[columns.len()..], |src, _| {
                        src + down
                    });
                }
                // SAFETY: the tile is ours, and its rows and columns are listed.
                unsafe { self.transpose(start, rows, columns.len(), row_step) };
            } else {
                let step = tiling.columns.0[0].src;
                let start = Position { src: start.src + column as isize * step, ..start };
                let next = if is_last_of_row {
                    plan.src.offset + outer.src
                } else {
                    start.src + columns.len() as isize * step
                };
                // SAFETY: the tile is ours, and its rows are listed.
                unsafe { self.copy_rows(start, next, rows, columns.len(), total_columns - column) };
            }

            column = if is_last_of_row { 0 } else { columns.end };
            if is_last_of_row {
                row = if row + rows < total_rows { row + rows } else { 0 };
                if row == 0 {
                    here = Position { src: outer.src, dst: outer.dst };
                    outer.advance();
                }
            }
        }
        // SAFETY: what waits belongs to the tiles above.
        self.streams.iter_mut().for_each(|stream| unsafe { stream.finish() });
        store::fence();
    }

    unsafe fn transpose(&mut self, start: Position, rows: usize, columns: usize, row_step: isize) {
        let job = self.job;
        let (listed, upcoming) = self.columns.split_at(columns);
        let mut tile = Tile {
            src: job.from.wrapping_offset(start.src + self.rows[0].src),
            columns: listed,
            upcoming: if job.streaming { upcoming } else { &[] },
            rows,
            row_step,
            size: self.src_width,
            dst: self.gathered,
            pitch: job.pitch() as isize,
            may_overrun: true,
        };
        // SAFETY: the tile's elements are the job's, and the buffer was sized for them.
        unsafe {
            if let [row] = job.tiling.rows.0[..]
                && self.is_dst_contiguous
                && job.cast.is_none()
                && !job.streaming
                && columns * self.src_width >= 32
            {
                tile.dst = job.to.offset(start.dst + self.rows[0].dst);
                (tile.pitch, tile.may_overrun) = (row.dst, false);
                return tile.transpose(job.simd);
            }
            tile.transpose(job.simd);
            let pitch = tile.pitch;
            if job.has_adjacent_rows() {
                return self.finish_row::<true>(
                    0,
                    self.gathered,
                    start.dst + self.rows[0].dst,
                    rows * columns,
                );
            }
            for row in 0..rows {
                let gathered = self.gathered.offset(row as isize * pitch);
                self.finish_row::<true>(row, gathered, start.dst + self.rows[row].dst, columns);
            }
        }
    }

    /// Copies a tile row by row. `available` columns are left in each, and the next tile starts at
    /// source offset `next`.
    #[inline(always)]
    unsafe fn copy_rows(
        &mut self,
        start: Position,
        next: isize,
        rows: usize,
        columns: usize,
        available: usize,
    ) {
        let Job { from, plan, tiling, streaming, .. } = *self.job;
        let step = tiling.columns.0[0].src;
        if streaming && !plan.src.packed && step.unsigned_abs() <= CACHE_LINE.max(self.src_width) {
            let span = columns as isize * step;
            let first = from.wrapping_offset(next + span.min(0));
            match &tiling.gather {
                Gather::Line(line) => line.streams().iter().for_each(|&offset| {
                    prefetch(first.wrapping_offset(offset), span.unsigned_abs())
                }),
                _ => prefetch(first, span.unsigned_abs().min(2048)),
            }
        }
        for row in 0..rows {
            let (src, dst) = (start.src + self.rows[row].src, start.dst + self.rows[row].dst);
            // SAFETY: the row's elements are the job's, and the buffer was sized for them.
            unsafe {
                match &tiling.gather {
                    Gather::Line(line) => {
                        line.gather(from.offset(src), self.gathered, columns, available)
                    }
                    Gather::Bits => {
                        bits::unpack(from, src, step, plan.src.item.bits(), self.gathered, columns)
                    }
                    _ => {
                        self.finish_row::<false>(row, from.offset(src), dst, columns);
                        continue;
                    }
                }
                self.finish_row::<true>(row, self.gathered, dst, columns);
            }
        }
    }

    /// Casts and stores columns that lie end to end at `src`, which is scratch memory if `PADDED`.
    #[inline(always)]
    unsafe fn finish_row<const PADDED: bool>(
        &mut self,
        row: usize,
        src: *const u8,
        dst: isize,
        columns: usize,
    ) {
        let Job { to, tiling, cast, streaming, .. } = *self.job;
        // SAFETY: the columns are the caller's, and each batch fits the cast buffer.
        unsafe {
            match cast {
                None => self.store::<PADDED>(row, src, dst, columns),
                Some(cast) if self.is_dst_contiguous && !streaming => {
                    cast.run(src, to.offset(dst), columns * tiling.items)
                }
                Some(cast) => {
                    let mut first = 0;
                    while first < columns {
                        let batch = self.cast_columns.min(columns - first);
                        cast.run(src.add(first * self.src_width), self.cast, batch * tiling.items);
                        self.store::<true>(
                            row,
                            self.cast,
                            dst + first as isize * tiling.columns.0[0].dst,
                            batch,
                        );
                        first += batch;
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn store<const PADDED: bool>(
        &mut self,
        row: usize,
        src: *const u8,
        dst: isize,
        columns: usize,
    ) {
        let Job { to, plan, tiling, streaming, .. } = *self.job;
        let (step, width) = (tiling.columns.0[0].dst, self.dst_width);
        // SAFETY: the columns are the caller's, and `run` finishes every stream.
        unsafe {
            match self.is_dst_contiguous {
                true if streaming => {
                    self.streams[row].write::<PADDED>(src, to.offset(dst), columns * width)
                }
                true => src.copy_to_nonoverlapping(to.offset(dst), columns * width),
                false if plan.dst.packed => {
                    bits::pack(src, to, dst, step, plan.dst.item.bits(), columns)
                }
                false => {
                    move_strided((src, width as isize), (to.offset(dst), step), width, columns)
                }
            }
        }
    }
}

/// Fills `table` from the offsets of `group`, starting at `first` and wrapping round at its end.
#[inline]
fn list<T>(group: &Group, first: usize, table: &mut [T], entry: impl Fn(isize, isize) -> T) {
    let mut cursor = group.at(first);
    for slot in table {
        *slot = entry(cursor.src, cursor.dst);
        cursor.advance();
    }
}
