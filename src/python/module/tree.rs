//! Converting the leaves of a tree. Those that are one tensor stay one, and small copies are made together.

use std::hash::{Hash, Hasher};

use pyo3::exceptions::{PyMemoryError, PyTypeError};
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use super::conversion::{Conversion, Keywords, Plan, dtype_of};
use crate::copy::{Encoding, is_for_one_thread, on_each};
use crate::handover::{Imported, Sharing, Writes};
use crate::python::heap;
use crate::python::tree::{Flatten, Outline, Rules};
use crate::python::values::arguments::{self, Argument};
use crate::python::values::errors::{raise, with_operation_name};
use crate::python::work::run_on;
use crate::storage::{try_push, try_with_capacity};
use crate::{DType, DTypeKind, Device, Tensor};

/// Two sources that agree on this are one tensor. It holds the memory, so that no other gets its address.
struct Elements(Tensor, Encoding);

impl Elements {
    /// `None` if it has no memory that another could have too.
    fn of(source: &Imported) -> Option<Self> {
        let (tensor, sharing) = (&source.tensor, source.sharing());
        let is_its_own =
            tensor.is_empty() || matches!(sharing, Sharing::Copied(_) | Sharing::Unsure(_));
        (!is_its_own).then(|| Self(tensor.clone(), source.encoding()))
    }

    fn facts(&self) -> impl Eq + Hash {
        let Self(tensor, encoding) = self;
        let first = (tensor.device(), tensor.data_ptr(), tensor.byte_offset());
        (first, tensor.dtype(), tensor.shape(), tensor.strides(), encoding, tensor.is_readonly())
    }
}

impl PartialEq for Elements {
    fn eq(&self, other: &Self) -> bool {
        self.facts() == other.facts()
    }
}

impl Eq for Elements {}

impl Hash for Elements {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.facts().hash(state);
    }
}

/// What has become of a leaf.
enum Outcome<'py> {
    Tied(Bound<'py, PyAny>),
    /// It must occur only once.
    Untied(Bound<'py, PyAny>),
    LikeLeaf(usize),
    /// Its copy is waiting, or its result has been used.
    Absent,
}

/// A copy that is too small for several threads.
struct Waiting<'a> {
    position: usize,
    source: Imported,
    plan: Plan<'a>,
    can_tie: bool,
}

struct Converter<'a, 'py> {
    conversion: &'a Conversion,
    floats: Option<DType>,
    leaves: &'a [Bound<'py, PyAny>],
    outline: &'a Outline,
    outcomes: Vec<Outcome<'py>>,
    /// The first leaf that had them.
    seen: FxHashMap<Elements, usize>,
    waiting: Vec<Waiting<'a>>,
    /// The bytes that those copies read and write.
    traffic: usize,
}

