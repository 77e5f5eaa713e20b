//! Ordering a tensor's uses on a GPU. All views of one memory share what it has pending.

use super::Tensor;
use crate::Result;
use crate::cuda::{self, Stream};
use crate::error::during;

impl Tensor {
    /// Says that the work now queued on `stream` uses this tensor, as after launching a kernel on it
    /// or importing it from a producer that works there.
    ///
    /// dlbridge's copies, [`order_before`](Self::order_before) and host access will wait for that
    /// work, and the memory will not be released before it is done. This does nothing for memory
    /// that CUDA does not know.
    pub fn record_stream(&self, stream: Stream) -> Result<()> {
        during("record_stream", || self.record(stream, true))
    }

    /// Like [`record_stream`](Self::record_stream) for the producer's own work, which need not hold
    /// up its deleter.
    #[cfg(any(feature = "python", feature = "capi", feature = "cudarc-unpinned"))]
    pub(crate) fn arrived_on(&self, stream: Stream) -> Result<()> {
        self.record(stream, false)
    }

    fn record(&self, stream: Stream, delays_release: bool) -> Result<()> {
        if !self.device().has_streams() {
            return Ok(());
        }
        cuda::release_finished();
        self.block.pending().record(self.device(), stream, delays_release)
    }

    /// Makes later work on `stream` wait for this tensor's pending work, without blocking the host.
    ///
    /// DLPack structs carry no ordering, so call this before exporting a CUDA tensor or launching a
    /// kernel on it.
    #[inline]
    pub fn order_before(&self, stream: Stream) -> Result<()> {
        let Some(pending) = self.block.pending_if_any() else { return Ok(()) };
        during("order_before", || pending.order_before(self.device(), stream))
    }

    /// Blocks until this tensor's pending work is done.
    pub fn synchronize(&self) -> Result<()> {
        during("synchronize", || {
            self.wait_for_pending()?;
            cuda::release_finished();
            Ok(())
        })
    }

    #[inline]
    pub(crate) fn wait_for_pending(&self) -> Result<()> {
        self.block.pending_if_any().map_or(Ok(()), |pending| pending.synchronize())
    }

    /// For a copy to call before it allocates, since that may wait for the GPU and break a capture.
    #[inline]
    pub(crate) fn require_uncaptured(&self) -> Result<()> {
        self.block.pending_if_any().map_or(Ok(()), |pending| pending.require_uncaptured())
    }

    #[inline]
    #[cfg(feature = "python")]
    pub(crate) fn has_pending(&self) -> bool {
        self.block.pending_if_any().is_some_and(|pending| !pending.is_idle())
    }
}
