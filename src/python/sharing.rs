//! Shared memory from Python. `dlbridge._sharing` sends it through `multiprocessing`.

use pyo3::prelude::*;

pub(super) use platform::*;

#[cfg(target_os = "linux")]
mod platform {
    use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

    use super::*;
    use crate::python::class::PyTensor;
    use crate::python::streams;
    use crate::{DType, Tensor, TensorSpec};

    /// Teaches `multiprocessing` our class. Importing it is slow, so that waits until it matters.
    fn announced(py: Python<'_>, tensor: Tensor) -> PyResult<Tensor> {
        py.import("dlbridge._sharing")?.call_method1("register", (py.get_type::<PyTensor>(),))?;
        Ok(tensor)
    }

    pub(in crate::python) fn zeros(
        py: Python<'_>,
        shape: &[usize],
        dtype: DType,
    ) -> PyResult<Tensor> {
        announced(py, Tensor::zeros_shared(shape, dtype)?)
    }

    pub(in crate::python) fn share(py: Python<'_>, tensor: &Tensor) -> PyResult<Tensor> {
        announced(
            py,
            streams::bulk(py, tensor.nbytes(), &[], tensor.device(), || tensor.share_memory())?,
        )
    }

    /// The file descriptor and byte offset of a shared tensor.
    pub(in crate::python) fn place_of(tensor: &Tensor) -> Option<(i32, usize)> {
        // SAFETY: in Python, as with every framework's arrays, not racing is the caller's duty.
        unsafe { tensor.shared_fd() }.map(|(fd, offset)| (fd.as_raw_fd(), offset))
    }

    /// A tensor over the memory of `fd`, which stays the caller's.
    pub(in crate::python) fn open(
        py: Python<'_>,
        fd: i32,
        offset: usize,
        spec: &TensorSpec,
        strides: &[isize],
        readonly: bool,
    ) -> PyResult<Tensor> {
        let duplicate = py.import("os")?.call_method1("dup", (fd,))?.extract()?;
        // SAFETY: the duplicate is open and ours. Not racing is the caller's duty.
        announced(py, unsafe {
            Tensor::from_shared_fd(OwnedFd::from_raw_fd(duplicate), offset, spec, strides, readonly)
        }?)
    }
}

#[cfg(not(target_os = "linux"))]
mod platform {
    use super::*;
    use crate::python::errors::refusal;
    use crate::{DType, Tensor, TensorSpec};

    fn unsupported() -> PyResult<Tensor> {
        Err(refusal("shared memory needs Linux; pickle the tensor instead"))
    }

    pub(in crate::python) fn zeros(_: Python<'_>, _: &[usize], _: DType) -> PyResult<Tensor> {
        unsupported()
    }

    pub(in crate::python) fn share(_: Python<'_>, _: &Tensor) -> PyResult<Tensor> {
        unsupported()
    }

    pub(in crate::python) fn place_of(_: &Tensor) -> Option<(i32, usize)> {
        None
    }

    pub(in crate::python) fn open(
        _: Python<'_>,
        _: i32,
        _: usize,
        _: &TensorSpec,
        _: &[isize],
        _: bool,
    ) -> PyResult<Tensor> {
        unsupported()
    }
}
