//! The methods of `dlbridge.Tensor`. Their docstrings are in python/dlbridge/_native.pyi.

use std::ffi::c_int;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyComplex, PyDict, PyFloat, PyInt, PyIterator, PySlice, PyTuple};
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit, ffi};

use super::frameworks::{FrameworkRef, NUMPY};
use super::object::PyTensor;
use super::protocols::{arrow, buffer, dlpack, exchange, interface};
use super::values::arguments::{self, Argument, Positional};
use super::values::dtype::{PyDType, as_numpys};
use super::values::elements;
use super::values::errors::{raise, with_operation_name};
use super::work::{on_stream, ready_on_stream, run_on, wait};
use super::{deliver, import, items, numbers, pickle, sharing};
use crate::layout::PerAxis;
use crate::{CopyMode, Device, Index, Request, Result, Tensor};

#[pymethods]
impl PyTensor {
    #[doc = include_str!(env!("DOC_Tensor_shape"))]
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.tensor().shape())
    }

    #[doc = include_str!(env!("DOC_Tensor_strides"))]
    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.tensor().strides())
    }

    #[doc = include_str!(env!("DOC_Tensor_ndim"))]
    #[getter]
    fn ndim(&self) -> usize {
        self.tensor().ndim()
    }

    #[doc = include_str!(env!("DOC_Tensor_size"))]
    #[getter]
    fn size(&self) -> usize {
        self.tensor().len()
    }

    #[doc = include_str!(env!("DOC_Tensor_nbytes"))]
    #[getter]
    fn nbytes(&self) -> usize {
        self.tensor().nbytes()
    }

    #[doc = include_str!(env!("DOC_Tensor_dtype"))]
    #[getter]
    fn dtype(&self) -> PyDType {
        PyDType(self.tensor().dtype())
    }

    #[doc = include_str!(env!("DOC_Tensor_device"))]
    #[getter]
    fn device(&self) -> String {
        self.tensor().device().to_string()
    }

    #[doc = include_str!(env!("DOC_Tensor_data_ptr"))]
    #[getter]
    fn data_ptr(&self) -> usize {
        self.tensor().data_ptr().expose_provenance()
    }

    #[doc = include_str!(env!("DOC_Tensor_byte_offset"))]
    #[getter]
    fn byte_offset(&self) -> u64 {
        self.tensor().byte_offset()
    }

    /// Once a library has found that NumPy knows our dtype, it asks NumPy for the tensor's.
    #[getter]
    fn __numpy_dtype__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        as_numpys(py, self.tensor().dtype())
    }

    #[doc = include_str!(env!("DOC_Tensor_readonly"))]
    #[getter]
    fn readonly(&self) -> bool {
        self.tensor().is_readonly()
    }

    #[doc = include_str!(env!("DOC_Tensor_is_contiguous"))]
    #[getter]
    fn is_contiguous(&self) -> bool {
        self.tensor().is_contiguous()
    }

    #[doc = include_str!(env!("DOC_Tensor_is_shared"))]
    #[getter]
    fn is_shared(&self) -> bool {
        sharing::place_of(self.tensor()).is_some()
    }

    #[doc = include_str!(env!("DOC_Tensor_T"))]
    #[getter(T)]
    fn transposed(&self, py: Python<'_>) -> PyResult<Self> {
        self.derive(py, "T", || Ok(self.tensor().transposed()))
    }

    fn __getitem__(&self, key: &Bound<'_, PyAny>) -> PyResult<Self> {
        self.indexed(key)
    }

    fn __setitem__(&self, key: &Bound<'_, PyAny>, value: &Bound<'_, PyAny>) -> PyResult<()> {
        with_operation_name("assignment", || self.assign_at(key, value))
    }

    fn __delitem__(&self, _key: &Bound<'_, PyAny>) -> PyResult<()> {
        Err(raise::<PyTypeError>(
            "a tensor's elements cannot be deleted; slice or concat the others",
        ))
    }

    fn __len__(&self) -> PyResult<usize> {
        let scalar = || raise::<PyTypeError>("a 0-d tensor has no length and no rows; call item");
        self.tensor().shape().first().copied().ok_or_else(scalar)
    }

    fn __iter__(this: &Bound<'_, Self>) -> PyResult<items::Rows> {
        this.get().__len__().map(|_| items::Rows::of(this))
    }

    // The sequence protocol would give this for free. But with its length, torch would take a tensor
    // that is used as an index for a tuple of indices.
    fn __reversed__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyIterator>> {
        this.get().__len__()?;
        let backwards =
            this.py().get_type::<PySlice>().call1((None::<isize>, None::<isize>, -1))?;
        this.get_item(backwards)?.try_iter()
    }

    fn __bool__(&self, py: Python<'_>) -> PyResult<bool> {
        with_operation_name("bool", || self.item(py)?.is_truthy())
    }

    fn __int__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.as_number(py.get_type::<PyInt>(), "int")
    }

    fn __float__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.as_number(py.get_type::<PyFloat>(), "float")
    }

    fn __complex__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.as_number(py.get_type::<PyComplex>(), "complex")
    }

    fn __index__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        with_operation_name("index", || numbers::index(py, self.tensor()))
    }

    /// Without this, `bytes` would take a 0-d integer for a length.
    fn __bytes__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        with_operation_name("bytes", || buffer::to_bytes(py, self.tensor()))
    }

    fn __eq__(&self, other: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
        let py = other.py();
        let answer = with_operation_name("==", || numbers::equals(self.tensor(), other))?;
        answer.map_or(Ok(py.NotImplemented()), |answer| answer.into_py_any(py))
    }

    fn __hash__(this: &Bound<'_, Self>) -> usize {
        this.as_ptr().addr().rotate_right(4)
    }

    fn __contains__(&self, value: &Bound<'_, PyAny>) -> PyResult<bool> {
        with_operation_name("in", || numbers::contains(self.tensor(), value))
    }

    fn __repr__(&self) -> String {
        self.tensor().to_string()
    }

    #[doc = include_str!(env!("DOC_Tensor_reshape"))]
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
    ) -> PyResult<Self> {
        self.derive(more.py(), "reshape", || {
            let mut extents = PerAxis::new();
            arguments::spread(&[a, b, c, d], more, &mut extents)?;
            self.view_or_copy(more.py(), copy, |tensor| tensor.reshape(&extents))
        })
    }

    #[doc = include_str!(env!("DOC_Tensor_flatten"))]
    #[pyo3(signature = (start=0, end=-1, *, copy=None), text_signature = "($self, start=0, end=-1, *, copy=None)")]
    fn flatten(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = arguments::integer)] start: isize,
        #[pyo3(from_py_with = arguments::integer)] end: isize,
        copy: Option<bool>,
    ) -> PyResult<Self> {
        self.derive(py, "flatten", || {
            self.view_or_copy(py, copy, |tensor| tensor.flatten(start, end))
        })
    }

    #[doc = include_str!(env!("DOC_Tensor_ravel"))]
    fn ravel(&self, py: Python<'_>) -> PyResult<Self> {
        self.derive(py, "ravel", || Ok(self.contiguous(py, None)?.tensor().reshape(&[-1])?))
    }

    #[doc = include_str!(env!("DOC_Tensor_permute"))]
    #[pyo3(signature = (*axes))]
    fn permute(&self, axes: &Bound<'_, PyTuple>) -> PyResult<Self> {
        self.derive(axes.py(), "permute", || {
            let mut order = PerAxis::new();
            arguments::spread(&[], axes, &mut order)?;
            Ok(self.tensor().permute(&order)?)
        })
    }

    #[doc = include_str!(env!("DOC_Tensor_squeeze"))]
    #[pyo3(signature = (axis=None))]
    fn squeeze(&self, py: Python<'_>, axis: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        self.derive(py, "squeeze", || match axis {
            Some(axis) => Ok(self.tensor().squeeze(arguments::integer(axis)?)?),
            None => {
                let entry = |&extent| if extent == 1 { Index::At(0) } else { (..).into() };
                Ok(self
                    .tensor()
                    .slice(&self.tensor().shape().iter().map(entry).collect::<PerAxis<_>>())?)
            }
        })
    }

    #[doc = include_str!(env!("DOC_Tensor_unsqueeze"))]
    fn unsqueeze(&self, axis: &Bound<'_, PyAny>) -> PyResult<Self> {
        self.derive(axis.py(), "unsqueeze", || {
            Ok(self.tensor().unsqueeze(arguments::integer(axis)?)?)
        })
    }

    #[doc = include_str!(env!("DOC_Tensor_broadcast_to"))]
    fn broadcast_to(&self, shape: &Bound<'_, PyAny>) -> PyResult<Self> {
        self.derive(shape.py(), "broadcast_to", || {
            Ok(self.tensor().broadcast_to(&arguments::shape(shape)?)?)
        })
    }

    #[doc = include_str!(env!("DOC_Tensor_view"))]
    fn view(&self, dtype: &Bound<'_, PyAny>) -> PyResult<Self> {
        self.derive(dtype.py(), "view", || Ok(self.tensor().view(arguments::dtype(dtype)?)?))
    }

    #[doc = include_str!(env!("DOC_Tensor_contiguous"))]
    #[pyo3(signature = (*, stream=None))]
    fn contiguous(&self, py: Python<'_>, stream: Argument<'_, '_>) -> PyResult<Self> {
        let copy = arguments::copy_mode((!self.tensor().is_contiguous()).then_some(true));
        self.derive(py, "contiguous", || {
            ready_on_stream(stream, || self.converted(py, Request::new().copy(copy)))
        })
    }

    #[doc = include_str!(env!("DOC_Tensor_aligned"))]
    fn aligned(&self, py: Python<'_>, alignment: &Bound<'_, PyAny>) -> PyResult<Self> {
        self.derive(py, "aligned", || {
            let alignment = arguments::integer(alignment)?.max(0) as usize;
            run_on(py, self.tensor().nbytes(), self.tensor().device(), || {
                self.tensor().aligned(alignment)
            })
        })
    }

    #[doc = include_str!(env!("DOC_Tensor_copy"))]
    #[pyo3(signature = (*, stream=None))]
    fn copy(&self, py: Python<'_>, stream: Argument<'_, '_>) -> PyResult<Tensor> {
        with_operation_name("copy", || {
            ready_on_stream(stream, || self.converted(py, Request::new().copy(CopyMode::Always)))
        })
    }

    #[doc = include_str!(env!("DOC_Tensor_astype"))]
    #[pyo3(signature = (dtype, *, order=None, copy=None, stream=None))]
    fn astype(
        &self,
        dtype: &Bound<'_, PyAny>,
        order: Option<&str>,
        copy: Option<bool>,
        stream: Argument<'_, '_>,
    ) -> PyResult<Self> {
        self.derive(dtype.py(), "astype", || self.cast(dtype, order, copy, stream))
    }

    #[doc = include_str!(env!("DOC_Tensor_to"))]
    #[pyo3(signature = (device, *, copy=None, stream=None))]
    fn to(
        &self,
        device: &Bound<'_, PyAny>,
        copy: Option<bool>,
        stream: Argument<'_, '_>,
    ) -> PyResult<Self> {
        self.derive(device.py(), "to", || {
            ready_on_stream(stream, || {
                self.converted(device.py(), arguments::request(None, Some(device), copy)?)
            })
        })
    }

    #[doc = include_str!(env!("DOC_Tensor_pin_memory"))]
    fn pin_memory(&self, py: Python<'_>) -> PyResult<Self> {
        self.derive(py, "pin_memory", || self.converted(py, Request::new().device(Device::PINNED)))
    }

    #[doc = include_str!(env!("DOC_Tensor_copy_from"))]
    #[pyo3(signature = (src, *, stream=None))]
    fn copy_from<'py>(
        this: Bound<'py, Self>,
        src: &Bound<'py, PyAny>,
        stream: Argument<'_, 'py>,
    ) -> PyResult<Bound<'py, Self>> {
        with_operation_name("copy_from", || this.get().assign(src, stream))?;
        Ok(this)
    }

    #[doc = include_str!(env!("DOC_Tensor_fill"))]
    #[pyo3(signature = (value, *, stream=None))]
    fn fill<'py>(
        this: Bound<'py, Self>,
        value: &Bound<'py, PyAny>,
        stream: Argument<'_, 'py>,
    ) -> PyResult<Bound<'py, Self>> {
        with_operation_name("fill", || {
            let value = import::scalar(value)?;
            on_stream(stream, || this.get().fill_with(this.py(), value))
        })?;
        Ok(this)
    }

    #[doc = include_str!(env!("DOC_Tensor_synchronize"))]
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        with_operation_name("synchronize", || wait(py, self.tensor()))
    }

    #[doc = include_str!(env!("DOC_Tensor_tolist"))]
    fn tolist<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        with_operation_name("tolist", || match self.tensor() {
            tensor if tensor.device() == Device::CPU && !tensor.has_pending() => {
                elements::to_list(py, tensor)
            }
            tensor => elements::to_list(py, &numbers::on_host(py, tensor)?),
        })
    }

    #[doc = include_str!(env!("DOC_Tensor_item"))]
    fn item<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        with_operation_name("item", || {
            self.tensor().require_one_element()?;
            elements::to_list(py, &numbers::on_host(py, self.tensor())?.reshape(&[])?)
        })
    }

    #[doc = include_str!(env!("DOC_Tensor_tobytes"))]
    #[pyo3(signature = (*, stream=None))]
    fn tobytes<'py>(
        &self,
        py: Python<'py>,
        stream: Argument<'_, 'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        with_operation_name("tobytes", || on_stream(stream, || buffer::to_bytes(py, self.tensor())))
    }

    #[doc = include_str!(env!("DOC_Tensor_share_memory"))]
    fn share_memory(&self, py: Python<'_>) -> PyResult<Tensor> {
        with_operation_name("share_memory", || sharing::share(py, self.tensor()))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(self.lent_array())
    }

    /// The file descriptor and byte offset that `dlbridge._sharing` sends, if it is in shared memory.
    fn _shared_place(&self) -> Option<(i32, usize)> {
        sharing::place_of(self.tensor())
    }

    #[pyo3(signature = (protocol, /))]
    fn __reduce_ex__<'py>(&self, py: Python<'py>, protocol: u32) -> PyResult<Bound<'py, PyTuple>> {
        with_operation_name("pickle", || pickle::reduce(py, self.tensor(), protocol))
    }

    fn __copy__(&self, py: Python<'_>) -> PyResult<Tensor> {
        with_operation_name("copy", || {
            self.converted(
                py,
                Request::new().device(pickle::pickled_device(self.tensor())).copy(CopyMode::Always),
            )
        })
    }

    #[pyo3(signature = (_memo, /))]
    fn __deepcopy__(&self, _memo: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        self.__copy__(_memo.py())
    }

    #[doc = include_str!(env!("DOC_Tensor___dlpack__"))]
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
        with_operation_name("__dlpack__", || {
            dlpack::export(py, self.tensor(), self.allow_readonly, keywords)
        })
    }

    #[doc = include_str!(env!("DOC_Tensor___dlpack_device__"))]
    fn __dlpack_device__(&self) -> (u32, u32) {
        (self.tensor().device().kind() as u32, self.tensor().device().index())
    }

    #[doc = include_str!(env!("DOC_Tensor___array_interface__"))]
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        with_operation_name("__array_interface__", || interface::describe_host(py, self.tensor()))
    }

    #[doc = include_str!(env!("DOC_Tensor___cuda_array_interface__"))]
    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        with_operation_name("__cuda_array_interface__", || {
            interface::describe_cuda(py, self.tensor())
        })
    }

    #[doc = include_str!(env!("DOC_Tensor___arrow_c_array__"))]
    #[pyo3(signature = (requested_schema=None))]
    fn __arrow_c_array__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Argument<'_, 'py>,
    ) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyAny>)> {
        with_operation_name("__arrow_c_array__", || {
            arrow::export(py, self.tensor(), requested_schema)
        })
    }

    #[doc = include_str!(env!("DOC_Tensor___arrow_c_device_array__"))]
    #[pyo3(signature = (requested_schema=None, **kwargs))]
    fn __arrow_c_device_array__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Argument<'_, 'py>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyAny>)> {
        with_operation_name("__arrow_c_device_array__", || {
            arrow::export_with_device(py, self.tensor(), requested_schema, kwargs)
        })
    }

    #[doc = include_str!(env!("DOC_Tensor___arrow_array__"))]
    #[pyo3(signature = (r#type=None))]
    fn __arrow_array__<'py>(
        this: &Bound<'py, Self>,
        r#type: Argument<'_, 'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("dlbridge.frameworks.pyarrow")?.call_method1("on_host", (this, r#type))
    }

    #[classattr]
    fn __dlpack_c_exchange_api__(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        exchange::our_table(py).map(Bound::into_any)
    }

    #[doc = include_str!(env!("DOC_Tensor___array__"))]
    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<&Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        with_operation_name("__array__", || {
            // NumPy casts the result itself if `dtype` is one that we do not know.
            let dtype = dtype.and_then(|dtype| arguments::dtype(dtype).ok());
            let request = Request { dtype, copy: arguments::copy_mode(copy), ..Request::new() };
            deliver::convert(
                py,
                &FrameworkRef::BuiltIn(&NUMPY),
                self.tensor().clone().into(),
                request,
                None,
            )
        })
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: Python passes a view to fill, and later to `__releasebuffer__`.
        with_operation_name("memoryview", || unsafe {
            buffer::fill(this.as_any(), this.get().tensor(), view, flags)
        })
    }

    unsafe fn __releasebuffer__(&self, view: *mut ffi::Py_buffer) {
        // SAFETY: Python passes each filled view once.
        unsafe { buffer::release(view) }
    }
}
