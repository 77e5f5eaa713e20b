//! The table of scalar formats that a lane of a data type can have.

use super::DType;
use super::minifloat::{Minifloat, Specials};

macro_rules! lanes {
    ($($variant:ident $(as $constant:ident)? = ($code:literal, $bits:literal), $name:literal;)*) => {
        /// The format of one scalar.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub(crate) enum Lane {
            $($variant,)*
        }

        impl Lane {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant,)*];

            /// DLPack's type code.
            // These two are tables, as a match that is inlined becomes an indirect jump.
            #[inline]
            pub(crate) const fn code(self) -> u8 {
                (&[$($code,)*])[self as usize]
            }

            #[inline]
            pub(crate) const fn bits(self) -> usize {
                (&[$($bits as u8,)*])[self as usize] as usize
            }

            pub(crate) const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            #[inline]
            pub(crate) const fn from_code(code: u8, bits: u8) -> Option<Self> {
                match (code, bits) {
                    $(($code, $bits) => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }

        impl DType {
            $($(
                #[doc = concat!("`", $name, "`")]
                pub const $constant: Self = Self::of_lane(Lane::$variant);
            )?)*
        }
    };
}

lanes! {
    F32 as F32 = (2, 32), "float32";
    F64 as F64 = (2, 64), "float64";
    F16 as F16 = (2, 16), "float16";
    Bf16 as BF16 = (4, 16), "bfloat16";
    Bool as BOOL = (6, 8), "bool";
    I8 as I8 = (0, 8), "int8";
    I16 as I16 = (0, 16), "int16";
    I32 as I32 = (0, 32), "int32";
    I64 as I64 = (0, 64), "int64";
    U8 as U8 = (1, 8), "uint8";
    U16 as U16 = (1, 16), "uint16";
    U32 as U32 = (1, 32), "uint32";
    U64 as U64 = (1, 64), "uint64";
    C32 as COMPLEX32 = (5, 32), "complex32";
    C64 as COMPLEX64 = (5, 64), "complex64";
    C128 as COMPLEX128 = (5, 128), "complex128";
    Bc32 as BCOMPLEX32 = (18, 32), "bcomplex32";
    E3m4 as F8_E3M4 = (7, 8), "float8_e3m4";
    E4m3 as F8_E4M3 = (8, 8), "float8_e4m3";
    E4m3b11fnuz as F8_E4M3B11FNUZ = (9, 8), "float8_e4m3b11fnuz";
    E4m3fn as F8_E4M3FN = (10, 8), "float8_e4m3fn";
    E4m3fnuz as F8_E4M3FNUZ = (11, 8), "float8_e4m3fnuz";
    E5m2 as F8_E5M2 = (12, 8), "float8_e5m2";
    E5m2fnuz as F8_E5M2FNUZ = (13, 8), "float8_e5m2fnuz";
    E8m0fnu as F8_E8M0FNU = (14, 8), "float8_e8m0fnu";
    E2m3fn as F6_E2M3FN = (15, 6), "float6_e2m3fn";
    E3m2fn as F6_E3M2FN = (16, 6), "float6_e3m2fn";
    E2m1fn as F4_E2M1FN = (17, 4), "float4_e2m1fn";
    I1 as I1 = (0, 1), "int1";
    I2 as I2 = (0, 2), "int2";
    I4 as I4 = (0, 4), "int4";
    U1 as U1 = (1, 1), "uint1";
    U2 as U2 = (1, 2), "uint2";
    U4 as U4 = (1, 4), "uint4";
    Handle8 = (3, 8), "handle8";
    Handle16 = (3, 16), "handle16";
    Handle32 = (3, 32), "handle32";
    Handle64 as HANDLE = (3, 64), "handle64";
    Handle128 = (3, 128), "handle128";
}

impl Lane {
    pub(crate) const fn is_signed_integer(self) -> bool {
        self.code() == 0
    }

    pub(crate) const fn is_integer(self) -> bool {
        self.code() <= 1
    }

    pub(crate) const fn is_handle(self) -> bool {
        self.code() == 3
    }

    /// The whole bytes that hold one scalar on its own.
    pub(crate) const fn size(self) -> usize {
        self.bits().div_ceil(8)
    }

    /// The least and the greatest value of an integer format.
    pub(crate) const fn integer_range(self) -> (i128, i128) {
        if self.is_signed_integer() {
            (-(1 << (self.bits() - 1)), (1 << (self.bits() - 1)) - 1)
        } else {
            (0, (1 << self.bits()) - 1)
        }
    }

    /// The format of the two parts of a complex number.
    #[inline]
    pub(crate) const fn complex_part(self) -> Option<Self> {
        match self {
            Self::C32 => Some(Self::F16),
            Self::Bc32 => Some(Self::Bf16),
            Self::C64 => Some(Self::F32),
            Self::C128 => Some(Self::F64),
            _ => None,
        }
    }

    /// The encoding of a float of eight bits or fewer.
    pub(crate) const fn minifloat(self) -> Option<Minifloat> {
        use Specials::*;
        let (mantissa_bits, bias, specials) = match self {
            Self::E3m4 => (4, 3, Ieee),
            Self::E4m3 => (3, 7, Ieee),
            Self::E4m3b11fnuz => (3, 11, NanForNegativeZero),
            Self::E4m3fn => (3, 7, NanForAllOnes),
            Self::E4m3fnuz => (3, 8, NanForNegativeZero),
            Self::E5m2 => (2, 15, Ieee),
            Self::E5m2fnuz => (2, 16, NanForNegativeZero),
            Self::E8m0fnu => (0, 127, ExponentOnly),
            Self::E2m3fn => (3, 1, FiniteOnly),
            Self::E3m2fn => (2, 3, FiniteOnly),
            Self::E2m1fn => (1, 1, FiniteOnly),
            _ => return None,
        };
        Some(Minifloat { bits: self.bits() as u32, mantissa_bits, bias, specials })
    }
}
