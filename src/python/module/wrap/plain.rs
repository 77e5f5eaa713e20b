//! The whole of a call that nothing records, with its arrays on the host.

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::step::PlainStep;
use super::{Arrays, Crossing, is_immutable};
use crate::Device;
use crate::py_once::intern;
use crate::python::frameworks::{ArrayType, Framework, Habit, NUMPY, Tracked};
use crate::python::tree::{Flatten, Outline, Rules, is_surely_numeric, placed};
use crate::python::values::arguments::Argument;
use crate::python::values::errors::with_operation_name;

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

pub(super) fn is_of(x: &Bound<'_, PyAny>, framework: &dyn Framework) -> bool {
    ArrayType::of(x).is_ok_and(|kind| kind.framework.is_some_and(|it| it.is(framework)))
}

/// Positional arguments, and any keywords.
pub(super) type Arguments<'py> = (Bound<'py, PyTuple>, Option<Bound<'py, PyDict>>);

/// The arguments that have these `leaves`.
#[inline]
pub(super) fn arguments_with<'py>(
    py: Python<'py>,
    outline: Option<&Outline>,
    leaves: &[Bound<'py, PyAny>],
) -> PyResult<Arguments<'py>> {
    let Some(outline) = outline else { return Ok((PyTuple::new(py, leaves)?, None)) };
    let [args, kwargs] = outline.fill_pair(py, leaves)?;
    Ok((args.cast_into()?, Some(kwargs.cast_into()?)))
}

/// A `dlbridge._function.Plain`.
pub(super) struct Plain<'a, 'py> {
    pub members: &'a Bound<'py, PyTuple>,
    pub function: &'a Bound<'py, PyAny>,
    target: &'a Bound<'py, PyAny>,
    pub copy: Option<bool>,
    pub may_write: bool,
    pub has_new_results: bool,
    is_compiled: bool,
    of_arguments: Rules<'a, 'py>,
    pub of_results: Rules<'a, 'py>,
    detached: &'a Bound<'py, PyAny>,
    apart: &'a Bound<'py, PyAny>,
    pub compiled_forms: &'a Bound<'py, PyAny>,
    pub backward: &'a Bound<'py, PyAny>,
    pub is_backward_native: bool,
}

/// How a call goes on, once its arguments have been looked at.
enum Way<'py> {
    /// With the arguments in the function's framework, and the caller's arrays among the originals.
    Call(Arguments<'py>, Arrays<'py>),
    /// With the function that takes the step, and its operands.
    Step(Bound<'py, PlainStep>, &'static Py<PyAny>, Arrays<'py>),
    General,
}

