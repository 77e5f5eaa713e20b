//! Gathering a tile whose source runs down the columns.

use super::moves::{move_element, prefetch, with_known_size};
use crate::copy::simd::Simd;

/// One tile to transpose.
pub(super) struct Tile<'a> {
    /// The first row's element of column `c` is at `src + columns[c]`.
    pub src: *const u8,
    pub columns: &'a [isize],
    /// The columns that will be read next, as offsets from `src` too.
    pub upcoming: &'a [isize],
    pub rows: usize,
    pub row_step: isize,
    /// The bytes in one element.
    pub size: usize,
    /// Row `r` is written contiguously at `dst + r * pitch`.
    pub dst: *mut u8,
    pub pitch: isize,
    /// Whether `dst` is scratch memory with a positive pitch, so that up to 32 bytes may be
    /// written from the start of each row, however short it is.
    pub may_overrun: bool,
}

impl Tile<'_> {
    /// The source of a column, counting on into the next tile.
    #[inline(always)]
    pub(super) fn column_ahead(&self, column: usize) -> Option<*const u8> {
        let offset =
            self.columns.get(column).or_else(|| self.upcoming.get(column - self.columns.len()))?;
        Some(self.src.wrapping_offset(*offset))
    }

    /// # Safety
    /// The fields must describe readable and writable elements that do not overlap.
    pub(super) unsafe fn transpose(&self, simd: Simd) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the processor has AVX2; the rest is the caller's.
        if simd == Simd::Avx2 && unsafe { super::avx2::transpose(self) } {
            return;
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = simd;

        const GROUP: usize = 4;
        let &Self { src, rows, row_step, size, dst, pitch, .. } = self;
        // SAFETY: every row and column is one of the tile's.
        with_known_size!(size => unsafe {
            let (groups, rest) = self.columns.as_chunks::<GROUP>();
            for (first, group) in (0..).step_by(GROUP).zip(groups) {
                if !self.upcoming.is_empty() && row_step <= size.max(64) as isize {
                    for ahead in (first + GROUP..first + 2 * GROUP).filter_map(|at| self.column_ahead(at)) {
                        prefetch(ahead, (rows * row_step as usize).min(512));
                    }
                }
                for row in 0..rows as isize {
                    for (column, &offset) in (first..).zip(group) {
                        move_element(src.offset(offset + row * row_step), dst.offset(row * pitch).add(column * size), size);
                    }
                }
            }
            for (column, &offset) in (groups.len() * GROUP..).zip(rest) {
                for row in 0..rows as isize {
                    move_element(src.offset(offset + row * row_step), dst.offset(row * pitch).add(column * size), size);
                }
            }
        })
    }
}
