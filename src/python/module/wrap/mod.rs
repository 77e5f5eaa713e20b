//! The crossings of `wrap`.

pub(super) mod placement;
pub(super) mod plain;
pub(super) mod step;

use pyo3::prelude::*;
use pyo3::types::PyList;

use super::conversion::{Conversion, Keywords};
use crate::CopyMode;
use crate::handover::Writes;
use crate::python::casts::is_inexact;
use crate::python::frameworks::{ArrayType, Framework, Habit, catalogue};
use crate::python::protocols::numpy::Api;
use crate::python::tree::placed;
use crate::python::values::arguments::Argument;
use crate::python::values::errors::{COPY_REQUIRED, with_operation_name};

type Arrays<'py> = Vec<Bound<'py, PyAny>>;

/// `convert`, as `wrap` needs it.
struct Crossing(Conversion);

impl Crossing {
    #[inline]
    fn new<'py>(
        to: Argument<'_, 'py>,
        like: Argument<'_, 'py>,
        device: Argument<'_, '_>,
    ) -> PyResult<Self> {
        Conversion::new(to, like, Keywords { device, ..Keywords::default() }).map(Self)
    }

    /// `Some(false)` still copies a layout that cannot be shared, such as the broadcast that is a sum's
    /// gradient. An array that `is_new` is as good as a copy.
    #[inline]
    fn give<'py>(
        &mut self,
        x: &Bound<'py, PyAny>,
        copy: Option<bool>,
        is_new: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let mut attempt = |copy| {
            let Self(conversion) = self;
            (conversion.request.copy, conversion.request.allow_readonly) =
                (copy, copy == CopyMode::Never);
            if conversion.is_met_by(x, None)? {
                return Ok(x.clone());
            }
            let source = conversion.take(x, false)?;
            let source = if is_new { source.copied("nothing else has it") } else { source };
            // So labels can reach JAX. Floats would lose digits.
            conversion.set_narrowing(!is_inexact(source.dtype()));
            conversion.carry_out(x, source, None)
        };
        match copy {
            None => attempt(CopyMode::IfNeeded),
            Some(true) => attempt(CopyMode::Always),
            Some(false) => attempt(CopyMode::Never).or_else(|error| {
                let is_unshareable =
                    error.is_instance(x.py(), COPY_REQUIRED.class(x.py())?.as_any());
                if is_unshareable { attempt(CopyMode::IfNeeded) } else { Err(error) }
            }),
        }
    }

    /// Like [`give`](Self::give), for a function's result. Those of compiled code and of operators `are_new`.
    #[inline]
    fn give_result<'py>(
        &mut self,
        result: &Bound<'py, PyAny>,
        copy: Option<bool>,
        are_new: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let is_unseen =
            || Api::of_exact_array(result).is_some_and(|api| api.is_sole_holder(result));
        let &ArrayType { framework, habit, .. } = ArrayType::of(result)?;
        if let (Some(framework), Habit::AlwaysOnCpu) = (framework, habit) {
            framework.poll_briefly(result)?;
        }
        let is_compiled = || framework.map_or(Ok(true), |it| it.is_compiling(result.py()));
        match copy {
            None if are_new && is_compiled()? => self.give(result, Some(false), false),
            None if is_unseen() => self.give(result, None, true),
            // It may be memory that the function goes on using.
            None if !is_immutable(framework) => self.give(result, Some(true), false),
            copy => self.give(result, copy, false),
        }
    }
}

/// Makes `error` say that it arose where the function `path` says that this position is.
#[cold]
fn at_position(path: &Bound<'_, PyAny>, position: usize, error: PyErr) -> PyErr {
    placed(path.py(), error, "wrap", path.call1((position,)).and_then(|it| it.extract()))
}

/// `convert` of each array, but 64-bit integers are narrowed if they have to be and fit.
#[pyfunction]
#[pyo3(signature = (arrays, to, copy, device, is_for_compiled_code, path, /))]
pub(super) fn _give<'py>(
    mut arrays: Arrays<'py>,
    to: &Bound<'py, PyAny>,
    copy: Option<bool>,
    device: Argument<'_, 'py>,
    is_for_compiled_code: bool,
    path: &Bound<'py, PyAny>,
) -> PyResult<Arrays<'py>> {
    with_operation_name("wrap", || {
        let mut crossing = Crossing::new(Some(to), None, device)?;
        crossing.0.request.is_for_compiled_code = is_for_compiled_code;
        for (position, x) in arrays.iter_mut().enumerate() {
            *x = crossing.give(x, copy, false).map_err(|it| at_position(path, position, it))?;
        }
        Ok(arrays)
    })
}

/// Replaces the first `count` of a function's results by arrays like `like`.
#[pyfunction]
#[pyo3(signature = (results, count, like, copy, are_new, path, /))]
pub(super) fn _give_back(
    results: &Bound<'_, PyList>,
    count: usize,
    like: &Bound<'_, PyAny>,
    copy: Option<bool>,
    are_new: bool,
    path: &Bound<'_, PyAny>,
) -> PyResult<()> {
    with_operation_name("wrap", || {
        let mut crossing = Crossing::new(None, Some(like), None)?;
        (0..count).try_for_each(|position| {
            // Out of the list, it may have no other reference.
            let result = results.get_item(position)?;
            results.set_item(position, like.py().None())?;
            let given = crossing.give_result(&result, copy, are_new);
            results.set_item(position, given.map_err(|it| at_position(path, position, it))?)
        })
    })
}

/// Whether a built-in framework is known to record nothing on this thread, but perhaps gradients.
#[pyfunction]
#[pyo3(signature = (name, /))]
pub(super) fn _is_idle(py: Python<'_>, name: &str) -> PyResult<bool> {
    with_operation_name("wrap", || catalogue::reserved(name).map_or(Ok(false), |it| it.is_idle(py)))
}

fn is_immutable(framework: Option<&dyn Framework>) -> bool {
    framework.is_some_and(|it| it.target().writes == Writes::AssumesNone)
}
