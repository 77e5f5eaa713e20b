//! What a view should show: a plain list of where its elements lie. It knows nothing of strides.

use dlbridge::Index;

/// Longer lists would slow the search down.
const MAX_LEN: usize = 1 << 12;

#[derive(Debug, Clone, PartialEq)]
pub struct Model {
    pub shape: Vec<usize>,
    /// The first bit of each element, in row-major order.
    pub cells: Vec<i128>,
}

pub fn is_small(shape: &[usize]) -> bool {
    shape.iter().fold(1usize, |len, &extent| len.saturating_mul(extent.max(1))) <= MAX_LEN
}

pub fn resolve(axis: isize, rank: usize) -> Option<usize> {
    (0..rank).find(|&at| axis == at as isize || axis == at as isize - rank as isize)
}

/// The positions that Python's `start:stop:step` picks.
fn picked(start: Option<isize>, stop: Option<isize>, step: isize, extent: usize) -> Vec<usize> {
    let absolute = |at: isize| if at < 0 { at + extent as isize } else { at };
    let (start, stop, all) = (start.map(absolute), stop.map(absolute), 0..extent as isize);
    let between: Vec<_> = match step > 0 {
        true => all.filter(|&at| at >= start.unwrap_or(0) && at < stop.unwrap_or(at + 1)).collect(),
        false => {
            all.rev().filter(|&at| at <= start.unwrap_or(at) && at > stop.unwrap_or(-1)).collect()
        }
    };
    between.into_iter().step_by(step.unsigned_abs()).map(|at| at as usize).collect()
}

impl Model {
    /// Every sum of `first` and one term from each axis.
    fn sums(first: i128, axes: &[Vec<i128>]) -> Self {
        let cells = axes.iter().fold(vec![first], |sums, terms| {
            sums.iter().flat_map(|sum| terms.iter().map(move |term| sum + term)).collect()
        });
        Self { shape: axes.iter().map(Vec::len).collect(), cells }
    }

    /// The elements that a descriptor names.
    pub fn strided(first: i128, shape: &[usize], strides: &[isize], bits: usize) -> Self {
        let axis = |(&extent, &stride): (&usize, &isize)| {
            (0..extent).map(|at| at as i128 * stride as i128 * bits as i128).collect()
        };
        Self::sums(first, &shape.iter().zip(strides).map(axis).collect::<Vec<_>>())
    }

    /// How far along the list each position of `axis` leads.
    fn axis(&self, axis: usize) -> Vec<i128> {
        let inner: usize = self.shape[axis + 1..].iter().product();
        (0..self.shape[axis]).map(|at| (at * inner) as i128).collect()
    }

    fn gather(&self, first: i128, axes: &[Vec<i128>]) -> Self {
        let Self { shape, cells } = Self::sums(first, axes);
        Self { shape, cells: cells.into_iter().map(|at| self.cells[at as usize]).collect() }
    }

    pub fn slice(&self, index: &[Index]) -> Option<Self> {
        let uses_axis = |entry: &&Index| matches!(entry, Index::At(_) | Index::Slice { .. });
        let mut spare = Some(self.shape.len().checked_sub(index.iter().filter(uses_axis).count())?);
        let mut old = (0..self.shape.len()).map(|axis| self.axis(axis));
        let (mut first, mut new) = (0, Vec::new());
        for &entry in index {
            match entry {
                Index::At(at) => {
                    let axis = old.next()?;
                    first += axis[resolve(at, axis.len())?];
                }
                Index::Slice { step: 0, .. } => return None,
                Index::Slice { start, stop, step } => {
                    let axis = old.next()?;
                    let picked = picked(start, stop, step, axis.len());
                    new.push(picked.into_iter().map(|at| axis[at]).collect());
                }
                Index::Ellipsis => new.extend(old.by_ref().take(spare.take()?)),
                _ => new.push(vec![0]),
            }
        }
        new.extend(old);
        (new.len() <= dlbridge::MAX_RANK).then(|| self.gather(first, &new))
    }

    pub fn permute(&self, axes: &[isize]) -> Option<Self> {
        let rank = self.shape.len();
        let axes: Vec<_> = axes.iter().map(|&axis| resolve(axis, rank)).collect::<Option<_>>()?;
        (axes.len() == rank && (0..rank).all(|axis| axes.contains(&axis)))
            .then(|| self.gather(0, &axes.iter().map(|&axis| self.axis(axis)).collect::<Vec<_>>()))
    }

    pub fn broadcast(&self, shape: &[usize]) -> Option<Self> {
        let added = shape.len().checked_sub(self.shape.len())?;
        let axis = |(axis, &extent): (usize, &usize)| match axis.checked_sub(added) {
            Some(old) if self.shape[old] == extent => Some(self.axis(old)),
            Some(old) if self.shape[old] != 1 => None,
            _ => Some(vec![0; extent]),
        };
        let axes: Vec<_> = shape.iter().enumerate().map(axis).collect::<Option<_>>()?;
        (axes.len() <= dlbridge::MAX_RANK).then(|| self.gather(0, &axes))
    }

    /// Whether evenly spaced axes can show these elements in `shape`, which has as many.
    pub fn has_view_as(&self, shape: &[usize]) -> bool {
        let Some(&first) = self.cells.first() else { return true };
        let reshaped = Self { shape: shape.into(), cells: self.cells.clone() };
        let axis = |axis: usize| {
            let next = reshaped.axis(axis).get(1).map_or(first, |&at| self.cells[at as usize]);
            (0..shape[axis] as i128).map(|at| at * (next - first)).collect()
        };
        Self::sums(first, &(0..shape.len()).map(axis).collect::<Vec<_>>()) == reshaped
    }

    pub fn is_self_overlapping(&self) -> bool {
        let mut cells = self.cells.clone();
        cells.sort_unstable();
        cells.windows(2).any(|pair| pair[0] == pair[1])
    }

    /// The runs of adjacent bits that elements of this size cover, in their order.
    pub fn runs(&self, bits: usize) -> Vec<(i128, i128)> {
        let mut runs: Vec<(i128, i128)> = Vec::new();
        for &cell in &self.cells {
            match runs.last_mut() {
                Some((_, end)) if *end == cell => *end += bits as i128,
                _ => runs.push((cell, cell + bits as i128)),
            }
        }
        runs
    }

    /// The elements that lie in `memory`, side by side.
    pub fn read(&self, memory: &[u8], bits: usize) -> Vec<u8> {
        let mut bytes = vec![0; (self.cells.len() * bits).div_ceil(8)];
        for (at, &cell) in self.cells.iter().enumerate() {
            copy_bits(&mut bytes, at * bits, memory, cell as usize, bits);
        }
        bytes
    }

    /// The reverse of [`read`](Self::read).
    pub fn write(&self, memory: &mut [u8], bits: usize, bytes: &[u8]) {
        for (at, &cell) in self.cells.iter().enumerate() {
            copy_bits(memory, cell as usize, bytes, at * bits, bits);
        }
    }
}

fn copy_bits(dst: &mut [u8], to: usize, src: &[u8], from: usize, bits: usize) {
    if (to | from | bits).is_multiple_of(8) {
        return dst[to / 8..][..bits / 8].copy_from_slice(&src[from / 8..][..bits / 8]);
    }
    for (to, from) in (to..).zip(from..from + bits) {
        dst[to / 8] =
            dst[to / 8] & !(1 << (to % 8)) | (src[from / 8] >> (from % 8) & 1) << (to % 8);
    }
}
