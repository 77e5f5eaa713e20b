//! Gathering a strip of a tile whose source runs down the columns.

use super::moves::{move_element, with_known_size};
use crate::copy::simd::Simd;

/// The width of the vectors that kernels store. A narrower row is overrun.
pub(super) const VECTOR_BYTES: usize = 32;

/// A few rows to transpose.
pub(super) struct Strip<'a> {
    /// The first row's element of column `c` is at `src + columns[c]`.
    pub src: *const u8,
    pub columns: &'a [isize],
    pub rows: usize,
    pub row_step: isize,
    /// The bytes in one element.
    pub size: usize,
    /// Row `r` is written contiguously at `dst + r * pitch`.
    pub dst: *mut u8,
    pub pitch: usize,
}

impl Strip<'_> {
    /// # Safety
    /// The source elements must be readable. `dst` must have room for all rows and, if they are
    /// shorter than [`VECTOR_BYTES`], for that many from the start of each.
    #[inline]
    pub(super) unsafe fn transpose(&self, simd: Simd) {
        match simd {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the processor has AVX2; the rest is the caller's.
            Simd::Avx2 if unsafe { super::avx2::transpose(self) } => {}
            // SAFETY: passed on to the caller.
            _ => unsafe { self.transpose_portably() },
        }
    }

    unsafe fn transpose_portably(&self) {
        let &Self { src, columns, rows, row_step, size, dst, pitch } = self;
        with_known_size!(size => for (column, &offset) in columns.iter().enumerate() {
            for row in 0..rows {
                // SAFETY: the row and the column are the strip's.
                unsafe { move_element(src.offset(offset + row as isize * row_step), dst.add(row * pitch + column * size), size) };
            }
        })
    }
}
