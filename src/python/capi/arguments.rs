//! A kernel's arguments and results. `dlbridge_python.h` documents these functions, and is their safety
//! contract.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{self, NonNull};

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;

use crate::allocate::Placement;
use crate::capi::arguments::{check_flags, dtype_with, extents, pointer};
use crate::capi::inspect::{dlb_needs, read_needs};
use crate::capi::status::dlb_last_error;
use crate::capi::{dlb_tensor, for_export, into_handle};
use crate::cuda::{LaunchScope, Stream};
use crate::ffi::{DLDataType, DLDevice, DLTensor};
use crate::kernel::abi::{self, Claim};
use crate::python::borrows::{Access, Borrow};
use crate::python::frameworks::ArrayType;
use crate::python::kernel::{self, Argument};
use crate::python::protocols::exchange::slot;
use crate::python::protocols::numpy;
use crate::python::values::errors::{of_status, set_operation, with_operation_name};
use crate::python::{daemon, owner, rust_numpy};
use crate::status::DLB_OK;
use crate::storage::{Callback, called_from_c};
use crate::{MAX_RANK, Tensor};

const DLB_ERROR_PYTHON: c_int = -1;

/// # Safety
/// `object` must be NULL or live.
pub(super) unsafe fn object_at<'a, 'py>(
    py: Python<'py>,
    object: *mut PyObject,
) -> PyResult<Borrowed<'a, 'py, PyAny>> {
    // A NULL from a call that has failed keeps that call's exception.
    if object.is_null()
        && let Some(error) = PyErr::take(py)
    {
        return Err(error);
    }
    // SAFETY: it is not NULL, so it is live.
    Ok(unsafe { Borrowed::from_ptr(py, pointer("the object", object)?.as_ptr()) })
}

