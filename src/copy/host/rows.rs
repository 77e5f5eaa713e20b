//! Copies that plain loops serve best: small ones, and those that read and write in order within
//! the cache's reach.

use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use super::grid::Grid;
use super::threads::{TASKS_PER_THREAD, Team};
use crate::copy::cast::Cast;
use crate::copy::plan::{Axis, Cursor, Plan, positions};
use crate::copy::simd::{CACHE_LINE, Simd};
use crate::layout::PerAxis;

/// Up to this many elements, any order of moving them is quicker than choosing tiles.
pub(super) const FEW_ELEMENTS: usize = 512;
/// The bytes read and written that stay in the first-level cache, in whatever order.
const NEAR_BYTES: usize = 48 << 10;
/// Starting a row is worth it only for this many columns. Fewer are channels, which shuffles do better.
const LEAST_COLUMNS: usize = 16;
/// Shuffles also gather elements of one or two bytes that are up to this far apart.
const MOST_SHUFFLED_STEP: usize = 8;

/// The items of one element, which lie together on both sides, and the axes around it.
#[inline(always)]
fn split<'a>(plan: &Plan, axes: &'a [Axis]) -> (usize, Grid, &'a [Axis]) {
    let (items, axes) = if plan.has_runs() { (axes[0].extent, &axes[1..]) } else { (1, axes) };
    let axis = |at: usize| axes.get(at).copied().unwrap_or(Axis::ONCE);
    (items, Grid { columns: axis(0), rows: axis(1) }, axes.get(2..).unwrap_or_default())
}

#[inline]
pub(super) fn suits(plan: &Plan, simd: Simd) -> bool {
    let (items, Grid { columns, rows }, outer) = split(plan, &plan.axes);
    let (size, elements) =
        (items * plan.src.item.size(), columns.extent * rows.extent * positions(outer));
    let is_closer = |axis: &Axis| (1..columns.src.abs()).contains(&axis.src.abs());
    // What a broadcast repeats is read from the cache.
    let distinct: usize = plan.axes.iter().filter(|it| it.src != 0).map(|it| it.extent).product();
    match plan.bytes_written().saturating_add(distinct.saturating_mul(plan.src.item.size())) {
        _ if plan.src.packed || plan.dst.packed => false,
        // Each row is a fill.
        _ if columns.src == 0 && columns.extent >= LEAST_COLUMNS && size.is_power_of_two() => true,
        traffic @ NEAR_BYTES.. if traffic >= simd.tuning().far_bytes => false,
        _ if elements <= FEW_ELEMENTS || size >= CACHE_LINE => true,
        _ if columns.extent < LEAST_COLUMNS || !size.is_power_of_two() => false,
        ..NEAR_BYTES => true,
        _ if is_closer(&rows) || outer.iter().any(is_closer) => false,
        _ => {
            size > 2
                || columns.src.unsigned_abs() > MOST_SHUFFLED_STEP
                || Grid::has_vector_loop(size, columns.src)
        }
    }
}

/// # Safety
/// The plan must have no packed side. Its items must be readable from `from` and writable from `to`,
/// without overlap.
#[inline]
pub(super) unsafe fn copy(
    team: Team,
    (from, to): (*const u8, *mut u8),
    plan: &Plan,
    cast: Option<&Cast>,
    simd: Simd,
) {
    let (from, to) = (from.wrapping_offset(plan.src.offset), to.wrapping_offset(plan.dst.offset));
    if team.threads == 1 {
        // SAFETY: the plan's source can be read, and its destination written.
        return unsafe { copy_part((from, to), plan, &plan.axes, cast, simd) };
    }
    // The outermost axis that has enough to share out, or else the longest.
    let enough = |&at: &usize| plan.axes[at].extent.min(TASKS_PER_THREAD * team.threads);
    let cut = (0..plan.axes.len()).max_by_key(enough).expect("a plan has an axis");
    let (from, to, axis) = (AtomicPtr::new(from.cast_mut()), AtomicPtr::new(to), plan.axes[cut]);
    team.share(axis.extent, 1, |_, ranges| {
        let mut axes: PerAxis<_> = plan.axes.iter().copied().collect();
        for range in ranges {
            axes[cut].extent = range.len();
            let first = range.start as isize;
            // SAFETY: these are some of the caller's items, and each range is given out once.
            unsafe {
                let (from, to) = (
                    from.load(Relaxed).offset(first * axis.src),
                    to.load(Relaxed).offset(first * axis.dst),
                );
                copy_part((from, to), plan, &axes, cast, simd);
            }
        }
    });
}

/// `axes` are the plan's, some perhaps shorter.
///
/// # Safety
/// As for [`copy`], of the items that `axes` reach from these two addresses.
unsafe fn copy_part(
    (from, to): (*const u8, *mut u8),
    plan: &Plan,
    axes: &[Axis],
    cast: Option<&Cast>,
    simd: Simd,
) {
    let (items, grid, outer) = split(plan, axes);
    let mut place = Cursor::new(outer, 0);
    for _ in 0..positions(outer) {
        // SAFETY: the grid at each place is the caller's.
        unsafe {
            let (from, to) = (from.offset(place.offsets.src), to.offset(place.offsets.dst));
            match cast {
                Some(cast) => grid.cast(from, to, items, cast, simd),
                None => grid.copy(from, to, items * plan.src.item.size(), simd),
            }
        }
        place.advance();
    }
}
