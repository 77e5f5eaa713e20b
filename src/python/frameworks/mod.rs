//! What differs between frameworks, behind one trait.
//!
//! NumPy, torch and JAX implement it here, for speed. Every other is a class in
//! `python/dlbridge/frameworks`, which [`in_python`] calls.

/// A list of [`DType`](crate::DType) constants.
macro_rules! dtypes {
    ($($name:ident)*) => {
        &[$(crate::DType::$name),*]
    };
}

mod array_type;
mod cache;
pub(super) mod catalogue;
mod dlbridge;
mod immutable;
pub(super) mod in_python;
mod jax;
mod numpy;
pub(super) mod streams;
mod torch;
mod undescribed;

pub(super) use array_type::{ArrayType, Habit, Masks, Route};
pub(super) use catalogue::FrameworkRef;
pub(super) use dlbridge::DLBRIDGE;
pub(super) use numpy::NUMPY;
use pyo3::prelude::*;
pub(super) use undescribed::Entrance;

use crate::cuda::Stream;
use crate::handover::Imported;
use crate::python::object::WriteNotice;
use crate::python::protocols::{Options, dlpack};
use crate::python::transport;
use crate::python::values::arguments::Argument;
use crate::python::values::errors::refusal;
use crate::{DType, Decision, Device, DeviceKind, Request, Target, Tensor};

pub(crate) enum Tracked {
    No,
    /// By reverse-mode autograd alone. The function takes a step and its operands, and gives the results.
    ForGradient(&'static Py<PyAny>),
    Unknown,
}

pub(crate) trait Framework: Send + Sync {
    /// What it takes, and its name.
    fn target(&self) -> &Target;

    /// Whether it can be given tensors at all.
    fn is_target(&self) -> bool {
        true
    }

    // Importing its arrays.

    /// Its classes that need more than the DLPack protocol, by name.
    fn routes(&self) -> &[(&'static str, Route)] {
        &[]
    }

    /// Imports an array whose route is [`Route::Framework`].
    fn import(
        &self,
        array: &Bound<'_, PyAny>,
        kind: &ArrayType,
        options: Options,
    ) -> PyResult<Imported> {
        kind.import_by_dlpack(array, options)
    }

    /// Where an array lives, if it lives anywhere. Nothing is exported to find out.
    fn device_of(&self, array: &Bound<'_, PyAny>) -> PyResult<Option<Device>> {
        dlpack::device_of(array)
    }

    /// Another array of the same elements, if this one can be given other memory or attributes.
    fn alias_of<'py>(&self, _array: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
        None
    }

    /// How it is told that an array's elements have been written behind its back, if it cares.
    fn write_notice(&self) -> Option<WriteNotice> {
        None
    }

    // Giving it tensors.

    /// Whether one of its arrays is of the kind that [`export`](Self::export) makes for `like`.
    fn is_like_export<'py>(
        &self,
        _array: &Bound<'py, PyAny>,
        _like: Argument<'_, 'py>,
    ) -> PyResult<bool> {
        Ok(true)
    }

