//! The arithmetic of every cast.

use half::f16;

use super::step::{Map, Step};
use crate::dtype::Lane;

/// The [`Step`] that applies a closure-like function.
macro_rules! map {
    (|$value:ident: $from:ty| -> $to:ty $body:block) => {
        map!(of, |$value: $from| -> $to $body)
    };
    ($make:ident, |$value:ident: $from:ty| -> $to:ty $body:block) => {{
        struct Function;
        impl Map for Function {
            type From = $from;
            type To = $to;

            #[inline(always)]
            #[allow(clippy::unnecessary_cast, reason = "some expansions cast a type to itself")]
            fn apply($value: $from) -> $to $body
        }
        Step::$make::<Function>()
    }};
}

/// Evaluates `$body` with `$alias` as the Rust type of a format known only at run time.
macro_rules! with_type {
    ($alias:ident = integer($lane:expr) => $body:expr) => {
        with_type!($alias, $lane, $body; Lane::I8 => i8, Lane::I16 => i16, Lane::I32 => i32,
            Lane::I64 => i64, Lane::U8 => u8, Lane::U16 => u16, Lane::U32 => u32, Lane::U64 => u64)
    };
    ($alias:ident = float($lane:expr) => $body:expr) => {
        with_type!($alias, $lane, $body; Lane::F32 => f32, Lane::F64 => f64)
    };
    ($alias:ident = bytes($size:expr) => $body:expr) => {
        with_type!($alias, $size, $body; 1 => u8, 2 => u16, 4 => u32, 8 => u64)
    };
    ($alias:ident, $key:expr, $body:expr; $($pattern:pat => $type:ty),*) => {
        match $key {
            $($pattern => {
                type $alias = $type;
                $body
            })*
            other => unreachable!("{other:?} is not of this family"),
        }
    };
}

/// Evaluates `$body` with `$name` as a constant for a format known only at run time.
macro_rules! with_constant {
    ($name:ident = minifloat($lane:expr) => $body:expr) => {
        with_constant!($name, $lane, $body; E3m4 E4m3 E4m3b11fnuz E4m3fn E4m3fnuz E5m2 E5m2fnuz
            E8m0fnu E2m3fn E3m2fn E2m1fn)
    };
    ($name:ident = narrow_integer($lane:expr) => $body:expr) => {
        with_constant!($name, $lane, $body; I1 I2 I4 U1 U2 U4)
    };
    ($name:ident, $lane:expr, $body:expr; $($variant:ident)*) => {
        match $lane {
            $(Lane::$variant => {
                const $name: Lane = Lane::$variant;
                $body
            })*
            other => unreachable!("{other:?} is not of this family"),
        }
    };
}

pub(super) fn swap_bytes(size: usize) -> Option<Step> {
    (size > 1).then(|| with_type!(T = bytes(size) => map!(|x: T| -> T { x.swap_bytes() })))
}

pub(super) fn negate(native: Lane) -> Step {
    if native.is_integer() {
        with_type!(T = bytes(native.size()) => map!(|x: T| -> T { x.wrapping_neg() }))
    } else {
        with_type!(T = float(native) => map!(|x: T| -> T { -x }))
    }
}

pub(super) fn conjugate(part: Lane) -> Step {
    with_type!(T = float(part) => map!(|z: [T; 2]| -> [T; 2] { [z[0], -z[1]] }))
}

pub(super) fn add_imaginary_zero(size: usize) -> Step {
    with_type!(T = bytes(size) => map!(|x: T| -> [T; 2] { [x, 0] }))
}

/// A machine type that holds every value of `lane`, and the step to it if `lane` is not one.
pub(super) fn widen(lane: Lane) -> (Lane, Option<Step>) {
    let (native, step) = match lane {
        Lane::Bool => (Lane::U8, map!(|x: u8| -> u8 { (x != 0).into() })),
        Lane::F16 => (Lane::F32, map!(of_f16, |x: f16| -> f32 { x.to_f32_const() })),
        Lane::Bf16 => (Lane::F32, map!(|x: u16| -> u32 { u32::from(x) << 16 })),
        _ if lane.minifloat().is_some() => {
            let step = with_constant!(LANE = minifloat(lane) => {
                static VALUES: [f32; 256] = LANE.minifloat().unwrap().decode_all();
                map!(|x: u8| -> f32 { VALUES[x as usize] })
            });
            (Lane::F32, step)
        }
        _ if lane.bits() < 8 => {
            let step = with_constant!(LANE = narrow_integer(lane) => map!(|x: u8| -> i8 {
                let unused = 8 - LANE.bits();
                if LANE.is_signed_integer() {
                    (x << unused) as i8 >> unused
                } else {
                    (x << unused >> unused) as i8
                }
            }));
            (Lane::I8, step)
        }
        _ => return (lane, None),
    };
    (native, Some(step))
}

