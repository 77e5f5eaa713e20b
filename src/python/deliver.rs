//! Giving a tensor to a framework, by the one decision to share or to copy.

use std::sync::Arc;

use pyo3::prelude::*;

use super::allocator::{Allocator, own_array};
use super::frameworks::streams::StreamSource;
use super::frameworks::{DLBRIDGE, Entrance, Export, Framework, FrameworkRef, Ordering};
use super::object::PyTensor;
use super::transport;
use super::values::arguments::Argument;
use super::work::{carry_out, fill_new, order_export, send, wait};
use crate::allocate::Placement;
use crate::cuda::{self, Buffer, GpuFramework, Stream, StreamScope};
use crate::handover::{Imported, Sharing};
use crate::storage::Contents;
use crate::{CopyMode, DType, Decision, Device, DeviceKind, Request, Tensor};

/// `request`, with the result on `device` unless the request names another.
#[inline]
pub(super) fn beside(target: &dyn Framework, device: Option<Device>, request: Request) -> Request {
    // A namespace can be asked to move the tensor where we cannot.
    let is_ours_to_reach = |device: &Device| {
        device.is_reachable() || !matches!(target.entrance(), Some(Entrance::Namespace(_)))
    };
    Request {
        device: request.device.or(device.filter(is_ours_to_reach).map(Device::for_copies)),
        ..request
    }
}

/// Whether `request` plainly leaves `imported` as it is. Deciding would be a fifth of such a conversion.
#[inline]
pub(super) fn is_as_wanted(target: &dyn Framework, imported: &Imported, request: &Request) -> bool {
    let Request { dtype, device, copy, contiguous, .. } = *request;
    dtype.is_none_or(|dtype| dtype == imported.dtype())
        && device.is_none_or(|device| device == Device::CPU)
        && (copy, contiguous) == (CopyMode::IfNeeded, false)
        && target.surely_shares(imported)
}

/// The target's own object for `imported`. `like` is the array or module that the caller pointed at.
#[inline]
pub(super) fn convert<'py>(
    py: Python<'py>,
    target: &FrameworkRef,
    imported: Imported,
    request: Request,
    like: Argument<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    if is_as_wanted(&**target, &imported, &request) {
        return target.share(py, imported.tensor);
    }
    as_decided(py, target, target.decide(py, &imported, request)?, imported, request, like)
}

/// The rest of [`convert`].
pub(super) fn as_decided<'py>(
    py: Python<'py>,
    target: &FrameworkRef,
    decision: Decision<'_>,
    imported: Imported,
    request: Request,
    like: Argument<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let is_immutable = imported.sharing() == Sharing::Immutable;
    let is_from_host = imported.tensor.device().is_host_accessible();
    let tensor = if decision.device() == Device::CPU {
        for_unknown_streams(py, &**target, carry_out(py, decision, imported)?)?
    } else {
        match in_stream_order(py, target, decision, imported, like)? {
            Ready::Tensor(tensor) => tensor,
            Ready::Array(array) => return Ok(array),
        }
    };
    let is_protected = tensor.is_readonly() && !is_immutable;
    target.export(Export { py, tensor, is_protected, like, request, is_from_host })
}

enum Ready<'py> {
    Tensor(Tensor),
    /// The target has allocated the memory as an array of its own.
    Array(Bound<'py, PyAny>),
}

