//! A producer whose memory is exactly as large as its descriptor needs, so that
//! AddressSanitizer sees any access outside it.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use dlbridge::ffi::{
    DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned, DLPackVersion, DLTensor,
    DlpackFlags, VERSION,
};
use dlbridge::{DType, Device, DeviceKind, Tensor};

use crate::input::{Descriptor, Oddity};
use crate::model::{Model, is_small};

const MAX_BYTES: i128 = 1 << 16;

pub struct Memory(*mut [u8]);

// SAFETY: the fuzzer reads it only between calls into dlbridge.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: it is a leaked box.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

impl Memory {
    fn new(len: usize, seed: u8) -> Self {
        let byte =
            |at: usize| ((at + usize::from(seed)).pow(2).wrapping_mul(0x9e37_79b9) >> 24) as u8;
        Self(Box::into_raw((0..len).map(byte).collect()))
    }

    pub fn address(&self) -> usize {
        self.0.addr()
    }

    pub fn snapshot(&self) -> Vec<u8> {
        // SAFETY: nothing writes meanwhile.
        unsafe { &*self.0 }.to_vec()
    }
}

/// The least first bit and the greatest last bit of the elements, counted from the first element.
pub fn span(shape: &[usize], strides: &[isize], bits: usize) -> (i128, i128) {
    if shape.contains(&0) {
        return (0, 0);
    }
    let bounded = |reach: i128| reach.clamp(-1 << 90, 1 << 90) * bits as i128;
    let reaches = (shape.iter().zip(strides))
        .map(|(&extent, &stride)| bounded((extent as i128 - 1) * stride as i128));
    reaches.fold((0, bits as i128), |(low, high), reach| (low + reach.min(0), high + reach.max(0)))
}

fn row_major(shape: &[usize]) -> Vec<isize> {
    let inner = |axis: usize| {
        shape[axis + 1..].iter().fold(1isize, |len, &extent| len.saturating_mul(extent as isize))
    };
    (0..shape.len()).map(inner).collect()
}

unsafe fn release(context: *mut c_void) {
    // SAFETY: `import` leaked this reference.
    drop(unsafe { Arc::from_raw(context.cast::<Memory>()) });
}

unsafe extern "C" fn delete_versioned(managed: *mut DLManagedTensorVersioned) {
    // SAFETY: `import` boxed the struct.
    unsafe { release(Box::from_raw(managed).manager_ctx) }
}

unsafe extern "C" fn delete_legacy(managed: *mut DLManagedTensor) {
    // SAFETY: `import` boxed the struct.
    unsafe { release(Box::from_raw(managed).manager_ctx) }
}

/// Imports what `descriptor` says. Elements for which there is no memory are put on a device that
/// the host cannot read. Until the deleter runs, the memory has a second reference.
pub fn import(descriptor: &Descriptor) -> (Option<Tensor>, Arc<Memory>) {
    let Descriptor { dtype, ref axes, has_strides, is_legacy, oddity, .. } = *descriptor;
    let (shape, mut strides): (Vec<_>, Vec<_>) =
        axes.0.iter().map(|(extent, stride)| (extent.0 as usize, stride.0)).unzip();
    if !has_strides {
        strides = row_major(&shape);
    }
    let known = match dtype.known().map(|known| if is_legacy { known.unpadded() } else { known }) {
        Some(DType::U1) if is_legacy => Some(DType::BOOL),
        known => known,
    };
    let bits = known.map_or(8, DType::bits);
    let (low, high) = span(&shape, &strides, bits);
    let (below, above) = ((7 - low) / 8 + i128::from(descriptor.misalignment / 8), (high + 7) / 8);
    let fits = below + above <= MAX_BYTES;
    let len = if fits { below + above } else { 0 };
    let memory = Arc::new(Memory::new(len as usize, descriptor.seed));

    let unreadable = [DeviceKind::Rocm, DeviceKind::Vulkan][usize::from(descriptor.seed % 2)];
    let mut flags = DlpackFlags::empty();
    flags.set(DlpackFlags::IS_SUBBYTE_TYPE_PADDED, dtype.is_padded);
    let mut version = VERSION;
    let mut raw = DLTensor {
        data: memory.0.cast(),
        device: if fits { Device::CPU } else { Device::new(unreadable, 0) }.into(),
        ndim: shape.len() as i32,
        dtype: dtype.raw,
        shape: shape.as_ptr().cast_mut().cast(),
        strides: if has_strides { strides.as_ptr().cast_mut().cast() } else { ptr::null_mut() },
        byte_offset: below as u64,
    };
    let mut is_as_planned = fits;
    match oddity {
        Some(Oddity::Version(major, minor)) => version = DLPackVersion { major, minor },
        Some(Oddity::Rank(rank @ (..0 | 65..))) => raw.ndim = rank,
        Some(Oddity::NullShape) => raw.shape = ptr::null_mut(),
        Some(Oddity::MisalignedShape) => raw.shape = raw.shape.wrapping_byte_add(1),
        Some(Oddity::NullData) => raw.data = ptr::null_mut(),
        Some(Oddity::ByteOffset(offset)) => {
            (raw.byte_offset, raw.device) = (offset, Device::new(unreadable, 0).into());
            is_as_planned = false;
        }
        Some(Oddity::Device(kind, id)) if fits => {
            raw.device = DLDevice { device_type: DLDeviceType(kind.into()), device_id: id.into() };
        }
        Some(Oddity::ReadOnly) => flags.insert(DlpackFlags::READ_ONLY),
        Some(Oddity::Copied) => flags.insert(DlpackFlags::IS_COPIED),
        _ => {}
    }

    let (dl_tensor, manager_ctx) = (raw, Arc::into_raw(memory.clone()).cast_mut().cast());
    // SAFETY: the arrays are as long as any valid rank says, and host elements lie in the memory.
    let imported = unsafe {
        if is_legacy {
            let managed = DLManagedTensor { dl_tensor, manager_ctx, deleter: Some(delete_legacy) };
            Tensor::from_dlpack_legacy(Box::into_raw(Box::new(managed)))
        } else {
            let deleter = Some(delete_versioned as _);
            let managed =
                DLManagedTensorVersioned { version, manager_ctx, deleter, flags, dl_tensor };
            Tensor::from_dlpack(Box::into_raw(Box::new(managed)))
        }
    };
    match &imported {
        Ok(tensor) => {
            assert_eq!((Some(tensor.dtype()), tensor.shape()), (known, &shape[..]));
            assert_eq!(tensor.is_readonly(), !is_legacy && oddity == Some(Oddity::ReadOnly));
            if is_as_planned && is_small(&shape) {
                let expected = Model::strided(below * 8, &shape, &strides, bits);
                assert_eq!(crate::observe(tensor, &memory), Some(expected));
            }
        }
        Err(error) => {
            let is_sound = fits && oddity.is_none() && known.is_some() && is_small(&shape);
            assert!(!is_sound || shape.len() > dlbridge::MAX_RANK, "{error}");
        }
    }
    (imported.ok(), memory)
}
