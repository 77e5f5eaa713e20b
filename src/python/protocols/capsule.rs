//! Managed tensors in and out of capsules.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::dlpack::{Dialect, delete_legacy, delete_versioned};
use crate::ffi::{DLManagedTensor, DLManagedTensorVersioned, DlpackFlags, VERSION};
use crate::python::owner::{self, keeping_exception};
use crate::python::values::errors::{refusal, wrong_type};
use crate::storage::{Block, Owner};
use crate::{DType, Result, Tensor};

/// What the two ABIs do differently. Each function needs a live managed tensor.
pub(crate) trait Managed: Sized {
    const NAME: &'static CStr;
    const USED_NAME: &'static CStr;
    const DELETE: unsafe fn(*mut c_void);
    const RECLAIM: unsafe fn(NonNull<Self>) -> Option<Block>;

    /// # Safety
    /// `managed` must be live, and its data must stay so until `owner` is dropped.
    unsafe fn adopt(managed: NonNull<Self>, owner: Owner) -> Result<Tensor>;
}

impl Managed for DLManagedTensorVersioned {
    const NAME: &'static CStr = c"dltensor_versioned";
    const USED_NAME: &'static CStr = c"used_dltensor_versioned";
    const DELETE: unsafe fn(*mut c_void) = delete_versioned;
    const RECLAIM: unsafe fn(NonNull<Self>) -> Option<Block> = Block::reclaim_versioned;

    #[inline]
    unsafe fn adopt(managed: NonNull<Self>, owner: Owner) -> Result<Tensor> {
        // SAFETY: the caller vouches for the struct and its data.
        unsafe { Tensor::adopt_versioned(managed, owner, repair_strides) }
    }
}

impl Managed for DLManagedTensor {
    const NAME: &'static CStr = c"dltensor";
    const USED_NAME: &'static CStr = c"used_dltensor";
    const DELETE: unsafe fn(*mut c_void) = delete_legacy;
    const RECLAIM: unsafe fn(NonNull<Self>) -> Option<Block> = Block::reclaim_legacy;

    #[inline]
    unsafe fn adopt(managed: NonNull<Self>, owner: Owner) -> Result<Tensor> {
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
    let size = dtype.size();
    for stride in
        strides.iter_mut().filter(|stride| **stride > isize::MAX >> 8 && !dtype.is_packed())
    {
        if let Some(bytes @ ..0) = (*stride as usize).checked_mul(size).map(usize::cast_signed) {
            *stride = bytes / size as isize;
        }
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
                let holder = match (producer, wrap(py, managed)?) {
                    // A tuple frees its last item first.
                    (Some(producer), capsule) => (producer, capsule).into_pyobject(py)?.into_any(),
                    (None, capsule) => capsule,
                };
                Ok(M::adopt(managed, owner::holding(holder))?)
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

/// The managed tensor in an unused capsule, and whether it is versioned.
#[inline]
fn contents(capsule: &Bound<'_, PyAny>) -> PyResult<(NonNull<c_void>, bool)> {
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
    Ok((NonNull::new(managed).ok_or_else(|| PyErr::fetch(capsule.py()))?, is_versioned))
}

/// Takes the tensor out of `capsule`. If it is invalid, its deleter has run by the time this fails.
#[inline]
pub(crate) fn consume(capsule: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    Ok(consume_for(capsule, None)?.0)
}

/// Like [`consume`], keeping `producer` alive too. The flag says whether the tensor is marked as a copy.
#[inline]
pub(crate) fn consume_for(
    capsule: &Bound<'_, PyAny>,
    producer: Option<&Bound<'_, PyAny>>,
) -> PyResult<(Tensor, bool)> {
    unsafe fn take<M: Managed>(
        capsule: &Bound<'_, PyAny>,
        managed: NonNull<M>,
        producer: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Tensor> {
        // SAFETY: by the protocol, renaming the capsule makes its managed tensor ours.
        unsafe {
            if ffi::PyCapsule_SetName(capsule.as_ptr(), M::USED_NAME.as_ptr()) != 0 {
                return Err(PyErr::fetch(capsule.py()));
            }
            take_over(capsule.py(), managed, producer)
        }
    }
    // SAFETY: the name says which struct the capsule holds.
    unsafe {
        match contents(capsule)? {
            (managed, true) => {
                let is_copied = is_flagged_as_copy(managed.cast());
                Ok((
                    take(capsule, managed.cast::<DLManagedTensorVersioned>(), producer)?,
                    is_copied,
                ))
            }
            (managed, false) => {
                Ok((take(capsule, managed.cast::<DLManagedTensor>(), producer)?, false))
            }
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
    let (managed, is_versioned) = contents(capsule)?;
    let holder = owner::holding(capsule.clone());
    // SAFETY: the name says which struct the capsule holds; the elements are the caller's concern.
    Ok(unsafe {
        if is_versioned {
            DLManagedTensorVersioned::adopt(managed.cast(), holder)
        } else {
            DLManagedTensor::adopt(managed.cast(), holder)
        }
    }?)
}
