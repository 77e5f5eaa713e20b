//! A DLPack producer that says whatever a test wants, and counts calls of its deleter.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use dlbridge::ffi::{DLManagedTensor, DLManagedTensorVersioned, DLTensor, DlpackFlags, VERSION};
use dlbridge::{DType, Device, Result, Tensor};

/// A description of host memory that borrows its arrays.
pub fn describe(data: *mut u8, dtype: DType, shape: &[usize], strides: &[isize]) -> DLTensor {
    DLTensor {
        data: data.cast(),
        device: Device::CPU.into(),
        ndim: shape.len() as i32,
        dtype: dtype.into(),
        shape: shape.as_ptr().cast_mut().cast(),
        strides: strides.as_ptr().cast_mut().cast(),
        byte_offset: 0,
    }
}

/// A contiguous `float32` tensor on a device whose memory nothing may touch.
pub fn unreadable(device: Device, shape: &[usize], byte_offset: u64) -> Tensor {
    assert!(!device.is_host_accessible());
    let raw = describe(ptr::without_provenance_mut(0x1000), DType::F32, shape, &[]);
    let raw = DLTensor { device: device.into(), strides: ptr::null_mut(), byte_offset, ..raw };
    // SAFETY: the shape is there, and the host never reads such a device.
    unsafe { Tensor::from_unowned(&raw, DlpackFlags::empty()) }.unwrap()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Abi {
    Versioned,
    Legacy,
}

pub const ABIS: [Abi; 2] = [Abi::Versioned, Abi::Legacy];

#[derive(Clone, Default)]
pub struct Counter(Arc<AtomicUsize>);

impl Counter {
    pub fn get(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }

    pub fn bump(&self) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }

    fn to_context(&self) -> *mut c_void {
        Arc::into_raw(self.0.clone()).cast_mut().cast()
    }
}

unsafe extern "C" fn delete_versioned(managed: *mut DLManagedTensorVersioned) {
    // SAFETY: `import` boxed the struct, and leaked the counter into it.
    Counter(unsafe { Arc::from_raw(Box::from_raw(managed).manager_ctx.cast()) }).bump();
}

unsafe extern "C" fn delete_legacy(managed: *mut DLManagedTensor) {
    // SAFETY: as above.
    Counter(unsafe { Arc::from_raw(Box::from_raw(managed).manager_ctx.cast()) }).bump();
}

/// Imports `int32[2, 3]` of 0 to 5, in a buffer that counts on to 7, after `edit` has had its way.
/// An edit that passes validation must stay inside that buffer. The legacy ABI drops the version
/// and the flags.
pub fn import(
    abi: Abi,
    edit: impl FnOnce(&mut DLManagedTensorVersioned),
) -> (Result<Tensor>, Counter) {
    static VALUES: [i32; 8] = [0, 1, 2, 3, 4, 5, 6, 7];
    let deleted = Counter::default();
    let mut managed = DLManagedTensorVersioned {
        version: VERSION,
        manager_ctx: deleted.to_context(),
        deleter: Some(delete_versioned),
        flags: DlpackFlags::empty(),
        dl_tensor: describe(VALUES.as_ptr().cast_mut().cast(), DType::I32, &[2, 3], &[3, 1]),
    };
    edit(&mut managed);
    let DLManagedTensorVersioned { dl_tensor, manager_ctx, .. } = managed;
    let legacy = DLManagedTensor { dl_tensor, manager_ctx, deleter: Some(delete_legacy) };
    // SAFETY: the struct is given up, and the values are static and never written.
    let imported = unsafe {
        match abi {
            Abi::Versioned => Tensor::from_dlpack(Box::into_raw(Box::new(managed))),
            Abi::Legacy => Tensor::from_dlpack_legacy(Box::into_raw(Box::new(legacy))),
        }
    };
    (imported, deleted)
}

/// For the `shape` and `strides` fields.
pub fn per_axis(values: &'static [i64]) -> *mut i64 {
    values.as_ptr().cast_mut()
}
