//! PyTorch.

mod gpu;
mod import;
mod tracking;

use std::borrow::Cow;

use pyo3::prelude::*;
use tracking::{Tracking, requires_grad};

use super::{ArrayType, Export, Framework, Ordering, Route, Tracked, has_device, require_dtype_on};
use crate::DeviceKind::{Cpu, Cuda, Extension, Maia, Metal, OneApi, Rocm};
use crate::cuda::Stream;
use crate::handover::{Imported, Writes};
use crate::py_once::{PyOnce, intern};
use crate::python::libtorch::storage::Storages;
use crate::python::libtorch::{LibTorch, Tensors};
use crate::python::object::WriteNotice;
use crate::python::protocols::exchange::ExchangeApi;
use crate::python::protocols::{Options, capsule};
use crate::python::values::arguments::Argument;
use crate::python::values::devices;
use crate::python::values::errors::refusal;
use crate::{DType, Decision, Device, DeviceKind, MAX_RANK, Request, Strides, Target};

static ROUTES: [(&str, Route); 4] = [
    ("Tensor", Route::Framework),
    ("NestedTensor", Route::refused("a nested tensor", "pad or unbind it first")),
    ("MaskedTensor", Route::refused("a masked tensor", "call .to_tensor(value) first")),
    ("FakeTensor", Route::opaque("a fake tensor", "pass one that has data")),
];

pub(super) static TORCH: Torch =
    Torch(target("torch", &[Cpu, Cuda, Rocm, OneApi, Metal, Maia, Extension]));
static WITHOUT_CUDA: Target = target("torch without CUDA", &[Cpu]);
static WITHOUT_DEVICE: Target = target("this torch", &[Cpu]);

const fn target(name: &'static str, devices: &'static [DeviceKind]) -> Target {
    Target {
        name: Cow::Borrowed(name),
        strides: Strides::NonNegative,
        alignment: Some(1),
        writes: Writes::UnlessOverlapping,
        dtypes: Some(Cow::Borrowed(dtypes![
            F32 F64 F16 BF16 BOOL I8 I16 I32 I64 U8 U16 U32 U64 COMPLEX32 COMPLEX64 COMPLEX128 BCOMPLEX32
            F8_E4M3FN F8_E4M3FNUZ F8_E5M2 F8_E5M2FNUZ F8_E8M0FNU F4_E2M1FN_X2
        ])),
        devices: Some(Cow::Borrowed(devices)),
        ranks: 0..=MAX_RANK,
    }
}

pub(super) struct Torch(Target);

impl Framework for Torch {
    fn target(&self) -> &Target {
        &self.0
    }

    fn routes(&self) -> &[(&'static str, Route)] {
        &ROUTES
    }

    fn import(
        &self,
        tensor: &Bound<'_, PyAny>,
        kind: &ArrayType,
        options: Options,
    ) -> PyResult<Imported> {
        import::take(tensor, kind, options)
    }

    fn alias_of<'py>(&self, tensor: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
        tensor.call_method0(intern!(tensor.py(), "detach")).ok()
    }

    fn write_notice(&self) -> Option<WriteNotice> {
        Some(note_write)
    }

