//! Walking nested sequences, down to their numbers and arrays.

use std::collections::VecDeque;

use pyo3::exceptions::{PyMemoryError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyComplex, PyFloat, PyInt, PyList, PyRange, PyTuple, PyType};

use super::run::Run;
use crate::handover::Imported;
use crate::layout::{PerAxis, checked_size};
use crate::python::downcast::Downcast;
use crate::python::frameworks::ArrayType;
use crate::python::object::PyTensor;
use crate::python::protocols::Options;
use crate::python::protocols::numpy::{self, ScalarClass};
use crate::python::transport;
use crate::python::values::arguments;
use crate::python::values::elements::SIGNAL_INTERVAL;
use crate::python::values::errors::{raise, wrong_type};
use crate::python::{heap, import};
use crate::storage::require_room;
use crate::{DType, DTypeKind, MAX_RANK, Scalar};

fn is_plain_sequence(object: &Bound<'_, PyAny>) -> bool {
    object.is_instance_of::<PyList>()
        || object.is_instance_of::<PyTuple>()
        || object.is_instance_of::<PyRange>()
}

/// Whether it is one of Python's own numbers or sequences.
pub(crate) fn is_plain_value(object: &Bound<'_, PyAny>) -> bool {
    is_plain_sequence(object)
        || object.is_instance_of::<PyFloat>()
        || object.is_instance_of::<PyInt>()
        || object.is_instance_of::<PyComplex>()
}

/// Like [`is_plain_value`] for the commonest classes, without their subclasses.
pub(crate) fn is_builtin_value(object: &Bound<'_, PyAny>) -> bool {
    object.is_exact_instance_of::<PyList>()
        || object.is_exact_instance_of::<PyTuple>()
        || object.is_exact_instance_of::<PyFloat>()
        || object.is_exact_instance_of::<PyInt>()
}

fn ragged(shape: &[usize]) -> PyErr {
    raise::<PyValueError>(format!(
        "the nested sequences are ragged, and do not all fit shape {shape:?}; pad them to one length"
    ))
}

pub(super) enum Leaf<'a> {
    /// With the data type that NumPy would take it for.
    Number(Scalar, DType),
    Array(Imported),
    /// In the first walk, an array of which nothing more is needed.
    OnHost(DType),
    Run(&'a Run<'a>),
}

enum Kept<'py> {
    Array(Imported),
    Entries(Bound<'py, PyList>),
}

/// Tells the entries of nested sequences apart.
pub(super) struct Reader<'py> {
    options: Options,
    /// The type of the last NumPy scalar, which spares those after it an import.
    scalar_type: Option<(Bound<'py, PyType>, DType)>,
    /// What the first walk has read of objects that may be costly or impossible to read twice, in order.
    kept: VecDeque<(Bound<'py, PyAny>, Kept<'py>)>,
    pub keeps: bool,
    /// Whether one of Python's own numbers was met.
    pub met_plain_number: bool,
    /// Whether anything with a data type of its own was, NumPy's scalars included.
    pub met_array: bool,
    entries: usize,
    run: Run<'py>,
}

impl<'py> Reader<'py> {
    pub(super) fn new(options: Options) -> Self {
        let kept = VecDeque::new();
        Self {
            options,
            scalar_type: None,
            kept,
            keeps: true,
            met_plain_number: false,
            met_array: false,
            entries: 0,
            run: Run::default(),
        }
    }

