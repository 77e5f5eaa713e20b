//! Reducing a copy to its fewest, best-ordered axes. This is arithmetic only, and the same on
//! every device.

use super::Region;
use crate::dtype::Lane;
use crate::layout::PerAxis;

/// One loop of a copy. Steps are in each side's address units.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Axis {
    pub extent: usize,
    pub src: isize,
    pub dst: isize,
}

impl Axis {
    pub(super) const ONCE: Self = Self { extent: 1, src: 0, dst: 0 };

    /// Whether `outer` carries on in the source where this axis ends.
    pub(super) fn src_continues_in(self, outer: Self) -> bool {
        self.src.checked_mul(self.extent as isize) == Some(outer.src)
    }

    pub(super) fn dst_continues_in(self, outer: Self) -> bool {
        self.dst.checked_mul(self.extent as isize) == Some(outer.dst)
    }
}

/// A distance on each side of a copy.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Offsets {
    pub src: isize,
    pub dst: isize,
}

/// A position on several axes, innermost first, with its offsets on both sides.
pub(super) struct Cursor<'a> {
    axes: &'a [Axis],
    index: PerAxis<usize>,
    pub offsets: Offsets,
}

impl<'a> Cursor<'a> {
    #[inline(always)]
    pub(super) fn new(axes: &'a [Axis], mut position: usize) -> Self {
        let mut cursor = Self { axes, index: PerAxis::new(), offsets: Offsets::default() };
        for axis in axes {
            let index = if position == 0 { 0 } else { position % axis.extent };
            position = if position == 0 { 0 } else { position / axis.extent };
            cursor.index.push(index);
            cursor.offsets.src += index as isize * axis.src;
            cursor.offsets.dst += index as isize * axis.dst;
        }
        cursor
    }

    /// Moves to the next position, and from the last to the first.
    #[inline]
    pub(super) fn advance(&mut self) {
        for (axis, index) in self.axes.iter().zip(&mut self.index) {
            if *index + 1 < axis.extent {
                *index += 1;
                self.offsets.src += axis.src;
                self.offsets.dst += axis.dst;
                return;
            }
            self.offsets.src -= *index as isize * axis.src;
            self.offsets.dst -= *index as isize * axis.dst;
            *index = 0;
        }
    }
}

/// How many positions `axes` have together.
#[inline]
pub(super) fn positions(axes: &[Axis]) -> usize {
    axes.iter().map(|axis| axis.extent).product()
}

/// Merges the axes, of which there is at least one, that continue each other on both sides.
#[inline]
pub(super) fn fuse(axes: &mut PerAxis<Axis>) {
    let mut last = 0;
    for next in 1..axes.len() {
        let (inner, outer) = (axes[last], axes[next]);
        if inner.extent == 1 {
            axes[last] = outer;
        } else if inner.src_continues_in(outer) && inner.dst_continues_in(outer) {
            axes[last].extent *= outer.extent;
        } else if outer.extent > 1 {
            last += 1;
            axes[last] = outer;
        }
    }
    axes.truncate(last + 1);
}

/// How one side's items are addressed.
#[derive(Debug, Clone, Copy)]
pub(super) struct Side {
    /// The format of one item: a scalar if values are converted, and otherwise usually a byte.
    pub item: Lane,
    /// Whether items are packed, so that addresses count bits instead of bytes.
    pub packed: bool,
    /// From the tensor's data pointer to the first item.
    pub offset: isize,
}

impl Side {
    /// The distance between adjacent items.
    pub(super) fn item_step(self) -> isize {
        (if self.packed { self.item.bits() } else { self.item.size() }) as isize
    }
}

/// A copy as nested loops over items.
#[derive(Debug, Clone)]
pub(super) struct Plan {
    /// Innermost first, by rising and positive destination step. There is at least one.
    pub axes: PerAxis<Axis>,
    pub src: Side,
    pub dst: Side,
}

impl Plan {
    /// Plans a copy between non-empty regions of one shape and with as many lanes.
    pub(super) fn new(dst: Region<'_>, src: Region<'_>) -> Self {
        let mut plan = Self::blank();
        plan.set(dst, src);
        plan
    }

    /// Like [`new`](Self::new), but bools keep their bytes.
    pub(super) fn verbatim(dst: Region<'_>, src: Region<'_>) -> Self {
        let mut plan = Self::blank();
        plan.set_verbatim(dst, src);
        plan
    }

