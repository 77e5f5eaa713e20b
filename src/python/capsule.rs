//! Managed tensors in and out of capsules.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::errors::refusal;
use super::lifetime::{keeping_exception, owner, while_attached};
use crate::dlpack::Dialect;
use crate::ffi::{DLManagedTensor, DLManagedTensorVersioned};
use crate::storage::{Block, Callback, Owner};
use crate::{Result, Tensor};

/// What the two ABIs do differently.
trait Managed: Sized {
    const NAME: &'static CStr;
    const USED_NAME: &'static CStr;

    /// # Safety
    /// As for [`Tensor::from_dlpack`].
    unsafe fn import(managed: *mut Self) -> Result<Tensor>;

    /// Like [`import`](Self::import), for a tensor that any producer may have made.
    ///
    /// # Safety
    /// As for [`Tensor::from_dlpack`].
    #[inline]
    unsafe fn import_from_python(managed: NonNull<Self>) -> Result<Tensor> {
        // SAFETY: passed on to the caller.
        unsafe { Self::import(managed.as_ptr()) }
    }
}

impl Managed for DLManagedTensorVersioned {
    const NAME: &'static CStr = c"dltensor_versioned";
    const USED_NAME: &'static CStr = c"used_dltensor_versioned";

    #[inline]
    unsafe fn import(managed: *mut Self) -> Result<Tensor> {
        // SAFETY: passed on to the caller.
        unsafe { Tensor::from_dlpack(managed) }
    }
}

impl Managed for DLManagedTensor {
    const NAME: &'static CStr = c"dltensor";
    const USED_NAME: &'static CStr = c"used_dltensor";

    #[inline]
    unsafe fn import(managed: *mut Self) -> Result<Tensor> {
        // SAFETY: passed on to the caller.
        unsafe { Tensor::from_dlpack_legacy(managed) }
    }

    /// Producers of this age may use the interpreter in their deleter without attaching to it, as
    /// NumPy 1.23 does, and MXNet and JAX release tensors while detached.
    unsafe fn import_from_python(managed: NonNull<Self>) -> Result<Tensor> {
        unsafe fn delete(context: *mut c_void) {
            let managed = context.cast::<DLManagedTensor>();
            // SAFETY: the importer owns `managed`.
            while_attached(|| unsafe { (*managed).deleter.map_or((), |deleter| deleter(managed)) })
        }
        // SAFETY: the caller gives `managed` up, and exactly one of the two arms takes it.
        unsafe {
            match Block::reclaim_legacy(managed) {
                Some(ours) => {
                    std::mem::forget(ours);
                    Self::import(managed.as_ptr())
                }
                None => {
                    let deleter = Owner::Foreign(Callback::new(managed.as_ptr().cast(), delete));
                    Tensor::adopt(&managed.read().dl_tensor, Dialect::Legacy, deleter)
                }
            }
        }
    }
}

/// # Safety
/// `managed` must be one of our exports, which the capsule takes over.
#[inline]
unsafe fn wrap<M: Managed>(py: Python<'_>, managed: NonNull<M>) -> PyResult<Bound<'_, PyAny>> {
    unsafe extern "C" fn release_unless_used<M: Managed>(capsule: *mut ffi::PyObject) {
        // SAFETY: Python calls this attached. While the capsule has its name, it owns the export.
        unsafe {
            let name = ffi::PyCapsule_GetName(capsule);
            if name == M::NAME.as_ptr() || !name.is_null() && CStr::from_ptr(name) == M::NAME {
                let managed = ffi::PyCapsule_GetPointer(capsule, name);
                keeping_exception(|| drop(M::import(managed.cast())));
            }
        }
    }
    // SAFETY: the name is static. Without a capsule, the export is still ours to release.
    unsafe {
        let capsule = ffi::PyCapsule_New(
            managed.as_ptr().cast(),
            M::NAME.as_ptr(),
            Some(release_unless_used::<M>),
        );
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| drop(M::import(managed.as_ptr())))
    }
}

