//! The threads that share large copies.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::process_local::ProcessLocal;

/// More threads than this seldom get more out of the memory bus.
const DEFAULT_LIMIT: usize = 16;
/// A mistyped setting must not exhaust the system's threads.
const LIMIT: usize = 1024;

/// 0 until it has been set or asked for.
static THREADS: AtomicUsize = AtomicUsize::new(0);
static HELPERS: ProcessLocal<Mutex<Option<Arc<ThreadPool>>>> = ProcessLocal::new();

/// The most threads that one copy uses, the calling thread included.
///
/// Until [`set_num_threads`] is called, this is `DLBRIDGE_NUM_THREADS` if that is a positive
/// number, and otherwise the number of usable processors, up to 16.
pub fn num_threads() -> usize {
    if THREADS.load(Ordering::Relaxed) == 0 {
        let chosen = std::env::var("DLBRIDGE_NUM_THREADS").ok().and_then(|text| text.parse().ok());
        let processors =
            || std::thread::available_parallelism().map_or(1, |n| n.get().min(DEFAULT_LIMIT));
        let threads = chosen.map_or_else(processors, NonZeroUsize::get).min(LIMIT);
        let _ = THREADS.compare_exchange(0, threads, Ordering::Relaxed, Ordering::Relaxed);
    }
    THREADS.load(Ordering::Relaxed)
}

/// Sets [`num_threads`] for the whole process, up to 1024. With 1, no thread is ever started.
pub fn set_num_threads(threads: NonZeroUsize) {
    THREADS.store(threads.get().min(LIMIT), Ordering::Relaxed);
}

/// The pool of all threads but the caller's, or `None` if the system will not start them.
fn helpers() -> Option<Arc<ThreadPool>> {
    let wanted = num_threads().max(2) - 1;
    let mut pool = HELPERS.get().lock().unwrap_or_else(PoisonError::into_inner);
    if pool.as_ref().is_none_or(|pool| pool.current_num_threads() != wanted) {
        let builder = ThreadPoolBuilder::new().num_threads(wanted);
        *pool = builder.thread_name(|index| format!("dlbridge-{index}")).build().ok().map(Arc::new);
    }
    pool.clone()
}

/// Calls `work` on up to `threads` threads, each with its own number. Number 0 always runs, so the
/// calls must share the work out among themselves.
pub(super) fn run_on(threads: usize, work: impl Fn(usize) + Sync) {
    match (threads > 1).then(helpers).flatten() {
        None => work(0),
        Some(pool) => pool.in_place_scope(|scope| {
            let work = &work;
            (1..threads).for_each(|thread| scope.spawn(move |_| work(thread)));
            work(0);
        }),
    }
}
