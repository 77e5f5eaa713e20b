//! What a `dlbridge.Tensor` holds. Its methods are in `class`.

use std::mem::ManuallyDrop;

use pyo3::prelude::*;

use super::downcast::Downcast;
use super::owner;
use crate::Tensor;

/// Tells a framework that the elements of one of its arrays have been written.
pub(super) type WriteNotice = fn(&Bound<'_, PyAny>) -> PyResult<()>;

#[doc = include_str!(env!("DOC_Tensor"))]
#[pyclass(frozen, name = "Tensor", module = "dlbridge", weakref)]
pub(crate) struct PyTensor {
    tensor: ManuallyDrop<Tensor>,
    /// The array that the memory was taken from, if its framework wants to hear of writes.
    producer: Option<(WriteNotice, Py<PyAny>)>,
    /// See [`for_framework`](Self::for_framework).
    pub allow_readonly: bool,
}

impl Drop for PyTensor {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the class is made and freed only while attached, and the field is not used again.
        unsafe { owner::keeping_exception(|| ManuallyDrop::drop(&mut self.tensor)) }
    }
}

impl PyTensor {
    #[inline]
    pub(super) fn new(tensor: Tensor) -> Self {
        Self { tensor: ManuallyDrop::new(tensor), producer: None, allow_readonly: false }
    }

    /// `tensor`, which shares the memory of `array`.
    #[inline(always)]
    pub(super) fn lent_by(
        array: &Bound<'_, PyAny>,
        tensor: Tensor,
        notice: Option<WriteNotice>,
    ) -> Self {
        if let Some(ours) = array.if_exactly::<Self>() {
            return ours.get().view_of(array.py(), tensor);
        }
        let producer = notice.map(|notice| (notice, array.clone().unbind()));
        Self { tensor: ManuallyDrop::new(tensor), producer, allow_readonly: false }
    }

    /// `tensor`, which was made from this one. If it is a view, it has the same producer.
    #[inline]
    pub(super) fn view_of(&self, py: Python<'_>, tensor: Tensor) -> Self {
        let producer =
            self.producer.as_ref().filter(|_| tensor.block.has_root_of(&self.tensor.block));
        let producer = producer.map(|(notice, array)| (*notice, array.clone_ref(py)));
        Self { tensor: ManuallyDrop::new(tensor), producer, allow_readonly: false }
    }

    #[inline]
    pub(super) fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    pub(super) fn tensor_in(object: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        Ok(object.cast::<Self>()?.get().tensor().clone())
    }

    pub(super) fn lent_array(&self) -> Option<&Py<PyAny>> {
        self.producer.as_ref().map(|(_, array)| array)
    }

    /// Tells the producer that its elements have been written.
    pub(super) fn note_write(&self, py: Python<'_>) -> PyResult<()> {
        self.producer.as_ref().map_or(Ok(()), |(notice, array)| notice(array.bind(py)))
    }

    #[inline]
    pub(crate) fn object(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
        Ok(Bound::new(py, Self::new(tensor))?.into_any())
    }

    /// It has been decided that the framework may have the memory, so even a read-only tensor is shared
    /// if it asks for a legacy capsule.
    pub(super) fn for_framework(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
        let mut object = Self::new(tensor);
        object.allow_readonly = true;
        Ok(Bound::new(py, object)?.into_any())
    }
}
