//! Asking for an object's class where the answer is often no.
//!
//! A failed cast of PyO3's makes an error that holds the class. Counting that reference up and down
//! stalls the processor for a twentieth of an import.

use pyo3::PyTypeInfo;
use pyo3::prelude::*;

pub(super) trait Downcast<'py> {
    /// If it is a `T` and of no subclass.
    fn if_exactly<T: PyTypeInfo>(&self) -> Option<&Bound<'py, T>>;

    fn if_instance<T: PyTypeInfo>(&self) -> Option<&Bound<'py, T>>;
}

impl<'py> Downcast<'py> for Bound<'py, PyAny> {
    #[inline]
    fn if_exactly<T: PyTypeInfo>(&self) -> Option<&Bound<'py, T>> {
        // SAFETY: the class has just been checked.
        T::is_exact_type_of(self).then(|| unsafe { self.cast_unchecked() })
    }

    #[inline]
    fn if_instance<T: PyTypeInfo>(&self) -> Option<&Bound<'py, T>> {
        // SAFETY: the class has just been checked.
        T::is_type_of(self).then(|| unsafe { self.cast_unchecked() })
    }
}
