//! `__dlpack__`, as the array API standard has it.

use std::borrow::Cow;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::handover::Source;
use crate::python::errors::{raise, refusal, wrong_type};
use crate::python::{arguments, capsule, carry_out, streams};
use crate::{Decision, MAX_RANK, Request, Strides, Target, Tensor};

static VERSIONED: Target = Target::ANYTHING;

/// A legacy capsule has no read-only flag, so its consumer may write.
static LEGACY: Target = Target {
    name: Cow::Borrowed("a legacy DLPack consumer"),
    strides: Strides::Any,
    alignment: None,
    writes: true,
    dtypes: None,
    devices: None,
    ranks: 0..=MAX_RANK,
};

pub(in crate::python) struct Keywords<'a, 'py> {
    pub stream: Option<&'a Bound<'py, PyAny>>,
    pub max_version: Option<&'a Bound<'py, PyAny>>,
    pub dl_device: Option<&'a Bound<'py, PyAny>>,
    pub copy: Option<bool>,
}

#[inline]
pub(in crate::python) fn export<'py>(
    py: Python<'py>,
    tensor: &Tensor,
    allow_readonly: bool,
    keywords: Keywords<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let Keywords { stream, max_version, dl_device, copy } = keywords;
    let is_versioned = match max_version {
        Some(version) => {
            version
                .extract::<(u64, u64)>()
                .map_err(|_| wrong_type(version, "a major and a minor version as max_version"))?
                .0
                >= 1
        }
        None => false,
    };
    let is_plain = stream.is_none()
        && dl_device.is_none()
        && copy != Some(true)
        && !tensor.device().has_streams();
    match is_versioned {
        true if is_plain => capsule::versioned(py, tensor.clone()),
        false if is_plain && !tensor.is_readonly() => capsule::legacy(py, tensor.clone()),
        _ => {
            let unknown = |device| {
                refusal(format!(
                    "dl_device={device} is no DLPack device; pass what __dlpack_device__ returns"
                ))
            };
            let device = dl_device
                .map(|device| arguments::device(device).map_err(|_| unknown(device)))
                .transpose()?;
            let request = Request {
                device,
                copy: arguments::copy_mode(copy),
                allow_readonly,
                ..Request::new()
            };
            negotiate(py, tensor, request, stream.map(streams::number).transpose()?, is_versioned)
        }
    }
}

fn negotiate<'py>(
    py: Python<'py>,
    tensor: &Tensor,
    request: Request,
    stream: Option<isize>,
    is_versioned: bool,
) -> PyResult<Bound<'py, PyAny>> {
    if !is_versioned {
        tensor.require_legacy_dtype()?;
    }
    let source = Source::from(tensor.clone());
    let decision =
        Decision::new(if is_versioned { &VERSIONED } else { &LEGACY }, &source, request)?;
    if let Some(stream) = stream.filter(|_| decision.device() == crate::Device::CPU) {
        return Err(raise::<PyValueError>(format!(
            "the CPU has no stream {stream}; pass stream=None"
        )));
    }
    // A copy goes on the consumer's stream, which belongs to the device that it asked for.
    let consumer = stream
        .filter(|_| decision.device().has_streams())
        .map(streams::from_number)
        .transpose()?
        .flatten();
    let tensor = match consumer {
        Some(consumer) => consumer.suggest(|| carry_out(py, decision, source)),
        None => carry_out(py, decision, source),
    }?;
    streams::depart(py, &tensor, stream)?;
    match (is_versioned, decision.copies()) {
        (true, true) => capsule::versioned_copy(py, tensor),
        (true, false) => capsule::versioned(py, tensor),
        (false, _) => capsule::legacy(py, tensor),
    }
}
