//! `dlbridge.Tensor`.

use std::ffi::c_int;
use std::mem::ManuallyDrop;

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::arguments::{self, Indices, Positional};
use super::dtype::PyDType;
use super::errors::{named, raise};
use super::export::{buffer, dlpack, exchange, interface, values};
use super::import::{self, Options};
use super::{lifetime, pickle, profiles, settle, sharing, streams};
use crate::handover::Source;
use crate::layout::PerAxis;
use crate::{CopyMode, Device, ErrorKind, Index, Request, Result, Tensor, TensorMut};

type StreamArgument<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// A strided array on any device, shared with the framework that it came from.
#[pyclass(frozen, name = "Tensor", module = "dlbridge", weakref)]
pub(super) struct PyTensor {
    tensor: ManuallyDrop<Tensor>,
    /// Set on objects made for one consumer, once it has been decided that it may share the memory.
    allow_readonly: bool,
}

impl Drop for PyTensor {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the class is made and freed only while attached, and the field is not used again.
        unsafe { lifetime::keeping_exception(|| ManuallyDrop::drop(&mut self.tensor)) }
    }
}

impl PyTensor {
    #[inline]
    pub(super) fn new(tensor: Tensor) -> Self {
        Self { tensor: ManuallyDrop::new(tensor), allow_readonly: false }
    }

    /// An object whose `__dlpack__` shares even a read-only tensor with a legacy consumer.
    pub(super) fn for_consumer(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
        Ok(Bound::new(py, Self { tensor: ManuallyDrop::new(tensor), allow_readonly: true })?
            .into_any())
    }

    #[inline]
    pub(super) fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    fn settled(&self, py: Python<'_>, request: Request) -> PyResult<Tensor> {
        settle(py, self.tensor().clone().into(), request)
    }

    fn on_host(&self, py: Python<'_>) -> PyResult<Tensor> {
        streams::wait(py, &self.tensor)?;
        self.settled(py, Request::new().device(Device::CPU))
    }

    /// `view` of the tensor or of a copy, as `copy` allows.
    #[inline]
    fn view_or_copy(
        &self,
        py: Python<'_>,
        copy: Option<bool>,
        view: impl Fn(&Tensor) -> Result<Tensor>,
    ) -> PyResult<Tensor> {
        match view(&self.tensor) {
            Ok(shared) if copy != Some(true) => Ok(shared),
            Err(error)
                if copy == Some(false)
                    || !matches!(error.kind(), ErrorKind::CopyRequired { .. }) =>
            {
                Err(error.into())
            }
            _ => Ok(view(&self.settled(py, Request::new().copy(CopyMode::Always))?)?),
        }
    }

    fn write(
        &self,
        py: Python<'_>,
        sources: &[Source],
        write: impl FnOnce(&mut TensorMut<'_>) -> Result<()> + Send,
    ) -> PyResult<()> {
        streams::bulk(py, self.tensor.nbytes(), sources, self.tensor.device(), || {
            // SAFETY: in Python, as with every framework's arrays, not racing is the caller's duty.
            write(&mut unsafe { self.tensor.assume_exclusive() }?)
        })
    }
}

#[pymethods]
impl PyTensor {
    /// The extent of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.tensor.shape())
    }

