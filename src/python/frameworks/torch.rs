//! PyTorch.
//!
//! Its exports drop the neg bit, and its C exchange API also drops the conj bit and lets tensors that
//! require gradients through, so all three are asked for here.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyDict, PyTuple};

use super::profile::{Admission, Deliver, Intake, Origin, Parcel, Profile, Receiver};
use crate::copy::Encoding;
use crate::cuda::Stream;
use crate::handover::{Source, Writes};
use crate::python::libtorch::{Facts, LibTorch, Tensors};
use crate::python::owner;
use crate::python::protocols::exchange::ExchangeApi;
use crate::python::protocols::{Copies, Options, capsule, dlpack};
use crate::python::values::dtype::parse as parse_dtype;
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
            writes: Writes::UnlessOverlapping,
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
        deliver: Deliver::OnStream(current_stream, empty, deliver),
    }),
    device_of,
    current_stream: Some(current_stream),
    note_write: Some(note_write),
    ..Profile::USUAL
};

/// What every call needs of torch, looked up once.
struct Torch {
    /// torch's C exchange API, which older versions lack.
    exchange: Option<ExchangeApi>,
    abi: Option<&'static Tensors>,
    /// `Tensor` and `Parameter`, whose methods are never sent to a `__torch_function__` of their own.
    plain_classes: [Py<PyAny>; 2],
    /// The `__torch_function__` that subclasses inherit, which only gives results their class.
    inherited_hook: Py<PyAny>,
    /// The context in which no subclass's hook is called.
    without_hooks: Py<PyAny>,
    is_conj: Py<PyAny>,
    is_neg: Py<PyAny>,
    untyped_storage: Py<PyAny>,
    storage_data_ptr: Py<PyAny>,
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
            abi: LibTorch::get(py).and_then(|library| library.tensors.as_ref()),
            plain_classes: [
                class.clone().unbind(),
                module.getattr("nn")?.getattr("Parameter")?.unbind(),
            ],
            inherited_hook: class.getattr("__torch_function__")?.getattr("__func__")?.unbind(),
            without_hooks: module.getattr("_C")?.getattr("DisableTorchFunctionSubclass")?.unbind(),
            is_conj: method("is_conj")?,
            is_neg: method("is_neg")?,
            untyped_storage: method("untyped_storage")?,
            storage_data_ptr: module.getattr("UntypedStorage")?.getattr("data_ptr")?.unbind(),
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
    let torch = Torch::get(object.py())?;
    let is_plain =
        torch.plain_classes.iter().any(|class| class.as_ptr() == object.get_type_ptr().cast());
    if is_plain {
        take_with(torch.abi, object, origin, options)
    } else {
        take_subclass(torch, object, origin, options)
    }
}

/// The inherited hook takes microseconds for each question and changes no answer, so it is skipped.
/// Any other is asked, as it may speak for another tensor than the one that the C ABI sees.
#[inline(never)]
fn take_subclass(
    torch: &Torch,
    object: &Bound<'_, PyAny>,
    origin: &Origin,
    options: Options,
) -> PyResult<Source> {
    let py = object.py();
    let hook = object.getattr(intern!(py, "__torch_function__"))?;
    let function = hook.getattr_opt(intern!(py, "__func__"))?;
    if origin.is_customised || !function.is_some_and(|function| function.is(&torch.inherited_hook))
    {
        return take_with(None, object, origin, options);
    }
    let context = torch.without_hooks.bind(py).call0()?;
    context.call_method0(intern!(py, "__enter__"))?;
    let source = take_with(torch.abi, object, origin, options);
    context.call_method1(intern!(py, "__exit__"), (py.None(), py.None(), py.None()))?;
    source
}

