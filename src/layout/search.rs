//! Which indices reach a given offset: self-overlap, and the way back from an offset.
//!
//! Both ask for whole numbers, within bounds, whose sum weighted by the strides is a target. That is
//! hard in general, but takes one step for each axis on any layout that views can make.

use super::{Layout, PerAxis};

/// How many candidates a search tries before it gives up.
const BUDGET: usize = 1 << 20;

struct Term {
    axis: usize,
    weight: i128,
    greatest: i128,
    /// The most that the terms after this one can add.
    reach: i128,
}

struct Search {
    terms: PerAxis<Term>,
    budget: usize,
}

struct GaveUp;

impl Search {
    /// The axes of `layout` with non-zero strides, heaviest first.
    fn new(layout: Layout<'_>) -> Self {
        let mut terms: PerAxis<_> = (layout.axes().enumerate())
            .filter(|&(_, (extent, stride))| extent > 1 && stride != 0)
            .map(|(axis, (extent, stride))| Term {
                axis,
                weight: (stride as i128).abs(),
                greatest: extent as i128 - 1,
                reach: 0,
            })
            .collect();
        terms.sort_unstable_by_key(|term| -term.weight);
        let mut reach = 0;
        for term in terms.iter_mut().rev() {
            term.reach = reach;
            reach += term.weight * term.greatest;
        }
        Self { terms, budget: BUDGET }
    }

    /// Looks for multiples of the terms from `depth` on that sum to `target`. Each lies in
    /// `0..=greatest`, or if `signed` in `-greatest..=greatest`; the first is at least `least`.
    fn solve(
        &mut self,
        depth: usize,
        target: i128,
        least: i128,
        signed: bool,
        found: &mut [usize],
    ) -> Result<bool, GaveUp> {
        let Some(&Term { axis, weight, greatest, reach }) = self.terms.get(depth) else {
            return Ok(target == 0);
        };
        let (floor, undershoot) = if signed { (-greatest, reach) } else { (0, 0) };
        let low = (-(reach - target).div_euclid(weight)).max(floor).max(least);
        let high = (target + undershoot).div_euclid(weight).min(greatest);
        for multiple in low..=high {
            self.budget = self.budget.checked_sub(1).ok_or(GaveUp)?;
            if self.solve(depth + 1, target - multiple * weight, i128::MIN, signed, found)? {
                found[axis] = multiple as usize;
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Layout<'_> {
    /// Whether two indices name the same element, as after a broadcast.
    ///
    /// Hand-made strides so tangled that a million steps do not settle it count as overlapping.
    pub fn is_self_overlapping(self) -> bool {
        if self.is_contiguous() {
            return false;
        }
        if self.moving_axes().any(|(_, stride)| stride == 0) {
            return true;
        }
        // Two indices collide if their difference, whose first non-zero entry we take to be
        // positive, has offset 0.
        let mut search = Search::new(self);
        (0..search.terms.len()).any(|first| {
            let Term { weight, reach, .. } = search.terms[first];
            let unused = &mut [0; super::MAX_RANK];
            weight <= reach && search.solve(first, 0, 1, true, unused).unwrap_or(true)
        })
    }

    /// An index whose element lies at `offset`: the inverse of [`offset_of`](Self::offset_of).
    ///
    /// `None` if there is none, or if hand-made strides hide it for a million steps.
    pub fn index_of(self, offset: isize) -> Option<Vec<usize>> {
        if self.is_empty() {
            return None;
        }
        let (lowest, _) = self.span()?;
        let mut index = vec![0; self.rank()];
        let target = offset as i128 - lowest as i128;
        if !Search::new(self).solve(0, target, 0, false, &mut index).ok()? {
            return None;
        }
        // The search counted each axis from its lowest address.
        for (position, (extent, stride)) in index.iter_mut().zip(self.axes()) {
            if stride < 0 {
                *position = extent - 1 - *position;
            }
        }
        Some(index)
    }
}
