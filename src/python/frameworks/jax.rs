//! JAX.

use std::borrow::Cow;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyString};

use super::{ArrayType, Export, Framework, Habit, NUMPY, Ordering, Route, immutable};
use crate::handover::{Imported, Writes};
use crate::py_once::{PyOnce, intern};
use crate::python::object::PyTensor;
use crate::python::protocols::{Options, buffer, numpy};
use crate::python::values::arguments::{self, Argument};
use crate::python::values::errors::refusal;
use crate::python::values::{devices, streams};
use crate::{
    CopyMode, DType, Decision, Device, DeviceKind, MAX_RANK, Request, Strides, Target, Tensor, cuda,
};

static ROUTES: [(&str, Route); 6] = [
    // It is jaxlib's, and before JAX 0.6 it does not derive from `Array`.
    ("ArrayImpl", Route::Framework),
    ("Array", Route::Framework),
    // The `__name__` of the same class, in versions that define it in C++.
    ("jaxlib._jax.Array", Route::Framework),
    ("PRNGKeyArray", Route::opaque("random keys", "call jax.random.key_data first")),
    ("JAXSparse", Route::refused("a sparse array", "call .todense() first")),
    (
        "Tracer",
        Route::opaque(
            "a traced value",
            "convert it outside jit, or call the function through dlbridge.wrap",
        ),
    ),
];

pub(super) static JAX: Jax = Jax(target("jax", Strides::Dense, EVERYWHERE));
/// Given another order of the axes, 0.6.2 and 0.7.0 scramble the values, and others raise, some only
/// in a later operation.
static BEFORE_0_8: Target = target("jax before 0.8", Strides::Contiguous, EVERYWHERE);
/// Only a committed array can have another order, and functions that were compiled ahead of time refuse it.
static BY_DEFAULT: Target = target("jax, without copy=False,", Strides::Contiguous, EVERYWHERE);
/// What it gets from a GPU is a copy, so the strides matter only if the GPU's memory is managed.
static WITHOUT_CUDA: Target = target("jax without CUDA", Strides::Contiguous, &[DeviceKind::Cpu]);

const EVERYWHERE: &[DeviceKind] = &[DeviceKind::Cpu, DeviceKind::Cuda, DeviceKind::Rocm];

const fn target(name: &'static str, strides: Strides, devices: &'static [DeviceKind]) -> Target {
    Target {
        name: Cow::Borrowed(name),
        strides,
        alignment: Some(64),
        writes: Writes::AssumesNone,
        dtypes: Some(Cow::Borrowed(dtypes![
            F32 F64 F16 BF16 BOOL I8 I16 I32 I64 U8 U16 U32 U64 COMPLEX64 COMPLEX128 F8_E3M4 F8_E4M3
            F8_E4M3B11FNUZ F8_E4M3FN F8_E4M3FNUZ F8_E5M2 F8_E5M2FNUZ F8_E8M0FNU
        ])),
        devices: Some(Cow::Borrowed(devices)),
        ranks: 0..=MAX_RANK,
    }
}

pub(super) struct Jax(Target);

impl Framework for Jax {
    fn target(&self) -> &Target {
        &self.0
    }

    fn routes(&self) -> &[(&'static str, Route)] {
        &ROUTES
    }

    fn import(
        &self,
        array: &Bound<'_, PyAny>,
        kind: &ArrayType,
        options: Options,
    ) -> PyResult<Imported> {
        if kind.habit == Habit::AlwaysOnCpu
            && let Some(source) = take_buffer(array)
        {
            return Ok(exported(source.tensor));
        }
        // JAX's export would hand -1 to the driver as a stream.
        let stream = options.stream.filter(|&stream| stream != streams::UNORDERED);
        let export = || match kind.import_by_dlpack(array, Options { stream, ..Options::default() })
        {
            Ok(source) if !source.dtype().is_packed() => Ok(exported(source.tensor)),
            outcome => take_unusual(array, outcome, options),
        };
        if cuda_devices(array.py())?.is_empty() {
            return export();
        }
        // JAX leaves the device that it has worked on current.
        cuda::with_device_current(
            self.device_of(array).ok().flatten().unwrap_or(Device::CPU),
            export,
        )
    }

    fn decide(
        &self,
        py: Python<'_>,
        source: &Imported,
        request: Request,
    ) -> PyResult<Decision<'_>> {
        let (request, is_moved_by_jax) = with_placement(py, source, request)?;
        let is_contiguous = source.tensor.layout().is_contiguous();
        let target = if !is_contiguous && is_before_0_8(py)? { &BEFORE_0_8 } else { &self.0 };
        let mut decision = Decision::new(target, source, request)?;
        if is_moved_by_jax && !decision.copies() {
            decision = Decision::new(
                target,
                &source.clone().copied("jax moves it to its device"),
                request,
            )?;
        }
        let dtype = decision.dtype();
        if let Some(half) = dtype.narrowed()
            && !is_set(intern!(py, "jax_enable_x64"))?
        {
            return Err(refusal(format!(
                "jax would silently narrow {dtype}; turn on jax_enable_x64, or cast to {half}, as convert does with narrow=True if the values fit"
            )));
        }
        if decision.device().kind() == DeviceKind::Cuda && cuda_devices(py)?.is_empty() {
            return Ok(Decision::new(&WITHOUT_CUDA, source, request)?);
        }
        if !is_contiguous && !decision.needs_new_memory() && request.copy != CopyMode::Never {
            return Ok(Decision::new(&BY_DEFAULT, source, request)?);
        }
        Ok(decision)
    }

