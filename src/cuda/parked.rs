//! Releases that wait for the GPU.
//!
//! A producer may hand freed memory to its next kernel at once, so its deleter must not run while one
//! of our copies is still queued. Nor can it run from a stream callback, where it could not call CUDA.
//! So such owners are parked, and later calls release those whose work is done.

use std::sync::{Arc, Mutex};

use super::backlog::{Backlog, Line, Waiting};
use super::context::Relaxed;
use super::driver::Driver;
use super::graph::Graph;
use super::lock;
use crate::Result;

/// How much may be parked before a new copy or allocation waits for the oldest.
const MOST_BYTES: usize = 1 << 30;

/// Dropping one can run a foreign deleter, so no lock or context guard may be held then.
pub(super) type Parked = Waiting<Box<dyn Send>>;

static PARKED: Mutex<Backlog<Box<dyn Send>>> = Mutex::new(Backlog::new());
static IN_GRAPHS: Mutex<Vec<(Vec<Arc<Graph>>, Parked)>> = Mutex::new(Vec::new());

/// Drops `parked` once its events are done and the graphs destroyed, which may be at a later call.
pub(super) fn release(parked: Parked, graphs: Vec<Arc<Graph>>) {
    if parked.events.is_empty() && graphs.is_empty() {
        return;
    }
    if Driver::running().is_none() {
        return std::mem::forget(parked); // In a forked child, where the work is the parent's.
    }
    if !graphs.is_empty() {
        // Under the lock, so that a graph's end is seen either here or by the next search.
        let mut held = lock(&IN_GRAPHS);
        if graphs.iter().any(|graph| graph.is_alive()) {
            return held.push((graphs, parked));
        }
    }
    let is_behind = lock(&PARKED).count_in(Line { class: 0, stream: parked.stream() }) > 0;
    if is_behind || !parked.is_done() {
        lock(&PARKED).push(0, parked);
    }
}

fn take_from(choose_lines: impl FnOnce(&mut Backlog<Box<dyn Send>>) -> Vec<Line>) -> Vec<Parked> {
    if Graph::has_any_ended() {
        let has_ended = |(graphs, _): &mut (Vec<Arc<Graph>>, Parked)| {
            !graphs.iter().any(|graph| graph.is_alive())
        };
        let ended: Vec<_> = lock(&IN_GRAPHS).extract_if(.., has_ended).collect();
        ended.into_iter().for_each(|(_, parked)| lock(&PARKED).push(0, parked));
    }
    let mut backlog = lock(&PARKED);
    let lines = choose_lines(&mut backlog);
    let _once_for_all = (!lines.is_empty()).then(Relaxed::new);
    let mut finished = Vec::new();
    for line in lines {
        finished.extend(std::iter::from_fn(|| backlog.take_first_if(line, Waiting::is_done)));
    }
    finished
}

/// The owners that a glance finds finished. The driver must be running.
pub(super) fn take_finished() -> Vec<Parked> {
    take_from(|backlog| backlog.glance(|_| true))
}

/// Releases every owner whose work is done.
pub(super) fn release_finished() {
    drop(take_from(|backlog| backlog.lines().collect()));
}

/// Keeps a host that runs ahead of the GPU from filling it with tensors that have been dropped.
pub(super) fn make_room() -> Result<()> {
    release_oldest_while(|backlog| backlog.bytes() > MOST_BYTES)
}

/// Waits for the work of every owner that no graph holds, and releases them.
pub(super) fn release_all() -> Result<()> {
    release_finished();
    release_oldest_while(|_| true)
}

fn release_oldest_while(is_due: impl Fn(&Backlog<Box<dyn Send>>) -> bool) -> Result<()> {
    let next = || Some(lock(&PARKED)).filter(|backlog| is_due(backlog))?.take_oldest(|_| true);
    while let Some(mut parked) = next() {
        if let Err(error) = parked.synchronize() {
            lock(&PARKED).push(0, parked);
            return Err(error);
        }
    }
    Ok(())
}
