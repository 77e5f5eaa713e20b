//! Choosing a kernel for a plan, and the tiles that it works on.
//!
//! A tile is a block of rows and columns. Columns are evenly spaced in the destination, so each row
//! is written in one go. Rows are close together in the source, so what is read is used at once.

use super::line::{Line, MAX_PATTERN, Pattern};
use crate::copy::plan::{Axis, Cursor, Plan, positions};
use crate::copy::simd::{CACHE_LINE, Simd, Tuning, VECTOR_BYTES};
use crate::layout::PerAxis;

/// A contiguous run up to this long is moved as one element; a longer one is a row of its own.
const LONGEST_ELEMENT: usize = 256;
/// The bytes of a row that a tile has, and that are moved at a time.
const TILE_ROW_BYTES: usize = 32 << 10;
const PIECE_BYTES: usize = 512;
/// A transposed tile's bytes along the destination if its source is in the cache, and so needs no
/// prefetching.
const CACHED_WRITE_BYTES: usize = 512;
/// With more columns, the lines that a strip reads push each other out of the cache.
const MOST_PREFETCHED_COLUMNS: usize = 256;
/// The destination's side of a transpose takes in axes until it has this many bytes.
const LEAST_WRITE_BYTES: usize = 256;
/// A transposed tile's bytes along the source.
const TRANSPOSE_READ_BYTES: usize = 4096;
/// Either side of a transpose has this many elements. Fewer are channels, which lines do better.
const LEAST_TRANSPOSED_SIDE: usize = 5;
/// A transposed tile may have this many rows even if they pass [`TRANSPOSE_READ_BYTES`], so that
/// listing its columns stays cheap beside moving them.
const TRANSPOSE_ROWS: usize = 1024;
/// Setting up a transposed tile is worth it only for this many bytes.
const LEAST_TRANSPOSED_TILE_BYTES: usize = 4096;
/// Threads share out a row only if each has this many bytes of it.
const LEAST_OWN_ROW_BYTES: usize = 16 << 10;
/// Rows up to this many tiles wide are left whole.
const WHOLE_ROW_TILES: usize = 4;
/// Walking a strip's columns is worth it only for this many rows.
const LEAST_STRIP_ROWS: usize = 4;
/// Elements of an odd size have no vector kernel. Their strips have up to this many rows and bytes
/// of each column, to use most of the cache lines that they touch.
const ODD_STRIP_ROWS: usize = 16;
const ODD_STRIP_BYTES: usize = 256;
/// Starting a row is worth it only for this many columns.
const LEAST_COLUMNS: usize = 8;
/// How many inner axes may become the columns. Outer ones would scatter the writes too far.
const COLUMN_CANDIDATES: usize = 3;
/// The columns of a piece if each has a cache line of its own, which must last until the next row.
const SPARSE_PIECE_COLUMNS: usize = 128;
/// The rows that share what a piece reads: as many as a cache line can have elements.
const LINE_TILE_ROWS: usize = CACHE_LINE;

/// Several axes walked as one, innermost first.
#[derive(Debug, Clone, Default)]
pub(super) struct Group(pub PerAxis<Axis>);

impl Group {
    pub(super) fn len(&self) -> usize {
        positions(&self.0)
    }

    /// A cursor at `position`.
    pub(super) fn at(&self, position: usize) -> Cursor<'_> {
        Cursor::new(&self.0, position)
    }
}

/// How a tile's elements get into destination order.
#[allow(clippy::large_enum_variant, reason = "a box would cost each copy an allocation")]
pub(super) enum Gather {
    /// They are in that order already.
    Run,
    /// Row by row, from packed bits.
    Bits,
    /// Row by row, from anywhere.
    Line(Line),
    /// The whole tile at once. Rows are evenly spaced in the source, this many bytes apart.
    Transpose { row_step: isize },
}

impl Gather {
    /// The offsets, from a column, of the stretches of memory that a row reads in sequence.
    pub(super) fn streams(&self) -> &[isize] {
        if let Self::Line(line) = self { line.streams() } else { &[0] }
    }
}

pub(super) struct Tiling {
    pub gather: Gather,
    /// How many of the plan's items one column has.
    pub items: usize,
    /// One axis, except for a transpose.
    pub columns: Group,
    pub rows: Group,
    pub outer: Group,
    pub tile_columns: usize,
    pub tile_rows: usize,
    /// How much of a tile is gathered at a time: columns of one row, or for a transpose whole rows.
    pub piece_columns: usize,
    pub piece_rows: usize,
    /// False if two tiles may write parts of one byte.
    pub has_independent_tiles: bool,
}

