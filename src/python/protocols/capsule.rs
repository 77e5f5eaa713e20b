//! Managed tensors in and out of capsules.

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::dlpack::{Dialect, delete_legacy, delete_versioned};
use crate::ffi::{
    DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned, DlpackFlags, VERSION,
};
use crate::python::owner::{self, keeping_exception};
use crate::python::values::errors::{refusal, wrong_type};
use crate::storage::{Block, Owner};
use crate::{DType, DeviceKind, Result, Tensor};

/// What the two ABIs do differently. Each function needs a live managed tensor.
pub(crate) trait Managed: Sized {
    const NAME: &'static CStr;
    const USED_NAME: &'static CStr;
    const DELETE: unsafe fn(*mut c_void);
    const RECLAIM: unsafe fn(NonNull<Self>) -> Option<Block>;

    /// # Safety
    /// `managed` must be live, and its data must stay so until `owner` is dropped.
    unsafe fn adopt(managed: NonNull<Self>, owner: impl FnOnce() -> Owner) -> Result<Tensor>;
}

impl Managed for DLManagedTensorVersioned {
    const NAME: &'static CStr = c"dltensor_versioned";
    const USED_NAME: &'static CStr = c"used_dltensor_versioned";
    const DELETE: unsafe fn(*mut c_void) = delete_versioned;
    const RECLAIM: unsafe fn(NonNull<Self>) -> Option<Block> = Block::reclaim_versioned;

    #[inline(always)]
    unsafe fn adopt(managed: NonNull<Self>, owner: impl FnOnce() -> Owner) -> Result<Tensor> {
        // SAFETY: the caller vouches for the struct and its data.
        unsafe { Tensor::adopt_versioned(managed, owner, repair_strides) }
    }
}

impl Managed for DLManagedTensor {
    const NAME: &'static CStr = c"dltensor";
    const USED_NAME: &'static CStr = c"used_dltensor";
    const DELETE: unsafe fn(*mut c_void) = delete_legacy;
    const RECLAIM: unsafe fn(NonNull<Self>) -> Option<Block> = Block::reclaim_legacy;

    #[inline(always)]
    unsafe fn adopt(managed: NonNull<Self>, owner: impl FnOnce() -> Owner) -> Result<Tensor> {
        // SAFETY: the caller vouches for the struct and its data. A refusal frees the original.
        unsafe {
            Tensor::adopt_repaired(
                &managed.read().dl_tensor,
                Dialect::Legacy,
                owner,
                repair_strides,
            )
        }
    }
}

/// Older CuPy divides a negative stride in bytes by the item size as if it were unsigned. No real
/// stride covers half of all addresses, so this is no guess.
#[inline]
fn repair_strides(strides: &mut [isize], dtype: DType) {
    #[cold]
    fn repair(stride: &mut isize, dtype: DType) {
        let bytes = (*stride as usize).checked_mul(dtype.size()).filter(|_| !dtype.is_packed());
        if let Some(bytes @ ..0) = bytes.map(usize::cast_signed) {
            *stride = bytes / dtype.size() as isize;
        }
    }
    for stride in strides.iter_mut().filter(|stride| **stride > isize::MAX >> 8) {
        repair(stride, dtype);
    }
}

/// A capsule that calls the deleter when it is freed, unless a consumer has renamed it.
///
/// # Safety
/// `managed` must be a live managed tensor that the caller gives up, also on failure.
#[inline]
pub(crate) unsafe fn wrap<M: Managed>(
    py: Python<'_>,
    managed: NonNull<M>,
) -> PyResult<Bound<'_, PyAny>> {
    unsafe extern "C" fn delete_unless_used<M: Managed>(capsule: *mut ffi::PyObject) {
        // SAFETY: Python calls this attached. While the capsule has its name, it owns the tensor.
        unsafe {
            let name = ffi::PyCapsule_GetName(capsule);
            if name == M::NAME.as_ptr() || !name.is_null() && CStr::from_ptr(name) == M::NAME {
                let managed = ffi::PyCapsule_GetPointer(capsule, name);
                keeping_exception(|| M::DELETE(managed));
            }
        }
    }
    let managed = managed.as_ptr().cast();
    // SAFETY: the name is static. Without a capsule, the tensor is still ours to delete.
    unsafe {
        let capsule = ffi::PyCapsule_New(managed, M::NAME.as_ptr(), Some(delete_unless_used::<M>));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| M::DELETE(managed))
    }
}

