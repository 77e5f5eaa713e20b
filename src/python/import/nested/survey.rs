//! The data type that NumPy would give to nested values, and the device that they are on.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::reader::Leaf;
use crate::copy::{check_cast, check_integer_fits};
use crate::python::casts;
use crate::python::values::errors::raise;
use crate::{DType, DTypeKind, Device, Scalar};

/// The bits of the narrowest usual float, or of each part of a complex number, that holds `dtype`.
fn float_bits(dtype: DType) -> usize {
    match (dtype.kind(), dtype.lane().bits()) {
        (DTypeKind::Complex, bits) => (bits / 2).max(32),
        (DTypeKind::Float, _) if dtype == DType::F16 => 16,
        (DTypeKind::Float, bits) => bits.max(32),
        (_, bits) => (2 * bits).clamp(16, 64),
    }
}

/// `None` for a signed type and `uint64`, which no integer type holds together.
#[inline]
fn promoted(a: DType, b: DType) -> Option<DType> {
    if a == b { Some(a) } else { common_type(a, b) }
}

fn common_type(a: DType, b: DType) -> Option<DType> {
    use DTypeKind::{Bool, Complex, Int, UInt};
    let wider = if a.lane().bits() >= b.lane().bits() { a } else { b };
    Some(match (a.kind(), b.kind()) {
        (Bool, _) => b,
        (_, Bool) => a,
        (Int, Int) | (UInt, UInt) => wider,
        (Int, UInt) | (UInt, Int) => {
            let signed_bits =
                |dtype: DType| dtype.lane().bits() << usize::from(dtype.kind() == UInt);
            let bits = signed_bits(a).max(signed_bits(b));
            [DType::I8, DType::I16, DType::I32, DType::I64]
                .into_iter()
                .find(|fit| fit.bits() >= bits)?
        }
        (first, second) => {
            match (float_bits(a).max(float_bits(b)), first == Complex || second == Complex) {
                (64, true) => DType::COMPLEX128,
                (_, true) => DType::COMPLEX64,
                (16, _) => DType::F16,
                (32, _) => DType::F32,
                _ => DType::F64,
            }
        }
    })
}

/// What the first walk finds.
#[derive(Default)]
pub(super) struct Survey {
    /// The common type of all but the integers that are numbers, and of those.
    others: Option<DType>,
    integers: Option<DType>,
    /// The range of those integers, and whether it alone can choose their type.
    least: i128,
    greatest: i128,
    mixes_signs: bool,
    pub device: Option<Device>,
    /// Among the numbers or the arrays.
    pub met_integers: bool,
}

impl Survey {
    #[inline]
    pub(super) fn note(&mut self, leaf: Leaf<'_>) {
        let (dtype, device) = match &leaf {
            // The first of its class has been noted, so only its range is news.
            Leaf::Run(run) => {
                let dtype = run.integer_dtype();
                let ends = run.integer_range().filter(|_| dtype != DType::BOOL);
                return (ends.into_iter().flatten())
                    .for_each(|end| self.note(Leaf::Number(end.into(), dtype)));
            }
            Leaf::Number(_, dtype) | Leaf::OnHost(dtype) => (*dtype, Device::CPU),
            Leaf::Array(source) => (source.dtype(), source.tensor.device().for_copies()),
        };
        self.device =
            Some(if self.device.is_none_or(|all| all == device) { device } else { Device::CPU });
        self.met_integers |= dtype.lane().is_integer();
        if let Leaf::Number(Scalar::Int(value), _) = leaf {
            (self.least, self.greatest) = (value.min(self.least), value.max(self.greatest));
            let common = promoted(self.integers.unwrap_or(dtype), dtype);
            self.mixes_signs |= common.is_none();
            self.integers = common.or(Some(DType::I64));
        } else {
            self.others = promoted(self.others.unwrap_or(dtype), dtype).or(Some(DType::F64));
        }
    }

    pub(super) fn dtype(&self, wanted: Option<DType>) -> PyResult<DType> {
        let Self { least, greatest, .. } = *self;
        let holds = |dtype: &DType| {
            check_integer_fits(least, *dtype).and(check_integer_fits(greatest, *dtype)).is_ok()
        };
        let integers = match self.integers {
            Some(dtype) if self.mixes_signs || !holds(&dtype) => {
                [DType::I64, DType::U64].into_iter().find(holds)
            }
            integers => integers,
        };
        let is_inexact = self.others.is_some_and(casts::is_inexact);
        if self.integers.is_some() && integers.is_none() && !is_inexact && wanted.is_none() {
            return Err(raise::<PyValueError>(format!(
                "no integer dtype holds {least} to {greatest}; make floats of them, as asarray does with dtype=\"float64\""
            )));
        }
        let all = [self.others, integers.or(self.integers)].into_iter().flatten();
        let natural = all.reduce(|a, b| promoted(a, b).unwrap_or(DType::F64)).unwrap_or(DType::F64);
        let Some(wanted) = wanted else { return Ok(natural) };
        check_cast(natural, wanted)?;
        // A leaf may start inside a byte of packed elements.
        Ok(wanted.padded())
    }
}
