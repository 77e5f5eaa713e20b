//! What is known of the uses of one piece of memory: queued work, frameworks and graphs.

use std::sync::{Arc, Mutex, PoisonError};

use super::context::Relaxed;
use super::driver::{Driver, code};
use super::event::Event;
use super::graph::Graph;
use super::live::{Capture, LiveStream};
use super::parked::{self, Parked};
use super::{Allocation, Lender, Stream, lock};
use crate::{Device, ErrorKind, Result};

/// Beyond this many streams' work, adding more also looks for some that has finished.
const FEW_STREAMS: usize = 8;

#[derive(Clone)]
pub(super) struct Work {
    pub event: Arc<Event>,
    /// False only for our own copies that read, as others' work may do anything.
    may_write: bool,
    /// False once the producer's allocator can be trusted to keep behind it.
    delays_release: bool,
}

#[derive(Default)]
struct Uses {
    work: Vec<Work>,
    /// The frameworks that use the memory. Our work goes on the first one's stream.
    lenders: Vec<Arc<dyn Lender>>,
    /// Whether someone who cannot be asked was told to use it on the legacy stream.
    has_legacy_user: bool,
    /// The stream that a producer had at the import, if its allocator keeps to stream order. It is
    /// only ever compared.
    reused_on: Option<Stream>,
    graphs: Vec<Arc<Graph>>,
    /// The memory itself, if it is from our pools.
    allocation: Option<Allocation>,
}

/// Shared by all views of the memory.
pub(crate) struct Pending {
    bytes: usize,
    uses: Mutex<Uses>,
}

/// How new work uses the memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
}

impl Pending {
    pub(crate) fn new(bytes: usize) -> Self {
        Self { bytes, uses: Mutex::default() }
    }

    /// Takes over the block that the memory lies in, and what its last tensor left queued on it.
    pub(crate) fn own(&self, mut allocation: Allocation) {
        let mut uses = lock(&self.uses);
        let inherited = |event| Work { event, may_write: true, delays_release: true };
        uses.work.extend(allocation.events.drain(..).map(inherited));
        uses.allocation = Some(allocation);
    }

    /// Notes that another library has the memory, and may use it on streams that we never hear of.
    pub(crate) fn note_export(&self) {
        if let Some(allocation) = &mut lock(&self.uses).allocation {
            allocation.was_exported = true;
        }
    }

    /// Notes a framework that uses the memory, unless it is known already.
    pub(crate) fn add_lender(&self, lender: &Arc<dyn Lender>) {
        let mut uses = lock(&self.uses);
        let is_it = |known: &Arc<dyn Lender>| known.framework() == lender.framework();
        if !uses.lenders.iter().any(is_it) {
            uses.lenders.push(lender.clone());
        }
    }

    /// Notes that the first lender's allocator gives this memory only to later work on `stream`.
    #[cfg(feature = "python")]
    pub(crate) fn set_reused_on(&self, stream: Stream) {
        // The per-thread handle names another stream on each thread, so it cannot be compared.
        lock(&self.uses).reused_on = (stream != Stream::PER_THREAD).then_some(stream);
    }

    #[cfg(feature = "python")]
    pub(crate) fn add_legacy_user(&self) {
        lock(&self.uses).has_legacy_user = true;
    }

    pub(crate) fn lenders(&self) -> Vec<Arc<dyn Lender>> {
        lock(&self.uses).lenders.clone()
    }

    pub(super) fn has_legacy_user(&self) -> bool {
        lock(&self.uses).has_legacy_user
    }

    fn work_where(&self, is_wanted: impl Fn(&Work) -> bool) -> Vec<Work> {
        lock(&self.uses).work.iter().filter(|work| is_wanted(work)).cloned().collect()
    }

    #[cfg(feature = "python")]
    pub(crate) fn is_idle(&self) -> bool {
        let uses = lock(&self.uses);
        uses.work.is_empty() && uses.lenders.is_empty() && !uses.has_legacy_user
    }

    /// Whether its latest use was in a capture, which for all we know is still under way.
    pub(super) fn has_captured_work(&self) -> bool {
        let uses = lock(&self.uses);
        let is_over = |capture| {
            uses.graphs
                .iter()
                .any(|graph| Capture::Active(graph.capture) == capture && !graph.is_alive())
        };
        uses.work.iter().any(|work| work.event.is_captured() && !is_over(work.event.capture))
    }

    pub(super) fn is_in_a_graph(&self) -> bool {
        lock(&self.uses).graphs.iter().any(|graph| graph.is_alive())
    }

    /// What new work on `stream` has to come after. Readers need not wait for each other, but one
    /// takes the place of the last on its stream.
    pub(super) fn in_the_way(&self, access: Access, stream: LiveStream) -> Vec<Work> {
        self.work_where(|work| {
            access == Access::Write || work.may_write || work.event.stream_name() == stream.name()
        })
    }

    /// Notes our own work, which ends at `event` and has waited for `earlier`.
    pub(super) fn note(&self, access: Access, event: &Arc<Event>, mut earlier: Vec<Work>) {
        let may_write = access == Access::Write;
        earlier.retain(|work| may_write || !work.may_write);
        self.replace(
            &earlier,
            Some(Work { event: event.clone(), may_write, delays_release: true }),
        );
    }

