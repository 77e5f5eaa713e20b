//! A copy that is ready to run: its tiles, and the scratch memory that a thread needs for them.

use std::ops::Range;
use std::slice;

use super::line::OVERRUN;
use super::store::Stream;
use super::threads::TASKS_PER_THREAD;
use super::tiling::{Gather, Tiling};
use crate::copy::cast::Cast;
use crate::copy::plan::{Cursor, Offsets, Plan};
use crate::copy::simd::{CACHE_LINE, Simd, Tuning};

/// An output this large would only push useful data out of the cache, so it is written past it.
/// A large one that is written in scattered pieces is too, since nothing would prefetch those.
const STREAMING_BYTES: usize = 8 << 20;
/// How far ahead sequential reads and writes are prefetched, in bytes.
pub(super) const LOOKAHEAD: usize = 2048;
/// Up to this many rows written side by side, the prefetcher still follows each one.
const MOST_SEQUENTIAL_ROWS: usize = 8;
/// A scattered piece shorter than this is mostly ragged ends, which cannot be streamed.
const LEAST_STREAMED_PIECE: usize = 2 * CACHE_LINE;
/// This many transposed tiles in a row make the half-written lines at a task's ends negligible.
const TRANSPOSED_TILES_PER_TASK: usize = 32;
/// The bytes that are cast before they are stored, few enough to stay in the first-level cache.
const CAST_BYTES: usize = 2048;

/// How gathered and cast columns reach the destination.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Store {
    Contiguous,
    /// Contiguous, and asking for the lines ahead.
    Prefetched,
    /// Contiguous, and past the cache.
    Streamed,
    Strided,
    Packed,
}

pub(super) struct Job<'a> {
    pub from: *const u8,
    pub to: *mut u8,
    pub plan: &'a Plan,
    pub tiling: &'a Tiling,
    pub cast: Option<&'a Cast>,
    pub simd: Simd,
    pub store: Store,
    pub is_large: bool,
    pub columns: usize,
    /// The step between columns. For a transpose, only the destination's is meaningful.
    pub column_step: Offsets,
    /// The bytes of one column once gathered, and once cast.
    pub src_width: usize,
    pub dst_width: usize,
    /// Whether the rows of a transposed tile make one run of the destination.
    pub has_adjacent_rows: bool,
    /// How many columns ahead a row's source is prefetched; 0 if it is not.
    pub lookahead_columns: usize,
    /// The first tile of a row is this many columns short, so that the others start on a cache line.
    lead: usize,
}

// SAFETY: threads only read the source, and write separate tiles of the destination.
unsafe impl Sync for Job<'_> {}

