//! Reading two tensors of one shape side by side, in blocks that stay in the cache.
//!
//! The order is that of the first one's memory. A side whose rows can be read where they lie is, and
//! the copy engine brings any other into a buffer.

use std::ops::Range;
use std::slice;
use std::sync::OnceLock;

use crate::allocate::Placement;
use crate::copy::host::{self, Team};
use crate::copy::plan::{Axis, Cursor, fuse, positions};
use crate::copy::simd::Simd;
use crate::copy::{Encoding, Region, transfer};
use crate::layout::{LayoutBuf, LayoutSink, PerAxis};
use crate::storage::{Alignment, Contents};
use crate::{DType, Device, Result, Tensor};

/// The bytes of a block's wider side: if both are read in order, if one is read across, and if one
/// has to come from a GPU.
const BLOCK_BYTES: usize = 32 << 10;
const TRANSPOSED_BLOCK_BYTES: usize = 256 << 10;
const DEVICE_BLOCK_BYTES: usize = 8 << 20;
/// How many elements a block has along the memory of a side that is read across.
const TRANSPOSED_SIDE: usize = 256;
/// A shorter row is quicker to gather than to visit.
const LEAST_ROW_BYTES: usize = 64;
/// The scalars that each thread reads before the caller is asked whether to go on.
const ROUND: usize = 4 << 20;

pub(super) struct Blocks<'a> {
    sides: [Region<'a>; 2],
    formats: [DType; 2],
    /// Innermost first, in elements. `src` is the first side's stride, and `dst` the second's.
    axes: PerAxis<Axis>,
    /// A block's extent on each axis.
    extents: PerAxis<usize>,
    is_read_in_place: [bool; 2],
    is_on_host: bool,
}

