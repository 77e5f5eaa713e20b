//! Running copies from Python: without the interpreter, and in order with the GPU's streams.

use pyo3::prelude::*;

use super::libtorch::LibTorch;
use super::object::PyTensor;
use super::values::errors::refusal;
use super::values::streams::{UNORDERED, from_number, number, on_rocm};
use super::{owner, transport};
use crate::copy::DETACH_BYTES;
use crate::cuda::{Stream, StreamScope};
use crate::handover::{Imported, Sharing};
use crate::{Decision, Device, DeviceKind, Request, Result, Target, Tensor};

/// Runs `work`, which touches about `bytes`, without the interpreter if that is worth it.
#[inline]
fn run_detached<T: Send>(
    py: Python<'_>,
    bytes: usize,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    if bytes < DETACH_BYTES {
        return Ok(work()?);
    }
    LibTorch::get(py); // For its threads.
    let result = py.detach(work);
    owner::release_deferred();
    Ok(result?)
}

/// Shares or copies `source`, as has been decided.
#[inline(always)]
pub(super) fn carry_out(
    py: Python<'_>,
    decision: Decision<'_>,
    source: Imported,
) -> PyResult<Tensor> {
    #[inline(never)]
    fn with_work(py: Python<'_>, decision: Decision<'_>, source: Imported) -> PyResult<Tensor> {
        if !decision.memory().is_reachable() {
            return PyTensor::tensor_in(&send(py, decision, source, None, None)?);
        }
        if !source.tensor.device().is_reachable() {
            let fetched = transport::reachable(py, source)?;
            let decision = decision.after_fetch(&fetched)?;
            return if decision.needs_new_memory() {
                with_work(py, decision, fetched)
            } else {
                Ok(decision.carry_out(fetched)?)
            };
        }
        let bytes =
            source.tensor.len().saturating_mul(decision.dtype().size().max(source.dtype().size()));
        let sources = [source];
        make_from(py, bytes, &sources, decision.memory(), || decision.carry_out(sources[0].clone()))
    }
    if decision.needs_new_memory() {
        return with_work(py, decision, source);
    }
    // Whoever is told that memory is the CPU's will not ask about streams.
    if decision.device() == Device::CPU && source.tensor.device() != Device::CPU {
        wait(py, &source.tensor)?;
    }
    Ok(decision.carry_out(source)?)
}

/// Carries out a decision to copy to a device that we have no driver for. The result and the last two
/// arguments are as for [`transport::sender`].
#[cold]
pub(super) fn send<'py>(
    py: Python<'py>,
    decision: Decision<'_>,
    source: Imported,
    target: Option<&str>,
    like: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let request =
        Request { contiguous: true, ..Request::new().dtype(decision.dtype()).device(Device::CPU) };
    let send = transport::sender(py, &source.tensor, &decision, target, like)?;
    send.call1((into_plain_tensor(py, source, request)?,))
}

/// `source` as a tensor of our own, copied only if its encoding or the request calls for it.
#[inline(always)]
pub(super) fn into_plain_tensor(
    py: Python<'_>,
    source: Imported,
    request: Request,
) -> PyResult<Tensor> {
    #[inline(never)]
    fn decide(py: Python<'_>, source: Imported, request: Request) -> PyResult<Tensor> {
        static OURSELVES: Target = Target::ANYTHING;
        carry_out(py, Decision::new(&OURSELVES, &source, request)?, source)
    }
    let may_disagree = request.needs_agreement && source.sharing() == Sharing::Asynchronous;
    if source.is_plain() && request.is_plain() && !may_disagree {
        Ok(source.tensor)
    } else {
        decide(py, source, request)
    }
}

/// Runs `body` with its copies on the stream that a `stream=` argument names.
#[inline]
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
#[inline(always)]
pub(super) fn ready_on_stream(
    stream: Option<&Bound<'_, PyAny>>,
    body: impl FnOnce() -> PyResult<Tensor>,
) -> PyResult<Tensor> {
    on_stream(stream, || {
        let tensor = body()?;
        if let Some(stream) = stream.and_then(|_| Stream::chosen())
            && let Some(uses) = tensor.block.gpu_uses_if_any()
        {
            uses.order_all_before(tensor.device(), stream)?;
        }
        Ok(tensor)
    })
}

/// Like [`run_detached`], for work with memory on `device`. Any call to the driver may block.
#[inline(always)]
pub(super) fn run_on<T: Send>(
    py: Python<'_>,
    bytes: usize,
    device: Device,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    run_detached(py, if device.has_streams() { usize::MAX } else { bytes }, work)
}

