//! What all copies of this crate in one interpreter agree on.
//!
//! The package and every extension that uses the crate each have their own code and statics. They
//! meet in one dictionary, `sys._dlbridge_shared`, so none has to import another. Releases read each
//! other's entries, so an entry never changes its meaning.

use std::ffi::CStr;
use std::ptr::NonNull;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyDict, PyString};

fn entries(py: Python<'_>) -> PyResult<&Bound<'_, PyDict>> {
    static ENTRIES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let find = || {
        let globals = py.import("sys")?.dict();
        let entries = globals.call_method1("setdefault", ("_dlbridge_shared", PyDict::new(py)))?;
        PyResult::Ok(entries.cast_into()?.unbind())
    };
    Ok(ENTRIES.get_or_try_init(py, find)?.bind(py))
}

/// The value that the first copy to ask proposed.
pub(super) fn agree_on<'py>(
    name: &Bound<'py, PyString>,
    propose: impl FnOnce() -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let entries = entries(name.py())?;
    match entries.get_item(name)? {
        Some(agreed) => Ok(agreed),
        None => entries.call_method1("setdefault", (name, propose()?)),
    }
}

/// The table of functions that the first copy to ask proposed.
///
/// # Safety
/// In every release, `name` must stand for the same `repr(C)` type.
pub(super) unsafe fn agree_on_table<T: Sync>(
    py: Python<'_>,
    name: &'static CStr,
    propose: impl FnOnce() -> PyResult<&'static T>,
) -> PyResult<&'static T> {
    let capsule = agree_on(&PyString::new(py, &name.to_string_lossy()), || {
        // SAFETY: the table is static, and is only read.
        Ok(unsafe { PyCapsule::new_with_pointer(py, NonNull::from(propose()?).cast(), name) }?
            .into_any())
    })?;
    // SAFETY: a capsule of this name holds a static `T`, and Python unloads no extension.
    Ok(unsafe { capsule.cast::<PyCapsule>()?.pointer_checked(Some(name))?.cast().as_ref() })
}

/// Replaces what was agreed. The package does this with its classes, which are the ones users name.
#[cfg(feature = "extension")]
pub(super) fn overrule(name: &str, value: &Bound<'_, PyAny>) -> PyResult<()> {
    entries(value.py())?.set_item(name, value)
}