    /// Whether to share or to copy. Its version or its settings may ask more than its target does.
    fn decide(
        &self,
        _: Python<'_>,
        imported: &Imported,
        request: Request,
    ) -> PyResult<Decision<'_>> {
        Ok(Decision::new(self.target(), imported, request)?)
    }

    fn export<'py>(&self, export: Export<'_, 'py>) -> PyResult<Bound<'py, PyAny>>;

    /// Whether it takes a tensor on the CPU as it is, as far as that can be told without
    /// [deciding](Self::decide).
    fn surely_shares(&self, _: &Imported) -> bool {
        false
    }

    /// The [`export`](Self::export) of a tensor that it [surely shares](Self::surely_shares).
    fn share<'py>(&self, py: Python<'py>, tensor: Tensor) -> PyResult<Bound<'py, PyAny>> {
        self.export(Export::on_host(py, self.target().as_it_takes(tensor), None, Request::new()))
    }

    /// Why [`export`](Self::export) would make a copy of its own to get beside `like`, if it would.
    fn copies_for(&self, _like: &Bound<'_, PyAny>) -> PyResult<Option<&'static str>> {
        Ok(None)
    }

    /// Whether an array has been given a place which DLPack cannot say, and which what is made of it keeps.
    fn is_placed_for_good(&self, _array: &Bound<'_, PyAny>) -> bool {
        false
    }

    /// The standard way in of one that nobody has described.
    fn entrance(&self) -> Option<&Entrance> {
        None
    }

    /// An array on this device, if only such an example can lead [`export`](Self::export) there. The index
    /// also counts for the CPU, which a framework may divide into several.
    fn example_on<'py>(
        &self,
        _: Python<'py>,
        _: DeviceKind,
        _index: Option<u32>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        Ok(None)
    }

    /// Whether other code may now see what its allocator gives, and keep it.
    fn is_allocator_watched(&self, _: Python<'_>) -> PyResult<bool> {
        Ok(false)
    }

    // For a call of `wrap`'s that takes no Python. The answers here lead to the general way.

    /// Whether one of its arrays holds numbers, as far as that can be told at once.
    fn is_surely_numeric(&self, _array: &Bound<'_, PyAny>) -> bool {
        false
    }

    /// Whether it is recording nothing on this thread, but perhaps the uses of some arrays.
    fn is_idle(&self, _: Python<'_>) -> PyResult<bool> {
        Ok(false)
    }

    /// How the uses of this array are recorded, given that it [is idle](Self::is_idle).
    fn tracking_of(&self, _array: &Bound<'_, PyAny>) -> PyResult<Tracked> {
        Ok(Tracked::No)
    }

    /// Whether its compiled functions really run compiled now. Each result then has a buffer of its own.
    fn is_compiling(&self, _: Python<'_>) -> PyResult<bool> {
        Ok(true)
    }

    /// Gives a host array that is still being computed a moment to be finished. An import would sleep on
    /// it, and waking up takes longer than a small computation.
    fn poll_briefly(&self, _array: &Bound<'_, PyAny>) -> PyResult<()> {
        Ok(())
    }

    /// Whether host data that it is given stays there.
    fn is_on_host_by_default(&self, _: Python<'_>) -> PyResult<bool> {
        Ok(self.target().takes_memory_on(Device::CPU))
    }

    // On a GPU.

    fn ordering(&self) -> Ordering {
        Ordering::HostWaits
    }

    /// Where it puts new arrays on a GPU, if that need not be the thread's current device.
    fn current_gpu(&self, _: Python<'_>) -> PyResult<Option<Device>> {
        Ok(None)
    }

    // The rest is asked only of one with `Ordering::OnStream`.

    /// Whether it may have work on a GPU, given that it is loaded. Asking starts nothing.
    fn has_started(&self, _: Python<'_>) -> PyResult<bool> {
        Ok(true)
    }

    fn current_stream(&self, _: Python<'_>, _: Device) -> PyResult<Stream> {
        Ok(Stream::LEGACY)
    }

    /// The streams that it keeps for good, for any thread to use.
    fn pooled_streams(&self, _: Python<'_>, _: Device) -> Vec<Stream> {
        Vec::new()
    }

    /// Notes in what was just imported from `array` what is known of the array's allocation.
    fn note_allocation(&self, _array: &Bound<'_, PyAny>, _: &Imported) -> PyResult<()> {
        Ok(())
    }

    /// A contiguous array that is yet to be written, or `None` if that cannot be asked for.
    fn empty<'py>(
        &self,
        _: Python<'py>,
        _shape: &[usize],
        _: DType,
        _: Device,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        Ok(None)
    }
}

impl dyn Framework + '_ {
    #[inline]
    pub(crate) fn name(&self) -> &str {
        &self.target().name
    }

    /// Each holds its target, and so has an address of its own.
    #[inline]
    pub(crate) fn is(&self, other: &dyn Framework) -> bool {
        std::ptr::addr_eq(self, other)
    }
}

/// Whether `framework` can have arrays of `dtype` on a device that we have no driver for.
#[cold]
fn has_device(
    py: Python<'_>,
    framework: &dyn Framework,
    device: Device,
    dtype: DType,
) -> PyResult<bool> {
    let question = (framework.name(), device.to_string(), dtype.to_string());
    transport::call(py, "has_device", question)?.extract()
}

/// Refuses a data type that `framework` has, but not on that device, as Metal has no `float64`.
#[cold]
fn require_dtype_on(
    py: Python<'_>,
    framework: &dyn Framework,
    decision: &Decision<'_>,
) -> PyResult<()> {
    let (name, device, dtype) = (framework.name(), decision.device(), decision.dtype());
    if has_device(py, framework, device, dtype)? || !has_device(py, framework, device, DType::U8)? {
        return Ok(());
    }
    Err(refusal(format!(
        "{name} cannot hold {dtype} on {device}; cast to a type that it has, as convert does with narrow=True or dtype="
    )))
}

/// How a tensor's pending GPU work is ordered before a framework's own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ordering {
    /// We cannot know its streams.
    HostWaits,
    /// It calls `__dlpack__`, and names its stream there.
    ByProtocol,
    /// It tells its current stream, and its allocator keeps to that stream's order.
    OnStream,
}

/// A tensor that meets a framework's needs.
pub(crate) struct Export<'a, 'py> {
    pub py: Python<'py>,
    pub tensor: Tensor,
    /// Whether the memory arrived read-only, and not merely from a framework that never writes.
    pub is_protected: bool,
    /// The array or the module that the result is to be like, if the caller gave one.
    pub like: Argument<'a, 'py>,
    pub request: Request,
    /// Whether the source was on the host.
    pub is_from_host: bool,
}

impl<'a, 'py> Export<'a, 'py> {
    /// For memory that has been on the host all along, and that needs no protection.
    #[inline]
    pub(crate) fn on_host(
        py: Python<'py>,
        tensor: Tensor,
        like: Argument<'a, 'py>,
        request: Request,
    ) -> Self {
        Self { py, tensor, is_protected: false, like, request, is_from_host: true }
    }
}
