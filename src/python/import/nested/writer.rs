//! Writing nested values to a new tensor, each rounded once.

use pyo3::prelude::*;

use super::reader::Leaf;
use super::run::Run;
use crate::copy::{check_float_fits, check_integer_fits, has_digits_of, rounded_to_odd};
use crate::dtype::{Lane, Limits};
use crate::handover::Imported;
use crate::python::casts::{Checks, losing_digits, lost_digits};
use crate::python::work::{into_plain_tensor, write_part_from};
use crate::{Complex, DType, Device, Request, Scalar, Tensor};

/// What the values must keep in the result.
#[derive(Clone, Copy)]
pub(super) struct Rules {
    pub checks: Checks,
    /// Numbers must fit a result of integers. Arrays alone are cast as their stack would be, and wrap.
    pub checks_numbers: bool,
    /// The result is of floats only because some of the values are.
    pub keeps_digits: bool,
}

/// Writes leaves to a contiguous tensor, one after another.
pub(super) struct Writer<'py> {
    py: Python<'py>,
    result: Tensor,
    written: usize,
    rules: Rules,
    limits: Limits,
    pub has_long_integers: bool,
    /// Numbers that are yet to be cast. Only the one that suits the result is used.
    integers: Vec<i64>,
    reals: Vec<f64>,
    complex: Vec<Complex<f64>>,
}

impl<'py> Writer<'py> {
    /// How many numbers are cast at a time.
    const BATCH: usize = 4096;

    pub(super) fn new(py: Python<'py>, result: Tensor, rules: Rules) -> Self {
        let (integers, reals, complex) = Default::default();
        let limits = Limits::of(result.dtype().lane());
        Self {
            py,
            result,
            written: 0,
            rules,
            limits,
            has_long_integers: false,
            integers,
            reals,
            complex,
        }
    }

    #[inline]
    fn push(&mut self, value: Scalar) -> PyResult<()> {
        let dtype = self.result.dtype();
        let real = |value| match value {
            Scalar::Bool(value) => value.into(),
            Scalar::Int(value) if matches!(dtype, DType::F64 | DType::COMPLEX128) => value as f64,
            Scalar::Int(value) => rounded_to_odd(value),
            Scalar::Float(value) => value,
            Scalar::Complex(value) => value.re,
        };
        match value {
            Scalar::Int(whole) if self.rules.keeps_digits => {
                if !has_digits_of(dtype.lane(), whole) {
                    return Err(lost_digits(value, dtype));
                }
                self.has_long_integers |= !has_digits_of(Lane::F32, whole);
            }
            Scalar::Float(_) => self.rules.checks.require_kind(DType::F64, dtype)?,
            _ => {}
        }
        match value {
            Scalar::Complex(value) => self.complex.push(value),
            _ if dtype.is_complex() => self.complex.push(real(value).into()),
            _ if !dtype.lane().is_integer() => self.reals.push(real(value)),
            Scalar::Int(value) => {
                if self.rules.checks_numbers {
                    check_integer_fits(value, dtype)?;
                }
                // The cast wraps this back to what it was.
                self.integers.push(value as i64);
            }
            _ => {
                let (value, [least, greatest]) = (real(value), self.limits.integers);
                if self.rules.checks_numbers && !self.limits.admit(value) {
                    check_float_fits(value, dtype)?;
                }
                self.integers.push((value as i128).clamp(least, greatest) as i64);
            }
        }
        self.flush_if_full()
    }

    #[inline]
    fn flush_if_full(&mut self) -> PyResult<()> {
        let waiting = self.integers.len() + self.reals.len() + self.complex.len();
        if waiting >= Self::BATCH { self.flush() } else { Ok(()) }
    }

