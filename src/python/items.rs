//! A few elements or one row of a `dlbridge.Tensor` at a time, as Python's loops take them.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pyo3::prelude::*;
use pyo3::types::{PyInt, PyTuple};
use pyo3::{PyTraverseError, PyVisit};

use super::borrows::while_unborrowed;
use super::downcast::Downcast;
use super::heap;
use super::object::PyTensor;
use crate::copy::stored_form;
use crate::cuda::Buffer;
use crate::{Device, Index, Scalar, Tensor};

/// How many elements from the first an index of one integer for each axis leads, if it is such an index.
#[inline]
fn offset_of(tensor: &Tensor, key: &Bound<'_, PyAny>) -> Option<isize> {
    let entries = key.if_exactly::<PyTuple>().map_or(std::slice::from_ref(key), |it| it.as_slice());
    if entries.len() != tensor.ndim() {
        return None;
    }
    let mut axes = entries.iter().zip(tensor.shape()).zip(tensor.strides());
    axes.try_fold(0isize, |offset, ((entry, &extent), &stride)| {
        let at: isize = entry.if_exactly::<PyInt>()?.extract().ok()?;
        let at = if at < 0 { at + extent as isize } else { at };
        ((at as usize) < extent).then(|| offset.wrapping_add(at.wrapping_mul(stride)))
    })
}

/// Whether writing its elements takes nothing but storing their bytes.
#[inline]
fn is_ordinary(tensor: &Tensor) -> bool {
    let is_on_host = tensor.device() == Device::CPU && tensor.uses_if_any().is_none();
    is_on_host && tensor.dtype().lanes() == 1 && !tensor.dtype().is_packed()
}

/// Fills a small tensor in less time than a borrow of it would take. `None` leaves all else, errors too,
/// to the general way.
#[inline]
pub(super) fn fill_few(tensor: &Tensor, value: Scalar) -> Option<()> {
    const FEW_BYTES: usize = 16 << 10;
    let bytes = tensor.span_in_bytes().filter(|it| it.len() <= FEW_BYTES && is_ordinary(tensor))?;
    // SAFETY: no kernel's argument has these bytes, and none can get them while the table is locked. Beyond
    // that, not racing is the duty of the Python caller.
    while_unborrowed(bytes, || unsafe { tensor.assume_exclusive() }.ok()?.fill(value).ok())?
}

/// Sets one element of ordinary memory without a view of it. `None` leaves all else to the general way.
#[inline]
pub(super) fn set_one(tensor: &Tensor, key: &Bound<'_, PyAny>, value: Scalar) -> Option<()> {
    let dtype = tensor.dtype();
    if !is_ordinary(tensor) || tensor.is_readonly() {
        return None;
    }
    let offset = offset_of(tensor, key)?.wrapping_mul(dtype.size() as isize);
    let (element, first) =
        (stored_form(value, dtype).ok()?, tensor.data_ptr().cast::<u8>().wrapping_offset(offset));
    // SAFETY: the index is within the tensor, which is writable, and no kernel's argument has the element.
    // Beyond that, as with every framework's arrays, not racing is the duty of the Python caller.
    let write = || unsafe { first.copy_from_nonoverlapping(element.as_ptr(), dtype.size()) };
    while_unborrowed(first.addr()..first.addr() + dtype.size(), write)
}

#[pyclass(frozen, name = "_Rows", module = "dlbridge")]
pub(super) struct Rows {
    whole: Py<PyTensor>,
    next: AtomicUsize,
}

impl Rows {
    /// The tensor must have an axis.
    pub(super) fn of(whole: &Bound<'_, PyTensor>) -> Self {
        Self { whole: whole.clone().unbind(), next: AtomicUsize::new(0) }
    }
}

#[pymethods]
impl Rows {
    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<PyTensor>> {
        if self.__length_hint__() == 0 {
            return Ok(None);
        }
        heap::require_reserve()?;
        // As with a list's iterator, threads that share one may get a row twice.
        let (whole, at) = (self.whole.get(), self.next.load(Relaxed));
        self.next.store(at + 1, Relaxed);
        Ok(Some(whole.view_of(py, whole.tensor().slice_inline(&[Index::At(at as isize)])?)))
    }

    fn __length_hint__(&self) -> usize {
        self.whole.get().tensor().shape()[0].saturating_sub(self.next.load(Relaxed))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.whole)
    }
}
