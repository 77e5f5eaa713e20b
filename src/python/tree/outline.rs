//! A tree without its leaves. Whatever has none is kept as it is.

use pyo3::exceptions::{PyIndexError, PyLookupError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyString, PyTuple};
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit};
use rustc_hash::FxHashMap;

use super::container::{Container, Values};
use super::flatten::is_tensor;
use super::{path_of, placed};
use crate::python::daemon;
use crate::python::frameworks::ArrayType;
use crate::storage::{try_push, try_with_capacity};

pub(super) enum Part {
    /// Its position among the leaves.
    Leaf(usize),
    Branch(usize),
    Kept(Py<PyAny>),
}

impl Part {
    #[inline]
    pub(super) fn clone_ref(&self, py: Python<'_>) -> Self {
        match self {
            &Self::Leaf(position) => Self::Leaf(position),
            &Self::Branch(index) => Self::Branch(index),
            Self::Kept(object) => Self::Kept(object.clone_ref(py)),
        }
    }
}

pub(super) struct Branch {
    pub container: Container,
    pub parts: Vec<Part>,
}

#[pyclass(frozen, name = "_Outline", module = "dlbridge")]
pub(crate) struct Outline {
    operation: &'static str,
    /// The start of every path. If it is empty, the first key is.
    pub(super) root: &'static str,
    top: Part,
    /// Each comes after those that it holds, and may be held several times.
    branches: Vec<Branch>,
    #[pyo3(get)]
    pub(crate) leaf_count: usize,
}

/// An object, and whether it may stand in more places than one.
type Filling<'py> = (Bound<'py, PyAny>, bool);

impl Outline {
    #[inline]
    pub(super) fn new(operation: &'static str, root: &'static str) -> Self {
        Self { operation, root, top: Part::Leaf(0), branches: Vec::new(), leaf_count: 0 }
    }

    #[inline]
    pub(super) fn with_top(self, top: Part) -> Self {
        Self { top, ..self }
    }

    #[inline]
    pub(super) fn add_leaf(&mut self) -> Part {
        self.leaf_count += 1;
        Part::Leaf(self.leaf_count - 1)
    }

    #[inline]
    pub(super) fn add_branch(&mut self, branch: Branch) -> crate::Result<Part> {
        try_push(&mut self.branches, branch).map(|()| Part::Branch(self.branches.len() - 1))
    }

    fn parts(&self) -> impl Iterator<Item = &Part> {
        self.branches.iter().flat_map(|branch| &branch.parts).chain([&self.top])
    }

    /// Whether all that leads to a leaf are tuples, lists and dicts.
    pub(crate) fn is_of_built_ins(&self) -> bool {
        !self.branches.iter().any(|branch| matches!(branch.container, Container::Other { .. }))
    }

    /// Where a part is first found, if `is_it` holds for any.
    fn path_to(&self, py: Python<'_>, is_it: impl Fn(&Part) -> bool) -> PyResult<String> {
        let mut leads_there = Vec::with_capacity(self.branches.len());
        let leads = |known: &[Option<usize>], part: &Part| {
            is_it(part) || matches!(*part, Part::Branch(index) if known[index].is_some())
        };
        for branch in &self.branches {
            leads_there.push(branch.parts.iter().position(|part| leads(&leads_there, part)));
        }
        let (mut part, mut keys) = (&self.top, Vec::new());
        while let Part::Branch(index) = *part
            && let Some(at) = leads_there[index].filter(|_| !is_it(part))
        {
            keys.push(self.branches[index].container.key(py, at)?);
            part = &self.branches[index].parts[at];
        }
        path_of(py, self.root, keys)
    }

    /// Makes `error` say that it arose at this leaf.
    #[cold]
    pub(crate) fn at_leaf(&self, py: Python<'_>, position: usize, error: PyErr) -> PyErr {
        placed(py, error, self.operation, self.path(py, position))
    }

