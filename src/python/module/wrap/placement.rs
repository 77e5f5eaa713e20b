//! Running a wrapped function on the GPU that its arguments are on.

use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::python::frameworks::ArrayType;
use crate::python::values::arguments;
use crate::{Device, DeviceKind, cuda};

/// The name of the first GPU that one of these arrays is on. Those that dlbridge has converted can be
/// on none unless it has used CUDA.
#[pyfunction]
#[pyo3(signature = (arrays, /, are_converted=true))]
pub(crate) fn _gpu_of(arrays: &Bound<'_, PyList>, are_converted: bool) -> Option<String> {
    let device_of = |array| ArrayType::of(&array).ok()?.device_of(&array).ok()?;
    let devices =
        (!are_converted || cuda::has_started()).then(|| arrays.iter().filter_map(device_of))?;
    let gpu = devices.map(Device::for_copies).find(|device| device.kind() == DeviceKind::Cuda)?;
    Some(gpu.to_string())
}

/// Calls work with this device current, and then gives the thread back the one that it had.
#[pyfunction]
#[pyo3(signature = (device, work, /))]
pub(crate) fn _call_on<'py>(
    device: &Bound<'py, PyAny>,
    work: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    cuda::with_device_current(arguments::device(device)?, || work.call0())
}