/// The steps from a machine type to any real format.
pub(super) fn narrow(native: Lane, to: Lane) -> [Option<Step>; 3] {
    match to {
        Lane::Bool => [Some(is_nonzero(native)), None, None],
        Lane::F32 | Lane::F64 => [convert(native, to), None, None],
        _ if to.is_integer() && to.bits() >= 8 => [convert(native, to), None, None],
        _ if to.is_integer() => {
            let fit = with_constant!(LANE = narrow_integer(to) => {
                const MASK: i8 = (1 << LANE.bits()) - 1;
                const RANGE: (i128, i128) = LANE.integer_range();
                if native.is_integer() {
                    map!(|x: i8| -> i8 { x & MASK })
                } else {
                    map!(|x: i8| -> i8 { x.clamp(RANGE.0 as i8, RANGE.1 as i8) & MASK })
                }
            });
            [convert(native, Lane::I8), Some(fit), None]
        }
        _ => {
            let [first, second] = round_to_odd_f32(native);
            [first, second, Some(round_f32(to))]
        }
    }
}

fn is_nonzero(native: Lane) -> Step {
    if native.is_integer() {
        with_type!(T = bytes(native.size()) => map!(|x: T| -> u8 { (x != 0).into() }))
    } else {
        with_type!(T = float(native) => map!(|x: T| -> u8 { (x != 0.0).into() }))
    }
}

/// Between machine types, with the meaning of Rust's `as`.
fn convert(from: Lane, to: Lane) -> Option<Step> {
    Some(match (from.is_integer(), to.is_integer()) {
        (a, b) if a == b && from.size() == to.size() => return None,
        (true, true) => with_type!(A = integer(from) => with_type!(B = bytes(to.size()) => {
            map!(|x: A| -> B { x as B })
        })),
        (true, false) => with_type!(A = integer(from) => with_type!(B = float(to) => {
            if const { A::BITS == 64 } { map!(wide, |x: A| -> B { x as B }) } else { map!(|x: A| -> B { x as B }) }
        })),
        (false, false) if to == Lane::F32 => map!(|x: f64| -> f32 { x as f32 }),
        (false, false) => map!(|x: f32| -> f64 { x.into() }),
        (false, true) => with_type!(A = float(from) => with_type!(B = integer(to) => {
            // `as` saturates too, but one element at a time.
            map!(wide, |x: A| -> B {
                if B::BITS < 32 {
                    let inside = if x.is_nan() { 0.0 } else { x };
                    let inside = if inside > B::MIN as A { inside } else { B::MIN as A };
                    let inside = if inside < B::MAX as A { inside } else { B::MAX as A };
                    // SAFETY: `inside` is not NaN, and lies from the least `B` to the greatest.
                    return unsafe { inside.to_int_unchecked::<i32>() } as B;
                }
                const LIMIT: A = (B::MAX as u128 + 1) as A;
                let inside = if x < LIMIT { x } else { 0.0 };
                let inside = if inside > B::MIN as A { inside } else { B::MIN as A };
                // SAFETY: `inside` is not NaN, and lies from the least `B` to below the limit.
                if x >= LIMIT { B::MAX } else { unsafe { inside.to_int_unchecked() } }
            })
        })),
    })
}

/// To `f32` by truncating and setting the last bit if anything was lost. Rounding that to a format
/// at least two bits narrower gives what rounding the original once would.
fn round_to_odd_f32(native: Lane) -> [Option<Step>; 2] {
    #[inline(always)]
    fn odd_f64(magnitude: u64) -> f64 {
        let sticky = u64::from(magnitude & 0x7ff != 0) << 11;
        (if magnitude >> 53 == 0 { magnitude } else { magnitude & !0x7ff | sticky }) as f64
    }
    let to_f64 = match native {
        Lane::F64 => None,
        Lane::I32 | Lane::U32 => convert(native, Lane::F64),
        Lane::U64 => Some(map!(|x: u64| -> f64 { odd_f64(x) })),
        Lane::I64 => Some(map!(|x: i64| -> f64 {
            if x < 0 { -odd_f64(x.unsigned_abs()) } else { odd_f64(x as u64) }
        })),
        _ => return [convert(native, Lane::F32), None],
    };
    [to_f64, Some(map!(|x: f64| -> f32 { odd_f32(x) }))]
}

/// What [`round_to_odd_f32`] makes of one value.
#[inline(always)]
pub(in crate::copy) fn odd_f32(x: f64) -> f32 {
    let nearest = x as f32;
    let (rounded, exact) = (f64::from(nearest).abs(), x.abs());
    let truncated = nearest.to_bits() - u32::from(rounded > exact);
    f32::from_bits(truncated | u32::from(rounded > exact) | u32::from(rounded < exact))
}

fn round_f32(to: Lane) -> Step {
    match to {
        Lane::F16 => map!(of_f16, |x: f32| -> f16 { f16::from_f32_const(x) }),
        Lane::Bf16 => map!(|x: f32| -> u16 {
            let bits = x.to_bits();
            let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
            ((if x.is_nan() { bits | 0x0040_0000 } else { rounded }) >> 16) as u16
        }),
        _ => with_constant!(LANE = minifloat(to) => map!(|x: f32| -> u8 {
            const { LANE.minifloat().unwrap() }.encode(x)
        })),
    }
}