#[inline(always)]
fn take_with(
    abi: Option<&Tensors>,
    object: &Bound<'_, PyAny>,
    origin: &Origin,
    options: Options,
) -> PyResult<Source> {
    let (py, torch) = (object.py(), Torch::get(object.py())?);
    let (source, facts) = match share(abi, object, origin, options) {
        Ok(shared) => shared,
        Err(error) => return take_refused(object, origin, options, error),
    };
    // Integers cannot require gradients, and only complex numbers can be conjugated.
    let dtype = source.tensor.dtype();
    if !dtype.lane().is_integer() && object.getattr(intern!(py, "requires_grad"))?.is_truthy()? {
        require_no_grad(py, options)?;
    }
    let (conjugated, negated) = match facts {
        Some(facts) => (facts.is_conjugated, facts.is_negated),
        None => (dtype.is_complex() && ask(&torch.is_conj, object)?, ask(&torch.is_neg, object)?),
    };
    Ok(Source { encoding: Encoding { conjugated, negated, ..Encoding::PLAIN }, ..source })
}

/// torch's own export holds the tensor, not its memory, and so dangles after `x.data = y` or
/// `x.set_()`. Holding the storage instead survives both.
#[inline(always)]
fn share(
    abi: Option<&Tensors>,
    object: &Bound<'_, PyAny>,
    origin: &Origin,
    options: Options,
) -> PyResult<(Source, Option<Facts>)> {
    let py = object.py();
    let storage = Torch::get(py)?.untyped_storage.bind(py).call1((object,));
    if let Some(api) = origin.exporter().filter(|_| !origin.is_customised)
        && let Ok(storage) = &storage
        // SAFETY: torch has no read-only or padded elements, and a tensor whose elements are not in
        // its storage is dropped unread.
        && let Some(tensor) = unsafe { api.borrow_from(object, storage) }?
        && let Some(source) = api.ordered(py, tensor.into())?
    {
        let (tensor, used) = (&source.tensor, source.tensor.span_in_bytes());
        let facts = abi.filter(|_| used.is_some()).and_then(|abi| abi.facts_of(object));
        match (used, &facts) {
            (Some(used), Some(facts)) => {
                let offset = facts.storage_offset.saturating_mul(tensor.dtype().size());
                let start = tensor.data_ptr().addr().saturating_sub(offset);
                require_inside(used, start, facts.storage_bytes)?;
            }
            _ => require_within(tensor, storage)?,
        }
        return Ok((source, facts));
    }
    Ok((share_by_export(object, origin, options, storage?)?, None))
}

/// For older versions, and for subclasses, whose own export may be of any memory.
#[inline(never)]
fn share_by_export(
    object: &Bound<'_, PyAny>,
    origin: &Origin,
    options: Options,
    storage: Bound<'_, PyAny>,
) -> PyResult<Source> {
    // Older versions cannot be asked to share, and always do.
    let copies = if origin.is_customised { options.copies } else { Copies::Allowed };
    let source = origin.take_by_dlpack(object, Options { copies, ..options })?;
    let Some(used) = source.tensor.span_in_bytes() else { return Ok(source) };

    // Where the elements would be if the storage were large enough. A wrapper's has no address.
    let start = storage.call_method0("data_ptr").and_then(|start| start.extract()).unwrap_or(0);
    let last = last_element(object)?.saturating_add(start);
    if !(start..=last).contains(&used.start) {
        return Ok(source);
    }
    require_within(&source.tensor, &storage)?;
    Ok(Source { tensor: owner::also_holding(source.tensor, storage)?, ..source })
}

/// How many bytes into its storage a tensor's shape and strides put its last element.
fn last_element(object: &Bound<'_, PyAny>) -> PyResult<usize> {
    let number = |method| object.call_method0(method)?.extract::<usize>();
    let per_axis = |method| object.call_method0(method)?.extract::<Vec<usize>>();
    let reach = |(extent, stride): (usize, usize)| extent.saturating_sub(1).saturating_mul(stride);
    let axes = per_axis("size")?.into_iter().zip(per_axis("stride")?);
    let last = axes.map(reach).fold(number("storage_offset")?, usize::saturating_add);
    Ok(last.saturating_mul(number("element_size")?))
}

const OUTSIDE_STORAGE: &str = "the tensor reaches outside its storage; pass one that has data";

