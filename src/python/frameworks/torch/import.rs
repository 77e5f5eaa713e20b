//! Taking torch's tensors.
//!
//! Its exports drop the neg bit, and its C exchange API also drops the conj bit and lets tensors that
//! require gradients through, so all three are asked for here.

use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use super::tracking::{require_no_grad, requires_grad};
use super::{Loaded, bits_for};
use crate::copy::Encoding;
use crate::handover::Imported;
use crate::py_once::intern;
use crate::python::frameworks::ArrayType;
use crate::python::libtorch::storage::{Kept, Storages};
use crate::python::libtorch::{Facts, Tensors};
use crate::python::owner;
use crate::python::protocols::exchange::ExchangeApi;
use crate::python::protocols::strided::Strided;
use crate::python::protocols::{Copies, Options, Purpose};
use crate::python::values::dtype::parse as parse_dtype;
use crate::python::values::errors::refusal;
use crate::{Device, DeviceKind, Tensor};

#[inline(always)]
fn ask(method: &Py<PyAny>, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    method.bind(tensor.py()).call1((tensor,))?.is_truthy()
}

pub(super) fn take(
    object: &Bound<'_, PyAny>,
    kind: &ArrayType,
    options: Options,
) -> PyResult<Imported> {
    let torch = Loaded::get(object.py())?;
    torch.tracking.require_none(object, options)?;
    if torch.is_plain(object) {
        take_with(torch.abi, object, kind, options)
    } else {
        take_subclass(torch, object, kind, options)
    }
}

/// The inherited hook takes microseconds for each question and changes no answer, so it is skipped.
/// Any other is asked, as it may speak for another tensor than the one that the C ABI sees.
#[inline(never)]
fn take_subclass(
    torch: &Loaded,
    object: &Bound<'_, PyAny>,
    kind: &ArrayType,
    options: Options,
) -> PyResult<Imported> {
    let py = object.py();
    let hook = object.getattr(intern!(py, "__torch_function__"))?;
    let function = hook.getattr_opt(intern!(py, "__func__"))?;
    let is_inherited = function.is_some_and(|function| function.is(&torch.inherited_hook));
    match torch.without_hooks.as_ref().map(|class| class.bind(py)) {
        Some(without_hooks) if is_inherited && !kind.is_customised => {
            let take = || take_with(torch.abi, object, kind, options);
            // Nothing is asked in Python of a tensor in ordinary memory.
            let is_usual = |storages: &Storages| storages.is_usual(object);
            if torch.abi.is_some() && torch.storages.as_ref().is_some_and(is_usual) {
                return take();
            }
            inside(without_hooks, take)
        }
        Some(without_hooks) if is_read_only_wrapper(object)? => {
            let class = torch.plain_classes[0].bind(py);
            let plain =
                inside(without_hooks, || class.call_method1("as_subclass", (object, class)))?;
            Ok(take(&plain, ArrayType::of(&plain)?, options)?.readonly())
        }
        _ => take_with(None, object, kind, options),
    }
}

/// Runs `work` in a new context of this class.
fn inside<T>(class: &Bound<'_, PyAny>, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    let (py, context) = (class.py(), class.call0()?);
    context.call_method0(intern!(py, "__enter__"))?;
    let result = work();
    context.call_method1(intern!(py, "__exit__"), (py.None(), py.None(), py.None()))?;
    result
}

/// Such a tensor raises on every question, and its export drops the neg bit as any other's does.
pub(super) fn is_read_only_wrapper(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(!Loaded::get(object.py())?.is_plain(object)
        && object.get_type().name()? == "ReadOnlyTensorWrapper")
}

#[inline(always)]
fn take_with(
    abi: Option<&Tensors>,
    object: &Bound<'_, PyAny>,
    kind: &ArrayType,
    options: Options,
) -> PyResult<Imported> {
    let (py, torch) = (object.py(), Loaded::get(object.py())?);
    let (source, facts) = match share(abi, object, kind, options) {
        Ok(shared) => shared,
        Err(error) => return take_refused(object, kind, options, error),
    };
    // Integers cannot require gradients, and only complex numbers can be conjugated.
    let dtype = source.tensor.dtype();
    if !dtype.lane().is_integer() && requires_grad(abi, object)? {
        require_no_grad(py, options)?;
    }
    let (conjugated, negated) = match facts {
        Some(facts) => (facts.is_conjugated, facts.is_negated),
        None => (dtype.is_complex() && ask(&torch.is_conj, object)?, ask(&torch.is_neg, object)?),
    };
    Ok(source.with_encoding(Encoding { conjugated, negated, ..Encoding::PLAIN }))
}

