//! A plain call and its gradient. What is unusual about either is left to a `dlbridge._step.Step`.

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyList, PyTuple};
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit};

use super::Arrays;
use super::plain::{Plain, arguments_with, is_of};
use crate::py_once::{PyOnce, intern};
use crate::python::daemon;
use crate::python::frameworks::Framework;
use crate::python::tree::{Flatten, Outline, is_float, is_plain, placed};

#[pyclass(frozen, name = "_PlainStep", module = "dlbridge")]
pub(crate) struct PlainStep {
    /// A `dlbridge._function.Function`, and its `Plain`.
    function: Py<PyAny>,
    plain: Py<PyTuple>,
    /// That of the arguments, all of whose leaves are operands.
    outline: Option<Py<Outline>>,
    /// The operands that need gradients.
    #[pyo3(get)]
    wanted: Py<PyTuple>,
    /// The `Evaluator` that gives a pullback, unless the user's `backward` is to be called.
    #[pyo3(get)]
    compiled: Option<Py<PyAny>>,
    #[pyo3(get)]
    shares: bool,
    /// The results' outline, and each one's shape and dtype. Of compiled code, the whole `Form`.
    form: PyOnce<Py<PyTuple>>,
    general: PyOnce<Py<PyAny>>,
}

impl PlainStep {
    /// `None` unless the arguments can be given again as they are now, and the function has a
    /// `backward` or has been compiled for them.
    pub(super) fn of<'py>(
        function: &Bound<'py, PyAny>,
        plain: &Plain<'_, 'py>,
        outline: Option<Outline>,
        count: usize,
        kwargs: &Bound<'py, PyDict>,
        wanted: Vec<usize>,
    ) -> PyResult<Option<Bound<'py, Self>>> {
        let py = function.py();
        let is_lasting = |it: &&Py<PyAny>| it.is(kwargs) || is_plain(it.bind(py));
        if !outline.as_ref().is_none_or(|outline| outline.others().iter().all(is_lasting))
            || !kwargs.values().iter().all(|value| is_plain(&value))
        {
            return Ok(None);
        }
        let wanted = PyTuple::new(py, wanted)?;
        let compiled = match plain.compiled_forms.cast::<PyDict>() {
            Ok(forms) => match &outline {
                Some(outline) => forms.get_item((outline.key(py)?, (), &wanted))?,
                None => forms.get_item((count, (), &wanted))?,
            },
            Err(_) => None,
        };
        if compiled.is_none() && plain.backward.is_none() {
            return Ok(None);
        }
        let step = Self {
            function: function.clone().unbind(),
            plain: plain.members.clone().unbind(),
            outline: outline.map(|outline| Py::new(py, outline)).transpose()?,
            wanted: wanted.unbind(),
            compiled: compiled.map(Bound::unbind),
            shares: plain.copy == Some(false),
            form: PyOnce::new(),
            general: PyOnce::new(),
        };
        Bound::new(py, step).map(Some)
    }

    /// The function's result, which the caller's autograd follows.
    pub(super) fn take<'py>(
        step: Bound<'py, Self>,
        take_step: &Py<PyAny>,
        mut operands: Arrays<'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = step.py();
        operands.insert(0, step.clone().into_any());
        let results = take_step.bind(py).call1(PyTuple::new(py, operands)?)?;
        step.get().outline_of_results(py)?.get().filled(py, results.extract()?)
    }

    fn outline_of_results<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, Outline>> {
        let not_run = || PyRuntimeError::new_err("the step has not been taken");
        Ok(self.form.get(py).ok_or_else(not_run)?.bind(py).get_item(0)?.cast_into()?)
    }

    fn outline(&self) -> Option<&Outline> {
        self.outline.as_ref().map(Py::get)
    }

    /// Gives `arrays` to the function's framework. Errors name an operand, and for a seed, the first.
    fn take_in<'a, 'py: 'a>(
        &self,
        plain: &Plain<'_, 'py>,
        arrays: impl Iterator<Item = (usize, &'a Bound<'py, PyAny>)>,
        may_write: bool,
    ) -> PyResult<Arrays<'py>> {
        // The function may write or keep what it is given, and a derivative needs it as it was.
        let (mut crossing, copy) = (plain.inward()?, plain.copy.or(may_write.then_some(true)));
        let path = |py, at| self.outline().map_or(Ok(format!("args[{at}]")), |it| it.path(py, at));
        let give = |(at, x): (usize, &Bound<'py, PyAny>)| {
            let given = crossing.give(x, copy, false);
            given.map_err(|error| placed(x.py(), error, "wrap", path(x.py(), at)))
        };
        arrays.map(give).collect()
    }

    /// The arrays in what the function has returned, and the form.
    fn results_in<'py>(
        &self,
        plain: &Plain<'_, 'py>,
        result: Bound<'py, PyAny>,
        operands: &[Bound<'py, PyAny>],
    ) -> PyResult<(Arrays<'py>, Bound<'py, PyTuple>)> {
        let (py, inside) = (result.py(), plain.inward()?.0.target);
        if let Ok((leaves, outline)) = Flatten::run(&result, plain.of_results, "wrap", "result")
            // Python's floats are results of a step too, also in containers without arrays.
            && outline.others().iter().all(|it| is_plain(it.bind(py)) && !is_float(it.bind(py)))
            && let Some(specs) = leaves.iter().map(|x| spec_of(x, &*inside)).collect::<Option<Vec<_>>>()
        {
            return Ok((leaves, (outline, specs).into_pyobject(py)?));
        }
        self.general(py, operands.to_vec())?.call_method1("results_in", (result,))?.extract()
    }

    /// The wanted gradients among what `backward` has given, if each is there and just like its input.
    fn usual_gradients_in<'py>(
        &self,
        plain: &Plain<'_, 'py>,
        given: &Bound<'py, PyAny>,
        inputs: &[Bound<'py, PyAny>],
    ) -> PyResult<Option<Arrays<'py>>> {
        let (py, inside) = (given.py(), plain.inward()?.0.target);
        let leaves = match (self.outline(), given.cast_exact::<PyTuple>()) {
            (None, Ok(all)) if all.len() == inputs.len() => all.iter().enumerate().collect(),
            (None, _) => return Ok(None),
            (Some(outline), _) => {
                let both = [("args", Some(given)), ("kwargs", None)].into_py_dict(py)?;
                outline.leaves_in(both.into_any(), plain.of_results.split, true, None)?
            }
        };
        let mut found = vec![None; inputs.len()];
        for (at, gradient) in leaves.into_iter().filter(|(_, it)| !it.is_none()) {
            let [Some(ours), Some(theirs)] = [&gradient, &inputs[at]].map(|x| spec_of(x, &*inside))
            else {
                return Ok(None);
            };
            if ours.0.ne(theirs.0)? || ours.1.ne(theirs.1)? || found[at].replace(gradient).is_some()
            {
                return Ok(None);
            }
        }
        let wanted = self.wanted.bind(py).iter();
        Ok(wanted.map(|at| found[at.extract::<usize>().ok()?].take()).collect())
    }

    /// Calls the user's `backward`, given a seed for each result.
    fn gradients<'py>(
        &self,
        plain: &Plain<'_, 'py>,
        operands: &[Bound<'py, PyAny>],
        seeds: &[Bound<'py, PyAny>],
        may_write: bool,
    ) -> PyResult<Arrays<'py>> {
        let py = plain.members.py();
        let inputs = self.take_in(plain, operands.iter().enumerate(), may_write)?;
        let seeds = self.take_in(plain, seeds.iter().map(|seed| (0, seed)), may_write)?;
        let seeds = match plain.is_backward_native {
            true => seeds.into_bound_py_any(py)?,
            false => self.outline_of_results(py)?.get().filled(py, seeds)?,
        };
        let (args, kwargs) = arguments_with(py, self.outline(), &inputs)?;
        let all = PyTuple::new(py, [&[seeds], args.as_slice()].concat())?;
        let mut given = plain.backward.call(all, kwargs.as_ref())?;
        if args.len() == 1
            && !given.is_instance_of::<PyTuple>()
            && !given.is_instance_of::<PyList>()
        {
            given = (given,).into_bound_py_any(py)?;
        }
        if let Ok(Some(gradients)) = self.usual_gradients_in(plain, &given, &inputs) {
            return Ok(gradients);
        }
        let general = self.general(py, operands.to_vec())?;
        general.call_method1("gradients_in", (given, inputs))?.extract()
    }
}

