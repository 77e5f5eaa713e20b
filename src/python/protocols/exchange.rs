//! DLPack's C exchange API: calling another library's table, and offering our own.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};

use dlpark::ffi::{DLPackExchangeAPI, DLPackExchangeAPIHeader};
use pyo3::exceptions::{PyMemoryError, PySystemError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyType};

use super::capsule;
use super::dlpack::PRODUCER_COPIES;
use crate::cuda::{Stream, work_stream};
use crate::dlpack::{Dialect, Managed};
use crate::ffi::{self, DLDevice, DLDeviceType, DLManagedTensorVersioned, DLTensor, DlpackFlags};
use crate::handover::Imported;
use crate::layout::checked_size;
use crate::python::object::PyTensor;
use crate::python::values::errors::{raise, refusal};
use crate::python::work::order_export;
use crate::python::{daemon, owner};
use crate::storage::{Callback, Owner};
use crate::{DType, Device, DeviceKind, ErrorKind, Tensor};

pub(crate) const ATTRIBUTE: &str = "__dlpack_c_exchange_api__";
const CAPSULE_NAME: &CStr = c"dlpack_exchange_api";

/// A table of our major version that can export.
#[derive(Clone, Copy)]
pub(crate) struct ExchangeApi(&'static DLPackExchangeAPI);

// SAFETY: the specification makes the table immutable for the life of the process.
unsafe impl Send for ExchangeApi {}
// SAFETY: nothing writes the table, so any thread may read it.
unsafe impl Sync for ExchangeApi {}

impl PartialEq for ExchangeApi {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.0, other.0)
    }
}

