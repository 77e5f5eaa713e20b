//! Casting gathered columns and writing them to the destination.

use super::bits;
use super::job::{Job, LOOKAHEAD, Store};
use super::moves::{move_element, move_strided};
use super::store::Stream;
use crate::copy::simd::{CACHE_LINE, fence, prefetch};

pub(super) struct Output<'a> {
    job: &'a Job<'a>,
    cast_buffer: *mut u8,
    cast_columns: usize,
    streams: &'a mut [Stream],
}

impl<'a> Output<'a> {
    pub(super) fn new(job: &'a Job<'a>, cast_buffer: *mut u8, streams: &'a mut [Stream]) -> Self {
        Self { job, cast_buffer, cast_columns: job.cast_columns(), streams }
    }

    /// Announces a write of `columns` at offset `dst`.
    #[inline(always)]
    pub(super) fn prepare(&self, dst: isize, columns: usize) {
        if self.job.store == Store::Prefetched {
            prefetch(
                self.job.to.wrapping_offset(dst).wrapping_add(LOOKAHEAD),
                columns * self.job.dst_width,
            );
        }
    }

    /// Writes columns that lie end to end at `src`, which is scratch memory if `PADDED`. Pieces of
    /// one row should come in order, and with the same `stream`.
    ///
    /// # Safety
    /// The columns must be readable at `src`, and this thread's to write at offset `dst` until
    /// [`finish`](Self::finish) has been called.
    #[inline(always)]
    pub(super) unsafe fn write<const PADDED: bool>(
        &mut self,
        stream: usize,
        src: *const u8,
        dst: isize,
        columns: usize,
    ) {
        let Job { to, tiling, cast, store, src_width, column_step, .. } = *self.job;
        self.prepare(dst, columns);
        // SAFETY: the columns are the caller's, and each batch fits the cast buffer.
        unsafe {
            match (cast, store) {
                (None, _) => self.store::<PADDED>(stream, src, dst, columns),
                (Some(cast), Store::Contiguous | Store::Prefetched) => {
                    cast.run(src, to.offset(dst), columns * tiling.items)
                }
                (Some(cast), _) => {
                    let mut first = 0;
                    while first < columns {
                        let batch = self.cast_columns.min(columns - first);
                        cast.run(
                            src.add(first * src_width),
                            self.cast_buffer,
                            batch * tiling.items,
                        );
                        self.store::<true>(
                            stream,
                            self.cast_buffer,
                            dst + first as isize * column_step.dst,
                            batch,
                        );
                        first += batch;
                    }
                }
            }
        }
    }

    /// # Safety
    /// As for [`write`](Self::write), of columns that have the destination's format already.
    #[inline(always)]
    unsafe fn store<const PADDED: bool>(
        &mut self,
        stream: usize,
        src: *const u8,
        dst: isize,
        columns: usize,
    ) {
        let Job { to, plan, store, dst_width: width, column_step, .. } = *self.job;
        // SAFETY: each way reads the columns at `src`, and writes only their places, which are ours.
        unsafe {
            match store {
                Store::Contiguous | Store::Prefetched if columns * width <= CACHE_LINE => {
                    move_element(src, to.offset(dst), columns * width)
                }
                Store::Contiguous | Store::Prefetched => {
                    src.copy_to_nonoverlapping(to.offset(dst), columns * width)
                }
                Store::Streamed => {
                    self.streams[stream].write::<PADDED>(src, to.offset(dst), columns * width)
                }
                Store::Strided => move_strided(
                    (src, width as isize),
                    (to.offset(dst), column_step.dst),
                    width,
                    columns,
                ),
                Store::Packed => {
                    bits::pack(src, to, dst, column_step.dst, plan.dst.item.bits(), columns)
                }
            }
        }
    }

    /// Completes every write so far.
    ///
    /// # Safety
    /// Every place that was given to [`write`](Self::write) must still be this thread's.
    pub(super) unsafe fn finish(&mut self) {
        if self.job.store == Store::Streamed {
            // SAFETY: the places that were given to `write` are this thread's until this returns.
            self.streams.iter_mut().for_each(|stream| unsafe { stream.finish() });
            fence();
        }
    }
}
