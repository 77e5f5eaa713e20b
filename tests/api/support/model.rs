//! What a copy should do, one scalar at a time and without the crate's help.

use dlbridge::ffi::DLDataType;
use dlbridge::{DType, bf16, f16};

use super::arena::Arena;

pub fn read_bits(bytes: &[u8], position: usize, bits: usize) -> u128 {
    let touched = &bytes[position / 8..(position + bits).div_ceil(8)];
    let word = touched.iter().rev().fold(0, |word, &byte| word << 8 | u128::from(byte));
    word >> (position % 8) & u128::MAX >> (128 - bits)
}

pub fn write_bits(bytes: &mut [u8], position: usize, bits: usize, value: u128) {
    if bits >= 8 {
        return bytes[position / 8..][..bits / 8].copy_from_slice(&value.to_le_bytes()[..bits / 8]);
    }
    for bit in 0..bits {
        let (byte, shift) = (&mut bytes[(position + bit) / 8], (position + bit) % 8);
        *byte = *byte & !(1 << shift) | ((value >> bit) as u8 & 1) << shift;
    }
}

/// The scalar formats whose casts the model knows.
#[derive(Clone, Copy, PartialEq)]
enum Format {
    Bool,
    Int {
        bits: usize,
        signed: bool,
    },
    Float {
        bits: usize,
    },
    Bfloat,
    /// `float4_e2m1fn`, as a source only.
    Fp4,
    Complex {
        part: usize,
    },
    Other,
}

#[derive(Clone, Copy)]
enum Value {
    Int(i128),
    Float(f64),
}

fn lane_bits(dtype: DType) -> usize {
    DLDataType::from(dtype).bits.into()
}

/// Rounds to a 16-bit float by choosing among the neighbours of a first guess.
fn nearest(value: Value, guess: u16, decode: fn(u16) -> f64, infinity: u16) -> u16 {
    let (approximate, rest) = match value {
        Value::Float(value) => (value, 0.0),
        Value::Int(value) => (value as f64, (value.abs() - value.abs() as f64 as i128) as f64),
    };
    if approximate.is_nan() {
        return guess;
    }
    // Infinity rounds as if it were the number after the greatest.
    let magnitude = |code| {
        if code == infinity { 2.0 * decode(code - 1) - decode(code - 2) } else { decode(code) }
    };
    let mut code = (guess & 0x7fff).saturating_sub(1);
    while code < infinity {
        let past_midpoint =
            approximate.abs() - (magnitude(code) + magnitude(code + 1)) / 2.0 + rest;
        if past_midpoint < 0.0 || past_midpoint == 0.0 && code.is_multiple_of(2) {
            break;
        }
        code += 1;
    }
    guess & 0x8000 | code
}

impl Format {
    fn of(dtype: DType) -> Self {
        let bits = lane_bits(dtype);
        match DLDataType::from(dtype).code.0 {
            code @ (0 | 1) => Self::Int { bits, signed: code == 0 },
            2 => Self::Float { bits },
            4 => Self::Bfloat,
            5 => Self::Complex { part: bits / 2 },
            6 => Self::Bool,
            17 => Self::Fp4,
            _ => Self::Other,
        }
    }

