//! Exporting through `__cuda_array_interface__`, version 3.

use pyo3::exceptions::PyAttributeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::cuda::Stream;
use crate::python::errors::raise;
use crate::python::typestr;
use crate::{DeviceKind, Tensor};

/// Consumers probe for the attribute, so a tensor that it cannot describe does not have it.
pub(in crate::python) fn describe<'py>(
    py: Python<'py>,
    tensor: &Tensor,
) -> PyResult<Bound<'py, PyDict>> {
    let (device, dtype) = (tensor.device(), tensor.dtype());
    if !matches!(device.kind(), DeviceKind::Cuda | DeviceKind::CudaManaged) {
        return Err(raise::<PyAttributeError>(format!(
            "the tensor is on {device}; call to(\"cuda\") first"
        )));
    }
    let unnamed =
        || raise::<PyAttributeError>(format!("the interface has no name for {dtype}; use DLPack"));
    let typestr = typestr::typestr_of(dtype).ok_or_else(unnamed)?;
    // The stream that we name must outlive the tensor, which only the default one is sure to.
    let stream = tensor.has_pending().then_some(Stream::LEGACY);
    tensor.order_before(Stream::LEGACY)?;

    let byte_strides =
        tensor.strides().iter().map(|stride| stride.wrapping_mul(dtype.size() as isize));
    let address = if tensor.is_empty() { 0 } else { tensor.data_ptr().expose_provenance() };
    let description = PyDict::new(py);
    description.set_item("version", 3)?;
    description.set_item("shape", PyTuple::new(py, tensor.shape())?)?;
    description.set_item("typestr", typestr)?;
    description.set_item("data", (address, tensor.is_readonly()))?;
    description.set_item(
        "strides",
        (!tensor.is_contiguous()).then(|| PyTuple::new(py, byte_strides)).transpose()?,
    )?;
    description.set_item("stream", stream.map(|stream| stream.as_raw().addr()))?;
    Ok(description)
}