    /// `None` for a sequence.
    #[inline]
    fn leaf(&mut self, object: &Bound<'py, PyAny>) -> PyResult<Option<Leaf<'static>>> {
        let py = object.py();
        if let Some(&(_, dtype)) = self
            .scalar_type
            .as_ref()
            .filter(|(class, _)| class.as_type_ptr() == object.get_type_ptr())
        {
            let value = match dtype.kind() {
                DTypeKind::Bool => Scalar::Bool(object.is_truthy()?),
                DTypeKind::Float => Scalar::Float(object.extract()?),
                DTypeKind::Complex => {
                    import::scalar(&py.get_type::<PyComplex>().call1((object,))?)?
                }
                _ => Scalar::Int(py.get_type::<PyInt>().call1((object,))?.extract()?),
            };
            return Ok(Some(Leaf::Number(value, dtype)));
        }
        let value = match arguments::number(object) {
            // An integer of more than 128 bits is too large for any float but this one.
            Err(_) if self.options.dtype.is_some_and(|dtype| !dtype.lane().is_integer()) => {
                Some(Scalar::Float(object.extract()?))
            }
            value => value?,
        };
        let dtype = |value| match value {
            Scalar::Bool(_) => DType::BOOL,
            Scalar::Int(value) if value > i64::MAX.into() => DType::U64,
            Scalar::Int(_) => DType::I64,
            Scalar::Float(_) => DType::F64,
            Scalar::Complex(_) => DType::COMPLEX128,
        };
        match value {
            Some(value) => {
                self.met_plain_number = true;
                Ok(Some(Leaf::Number(value, dtype(value))))
            }
            None if is_plain_sequence(object) => Ok(None),
            None => self.other_leaf(object),
        }
    }

    fn other_leaf(&mut self, object: &Bound<'py, PyAny>) -> PyResult<Option<Leaf<'static>>> {
        let (py, kind) = (object.py(), ArrayType::of(object)?);
        if let Some(class) = ScalarClass::of(object)
            && let Some(value) = class.read(object)
        {
            self.met_array = true;
            return Ok(Some(Leaf::Number(value, class.dtype())));
        }
        let source = match self.kept_of(object) {
            Some(Kept::Entries(_)) => return Ok(None),
            Some(Kept::Array(source)) => {
                let source = source.clone();
                self.kept.pop_front();
                Some(source)
            }
            None => import::array(object, self.options)?
                .map(|it| transport::reachable(object.py(), it))
                .transpose()?,
        };
        let Some(source) = source else {
            // As to NumPy, a sequence is what has a length and items, and no keys.
            let has = |name| object.get_type().hasattr(name);
            if has("__len__")? && has("__getitem__")? && !has("keys")? {
                return Ok(None);
            }
            return Err(wrong_type(
                object,
                "a tensor, a buffer, a number or nested lists of numbers",
            ));
        };
        self.met_array = true;
        let framework = kind.framework.filter(|framework| framework.is_target());
        if framework.is_some_and(|framework| framework.name() == "numpy")
            && source.tensor.ndim() == 0
            && object.is_instance(&py.import("numpy")?.getattr("generic")?)?
        {
            self.scalar_type = Some((object.get_type(), source.dtype()));
            return self.leaf(object);
        }
        if self.keeps && framework.is_none() && !object.is_exact_instance_of::<PyTensor>() {
            self.keep(object, Kept::Array(source.clone()))?;
        }
        Ok(Some(Leaf::Array(source)))
    }

    fn keep(&mut self, object: &Bound<'py, PyAny>, kept: Kept<'py>) -> PyResult<()> {
        heap::require_reserve()?;
        self.kept.try_reserve(1).map_err(|_| PyMemoryError::new_err(()))?;
        self.kept.push_back((object.clone(), kept));
        Ok(())
    }

    /// In the second walk, what the first has kept of `object`.
    fn kept_of(&self, object: &Bound<'py, PyAny>) -> Option<&Kept<'py>> {
        self.kept.front().filter(|(kept, _)| !self.keeps && kept.is(object)).map(|(_, kept)| kept)
    }

    /// The `extent` entries of a sequence of any class, which may give others each time that it is read.
    fn entries_of(
        &mut self,
        sequence: &Bound<'py, PyAny>,
        extent: usize,
    ) -> PyResult<Bound<'py, PyList>> {
        require_room(extent.saturating_mul(size_of::<usize>()))?;
        let entries = PyList::empty(sequence.py());
        for entry in sequence.try_iter()?.take(extent) {
            self.count_entry(sequence.py())?;
            entries.append(entry?)?;
        }
        if self.keeps {
            self.keep(sequence, Kept::Entries(entries.clone()))?;
        }
        Ok(entries)
    }

    /// Calls `visit` with each leaf in order, and checks that together they fit `outline`.
    pub(super) fn read(
        &mut self,
        object: &Bound<'py, PyAny>,
        outline: &mut Outline,
        visit: &mut impl FnMut(Leaf<'_>) -> PyResult<()>,
    ) -> PyResult<()> {
        self.walk(object, outline, 0, visit)?;
        self.end_run(visit)
    }

    fn end_run(&mut self, visit: &mut impl FnMut(Leaf<'_>) -> PyResult<()>) -> PyResult<()> {
        if self.run.len() > 0 {
            visit(Leaf::Run(&self.run))?;
            self.run.clear();
        }
        Ok(())
    }

    #[inline]
    fn count_entry(&mut self, py: Python<'_>) -> PyResult<()> {
        self.entries += 1;
        if self.entries.is_multiple_of(SIGNAL_INTERVAL) { py.check_signals() } else { Ok(()) }
    }

    fn walk(
        &mut self,
        object: &Bound<'py, PyAny>,
        outline: &mut Outline,
        depth: usize,
        visit: &mut impl FnMut(Leaf<'_>) -> PyResult<()>,
    ) -> PyResult<()> {
        if let Some(list) = object.if_exactly::<PyList>() {
            return self.walk_entries(list.len(), list.iter().map(Ok), outline, depth, visit);
        }
        if let Some(tuple) = object.if_exactly::<PyTuple>() {
            return self.walk_entries(tuple.len(), tuple.iter().map(Ok), outline, depth, visit);
        }
        // NumPy's arrays are the commonest, and the first walk need not take them.
        if let Some(api) = numpy::Api::of_exact_array(object) {
            self.met_array = true;
            self.end_run(visit)?;
            let mut shape = PerAxis::new();
            if self.keeps
                && let Some(dtype) = api.describe(object, &mut shape)
            {
                outline.end_in(depth, &shape, dtype)?;
                return visit(Leaf::OnHost(dtype));
            }
            let source = api.take(object)?;
            outline.end_in(depth, source.tensor.shape(), source.dtype())?;
            return visit(Leaf::Array(source));
        }
        let Some(leaf) = self.leaf(object)? else {
            if object.is_instance_of::<PyRange>() {
                return self.walk_entries(object.len()?, object.try_iter()?, outline, depth, visit);
            }
            let (extent, entries) = match self.kept_of(object) {
                Some(Kept::Entries(entries)) => {
                    let entries = entries.clone();
                    self.kept.pop_front();
                    (entries.len(), entries)
                }
                _ => {
                    let extent = object.len()?;
                    (extent, self.entries_of(object, extent)?)
                }
            };
            return self.walk_entries(extent, entries.iter().map(Ok), outline, depth, visit);
        };
        self.end_run(visit)?;
        match &leaf {
            Leaf::Number(_, dtype) => {
                outline.end_in(depth, &[], *dtype)?;
                self.run.start(object, *dtype);
            }
            Leaf::Array(source) => outline.end_in(depth, source.tensor.shape(), source.dtype())?,
            Leaf::OnHost(_) | Leaf::Run(_) => unreachable!("`leaf` gives neither"),
        }
        visit(leaf)
    }

    #[inline(always)]
    fn walk_entries(
        &mut self,
        extent: usize,
        mut entries: impl Iterator<Item = PyResult<Bound<'py, PyAny>>>,
        outline: &mut Outline,
        depth: usize,
        visit: &mut impl FnMut(Leaf<'_>) -> PyResult<()>,
    ) -> PyResult<()> {
        outline.go_on_in(depth, extent)?;
        for _ in 0..extent {
            let entry = entries.next().ok_or_else(|| ragged(&outline.shape))??;
            self.count_entry(entry.py())?;
            // There is a run only once a number has been met, and so once the shape is known.
            if depth + 1 != outline.shape.len() || !self.run.try_add(&entry) {
                self.walk(&entry, outline, depth + 1, visit)?;
            } else if self.run.is_full() {
                self.end_run(visit)?;
            }
        }
        Ok(())
    }
}

/// The shape that the first entries have, and that all others must have.
pub(super) struct Outline {
    pub shape: PerAxis<usize>,
    is_known: bool,
    wanted: Option<DType>,
}

impl Outline {
    pub(super) fn new(wanted: Option<DType>) -> Self {
        Self { shape: PerAxis::new(), is_known: false, wanted }
    }

    fn push(&mut self, extent: usize) -> PyResult<()> {
        self.shape.try_push(extent).map_err(|_| {
            raise::<PyValueError>(format!(
                "the sequence contains itself or is nested more than {MAX_RANK} deep; flatten it"
            ))
        })
    }

    /// Lists that share their rows can describe more than memory holds. Reserving room for every entry,
    /// empty rows included, refuses those before the walk.
    fn complete(&mut self, first: DType) -> PyResult<()> {
        self.is_known = true;
        let entries: PerAxis<_> = self.shape.iter().map(|&extent| extent.max(1)).collect();
        let (_, nbytes) = checked_size(&entries, self.wanted.unwrap_or(first).padded())?;
        Ok(require_room(nbytes)?)
    }

    /// Meets a sequence of `extent` entries at `depth`.
    fn go_on_in(&mut self, depth: usize, extent: usize) -> PyResult<()> {
        if !self.is_known {
            self.push(extent)?;
            return if extent == 0 { self.complete(DType::F64) } else { Ok(()) };
        }
        let fits =
            self.shape.get(depth) == Some(&extent) && (extent > 0 || depth + 1 == self.shape.len());
        if fits { Ok(()) } else { Err(ragged(&self.shape)) }
    }

    /// Meets a leaf of this shape at `depth`.
    #[inline]
    fn end_in(&mut self, depth: usize, inner: &[usize], dtype: DType) -> PyResult<()> {
        if !self.is_known {
            inner.iter().try_for_each(|&extent| self.push(extent))?;
            return self.complete(dtype);
        }
        if self.shape[depth..].iter().eq(inner) { Ok(()) } else { Err(ragged(&self.shape)) }
    }
}