    fn device_of(&self, array: &Bound<'_, PyAny>) -> PyResult<Option<Device>> {
        first_device(array).map(|device| Ok(our_device(&device))).transpose()
    }

    fn is_like_export<'py>(
        &self,
        array: &Bound<'py, PyAny>,
        like: Argument<'_, 'py>,
    ) -> PyResult<bool> {
        let py = array.py();
        // A traced value has no devices, and goes wherever the compiled code does.
        if array.getattr(intern!(py, "sharding")).is_err() {
            return Ok(true);
        }
        let is_beside = match like.filter(|like| !like.is(array)) {
            Some(like) => {
                placement(py)?.call_method1(intern!(py, "is_beside"), (array, like))?.is_truthy()?
            }
            None => true,
        };
        Ok(is_beside && !array.call_method0(intern!(py, "is_deleted"))?.is_truthy()?)
    }

    fn example_on<'py>(
        &self,
        py: Python<'py>,
        kind: DeviceKind,
        index: Option<u32>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let is_ours_to_reach = Device::new(kind, 0).is_reachable();
        if is_ours_to_reach && (kind != DeviceKind::Cpu || index.is_none()) {
            return Ok(None);
        }
        placement(py)?.call_method1("example_on", (kind.name(), index.unwrap_or(0))).map(Some)
    }

    fn export<'py>(&self, export: Export<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
        let Export { py, like, request, is_from_host, .. } = export;
        let home = export.tensor.device();
        let may_go_to_default = is_from_host && request.device.is_none();
        let may_move = request.copy != CopyMode::Never;
        let tensor = immutable::lend(export);
        // The commonest case of `receive`, which takes half as long again.
        if home == Device::CPU
            && like.is_none()
            && may_go_to_default
            && tensor.nbytes() <= most_by_numpy(py)?
            && tensor.is_contiguous()
            && let (device, Device::CPU) = default_device(py)?
        {
            let array = NUMPY.share(py, tensor)?;
            // Compiled code takes that as it would an uncommitted array, and has less to wait for.
            if request.is_for_compiled_code && self.is_compiling(py)? {
                return Ok(array);
            }
            static OVER_NUMPY: PyOnce<Py<PyAny>> = PyOnce::new();
            return OVER_NUMPY.import(py, ENTRIES, "over_numpy")?.call1((array, device, false));
        }
        let tensor = PyTensor::for_framework(py, tensor)?;
        let receive = placement(py)?.getattr(intern!(py, "receive"))?;
        cuda::with_device_current(home, || {
            receive.call1((tensor, like, may_go_to_default, may_move))
        })
    }

    fn is_surely_numeric(&self, _: &Bound<'_, PyAny>) -> bool {
        true
    }

    fn copies_for(&self, like: &Bound<'_, PyAny>) -> PyResult<Option<&'static str>> {
        let copies = placement(like.py())?.call_method1("copies_for", (like,))?.is_truthy()?;
        Ok(copies.then_some("like= lies on other devices"))
    }

    fn is_placed_for_good(&self, array: &Bound<'_, PyAny>) -> bool {
        array
            .getattr(intern!(array.py(), "committed"))
            .and_then(|it| it.is_truthy())
            .unwrap_or(false)
    }

    fn is_idle(&self, py: Python<'_>) -> PyResult<bool> {
        placement(py)?.call_method0(intern!(py, "is_outside_traces"))?.is_truthy()
    }

    fn is_compiling(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(!is_set(intern!(py, "jax_disable_jit"))?)
    }

    fn poll_briefly(&self, array: &Bound<'_, PyAny>) -> PyResult<()> {
        const MOMENT: Duration = Duration::from_micros(100);
        let (py, start) = (array.py(), Instant::now());
        let says = |method| array.call_method0(method)?.is_truthy();
        // Only a live array may be asked whether it is ready.
        while !says(intern!(py, "is_deleted"))?
            && !says(intern!(py, "is_ready"))?
            && start.elapsed() < MOMENT
        {
            std::thread::yield_now();
        }
        Ok(())
    }

    fn is_on_host_by_default(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(default_device(py)?.1 == Device::CPU)
    }

    fn ordering(&self) -> Ordering {
        Ordering::ByProtocol
    }

    /// The one of `jax.default_device`, or else its first.
    fn current_gpu(&self, py: Python<'_>) -> PyResult<Option<Device>> {
        let default = chosen_device(py)?;
        let chosen = devices::Named::parse(&default).ok().filter(|named| named.index.is_some());
        let chosen = chosen.map(|named| named.device).filter(|it| it.kind() == DeviceKind::Cuda);
        Ok(chosen.or(cuda_devices(py)?.first().copied()))
    }
}

