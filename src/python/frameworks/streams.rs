//! The frameworks as users of GPU memory: how each is asked for its stream.

use std::sync::{Arc, Mutex, PoisonError};

use pyo3::prelude::*;

use super::{ArrayType, Entrance, Framework, FrameworkRef, Ordering, catalogue};
use crate::cuda::{self, Buffer, GpuFramework, Stream};
use crate::handover::Imported;
use crate::py_once::{PyOnce, intern};
use crate::python::owner::{self, Held};
use crate::python::protocols::exchange::ExchangeApi;
use crate::python::protocols::{Options, dlpack, interface};
use crate::python::values::streams;
use crate::{Device, DeviceKind, Error, Result, Tensor};

/// Whom to ask for the stream on which some memory is used.
pub(crate) enum StreamSource {
    Framework(&'static dyn Framework),
    Exchange(ExchangeApi),
    /// An array of no known framework, which may name its stream in the CUDA array interface.
    Array(Held, Device),
    /// A framework that never tells.
    Silent,
}

impl StreamSource {
    /// For `object`, whose type is of this `kind`, and whose memory is on `device`.
    pub(crate) fn of(object: &Bound<'_, PyAny>, kind: &ArrayType, device: Device) -> Self {
        match (kind.framework, kind.exchange) {
            // A subclass may have a table of its own.
            (Some(framework), table)
                if framework.ordering() == Ordering::OnStream
                    && table.is_none_or(|(_, package)| package == framework.name()) =>
            {
                Self::Framework(framework)
            }
            // The table of cuda-core's views answers NULL, whichever streams their memory is used on.
            (_, Some((_, "cuda"))) | (Some(_), None) => Self::Silent,
            (_, Some((api, _))) => Self::Exchange(api),
            (None, None) => Self::Array(Held::new(object), device.for_copies()),
        }
    }

    /// `None` if the target cannot tell a stream.
    pub(crate) fn of_target(target: &FrameworkRef) -> Option<Self> {
        match (target, target.entrance()) {
            (&FrameworkRef::BuiltIn(framework), _) => {
                (framework.ordering() == Ordering::OnStream).then_some(Self::Framework(framework))
            }
            (_, Some(&Entrance::Exchange(api))) => Some(Self::Exchange(api)),
            _ => None,
        }
    }

    /// A framework's is kept for good, so that a thread goes on following it when its tensors are gone.
    pub(crate) fn into_framework(self) -> Arc<dyn GpuFramework> {
        static KNOWN: Mutex<Vec<Arc<dyn GpuFramework>>> = Mutex::new(Vec::new());
        if !matches!(self, Self::Framework(_)) {
            return Arc::new(self);
        }
        let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        known.iter().find(|known| known.identity() == self.identity()).cloned().unwrap_or_else(
            || {
                known.push(Arc::new(self));
                known[known.len() - 1].clone()
            },
        )
    }

    pub(crate) fn ask(&self, py: Python<'_>, device: Device) -> PyResult<Option<Stream>> {
        let device = device.for_copies();
        Ok(match self {
            // It may have come by DLPack, with a data type that the interface has no name for.
            Self::Array(array, home) if *home == device => {
                interface::stream_of(&array.bind(py)).ok().flatten()
            }
            _ if device.is_host_accessible() => None,
            Self::Framework(framework) => Some(framework.current_stream(py, device)?),
            Self::Exchange(api) => Some(api.current_stream(py, device)?),
            Self::Array(..) | Self::Silent => None,
        })
    }
}

fn failure(what: &str, error: &PyErr) -> Error {
    Error::not_exchangeable(format!(
        "the tensor's framework could not {what} ({error}); mend that, or import the array again"
    ))
}

impl GpuFramework for StreamSource {
    fn stream(&self, device: Device) -> Result<Option<Stream>> {
        let ask = |py: Python<'_>| {
            self.ask(py, device).map_err(|error| failure("tell its stream", &error))
        };
        owner::if_python_thread(ask).unwrap_or(Ok(None))
    }

    fn identity(&self) -> Option<usize> {
        match *self {
            Self::Framework(framework) => Some(std::ptr::from_ref(framework.target()).addr()),
            Self::Exchange(api) => Some(api.identity()),
            Self::Silent => Some(0),
            Self::Array(..) => None,
        }
    }

    fn pooled_streams(&self, device: Device) -> Vec<Stream> {
        let Self::Framework(framework) = self else { return Vec::new() };
        owner::if_python_thread(|py| framework.pooled_streams(py, device)).unwrap_or_default()
    }
}