    /// The tree with what `leaf` gives for each position.
    #[inline]
    pub(crate) fn fill<'py>(
        &self,
        py: Python<'py>,
        mut leaf: impl FnMut(usize) -> PyResult<Filling<'py>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        // Nothing holds the last.
        let mut built = vec![None; self.branches.len().saturating_sub(1)];
        Ok(self.fill_part(py, &self.top, &mut built, &mut leaf)?.0)
    }

    /// The two trees of [`Flatten::run_on_pair`](super::Flatten::run_on_pair), with these leaves.
    #[inline]
    pub(crate) fn fill_pair<'py>(
        &self,
        py: Python<'py>,
        leaves: &[Bound<'py, PyAny>],
    ) -> PyResult<[Bound<'py, PyAny>; 2]> {
        let (top, inner) = self.branches.split_last().expect("the pair is a branch");
        let mut built = vec![None; inner.len()];
        let mut leaf = |position: usize| Ok((leaves[position].clone(), true));
        let mut fill = |at: usize| self.fill_part(py, &top.parts[at], &mut built, &mut leaf);
        Ok([fill(0)?.0, fill(1)?.0])
    }

    fn fill_part<'py>(
        &self,
        py: Python<'py>,
        part: &Part,
        built: &mut [Option<Bound<'py, PyAny>>],
        leaf: &mut impl FnMut(usize) -> PyResult<Filling<'py>>,
    ) -> PyResult<Filling<'py>> {
        let index = match *part {
            Part::Leaf(position) => return leaf(position),
            Part::Kept(ref object) => return Ok((object.bind(py).clone(), true)),
            Part::Branch(index) => index,
        };
        if let Some(Some(object)) = built.get(index) {
            return Ok((object.clone(), true));
        }
        let Branch { container, parts } = &self.branches[index];
        let (mut values, mut may_repeat) = (try_with_capacity(parts.len())?, true);
        for part in parts {
            let (value, is_repeatable) = self.fill_part(py, part, built, leaf)?;
            values.push(value);
            may_repeat &= is_repeatable;
        }
        let object = container.build(py, values).map_err(|error| {
            let path = self.path_to(py, |part| matches!(*part, Part::Branch(it) if it == index));
            placed(py, error, self.operation, path)
        })?;
        if let Some(slot) = built.get_mut(index).filter(|_| may_repeat) {
            *slot = Some(object.clone());
        }
        Ok((object, may_repeat))
    }

    /// The values that `found` has for the keys of `branch`, in their order.
    fn values_like<'py>(
        &self,
        index: usize,
        found: &Bound<'py, PyAny>,
        split: &Bound<'py, PyAny>,
    ) -> PyResult<Values<'py>> {
        let (py, Branch { container, parts }) = (found.py(), &self.branches[index]);
        let theirs = match Container::of_built_in(found) {
            None if !is_tensor(found, ArrayType::of(found)?)? => Container::of_other(found, split)?,
            built_in => built_in,
        };
        let keys_of =
            |it: &Container, len| (0..len).map(|at| it.key(py, at)).collect::<PyResult<Vec<_>>>();
        let what = match theirs {
            Some((theirs, values))
                if theirs.is_sequence()
                    && container.is_sequence()
                    && values.len() == parts.len() =>
            {
                return Ok(values);
            }
            Some((theirs, values)) => {
                let (keys, by_key) = (keys_of(&theirs, values.len())?, PyDict::new(py));
                keys.iter().zip(values).try_for_each(|(key, it)| by_key.set_item(key, it))?;
                let ordered =
                    keys_of(container, parts.len())?.into_iter().map(|key| by_key.get_item(key));
                let ordered = ordered.collect::<PyResult<Option<Vec<_>>>>()?;
                if let Some(values) = ordered.filter(|_| by_key.len() <= parts.len()) {
                    return Ok(values);
                }
                keys.into_bound_py_any(py)?.to_string()
            }
            None => format!("a {}", found.get_type().name()?),
        };
        let path = self.path_to(py, |part| matches!(*part, Part::Branch(it) if it == index))?;
        let ours = keys_of(container, parts.len())?.into_bound_py_any(py)?;
        Err(PyLookupError::new_err(format!("{path} has {what} in the place of {ours}")))
    }
}

#[pymethods]
impl Outline {
    #[pyo3(signature = (position, /))]
    pub(crate) fn path(&self, py: Python<'_>, position: usize) -> PyResult<String> {
        daemon::guard_this_thread();
        self.path_to(py, |part| matches!(*part, Part::Leaf(it) if it == position))
    }