    /// Refuses a data type that the installed torch is too old to have, and keeps a build for the CPU there.
    fn decide(
        &self,
        py: Python<'_>,
        source: &Imported,
        request: Request,
    ) -> PyResult<Decision<'_>> {
        let decision = Decision::new(&self.0, source, request)?;
        let dtype = decision.dtype();
        if !is_in_every_version(dtype) && !py.import("torch")?.hasattr(dtype.to_string())? {
            return Err(refusal(format!(
                "this version of torch cannot hold {dtype}; cast to a type that it has, as convert does with dtype="
            )));
        }
        if source.tensor.device() == Device::PINNED || decision.memory() == Device::PINNED {
            gpu::start(py);
        }
        if decision.device().kind() == Cuda && !gpu::is_built_with_cuda(py)? {
            return Ok(Decision::new(&WITHOUT_CUDA, source, request)?);
        }
        if !decision.device().is_reachable() {
            // A request for a device that it lacks is refused when the copy is made.
            if decision.device() == source.tensor.device()
                && !has_device(py, self, decision.device(), DType::U8)?
            {
                return Ok(Decision::new(&WITHOUT_DEVICE, source, request)?);
            }
            require_dtype_on(py, self, &decision)?;
        }
        Ok(decision)
    }

    fn surely_shares(&self, source: &Imported) -> bool {
        is_in_every_version(source.tensor.dtype()) && self.0.reads_on_cpu(source)
    }

    /// Any dense tensor is, also one that has no memory, as under a transform.
    fn is_like_export(&self, tensor: &Bound<'_, PyAny>, _: Argument<'_, '_>) -> PyResult<bool> {
        let py = tensor.py();
        Ok(!import::is_read_only_wrapper(tensor)?
            && tensor.getattr(intern!(py, "layout"))?.is(&Loaded::get(py)?.strided)
            && !tensor.getattr(intern!(py, "is_nested"))?.is_truthy()?
            && !tensor.getattr(intern!(py, "is_quantized"))?.is_truthy()?)
    }

    fn device_of(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Option<Device>> {
        let py = tensor.py();
        if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            return Ok(Some(Device::CPU));
        }
        if tensor.getattr(intern!(py, "is_meta"))?.is_truthy()? {
            return Err(refusal("a meta tensor has no memory to be like; pass device= as well"));
        }
        // `__dlpack_device__` knows no renamed backend, and DLPack has no number for some others.
        let named = devices::parse(&tensor.getattr(intern!(py, "device"))?);
        Ok(Some(named.unwrap_or(Device::new(Extension, 0))))
    }

    #[inline]
    fn export<'py>(
        &self,
        Export { py, tensor, .. }: Export<'_, 'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (api, dtype) = (Loaded::get(py)?.exchange, tensor.dtype());
        let give = |tensor| match api {
            Some(api) => api.give_to(py, tensor),
            None => {
                py.import("torch")?.call_method1("from_dlpack", (capsule::legacy(py, tensor)?,))
            }
        };
        match bits_for(api, dtype) {
            Some(bits) => give(tensor.view(bits)?)?
                .call_method1("view", (py.import("torch")?.getattr(dtype.to_string())?,)),
            None => give(tensor),
        }
    }

    /// Its allocations go through the dispatcher, and selective checkpointing caches them.
    #[inline]
    fn is_allocator_watched(&self, py: Python<'_>) -> PyResult<bool> {
        Loaded::get(py)?.tracking.may_have_mode(py)
    }

    fn is_surely_numeric(&self, _: &Bound<'_, PyAny>) -> bool {
        true
    }

    fn is_idle(&self, py: Python<'_>) -> PyResult<bool> {
        Loaded::get(py)?.tracking.is_idle(py)
    }

    fn tracking_of(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Tracked> {
        static TAKE_STEP: PyOnce<Py<PyAny>> = PyOnce::new();
        let (py, torch) = (tensor.py(), Loaded::get(tensor.py())?);
        if !torch.is_plain(tensor) {
            return Ok(Tracked::Unknown);
        }
        let is_recording = || torch.is_grad_enabled.bind(py).call0()?.is_truthy();
        if !requires_grad(torch.abi, tensor)? || !is_recording()? {
            return Ok(Tracked::No);
        }
        let find = || py.import("dlbridge.frameworks.torch.caller")?.getattr("take_step");
        TAKE_STEP.get_or_try_init(py, || find().map(Bound::unbind)).map(Tracked::ForGradient)
    }

    fn ordering(&self) -> Ordering {
        Ordering::OnStream
    }

    fn current_gpu(&self, py: Python<'_>) -> PyResult<Option<Device>> {
        gpu::current_device(py)
    }

    fn has_started(&self, py: Python<'_>) -> PyResult<bool> {
        gpu::has_started(py)
    }

    fn current_stream(&self, py: Python<'_>, device: Device) -> PyResult<Stream> {
        gpu::current_stream(py, device)
    }

    fn pooled_streams(&self, py: Python<'_>, device: Device) -> Vec<Stream> {
        gpu::pooled_streams(py, device)
    }

    fn note_allocation(&self, tensor: &Bound<'_, PyAny>, imported: &Imported) -> PyResult<()> {
        gpu::note_allocation(tensor, imported)
    }

    fn empty<'py>(
        &self,
        py: Python<'py>,
        shape: &[usize],
        dtype: DType,
        device: Device,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        gpu::empty(py, shape, dtype, device)
    }
}

