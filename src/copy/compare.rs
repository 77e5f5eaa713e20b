//! Comparing the values of two tensors, a slab at a time.

use num_complex::Complex;

use super::{Encoding, Region, check_cast, transfer};
use crate::allocate::Placement;
use crate::dtype::Lane;
use crate::error::during;
use crate::layout::{LayoutBuf, broadcast_shapes, checked_size, slabs};
use crate::storage::Contents;
use crate::{DType, Device, Element, Error, Result, Scalar, Tensor};

/// How many scalars of each tensor are held at a time.
const SLAB: usize = 16 << 10;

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

    #[inline]
    fn admits_reals(self, a: f64, b: f64) -> bool {
        let within = ((a - b).abs() <= self.atol + self.rtol * b.abs()) & b.is_finite();
        (a == b) | within | (self.equal_nan & a.is_nan() & b.is_nan())
    }

    /// Exact for integers beyond the 53 bits of an `f64`.
    fn admits(self, a: Scalar, b: Scalar) -> bool {
        if let (Scalar::Int(a), Scalar::Int(b)) = (a, b) {
            return a.abs_diff(b) <= (self.atol + self.rtol * b.unsigned_abs() as f64) as u128;
        }
        let split = |value| match value {
            Scalar::Int(value) => {
                (Complex::from(value as f64), (value - value as f64 as i128) as f64)
            }
            Scalar::Bool(value) => (f64::from(value).into(), 0.0),
            Scalar::Float(value) => (value.into(), 0.0),
            Scalar::Complex(value) => (value, 0.0),
        };
        let ((a, a_rest), (b, b_rest)) = (split(a), split(b));
        (a == b && a_rest == b_rest)
            || (b.is_finite()
                && (a - b + (a_rest - b_rest)).norm() <= self.atol + self.rtol * b.norm())
            || (self.equal_nan && a.is_nan() && b.is_nan())
    }
}

impl Tensor {
    /// Whether the shapes and all values are equal. The data types may differ, and NaN equals
    /// nothing.
    ///
    /// # Errors
    /// If the tensors differ in lanes, or only one holds handles.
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

/// The formats in which both sides are compared, each of which holds its side's values exactly.
fn common_formats(sides: [Lane; 2], tolerance: Tolerance) -> [Lane; 2] {
    let is_exact = tolerance.rtol == 0.0 && tolerance.atol == 0.0;
    if sides[0] == sides[1]
        && (sides[0].is_handle() || is_exact && sides[0].is_integer() && sides[0].bits() >= 8)
    {
        return sides;
    }
    sides.map(|lane| match lane {
        Lane::I64 | Lane::U64 => lane,
        _ if lane.complex_part().is_some() => Lane::C128,
        _ => Lane::F64,
    })
}

/// `goes_on` is asked before each slab. If it says no, the result means nothing.
pub(crate) fn allclose(
    sides: [(&Tensor, Encoding); 2],
    tolerance: Tolerance,
    mut goes_on: impl FnMut() -> bool,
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
    let lanes = sides[0].dtype().lanes();
    let formats = common_formats(sides.map(|side| side.dtype().lane()), tolerance);
    let slab_len = (SLAB / usize::from(lanes)).min(len).max(1);

    let prepare = |which: usize| {
        let dtype = DType::of_lane(formats[which]).with_lanes(lanes)?;
        check_cast(sides[which].dtype(), dtype)?;
        let mut broadcast = LayoutBuf::new();
        sides[which].layout.broadcast(&shape, &mut broadcast)?;
        let placement = Placement { dtype, device: Device::CPU, alignment: 64 };
        Ok::<_, Error>((broadcast, placement.allocate(&[slab_len], Contents::Zeros)?))
    };
    let buffers = [prepare(0)?, prepare(1)?];
    if len == 0 {
        return Ok(true);
    }
    for index in slabs(&shape, slab_len) {
        let load = |which: usize| {
            let (broadcast, buffer) = &buffers[which];
            let mut slab = LayoutBuf::new();
            broadcast.layout().slice(&index, &mut slab)?;
            let loaded = buffer.reinterpret(&slab.shape, buffer.dtype())?;
            // SAFETY: the buffer is ours, and the last slab's view of it is gone.
            unsafe { transfer(Region::of(&loaded), sides[which].part(&slab)) }?;
            loaded.reinterpret(&[loaded.len() * usize::from(lanes)], DType::of_lane(formats[which]))
        };
        if !goes_on() || !slab_is_close(&load(0)?, &load(1)?, tolerance)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn slab_is_close(a: &Tensor, b: &Tensor, tolerance: Tolerance) -> Result<bool> {
    fn all<T: Element>(a: &Tensor, b: &Tensor, admits: impl Fn(T, T) -> bool) -> Result<bool> {
        // No early exit, so that the loop vectorises.
        Ok(a.as_slice()?.iter().zip(b.as_slice()?).fold(true, |all, (&a, &b)| all & admits(a, b)))
    }
    Ok(match (a.dtype(), b.dtype()) {
        (left, right)
            if left == right
                && a.as_bytes()? == b.as_bytes()?
                && (tolerance.equal_nan || left.lane().is_integer() || left.lane().is_handle()) =>
        {
            true
        }
        (DType::F64, DType::F64) => all(a, b, |a, b| tolerance.admits_reals(a, b))?,
        (DType::COMPLEX128, DType::COMPLEX128) => {
            all::<Complex<f64>>(a, b, |a, b| a == b || tolerance.admits(a.into(), b.into()))?
        }
        (left, _) if left.lane().is_handle() => false,
        _ => a.scalars()?.zip(b.scalars()?).all(|(a, b)| tolerance.admits(a, b)),
    })
}
