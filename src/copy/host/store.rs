//! Writing large outputs past the cache.
//!
//! An ordinary store first reads the line that it changes. A streaming store does not, but pays off
//! only for whole, aligned lines, so the ragged end of each piece waits for the piece after it.

use std::mem::MaybeUninit;
use std::ptr;

use crate::copy::simd::{CACHE_LINE, stream_lines};

/// One stream of output, with the start of a line that has yet to be written.
#[repr(C, align(64))]
pub(super) struct Stream {
    line: MaybeUninit<[u8; 2 * CACHE_LINE]>,
    /// How much of `line` is waiting. It belongs just before `end`, from the start of a line.
    waiting: usize,
    end: *mut u8,
}

impl Stream {
    pub(super) const IDLE: Self =
        Self { line: MaybeUninit::uninit(), waiting: 0, end: ptr::null_mut() };

    /// Writes `len` bytes, some perhaps only at the next call or at [`finish`](Self::finish).
    /// If `PADDED`, a whole line may be read from anywhere in `src`, which is faster.
    ///
    /// # Safety
    /// As for [`ptr::copy_nonoverlapping`], and `dst` must stay writable until `finish` and then
    /// a fence have been called.
    #[inline(always)]
    pub(super) unsafe fn write<const PADDED: bool>(
        &mut self,
        src: *const u8,
        dst: *mut u8,
        len: usize,
    ) {
        if (dst.addr() | len).is_multiple_of(CACHE_LINE) {
            // SAFETY: whole lines of the caller's ranges.
            return unsafe { stream_lines(src, dst, len / CACHE_LINE) };
        }
        let head = (dst.addr().wrapping_neg() % CACHE_LINE).min(len);
        let (lines, tail) = ((len - head) / CACHE_LINE, (len - head) % CACHE_LINE);
        // SAFETY: head, lines and tail make up the caller's ranges; `line` has room for a second.
        unsafe {
            if self.end != dst {
                self.finish();
            }
            let line = self.line.as_mut_ptr().cast::<u8>();
            if self.waiting > 0 {
                ptr::copy_nonoverlapping(
                    src,
                    line.add(self.waiting),
                    if PADDED { CACHE_LINE } else { head },
                );
                self.waiting += head;
                if self.waiting == CACHE_LINE {
                    stream_lines(line, dst.add(head).sub(CACHE_LINE), 1);
                    self.waiting = 0;
                }
            } else if head > 0 {
                ptr::copy_nonoverlapping(src, dst, head);
            }
            stream_lines(src.add(head), dst.add(head), lines);
            if tail > 0 {
                ptr::copy_nonoverlapping(
                    src.add(len - tail),
                    line,
                    if PADDED { CACHE_LINE } else { tail },
                );
                self.waiting = tail;
            }
            self.end = dst.add(len);
        }
    }

    /// Writes what is waiting.
    ///
    /// # Safety
    /// See [`write`](Self::write).
    #[inline]
    pub(super) unsafe fn finish(&mut self) {
        if self.waiting > 0 {
            // SAFETY: these bytes were given to `write` for this place.
            unsafe {
                ptr::copy_nonoverlapping(
                    self.line.as_ptr().cast(),
                    self.end.sub(self.waiting),
                    self.waiting,
                )
            };
            self.waiting = 0;
        }
    }
}
