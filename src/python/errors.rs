//! Our errors as Python exceptions.

use pyo3::exceptions::{
    PyAttributeError, PyBufferError, PyIndexError, PyMemoryError, PyOSError, PyRuntimeError,
    PyTypeError, PyValueError,
};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyType};
use pyo3::{PyTypeInfo, intern};

use crate::{Error, ErrorKind};

/// An exception class with two bases, for cases where the specifications or the frameworks that
/// callers know disagree on which to raise.
pub(super) struct DualError {
    pub name: &'static str,
    doc: &'static str,
    bases: [fn(Python<'_>) -> Bound<'_, PyType>; 2],
    class: PyOnceLock<Py<PyType>>,
}

pub(super) static COPY_REQUIRED: DualError = DualError {
    name: "CopyRequiredError",
    doc: "Only a copy would do, and copy=False forbids one.",
    bases: [PyBufferError::type_object, PyValueError::type_object],
    class: PyOnceLock::new(),
};

pub(super) static CUDA: DualError = DualError {
    name: "CudaError",
    doc: "The CUDA driver is missing, or one of its calls failed.",
    bases: [PyRuntimeError::type_object, PyBufferError::type_object],
    class: PyOnceLock::new(),
};

pub(super) static BAD_AXIS: DualError = DualError {
    name: "_AxisError",
    doc: "An axis is out of range.",
    bases: [PyIndexError::type_object, PyValueError::type_object],
    class: PyOnceLock::new(),
};

pub(super) static NOT_A_PRODUCER: DualError = DualError {
    name: "_NotAProducerError",
    doc: "The object has no __dlpack__ method.",
    bases: [PyTypeError::type_object, PyAttributeError::type_object],
    class: PyOnceLock::new(),
};

impl DualError {
    pub(super) fn class<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyType>> {
        let class = self.class.get_or_try_init(py, || {
            let namespace = PyDict::new(py);
            namespace.set_item("__module__", "dlbridge")?;
            namespace.set_item("__doc__", self.doc)?;
            let bases = (self.bases[0](py), self.bases[1](py));
            PyResult::Ok(
                py.get_type::<PyType>().call1((self.name, bases, namespace))?.cast_into()?.unbind(),
            )
        })?;
        Ok(class.bind(py).clone())
    }

    pub(super) fn raise(&self, message: String) -> PyErr {
        Python::attach(|py| {
            self.class(py).map_or_else(|error| error, |class| PyErr::from_type(class, message))
        })
    }
}

/// What cannot be exchanged is a `BufferError`, a failed allocation is a `MemoryError`, and a bad
/// argument is a `TypeError`, a `ValueError` or an `IndexError`.
impl From<Error> for PyErr {
    #[cold]
    fn from(error: Error) -> Self {
        use ErrorKind::*;
        let message = error.to_string();
        let exception = match error.kind() {
            CopyRequired { .. } => COPY_REQUIRED.raise(message),
            CudaUnavailable { .. } | Cuda { .. } => CUDA.raise(message),
            // Unmarked, because its message is not its only argument.
            Os { code, .. } => return PyOSError::new_err((*code, message)),
            AxisOutOfRange { .. } => BAD_AXIS.raise(message),
            OutOfMemory { .. } => PyMemoryError::new_err(message),
            IndexOutOfRange { .. } | IndexCount { .. } | RepeatedEllipsis => {
                PyIndexError::new_err(message)
            }
            UnknownDType { .. } | DTypeMismatch { .. } | UnsupportedCast { .. } => {
                PyTypeError::new_err(message)
            }
            InvalidDescriptor { .. }
            | UnsupportedVersion { .. }
            | NotExchangeable { .. }
            | NotOnHost { .. }
            | UnreachableDevice { .. } => PyBufferError::new_err(message),
            _ => PyValueError::new_err(message),
        };
        marked(exception, error.kind().to_string())
    }
}

/// The attribute in which our own exceptions keep their message without its operation.
const CAUSE: &str = "_dlbridge_cause";

#[cold]
fn marked(exception: PyErr, cause: String) -> PyErr {
    // Without the mark, the message merely keeps an inner operation's name.
    let _ = Python::attach(|py| exception.value(py).setattr(intern!(py, CAUSE), cause));
    exception
}

/// An exception of ours that has no counterpart in Rust. [`named`] adds the operation.
#[cold]
pub(super) fn raise<E: PyTypeInfo>(cause: impl Into<String>) -> PyErr {
    let cause = cause.into();
    marked(PyErr::new::<E, _>(cause.clone()), cause)
}

/// A `BufferError`.
#[cold]
pub(super) fn refusal(cause: impl Into<String>) -> PyErr {
    Error::not_exchangeable(cause).into()
}

#[cold]
pub(super) fn not_a_producer(object: &Bound<'_, PyAny>) -> PyErr {
    let cause = format!(
        "{} has no __dlpack__ method; use asarray for other array-like objects",
        type_name(object)
    );
    marked(NOT_A_PRODUCER.raise(cause.clone()), cause)
}

/// A `TypeError` that says what was `wanted` in the place of `object`.
#[cold]
pub(super) fn wrong_type(object: &Bound<'_, PyAny>, wanted: &str) -> PyErr {
    raise::<PyTypeError>(format!("got {}; pass {wanted}", type_name(object)))
}

pub(super) fn type_name(object: &Bound<'_, PyAny>) -> String {
    object
        .get_type()
        .fully_qualified_name()
        .map_or_else(|_| "an object".into(), |name| name.to_string())
}

/// Runs `body` and names `operation` in our own exceptions. A producer's pass through untouched.
#[inline(always)]
pub(super) fn named<T>(operation: &'static str, body: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    #[cold]
    fn rename(exception: PyErr, operation: &str) -> PyErr {
        Python::attach(|py| {
            let value = exception.value(py);
            if let Ok(cause) = value.getattr(intern!(py, CAUSE)) {
                let _ = value.setattr(intern!(py, "args"), (format!("{operation}: {cause}"),));
            }
        });
        exception
    }
    body().map_err(|exception| rename(exception, operation))
}
