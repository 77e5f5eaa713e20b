//! Any Python object as a [`Source`].

mod buffer;
pub(super) mod exchange;
mod interface;
mod nested;
mod route;
pub(super) mod strided;

pub(super) use buffer::bytes_of;
use buffer::from_buffer;
pub(super) use interface::from_cuda_interface;
pub(super) use nested::scalar;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyDict, PyString, PyTuple};
pub(super) use route::{Route, forget_routes};

use super::class::PyTensor;
use super::errors::{not_a_producer, refusal, wrong_type};
use super::profiles::Intake;
use super::{arguments, capsule, streams};
use crate::handover::Source;
use crate::{DType, Device, DeviceKind, Tensor, ffi};

/// How an import is to go.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Options {
    /// The consumer's stream, as the array API numbers it.
    pub stream: Option<isize>,
    /// The data type that Python numbers are meant for.
    pub dtype: Option<DType>,
}

/// A framework's tensor, a DLPack producer or a bare capsule.
#[inline(always)]
pub(super) fn producer(object: &Bound<'_, PyAny>, options: Options) -> PyResult<Source> {
    try_producer(object, options)?.ok_or_else(|| not_a_producer(object))
}

#[inline(always)]
fn try_producer(object: &Bound<'_, PyAny>, options: Options) -> PyResult<Option<Source>> {
    if let Ok(ours) = object.cast_exact::<PyTensor>() {
        return Ok(Some(ours.get().tensor().clone().into()));
    }
    let route = Route::of(object)?;
    let source = match route.intake {
        Some(Intake::With(take)) => take(object, route, options)?,
        Some(Intake::Refused { what, remedy }) => {
            return Err(refusal(format!("DLPack cannot describe {what}; {remedy}")));
        }
        None if object.is_exact_instance_of::<PyCapsule>() => capsule::consume(object)?.into(),
        None if route.exchange.is_some()
            || object.hasattr(intern!(object.py(), "__dlpack__"))? =>
        {
            with_stream(object, route, options)?
        }
        None => return Ok(None),
    };
    if source.tensor.device().has_streams() {
        streams::arrive(&source, options.stream)?;
    }
    Ok(Some(source))
}

/// Anything that has elements: a producer, a buffer, an array interface, numbers or nested lists.
#[inline(always)]
pub(super) fn array_like(object: &Bound<'_, PyAny>, options: Options) -> PyResult<Source> {
    match try_producer(object, options)? {
        Some(source) => Ok(source),
        None => without_dlpack(object, options),
    }
}

fn without_dlpack(object: &Bound<'_, PyAny>, options: Options) -> PyResult<Source> {
    let py = object.py();
    if nested::is_sequence(object) || arguments::number(object)?.is_some() {
        nested::from_values(object, options)
    } else if object.is_instance_of::<PyString>() {
        Err(refusal("DLPack cannot describe a string; encode it as bytes first"))
    } else if let Some(description) = object.getattr_opt(intern!(py, "__cuda_array_interface__"))? {
        let source = from_cuda_interface(object, &description)?;
        streams::arrive(&source, options.stream).map(|()| source)
    } else if buffer::is_buffer(object) {
        from_buffer(object)
    } else if let Some(description) = object.getattr_opt(intern!(py, "__array_interface__"))? {
        interface::from_host_interface(object, &description)
    } else if object.hasattr(intern!(py, "__array__"))? {
        by_array_method(object)
    } else {
        Err(wrong_type(object, "a tensor, a buffer, a number or nested lists of numbers"))
    }
}

/// What `__array__` returns.
pub(super) fn by_array_method(object: &Bound<'_, PyAny>) -> PyResult<Source> {
    let array = object.call_method0(intern!(object.py(), "__array__"))?;
    match array.get_type().is(object.get_type()) {
        true => Err(wrong_type(&array, "an object whose __array__ returns an array")),
        false => producer(&array, Options::default()),
    }
}

/// Through the type's C exchange API if it has one, and otherwise through `__dlpack__`.
#[inline]
pub(super) fn with_stream(
    object: &Bound<'_, PyAny>,
    route: Route,
    options: Options,
) -> PyResult<Source> {
    if let Some(api) = route.exchange
        && let Some(source) = api.ordered(object.py(), api.export(object)?)?
    {
        return Ok(source);
    }
    by_method(object, options.stream, None)
}

/// Like [`with_stream`], for producers that never write a tensor once they have exported it.
pub(super) fn by_protocol(
    object: &Bound<'_, PyAny>,
    route: Route,
    options: Options,
) -> PyResult<Tensor> {
    Ok(with_stream(object, route, options)?.tensor)
}

/// The `stream` keyword for a producer, or `None` to leave it out.
///
/// On a GPU it is always passed, because without it torch orders nothing and JAX blocks the host.
fn stream_keyword(
    object: &Bound<'_, PyAny>,
    stream: Option<isize>,
    wanted: Option<Device>,
) -> PyResult<Option<Option<isize>>> {
    let device = match (wanted, object.getattr_opt(intern!(object.py(), "__dlpack_device__"))?) {
        (Some(device), _) => Some(device),
        // If the answer is no device, validating the tensor will say so.
        (None, Some(method)) => arguments::device(&method.call0()?).ok(),
        (None, None) => None,
    };
    Ok(match device.map(Device::kind) {
        Some(DeviceKind::Cuda | DeviceKind::CudaManaged) => {
            stream.map(streams::from_number).transpose()?;
            Some(stream.or(Some(1)))
        }
        _ if device.is_some_and(Device::is_host_accessible) => None,
        Some(_) => Some(stream),
        None => stream.map(Some),
    })
}

/// Calls `__dlpack__`, and again with fewer keywords if the producer does not know them.
pub(super) fn by_method(
    object: &Bound<'_, PyAny>,
    stream: Option<isize>,
    device: Option<Device>,
) -> PyResult<Source> {
    static VERSION: PyOnceLock<Py<PyTuple>> = PyOnceLock::new();
    let py = object.py();
    let version = VERSION.get_or_try_init(py, || {
        PyTuple::new(py, [ffi::VERSION.major, ffi::VERSION.minor]).map(Bound::unbind)
    })?;
    let (method, max_version) = (intern!(py, "__dlpack__"), intern!(py, "max_version"));

    let keywords = PyDict::new(py);
    let passed = stream_keyword(object, stream, device)?;
    if let Some(stream) = passed {
        keywords.set_item(intern!(py, "stream"), stream)?;
    }
    if let Some(device) = device {
        keywords.set_item("dl_device", (device.kind() as u32, device.index()))?;
    }
    keywords.set_item(max_version, version)?;

    // A stream that the user named is never dropped, as that would drop its ordering.
    let mut optional = [max_version]
        .into_iter()
        .chain((passed.is_some() && stream.is_none()).then(|| intern!(py, "stream")));
    let mut exported = object.call_method(method, (), Some(&keywords));
    while let Err(error) = &exported
        && error.is_instance_of::<PyTypeError>(py)
        && device.is_none()
        && let Some(keyword) = optional.next()
    {
        keywords.del_item(keyword)?;
        let earlier = error.clone_ref(py);
        exported = object.call_method(method, (), Some(&keywords));
        if let Err(later) = &exported
            && !later.value(py).is(earlier.value(py))
        {
            later.set_cause(py, Some(earlier));
        }
    }
    let tensor = capsule::consume(&exported?)?;
    let stream = passed
        .flatten()
        .filter(|_| tensor.device().has_streams())
        .map(streams::from_number)
        .transpose()?
        .flatten();
    Ok(Source { stream, ..tensor.into() })
}
