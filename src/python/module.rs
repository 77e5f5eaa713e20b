//! The functions of the `dlbridge` package.

use std::num::NonZeroUsize;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::class::PyTensor;
use super::dtype::PyDType;
use super::errors::{BAD_AXIS, COPY_REQUIRED, CUDA, NOT_A_PRODUCER, named, raise};
use super::import::{self, Options};
use super::pickle::_unpickle;
use super::profiles::{self, register};
use super::{arguments, capsule, lifetime, settle, sharing, streams};
use crate::allocate::Placement;
use crate::copy;
use crate::storage::{Contents, DEFAULT_ALIGNMENT};
use crate::{CopyMode, DType, Device, Request, Tensor, TensorSpec, Tolerance};

type Argument<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// Takes a tensor from a framework, a DLPack producer or a bare capsule, sharing its memory.
#[pyfunction]
#[pyo3(signature = (x, /, *, device=None, copy=None, stream=None))]
fn from_dlpack(
    x: &Bound<'_, PyAny>,
    device: Argument<'_, '_>,
    copy: Option<bool>,
    stream: Argument<'_, '_>,
) -> PyResult<Tensor> {
    named("from_dlpack", || {
        let request = arguments::request(None, device, copy)?;
        match stream.is_none() && device.is_none() {
            true => settle(x.py(), import::producer(x, Options::default())?, request),
            false => from_dlpack_elsewhere(x, request, stream),
        }
    })
}

#[inline(never)]
fn from_dlpack_elsewhere(
    x: &Bound<'_, PyAny>,
    request: Request,
    stream: Argument<'_, '_>,
) -> PyResult<Tensor> {
    let number = stream.map(streams::number).transpose()?;
    let mut source = import::producer(x, Options { stream: number, ..Options::default() })?;
    let (from, to) = (source.tensor.device(), request.device.unwrap_or(source.tensor.device()));
    if from != to
        && !(from.is_reachable() && to.is_reachable())
        && request.copy != CopyMode::Never
        && x.hasattr("__dlpack__")?
    {
        // We cannot make that copy, but the producer may be able to.
        source.tensor = import::by_method(x, number, Some(to))?.tensor;
    }
    if let Some(number) = number.filter(|_| from == Device::CPU && to == Device::CPU) {
        return Err(raise::<PyValueError>(format!(
            "the CPU has no stream {number}; pass stream=None"
        )));
    }
    let stream = stream.filter(|_| from.has_streams() || to.has_streams());
    let tensor = streams::on(stream, || settle(x.py(), source, request))?;
    if number.is_some() {
        streams::depart(x.py(), &tensor, number)?;
    }
    Ok(tensor)
}

/// Takes anything array-like, sharing its memory where it has any.
#[pyfunction]
#[pyo3(signature = (x, /, *, dtype=None, device=None, copy=None))]
fn asarray(
    x: &Bound<'_, PyAny>,
    dtype: Argument<'_, '_>,
    device: Argument<'_, '_>,
    copy: Option<bool>,
) -> PyResult<Tensor> {
    named("asarray", || {
        let request = arguments::request(dtype, device, copy)?;
        settle(
            x.py(),
            import::array_like(x, Options { dtype: request.dtype, ..Options::default() })?,
            request,
        )
    })
}

/// Gives x to the framework named by to: shared if that is safe, and otherwise copied once.
#[pyfunction]
#[pyo3(signature = (x, to, /, *, dtype=None, device=None, copy=None, allow_readonly=false))]
fn convert<'py>(
    x: &Bound<'py, PyAny>,
    to: &str,
    dtype: Argument<'_, 'py>,
    device: Argument<'_, 'py>,
    copy: Option<bool>,
    allow_readonly: bool,
) -> PyResult<Bound<'py, PyAny>> {
    named("convert", || {
        let request = Request { allow_readonly, ..arguments::request(dtype, device, copy)? };
        profiles::with_receiver(to, |receiver| {
            let source =
                import::array_like(x, Options { dtype: request.dtype, ..Options::default() })?;
            receiver.convert(x.py(), source, request)
        })
    })
}

/// What convert would do, and why.
#[pyclass(frozen, get_all, module = "dlbridge")]
struct Explanation {
    /// Whether the target would get a copy.
    copies: bool,
    /// Why, in words.
    reason: String,
}

#[pymethods]
impl Explanation {
    fn __repr__(&self) -> String {
        format!(
            "Explanation(copies={}, reason={:?})",
            if self.copies { "True" } else { "False" },
            self.reason
        )
    }
}

