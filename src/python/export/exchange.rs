//! Our own DLPack C exchange API.

use std::ffi::{CString, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use dlpark::ffi::{DLPackExchangeAPI, DLPackExchangeAPIHeader};
use pyo3::exceptions::PySystemError;
use pyo3::prelude::*;

use crate::cuda::Stream;
use crate::ffi::{self, DLDeviceType, DLManagedTensorVersioned, DLTensor};
use crate::python::class::PyTensor;
use crate::python::import::exchange::CAPSULE_NAME;
use crate::python::streams;
use crate::{ErrorKind, Tensor};

struct Table(DLPackExchangeAPI);

// SAFETY: the table is never written, and its one pointer is NULL.
unsafe impl Sync for Table {}

static TABLE: Table = Table(DLPackExchangeAPI {
    header: DLPackExchangeAPIHeader { version: ffi::VERSION, prev_api: ptr::null_mut() },
    managed_tensor_allocator: Some(allocate),
    managed_tensor_from_py_object_no_sync: Some(export),
    managed_tensor_to_py_object_no_sync: Some(import),
    // A bare `DLTensor` would lose the read-only and padded flags, and the owning export allocates
    // nothing either.
    dltensor_from_py_object_no_sync: None,
    current_work_stream: Some(current_work_stream),
});

pub(in crate::python) fn capsule(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    let table = (&raw const TABLE.0).cast_mut().cast();
    // SAFETY: the table and the name are static.
    unsafe {
        Bound::from_owned_ptr_or_err(
            py,
            pyo3::ffi::PyCapsule_New(table, CAPSULE_NAME.as_ptr(), None),
        )
    }
}

/// Runs a slot that reports failure as -1 with a Python exception.
fn slot(body: impl FnOnce(Python<'_>) -> PyResult<()>) -> c_int {
    Python::attach(|py| {
        let result = catch_unwind(AssertUnwindSafe(|| body(py)));
        match result.unwrap_or_else(|_| {
            Err(PySystemError::new_err("dlbridge panicked; please report this"))
        }) {
            Ok(()) => 0,
            Err(error) => {
                error.restore(py);
                -1
            }
        }
    })
}

unsafe extern "C" fn export(object: *mut c_void, out: *mut *mut DLManagedTensorVersioned) -> c_int {
    slot(|py| {
        // SAFETY: the slot's contract: a live object and a place for the result.
        unsafe {
            let tensor =
                Borrowed::from_ptr(py, object.cast()).cast::<PyTensor>()?.get().tensor().clone();
            // The consumer will work on what we say is our current stream.
            streams::depart(py, &tensor, None)?;
            out.write(tensor.into_dlpack().as_ptr());
        }
        Ok(())
    })
}

unsafe extern "C" fn import(
    managed: *mut DLManagedTensorVersioned,
    out: *mut *mut c_void,
) -> c_int {
    slot(|py| {
        // SAFETY: the slot's contract: a managed tensor that is now ours, and a place for the result.
        unsafe {
            let tensor = Tensor::from_dlpack(managed)?;
            tensor.arrived_on(Stream::LEGACY)?;
            out.write(tensor.into_pyobject(py)?.into_ptr().cast());
        }
        Ok(())
    })
}

unsafe extern "C" fn allocate(
    prototype: *mut DLTensor,
    out: *mut *mut DLManagedTensorVersioned,
    context: *mut c_void,
    set_error: Option<unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char)>,
) -> c_int {
    // SAFETY: the slot's contract: a prototype with a shape of `ndim` extents.
    let (kind, message) = match catch_unwind(|| unsafe { Tensor::allocate_like(&*prototype) }) {
        Ok(Ok(tensor)) => {
            // SAFETY: the slot's contract: a place for the result.
            unsafe { out.write(tensor.into_dlpack().as_ptr()) };
            return 0;
        }
        Ok(Err(error)) if matches!(error.kind(), ErrorKind::OutOfMemory { .. }) => {
            (c"MemoryError", error.to_string())
        }
        Ok(Err(error)) => (c"ValueError", error.to_string()),
        Err(_) => (c"SystemError", "dlbridge panicked; please report this".into()),
    };
    if let Some(set_error) = set_error {
        // SAFETY: the slot's contract: a callback that takes its context and two C strings.
        unsafe {
            set_error(context, kind.as_ptr(), CString::new(message).unwrap_or_default().as_ptr())
        };
    }
    -1
}

/// dlbridge has no current stream of its own. Its exports are ordered on the default one.
unsafe extern "C" fn current_work_stream(_: DLDeviceType, _: i32, out: *mut *mut c_void) -> c_int {
    // SAFETY: the slot's contract: a place for the result.
    unsafe { out.write(ptr::null_mut()) };
    0
}
