//! Cutting a shape into pieces of bounded size.

use super::{Index, PerAxis};

/// Indices of consecutive slabs that cover a non-empty `shape` in row-major order. Each has at most
/// `limit` elements, which is not 0, and all but the last of a row have more than half that.
pub(crate) fn slabs(shape: &[usize], limit: usize) -> impl Iterator<Item = PerAxis<Index>> {
    // The axes after `cut` stay whole.
    let (mut cut, mut whole) = (shape.len(), 1);
    while cut > 0 && shape[cut - 1] <= limit / whole {
        cut -= 1;
        whole *= shape[cut];
    }
    let step = |axis| if axis + 1 == cut { limit / whole } else { 1 };
    let steps: PerAxis<usize> = (0..cut).map(step).collect();
    let count = shape.iter().zip(&steps).map(|(extent, &step)| extent.div_ceil(step)).product();
    (0..count).map(move |mut slab: usize| {
        let mut index = PerAxis::new();
        for (&extent, &step) in shape.iter().zip(&steps).rev() {
            let pieces = extent.div_ceil(step);
            let start = slab % pieces * step;
            index.push(Index::from(start..(start + step).min(extent)));
            slab /= pieces;
        }
        index.reverse();
        index
    })
}
