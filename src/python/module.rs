//! The functions of the `dlbridge` package.

use std::num::NonZeroUsize;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::class::PyTensor;
use super::dtype::PyDType;
use super::errors::{BAD_AXIS, COPY_REQUIRED, NOT_A_PRODUCER, named, raise};
use super::import::{self, Options};
use super::profiles::{self, register};
use super::{arguments, bulk, capsule, lifetime, settle};
use crate::copy::{self, Placement};
use crate::handover::Source;
use crate::storage::{Contents, DEFAULT_ALIGNMENT};
use crate::{CopyMode, DType, Device, Request, Tensor, Tolerance};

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
        let stream = stream.map(arguments::integer).transpose()?;
        let mut source = import::producer(x, Options { stream, ..Options::default() })?;
        if let Some(device) = request.device.filter(|&device| device != source.tensor.device())
            && source.tensor.require_reachable().is_err()
            && request.copy != CopyMode::Never
            && !x.is_exact_instance_of::<PyCapsule>()
        {
            // We cannot copy from there, but the producer may be able to.
            source.tensor = import::by_method(x, stream, Some(device))?;
        }
        settle(x.py(), source, request)
    })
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
    Ok(Placement { dtype, device, alignment: DEFAULT_ALIGNMENT }
        .allocate(&arguments::shape(shape)?, contents)?)
}

/// A contiguous tensor whose elements are yet to be written.
#[pyfunction]
#[pyo3(signature = (shape, dtype=None, *, device=None, pinned=false), text_signature = "(shape, dtype='float32', *, device='cpu', pinned=False)")]
fn empty(
    shape: &Bound<'_, PyAny>,
    dtype: Argument<'_, '_>,
    device: Argument<'_, '_>,
    pinned: bool,
) -> PyResult<Tensor> {
    named("empty", || allocate(shape, dtype, device, pinned, Contents::Uninitialized))
}

/// A contiguous tensor of all-zero bits.
#[pyfunction]
#[pyo3(signature = (shape, dtype=None, *, device=None, pinned=false), text_signature = "(shape, dtype='float32', *, device='cpu', pinned=False)")]
fn zeros(
    shape: &Bound<'_, PyAny>,
    dtype: Argument<'_, '_>,
    device: Argument<'_, '_>,
    pinned: bool,
) -> PyResult<Tensor> {
    named("zeros", || allocate(shape, dtype, device, pinned, Contents::Zeros))
}

/// Copies a contiguous buffer that holds exactly the elements of such a tensor, in row-major order.
#[pyfunction]
#[pyo3(signature = (data, /, shape, dtype))]
fn frombytes(
    data: &Bound<'_, PyAny>,
    shape: &Bound<'_, PyAny>,
    dtype: &Bound<'_, PyAny>,
) -> PyResult<Tensor> {
    named("frombytes", || {
        let (shape, dtype) = (arguments::shape(shape)?, arguments::dtype(dtype)?);
        let buffer = import::bytes_of(data)?;
        bulk(data.py(), buffer.nbytes(), || Tensor::from_bytes(buffer.as_bytes()?, &shape, dtype))
    })
}

/// Joins array-likes of one dtype along an axis.
#[pyfunction]
#[pyo3(signature = (tensors, axis=0, *, device=None))]
fn concat(
    tensors: &Bound<'_, PyAny>,
    #[pyo3(from_py_with = arguments::integer)] axis: isize,
    device: Argument<'_, '_>,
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
        bulk(tensors.py(), bytes, || copy::concat(&parts, axis, device))
    })
}

fn compare(
    a: &Bound<'_, PyAny>,
    b: &Bound<'_, PyAny>,
    tolerance: Tolerance,
    broadcasts: bool,
) -> PyResult<bool> {
    let sources: [Source; 2] =
        [import::array_like(a, Options::default())?, import::array_like(b, Options::default())?];
    let sides = sources.each_ref().map(|source| (&source.tensor, source.encoding));
    if !broadcasts && sides[0].0.shape() != sides[1].0.shape() {
        return Ok(false);
    }
    bulk(a.py(), sides[0].0.nbytes().saturating_mul(sides[1].0.len().min(1024)), || {
        copy::allclose(sides, tolerance)
    })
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
        Explanation, PyDType, PyTensor, allclose, array_equal, asarray, concat, convert, empty,
        explain, from_dlpack, frombytes, get_num_threads, register, set_num_threads, zeros,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        for error in [&COPY_REQUIRED, &BAD_AXIS, &NOT_A_PRODUCER] {
            module.add(error.name, error.class(module.py())?)?;
        }
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        lifetime::watch_for_exit(module.py())
    }
}
