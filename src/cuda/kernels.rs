//! The Rust side of `kernels.cu`: its parameter, and loading its PTX.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::ptr;

use super::context::Current;
use super::driver::{Handle, call};
use super::lock;
use crate::{MAX_RANK, Result};

/// The driver compiles this for the GPU at hand, and caches the result on disk.
const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");

/// The threads in a block.
pub(crate) const THREADS: usize = 256;
/// How many positions one thread of an element-wise kernel takes.
pub(crate) const POSITIONS_PER_THREAD: usize = 4;
/// The side of a transposed tile, in vectors.
pub(crate) const TILE: usize = 32;

/// One loop of a kernel.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Loop {
    pub extent: u64,
    pub src: i64,
    pub dst: i64,
    /// With `shift`, divides a position below 2^31 by the extent.
    multiplier: u32,
    shift: u32,
}

impl Loop {
    pub(crate) fn new(extent: usize, src: isize, dst: isize) -> Self {
        // Granlund and Montgomery's division by an invariant, as (high(n * multiplier) + n) >> shift.
        let shift = extent.next_power_of_two().ilog2();
        let multiplier = ((((1u128 << shift) - extent as u128) << 32) / extent as u128 + 1) as u32;
        Self { extent: extent as u64, src: src as i64, dst: dst as i64, multiplier, shift }
    }
}

/// How the items on one side of a conversion are stored.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Format {
    /// A [`Family`].
    pub family: u32,
    /// Of one item, or of one part if it is complex.
    pub bits: u32,
    pub mantissa_bits: u32,
    pub bias: u32,
    pub parts: u32,
    /// Whether offsets count bits.
    pub packed: u32,
    /// Whether every part lies at a multiple of its size.
    pub aligned: u32,
}

/// Numbered as in `kernels.cu`.
#[derive(Clone, Copy)]
pub(crate) enum Family {
    Bool,
    Signed,
    Unsigned,
    Ieee,
    NanForAllOnes,
    NanForNegativeZero,
    FiniteOnly,
    ExponentOnly,
}

/// The one parameter of every kernel.
#[derive(Debug, Clone)]
#[repr(C)]
pub(crate) struct Arguments {
    pub src: u64,
    pub dst: u64,
    /// From those addresses to the first item.
    pub src_offset: i64,
    pub dst_offset: i64,
    /// The product of the loops' extents.
    pub count: u64,
    /// For a gather, the source's step within a vector. For a transpose, the tiled axes.
    pub columns: Loop,
    pub rows: Loop,
    /// The bytes to fill with.
    pub pattern: [u64; 2],
    pub from: Format,
    pub to: Format,
    pub swapped: u32,
    pub negated: u32,
    pub conjugated: u32,
    pub rank: u32,
    /// Innermost first.
    pub loops: [Loop; MAX_RANK],
}

impl Arguments {
    pub(crate) fn new(dst: *mut u8, src: *const u8, loops: impl IntoIterator<Item = Loop>) -> Self {
        let mut arguments = Self {
            src: src.addr() as u64,
            dst: dst.addr() as u64,
            src_offset: 0,
            dst_offset: 0,
            count: 1,
            columns: Loop::default(),
            rows: Loop::default(),
            pattern: [0; 2],
            from: Format::default(),
            to: Format::default(),
            swapped: 0,
            negated: 0,
            conjugated: 0,
            rank: 0,
            loops: [Loop::default(); MAX_RANK],
        };
        for each in loops {
            arguments.loops[arguments.rank as usize] = each;
            arguments.rank += 1;
            arguments.count *= each.extent;
        }
        arguments
    }
}

/// The kernels as loaded into one context.
pub(super) struct Module {
    handle: Handle,
    functions: HashMap<CString, Handle>,
}

// SAFETY: the driver's modules and functions can be used from any thread.
unsafe impl Send for Module {}

pub(super) fn function(current: &Current, name: &CStr) -> Result<Handle> {
    let (driver, mut handle) = (current.driver(), ptr::null_mut());
    let mut module = lock(&current.context.module);
    let module = match &mut *module {
        Some(module) => module,
        unloaded => {
            // SAFETY: the image is PTX that ends with a NUL.
            unsafe { call!(driver, cuModuleLoadData(&mut handle, PTX.as_ptr().cast())) }?;
            unloaded.insert(Module { handle, functions: HashMap::new() })
        }
    };
    if let Some(&function) = module.functions.get(name) {
        return Ok(function);
    }
    // SAFETY: the module is live, and the name is a C string.
    unsafe { call!(driver, cuModuleGetFunction(&mut handle, module.handle, name.as_ptr())) }?;
    module.functions.insert(name.into(), handle);
    Ok(handle)
}
