//! torch's streams and its allocator on a CUDA device.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::Loaded;
use crate::cuda::{Buffer, Stream};
use crate::handover::Imported;
use crate::py_once::{PyOnce, intern};
use crate::python::frameworks::cache::has_been_used;
use crate::python::frameworks::streams::note_block;
use crate::python::values::streams;
use crate::{DType, Device, DeviceKind};

static HAS_SIDE_STREAMS: AtomicBool = AtomicBool::new(false);

pub(super) fn has_started(py: Python<'_>) -> PyResult<bool> {
    let Ok(cuda) = py.import("sys")?.getattr("modules")?.get_item("torch.cuda") else {
        return Ok(false);
    };
    cuda.call_method0(intern!(py, "is_initialized"))?.is_truthy()
}

pub(super) fn is_built_with_cuda(py: Python<'_>) -> PyResult<bool> {
    static ANSWER: PyOnce<bool> = PyOnce::new();
    let ask = || Ok(!py.import("torch.version")?.getattr("cuda")?.is_none());
    ANSWER.get_or_try_init(py, ask).copied()
}

/// Until its CUDA has started, torch takes all memory to be unpinned. If it cannot start, that will do.
#[cold]
pub(super) fn start(py: Python<'_>) {
    let _ =
        py.import(intern!(py, "torch.cuda")).and_then(|it| it.call_method0(intern!(py, "init")));
}

/// torch can put off making a device current until it has work for it.
pub(super) fn current_device(py: Python<'_>) -> PyResult<Option<Device>> {
    if !has_started(py)? {
        return Ok(None);
    }
    let cuda = py.import(intern!(py, "torch.cuda"))?;
    Ok(Some(Device::cuda(cuda.call_method0(intern!(py, "current_device"))?.extract()?)))
}

pub(super) fn current_stream(py: Python<'_>, device: Device) -> PyResult<Stream> {
    let stream = ask_for_stream(py, device)?;
    // It may be another library's, which leaves no trace in the pool.
    if stream != Stream::LEGACY {
        HAS_SIDE_STREAMS.store(true, Relaxed);
    }
    Ok(stream)
}

fn ask_for_stream(py: Python<'_>, device: Device) -> PyResult<Stream> {
    static HAS_STARTED: AtomicBool = AtomicBool::new(false);
    // Its exchange API neither starts CUDA nor says plainly when it cannot, so Python is asked first.
    if let Some(api) = Loaded::get(py)?.exchange.filter(|_| HAS_STARTED.load(Relaxed)) {
        return api.current_stream(py, device);
    }
    let cuda = py.import(intern!(py, "torch.cuda"))?;
    let stream = cuda.call_method1(intern!(py, "current_stream"), (device.index(),))?;
    HAS_STARTED.store(has_started(py)?, Relaxed);
    streams::of_object(&stream)
}

pub(super) fn empty<'py>(
    py: Python<'py>,
    shape: &[usize],
    dtype: DType,
    device: Device,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let torch = py.import(intern!(py, "torch"))?;
    let keywords = PyDict::new(py);
    keywords.set_item(intern!(py, "dtype"), torch.getattr(dtype.to_string())?)?;
    keywords.set_item(intern!(py, "device"), device.to_string())?;
    torch.call_method(intern!(py, "empty"), (PyTuple::new(py, shape)?,), Some(&keywords)).map(Some)
}

/// The handle of a stream of torch's pool, which has 32 for each priority, counted from 1. It makes all
/// of a device's at once, when the first is asked for, and until then their handles are NULL.
fn pooled_handle(py: Python<'_>, device: Device, priority: i64, number: i64) -> Option<isize> {
    const C10_CUDA: i64 = 1;
    let id = number << 5 | priority << 1 | 1;
    let handle = streams::handle_of_torch_stream(py, [id, device.index().into(), C10_CUDA]).ok()?;
    // A torch that numbers them otherwise could take the identifier itself for a handle.
    handle.extract().ok().filter(|&handle| handle != id as isize)
}

pub(super) fn pooled_streams(py: Python<'_>, device: Device) -> Vec<Stream> {
    let all = (1..=4).flat_map(|priority| (0..32).map(move |number| (priority, number)));
    let handles = all.map_while(|(priority, number)| pooled_handle(py, device, priority, number));
    handles.map_while(|handle| streams::from_number(handle).ok()?).collect()
}

/// A program protects a tensor on a side stream with `record_stream`, which does nothing for memory that
/// torch has not allocated, and which we never hear of.
fn has_side_streams(py: Python<'_>, device: Device) -> bool {
    let has_none = || -> PyResult<bool> {
        let external =
            py.import(intern!(py, "torch.cuda"))?.getattr(intern!(py, "ExternalStream"))?;
        Ok(!has_been_used(external.cast()?) && pooled_handle(py, device, 1, 0) == Some(0))
    };
    if !HAS_SIDE_STREAMS.load(Relaxed) && !has_none().unwrap_or(false) {
        HAS_SIDE_STREAMS.store(true, Relaxed);
    }
    HAS_SIDE_STREAMS.load(Relaxed)
}

/// torch's allocator reuses a block behind the stream that it was allocated on, and those recorded.
pub(super) fn note_allocation(tensor: &Bound<'_, PyAny>, source: &Imported) -> PyResult<()> {
    let (py, torch, device) = (tensor.py(), Loaded::get(tensor.py())?, source.tensor.device());
    let storage = torch.untyped_storage.bind(py).call1((tensor,))?;
    note_block(&source.tensor, &storage, storage.len()?)?;
    let is_allocated = torch.storages.as_ref().is_some_and(|it| it.is_from_allocator(&storage));
    let Some(stream) =
        source.stream().filter(|_| is_allocated && device.kind() == DeviceKind::Cuda)
    else {
        return Ok(());
    };
    if stream != Stream::LEGACY || has_side_streams(py, device) {
        let cuda = py.import(intern!(py, "torch.cuda"))?;
        let current = cuda.call_method1(intern!(py, "current_stream"), (device.index(),))?;
        let id: i64 = current.getattr(intern!(py, "stream_id"))?.extract()?;
        // An even one is the handle of another library's stream, which may be gone when torch comes to
        // record an event on it.
        if id != 0 && id % 2 == 0 || streams::of_object(&current)? != stream {
            return Ok(());
        }
        tensor.call_method1(intern!(py, "record_stream"), (current,))?;
    }
    source.tensor.uses().set_reused_on(stream);
    Ok(())
}
