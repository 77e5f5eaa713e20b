//! Finding the leaves of a tree. Each node is visited once, however often it occurs.

use pyo3::exceptions::{PyMemoryError, PyRecursionError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyComplex, PyFloat, PyInt, PyString};
use rustc_hash::FxHashMap;

use super::container::{Container, Values};
use super::outline::{Branch, Outline, Part};
use super::{path_of, placed};
use crate::py_once::intern;
use crate::python::frameworks::{ArrayType, Route};
use crate::python::heap;
use crate::python::values::errors::{raise, with_operation_name};
use crate::storage::{try_push, try_with_capacity};

/// Every walk of an outline is recursive.
const MAX_DEPTH: usize = 500;

/// Whether x is a framework's tensor, and not merely something that one can be made of.
#[pyfunction]
#[pyo3(signature = (x, /))]
pub(crate) fn _is_tensor(x: &Bound<'_, PyAny>) -> PyResult<bool> {
    with_operation_name("convert_tree", || is_tensor(x, ArrayType::of(x)?))
}

pub(super) fn is_tensor(x: &Bound<'_, PyAny>, kind: &ArrayType) -> PyResult<bool> {
    let py = x.py();
    Ok(match kind.route {
        Some(Route::Table(_) | Route::Scalar) => false,
        Some(_) => true,
        None => {
            let class = x.get_type();
            kind.exporter().is_some()
                || class.hasattr(intern!(py, "__dlpack__"))?
                || class.hasattr(intern!(py, "__cuda_array_interface__"))?
                || class.hasattr(intern!(py, "to_dlpack"))?
                    && !class.hasattr(intern!(py, "__array__"))?
        }
    })
}

/// Such an array is a leaf by any rule, so Python need not be asked.
#[inline]
pub(crate) fn is_surely_numeric(x: &Bound<'_, PyAny>, kind: &ArrayType) -> bool {
    !matches!(kind.route, Some(Route::Refused { .. } | Route::Scalar))
        && kind.framework.is_some_and(|framework| framework.is_surely_numeric(x))
}

#[inline]
pub(crate) fn is_float(x: &Bound<'_, PyAny>) -> bool {
    x.is_exact_instance_of::<PyFloat>() || x.is_exact_instance_of::<PyComplex>()
}

/// One of `dlbridge._containers.PLAIN_TYPES`.
#[inline]
pub(crate) fn is_plain(x: &Bound<'_, PyAny>) -> bool {
    x.is_none()
        || x.is_exact_instance_of::<PyInt>()
        || x.is_exact_instance_of::<PyString>()
        || x.is_exact_instance_of::<PyBool>()
        || x.is_exact_instance_of::<PyBytes>()
        || is_float(x)
}

#[derive(Clone, Copy)]
pub(crate) struct Rules<'a, 'py> {
    /// Asked of what is no container.
    pub is_leaf: &'a Bound<'py, PyAny>,
    /// `dlbridge._containers.split`, or one like it.
    pub split: &'a Bound<'py, PyAny>,
    /// Whether a leaf that is repeated is listed once.
    pub ties: bool,
    /// Whether `is_leaf` is asked about Python's floats.
    pub floats: bool,
    /// Whether lists and dicts are built anew even if they have no leaves.
    pub renews_lists: bool,
}

impl<'a, 'py> Rules<'a, 'py> {
    pub(crate) fn new(is_leaf: &'a Bound<'py, PyAny>, split: &'a Bound<'py, PyAny>) -> Self {
        Self { is_leaf, split, ties: true, floats: false, renews_lists: false }
    }
}

pub(crate) struct Flatten<'a, 'py> {
    rules: Rules<'a, 'py>,
    outline: Outline,
    leaves: Values<'py>,
    /// By address. Each node is kept, so that no other gets that.
    done: FxHashMap<usize, (Bound<'py, PyAny>, Part)>,
    /// How many leaves have been listed that no later one may be tied to.
    untied: usize,
    /// After a failure, the keys that lead to it, from the last on.
    trail: Values<'py>,
}

/// The containers that lead to a node.
struct Ancestor<'a> {
    address: usize,
    container: &'a Container,
    /// Which of its values leads on.
    at: usize,
    parent: Option<&'a Ancestor<'a>>,
}

impl<'a> Ancestor<'a> {
    fn and_above(this: Option<&'a Self>) -> impl Iterator<Item = &'a Self> {
        std::iter::successors(this, |ancestor| ancestor.parent)
    }
}

impl<'a, 'py> Flatten<'a, 'py> {
    #[inline]
    fn new(rules: Rules<'a, 'py>, operation: &'static str, root: &'static str) -> Self {
        let (outline, done) = (Outline::new(operation, root), FxHashMap::default());
        Self { rules, outline, leaves: Vec::new(), done, untied: 0, trail: Vec::new() }
    }

    /// Like [`run`](Self::run) on a dict of two items, which is spared. Errors name no path.
    #[inline]
    pub(crate) fn run_on_pair(
        items: [(&Bound<'py, PyString>, &Bound<'py, PyAny>); 2],
        rules: Rules<'a, 'py>,
        operation: &'static str,
    ) -> PyResult<(Values<'py>, Outline)> {
        let mut walk = Self::new(rules, operation, "");
        let parts = vec![walk.visit(items[0].1, None)?, walk.visit(items[1].1, None)?];
        let container =
            Container::Dict(items.map(|(key, _)| key.clone().into_any().unbind()).into());
        let top = walk.outline.add_branch(Branch { container, parts })?;
        Ok((walk.leaves, walk.outline.with_top(top)))
    }

