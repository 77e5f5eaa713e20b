//! The functions of the `dlbridge` package. Their docstrings are in python/dlbridge/_native.pyi.

mod batch;
mod conversion;
mod convert;
mod exchange;
mod tree;
mod wrap;

use std::num::NonZeroUsize;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::frameworks::streams;
use super::libtorch::LibTorch;
use super::protocols::{Options, Purpose, buffer};
use super::values::arguments::{self, Argument};
use super::values::errors::{
    BAD_AXIS, COPY_REQUIRED, CUDA, NOT_A_PRODUCER, NOT_IN_PLACE, raise, with_operation_name,
};
use super::work::{Signals, into_plain_tensor, on_stream, run_on};
use super::{capi, import, owner, sharing, transport};
use crate::allocate::Placement;
use crate::storage::Contents;
use crate::{DType, Device, Tensor, TensorSpec, Tolerance, copy};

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
    if !device.is_reachable() {
        let on_host = Tensor::zeros(&shape, dtype)?;
        return into_plain_tensor(py, on_host.into(), crate::Request::new().device(device));
    }
    let placement = Placement::new(dtype, device);
    run_on(py, 0, device, || placement.allocate(&shape, contents))
}

#[doc = include_str!(env!("DOC_empty"))]
#[pyfunction]
#[pyo3(signature = (shape, dtype=None, *, device=None, pinned=false, shared=false), text_signature = "(shape, dtype='float32', *, device='cpu', pinned=False, shared=False)")]
fn empty(
    shape: &Bound<'_, PyAny>,
    dtype: Argument<'_, '_>,
    device: Argument<'_, '_>,
    pinned: bool,
    shared: bool,
) -> PyResult<Tensor> {
    with_operation_name("empty", || {
        allocate(shape, dtype, device, pinned, shared, Contents::Uninitialized)
    })
}

#[doc = include_str!(env!("DOC_zeros"))]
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
    with_operation_name("zeros", || {
        on_stream(stream, || allocate(shape, dtype, device, pinned, shared, Contents::Zeros))
    })
}

#[doc = include_str!(env!("DOC_frombytes"))]
#[pyfunction]
#[pyo3(signature = (data, /, shape, dtype, *, device=None, stream=None))]
fn frombytes(
    data: &Bound<'_, PyAny>,
    shape: &Bound<'_, PyAny>,
    dtype: &Bound<'_, PyAny>,
    device: Argument<'_, '_>,
    stream: Argument<'_, '_>,
) -> PyResult<Tensor> {
    with_operation_name("frombytes", || {
        let tensor = buffer::bytes_of(data)?
            .holding_exactly(&arguments::shape(shape)?, arguments::dtype(dtype)?)?;
        on_stream(stream, || {
            into_plain_tensor(
                data.py(),
                tensor.into(),
                arguments::request(None, device, Some(true))?,
            )
        })
    })
}

fn compare(
    a: &Bound<'_, PyAny>,
    b: &Bound<'_, PyAny>,
    tolerance: Tolerance,
    broadcasts: bool,
) -> PyResult<bool> {
    let options = Options { purpose: Purpose::Compare, ..Options::default() };
    let take = |side| transport::reachable(a.py(), import::array_like(side, options)?);
    let sources = [take(a)?, take(b)?];
    let sides = sources.each_ref().map(|source| (&source.tensor, source.encoding()));
    if !broadcasts && sides[0].0.shape() != sides[1].0.shape() {
        return Ok(false);
    }
    // Broadcasting can compare every element of one with every element of the other.
    let is_broadcast = sides[0].0.shape() != sides[1].0.shape();
    let bytes = sides[0].0.nbytes().saturating_mul(if is_broadcast { sides[1].0.len() } else { 2 });
    let mut signals = Signals::default();
    let work = || copy::allclose(sides, tolerance, || signals.allow_more());
    let device = Some(sides[0].0.device()).filter(|first| first.has_streams());
    let result = run_on(a.py(), bytes, device.unwrap_or(sides[1].0.device()), work);
    signals.into_result().and(result)
}

