//! The threads that share large jobs: another library's if it offers them, and otherwise our own.

use std::any::Any;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::copy::simd::FloatMode;
use crate::process_local::ProcessLocal;

/// More threads than this seldom get more out of the memory bus.
const DEFAULT_LIMIT: usize = 16;
/// A mistyped setting must not exhaust the system's threads.
const LIMIT: usize = 1024;
/// Waking a thread is worth it only for this many bytes read and written.
pub(super) const BYTES_PER_THREAD: usize = 1 << 20;
/// Another library's threads spin between jobs, so using one is worth it for less traffic.
const BYTES_PER_FOREIGN_THREAD: usize = 512 << 10;
/// The bytes that a thread takes at a time. Small enough to even out a late or slow thread.
const BYTES_PER_TASK: usize = 1 << 20;
/// However small the job, a thread gets this many tasks, so that the others can take some over.
pub(super) const TASKS_PER_THREAD: usize = 4;

/// Called once on each of some threads, with that thread's number. It does not unwind.
pub(crate) type Work<'a> = &'a (dyn Fn(usize) + Sync);

/// The thread pool of a library in the same process. Its idle threads spin on the cores that ours
/// would need, so sharing it is faster than running beside it.
///
/// # Safety
/// [`run`](Self::run) must pass each number below `threads` at most once, and return only when every
/// call has.
pub(crate) unsafe trait ForeignPool: Sync {
    /// How many threads the library would use on this thread.
    fn threads(&self) -> usize;
    /// How to set that number, if it is the one for the whole process and so stands for ours.
    fn setter(&self) -> Option<fn(NonZeroUsize)> {
        None
    }
    /// Whether [`run`](Self::run) may be called now, on this thread.
    fn is_usable(&self) -> bool;
    fn run(&self, threads: usize, work: Work<'_>);
}

/// The number of threads that the user chose, or 0.
static CHOSEN: AtomicUsize = AtomicUsize::new(0);
static FOREIGN: OnceLock<&dyn ForeignPool> = OnceLock::new();
/// Whether the foreign threads have been seen in another float mode than their caller's.
static FOREIGN_ROUNDS_OTHERWISE: AtomicBool = AtomicBool::new(false);
static HELPERS: ProcessLocal<Mutex<Option<Helpers>>> = ProcessLocal::new();

/// Our own threads, and the mode that they have inherited from the one that started them.
type Helpers = (Arc<ThreadPool>, FloatMode);

/// Lets large jobs run on `pool` from now on, and follow its number of threads.
#[cfg(feature = "python")]
pub(crate) fn offer_pool(pool: &'static dyn ForeignPool) {
    if FOREIGN.set(pool).is_ok()
        && let Some((set, chosen)) = pool.setter().zip(NonZeroUsize::new(CHOSEN.load(Relaxed)))
    {
        set(chosen);
    }
}

/// The foreign pool, if a large job on this thread is to use it.
pub(crate) fn usable_pool() -> Option<&'static dyn ForeignPool> {
    let most = num_threads();
    (FOREIGN.get().copied())
        .filter(|_| most > 1 && !FOREIGN_ROUNDS_OTHERWISE.load(Relaxed))
        .filter(|foreign| foreign.threads() == most && foreign.is_usable())
}

/// The most threads that one copy uses, the calling thread included.
///
/// Until [`set_num_threads`] is called, this is `DLBRIDGE_NUM_THREADS` if that is a positive
/// number. Otherwise it is torch's number in a Python program that uses torch, and elsewhere the
/// number of usable processors, up to 16. A Python extension shares this setting with the `dlbridge`
/// package, from the first tensor that it takes or gives.
///
/// ```
/// assert!((1..=1024).contains(&dlbridge::num_threads()));
/// ```
pub fn num_threads() -> usize {
    // Not a `OnceLock`, which a child would wait on for good if it was forked at the wrong moment.
    static PROCESSORS: AtomicUsize = AtomicUsize::new(0);
    static NAMED: AtomicUsize = AtomicUsize::new(0);
    if PROCESSORS.load(Acquire) == 0 {
        let named = std::env::var("DLBRIDGE_NUM_THREADS").ok().and_then(|text| text.parse().ok());
        NAMED.store(named.unwrap_or(0), Relaxed);
        let processors = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        PROCESSORS.store(processors.min(DEFAULT_LIMIT), Release);
    }
    match (FOREIGN.get(), CHOSEN.load(Relaxed), NAMED.load(Relaxed)) {
        (Some(foreign), ..) if foreign.setter().is_some() => foreign.threads(),
        (_, threads @ 1.., _) | (_, _, threads @ 1..) => threads,
        (Some(foreign), ..) => foreign.threads(),
        (None, ..) => PROCESSORS.load(Relaxed),
    }
    .clamp(1, LIMIT)
}

