//! The one validation that every import passes.

use super::LEGACY_BOOL;
use crate::ffi::{DLTensor, DlpackFlags};
use crate::layout::{LayoutBuf, PerAxis, checked_size};
use crate::storage::Description;
use crate::{DType, Device, Error, ErrorKind, MAX_RANK, Result};

/// What surrounds a `DLTensor`, and so how it is to be read.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Dialect {
    Legacy,
    Versioned(DlpackFlags),
}

#[cold]
fn invalid(problem: impl Into<String>) -> Error {
    ErrorKind::InvalidDescriptor { problem: problem.into() }.into()
}

impl Dialect {
    #[inline]
    fn has(self, flag: DlpackFlags) -> bool {
        matches!(self, Self::Versioned(flags) if flags.contains(flag))
    }
}

/// Checks the fields that do not describe memory, and copies the extents into `shape`.
///
/// # Safety
/// If `raw.ndim` is in `1..=64`, `raw.shape` must be NULL or point to that many integers.
#[inline(always)]
pub(crate) unsafe fn read_prototype(
    raw: &DLTensor,
    dialect: Dialect,
    shape: &mut PerAxis<usize>,
) -> Result<(DType, Device)> {
    let dtype = match dialect {
        Dialect::Legacy if raw.dtype == LEGACY_BOOL => Ok(DType::BOOL),
        _ => raw.dtype.try_into(),
    };
    let dtype: DType = dtype.map_err(|_| {
        let (code, bits, lanes) = (raw.dtype.code.0, raw.dtype.bits, raw.dtype.lanes);
        invalid(format!("DLPack 1.4 has no dtype of code {code}, {bits} bits and {lanes} lanes"))
    })?;
    let dtype =
        if dialect.has(DlpackFlags::IS_SUBBYTE_TYPE_PADDED) { dtype.padded() } else { dtype };
    let device = Device::try_from(raw.device).map_err(|_| {
        let (kind, id) = (raw.device.device_type.0, raw.device.device_id);
        invalid(format!("DLPack 1.4 has no device of type {kind} and id {id}"))
    })?;

    let rank = raw.ndim as usize;
    if rank > MAX_RANK {
        return Err(invalid(format!("ndim is {}, which is not in 0..={MAX_RANK}", raw.ndim)));
    }
    if rank > 0 && raw.shape.is_null() {
        return Err(invalid(format!("the shape of {rank} axes is NULL")));
    }
    for axis in 0..rank {
        // SAFETY: the caller vouches for `rank` extents.
        let extent = unsafe { raw.shape.add(axis).read_unaligned() };
        shape.push(
            extent.try_into().map_err(|_| invalid(format!("axis {axis} has extent {extent}")))?,
        );
    }
    checked_size(shape, dtype)
        .map_err(|_| invalid(format!("shape {shape:?} of {dtype} is too large to address")))?;
    Ok((dtype, device))
}

/// Checks `raw` and copies its shape and strides into `layout`, which the result borrows.
///
/// # Safety
/// If `raw.ndim` is in `1..=64`, `raw.shape` and `raw.strides` must each be NULL or point to that
/// many integers.
#[inline]
pub(super) unsafe fn validate<'a>(
    raw: &DLTensor,
    dialect: Dialect,
    layout: &'a mut LayoutBuf,
) -> Result<Description<'a>> {
    let mut shape = PerAxis::new();
    // SAFETY: passed on to the caller.
    let (dtype, device) = unsafe { read_prototype(raw, dialect, &mut shape) }?;
    if raw.strides.is_null() {
        layout.set_contiguous(&shape);
    } else {
        // SAFETY: the caller vouches for as many strides as extents.
        let stride = |axis| unsafe { raw.strides.add(axis).read_unaligned() } as isize;
        layout.extend(shape.iter().copied().zip((0..shape.len()).map(stride)));
    }

    let mut tensor = Description {
        data: raw.data.cast(),
        byte_offset: raw.byte_offset,
        device,
        dtype,
        layout: layout.layout(),
        readonly: dialect.has(DlpackFlags::READ_ONLY),
    };
    check_span(&tensor)?;
    if device.is_addressable() {
        // Several consumers ignore `byte_offset`.
        if !tensor.data.is_null() {
            tensor.data = tensor.data.wrapping_add(tensor.byte_offset as usize);
        }
        tensor.byte_offset = 0;
    }
    Ok(tensor)
}

/// Checks that every element has a position that can exist, given a shape of valid size.
///
/// Distances are bounded in bits, so that no later arithmetic on packed elements can overflow.
#[inline]
fn check_span(tensor: &Description<'_>) -> Result<()> {
    let Description { data, byte_offset, device, dtype, layout, .. } = *tensor;
    if layout.is_empty() {
        return Ok(());
    }
    if data.is_null() {
        return Err(invalid(format!(
            "shape {:?} has elements, but the data is NULL",
            layout.shape
        )));
    }
    let (base, lowest) = if device.is_addressable() { (data.addr(), 1) } else { (0, 0) };
    let fits = || {
        let (low, high) = layout.span()?;
        let bits = dtype.bits() as isize;
        let (low, end) = (low.checked_mul(bits)?, high.checked_add(1)?.checked_mul(bits)?);
        end.checked_sub(low)?;
        let first = base.checked_add(byte_offset as usize)?;
        first.checked_add((end as usize).div_ceil(8))?;
        first.checked_add_signed(low >> 3).filter(|&start| start >= lowest)
    };
    fits().map(drop).ok_or_else(|| {
        invalid(format!(
            "shape {:?} with strides {:?} and byte_offset {byte_offset} reaches outside any \
             possible buffer",
            layout.shape, layout.strides
        ))
    })
}
