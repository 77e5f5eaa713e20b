//! Values that are worked out at first use, in a way that a fork cannot interrupt.
//!
//! PyO3's cell, which its `intern!` uses too, lets go of the interpreter while it is locked. If another
//! thread forks just then, the child waits for that lock for ever.

use std::convert::Infallible;
use std::sync::OnceLock;

use pyo3::prelude::*;

/// Threads that race each make a value, and all get the first. So making one must be harmless to repeat.
pub(crate) struct PyOnce<T>(OnceLock<T>);

impl<T> PyOnce<T> {
    pub(crate) const fn new() -> Self {
        Self(OnceLock::new())
    }

    #[inline]
    pub(crate) fn get(&self, _: Python<'_>) -> Option<&T> {
        self.0.get()
    }

    /// For the garbage collector, which has no `Python` token.
    #[cfg(feature = "extension")]
    pub(crate) fn peek(&self) -> Option<&T> {
        self.0.get()
    }

    #[cfg(feature = "extension")]
    pub(crate) fn set(&self, _: Python<'_>, value: T) -> Result<(), T> {
        self.0.set(value)
    }

    #[inline]
    pub(crate) fn get_or_init(&self, py: Python<'_>, make: impl FnOnce() -> T) -> &T {
        let Ok(value) = self.get_or_try_init(py, || Ok::<_, Infallible>(make()));
        value
    }

    #[inline]
    pub(crate) fn get_or_try_init<E>(
        &self,
        py: Python<'_>,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<&T, E> {
        self.get(py).map_or_else(|| self.init(make), Ok)
    }

    /// The cell is locked only to move the value in. This thread stays attached, so Python cannot fork.
    #[cold]
    fn init<E>(&self, make: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
        let value = make()?;
        Ok(self.0.get_or_init(|| value))
    }
}

#[cfg(feature = "extension")]
impl<T: pyo3::type_object::PyTypeCheck> PyOnce<Py<T>> {
    /// An attribute of a module.
    pub(crate) fn import<'py>(
        &self,
        py: Python<'py>,
        module: &str,
        name: &str,
    ) -> PyResult<&Bound<'py, T>> {
        let find = || PyResult::Ok(py.import(module)?.getattr(name)?.cast_into()?.unbind());
        Ok(self.get_or_try_init(py, find)?.bind(py))
    }
}

/// A constant text as an interned Python string.
macro_rules! intern {
    ($py:expr, $text:expr) => {{
        static TEXT: $crate::py_once::PyOnce<pyo3::Py<pyo3::types::PyString>> =
            $crate::py_once::PyOnce::new();
        let py = $py;
        TEXT.get_or_init(py, || pyo3::types::PyString::intern(py, $text).unbind()).bind(py)
    }};
}
pub(crate) use intern;
