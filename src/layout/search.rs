//! Which indices reach a given offset: overlap, and the way back from an offset.
//!
//! All ask for whole numbers, within bounds, whose sum weighted by the strides is a target. That is
//! hard in general, but takes one step for each axis on any layout that views can make.

use arrayvec::ArrayVec;

use super::{Layout, MAX_RANK};

/// How many candidates a search tries before it gives up.
const BUDGET: usize = 1 << 20;

/// The axes of two layouts, and the bytes within their elements.
const MOST_TERMS: usize = 2 * MAX_RANK + 1;

type Terms = ArrayVec<Term, MOST_TERMS>;

struct Term {
    axis: usize,
    weight: i128,
    greatest: i128,
    /// The most that the terms after this one can add.
    reach: i128,
}

struct Search {
    terms: Terms,
    budget: usize,
}

struct GaveUp;

/// The axes of `layout` that move, with weights of `unit` for each element.
fn terms_of(layout: Layout<'_>, unit: usize) -> impl Iterator<Item = Term> {
    (layout.axes().enumerate()).filter(|&(_, (extent, stride))| extent > 1 && stride != 0).map(
        move |(axis, (extent, stride))| Term {
            axis,
            weight: (stride as i128).abs() * unit as i128,
            greatest: extent as i128 - 1,
            reach: 0,
        },
    )
}

impl Search {
    /// Puts the heaviest term first.
    #[inline]
    fn new(terms: impl IntoIterator<Item = Term>) -> Self {
        let mut search = Self { terms: Terms::new(), budget: BUDGET };
        search.terms.extend(terms);
        search.terms.sort_unstable_by_key(|term| -term.weight);
        let mut reach = 0;
        for term in search.terms.iter_mut().rev() {
            term.reach = reach;
            reach += term.weight * term.greatest;
        }
        search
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
    ///
    /// ```
    /// # use dlbridge::Tensor;
    /// assert!(Tensor::from_array(1).broadcast_to(&[2])?.layout().is_self_overlapping());
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    #[inline]
    pub fn is_self_overlapping(self) -> bool {
        !self.is_nested() && !self.is_empty() && self.repeats_an_element()
    }

    /// Whether the axes, from one end or the other, each step over all that came before.
    #[inline]
    fn is_nested(self) -> bool {
        fn in_order(mut axes: impl Iterator<Item = (usize, isize)>) -> bool {
            let mut reach = 0usize;
            axes.all(|(extent, stride)| {
                let is_beyond = stride.unsigned_abs() > reach;
                reach = reach.wrapping_add(stride.unsigned_abs().wrapping_mul(extent - 1));
                is_beyond
            })
        }
        in_order(self.moving_axes().rev()) || in_order(self.moving_axes())
    }

    #[inline(never)]
    fn repeats_an_element(self) -> bool {
        if self.moving_axes().any(|(_, stride)| stride == 0) {
            return true;
        }
        // Two indices collide if their difference, whose first non-zero entry we take to be
        // positive, has offset 0.
        let mut search = Search::new(terms_of(self, 1));
        (0..search.terms.len()).any(|first| {
            let Term { weight, reach, .. } = search.terms[first];
            let unused = &mut [0; MAX_RANK];
            weight <= reach && search.solve(first, 0, 1, true, unused).unwrap_or(true)
        })
    }

    /// An index whose element lies at `offset`: the inverse of [`offset_of`](Self::offset_of).
    ///
    /// `None` if there is none, or if hand-made strides hide it for a million steps.
    ///
    /// ```
    /// # use dlbridge::{Index, Tensor};
    /// let evens = Tensor::from_array([0, 1, 2, 3]).slice(&[Index::step(2)])?;
    /// assert_eq!(evens.layout().index_of(2), Some(vec![1]));
    /// assert_eq!(evens.layout().index_of(1), None);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn index_of(self, offset: isize) -> Option<Vec<usize>> {
        if self.is_empty() {
            return None;
        }
        let (lowest, _) = self.span()?;
        let mut index = vec![0; self.rank()];
        let target = offset as i128 - lowest as i128;
        if !Search::new(terms_of(self, 1)).solve(0, target, 0, false, &mut index).ok()? {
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

/// Whether two non-empty layouts, whose elements have these sizes, have a byte in common. The
/// highest byte of the second lies `distance` above the lowest of the first.
///
/// Strides so tangled that a million steps do not settle it count as having one.
pub(crate) fn share_a_byte(sides: [(Layout<'_>, usize); 2], distance: usize) -> bool {
    // Counting up from the lowest byte and down from the highest, the two must meet.
    let greatest = (sides[0].1 + sides[1].1 - 2) as i128;
    let mut terms: Terms = sides.iter().flat_map(|&(side, size)| terms_of(side, size)).collect();
    terms.push(Term { axis: 0, weight: 1, greatest, reach: 0 });
    terms.sort_unstable_by_key(|term| term.weight);

    // Two terms that together reach every multiple of the lighter one are one term. That leaves a
    // few steps for any two views of one array.
    let mut merged = Terms::new();
    for term in terms {
        let is_continued = |light: &&mut Term| {
            term.weight % light.weight == 0 && term.weight / light.weight <= light.greatest + 1
        };
        match merged.iter_mut().rev().find(is_continued) {
            Some(light) => light.greatest += term.weight / light.weight * term.greatest,
            None => merged.push(term),
        }
    }
    Search::new(merged).solve(0, distance as i128, 0, false, &mut [0; MAX_RANK]).unwrap_or(true)
}
