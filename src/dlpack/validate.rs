//! The one validation that every import passes.

use std::slice;

use super::LEGACY_BOOL;
use crate::ffi::{DLTensor, DlpackFlags};
use crate::layout::{Layout, LayoutBuf, checked_size};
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

/// The `rank` integers at `values`, or `None` if that is NULL.
///
/// # Safety
/// An aligned `values` that is not NULL must have that many, which stay unchanged during `'a`.
#[inline(always)]
unsafe fn per_axis<'a, T>(values: *mut i64, rank: usize) -> Result<Option<&'a [T]>> {
    match rank {
        0 => Ok(Some(&[])),
        _ if values.is_null() => Ok(None),
        _ if !values.is_aligned() => Err(invalid("the shape or the strides are misaligned")),
        // SAFETY: passed on to the caller. `T` is `usize` or `isize`, which are 64 bits wide.
        _ => Ok(Some(unsafe { slice::from_raw_parts(values.cast(), rank) })),
    }
}

#[cold]
fn invalid_shape(shape: &[usize], dtype: DType) -> Error {
    let signed: Vec<_> = shape.iter().map(|&extent| extent as isize).collect();
    match signed.iter().any(|&extent| extent < 0) {
        true => invalid(format!("shape {signed:?} has a negative extent")),
        false => invalid(format!("shape {shape:?} of {dtype} is too large to address")),
    }
}

/// Checks and returns the fields that do not describe memory.
///
/// # Safety
/// If `raw.ndim` is in `1..=64`, `raw.shape` must be NULL or point to that many integers.
#[inline(always)]
pub(crate) unsafe fn read_prototype(
    raw: &DLTensor,
    dialect: Dialect,
) -> Result<(&[usize], DType, Device)> {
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
    // SAFETY: passed on to the caller.
    let shape =
        unsafe { per_axis(raw.shape, rank) }?.ok_or_else(|| invalid("the shape is NULL"))?;
    // As an unsigned number, a negative extent is too large.
    checked_size(shape, dtype).map_err(|_| invalid_shape(shape, dtype))?;
    Ok((shape, dtype, device))
}

/// Checks `raw`. If it has no strides, they are made in `row_major`.
///
/// # Safety
/// If `raw.ndim` is in `1..=64`, `raw.shape` and `raw.strides` must each be NULL or point to that
/// many integers.
#[inline(always)]
pub(super) unsafe fn validate<'a>(
    raw: &'a DLTensor,
    dialect: Dialect,
    row_major: &'a mut LayoutBuf,
) -> Result<Description<'a>> {
    // SAFETY: passed on to the caller.
    let (shape, dtype, device) = unsafe { read_prototype(raw, dialect) }?;
    // SAFETY: passed on to the caller.
    let layout = match unsafe { per_axis(raw.strides, shape.len()) }? {
        Some(strides) => Layout { shape, strides },
        None => {
            row_major.set_contiguous(shape);
            row_major.layout()
        }
    };

    let mut tensor = Description {
        data: raw.data.cast(),
        byte_offset: raw.byte_offset,
        device,
        dtype,
        layout,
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
#[inline(always)]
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
