//! A shape and a data type, without data.

use std::fmt;

use super::check_rank;
use crate::error::during;
use crate::{DType, Error, ErrorKind, Result};

/// The element count and byte size of a contiguous tensor, if such a tensor can exist.
#[inline(always)]
pub(crate) fn checked_size(shape: &[usize], dtype: DType) -> Result<(usize, usize)> {
    check_rank(shape.len())?;
    // Zero extents are left out, so that an empty tensor's row-major strides fit as well.
    let (mut bound, mut len) = (1usize, 1usize);
    for &extent in shape {
        (bound, len) = (bound.saturating_mul(extent.max(1)), len.wrapping_mul(extent));
    }
    match dtype.bytes_for(bound) {
        Some(nbytes) if isize::try_from(bound).is_ok() => {
            Ok((len, if len == 0 { 0 } else { nbytes }))
        }
        _ => Err(too_large(shape, dtype)),
    }
}

#[cold]
fn too_large(shape: &[usize], dtype: DType) -> Error {
    ErrorKind::TooLarge { shape: shape.into(), dtype }.into()
}

/// The shape and data type of a tensor, checked to be of a size that can be addressed.
///
/// ```
/// use dlbridge::{DType, TensorSpec};
///
/// let spec = TensorSpec::new(&[1, 3, 5], DType::F4_E2M1FN)?;
/// assert_eq!((spec.len(), spec.nbytes()), (15, 8));
/// assert!(spec.has_shape_up_to_leading_ones(&[3, 5]));
/// # Ok::<(), dlbridge::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct TensorSpec {
    shape: Box<[usize]>,
    dtype: DType,
    nbytes: usize,
}

impl TensorSpec {
    /// Describes a tensor.
    ///
    /// # Errors
    /// If there are more than [`MAX_RANK`](crate::MAX_RANK) axes, or the size overflows.
    pub fn new(shape: &[usize], dtype: DType) -> Result<Self> {
        let (_, nbytes) = during("TensorSpec::new", || checked_size(shape, dtype))?;
        Ok(Self { shape: shape.into(), dtype, nbytes })
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.nbytes == 0
    }

    /// The bytes that the elements take when contiguous.
    pub fn nbytes(&self) -> usize {
        self.nbytes
    }

    /// Whether the shape equals `other` once leading extents of 1 are removed from both.
    pub fn has_shape_up_to_leading_ones(&self, other: &[usize]) -> bool {
        let is_one = |extent: &&usize| **extent == 1;
        self.shape.iter().skip_while(is_one).eq(other.iter().skip_while(is_one))
    }
}

impl fmt::Display for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}
