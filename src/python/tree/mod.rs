//! Taking nested containers apart and putting them together again, for `convert_tree` and `wrap`.

mod container;
mod flatten;
mod outline;

pub(super) use flatten::{
    _flatten, _is_tensor, Flatten, Rules, is_float, is_plain, is_surely_numeric,
};
pub(super) use outline::Outline;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

fn errors(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import("dlbridge._errors")
}

/// Such as `tree['a'][0].b`.
fn path_of(py: Python<'_>, root: &str, keys: Vec<Bound<'_, PyAny>>) -> PyResult<String> {
    errors(py)?.call_method1("path_of", (root, keys))?.extract()
}

/// Makes `error` say where it arose.
#[cold]
pub(super) fn placed(
    py: Python<'_>,
    error: PyErr,
    operation: &str,
    path: PyResult<String>,
) -> PyErr {
    let name = || errors(py)?.call_method1("name_place", (error.value(py), operation, path?));
    if error.is_instance_of::<PyException>(py) {
        drop(name());
    }
    error
}