impl<'a> Job<'a> {
    pub(super) fn new(
        (from, to): (*const u8, *mut u8),
        plan: &'a Plan,
        tiling: &'a Tiling,
        cast: Option<&'a Cast>,
        simd: Simd,
        tuning: Tuning,
    ) -> Self {
        let (src_width, dst_width) =
            (tiling.items * plan.src.item.size(), tiling.items * plan.dst.item.size());
        let (columns, axis) = (tiling.columns.len(), tiling.columns.0[0]);
        let is_transpose = matches!(tiling.gather, Gather::Transpose { .. });
        let is_contiguous = !plan.dst.packed && axis.dst == dst_width as isize;
        let has_adjacent_rows = is_transpose
            && is_contiguous
            && tiling.tile_columns == columns
            && matches!(tiling.rows.0[..], [row] if row.dst == (columns * dst_width) as isize);
        let is_narrow = has_adjacent_rows && columns * dst_width <= CACHE_LINE;
        let is_large = plan.traffic()
            >= if is_narrow { tuning.large_narrow_bytes } else { tuning.large_bytes };
        let is_sequential =
            has_adjacent_rows || !is_transpose && tiling.tile_rows <= MOST_SEQUENTIAL_ROWS;
        let may_stream = is_large
            && (plan.bytes_written() >= STREAMING_BYTES || !is_sequential)
            && simd.has_streaming_stores()
            && tiling.tile_columns * dst_width
                >= if is_sequential { 1 } else { LEAST_STREAMED_PIECE };
        let store = match () {
            _ if plan.dst.packed => Store::Packed,
            _ if !is_contiguous => Store::Strided,
            _ if may_stream && !(is_sequential && tuning.streams_slowly) => Store::Streamed,
            _ if is_large && is_sequential => Store::Prefetched,
            _ => Store::Contiguous,
        };
        let distance = axis.src.unsigned_abs();
        let is_dense = !plan.src.packed && (1..=CACHE_LINE.max(src_width)).contains(&distance);
        let unaligned = to.wrapping_offset(plan.dst.offset).addr() % CACHE_LINE;
        let is_cut = is_transpose && is_contiguous && tiling.tile_columns < columns;
        Self {
            from,
            to,
            plan,
            tiling,
            cast,
            simd,
            store,
            is_large,
            columns,
            column_step: Offsets { src: axis.src, dst: axis.dst },
            src_width,
            dst_width,
            has_adjacent_rows,
            lookahead_columns: if is_large && is_dense { LOOKAHEAD.div_ceil(distance) } else { 0 },
            lead: if is_cut { unaligned / dst_width % tiling.tile_columns } else { 0 },
        }
    }

    /// Whether gathered columns can go straight to the destination.
    #[inline]
    pub(super) fn is_direct(&self) -> bool {
        self.cast.is_none() && matches!(self.store, Store::Contiguous | Store::Prefetched)
    }

    fn column_blocks(&self) -> usize {
        (self.lead + self.columns).div_ceil(self.tiling.tile_columns)
    }

    fn row_blocks(&self) -> usize {
        self.tiling.rows.len().div_ceil(self.tiling.tile_rows)
    }

    /// Tiles are numbered along the columns first, then the rows, then the outer axes.
    pub(super) fn tile_count(&self) -> usize {
        self.column_blocks() * self.row_blocks() * self.tiling.outer.len()
    }

    /// A thread that stops in the middle of its rows leaves a cache line half written in each, so
    /// narrow tiles are taken many at a time.
    pub(super) fn least_tiles_per_task(&self, threads: usize) -> usize {
        match self.tiling.gather {
            Gather::Transpose { .. } => {
                // Taking over part of another's rows would move them between the caches.
                let tasks = if self.is_large { TASKS_PER_THREAD * threads } else { threads };
                let share = self.tile_count() / tasks;
                self.column_blocks().min(TRANSPOSED_TILES_PER_TASK).min(share)
            }
            _ => 1,
        }
    }