impl Tiling {
    /// Takes the axes out of `plan`, and may move its start.
    pub(super) fn new(plan: &mut Plan, threads: usize, simd: Simd, tuning: Tuning) -> Self {
        let mut tiling = Self {
            gather: Gather::Run,
            items: 1,
            columns: Group::default(),
            rows: Group::default(),
            outer: Group(plan.axes.clone()),
            tile_columns: 1,
            tile_rows: 1,
            piece_columns: 1,
            piece_rows: 1,
            has_independent_tiles: true,
        };
        let (inner, widest) = (plan.axes[0], plan.src.item.size().max(plan.dst.item.size()));
        if plan.src.packed || plan.dst.packed {
            tiling.choose_packed(plan, simd);
        } else if plan.has_runs()
            && (plan.axes.len() == 1 || inner.extent * widest > LONGEST_ELEMENT)
        {
            tiling.columns.0.push(tiling.outer.0.remove(0));
            tiling.cut_rows(widest);
        } else {
            if plan.has_runs() {
                tiling.items = tiling.outer.0.remove(0).extent;
            }
            if !tiling.choose_transpose(plan, threads, tuning) {
                tiling.choose_lines(plan, simd);
            }
        }
        tiling.tile_columns = tiling.tile_columns.clamp(1, tiling.columns.len());
        tiling.tile_rows = tiling.tile_rows.clamp(1, tiling.rows.len());
        tiling
    }

    fn choose_packed(&mut self, plan: &Plan, simd: Simd) {
        let inner = self.outer.0.remove(0);
        self.columns.0.push(inner);
        self.gather = if plan.src.packed {
            Gather::Bits
        } else if inner.src == plan.src.item_step() {
            Gather::Run
        } else {
            Gather::Line(Line::new(plan.src.item.size(), Pattern::from_iter([0]), inner.src, simd))
        };
        // Pieces have a multiple of eight items, which is a whole number of bytes.
        self.cut_rows(1);
        let starts = self.outer.0.iter().map(|axis| axis.dst).chain([plan.dst.offset]);
        self.has_independent_tiles = !plan.dst.packed
            || inner.dst == plan.dst.item_step() && starts.into_iter().all(|bits| bits % 8 == 0);
        self.take_rows_closer_than(inner.src);
    }

    /// Chooses a transpose if the source runs along other axes than the destination, and both are
    /// long enough to fill vectors.
    fn choose_transpose(&mut self, plan: &mut Plan, threads: usize, tuning: Tuning) -> bool {
        let (src_size, dst_size) =
            (self.items * plan.src.item.size(), self.items * plan.dst.item.size());
        let distance =
            |axis: &Axis| if axis.src == 0 { usize::MAX } else { axis.src.unsigned_abs() };
        let mut rest = self.outer.0.clone();
        let closest = (0..rest.len()).min_by_key(|&position| distance(&rest[position]));
        let Some(closest @ 1..) = closest.filter(|_| rest[0].src != 0) else { return false };

        // Each side takes in the axes that continue it, the shorter one first.
        let (mut rows, mut columns) = (Group::default(), Group::default());
        rows.0.push(rest.remove(closest));
        columns.0.push(rest.remove(0));
        let row_step = rows.0[0].src.abs();
        loop {
            let (next_row, next_column) =
                (row_step * rows.len() as isize, columns.0[0].dst * columns.len() as isize);
            let row = rest.iter().position(|axis| axis.src.abs() == next_row);
            let column = rest.iter().position(|axis| axis.dst == next_column);
            match (row, column) {
                (Some(row), None) => rows.0.push(rest.remove(row)),
                (Some(row), _)
                    if rows.len() * src_size < TRANSPOSE_READ_BYTES
                        && columns.len() * dst_size
                            >= LEAST_WRITE_BYTES.min(rows.len() * src_size) =>
                {
                    rows.0.push(rest.remove(row));
                }
                (_, Some(column)) => columns.0.push(rest.remove(column)),
                (None, None) => break,
            }
        }
        if rows.len() < (VECTOR_BYTES / 2 / src_size).max(LEAST_TRANSPOSED_SIDE)
            || columns.len() < LEAST_TRANSPOSED_SIDE
            || rows.len() * columns.len() <= MAX_PATTERN
        {
            return false;
        }

        for axis in rows.0.iter_mut().filter(|axis| axis.src < 0) {
            *axis = plan.reverse(*axis);
        }
        let least_columns = (tuning.transpose_write_bytes / dst_size)
            .max(VECTOR_BYTES / src_size)
            .clamp(LEAST_COLUMNS, MOST_PREFETCHED_COLUMNS);
        let strip_rows = if src_size.is_power_of_two() {
            CACHE_LINE / src_size
        } else {
            ODD_STRIP_ROWS.min(ODD_STRIP_BYTES / src_size)
        };
        self.piece_rows = strip_rows.max(LEAST_STRIP_ROWS);
        // Whole rows if they are short, since those often lie end to end. More columns if they are
        // short, or come from the cache, since each tile and each row has a cost of its own.
        let is_cached = plan.traffic() < tuning.large_bytes;
        let widening =
            if is_cached { CACHED_WRITE_BYTES / tuning.transpose_write_bytes } else { 1 }
                .max(LEAST_TRANSPOSED_TILE_BYTES / (rows.len() * src_size * least_columns));
        self.tile_columns = if columns.len() <= WHOLE_ROW_TILES * least_columns {
            columns.len()
        } else {
            least_columns * widening
        };
        let mut most_rows = (TRANSPOSE_READ_BYTES / src_size).max(TRANSPOSE_ROWS);
        // Threads that write parts of the same short rows take cache lines from each other.
        if is_cached && columns.len() * dst_size < threads * LEAST_OWN_ROW_BYTES {
            most_rows = most_rows.min(rows.len().div_ceil(threads.div_ceil(positions(&rest))));
        }
        self.tile_rows =
            rows.len().div_ceil(rows.len().div_ceil(most_rows)).next_multiple_of(self.piece_rows);
        (self.gather, self.rows, self.columns, self.outer) =
            (Gather::Transpose { row_step }, rows, columns, Group(rest));
        true
    }

