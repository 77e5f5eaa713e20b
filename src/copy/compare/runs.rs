//! Comparing two runs of adjacent values.

use bytemuck::{Pod, pod_read_unaligned};
use num_complex::Complex;

use super::Tolerance;
use crate::Scalar;
use crate::copy::simd::Simd;
use crate::dtype::Lane;

impl Tolerance {
    fn is_exact(self) -> bool {
        self.rtol == 0.0 && self.atol == 0.0
    }

    #[inline(always)]
    fn admits_reals(self, a: f64, b: f64) -> bool {
        let within = ((a - b).abs() <= self.atol + self.rtol * b.abs()) & b.is_finite();
        (a == b) | within | (self.equal_nan & a.is_nan() & b.is_nan())
    }

    /// The difference is rounded only once it has been taken, so no digits cancel.
    #[inline(always)]
    fn admits_integers(self, difference: f64, magnitude: f64) -> bool {
        (difference == 0.0) | (difference <= self.atol + self.rtol * magnitude)
    }

    /// Exact for integers beyond the 53 bits of an `f64`.
    fn admits(self, a: Scalar, b: Scalar) -> bool {
        if let (Scalar::Int(a), Scalar::Int(b)) = (a, b) {
            return self.admits_integers(a.abs_diff(b) as f64, b.unsigned_abs() as f64);
        }
        let split = |value| match value {
            Scalar::Int(value) => {
                (Complex::from(value as f64), (value - value as f64 as i128) as f64)
            }
            Scalar::Bool(value) => (f64::from(value).into(), 0.0),
            Scalar::Float(value) => (value.into(), 0.0),
            Scalar::Complex(value) => (value, 0.0),
        };
        let ((a, a_rest), (b, b_rest)) = (split(a), split(b));
        (a == b && a_rest == b_rest)
            || (b.is_finite()
                && (a - b + (a_rest - b_rest)).norm() <= self.atol + self.rtol * b.norm())
            || (self.equal_nan && a.is_nan() && b.is_nan())
    }
}

/// The narrowest machine integer that holds both formats, if they are integers or bools.
fn common_integer(sides: [Lane; 2]) -> Option<Lane> {
    use Lane::{Bool, I8, I16, I32, I64, U8, U16, U32, U64};
    let holds = |common: &Lane| {
        sides.iter().all(|&side| match (side.is_signed_integer(), common.is_signed_integer()) {
            _ if !side.is_integer() => side == Bool,
            (true, false) => false,
            (false, true) => side.bits() < common.bits(),
            _ => side.bits() <= common.bits(),
        })
    };
    [U8, I8, U16, I16, U32, I32, I64, U64].into_iter().find(holds)
}

fn fits_f32(lane: Lane) -> bool {
    let real = lane.complex_part().unwrap_or(lane);
    !real.is_handle() && real.bits() <= if real.is_integer() { 16 } else { 32 }
}

/// How two tensors are compared.
#[derive(Clone, Copy)]
pub(super) struct Test {
    /// What each side is cast to first, which holds its values exactly.
    pub formats: [Lane; 2],
    tolerance: Tolerance,
    simd: Simd,
}

impl Test {
    pub(super) fn new(sides: [Lane; 2], tolerance: Tolerance) -> Self {
        let is_complex = sides.iter().any(|side| side.complex_part().is_some());
        let float = match (sides.into_iter().all(fits_f32), is_complex) {
            (true, false) => Lane::F32,
            (false, false) => Lane::F64,
            (true, true) => Lane::C64,
            (false, true) => Lane::C128,
        };
        let is_alike = sides[0] == sides[1];
        let formats = match common_integer(sides) {
            _ if is_alike && sides[0].is_handle() => sides,
            _ if is_alike && sides[0] == Lane::Bool && tolerance.is_exact() => sides,
            Some(common) if tolerance.is_exact() || common.bits() == 64 => [common; 2],
            _ => sides.map(|side| if matches!(side, Lane::I64 | Lane::U64) { side } else { float }),
        };
        Self { formats, tolerance, simd: Simd::detect() }
    }