/// torch's own export holds the tensor, not its memory, and so dangles after `x.data = y`, `x.set_()`
/// or `x.resize_()`.
#[inline(always)]
fn share(
    abi: Option<&Tensors>,
    object: &Bound<'_, PyAny>,
    kind: &ArrayType,
    options: Options,
) -> PyResult<(Imported, Option<Facts>)> {
    let (py, torch) = (object.py(), Loaded::get(object.py())?);
    let api = kind.exporter().filter(|_| !kind.is_customised);
    let storage = || torch.untyped_storage.bind(py).call1((object,));
    let speaks_for_itself = abi.is_some() || torch.is_plain(object);
    let kept_at_once = match torch.storages.as_ref().filter(|_| api.is_some() && speaks_for_itself)
    {
        Some(storages) => {
            storages.keep_if_usual(object, options.purpose == Purpose::Use, storage)?
        }
        None => None,
    };
    if kept_at_once.is_none()
        && options.purpose != Purpose::Use
        && !kind.is_customised
        && let Some(source) = peek_at_lazy_clone(object)?
    {
        return Ok((source, None));
    }
    if let Some(api) = api {
        let Kept { addresses, holder } = match kept_at_once {
            Some(kept) => kept,
            None => keep(object, &storage()?, options)?,
        };
        // SAFETY: torch has no read-only or padded elements, and a tensor whose elements are not in
        // the memory that is kept is dropped unread.
        if let Some(tensor) = unsafe { api.borrow_from(object, holder) }?
            && let Some(source) = api.ordered(py, tensor.into())?
        {
            require_inside(&source.tensor, addresses)?;
            let facts = abi.filter(|_| !source.tensor.is_empty());
            return Ok((source, facts.and_then(|abi| abi.facts_of(object))));
        }
    }
    Ok((share_by_export(object, kind, options, storage()?)?, None))
}

/// A question leaves the storage as it was.
#[inline(always)]
fn keep(object: &Bound<'_, PyAny>, storage: &Bound<'_, PyAny>, options: Options) -> PyResult<Kept> {
    /// A wrapper's storage has no address.
    #[cold]
    fn merely_hold(storage: &Bound<'_, PyAny>) -> PyResult<Kept> {
        let start = address_of(storage);
        let bytes = if start == 0 { 0 } else { storage.len()? };
        Ok(Kept {
            addresses: start..start + bytes,
            holder: owner::callback_holding(storage.clone()),
        })
    }
    let kept = match &Loaded::get(object.py())?.storages {
        Some(storages) if options.purpose == Purpose::Use => storages.keep(object, storage)?,
        Some(storages) if address_of(storage) != 0 => storages.lock(storage),
        _ => None,
    };
    kept.map_or_else(|| merely_hold(storage), Ok)
}

fn address_of(storage: &Bound<'_, PyAny>) -> usize {
    let address = storage.call_method0(intern!(storage.py(), "data_ptr"));
    address.and_then(|address| address.extract()).unwrap_or(0)
}

/// A copy-on-write tensor on the CPU, without the copy that any export would make. It must not be written.
#[inline(never)]
fn peek_at_lazy_clone(object: &Bound<'_, PyAny>) -> PyResult<Option<Imported>> {
    let (py, torch) = (object.py(), Loaded::get(object.py())?);
    let Some([is_lazy, address_of]) = &torch.lazy_clones else { return Ok(None) };
    if !ask(is_lazy, object).unwrap_or(false) || !object.getattr("is_cpu")?.is_truthy()? {
        return Ok(None);
    }
    let (dtype, holder) = (parse_dtype(&object.getattr("dtype")?)?, object.call_method0("detach")?);
    let holder = holder.call_method0("_lazy_clone")?;
    let per_axis = |method| object.call_method0(method)?.extract::<Vec<isize>>();
    let (shape, mut strides) = (per_axis("size")?, per_axis("stride")?);
    strides.iter_mut().for_each(|stride| *stride = stride.wrapping_mul(dtype.size() as isize));
    let start: usize = address_of.call1(py, (&holder,))?.extract(py)?;
    let offset: usize = object.call_method0("storage_offset")?.extract()?;
    let description = Strided {
        data: std::ptr::with_exposed_provenance_mut(start + offset * dtype.size()),
        device: Device::CPU,
        stored: (dtype, false),
        shape: &shape,
        byte_strides: Some(&strides),
        readonly: false,
    };
    // SAFETY: a clone that is never written keeps the memory, and a tensor outside that is dropped unread.
    let source = unsafe { description.into_imported(&holder) }?;
    require_inside(&source.tensor, start..start + holder.call_method0("untyped_storage")?.len()?)?;
    Ok(Some(source))
}