    fn choose_lines(&mut self, plan: &Plan, simd: Simd) {
        let (src_size, dst_size) =
            (self.items * plan.src.item.size(), self.items * plan.dst.item.size());

        // Short inner axes, such as colour channels, become the pattern of one column.
        let mut pattern = Pattern::from_iter([0]);
        while let [inner, _, ..] = self.outer.0[..]
            && inner.dst == (pattern.len() * dst_size) as isize
            && inner.extent <= MAX_PATTERN / pattern.len()
        {
            let repeated = (0..inner.extent as isize)
                .flat_map(|at| pattern.iter().map(move |offset| offset + at * inner.src));
            pattern = repeated.collect();
            self.outer.0.remove(0);
        }
        self.items *= pattern.len();

        // A few columns would not pay for their row, so a longer axis takes their place.
        let mut candidates = self.outer.0.iter().take(COLUMN_CANDIDATES);
        let long_enough = candidates.position(|axis| axis.extent >= LEAST_COLUMNS).unwrap_or(0);
        let columns = self.outer.0.remove(long_enough);
        self.rows.0.extend(self.outer.0.drain(..long_enough));
        self.columns.0.push(columns);
        self.cut_rows(pattern.len() * src_size.max(dst_size));
        self.take_rows_closer_than(columns.src);
        self.gather = if pattern.len() == 1 && columns.src == src_size as isize {
            Gather::Run
        } else {
            Gather::Line(Line::new(src_size, pattern, columns.src, simd))
        };
    }

    /// Sizes the tiles and pieces of rows whose columns have `width` bytes.
    fn cut_rows(&mut self, width: usize) {
        // A multiple of what vector loops take at a time, so that they are left no remainder.
        self.piece_columns = (PIECE_BYTES / width).max(1).next_power_of_two();
        self.tile_columns = self.piece_columns * (TILE_ROW_BYTES / PIECE_BYTES);
    }

    /// Makes a row axis of the one that reads most closely between the columns, if there is one.
    fn take_rows_closer_than(&mut self, column_step: isize) {
        let between = (self.outer.0.iter().enumerate())
            .filter(|(_, axis)| axis.src != 0 && axis.src.abs() < column_step.abs())
            .min_by_key(|(_, axis)| axis.src.abs());
        if let Some((position, _)) = between {
            self.rows.0.push(self.outer.0.remove(position));
            if column_step.unsigned_abs() > CACHE_LINE {
                self.piece_columns = self.piece_columns.min(SPARSE_PIECE_COLUMNS);
            }
        }
        self.tile_rows = LINE_TILE_ROWS;
    }
}
