//! `__dlpack__`, as the array API standard has it.

use std::borrow::Cow;

use pyo3::exceptions::{PyBufferError, PyNotImplementedError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyDict};

use super::{Copies, Options, capsule, unless_copied};
use crate::handover::Source;
use crate::python::values::errors::{copy_required, raise, refusal, wrong_type};
use crate::python::values::nesting::Level;
use crate::python::values::{arguments, streams};
use crate::python::work::{carry_out, order_export};
use crate::{Decision, Device, DeviceKind, MAX_RANK, Request, Strides, Target, Tensor, ffi};

pub(super) const PRODUCER_COPIES: &str = "the producer gives only a copy";

/// What `__dlpack_device__` says, if there is such a method and its answer is a device.
pub(crate) fn device_of(object: &Bound<'_, PyAny>) -> PyResult<Option<Device>> {
    let Some(method) = object.getattr_opt(intern!(object.py(), "__dlpack_device__"))? else {
        return Ok(None);
    };
    Ok(arguments::device(&method.call0()?).ok())
}

/// The `stream` keyword for a producer on `device`, or `None` to leave it out.
///
/// On a GPU it is always passed, because without it torch orders nothing and JAX blocks the host.
fn stream_keyword(
    device: Option<Device>,
    stream: Option<isize>,
) -> PyResult<Option<Option<isize>>> {
    Ok(match device.map(Device::kind) {
        Some(DeviceKind::Cuda | DeviceKind::CudaManaged) => {
            stream.map(streams::from_number).transpose()?;
            Some(stream.or(Some(1)))
        }
        Some(DeviceKind::Rocm) => Some(stream.map(streams::on_rocm).transpose()?),
        _ if device.is_some_and(Device::is_host_accessible) => None,
        Some(_) => Some(stream),
        None => stream.map(Some),
    })
}

/// Takes what `__dlpack__` gives.
pub(crate) fn take(object: &Bound<'_, PyAny>, options: Options) -> PyResult<Source> {
    let py = object.py();
    let plainly = || Ok(call(object, options, None, false)?.0);
    if options.copies == Copies::Allowed {
        return plainly();
    }
    let error = match call(object, options, None, true) {
        Ok((source, true)) => return Ok(source),
        Ok((source, false)) => return Ok(unless_copied(source, PRODUCER_COPIES, plainly)),
        Err(error) => error,
    };
    if error.is_instance_of::<PyBufferError>(py) {
        // Only asking again tells a refusal to share from a refusal to export at all.
        let source = plainly()?;
        return match options.copies {
            Copies::Forbidden => Err(copy_required(py, PRODUCER_COPIES, Some(error))),
            _ => Ok(source.copied(PRODUCER_COPIES)),
        };
    }
    // These may refuse to share, or only refuse the keyword.
    if error.is_instance_of::<PyValueError>(py) || error.is_instance_of::<PyNotImplementedError>(py)
    {
        return Ok(unless_copied(plainly()?, PRODUCER_COPIES, plainly));
    }
    Err(error)
}

/// Has the producer itself copy its tensor to `device`.
#[cfg(feature = "extension")]
pub(crate) fn take_to(
    object: &Bound<'_, PyAny>,
    stream: Option<isize>,
    device: Device,
) -> PyResult<Source> {
    Ok(call(object, Options { stream, ..Options::default() }, Some(device), false)?.0)
}

/// Calls `__dlpack__`, and again with fewer keywords if the producer does not know them. The flag
/// says whether it took all of them.
fn call(
    object: &Bound<'_, PyAny>,
    Options { stream, holds_producer, .. }: Options,
    device: Option<Device>,
    must_share: bool,
) -> PyResult<(Source, bool)> {
    /// `max_version` alone, which is all that most calls pass. A Python callee gets its own copy.
    static USUAL: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let _level = Level::enter("__dlpack__ methods")?;
    let py = object.py();
    let (method, max_version) = (intern!(py, "__dlpack__"), intern!(py, "max_version"));
    let usual = USUAL.get_or_try_init(py, || {
        [(max_version, (ffi::VERSION.major, ffi::VERSION.minor))]
            .into_py_dict(py)
            .map(Bound::unbind)
    })?;

    let passed =
        stream_keyword(if device.is_some() { device } else { device_of(object)? }, stream)?;
    let is_usual = passed.is_none() && device.is_none() && !must_share;
    let mut keywords = if is_usual { usual.bind(py).clone() } else { usual.bind(py).copy()? };
    if let Some(stream) = passed {
        keywords.set_item(intern!(py, "stream"), stream)?;
    }
    if let Some(device) = device {
        keywords.set_item("dl_device", (device.kind() as u32, device.index()))?;
    }
    if must_share {
        keywords.set_item(intern!(py, "copy"), false)?;
    }

    // A stream that the user named is never dropped, as that would drop its ordering.
    let mut optional = (must_share.then(|| intern!(py, "copy")).into_iter())
        .chain([max_version])
        .chain((passed.is_some() && stream.is_none()).then(|| intern!(py, "stream")));
    let mut exported = object.call_method(method, (), Some(&keywords));
    let took_all = exported.is_ok();
    while let Err(error) = &exported
        && error.is_instance_of::<PyTypeError>(py)
        && device.is_none()
        && let Some(keyword) = optional.next()
    {
        keywords = keywords.copy()?;
        keywords.del_item(keyword)?;
        let earlier = error.clone_ref(py);
        exported = object.call_method(method, (), Some(&keywords));
        if let Err(later) = &exported
            && !later.value(py).is(earlier.value(py))
        {
            later.set_cause(py, Some(earlier));
        }
    }
    let (tensor, is_copied) = capsule::consume_for(&exported?, holds_producer.then_some(object))?;
    let stream = passed.flatten().filter(|_| tensor.device().has_streams());
    let stream = stream.map(streams::from_number).transpose()?.flatten();
    let source = Source { stream, ..tensor.into() };
    Ok((if is_copied { source.copied(PRODUCER_COPIES) } else { source }, took_all))
}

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

pub(crate) struct Keywords<'a, 'py> {
    pub stream: Option<&'a Bound<'py, PyAny>>,
    pub max_version: Option<&'a Bound<'py, PyAny>>,
    pub dl_device: Option<&'a Bound<'py, PyAny>>,
    pub copy: Option<bool>,
}

#[inline]
pub(crate) fn export<'py>(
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
        && !tensor.device().has_streams()
        && tensor.device().kind() != DeviceKind::Rocm;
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
    if let Some(stream) = stream.filter(|_| decision.device() == Device::CPU) {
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
    order_export(py, &tensor, stream)?;
    match (is_versioned, decision.copies()) {
        (true, true) => capsule::versioned_copy(py, tensor),
        (true, false) => capsule::versioned(py, tensor),
        (false, _) => capsule::legacy(py, tensor),
    }
}
