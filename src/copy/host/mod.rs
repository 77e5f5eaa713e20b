//! Running a planned copy on the processor.
//!
//! Plain loops over [`rows`] serve most that are small or in order. Any other is cut into tiles that
//! fit in the cache. For each, a *gather* kernel brings source elements into destination order, the
//! cast converts them, and a *store* writes them out. Stages with nothing to do are skipped.

mod bits;
mod grid;
mod job;
mod line;
mod moves;
mod output;
mod rows;
mod shift;
mod store;
#[cfg(test)]
mod tests;
mod threads;
mod tiling;
mod transpose;
mod worker;

use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

use grid::Grid;
use job::Job;
pub(super) use shift::try_shift;
use threads::BYTES_PER_THREAD;
pub(super) use threads::Team;
#[cfg(feature = "python")]
pub(crate) use threads::{ForeignPool, Work, offer_pool};
#[cfg(feature = "extension")]
pub(crate) use threads::{is_for_one_thread, on_each, usable_pool};
pub use threads::{num_threads, set_num_threads};
use tiling::Tiling;
use worker::Worker;

use super::Region;
use super::cast::Cast;
use super::plan::{Axis, Plan, fuse};
use super::simd::{CACHE_LINE, Simd, Tuning};
use crate::storage::{Alignment, Contents, Heap};
use crate::{Layout, MAX_RANK, Result};

/// Planning a copy takes about as long as moving this many bytes.
const BYTES_PER_CALL: usize = 2 << 10;

/// Makes a copy, on as many threads as it is worth.
///
/// # Safety
/// As for [`transfer`](super::transfer), and the host must be able to reach both regions.
#[inline]
pub(super) unsafe fn copy(dst: &Region<'_>, src: &Region<'_>, simd: Simd) -> Result<()> {
    // SAFETY: the caller may write `dst` and read `src`, which lie apart.
    unsafe { copy_with(Team::for_traffic, dst, src, simd) }
}

/// Makes `count` copies, whose destinations and sources `copy_at` gives. Those that are too small to
/// share out are shared out among the threads whole. All together read and write `traffic` bytes.
///
/// # Safety
/// As for [`copy`] of each. The destinations have one data type, and overlap nothing else.
pub(super) unsafe fn copy_each<'a>(
    count: usize,
    traffic: usize,
    copy_at: impl Fn(usize) -> (Region<'a>, Region<'a>) + Sync,
    simd: Simd,
) -> Result<()> {
    // Two packed destinations can meet inside a byte.
    let is_small = |(dst, src): &(Region<'_>, Region<'_>)| {
        dst.layout.len().saturating_mul(dst.dtype().size() + src.dtype().size())
            < 2 * BYTES_PER_THREAD
            && !dst.dtype().is_packed()
    };
    let (failure, large) = (OnceLock::new(), Mutex::new(Vec::new()));
    let team = Team::for_traffic(traffic.saturating_add(count * BYTES_PER_CALL));
    team.share(count, 1, |_, ranges| {
        for at in ranges.flatten() {
            let copy = copy_at(at);
            if team.threads > 1 && !is_small(&copy) {
                large.lock().unwrap_or_else(PoisonError::into_inner).push(at);
            // SAFETY: each destination may be written and overlaps nothing else, and is given out once.
            } else if let Err(error) = unsafe { copy_with(|_| Team::ALONE, &copy.0, &copy.1, simd) }
            {
                let _ = failure.set(error);
            }
        }
    });
    failure.into_inner().map_or(Ok(()), Err)?;
    let large = large.into_inner().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: each destination may be written, and overlaps nothing else.
    large.into_iter().map(copy_at).try_for_each(|(dst, src)| unsafe { copy(&dst, &src, simd) })
}

/// [`copy`], on the team that is given for the bytes that it reads and writes.
///
/// # Safety
/// As for that function.
pub(super) unsafe fn copy_with(
    team_for: fn(usize) -> Team,
    dst: &Region<'_>,
    src: &Region<'_>,
    simd: Simd,
) -> Result<()> {
    let len = dst.layout.len();
    if len == 0 {
        return Ok(());
    }
    let (from, to) = (src.dtype(), dst.dtype());
    let (cast, lanes) =
        (Cast::new(from.lane(), to.lane(), src.encoding, simd), usize::from(to.lanes()));
    let (src_size, dst_size) = (from.size(), to.size());
    let traffic = len.saturating_mul(src_size + dst_size);
    if from.has_whole_lanes() && to.has_whole_lanes() {
        if let Some(grid) =
            tiny_grid(dst, src, len, dst_size).filter(|_| traffic < BYTES_PER_THREAD)
        {
            // SAFETY: the grid has the regions' elements.
            unsafe {
                match &cast {
                    Some(cast) => grid.cast(src.first(), dst.first(), lanes, cast, simd),
                    None => grid.copy(src.first(), dst.first(), dst_size, simd),
                }
            }
            return Ok(());
        }
        if dst_size <= CACHE_LINE && src.layout.moving_axes().all(|(_, stride)| stride == 0) {
            let mut element = [0; CACHE_LINE];
            // SAFETY: the source has an element, the array holds one, and the caller may write `dst`.
            unsafe {
                match &cast {
                    Some(cast) => cast.run(src.first(), element.as_mut_ptr(), lanes),
                    None => src.first().copy_to_nonoverlapping(element.as_mut_ptr(), dst_size),
                }
                fill(team_for, dst, &element[..dst_size], simd);
            }
            return Ok(());
        }
    }
    let (mut plan, team) = (Plan::blank(), team_for(traffic));
    plan.set(*dst, *src);
    let data = (src.tensor.data_ptr().cast_const(), dst.tensor.data_ptr());
    // SAFETY: the plan is of the caller's regions.
    unsafe {
        if rows::suits(&plan, simd) {
            rows::copy(team, data, &plan, cast.as_ref(), simd);
            return Ok(());
        }
        copy_in_tiles(team, data, &mut plan, cast.as_ref(), simd, simd.tuning())
    }
}

