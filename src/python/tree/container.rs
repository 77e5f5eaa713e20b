//! One container, without its values. `dlbridge._containers` knows all but the three commonest.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit};

use crate::python::downcast::Downcast;

pub(super) enum Container {
    Tuple,
    List,
    Dict(Vec<Py<PyAny>>),
    /// The members of a `Parts`.
    Other {
        keys: Py<PyAny>,
        build: Py<PyAny>,
        form: Py<PyAny>,
    },
}

pub(super) type Values<'py> = Vec<Bound<'py, PyAny>>;

impl Container {
    /// `None` unless it is a tuple, a list or a dict of no subclass.
    #[inline]
    pub(super) fn of_built_in<'py>(node: &Bound<'py, PyAny>) -> Option<(Self, Values<'py>)> {
        if let Some(tuple) = node.if_exactly::<PyTuple>() {
            return Some((Self::Tuple, tuple.iter().collect()));
        }
        if let Some(list) = node.if_exactly::<PyList>() {
            return Some((Self::List, list.iter().collect()));
        }
        let dict = node.if_exactly::<PyDict>()?;
        // No Python code runs in the loop, so nothing changes the dict during it.
        let (keys, values) = pyo3::sync::critical_section::with_critical_section(node, || {
            dict.iter().map(|(key, value)| (key.unbind(), value)).unzip()
        });
        Some((Self::Dict(keys), values))
    }

    /// As the Python function `split` has it.
    pub(super) fn of_other<'py>(
        node: &Bound<'py, PyAny>,
        split: &Bound<'py, PyAny>,
    ) -> PyResult<Option<(Self, Values<'py>)>> {
        let parts: Option<(_, Bound<'py, PyAny>, _, _)> = split.call1((node,))?.extract()?;
        let Some((keys, values, build, form)) = parts else { return Ok(None) };
        Ok(Some((Self::Other { keys, build, form }, values.try_iter()?.collect::<PyResult<_>>()?)))
    }

    pub(super) fn is_sequence(&self) -> bool {
        matches!(self, Self::Tuple | Self::List)
    }

    pub(super) fn key<'py>(&self, py: Python<'py>, at: usize) -> PyResult<Bound<'py, PyAny>> {
        match self {
            Self::Tuple | Self::List => at.into_bound_py_any(py),
            Self::Dict(keys) => Ok(keys[at].bind(py).clone()),
            Self::Other { keys, .. } => keys.bind(py).get_item(at),
        }
    }

    #[inline]
    pub(super) fn build<'py>(
        &self,
        py: Python<'py>,
        values: Values<'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        match self {
            Self::Tuple => PyTuple::new(py, values).map(Bound::into_any),
            Self::List => PyList::new(py, values).map(Bound::into_any),
            Self::Dict(keys) => {
                let dict = PyDict::new(py);
                keys.iter().zip(values).try_for_each(|(key, value)| dict.set_item(key, value))?;
                Ok(dict.into_any())
            }
            Self::Other { build, .. } => build.bind(py).call1((values,)),
        }
    }

    /// Equal for containers that differ only in their values, or Python's `None` if that is unknown.
    pub(super) fn form<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(match self {
            Self::Tuple => py.get_type::<PyTuple>().into_any(),
            Self::List => py.get_type::<PyList>().into_any(),
            Self::Dict(keys) => PyTuple::new(py, keys)?.into_any(),
            Self::Other { form, .. } => form.bind(py).clone(),
        })
    }

    pub(super) fn clone_ref(&self, py: Python<'_>) -> Self {
        let clone = |object: &Py<PyAny>| object.clone_ref(py);
        match self {
            Self::Tuple => Self::Tuple,
            Self::List => Self::List,
            Self::Dict(keys) => Self::Dict(keys.iter().map(clone).collect()),
            Self::Other { keys, build, form } => {
                Self::Other { keys: clone(keys), build: clone(build), form: clone(form) }
            }
        }
    }

    pub(super) fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        match self {
            Self::Tuple | Self::List => Ok(()),
            Self::Dict(keys) => keys.iter().try_for_each(|key| visit.call(key)),
            Self::Other { keys, build, form } => {
                [keys, build, form].into_iter().try_for_each(|member| visit.call(member))
            }
        }
    }
}
