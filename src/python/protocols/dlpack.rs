//! `__dlpack__`, as the array API standard has it.

use std::borrow::Cow;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyBufferError, PyNotImplementedError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use super::{Copies, Options, capsule, unless_copied};
use crate::cuda::Stream;
use crate::handover::{Imported, Writes};
use crate::py_once::{PyOnce, intern};
use crate::python::values::errors::{copy_required, raise, refusal, wrong_type};
use crate::python::values::nesting::Level;
use crate::python::values::{arguments, streams};
use crate::python::work::{carry_out, order_export};
use crate::{Decision, Device, DeviceKind, MAX_RANK, Request, Strides, Target, Tensor, ffi};

pub(super) const PRODUCER_COPIES: &str = "the producer gives only a copy";
const NESTING: &str = "__dlpack__ methods";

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
#[inline(always)]
pub(crate) fn take(object: &Bound<'_, PyAny>, options: Options) -> PyResult<Imported> {
    let _level = Level::enter(NESTING)?;
    if options.copies != Copies::Allowed {
        return take_knowing_of_copies(object, options);
    }
    // Asking for the device costs as much as the export, and only a GPU's stream depends on it.
    let early = (options.expects_cpu && options.stream.is_none()).then(|| call_plainly(object));
    if let Some(Ok(exported)) = &early
        && let Some(claimed) = capsule::claim_if_on_cpu(exported)?
    {
        let producer = options.holds_producer.then_some(object);
        return Ok(source_of(claimed.take(producer)?, None));
    }
    Ok(call(object, options, Extra::Nothing(early))?.0)
}

#[inline]
fn source_of((tensor, is_copied): (Tensor, bool), stream: Option<Stream>) -> Imported {
    let source = Imported::from(tensor).with_stream(stream);
    if is_copied { source.copied(PRODUCER_COPIES) } else { source }
}

#[inline(never)]
fn take_knowing_of_copies(object: &Bound<'_, PyAny>, options: Options) -> PyResult<Imported> {
    let py = object.py();
    let plainly = || Ok(call(object, options, Extra::Nothing(None))?.0);
    let error = match call(object, options, Extra::MustShare) {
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
    // With these errors, a producer may be refusing to share, or only refusing the keyword.
    if error.is_instance_of::<PyValueError>(py) || error.is_instance_of::<PyNotImplementedError>(py)
    {
        return Ok(unless_copied(plainly()?, PRODUCER_COPIES, plainly));
    }
    Err(error)
}

/// Has the producer itself copy its tensor to `device`.
pub(crate) fn take_to(
    object: &Bound<'_, PyAny>,
    stream: Option<isize>,
    device: Device,
) -> PyResult<Imported> {
    let _level = Level::enter(NESTING)?;
    Ok(call(object, Options { stream, ..Options::default() }, Extra::To(device))?.0)
}

const MAX_VERSION: (u32, u32) = (ffi::VERSION.major, ffi::VERSION.minor);

/// Calls `__dlpack__` with `max_version` alone, which is all that most calls pass.
#[inline]
fn call_plainly<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    static KEYWORD: PyOnce<[Py<PyAny>; 3]> = PyOnce::new();
    let py = object.py();
    let [method, names, value] = KEYWORD.get_or_try_init(py, || {
        let (method, names) = (intern!(py, "__dlpack__"), (intern!(py, "max_version"),));
        PyResult::Ok([
            method.into_py_any(py)?,
            names.into_py_any(py)?,
            MAX_VERSION.into_py_any(py)?,
        ])
    })?;
    let mut arguments = [object.as_ptr(), value.as_ptr()];
    let count = 1 | pyo3::ffi::PY_VECTORCALL_ARGUMENTS_OFFSET;
    // SAFETY: these are `self` and the value of the one name. The flag lets the callee borrow the first.
    unsafe {
        let result = pyo3::ffi::PyObject_VectorcallMethod(
            method.as_ptr(),
            arguments.as_mut_ptr(),
            count,
            names.as_ptr(),
        );
        Bound::from_owned_ptr_or_err(py, result)
    }
}

/// What a call asks for, beyond a capsule that is ready on the consumer's stream.
enum Extra<'py> {
    /// With the outcome of a plain call, if one has been made already.
    Nothing(Option<PyResult<Bound<'py, PyAny>>>),
    MustShare,
    To(Device),
}

/// Calls `__dlpack__`, and again with fewer keywords if the producer does not know them. The flag
/// says whether it took all of them.
#[inline(never)]
fn call<'py>(
    object: &Bound<'py, PyAny>,
    Options { stream, holds_producer, .. }: Options,
    extra: Extra<'py>,
) -> PyResult<(Imported, bool)> {
    let py = object.py();
    let (method, max_version) = (intern!(py, "__dlpack__"), intern!(py, "max_version"));
    let (device, must_share) = match extra {
        Extra::To(device) => (Some(device), false),
        _ => (None, matches!(extra, Extra::MustShare)),
    };
    let passed =
        stream_keyword(if device.is_some() { device } else { device_of(object)? }, stream)?;
    let early = match extra {
        Extra::Nothing(early) if passed.is_none() => early,
        _ => None,
    };
    let mut keywords = [(max_version, MAX_VERSION)].into_py_dict(py)?;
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
    let mut exported = early.unwrap_or_else(|| object.call_method(method, (), Some(&keywords)));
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
    let taken = capsule::claim(&exported?)?.take(holds_producer.then_some(object))?;
    let stream = passed.flatten().filter(|_| taken.0.device().has_streams());
    let stream = stream.map(streams::from_number).transpose()?.flatten();
    Ok((source_of(taken, stream), took_all))
}

static VERSIONED: Target = Target::ANYTHING;

/// A legacy capsule has no read-only flag, so its consumer may write.
static LEGACY: Target = Target {
    name: Cow::Borrowed("a legacy DLPack consumer"),
    strides: Strides::Any,
    alignment: None,
    writes: Writes::UnlessOverlapping,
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
        && tensor.device().is_reachable();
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
    let source = Imported::from(tensor.clone());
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