/// An object that, when it is freed, calls the deleter and only then lets go of `producer`. No
/// consumer can take the tensor out of it.
///
/// # Safety
/// As for [`wrap`].
#[inline]
unsafe fn hold<'py, M: Managed>(
    py: Python<'py>,
    managed: NonNull<M>,
    producer: Option<&Bound<'_, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    unsafe extern "C" fn delete<M: Managed>(holder: *mut ffi::PyObject) {
        // SAFETY: Python calls this attached, and the capsule owns both of its pointers.
        unsafe {
            keeping_exception(|| M::DELETE(ffi::PyCapsule_GetPointer(holder, ptr::null())));
            ffi::Py_XDECREF(ffi::PyCapsule_GetContext(holder).cast());
        }
    }
    let managed = managed.as_ptr().cast();
    // SAFETY: without a capsule, the tensor is still ours to delete. With one, setting cannot fail.
    unsafe {
        let holder = ffi::PyCapsule_New(managed, ptr::null(), Some(delete::<M>));
        let holder =
            Bound::from_owned_ptr_or_err(py, holder).inspect_err(|_| M::DELETE(managed))?;
        if let Some(producer) = producer {
            ffi::PyCapsule_SetContext(holder.as_ptr(), producer.clone().into_ptr().cast());
        }
        Ok(holder)
    }
}

/// Takes over any producer's managed tensor. Its deleter will run with the interpreter attached,
/// which some need, as NumPy 1.23's does, and others would wait for.
///
/// # Safety
/// As for [`Tensor::from_dlpack`].
#[inline]
pub(crate) unsafe fn take_over<M: Managed>(
    py: Python<'_>,
    managed: NonNull<M>,
    producer: Option<&Bound<'_, PyAny>>,
) -> PyResult<Tensor> {
    // SAFETY: the caller gives `managed` up, and exactly one of the two arms takes it.
    unsafe {
        match M::RECLAIM(managed) {
            Some(ours) => Ok(Tensor::reclaimed(ours)),
            None => {
                let holder = hold(py, managed, producer)?;
                Ok(M::adopt(managed, || owner::holding(holder))?)
            }
        }
    }
}

#[inline]
pub(crate) fn versioned(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    // SAFETY: a fresh export.
    unsafe { wrap(py, tensor.into_dlpack()) }
}

/// A capsule that tells its consumer that `copy` is the consumer's alone.
pub(crate) fn versioned_copy(py: Python<'_>, copy: Tensor) -> PyResult<Bound<'_, PyAny>> {
    // SAFETY: a fresh export.
    unsafe { wrap(py, copy.into_dlpack_as_copy()) }
}

/// The caller has decided that losing the read-only flag is acceptable.
#[inline]
pub(crate) fn legacy(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    // SAFETY: a fresh export.
    unsafe { wrap(py, tensor.into_legacy_unflagged()?) }
}

/// Like [`legacy`], for consumers that know `bool` only as an integer of one bit.
pub(crate) fn legacy_with_old_bool(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    // SAFETY: a fresh export.
    unsafe { wrap(py, tensor.into_legacy_with_old_bool()?) }
}

/// A capsule that has not been used, and what it holds. No Python code may run while this lives.
pub(crate) struct Unused<'a, 'py> {
    capsule: &'a Bound<'py, PyAny>,
    managed: NonNull<c_void>,
    is_versioned: bool,
}

#[inline(always)]
pub(crate) fn open<'a, 'py>(capsule: &'a Bound<'py, PyAny>) -> PyResult<Unused<'a, 'py>> {
    if !capsule.is_exact_instance_of::<PyCapsule>() {
        return Err(wrong_type(capsule, "an object whose __dlpack__ returns a capsule"));
    }
    // SAFETY: it is a capsule, whose name is NULL or a C string.
    let name = unsafe {
        ffi::PyCapsule_GetName(capsule.as_ptr()).as_ref().map_or(c"", |name| CStr::from_ptr(name))
    };
    let is_versioned = name == DLManagedTensorVersioned::NAME;
    if !is_versioned && name != DLManagedTensor::NAME {
        return Err(if name.to_bytes().starts_with(DLManagedTensor::USED_NAME.to_bytes()) {
            refusal("the capsule was already used, and can be consumed only once; export again")
        } else {
            refusal(format!(
                "a capsule named {name:?} holds no DLPack tensor; pass a \"dltensor\" one"
            ))
        });
    }
    // SAFETY: it is a capsule of that name.
    let managed = unsafe { ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()) };
    let managed = NonNull::new(managed).ok_or_else(|| PyErr::fetch(capsule.py()))?;
    Ok(Unused { capsule, managed, is_versioned })
}

