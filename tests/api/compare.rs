//! `equals` and `allclose`.

use dlbridge::{Complex, DType, Index, Tensor, Tolerance};
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::arena::{Arena, lies, places, shapes, strides_of};
use crate::support::{assert_fails, dtype, numbered, seeded};

proptest! {
    #![proptest_config(seeded(120))]

    #[test]
    fn one_differing_element_is_found_anywhere(
        names in prop::array::uniform2(select(&["bool", "uint8", "int64", "uint64", "float16", "float64", "complex64", "uint2", "float4_e2m1fn"][..])),
        shape in shapes(50_000), lies in [lies(), lies()], place in places(), odd_one: prop::sample::Index,
    ) {
        let mut values: Vec<_> = (0..shape.iter().product::<usize>()).map(|at| at % 7 < 3).collect();
        let arena = |side: usize, values: &[bool]| {
            let mut arena = Arena::new(dtype(names[side]), &shape, &strides_of(&shape, &lies[side], false), place, 1);
            arena.write(|dst| dst.copy_from(&Tensor::from_vec(values.to_vec(), &shape).unwrap())).unwrap();
            arena
        };
        let left = arena(0, &values);
        assert!(left.tensor.equals(&arena(1, &values).tensor).unwrap());
        if !values.is_empty() {
            *odd_one.get_mut(&mut values) ^= true;
            let right = arena(1, &values);
            assert!(!left.tensor.equals(&right.tensor).unwrap());
            let within = |atol| Tolerance { atol, rtol: 0.0, equal_nan: false };
            assert!(!left.tensor.allclose(&right.tensor, within(0.9)).unwrap());
            assert!(left.tensor.allclose(&right.tensor, within(1.0)).unwrap());
        }
    }
}

fn is_close<A: dlbridge::Element, B: dlbridge::Element>(a: A, b: B, tolerance: Tolerance) -> bool {
    Tensor::from_array(a).allclose(&Tensor::from_array(b), tolerance).unwrap()
}

const EXACT: Tolerance = Tolerance { rtol: 0.0, atol: 0.0, equal_nan: false };

#[test]
fn the_relative_tolerance_is_of_the_second_value() {
    let half = Tolerance { rtol: 0.5, ..EXACT };
    assert!(is_close(1.0, 2.0, half) && !is_close(2.0, 1.0, half));
    assert!(is_close(1i64, 2i64, half) && !is_close(2i64, 1i64, half));
    assert!(is_close(Complex::new(3.0, 4.0), 0.0, Tolerance { atol: 5.0, ..EXACT }));
    assert!(!is_close(Complex::new(3.0, 4.0), 0.0, Tolerance { atol: 4.9, ..EXACT }));
}

#[test]
fn sixty_four_bit_integers_are_compared_exactly() {
    assert!(!is_close(i64::MAX, i64::MAX - 1, EXACT));
    assert!(is_close(i64::MAX, i64::MAX - 1, Tolerance { atol: 1.0, ..EXACT }));
    assert!(!is_close(-1i64, u64::MAX, Tolerance::default()));
    assert!(!is_close((1i64 << 53) + 1, 2f64.powi(53), EXACT));
    assert!(is_close(1i64 << 53, 2f64.powi(53), EXACT));
}

#[test]
fn infinities_nans_and_zeros_follow_numpy() {
    let loose = Tolerance { rtol: 1.0, atol: 1.0, equal_nan: false };
    assert!(is_close(f32::INFINITY, f64::INFINITY, EXACT));
    assert!(
        !is_close(1.0, f64::INFINITY, loose) && !is_close(f64::NEG_INFINITY, f64::INFINITY, loose)
    );
    assert!(!is_close(f32::NAN, f32::NAN, loose));
    assert!(is_close(f32::NAN, -f64::NAN, Tolerance { equal_nan: true, ..EXACT }));
    assert!(is_close(0.0, -0.0, EXACT));
}

#[test]
fn only_allclose_broadcasts() {
    let row = numbered(&[3]);
    let rows = row.broadcast_to(&[2, 3]).unwrap();
    assert!(rows.allclose(&row, EXACT).unwrap() && !rows.equals(&row).unwrap());
    assert_fails!(rows.allclose(&numbered(&[2]), EXACT), ShapeMismatch { .. });
    assert_fails!(
        row.allclose(&row, Tolerance { atol: f64::NAN, ..EXACT }),
        InvalidArgument { .. }
    );
}

#[test]
fn handles_and_vectors_compare_with_their_own_kind() {
    for name in ["handle64", "int32x2"] {
        let pairs = numbered(&[4]).view(dtype(name)).unwrap();
        assert!(pairs.equals(&pairs.copy().unwrap()).unwrap());
        assert!(!pairs.equals(&pairs.slice(&[Index::step(-1)]).unwrap()).unwrap());
        assert_fails!(pairs.equals(&pairs.view(DType::I64).unwrap()), UnsupportedCast { .. });
    }
}

#[test]
fn the_last_element_of_a_large_tensor_counts_in_every_layout() {
    let left = numbered(&[3, 1025, 513]);
    let mut right = left.astype(DType::F64).unwrap();
    for is_equal in [true, false] {
        let stored_across = right.transposed().copy().unwrap().transposed();
        for right in [&right, &stored_across] {
            assert_eq!(left.equals(right).unwrap(), is_equal);
            assert_eq!(right.transposed().equals(&left.transposed()).unwrap(), is_equal);
        }
        right.get_mut().unwrap().set(&[2, 1024, 512], -1.0).unwrap();
    }
}

#[test]
fn integers_of_different_types_are_compared_by_value() {
    assert!(!is_close(-1i8, 255u8, EXACT) && !is_close(u32::MAX, -1i32, EXACT));
    assert!(is_close(u32::MAX, i64::from(u32::MAX), EXACT) && is_close(true, 1u64, EXACT));
    assert!(!is_close((1i32 << 24) + 1, 2f32.powi(24), EXACT));
    for large in [(1u64 << 51) - 1, 1 << 51, (1 << 53) + 1, i64::MAX as u64] {
        assert!(is_close(large, large as i64, EXACT) && !is_close(large, large as i64 - 1, EXACT));
        let within = |atol| Tolerance { atol, ..EXACT };
        assert!(
            is_close(large, large + 3, within(3.0)) && !is_close(large, large + 3, within(2.9))
        );
    }
    assert!(is_close(0i32, (1i64 << 53) + 1, Tolerance { rtol: 1.0, ..EXACT }));
    assert!(!is_close(i64::MIN, i64::MAX, Tolerance { rtol: 1.9, ..EXACT }));
}
