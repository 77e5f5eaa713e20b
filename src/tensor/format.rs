//! Printing a tensor, in bounded time whatever its size.

use std::fmt;

use super::Tensor;
use crate::dtype::Lane;

/// How many entries are shown at each end of a long axis.
const EDGE: usize = 3;
/// How many values and brackets a preview has at most, give or take the closing ones.
const BUDGET: usize = 64;

struct Preview<'a, 'f> {
    tensor: &'a Tensor,
    out: &'a mut fmt::Formatter<'f>,
    budget: usize,
}

impl Preview<'_, '_> {
    fn list(
        &mut self,
        [open, close]: [&str; 2],
        len: usize,
        mut entry: impl FnMut(&mut Self, usize) -> fmt::Result,
    ) -> fmt::Result {
        self.out.write_str(open)?;
        let mut position = 0;
        while position < len {
            if position > 0 {
                self.out.write_str(", ")?;
            }
            if self.budget == 0 || (position == EDGE && len > 2 * EDGE) {
                self.out.write_str("...")?;
                position = if self.budget == 0 { len } else { len - EDGE };
            } else {
                self.budget -= 1;
                entry(self, position)?;
                position += 1;
            }
        }
        self.out.write_str(close)
    }

    fn axis(&mut self, axis: usize, offset: isize) -> fmt::Result {
        let tensor = self.tensor;
        if let Some((extent, stride)) = tensor.layout().axes().nth(axis) {
            return self.list(["[", "]"], extent, |preview, position| {
                preview.axis(axis + 1, offset + position as isize * stride)
            });
        }
        let lane = |preview: &mut Self, lane: usize| {
            // SAFETY: `preview` checked the device, and the offset is that of an element.
            let value = unsafe { tensor.lane_at(offset, lane as u16) };
            match tensor.dtype().lane() {
                Lane::F64 | Lane::C128 => write!(preview.out, "{value:#}"),
                _ => write!(preview.out, "{value}"),
            }
        };
        match tensor.dtype().lanes() {
            1 => lane(self, 0),
            lanes => self.list(["(", ")"], lanes.into(), lane),
        }
    }
}

fn preview(tensor: &Tensor, out: &mut fmt::Formatter<'_>) -> fmt::Result {
    match tensor.require_host() {
        _ if tensor.is_empty() => out.write_str("[]"),
        Ok(()) => Preview { tensor, out, budget: BUDGET }.axis(0, 0),
        Err(_) => out.write_str("..."),
    }
}

/// ```
/// # use dlbridge::Tensor;
/// assert_eq!(
///     Tensor::from_array([[0.5f32, 2.0]]).to_string(),
///     "Tensor([[0.5, 2.0]], shape=[1, 2], dtype=float32, device=cpu)",
/// );
/// ```
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Tensor(")?;
        preview(self, f)?;
        write!(f, ", shape={:?}, dtype={}, device={})", self.shape(), self.dtype(), self.device())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let access = if self.is_readonly() { ", read-only" } else { "" };
        write!(f, "{self} at {:p}, strides {:?}{access}", self.data_ptr(), self.strides())
    }
}
