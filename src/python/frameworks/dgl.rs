//! DGL's own `NDArray`. Its kernels ignore strides, so they would scramble anything but a
//! contiguous tensor.

use std::borrow::Cow;

use pyo3::prelude::*;

use super::profile::{Deliver, Intake, Origin, Parcel, Profile, Receiver, admit_all};
use crate::handover::{Source, Writes};
use crate::python::protocols::{Options, capsule};
use crate::python::values::arguments;
use crate::{Device, DeviceKind, MAX_RANK, Strides, Target};

pub(super) static PROFILE: Profile = Profile {
    package: "dgl",
    sources: &[("NDArrayBase", Intake::With(take))],
    receiver: Some(&Receiver {
        target: Target {
            name: Cow::Borrowed("dgl"),
            strides: Strides::Contiguous,
            alignment: Some(1),
            writes: Writes::Anything,
            dtypes: Some(Cow::Borrowed(dtypes![F32 F64 F16 I8 I16 I32 I64 U8 U16 U32 U64])),
            devices: Some(Cow::Borrowed(&[DeviceKind::Cpu, DeviceKind::Cuda])),
            ranks: 0..=MAX_RANK,
        },
        admit: admit_all,
        deliver: Deliver::With(deliver),
    }),
    device_of,
    ..Profile::USUAL
};

fn device_of(array: &Bound<'_, PyAny>) -> PyResult<Option<Device>> {
    let context = array.getattr("ctx")?;
    let pair = (context.getattr("device_type")?, context.getattr("device_id")?);
    arguments::device(pair.into_pyobject(array.py())?.as_any()).map(Some)
}

fn take(array: &Bound<'_, PyAny>, _: &Origin, _: Options) -> PyResult<Source> {
    Ok(capsule::consume(&array.call_method0("to_dlpack")?)?.into())
}

fn deliver<'py>(Parcel { py, tensor, .. }: Parcel<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
    py.import("dgl.ndarray")?.call_method1("from_dlpack", (capsule::legacy(py, tensor)?,))
}