impl ExchangeApi {
    /// The table that `class` offers, if there is one that we can use.
    pub(crate) fn of(class: &Bound<'_, PyType>) -> PyResult<Option<Self>> {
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
    pub(crate) fn take_from(self, object: &Bound<'_, PyAny>) -> PyResult<Imported> {
        let export = self.0.managed_tensor_from_py_object_no_sync.expect("checked when found");
        let mut managed = ptr::null_mut();
        // SAFETY: the slot's contract: it fails with an exception set, or gives us a managed tensor.
        unsafe {
            if export(object.as_ptr().cast(), &mut managed) != 0 {
                return Err(PyErr::fetch(object.py()));
            }
            let managed = NonNull::new(managed).ok_or_else(|| broken("gave no tensor"))?;
            let is_copied = capsule::is_flagged_as_copy(managed);
            let source = Imported::from(capsule::take_over(managed, None)?);
            Ok(if is_copied { source.copied(PRODUCER_COPIES) } else { source })
        }
    }

    /// Describes `object` and keeps `holder` with it, which is cheaper than an export. `None` if the
    /// table has no such slot.
    ///
    /// # Safety
    /// The memory must be writable, unpadded, and kept alive by the holder.
    #[inline]
    pub(crate) unsafe fn borrow_from(
        self,
        object: &Bound<'_, PyAny>,
        holder: Callback,
    ) -> PyResult<Option<Tensor>> {
        let Some(describe) = self.0.dltensor_from_py_object_no_sync else { return Ok(None) };
        let owner = || Owner::Lent(holder);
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
    pub(crate) fn current_stream(self, py: Python<'_>, device: Device) -> PyResult<Stream> {
        let ask = self.0.current_work_stream.ok_or_else(|| broken("tells no stream"))?;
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

    /// `source`, which this table has just described, with the stream on which it is ready. `None`
    /// on a device whose work only the library's `__dlpack__` can order.
    #[inline(always)]
    pub(crate) fn ordered(self, py: Python<'_>, source: Imported) -> PyResult<Option<Imported>> {
        let device = source.tensor.device();
        let stream = match device.kind() {
            DeviceKind::Cuda | DeviceKind::CudaManaged => {
                Some(self.current_stream(py, device.for_copies())?)
            }
            _ if device.is_host_accessible() => None,
            _ => return Ok(None),
        };
        Ok(Some(source.with_stream(stream)))
    }

    /// The same number for all types that share the table.
    pub(crate) fn identity(self) -> usize {
        ptr::from_ref(self.0).addr()
    }

    /// Whether [`give_to`](Self::give_to) can work.
    pub(crate) fn takes_tensors(self) -> bool {
        self.0.managed_tensor_to_py_object_no_sync.is_some()
    }

    /// An uninitialised, contiguous tensor from the library's allocator, which nothing else can see.
    /// `None` if it has no allocator, or a `DLTensor` cannot ask for this.
    #[inline]
    pub(crate) fn allocate(
        self,
        shape: &[usize],
        dtype: DType,
        device: Device,
        frees_without_python: bool,
    ) -> PyResult<Option<Tensor>> {
        unsafe extern "C" fn set_error(
            error: *mut c_void,
            kind: *const c_char,
            text: *const c_char,
        ) {
            // SAFETY: the slot's contract: our own context, and two C strings.
            unsafe {
                let [kind, text] = [kind, text].map(|text| CStr::from_ptr(text).to_string_lossy());
                *error.cast::<Option<_>>() = Some((kind == "MemoryError", text.into_owned()));
            }
        }
        let allocator = self.0.managed_tensor_allocator.filter(|_| !dtype.is_padded());
        let Some(allocate) = allocator else { return Ok(None) };
        checked_size(shape, dtype)?;
        let mut prototype = DLTensor {
            data: ptr::null_mut(),
            device: device.into(),
            ndim: shape.len() as i32,
            dtype: dtype.into(),
            shape: shape.as_ptr().cast_mut().cast(),
            strides: ptr::null_mut(),
            byte_offset: 0,
        };
        let (mut managed, mut error) = (ptr::null_mut(), None::<(bool, String)>);
        // SAFETY: the slot's contract: it only reads the prototype, and fails or gives us a managed
        // tensor over new memory.
        let tensor = unsafe {
            let status =
                allocate(&mut prototype, &mut managed, (&raw mut error).cast(), Some(set_error));
            let Some(managed) = NonNull::new(managed).filter(|_| status == 0) else {
                return Err(allocator_failed(error, dtype));
            };
            let holder = if frees_without_python {
                Managed::deleting(managed)
            } else {
                owner::released_attached(Managed::deleting(managed))
            };
            capsule::adopt(managed, || Owner::Exclusive(holder))?
        };
        let is_as_asked = (tensor.shape(), tensor.dtype(), tensor.device())
            == (shape, dtype, device)
            && tensor.is_contiguous()
            && !tensor.is_readonly();
        if is_as_asked {
            Ok(Some(tensor))
        } else {
            Err(broken("allocated another tensor than it was asked for"))
        }
    }

    /// The library's own object for `tensor`. No work is ordered.
    #[inline]
    pub(crate) fn give_to(self, py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
        let import =
            self.0.managed_tensor_to_py_object_no_sync.ok_or_else(|| broken("takes no tensors"))?;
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
fn broken(problem: &str) -> PyErr {
    refusal(format!("the C exchange API {problem}; its library has to be fixed"))
}

/// `error` is whether the allocator named a `MemoryError`, and its message.
#[cold]
fn allocator_failed(error: Option<(bool, String)>, dtype: DType) -> PyErr {
    let Some((is_memory_error, text)) = error else { return broken("failed without a reason") };
    let text = text.lines().next().unwrap_or_default();
    let cause = format!(
        "the caller's allocator gave no {dtype} tensor ({text}); ask for a smaller one, or another dtype"
    );
    if is_memory_error { raise::<PyMemoryError>(cause) } else { refusal(cause) }
}

struct Table(DLPackExchangeAPI);

// SAFETY: the table is never written, and its one pointer is NULL.
unsafe impl Sync for Table {}

/// The table of `dlbridge.Tensor`.
pub(crate) fn our_table(py: Python<'_>) -> PyResult<Bound<'_, PyCapsule>> {
    static TABLE: Table = Table(DLPackExchangeAPI {
        header: DLPackExchangeAPIHeader { version: ffi::VERSION, prev_api: ptr::null_mut() },
        managed_tensor_allocator: Some(allocate),
        managed_tensor_from_py_object_no_sync: Some(export),
        managed_tensor_to_py_object_no_sync: Some(import),
        // A bare `DLTensor` would lose the read-only and padded flags, and the owning export
        // allocates nothing either.
        dltensor_from_py_object_no_sync: None,
        current_work_stream: Some(current_work_stream),
    });
    // SAFETY: the table and the name are static, and consumers only read them.
    unsafe { PyCapsule::new_with_pointer(py, NonNull::from(&TABLE.0).cast(), CAPSULE_NAME) }
}

/// Runs a function for C, which reports failure as -1 with a Python exception.
pub(crate) fn slot(body: impl FnOnce(Python<'_>) -> PyResult<()>) -> c_int {
    daemon::guard_this_thread();
    // PyO3 would trust a call of its own further up the stack, though C may have detached since.
    // SAFETY: a caller that has Python objects has an interpreter, and the state is given back below.
    let state = (!owner::is_attached()).then(|| unsafe { pyo3::ffi::PyGILState_Ensure() });
    let status = Python::attach(|py| {
        let panicked = |_| Err(PySystemError::new_err("dlbridge panicked; please report this"));
        let result = catch_unwind(AssertUnwindSafe(|| body(py))).unwrap_or_else(panicked);
        result.map_err(|error| error.restore(py)).map_or(-1, |()| 0)
    });
    if let Some(state) = state {
        // SAFETY: this thread has taken it above.
        unsafe { pyo3::ffi::PyGILState_Release(state) };
    }
    status
}

unsafe extern "C" fn export(object: *mut c_void, out: *mut *mut DLManagedTensorVersioned) -> c_int {
    slot(|py| {
        // SAFETY: the slot's contract: a live object and a place for the result.
        unsafe {
            let tensor = PyTensor::tensor_in(&Borrowed::from_ptr(py, object.cast()))?;
            match tensor.device().kind() {
                DeviceKind::Cuda => work_stream::order_export(&tensor)?,
                // The consumer may read these from the host, or on the default stream.
                _ => order_export(py, &tensor, None)?,
            }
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
            let managed = NonNull::new(managed)
                .ok_or_else(|| refusal("the managed tensor is NULL; pass one"))?;
            let tensor = capsule::take_over(managed, None)?;
            if tensor.device().has_streams() {
                tensor.arrived_on(work_stream::join(&tensor)?)?;
            }
            out.write(PyTensor::object(py, tensor)?.into_ptr().cast());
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

unsafe extern "C" fn current_work_stream(
    device_type: DLDeviceType,
    device_id: i32,
    out: *mut *mut c_void,
) -> c_int {
    // SAFETY: the slot's contract: a place for the result.
    let give = |stream| unsafe { out.write(stream) };
    give(ptr::null_mut());
    match Device::try_from(DLDevice { device_type, device_id }) {
        Ok(device) if device.kind() == DeviceKind::Cuda => slot(|_| {
            let stream = work_stream::answer(device)?;
            give(if stream == Stream::LEGACY { ptr::null_mut() } else { stream.as_raw() });
            Ok(())
        }),
        _ => 0,
    }
}
