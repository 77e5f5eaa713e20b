//! Calling another library's DLPack C exchange API.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::ptr;

use dlpark::ffi::{DLPackExchangeAPI, DLPackExchangeAPIHeader};
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::cuda::Stream;
use crate::dlpack::Dialect;
use crate::ffi::{DLDevice, DlpackFlags};
use crate::handover::Source;
use crate::python::errors::refusal;
use crate::python::lifetime;
use crate::{Device, DeviceKind, Tensor, ffi};

pub(in crate::python) const ATTRIBUTE: &str = "__dlpack_c_exchange_api__";
pub(in crate::python) const CAPSULE_NAME: &CStr = c"dlpack_exchange_api";

/// A table of our major version that can export.
#[derive(Clone, Copy)]
pub(in crate::python) struct ExchangeApi(&'static DLPackExchangeAPI);

// SAFETY: the specification makes the table immutable for the life of the process.
unsafe impl Send for ExchangeApi {}
// SAFETY: as above.
unsafe impl Sync for ExchangeApi {}

impl ExchangeApi {
    /// The table that `class` offers, if there is one that we can use.
    pub(in crate::python) fn of(class: &Bound<'_, PyType>) -> PyResult<Option<Self>> {
        /// Bounds the walk, should the list of older versions loop.
        const MOST_VERSIONS: usize = 16;
        let Some(capsule) = class.getattr_opt(ATTRIBUTE)? else { return Ok(None) };
        // SAFETY: a capsule of this name holds a list of headers that live as long as the process,
        // each at the start of a table of its version.
        unsafe {
            if pyo3::ffi::PyCapsule_IsValid(capsule.as_ptr(), CAPSULE_NAME.as_ptr()) == 0 {
                return Ok(None);
            }
            let newest = pyo3::ffi::PyCapsule_GetPointer(capsule.as_ptr(), CAPSULE_NAME.as_ptr());
            let older = |header: &*mut DLPackExchangeAPIHeader| {
                Some((**header).prev_api).filter(|older| !older.is_null())
            };
            Ok(std::iter::successors(Some(newest.cast()), older)
                .take(MOST_VERSIONS)
                .find(|&header| (*header).version.major == ffi::VERSION.major)
                .map(|header| &*header.cast::<DLPackExchangeAPI>())
                .filter(|table| table.managed_tensor_from_py_object_no_sync.is_some())
                .map(Self))
        }
    }

    /// Imports `object`, which must be of the class that offered the table. No work is ordered.
    #[inline]
    pub(in crate::python) fn export(self, object: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        let export = self.0.managed_tensor_from_py_object_no_sync.expect("checked when found");
        let mut managed = ptr::null_mut();
        // SAFETY: the slot's contract: it fails with an exception set, or gives us a managed tensor.
        unsafe {
            if export(object.as_ptr().cast(), &mut managed) != 0 {
                return Err(PyErr::fetch(object.py()));
            }
            Ok(Tensor::from_dlpack(managed)?)
        }
    }

    /// Describes `object` and lets `holder` find what keeps its memory alive, which is cheaper than
    /// an export. `None` if the table has no such slot.
    ///
    /// # Safety
    /// The memory must be writable, unpadded, and kept alive by the holder.
    #[inline]
    pub(in crate::python) unsafe fn borrow<'py>(
        self,
        object: &Bound<'py, PyAny>,
        holder: impl FnOnce() -> PyResult<Bound<'py, PyAny>>,
    ) -> PyResult<Option<Tensor>> {
        let Some(describe) = self.0.dltensor_from_py_object_no_sync else { return Ok(None) };
        let owner = lifetime::owner(holder()?);
        let mut raw = MaybeUninit::uninit();
        // SAFETY: the slot's contract: it fails with an exception set, or gives a description whose
        // arrays last until Python code runs again. They are copied before that.
        unsafe {
            if describe(object.as_ptr().cast(), raw.as_mut_ptr()) != 0 {
                return Err(PyErr::fetch(object.py()));
            }
            Ok(Some(Tensor::adopt(
                raw.assume_init_ref(),
                Dialect::Versioned(DlpackFlags::empty()),
                owner,
            )?))
        }
    }

    /// The stream on which the library now works on a CUDA device.
    pub(in crate::python) fn current_stream(
        self,
        py: Python<'_>,
        device: Device,
    ) -> PyResult<Stream> {
        let ask = self.0.current_work_stream.ok_or_else(|| missing("current_work_stream"))?;
        let (DLDevice { device_type, device_id }, mut stream) = (device.into(), ptr::null_mut());
        // SAFETY: the slot's contract: it fails with an exception set, or gives a stream that is live
        // while the library works on it.
        unsafe {
            match ask(device_type, device_id, &mut stream) {
                0 => Ok(Stream::from_raw(stream)),
                _ => Err(PyErr::fetch(py)),
            }
        }
    }

    /// `tensor`, which this table has just described, with the stream on which it is ready. `None`
    /// on a device whose work only the library's `__dlpack__` can order.
    #[inline(always)]
    pub(in crate::python) fn ordered(
        self,
        py: Python<'_>,
        tensor: Tensor,
    ) -> PyResult<Option<Source>> {
        let stream = match tensor.device().kind() {
            DeviceKind::Cuda | DeviceKind::CudaManaged => {
                Some(self.current_stream(py, tensor.device().for_copies())?)
            }
            _ if tensor.device().is_host_accessible() => None,
            _ => return Ok(None),
        };
        Ok(Some(Source { stream, ..tensor.into() }))
    }

    /// The library's own object for `tensor`. No work is ordered.
    #[inline]
    pub(in crate::python) fn import(
        self,
        py: Python<'_>,
        tensor: Tensor,
    ) -> PyResult<Bound<'_, PyAny>> {
        let import = self.0.managed_tensor_to_py_object_no_sync.ok_or_else(|| missing("import"))?;
        let mut object = ptr::null_mut();
        // SAFETY: the slot's contract: it takes the managed tensor, and gives a new reference or
        // fails with an exception set.
        unsafe {
            let status = import(tensor.into_dlpack().as_ptr(), &mut object);
            Bound::from_owned_ptr_or_err(
                py,
                if status == 0 { object.cast() } else { ptr::null_mut() },
            )
        }
    }
}

#[cold]
fn missing(slot: &str) -> PyErr {
    refusal(format!("the C exchange API has no {slot} function; its library has to be fixed"))
}