/// Asks the frameworks for their streams while we have the interpreter anyway, which spares the work
/// from waiting for it again. Also returns the device to [`run_on`].
#[inline(always)]
fn order<'a>(
    written: Option<&'a Tensor>,
    sources: &'a [Imported],
    device: Device,
) -> Result<(StreamScope<'a>, Device)> {
    let read = sources.iter().map(|source| (&source.tensor, source.stream()));
    let with_streams =
        sources.iter().map(|source| source.tensor.device()).find(|device| device.has_streams());
    Ok((StreamScope::with_streams(written, read, device)?, with_streams.unwrap_or(device)))
}

/// Like [`run_on`], for work that makes a tensor on `device` from `sources`.
#[inline(always)]
pub(super) fn make_from(
    py: Python<'_>,
    bytes: usize,
    sources: &[Imported],
    device: Device,
    work: impl FnOnce() -> Result<Tensor> + Send,
) -> PyResult<Tensor> {
    let (scope, device) = order(None, sources, device)?;
    run_on(py, bytes, device, || scope.make(work))
}

/// Like [`run_on`], for work that writes `tensor` from `sources`.
#[inline(always)]
pub(super) fn write_from(
    py: Python<'_>,
    tensor: &Tensor,
    sources: &[Imported],
    work: impl FnOnce() -> Result<()> + Send,
) -> PyResult<()> {
    write_part_from(py, tensor, tensor.nbytes(), sources, work)
}

/// Like [`write_from`], for work that writes only so many `bytes` of it.
#[inline(always)]
pub(super) fn write_part_from(
    py: Python<'_>,
    tensor: &Tensor,
    bytes: usize,
    sources: &[Imported],
    work: impl FnOnce() -> Result<()> + Send,
) -> PyResult<()> {
    let (scope, device) = order(Some(tensor), sources, tensor.device())?;
    run_on(py, bytes, device, || scope.run(work))
}

/// Copies `source` into `tensor`.
///
/// # Safety
/// Nobody else may use the tensor's memory meanwhile.
pub(super) unsafe fn fill_new(py: Python<'_>, tensor: &Tensor, source: Imported) -> PyResult<()> {
    let sources = [source];
    write_from(py, tensor, &sources, || {
        // SAFETY: nothing else uses the memory until this returns.
        unsafe { tensor.assume_exclusive() }?.assign(&sources[0].tensor, sources[0].encoding())
    })
}

/// Orders an export for a consumer that passed `stream` to `__dlpack__`.
pub(super) fn order_export(py: Python<'_>, tensor: &Tensor, stream: Option<isize>) -> PyResult<()> {
    match stream {
        _ if tensor.device().kind() == DeviceKind::Rocm => order_on_rocm(tensor, stream),
        Some(UNORDERED) if !tensor.device().has_streams() => Ok(()),
        _ if !tensor.device().is_reachable() => transport::wait_for_producer(py, tensor, None),
        _ if !tensor.device().has_streams() => Ok(()),
        Some(number) => {
            Ok(from_number(number)?.map_or(Ok(()), |stream| tensor.order_before(stream))?)
        }
        // NumPy passes no stream, and then reads pinned and managed memory from the host.
        None if tensor.device().is_host_accessible() => wait(py, tensor),
        None => Ok(tensor.order_before(Stream::LEGACY)?),
    }
}

/// We have no ROCm driver, so the tensor's producer is asked to do it.
#[cold]
fn order_on_rocm(tensor: &Tensor, stream: Option<isize>) -> PyResult<()> {
    let stream = stream.map(on_rocm).transpose()?;
    if stream == Some(UNORDERED) {
        return Ok(());
    }
    let producer = tensor.block.gpu_uses().frameworks().into_iter().next();
    let is_ordered = producer.map_or(Ok(false), |producer| producer.order_before(stream))?;
    // What comes without a producer has been made ready for the default stream.
    if is_ordered || stream.unwrap_or(0) == 0 {
        return Ok(());
    }
    Err(refusal(
        "a ROCm stream can be ordered only by the tensor's producer; import the producer itself rather than a capsule, or order it yourself and pass stream=-1",
    ))
}

/// Blocks this thread, but not the interpreter, until the tensor's pending work is done.
#[inline]
pub(super) fn wait(py: Python<'_>, tensor: &Tensor) -> PyResult<()> {
    if tensor.has_pending() {
        run_detached(py, usize::MAX, || tensor.synchronize())?;
    }
    Ok(())
}

/// Lets long work that has let go of the interpreter answer Ctrl-C.
#[derive(Default)]
pub(super) struct Signals {
    checked: Option<std::time::Instant>,
    raised: Option<PyErr>,
}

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
