//! Running a planned copy on the processor.
//!
//! The copy is cut into tiles that fit in the cache. For each, a *gather* kernel brings source
//! elements into destination order, the cast converts them, and a *store* writes them out. Stages
//! with nothing to do are skipped.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod bits;
mod job;
mod line;
mod moves;
mod output;
mod store;
#[cfg(test)]
mod tests;
mod threads;
mod tiling;
mod transpose;
mod worker;

use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};

use job::Job;
use store::CACHE_LINE;
pub use threads::{num_threads, set_num_threads};
use tiling::Tiling;
use worker::Worker;

use super::Region;
use super::cast::Cast;
use super::plan::Plan;
use super::simd::Simd;
use crate::Result;
use crate::storage::{Contents, Heap};

/// The bytes read and written from which a thread pays for waking it.
const BYTES_PER_THREAD: usize = 1 << 20;
/// The bytes that a thread takes at a time. Small enough to even out a late or slow thread.
const BYTES_PER_TASK: usize = 1 << 20;
/// Planning a copy takes about as long as moving this many bytes.
const BYTES_PER_CALL: usize = 4 << 10;
/// However small the copy, a thread gets this many tasks, so that the others can take some over.
const TASKS_PER_THREAD: usize = 4;

/// # Safety
/// As for [`transfer`](super::transfer), and the host must be able to reach both regions.
pub(super) unsafe fn copy(dst: Region<'_>, src: Region<'_>, simd: Simd) -> Result<()> {
    // SAFETY: passed on to the caller.
    unsafe { copy_tuned(dst, src, simd, simd.has_slow_streaming_stores()) }
}

/// Makes many copies, each a destination and a source. Those that are too small to share out are
/// shared out among the threads whole.
///
/// # Safety
/// As for [`copy`] of each. The destinations have one data type, and overlap nothing else.
pub(super) unsafe fn copy_each(copies: &[(Region<'_>, Region<'_>)], simd: Simd) -> Result<()> {
    let traffic = |(dst, src): &(Region<'_>, Region<'_>)| {
        dst.layout.len().saturating_mul(dst.dtype().size() + src.dtype().size())
    };
    // Two packed destinations can meet inside a byte.
    let is_small = |copy: &&(Region<'_>, Region<'_>)| {
        traffic(copy) < 2 * BYTES_PER_THREAD && !copy.0.dtype().is_packed()
    };
    let (small, large): (Vec<&(Region<'_>, Region<'_>)>, Vec<_>) =
        copies.iter().partition(is_small);
    let total =
        small.iter().map(|copy| traffic(copy) + BYTES_PER_CALL).fold(0, usize::saturating_add);
    let threads = (total / BYTES_PER_THREAD).clamp(1, num_threads());
    let copies_per_task =
        small.len().div_ceil((total / BYTES_PER_TASK).max(TASKS_PER_THREAD * threads));
    let (tasks, failure) = (Mutex::new(small.chunks(copies_per_task.max(1))), OnceLock::new());
    // SAFETY: the caller vouches for each copy, and each is made once.
    let run = |&(dst, src): &(Region<'_>, Region<'_>)| unsafe { copy(dst, src, simd) };
    threads::run_on(threads, |_| {
        while let Some(task) = tasks.lock().ok().and_then(|mut tasks| tasks.next()) {
            if let Err(error) = task.iter().copied().try_for_each(run) {
                let _ = failure.set(error);
            }
        }
    });
    failure.into_inner().map_or_else(|| large.into_iter().try_for_each(run), Err)
}

/// [`copy`], for either kind of processor. Both choices are correct on any.
///
/// # Safety
/// As for that function.
#[inline(always)]
unsafe fn copy_tuned(
    dst: Region<'_>,
    src: Region<'_>,
    simd: Simd,
    streams_slowly: bool,
) -> Result<()> {
    if dst.layout.is_empty() {
        return Ok(());
    }
    let mut plan = Plan::new(dst, src);
    let cast = Cast::new(plan.src.item, plan.dst.item, src.encoding, simd);
    let (from, to) = (src.tensor.data_ptr(), dst.tensor.data_ptr());
    let traffic = plan.traffic();

    let is_one_run =
        plan.axes.len() == 1 && plan.has_runs() && !plan.src.packed && !plan.dst.packed;
    if is_one_run && traffic < 2 * BYTES_PER_THREAD {
        // SAFETY: the plan is one run of items on each side.
        unsafe {
            let (from, to) = (from.offset(plan.src.offset), to.offset(plan.dst.offset));
            match cast {
                Some(cast) => cast.run(from, to, plan.items()),
                None => from.copy_to_nonoverlapping(to, plan.bytes_written()),
            }
        }
        return Ok(());
    }

    let tiling = Tiling::new(&mut plan, simd);
    let job = Job::new((from, to), &plan, &tiling, cast.as_ref(), simd, streams_slowly);

    let tiles = job.tile_count();
    let threads = match traffic / BYTES_PER_THREAD {
        wanted @ 2.. if tiling.has_independent_tiles => wanted.min(num_threads()).min(tiles),
        _ => 1,
    };
    let tasks =
        if threads == 1 { 1 } else { (traffic / BYTES_PER_TASK).max(TASKS_PER_THREAD * threads) };
    let tiles_per_task = tiles.div_ceil(tasks).max(job.least_tiles_per_task(threads));

    // All scratch memory is had before anything is written.
    let scratch_bytes = job.scratch_bytes();
    let (_heap, scratch) =
        Heap::allocate(threads * scratch_bytes, CACHE_LINE, Contents::Uninitialized)?;
    let scratch = AtomicPtr::new(scratch);
    let next_tile = AtomicUsize::new(0);
    threads::run_on(threads, |thread| {
        // SAFETY: each thread has its own part of the scratch memory, and each tile is claimed once.
        unsafe {
            let scratch = job.scratch(scratch.load(Ordering::Relaxed).add(thread * scratch_bytes));
            let mut worker = Worker::new(&job, scratch);
            loop {
                let first = next_tile.fetch_add(tiles_per_task, Ordering::Relaxed);
                if first >= tiles {
                    break;
                }
                worker.run(first..tiles.min(first + tiles_per_task));
            }
        }
    });
    Ok(())
}