#[inline]
pub(super) fn versioned(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    // SAFETY: a fresh export.
    unsafe { wrap(py, tensor.into_dlpack()) }
}

/// A capsule that tells its consumer that `copy` is the consumer's alone.
pub(super) fn versioned_copy(py: Python<'_>, copy: Tensor) -> PyResult<Bound<'_, PyAny>> {
    // SAFETY: a fresh export.
    unsafe { wrap(py, copy.into_dlpack_as_copy()) }
}

/// The caller has decided that losing the read-only flag is acceptable.
#[inline]
pub(super) fn legacy(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    // SAFETY: a fresh export.
    unsafe { wrap(py, tensor.into_legacy_unflagged()?) }
}

/// Like [`legacy`], for consumers that know `bool` only as an integer of one bit.
pub(super) fn legacy_with_old_bool(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    // SAFETY: a fresh export.
    unsafe { wrap(py, tensor.into_legacy_with_old_bool()?) }
}

/// The managed tensor in an unused capsule, and whether it is versioned.
#[inline]
fn contents(capsule: &Bound<'_, PyAny>) -> PyResult<(NonNull<c_void>, bool)> {
    if !capsule.is_exact_instance_of::<PyCapsule>() {
        return Err(super::errors::wrong_type(
            capsule,
            "an object whose __dlpack__ returns a capsule",
        ));
    }
    // SAFETY: it is a capsule, whose name is NULL or a C string.
    let name = unsafe {
        ffi::PyCapsule_GetName(capsule.as_ptr()).as_ref().map_or(c"", |name| CStr::from_ptr(name))
    };
    let is_versioned = name == DLManagedTensorVersioned::NAME;
    if !is_versioned && name != DLManagedTensor::NAME {
        return Err(match name.to_bytes().starts_with(DLManagedTensor::USED_NAME.to_bytes()) {
            true => {
                refusal("the capsule was already used, and can be consumed only once; export again")
            }
            false => refusal(format!(
                "a capsule named {name:?} holds no DLPack tensor; pass a \"dltensor\" one"
            )),
        });
    }
    // SAFETY: it is a capsule of that name.
    let managed = unsafe { ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()) };
    Ok((NonNull::new(managed).ok_or_else(|| PyErr::fetch(capsule.py()))?, is_versioned))
}

/// Takes the tensor out of `capsule`. If it is invalid, its deleter has run by the time this fails.
#[inline]
pub(super) fn consume(capsule: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    unsafe fn take<M: Managed>(
        capsule: &Bound<'_, PyAny>,
        managed: NonNull<c_void>,
    ) -> PyResult<Tensor> {
        // SAFETY: by the protocol, renaming the capsule makes its managed tensor ours.
        unsafe {
            if ffi::PyCapsule_SetName(capsule.as_ptr(), M::USED_NAME.as_ptr()) != 0 {
                return Err(PyErr::fetch(capsule.py()));
            }
            Ok(M::import_from_python(managed.cast())?)
        }
    }
    // SAFETY: the name says which struct the capsule holds.
    unsafe {
        match contents(capsule)? {
            (managed, true) => take::<DLManagedTensorVersioned>(capsule, managed),
            (managed, false) => take::<DLManagedTensor>(capsule, managed),
        }
    }
}

/// Describes the tensor in `capsule` and leaves the capsule unused.
///
/// # Safety
/// The result's elements must not be touched, as whoever consumes the capsule may free them.
pub(super) unsafe fn peek(capsule: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let (managed, is_versioned) = contents(capsule)?;
    let holder = owner(capsule.clone());
    // SAFETY: the name says which struct the capsule holds; the elements are the caller's concern.
    Ok(unsafe {
        match is_versioned {
            true => Tensor::adopt_versioned(managed.cast(), holder),
            false => Tensor::adopt(
                &managed.cast::<DLManagedTensor>().read().dl_tensor,
                Dialect::Legacy,
                holder,
            ),
        }
    }?)
}
