//! One operation, in order with the frameworks whose memory it touches.
//!
//! It runs on a framework's current stream unless another was chosen. Each other such stream is made
//! to come before it and after it, so every framework sees it as one of its own.

use std::sync::Arc;

use super::context::{Context, is_usable};
use super::live::Capture;
use super::queue::during_capture;
use super::{Lender, Pending, Queue, Stream, memory, parked};
use crate::{Device, DeviceKind, Error, Result};

/// A stream on which someone else works with one of the operation's memories.
struct Neighbour<'a> {
    pending: &'a Pending,
    device: Device,
    stream: Stream,
    /// `None` if the stream was not a lender's answer.
    lender: Option<Arc<dyn Lender>>,
}

/// The frameworks' answers, which hold during the current call only.
pub(crate) struct Visit<'a> {
    ordinal: u32,
    spans_gpus: bool,
    neighbours: Vec<Neighbour<'a>>,
    /// Memory that is written, and that someone uses on a stream that we cannot learn.
    unordered: Option<&'a Pending>,
    /// Memory that was in a capture, with no lender to say whether that has ended.
    has_captured_orphan: bool,
    /// Memory that a graph can use, with no lender to say where that is replayed.
    has_replayed_orphan: bool,
    /// Memory that no framework uses yet.
    unclaimed: Vec<(&'a Pending, Device)>,
}

impl<'a> Visit<'a> {
    /// For an operation on the GPU `ordinal`. `None` if it is part of another, or there is no such GPU.
    pub(crate) fn new(ordinal: u32) -> Option<Self> {
        (Queue::current().is_none() && is_usable(ordinal)).then(|| Self {
            ordinal,
            spans_gpus: false,
            neighbours: Vec::new(),
            unordered: None,
            has_captured_orphan: false,
            has_replayed_orphan: false,
            unclaimed: Vec::new(),
        })
    }

    /// Asks the lenders of memory on `device` that the operation reads, or also writes. `given` is the
    /// stream that it was imported on during this very call.
    pub(crate) fn add(
        &mut self,
        pending: &'a Pending,
        device: Device,
        is_written: bool,
        given: Option<Stream>,
    ) -> Result<()> {
        self.spans_gpus |= device.index() != self.ordinal;
        let (lenders, first) = (pending.lenders(), self.neighbours.len());
        if lenders.is_empty() {
            self.unclaimed.push((pending, device));
        }
        for lender in lenders {
            match self.answer_of(&*lender, device)? {
                Some(stream) => self.neighbours.push(Neighbour {
                    pending,
                    device,
                    stream,
                    lender: Some(lender),
                }),
                None if is_written => self.unordered = Some(pending),
                None => {}
            }
        }
        let is_told = self.neighbours.len() > first;
        self.has_captured_orphan |= !is_told && pending.has_captured_work();
        self.has_replayed_orphan |= !is_told && pending.is_in_a_graph();
        let legacy = pending.has_legacy_user().then_some(Stream::LEGACY);
        for stream in given.filter(|_| is_told).into_iter().chain(legacy) {
            if !self.neighbours[first..].iter().any(|known| known.stream == stream) {
                self.neighbours.push(Neighbour { pending, device, stream, lender: None });
            }
        }
        Ok(())
    }