    fn decode(self, code: u128) -> Value {
        match self {
            Self::Bool => Value::Int((code != 0).into()),
            Self::Int { bits, signed: true } if code >> (bits - 1) == 1 => {
                Value::Int(code as i128 - (1 << bits))
            }
            Self::Int { .. } => Value::Int(code as i128),
            Self::Float { bits: 16 } => Value::Float(f16::from_bits(code as u16).into()),
            Self::Float { bits: 32 } => Value::Float(f32::from_bits(code as u32).into()),
            Self::Float { .. } => Value::Float(f64::from_bits(code as u64)),
            Self::Bfloat => Value::Float(bf16::from_bits(code as u16).into()),
            Self::Fp4 => {
                let magnitude = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code as usize % 8];
                Value::Float(if code < 8 { magnitude } else { -magnitude })
            }
            Self::Complex { .. } | Self::Other => unreachable!("the model has no such cast"),
        }
    }

    fn encode(self, value: Value) -> u128 {
        let (single, double) = match value {
            Value::Int(value) => (value as f32, value as f64),
            Value::Float(value) => (value as f32, value),
        };
        match (self, value) {
            (Self::Bool, _) => (double != 0.0).into(),
            (Self::Int { bits, .. }, Value::Int(value)) => value as u128 % (1 << bits),
            (Self::Int { bits, signed }, Value::Float(value)) => {
                let least = if signed { -(1 << (bits - 1)) } else { 0 };
                self.encode(Value::Int((value as i128).clamp(least, least + (1 << bits) - 1)))
            }
            (Self::Float { bits: 16 }, _) => nearest(
                value,
                f16::from_f32(single).to_bits(),
                |code| f16::from_bits(code).into(),
                0x7c00,
            )
            .into(),
            (Self::Bfloat, _) => nearest(
                value,
                bf16::from_f32(single).to_bits(),
                |code| bf16::from_bits(code).into(),
                0x7f80,
            )
            .into(),
            (Self::Float { bits: 32 }, _) => single.to_bits().into(),
            (Self::Float { .. }, _) => double.to_bits().into(),
            _ => unreachable!("the model has no such cast"),
        }
    }

    fn is_nan(self, code: u128) -> bool {
        matches!(self, Self::Float { .. } | Self::Bfloat)
            && matches!(self.decode(code), Value::Float(value) if value.is_nan())
    }

    /// The format and the number of the real numbers in a lane.
    fn parts(self) -> (Self, usize) {
        match self {
            Self::Complex { part } => (Self::Float { bits: part }, 2),
            _ => (self, 1),
        }
    }
}

/// Asserts that copying `src` to `dst` gives the model's result, and changes no other bit.
#[track_caller]
pub fn assert_copies(dst: &mut Arena, src: &Arena) {
    let mut expected = dst.bytes().to_vec();
    dst.write(|dst| dst.copy_from(&src.tensor)).unwrap();

    let (from, to) = (src.tensor.dtype(), dst.tensor.dtype());
    let ((source, inputs), (target, outputs)) = (Format::of(from).parts(), Format::of(to).parts());
    let (src_bits, dst_bits) = (lane_bits(from) / inputs, lane_bits(to) / outputs);
    let (input, output) = (src.bytes(), dst.bytes());
    for (read, written) in src.positions().into_iter().zip(dst.positions()) {
        if from == to && !to.is_packed() && source != Format::Bool {
            expected[written / 8..][..to.bits() / 8]
                .copy_from_slice(&input[read / 8..][..to.bits() / 8]);
            continue;
        }
        for lane in 0..usize::from(to.lanes()) {
            for part in 0..outputs {
                let written = written + (lane * outputs + part) * dst_bits;
                let code = || read_bits(input, read + (lane * inputs + part) * src_bits, src_bits);
                let mut value = match () {
                    _ if part >= inputs => 0,
                    _ if from.unpadded() == to.unpadded() && source != Format::Bool => code(),
                    _ => target.encode(source.decode(code())),
                };
                // Any NaN will do for a NaN.
                if target.is_nan(value) && target.is_nan(read_bits(output, written, dst_bits)) {
                    value = read_bits(output, written, dst_bits);
                }
                // A padded scalar has its byte to itself, and clears the rest of it.
                let width = if to.is_padded() && to.lanes() == 1 { 8 } else { dst_bits };
                write_bits(&mut expected, written, width, value);
            }
        }
    }
    if output != expected {
        let at =
            output.iter().zip(&expected).position(|(found, expected)| found != expected).unwrap();
        panic!(
            "byte {at} is {:#x}, not {:#x}, after {:?} went to {:?}",
            output[at], expected[at], src.tensor, dst.tensor
        );
    }
}
