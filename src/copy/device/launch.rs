//! Choosing and launching the kernel for a copy within one GPU.

use std::ffi::{CStr, CString};

use crate::Result;
use crate::copy::Region;
use crate::copy::plan::{Axis, Plan, Side};
use crate::cuda::kernels::{Arguments, Family, Format, Loop, POSITIONS_PER_THREAD, THREADS, TILE};
use crate::cuda::{Queue, Space};
use crate::dtype::{Lane, Specials};

/// A transposed tile is worth its idle threads once both its axes are this long.
const LEAST_TILED_EXTENT: usize = 16;
const WIDEST_UNIT: usize = 16;

struct Launch {
    name: CString,
    blocks: usize,
    arguments: Arguments,
}

fn loop_of(axis: &Axis) -> Loop {
    Loop::new(axis.extent, axis.src, axis.dst)
}

/// A plan, with the addresses that its offsets count from.
struct Located {
    plan: Plan,
    to: *mut u8,
    from: *const u8,
}

impl Located {
    fn new(dst: Region<'_>, src: Region<'_>) -> Self {
        Self { plan: Plan::new(dst, src), to: dst.tensor.data_ptr(), from: src.tensor.data_ptr() }
    }

    fn launch(
        &self,
        name: String,
        positions_per_block: usize,
        loops: impl IntoIterator<Item = Loop>,
    ) -> Launch {
        let mut arguments = Arguments::new(self.to, self.from, loops);
        (arguments.src_offset, arguments.dst_offset) =
            (self.plan.src.offset as i64, self.plan.dst.offset as i64);
        let name = CString::new(name).expect("a kernel's name has no NUL");
        Launch { name, blocks: (arguments.count as usize).div_ceil(positions_per_block), arguments }
    }

    fn elementwise(&self, name: String) -> Launch {
        self.launch(name, THREADS * POSITIONS_PER_THREAD, self.plan.axes.iter().map(loop_of))
    }

    /// The greatest power of two, up to the widest unit, that divides the source's first address and
    /// its steps on all axes but `skipped`.
    fn src_alignment(&self, skipped: Option<usize>) -> usize {
        self.alignment(self.from.wrapping_offset(self.plan.src.offset), skipped, |axis| axis.src)
    }

    fn dst_alignment(&self, skipped: Option<usize>) -> usize {
        self.alignment(self.to.wrapping_offset(self.plan.dst.offset), skipped, |axis| axis.dst)
    }

    fn alignment(
        &self,
        first: *const u8,
        skipped: Option<usize>,
        step: impl Fn(&Axis) -> isize,
    ) -> usize {
        let axes =
            self.plan.axes.iter().enumerate().filter(|&(position, _)| Some(position) != skipped);
        1 << axes
            .fold(first.addr() | WIDEST_UNIT, |bits, (_, axis)| bits | step(axis) as usize)
            .trailing_zeros()
    }

    /// Regroups a plan over bytes into the widest units that are aligned, and returns their size.
    fn widen_units(&mut self) -> usize {
        if !self.plan.has_runs() {
            return 1;
        }
        let run = self.plan.axes[0].extent;
        let unit = self
            .src_alignment(Some(0))
            .min(self.dst_alignment(Some(0)))
            .min(1 << run.trailing_zeros());
        self.plan.axes[0] = Axis { extent: run / unit, src: unit as isize, dst: unit as isize };
        if run == unit && self.plan.axes.len() > 1 {
            self.plan.axes.remove(0);
        }
        unit
    }

    fn transpose(&mut self, unit: usize) -> Option<Launch> {
        let is_long = |axis: &Axis| axis.extent >= LEAST_TILED_EXTENT;
        let columns = Some(self.plan.axes[0]).filter(|axis| {
            is_long(axis) && axis.dst == unit as isize && axis.src.unsigned_abs() > unit
        })?;
        let position = self
            .plan
            .axes
            .iter()
            .position(|axis| is_long(axis) && axis.src.unsigned_abs() == unit)?;
        let rows = self.plan.axes[position];
        let rows = if rows.src < 0 { self.plan.reverse(rows) } else { rows };

        let lanes = match unit {
            1 => 4,
            2 | 4 => 2,
            _ => 1,
        };
        let is_aligned =
            self.src_alignment(Some(position)).min(self.dst_alignment(Some(0))) >= lanes * unit;
        let fills_tiles = [rows, columns]
            .iter()
            .all(|axis| axis.extent % lanes == 0 && axis.extent >= lanes * LEAST_TILED_EXTENT);
        let lanes = if is_aligned && fills_tiles { lanes } else { 1 };

        let tiles = [columns, rows].map(|axis| Loop::new(axis.extent.div_ceil(lanes * TILE), 0, 0));
        let outer = self.plan.axes.iter().enumerate().filter(|&(at, _)| at != 0 && at != position);
        let mut launch = self.launch(
            format!("transpose_{unit}x{lanes}"),
            1,
            tiles.into_iter().chain(outer.map(|(_, axis)| loop_of(axis))),
        );
        launch.arguments.columns = loop_of(&Axis { extent: columns.extent / lanes, ..columns });
        launch.arguments.rows = loop_of(&Axis { extent: rows.extent / lanes, ..rows });
        Some(launch)
    }

