//! MegEngine Lite's `LiteTensor`, which has no DLPack and shares memory by bare address.

use std::borrow::Cow;

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use super::profile::{
    Admission, Audience, Deliver, Intake, Parcel, Profile, Receiver, always_on_cpu,
};
use crate::handover::{Source, Writes};
use crate::python::protocols::strided::Strided;
use crate::python::values::arguments;
use crate::python::values::errors::refusal;
use crate::{Decision, Device, DeviceKind, Strides, Target};

pub(super) static PROFILE: Profile = Profile {
    package: "megenginelite",
    sources: &[("LiteTensor", Intake::With(|lite, _, _| take(lite)))],
    receiver: Some(&Receiver {
        target: Target {
            name: Cow::Borrowed("megenginelite"),
            strides: Strides::Contiguous,
            alignment: Some(1),
            writes: Writes::Anything,
            // Its layouts can name float16, but its tensors cannot be made with it.
            dtypes: Some(Cow::Borrowed(dtypes![F32 I8 I16 I32 U8])),
            devices: Some(Cow::Borrowed(&[DeviceKind::Cpu])),
            ranks: 1..=7,
        },
        admit,
        deliver: Deliver::With(deliver),
    }),
    device_of: always_on_cpu,
    ..Profile::USUAL
};

fn take(lite: &Bound<'_, PyAny>) -> PyResult<Source> {
    let (py, layout) = (lite.py(), lite.getattr("layout")?);
    let shape: Vec<isize> = layout.getattr("shapes")?.extract()?;
    if shape.is_empty() {
        return Err(refusal("the LiteTensor has no layout; set one first"));
    }
    let dtype = layout.getattr("dtype")?;
    let is_on_host = lite.getattr("device_type")?.getattr("name")?.eq("LITE_CPU")?
        || lite.getattr("is_pinned_host")?.is_truthy()?;
    if !is_on_host || !lite.getattr("is_continue")?.is_truthy()? {
        let copy = new_lite(py, &shape, &dtype)?;
        copy.call_method1("copy_from", (lite,))?;
        return Ok(take(&copy)?.copied("a LiteTensor does not tell its strides"));
    }
    let address: Option<usize> =
        lite.call_method0("get_ctypes_memory")?.getattr("value")?.extract()?;
    // A second tensor and the first one's attributes hold the memory, should it be given other.
    let alias = new_lite(py, &shape, &dtype)?;
    alias.call_method1("share_memory_with", (lite,))?;
    let holder =
        (lite, alias, lite.getattr("__dict__")?.call_method0("copy")?).into_pyobject(py)?;
    let description = Strided {
        data: std::ptr::with_exposed_provenance_mut(address.unwrap_or(0)),
        device: Device::CPU,
        stored: (arguments::dtype(&dtype)?, false),
        shape: &shape,
        byte_strides: None,
        readonly: false,
    };
    // SAFETY: a continuous host tensor has its elements at that address, and the holder keeps them.
    Ok(unsafe { description.into_source(&holder) }?)
}

fn new_lite<'py>(
    py: Python<'py>,
    shape: &[isize],
    dtype: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let module = py.import("megenginelite")?;
    let layout = module.call_method1("LiteLayout", (shape, dtype))?;
    module.call_method("LiteTensor", (), Some(&[("layout", layout)].into_py_dict(py)?))
}

fn admit(_: Python<'_>, source: &Source, _: &Decision<'_>) -> PyResult<Admission> {
    if source.tensor.is_empty() {
        return Err(refusal(
            "megenginelite cannot hold an empty tensor; pass one that has elements",
        ));
    }
    Ok(Admission::AsDecided)
}

fn deliver<'py>(parcel: Parcel<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
    let (py, tensor) = (parcel.py, &parcel.tensor);
    let shape: Vec<_> = tensor.shape().iter().map(|&extent| extent as isize).collect();
    let lite = new_lite(py, &shape, tensor.dtype().to_string().into_pyobject(py)?.as_any())?;
    let address =
        py.import("ctypes")?.call_method1("c_void_p", (tensor.data_ptr().expose_provenance(),))?;
    lite.call_method1("set_data_by_share", (address,))?;
    // Where it keeps a shared NumPy array alive.
    lite.setattr("_shared_data", parcel.into_object(Audience::Framework)?)?;
    Ok(lite)
}