/// The regions' own axes, if they have so few elements that a plan would take longer than the copy.
#[inline(always)]
fn tiny_grid(dst: &Region<'_>, src: &Region<'_>, len: usize, dst_size: usize) -> Option<Grid> {
    let (rank, src_size) = (dst.layout.rank(), src.tensor.dtype().size());
    let axis = |from_end: usize| {
        rank.checked_sub(from_end).filter(|&at| dst.layout.shape[at] > 1).map_or(Axis::ONCE, |at| {
            Axis {
                extent: dst.layout.shape[at],
                src: src.layout.strides[at] * src_size as isize,
                dst: dst.layout.strides[at] * dst_size as isize,
            }
        })
    };
    let grid = Grid { columns: axis(1), rows: axis(2) };
    let is_in_order =
        grid.columns.dst == dst_size as isize && grid.columns.extent >= grid.rows.extent;
    let most = if is_in_order { rows::FEW_ELEMENTS } else { rows::FEW_ELEMENTS / 8 };
    (len <= most && grid.columns.extent * grid.rows.extent == len).then_some(grid)
}

/// Writes `element` to every element of `dst`.
///
/// # Safety
/// The caller must have the right to write `dst`, which is on the host and not packed, and whose
/// elements are as long as `element`.
pub(super) unsafe fn fill(
    team_for: fn(usize) -> Team,
    dst: &Region<'_>,
    element: &[u8],
    simd: Simd,
) {
    let (len, size) = (dst.layout.len(), element.len());
    if len == 0 {
        return;
    }
    let layout = Layout { strides: &[0; MAX_RANK][..dst.layout.rank()], ..dst.layout };
    let src = Region { layout, offset: 0, ..*dst };
    // SAFETY: every element of the source is `element`, and the caller may write `dst`.
    unsafe {
        if let Some(grid) = tiny_grid(dst, &src, len, size) {
            return grid.copy(element.as_ptr(), dst.first(), size, simd);
        }
        let mut plan = Plan::blank();
        plan.set_verbatim(*dst, src);
        // Equal bytes, as of zero, become a `memset`, which need not read the lines that it writes.
        if size > 1
            && element.iter().all(|&byte| byte == element[0])
            && plan
                .axes
                .get(1)
                .is_some_and(|inner| inner.dst == size as isize && inner.extent >= CACHE_LINE)
        {
            plan.axes[0].src = 0;
            fuse(&mut plan.axes);
        }
        let data = (element.as_ptr(), dst.tensor.data_ptr());
        rows::copy(team_for(len.saturating_mul(size)), data, &plan, None, simd);
    }
}

/// # Safety
/// As for [`copy`], of the regions that were planned and whose tensors start at `data`.
#[inline(never)]
unsafe fn copy_in_tiles(
    team: Team,
    data: (*const u8, *mut u8),
    plan: &mut Plan,
    cast: Option<&Cast>,
    simd: Simd,
    tuning: Tuning,
) -> Result<()> {
    let tiling = Tiling::new(plan, team.threads, simd, tuning);
    let job = Job::new(data, plan, &tiling, cast, simd, tuning);
    let team = if tiling.has_independent_tiles { team } else { Team::ALONE };

    // All scratch memory is had before anything is written.
    let scratch_bytes = job.scratch_bytes();
    let threads = team.threads.min(job.tile_count());
    let (_heap, scratch) =
        Heap::allocate(threads * scratch_bytes, Alignment::CACHE_LINE, Contents::Uninitialized)?;
    let scratch = AtomicPtr::new(scratch);
    team.share(job.tile_count(), job.least_tiles_per_task(threads), |thread, ranges| {
        // SAFETY: each thread has its own part of the scratch memory, as no more of them start than
        // there are tiles. Each tile is given out once.
        unsafe {
            let scratch = job.scratch(scratch.load(Ordering::Relaxed).add(thread * scratch_bytes));
            let mut worker = Worker::new(&job, scratch);
            ranges.for_each(|tiles| worker.run(tiles));
        }
    });
    Ok(())
}