    /// A plan to be [set](Self::set) where it stands, as moving one costs a small copy its time.
    #[inline(always)]
    pub(super) fn blank() -> Self {
        let side = Side { item: Lane::U8, packed: false, offset: 0 };
        Self { axes: PerAxis::new(), src: side, dst: side }
    }

    #[inline(always)]
    pub(super) fn set(&mut self, dst: Region<'_>, src: Region<'_>) {
        // Producers store true as any byte but 0, and some consumers know it only as 1.
        self.set_moving(dst, src, src.dtype().lane() != Lane::Bool);
    }

    #[inline(always)]
    pub(super) fn set_verbatim(&mut self, dst: Region<'_>, src: Region<'_>) {
        self.set_moving(dst, src, true);
    }

    #[inline(always)]
    fn set_moving(&mut self, dst: Region<'_>, src: Region<'_>, keeps_bytes: bool) {
        let moves_bytes = keeps_bytes
            && src.dtype() == dst.dtype()
            && !src.dtype().is_packed()
            && !src.encoding.changes_values();
        let side = |region: Region<'_>| {
            let dtype = region.dtype();
            let item = if moves_bytes { Lane::U8 } else { dtype.lane() };
            let packed = !moves_bytes && !dtype.has_whole_lanes();
            let step = (region.tensor.dtype().bits() / if packed { 1 } else { 8 }) as isize;
            (Side { item, packed, offset: region.offset * step }, step)
        };
        let ((src_side, src_step), (dst_side, dst_step)) = (side(src), side(dst));
        (self.src, self.dst) = (src_side, dst_side);

        // Fewer than 64 axes can have more than one position, so the items' own axis fits.
        let items = if moves_bytes { dst.dtype().size() } else { dst.dtype().lanes().into() };
        self.axes.push(Axis {
            extent: items,
            src: src_side.item_step(),
            dst: dst_side.item_step(),
        });
        for ((extent, from), (_, to)) in
            src.layout.moving_axes().rev().zip(dst.layout.moving_axes().rev())
        {
            let axis = Axis { extent, src: from * src_step, dst: to * dst_step };
            let axis = if to < 0 { self.reverse(axis) } else { axis };
            self.axes.push(axis);
        }
        self.axes.sort_by_key(|axis| axis.dst);
        fuse(&mut self.axes);
        if src.dtype() == dst.dtype() && !src.encoding.changes_values() {
            self.move_packed_items_as_bytes();
        }
    }

    /// `axis` walked from its other end, which becomes the start of the plan.
    pub(super) fn reverse(&mut self, axis: Axis) -> Axis {
        let last = axis.extent as isize - 1;
        self.src.offset += axis.src * last;
        self.dst.offset += axis.dst * last;
        Axis { src: -axis.src, dst: -axis.dst, ..axis }
    }

    /// Runs of packed items that begin and end on byte boundaries need no unpacking.
    fn move_packed_items_as_bytes(&mut self) {
        if !self.src.packed || !self.has_runs() {
            return;
        }
        let run = self.axes[0].extent * self.src.item.bits();
        let steps = self.axes[1..].iter().flat_map(|axis| [axis.src, axis.dst]);
        if steps.chain([run as isize, self.src.offset, self.dst.offset]).any(|bits| bits % 8 != 0) {
            return;
        }
        for axis in &mut self.axes {
            (axis.src, axis.dst) = (axis.src / 8, axis.dst / 8);
        }
        self.axes[0] = Axis { extent: run / 8, src: 1, dst: 1 };
        for side in [&mut self.src, &mut self.dst] {
            *side = Side { item: Lane::U8, packed: false, offset: side.offset / 8 };
        }
    }

    /// Whether the innermost axis is contiguous on both sides.
    pub(super) fn has_runs(&self) -> bool {
        self.axes[0].src == self.src.item_step() && self.axes[0].dst == self.dst.item_step()
    }

    pub(super) fn bytes_written(&self) -> usize {
        self.items().saturating_mul(self.dst.item.size())
    }

    /// The bytes read and written together.
    pub(super) fn traffic(&self) -> usize {
        self.items().saturating_mul(self.src.item.size() + self.dst.item.size())
    }

    pub(super) fn items(&self) -> usize {
        positions(&self.axes)
    }
}
