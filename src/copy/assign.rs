//! Writing into an existing tensor.

use super::{Encoding, Region, check_cast, device, transfer};
use crate::allocate::Placement;
use crate::error::during;
use crate::layout::LayoutBuf;
use crate::tensor::Ordered;
use crate::{DType, Device, DeviceKind, Error, Result, Scalar, Tensor, TensorMut};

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
    pub fn copy_from(&mut self, src: &Tensor) -> Result<()> {
        during("copy_from", || self.assign(src, Encoding::PLAIN))
    }

    pub(crate) fn assign(&mut self, src: &Tensor, encoding: Encoding) -> Result<()> {
        let (dst, source) = (Region::of(&self.tensor), Region::of(src).encoded(encoding));
        check_cast(source.dtype(), dst.dtype())?;
        let mut broadcast = LayoutBuf::new();
        src.layout().broadcast_for_assignment(dst.layout.shape, &mut broadcast)?;
        let source = source.part(&broadcast);

        if dst.layout.is_empty() || source.is_same_as(dst) {
            return Ok(());
        }
        if source.may_overlap(dst) {
            let placement = Placement { dtype: source.dtype(), ..Placement::of(src) };
            return self.assign(&src.duplicate(encoding, placement)?, Encoding::PLAIN);
        }
        // SAFETY: the guard is the right to write, and the source lies elsewhere.
        unsafe { transfer(dst, source) }
    }

    /// Overwrites the elements with those in `bytes`, which are in row-major order.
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
    /// # Errors
    /// If `value` is an integer that an integer tensor cannot hold, or is complex and the tensor
    /// is not.
    pub fn fill(&mut self, value: impl Into<Scalar>) -> Result<()> {
        during("fill", || self.repeat(&element_of(value.into(), self.dtype())?))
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
        Ordered::new(Some(tensor), [], Device::CPU)?
            .run(|| unsafe { device::fill(Region::of(tensor), &element) })
    }
}

/// A 0-d host tensor with `value` in each lane.
fn element_of(value: Scalar, dtype: DType) -> Result<Tensor> {
    let wide = match value {
        Scalar::Bool(value) => Tensor::from_array(value),
        Scalar::Float(value) => Tensor::from_array(value),
        Scalar::Complex(value) => Tensor::from_array(value),
        Scalar::Int(value) => {
            check_integer_fits(value, dtype)?;
            (i64::try_from(value).map(Tensor::from_array))
                .or(u64::try_from(value).map(Tensor::from_array))
                .unwrap_or_else(|_| Tensor::from_array(value as f64))
        }
    };
    if dtype.lanes() == 1 {
        return wide.astype(dtype);
    }
    let lanes = wide.broadcast_to(&[dtype.lanes().into()])?.copy()?;
    lanes.reinterpret(&[], wide.dtype().with_lanes(dtype.lanes())?)?.astype(dtype)
}

/// An integer that is written out in a program is meant as it stands, so it is not wrapped.
pub(crate) fn check_integer_fits(value: i128, dtype: DType) -> Result<()> {
    if !dtype.lane().is_integer() {
        return Ok(());
    }
    let (least, greatest) = dtype.lane().integer_range();
    if !(least..=greatest).contains(&value) {
        return Err(Error::invalid(format!(
            "{value} is outside {least}..={greatest}, the range of {dtype}; use a wider dtype"
        )));
    }
    Ok(())
}
