//! The stated rules of casting, at the values where they bite.

use dlbridge::{Complex, DType, Element, Scalar, Tensor, bf16, f16};

use crate::support::{assert_fails, dtype};

/// Repeats the values, so that each meets both the vector loop and its remainder.
fn cast<A: Element, B: Element + PartialEq + std::fmt::Debug>(values: &[A]) -> Vec<B> {
    let source = Tensor::from_vec(values.repeat(67), &[67 * values.len()]).unwrap();
    let result = source.astype(B::DTYPE).unwrap().to_vec::<B>().unwrap();
    assert_eq!(result, result[..values.len()].repeat(67));
    result[..values.len()].to_vec()
}

#[test]
fn floats_saturate_as_integers_and_nan_gives_zero() {
    macro_rules! check {
        ($float:ty => $($int:ty),*) => {$({
            let (least, greatest) = (<$int>::MIN as $float, <$int>::MAX as $float);
            let values = [
                <$float>::NAN, <$float>::INFINITY, <$float>::NEG_INFINITY, -0.9, 2.9, -2.9,
                least, least.next_up(), least.next_down(), greatest, greatest.next_up(), greatest.next_down(),
            ];
            assert_eq!(cast::<_, $int>(&values), values.map(|value| value as $int));
        })*};
    }
    check!(f32 => i8, u8, i16, u16, i32, u32, i64, u64);
    check!(f64 => i8, u8, i16, u16, i32, u32, i64, u64);
}

#[test]
fn integers_wrap() {
    assert_eq!(cast::<_, u8>(&[-1i32, 256, 300]), [255, 0, 44]);
    assert_eq!(cast::<_, u64>(&[-1i8]), [u64::MAX]);
    assert_eq!(cast::<_, i64>(&[u32::MAX]), [i64::from(u32::MAX)]);
}

#[test]
fn floats_round_once() {
    // Each lies just past a tie, onto which a first rounding to `f32` or `f64` would put it.
    let past_tie = 1.0 + 2f64.powi(-11) + 2f64.powi(-40);
    assert_eq!(
        cast::<_, f16>(&[past_tie, 1.0 + 2f64.powi(-11)]),
        [f16::from_bits(0x3c01), f16::ONE]
    );
    let past_tie = (1i64 << 62) + (1 << 54) + 1;
    assert_eq!(
        cast::<_, bf16>(&[past_tie, -past_tie, past_tie - 1]),
        [0x5e81, 0xde81, 0x5e80].map(bf16::from_bits)
    );
    let fp8 =
        Tensor::from_array([1.0625 + 2f64.powi(-40), 1.0625]).astype(DType::F8_E4M3FN).unwrap();
    assert_eq!(fp8.astype(DType::F32).unwrap().to_vec::<f32>().unwrap(), [1.125, 1.0]);
}

#[test]
fn anything_but_zero_is_true() {
    assert_eq!(cast::<_, bool>(&[0.0, -0.0, f32::NAN, 1e-45]), [false, false, true, true]);
    assert_eq!(cast::<_, bool>(&[0, 256, i64::MIN]), [false, true, true]);
}

#[test]
fn every_small_float_survives_a_trip_through_a_wide_one() {
    for name in
        crate::dtypes::names().filter(|name| name.starts_with("float") && name.contains('_'))
    {
        let count = 1usize << dtype(name).bits();
        let codes =
            Tensor::from_vec((0..count).map(|code| code as u8).collect(), &[count]).unwrap();
        let small = codes.view(dtype(name).padded()).unwrap();
        let wide = small.astype(DType::F64).unwrap();
        let back = wide.astype(dtype(name)).unwrap().astype(small.dtype()).unwrap();
        for (code, value) in
            wide.iter::<f64>().unwrap().enumerate().filter(|(_, value)| !value.is_nan())
        {
            assert_eq!(small.scalar(&[code]).unwrap(), Scalar::Float(value), "{name}");
            assert_eq!(back.as_bytes().unwrap()[code], code as u8, "{name}");
        }
    }
}

#[test]
fn one_becomes_one_between_any_two_types_that_hold_it() {
    let types: Vec<_> = crate::dtypes::names()
        .filter(|name| !name.starts_with("handle") && *name != "int1")
        .map(dtype)
        .collect();
    for &from in &types {
        let one = Tensor::from_array([1u8; 11]).astype(from).unwrap();
        for &to in &types {
            if from.is_complex() && !to.is_complex() {
                assert_fails!(one.astype(to), UnsupportedCast { .. });
            } else {
                let wide = one.astype(to).unwrap().astype(DType::COMPLEX128).unwrap();
                assert_eq!(
                    wide.to_vec::<Complex<f64>>().unwrap(),
                    [Complex::ONE; 11],
                    "{from} to {to}"
                );
            }
        }
    }
}

#[test]
fn handles_and_lanes_do_not_convert() {
    let numbers = Tensor::from_array([1u64, 2]);
    assert_fails!(numbers.astype(DType::HANDLE), UnsupportedCast { .. });
    assert_fails!(numbers.view(DType::HANDLE).unwrap().astype(DType::U64), UnsupportedCast { .. });
    assert_fails!(numbers.astype(dtype("uint64x2")), UnsupportedCast { .. });
}