    /// As if each number was [pushed](Self::push).
    fn push_run(&mut self, run: &Run<'_>) -> PyResult<()> {
        let dtype = self.result.dtype();
        let (is_integer, is_real) =
            (dtype.lane().is_integer(), !dtype.lane().is_integer() && !dtype.is_complex());
        if !run.reals.is_empty() {
            self.rules.checks.require_kind(DType::F64, dtype)?;
        }
        self.complex.extend(&run.complex);
        if is_real {
            self.reals.extend(&run.reals);
        } else {
            run.reals.iter().try_for_each(|&value| self.push(value.into()))?;
        }
        let fits = |end: &i64| check_integer_fits((*end).into(), dtype).is_ok();
        let is_watched = self.rules.keeps_digits && !self.has_long_integers;
        let digits = if is_watched { f32::MANTISSA_DIGITS } else { f64::MANTISSA_DIGITS };
        let is_exact = |end: &i64| end.unsigned_abs() >> digits == 0;
        match run.integer_range() {
            Some(ends) if is_integer && ends.iter().all(fits) => {
                self.integers.extend(&run.integers)
            }
            Some(ends) if is_real && ends.iter().all(is_exact) => {
                self.reals.extend(run.integers.iter().map(|&value| value as f64));
            }
            _ if run.integer_dtype() == DType::BOOL => {
                run.integers.iter().try_for_each(|&value| self.push((value != 0).into()))?;
            }
            _ => run.integers.iter().try_for_each(|&value| self.push(value.into()))?,
        }
        self.flush_if_full()
    }

    pub(super) fn flush(&mut self) -> PyResult<()> {
        fn batch<T: crate::Element>(values: &mut Vec<T>) -> Option<crate::Result<Tensor>> {
            let len = values.len();
            (len > 0).then(|| Tensor::from_vec(std::mem::take(values), &[len]))
        }
        if self.integers.len() + self.reals.len() + self.complex.len() == 0 {
            return Ok(());
        }
        if let Some(checked) = batch(&mut self.integers) {
            self.write(checked?.into())?;
        }
        // Their kinds have been checked one by one, as an integer may be among the reals by now.
        let checks = self.rules.checks.min(Checks::Range);
        for batch in [batch(&mut self.reals), batch(&mut self.complex)].into_iter().flatten() {
            let batch = batch?.into();
            checks.require(self.py, &batch, self.result.dtype())?;
            self.write(batch)?;
        }
        Ok(())
    }

    fn write_array(&mut self, array: Imported) -> PyResult<()> {
        let dtype = self.result.dtype();
        self.rules.checks.require(self.py, &array, dtype)?;
        if self.rules.keeps_digits
            && let Some(value) = losing_digits(self.py, &array, dtype)?
        {
            return Err(lost_digits(value, dtype));
        }
        self.has_long_integers |= array.notes().has_long_integers
            || self.rules.keeps_digits && self.rules.checks.finds_long_integers(self.py, &array)?;
        self.flush().and_then(|()| self.write(array))
    }

    fn write(&mut self, source: Imported) -> PyResult<()> {
        let (start, result, sources) = (self.written, &self.result, [source]);
        let (tensor, encoding) = (&sources[0].tensor, sources[0].encoding());
        self.written += tensor.len();
        let bytes = tensor.len().saturating_mul(self.result.dtype().size());
        write_part_from(self.py, result, bytes, &sources, || {
            // SAFETY: the result is new, so nothing else has it, and no source lies in it.
            unsafe { result.assume_exclusive()?.place(start, tensor, encoding) }
        })
    }

    #[inline]
    pub(super) fn take(&mut self, leaf: Leaf<'_>) -> PyResult<()> {
        match leaf {
            Leaf::Number(value, _) => self.push(value),
            Leaf::Run(run) => self.push_run(run),
            // One value is cheaper to batch than to copy.
            Leaf::Array(source)
                if source.tensor.ndim() == 0
                    && source.tensor.device() == Device::CPU
                    && source.dtype().lanes() == 1
                    && !source.dtype().lane().is_handle() =>
            {
                self.push(into_plain_tensor(self.py, source, Request::new())?.scalar(&[])?)
            }
            Leaf::Array(source) => self.write_array(source),
            Leaf::OnHost(_) => unreachable!("this is the second walk"),
        }
    }
}
