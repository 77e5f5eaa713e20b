//! What was measured to differ between processors. Any tuning gives the same results on any of them.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::copy) struct Tuning {
    /// A copy with this much traffic is taken to come from main memory, not from the cache.
    pub large_bytes: usize,
    /// The same for a transpose to short rows that lie end to end, which the processor prefetches better.
    pub large_narrow_bytes: usize,
    /// This much traffic overflows the last-level cache, so that even a copy in order gains by prefetching
    /// and streaming.
    pub far_bytes: usize,
    /// A large transposed tile's bytes along the destination. Wider, and its columns are more streams
    /// than the prefetcher follows; narrower, and the writes are too scattered.
    pub transpose_write_bytes: usize,
    /// Whether one core's streaming stores are slower than ordinary ones that are prefetched.
    pub streams_slowly: bool,
}

#[allow(dead_code, reason = "each family uses only its own")]
impl Tuning {
    /// Measured on Skylake servers.
    pub(in crate::copy) const CAUTIOUS: Self = Self {
        large_bytes: 4 << 20,
        large_narrow_bytes: 4 << 20,
        far_bytes: 24 << 20,
        transpose_write_bytes: 128,
        streams_slowly: true,
    };
    /// Measured on Ice Lake servers.
    pub(in crate::copy) const INTEL: Self = Self { streams_slowly: false, ..Self::CAUTIOUS };
    /// Measured on Zen 5, whose last-level cache is fast and belongs to a few cores.
    pub(in crate::copy) const AMD: Self = Self {
        large_bytes: 16 << 20,
        large_narrow_bytes: 40 << 20,
        far_bytes: 40 << 20,
        transpose_write_bytes: 512,
        streams_slowly: false,
    };
}
