//! PyTorch.
//!
//! Its exports drop the neg bit, and its C exchange API also drops the conj bit and lets tensors that
//! require gradients through, so all three are asked for here.

use std::borrow::Cow;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::profile::{Deliver, Intake, Origin, Parcel, Profile, Receiver};
use crate::copy::Encoding;
use crate::cuda::Stream;
use crate::handover::Source;
use crate::python::protocols::exchange::ExchangeApi;
use crate::python::protocols::{Options, capsule, dlpack};
use crate::python::values::errors::refusal;
use crate::python::values::{streams, typestr};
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
    is_replaceable: false,
    device_of,
    current_stream: Some(current_stream),
    note_write: Some(note_write),
};

/// What every call needs of torch, looked up once.
struct Torch {
    /// torch's C exchange API, which older versions lack.
    exchange: Option<ExchangeApi>,
    is_conj: Py<PyAny>,
    is_neg: Py<PyAny>,
    untyped_storage: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    /// Takes a sequence of tensors, or in older versions one tensor.
    increment_version: Py<PyAny>,
    increments_many: bool,
}

impl Torch {
    #[inline(always)]
    fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || Self::load(py))
    }

    #[cold]
    fn load(py: Python<'_>) -> PyResult<Self> {
        let module = py.import("torch")?;
        let class = module.getattr("Tensor")?;
        let method = |name| class.getattr(name).map(Bound::unbind);
        let increment_version = module.getattr("_C")?.getattr("_increment_version")?;
        Ok(Self {
            exchange: ExchangeApi::of(class.cast()?)?,
            is_conj: method("is_conj")?,
            is_neg: method("is_neg")?,
            untyped_storage: method("untyped_storage")?,
            is_grad_enabled: module.getattr("is_grad_enabled")?.unbind(),
            increments_many: increment_version.call1(((),)).is_ok(),
            increment_version: increment_version.unbind(),
        })
    }
}

#[inline(always)]
fn ask(method: &Py<PyAny>, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    method.bind(tensor.py()).call1((tensor,))?.is_truthy()
}

fn take(object: &Bound<'_, PyAny>, origin: &Origin, options: Options) -> PyResult<Source> {
    let (py, torch) = (object.py(), Torch::get(object.py())?);
    let source = match share(object, origin, options) {
        Ok(source) => source,
        Err(error) => return take_refused(object, origin, options, error),
    };
    // Integers cannot require gradients, and only complex numbers can be conjugated.
    let dtype = source.tensor.dtype();
    if !dtype.lane().is_integer() && object.getattr(intern!(py, "requires_grad"))?.is_truthy()? {
        require_no_grad(py)?;
    }
    let encoding = Encoding {
        conjugated: dtype.is_complex() && ask(&torch.is_conj, object)?,
        negated: ask(&torch.is_neg, object)?,
        ..Encoding::PLAIN
    };
    Ok(Source { encoding, ..source })
}

/// torch's own export holds the tensor, not its memory, and so dangles after `x.data = y` or
/// `x.set_()`. Holding the storage instead survives both.
#[inline(always)]
fn share(object: &Bound<'_, PyAny>, origin: &Origin, options: Options) -> PyResult<Source> {
    let py = object.py();
    if let Some(api) = origin.exporter().filter(|_| !origin.is_customised)
        && let storage = Torch::get(py)?.untyped_storage.bind(py).call1((object,))?
        // SAFETY: torch has no read-only or padded elements, and a tensor whose elements are not in
        // its storage is dropped unread.
        && let Some(tensor) = unsafe { api.borrow_from(object, &storage) }?
        && let Some(source) = api.ordered(py, tensor.into())?
    {
        return require_within(&source.tensor, &storage).map(|()| source);
    }
    origin.take_by_dlpack(object, options)
}

/// A tensor keeps its shape when its storage is shrunk or was never allocated, and torch then
/// exports its offset from NULL as an address.
#[inline(always)]
fn require_within(tensor: &Tensor, storage: &Bound<'_, PyAny>) -> PyResult<()> {
    let Some(used) = tensor.span_in_bytes() else { return Ok(()) };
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

/// Autograd records nothing while grad mode is off, so nothing is lost by leaving torch then.
fn require_no_grad(py: Python<'_>) -> PyResult<()> {
    if !Torch::get(py)?.is_grad_enabled.bind(py).call0()?.is_truthy()? {
        return Ok(());
    }
    Err(refusal(
        "the tensor requires grad, and autograd cannot follow it out of torch; pass its .detach(), or call this under torch.no_grad()",
    ))
}

/// Names what torch would not export, or gets round its refusal of gradients and the conj bit.
#[cold]
fn take_refused(
    object: &Bound<'_, PyAny>,
    origin: &Origin,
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
        _ if is("requires_grad") => {
            require_no_grad(object.py())?;
            return take(&object.call_method0("detach")?, origin, options);
        }
        _ if object.call_method0("is_conj")?.is_truthy()? => {
            let mut source = take(&object.call_method0("conj")?, origin, options)?;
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

fn device_of(tensor: &Bound<'_, PyAny>) -> PyResult<Option<Device>> {
    let py = tensor.py();
    if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
        return Ok(Some(Device::CPU));
    }
    if tensor.getattr(intern!(py, "is_meta"))?.is_truthy()? {
        return Err(refusal("a meta tensor has no memory to be like; pass device= as well"));
    }
    dlpack::device_of(tensor)
}

fn note_write(tensor: &Bound<'_, PyAny>) -> PyResult<()> {
    let torch = Torch::get(tensor.py())?;
    let increment = torch.increment_version.bind(tensor.py());
    if torch.increments_many {
        increment.call1(((tensor,),))?;
    } else if !tensor.call_method0("is_inference")?.is_truthy()? {
        increment.call1((tensor,))?;
    }
    Ok(())
}

fn current_stream(py: Python<'_>, device: Device) -> PyResult<Stream> {
    // Its exchange API neither starts CUDA nor says plainly when it cannot.
    let cuda = py.import(intern!(py, "torch.cuda"))?;
    match Torch::get(py)?.exchange {
        Some(api) if cuda.call_method0(intern!(py, "is_initialized"))?.is_truthy()? => {
            api.current_stream(py, device)
        }
        _ => streams::of_object(&cuda.call_method1("current_stream", (device.index(),))?),
    }
}

fn deliver<'py>(Parcel { py, tensor, .. }: Parcel<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
    match Torch::get(py)?.exchange {
        Some(api) => api.give_to(py, tensor),
        None => py
            .import("torch.utils.dlpack")?
            .call_method1("from_dlpack", (capsule::legacy(py, tensor)?,)),
    }
}