    fn gather(&mut self, unit: usize) -> Launch {
        const LANES: usize = 4;
        let inner = self.plan.axes[0];
        let writes_vectors = unit <= 4
            && inner.dst == unit as isize
            && inner.extent.is_multiple_of(LANES)
            && self.dst_alignment(Some(0)) >= LANES * unit;
        let lanes = if writes_vectors { LANES } else { 1 };
        self.plan.axes[0] = Axis {
            extent: inner.extent / lanes,
            src: inner.src.wrapping_mul(lanes as isize),
            dst: inner.dst * lanes as isize,
        };
        let mut launch = self.elementwise(format!("gather_{unit}x{lanes}"));
        launch.arguments.columns = loop_of(&inner);
        launch
    }

    fn convert(&self, src: Region<'_>) -> Launch {
        use Lane::*;
        let from = format_of(self.plan.src, self.src_alignment(None));
        let to = format_of(self.plan.dst, self.dst_alignment(None));
        let (source, target) = (self.plan.src.item, self.plan.dst.item);
        let is_common =
            matches!((source, target), (U8 | F16 | Bf16 | F64, F32) | (F32, F16 | Bf16));
        let mut launch = self.elementwise(
            match is_common && from.aligned & to.aligned == 1 && !src.encoding.changes_values() {
                true => format!("convert_{}_{}", source.name(), target.name()),
                false => "convert_any".into(),
            },
        );
        let arguments = &mut launch.arguments;
        (arguments.from, arguments.to) = (from, to);
        arguments.swapped = src.encoding.swapped.into();
        arguments.negated = src.encoding.negated.into();
        arguments.conjugated = src.encoding.conjugated.into();
        launch
    }
}

fn format_of(side: Side, alignment: usize) -> Format {
    let part = side.item.complex_part().unwrap_or(side.item);
    let (family, mantissa_bits, bias) = match (part, part.minifloat()) {
        (_, Some(format)) => {
            let family = match format.specials {
                Specials::Ieee => Family::Ieee,
                Specials::NanForAllOnes => Family::NanForAllOnes,
                Specials::NanForNegativeZero => Family::NanForNegativeZero,
                Specials::FiniteOnly => Family::FiniteOnly,
                Specials::ExponentOnly => Family::ExponentOnly,
            };
            (family, format.mantissa_bits, format.bias)
        }
        (Lane::F16, _) => (Family::Ieee, 10, 15),
        (Lane::Bf16, _) => (Family::Ieee, 7, 127),
        (Lane::F32, _) => (Family::Ieee, 23, 127),
        (Lane::F64, _) => (Family::Ieee, 52, 1023),
        (Lane::Bool, _) => (Family::Bool, 0, 0),
        _ if part.is_signed_integer() => (Family::Signed, 0, 0),
        _ => (Family::Unsigned, 0, 0),
    };
    Format {
        family: family as u32,
        bits: part.bits() as u32,
        mantissa_bits,
        bias,
        parts: (side.item.bits() / part.bits()) as u32,
        packed: side.packed.into(),
        aligned: (alignment >= part.size()).into(),
    }
}

/// # Safety
/// The launch must touch only `regions`, which the queue's device must be able to reach.
unsafe fn submit(queue: Queue, regions: &[Region<'_>], launch: &Launch) -> Result<()> {
    let memories: Vec<_> = regions.iter().map(|region| region.tensor.block.pending()).collect();
    let name: &CStr = &launch.name;
    // SAFETY: passed on to the caller; the tensors' memory outlasts the work that it has pending.
    queue.submit(&memories, |work| unsafe { work.launch(name, launch.blocks, &launch.arguments) })
}

/// Queues a copy between non-empty regions.
///
/// # Safety
/// As for [`transfer`](crate::copy::transfer), and the queue's device must be able to reach both.
pub(super) unsafe fn copy(queue: Queue, dst: Region<'_>, src: Region<'_>) -> Result<()> {
    let space = Space::Device(queue.ordinal());
    let mut located = Located::new(dst, src);
    if let Some(run) = super::single_run(&located.plan, dst, src) {
        // SAFETY: passed on to the caller.
        return unsafe { run.queue(queue, (dst, space), (src, space)) };
    }
    let launch = if super::moves_bytes(&located.plan, src) {
        let unit = located.widen_units();
        located.transpose(unit).unwrap_or_else(|| located.gather(unit))
    } else {
        located.convert(src)
    };
    // SAFETY: the launch follows the plan of these regions.
    unsafe { submit(queue, &[dst, src], &launch) }
}

/// Queues filling a non-empty region with one element, if the element fits in a kernel's arguments.
///
/// # Safety
/// The caller must have the right to write `dst`, which the queue's device must be able to reach.
pub(super) unsafe fn try_fill(queue: Queue, dst: Region<'_>, element: &[u8]) -> Result<bool> {
    if dst.dtype().is_packed() {
        return Ok(false);
    }
    let mut located = Located::new(dst, dst);
    let unit = located.widen_units();
    if !unit.is_multiple_of(element.len()) {
        return Ok(false);
    }
    let mut launch = located.elementwise(format!("fill_{unit}"));
    let pattern: [u8; WIDEST_UNIT] = std::array::from_fn(|at| element[at % element.len()]);
    launch.arguments.pattern = bytemuck::cast(pattern);
    // SAFETY: the launch follows the plan of this region.
    unsafe { submit(queue, &[dst], &launch) }.map(|()| true)
}
