//! NumPy 1.23 and 2.x, with ml_dtypes for the types that NumPy lacks.
//!
//! Its C API is used instead of DLPack. That is several times faster, and loses nothing: NumPy's
//! DLPack has no ml_dtypes, and in 1.x no `bool`, no read-only export and no writable import.

mod api;

use std::borrow::Cow;

use api::Api;
use pyo3::prelude::*;

use super::{Deliver, Intake, Profile, Receiver};
use crate::dtype::Lane;
use crate::handover::Source;
use crate::python::errors::refusal;
use crate::python::import::{self, Options, Route};
use crate::{DType, Decision, DeviceKind, MAX_RANK, Strides, Target};

pub(super) static PROFILE: Profile = Profile {
    package: "numpy",
    sources: &[
        ("ndarray", Intake::With(take)),
        ("generic", Intake::With(take_scalar)),
        (
            "MaskedArray",
            Intake::Refused { what: "a masked array", remedy: "pass its .filled() or .data" },
        ),
    ],
    receiver: Some(&RECEIVER),
};

/// Every scalar type but the handles, which come last, each with a byte of its own.
const DTYPES: [DType; Lane::Handle8 as usize] = {
    let (mut dtypes, mut at) = ([DType::F32; _], 0);
    while at < dtypes.len() {
        dtypes[at] = DType::of_lane(Lane::ALL[at]).padded();
        at += 1;
    }
    dtypes
};

pub(in crate::python) static RECEIVER: Receiver = Receiver {
    target: Target {
        name: Cow::Borrowed("numpy"),
        strides: Strides::Any,
        alignment: None,
        writes: false,
        dtypes: Some(Cow::Borrowed(&DTYPES)),
        devices: Some(Cow::Borrowed(&[DeviceKind::Cpu])),
        ranks: 0..=MAX_RANK,
    },
    admit,
    fallback: None,
    deliver: Deliver::With(|py, tensor| Api::get(py)?.array_over(py, tensor)),
};

fn take(array: &Bound<'_, PyAny>, route: Route, options: Options) -> PyResult<Source> {
    match route.is_customised {
        false => Api::get(array.py())?.share(array),
        true => import::with_stream(array, route, options),
    }
}

fn take_scalar(scalar: &Bound<'_, PyAny>, _: Route, _: Options) -> PyResult<Source> {
    Ok(Source::built(
        import::by_array_method(scalar)?.tensor,
        "a NumPy scalar has no array memory to share",
    ))
}

fn admit(py: Python<'_>, source: &Source, decision: &Decision<'_>) -> PyResult<()> {
    let (api, rank) = (Api::get(py)?, source.tensor.ndim());
    if rank > api.max_rank {
        return Err(refusal(format!(
            "this NumPy takes at most {} axes, not {rank}; reshape the tensor",
            api.max_rank
        )));
    }
    api.descriptor(py, decision.dtype()).map(drop)
}
