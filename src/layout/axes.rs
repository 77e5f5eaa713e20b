//! Reordering, adding, removing, repeating and merging whole axes.

use super::{Layout, LayoutSink, PerAxis, check_rank};
use crate::{Error, ErrorKind, Result};

/// The position of `axis` among `rank` axes, counting from the end if it is negative.
#[inline]
pub(crate) fn resolve_axis(axis: isize, rank: usize) -> Result<usize> {
    let position = if axis < 0 { axis + rank as isize } else { axis } as usize;
    if position < rank {
        Ok(position)
    } else {
        Err(ErrorKind::AxisOutOfRange { axis, rank }.into())
    }
}

fn not_broadcastable(found: &[usize], expected: &[usize]) -> Error {
    let rule = "to broadcast, each trailing extent must be equal or 1";
    ErrorKind::ShapeMismatch { found: found.into(), expected: expected.into(), rule }.into()
}

/// The least shape that both shapes broadcast to.
pub(crate) fn broadcast_shapes(a: &[usize], b: &[usize]) -> Result<PerAxis<usize>> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape: PerAxis<_> = long.iter().copied().collect();
    for (extent, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *extent == 1 {
            *extent = other;
        } else if other != 1 && other != *extent {
            return Err(not_broadcastable(a, b));
        }
    }
    Ok(shape)
}

impl Layout<'_> {
    fn axis(self, position: usize) -> (usize, isize) {
        (self.shape[position], self.strides[position])
    }

    pub(crate) fn permute(self, axes: &[isize], out: &mut impl LayoutSink) -> Result<()> {
        let rank = self.rank();
        let misfit = || {
            Error::invalid(format!(
                "{axes:?} is no order of {rank} axes; name each one exactly once"
            ))
        };
        if axes.len() != rank {
            return Err(misfit());
        }
        let mut seen = 0u64;
        for &axis in axes {
            let position = resolve_axis(axis, rank)?;
            if seen & 1 << position != 0 {
                return Err(misfit());
            }
            seen |= 1 << position;
            out.push(self.axis(position));
        }
        Ok(())
    }

    pub(crate) fn swap_axes(self, a: isize, b: isize, out: &mut impl LayoutSink) -> Result<()> {
        let (a, b) = (resolve_axis(a, self.rank())?, resolve_axis(b, self.rank())?);
        out.extend(self.axes());
        let (shape, strides) = out.axes_mut();
        shape.swap(a, b);
        strides.swap(a, b);
        Ok(())
    }

    pub(crate) fn squeeze(self, axis: isize, out: &mut impl LayoutSink) -> Result<()> {
        let position = resolve_axis(axis, self.rank())?;
        if self.shape[position] != 1 {
            return Err(Error::invalid(format!(
                "axis {axis} of shape {:?} does not have extent 1; index it instead",
                self.shape
            )));
        }
        out.extend(self.axes().take(position).chain(self.axes().skip(position + 1)));
        Ok(())
    }

    pub(crate) fn unsqueeze(self, axis: isize, out: &mut impl LayoutSink) -> Result<()> {
        check_rank(self.rank() + 1)?;
        let position = resolve_axis(axis, self.rank() + 1)?;
        // The row-major stride, for consumers that compare even those that do not matter.
        let next = self.axes().nth(position);
        let stride = next.map_or(1, |(extent, stride)| stride.wrapping_mul(extent as isize));
        out.extend(
            self.axes().take(position).chain([(1, stride)]).chain(self.axes().skip(position)),
        );
        Ok(())
    }

    /// The caller has checked the size of `shape`.
    pub(crate) fn broadcast(self, shape: &[usize], out: &mut impl LayoutSink) -> Result<()> {
        let misfit = || not_broadcastable(self.shape, shape);
        let (added, kept) =
            shape.split_at(shape.len().checked_sub(self.rank()).ok_or_else(misfit)?);
        out.extend(added.iter().map(|&extent| (extent, 0)));
        for ((extent, stride), &wanted) in self.axes().zip(kept) {
            match extent {
                _ if extent == wanted => out.push((extent, stride)),
                1 => out.push((wanted, 0)),
                _ => return Err(misfit()),
            }
        }
        Ok(())
    }

    /// Like [`broadcast`](Self::broadcast), but first drops surplus leading axes of extent 1, as
    /// assignment does in NumPy.
    pub(crate) fn broadcast_for_assignment(
        self,
        shape: &[usize],
        out: &mut impl LayoutSink,
    ) -> Result<()> {
        let surplus = self.rank().saturating_sub(shape.len());
        let dropped = self.shape[..surplus].iter().take_while(|&&extent| extent == 1).count();
        Layout { shape: &self.shape[dropped..], strides: &self.strides[dropped..] }
            .broadcast(shape, out)
    }

    /// This layout, with the row-major stride wherever the stride does not matter.
    pub(crate) fn canonical(self, out: &mut impl LayoutSink) {
        out.set_contiguous(self.shape);
        if !self.is_contiguous() {
            let mut inner = 1;
            for ((extent, stride), slot) in self.axes().rev().zip(out.axes_mut().1.iter_mut().rev())
            {
                *slot = if extent > 1 { stride } else { inner };
                inner = slot.abs().saturating_mul(extent as isize).max(1);
            }
        }
    }

    /// The same elements in the same order, on as few axes as possible.
    pub(crate) fn collapse(self, out: &mut impl LayoutSink) {
        if self.is_empty() {
            return out.push((0, 1));
        }
        for (extent, stride) in self.moving_axes() {
            let (shape, strides) = out.axes_mut();
            match (shape.last_mut(), strides.last_mut()) {
                (Some(outer), Some(step)) if stride.checked_mul(extent as isize) == Some(*step) => {
                    (*outer, *step) = (*outer * extent, stride);
                }
                _ => out.push((extent, stride)),
            }
        }
    }
}
