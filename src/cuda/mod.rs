//! CUDA streams, devices and cached memory.
//!
//! The driver is loaded at first use, so one build serves machines with and without a GPU.

// This layer wraps the driver, and knows nothing of tensors.

mod context;
mod driver;
mod event;
pub(crate) mod kernels;
mod memory;
mod pending;
mod queue;
mod stream;

use context::is_usable;
pub use memory::release_cached_memory;
pub(crate) use memory::{Allocation, Space, Users, residence_of};
pub(crate) use pending::{Pending, make_room, release_finished};
pub(crate) use queue::Queue;
pub use stream::Stream;

/// The number of CUDA devices.
///
/// # Errors
/// If there is no driver, or it cannot start.
pub fn device_count() -> crate::Result<usize> {
    crate::error::during("device_count", || Ok(driver::Driver::get()?.device_count))
}

/// Runs `work` with a device's primary context current, and then gives the thread back as it was.
#[cfg(feature = "cudarc-unpinned")]
pub(crate) fn inside_context<T>(ordinal: u32, work: impl FnOnce() -> T) -> crate::Result<T> {
    let _current = context::Context::of(ordinal)?.enter()?;
    Ok(work())
}

/// Waits for every stream of a device's primary context.
#[cfg(feature = "cudarc-unpinned")]
pub(crate) fn synchronize_context(ordinal: u32) -> crate::Result<()> {
    context::Context::of(ordinal)?.enter()?.synchronize()
}

/// Locks state that stays consistent even if a holder panics.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