fn placement(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: PyOnce<Py<PyModule>> = PyOnce::new();
    let import = || py.import("dlbridge.frameworks.jax.placement").map(Bound::unbind);
    Ok(MODULE.get_or_try_init(py, import)?.bind(py))
}

const ENTRIES: &str = "dlbridge.frameworks.jax.entries";

fn most_by_numpy(py: Python<'_>) -> PyResult<usize> {
    static BYTES: PyOnce<usize> = PyOnce::new();
    BYTES.get_or_try_init(py, || py.import(ENTRIES)?.getattr("MOST_BY_NUMPY")?.extract()).copied()
}

fn is_set(option: &Bound<'_, PyString>) -> PyResult<bool> {
    static CONFIG: PyOnce<Py<PyAny>> = PyOnce::new();
    CONFIG.import(option.py(), "jax", "config")?.getattr(option)?.is_truthy()
}

/// What `jax.default_device` has been given, or `None`.
fn chosen_device(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    static SETTING: PyOnce<Py<PyAny>> = PyOnce::new();
    SETTING.import(py, "jax", "default_device")?.getattr(intern!(py, "value"))
}

/// JAX has one object for each device, and is slow to name it. A plugin's may have no number in DLPack.
fn our_device(device: &Bound<'_, PyAny>) -> Device {
    static KNOWN: Mutex<Vec<(Py<PyAny>, Device)>> = Mutex::new(Vec::new());
    let known = || KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(&(_, ours)) = known().iter().find(|(theirs, _)| theirs.is(device)) {
        return ours;
    }
    let named = devices::Named::as_written(device);
    let ours = named.map_or(Device::new(DeviceKind::Extension, 0), |it| it.device);
    known().push((device.clone().unbind(), ours));
    ours
}

/// Where `jnp.asarray` puts an array now, as JAX's device and as ours.
fn default_device(py: Python<'_>) -> PyResult<(Bound<'_, PyAny>, Device)> {
    static FIRST: PyOnce<(Py<PyAny>, Device)> = PyOnce::new();
    let ask = || {
        let device = placement(py)?.call_method0(intern!(py, "default_device"))?;
        PyResult::Ok((device.clone().unbind(), our_device(&device)))
    };
    if !chosen_device(py)?.is_none() {
        return ask().map(|(theirs, ours)| (theirs.into_bound(py), ours));
    }
    FIRST.get_or_try_init(py, ask).map(|(theirs, ours)| (theirs.bind(py).clone(), *ours))
}

/// `request` with the device on which we are to have the tensor ready, and whether JAX takes it further.
/// Host data goes where `jnp.asarray` would put it.
fn with_placement(
    py: Python<'_>,
    source: &Imported,
    request: Request,
) -> PyResult<(Request, bool)> {
    let from = source.tensor.device();
    let stays = request.copy == CopyMode::Never
        || from.for_copies().has_streams()
        || from.kind() == DeviceKind::Rocm
            && placement(py)?.call_method1("has", ("rocm",))?.is_truthy()?;
    let wanted = match request.device {
        None if stays => return Ok((request, false)),
        None => default_device(py)?.1,
        Some(device) => device,
    };
    let is_moved_by_jax =
        !wanted.is_reachable() && (wanted != from || from.kind() != DeviceKind::Rocm);
    Ok((request.device(if is_moved_by_jax { Device::CPU } else { wanted }), is_moved_by_jax))
}

