//! CUDA streams, devices and cached memory.
//!
//! The driver is loaded at first use, so one build serves machines with and without a GPU.

// This layer wraps the driver, and knows nothing of tensors.

mod backlog;
mod context;
mod driver;
mod event;
mod graph;
pub(crate) mod host;
pub(crate) mod kernels;
mod lender;
mod live;
mod memory;
mod parked;
mod pending;
mod queue;
mod residence;
mod space;
mod stream;
mod visit;

pub(crate) use lender::Lender;
pub use memory::release_cached_memory;
pub(crate) use memory::{Allocation, Pool};
pub(crate) use pending::Pending;
pub(crate) use queue::{Queue, during_capture};
pub(crate) use residence::residence_of;
pub(crate) use space::Space;
pub use stream::Stream;
pub(crate) use visit::Visit;

/// The number of CUDA devices.
///
/// ```no_run
/// # use dlbridge::Device;
/// let has_gpu = dlbridge::cuda::device_count().is_ok_and(|count| count > 0);
/// let device = if has_gpu { Device::cuda(0) } else { Device::CPU };
/// ```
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
    Ok(context::Context::set_guards_aside(work))
}

/// Runs the parked deleters that a few polls find due, and waits for more if too much is parked.
pub(crate) fn make_room() -> crate::Result<()> {
    if driver::Driver::running().is_none() || Queue::current().is_some() {
        return Ok(());
    }
    drop(parked::take_finished());
    parked::make_room()
}

/// Runs every deleter that is due.
pub(crate) fn release_finished() {
    if driver::Driver::running().is_some() {
        parked::release_finished();
    }
}

/// Frees memory that was exported and dropped, if there is a great deal of it.
pub(crate) fn trim_exported() -> crate::Result<()> {
    driver::Driver::running().map_or(Ok(()), |_| memory::end_large_quarantines())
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