/// Takes the tensor out of `capsule`. If it is invalid, its deleter has run by the time this fails.
#[inline]
pub(crate) fn consume(capsule: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    Ok(open(capsule)?.consume(None)?.0)
}

impl Unused<'_, '_> {
    #[inline(always)]
    pub(crate) fn is_on_cpu(&self) -> bool {
        let is_cpu = |device: DLDevice| device.device_type == DLDeviceType(DeviceKind::Cpu as u32);
        let (versioned, legacy) = (
            self.managed.cast::<DLManagedTensorVersioned>().as_ptr(),
            self.managed.cast::<DLManagedTensor>().as_ptr(),
        );
        // SAFETY: the name says which struct the capsule holds, and the version where its fields are.
        unsafe {
            if self.is_versioned {
                (*versioned).version.major == VERSION.major && is_cpu((*versioned).dl_tensor.device)
            } else {
                is_cpu((*legacy).dl_tensor.device)
            }
        }
    }

    /// Like [`consume`], keeping `producer` alive too. The flag says whether the tensor is marked as a
    /// copy.
    #[inline(always)]
    pub(crate) fn consume(self, producer: Option<&Bound<'_, PyAny>>) -> PyResult<(Tensor, bool)> {
        // SAFETY: the name says which struct the capsule holds.
        unsafe {
            if self.is_versioned {
                let is_copied = is_flagged_as_copy(self.managed.cast());
                Ok((self.take::<DLManagedTensorVersioned>(producer)?, is_copied))
            } else {
                Ok((self.take::<DLManagedTensor>(producer)?, false))
            }
        }
    }

    /// # Safety
    /// The capsule must hold an `M`.
    #[inline(always)]
    unsafe fn take<M: Managed>(self, producer: Option<&Bound<'_, PyAny>>) -> PyResult<Tensor> {
        // SAFETY: by the protocol, renaming the capsule makes its managed tensor ours.
        unsafe {
            if ffi::PyCapsule_SetName(self.capsule.as_ptr(), M::USED_NAME.as_ptr()) != 0 {
                return Err(PyErr::fetch(self.capsule.py()));
            }
            take_over(self.capsule.py(), self.managed.cast::<M>(), producer)
        }
    }
}

/// # Safety
/// `managed` must be live, in any version.
#[inline]
pub(crate) unsafe fn is_flagged_as_copy(managed: NonNull<DLManagedTensorVersioned>) -> bool {
    let managed = managed.as_ptr();
    // SAFETY: the version comes first, and says whether the flags are where we look for them.
    unsafe {
        (*managed).version.major == VERSION.major
            && (*managed).flags.contains(DlpackFlags::IS_COPIED)
    }
}

/// Describes the tensor in `capsule` and leaves the capsule unused.
///
/// # Safety
/// The result's elements must not be touched, as whoever consumes the capsule may free them.
#[cfg(feature = "extension")]
pub(crate) unsafe fn peek(capsule: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let Unused { managed, is_versioned, .. } = open(capsule)?;
    let holder = || owner::holding(capsule.clone());
    // SAFETY: the name says which struct the capsule holds; the elements are the caller's concern.
    Ok(unsafe {
        if is_versioned {
            DLManagedTensorVersioned::adopt(managed.cast(), holder)
        } else {
            DLManagedTensor::adopt(managed.cast(), holder)
        }
    }?)
}
