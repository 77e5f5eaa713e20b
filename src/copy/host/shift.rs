//! Moving a region onto itself, a little further along, with no temporary.

use super::moves::with_known_size;
use crate::copy::Region;
use crate::copy::cast::make_bools_valid;
use crate::copy::plan::{Axis, Cursor, Plan, positions};
use crate::dtype::Lane;
use crate::tensor::intersect;

/// Makes the copy if `dst` is `src` at another address, and its elements can be walked by address.
///
/// # Safety
/// The caller must have the right to write `dst`. Both regions must be on the host, ready, and of one
/// non-empty shape.
pub(in crate::copy) unsafe fn try_shift(dst: Region<'_>, src: Region<'_>) -> bool {
    let (dtype, ours, theirs) = (dst.dtype(), dst.addresses(), src.addresses());
    // Ranges that do not meet can still overlap in pages that are mapped twice, where addresses say
    // nothing of the order.
    let is_shift = intersect(&ours, &theirs)
        && (src.dtype(), src.encoding) == (dtype, dst.encoding)
        && !dtype.is_packed()
        && src.layout.moving_axes().eq(dst.layout.moving_axes());
    if !is_shift {
        return false;
    }
    let (mut plan, is_bool) = (Plan::blank(), dtype.lane() == Lane::Bool);
    plan.set_verbatim(dst, src);
    let run = if plan.has_runs() { plan.axes.remove(0).extent } else { 1 };
    let mut covered = run as isize;
    for axis in &plan.axes {
        if axis.dst < covered {
            return false;
        }
        covered += axis.dst * (axis.extent as isize - 1);
    }
    // Like `memmove`, start at the end towards which the elements move.
    if ours.start > theirs.start {
        for position in 0..plan.axes.len() {
            plan.axes[position] = plan.reverse(plan.axes[position]);
        }
    }
    let (&inner, outer) = plan.axes.split_first().unwrap_or((&Axis::ONCE, &[]));
    let from = src.tensor.data_ptr().wrapping_offset(plan.src.offset);
    let to = dst.tensor.data_ptr().wrapping_offset(plan.dst.offset);
    let mut row = Cursor::new(outer, 0);
    for _ in 0..positions(outer) {
        let start = row.offsets.dst;
        let offsets = (0..inner.extent as isize).map(|at| start + at * inner.dst);
        // SAFETY: these runs are the regions'. Any that a move overwrites has been moved already.
        unsafe {
            with_known_size!(run => for offset in offsets.clone() {
                from.offset(offset).copy_to(to.offset(offset), run);
            });
            if is_bool {
                with_known_size!(run => for offset in offsets.clone() {
                    make_bools_valid(std::slice::from_raw_parts_mut(to.offset(offset), run));
                }; 1);
            }
        }
        row.advance();
    }
    true
}