impl<'a, 'py> Plain<'a, 'py> {
    #[inline]
    pub(super) fn of(members: &'a Bound<'py, PyTuple>) -> PyResult<Self> {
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
            compiled_forms,
            backward,
            is_backward_native,
        ] = <&[_; _]>::try_from(members.as_slice())?;
        Ok(Self {
            members,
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
            compiled_forms,
            backward,
            is_backward_native: is_backward_native.extract()?,
        })
    }

    /// The crossing into the function's framework.
    #[inline]
    pub(super) fn inward(&self) -> PyResult<Crossing> {
        let mut crossing = Crossing::new(Some(self.target), None, None)?;
        crossing.0.request.is_for_compiled_code = self.is_compiled;
        Ok(crossing)
    }

    /// The general way, unless the caller records at most gradients, and all arrays are on the host and
    /// are its own, NumPy's or the function's.
    #[inline]
    fn take_in(
        &self,
        wrapped: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
    ) -> PyResult<Way<'py>> {
        let (py, copy) = (args.py(), self.copy);
        let (mut leaves, outline) = if kwargs.is_empty() && are_distinct_arrays(args.as_slice()) {
            (args.as_slice().to_vec(), None)
        } else {
            let both = [(intern!(py, "args"), args.as_any()), (intern!(py, "kwargs"), kwargs)];
            Flatten::run_on_pair(both, self.of_arguments, "wrap")
                .map(|(all, it)| (all, Some(it)))?
        };
        let mut crossing = self.inward()?;
        let Some(caller) = caller_on_host(&leaves, &*crossing.0.target)? else {
            return Ok(Way::General);
        };
        if !caller.is_idle(py)? || !crossing.0.target.is_on_host_by_default(py)? {
            return Ok(Way::General);
        }
        let (mut wanted, mut take_step) = (Vec::new(), None);
        for (position, leaf) in leaves.iter().enumerate().filter(|(_, it)| is_of(it, caller)) {
            match caller.tracking_of(leaf)? {
                Tracked::No => {}
                Tracked::ForGradient(function) => {
                    wanted.push(position);
                    take_step = Some(function);
                }
                Tracked::Unknown => return Ok(Way::General),
            }
        }
        if let Some(take_step) = take_step {
            if !leaves.iter().all(|leaf| is_of(leaf, caller)) {
                return Ok(Way::General);
            }
            let step = PlainStep::of(wrapped, self, outline, leaves.len(), kwargs, wanted)?;
            return Ok(step.map_or(Way::General, |step| Way::Step(step, take_step, leaves)));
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
        leaves.retain(|leaf| is_of(leaf, caller));
        Ok(Way::Call(arguments_with(py, outline.as_ref(), &given)?, leaves))
    }

    /// Replaces the function's `arrays` by ones like the `operands`, which are on the host.
    #[inline]
    pub(super) fn give_each_back(
        &self,
        arrays: &mut [Bound<'py, PyAny>],
        operands: &[Bound<'py, PyAny>],
        are_new: bool,
        path: impl Fn(usize) -> PyResult<String>,
    ) -> PyResult<()> {
        let mut crossing = Crossing::new(None, leader(operands), None)?;
        crossing.0.assume_like_on_cpu();
        for (position, x) in arrays.iter_mut().enumerate() {
            if !self.detached.is_none() {
                *x = self.detached.call1((&*x,))?;
            }
            *x = (crossing.give_result(x, self.copy, are_new))
                .map_err(|error| placed(x.py(), error, "wrap", path(position)))?;
        }
        Ok(())
    }

    /// `result` in the framework of the `operands`.
    #[inline]
    fn give_back(
        &self,
        mut result: Bound<'py, PyAny>,
        operands: &[Bound<'py, PyAny>],
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, only) = (result.py(), std::slice::from_mut(&mut result));
        if self.copy != Some(false) && are_distinct_arrays(only) {
            self.give_each_back(only, operands, self.has_new_results, |_| Ok("result".into()))?;
            return Ok(result);
        }
        let (mut leaves, outline) = Flatten::run(&result, self.of_results, "wrap", "result")?;
        drop(result);
        // A class's own code may have put other arrays beside those that compiled code has made.
        let are_new = self.has_new_results && (!self.is_compiled || outline.is_of_built_ins());
        self.give_each_back(&mut leaves, operands, are_new, |at| outline.path(py, at))?;
        if self.copy == Some(false) {
            leaves = self.apart.call1((leaves, operands))?.extract()?;
        }
        outline.filled(py, leaves)
    }
}

/// The framework that gets the results, if that is not `inside` and all `leaves` are on the host. NumPy's
/// arrays and those of `inside` are constants beside any other's.
#[inline]
fn caller_on_host(
    leaves: &[Bound<'_, PyAny>],
    inside: &dyn Framework,
) -> PyResult<Option<&'static dyn Framework>> {
    let rank = |it: &dyn Framework| if it.is(&NUMPY) { 0 } else { 2 - u8::from(it.is(inside)) };
    let mut caller: &dyn Framework = &NUMPY;
    for leaf in leaves {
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
    Ok(Some(caller).filter(|caller| !leaves.is_empty() && !caller.is(inside)))
}

/// The result of a call, or else `plain` itself if the general way is needed. That also has the better errors.
#[pyfunction]
#[pyo3(signature = (function, plain, args, kwargs, /))]
pub(crate) fn _call_plainly<'py>(
    function: &Bound<'py, PyAny>,
    plain: &Bound<'py, PyTuple>,
    args: &Bound<'py, PyTuple>,
    kwargs: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, call) = (plain.py(), Plain::of(plain)?);
    match with_operation_name("wrap", || call.take_in(function, args, kwargs)) {
        Ok(Way::Call((args, kwargs), operands)) => {
            call.give_back(call.function.call(args, kwargs.as_ref())?, &operands)
        }
        Ok(Way::Step(step, take_step, operands)) => PlainStep::take(step, take_step, operands),
        Err(error) if !error.is_instance_of::<PyException>(py) => Err(error),
        Ok(Way::General) | Err(_) => Ok(plain.clone().into_any()),
    }
}
