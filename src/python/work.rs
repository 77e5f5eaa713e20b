//! Running copies from Python: without the interpreter, and in order with the GPU's streams.

use pyo3::prelude::*;

use super::values::streams::{from_number, number};
use crate::cuda::Stream;
use crate::handover::Source;
use crate::{Decision, Device, DeviceKind, Request, Result, Target, Tensor};

/// Below this many bytes, letting other Python threads run would cost more than the work.
const DETACH_BYTES: usize = 256 << 10;

/// Runs `work`, which touches about `bytes`, without the interpreter if that is worth it.
#[inline]
fn run_detached<T: Send>(
    py: Python<'_>,
    bytes: usize,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    Ok(if bytes < DETACH_BYTES { work() } else { py.detach(work) }?)
}

/// Shares or copies `source`, as has been decided.
#[inline(always)]
pub(super) fn carry_out(
    py: Python<'_>,
    decision: Decision<'_>,
    source: Source,
) -> PyResult<Tensor> {
    #[inline(never)]
    fn with_work(py: Python<'_>, decision: Decision<'_>, source: Source) -> PyResult<Tensor> {
        let bytes =
            source.tensor.len().saturating_mul(decision.dtype().size().max(source.dtype().size()));
        let sources = [source];
        run_ordered(py, bytes, &sources, decision.device(), || {
            decision.carry_out(sources[0].clone())
        })
    }
    // A change of label may have to wait for the GPU.
    if decision.copies() || decision.device() != source.tensor.device() {
        with_work(py, decision, source)
    } else {
        Ok(decision.carry_out(source)?)
    }
}

/// `source` as a tensor of our own, copied only if its encoding or the request calls for it.
#[inline(always)]
pub(super) fn into_plain_tensor(
    py: Python<'_>,
    source: Source,
    request: Request,
) -> PyResult<Tensor> {
    #[inline(never)]
    fn decide(py: Python<'_>, source: Source, request: Request) -> PyResult<Tensor> {
        static OURSELVES: Target = Target::ANYTHING;
        carry_out(py, Decision::new(&OURSELVES, &source, request)?, source)
    }
    if source.is_plain() && request.is_plain() {
        Ok(source.tensor)
    } else {
        decide(py, source, request)
    }
}

/// Runs `body` with its copies on the stream that a `stream=` argument names.
pub(super) fn on_stream<T>(
    stream: Option<&Bound<'_, PyAny>>,
    body: impl FnOnce() -> PyResult<T>,
) -> PyResult<T> {
    match stream.map(|stream| from_number(number(stream)?)).transpose()?.flatten() {
        Some(stream) => stream.scope(body),
        None => body(),
    }
}

/// Like [`on_stream`], and the stream can use the result even if no copy was needed.
pub(super) fn ready_on_stream(
    stream: Option<&Bound<'_, PyAny>>,
    body: impl FnOnce() -> PyResult<Tensor>,
) -> PyResult<Tensor> {
    on_stream(stream, || {
        let tensor = body()?;
        if let Some(stream) = stream.and_then(|_| Stream::chosen()) {
            tensor.order_before(stream)?;
        }
        Ok(tensor)
    })
}

/// Like [`run_detached`], for work that reads `sources` and writes memory on `device`.
///
/// A producer may overwrite its tensor as soon as we return. So unless the caller has chosen a
/// stream, the work goes on the producer's, and either way that stream then waits for it.
pub(super) fn run_ordered<T: Send>(
    py: Python<'_>,
    bytes: usize,
    sources: &[Source],
    device: Device,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    if !device.has_streams() && !sources.iter().any(|source| source.tensor.device().has_streams()) {
        return run_detached(py, bytes, work);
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
pub(super) fn order_import(source: &Source, consumer: Option<isize>) -> PyResult<()> {
    let stream = consumer.map(from_number).transpose()?;
    // DLPack has no stream for pinned memory, and a consumer that passes -1 orders its own work.
    let is_known = source.stream.is_some() || source.tensor.device().kind() != DeviceKind::CudaHost;
    if is_known && stream != Some(None) {
        source.tensor.arrived_on(source.stream.or(stream.flatten()).unwrap_or(Stream::LEGACY))?;
    }
    Ok(stream.flatten().map_or(Ok(()), |stream| source.tensor.order_before(stream))?)
}

/// Orders an export for a consumer that passed `stream` to `__dlpack__`.
pub(super) fn order_export(py: Python<'_>, tensor: &Tensor, stream: Option<isize>) -> PyResult<()> {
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

/// Lets long work that has let go of the interpreter answer Ctrl-C.
#[cfg(feature = "extension")]
#[derive(Default)]
pub(super) struct Signals {
    checked: Option<std::time::Instant>,
    raised: Option<PyErr>,
}

#[cfg(feature = "extension")]
impl Signals {
    /// Runs the signal handlers now and then, and says whether none has raised.
    pub(super) fn allow_more(&mut self) -> bool {
        /// Attaching can take a whole switch interval.
        const PATIENCE: std::time::Duration = std::time::Duration::from_millis(100);
        let now = std::time::Instant::now();
        if now - *self.checked.get_or_insert(now) > PATIENCE {
            self.raised = Python::try_attach(|py| py.check_signals().err()).flatten();
            self.checked = None;
        }
        self.raised.is_none()
    }

    pub(super) fn into_result(self) -> PyResult<()> {
        self.raised.map_or(Ok(()), Err)
    }
}
