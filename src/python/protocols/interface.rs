//! `__array_interface__` and `__cuda_array_interface__`.

use std::cell::Cell;

use pyo3::exceptions::PyAttributeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::buffer::bytes_of;
use super::capsule;
use super::strided::Strided;
use crate::cuda::{self, Stream};
use crate::handover::Imported;
use crate::layout::PerAxis;
use crate::py_once::intern;
use crate::python::values::errors::{raise, refusal, wrong_type};
use crate::python::values::nesting::Level;
use crate::python::values::typestr::{self, Stored};
use crate::python::values::{arguments, streams};
use crate::python::work::wait;
use crate::{DType, Device, DeviceKind, Tensor};

/// The entries that say how elements are laid out.
struct Interface<'py> {
    entries: Bound<'py, PyDict>,
    stored: Stored,
    shape: PerAxis<isize>,
    byte_strides: Option<PerAxis<isize>>,
}

impl<'py> Interface<'py> {
    /// `dtype` is the producer's word for a type that the interface has no name for.
    fn parse(description: &Bound<'py, PyAny>, dtype: Option<DType>) -> PyResult<Self> {
        let entries = description
            .cast::<PyDict>()
            .map_err(|_| wrong_type(description, "an object whose array interface is a dict"))?;
        let entry = |name| entry(entries, name);
        let required = |name| entry(name)?.ok_or_else(|| malformed(&format!("has no {name:?}")));
        let integers = |values: Bound<'_, PyAny>| {
            let mut parsed = PerAxis::new();
            arguments::integers(&values, &mut parsed).map(|()| parsed)
        };
        if entry("mask")?.is_some() {
            return Err(refusal(
                "DLPack cannot describe a masked array; fill the masked values first",
            ));
        }
        let stored = match dtype {
            Some(dtype) => (dtype, false),
            None => typestr::parse_typestr(&required("typestr")?.str()?.to_string_lossy())?,
        };
        let shape = integers(required("shape")?)?;
        let byte_strides = entry("strides")?.map(integers).transpose()?;
        if byte_strides.as_ref().is_some_and(|strides| strides.len() != shape.len()) {
            return Err(malformed("has strides and a shape of different lengths"));
        }
        Ok(Self { entries: entries.clone(), stored, shape, byte_strides })
    }

    fn entry(&self, name: &str) -> PyResult<Option<Bound<'py, PyAny>>> {
        entry(&self.entries, name)
    }

    /// The address and the read-only flag in a `data` entry that is a tuple.
    fn pointer(data: &Bound<'_, PyAny>) -> PyResult<(*mut u8, bool)> {
        let (address, readonly): (usize, Bound<'_, PyAny>) =
            data.extract().map_err(|_| malformed("has no address and flag as its data"))?;
        Ok((std::ptr::with_exposed_provenance_mut(address), readonly.is_truthy()?))
    }

    /// # Safety
    /// As for [`Strided::into_imported`].
    unsafe fn into_imported(
        self,
        data: *mut u8,
        device: Device,
        readonly: bool,
        holder: Bound<'py, PyAny>,
    ) -> PyResult<Imported> {
        let Self { entries, stored, shape, byte_strides } = self;
        // The dictionary may be all that holds a temporary array.
        let holder =
            PyTuple::new(holder.py(), [holder.clone(), entries.copy()?.into_any()])?.into_any();
        let description = Strided {
            data,
            device,
            stored,
            shape: &shape,
            byte_strides: byte_strides.as_deref(),
            readonly,
        };
        // SAFETY: the holder keeps the memory that the interface describes.
        Ok(unsafe { description.into_imported(&holder) }?)
    }
}

fn entry<'py>(entries: &Bound<'py, PyDict>, name: &str) -> PyResult<Option<Bound<'py, PyAny>>> {
    Ok(entries.get_item(name)?.filter(|value| !value.is_none()))
}

fn malformed(problem: &str) -> PyErr {
    refusal(format!("the array interface {problem}; its producer has to be fixed"))
}

pub(crate) fn take_host<'py>(
    object: &Bound<'py, PyAny>,
    description: &Bound<'py, PyAny>,
) -> PyResult<Imported> {
    let interface = Interface::parse(description, None)?;
    let data = interface.entry("data")?.ok_or_else(|| malformed("has no data"))?;
    if data.is_instance_of::<PyTuple>() {
        let (address, readonly) = Interface::pointer(&data)?;
        // SAFETY: by the protocol, the object keeps the memory at that address alive.
        return unsafe { interface.into_imported(address, Device::CPU, readonly, object.clone()) };
    }

    let buffer = bytes_of(&data)?;
    let offset = interface.entry("offset")?.map_or(Ok(0), |offset| arguments::integer(&offset))?;
    let (first, readonly) = (buffer.data_ptr().wrapping_offset(offset), buffer.is_readonly());
    let available = buffer.data_ptr().addr()..=buffer.data_ptr().addr() + buffer.nbytes();
    // SAFETY: the holder keeps the buffer alive, and a source that strays outside it is dropped.
    let source = unsafe {
        interface.into_imported(
            first,
            Device::CPU,
            readonly,
            capsule::versioned(object.py(), buffer)?,
        )
    }?;
    match source.encoding().addresses_of(&source.tensor) {
        Some(used) if !available.contains(&used.start) || !available.contains(&used.end) => {
            Err(malformed("reaches outside its buffer"))
        }
        _ => Ok(source),
    }
}

