//! CuPy.

use std::borrow::Cow;

use pyo3::prelude::*;

use super::{Deliver, Intake, Profile, Receiver, admit_all};
use crate::handover::Source;
use crate::python::class::PyTensor;
use crate::python::import::{self, Options, Route};
use crate::python::streams;
use crate::{DeviceKind, MAX_RANK, Strides, Target, Tensor};

pub(super) static PROFILE: Profile = Profile {
    package: "cupy",
    sources: &[("ndarray", Intake::With(take)), ("_ndarray_base", Intake::With(take))],
    receiver: Some(&Receiver {
        target: Target {
            name: Cow::Borrowed("cupy"),
            strides: Strides::Any,
            alignment: Some(1),
            writes: true,
            dtypes: Some(Cow::Borrowed(
                dtypes![F32 F64 F16 BF16 BOOL I8 I16 I32 I64 U8 U16 U32 U64 COMPLEX64 COMPLEX128],
            )),
            devices: Some(Cow::Borrowed(&[
                DeviceKind::Cuda,
                DeviceKind::CudaManaged,
                DeviceKind::Rocm,
            ])),
            ranks: 0..=MAX_RANK,
        },
        admit: admit_all,
        fallback: None,
        deliver: Deliver::ByProtocol(deliver),
    }),
};

/// Runs `body` with CuPy on this device, as its exports and imports require.
fn on_device<'py, T>(device: Bound<'py, PyAny>, body: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    device.call_method0("__enter__")?;
    let result = body();
    let none = device.py().None();
    device.call_method1("__exit__", (&none, &none, &none))?;
    result
}

fn take(array: &Bound<'_, PyAny>, _: Route, _: Options) -> PyResult<Source> {
    on_device(array.getattr("device")?, || {
        // Its DLPack export has divided byte strides as unsigned numbers, and drops a remainder.
        let (strides, size): (Vec<isize>, isize) =
            (array.getattr("strides")?.extract()?, array.getattr("itemsize")?.extract()?);
        if strides.iter().any(|&stride| stride < 0 || stride % size.max(1) != 0) {
            return import::from_cuda_interface(array, &array.getattr("__cuda_array_interface__")?);
        }
        // Asking for its own stream makes it insert no wait, which a graph capture would not allow.
        let stream =
            streams::number(&array.py().import("cupy.cuda")?.call_method0("get_current_stream")?)?;
        import::by_method(array, Some(stream), None)
    })
}

fn deliver(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    let device = py.import("cupy.cuda")?.call_method1("Device", (tensor.device().index(),))?;
    on_device(device, || {
        py.import("cupy")?.call_method1("from_dlpack", (PyTensor::for_consumer(py, tensor)?,))
    })
}