/// What every call needs of torch, looked up once.
struct Loaded {
    /// torch's C exchange API, which older versions lack.
    exchange: Option<ExchangeApi>,
    abi: Option<&'static Tensors>,
    storages: Option<Storages>,
    tracking: Tracking,
    /// Whether a tensor is copy-on-write, and the address of its storage without that copy.
    lazy_clones: Option<[Py<PyAny>; 2]>,
    strided: Py<PyAny>,
    /// `Tensor` and `Parameter`, whose methods are never sent to a `__torch_function__` of their own.
    plain_classes: [Py<PyAny>; 2],
    /// The `__torch_function__` that subclasses inherit, which only gives results their class.
    inherited_hook: Py<PyAny>,
    /// The context in which no subclass's hook is called.
    without_hooks: Option<Py<PyAny>>,
    is_conj: Py<PyAny>,
    is_neg: Py<PyAny>,
    untyped_storage: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    /// Takes a sequence of tensors, or in older versions one tensor.
    increment_version: Py<PyAny>,
    increments_many: bool,
}

impl Loaded {
    #[inline(always)]
    fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static LOADED: PyOnce<Loaded> = PyOnce::new();
        LOADED.get_or_try_init(py, || Self::load(py))
    }

    #[inline]
    fn is_plain(&self, tensor: &Bound<'_, PyAny>) -> bool {
        self.plain_classes.iter().any(|class| class.as_ptr() == tensor.get_type_ptr().cast())
    }

    #[cold]
    fn load(py: Python<'_>) -> PyResult<Self> {
        let module = py.import("torch")?;
        let class = module.getattr("Tensor")?;
        let method = |name| class.getattr(name).map(Bound::unbind);
        let private = |name| Some(module.getattr("_C").ok()?.getattr(name).ok()?.unbind());
        // The public function adds a Python frame to each write.
        let public = || py.import("torch.autograd.graph")?.getattr("increment_version");
        let increment_version =
            private("_increment_version").map_or_else(public, |it| Ok(it.into_bound(py)))?;
        Ok(Self {
            exchange: ExchangeApi::of(class.cast()?)?,
            abi: LibTorch::get(py).and_then(|library| library.tensors.as_ref()),
            storages: Storages::find(&module)?,
            tracking: Tracking::find(&module)?,
            lazy_clones: private("_is_cow_tensor").zip(private("_data_address")).map(Into::into),
            strided: module.getattr("strided")?.unbind(),
            plain_classes: [
                class.clone().unbind(),
                module.getattr("nn")?.getattr("Parameter")?.unbind(),
            ],
            inherited_hook: class.getattr("__torch_function__")?.getattr("__func__")?.unbind(),
            without_hooks: private("DisableTorchFunctionSubclass"),
            is_conj: method("is_conj")?,
            is_neg: method("is_neg")?,
            untyped_storage: method("untyped_storage")?,
            is_grad_enabled: module.getattr("is_grad_enabled")?.unbind(),
            increments_many: increment_version.call1(((),)).is_ok(),
            increment_version: increment_version.unbind(),
        })
    }
}

#[inline]
fn is_in_every_version(dtype: DType) -> bool {
    let dtypes: &[DType] = dtypes![F32 F64 F16 BF16 BOOL I8 I16 I32 I64 U8 COMPLEX64 COMPLEX128];
    dtypes.contains(&dtype)
}

/// The integers as which `dtype` is exchanged, if torch holds it but not in DLPack. That is so for fp8 in a
/// version without the exchange `api`.
#[inline]
fn bits_for(api: Option<ExchangeApi>, dtype: DType) -> Option<DType> {
    let is_missing = dtype == DType::BCOMPLEX32 || api.is_none() && !is_in_every_version(dtype);
    let integers = [DType::I8, DType::I16, DType::I32, DType::I64];
    integers.into_iter().find(|bits| is_missing && bits.bits() == dtype.bits())
}

fn note_write(tensor: &Bound<'_, PyAny>) -> PyResult<()> {
    let torch = Loaded::get(tensor.py())?;
    if torch.abi.and_then(|abi| abi.note_write(tensor)).is_some() {
        return Ok(());
    }
    let increment = torch.increment_version.bind(tensor.py());
    if torch.increments_many {
        increment.call1(((tensor,),))?;
    } else if !tensor.call_method0("is_inference")?.is_truthy()? {
        increment.call1((tensor,))?;
    }
    Ok(())
}
