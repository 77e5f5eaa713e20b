//! The Rust types that a tensor's elements can be read as.

use half::{bf16, f16};
use num_complex::Complex;

use super::DType;

/// A Rust type with the memory layout of a [`DType`].
///
/// Sealed, because typed access trusts that no implementor has padding and that every bit pattern
/// is a value of each one but `bool`.
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// The matching data type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {
        /// A type of the same layout for which every bit pattern is a value.
        type Stored: Copy;

        fn from_stored(stored: Self::Stored) -> Self;
    }
}

macro_rules! elements {
    ($($type:ty => $dtype:ident,)*) => {$(
        impl sealed::Sealed for $type {
            type Stored = Self;

            #[inline]
            fn from_stored(stored: Self) -> Self {
                stored
            }
        }

        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements! {
    i8 => I8, i16 => I16, i32 => I32, i64 => I64,
    u8 => U8, u16 => U16, u32 => U32, u64 => U64,
    f16 => F16, bf16 => BF16, f32 => F32, f64 => F64,
    Complex<f16> => COMPLEX32, Complex<bf16> => BCOMPLEX32,
    Complex<f32> => COMPLEX64, Complex<f64> => COMPLEX128,
}

impl sealed::Sealed for bool {
    type Stored = u8;

    #[inline]
    fn from_stored(stored: u8) -> Self {
        stored != 0
    }
}

impl Element for bool {
    const DTYPE: DType = DType::BOOL;
}
