//! Managed tensors in and out of capsules.

use std::ffi::CStr;
use std::ptr::NonNull;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::critical_section::with_critical_section;
use pyo3::types::PyCapsule;

use crate::dlpack::Managed;
use crate::ffi::{
    DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned, DlpackFlags, VERSION,
};
use crate::python::owner::{self, Held, keeping_exception};
use crate::python::values::errors::{refusal, wrong_type};
use crate::storage::Owner;
use crate::{DType, DeviceKind, Result, Tensor};

/// The names of an ABI's capsules, before and after a consumer has taken the tensor.
pub(crate) trait Named: Managed {
    const NAME: &'static CStr;
    const USED_NAME: &'static CStr;
}

impl Named for DLManagedTensorVersioned {
    const NAME: &'static CStr = c"dltensor_versioned";
    const USED_NAME: &'static CStr = c"used_dltensor_versioned";
}

impl Named for DLManagedTensor {
    const NAME: &'static CStr = c"dltensor";
    const USED_NAME: &'static CStr = c"used_dltensor";
}

/// Validates and wraps the contents of a Python producer's managed tensor.
///
/// # Safety
/// `managed` must be live, and its data must stay so until `owner` is dropped.
#[inline(always)]
pub(crate) unsafe fn adopt<M: Managed>(
    managed: NonNull<M>,
    owner: impl FnOnce() -> Owner,
) -> Result<Tensor> {
    // SAFETY: the struct is live, and the owner keeps its data.
    unsafe { Tensor::adopt_managed(managed, owner, repair_strides) }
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
pub(crate) unsafe fn wrap<M: Named>(
    py: Python<'_>,
    managed: NonNull<M>,
) -> PyResult<Bound<'_, PyAny>> {
    unsafe extern "C" fn delete_unless_used<M: Named>(capsule: *mut ffi::PyObject) {
        // SAFETY: Python calls this attached. While the capsule has its name, it owns the tensor.
        unsafe {
            let name = ffi::PyCapsule_GetName(capsule);
            if name == M::NAME.as_ptr() || !name.is_null() && CStr::from_ptr(name) == M::NAME {
                let managed = ffi::PyCapsule_GetPointer(capsule, name);
                keeping_exception(|| M::delete(managed));
            }
        }
    }
    let managed = managed.as_ptr().cast();
    // SAFETY: the name is static. Without a capsule, the tensor is still ours to delete.
    unsafe {
        let capsule = ffi::PyCapsule_New(managed, M::NAME.as_ptr(), Some(delete_unless_used::<M>));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| M::delete(managed))
    }
}