    /// The distance between neighbours along each axis, in elements.
    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.tensor.strides())
    }

    /// The number of axes.
    #[getter]
    fn ndim(&self) -> usize {
        self.tensor.ndim()
    }

    /// The number of elements.
    #[getter]
    fn size(&self) -> usize {
        self.tensor.len()
    }

    /// The bytes that the elements would take if they were contiguous.
    #[getter]
    fn nbytes(&self) -> usize {
        self.tensor.nbytes()
    }

    /// The type of the elements.
    #[getter]
    fn dtype(&self) -> PyDType {
        PyDType(self.tensor.dtype())
    }

    /// Where the elements live, such as "cpu" or "cuda:0".
    #[getter]
    fn device(&self) -> String {
        self.tensor.device().to_string()
    }

    /// The address of the first element, or the buffer's handle on a device without addresses.
    #[getter]
    fn data_ptr(&self) -> usize {
        self.tensor.data_ptr().expose_provenance()
    }

    /// Whether the elements must not be written.
    #[getter]
    fn readonly(&self) -> bool {
        self.tensor.is_readonly()
    }

    /// Whether the elements lie in row-major order without gaps.
    #[getter]
    fn is_contiguous(&self) -> bool {
        self.tensor.is_contiguous()
    }

    /// Whether the tensor is in shared memory, so that multiprocessing sends it without a copy.
    #[getter]
    fn is_shared(&self) -> bool {
        sharing::place_of(&self.tensor).is_some()
    }

    /// A view with the axes in reverse order.
    #[getter(T)]
    fn transposed(&self) -> Tensor {
        self.tensor.transposed()
    }

    fn __getitem__(&self, key: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        named("index", || {
            let mut index = Indices::new();
            arguments::index(key, &mut index)?;
            Ok(self.tensor.slice(&index)?)
        })
    }

    fn __len__(&self) -> PyResult<usize> {
        let scalar = || raise::<PyTypeError>("a 0-d tensor has no length and no rows; call item");
        self.tensor.shape().first().copied().ok_or_else(scalar)
    }

    fn __iter__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.get().__len__()?;
        // SAFETY: this returns a new reference, or NULL with an exception set.
        unsafe { Bound::from_owned_ptr_or_err(this.py(), ffi::PySeqIter_New(this.as_ptr())) }
    }

    fn __bool__(&self, py: Python<'_>) -> PyResult<bool> {
        named("bool", || self.item(py)?.is_truthy())
    }

    fn __repr__(&self) -> String {
        self.tensor.to_string()
    }

    /// The elements in another shape, with at most one -1. A view where one exists, else a copy.
    // The first extents are spelled out, which spares most calls a tuple.
    #[pyo3(
        signature = (a=Positional(None), b=Positional(None), c=Positional(None), d=Positional(None), /, *more, copy=None),
        text_signature = "($self, *shape, copy=None)"
    )]
    fn reshape<'a, 'py>(
        &self,
        a: Positional<'a, 'py>,
        b: Positional<'a, 'py>,
        c: Positional<'a, 'py>,
        d: Positional<'a, 'py>,
        more: &Bound<'py, PyTuple>,
        copy: Option<bool>,
    ) -> PyResult<Tensor> {
        named("reshape", || {
            let mut extents = PerAxis::new();
            arguments::spread(&[a, b, c, d], more, &mut extents)?;
            self.view_or_copy(more.py(), copy, |tensor| tensor.reshape(&extents))
        })
    }

    /// Merges the axes from start to end, both included. A view where one exists, else a copy.
    #[pyo3(signature = (start=0, end=-1, *, copy=None), text_signature = "($self, start=0, end=-1, *, copy=None)")]
    fn flatten(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = arguments::integer)] start: isize,
        #[pyo3(from_py_with = arguments::integer)] end: isize,
        copy: Option<bool>,
    ) -> PyResult<Tensor> {
        named("flatten", || self.view_or_copy(py, copy, |tensor| tensor.flatten(start, end)))
    }

    /// A view with the axes in that order.
    #[pyo3(signature = (*axes))]
    fn permute(&self, axes: &Bound<'_, PyTuple>) -> PyResult<Tensor> {
        named("permute", || {
            let mut order = PerAxis::new();
            arguments::spread(&[], axes, &mut order)?;
            Ok(self.tensor.permute(&order)?)
        })
    }

    /// A view without that axis of extent 1, or without all such axes.
    #[pyo3(signature = (axis=None))]
    fn squeeze(&self, axis: Option<&Bound<'_, PyAny>>) -> PyResult<Tensor> {
        named("squeeze", || match axis {
            Some(axis) => Ok(self.tensor.squeeze(arguments::integer(axis)?)?),
            None => {
                let entry = |&extent| if extent == 1 { Index::At(0) } else { (..).into() };
                Ok(self
                    .tensor
                    .slice(&self.tensor.shape().iter().map(entry).collect::<PerAxis<_>>())?)
            }
        })
    }

    /// A view with a new axis of extent 1 at that position.
    fn unsqueeze(&self, axis: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        named("unsqueeze", || Ok(self.tensor.unsqueeze(arguments::integer(axis)?)?))
    }

    /// A view that repeats the elements to fill that shape.
    fn broadcast_to(&self, shape: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        named("broadcast_to", || Ok(self.tensor.broadcast_to(&arguments::shape(shape)?)?))
    }

    /// A view of the same bytes as another dtype. If its size differs, so does the last extent.
    fn view(&self, dtype: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        named("view", || Ok(self.tensor.view(arguments::dtype(dtype)?)?))
    }

    /// The tensor itself if it is contiguous, and otherwise a copy.
    #[pyo3(signature = (*, stream=None))]
    fn contiguous(&self, py: Python<'_>, stream: StreamArgument<'_, '_>) -> PyResult<Tensor> {
        let copy = arguments::copy_mode((!self.tensor.is_contiguous()).then_some(true));
        named("contiguous", || {
            streams::ready_on(stream, || self.settled(py, Request::new().copy(copy)))
        })
    }

    /// The tensor itself if its address is a multiple of alignment, and otherwise a copy whose is.
    fn aligned(&self, py: Python<'_>, alignment: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        named("aligned", || {
            let alignment = arguments::integer(alignment)?.max(0) as usize;
            streams::bulk(py, self.tensor.nbytes(), &[], self.tensor.device(), || {
                self.tensor.aligned(alignment)
            })
        })
    }

    /// A contiguous, writable copy.
    #[pyo3(signature = (*, stream=None))]
    fn copy(&self, py: Python<'_>, stream: StreamArgument<'_, '_>) -> PyResult<Tensor> {
        named("copy", || {
            streams::ready_on(stream, || self.settled(py, Request::new().copy(CopyMode::Always)))
        })
    }

    /// The values as that dtype. Floats round once to nearest even, and saturate into integers.
    #[pyo3(signature = (dtype, *, copy=None, stream=None))]
    fn astype(
        &self,
        dtype: &Bound<'_, PyAny>,
        copy: Option<bool>,
        stream: StreamArgument<'_, '_>,
    ) -> PyResult<Tensor> {
        named("astype", || {
            streams::ready_on(stream, || {
                self.settled(dtype.py(), arguments::request(Some(dtype), None, copy)?)
            })
        })
    }

    /// The values on that device.
    #[pyo3(signature = (device, *, copy=None, stream=None))]
    fn to(
        &self,
        device: &Bound<'_, PyAny>,
        copy: Option<bool>,
        stream: StreamArgument<'_, '_>,
    ) -> PyResult<Tensor> {
        named("to", || {
            streams::ready_on(stream, || {
                self.settled(device.py(), arguments::request(None, Some(device), copy)?)
            })
        })
    }

    /// Overwrites the elements with anything array-like, broadcast and cast. Returns the tensor.
    #[pyo3(signature = (src, *, stream=None))]
    fn copy_from<'py>(
        this: Bound<'py, Self>,
        src: &Bound<'py, PyAny>,
        stream: StreamArgument<'_, 'py>,
    ) -> PyResult<Bound<'py, Self>> {
        named("copy_from", || {
            let options = Options { dtype: Some(this.get().tensor.dtype()), ..Options::default() };
            let sources = [import::array_like(src, options)?];
            let Source { tensor: source, encoding, .. } = &sources[0];
            streams::on(stream, || {
                this.get().write(this.py(), &sources, |tensor| tensor.assign(source, *encoding))
            })
        })?;
        Ok(this)
    }

    /// Sets every element to a number. Returns the tensor.
    #[pyo3(signature = (value, *, stream=None))]
    fn fill<'py>(
        this: Bound<'py, Self>,
        value: &Bound<'py, PyAny>,
        stream: StreamArgument<'_, 'py>,
    ) -> PyResult<Bound<'py, Self>> {
        named("fill", || {
            let value = import::scalar(value)?;
            streams::on(stream, || this.get().write(this.py(), &[], |tensor| tensor.fill(value)))
        })?;
        Ok(this)
    }

    /// Waits until the GPU work that is known to use the tensor is done.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        streams::wait(py, &self.tensor)
    }

    /// The values as nested lists of Python numbers.
    fn tolist<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        named("tolist", || values::to_list(py, &self.on_host(py)?))
    }

    /// The only element, as a Python number.
    fn item<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        named("item", || {
            self.tensor.require_one_element()?;
            values::to_list(py, &self.on_host(py)?.reshape(&[])?)
        })
    }

    /// The elements in row-major order, as bytes.
    #[pyo3(signature = (*, stream=None))]
    fn tobytes<'py>(
        &self,
        py: Python<'py>,
        stream: StreamArgument<'_, 'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        named("tobytes", || streams::on(stream, || values::to_bytes(py, &self.tensor)))
    }

    /// The tensor itself if it is in shared memory, and otherwise a copy there. Linux only.
    fn share_memory(&self, py: Python<'_>) -> PyResult<Tensor> {
        named("share_memory", || sharing::share(py, &self.tensor))
    }

    fn _shared_place(&self) -> Option<(i32, usize)> {
        sharing::place_of(&self.tensor)
    }

    #[pyo3(signature = (protocol, /))]
    fn __reduce_ex__<'py>(&self, py: Python<'py>, protocol: u32) -> PyResult<Bound<'py, PyTuple>> {
        named("pickle", || pickle::reduce(py, &self.tensor, protocol))
    }

    fn __copy__(&self, py: Python<'_>) -> PyResult<Tensor> {
        named("copy", || {
            self.settled(
                py,
                Request::new().device(pickle::home(&self.tensor)).copy(CopyMode::Always),
            )
        })
    }

    #[pyo3(signature = (_memo, /))]
    fn __deepcopy__(&self, _memo: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        self.__copy__(_memo.py())
    }

    /// Exports a DLPack capsule, as the array API standard describes.
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Bound<'py, PyAny>>,
        max_version: Option<&Bound<'py, PyAny>>,
        dl_device: Option<&Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let keywords = dlpack::Keywords { stream, max_version, dl_device, copy };
        named("__dlpack__", || dlpack::export(py, &self.tensor, self.allow_readonly, keywords))
    }

    /// DLPack's device type and index.
    fn __dlpack_device__(&self) -> (u32, u32) {
        (self.tensor.device().kind() as u32, self.tensor.device().index())
    }

    /// The CUDA array interface, version 3. Only CUDA tensors have it.
    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        named("__cuda_array_interface__", || interface::describe(py, &self.tensor))
    }

    #[classattr]
    fn __dlpack_c_exchange_api__(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        exchange::capsule(py)
    }

    /// NumPy's way in for the dtypes that the buffer protocol cannot name.
    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<&Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        named("__array__", || {
            // NumPy itself makes any cast that we do not know.
            let dtype = dtype.and_then(|dtype| arguments::dtype(dtype).ok());
            let request = Request { dtype, copy: arguments::copy_mode(copy), ..Request::new() };
            profiles::NUMPY.convert(py, self.tensor().clone().into(), request)
        })
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: Python passes a view to fill, and later to `__releasebuffer__`.
        named("memoryview", || unsafe {
            buffer::fill(this.as_any(), this.get().tensor(), view, flags)
        })
    }

    unsafe fn __releasebuffer__(&self, view: *mut ffi::Py_buffer) {
        // SAFETY: Python passes each filled view once.
        unsafe { buffer::release(view) }
    }
}