#[doc = include_str!(env!("DOC_allclose"))]
#[pyfunction]
#[pyo3(signature = (a, b, *, rtol=1e-5, atol=1e-8, equal_nan=false))]
fn allclose(
    a: &Bound<'_, PyAny>,
    b: &Bound<'_, PyAny>,
    rtol: f64,
    atol: f64,
    equal_nan: bool,
) -> PyResult<bool> {
    with_operation_name("allclose", || compare(a, b, Tolerance { rtol, atol, equal_nan }, true))
}

#[doc = include_str!(env!("DOC_array_equal"))]
#[pyfunction]
#[pyo3(signature = (a, b, *, equal_nan=false))]
fn array_equal(a: &Bound<'_, PyAny>, b: &Bound<'_, PyAny>, equal_nan: bool) -> PyResult<bool> {
    with_operation_name("array_equal", || {
        compare(a, b, Tolerance { equal_nan, ..Tolerance::EXACT }, false)
    })
}

/// A tensor over the shared memory that `dlbridge._sharing` has received.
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

#[doc = include_str!(env!("DOC_release_cached_memory"))]
#[pyfunction]
fn release_cached_memory(py: Python<'_>) -> PyResult<()> {
    with_operation_name("release_cached_memory", || {
        run_on(py, usize::MAX, Device::CPU, || {
            // Each may be holding memory of the other's.
            capi::release_kernels_caches();
            crate::cuda::release_cached_memory().inspect(|()| capi::release_kernels_caches())
        })
    })
}

#[doc = include_str!(env!("DOC_get_num_threads"))]
#[pyfunction]
fn get_num_threads(py: Python<'_>) -> usize {
    LibTorch::get(py); // Finds torch, whose number is followed.
    crate::num_threads()
}

#[doc = include_str!(env!("DOC_set_num_threads"))]
#[pyfunction]
#[pyo3(signature = (threads, /))]
fn set_num_threads(threads: &Bound<'_, PyAny>) -> PyResult<()> {
    with_operation_name("set_num_threads", || {
        let threads = arguments::integer(threads)?;
        let too_few =
            || raise::<PyValueError>(format!("{threads} threads cannot copy; pass 1 or more"));
        crate::set_num_threads(NonZeroUsize::new(threads.max(0) as usize).ok_or_else(too_few)?);
        Ok(())
    })
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    // First, as it refuses a sub-interpreter before anything of ours is made in one.
    owner::require_main_interpreter(module.py())?;
    owner::watch_for_exit(module.py())?;
    if super::daemon::note_main_thread(module.py())? {
        super::heap::start_caching_on_this_thread();
    }
    #[cfg(unix)]
    super::borrows::keep_across_forks();
    super::rust_numpy::offer_our_table(module.py());
    let _ = crate::cuda::LOADED.set(streams::loaded);
    macro_rules! add_functions {
        ($($($part:ident)::+)*) => {
            $(module.add_function(wrap_pyfunction!($($part)::+, module)?)?;)*
        };
    }
    add_functions! {
        allclose array_equal empty frombytes get_num_threads _open_shared release_cached_memory
        set_num_threads zeros batch::concat batch::stack convert::convert convert::explain
        wrap::_give wrap::_give_back wrap::_is_idle wrap::plain::_call_plainly
        wrap::placement::_call_on wrap::placement::_gpu_of
        exchange::asarray exchange::framework_of exchange::from_dlpack exchange::_has_exact_floats
        exchange::_register exchange::_set_built_in
        tree::_convert_tree super::tree::_flatten super::tree::_is_tensor
        super::operator::_xla_handlers super::pickle::_unpickle
    }
    module.add_class::<convert::Explanation>()?;
    module.add_class::<wrap::step::PlainStep>()?;
    module.add_class::<super::PyTensor>()?;
    module.add_class::<super::frameworks::in_python::Importer>()?;
    module.add_class::<super::frameworks::in_python::PyImported>()?;
    module.add_class::<super::operator::PyOperator>()?;
    module.add_class::<super::tree::Outline>()?;
    module.add_class::<super::values::dtype::PyDType>()?;
    for error in [&COPY_REQUIRED, &CUDA, &BAD_AXIS, &NOT_A_PRODUCER, &NOT_IN_PLACE] {
        module.add(error.name, error.class(module.py())?)?;
    }
    module.add("_C_API", capi::capsule(module.py())?)?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))
}