/// Takes over any producer's managed tensor. Its deleter will run with the interpreter attached,
/// which some need, as NumPy 1.23's does, and others would wait for.
///
/// # Safety
/// As for [`Tensor::from_dlpack`].
#[inline]
pub(crate) unsafe fn take_over<M: Managed>(
    managed: NonNull<M>,
    producer: Option<&Bound<'_, PyAny>>,
) -> PyResult<Tensor> {
    // SAFETY: the caller gives `managed` up, and exactly one of the two arms takes it.
    unsafe {
        match M::reclaim(managed) {
            Some(ours) => Ok(Tensor::reclaimed(ours)),
            None => {
                // The deleter runs first, as it may need the producer.
                let holder = (M::deleting(managed), producer.map(Held::new));
                let holder = owner::released_attached(holder);
                Ok(adopt(managed, || Owner::Lent(holder))?)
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
pub(crate) fn early(py: Python<'_>, mut tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    // MXNet's oneDNN operators fail on a NULL address, even if there are no elements.
    if tensor.data_ptr().is_null() && tensor.device() == crate::Device::CPU {
        tensor = Tensor::zeros(&[1], tensor.dtype())?
            .broadcast_to(tensor.shape())?
            .with_canonical_strides();
    }
    // SAFETY: a fresh export.
    unsafe { wrap(py, tensor.into_legacy_with_old_bool()?) }
}

/// The managed tensor in a capsule that has not been used.
#[derive(Clone, Copy)]
enum Contents {
    Versioned(NonNull<DLManagedTensorVersioned>),
    Legacy(NonNull<DLManagedTensor>),
}

/// Gives `visit` the contents of `capsule`, which no other thread of ours can take meanwhile.
/// That holds only while this one stays attached, so `visit` must run no Python code.
#[inline(always)]
fn open<T>(capsule: &Bound<'_, PyAny>, visit: impl FnOnce(Contents) -> T) -> PyResult<T> {
    if !capsule.is_exact_instance_of::<PyCapsule>() {
        return Err(wrong_type(capsule, "an object whose __dlpack__ returns a capsule"));
    }
    let visited = with_critical_section(
        capsule,
        #[inline(always)]
        || {
            // SAFETY: it is a capsule, whose name is NULL or a C string, and whose pointer is not NULL.
            let (name, managed) = unsafe {
                let name = ffi::PyCapsule_GetName(capsule.as_ptr());
                let managed = ffi::PyCapsule_GetPointer(capsule.as_ptr(), name);
                (if name.is_null() { c"" } else { CStr::from_ptr(name) }, NonNull::new(managed))
            };
            let contents = match managed {
                Some(it) if name == DLManagedTensorVersioned::NAME => {
                    Contents::Versioned(it.cast())
                }
                Some(it) if name == DLManagedTensor::NAME => Contents::Legacy(it.cast()),
                _ => return Err(name.to_owned()),
            };
            Ok(visit(contents))
        },
    );
    visited.map_err(|name| wrongly_named(&name))
}

#[cold]
fn wrongly_named(name: &CStr) -> PyErr {
    if name.to_bytes().starts_with(DLManagedTensor::USED_NAME.to_bytes()) {
        return refusal(
            "the capsule was already used, and can be consumed only once; export again",
        );
    }
    refusal(format!("a capsule named {name:?} holds no DLPack tensor; pass a \"dltensor\" one"))
}

impl Contents {
    /// # Safety
    /// The capsule must still be open.
    #[inline]
    unsafe fn is_on_cpu(self) -> bool {
        let is_cpu = |device: DLDevice| device.device_type == DLDeviceType(DeviceKind::Cpu as u32);
        // SAFETY: the struct is live, and its version says where its fields are.
        unsafe {
            match self {
                Self::Versioned(managed) => {
                    (*managed.as_ptr()).version.major == VERSION.major
                        && is_cpu((*managed.as_ptr()).dl_tensor.device)
                }
                Self::Legacy(managed) => is_cpu((*managed.as_ptr()).dl_tensor.device),
            }
        }
    }

    /// Renames `capsule`, which by the protocol makes the managed tensor ours.
    ///
    /// # Safety
    /// These must be the contents of `capsule`, which must still be open.
    #[inline(always)]
    unsafe fn claim(self, capsule: &Bound<'_, PyAny>) -> Claimed {
        let used = match self {
            Self::Versioned(_) => DLManagedTensorVersioned::USED_NAME,
            Self::Legacy(_) => DLManagedTensor::USED_NAME,
        };
        // SAFETY: the name is static. The call fails only for what is no valid capsule.
        unsafe { ffi::PyCapsule_SetName(capsule.as_ptr(), used.as_ptr()) };
        Claimed(self)
    }
}

/// A managed tensor that is ours, and leaks unless it is [taken](Self::take).
#[must_use]
pub(crate) struct Claimed(Contents);

impl Claimed {
    /// The tensor, which keeps `producer` alive too, and whether it is marked as a copy. If it is
    /// invalid, its deleter has run by the time this fails.
    #[inline(always)]
    pub(crate) fn take(self, producer: Option<&Bound<'_, PyAny>>) -> PyResult<(Tensor, bool)> {
        // SAFETY: the managed tensor is live and ours, and a claim is taken once.
        unsafe {
            match self.0 {
                Contents::Versioned(managed) => {
                    let is_copied = is_flagged_as_copy(managed);
                    Ok((take_over(managed, producer)?, is_copied))
                }
                Contents::Legacy(managed) => Ok((take_over(managed, producer)?, false)),
            }
        }
    }
}

/// Makes the managed tensor in `capsule` ours. Of threads that race for it, all but one fail.
#[inline(always)]
pub(crate) fn claim(capsule: &Bound<'_, PyAny>) -> PyResult<Claimed> {
    // SAFETY: the capsule is open.
    open(capsule, |contents| unsafe { contents.claim(capsule) })
}

/// Like [`claim`], but leaves a tensor that is not on the CPU where it is.
#[inline]
pub(crate) fn claim_if_on_cpu(capsule: &Bound<'_, PyAny>) -> PyResult<Option<Claimed>> {
    // SAFETY: the capsule is open.
    open(capsule, |contents| unsafe { contents.is_on_cpu().then(|| contents.claim(capsule)) })
}

/// Takes the tensor out of `capsule`.
#[inline]
pub(crate) fn consume(capsule: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    Ok(claim(capsule)?.take(None)?.0)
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
pub(crate) unsafe fn peek(capsule: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let holder = || owner::holding(capsule.clone());
    // SAFETY: the struct is live while the capsule is open; the elements are the caller's concern.
    let describe = |contents| unsafe {
        match contents {
            Contents::Versioned(managed) => adopt(managed, holder),
            Contents::Legacy(managed) => adopt(managed, holder),
        }
    };
    Ok(open(capsule, describe)??)
}
