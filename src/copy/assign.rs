//! Writing into an existing tensor.

use super::host::{self, Team};
use super::scalar::{stored_form, widest_form};
use super::simd::Simd;
use super::{Encoding, Region, check_cast, device, transfer};
use crate::allocate::Placement;
use crate::cuda::StreamScope;
use crate::error::during;
use crate::layout::LayoutBuf;
use crate::{DType, Device, DeviceKind, Result, Scalar, Tensor, TensorMut};

impl TensorMut<'_> {
    /// Overwrites the elements with those of `src`, which is broadcast to this shape and
    /// [cast](Tensor::astype) to this data type in the same pass. If the two overlap, the result is
    /// that of copying `src` aside first.
    ///
    /// ```
    /// # use dlbridge::{DType, Tensor};
    /// let mut grid = Tensor::zeros(&[2, 2], DType::F32)?;
    /// grid.get_mut()?.copy_from(&Tensor::from_array([1u8, 2]))?;
    /// assert_eq!(grid.as_slice::<f32>()?, [1.0, 2.0, 1.0, 2.0]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the shape does not broadcast, there is no such cast, or memory cannot be had. Nothing has
    /// been written then.
    #[doc(alias = "assign", alias = "copy_")]
    pub fn copy_from(&mut self, src: &Tensor) -> Result<()> {
        during("copy_from", || self.assign(src, Encoding::PLAIN))
    }

    pub(crate) fn assign(&mut self, src: &Tensor, encoding: Encoding) -> Result<()> {
        let (dst, source) = (Region::of(&self.tensor), Region::of(src).encoded(encoding));
        check_cast(source.dtype(), dst.dtype())?;
        let mut broadcast = LayoutBuf::new();
        src.layout().broadcast_for_assignment(dst.layout.shape, &mut broadcast)?;
        let source = source.part(&broadcast);

        if dst.layout.is_empty() {
            return Ok(());
        }
        if source.may_overlap(dst) {
            if source.is_same_as(dst) {
                return Ok(());
            }
            if (src.device(), self.device()) == (Device::CPU, Device::CPU) {
                src.require_host().and(self.tensor.require_host())?;
                // SAFETY: the guard is the right to write, and both are ready on the host.
                if unsafe { host::try_shift(dst, source) } {
                    return Ok(());
                }
            }
            let placement = Placement { dtype: source.dtype(), ..Placement::of(src) };
            return self.assign(&src.duplicate(encoding, placement)?, Encoding::PLAIN);
        }
        // SAFETY: the guard is the right to write, and the source lies elsewhere.
        unsafe { transfer(dst, source) }
    }

    /// Writes `src` to a contiguous tensor, from the element at `start` on.
    ///
    /// # Safety
    /// `src` must lie outside this tensor.
    #[cfg(feature = "extension")]
    pub(crate) unsafe fn place(
        &mut self,
        start: usize,
        src: &Tensor,
        encoding: Encoding,
    ) -> Result<()> {
        use crate::layout::LayoutSink;
        assert!(self.tensor.is_contiguous() && start + src.len() <= self.tensor.len());
        let (dtype, is_on_host) = (self.dtype(), [self.device(), src.device()] == [Device::CPU; 2]);
        // A list's rows are mostly short, and working out a copy takes longer than making it.
        if is_on_host
            && (src.dtype(), encoding) == (dtype, Encoding::PLAIN)
            && dtype.lane().bits() >= 8
            && dtype.lane() != crate::dtype::Lane::Bool
            && src.nbytes() <= 4096
            && let Ok(bytes) = src.as_bytes()
        {
            // SAFETY: the guard is the right to write, the place is inside it, and the source lies elsewhere.
            unsafe {
                let first = self.data_ptr().cast::<u8>().add(start * dtype.size());
                first.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            }
            return Ok(());
        }
        let mut place = LayoutBuf::new();
        place.set_contiguous(src.shape());
        place.offset = start as isize;
        let (dst, src) = (Region::of(&self.tensor).part(&place), Region::of(src).encoded(encoding));
        if dst.layout.is_empty() {
            return Ok(());
        }
        // SAFETY: the guard is the right to write, the place is inside it, and the source lies elsewhere.
        unsafe { transfer(dst, src) }
    }

    /// Overwrites the elements with those in `bytes`, which are in row-major order.
    ///
    /// ```
    /// # use dlbridge::Tensor;
    /// let mut grid = Tensor::from_array([[0u8; 2]; 2]);
    /// grid.get_mut()?.permute(&[1, 0])?.copy_from_bytes(&[1, 2, 3, 4])?;
    /// assert_eq!(grid.as_slice::<u8>()?, [1, 3, 2, 4]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    ///
    /// # Errors
    /// If there are not exactly as many bytes as the tensor has.
    pub fn copy_from_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        during("copy_from_bytes", || {
            // SAFETY: the borrowed tensor is only read, and is gone before this returns.
            let src = unsafe {
                Tensor::borrowing(
                    bytes.as_ptr().cast_mut(),
                    bytes.len(),
                    self.shape(),
                    self.dtype(),
                )
            }?;
            self.assign(&src, Encoding::PLAIN)
        })
    }

    /// Sets every bit of a contiguous tensor to 0.
    #[cfg(feature = "python")]
    pub(crate) fn clear(&mut self) -> Result<()> {
        let nbytes = self.tensor.nbytes();
        if self.device() == Device::CPU && nbytes > 0 {
            self.tensor.require_contiguous()?;
            // SAFETY: a contiguous host tensor has `nbytes` there, and the guard is the right to write.
            unsafe { self.data_ptr().write_bytes(0, nbytes) };
            return Ok(());
        }
        TensorMut {
            tensor: std::borrow::Cow::Owned(self.tensor.reinterpret(&[nbytes], DType::U8)?),
        }
        .fill(0u8)
    }

    /// Sets every element, and every lane of a vector, to `value`.
    ///
    /// ```
    /// # use dlbridge::Tensor;
    /// let mut row = Tensor::from_array([0u8; 2]);
    /// row.get_mut()?.fill(255)?;
    /// assert!(row.get_mut()?.fill(256).is_err());
    /// assert_eq!(row.as_slice::<u8>()?, [255, 255]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the tensor is of integers and `value` is NaN or outside their range, or `value` is complex
    /// and the tensor is not.
    #[doc(alias = "fill_")]
    pub fn fill(&mut self, value: impl Into<Scalar>) -> Result<()> {
        during("fill", || self.fill_with(value.into()))
    }

    fn fill_with(&mut self, value: Scalar) -> Result<()> {
        let (dst, dtype) = (Region::of(&self.tensor), self.dtype());
        if self.device() != Device::CPU || dtype.lanes() > 1 || dtype.is_packed() {
            let (wide, bytes) = widest_form(value, dtype)?;
            return self.repeat(&element_of(&bytes[..wide.size()], wide, dtype)?);
        }
        let (element, simd) = (stored_form(value, dtype)?, Simd::detect());
        dst.tensor.require_host()?;
        dst.prepare_to_write();
        // SAFETY: the guard is the right to write, and the element has the tensor's data type.
        unsafe { host::fill(Team::for_traffic, &dst, &element[..dtype.size()], simd) };
        Ok(())
    }

    /// Like [`assign`](Self::assign) from a host tensor of one element, whose value of this moment is
    /// meant even by a graph that is replayed later.
    pub(crate) fn repeat(&mut self, element: &Tensor) -> Result<()> {
        let tensor = &*self.tensor;
        if tensor.device().kind() != DeviceKind::Cuda || tensor.is_empty() {
            return self.assign(element, Encoding::PLAIN);
        }
        let element = element.astype(tensor.dtype().padded())?;
        // SAFETY: the guard is the right to write.
        StreamScope::new(Some(tensor), [], Device::CPU)?
            .run(|| unsafe { device::fill(Region::of(tensor), &element) })
    }
}

/// A 0-d host tensor of `dtype`, with the `wide` scalar in `bytes` in each lane.
fn element_of(bytes: &[u8], wide: DType, dtype: DType) -> Result<Tensor> {
    let wide = Tensor::from_bytes(bytes, &[], wide)?;
    if dtype.lanes() == 1 {
        return wide.astype(dtype);
    }
    let lanes = wide.broadcast_to(&[dtype.lanes().into()])?.copy()?;
    lanes.reinterpret(&[], wide.dtype().with_lanes(dtype.lanes())?)?.astype(dtype)
}
