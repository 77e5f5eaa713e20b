//! CUDA streams as Python names them, and the ordering of each hand-over.

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;

use super::errors::{raise, wrong_type};
use crate::cuda::Stream;
use crate::handover::Source;
use crate::{Device, DeviceKind, Result, Tensor};

/// The array API's number for "do not order anything".
pub(super) const UNORDERED: isize = -1;

/// An array API stream number, or the number of a framework's stream object.
pub(super) fn number(object: &Bound<'_, PyAny>) -> PyResult<isize> {
    if let Ok(number) = object.extract() {
        return Ok(number);
    }
    let py = object.py();
    let handle = match object.getattr_opt(intern!(py, "__cuda_stream__"))? {
        Some(protocol) if protocol.is_callable() => Some(protocol.call0()?.get_item(1)?),
        _ => object
            .getattr_opt(intern!(py, "cuda_stream"))?
            .or(object.getattr_opt(intern!(py, "ptr"))?),
    };
    let handle = handle.and_then(|handle| handle.extract::<isize>().ok());
    // As a handle, 0 is the default stream.
    Ok(handle.ok_or_else(|| wrong_type(object, "a stream or its number"))?.max(1))
}

/// The CUDA stream with this array API number, or `None` for -1.
pub(super) fn from_number(number: isize) -> PyResult<Option<Stream>> {
    match number {
        UNORDERED => Ok(None),
        // SAFETY: the driver cannot validate a handle, so by the protocol the caller vouches for it.
        1.. => Ok(Some(unsafe {
            Stream::from_raw(std::ptr::with_exposed_provenance_mut(number as usize))
        })),
        _ => Err(raise::<PyValueError>(format!(
            "{number} is not a CUDA stream; pass 1 for the legacy default stream, 2 for the per-thread one, or a handle"
        ))),
    }
}

/// Runs `body` with its copies on the stream that a `stream=` argument names.
pub(super) fn on<T>(
    stream: Option<&Bound<'_, PyAny>>,
    body: impl FnOnce() -> PyResult<T>,
) -> PyResult<T> {
    match stream.map(|stream| from_number(number(stream)?)).transpose()?.flatten() {
        Some(stream) => stream.scope(body),
        None => body(),
    }
}

/// Like [`on`], and the stream can use the result even if no copy was needed.
pub(super) fn ready_on(
    stream: Option<&Bound<'_, PyAny>>,
    body: impl FnOnce() -> PyResult<Tensor>,
) -> PyResult<Tensor> {
    on(stream, || {
        let tensor = body()?;
        if let Some(stream) = stream.and_then(|_| Stream::chosen()) {
            tensor.order_before(stream)?;
        }
        Ok(tensor)
    })
}

/// Like [`bulk`](super::bulk), for work that reads `sources` and writes memory on `device`.
///
/// A producer may overwrite its tensor as soon as we return. So unless the caller has chosen a
/// stream, the work goes on the producer's, and either way that stream then waits for it.
pub(super) fn bulk<T: Send>(
    py: Python<'_>,
    bytes: usize,
    sources: &[Source],
    device: Device,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    if !device.has_streams() && !sources.iter().any(|source| source.tensor.device().has_streams()) {
        return super::bulk(py, bytes, work);
    }
    // Any call to the driver may block.
    Ok(py.detach(|| -> Result<T> {
        let result = match sources.iter().find_map(|source| source.stream) {
            Some(stream) => stream.suggest(work),
            None => work(),
        }?;
        for Source { tensor, stream, .. } in sources {
            stream.map_or(Ok(()), |stream| tensor.order_before(stream))?;
        }
        Ok(result)
    })?)
}

/// Records where a CUDA tensor that has just been imported is ready, and makes the consumer's
/// stream wait for that.
#[cold]
pub(super) fn arrive(source: &Source, consumer: Option<isize>) -> PyResult<()> {
    let stream = consumer.map(from_number).transpose()?;
    // DLPack has no stream for pinned memory, and a consumer that passes -1 orders its own work.
    let is_known = source.stream.is_some() || source.tensor.device().kind() != DeviceKind::CudaHost;
    if is_known && stream != Some(None) {
        source.tensor.arrived_on(source.stream.or(stream.flatten()).unwrap_or(Stream::LEGACY))?;
    }
    Ok(stream.flatten().map_or(Ok(()), |stream| source.tensor.order_before(stream))?)
}

/// Orders an export for a consumer that passed `stream` to `__dlpack__`.
pub(super) fn depart(py: Python<'_>, tensor: &Tensor, stream: Option<isize>) -> PyResult<()> {
    match stream {
        _ if !tensor.device().has_streams() => Ok(()),
        Some(number) => {
            Ok(from_number(number)?.map_or(Ok(()), |stream| tensor.order_before(stream))?)
        }
        // NumPy passes no stream, and then reads pinned and managed memory from the host.
        None if tensor.device().is_host_accessible() => wait(py, tensor),
        None => Ok(tensor.order_before(Stream::LEGACY)?),
    }
}

/// Blocks this thread, but not the interpreter, until the tensor's pending work is done.
#[inline]
pub(super) fn wait(py: Python<'_>, tensor: &Tensor) -> PyResult<()> {
    if tensor.has_pending() {
        py.detach(|| tensor.synchronize())?;
    }
    Ok(())
}
