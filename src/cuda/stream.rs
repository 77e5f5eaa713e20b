//! Streams, which dlbridge uses but never owns.

use std::cell::Cell;
use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::ptr;

use super::context::{Context, Current};
use super::driver::{Handle, call, code};
use crate::{Error, Result};

/// A CUDA stream that belongs to the caller.
///
/// Copies that involve a GPU run on the legacy default stream, or inside [`scope`](Self::scope) on
/// that stream. Each first waits, on the GPU, for the work that its tensors are known to have
/// pending, so a result can go straight on to another stream.
///
/// ```no_run
/// use dlbridge::{DType, Device, Tensor, cuda::Stream};
///
/// let images = Tensor::zeros(&[8, 224, 224, 3], DType::U8)?;
/// let batch = Stream::PER_THREAD.scope(|| images.to(Device::cuda(0))?.astype(DType::F16))?;
/// batch.order_before(Stream::LEGACY)?; // Kernels launched there from now on may use it.
/// # Ok::<(), dlbridge::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stream(NonZeroUsize);

thread_local! {
    /// The stream for this thread's copies, and whether the user named it.
    static CHOSEN: Cell<Option<(Stream, bool)>> = const { Cell::new(None) };
}

/// Whether a stream is being captured into a graph.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Capture {
    None,
    /// The capture's identifier.
    Active(u64),
    /// It is the legacy stream, and using it would break another stream's capture.
    Blocked,
}

impl Stream {
    /// The legacy default stream of whichever device the work is on.
    pub const LEGACY: Self = Self(NonZeroUsize::new(1).unwrap());
    /// The calling thread's default stream on whichever device the work is on.
    pub const PER_THREAD: Self = Self(NonZeroUsize::new(2).unwrap());

    /// Wraps a `CUstream` or a `cudaStream_t`. NULL is the legacy default stream.
    ///
    /// # Safety
    /// The stream must belong to a device's primary context, and exist whenever the result is used.
    /// dlbridge does not keep it beyond the call that it is given to.
    pub unsafe fn from_raw(stream: *mut c_void) -> Self {
        NonZeroUsize::new(stream.expose_provenance()).map_or(Self::LEGACY, Self)
    }

    /// The `CUstream`, which is also the array API's number for the stream.
    pub fn as_raw(self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.0.get())
    }

    /// Runs `work` with this as the stream of the copies that it makes on this thread.
    ///
    /// Copies to and from pinned memory then return without waiting. dlbridge waits before it lets
    /// the host touch that memory; code that has its address must call
    /// [`synchronize`](crate::Tensor::synchronize).
    pub fn scope<T>(self, work: impl FnOnce() -> T) -> T {
        self.choose(true, work)
    }

    /// Like [`scope`](Self::scope) for a stream that the user did not name. It yields to one that
    /// was named, and copies with the host stay blocking.
    #[cfg(feature = "python")]
    pub(crate) fn suggest<T>(self, work: impl FnOnce() -> T) -> T {
        if Self::is_named() { work() } else { self.choose(false, work) }
    }

    fn choose<T>(self, is_named: bool, work: impl FnOnce() -> T) -> T {
        struct Restore(Option<(Stream, bool)>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CHOSEN.set(self.0);
            }
        }
        let _restore = Restore(CHOSEN.replace(Some((self, is_named))));
        work()
    }

    /// The stream of the innermost [`scope`](Self::scope).
    pub(crate) fn chosen() -> Option<Self> {
        CHOSEN.get().map(|(stream, _)| stream)
    }

    /// Whether the user named the chosen stream.
    pub(crate) fn is_named() -> bool {
        CHOSEN.get().is_some_and(|(_, is_named)| is_named)
    }

    /// Whether a capture forbids work on the chosen stream, or else on `context`'s legacy stream.
    pub(super) fn is_chosen_capturing(context: &'static Context) -> Result<bool> {
        let stream = Self::chosen().unwrap_or(Self::LEGACY);
        Ok(stream.capture(&stream.context()?.unwrap_or(context).enter()?)? != Capture::None)
    }

    /// The context that the stream belongs to. `None` for the default streams, which all have.
    pub(super) fn context(self) -> Result<Option<&'static Context>> {
        if self == Self::LEGACY || self == Self::PER_THREAD {
            return Ok(None);
        }
        let active = Context::active()?;
        let mut handle: Handle = ptr::null_mut();
        if let Some(any) = active.first() {
            // SAFETY: the stream exists, by the contract of `from_raw`.
            unsafe { call!(any.driver, cuStreamGetCtx(self.as_raw(), &mut handle)) }?;
        }
        // Asking for a context's handle retains it, so only active ones are asked.
        for context in active {
            if context.handle()? == handle {
                return Ok(Some(context));
            }
        }
        Err(Error::invalid(
            "the stream is not in a device's primary context; create it in that one",
        ))
    }

    pub(super) fn capture(self, current: &Current) -> Result<Capture> {
        let (driver, mut status, mut id) = (current.driver(), 0, 0);
        let unwanted = ptr::null_mut::<c_void>();
        // SAFETY: the stream exists, and the last three outputs are optional.
        let result = unsafe {
            (driver.api.cuStreamGetCaptureInfo_v2)(
                self.as_raw(),
                &mut status,
                &mut id,
                unwanted.cast(),
                unwanted.cast(),
                unwanted.cast(),
            )
        };
        if result == code::CAPTURE_IMPLICIT {
            return Ok(Capture::Blocked);
        }
        driver.check("cuStreamGetCaptureInfo", result)?;
        Ok(if status == 0 { Capture::None } else { Capture::Active(id) })
    }
}
