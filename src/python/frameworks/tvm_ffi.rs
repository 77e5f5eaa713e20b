//! Apache TVM FFI, which drops the read-only and padded flags.

use std::borrow::Cow;

use pyo3::prelude::*;

use super::profile::{Admission, Deliver, Parcel, Profile, Receiver};
use crate::handover::{Source, Writes};
use crate::python::protocols::capsule;
use crate::{DType, Decision, MAX_RANK, Strides, Target};

pub(super) static PROFILE: Profile = Profile {
    package: "tvm_ffi",
    receiver: Some(&Receiver { target: target(None), admit, deliver: Deliver::With(deliver) }),
    ..Profile::USUAL
};

/// A target that holds only the packed form of a type gets the padded form packed.
static PACKED: Target =
    target(Some(Cow::Borrowed(dtypes![F4_E2M1FN F6_E2M3FN F6_E3M2FN I1 I2 I4 U1 U2 U4])));

const fn target(dtypes: Option<Cow<'static, [DType]>>) -> Target {
    Target {
        name: Cow::Borrowed("tvm_ffi"),
        strides: Strides::Any,
        alignment: Some(1),
        writes: Writes::UnlessOverlapping,
        dtypes,
        devices: None,
        ranks: 0..=MAX_RANK,
    }
}

fn admit(_: Python<'_>, _: &Source, decision: &Decision<'_>) -> PyResult<Admission> {
    if decision.dtype().is_padded() {
        // It would misread them as packed.
        return Ok(Admission::Under(&PACKED));
    }
    Ok(Admission::AsDecided)
}

fn deliver<'py>(Parcel { py, tensor, .. }: Parcel<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
    py.import("tvm_ffi")?.call_method1("from_dlpack", (capsule::versioned(py, tensor)?,))
}