/// Runs the body of the function `name`, and stores its result in `out`, or else NULL.
///
/// # Safety
/// `out` must be NULL or writable.
#[inline]
pub(super) unsafe fn output<T>(
    name: &'static str,
    out: *mut *mut T,
    body: impl FnOnce(Python<'_>) -> PyResult<*mut T>,
) -> c_int {
    slot(|py| {
        with_operation_name(name, || {
            let out = pointer("the output", out)?;
            // SAFETY: `out` is not NULL, and so writable.
            unsafe { out.write(ptr::null_mut()) };
            let result = body(py)?;
            // SAFETY: `out` is not NULL, and so writable.
            unsafe { out.write(result) };
            Ok(())
        })
    })
}

/// `status`, after putting the argument's name in the exception of a failure.
///
/// # Safety
/// `name` must be NULL or a C string.
#[inline]
unsafe fn for_argument(name: *const c_char, status: c_int) -> c_int {
    if status == 0 || name.is_null() {
        return status;
    }
    slot(|py| {
        // SAFETY: it is not NULL, and so a C string.
        let (error, name) = (PyErr::fetch(py), unsafe { CStr::from_ptr(name) }.to_string_lossy());
        set_operation(error.value(py), &format!("argument '{name}'"));
        Err(error)
    })
}

/// # Safety
/// `needs` must be NULL or readable, with its shape.
#[inline(always)]
unsafe fn argument(
    object: &Bound<'_, PyAny>,
    flags: u64,
    needs: *const dlb_needs,
) -> PyResult<Argument> {
    let argument = match flags {
        _ if flags & abi::PLAIN != 0 => Argument::plain(object),
        _ if flags & abi::OUT != 0 => Argument::output(object),
        _ => Argument::input(object),
    }?;
    if !needs.is_null() {
        // SAFETY: it is not NULL, and so readable.
        argument.tensor.check(&unsafe { read_needs(needs) }?)?;
    }
    if flags & abi::OUT != 0 {
        argument.kind.note_write(object)?;
    }
    Ok(argument)
}

/// Fills in `out` for a contiguous NumPy array, without making a tensor or running any Python code.
/// That is the commonest argument. `None` leaves all else, errors too, to `argument`.
///
/// # Safety
/// As for `dlb_take`.
#[inline]
unsafe fn take_plain_array(
    x: *mut PyObject,
    flags: u64,
    needs: *const dlb_needs,
    out: *mut abi::Argument,
) -> Option<()> {
    // SAFETY: the thread is attached, and each pointer is NULL or as the header says. `out` gets a
    // reference to the array, which keeps the memory.
    unsafe {
        let array = Borrowed::from_ptr_or_opt(Python::assume_attached(), x)?;
        let out = pointer("the output", out).ok()?.as_ptr();
        let [shape, strides] = &mut (*out).axes;
        let (layout, tensor, bytes) =
            numpy::Api::of_exact_array(&array)?.plain(&array, shape, strides)?;
        if !needs.is_null() {
            read_needs(needs).ok()?.check(layout, tensor).ok()?;
        }
        let borrow = match flags {
            0 | abi::PLAIN => Borrow::of_range(bytes, Access::Input)?,
            abi::OUT if !tensor.readonly => Borrow::of_range(bytes, Access::Output)?,
            _ => return None,
        };
        ffi::Py_INCREF(x);
        (*out).dl = DLTensor {
            data: tensor.data.cast(),
            device: tensor.device.into(),
            ndim: layout.rank() as i32,
            dtype: tensor.dtype.into(),
            shape: layout.shape.as_ptr().cast_mut().cast(),
            strides: layout.strides.as_ptr().cast_mut().cast(),
            byte_offset: 0,
        };
        ((*out).flags, (*out).stream) = (tensor.flags().bits(), ptr::null_mut());
        ((*out).tensor, (*out).object) = (ptr::null_mut(), x);
        (*out).claim = Claim { borrow: borrow.into_raw(), launch: ptr::null_mut() };
    }
    Some(())
}

/// # Safety
/// As for `dlb_take`.
unsafe fn take_any(
    py: Python<'_>,
    x: *mut PyObject,
    flags: u64,
    needs: *const dlb_needs,
    out: *mut abi::Argument,
) -> PyResult<()> {
    let out = pointer("the output", out)?.as_ptr();
    // SAFETY: each pointer is NULL or as the header says. `out` is given the tensor, whose header has
    // the shape and the strides.
    unsafe {
        check_flags(flags, abi::OUT | abi::PLAIN)?;
        let Argument { launch, borrow, tensor, kind, stream } =
            argument(&*object_at(py, x)?, flags, needs)?;
        let allocates = kind.allocator().map_or(0, |_| abi::ALLOCATES);
        (*out).dl = *tensor.as_dl_tensor();
        (*out).flags = tensor.flags().bits() | allocates;
        (*out).stream = stream.map_or(ptr::null_mut(), Stream::as_raw);
        (*out).tensor = into_handle(tensor).cast();
        let launch = launch.map_or(ptr::null_mut(), Box::into_raw);
        (*out).claim = Claim { borrow: borrow.into_raw(), launch: launch.cast() };
    }
    Ok(())
}

pub(super) unsafe extern "C" fn dlb_take(
    name: *const c_char,
    x: *mut PyObject,
    flags: u64,
    needs: *const c_void,
    out: *mut abi::Argument,
) -> c_int {
    const _: () = assert!(MAX_RANK == 64, "dlb_argument has room for so many axes");
    daemon::guard_this_thread();
    // SAFETY: `out` is NULL or writable, and the pointers are passed on as they came.
    unsafe {
        if !owner::has_deferred()
            && rust_numpy::uses_our_table()
            && take_plain_array(x, flags, needs.cast(), out).is_some()
        {
            return DLB_OK;
        }
        // So that `dlb_drop` finds nothing after a failure.
        if let Ok(out) = pointer("the output", out).map(NonNull::as_ptr) {
            ((*out).tensor, (*out).object, (*out).claim) =
                (ptr::null_mut(), ptr::null_mut(), NO_CLAIM);
        }
        let operation = match flags {
            _ if flags & abi::PLAIN != 0 => "from_dlpack",
            _ if flags & abi::OUT != 0 => "output",
            _ => "input",
        };
        let take = |py: Python<'_>| take_any(py, x, flags, needs.cast(), out);
        for_argument(name, slot(|py| with_operation_name(operation, || take(py))))
    }
}

const NO_CLAIM: Claim = Claim { borrow: 0, launch: ptr::null_mut() };

/// # Safety
/// `claim` must be from `dlb_take`, and is ended once.
#[inline]
pub(super) unsafe extern "C" fn end(Claim { borrow, launch }: Claim) {
    if !launch.is_null() {
        // SAFETY: the claim owns its scope.
        let launch = unsafe { Box::from_raw(launch.cast::<LaunchScope>()) };
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(launch)));
    }
    drop(Borrow::from_raw(borrow));
    owner::release_deferred();
}