    /// The parts of a batch mostly come from one framework, which is asked once.
    fn answer_of(&self, lender: &dyn Lender, device: Device) -> Result<Option<Stream>> {
        let is_same = |last: &&Neighbour<'_>| {
            let theirs = last.lender.as_ref().and_then(|last| last.framework());
            last.device == device && theirs.is_some() && theirs == lender.framework()
        };
        match self.neighbours.last().filter(is_same) {
            Some(last) => Ok(Some(last.stream)),
            None => lender.stream(device),
        }
    }

    /// Runs `work`. `result` picks out what it has made, which then keeps to the same framework's
    /// stream.
    pub(crate) fn run<T>(
        self,
        work: impl FnOnce() -> Result<T>,
        result: impl FnOnce(&T) -> Option<(&Pending, Device)>,
    ) -> Result<T> {
        parked::make_room()?;
        // Declared first, so that their deleters run once the thread is as it was.
        let _finished;
        let current = Context::of(self.ordinal)?.enter()?;
        _finished = parked::take_finished();

        let mut known = Vec::new();
        let queues = (self.neighbours.iter())
            .map(|neighbour| queue_among(&mut known, neighbour.stream, neighbour.device.index()))
            .collect::<Result<Vec<_>>>()?;
        let (queue, leader) = self.choose_queue(&queues, &mut known)?;
        if !queue.is_capturing() {
            Queue::with_current(Some(queue), memory::end_large_quarantines)?;
            if self.has_replayed_orphan && Stream::chosen().is_none() {
                current.synchronize()?;
            }
        }
        let neighbours = || self.neighbours.iter().zip(&queues);
        for (neighbour, theirs) in neighbours() {
            // Parts of the work may be done by another GPU or by the host, and so on no such stream.
            let is_all_on_queue = !self.spans_gpus
                && queue.ordinal() == self.ordinal
                && neighbour.device.kind() == DeviceKind::Cuda;
            if !(is_all_on_queue && theirs.stream.is(queue.stream)) {
                neighbour.pending.record_on(theirs.stream, theirs.capture, false)?;
            }
        }

        let outcome = Queue::with_current(Some(queue), work);
        // Also after a failure, since some of the work may have been queued.
        for (neighbour, theirs) in neighbours() {
            neighbour.pending.precede(theirs.stream, Some(theirs.capture))?;
        }
        if let Some(pending) =
            self.unordered.filter(|_| !Stream::is_named() && !queue.is_capturing())
        {
            pending.synchronize()?;
        }
        let made = outcome?;

        if let Some(Neighbour { lender: Some(lender), device: theirs, .. }) = leader {
            // Only the lender can tell when the capture has ended, which is worth keeping an array for.
            let is_passed_on = lender.framework().is_some() || queue.is_capturing();
            let in_graph = self.unclaimed.iter().copied().filter(|_| queue.is_capturing());
            for (pending, device) in result(&made).into_iter().chain(in_graph) {
                if is_passed_on && device == *theirs {
                    pending.add_lender(lender);
                }
            }
        }
        Ok(made)
    }

    /// The operation's queue, and the neighbour that it is taken from. `queues` are the neighbours'.
    fn choose_queue(
        &self,
        queues: &[Queue],
        known: &mut Vec<Queue>,
    ) -> Result<(Queue, Option<&Neighbour<'a>>)> {
        let captured = queues.iter().position(|queue| matches!(queue.capture, Capture::Active(_)));
        let told = self.neighbours.iter().position(|neighbour| neighbour.lender.is_some());
        let chosen = Stream::chosen();
        let leader = match chosen {
            None => captured.or(told),
            Some(_) => captured.filter(|_| !Stream::is_named()),
        };
        let queue = match leader {
            Some(leader) => queues[leader],
            None => queue_among(known, chosen.unwrap_or(Stream::LEGACY), self.ordinal)?,
        };
        let is_elsewhere = |theirs: &Queue| {
            matches!(theirs.capture, Capture::Active(_)) && theirs.capture != queue.capture
        };
        if queues.iter().any(is_elsewhere) {
            return Err(during_capture(
                "the work would not be in the capture of the tensor's framework",
                "use that framework's stream, or do this outside the capture",
            ));
        }
        if self.has_captured_orphan && chosen.is_none() && !queue.is_capturing() {
            return Err(Error::not_exchangeable(
                "the tensor was used in a CUDA graph capture, which may not have ended; name the stream that captures or replays it",
            ));
        }
        Ok((queue, leader.map(|leader| &self.neighbours[leader])))
    }
}

/// The queue of `stream`, which the driver is asked about only if it is not among the `known`.
fn queue_among(known: &mut Vec<Queue>, stream: Stream, ordinal: u32) -> Result<Queue> {
    let is_it = |queue: &&Queue| {
        queue.stream.stream == stream && (!stream.is_default() || queue.ordinal() == ordinal)
    };
    if let Some(&queue) = known.iter().find(is_it) {
        return Ok(queue);
    }
    known.push(Queue::new(stream, ordinal)?);
    Ok(known[known.len() - 1])
}