thread_local! {
    /// An array's interface may be that of one of our tensors, which then need not distrust its reader.
    static ASKING: Cell<bool> = const { Cell::new(false) };
}

/// The stream that the CUDA array interface of `array` names now, if any.
pub(crate) fn stream_of(array: &Bound<'_, PyAny>) -> PyResult<Option<Stream>> {
    let (_level, was_asking) = (Level::enter("array interfaces")?, ASKING.replace(true));
    let description = array.getattr_opt(intern!(array.py(), "__cuda_array_interface__"));
    ASKING.set(was_asking);
    description?.map_or(Ok(None), |description| stream_in(&description))
}

/// The stream on which the producer of this CUDA array interface works, if it names one.
fn stream_in(description: &Bound<'_, PyAny>) -> PyResult<Option<Stream>> {
    let Some(stream) = entry(description.cast()?, "stream")? else { return Ok(None) };
    // The interface forbids 0, but numba writes it for the default stream.
    streams::from_number(Some(streams::number(&stream)?).filter(|&number| number != 0).unwrap_or(1))
}

pub(crate) fn take_cuda<'py>(
    object: &Bound<'py, PyAny>,
    description: &Bound<'py, PyAny>,
    dtype: Option<DType>,
) -> PyResult<Imported> {
    let interface = Interface::parse(description, dtype)?;
    let (data, readonly) =
        Interface::pointer(&interface.entry("data")?.ok_or_else(|| malformed("has no data"))?)?;
    let stream = stream_in(description)?;
    // The interface names no device, and an empty array has no address to ask the driver about.
    let device = if data.is_null() {
        cuda::current_device()
    } else {
        cuda::pointer_info(data.addr())?.device
    };
    if device == Device::CPU {
        return Err(malformed("points to memory that CUDA does not know"));
    }
    // SAFETY: by the protocol, the object keeps the memory at that address alive.
    Ok(unsafe { interface.into_imported(data, device, readonly, object.clone()) }?
        .with_stream(stream))
}

/// Version 3. Consumers probe for the attribute, so a tensor that it cannot describe does not have it.
pub(crate) fn describe_cuda<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyDict>> {
    let device = tensor.device();
    if !matches!(device.kind(), DeviceKind::Cuda | DeviceKind::CudaManaged) {
        return Err(raise::<PyAttributeError>(format!(
            "the tensor is on {device}; call to(\"cuda\") first"
        )));
    }
    let description = describe(py, tensor)?;
    // The stream that we name must outlive the tensor, which only the default one is sure to.
    let mut stream = tensor.has_pending().then_some(Stream::LEGACY);
    if ASKING.get() {
        tensor.order_before(Stream::LEGACY)?;
    } else if let Some(captured) = cuda::captured_stream(device, false)? {
        // A consumer would break the capture by waiting for another stream.
        stream = None;
        tensor.order_before(captured)?;
    } else {
        // JAX and torch ignore the stream, so only a wait here keeps them from reading too early.
        wait(py, tensor)?;
    }
    description.set_item("stream", stream.map(|stream| stream.as_raw().addr()))?;
    Ok(description)
}

/// Like [`describe_cuda`], for memory that the host can read.
pub(crate) fn describe_host<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyDict>> {
    let device = tensor.device();
    if !device.is_host_accessible() {
        return Err(raise::<PyAttributeError>(format!(
            "the tensor is on {device}; call to(\"cpu\") first"
        )));
    }
    wait(py, tensor)?;
    describe(py, tensor)
}

fn describe<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyDict>> {
    let dtype = tensor.dtype();
    let unnamed =
        || raise::<PyAttributeError>(format!("the interface has no name for {dtype}; use DLPack"));
    let typestr = typestr::typestr_of(dtype).ok_or_else(unnamed)?;
    let byte_strides =
        tensor.strides().iter().map(|stride| stride.wrapping_mul(dtype.size() as isize));
    let address = if tensor.is_empty() { 0 } else { tensor.data_ptr().expose_provenance() };
    tensor.block.note_export();
    let description = PyDict::new(py);
    description.set_item("version", 3)?;
    description.set_item("shape", PyTuple::new(py, tensor.shape())?)?;
    description.set_item("typestr", typestr)?;
    description.set_item("data", (address, tensor.is_readonly()))?;
    description.set_item(
        "strides",
        (!tensor.is_contiguous()).then(|| PyTuple::new(py, byte_strides)).transpose()?,
    )?;
    Ok(description)
}
