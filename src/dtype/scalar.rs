//! One value of any data type.

use std::fmt;

use half::{bf16, f16};
use num_complex::Complex;

use super::Lane;

/// A value whose type is known only at run time. Every data type's values fit without rounding.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Scalar {
    /// A boolean.
    Bool(bool),
    /// An integer of any width and sign, or the bits of an opaque handle.
    Int(i128),
    /// A float of any width.
    Float(f64),
    /// A complex number of any width.
    Complex(Complex<f64>),
}

impl Scalar {
    /// The value that `lane` stores as the low bits of `bits`. The others are ignored.
    pub(crate) fn decode(lane: Lane, bits: u128) -> Self {
        let unused = 128 - lane.bits();
        match lane {
            Lane::Bool => Self::Bool(bits as u8 != 0),
            _ if lane.is_signed_integer() => Self::Int((bits << unused) as i128 >> unused),
            _ if lane.is_integer() || lane.is_handle() => {
                Self::Int((bits << unused >> unused) as _)
            }
            _ => match lane.complex_part() {
                Some(part) => {
                    let (re, im) = (bits, bits >> part.bits());
                    Self::Complex(Complex::new(decode_float(part, re), decode_float(part, im)))
                }
                None => Self::Float(decode_float(lane, bits)),
            },
        }
    }
}

fn decode_float(lane: Lane, bits: u128) -> f64 {
    match (lane, lane.minifloat()) {
        (_, Some(format)) => format.decode(bits as u8).into(),
        (Lane::F16, _) => f16::from_bits(bits as u16).into(),
        (Lane::Bf16, _) => bf16::from_bits(bits as u16).into(),
        (Lane::F32, _) => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits as u64),
    }
}

macro_rules! scalars_from {
    ($variant:ident: $($type:ty),*) => {$(
        impl From<$type> for Scalar {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

scalars_from!(Bool: bool);
scalars_from!(Int: i8, i16, i32, i64, u8, u16, u32, u64);
scalars_from!(Float: f16, bf16, f32, f64);

impl<T: Into<f64>> From<Complex<T>> for Scalar {
    fn from(value: Complex<T>) -> Self {
        Self::Complex(Complex::new(value.re.into(), value.im.into()))
    }
}

/// A float that an `f32` can hold prints as that would, unless the alternate form `{:#}` is asked for.
impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A widened f32 prints as 0.1, not as 0.10000000149011612.
        let is_wide = f.alternate();
        let short = |value: f64| match value as f32 {
            narrow if !is_wide && f64::from(narrow) == value => format!("{narrow:?}"),
            _ => format!("{value:?}"),
        };
        match *self {
            Self::Bool(value) => value.fmt(f),
            Self::Int(value) => value.fmt(f),
            Self::Float(value) => f.write_str(&short(value)),
            Self::Complex(Complex { re, im }) => {
                let sign = if im.is_sign_negative() { '-' } else { '+' };
                write!(f, "{}{sign}{}j", short(re), short(im.abs()))
            }
        }
    }
}
