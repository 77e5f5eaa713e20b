//! Devices as Python names them.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use super::errors::wrong_type;
use crate::ffi::{DLDevice, DLDeviceType};
use crate::py_once::{PyOnce, intern};
use crate::python::downcast::Downcast;
use crate::{Device, DeviceKind, cuda};

/// A device as it was written, with or without a number.
pub(crate) struct Named {
    /// The first of its kind, if there is no number.
    pub device: Device,
    /// All of the CPU is one `Device`, which forgets this.
    pub index: Option<u32>,
}

impl Named {
    /// A name, a DLPack pair of type and index, or a framework's device object.
    pub(crate) fn parse(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let written = Self::as_written(object);
        let is_plain = match &written {
            Ok(named) if named.device.kind() == DeviceKind::Cuda => !may_be_on_rocm(object.py()),
            Ok(named) => named.device.is_reachable() || named.index.is_some(),
            Err(_) => false,
        };
        if is_plain || object.is_instance_of::<PyTuple>() {
            return written;
        }
        let transport = object.py().import(intern!(object.py(), "dlbridge._transport"))?;
        let name = transport.call_method1("device_named", (object,))?;
        if name.is_none() { written } else { Self::as_written(&name) }
    }

    /// Without asking any framework what it means by it.
    pub(crate) fn as_written(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Some(pair) = object.if_instance::<PyTuple>() {
            let (kind, device_id) =
                pair.extract().map_err(|_| wrong_type(object, "a device type and an index"))?;
            let device = DLDevice { device_type: DLDeviceType(kind), device_id }.try_into()?;
            return Ok(Self { device, index: device_id.try_into().ok() });
        }
        let name = match object.cast::<PyString>() {
            Ok(name) => name.to_string_lossy(),
            Err(_) => name_of(object)?.into(),
        };
        let index = name.split_once(':').and_then(|(_, index)| index.parse().ok());
        Ok(Self { device: name.parse()?, index })
    }

    /// Whether it is a bare "cuda", which means the current one.
    pub(crate) fn is_current_gpu(&self) -> bool {
        self.device.kind() == DeviceKind::Cuda && self.index.is_none()
    }
}

/// The device that `object` stands for on this thread.
pub(crate) fn parse(object: &Bound<'_, PyAny>) -> PyResult<Device> {
    let named = Named::parse(object)?;
    Ok(if named.is_current_gpu() { cuda::current_device() } else { named.device })
}

/// torch and CuPy call an AMD GPU "cuda".
fn may_be_on_rocm(py: Python<'_>) -> bool {
    static MODULES: PyOnce<Py<PyDict>> = PyOnce::new();
    let says = |module, flag| {
        let module = MODULES.import(py, "sys", "modules").ok()?.get_item(module).ok()??;
        module.getattr(flag).ok()?.is_truthy().ok()
    };
    says(intern!(py, "torch.version"), intern!(py, "hip")) == Some(true)
        || says(intern!(py, "cupy.cuda.runtime"), intern!(py, "is_hip")) == Some(true)
}

/// torch's devices and most others print as their names.
#[cold]
fn name_of(device: &Bound<'_, PyAny>) -> PyResult<String> {
    let (py, class) = (device.py(), device.get_type());
    let (module, printed) = (class.module()?.to_string(), device.str()?.to_string());
    let part = |name| device.getattr(name);
    Ok(match (module.split('.').next(), class.name()?.to_str()?) {
        (Some("cupy"), "Device") => format!("cuda:{}", part(intern!(py, "id"))?),
        (Some("cuda"), "Device") => format!("cuda:{}", part(intern!(py, "device_id"))?),
        // JAX prints a number that counts the devices of all processes.
        (Some("jax" | "jaxlib"), "Device") => {
            let platform = part(intern!(py, "platform"))?.to_string().to_lowercase();
            let kind = if platform == "gpu" {
                printed.split(':').next().unwrap_or_default()
            } else {
                &platform
            };
            format!("{kind}:{}", part(intern!(py, "local_hardware_id"))?)
        }
        (Some("mxnet"), "Context" | "Device") => {
            let index = part(intern!(py, "device_id"))?;
            match &*part(intern!(py, "device_type"))?.to_string() {
                "gpu" => format!("cuda:{index}"),
                kind => format!("{kind}:{index}"),
            }
        }
        _ => printed,
    })
}
