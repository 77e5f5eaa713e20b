//! Copies, casts and writes, and what the model expects of each.

use dlbridge::ffi::DLDataType;
use dlbridge::{DType, DTypeKind, ErrorKind, Scalar, Tensor, Tolerance};

use crate::model::{Model, resolve};
use crate::producer::Memory;

/// A host tensor of a size that is quick to copy, and its model.
pub struct Subject<'a> {
    pub tensor: &'a Tensor,
    pub model: Model,
    pub memory: &'a Memory,
}

/// Which NaN a cast gives is not promised.
fn assert_same_values(found: &Tensor, expected: &Tensor) {
    assert_eq!(found.spec(), expected.spec());
    let exact = Tolerance { rtol: 0.0, atol: 0.0, equal_nan: true };
    assert!(found.allclose(expected, exact).unwrap(), "{found} is not {expected}");
}

/// The cast of one value, for the types that Rust has.
fn cast(value: Scalar, to: DType) -> Option<Scalar> {
    let DLDataType { code, bits, .. } = to.into();
    let least = || if code.0 == 0 { -1i128 << (bits - 1) } else { 0 };
    Some(match (value, code.0, bits) {
        (Scalar::Bool(value), ..) => return cast(Scalar::Int(value.into()), to),
        (Scalar::Int(value), 0 | 1, _) => {
            Scalar::Int((value - least()).rem_euclid(1 << bits) + least())
        }
        (Scalar::Float(value), 0 | 1, _) => {
            Scalar::Int((value as i128).clamp(least(), least() + (1 << bits) - 1))
        }
        (Scalar::Int(value), 2, 32) => (value as f32).into(),
        (Scalar::Int(value), 2, 64) => (value as f64).into(),
        (Scalar::Float(value), 2, 32) if !value.is_nan() => (value as f32).into(),
        (Scalar::Float(value), 2, 64) if !value.is_nan() => value.into(),
        (Scalar::Int(value), 6, _) => (value != 0).into(),
        (Scalar::Float(value), 6, _) => (value != 0.0).into(),
        _ => return None,
    })
}

impl Subject<'_> {
    fn bits(&self) -> usize {
        self.tensor.dtype().bits()
    }

    fn bytes(&self) -> Vec<u8> {
        self.model.read(&self.memory.snapshot(), self.bits())
    }

    /// What a copy makes of `bytes`: it writes each bool as 0 or 1.
    fn copied(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        if self.tensor.dtype().kind() == DTypeKind::Bool {
            bytes.iter_mut().for_each(|byte| *byte = (*byte).min(1));
        }
        bytes
    }

    /// The elements as the model finds them, in clean memory.
    fn gathered(&self) -> Tensor {
        Tensor::from_bytes(&self.bytes(), &self.model.shape, self.tensor.dtype()).unwrap()
    }

    pub fn copy(&self) {
        let expected = self.copied(self.bytes());
        assert_eq!(self.tensor.to_bytes().unwrap(), expected);
        assert_eq!(self.tensor.copy().unwrap().as_bytes().unwrap(), expected);
        let values = |tensor: &Tensor| tensor.to_string().split("device").next().map(String::from);
        assert_eq!(values(self.tensor), values(&self.gathered()));
    }

    pub fn cast(&self, to: DType) {
        let (found, clean) = (self.tensor.astype(to), self.gathered());
        let found = match found {
            Ok(found) => found,
            Err(error) => {
                return assert!(matches!(error.kind(), ErrorKind::UnsupportedCast { .. }));
            }
        };
        assert_same_values(&found, &clean.astype(to).unwrap());
        if to.lanes() == 1 {
            let [input, output] = [clean, found].map(|side| side.to_shape(&[-1]).unwrap());
            for at in (0..input.len()).step_by(input.len() / 64 + 1) {
                if let Some(expected) = cast(input.scalar(&[at]).unwrap(), to) {
                    assert_eq!(output.scalar(&[at]).unwrap(), expected);
                }
            }
        }
    }

    pub fn concat(&self, axis: isize) {
        let joined = Tensor::concat([self.tensor; 2], axis);
        let Some(axis) = resolve(axis, self.model.shape.len()) else {
            return assert!(joined.is_err());
        };
        let Model { mut shape, cells } = self.model.clone();
        let run = shape[axis..].iter().product::<usize>().max(1);
        let cells = cells.chunks(run).flat_map(|run| run.repeat(2)).collect();
        shape[axis] *= 2;
        let (joined, model) = (joined.unwrap(), Model { shape, cells });
        assert_eq!(joined.shape(), model.shape);
        assert_eq!(
            joined.as_bytes().unwrap(),
            self.copied(model.read(&self.memory.snapshot(), self.bits()))
        );
    }

    /// Runs `write`, and checks that it changed no other bits, and none at all if it failed.
    fn write(
        &self,
        write: impl FnOnce(&mut dlbridge::TensorMut<'_>) -> dlbridge::Result<()>,
    ) -> bool {
        // SAFETY: no slice is borrowed, and there is one thread.
        let guard = unsafe { self.tensor.assume_exclusive() };
        assert_eq!(guard.is_err(), self.tensor.is_readonly() || self.model.is_self_overlapping());
        let mut expected = self.memory.snapshot();
        let is_written = guard.and_then(|mut guard| write(&mut guard)).is_ok();
        if is_written {
            self.model.write(&mut expected, self.bits(), &self.bytes());
        }
        assert_eq!(self.memory.snapshot(), expected);
        is_written
    }

    /// `src` lies in the same memory, so the two may overlap in any way.
    pub fn assign(&self, src: &Self) {
        let aside = src.gathered();
        if !self.write(|dst| dst.copy_from(src.tensor)) {
            return;
        }
        let surplus = aside.ndim().saturating_sub(self.tensor.ndim());
        let aside = aside.slice(&vec![0.into(); surplus]).unwrap();
        let expected = aside.astype(self.tensor.dtype()).unwrap();
        assert_same_values(&self.gathered(), &expected.broadcast_to(&self.model.shape).unwrap());
    }

    pub fn fill(&self, value: i8) {
        if self.write(|dst| dst.fill(value)) && self.tensor.dtype().lanes() == 1 {
            let expected = Tensor::from_array(value).astype(self.tensor.dtype()).unwrap();
            assert_same_values(
                &self.gathered(),
                &expected.broadcast_to(&self.model.shape).unwrap(),
            );
        }
    }
}