impl<'py> Converter<'_, 'py> {
    /// So that sources which were made only to be copied do not pile up.
    const MOST_TRAFFIC: usize = 16 << 20;

    fn convert(&mut self, position: usize) -> PyResult<()> {
        let py = self.leaves[position].py();
        self.outcomes[position] =
            self.start(position).map_err(|error| self.outline.at_leaf(py, position, error))?;
        if self.traffic > Self::MOST_TRAFFIC {
            self.make_copies(py)?;
        }
        Ok(())
    }

    fn start(&mut self, position: usize) -> PyResult<Outcome<'py>> {
        heap::require_reserve()?;
        let (x, floats, conversion) = (&self.leaves[position], self.floats, self.conversion);
        let cast_for = |dtype| floats.filter(|_| is_float(dtype));
        if conversion.is_met_by(x, None)?
            && (floats.and_then(|_| dtype_of(x)).and_then(cast_for))
                .map_or(Ok(true), |cast| conversion.is_met_by(x, Some(cast)))?
        {
            return Ok(Outcome::Tied(x.clone()));
        }
        let source = conversion.take(x, true)?;
        let plan = conversion.plan(x.py(), &source, cast_for(source.dtype()))?;
        // One unwritable array in two places, as a model's parameters and their first average, says only
        // that the two are equal. Results that can be written have to be two.
        let can_tie = plan.as_ref().is_none_or(|plan| !plan.decision.needs_new_memory())
            || conversion.target.target().writes == Writes::AssumesNone
            || source.tensor.why_unwritable().is_none();
        if let Some(elements) = Elements::of(&source).filter(|_| can_tie) {
            self.seen.try_reserve(1).map_err(|_| PyMemoryError::new_err(()))?;
            let first = *self.seen.entry(elements).or_insert(position);
            if first != position {
                return Ok(Outcome::LikeLeaf(first));
            }
        }
        if let Some(plan) = plan
            && let Some(bytes) =
                plan.traffic_on_host(&source).filter(|&bytes| is_for_one_thread(bytes))
        {
            self.traffic += bytes;
            try_push(&mut self.waiting, Waiting { position, source, plan, can_tie })?;
            return Ok(Outcome::Absent);
        }
        Ok(outcome(conversion.deliver(x, source, plan)?, can_tie))
    }

    fn make_copies(&mut self, py: Python<'py>) -> PyResult<()> {
        let (waiting, traffic) =
            (std::mem::take(&mut self.waiting), std::mem::take(&mut self.traffic));
        let copy = |it: &Waiting<'_>| it.plan.decision.carry_out(it.source.clone());
        let copies = run_on(py, traffic / 2, Device::CPU, || on_each(&waiting, traffic, copy))?;
        for (Waiting { position, plan, can_tie, .. }, copy) in waiting.into_iter().zip(copies) {
            let result = copy
                .map_err(PyErr::from)
                .and_then(|it| self.conversion.deliver_copy(&self.leaves[position], it, plan));
            let result = result.map_err(|error| self.outline.at_leaf(py, position, error))?;
            self.outcomes[position] = outcome(result, can_tie);
        }
        Ok(())
    }

    /// The result for one more place of a leaf, and whether it may have others.
    fn take(&mut self, position: usize) -> PyResult<(Bound<'py, PyAny>, bool)> {
        match &self.outcomes[position] {
            Outcome::Tied(result) => Ok((result.clone(), true)),
            &Outcome::LikeLeaf(first) => self.take(first),
            Outcome::Untied(result) => {
                let result = result.clone();
                self.outcomes[position] = Outcome::Absent;
                Ok((result, false))
            }
            Outcome::Absent => {
                self.convert(position)?;
                self.make_copies(self.leaves[position].py())?;
                self.take(position)
            }
        }
    }
}

fn outcome(result: Bound<'_, PyAny>, can_tie: bool) -> Outcome<'_> {
    if can_tie { Outcome::Tied(result) } else { Outcome::Untied(result) }
}

fn is_float(dtype: DType) -> bool {
    dtype.kind() == DTypeKind::Float && dtype.lanes() == 1
}

/// `convert_tree`, with the Python functions that know arrays and containers.
#[pyfunction]
#[pyo3(signature = (tree, is_array, split, to, like, floats, device, copy, contiguous, narrow, /))]
#[expect(clippy::too_many_arguments, reason = "they are the public function's")]
pub(super) fn _convert_tree<'py>(
    tree: &Bound<'py, PyAny>,
    is_array: &Bound<'py, PyAny>,
    split: &Bound<'py, PyAny>,
    to: Argument<'_, 'py>,
    like: Argument<'_, 'py>,
    floats: Argument<'_, '_>,
    device: Argument<'_, '_>,
    copy: Option<bool>,
    contiguous: bool,
    narrow: bool,
) -> PyResult<Bound<'py, PyAny>> {
    with_operation_name("convert_tree", || {
        let floats = floats.map(arguments::dtype).transpose()?;
        if let Some(dtype) = floats.filter(|&dtype| !is_float(dtype)) {
            return Err(raise::<PyTypeError>(format!(
                "{dtype} is not a floating dtype; pass one such as \"bfloat16\" as floats="
            )));
        }
        let keywords = Keywords { device, copy, contiguous, narrow, ..Keywords::default() };
        let conversion = &Conversion::new(to, like, keywords)?;
        // Changing the result should not change the original, even if its arrays were right already.
        let rules = Rules { renews_lists: true, ..Rules::new(is_array, split) };
        let (leaves, outline) = &Flatten::run(tree, rules, "convert_tree", "tree")?;
        let mut outcomes = try_with_capacity(leaves.len())?;
        outcomes.resize_with(leaves.len(), || Outcome::Absent);
        let (mut seen, waiting) = (FxHashMap::default(), Vec::new());
        seen.try_reserve(leaves.len()).map_err(|_| PyMemoryError::new_err(()))?;
        let mut converter =
            Converter { conversion, floats, leaves, outline, outcomes, seen, waiting, traffic: 0 };
        (0..leaves.len()).try_for_each(|position| converter.convert(position))?;
        converter.make_copies(tree.py())?;
        outline.fill(tree.py(), |position| converter.take(position))
    })
}
