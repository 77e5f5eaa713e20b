//! Transposing elements of 1, 2, 4, 8 and 16 bytes in registers.

use std::arch::x86_64::*;
use std::array;

use crate::copy::host::transpose::Tile;

/// Transposes `tile` if there is a kernel for it.
///
/// # Safety
/// As for [`Tile::transpose`].
#[target_feature(enable = "avx2")]
pub(in crate::copy::host) unsafe fn transpose(tile: &Tile<'_>) -> bool {
    let fills_vectors =
        tile.rows * tile.size >= 16 && (tile.may_overrun || tile.columns.len() * tile.size >= 32);
    if tile.row_step != tile.size as isize || !fills_vectors {
        return false;
    }
    // SAFETY: passed on to the caller.
    unsafe {
        match tile.size {
            1 => in_blocks::<16>(tile),
            2 => in_blocks::<8>(tile),
            4 => in_blocks::<4>(tile),
            8 => in_blocks::<2>(tile),
            16 => in_blocks::<1>(tile),
            _ => return false,
        }
    }
    true
}

/// Covers the tile with blocks of `N` rows and `2 * N` columns, where `N` elements make 16 bytes.
/// Ragged edges get blocks that overlap their neighbours.
#[target_feature(enable = "avx2")]
unsafe fn in_blocks<const N: usize>(tile: &Tile<'_>) {
    let (size, columns) = (16 / N, tile.columns.len());
    let (pitch, last_row) = (tile.pitch, tile.rows - N);
    let mut column = 0;
    while column < columns {
        let first = column.min(columns.saturating_sub(2 * N));
        // A tile narrower than a block repeats its last column. What that writes past the end of
        // a row is overwritten by the rows below it.
        let source =
            |at: usize| tile.src.wrapping_offset(tile.columns[(first + at).min(columns - 1)]);
        let sources: [[*const u8; 2]; N] = array::from_fn(|at| [source(at), source(at + N)]);
        let ahead = |at: usize| tile.column_ahead(column + 2 * N + at).unwrap_or(tile.src);
        let upcoming: [[*const u8; 2]; N] = array::from_fn(|at| [ahead(at), ahead(at + N)]);
        let prefetches = !tile.upcoming.is_empty();

        let mut row = 0;
        while row < tile.rows {
            if prefetches {
                // A quarter of the next columns for each quarter of a cache line.
                let (line, quarter) = (row * size / 64 * 64, row / N % 4);
                for at in (0..(N / 2).max(1))
                    .map(|at| quarter * (N / 2).max(1) + at)
                    .filter(|&at| at < 2 * N)
                {
                    _mm_prefetch::<_MM_HINT_T1>(
                        upcoming.as_flattened()[at].wrapping_add(line).cast(),
                    );
                }
            }
            let top = row.min(last_row);
            // SAFETY: the block's rows and columns are the tile's, or its allowed overrun.
            unsafe {
                block(
                    &sources,
                    top * size,
                    tile.dst.offset(top as isize * pitch).add(first * size),
                    pitch,
                )
            };
            row += N;
        }
        column += 2 * N;
    }
}

#[inline]
#[target_feature(enable = "avx2")]
unsafe fn block<const N: usize>(
    sources: &[[*const u8; 2]; N],
    offset: usize,
    dst: *mut u8,
    pitch: isize,
) {
    let mut vectors = [_mm256_setzero_si256(); N];
    for (vector, [low, high]) in vectors.iter_mut().zip(sources) {
        // SAFETY: see `in_blocks`.
        *vector = unsafe { _mm256_loadu2_m128i(high.add(offset).cast(), low.add(offset).cast()) };
    }
    // Riffling the two halves of N vectors log2(N) times transposes each 128-bit lane.
    for _ in 0..N.ilog2() {
        let before = vectors;
        for at in 0..N / 2 {
            let (a, b) = (before[at], before[at + N / 2]);
            (vectors[2 * at], vectors[2 * at + 1]) = match N {
                16 => (_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)),
                8 => (_mm256_unpacklo_epi16(a, b), _mm256_unpackhi_epi16(a, b)),
                4 => (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b)),
                _ => (_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b)),
            };
        }
    }
    for (row, vector) in vectors.into_iter().enumerate() {
        // SAFETY: see `in_blocks`.
        unsafe { _mm256_storeu_si256(dst.offset(row as isize * pitch).cast(), vector) };
    }
}