/// Makes convert's decision without moving data. It raises where convert would.
#[pyfunction]
#[pyo3(signature = (x, to, /, *, dtype=None, device=None, copy=None, allow_readonly=false))]
fn explain(
    x: &Bound<'_, PyAny>,
    to: &str,
    dtype: Argument<'_, '_>,
    device: Argument<'_, '_>,
    copy: Option<bool>,
    allow_readonly: bool,
) -> PyResult<Explanation> {
    named("explain", || {
        let request = Request { allow_readonly, ..arguments::request(dtype, device, copy)? };
        profiles::with_receiver(to, |receiver| {
            let source = match x.is_exact_instance_of::<PyCapsule>() {
                // SAFETY: deciding touches no elements.
                true => unsafe { capsule::peek(x) }?.into(),
                false => {
                    import::array_like(x, Options { dtype: request.dtype, ..Options::default() })?
                }
            };
            let decision = receiver.decide(x.py(), &source, request)?;
            Ok(Explanation { copies: decision.copies(), reason: decision.to_string() })
        })
    })
}

fn allocate(
    shape: &Bound<'_, PyAny>,
    dtype: Argument<'_, '_>,
    device: Argument<'_, '_>,
    pinned: bool,
    shared: bool,
    contents: Contents,
) -> PyResult<Tensor> {
    let dtype = dtype.map_or(Ok(DType::F32), arguments::dtype)?;
    let device = match device.map_or(Ok(Device::CPU), arguments::device)? {
        Device::CPU if pinned => Device::PINNED,
        device if pinned && device != Device::PINNED => {
            return Err(raise::<PyValueError>(format!(
                "memory on {device} cannot be pinned; pass device=\"cpu\""
            )));
        }
        device => device,
    };
    let (py, shape) = (shape.py(), arguments::shape(shape)?);
    match device {
        Device::CPU if shared => return sharing::zeros(py, &shape, dtype),
        _ if shared => {
            return Err(raise::<PyValueError>(format!(
                "memory on {device} cannot be shared between processes; allocate it on the CPU, unpinned"
            )));
        }
        _ => {}
    }
    let placement = Placement { dtype, device, alignment: DEFAULT_ALIGNMENT };
    streams::bulk(py, 0, &[], device, || placement.allocate(&shape, contents))
}

/// A contiguous tensor whose elements are yet to be written.
#[pyfunction]
#[pyo3(signature = (shape, dtype=None, *, device=None, pinned=false, shared=false), text_signature = "(shape, dtype='float32', *, device='cpu', pinned=False, shared=False)")]
fn empty(
    shape: &Bound<'_, PyAny>,
    dtype: Argument<'_, '_>,
    device: Argument<'_, '_>,
    pinned: bool,
    shared: bool,
) -> PyResult<Tensor> {
    named("empty", || allocate(shape, dtype, device, pinned, shared, Contents::Uninitialized))
}

/// A contiguous tensor of all-zero bits.
#[pyfunction]
#[pyo3(
    signature = (shape, dtype=None, *, device=None, pinned=false, shared=false, stream=None),
    text_signature = "(shape, dtype='float32', *, device='cpu', pinned=False, shared=False, stream=None)"
)]
fn zeros(
    shape: &Bound<'_, PyAny>,
    dtype: Argument<'_, '_>,
    device: Argument<'_, '_>,
    pinned: bool,
    shared: bool,
    stream: Argument<'_, '_>,
) -> PyResult<Tensor> {
    named("zeros", || {
        streams::on(stream, || allocate(shape, dtype, device, pinned, shared, Contents::Zeros))
    })
}

/// Copies a contiguous buffer that holds exactly the elements of such a tensor, in row-major order.
#[pyfunction]
#[pyo3(signature = (data, /, shape, dtype, *, device=None, stream=None))]
fn frombytes(
    data: &Bound<'_, PyAny>,
    shape: &Bound<'_, PyAny>,
    dtype: &Bound<'_, PyAny>,
    device: Argument<'_, '_>,
    stream: Argument<'_, '_>,
) -> PyResult<Tensor> {
    named("frombytes", || {
        let tensor = import::bytes_of(data)?
            .holding_exactly(&arguments::shape(shape)?, arguments::dtype(dtype)?)?;
        streams::on(stream, || {
            settle(data.py(), tensor.into(), arguments::request(None, device, Some(true))?)
        })
    })
}

