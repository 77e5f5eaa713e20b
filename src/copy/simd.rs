//! Which instructions the kernels may use.

use std::sync::OnceLock;

/// Holding `Avx2` is the proof that the processor has AVX2 and F16C.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Simd {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
}

impl Simd {
    /// The best that this processor offers, unless `DLBRIDGE_SIMD=portable` is set.
    pub(super) fn detect() -> Self {
        static DETECTED: OnceLock<Simd> = OnceLock::new();
        *DETECTED.get_or_init(|| {
            #[cfg(target_arch = "x86_64")]
            if std::env::var_os("DLBRIDGE_SIMD").is_none_or(|choice| choice != "portable")
                && is_x86_feature_detected!("avx2")
                && is_x86_feature_detected!("f16c")
            {
                return Self::Avx2;
            }
            Self::Portable
        })
    }
}
