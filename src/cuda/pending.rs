//! The work that is queued on a piece of memory, and releases that wait for it.
//!
//! Frameworks hand freed memory to their next kernel at once, so a producer's deleter must not run
//! while one of our copies is still queued. Nor can it run from a stream callback, where it could
//! not call CUDA. So such owners are parked, and later calls release those whose work is done.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::context::{Context, Current};
use super::driver::Driver;
use super::event::Event;
use super::stream::Capture;
use super::{Stream, is_usable, lock};
use crate::{Device, DeviceKind, Result};

/// How much of our own memory may wait for its work before a new copy or allocation waits too.
const MOST_PARKED_BYTES: usize = 1 << 30;

#[derive(Clone)]
pub(super) struct Work {
    pub event: Arc<Event>,
    /// False for a producer's own work, which its allocator knows of.
    delays_release: bool,
}

/// What must finish before anyone else uses a piece of memory.
#[derive(Default)]
pub(crate) struct Pending {
    work: Mutex<Vec<Work>>,
    /// The memory's size if it is from our pools, and otherwise 0.
    pooled_bytes: AtomicUsize,
}

/// The context in which `stream` meets memory on `device`, or `None` if there can be no work.
fn meeting_place(device: Device, stream: Stream) -> Result<Option<Current>> {
    if !is_usable(device.index()) {
        return Ok(None);
    }
    let own = || Context::of(device.index());
    let context = match device.kind() {
        DeviceKind::Cuda => own(),
        DeviceKind::CudaHost => stream.context()?.map_or_else(Context::any, Ok),
        _ => stream.context()?.map_or_else(own, Ok),
    };
    context?.enter().map(Some)
}

impl Pending {
    pub(crate) fn set_pooled_bytes(&self, bytes: usize) {
        self.pooled_bytes.store(bytes, Ordering::Relaxed);
    }

    pub(super) fn snapshot(&self) -> Vec<Work> {
        lock(&self.work).clone()
    }

    #[cfg(feature = "python")]
    pub(crate) fn is_idle(&self) -> bool {
        lock(&self.work).is_empty()
    }

    /// Forgets `covered`, which has finished or which `event` comes after.
    pub(super) fn supersede(&self, covered: &[Work], event: Option<&Arc<Event>>) {
        let mut all = lock(&self.work);
        all.retain(|work| !covered.iter().any(|old| Arc::ptr_eq(&old.event, &work.event)));
        all.extend(event.map(|event| Work { event: event.clone(), delays_release: true }));
    }

    /// Notes that the work now on `stream` uses the memory, which is on `device`.
    pub(crate) fn record(
        &self,
        device: Device,
        stream: Stream,
        delays_release: bool,
    ) -> Result<()> {
        let Some(current) = meeting_place(device, stream)? else { return Ok(()) };
        let capture = stream.capture(&current)?;
        if capture == Capture::Blocked {
            return Ok(());
        }
        let event = Arc::new(Event::record(&current, stream, capture)?);
        // Memory that is handed over again and again must not collect events.
        let mut finished = self.snapshot();
        finished.retain(|work| {
            work.event.is_done().unwrap_or(false)
                && (!work.event.is_captured() || capture == Capture::None)
        });
        self.supersede(&finished, None);
        lock(&self.work).push(Work { event, delays_release });
        Ok(())
    }

    /// Makes later work on `stream` wait for all of this, without blocking the host.
    pub(crate) fn order_before(&self, device: Device, stream: Stream) -> Result<()> {
        let all = self.snapshot();
        if all.is_empty() {
            return Ok(());
        }
        Driver::get()?;
        let Some(current) = meeting_place(device, stream)? else { return Ok(()) };
        let capture = stream.capture(&current)?;
        all.iter().try_for_each(|work| work.event.order_before(&current, stream, capture))
    }

    /// Blocks the host until all of this is done.
    pub(crate) fn synchronize(&self) -> Result<()> {
        let all = self.snapshot();
        all.iter().try_for_each(|work| work.event.synchronize())?;
        self.supersede(&all, None);
        Ok(())
    }

    /// Drops `owner` once our work on its memory is done, which may be at a later call.
    pub(crate) fn release(self, owner: impl Send + 'static) {
        let all = self.work.into_inner().unwrap_or_else(std::sync::PoisonError::into_inner);
        let events =
            all.into_iter().filter(|work| work.delays_release).map(|work| work.event).collect();
        let parked =
            Parked { events, bytes: self.pooled_bytes.into_inner(), _owner: Box::new(owner) };
        if parked.is_done() {
            drop(parked);
        } else if Driver::running().is_some() {
            lock(&PARKED).push(parked);
        } else {
            std::mem::forget(parked); // In a forked child, where the work is the parent's.
        }
    }
}

struct Parked {
    events: Vec<Arc<Event>>,
    bytes: usize,
    _owner: Box<dyn Send>,
}

impl Parked {
    fn is_done(&self) -> bool {
        self.events.iter().all(|event| event.is_done().unwrap_or(false))
    }
}

static PARKED: Mutex<Vec<Parked>> = Mutex::new(Vec::new());

/// Releases the parked owners whose work is done. It runs foreign deleters, so no lock may be held.
pub(crate) fn release_finished() {
    if Driver::running().is_some() {
        // Work mostly finishes in order, so a few unfinished ones in a row end the search.
        let mut patience = 8;
        let finished: Vec<_> = lock(&PARKED)
            .extract_if(.., |parked| {
                let is_done = patience > 0 && parked.is_done();
                patience = if is_done { 8 } else { (patience - 1).max(0) };
                is_done
            })
            .collect();
        drop(finished);
    }
}

/// Like [`release_finished`], but keeps a host that runs ahead of the GPU from filling it with
/// results that have already been dropped.
pub(crate) fn make_room() -> Result<()> {
    release_finished();
    if Driver::running().is_none() {
        return Ok(());
    }
    let mut bytes = 0;
    release_once_done(|parked| {
        bytes += parked.bytes;
        bytes > MOST_PARKED_BYTES
    })
}

/// Waits for the work of every parked owner, and releases them.
pub(super) fn release_all() -> Result<()> {
    release_once_done(|_| true)
}

/// `is_due` sees the newest first.
fn release_once_done(mut is_due: impl FnMut(&Parked) -> bool) -> Result<()> {
    let events: Vec<_> = (lock(&PARKED).iter().rev())
        .filter(|parked| is_due(parked))
        .map(|parked| parked.events.clone())
        .collect();
    if !events.is_empty() {
        events.iter().flatten().try_for_each(|event| event.synchronize())?;
        release_finished();
    }
    Ok(())
}
