//! What the core knows of the frameworks that use a piece of memory.

use super::Stream;
use crate::{Device, Result};

/// A framework that uses some memory beside us. It holds no stream, and is asked at each use.
pub(crate) trait Lender: Send + Sync {
    /// The stream on which it now works on `device`, if it can tell. The answer holds for the current
    /// call only.
    fn stream(&self, device: Device) -> Result<Option<Stream>>;

    /// The same number for all lenders that speak for one whole framework. `None` for one that speaks
    /// for a single array, which it keeps alive.
    fn framework(&self) -> Option<usize>;

    /// On a device whose streams we cannot order ourselves, makes the stream with this array API
    /// number wait for the lender's work. `false` if it cannot.
    #[cfg(feature = "python")]
    fn order_before(&self, _stream: Option<isize>) -> Result<bool> {
        Ok(false)
    }

    /// Tells a lender that tracks work as we do of a kernel on `stream`. `false` if it does not, so
    /// that it is up to us to keep the memory until the kernel is done.
    #[cfg(feature = "python")]
    fn note_kernel(&self, _stream: Stream, _has_written: bool) -> Result<bool> {
        Ok(false)
    }
}