fn require_within(tensor: &Tensor, storage: &Bound<'_, PyAny>) -> PyResult<()> {
    let Some(used) = tensor.span_in_bytes() else { return Ok(()) };
    let data_ptr = Torch::get(storage.py())?.storage_data_ptr.bind(storage.py());
    require_inside(used, data_ptr.call1((storage,))?.extract()?, storage.len()?)
}

/// A tensor keeps its shape when its storage is shrunk or was never allocated, and torch then
/// exports its offset from NULL as an address.
#[inline(always)]
fn require_inside(used: Range<usize>, start: usize, bytes: usize) -> PyResult<()> {
    if start == 0 || used.start < start || used.end - start > bytes {
        return Err(refusal(OUTSIDE_STORAGE));
    }
    Ok(())
}

/// Autograd records nothing while grad mode is off, so nothing is lost by leaving torch then.
fn require_no_grad(py: Python<'_>, options: Options) -> PyResult<()> {
    if options.only_compares || !Torch::get(py)?.is_grad_enabled.bind(py).call0()?.is_truthy()? {
        return Ok(());
    }
    Err(refusal(
        "the tensor requires grad, and autograd cannot follow it out of torch; pass its .detach(), or call this under torch.no_grad()",
    ))
}

/// The wrappers of `torch.func`, which stand for values that are not in any one memory.
fn transform_around(object: &Bound<'_, PyAny>) -> PyResult<Option<&'static str>> {
    let inner = object.py().import("torch")?.getattr("_C")?.getattr("_functorch")?;
    let tests = [
        ("is_batchedtensor", "a tensor inside vmap"),
        ("is_gradtrackingtensor", "a tensor inside torch.func.grad, vjp or jvp"),
        ("is_functionaltensor", "a tensor inside functionalize"),
    ];
    let holds = |test| inner.call_method1(test, (object,)).and_then(|answer| answer.is_truthy());
    Ok(tests.into_iter().find(|(test, _)| holds(*test).unwrap_or(false)).map(|(_, what)| what))
}

/// Names what torch would not export, or gets round its refusal.
#[cold]
fn take_refused(
    object: &Bound<'_, PyAny>,
    origin: &Origin,
    options: Options,
    error: PyErr,
) -> PyResult<Source> {
    let (torch, class) = (object.py().import("torch")?, object.get_type());
    let is =
        |attribute| object.getattr(attribute).and_then(|value| value.is_truthy()).unwrap_or(false);
    let says = |method| object.call_method0(method)?.is_truthy();
    // What torch derives from a subclass is often a plain tensor.
    let exchange = Torch::get(object.py())?.exchange.map(|api| (api, "torch"));
    let plain = Origin { exchange, hides_exchange: false, is_customised: false, ..*origin };
    let take_instead = |other: Bound<'_, PyAny>| {
        take(&other, if other.get_type().is(&class) { origin } else { &plain }, options)
    };
    let has_own_dispatch = || {
        class
            .getattr("__torch_dispatch__")?
            .ne(torch.getattr("Tensor")?.getattr("__torch_dispatch__")?)
    };
    let (layout, wrapper) = (
        object.getattr("layout")?.to_string(),
        format!("a {}, which wraps other tensors", class.name()?),
    );
    let (what, remedy) = match () {
        _ if is("is_nested") => ("a nested tensor", "pad or unbind it first"),
        _ if layout.contains("sparse") => ("a sparse tensor", "call .to_dense() first"),
        _ if is("is_mkldnn") => ("an MKL-DNN tensor", "call .to_dense() first"),
        _ if is("is_quantized") => {
            ("a quantized tensor", "call .dequantize() or .int_repr() first")
        }
        _ if is("is_meta") => ("a meta tensor", "pass one that has data"),
        _ => match transform_around(object)? {
            Some(what) => {
                (what, "convert it outside the transform, or inside a torch.library.custom_op")
            }
            None if class.name()? == "DTensor" => {
                ("a DTensor", "call .full_tensor() or .to_local() first")
            }
            None if is("requires_grad") => {
                require_no_grad(object.py(), options)?;
                return take_instead(object.call_method0("detach")?);
            }
            None if class.name()? == "AsyncCollectiveTensor" => {
                return take_instead(object.call_method0("wait")?);
            }
            None if has_own_dispatch()? => {
                (&*wrapper, "pass the plain tensor that holds its values")
            }
            None if says("_is_zerotensor")? => {
                let like =
                    [("dtype", object.getattr("dtype")?), ("device", object.getattr("device")?)];
                let zeros = torch.call_method(
                    "zeros",
                    (object.getattr("shape")?,),
                    Some(&like.into_py_dict(object.py())?),
                )?;
                return Ok(take_instead(zeros)?.copied("torch's lazy zeros have no memory"));
            }
            // Older versions refuse a tensor that reaches outside its storage, but name no remedy.
            None if says("numel")?
                && last_element(object)? >= object.call_method0("untyped_storage")?.len()? =>
            {
                return Err(refusal(OUTSIDE_STORAGE));
            }
            None if says("is_conj")? => {
                let mut source = take_instead(object.call_method0("conj")?)?;
                source.encoding.conjugated = true;
                return Ok(source);
            }
            None => {
                let dtype = parse_dtype(&object.getattr("dtype")?).ok();
                let Some((dtype, bits)) =
                    dtype.and_then(|dtype| Some((dtype, bits_for(object.py(), dtype)?)))
                else {
                    return Err(error);
                };
                let source = take_instead(
                    object.call_method1("view", (torch.getattr(bits.to_string())?,))?,
                )?;
                return Ok(Source { tensor: source.tensor.view(dtype)?, ..source });
            }
        },
    };
    Err(refusal(format!("DLPack cannot describe {what}; {remedy}")))
}