/// Sets [`num_threads`] for the whole process, up to 1024. With 1, no thread is ever started.
///
/// ```
/// dlbridge::set_num_threads(std::num::NonZeroUsize::MIN);
/// assert_eq!(dlbridge::num_threads(), 1);
/// ```
pub fn set_num_threads(threads: NonZeroUsize) {
    match FOREIGN.get().and_then(|foreign| foreign.setter()) {
        Some(set) => set(threads),
        None => CHOSEN.store(threads.get(), Relaxed),
    }
}

/// The threads for one job.
#[derive(Clone, Copy)]
pub(in crate::copy) struct Team {
    pub threads: usize,
    tasks: usize,
    foreign: Option<&'static dyn ForeignPool>,
}

impl Team {
    pub(in crate::copy) const ALONE: Self = Self { threads: 1, tasks: 1, foreign: None };

    /// For a job that reads and writes this many bytes.
    #[inline]
    pub(in crate::copy) fn for_traffic(traffic: usize) -> Self {
        if traffic < 2 * BYTES_PER_FOREIGN_THREAD { Self::ALONE } else { Self::recruit(traffic) }
    }

    fn recruit(traffic: usize) -> Self {
        let (most, foreign) = (num_threads(), usable_pool());
        let least_share =
            if foreign.is_some() { BYTES_PER_FOREIGN_THREAD } else { BYTES_PER_THREAD };
        match most.min(traffic / least_share) {
            0 | 1 => Self::ALONE,
            threads => {
                let tasks = (traffic / BYTES_PER_TASK).max(TASKS_PER_THREAD * threads);
                Self { threads, tasks, foreign }
            }
        }
    }

    /// Shares `0..len` out in ranges of `least` or more, but for the last. `work` is called with a
    /// thread's number and the ranges that it gets.
    #[inline(always)]
    pub(in crate::copy) fn share(
        self,
        len: usize,
        least: usize,
        work: impl Fn(usize, &mut dyn Iterator<Item = Range<usize>>) + Sync,
    ) {
        if self.threads == 1 {
            return work(0, &mut std::iter::once(0..len));
        }
        self.share_among_several(len, len.div_ceil(self.tasks).max(least).max(1), &work);
    }

    fn share_among_several(
        self,
        len: usize,
        step: usize,
        work: &(impl Fn(usize, &mut dyn Iterator<Item = Range<usize>>) + Sync),
    ) {
        #[repr(align(128))]
        struct Stretch {
            next: AtomicUsize,
            end: usize,
        }
        // Each thread starts on a stretch of its own, which its cache may still hold, and then helps
        // with the others'.
        let tasks = len.div_ceil(step);
        let threads = self.threads.min(tasks);
        let stretch = |thread| Stretch {
            next: AtomicUsize::new(tasks * thread / threads),
            end: tasks * (thread + 1) / threads,
        };
        let stretches: Vec<_> = (0..threads).map(stretch).collect();
        let (panic, mode) = (Mutex::new(None::<Box<dyn Any + Send>>), FloatMode::current());
        let has_any_sat_out = AtomicBool::new(false);
        let join_in = |thread: usize| {
            // A thread keeps the mode that it was started in, such as flushing to zero.
            if FloatMode::current() != mode {
                return has_any_sat_out.store(true, Relaxed);
            }
            let (others, own) = stretches.split_at(thread);
            let mut ranges = own.iter().chain(others).flat_map(|Stretch { next, end }| {
                std::iter::from_fn(|| Some(next.fetch_add(1, Relaxed)).filter(|task| task < end))
                    .map(|task| task * step..len.min((task + 1) * step))
            });
            if let Err(payload) = catch_unwind(AssertUnwindSafe(|| work(thread, &mut ranges))) {
                *panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
            }
        };
        match self.foreign {
            Some(foreign) => {
                foreign.run(threads, &join_in);
                // The caller need not have been among the foreign threads, so tasks may be left.
                if has_any_sat_out.load(Relaxed) {
                    FOREIGN_ROUNDS_OTHERWISE.store(true, Relaxed);
                    if stretches.iter().any(|Stretch { next, end }| next.load(Relaxed) < *end) {
                        join_in(0);
                    }
                }
            }
            None => run_with_helpers(helpers(mode).as_deref(), threads, &join_in),
        }
        if let Some(payload) = panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(payload);
        }
    }
}