/// For older versions, and for subclasses, whose own export may be of any memory.
#[inline(never)]
fn share_by_export(
    object: &Bound<'_, PyAny>,
    kind: &ArrayType,
    options: Options,
    storage: Bound<'_, PyAny>,
) -> PyResult<Imported> {
    // Before the export, so that no other thread can move the memory in between.
    let Kept { addresses, holder } = keep(object, &storage, options)?;
    // Older versions cannot be asked to share, and always do.
    let copies = if kind.is_customised { options.copies } else { Copies::Allowed };
    // An export of the tensor itself would keep it, and whatever its attributes lead to.
    let export = |api: ExchangeApi| api.take_from(&object.call_method0("detach")?);
    let exported = kind.exporter().filter(|_| !kind.is_customised).map(export);
    let source = match exported.transpose()? {
        // Only there does `__dlpack__` order anything, and it knows no renamed backend.
        Some(source)
            if source.tensor.device().kind() != DeviceKind::Rocm
                && !source.tensor.device().is_reachable() =>
        {
            source
        }
        _ => kind.import_by_dlpack(object, Options { copies, ..options })?,
    };
    // On a device without addresses, positions count from the start of the storage.
    let is_in_buffer = !source.tensor.device().is_addressable()
        && source.tensor.data_ptr().addr() == addresses.start;
    let addresses = if is_in_buffer { 0..addresses.len() } else { addresses };
    let Some(used) = source.tensor.span_in_bytes() else { return Ok(source) };

    // Where the elements would be if the storage were large enough.
    let last = last_element(object)?.saturating_add(addresses.start);
    if kind.is_customised && !(addresses.start..=last).contains(&used.start) {
        return Ok(source);
    }
    if is_in_buffer || source.tensor.device().is_addressable() {
        require_inside(&source.tensor, addresses)?;
    }
    Ok(source.map(|tensor| owner::also_holding(tensor, holder))?)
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

/// A tensor keeps its shape when its storage is shrunk or was never allocated, and torch then
/// exports its offset from NULL as an address.
#[inline(always)]
fn require_inside(tensor: &Tensor, storage: Range<usize>) -> PyResult<()> {
    match tensor.span_in_bytes() {
        Some(used) if used.start < storage.start || used.end > storage.end => {
            Err(refusal(OUTSIDE_STORAGE))
        }
        _ => Ok(()),
    }
}

/// The wrappers of `torch.func`, which stand for values that are not in any one memory.
fn transform_around(object: &Bound<'_, PyAny>) -> PyResult<Option<&'static str>> {
    let Some(inner) = object.py().import("torch._C")?.getattr_opt("_functorch")? else {
        return Ok(None);
    };
    let tests = [
        ("is_batchedtensor", "a tensor inside vmap"),
        ("is_gradtrackingtensor", "a tensor inside torch.func.grad, vjp or jvp"),
        ("is_functionaltensor", "a tensor inside functionalize"),
    ];
    let holds = |test| inner.call_method1(test, (object,)).and_then(|answer| answer.is_truthy());
    Ok(tests.into_iter().find(|(test, _)| holds(*test).unwrap_or(false)).map(|(_, what)| what))
}

/// torch's C functions add their C++ frames to a message.
fn without_backtrace(py: Python<'_>, error: PyErr) -> PyErr {
    match error.value(py).to_string().split_once("\nException raised from") {
        Some((cause, _)) => {
            refusal(format!("torch cannot export the tensor ({cause}); pass a plain one"))
        }
        None => error,
    }
}

/// Names what torch would not export, or gets round its refusal.
#[cold]
fn take_refused(
    object: &Bound<'_, PyAny>,
    kind: &ArrayType,
    options: Options,
    error: PyErr,
) -> PyResult<Imported> {
    let (torch, class) = (object.py().import("torch")?, object.get_type());
    let is =
        |attribute| object.getattr(attribute).and_then(|value| value.is_truthy()).unwrap_or(false);
    let says = |method| object.call_method0(method)?.is_truthy();
    // What torch derives from a subclass is often a plain tensor.
    let exchange = Loaded::get(object.py())?.exchange.map(|api| (api, "torch"));
    let plain = ArrayType { exchange, hides_exchange: false, is_customised: false, ..*kind };
    let take_instead = |other: Bound<'_, PyAny>| {
        take(&other, if other.get_type().is(&class) { kind } else { &plain }, options)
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
            None if says("_is_zerotensor").unwrap_or(false) => {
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
                let source = take_instead(object.call_method0("conj")?)?;
                let encoding = Encoding { conjugated: true, ..source.encoding() };
                return Ok(source.with_encoding(encoding));
            }
            None => {
                let named = object.getattr("dtype")?;
                let Ok(dtype) = parse_dtype(&named) else {
                    return Err(refusal(format!(
                        "DLPack cannot describe a tensor of {named}; cast it, or view it as integers"
                    )));
                };
                if let Some(bits) = bits_for(exchange.map(|(api, _)| api), dtype) {
                    let bits = object.call_method1("view", (torch.getattr(bits.to_string())?,))?;
                    return Ok(take_instead(bits)?.map(|bits| bits.view(dtype))?);
                }
                if is("is_cpu") || is("is_cuda") || kind.is_customised {
                    return Err(without_backtrace(object.py(), error));
                }
                let copy = take_instead(object.call_method0("cpu")?)?;
                return Ok(copy.copied("torch exports no memory on this device"));
            }
        },
    };
    Err(refusal(format!("DLPack cannot describe {what}; {remedy}")))
}