fn is_in_every_version(dtype: DType) -> bool {
    dtype == DType::BF16
        || typestr::format_of(dtype).is_some()
            && !matches!(dtype, DType::U16 | DType::U32 | DType::U64)
}

/// The integers as which an older version exchanges `dtype`. It holds fp8, say, but not in DLPack.
fn bits_for(py: Python<'_>, dtype: DType) -> Option<DType> {
    let is_old = Torch::get(py).is_ok_and(|torch| torch.exchange.is_none());
    let integers = [DType::I8, DType::I16, DType::I32, DType::I64];
    integers
        .into_iter()
        .find(|bits| is_old && !is_in_every_version(dtype) && bits.bits() == dtype.bits())
}

/// Refuses a data type that the installed torch is too old to have.
fn admit(py: Python<'_>, _: &Source, decision: &Decision<'_>) -> PyResult<Admission> {
    let dtype = decision.dtype();
    if is_in_every_version(dtype) || py.import("torch")?.hasattr(dtype.to_string())? {
        return Ok(Admission::AsDecided);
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
    static HAS_STARTED: AtomicBool = AtomicBool::new(false);
    // Its exchange API neither starts CUDA nor says plainly when it cannot, so Python is asked first.
    if let Some(api) = Torch::get(py)?.exchange.filter(|_| HAS_STARTED.load(Relaxed)) {
        return api.current_stream(py, device);
    }
    let cuda = py.import(intern!(py, "torch.cuda"))?;
    let stream = cuda.call_method1(intern!(py, "current_stream"), (device.index(),))?;
    HAS_STARTED.store(cuda.call_method0(intern!(py, "is_initialized"))?.is_truthy()?, Relaxed);
    streams::of_object(&stream)
}

fn empty<'py>(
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

fn deliver<'py>(Parcel { py, tensor, .. }: Parcel<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
    if let Some(api) = Torch::get(py)?.exchange {
        return api.give_to(py, tensor);
    }
    let (torch, dtype) = (py.import("torch")?, tensor.dtype());
    let from_dlpack = |tensor| torch.call_method1("from_dlpack", (capsule::legacy(py, tensor)?,));
    match bits_for(py, dtype) {
        Some(bits) => from_dlpack(tensor.view(bits)?)?
            .call_method1("view", (torch.getattr(dtype.to_string())?,)),
        None => from_dlpack(tensor),
    }
}
