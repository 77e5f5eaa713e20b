//! Views, copies and writes of a `dlbridge.Tensor`, for the methods in `class`.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyTuple, PyType};

use super::borrows::{Access, Borrow};
use super::downcast::Downcast;
use super::object::PyTensor;
use super::protocols::Options;
use super::values::arguments::{self, Argument, Indices};
use super::values::errors::{raise, with_operation_name};
use super::work::{into_plain_tensor, on_stream, ready_on_stream, run_on, write_from};
use super::{import, items, numbers, transport};
use crate::allocate::Placement;
use crate::copy::Encoding;
use crate::handover::{Imported, Sharing};
use crate::{CopyMode, Device, Request, Result, Scalar, Tensor, TensorMut};

impl PyTensor {
    /// The result of `operation`, which is a view of this tensor or a copy.
    #[inline(always)]
    pub(super) fn derive(
        &self,
        py: Python<'_>,
        operation: &'static str,
        body: impl FnOnce() -> PyResult<Tensor>,
    ) -> PyResult<Self> {
        with_operation_name(operation, body).map(|tensor| self.view_of(py, tensor))
    }

    /// The tensor as `request` wants it, shared or copied.
    #[inline(always)]
    pub(super) fn converted(&self, py: Python<'_>, request: Request) -> PyResult<Tensor> {
        let (tensor, dtype) = (self.tensor(), request.dtype.unwrap_or(self.tensor().dtype()));
        let is_cast = request.copy == CopyMode::IfNeeded && dtype != tensor.dtype();
        // There is nothing to decide, and deciding would take longer than a small copy.
        if (is_cast || request.copy == CopyMode::Always)
            && tensor.device() == Device::CPU
            && request.device.is_none()
        {
            let bytes = tensor.len().saturating_mul(dtype.size().max(tensor.dtype().size()));
            return run_on(py, bytes, Device::CPU, || {
                tensor.duplicate(Encoding::PLAIN, Placement::new(dtype, Device::CPU))
            });
        }
        into_plain_tensor(py, self.tensor().clone().into(), request)
    }

    /// `view` of the tensor or of a copy, as `copy` allows.
    #[inline]
    pub(super) fn view_or_copy(
        &self,
        py: Python<'_>,
        copy: Option<bool>,
        view: impl Fn(&Tensor) -> Result<Tensor>,
    ) -> PyResult<Tensor> {
        let copied = || self.converted(py, Request::new().copy(CopyMode::Always));
        match copy {
            None => self.tensor().view_or_copy(view, copied),
            Some(false) => Ok(view(self.tensor())?),
            Some(true) => Ok(view(&copied()?)?),
        }
    }

    pub(super) fn as_number<'py>(
        &self,
        kind: Bound<'py, PyType>,
        operation: &'static str,
    ) -> PyResult<Bound<'py, PyAny>> {
        with_operation_name(operation, || {
            kind.call1((numbers::only(kind.py(), self.tensor(), "index it first")?,))
        })
    }

    pub(super) fn assign(&self, src: &Bound<'_, PyAny>, stream: Argument<'_, '_>) -> PyResult<()> {
        let options = Options { dtype: Some(self.tensor().dtype()), ..Options::default() };
        let sources = [transport::reachable(src.py(), import::array_like(src, options)?)?];
        let (source, encoding, sharing) =
            (&sources[0].tensor, sources[0].encoding(), sources[0].sharing());
        let is_number = source.ndim() == 0
            && source.device() == Device::CPU
            && matches!(sharing, Sharing::Copied(_))
            && sources[0].is_plain();
        on_stream(stream, || {
            self.write(src.py(), &sources, |tensor| {
                if is_number { tensor.repeat(source) } else { tensor.assign(source, encoding) }
            })
        })
    }

    /// Runs `write` in order with the GPU's work, and then tells the framework that lent the memory.
    pub(super) fn write(
        &self,
        py: Python<'_>,
        sources: &[Imported],
        write: impl FnOnce(&mut TensorMut<'_>) -> Result<()> + Send,
    ) -> PyResult<()> {
        let tensor = self.tensor();
        let _borrow = Borrow::new(tensor, Access::Assignment)?;
        write_from(py, tensor, sources, || {
            // SAFETY: no kernel's argument has this memory. Beyond that, as with every framework's
            // arrays, not racing is the duty of the Python caller.
            write(&mut unsafe { tensor.assume_exclusive() }?)
        })?;
        self.note_write(py)
    }

    pub(super) fn fill_with(&self, py: Python<'_>, value: Scalar) -> PyResult<()> {
        match items::fill_few(self.tensor(), value) {
            Some(()) => self.note_write(py),
            None => self.write(py, &[], |tensor| tensor.fill(value)),
        }
    }

    #[inline(always)]
    pub(super) fn indexed(&self, key: &Bound<'_, PyAny>) -> PyResult<Self> {
        self.derive(key.py(), "index", || {
            // With one entry known to the compiler, the loops over an index fall away.
            if !key.is_instance_of::<PyTuple>() {
                return Ok(self.tensor().slice_inline(&[arguments::index_entry(key)?])?);
            }
            let mut index = Indices::new();
            arguments::index(key.cast()?, &mut index)?;
            Ok(self.tensor().slice(&index)?)
        })
    }

    #[inline]
    pub(super) fn assign_at(
        &self,
        key: &Bound<'_, PyAny>,
        value: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        // A subclass, such as NumPy's `float64`, is an array too.
        let number = if let Some(float) = value.if_exactly::<PyFloat>() {
            Scalar::Float(float.value())
        } else if let Some(flag) = value.if_exactly::<PyBool>() {
            Scalar::Bool(flag.is_true())
        } else if let Some(integer) = value.if_exactly::<PyInt>() {
            Scalar::Int(arguments::whole_number(integer)?)
        } else {
            return self.indexed(key)?.assign(value, None);
        };
        match items::set_one(self.tensor(), key, number) {
            Some(()) => self.note_write(key.py()),
            None => self.indexed(key)?.fill_with(key.py(), number),
        }
    }

    #[inline]
    pub(super) fn cast(
        &self,
        dtype: &Bound<'_, PyAny>,
        order: Option<&str>,
        copy: Option<bool>,
        stream: Argument<'_, '_>,
    ) -> PyResult<Tensor> {
        let request =
            arguments::request(Some(dtype), None, copy.filter(|&it| it || order.is_none()))?;
        let cast = |this: &Self, contiguous| {
            ready_on_stream(stream, || {
                this.converted(dtype.py(), Request { contiguous, ..request })
            })
        };
        match order.unwrap_or("K") {
            "K" | "A" => cast(self, false),
            "C" => cast(self, true),
            "F" => {
                Ok(cast(&self.view_of(dtype.py(), self.tensor().transposed()), true)?.transposed())
            }
            order => Err(raise::<PyValueError>(format!(
                "there is no order {order:?}; pass \"C\", \"F\", \"A\" or \"K\""
            ))),
        }
    }
}
