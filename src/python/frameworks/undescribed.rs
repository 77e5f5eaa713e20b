//! Frameworks of which we know only a standard way in.

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use super::{ArrayType, Export, Framework, NUMPY, Ordering};
use crate::py_once::intern;
use crate::python::object::PyTensor;
use crate::python::protocols::Options;
use crate::python::protocols::exchange::ExchangeApi;
use crate::python::values::errors::{copy_required, refusal};
use crate::{CopyMode, Strides, Target, Tensor};

pub(crate) enum Entrance {
    /// Its C exchange API takes the tensor on its current stream.
    Exchange(ExchangeApi),
    /// This array API namespace has `from_dlpack`.
    Namespace(Py<PyAny>),
}

impl PartialEq for Entrance {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Exchange(ours), Self::Exchange(theirs)) => ours == theirs,
            (Self::Namespace(ours), Self::Namespace(theirs)) => ours.is(theirs),
            _ => false,
        }
    }
}

impl Entrance {
    /// The framework's array, and why it is not known to share `tensor`.
    ///
    /// A namespace may copy or narrow what it is given without a word. So its result is imported again
    /// and looked at.
    pub(crate) fn pass<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        tensor: Tensor,
        like: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<(Bound<'py, PyAny>, Option<String>)> {
        let from_dlpack = match self {
            Self::Exchange(api) => return Ok((api.give_to(py, tensor)?, None)),
            Self::Namespace(namespace) => namespace.bind(py).getattr(intern!(py, "from_dlpack"))?,
        };
        let producer = PyTensor::for_framework(py, tensor.clone())?;
        let mut array = from_dlpack.call1((&producer,))?;
        if let Some(like) = like.filter(|like| !like.is_instance_of::<PyModule>())
            && let Some(wanted) = like.getattr_opt(intern!(py, "device"))?
            && let Some(found) = array.getattr_opt(intern!(py, "device"))?
            && found.ne(&wanted)?
        {
            array =
                from_dlpack.call((&producer,), Some(&[("device", wanted)].into_py_dict(py)?))?;
        }

        // A namespace whose arrays are all on accelerators may answer for host memory with NumPy's.
        if let Self::Namespace(namespace) = self
            && ArrayType::of(&array)?.framework.is_some_and(|it| it.is(&NUMPY))
            && let Some(asarray) = namespace.bind(py).getattr_opt(intern!(py, "asarray"))?
        {
            array = asarray.call1((array,))?;
        }

        let kind = ArrayType::of(&array)?;
        let back = match kind.framework {
            Some(framework) => framework.import(&array, kind, Options::default()),
            None => kind.import_by_dlpack(&array, Options::default()),
        };
        let back = back?.tensor;
        if (back.shape(), back.dtype()) != (tensor.shape(), tensor.dtype()) {
            return Err(refusal(format!(
                "{name} would silently turn {} into {}; cast to a type that it has, as convert does with narrow=True or dtype=",
                tensor.spec(),
                back.spec()
            )));
        }
        let is_shared = back.data_ptr() == tensor.data_ptr() || tensor.is_empty();
        Ok((array, (!is_shared).then(|| format!("{name} copies what it is given"))))
    }
}

pub(super) struct Undescribed {
    target: Target,
    entrance: Entrance,
}

impl Undescribed {
    /// It gets contiguous, writable memory, which any framework can use safely.
    pub(super) fn new(name: String, entrance: Entrance) -> Self {
        Self { target: Target::new(name).strides(Strides::Contiguous).writes(), entrance }
    }
}

impl Framework for Undescribed {
    fn target(&self) -> &Target {
        &self.target
    }

    fn export<'py>(&self, export: Export<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
        let Export { py, tensor, like, request, .. } = export;
        match self.entrance.pass(py, &self.target.name, tensor, like)? {
            (_, Some(reason)) if request.copy == CopyMode::Never => {
                Err(copy_required(py, &reason, None))
            }
            (array, _) => Ok(array),
        }
    }

    fn entrance(&self) -> Option<&Entrance> {
        Some(&self.entrance)
    }

    fn ordering(&self) -> Ordering {
        match self.entrance {
            Entrance::Exchange(_) => Ordering::HostWaits,
            Entrance::Namespace(_) => Ordering::ByProtocol,
        }
    }
}