/// An array on ROCm, which orders a stream whenever it is exported for it.
struct RocmProducer(Held);

impl GpuFramework for RocmProducer {
    fn stream(&self, _: Device) -> Result<Option<Stream>> {
        Ok(None)
    }

    fn order_before(&self, stream: Option<isize>) -> Result<bool> {
        let export = |py: Python<'_>| {
            let options = Options { stream, ..Options::default() };
            dlpack::take(&self.0.bind(py), options)
                .map_err(|error| failure("order a stream", &error))
        };
        Ok(owner::if_python_thread(export).transpose()?.is_some())
    }
}

/// The frameworks with a current stream that can be asked for it without being started.
pub(crate) fn loaded() -> Vec<Arc<dyn GpuFramework>> {
    let started = |py: Python<'_>| {
        let modules = py.import("sys")?.getattr("modules")?;
        let started = catalogue::all_built_in().filter(|framework| {
            framework.ordering() == Ordering::OnStream
                && modules.contains(framework.name()).unwrap_or(false)
                && framework.has_started(py).unwrap_or(false)
        });
        PyResult::Ok(started.map(|it| StreamSource::Framework(it).into_framework()).collect())
    };
    owner::if_python_thread(started).and_then(Result::ok).unwrap_or_default()
}

/// Notes that `tensor` is a part of a block of so many `bytes`, which lives as long as `block`.
///
/// Keeping the part keeps it all. But a block that is met again, as a data set is for each batch, is
/// being kept by the program anyway, and waiting would free none of it.
pub(super) fn note_block(tensor: &Tensor, block: &Bound<'_, PyAny>, bytes: usize) -> PyResult<()> {
    static MET: PyOnce<Py<PyAny>> = PyOnce::new();
    if tensor.span_in_bytes().is_none_or(|span| span.len() >= bytes / 2) {
        return Ok(());
    }
    let py = block.py();
    let new = || py.import("weakref")?.call_method0("WeakValueDictionary").map(Bound::unbind);
    let (met, key) = (MET.get_or_try_init(py, new)?.bind(py), block.as_ptr().addr());
    if !met.contains(key)? {
        met.set_item(key, block)?;
        tensor.uses().note_block_size(bytes);
    }
    Ok(())
}

impl ArrayType {
    /// Whether its allocator keeps to the order of `stream`, which it has told. Libraries that only wrap
    /// others' tensors have no such allocator, and mostly tell the default stream.
    pub(crate) fn allocates_in_order_of(&self, stream: Stream) -> bool {
        let is_telling = self.exchange.is_some() && stream != Stream::LEGACY;
        self.framework.map_or(is_telling, |framework| framework.ordering() == Ordering::OnStream)
    }

    /// Notes where a GPU tensor that has just been taken from `object` is ready, and whom to ask later.
    /// `consumer` is the number of the stream that the importer has named.
    #[cold]
    pub(crate) fn order_import(
        &self,
        object: &Bound<'_, PyAny>,
        source: &Imported,
        consumer: Option<isize>,
    ) -> PyResult<()> {
        let (tensor, device) = (&source.tensor, source.tensor.device());
        if device.kind() == DeviceKind::Rocm
            && object.hasattr(intern!(object.py(), "__dlpack__"))?
        {
            let producer: Arc<dyn GpuFramework> = Arc::new(RocmProducer(Held::new(object)));
            tensor.uses().add_framework(&producer);
        }
        if !device.has_streams() {
            return Ok(());
        }
        let consumer = consumer.map(streams::from_number).transpose()?;
        // DLPack has no stream for pinned memory.
        if source.stream().is_none() && device.kind() == DeviceKind::CudaHost {
            return Ok(());
        }
        // One of our own tensors may have come back, and a capsule speaks for nobody.
        let is_new = tensor.uses_if_any().is_none();
        if !object.is_exact_instance_of::<pyo3::types::PyCapsule>() {
            let framework = StreamSource::of(object, self, device).into_framework();
            if is_new || framework.identity().is_some() {
                tensor.uses().add_framework(&framework);
            }
            let on_stream = self.framework.filter(|it| it.ordering() == Ordering::OnStream);
            if let Some(framework) = on_stream.filter(|_| is_new && !self.is_customised) {
                framework.note_allocation(object, source)?;
            }
            cuda::follow(&framework, device);
        }
        // A consumer that passes -1 orders its own work.
        if consumer != Some(None) {
            tensor.arrived_on(source.stream().or(consumer.flatten()).unwrap_or(Stream::LEGACY))?;
        }
        Ok(())
    }
}