    #[pyo3(signature = (leaves, /))]
    pub(crate) fn filled<'py>(
        &self,
        py: Python<'py>,
        leaves: Values<'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        daemon::guard_this_thread();
        let missing = || PyIndexError::new_err("the outline has more leaves");
        self.fill(py, |position| Ok((leaves.get(position).ok_or_else(missing)?.clone(), true)))
    }

    /// All that it holds besides leaves and the containers that have any.
    pub(crate) fn others(&self) -> Vec<&Py<PyAny>> {
        self.parts()
            .filter_map(|part| if let Part::Kept(it) = part { Some(it) } else { None })
            .collect()
    }

    /// With these in the places of its own [`others`](Self::others).
    #[pyo3(signature = (others, /))]
    fn with_others(&self, py: Python<'_>, others: Vec<Py<PyAny>>) -> PyResult<Self> {
        daemon::guard_this_thread();
        let mut others = others.into_iter();
        let missing = || PyIndexError::new_err("the outline has more values");
        let mut changed = |part: &Part| match part {
            Part::Kept(_) => others.next().map(Part::Kept).ok_or_else(missing),
            part => Ok(part.clone_ref(py)),
        };
        let branch = |Branch { container, parts }: &Branch| {
            let parts = parts.iter().map(&mut changed).collect::<PyResult<_>>()?;
            Ok(Branch { container: container.clone_ref(py), parts })
        };
        let branches = self.branches.iter().map(branch).collect::<PyResult<_>>()?;
        Ok(Self { top: changed(&self.top)?, branches, ..*self })
    }

    /// Equal for outlines of one structure. `None` if that cannot be told, or if it has numbers, which may
    /// differ at every call.
    pub(crate) fn key<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyTuple>>> {
        daemon::guard_this_thread();
        let mut items = Vec::new();
        for Branch { container, parts } in &self.branches {
            let form = container.form(py)?;
            if form.is_none() {
                return Ok(None);
            }
            items.extend([form, parts.len().into_bound_py_any(py)?]);
        }
        for part in self.parts() {
            items.push(match *part {
                Part::Leaf(position) => position.into_bound_py_any(py)?,
                Part::Branch(index) => (!(index as isize)).into_bound_py_any(py)?,
                Part::Kept(ref object) => match object.bind(py) {
                    it if it.is_none() || it.is_exact_instance_of::<PyString>() => it.clone(),
                    it if it.is_exact_instance_of::<PyBool>() => (it,).into_bound_py_any(py)?,
                    it if (it.is_exact_instance_of::<PyDict>()
                        || it.is_exact_instance_of::<PyTuple>())
                        && it.is_empty()? =>
                    {
                        it.get_type().into_any()
                    }
                    _ => return Ok(None),
                },
            });
        }
        Ok(Some(PyTuple::new(py, items)?).filter(|key| key.hash().is_ok()))
    }

    /// The position of each leaf, with what `tree` has in its place. If it `is_partial`, `None` may stand for
    /// any part of it. A `LookupError` says where it differs, also by what `is_same` says of the others.
    #[pyo3(signature = (tree, split, is_partial, is_same, /))]
    pub(crate) fn leaves_in<'py>(
        &self,
        tree: Bound<'py, PyAny>,
        split: &Bound<'py, PyAny>,
        is_partial: bool,
        is_same: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Vec<(usize, Bound<'py, PyAny>)>> {
        daemon::guard_this_thread();
        let (py, mut leaves, mut seen) = (tree.py(), Vec::new(), FxHashMap::default());
        let mut waiting = vec![(&self.top, tree)];
        while let Some((part, found)) = waiting.pop() {
            match *part {
                _ if is_partial && found.is_none() => {}
                Part::Leaf(position) => leaves.push((position, found)),
                Part::Branch(index) => {
                    if is_partial || seen.insert((index, found.as_ptr()), found.clone()).is_none() {
                        let values = self.values_like(index, &found, split)?;
                        waiting.extend(self.branches[index].parts.iter().zip(values));
                    }
                }
                Part::Kept(ref expected) => {
                    if let Some(is_same) = is_same
                        && !is_same.call1((expected, &found))?.is_truthy()?
                    {
                        let path = self.path_to(py, |it| std::ptr::eq(it, part))?;
                        return Err(PyLookupError::new_err(format!(
                            "{path} is {found:?} in the place of {:?}",
                            expected.bind(py)
                        )));
                    }
                }
            }
        }
        Ok(leaves)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.branches.iter().try_for_each(|branch| branch.container.traverse(&visit))?;
        self.others().into_iter().try_for_each(|object| visit.call(object))
    }
}
