//! Comparing the values of two tensors.

mod blocks;
mod runs;

use blocks::Blocks;
use runs::Test;

use super::{Encoding, Region, check_cast};
use crate::error::during;
use crate::layout::{LayoutBuf, broadcast_shapes, checked_size};
use crate::{DType, Error, Result, Tensor};

/// How far apart two values may be: `|a - b| <= atol + rtol * |b|`. The default is NumPy's.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Tolerance {
    /// The allowance relative to the second value.
    pub rtol: f64,
    /// The absolute allowance.
    pub atol: f64,
    /// Whether a NaN is close to a NaN.
    pub equal_nan: bool,
}

impl Default for Tolerance {
    fn default() -> Self {
        Self { rtol: 1e-5, atol: 1e-8, equal_nan: false }
    }
}

impl Tolerance {
    pub(crate) const EXACT: Self = Self { rtol: 0.0, atol: 0.0, equal_nan: false };
}

impl Tensor {
    /// Whether the shapes and all values are equal. The data types may differ, and NaN equals
    /// nothing.
    ///
    /// ```
    /// # use dlbridge::Tensor;
    /// let row = Tensor::from_array([1u8, 2]);
    /// assert!(row.equals(&Tensor::from_array([1f32, 2.]))?);
    /// assert!(!row.equals(&row.unsqueeze(0)?)?);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the tensors differ in lanes, or only one holds handles.
    #[doc(alias = "equal")]
    pub fn equals(&self, other: &Self) -> Result<bool> {
        during("equals", || {
            Ok(self.shape() == other.shape() && self.allclose(other, Tolerance::EXACT)?)
        })
    }

    /// Whether all values are within `tolerance` of those of `other`, after broadcasting the two.
    ///
    /// ```
    /// # use dlbridge::{Tensor, Tolerance};
    /// let (single, double) = (Tensor::from_array([0.1f32]), Tensor::from_array([0.1f64]));
    /// assert!(single.allclose(&double, Tolerance::default())? && !single.equals(&double)?);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`equals`](Self::equals), or if the shapes do not broadcast, or a tolerance is
    /// negative or NaN.
    pub fn allclose(&self, other: &Self, tolerance: Tolerance) -> Result<bool> {
        during("allclose", || {
            allclose([(self, Encoding::PLAIN), (other, Encoding::PLAIN)], tolerance, || true)
        })
    }
}

/// [`equals`](Tensor::equals), with tensors that it cannot compare counted as unequal.
///
/// ```
/// # use dlbridge::Tensor;
/// assert_eq!(Tensor::from_array([[1, 2], [3, 4]]).transposed(), Tensor::from_array([[1, 3], [2, 4]]));
/// ```
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.equals(other).unwrap_or(false)
    }
}

/// `goes_on` is asked now and then. If it says no, the result means nothing.
pub(crate) fn allclose(
    sides: [(&Tensor, Encoding); 2],
    tolerance: Tolerance,
    goes_on: impl FnMut() -> bool,
) -> Result<bool> {
    let Tolerance { rtol, atol, .. } = tolerance;
    if !(rtol >= 0.0 && atol >= 0.0) {
        return Err(Error::invalid(format!(
            "rtol is {rtol} and atol is {atol}; make both 0 or more"
        )));
    }
    let sides = sides.map(|(tensor, encoding)| Region::of(tensor).encoded(encoding));
    let shape = broadcast_shapes(sides[0].layout.shape, sides[1].layout.shape)?;
    let (len, _) = checked_size(&shape, DType::U8)?;
    let (test, mut layouts) = (
        Test::new(sides.map(|side| side.dtype().lane()), tolerance),
        [LayoutBuf::new(), LayoutBuf::new()],
    );
    let mut formats = test.formats.map(DType::of_lane);
    for ((side, format), layout) in sides.iter().zip(&mut formats).zip(&mut layouts) {
        *format = format.with_lanes(sides[0].dtype().lanes())?;
        check_cast(side.dtype(), *format)?;
        side.layout.broadcast(&shape, layout)?;
    }
    if len == 0 {
        return Ok(true);
    }
    let sides = [sides[0].part(&layouts[0]), sides[1].part(&layouts[1])];
    Blocks::new(sides, formats)?.all(|a, b| test.holds(a, b), goes_on)
}