/// The shape and the dtype of an array of this framework.
fn spec_of<'py>(
    x: &Bound<'py, PyAny>,
    framework: &dyn Framework,
) -> Option<(Bound<'py, PyAny>, Bound<'py, PyAny>)> {
    let (py, x) = (x.py(), Some(x).filter(|x| is_of(x, framework))?);
    x.getattr(intern!(py, "shape")).ok().zip(x.getattr(intern!(py, "dtype")).ok())
}

#[pymethods]
impl PlainStep {
    /// The results, and the pullback of a compiled function.
    #[pyo3(signature = (operands, /))]
    fn forward<'py>(
        &self,
        operands: &Bound<'py, PyTuple>,
    ) -> PyResult<(Arrays<'py>, Option<Bound<'py, PyAny>>)> {
        daemon::guard_this_thread();
        let (py, operands) = (operands.py(), operands.as_slice());
        let plain = Plain::of(self.plain.bind(py))?;
        let inputs = self.take_in(&plain, operands.iter().enumerate(), plain.may_write)?;
        let (mut results, pullback, form): (Arrays<'py>, _, Bound<'py, PyTuple>) =
            if let Some(compiled) = &self.compiled {
                compiled.bind(py).call1((inputs, PyList::empty(py)))?.extract()?
            } else {
                let (args, kwargs) = arguments_with(py, self.outline(), &inputs)?;
                drop(inputs);
                let result = plain.function.call(args, kwargs.as_ref())?;
                self.results_in(&plain, result, operands).map(|(all, form)| (all, None, form))?
            };
        let _ = self.form.set(py, form.unbind());
        let path = |at| self.outline_of_results(py)?.get().path(py, at);
        plain.give_each_back(&mut results, operands, plain.has_new_results, path)?;
        Ok((results, pullback))
    }

    /// The wanted gradients. The seeds are by the positions of their results.
    #[pyo3(signature = (operands, seeds, pullback, /))]
    fn backward<'py>(
        &self,
        operands: Arrays<'py>,
        seeds: &Bound<'py, PyDict>,
        pullback: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Arrays<'py>> {
        daemon::guard_this_thread();
        let (py, values) = (seeds.py(), seeds.values().iter().collect::<Vec<_>>());
        let plain = Plain::of(self.plain.bind(py))?;
        let are_new = plain.has_new_results && (pullback.is_some() || plain.is_backward_native);
        let mut gradients = if let Some(pullback) = pullback {
            let given = self.take_in(&plain, values.iter().map(|seed| (0, seed)), false)?;
            pullback.call1((seeds.keys().iter().zip(given).into_py_dict(py)?,))?.extract()?
        } else if self.general.get(py).is_none()
            && values.len() == self.outline_of_results(py)?.get().leaf_count
        {
            self.gradients(&plain, &operands, &values, !are_new)?
        } else {
            let general = self.general(py, operands.clone())?;
            return general.call_method1("backward", (operands, seeds, pullback))?.extract();
        };
        plain.give_each_back(&mut gradients, &operands, are_new, |_| Ok("a derivative".into()))?;
        Ok(gradients)
    }

    /// The same as a `Step`.
    #[pyo3(signature = (operands, /))]
    fn general<'py>(&self, py: Python<'py>, operands: Arrays<'py>) -> PyResult<Bound<'py, PyAny>> {
        daemon::guard_this_thread();
        let Self { function, outline, wanted, compiled, form, .. } = self;
        let make = || {
            let members = (function, outline, operands, wanted, compiled, form.get(py));
            py.import("dlbridge._step")?.call_method1("like_plain_step", members).map(Bound::unbind)
        };
        Ok(self.general.get_or_try_init(py, make)?.bind(py).clone())
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.function)?;
        visit.call(&self.plain)?;
        visit.call(&self.outline)?;
        visit.call(&self.compiled)?;
        visit.call(self.form.peek())?;
        visit.call(self.general.peek())
    }
}