/// Carries out `decision` so that the target's later work comes after all that the result has pending.
#[inline(never)]
fn in_stream_order<'py>(
    py: Python<'py>,
    target: &FrameworkRef,
    decision: Decision<'_>,
    imported: Imported,
    like: Argument<'_, 'py>,
) -> PyResult<Ready<'py>> {
    use DeviceKind::{Cuda, CudaManaged, Rocm};
    let device = decision.device();
    if decision.needs_new_memory() && !device.is_reachable() {
        let sent = send(py, decision, imported, Some(target.name()), like)?;
        return Ok(PyTensor::tensor_in(&sent).map_or(Ready::Array(sent), Ready::Tensor));
    }
    let streams = StreamSource::of_target(target)
        .filter(|_| matches!(device.kind(), Cuda | CudaManaged | Rocm));
    let Some(streams) = streams else {
        return for_unknown_streams(py, &**target, carry_out(py, decision, imported)?)
            .map(Ready::Tensor);
    };
    let stream = streams.ask(py, device)?.unwrap_or(Stream::LEGACY);
    if device.kind() == Rocm {
        let tensor = carry_out(py, decision, imported)?;
        order_export(py, &tensor, Some(stream.as_raw().addr() as isize))?;
        return Ok(Ready::Tensor(tensor));
    }
    let user: Arc<dyn GpuFramework> = streams.into_framework();
    cuda::follow(&user, device);
    let placement = Placement::new(decision.dtype(), device);
    let is_copied = decision.needs_new_memory() && Contents::may_be_uninitialized(placement.dtype);
    let tensor = if is_copied
        && let Some(tensor) = Allocator::of_target(target).allocate(
            py,
            imported.tensor.shape(),
            placement,
            Some((&user, stream)),
        )? {
        // SAFETY: the tensor is new, and nobody else has it yet.
        unsafe { fill_new(py, &tensor, transport::reachable(py, imported)?) }.map(|()| tensor)?
    } else {
        StreamScope::deliver(&user, stream, || carry_out(py, decision, imported))?
    };
    Ok(own_array(py, &tensor, &**target).map_or(Ready::Tensor(tensor), Ready::Array))
}

/// Memory that is called the CPU's may be pinned, and have work pending too.
#[inline(always)]
fn for_unknown_streams(py: Python<'_>, target: &dyn Framework, tensor: Tensor) -> PyResult<Tensor> {
    if tensor.uses_if_any().is_some() && target.ordering() != Ordering::ByProtocol {
        tensor.block.note_export();
        match tensor.device().kind() {
            DeviceKind::Rocm => order_export(py, &tensor, None)?,
            _ => wait(py, &tensor)?,
        }
    }
    if !tensor.device().is_reachable()
        && tensor.device().kind() != DeviceKind::Rocm
        && target.ordering() != Ordering::ByProtocol
    {
        transport::wait_for_producer(py, &tensor, Some(target.name()))?;
    }
    if tensor.device().kind() == DeviceKind::Cuda && !target.is(&DLBRIDGE) {
        tensor.uses().add_framework(&StreamSource::Silent.into_framework());
    }
    Ok(tensor)
}

/// The 32-bit type that `target` takes in the place of the 64-bit one that `request` leads to, if it lacks
/// that.
pub(super) fn narrowed<'py>(
    py: Python<'py>,
    target: &dyn Framework,
    source: &Imported,
    request: Request,
    like: Argument<'_, 'py>,
) -> Option<DType> {
    let holds = |dtype| {
        let request = request.dtype(dtype).copy(CopyMode::IfNeeded);
        target.decide(py, source, request).is_ok_and(|it| try_out(py, target, &it, like).is_ok())
    };
    let wide = request.dtype.unwrap_or(source.dtype());
    wide.narrowed().filter(|&narrowed| !holds(wide) && holds(narrowed))
}

/// Whether `target` would take a tensor of such elements as it is: the reason if it copies, and an
/// error if it refuses or changes them. Only one that nobody has described has to be tried.
pub(super) fn try_out<'py>(
    py: Python<'py>,
    target: &dyn Framework,
    decision: &Decision<'_>,
    like: Argument<'_, 'py>,
) -> PyResult<Option<String>> {
    let Some(entrance @ Entrance::Namespace(_)) = target.entrance() else {
        return Ok(like.map_or(Ok(None), |like| target.copies_for(like))?.map(String::from));
    };
    let sample = Tensor::zeros_on(&[1], decision.dtype(), decision.device().for_copies())?;
    Ok(entrance.pass(py, target.name(), sample, like)?.1)
}
