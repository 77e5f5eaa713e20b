//! Writing nested values to a new tensor, each rounded once.

use pyo3::prelude::*;

use super::reader::Leaf;
use super::run::Run;
use crate::copy::check_integer_fits;
use crate::handover::Source;
use crate::python::work::{into_plain_tensor, write_part_from};
use crate::{Complex, DType, Device, Request, Scalar, Tensor};

/// Writes leaves to a contiguous tensor, one after another.
pub(super) struct Writer<'py> {
    py: Python<'py>,
    result: Tensor,
    written: usize,
    /// Numbers must fit the result. Arrays alone are cast as their stack would be, and wrap.
    checks_range: bool,
    /// Numbers that are yet to be cast. Only the one that suits the result is used.
    integers: Vec<i64>,
    reals: Vec<f64>,
    complex: Vec<Complex<f64>>,
}

/// `value` as a float that rounds to a narrower one as `value` itself would.
fn rounded_to_odd(value: i128) -> f64 {
    let size = value.unsigned_abs();
    let dropped = (u128::BITS - size.leading_zeros()).saturating_sub(f64::MANTISSA_DIGITS);
    let sticky = u128::from(size & ((1 << dropped) - 1) != 0);
    (((size >> dropped | sticky) << dropped) as f64).copysign(value as f64)
}

impl<'py> Writer<'py> {
    /// How many numbers are cast at a time.
    const BATCH: usize = 4096;

    pub(super) fn new(py: Python<'py>, result: Tensor, checks_range: bool) -> Self {
        let (integers, reals, complex) = Default::default();
        Self { py, result, written: 0, checks_range, integers, reals, complex }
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
            Scalar::Complex(value) => self.complex.push(value),
            _ if dtype.is_complex() => self.complex.push(real(value).into()),
            _ if !dtype.lane().is_integer() => self.reals.push(real(value)),
            Scalar::Int(value) => {
                if self.checks_range {
                    check_integer_fits(value, dtype)?;
                }
                // The cast wraps this back to what it was.
                self.integers.push(value as i64);
            }
            _ => {
                let (least, greatest) = dtype.lane().integer_range();
                self.integers.push((real(value) as i128).clamp(least, greatest) as i64);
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
        self.complex.extend(&run.complex);
        if is_real {
            self.reals.extend(&run.reals);
        } else {
            run.reals.iter().try_for_each(|&value| self.push(value.into()))?;
        }
        let fits = |end: &i64| check_integer_fits((*end).into(), dtype).is_ok();
        let is_exact = |end: &i64| end.unsigned_abs() >> f64::MANTISSA_DIGITS == 0;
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
        let batches = [batch(&mut self.integers), batch(&mut self.reals), batch(&mut self.complex)];
        batches.into_iter().flatten().try_for_each(|batch| self.write(batch?.into()))
    }

    fn write(&mut self, source: Source) -> PyResult<()> {
        let (start, result, sources) = (self.written, &self.result, [source]);
        let Source { tensor, encoding, .. } = &sources[0];
        self.written += tensor.len();
        let bytes = tensor.len().saturating_mul(self.result.dtype().size());
        write_part_from(self.py, result, bytes, &sources, || {
            // SAFETY: the result is new, so nothing else has it, and no source lies in it.
            unsafe { result.assume_exclusive()?.place(start, tensor, *encoding) }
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
            Leaf::Array(source) => self.flush().and_then(|()| self.write(source)),
        }
    }
}
