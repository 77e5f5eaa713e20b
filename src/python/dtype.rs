//! The class of `Tensor.dtype`.

use pyo3::prelude::*;
use pyo3::types::{PyString, PyType};

use super::arguments;
use super::errors::named;
use crate::DType;

/// The type of a tensor's elements. It prints as its NumPy or ml_dtypes name, and equals that name
/// and the matching NumPy and torch dtypes.
#[pyclass(frozen, name = "DType", module = "dlbridge")]
pub(super) struct PyDType(pub DType);

#[pymethods]
impl PyDType {
    #[new]
    #[pyo3(signature = (dtype, /))]
    fn new(dtype: &Bound<'_, PyAny>) -> PyResult<Self> {
        named("DType", || arguments::dtype(dtype).map(Self))
    }

    /// The bits that one element takes, lanes and padding included.
    #[getter]
    fn bits(&self) -> usize {
        self.0.bits()
    }

    /// How many scalars make one element.
    #[getter]
    fn lanes(&self) -> u16 {
        self.0.lanes()
    }

    /// Whether elements narrower than a byte have a byte each, as in ml_dtypes.
    #[getter]
    fn padded(&self) -> bool {
        self.0.is_padded()
    }

    fn __str__(&self) -> String {
        self.0.unpadded().to_string()
    }

    fn __repr__(&self) -> String {
        format!("dlbridge.DType('{}')", self.0)
    }

    fn __eq__(&self, other: &Bound<'_, PyAny>) -> bool {
        let is_name = other.is_instance_of::<PyString>();
        arguments::dtype(other)
            .is_ok_and(|other| other == self.0 || is_name && other == self.0.unpadded())
    }

    fn __hash__(&self, py: Python<'_>) -> PyResult<isize> {
        PyString::new(py, &self.__str__()).hash()
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (String,)) {
        (py.get_type::<Self>(), (self.0.to_string(),))
    }
}
