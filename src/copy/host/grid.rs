//! Moving a grid of elements with plain loops, which need no set-up.

use std::mem::MaybeUninit;

use super::moves::move_spaced;
use crate::copy::cast::Cast;
use crate::copy::plan::Axis;
use crate::copy::simd::{Simd, Strip, VECTOR_BYTES};

/// The bytes that are gathered, cast and scattered at a time.
const BUFFER_BYTES: usize = 4096;
/// This many adjacent items pay for a call to the cast.
const LEAST_CAST_RUN: usize = 16;
/// How many columns of a transpose are listed at a time.
const STRIP_COLUMNS: usize = 64;

/// Rows of columns. Steps are in bytes, and extents are not 0.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub columns: Axis,
    pub rows: Axis,
}

impl Grid {
    /// Whether a row whose elements are this far apart is moved in vectors, to adjacent places.
    pub(super) fn has_vector_loop(size: usize, step: isize) -> bool {
        size.is_power_of_two() && [-1, 0, 1, 2].map(|by| by * size as isize).contains(&step)
    }

    /// Moves elements of `size` bytes.
    ///
    /// # Safety
    /// Every element must be readable at `src` and writable at `dst`, without overlap.
    #[inline(never)]
    pub(super) unsafe fn copy(&self, src: *const u8, dst: *mut u8, size: usize, simd: Simd) {
        let Self { columns, rows } = *self;
        // SAFETY: each way moves exactly the grid's elements.
        unsafe {
            if (columns.src, columns.dst) == (size as isize, size as isize) {
                return move_spaced(src, dst, size * columns.extent, rows);
            }
            if columns.dst == size as isize
                && rows.src == size as isize
                && self.try_transpose(src, dst, size, simd)
            {
                return;
            }
            match size {
                1 => self.copy_as::<u8>(src, dst, simd),
                2 => self.copy_as::<u16>(src, dst, simd),
                4 => self.copy_as::<u32>(src, dst, simd),
                8 => self.copy_as::<u64>(src, dst, simd),
                16 => self.copy_as::<u128>(src, dst, simd),
                _ => self.each_row(src, dst, |src, dst| move_spaced(src, dst, size, columns)),
            }
        }
    }

    #[inline(always)]
    fn each_row(self, src: *const u8, dst: *mut u8, each: impl Fn(*const u8, *mut u8)) {
        for row in 0..self.rows.extent as isize {
            each(
                src.wrapping_offset(row * self.rows.src),
                dst.wrapping_offset(row * self.rows.dst),
            );
        }
    }

    /// # Safety
    /// As for [`copy`](Self::copy), of elements that have the size of `T`.
    unsafe fn copy_as<T: Copy>(self, src: *const u8, dst: *mut u8, simd: Simd) {
        let (size, Axis { src: from, dst: to, .. }) = (size_of::<T>() as isize, self.columns);
        // SAFETY: every arm has the grid's own steps.
        simd.vectorize(
            #[inline(always)]
            move || unsafe {
                match () {
                    _ if to == size && from == 0 => self.gather::<T, 0>(src, dst),
                    _ if to == size && from == -size => self.gather::<T, -1>(src, dst),
                    _ if to == size && from == 2 * size => self.gather::<T, 2>(src, dst),
                    _ => self.each_row(src, dst, |src, dst| {
                        move_spaced(src, dst, size_of::<T>(), self.columns)
                    }),
                }
            },
        );
    }

    /// For adjacent places, from elements `STEP` apart. A constant step lets the loop vectorise.
    ///
    /// # Safety
    /// As for [`copy_as`](Self::copy_as), and the grid must have those steps.
    #[inline(always)]
    unsafe fn gather<T: Copy, const STEP: isize>(self, src: *const u8, dst: *mut u8) {
        for row in 0..self.rows.extent as isize {
            // SAFETY: these are the grid's elements.
            unsafe {
                let src = src.offset(row * self.rows.src).cast::<T>();
                let (dst, first) =
                    (dst.offset(row * self.rows.dst).cast::<T>(), src.read_unaligned());
                for at in 0..self.columns.extent as isize {
                    let value =
                        if STEP == 0 { first } else { src.offset(at * STEP).read_unaligned() };
                    dst.offset(at).write_unaligned(value);
                }
            }
        }
    }

