//! A point in a stream.

use std::ptr;

use super::Stream;
use super::context::{Context, Current};
use super::driver::{Driver, Handle, call, code};
use super::stream::Capture;
use crate::Result;

pub(super) struct Event {
    handle: Handle,
    context: &'static Context,
    /// Only ever compared, since the stream may be gone.
    stream: Stream,
    /// An event recorded during a capture stands for no real work, and means something only to
    /// streams in that capture. Polling it would invalidate the capture.
    capture: Capture,
}

// SAFETY: the driver's events can be used from any thread.
unsafe impl Send for Event {}
// SAFETY: as above; ours is recorded once, before it is shared.
unsafe impl Sync for Event {}

impl Event {
    /// Marks the end of the work now on `stream`, which is in the current context.
    pub(super) fn record(current: &Current, stream: Stream, capture: Capture) -> Result<Self> {
        const DISABLE_TIMING: u32 = 2;
        let (driver, mut handle) = (current.driver(), ptr::null_mut());
        // SAFETY: the output is ours.
        unsafe { call!(driver, cuEventCreate(&mut handle, DISABLE_TIMING)) }?;
        let event = Self { handle, context: current.context, stream, capture };
        // SAFETY: both handles are live.
        unsafe { call!(driver, cuEventRecord(handle, stream.as_raw())) }?;
        Ok(event)
    }

    pub(super) fn is_captured(&self) -> bool {
        self.capture != Capture::None
    }

    /// Makes later work on `stream`, whose state is `capture`, wait for this event.
    pub(super) fn order_before(
        &self,
        current: &Current,
        stream: Stream,
        capture: Capture,
    ) -> Result<()> {
        match (self.capture, capture) {
            (Capture::None, Capture::None) => {}
            // A graph cannot wait for work outside it. That work has usually finished long ago.
            (Capture::None, _) => return self.synchronize(),
            (ours, theirs) if ours == theirs && self.stream != stream => {}
            _ => return Ok(()),
        }
        // SAFETY: both handles are live.
        unsafe { call!(current.driver(), cuStreamWaitEvent(stream.as_raw(), self.handle, 0)) }
    }

    /// Blocks the host until the work is done.
    pub(super) fn synchronize(&self) -> Result<()> {
        if self.is_captured() {
            return Ok(());
        }
        let current = self.context.enter()?;
        // SAFETY: the handle is live.
        unsafe { call!(current.driver(), cuEventSynchronize(self.handle)) }
    }

    /// Whether the work is done. An error means that we cannot tell.
    pub(super) fn is_done(&self) -> Result<bool> {
        if self.is_captured() {
            return Ok(true);
        }
        let current = self.context.enter()?;
        // SAFETY: the handle is live.
        match unsafe { (current.driver().api.cuEventQuery)(self.handle) } {
            code::NOT_READY => Ok(false),
            result => current.driver().check("cuEventQuery", result).map(|()| true),
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // A forked child must not touch the driver, and at exit it fails harmlessly.
        if let Some(driver) = Driver::running() {
            // SAFETY: the handle is ours. The driver keeps it until those who wait for it are done.
            unsafe { (driver.api.cuEventDestroy_v2)(self.handle) };
        }
    }
}
