//! Apache TVM FFI, which drops the read-only and padded flags.

use std::borrow::Cow;

use pyo3::prelude::*;

use super::{Deliver, Profile, Receiver};
use crate::handover::Source;
use crate::python::capsule;
use crate::python::errors::refusal;
use crate::{Decision, MAX_RANK, Strides, Target, Tensor};

pub(super) static PROFILE: Profile = Profile {
    package: "tvm_ffi",
    sources: &[],
    receiver: Some(&Receiver {
        target: Target {
            name: Cow::Borrowed("tvm_ffi"),
            strides: Strides::Any,
            alignment: Some(1),
            writes: true,
            dtypes: None,
            devices: None,
            ranks: 0..=MAX_RANK,
        },
        admit,
        deliver: Deliver::With(deliver),
    }),
};

fn admit(_: Python<'_>, _: &Source, decision: &Decision<'_>) -> PyResult<()> {
    let (dtype, packed) = (decision.dtype(), decision.dtype().unpadded());
    match dtype.is_padded() {
        true => Err(refusal(format!(
            "tvm_ffi would misread {dtype} as packed; pass dtype= to cast, or pack it with astype(\"{packed}\")"
        ))),
        false => Ok(()),
    }
}

fn deliver(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    py.import("tvm_ffi")?.call_method1("from_dlpack", (capsule::versioned(py, tensor)?,))
}
