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
    /// Whether this is a Skylake-family server, where one core's streaming stores are slower than
    /// ordinary ones that are prefetched.
    pub(super) fn has_slow_streaming_stores(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        {
            // Family 6, model 0x55. Asked once, because the instruction traps in a virtual machine.
            static IS_SKYLAKE_SERVER: OnceLock<bool> = OnceLock::new();
            #[allow(unused_unsafe, reason = "safe from Rust 1.94")]
            // SAFETY: every x86-64 processor has this leaf.
            let signature = || unsafe { std::arch::x86_64::__cpuid(1) }.eax;
            *IS_SKYLAKE_SERVER.get_or_init(|| signature() & 0x0fff_0ff0 == 0x0005_0650)
        }
        #[cfg(not(target_arch = "x86_64"))]
        true
    }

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
