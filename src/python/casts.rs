//! Checking, before a cast, that it changes no value by more than rounding.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use super::transport;
use super::values::errors::{raise, refusal};
use super::work::{Signals, run_on};
use crate::copy::{Keeps, find_misfit};
use crate::handover::Imported;
use crate::{DType, DTypeKind, Scalar};

/// What is checked of a cast.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Checks {
    /// The caller has named the data type, and gets what NumPy would give.
    #[default]
    Nothing,
    /// Every value is within the range of its new type.
    Range,
    /// Nor do floats become integers, since nobody has asked for a cast.
    RangeAndKind,
}

impl Checks {
    /// Refuses a cast of `source` to `dtype` that fails these checks.
    #[inline]
    pub(super) fn require(self, py: Python<'_>, source: &Imported, dtype: DType) -> PyResult<()> {
        if self == Self::Nothing || source.dtype() == dtype || source.tensor.is_empty() {
            return Ok(());
        }
        self.require_kind(source.dtype(), dtype)?;
        let Some(value) = misfit(py, source, dtype, Keeps::Range)? else { return Ok(()) };
        Err(raise::<PyValueError>(format!(
            "{value:#} does not fit in {dtype}; bring the values into range, or use a wider dtype"
        )))
    }

    #[inline]
    pub(super) fn require_kind(self, from: DType, to: DType) -> PyResult<()> {
        if self == Self::RangeAndKind && from.kind() == DTypeKind::Float && !is_inexact(to) {
            return Err(raise::<PyTypeError>(format!(
                "{from} values would lose their fractions in {to}; pass dtype=\"{to}\" to cast them"
            )));
        }
        Ok(())
    }

    /// Whether `source` [has long integers](crate::handover::Notes::has_long_integers) once it is made of floats. Only
    /// a checked conversion narrows what has a data type of its own.
    pub(super) fn finds_long_integers(self, py: Python<'_>, source: &Imported) -> PyResult<bool> {
        Ok(self != Self::Nothing && losing_digits(py, source, DType::F32)?.is_some())
    }
}

pub(super) fn is_inexact(dtype: DType) -> bool {
    matches!(dtype.kind(), DTypeKind::Float | DTypeKind::Complex)
}

/// An integer of `source` that would lose digits as a `float`.
pub(super) fn losing_digits(
    py: Python<'_>,
    source: &Imported,
    float: DType,
) -> PyResult<Option<Scalar>> {
    misfit(py, source, float, Keeps::Digits)
}

#[cold]
pub(super) fn lost_digits(value: impl std::fmt::Display, float: DType) -> PyErr {
    refusal(format!(
        "the values have {float} as their common type, which lacks some digits of {value}; convert the integers by themselves, or cast all, as asarray does with dtype="
    ))
}

fn misfit(
    py: Python<'_>,
    source: &Imported,
    dtype: DType,
    keeps: Keeps,
) -> PyResult<Option<Scalar>> {
    let source = transport::reachable(py, source.clone())?;
    let (tensor, encoding) = (&source.tensor, source.encoding());
    let mut signals = Signals::default();
    let find = || find_misfit((tensor, encoding), dtype, keeps, || signals.allow_more());
    let found = run_on(py, tensor.nbytes(), tensor.device(), find);
    signals.into_result().and(found)
}
