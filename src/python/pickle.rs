//! The pickled form of a tensor.
//!
//! Version 1 is a call to `dlbridge._native._unpickle` with the version and a tuple of: the bytes of
//! the elements, the dtype's name, the shape, the strides, the device's name, the byte order, and
//! whether bytes that arrive read-only are to be copied so that the tensor can be written.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::protocols::buffer;
use super::values::arguments;
use super::values::errors::{raise, with_operation_name};
use super::work::{into_plain_tensor, wait};
use crate::copy::Encoding;
use crate::handover::Imported;
use crate::layout::PerAxis;
use crate::{CopyMode, DType, Device, ErrorKind, Request, Result, Tensor, TensorSpec};

const VERSION: u32 = 1;
const BYTE_ORDER: &str = if cfg!(target_endian = "little") { "little" } else { "big" };
/// The first protocol that can send a buffer out of band.
const BUFFER_PROTOCOL: u32 = 5;

/// The device of an unpickled or deep-copied `tensor`. Unlike other copies, a pinned one stays pinned.
pub(super) fn pickled_device(tensor: &Tensor) -> Device {
    if tensor.device() == Device::PINNED { Device::PINNED } else { tensor.device().for_copies() }
}

/// Whether the tensor's elements are all that a run of host bytes holds.
fn is_compact(tensor: &Tensor) -> bool {
    let fills_last_byte = (tensor.len() % 8 * tensor.dtype().bits()).is_multiple_of(8);
    tensor.device().is_host_accessible() && tensor.layout().is_dense() && fills_last_byte
}

/// The bytes of a tensor without gaps, in the order in which they lie in memory.
fn bytes_of_dense(tensor: &Tensor) -> Result<Tensor> {
    let mut order: PerAxis<isize> = (0..tensor.ndim() as isize).collect();
    order.sort_by_key(|&axis| std::cmp::Reverse(tensor.strides()[axis as usize]));
    tensor.permute(&order)?.reinterpret(&[tensor.nbytes()], DType::U8)
}

pub(super) fn reduce<'py>(
    py: Python<'py>,
    original: &Tensor,
    protocol: u32,
) -> PyResult<Bound<'py, PyTuple>> {
    wait(py, original)?;
    let tensor = if is_compact(original) {
        original.clone().with_canonical_strides()
    } else {
        let copy_on_the_host = Request::new().device(Device::CPU).copy(CopyMode::Always);
        into_plain_tensor(py, original.clone().into(), copy_on_the_host)?
    };
    let bytes = bytes_of_dense(&tensor)?;
    let data = if protocol >= BUFFER_PROTOCOL {
        let bytes = if original.is_readonly() { bytes.to_readonly() } else { bytes };
        py.import("pickle")?.call_method1("PickleBuffer", (bytes,))?
    } else {
        buffer::to_bytes(py, &bytes)?
    };
    let is_owed_a_copy = protocol < BUFFER_PROTOCOL && !original.is_readonly();
    let (shape, strides) = (PyTuple::new(py, tensor.shape())?, PyTuple::new(py, tensor.strides())?);
    let state = (
        data,
        tensor.dtype().to_string(),
        shape,
        strides,
        pickled_device(original).to_string(),
        BYTE_ORDER,
        is_owed_a_copy,
    );
    (py.import("dlbridge._native")?.getattr("_unpickle")?, (VERSION, state)).into_pyobject(py)
}

type State<'py> =
    (Bound<'py, PyAny>, String, Bound<'py, PyAny>, Bound<'py, PyAny>, String, String, bool);

#[pyfunction]
#[pyo3(signature = (version, state, /))]
pub(super) fn _unpickle(version: &Bound<'_, PyAny>, state: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    with_operation_name("unpickle", || {
        if !version.eq(VERSION)? {
            return Err(raise::<PyValueError>(format!(
                "the tensor has pickle version {version}, not {VERSION}; upgrade dlbridge"
            )));
        }
        let damaged = || raise::<PyValueError>("the pickled tensor is damaged; pickle it again");
        let (data, dtype, shape, strides, device, byte_order, is_owed_a_copy): State<'_> =
            state.extract().map_err(|_| damaged())?;
        if !matches!(&*byte_order, "little" | "big") {
            return Err(damaged());
        }
        let (spec, mut steps) =
            (TensorSpec::new(&arguments::shape(&shape)?, dtype.parse()?)?, PerAxis::new());
        arguments::integers(&strides, &mut steps)?;

        let bytes = buffer::bytes_of(&data)?;
        let (found, expected) = (bytes.nbytes(), spec.nbytes());
        if found != expected {
            return Err(crate::Error::from(ErrorKind::SizeMismatch { found, expected }).into());
        }
        let tensor = bytes.within(0, &spec, &steps)?;
        if !tensor.layout().is_dense() {
            return Err(damaged());
        }
        let swapped = byte_order != BYTE_ORDER && spec.dtype().lane().size() > 1;
        if swapped && spec.dtype().lane().is_handle() {
            return Err(raise::<PyValueError>(
                "opaque handles cannot change their byte order; view them as integers first",
            ));
        }
        let request = Request::new()
            .device(device.parse()?)
            .copy(arguments::copy_mode(is_owed_a_copy.then_some(true)));
        into_plain_tensor(
            state.py(),
            Imported::from(tensor).with_encoding(Encoding { swapped, ..Encoding::PLAIN }),
            request,
        )
    })
}
