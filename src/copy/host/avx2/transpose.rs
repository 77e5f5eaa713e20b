//! Transposing elements of 1, 2, 4, 8 and 16 bytes in registers.

use std::arch::x86_64::*;
use std::mem::MaybeUninit;

use crate::copy::host::transpose::Strip;

/// Transposes `strip` if there is a kernel for it.
///
/// # Safety
/// As for [`Strip::transpose`].
#[target_feature(enable = "avx2")]
pub(in crate::copy::host) unsafe fn transpose(strip: &Strip<'_>) -> bool {
    if strip.row_step != strip.size as isize || strip.rows * strip.size < 16 {
        return false;
    }
    // SAFETY: passed on to the caller.
    unsafe {
        match strip.size {
            1 => in_blocks::<16>(strip),
            2 => in_blocks::<8>(strip),
            4 => in_blocks::<4>(strip),
            8 => in_blocks::<2>(strip),
            16 => in_blocks::<1>(strip),
            _ => return false,
        }
    }
    true
}

/// Covers the strip with blocks of `N` rows and `2 * N` columns, where `N` elements make 16 bytes.
/// Ragged edges get blocks that overlap their neighbours.
#[target_feature(enable = "avx2")]
unsafe fn in_blocks<const N: usize>(strip: &Strip<'_>) {
    let &Strip { src, columns, rows, dst, pitch, .. } = strip;
    let size = 16 / N;
    // A strip narrower than a block repeats its last column. What that writes past the end of a row
    // is overwritten by the rows below it.
    let padded: [isize; 32];
    let columns = match columns.last() {
        Some(&last) if columns.len() < 2 * N => {
            padded = std::array::from_fn(|at| columns.get(at).copied().unwrap_or(last));
            &padded[..2 * N]
        }
        _ => columns,
    };
    for column in (0..columns.len()).step_by(2 * N) {
        let first = column.min(columns.len() - 2 * N);
        let offsets = &columns[first..first + 2 * N];
        // SAFETY: every block's rows and columns are the strip's, or its allowed overrun.
        unsafe {
            let source = |at: usize| src.offset(offsets[at]);
            let dst = dst.add(first * size);
            if N >= 8 && rows == 4 * N {
                // More lines than the cache has ways can evict each other between the four blocks
                // that use them, so each is read once and set aside.
                let mut lines = MaybeUninit::<[[[__m256i; 2]; N]; 2]>::uninit();
                let lines = lines.as_mut_ptr().cast::<[__m256i; 2]>();
                for at in 0..2 * N {
                    lines.add(at).write(source(at).cast::<[__m256i; 2]>().read_unaligned());
                }
                for quarter in 0..4 {
                    block::<N>(
                        |at| lines.add(at).cast::<u8>().add(16 * quarter),
                        dst.add(quarter * N * pitch),
                        pitch,
                    );
                }
            } else if rows == 4 * N {
                let mut sources = [[src; N]; 2];
                for (at, slot) in sources.as_flattened_mut().iter_mut().enumerate() {
                    *slot = source(at);
                }
                for quarter in 0..4 {
                    block::<N>(
                        |at| sources.as_flattened()[at].add(16 * quarter),
                        dst.add(quarter * N * pitch),
                        pitch,
                    );
                }
            } else {
                let mut row = 0;
                while row < rows {
                    let top = row.min(rows - N);
                    block::<N>(|at| source(at).add(top * size), dst.add(top * pitch), pitch);
                    row += N;
                }
            }
        }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
unsafe fn block<const N: usize>(column: impl Fn(usize) -> *const u8, dst: *mut u8, pitch: usize) {
    let mut vectors = [_mm256_setzero_si256(); N];
    for (at, vector) in vectors.iter_mut().enumerate() {
        // SAFETY: see `in_blocks`.
        *vector = unsafe { _mm256_loadu2_m128i(column(at + N).cast(), column(at).cast()) };
    }
    // Riffling the two halves of N vectors log2(N) times transposes each 128-bit lane.
    // Written out, because the vectors stay in registers only if nothing is left to unroll.
    let vectors = if N >= 2 { riffle(vectors) } else { vectors };
    let vectors = if N >= 4 { riffle(vectors) } else { vectors };
    let vectors = if N >= 8 { riffle(vectors) } else { vectors };
    let vectors = if N >= 16 { riffle(vectors) } else { vectors };
    for (row, vector) in vectors.into_iter().enumerate() {
        // SAFETY: see `in_blocks`.
        unsafe { _mm256_storeu_si256(dst.add(row * pitch).cast(), vector) };
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn riffle<const N: usize>(vectors: [__m256i; N]) -> [__m256i; N] {
    let mut riffled = vectors;
    for at in 0..N / 2 {
        let (a, b) = (vectors[at], vectors[at + N / 2]);
        (riffled[2 * at], riffled[2 * at + 1]) = match N {
            16 => (_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)),
            8 => (_mm256_unpacklo_epi16(a, b), _mm256_unpackhi_epi16(a, b)),
            4 => (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b)),
            _ => (_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b)),
        };
    }
    riffled
}
