//! MegEngine. It crashes on what it cannot take, and leaks what it refuses, so it is only ever
//! offered what it can take.

use std::borrow::Cow;

use pyo3::prelude::*;

use super::{Deliver, Intake, Profile, Receiver, admit_all};
use crate::handover::Source;
use crate::python::errors::refusal;
use crate::python::import::{self, Options, Route};
use crate::python::{capsule, lifetime};
use crate::{DeviceKind, Strides, Target, Tensor};

pub(super) static PROFILE: Profile = Profile {
    package: "megengine",
    sources: &[("Tensor", Intake::With(take))],
    receiver: Some(&Receiver {
        target: Target {
            name: Cow::Borrowed("megengine"),
            strides: Strides::Contiguous,
            alignment: Some(1),
            writes: true,
            dtypes: Some(Cow::Borrowed(dtypes![F32 F16 BF16 I8 I16 I32 U8 U16])),
            devices: Some(Cow::Borrowed(&[DeviceKind::Cpu, DeviceKind::Cuda])),
            ranks: 1..=7,
        },
        admit: admit_all,
        fallback: None,
        deliver: Deliver::With(deliver),
    }),
};

fn take(object: &Bound<'_, PyAny>, _: Route, options: Options) -> PyResult<Source> {
    let dtype = object.py().import("numpy")?.call_method1("dtype", (object.getattr("dtype")?,))?;
    if !dtype.getattr("metadata")?.is_none() {
        return Err(refusal(
            "DLPack cannot describe a quantized tensor; call .astype(\"float32\") first",
        ));
    }
    if dtype.eq("bool")? {
        let values = import::producer(&object.call_method0("numpy")?, options)?;
        return Ok(Source::built(values.tensor.copy()?, "megengine cannot export bool"));
    }
    // Its export does not wait for queued work, and gives a scalar one axis.
    object.py().import("megengine")?.call_method0("_full_sync")?;
    let tensor = capsule::consume(&object.call_method0("__dlpack__")?)?;
    Ok(if object.getattr("ndim")?.eq(0)? { tensor.reshape(&[])? } else { tensor }.into())
}

fn deliver(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    // It frees tensors on workers, which it waits for while it holds the interpreter.
    let capsule = capsule::legacy(py, lifetime::released_without_waiting(tensor)?)?;
    py.import("megengine.utils.dlpack")?.call_method1("from_dlpack", (capsule,))
}
