//! DGL's own `NDArray`. Its kernels ignore strides, so they would scramble anything but a
//! contiguous tensor.

use std::borrow::Cow;

use pyo3::prelude::*;

use super::{Deliver, Intake, Profile, Receiver, admit_all};
use crate::handover::Source;
use crate::python::capsule;
use crate::python::import::{Options, Route};
use crate::{DeviceKind, MAX_RANK, Strides, Target, Tensor};

pub(super) static PROFILE: Profile = Profile {
    package: "dgl",
    sources: &[("NDArrayBase", Intake::With(take))],
    receiver: Some(&Receiver {
        target: Target {
            name: Cow::Borrowed("dgl"),
            strides: Strides::Contiguous,
            alignment: Some(1),
            writes: true,
            dtypes: Some(Cow::Borrowed(dtypes![F32 F64 F16 I8 I16 I32 I64 U8 U16 U32 U64])),
            devices: Some(Cow::Borrowed(&[DeviceKind::Cpu, DeviceKind::Cuda])),
            ranks: 0..=MAX_RANK,
        },
        admit: admit_all,
        fallback: None,
        deliver: Deliver::With(deliver),
    }),
};

fn take(array: &Bound<'_, PyAny>, _: Route, _: Options) -> PyResult<Source> {
    Ok(capsule::consume(&array.call_method0("to_dlpack")?)?.into())
}

fn deliver(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    py.import("dgl.ndarray")?.call_method1("from_dlpack", (capsule::legacy(py, tensor)?,))
}
