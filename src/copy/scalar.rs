//! One number as an element of a data type.

use half::{bf16, f16};

use super::cast::{Cast, odd_f32};
use super::simd::Simd;
use super::{Encoding, check_cast};
use crate::dtype::{Lane, Limits};
use crate::{DType, Error, Result, Scalar};

/// Bytes that start with `value` as an element of `dtype`, which has one lane and is not packed.
#[inline]
pub(crate) fn stored_form(value: Scalar, dtype: DType) -> Result<[u8; 16]> {
    directly(value, dtype).map_or_else(|| by_cast(value, dtype), Ok)
}

/// The usual pairs. Finding a cast would take longer than all the rest of setting one element.
#[inline(always)]
fn directly(value: Scalar, dtype: DType) -> Option<[u8; 16]> {
    fn repeated<T: bytemuck::NoUninit>(value: T) -> Option<[u8; 16]> {
        Some(std::array::from_fn(|at| bytemuck::bytes_of(&value)[at % size_of::<T>()]))
    }
    let (whole, real) = match value {
        Scalar::Bool(value) => (Some(value.into()), f64::from(value)),
        // A float holds these exactly.
        Scalar::Int(value) if value.unsigned_abs() >> f64::MANTISSA_DIGITS == 0 => {
            (Some(value as i64), value as i64 as f64)
        }
        Scalar::Float(value) if !value.is_nan() => (None, value),
        _ => return None,
    };
    match dtype.lane() {
        Lane::F32 => repeated(real as f32),
        Lane::F64 => repeated(real),
        Lane::F16 => repeated(f16::from_f32(odd_f32(real)).to_bits()),
        Lane::Bf16 => repeated(bf16::from_f32(odd_f32(real)).to_bits()),
        Lane::C64 => repeated([real as f32, 0.0]),
        Lane::C128 => repeated([real, 0.0]),
        Lane::Bool => repeated(real != 0.0),
        Lane::I8 => repeated(i8::try_from(whole?).ok()?),
        Lane::I16 => repeated(i16::try_from(whole?).ok()?),
        Lane::I32 => repeated(i32::try_from(whole?).ok()?),
        Lane::I64 => repeated(whole?),
        Lane::U8 => repeated(u8::try_from(whole?).ok()?),
        Lane::U16 => repeated(u16::try_from(whole?).ok()?),
        Lane::U32 => repeated(u32::try_from(whole?).ok()?),
        Lane::U64 => repeated(u64::try_from(whole?).ok()?),
        _ => None,
    }
}

#[inline(never)]
fn by_cast(value: Scalar, dtype: DType) -> Result<[u8; 16]> {
    let (wide, bytes) = widest_form(value, dtype)?;
    let mut element = bytes;
    if wide != dtype {
        check_cast(wide, dtype)?;
        if let Some(cast) = Cast::new(wide.lane(), dtype.lane(), Encoding::PLAIN, Simd::detect()) {
            // SAFETY: both arrays hold a scalar of any format.
            unsafe { cast.run(bytes.as_ptr(), element.as_mut_ptr(), 1) };
        }
    }
    Ok(element)
}

/// A data type that holds `value`, which is meant for `dtype`, and its bytes in that type.
pub(super) fn widest_form(value: Scalar, dtype: DType) -> Result<(DType, [u8; 16])> {
    let (wide, words) = match value {
        Scalar::Bool(value) => (DType::BOOL, [u64::from_ne_bytes([value.into(); 8]), 0]),
        Scalar::Float(value) => {
            check_float_fits(value, dtype)?;
            (DType::F64, [value.to_bits(), 0])
        }
        Scalar::Complex(value) => (DType::COMPLEX128, [value.re.to_bits(), value.im.to_bits()]),
        Scalar::Int(value) => {
            check_integer_fits(value, dtype)?;
            match () {
                _ if i64::try_from(value).is_ok() => (DType::I64, [value as u64, 0]),
                _ if u64::try_from(value).is_ok() => (DType::U64, [value as u64, 0]),
                _ if matches!(dtype.lane(), Lane::F64 | Lane::C128) => {
                    (DType::F64, [(value as f64).to_bits(), 0])
                }
                _ => (DType::F64, [rounded_to_odd(value).to_bits(), 0]),
            }
        }
    };
    Ok((wide, bytemuck::cast(words)))
}

/// `value` as a float that rounds to a narrower one as `value` itself would.
pub(crate) fn rounded_to_odd(value: i128) -> f64 {
    let size = value.unsigned_abs();
    let dropped = (u128::BITS - size.leading_zeros()).saturating_sub(f64::MANTISSA_DIGITS);
    let sticky = u128::from(size & ((1 << dropped) - 1) != 0);
    (((size >> dropped | sticky) << dropped) as f64).copysign(value as f64)
}

/// A float that is written out in a program is truncated for an integer type, but not saturated.
#[inline]
pub(crate) fn check_float_fits(value: f64, dtype: DType) -> Result<()> {
    if dtype.lane().is_integer() && !Limits::of(dtype.lane()).admit(value) {
        return Err(outside_range(format_args!("{value:?}"), dtype, "a floating dtype"));
    }
    Ok(())
}

#[cold]
fn outside_range(value: impl std::fmt::Display, dtype: DType, remedy: &str) -> Error {
    let (least, greatest) = dtype.lane().integer_range();
    Error::invalid(format!(
        "{value} is outside {least}..={greatest}, the range of {dtype}; use {remedy}"
    ))
}

/// An integer that is written out in a program is meant as it stands, so it is not wrapped.
pub(crate) fn check_integer_fits(value: i128, dtype: DType) -> Result<()> {
    if !dtype.lane().is_integer() {
        return Ok(());
    }
    let (least, greatest) = dtype.lane().integer_range();
    if !(least..=greatest).contains(&value) {
        return Err(outside_range(value, dtype, "a wider dtype"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Near the powers of two, and near the values halfway between those of the narrow floats.
    fn scalars() -> impl Strategy<Value = Scalar> {
        let near = |(bits, width, by): (u64, u32, i64)| (bits << width).wrapping_add_signed(by);
        let tie = |(half, exponent, by): (u16, i32, i64)| {
            let tie = f64::from(half) * 2f64.powi(exponent);
            Scalar::Float(f64::from_bits(tie.to_bits().wrapping_add_signed(by)))
        };
        prop_oneof![
            any::<bool>().prop_map(Scalar::Bool),
            (0..4096u64, 0..64u32, -1..2i64).prop_map(move |it| Scalar::from(near(it) as i64)),
            (0..4096u16, -145..125, -1..2i64).prop_map(tie),
            any::<u64>().prop_map(|bits| Scalar::Float(f64::from_bits(bits))),
            prop::num::f64::ANY.prop_map(Scalar::Float),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(20_000))]
        #[test]
        fn the_direct_forms_are_those_of_the_casts(value in scalars()) {
            for dtype in Lane::ALL.iter().map(|&lane| DType::of_lane(lane)) {
                if let Some(direct) = directly(value, dtype) {
                    let cast = by_cast(value, dtype).unwrap();
                    prop_assert_eq!(&direct[..dtype.size()], &cast[..dtype.size()], "{}", dtype);
                }
            }
        }
    }
}