pub(super) unsafe extern "C" fn dlb_drop(argument: *mut abi::Argument) {
    // SAFETY: it is NULL, or `dlb_take` has been given it. What it held is taken out before it goes.
    unsafe {
        let Some(argument) = argument.as_mut() else { return };
        end(std::mem::replace(&mut argument.claim, NO_CLAIM));
        let (tensor, object) =
            (std::mem::take(&mut argument.tensor), std::mem::take(&mut argument.object));
        if !object.is_null() {
            called_from_c(|| owner::release(object.cast()));
        }
        crate::capi::exchange::dlb_release(tensor.cast());
    }
}

pub(super) unsafe extern "C" fn dlb_from_argument(
    name: *const c_char,
    x: *mut PyObject,
    flags: u64,
    needs: *const dlb_needs,
    out: *mut *mut dlb_tensor,
) -> c_int {
    let take = |py: Python<'_>| {
        check_flags(flags, abi::OUT)?;
        // SAFETY: `x` is NULL or live.
        let object = unsafe { object_at(py, x) }?;
        // SAFETY: `needs` is NULL or readable.
        let Argument { launch, borrow, tensor, .. } = unsafe { argument(&object, flags, needs) }?;
        let (guard, _) =
            Callback::dropping((launch, borrow, owner::callback_holding(object.to_owned())));
        Ok(into_handle(Tensor { block: tensor.block.guarded(guard) }))
    };
    // SAFETY: `out` is NULL or writable, and `name` is NULL or a C string.
    unsafe { for_argument(name, output("dlb_from_pyobject", out, take)) }
}

pub(super) unsafe extern "C" fn dlb_from_pyobject(
    x: *mut PyObject,
    flags: u64,
    out: *mut *mut dlb_tensor,
) -> c_int {
    // SAFETY: the pointers are passed on as they came.
    unsafe { dlb_from_argument(ptr::null(), x, flags, ptr::null(), out) }
}

pub(super) unsafe extern "C" fn dlb_to_pyobject_like(
    t: *const dlb_tensor,
    like: *mut PyObject,
) -> *mut PyObject {
    let mut result = ptr::null_mut();
    // SAFETY: both are NULL or live, and the output is ours.
    unsafe {
        output("dlb_to_pyobject_like", &mut result, |py| {
            let (like, tensor) = (object_at(py, like)?, for_export(t)?);
            let kind = ArrayType::of(&like)?;
            let stream = kernel::stream_of(&like, kind, tensor.device())?;
            Ok(kernel::reply(&like, kind, kind.device_of(&like)?, tensor, stream)?.into_ptr())
        })
    };
    result
}

pub(super) unsafe extern "C" fn dlb_empty_for(
    like: *mut PyObject,
    shape: *const i64,
    ndim: i32,
    dtype: DLDataType,
    flags: u64,
    device: DLDevice,
    out: *mut *mut DLTensor,
) -> c_int {
    // SAFETY: `like` is live, `shape` has `ndim` extents, and `out` is writable, unless they are NULL.
    unsafe {
        output("dlb_empty_for", out, |py| {
            let (like, shape) = (object_at(py, like)?, extents(shape, ndim)?);
            let device = crate::Device::try_from(device)?.for_copies();
            let placement = Placement::new(dtype_with(dtype, flags)?, device);
            Ok(into_handle(kernel::allocate(&like, shape, placement)?).cast())
        })
    }
}

pub(super) unsafe extern "C" fn dlb_stream_of(
    like: *mut PyObject,
    device: DLDevice,
    out: *mut *mut c_void,
) -> c_int {
    // SAFETY: `like` is live and `out` is writable, unless they are NULL.
    unsafe {
        output("dlb_stream_of", out, |py| {
            let like = object_at(py, like)?;
            let stream = kernel::stream_of(&like, ArrayType::of(&like)?, device.try_into()?)?;
            Ok(stream.map_or(ptr::null_mut(), Stream::as_raw))
        })
    }
}

pub(super) unsafe extern "C" fn dlb_raise(status: c_int, message: *const c_char) -> *mut PyObject {
    if status != DLB_ERROR_PYTHON {
        slot(|py| {
            let message = if message.is_null() { dlb_last_error() } else { message };
            // SAFETY: the message is a C string, and so is the last error.
            Err(of_status(py, status, unsafe { CStr::from_ptr(message) }.to_string_lossy().into()))
        });
    }
    ptr::null_mut()
}