    /// Whether it holds for two runs of as many values, each in its format and aligned or not.
    pub(super) fn holds(self, a: &[u8], b: &[u8]) -> bool {
        use Lane::{Bool, C64, C128, F32, F64, I64, U64};
        let Self { formats: [left, right], tolerance, simd } = self;
        let (runs, is_exact) = (Runs(a, b, simd), tolerance.is_exact());
        let is_plain_equality = is_exact && !tolerance.equal_nan;
        match (left, right) {
            (Bool, Bool) => a == b || runs.all(|a: u8, b: u8| (a == 0) == (b == 0)),
            _ if left == right && (left.is_handle() || left.is_integer() && is_exact) => a == b,
            (F32, F32) | (C64, C64) if is_plain_equality => runs.all(|a: f32, b: f32| a == b),
            (F64, F64) | (C128, C128) if is_plain_equality => runs.all(|a: f64, b: f64| a == b),
            (F32, F32) => runs.are_close::<f32, f32>(tolerance),
            (F64, F64) => runs.are_close::<f64, f64>(tolerance),
            (C64, C64) => runs.are_close_complex::<f32>(tolerance),
            (C128, C128) => runs.are_close_complex::<f64>(tolerance),
            (I64, I64) => runs.are_close_integers::<i64>(tolerance),
            (U64, U64) => runs.are_close_integers::<u64>(tolerance),
            (I64, F64) if runs.are_close::<i64, f64>(tolerance) => true,
            (F64, I64) if runs.are_close::<f64, i64>(tolerance) => true,
            (U64, F64) if runs.are_close::<u64, f64>(tolerance) => true,
            (F64, U64) if runs.are_close::<f64, u64>(tolerance) => true,
            (I64, U64) if runs.are_close::<i64, u64>(tolerance) => true,
            (U64, I64) if runs.are_close::<u64, i64>(tolerance) => true,
            _ => scalars(a, left).zip(scalars(b, right)).all(|(a, b)| tolerance.admits(a, b)),
        }
    }
}

fn scalars(run: &[u8], lane: Lane) -> impl Iterator<Item = Scalar> {
    run.chunks_exact(lane.size()).map(move |bytes| {
        let mut bits = [0; 16];
        bits[..bytes.len()].copy_from_slice(bytes);
        Scalar::decode(lane, u128::from_le_bytes(bits))
    })
}

trait Real: Pod {
    /// The value, and whether that and its difference from another such are exact.
    fn as_f64(self) -> (f64, bool);
}

impl Real for f32 {
    #[inline(always)]
    fn as_f64(self) -> (f64, bool) {
        (self.into(), true)
    }
}

impl Real for f64 {
    #[inline(always)]
    fn as_f64(self) -> (f64, bool) {
        (self, true)
    }
}

impl Real for i64 {
    #[inline(always)]
    fn as_f64(self) -> (f64, bool) {
        // AVX2 has no such conversion, but a small integer can be added to a float's mantissa.
        const BIAS: f64 = (3u64 << 51) as f64;
        let value = f64::from_bits(BIAS.to_bits().wrapping_add_signed(self)) - BIAS;
        (value, self.wrapping_add(1 << 51) as u64 >> 52 == 0)
    }
}

impl Real for u64 {
    #[inline(always)]
    fn as_f64(self) -> (f64, bool) {
        ((self as i64).as_f64().0, self >> 51 == 0)
    }
}

#[derive(Clone, Copy)]
struct Runs<'a>(&'a [u8], &'a [u8], Simd);

impl Runs<'_> {
    #[inline(always)]
    fn all<A: Pod, B: Pod>(self, holds: impl Fn(A, B) -> bool) -> bool {
        let Self(a, b, simd) = self;
        simd.vectorize(
            #[inline(always)]
            move || {
                // No early exit, so that the loop vectorises.
                let mut all = true;
                for (a, b) in a.chunks_exact(size_of::<A>()).zip(b.chunks_exact(size_of::<B>())) {
                    all &= holds(pod_read_unaligned(a), pod_read_unaligned(b));
                }
                all
            },
        )
    }

    /// A large integer makes this false, whatever the truth.
    fn are_close<A: Real, B: Real>(self, tolerance: Tolerance) -> bool {
        self.all(move |a: A, b: B| {
            let ((a, a_is_exact), (b, b_is_exact)) = (a.as_f64(), b.as_f64());
            a_is_exact & b_is_exact & tolerance.admits_reals(a, b)
        })
    }

    fn are_close_integers<T: Real + Into<i128>>(self, tolerance: Tolerance) -> bool {
        self.are_close::<T, T>(tolerance)
            || self.all(move |a: T, b: T| {
                let (a, b) = (a.into(), b.into());
                tolerance
                    .admits_integers(a.abs_diff(b) as u64 as f64, b.unsigned_abs() as u64 as f64)
            })
    }

    fn are_close_complex<T: Real + Into<f64>>(self, tolerance: Tolerance) -> bool {
        // Parts that are within half the allowance spare the two square roots.
        let is_surely_close = move |[a, ai]: [T; 2], [b, bi]: [T; 2]| {
            let [a, ai, b, bi]: [f64; 4] = [a.into(), ai.into(), b.into(), bi.into()];
            let allowance = tolerance.atol + tolerance.rtol * 0.5 * (b.abs() + bi.abs());
            ((a - b).abs() + (ai - bi).abs() <= 0.5 * allowance) & allowance.is_finite()
        };
        let scalar = |[re, im]: [T; 2]| Scalar::from(Complex::new(re, im));
        self.all(is_surely_close) || self.all(|a, b| tolerance.admits(scalar(a), scalar(b)))
    }
}
