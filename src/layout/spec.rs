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
    /// ```
    /// # use dlbridge::{DType, TensorSpec};
    /// assert_eq!(TensorSpec::new(&[2, 3], DType::F16)?.to_string(), "float16[2, 3]");
    /// assert!(TensorSpec::new(&[usize::MAX], DType::F16).is_err());
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    ///
    /// # Errors
    /// If there are more than [`MAX_RANK`](crate::MAX_RANK) axes, or the size overflows.
    pub fn new(shape: &[usize], dtype: DType) -> Result<Self> {
        let (_, nbytes) = during("TensorSpec::new", || checked_size(shape, dtype))?;
        Ok(Self { shape: shape.into(), dtype, nbytes })
    }

    /// The extent of each axis.
    ///
    /// ```
    /// # use dlbridge::Tensor;
    /// assert_eq!(Tensor::from_array([[1, 2, 3]]).spec().shape(), [1, 3]);
    /// ```
    #[doc(alias = "dims", alias = "size")]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The type of the elements.
    ///
    /// ```
    /// # use dlbridge::{DType, Tensor};
    /// assert_eq!(Tensor::from_array([true]).spec().dtype(), DType::BOOL);
    /// ```
    #[doc(alias = "kind")]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements.
    ///
    /// ```
    /// # use dlbridge::Tensor;
    /// assert_eq!(Tensor::from_array([[1, 2], [3, 4]]).spec().len(), 4);
    /// ```
    #[doc(alias = "elem_count", alias = "numel")]
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether there are no elements.
    ///
    /// ```
    /// # use dlbridge::Tensor;
    /// assert!(Tensor::from_array([[0u8; 0]; 3]).spec().is_empty());
    /// ```
    pub fn is_empty(&self) -> bool {
        self.nbytes == 0
    }

    /// The bytes that the elements take when contiguous.
    ///
    /// ```
    /// # use dlbridge::{DType, TensorSpec};
    /// assert_eq!(TensorSpec::new(&[3], DType::I4)?.nbytes(), 2);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn nbytes(&self) -> usize {
        self.nbytes
    }

    /// Whether the shape equals `other` once leading extents of 1 are removed from both.
    ///
    /// ```
    /// # use dlbridge::Tensor;
    /// let spec = Tensor::from_array([[1, 2, 3]]).spec();
    /// assert!(spec.has_shape_up_to_leading_ones(&[3]));
    /// assert!(!spec.has_shape_up_to_leading_ones(&[3, 1]));
    /// ```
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