/// JAX's exports do not tell whether the memory could be written, and no stream of its own has to wait for
/// our reads.
fn exported(tensor: Tensor) -> Imported {
    immutable::exported(tensor.into(), false)
}

/// A host array of one of NumPy's types. `__dlpack__` is Python code, and several times slower. Both
/// wait for the values, and hold the memory even if the array is deleted.
fn take_buffer(array: &Bound<'_, PyAny>) -> Option<Imported> {
    static COLLECT: PyOnce<Option<Py<PyAny>>> = PyOnce::new();
    static TAKEN: AtomicUsize = AtomicUsize::new(0);
    let py = array.py();
    let find = || Some(py.import("jaxlib._jax").ok()?.getattr("collect_garbage").ok()?.unbind());
    // JAX's export frees what its deleted arrays have left behind, which would otherwise pile up.
    let collect = COLLECT.get_or_init(py, find).as_ref()?;
    let source = buffer::take(array).ok().filter(Imported::is_plain)?;
    if source.tensor.nbytes() > 64 << 10 || TAKEN.fetch_add(1, Relaxed).is_multiple_of(32) {
        collect.call0(py).ok()?;
    }
    Some(source)
}

/// Names what JAX would not export, or gets round that.
#[cold]
fn take_unusual(
    array: &Bound<'_, PyAny>,
    outcome: PyResult<Imported>,
    options: Options,
) -> PyResult<Imported> {
    if array.call_method0("is_deleted")?.is_truthy()? {
        return Err(refusal("the JAX array was deleted or donated; pass one that has data"));
    }
    let name = array.getattr("dtype")?.to_string();
    let dtype: DType = name.parse().map_err(|_| {
        refusal(format!(
            "DLPack cannot describe an array of {name}; cast it to another dtype first"
        ))
    })?;
    let through_numpy = |reason| {
        if options.foresees() {
            let shape = arguments::shape(&array.getattr("shape")?)?;
            return Ok(Imported::foreseen(&shape, dtype.padded(), reason)?);
        }
        Ok(numpy::take_method_result(array, "__array__")?.copied(reason))
    };
    if array.getattr("sharding")?.getattr("num_devices")?.gt(1)? {
        return through_numpy("the JAX array lies on several devices");
    }
    // JAX exports few of its sub-byte types, but gives all of them to NumPy.
    if dtype.is_packed() && dtype != DType::F4_E2M1FN {
        return through_numpy("JAX cannot export this dtype");
    }
    if outcome.is_err() && first_device(array).is_some_and(|it| !our_device(&it).is_reachable()) {
        return through_numpy("JAX exports no memory on this device");
    }
    Ok(exported(outcome?.tensor))
}

/// This process's, of which there are none if JAX lacks its plugin or is told to keep to the CPU.
fn cuda_devices(py: Python<'_>) -> PyResult<&'static [Device]> {
    static DEVICES: PyOnce<Vec<Device>> = PyOnce::new();
    let ask = || {
        let backend = [("backend", "cuda")].into_py_dict(py)?;
        match py.import("jax")?.call_method("local_devices", (), Some(&backend)) {
            Ok(devices) => devices.try_iter()?.map(|device| Ok(our_device(&device?))).collect(),
            Err(error) if error.is_instance_of::<PyRuntimeError>(py) => Ok(Vec::new()),
            Err(error) => Err(error),
        }
    };
    DEVICES.get_or_try_init(py, ask).map(Vec::as_slice)
}

fn is_before_0_8(py: Python<'_>) -> PyResult<bool> {
    static ANSWER: PyOnce<bool> = PyOnce::new();
    // The importer is jaxlib's, which can be older than jax.
    let ask = || py.import("jaxlib.version")?.getattr("__version_info__")?.lt((0, 8));
    ANSWER.get_or_try_init(py, ask).copied()
}

/// JAX's own object for the first device of an array. A traced value has none.
fn first_device<'py>(array: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
    let py = array.py();
    let sharding = array.getattr(intern!(py, "sharding")).ok()?;
    placement(py).ok()?.call_method1(intern!(py, "first_device"), (sharding,)).ok()
}
