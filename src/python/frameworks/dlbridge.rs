//! dlbridge itself.

use std::borrow::Cow;

use pyo3::prelude::*;

use super::{Export, Framework, Ordering};
use crate::Target;
use crate::python::object::{PyTensor, WriteNotice};

pub(crate) struct Dlbridge(Target);

pub(crate) static DLBRIDGE: Dlbridge = Dlbridge(Target::anything(Cow::Borrowed("dlbridge")));

impl Framework for Dlbridge {
    fn target(&self) -> &Target {
        &self.0
    }

    /// The tensor tells the framework that has lent its memory.
    fn write_notice(&self) -> Option<WriteNotice> {
        Some(|tensor| tensor.cast::<PyTensor>().map_or(Ok(()), |it| it.get().note_write(it.py())))
    }

    fn export<'py>(&self, export: Export<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
        PyTensor::object(export.py, export.tensor)
    }

    fn is_surely_numeric(&self, _: &Bound<'_, PyAny>) -> bool {
        true
    }

    fn is_idle(&self, _: Python<'_>) -> PyResult<bool> {
        Ok(true)
    }

    fn ordering(&self) -> Ordering {
        Ordering::ByProtocol
    }
}
