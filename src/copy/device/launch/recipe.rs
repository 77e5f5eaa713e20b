//! A cast as the stages that the fast kernels run.

use crate::cuda::kernels::{Recipe, Stage};
use crate::dtype::Lane;

/// What a slot holds between stages.
#[derive(Clone, Copy)]
enum Held {
    Signed,
    Unsigned,
    F32,
    F64,
}

fn is_common(lane: Lane) -> bool {
    use Lane::*;
    matches!(lane, Bool | F16 | Bf16 | F32 | F64) || (lane.is_integer() && lane.bits() >= 8)
}

/// The recipe, if both formats are among bool, the integers of whole bytes, and the floats of 16
/// bits or more. Floats must differ, since they would otherwise be moved as bytes.
pub(super) fn recipe_for(from: Lane, to: Lane) -> Option<Recipe> {
    if !is_common(from) || !is_common(to) {
        return None;
    }
    let stages = if to == Lane::Bool {
        [Some(Stage::Nonzero), None, None]
    } else if (from, to) == (Lane::F16, Lane::Bf16) {
        [Some(Stage::F16ToBf16), None, None]
    } else {
        let (widening, held) = widen(from, to);
        let [converting, rounding] = narrow(held, from, to);
        [widening, converting, rounding]
    };
    let ones = |lane: Lane| u64::MAX >> (64 - lane.bits());
    let is_float = from != Lane::Bool && !from.is_integer();
    Some(Recipe {
        source_mask: ones(from) >> u32::from(is_float),
        greatest: ones(to) >> u32::from(to.is_signed_integer()),
        stages: stages.into_iter().flatten().rev().fold(0, |all, stage| all << 8 | stage as u32),
    })
}

fn widen(from: Lane, to: Lane) -> (Option<Stage>, Held) {
    match from {
        Lane::Bool => (Some(Stage::Nonzero), Held::Unsigned),
        Lane::F16 if to.is_integer() => (Some(Stage::F16ToF32AnyNan), Held::F32),
        Lane::F16 => (Some(Stage::F16ToF32), Held::F32),
        Lane::Bf16 => (Some(Stage::Bf16ToF32), Held::F32),
        Lane::F32 => (None, Held::F32),
        Lane::F64 => (None, Held::F64),
        _ if from.is_signed_integer() => {
            let needed_size = if to.is_integer() { to.size() } else { to.size().max(4) };
            ((from.size() < needed_size).then_some(Stage::ExtendSign), Held::Signed)
        }
        _ => (None, Held::Unsigned),
    }
}

fn narrow(held: Held, from: Lane, to: Lane) -> [Option<Stage>; 2] {
    use Stage::*;
    // An integer that float32 cannot hold overflows float16, but bfloat16 would be rounded twice.
    let rounds_twice = to == Lane::Bf16 && from.size() >= 4;
    let converting = match (held, to) {
        (Held::Signed | Held::Unsigned, _) if to.is_integer() => None,
        (Held::Signed, Lane::F64) => Some(SignedToF64),
        (Held::Signed, _) => Some(if rounds_twice { SignedToOddF32 } else { SignedToF32 }),
        (Held::Unsigned, Lane::F64) => Some(UnsignedToF64),
        (Held::Unsigned, _) => Some(if rounds_twice { UnsignedToOddF32 } else { UnsignedToF32 }),
        (Held::F32, Lane::F16 | Lane::Bf16 | Lane::F32) | (Held::F64, Lane::F64) => None,
        (Held::F32, Lane::F64) => Some(F32ToF64),
        (Held::F32, _) => Some(if to.is_signed_integer() { F32ToSigned } else { F32ToUnsigned }),
        (Held::F64, Lane::F16 | Lane::Bf16) => Some(F64ToOddF32),
        (Held::F64, Lane::F32) => Some(F64ToF32),
        (Held::F64, _) => Some(if to.is_signed_integer() { F64ToSigned } else { F64ToUnsigned }),
    };
    let may_be_nan = matches!(held, Held::F32 | Held::F64);
    let rounding = match to {
        Lane::F16 => Some(if may_be_nan { F32ToF16 } else { NumberToF16 }),
        Lane::Bf16 if from.size() == 1 => Some(ExactToBf16),
        Lane::Bf16 => Some(if may_be_nan { F32ToBf16 } else { NumberToBf16 }),
        _ => None,
    };
    [converting, rounding]
}
