//! Whether the values of a tensor survive a cast to a 32-bit type.

use super::{Encoding, Region, transfer};
use crate::allocate::Placement;
use crate::layout::{LayoutBuf, slabs};
use crate::storage::Contents;
use crate::{DType, DTypeKind, Device, Element, Error, Result, Tensor};

/// How many elements are looked at in one go: few enough for the cache, or enough for a transfer.
const HOST_SLAB: usize = 16 << 10;
const DEVICE_SLAB: usize = 1 << 20;

/// The least magnitude that rounds to an infinite `f32`: half a step beyond the greatest finite one.
const F32_OVERFLOW: f64 = f32::MAX as f64 + (1u128 << 103) as f64;

/// Refuses an integer that `dtype` cannot hold, and a finite number that would become infinite.
pub(crate) fn check_values_fit(tensor: &Tensor, encoding: Encoding, dtype: DType) -> Result<()> {
    let source = Region::of(tensor).encoded(encoding);
    if tensor.is_empty() {
        return Ok(());
    }
    let wide = match source.dtype().kind() {
        DTypeKind::Int => DType::I64,
        DTypeKind::UInt => DType::U64,
        DTypeKind::Float => DType::F64,
        DTypeKind::Complex => DType::COMPLEX128,
        _ => return Ok(()),
    };
    let slab_len = if tensor.device().is_host_accessible() { HOST_SLAB } else { DEVICE_SLAB };
    let is_ready = source.dtype() == wide && encoding == Encoding::PLAIN;
    if is_ready && tensor.as_bytes().is_ok() && tensor.is_aligned_to(wide.alignment()) {
        return check_run(tensor, dtype);
    }
    let buffer = Placement::new(wide, Device::CPU)
        .allocate(&[slab_len.min(tensor.len())], Contents::Uninitialized)?;
    for index in slabs(tensor.shape(), slab_len) {
        let mut slab = LayoutBuf::new();
        source.layout.slice(&index, &mut slab)?;
        let loaded = buffer.reinterpret(&slab.shape, wide)?;
        // SAFETY: the buffer is ours, and the last slab's view of it is gone.
        unsafe { transfer(Region::of(&loaded), source.part(&slab)) }?;
        check_run(&loaded, dtype)?;
    }
    Ok(())
}

/// `run` is contiguous, aligned, on the host and of a 64-bit type.
fn check_run(run: &Tensor, dtype: DType) -> Result<()> {
    let misfit = match (run.dtype(), dtype) {
        (DType::I64, DType::I32) => {
            find(run, |value: i64| (value.wrapping_add(1 << 31) >> 32) as u64)
        }
        (DType::I64, DType::U32) => find(run, |value: i64| (value >> 32) as u64),
        (DType::U64, DType::I32) => find(run, |value: u64| value >> 31),
        (DType::U64, DType::U32) => find(run, |value: u64| value >> 32),
        (DType::I64 | DType::U64, _) => Ok(None),
        (_, DType::I32 | DType::U32) => {
            let (least, greatest) = dtype.lane().integer_range();
            let range = least as f64..=greatest as f64;
            find(run, |value: f64| u64::from(!range.contains(&value.trunc())))
        }
        _ => find(&run.reinterpret(&[run.nbytes() / 8], DType::F64)?, |value: f64| {
            u64::from((value.abs() >= F32_OVERFLOW) & (value.abs() < f64::INFINITY))
        }),
    };
    misfit?.map_or(Ok(()), |value| {
        Err(Error::invalid(format!(
            "{value} does not fit in {dtype}, to which it would be narrowed; use a target that has 64-bit types, or bring the values into range"
        )))
    })
}

/// The first value for which `excess` is not 0, as text.
fn find<T: Element + std::fmt::Debug>(
    run: &Tensor,
    excess: impl Fn(T) -> u64,
) -> Result<Option<String>> {
    // Without an early exit inside a chunk, the loop vectorises.
    let has_any = |chunk: &&[T]| chunk.iter().fold(0, |any, &value| any | excess(value)) != 0;
    let chunk = run.as_slice::<T>()?.chunks(HOST_SLAB).find(has_any).unwrap_or_default();
    Ok(chunk.iter().find(|&&value| excess(value) != 0).map(|value| format!("{value:?}")))
}
