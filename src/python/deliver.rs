//! Giving a source to a framework, by the one decision to share or to copy.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyModule};

use super::frameworks::{Audience, Deliver, Parcel, Receiver};
use super::import;
use super::object::PyTensor;
use super::protocols::Options;
use super::values::errors::{copy_required, refusal};
use super::work::{carry_out, wait};
use crate::handover::{Sharing, Source};
use crate::{CopyMode, Device, DeviceKind, Request, Tensor};

/// `request`, with the result on `device` unless the request names another.
#[inline(always)]
pub(super) fn beside(receiver: &Receiver, device: Option<Device>, request: Request) -> Request {
    // A namespace can be asked to move the tensor where we cannot.
    let is_ours_to_reach = |device: &Device| {
        device.is_reachable() || !matches!(receiver.deliver, Deliver::Namespace(_))
    };
    Request {
        device: request.device.or(device.filter(is_ours_to_reach).map(Device::for_copies)),
        ..request
    }
}

/// The receiver's own object for `source`. `like` is the array or module that the caller pointed at.
#[inline(always)]
pub(super) fn convert<'py>(
    py: Python<'py>,
    receiver: &Receiver,
    mut source: Source,
    request: Request,
    like: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let decision = receiver.decide(py, &source, request)?;
    let stream = match receiver.deliver {
        _ if decision.device().kind() != DeviceKind::Cuda => None,
        Deliver::OnStream(current, _) => Some(current(py, decision.device())?),
        Deliver::Exchange(api) => Some(api.current_stream(py, decision.device())?),
        _ => None,
    };
    source.stream = source.stream.or(stream);
    let is_immutable = matches!(source.sharing, Sharing::Immutable);
    let tensor = carry_out(py, decision, source)?;
    let is_protected = tensor.is_readonly() && !is_immutable;
    match (&receiver.deliver, stream) {
        (_, Some(stream)) => tensor.order_before(stream)?,
        (Deliver::ByProtocol(_) | Deliver::Namespace(_), _) => {}
        _ => wait(py, &tensor)?,
    }
    let parcel = Parcel { py, tensor, is_protected, like, wrap: PyTensor::wrap };
    match &receiver.deliver {
        Deliver::With(deliver) | Deliver::ByProtocol(deliver) | Deliver::OnStream(_, deliver) => {
            deliver(parcel)
        }
        Deliver::Registered(receive, package) => receive.bind(py).call1((package(parcel)?,)),
        Deliver::Exchange(api) => api.give_to(py, parcel.tensor),
        Deliver::Namespace(namespace) => {
            let (array, outcome) = to_namespace(receiver, namespace.bind(py), parcel.tensor, like)?;
            match outcome.filter(|_| request.copy == CopyMode::Never) {
                Some(reason) => Err(copy_required(py, &reason, None)),
                None => Ok(array),
            }
        }
    }
}

/// An array of a framework that has no profile, and why it is not known to share `tensor`.
///
/// Such a framework may copy or narrow what it is given without a word, as mlx does. So the result is
/// taken back and looked at.
pub(super) fn to_namespace<'py>(
    receiver: &Receiver,
    namespace: &Bound<'py, PyAny>,
    tensor: Tensor,
    like: Option<&Bound<'py, PyAny>>,
) -> PyResult<(Bound<'py, PyAny>, Option<String>)> {
    let (py, name) = (namespace.py(), &receiver.target.name);
    let from_dlpack = namespace.getattr(intern!(py, "from_dlpack"))?;
    let producer = PyTensor::wrap(py, tensor.clone(), Audience::TrustedFramework)?;
    let mut array = from_dlpack.call1((&producer,))?;
    if let Some(like) = like.filter(|like| !like.is_instance_of::<PyModule>())
        && let Some(wanted) = like.getattr_opt(intern!(py, "device"))?
        && let Some(found) = array.getattr_opt(intern!(py, "device"))?
        && found.ne(&wanted)?
    {
        array = from_dlpack.call((&producer,), Some(&[("device", wanted)].into_py_dict(py)?))?;
    }

    let back = import::producer(&array, Options::default())?.tensor;
    if (back.shape(), back.dtype()) != (tensor.shape(), tensor.dtype()) {
        return Err(refusal(format!(
            "{name} would silently turn {} into {}; pass dtype= to cast to a type that it has",
            tensor.spec(),
            back.spec()
        )));
    }
    let is_shared = back.data_ptr() == tensor.data_ptr() || tensor.is_empty();
    Ok((array, (!is_shared).then(|| format!("{name} copies what it is given"))))
}