    /// The leaves of `tree`, and the rest of it. Errors name the operation, and a path from `root`.
    #[inline]
    pub(crate) fn run(
        tree: &Bound<'py, PyAny>,
        rules: Rules<'a, 'py>,
        operation: &'static str,
        root: &'static str,
    ) -> PyResult<(Values<'py>, Outline)> {
        let mut walk = Self::new(rules, operation, root);
        match walk.visit(tree, None) {
            Ok(top) => Ok((walk.leaves, walk.outline.with_top(top))),
            Err(error) if error.is_instance_of::<PyRecursionError>(tree.py()) => Err(error),
            Err(error) => {
                walk.trail.reverse();
                Err(placed(tree.py(), error, operation, path_of(tree.py(), root, walk.trail)))
            }
        }
    }

    fn visit(&mut self, node: &Bound<'py, PyAny>, parent: Option<&Ancestor<'_>>) -> PyResult<Part> {
        if is_plain(node) && !(self.rules.floats && is_float(node)) {
            return Ok(Part::Kept(node.clone().unbind()));
        }
        if let Some((_, part)) = self.done.get(&node.as_ptr().addr()) {
            return Ok(part.clone_ref(node.py()));
        }
        heap::require_reserve()?;
        let untied = self.untied;
        let part = match Container::of_built_in(node) {
            Some((container, values)) => self.visit_values(node, container, values, parent)?,
            None => self.visit_any_other(node, parent)?,
        };
        if self.untied == untied && parent.is_some() {
            self.done.try_reserve(1).map_err(|_| PyMemoryError::new_err(()))?;
            self.done.insert(node.as_ptr().addr(), (node.clone(), part.clone_ref(node.py())));
        }
        Ok(part)
    }

    #[inline]
    fn visit_any_other(
        &mut self,
        node: &Bound<'py, PyAny>,
        parent: Option<&Ancestor<'_>>,
    ) -> PyResult<Part> {
        let kind = ArrayType::of(node)?;
        if !is_surely_numeric(node, kind) {
            if !is_tensor(node, kind)?
                && let Some((container, values)) = Container::of_other(node, self.rules.split)?
            {
                return self.visit_values(node, container, values, parent);
            }
            if !self.rules.is_leaf.call1((node,))?.is_truthy()? {
                return Ok(Part::Kept(node.clone().unbind()));
            }
        }
        // Whether two equal numbers are one object can differ from run to run.
        self.untied += usize::from(!self.rules.ties || is_float(node));
        try_push(&mut self.leaves, node.clone())?;
        Ok(self.outline.add_leaf())
    }

    fn visit_values(
        &mut self,
        node: &Bound<'py, PyAny>,
        container: Container,
        values: Values<'py>,
        parent: Option<&Ancestor<'_>>,
    ) -> PyResult<Part> {
        let address = node.as_ptr().addr();
        for (depth, ancestor) in Ancestor::and_above(parent).enumerate() {
            if ancestor.address == address || depth + 1 == MAX_DEPTH {
                return Err(self.endless(node, ancestor)?);
            }
        }
        let mut parts = try_with_capacity(values.len())?;
        for (at, value) in values.iter().enumerate() {
            let this = Ancestor { address, container: &container, at, parent };
            let part = self.visit(value, Some(&this));
            parts.push(part.inspect_err(|_| self.trail.extend(container.key(node.py(), at)))?);
        }
        let is_renewed =
            self.rules.renews_lists && matches!(container, Container::List | Container::Dict(_));
        if !is_renewed && parts.iter().all(|part| matches!(part, Part::Kept(_))) {
            return Ok(Part::Kept(node.clone().unbind()));
        }
        Ok(self.outline.add_branch(Branch { container, parts })?)
    }

    #[cold]
    fn endless(&self, node: &Bound<'py, PyAny>, ancestor: &Ancestor<'_>) -> PyResult<PyErr> {
        if ancestor.address != node.as_ptr().addr() {
            return Ok(raise::<PyRecursionError>(format!(
                "the containers are nested more than {MAX_DEPTH} deep; pass a flatter tree"
            )));
        }
        let keys =
            Ancestor::and_above(ancestor.parent).map(|it| it.container.key(node.py(), it.at));
        let mut keys = keys.collect::<PyResult<Vec<_>>>()?;
        keys.reverse();
        let path = path_of(node.py(), self.outline.root, keys)?;
        Ok(raise::<PyValueError>(format!(
            "this is {path} again; break the cycle, or pass its parts"
        )))
    }
}

/// The leaves of the arguments or the result of a wrapped function, and the rest of it.
#[pyfunction]
#[pyo3(signature = (tree, is_leaf, split, is_result, ties, floats, /))]
pub(crate) fn _flatten<'py>(
    tree: &Bound<'py, PyAny>,
    is_leaf: &Bound<'py, PyAny>,
    split: &Bound<'py, PyAny>,
    is_result: bool,
    ties: bool,
    floats: bool,
) -> PyResult<(Values<'py>, Outline)> {
    let (rules, root) = (
        Rules { ties, floats, ..Rules::new(is_leaf, split) },
        if is_result { "result" } else { "" },
    );
    with_operation_name("wrap", || Flatten::run(tree, rules, "wrap", root))
}
