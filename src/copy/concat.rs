//! Joining tensors.

use super::{Encoding, Region, transfer};
use crate::allocate::Placement;
use crate::error::during;
use crate::layout::{LayoutBuf, LayoutSink, PerAxis, resolve_axis};
use crate::storage::Contents;
use crate::tensor::Ordered;
use crate::{Device, Error, ErrorKind, Result, Tensor};

impl Tensor {
    /// Joins `tensors` along `axis` in a new, contiguous tensor.
    ///
    /// ```
    /// # use dlbridge::Tensor;
    /// let (left, right) = (Tensor::from_array([[1], [4]]), Tensor::from_array([[2, 3], [5, 6]]));
    /// assert_eq!(Tensor::concat([&left, &right], -1)?.as_slice::<i32>()?, [1, 2, 3, 4, 5, 6]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    ///
    /// # Errors
    /// If there are none, or they differ in data type, in device, or in shape other than on `axis`.
    pub fn concat<'a>(tensors: impl IntoIterator<Item = &'a Self>, axis: isize) -> Result<Self> {
        during("concat", || concat(&plain(tensors), axis, None))
    }

    /// Like [`concat`](Self::concat), from any devices to `device`.
    pub fn concat_on<'a>(
        tensors: impl IntoIterator<Item = &'a Self>,
        axis: isize,
        device: Device,
    ) -> Result<Self> {
        during("concat_on", || concat(&plain(tensors), axis, Some(device)))
    }
}

fn plain<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Vec<(&'a Tensor, Encoding)> {
    tensors.into_iter().map(|tensor| (tensor, Encoding::PLAIN)).collect()
}

pub(crate) fn concat(
    parts: &[(&Tensor, Encoding)],
    axis: isize,
    device: Option<Device>,
) -> Result<Tensor> {
    let Some(&(first, encoding)) = parts.first() else {
        return Err(Error::invalid("there is nothing to join; pass at least one tensor"));
    };
    let mut placement = Placement { dtype: encoding.dtype_of(first), ..Placement::of(first) };
    let axis = resolve_axis(axis, first.ndim())?;
    let mut shape: PerAxis<_> = first.shape().iter().copied().collect();
    shape[axis] = 0;
    for &(part, encoding) in parts {
        let (found, expected) = (encoding.dtype_of(part), placement.dtype);
        if found != expected {
            return Err(ErrorKind::DTypeMismatch { found, expected }.into());
        }
        let agrees = |other: usize| other == axis || part.shape()[other] == shape[other];
        if part.ndim() != shape.len() || !(0..shape.len()).all(agrees) {
            let rule = "tensors to be joined may differ only on the joining axis";
            return Err(ErrorKind::ShapeMismatch {
                found: part.shape().into(),
                expected: first.shape().into(),
                rule,
            }
            .into());
        }
        if device.is_none() && !part.device().is_beside(first.device()) {
            let (ours, theirs) = (first.device(), part.device());
            return Err(Error::invalid(format!(
                "the tensors are on {ours} and {theirs}; name the device for the result"
            )));
        }
        shape[axis] = shape[axis].saturating_add(part.shape()[axis]);
    }

    placement.device = device.unwrap_or(placement.device);
    Ordered::new(None, parts.iter().map(|&(part, _)| part), placement.device)?.make(|| {
        let joined = placement.allocate(&shape, Contents::Uninitialized)?;
        let mut place = LayoutBuf::new();
        place.extend(joined.layout().axes());
        for &(part, encoding) in parts {
            place.shape[axis] = part.shape()[axis];
            // SAFETY: the result is new, and the parts' places tile it.
            unsafe {
                transfer(Region::of(&joined).part(&place), Region::of(part).encoded(encoding))
            }?;
            place.offset += place.shape[axis] as isize * place.strides[axis];
        }
        Ok(joined)
    })
}
