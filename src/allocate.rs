//! New tensors, on any device that dlbridge can allocate on.

use crate::cuda::{self, Allocation, Queue, Space, Users};
use crate::error::during;
use crate::layout::checked_size;
use crate::storage::{Contents, DEFAULT_ALIGNMENT, Owner, check_alignment};
use crate::tensor::Memory;
use crate::{DType, Device, DeviceKind, ErrorKind, Result, Tensor};

/// What a new tensor is to be like.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Placement {
    pub dtype: DType,
    pub device: Device,
    pub alignment: usize,
}

impl Placement {
    #[inline]
    pub(crate) fn new(dtype: DType, device: Device) -> Self {
        Self { dtype, device, alignment: DEFAULT_ALIGNMENT }
    }

    /// Like `tensor`.
    pub(crate) fn of(tensor: &Tensor) -> Self {
        Self::new(tensor.dtype(), tensor.device().for_copies())
    }

    /// New memory. If it is uninitialised, the caller fills it before anything reads it.
    #[inline]
    pub(crate) fn allocate(self, shape: &[usize], contents: Contents) -> Result<Tensor> {
        let Self { dtype, device, alignment } = self;
        let space = match device.kind() {
            DeviceKind::Cpu => return Tensor::allocate_host(shape, dtype, alignment, contents),
            DeviceKind::Cuda => Space::Device(device.index()),
            DeviceKind::CudaHost => Space::Pinned,
            _ => return Err(ErrorKind::UnreachableDevice { device }.into()),
        };
        check_alignment(alignment)?;
        from_pool(space, shape, dtype, alignment, contents, Users::Anyone)
    }
}

/// New device or pinned memory.
pub(crate) fn from_pool(
    space: Space,
    shape: &[usize],
    dtype: DType,
    alignment: usize,
    contents: Contents,
    users: Users,
) -> Result<Tensor> {
    let (_, nbytes) = checked_size(shape, dtype)?;
    if users == Users::Anyone {
        cuda::make_room()?;
    }
    // Packed elements are written by changing part of a byte, whose other bits should be 0.
    let is_zeroed = nbytes > 0 && (contents == Contents::Zeros || dtype.lane().bits() < 8);
    let (allocation, data) = Allocation::new(space, nbytes, alignment, users)?;
    let owner = Owner::Typed { value: Box::new(allocation), is_exclusive: true };
    // SAFETY: the allocation has `nbytes` at `data`, and is new, so it is ours to clear.
    unsafe {
        let tensor = Tensor::over(
            Memory { data, nbytes, device: space.device(), readonly: false, owner },
            shape,
            dtype,
        )?;
        tensor.block.pending().set_pooled_bytes(nbytes);
        match space {
            Space::Pinned if is_zeroed => data.write_bytes(0, nbytes),
            Space::Device(ordinal) if is_zeroed => {
                Queue::for_step_on(ordinal)?
                    .submit(&[tensor.block.pending()], |work| work.zero(data, nbytes))?;
            }
            _ => {}
        }
        Ok(tensor)
    }
}

impl Tensor {
    /// Like [`zeros`](Self::zeros), on a CUDA device or in [pinned](Device::PINNED) memory as well.
    pub fn zeros_on(shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        during("zeros_on", || Placement::new(dtype, device).allocate(shape, Contents::Zeros))
    }

    /// An uninitialised tensor with the shape, data type and device of `prototype`.
    ///
    /// # Safety
    /// If `ndim` is in `1..=64`, the shape must be NULL or have that many extents.
    #[cfg(feature = "python")]
    pub(crate) unsafe fn allocate_like(prototype: &crate::ffi::DLTensor) -> Result<Self> {
        during("allocate", || {
            // SAFETY: the caller vouches for the shape's length.
            let (shape, dtype, device) = unsafe { crate::dlpack::read_prototype(prototype) }?;
            Placement::new(dtype, device).allocate(shape, Contents::Uninitialized)
        })
    }
}