    /// Forgets `covered`, which has finished or which `new` comes after.
    fn replace(&self, covered: &[Work], new: Option<Work>) {
        let is_covered =
            |work: &Work| covered.iter().any(|old| Arc::ptr_eq(&old.event, &work.event));
        let all = &mut lock(&self.uses).work;
        all.retain(|work| !is_covered(work) && !work.event.is_known_done());
        if all.len() >= FEW_STREAMS && new.is_some() {
            // Polling two for each new entry keeps the list about as short as the unfinished work.
            let _once_for_both = Relaxed::new();
            for _ in 0..2 {
                let oldest = all.remove(0);
                all.extend(
                    (oldest.event.is_captured() || !oldest.event.is_done()).then_some(oldest),
                );
            }
        }
        all.extend(new);
    }

    /// Keeps the memory for as long as the graph that `stream` is captured into can run. A framework
    /// whose allocator keeps to stream order has its own rules for that.
    pub(super) fn keep_for_graph(&self, stream: LiveStream, capture: Capture) -> Result<()> {
        let Capture::Active(capture) = capture else { return Ok(()) };
        let is_kept = |uses: &Uses| {
            uses.reused_on.is_some() || uses.graphs.iter().any(|graph| graph.capture == capture)
        };
        if !is_kept(&lock(&self.uses)) {
            let graph = Graph::of(stream, capture)?;
            let graphs = &mut lock(&self.uses).graphs;
            graphs.retain(|graph| graph.is_alive());
            graphs.push(graph);
        }
        Ok(())
    }

    /// Notes that the work now on `stream` uses the memory, which is on `device`.
    pub(crate) fn record(
        &self,
        device: Device,
        stream: Stream,
        delays_release: bool,
    ) -> Result<()> {
        let Some(live) = LiveStream::for_memory_on(device, stream)? else { return Ok(()) };
        let record = |live: LiveStream| {
            live.with(|| {
                live.capture().and_then(|capture| self.record_on(live, capture, delays_release))
            })
        };
        match record(live) {
            // Asking for the stream's device only now spares every other call that question.
            Err(error)
                if matches!(error.kind(), ErrorKind::Cuda { code: code::INVALID_HANDLE, .. }) =>
            {
                record(LiveStream::locate(stream, device.index())?)
            }
            result => result,
        }
    }

    pub(super) fn record_on(
        &self,
        stream: LiveStream,
        capture: Capture,
        delays_release: bool,
    ) -> Result<()> {
        if capture == Capture::Blocked {
            return Ok(());
        }
        // One event for each stream is enough, but one in a graph cannot stand for work outside it.
        let covered = self.work_where(|Work { event, .. }| {
            event.stream_name() == stream.name()
                && (capture == Capture::None || event.is_captured())
        });
        covered.iter().try_for_each(|work| work.event.order_before(stream, capture))?;
        let event = Arc::new(Event::record(stream, capture)?);
        if delays_release {
            self.keep_for_graph(stream, capture)?;
        }
        let delays_release = (delays_release || covered.iter().any(|work| work.delays_release))
            && lock(&self.uses).reused_on != Some(stream.stream);
        self.replace(&covered, Some(Work { event, may_write: true, delays_release }));
        Ok(())
    }

    /// Notes what the frameworks that use the memory have queued by now, unless that is on `except`.
    pub(crate) fn catch_up(&self, device: Device, except: Option<Stream>) -> Result<()> {
        let mut streams = Vec::from_iter(self.has_legacy_user().then_some(Stream::LEGACY));
        for lender in self.lenders() {
            streams.extend(lender.stream(device)?);
        }
        streams.retain(|&stream| Some(stream) != except);
        streams.into_iter().try_for_each(|stream| self.record(device, stream, false))
    }

    /// Makes later work on `stream` wait for all of this, without blocking the host.
    pub(crate) fn order_before(&self, device: Device, stream: Stream) -> Result<()> {
        if lock(&self.uses).work.is_empty() {
            return Ok(());
        }
        Driver::get()?;
        LiveStream::for_memory_on(device, stream)?
            .map_or(Ok(()), |stream| self.precede(stream, None))
    }

    /// Like [`order_before`](Self::order_before), where the stream's state may be known.
    pub(super) fn precede(&self, stream: LiveStream, capture: Option<Capture>) -> Result<()> {
        let all = self.work_where(|_| true);
        if !all.iter().all(|work| work.event.precedes(stream)) {
            stream.with(|| {
                let capture = capture.map_or_else(|| stream.capture(), Ok)?;
                all.iter().try_for_each(|work| work.event.order_before(stream, capture))
            })?;
        }
        let mut uses = lock(&self.uses);
        if uses.reused_on == Some(stream.stream) {
            let is_ordered =
                |work: &&mut Work| all.iter().any(|old| Arc::ptr_eq(&old.event, &work.event));
            uses.work.iter_mut().filter(is_ordered).for_each(|work| work.delays_release = false);
        }
        Ok(())
    }

    /// Blocks the host until all of this is done.
    pub(crate) fn synchronize(&self) -> Result<()> {
        let all = self.work_where(|_| true);
        all.iter().try_for_each(|work| work.event.synchronize())?;
        self.replace(&all, None);
        Ok(())
    }

    /// Drops `owner` once our work on its memory is done, which may be at a later call.
    pub(crate) fn release(self, owner: impl Send + 'static) {
        let Uses { work, graphs, mut allocation, .. } =
            self.uses.into_inner().unwrap_or_else(PoisonError::into_inner);
        let is_ours = allocation.is_some();
        let mut events: Vec<_> = (work.into_iter())
            .filter(|work| is_ours || work.delays_release)
            .map(|work| work.event)
            .filter(|event| !event.is_captured() && !event.is_known_done())
            .collect();
        // Our pools do their own waiting.
        if let Some(allocation) = &mut allocation {
            allocation.events = std::mem::take(&mut events);
        }
        let value = Box::new((owner, allocation));
        parked::release(Parked { value, bytes: self.bytes, events }, graphs);
    }
}
