//! Describing any format to the general cast kernel.

use crate::copy::plan::Side;
use crate::cuda::kernels::{Family, Format};
use crate::dtype::{Lane, Specials};

pub(super) fn format_of(side: Side, alignment: usize) -> Format {
    let part = side.item.complex_part().unwrap_or(side.item);
    let (family, mantissa_bits, bias) = match (part, part.minifloat()) {
        (_, Some(format)) => {
            let family = match format.specials {
                Specials::Ieee => Family::Ieee,
                Specials::NanForAllOnes => Family::NanForAllOnes,
                Specials::NanForNegativeZero => Family::NanForNegativeZero,
                Specials::FiniteOnly => Family::FiniteOnly,
                Specials::ExponentOnly => Family::ExponentOnly,
            };
            (family, format.mantissa_bits, format.bias)
        }
        (Lane::F16, _) => (Family::Ieee, 10, 15),
        (Lane::Bf16, _) => (Family::Ieee, 7, 127),
        (Lane::F32, _) => (Family::Ieee, 23, 127),
        (Lane::F64, _) => (Family::Ieee, 52, 1023),
        (Lane::Bool, _) => (Family::Bool, 0, 0),
        _ if part.is_signed_integer() => (Family::Signed, 0, 0),
        _ => (Family::Unsigned, 0, 0),
    };
    Format {
        family: family as u32,
        bits: part.bits() as u32,
        mantissa_bits,
        bias,
        parts: (side.item.bits() / part.bits()) as u32,
        packed: side.packed.into(),
        aligned: (alignment >= part.size()).into(),
    }
}