/// Joins array-likes of one dtype along an axis.
#[pyfunction]
#[pyo3(signature = (tensors, axis=0, *, device=None, stream=None))]
fn concat(
    tensors: &Bound<'_, PyAny>,
    #[pyo3(from_py_with = arguments::integer)] axis: isize,
    device: Argument<'_, '_>,
    stream: Argument<'_, '_>,
) -> PyResult<Tensor> {
    named("concat", || {
        let device = device.map(arguments::device).transpose()?;
        let sources =
            tensors.try_iter()?.map(|tensor| import::array_like(&tensor?, Options::default()));
        let sources = sources.collect::<PyResult<Vec<_>>>()?;
        let parts: Vec<_> =
            sources.iter().map(|source| (&source.tensor, source.encoding)).collect();
        let bytes =
            parts.iter().fold(0usize, |bytes, (part, _)| bytes.saturating_add(part.nbytes()));
        let join = || copy::concat(&parts, axis, device);
        streams::on(stream, || {
            streams::bulk(tensors.py(), bytes, &sources, device.unwrap_or(Device::CPU), join)
        })
    })
}

fn compare(
    a: &Bound<'_, PyAny>,
    b: &Bound<'_, PyAny>,
    tolerance: Tolerance,
    broadcasts: bool,
) -> PyResult<bool> {
    let sources =
        [import::array_like(a, Options::default())?, import::array_like(b, Options::default())?];
    let sides = sources.each_ref().map(|source| (&source.tensor, source.encoding));
    if !broadcasts && sides[0].0.shape() != sides[1].0.shape() {
        return Ok(false);
    }
    // Broadcasting can compare every element of one with every element of the other.
    let bytes = sides[0].0.nbytes().saturating_mul(sides[1].0.len());
    streams::bulk(a.py(), bytes, &sources, Device::CPU, || copy::allclose(sides, tolerance))
}

/// Whether abs(a - b) <= atol + rtol * abs(b) everywhere, after broadcasting.
#[pyfunction]
#[pyo3(signature = (a, b, *, rtol=1e-5, atol=1e-8, equal_nan=false))]
fn allclose(
    a: &Bound<'_, PyAny>,
    b: &Bound<'_, PyAny>,
    rtol: f64,
    atol: f64,
    equal_nan: bool,
) -> PyResult<bool> {
    named("allclose", || compare(a, b, Tolerance { rtol, atol, equal_nan }, true))
}

/// Whether the shapes and all values are equal. The dtypes may differ.
#[pyfunction]
#[pyo3(signature = (a, b, *, equal_nan=false))]
fn array_equal(a: &Bound<'_, PyAny>, b: &Bound<'_, PyAny>, equal_nan: bool) -> PyResult<bool> {
    named("array_equal", || compare(a, b, Tolerance { equal_nan, ..Tolerance::EXACT }, false))
}

#[pyfunction]
#[pyo3(signature = (fd, offset, shape, strides, dtype, readonly, /))]
fn _open_shared(
    fd: i32,
    offset: usize,
    shape: &Bound<'_, PyAny>,
    strides: Vec<isize>,
    dtype: &Bound<'_, PyAny>,
    readonly: bool,
) -> PyResult<Tensor> {
    let spec = TensorSpec::new(&arguments::shape(shape)?, arguments::dtype(dtype)?)?;
    sharing::open(shape.py(), fd, offset, &spec, &strides, readonly)
}

/// Waits for the GPU, and frees the device and pinned memory that is kept for reuse.
#[pyfunction]
fn release_cached_memory(py: Python<'_>) -> PyResult<()> {
    Ok(py.detach(crate::cuda::release_cached_memory)?)
}

/// The most threads that one copy uses.
#[pyfunction]
fn get_num_threads() -> usize {
    crate::num_threads()
}

/// Sets the most threads that one copy uses, for the whole process.
#[pyfunction]
#[pyo3(signature = (threads, /))]
fn set_num_threads(threads: &Bound<'_, PyAny>) -> PyResult<()> {
    named("set_num_threads", || {
        let threads = arguments::integer(threads)?;
        let too_few =
            || raise::<PyValueError>(format!("{threads} threads cannot copy; pass 1 or more"));
        crate::set_num_threads(NonZeroUsize::new(threads.max(0) as usize).ok_or_else(too_few)?);
        Ok(())
    })
}

#[pymodule(gil_used = true)]
mod _native {
    use super::*;
    #[pymodule_export]
    use super::{
        _open_shared, _unpickle, Explanation, PyDType, PyTensor, allclose, array_equal, asarray,
        concat, convert, empty, explain, from_dlpack, frombytes, get_num_threads, register,
        release_cached_memory, set_num_threads, zeros,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        for error in [&COPY_REQUIRED, &CUDA, &BAD_AXIS, &NOT_A_PRODUCER] {
            module.add(error.name, error.class(module.py())?)?;
        }
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        lifetime::watch_for_exit(module.py())
    }
}