    pub(super) fn tiles_from(&self, number: usize) -> Tiles<'_> {
        let (column_blocks, row_blocks) = (self.column_blocks(), self.row_blocks());
        Tiles {
            job: self,
            rows: self.tiling.rows.len(),
            column: (number % column_blocks * self.tiling.tile_columns).saturating_sub(self.lead),
            row: number / column_blocks % row_blocks * self.tiling.tile_rows,
            outer: self.tiling.outer.at(number / column_blocks / row_blocks),
        }
    }

    /// The distance between the rows of a transposed strip of this many columns.
    pub(super) fn pitch(&self, columns: usize) -> usize {
        let row = columns * self.src_width;
        // An odd number of lines spreads the rows over all of the cache's sets.
        if self.has_adjacent_rows { row } else { (row.div_ceil(CACHE_LINE) | 1) * CACHE_LINE }
    }

    /// How many columns are cast at a time.
    pub(super) fn cast_columns(&self) -> usize {
        (CAST_BYTES / self.dst_width).max(1)
    }

    /// How many entries each buffer of [`Scratch`] has, and their size.
    fn buffers(&self) -> [(usize, usize); 5] {
        let Tiling { ref gather, tile_rows, tile_columns, piece_rows, piece_columns, .. } =
            *self.tiling;
        let (gathered, columns) = match gather {
            Gather::Run => (0, 0),
            Gather::Bits | Gather::Line(_) => (piece_columns * self.src_width, 0),
            Gather::Transpose { .. } => (piece_rows * self.pitch(tile_columns), 2 * tile_columns),
        };
        let cast = if self.cast.is_some() { self.cast_columns() * self.dst_width } else { 0 };
        let streams = match self.store {
            Store::Streamed if self.has_adjacent_rows => 1,
            Store::Streamed => tile_rows,
            _ => 0,
        };
        [
            (gathered + OVERRUN, 1),
            (cast + CACHE_LINE, 1),
            (streams, size_of::<Stream>()),
            (tile_rows, size_of::<Offsets>()),
            (columns, size_of::<isize>()),
        ]
    }

    pub(super) fn scratch_bytes(&self) -> usize {
        self.buffers().iter().map(|(len, size)| (len * size).next_multiple_of(CACHE_LINE)).sum()
    }

    /// # Safety
    /// `memory` must be [`scratch_bytes`](Self::scratch_bytes) long, aligned to a cache line, and
    /// otherwise unused while the result lives.
    pub(super) unsafe fn scratch(&self, mut memory: *mut u8) -> Scratch<'a> {
        /// # Safety
        /// `start` must be aligned, and have room for `len` values that nothing else uses for `'a`.
        unsafe fn filled<'a, T>(
            (start, len): (*mut u8, usize),
            value: impl Fn() -> T,
        ) -> &'a mut [T] {
            // SAFETY: the buffer has room for `len` values, all written before the slice is made.
            unsafe {
                (0..len).for_each(|at| start.cast::<T>().add(at).write(value()));
                slice::from_raw_parts_mut(start.cast(), len)
            }
        }
        let [gathered, cast, streams, rows, columns] = self.buffers().map(|(len, size)| {
            let start = memory;
            memory = memory.wrapping_add((len * size).next_multiple_of(CACHE_LINE));
            (start, len)
        });
        // SAFETY: the buffers are aligned, separate, and inside the caller's memory.
        unsafe {
            Scratch {
                gathered: gathered.0,
                cast: cast.0,
                streams: filled(streams, || Stream::IDLE),
                rows: filled(rows, Offsets::default),
                columns: filled(columns, || 0),
            }
        }
    }
}

/// One thread's buffers. A whole cache line can be read from anywhere in the first two.
pub(super) struct Scratch<'a> {
    pub gathered: *mut u8,
    pub cast: *mut u8,
    pub streams: &'a mut [Stream],
    pub rows: &'a mut [Offsets],
    pub columns: &'a mut [isize],
}

pub(super) struct Tile {
    /// From the job's pointers to row 0 and column 0, at the tile's position on the outer axes.
    pub outer: Offsets,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

/// The tiles in order. After the last comes the first.
pub(super) struct Tiles<'a> {
    job: &'a Job<'a>,
    rows: usize,
    column: usize,
    row: usize,
    outer: Cursor<'a>,
}

impl Tiles<'_> {
    #[inline]
    pub(super) fn advance(&mut self) -> Tile {
        let Job { plan, tiling, columns, lead, .. } = *self.job;
        let width = tiling.tile_columns - if self.column == 0 { lead } else { 0 };
        let tile = Tile {
            outer: Offsets {
                src: plan.src.offset + self.outer.offsets.src,
                dst: plan.dst.offset + self.outer.offsets.dst,
            },
            rows: self.row..self.rows.min(self.row + tiling.tile_rows),
            columns: self.column..columns.min(self.column + width),
        };
        self.column = tile.columns.end;
        if self.column == columns {
            (self.column, self.row) = (0, tile.rows.end);
            if self.row == self.rows {
                self.row = 0;
                self.outer.advance();
            }
        }
        tile
    }
}