/// Whether a job that reads and writes this many bytes is too small to share.
#[cfg(feature = "extension")]
pub(crate) fn is_for_one_thread(traffic: usize) -> bool {
    Team::for_traffic(traffic).threads == 1
}

/// `work` of each of many such jobs, which have this much traffic in all.
#[cfg(feature = "extension")]
pub(crate) fn on_each<J: Sync, R: Send + Sync>(
    jobs: &[J],
    traffic: usize,
    work: impl Fn(&J) -> R + Sync,
) -> crate::Result<Vec<R>> {
    let mut results = crate::storage::try_with_capacity(jobs.len())?;
    results.resize_with(jobs.len(), OnceLock::new);
    Team::for_traffic(traffic).share(jobs.len(), 1, |_, ranges| {
        ranges.flatten().for_each(|at| _ = results[at].set(work(&jobs[at])));
    });
    Ok(results
        .into_iter()
        .map(|result| result.into_inner().expect("each job is in one range"))
        .collect())
}

/// The pool of all threads but the caller's, or `None` if the system will not start them.
fn helpers(mode: FloatMode) -> Option<Arc<ThreadPool>> {
    let wanted = num_threads().max(2) - 1;
    let mut helpers = HELPERS.get().lock().unwrap_or_else(PoisonError::into_inner);
    if helpers
        .as_ref()
        .is_none_or(|(pool, theirs)| (pool.current_num_threads(), *theirs) != (wanted, mode))
    {
        let builder = ThreadPoolBuilder::new().num_threads(wanted);
        let pool = builder.thread_name(|index| format!("dlbridge-{index}")).build();
        *helpers = pool.ok().map(|pool| (Arc::new(pool), mode));
    }
    helpers.as_ref().map(|(pool, _)| pool.clone())
}

/// Runs `work` as number 0, and on those helpers that start before that is done. A busy machine can
/// keep one from starting for longer than the whole job takes.
fn run_with_helpers(pool: Option<&ThreadPool>, threads: usize, work: Work<'_>) {
    // SAFETY: helpers use `work` only under the read lock, and it is taken away under the write lock
    // before this returns. Nothing unwinds in between.
    let offer = unsafe { std::mem::transmute::<Work<'_>, Work<'static>>(work) };
    let offer = Arc::new(RwLock::new(Some(offer)));
    for (pool, thread) in pool.into_iter().cycle().zip(1..threads) {
        let offer = offer.clone();
        pool.spawn(move || {
            if let Ok(Some(work)) = offer.try_read().as_deref() {
                work(thread);
            }
        });
    }
    work(0);
    *offer.write().unwrap_or_else(PoisonError::into_inner) = None;
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_helper_that_has_not_started_is_not_waited_for() {
        let pool = ThreadPoolBuilder::new().num_threads(1).build().unwrap();
        let ((release, released), (finish, finished)) = (mpsc::channel(), mpsc::channel());
        pool.spawn(move || released.recv().unwrap());
        let calls = Mutex::new(Vec::new());
        run_with_helpers(Some(&pool), 2, &|thread| calls.lock().unwrap().push(thread));

        pool.spawn(move || finish.send(()).unwrap());
        release.send(()).unwrap();
        finished.recv().unwrap();
        assert_eq!(*calls.lock().unwrap(), [0]);
    }

    #[test]
    fn every_position_is_given_out_once() {
        for (threads, len, least) in [(2, 1, 1), (3, 1000, 7), (7, 5, 1), (4, 64, 100), (2, 0, 1)] {
            let seen = Mutex::new(Vec::new());
            Team { threads, tasks: 13, foreign: None }.share(len, least, |thread, ranges| {
                assert!(thread < threads);
                ranges.for_each(|range| seen.lock().unwrap().extend(range));
            });
            let mut seen = seen.into_inner().unwrap();
            seen.sort_unstable();
            assert!(seen.into_iter().eq(0..len));
        }
    }

    #[test]
    #[should_panic = "in a task"]
    fn a_panic_reaches_the_caller() {
        Team { threads: 3, tasks: 9, foreign: None }.share(9, 1, |_, ranges| {
            ranges.for_each(|range| assert_ne!(range.start, 8, "in a task"));
        });
    }
}
