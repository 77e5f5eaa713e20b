//! The crossings of `wrap`, and the whole of a call that nothing records.

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use super::conversion::{Conversion, Keywords};
use crate::handover::Writes;
use crate::python::casts::is_inexact;
use crate::python::downcast::Downcast;
use crate::python::frameworks::{ArrayType, Framework, Habit, NUMPY, catalogue};
use crate::python::protocols::numpy::Api;
use crate::python::tree::{Flatten, Rules, is_surely_numeric, placed};
use crate::python::values::arguments::Argument;
use crate::python::values::errors::{COPY_REQUIRED, with_operation_name};
use crate::{CopyMode, Device};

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

/// Whether it can be told at once that x is an array of numbers.
#[pyfunction]
#[pyo3(signature = (x, /))]
pub(super) fn _is_surely_numeric(x: &Bound<'_, PyAny>) -> PyResult<bool> {
    with_operation_name("wrap", || Ok(is_surely_numeric(x, ArrayType::of(x)?)))
}

fn is_immutable(framework: Option<&dyn Framework>) -> bool {
    framework.is_some_and(|it| it.target().writes == Writes::AssumesNone)
}

/// The operand beside which the results are.
fn leader<'a, 'py>(operands: &'a [Bound<'py, PyAny>]) -> Argument<'a, 'py> {
    let is_placed = |it: &&Bound<'_, PyAny>| {
        ArrayType::of(it)
            .is_ok_and(|kind| kind.framework.is_some_and(|own| own.is_placed_for_good(it)))
    };
    operands.iter().filter(|_| operands.len() > 1).find(is_placed).or(operands.first())
}

