//! PyTorch.
//!
//! Its exports drop the neg bit, and its C exchange API also drops the conj bit and lets tensors that
//! require gradients through, so all three are asked for here.

use std::borrow::Cow;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::{Deliver, Intake, Profile, Receiver};
use crate::copy::Encoding;
use crate::cuda::Stream;
use crate::handover::Source;
use crate::python::capsule;
use crate::python::errors::refusal;
use crate::python::import::exchange::ExchangeApi;
use crate::python::import::{self, Options, Route};
use crate::python::{streams, typestr};
use crate::{DType, Decision, Device, DeviceKind, MAX_RANK, Strides, Target, Tensor};

pub(super) static PROFILE: Profile = Profile {
    package: "torch",
    sources: &[
        ("Tensor", Intake::With(take)),
        (
            "NestedTensor",
            Intake::Refused { what: "a nested tensor", remedy: "pad or unbind it first" },
        ),
        (
            "MaskedTensor",
            Intake::Refused { what: "a masked tensor", remedy: "call .to_tensor(value) first" },
        ),
        ("FakeTensor", Intake::Refused { what: "a fake tensor", remedy: "pass one that has data" }),
    ],
    receiver: Some(&Receiver {
        target: Target {
            name: Cow::Borrowed("torch"),
            strides: Strides::NonNegative,
            alignment: Some(1),
            writes: true,
            dtypes: Some(Cow::Borrowed(dtypes![
                F32 F64 F16 BF16 BOOL I8 I16 I32 I64 U8 U16 U32 U64 COMPLEX32 COMPLEX64 COMPLEX128 BCOMPLEX32
                F8_E4M3FN F8_E4M3FNUZ F8_E5M2 F8_E5M2FNUZ F8_E8M0FNU F4_E2M1FN_X2
            ])),
            devices: Some(Cow::Borrowed(&[
                DeviceKind::Cpu,
                DeviceKind::Cuda,
                DeviceKind::Rocm,
                DeviceKind::OneApi,
            ])),
            ranks: 0..=MAX_RANK,
        },
        admit,
        fallback: None,
        deliver: Deliver::OnStream(current_stream, deliver),
    }),
};

fn take(object: &Bound<'_, PyAny>, route: Route, options: Options) -> PyResult<Source> {
    let py = object.py();
    let source = match share(object, route, options) {
        Ok(source) => source,
        Err(error) => return take_refused(object, route, options, error),
    };
    // Integers cannot require gradients, and only complex numbers can be conjugated.
    let dtype = source.tensor.dtype();
    if !dtype.lane().is_integer() && object.getattr(intern!(py, "requires_grad"))?.is_truthy()? {
        return Err(requires_grad());
    }
    let encoding = Encoding {
        conjugated: dtype.is_complex()
            && object.call_method0(intern!(py, "is_conj"))?.is_truthy()?,
        negated: object.call_method0(intern!(py, "is_neg"))?.is_truthy()?,
        ..Encoding::PLAIN
    };
    Ok(Source { encoding, ..source })
}

/// torch's own export holds the tensor, not its memory, and so dangles after `x.data = y` or
/// `x.set_()`. Holding the storage instead survives both.
#[inline(always)]
fn share(object: &Bound<'_, PyAny>, route: Route, options: Options) -> PyResult<Source> {
    if let Some(api) = route.exchange.filter(|_| !route.is_customised)
        && let storage = object.call_method0(intern!(object.py(), "untyped_storage"))?
        // SAFETY: torch has no read-only or padded elements, and a tensor whose elements are not in
        // its storage is dropped unread.
        && let Some(tensor) = unsafe { api.borrow(object, || Ok(storage.clone())) }?
        && let Some(source) = api.ordered(object.py(), tensor)?
    {
        return require_within(&source.tensor, &storage).map(|()| source);
    }
    import::with_stream(object, route, options)
}