impl<'a> Blocks<'a> {
    /// For non-empty `sides` of one shape, each of which can be cast to its format.
    #[inline(always)]
    pub(super) fn new(mut sides: [Region<'a>; 2], formats: [DType; 2]) -> Result<Self> {
        for tensor in sides.map(|side| side.tensor) {
            tensor.require_reachable()?;
            if tensor.device().is_host_accessible() {
                tensor.require_host()?;
            }
        }
        let is_on_host = sides.map(|side| side.tensor.device().is_host_accessible());
        let axes = in_memory_order(&mut sides);
        let is_read_in_place = [0, 1].map(|which| {
            let (side, inner) = (sides[which], axes[0]);
            let is_long =
                axes.len() == 1 || inner.extent * formats[which].size() >= LEAST_ROW_BYTES;
            is_on_host[which]
                && (side.dtype(), side.encoding) == (formats[which], Encoding::PLAIN)
                && (inner.extent == 1 || [inner.src, inner.dst][which] == 1 && is_long)
        });
        let is_on_host = is_on_host == [true; 2];
        let extents = block_extents(&axes, formats[0].size().max(formats[1].size()), is_on_host);
        Ok(Self { sides, formats, axes, extents, is_read_in_place, is_on_host })
    }

    /// Whether `holds` for all runs, each the bytes of as many elements of both sides. If `goes_on`
    /// says no, the result means nothing.
    pub(super) fn all(
        &self,
        holds: impl Fn(&[u8], &[u8]) -> bool + Sync,
        mut goes_on: impl FnMut() -> bool,
    ) -> Result<bool> {
        let along = |(axis, &extent): (&Axis, &usize)| axis.extent.div_ceil(extent);
        let count: usize = self.axes.iter().zip(&self.extents).map(along).product();
        let traffic =
            positions(&self.axes).saturating_mul(self.formats[0].size() + self.formats[1].size());
        let team = if self.is_on_host { Team::for_traffic(traffic) } else { Team::ALONE };
        let scalars = self.extents.iter().product::<usize>() * usize::from(self.formats[0].lanes());
        let round = team.threads * ROUND.div_ceil(scalars);
        for first in (0..count).step_by(round) {
            if first > 0 && !goes_on() {
                return Ok(false);
            }
            let verdict = OnceLock::new();
            team.share(round.min(count - first), 1, |_, ranges| {
                let mut buffers = [None, None];
                for number in ranges.flatten().take_while(|_| verdict.get().is_none()) {
                    match self.all_in(first + number, &mut buffers, &holds) {
                        Ok(true) => {}
                        other => drop(verdict.set(other)),
                    }
                }
            });
            if let Some(verdict) = verdict.into_inner() {
                return verdict;
            }
        }
        Ok(true)
    }

    /// The positions that block `number` has on each axis.
    fn ranges_of(&self, mut number: usize) -> impl Iterator<Item = Range<usize>> {
        self.axes.iter().zip(&self.extents).map(move |(axis, &extent)| {
            let mut start = 0;
            if number > 0 {
                let along = axis.extent.div_ceil(extent);
                (start, number) = (number % along * extent, number / along);
            }
            start..axis.extent.min(start + extent)
        })
    }

    fn all_in(
        &self,
        number: usize,
        buffers: &mut [Option<Tensor>; 2],
        holds: impl Fn(&[u8], &[u8]) -> bool,
    ) -> Result<bool> {
        let (mut axes, mut sides) = (PerAxis::new(), self.sides);
        for (axis, range) in self.axes.iter().zip(self.ranges_of(number)) {
            sides[0].offset += range.start as isize * axis.src;
            sides[1].offset += range.start as isize * axis.dst;
            axes.push(Axis { extent: range.len(), ..*axis });
        }
        let mut first = |which: usize, stride: fn(&mut Axis) -> &mut isize| {
            if self.is_read_in_place[which] {
                return Ok(sides[which].first());
            }
            let buffer = match &mut buffers[which] {
                Some(buffer) => buffer,
                none => none.insert(self.new_buffer(which)?),
            };
            self.load(sides[which], &mut axes, stride, buffer).map(|()| buffer.data_ptr())
        };
        let (a, b) = (first(0, |axis| &mut axis.src)?, first(1, |axis| &mut axis.dst)?);

        // Only steps of one element make a run, which a block of one column must not lose.
        if axes[0].extent > 1 {
            fuse(&mut axes);
        }
        let (len, mut row) = (axes[0].extent, Cursor::new(&axes[1..], 0));
        let run = |first: *mut u8, offset: isize, format: DType| {
            let size = format.size();
            // SAFETY: on each side, a row is `len` adjacent elements of the region or of its buffer.
            unsafe { slice::from_raw_parts(first.offset(offset * size as isize), len * size) }
        };
        Ok((0..positions(&axes[1..])).all(|_| {
            let offsets = row.offsets;
            row.advance();
            holds(run(a, offsets.src, self.formats[0]), run(b, offsets.dst, self.formats[1]))
        }))
    }

    fn new_buffer(&self, which: usize) -> Result<Tensor> {
        let placement = Placement {
            dtype: self.formats[which],
            device: Device::CPU,
            alignment: Alignment::CACHE_LINE,
        };
        placement.allocate(&[self.extents.iter().product()], Contents::Uninitialized)
    }

    /// Copies the block that starts at `side` to `buffer`, and changes its strides to the buffer's.
    fn load(
        &self,
        side: Region<'_>,
        axes: &mut [Axis],
        stride: fn(&mut Axis) -> &mut isize,
        buffer: &Tensor,
    ) -> Result<()> {
        let (mut from, mut to) = (LayoutBuf::new(), LayoutBuf::new());
        from.extend(axes.iter_mut().rev().map(|axis| (axis.extent, *stride(axis))));
        to.set_contiguous(&from.shape);
        axes.iter_mut().rev().zip(&to.strides).for_each(|(axis, &new)| *stride(axis) = new);
        let (to, from) = (Region::of(buffer).part(&to), side.part(&from));
        // SAFETY: the buffer is this thread's and holds any block, and the block is part of its side.
        unsafe {
            if self.is_on_host {
                host::copy_with(|_| Team::ALONE, &to, &from, Simd::detect())
            } else {
                transfer(to, from)
            }
        }
    }
}

/// The axes of both sides, which may start elsewhere for it. There is at least one.
#[inline(always)]
fn in_memory_order(sides: &mut [Region<'_>; 2]) -> PerAxis<Axis> {
    let lead = |axis: &Axis| if axis.src != 0 { axis.src } else { axis.dst };
    let mut axes = PerAxis::new();
    // Fewer than 64 axes can have more than one position, so this one fits.
    axes.push(Axis::ONCE);
    for ((extent, src), (_, dst)) in
        sides[0].layout.moving_axes().rev().zip(sides[1].layout.moving_axes().rev())
    {
        let mut axis = Axis { extent, src, dst };
        if lead(&axis) < 0 {
            sides[0].offset += src * (extent as isize - 1);
            sides[1].offset += dst * (extent as isize - 1);
            axis = Axis { extent, src: -src, dst: -dst };
        }
        axes.push(axis);
    }
    // An axis on which neither side moves comes last.
    axes[1..].sort_by_key(|axis| (lead(axis) as usize).wrapping_sub(1));
    fuse(&mut axes);
    axes
}

/// A block takes in the axes along which the second side lies, and then the others in order.
#[inline(always)]
fn block_extents(axes: &[Axis], size: usize, is_on_host: bool) -> PerAxis<usize> {
    let mut extents: PerAxis<_> = axes.iter().map(|_| 1).collect();
    let is_closer = |at: &usize| (1..axes[0].dst.abs()).contains(&axes[*at].dst.abs());
    let mut across: PerAxis<_> = (1..axes.len()).filter(is_closer).collect();
    across.sort_unstable_by_key(|&at| axes[at].dst.abs());
    let bytes = match () {
        _ if !is_on_host => DEVICE_BLOCK_BYTES,
        _ if across.is_empty() => BLOCK_BYTES,
        _ => TRANSPOSED_BLOCK_BYTES,
    };
    let (most, mut len) = ((bytes / size).max(1), 1);
    let mut grow = |at: usize, most: usize| {
        let others = len / extents[at];
        extents[at] = (most / others).clamp(extents[at], axes[at].extent);
        len = others * extents[at];
    };
    across.iter().for_each(|&at| grow(at, most.min(TRANSPOSED_SIDE)));
    (0..axes.len()).for_each(|at| grow(at, most));
    extents
}
