//! The package's exception classes, and the errors that only Python can cause.

use pyo3::PyTypeInfo;
use pyo3::exceptions::{
    PyAttributeError, PyBufferError, PyIndexError, PyMemoryError, PyOSError, PyRuntimeError,
    PySystemError, PyTypeError, PyValueError,
};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple, PyType};

pub(crate) use crate::kernel::errors::set_operation;
use crate::kernel::errors::{marked, named, of_class};
use crate::py_once::PyOnce;
use crate::python::{daemon, heap, owner};
use crate::{Error, ErrorKind};

/// An exception class of ours.
///
/// Most have two bases, because the specifications and the frameworks that callers know disagree on
/// which to raise.
pub(crate) struct ErrorClass {
    pub name: &'static str,
    doc: &'static str,
    /// Gives the bases, and adds any methods to the namespace.
    define: for<'py> fn(&Bound<'py, PyDict>) -> PyResult<Bound<'py, PyTuple>>,
    class: PyOnce<Py<PyType>>,
}

pub(crate) static COPY_REQUIRED: ErrorClass = ErrorClass {
    name: "CopyRequiredError",
    doc: include_str!(env!("DOC_CopyRequiredError")),
    define: both::<PyBufferError, PyValueError>,
    class: PyOnce::new(),
};

pub(crate) static CUDA: ErrorClass = ErrorClass {
    name: "CudaError",
    doc: include_str!(env!("DOC_CudaError")),
    define: both::<PyRuntimeError, PyBufferError>,
    class: PyOnce::new(),
};

pub(crate) static BAD_AXIS: ErrorClass = ErrorClass {
    name: "_AxisError",
    doc: "An axis is out of range.",
    define: both::<PyIndexError, PyValueError>,
    class: PyOnce::new(),
};

pub(crate) static NOT_A_PRODUCER: ErrorClass = ErrorClass {
    name: "_NotAProducerError",
    doc: "The object has no __dlpack__ method.",
    define: both::<PyTypeError, PyAttributeError>,
    class: PyOnce::new(),
};

pub(crate) static NOT_IN_PLACE: ErrorClass = ErrorClass {
    name: "_NotInPlaceError",
    doc: "A kernel cannot use an argument's own memory.",
    define: |namespace| {
        let py = namespace.py();
        let as_method = py.import("functools")?.getattr("partialmethod")?;
        namespace.set_item("add_note", as_method.call1((wrap_pyfunction!(add_note, py)?,))?)?;
        PyTuple::new(py, [COPY_REQUIRED.class(py)?])
    },
    class: PyOnce::new(),
};

fn both<'py, A: PyTypeInfo, B: PyTypeInfo>(
    namespace: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyTuple>> {
    let py = namespace.py();
    PyTuple::new(py, [A::type_object(py), B::type_object(py)])
}

/// PyO3 tells an argument's name only to `add_note`, and `str` leaves notes out. So this moves the
/// name into the message.
#[pyfunction]
#[pyo3(signature = (self_, note, /))]
fn add_note(self_: &Bound<'_, PyAny>, note: &str) -> PyResult<()> {
    match note.strip_prefix("while processing ") {
        Some(name) => set_operation(self_, &format!("argument {name}")),
        None => {
            drop(self_.py().get_type::<PyValueError>().call_method1("add_note", (self_, note))?)
        }
    }
    Ok(())
}

impl ErrorClass {
    pub(crate) fn class<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyType>> {
        let define = || {
            let namespace = PyDict::new(py);
            namespace.set_item("__module__", "dlbridge")?;
            namespace.set_item("__doc__", self.doc)?;
            py.get_type::<PyType>().call1((self.name, (self.define)(&namespace)?, &namespace))
        };
        let class =
            self.class.get_or_try_init(py, || PyResult::Ok(define()?.cast_into()?.unbind()))?;
        Ok(class.bind(py).clone())
    }

    /// Like [`raise`], for this class.
    #[cold]
    pub(crate) fn raise(&self, cause: impl Into<String>) -> PyErr {
        let cause = cause.into();
        marked(of_class(self.name, cause.clone()), cause)
    }
}

/// An exception of ours that has no counterpart in Rust. [`with_operation_name`] adds the operation.
#[cold]
pub(crate) fn raise<E: PyTypeInfo>(cause: impl Into<String>) -> PyErr {
    let cause = cause.into();
    marked(PyErr::new::<E, _>(cause.clone()), cause)
}

/// The exception for a C function that has failed.
#[cold]
pub(crate) fn of_status(py: Python<'_>, status: std::ffi::c_int, message: String) -> PyErr {
    use crate::status::*;
    let class = match status {
        DLB_ERROR_ARGUMENT | DLB_ERROR_NOT_WRITABLE | DLB_ERROR_NEEDS => {
            Ok(py.get_type::<PyValueError>())
        }
        DLB_ERROR_DESCRIPTOR | DLB_ERROR_UNSUPPORTED => Ok(py.get_type::<PyBufferError>()),
        DLB_ERROR_COPY_REQUIRED => COPY_REQUIRED.class(py),
        DLB_ERROR_MEMORY => Ok(py.get_type::<PyMemoryError>()),
        DLB_ERROR_CUDA => CUDA.class(py),
        DLB_ERROR_SYSTEM => Ok(py.get_type::<PyOSError>()),
        _ => Ok(py.get_type::<PySystemError>()),
    };
    class.map_or_else(|error| error, |class| PyErr::from_type(class, message))
}

/// A `BufferError`.
#[cold]
pub(crate) fn refusal(cause: impl Into<String>) -> PyErr {
    Error::not_exchangeable(cause).into()
}

#[cold]
pub(crate) fn not_a_producer(object: &Bound<'_, PyAny>) -> PyErr {
    NOT_A_PRODUCER.raise(format!(
        "{} has no __dlpack__ method; use asarray for other array-like objects",
        type_name(object)
    ))
}

/// A `TypeError` that says what was `wanted` in the place of `object`.
#[cold]
pub(crate) fn wrong_type(object: &Bound<'_, PyAny>, wanted: &str) -> PyErr {
    raise::<PyTypeError>(format!("got {}; pass {wanted}", type_name(object)))
}

pub(crate) fn type_name(object: &Bound<'_, PyAny>) -> String {
    object
        .get_type()
        .fully_qualified_name()
        .map_or_else(|_| "an object".into(), |name| name.to_string())
}

/// Only a copy would do, because of what a producer raised as `cause`.
#[cold]
pub(crate) fn copy_required(py: Python<'_>, reason: &str, cause: Option<PyErr>) -> PyErr {
    let error = PyErr::from(Error::from(ErrorKind::CopyRequired { reason: reason.into() }));
    error.set_cause(py, cause);
    error
}

/// Runs a call from Python, and names `operation` in our own exceptions. A producer's pass through
/// untouched.
#[inline]
pub(crate) fn with_operation_name<T>(
    operation: &str,
    body: impl FnOnce() -> PyResult<T>,
) -> PyResult<T> {
    daemon::guard_this_thread();
    heap::require_reserve()?;
    owner::release_deferred();
    named(operation, body())
}