/// A tensor keeps its shape when its storage is shrunk or was never allocated, and torch then
/// exports its offset from NULL as an address.
#[inline(always)]
fn require_within(tensor: &Tensor, storage: &Bound<'_, PyAny>) -> PyResult<()> {
    let Some(used) = Encoding::PLAIN.addresses_of(tensor) else { return Ok(()) };
    let nbytes = storage.len()?;
    // A tensor that spans all of its storage has no offset, and NULL itself was refused.
    if used.len() == nbytes {
        return Ok(());
    }
    let start: usize = storage.call_method0(intern!(storage.py(), "data_ptr"))?.extract()?;
    if start == 0 || used.start < start || used.end - start > nbytes {
        return Err(refusal("the tensor reaches outside its storage; pass one that has data"));
    }
    Ok(())
}

fn requires_grad() -> PyErr {
    refusal(
        "the tensor requires grad, and autograd cannot follow it out of torch; pass its .detach()",
    )
}

/// Names what torch would not export, or gets round its refusal of the conj bit.
#[cold]
fn take_refused(
    object: &Bound<'_, PyAny>,
    route: Route,
    options: Options,
    error: PyErr,
) -> PyResult<Source> {
    let is =
        |attribute| object.getattr(attribute).and_then(|value| value.is_truthy()).unwrap_or(false);
    let layout = object.getattr("layout")?.to_string();
    let (what, remedy) = match () {
        _ if is("is_nested") => ("a nested tensor", "pad or unbind it first"),
        _ if layout.contains("sparse") => ("a sparse tensor", "call .to_dense() first"),
        _ if is("is_mkldnn") => ("an MKL-DNN tensor", "call .to_dense() first"),
        _ if is("is_quantized") => {
            ("a quantized tensor", "call .dequantize() or .int_repr() first")
        }
        _ if is("is_meta") => ("a meta tensor", "pass one that has data"),
        _ if is("requires_grad") => return Err(requires_grad()),
        _ if object.call_method0("is_conj")?.is_truthy()? => {
            let mut source = take(&object.call_method0("conj")?, route, options)?;
            source.encoding.conjugated = true;
            return Ok(source);
        }
        _ => return Err(error),
    };
    Err(refusal(format!("DLPack cannot describe {what}; {remedy}")))
}

/// Older versions lack the newer dtypes.
fn admit(py: Python<'_>, _: &Source, decision: &Decision<'_>) -> PyResult<()> {
    let dtype = decision.dtype();
    let is_in_every_version = dtype == DType::BF16
        || typestr::format_of(dtype).is_some()
            && !matches!(dtype, DType::U16 | DType::U32 | DType::U64);
    if is_in_every_version || py.import("torch")?.hasattr(dtype.to_string())? {
        return Ok(());
    }
    Err(refusal(format!("this version of torch cannot hold {dtype}; pass dtype= to cast")))
}

/// Older versions have none.
#[inline]
fn exchange_api(py: Python<'_>) -> PyResult<Option<ExchangeApi>> {
    static API: PyOnceLock<Option<ExchangeApi>> = PyOnceLock::new();
    API.get_or_try_init(py, || {
        ExchangeApi::of(&py.import("torch")?.getattr("Tensor")?.cast_into()?)
    })
    .copied()
}

fn current_stream(py: Python<'_>, device: Device) -> PyResult<Stream> {
    // Its exchange API neither starts CUDA nor says plainly when it cannot.
    let cuda = py.import(intern!(py, "torch.cuda"))?;
    match exchange_api(py)? {
        Some(api) if cuda.call_method0(intern!(py, "is_initialized"))?.is_truthy()? => {
            api.current_stream(py, device)
        }
        _ => {
            let stream = streams::number(&cuda.call_method1("current_stream", (device.index(),))?)?;
            Ok(streams::from_number(stream)?.unwrap_or(Stream::LEGACY))
        }
    }
}

fn deliver(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    match exchange_api(py)? {
        Some(api) => api.import(py, tensor),
        None => py
            .import("torch.utils.dlpack")?
            .call_method1("from_dlpack", (capsule::legacy(py, tensor)?,)),
    }
}