    /// For a source that runs down the columns, and a destination that runs along the rows.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy), and the elements must be adjacent in those directions.
    unsafe fn try_transpose(self, src: *const u8, dst: *mut u8, size: usize, simd: Simd) -> bool {
        let Self { columns, rows } = self;
        let width = columns.extent.min(STRIP_COLUMNS);
        if width * size < VECTOR_BYTES || rows.dst < 0 || Self::has_vector_loop(size, columns.src) {
            return false;
        }
        let mut offsets = [0; STRIP_COLUMNS];
        (0..).zip(&mut offsets[..width]).for_each(|(at, offset)| *offset = at * columns.src);
        (0..columns.extent).step_by(STRIP_COLUMNS).all(|column| {
            // The last strip overlaps the one before it.
            let first = column.min(columns.extent - width);
            let strip = Strip {
                src: src.wrapping_offset(first as isize * columns.src),
                columns: &offsets[..width],
                rows: rows.extent,
                row_step: rows.src,
                size,
                dst: dst.wrapping_add(first * size),
                pitch: rows.dst as usize,
                is_dst_far: false,
            };
            // SAFETY: the strip is part of the grid, and too wide to overrun.
            unsafe { strip.transpose_in_vectors(simd) }
        })
    }

    /// Like [`copy`](Self::copy), casting elements of `items` adjacent items each.
    ///
    /// # Safety
    /// As for that function.
    pub(super) unsafe fn cast(
        &self,
        src: *const u8,
        dst: *mut u8,
        items: usize,
        cast: &Cast,
        simd: Simd,
    ) {
        let Self { columns, rows } = *self;
        let (src_size, dst_size) = (items * cast.src_size, items * cast.dst_size);
        let (is_src_run, is_dst_run) =
            (columns.src == src_size as isize, columns.dst == dst_size as isize);
        // SAFETY: each way casts exactly the grid's elements, and a buffer holds a block of them.
        unsafe {
            if is_src_run && is_dst_run && columns.extent * items >= LEAST_CAST_RUN {
                return self
                    .each_row(src, dst, |src, dst| cast.run(src, dst, columns.extent * items));
            }
            if items >= LEAST_CAST_RUN {
                let row = Self { columns: Axis::ONCE, rows: columns };
                let each = |src, dst| row.each_row(src, dst, |src, dst| cast.run(src, dst, items));
                return self.each_row(src, dst, each);
            }
            #[repr(align(64))]
            struct Buffers(MaybeUninit<[[u8; BUFFER_BYTES]; 2]>);
            let mut buffers = Buffers(MaybeUninit::uninit());
            let gathered = buffers.0.as_mut_ptr().cast::<u8>();
            let converted = gathered.add(BUFFER_BYTES);
            let most = BUFFER_BYTES >> src_size.max(dst_size).next_power_of_two().ilog2();
            let width = columns.extent.min(most);
            let height = if width * rows.extent <= most { rows.extent } else { most / width };
            let (mut row, mut column) = (0, 0);
            while row < rows.extent {
                let block = Self {
                    columns: Axis { extent: width.min(columns.extent - column), ..columns },
                    rows: Axis { extent: height.min(rows.extent - row), ..rows },
                };
                let (len, [src_row, dst_row]) = (
                    block.columns.extent * block.rows.extent,
                    [src_size, dst_size].map(|size| (block.columns.extent * size) as isize),
                );
                let mut src = src.offset(row as isize * rows.src + column as isize * columns.src);
                let dst = dst.offset(row as isize * rows.dst + column as isize * columns.dst);
                if !is_src_run || block.rows.extent > 1 && rows.src != src_row {
                    let columns = Axis { dst: src_size as isize, ..block.columns };
                    Self { columns, rows: Axis { dst: src_row, ..block.rows } }
                        .copy(src, gathered, src_size, simd);
                    src = gathered;
                }
                if is_dst_run && (block.rows.extent == 1 || rows.dst == dst_row) {
                    cast.run(src, dst, len * items);
                } else {
                    cast.run(src, converted, len * items);
                    let columns = Axis { src: dst_size as isize, ..block.columns };
                    Self { columns, rows: Axis { src: dst_row, ..block.rows } }
                        .copy(converted, dst, dst_size, simd);
                }
                column += width;
                if column >= columns.extent {
                    (row, column) = (row + height, 0);
                }
            }
        }
    }
}