/// Whether these few objects need no outline, which would be a tenth of a small call.
fn are_distinct_arrays(objects: &[Bound<'_, PyAny>]) -> bool {
    const FEW: usize = 8;
    let is_array = |x| ArrayType::of(x).is_ok_and(|kind| is_surely_numeric(x, kind));
    let is_new = |(at, x): (usize, &Bound<'_, PyAny>)| !objects[..at].iter().any(|it| it.is(x));
    objects.len() <= FEW && objects.iter().all(is_array) && objects.iter().enumerate().all(is_new)
}

/// A `dlbridge._function.Plain`.
struct Plain<'a, 'py> {
    function: &'a Bound<'py, PyAny>,
    target: &'a Bound<'py, PyAny>,
    copy: Option<bool>,
    may_write: bool,
    has_new_results: bool,
    is_compiled: bool,
    of_arguments: Rules<'a, 'py>,
    of_results: Rules<'a, 'py>,
    detached: &'a Bound<'py, PyAny>,
    apart: &'a Bound<'py, PyAny>,
}

impl<'a, 'py> Plain<'a, 'py> {
    #[inline]
    fn of(members: &'a Bound<'py, PyTuple>) -> PyResult<Self> {
        let [
            function,
            target,
            copy,
            may_write,
            has_new_results,
            is_compiled,
            is_array,
            is_result,
            split,
            detached,
            apart,
        ] = <&[_; _]>::try_from(members.as_slice())?;
        Ok(Self {
            function,
            target,
            copy: copy.extract()?,
            may_write: may_write.extract()?,
            has_new_results: has_new_results.extract()?,
            is_compiled: is_compiled.extract()?,
            of_arguments: Rules::new(is_array, split),
            of_results: Rules::new(is_result, split),
            detached,
            apart,
        })
    }

    /// The arguments in the function's framework, and the caller's arrays among them. `None` unless the
    /// caller records nothing, and all arrays are on the host and are its own, NumPy's or the function's.
    #[inline]
    fn take_in(
        &self,
        arguments: &Bound<'py, PyAny>,
    ) -> PyResult<Option<(Bound<'py, PyAny>, Arrays<'py>)>> {
        let (py, copy) = (arguments.py(), self.copy);
        let (mut leaves, outline) = match arguments.if_exactly::<PyTuple>().map(|it| it.as_slice())
        {
            Some(all) if are_distinct_arrays(all) => (all.to_vec(), None),
            _ => Flatten::run(arguments, self.of_arguments, "wrap", "")
                .map(|(leaves, it)| (leaves, Some(it)))?,
        };
        let mut crossing = Crossing::new(Some(self.target), None, None)?;
        crossing.0.request.is_for_compiled_code = self.is_compiled;
        let rank = |it: &dyn Framework| match it.is(&NUMPY) {
            true => 0,
            false => 2 - u8::from(it.is(&*crossing.0.target)),
        };
        let mut caller: &dyn Framework = &NUMPY;
        for leaf in &leaves {
            let kind = ArrayType::of(leaf)?;
            let Some(own) = kind.framework.filter(|_| is_surely_numeric(leaf, kind)) else {
                return Ok(None);
            };
            let is_on_host =
                kind.habit == Habit::AlwaysOnCpu || own.device_of(leaf)? == Some(Device::CPU);
            if !is_on_host || rank(own) == 2 && rank(caller) == 2 && !own.is(caller) {
                return Ok(None);
            }
            caller = if rank(own) > rank(caller) { own } else { caller };
        }
        let is_of = |leaf: &Bound<'_, PyAny>, framework: &dyn Framework| {
            ArrayType::of(leaf).is_ok_and(|kind| kind.framework.is_some_and(|it| it.is(framework)))
        };
        if leaves.is_empty() || caller.is(&*crossing.0.target) || !caller.is_idle(py)? {
            return Ok(None);
        }
        for operand in leaves.iter().filter(|leaf| is_of(leaf, caller)) {
            if caller.is_tracked(operand)? {
                return Ok(None);
            }
        }
        if !crossing.0.target.is_on_host_by_default(py)? {
            return Ok(None);
        }
        let is_protected = copy.is_none() && is_immutable(Some(caller)) && self.may_write;
        let mut given = Vec::with_capacity(leaves.len());
        for leaf in &leaves {
            given.push(match is_of(leaf, caller) {
                true if is_protected => crossing.give(leaf, Some(true), false)?,
                false if is_of(leaf, &*crossing.0.target) => leaf.clone(),
                _ => crossing.give(leaf, copy, false)?,
            });
        }
        let arguments = match outline {
            Some(outline) => outline.fill(py, |position| Ok((given[position].clone(), true)))?,
            None => PyTuple::new(py, given)?.into_any(),
        };
        leaves.retain(|leaf| is_of(leaf, caller));
        Ok(Some((arguments, leaves)))
    }

    /// `result` in the framework of the `operands`, which are on the host.
    #[inline]
    fn give_back(
        &self,
        mut result: Bound<'py, PyAny>,
        operands: &[Bound<'py, PyAny>],
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, copy) = (result.py(), self.copy);
        let mut crossing = Crossing::new(None, leader(operands), None)?;
        crossing.0.assume_like_on_cpu();
        let mut give = |leaf: &mut Bound<'py, PyAny>, are_new| {
            if !self.detached.is_none() {
                *leaf = self.detached.call1((&*leaf,))?;
            }
            crossing.give_result(leaf, copy, are_new)
        };
        if copy != Some(false) && are_distinct_arrays(std::slice::from_ref(&result)) {
            return give(&mut result, self.has_new_results)
                .map_err(|error| placed(py, error, "wrap", Ok("result".into())));
        }
        let (mut leaves, outline) = Flatten::run(&result, self.of_results, "wrap", "result")?;
        drop(result);
        // A class's own code may have put other arrays beside those that compiled code has made.
        let are_new = self.has_new_results && (!self.is_compiled || outline.is_of_built_ins());
        for (position, leaf) in leaves.iter_mut().enumerate() {
            *leaf = give(leaf, are_new).map_err(|error| outline.at_leaf(py, position, error))?;
        }
        if copy == Some(false) {
            leaves = self.apart.call1((leaves, operands))?.extract()?;
        }
        outline.fill(py, |position| Ok((leaves[position].clone(), true)))
    }
}

/// The result of a call, or else `plain` itself if the general way is needed. That also has the better errors.
#[pyfunction]
#[pyo3(signature = (plain, args, kwargs, /))]
pub(super) fn _call_plainly<'py>(
    plain: &Bound<'py, PyTuple>,
    args: &Bound<'py, PyTuple>,
    kwargs: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = plain.py();
    let call = Plain::of(plain)?;
    let both =
        (!kwargs.is_empty()).then(|| PyTuple::new(py, [args.as_any(), kwargs])).transpose()?;
    let (arguments, operands) =
        match with_operation_name("wrap", || call.take_in(both.as_ref().unwrap_or(args))) {
            Ok(Some(taken)) => taken,
            Err(error) if !error.is_instance_of::<PyException>(py) => return Err(error),
            _ => return Ok(plain.clone().into_any()),
        };
    let (args, kwargs) = match both {
        Some(_) => arguments.extract::<(Bound<'py, PyTuple>, Option<Bound<'py, PyDict>>)>()?,
        None => (arguments.cast_into()?, None),
    };
    let result = call.function.call(args, kwargs.as_ref())?;
    call.give_back(result, &operands)
}
