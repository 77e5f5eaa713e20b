//! One request to convert: where it goes, and what is asked of it.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyModule, PyString};

use super::exchange::imported;
use crate::cuda::Buffer;
use crate::handover::{Imported, Sharing, Writes};
use crate::py_once::intern;
use crate::python::casts::{Checks, lost_digits};
use crate::python::frameworks::{ArrayType, DLBRIDGE, Export, FrameworkRef, Route, catalogue};
use crate::python::protocols::{Copies, Options, Purpose, capsule};
use crate::python::values::arguments::{self, Argument};
use crate::python::values::devices;
use crate::python::values::errors::{copy_required, raise, type_name, wrong_type};
use crate::python::{deliver, import, transport};
use crate::suggest::did_you_mean;
use crate::{CopyMode, DType, Decision, Device, Request, Tensor};

#[derive(Default)]
pub(super) struct Keywords<'a, 'py> {
    pub dtype: Argument<'a, 'py>,
    pub device: Argument<'a, 'py>,
    pub copy: Option<bool>,
    pub allow_readonly: bool,
    pub contiguous: bool,
    pub narrow: bool,
}

pub(super) struct Conversion {
    pub target: FrameworkRef,
    pub request: Request,
    checks: Checks,
    /// The array in `like=` or the module in `to=`, which can say more than the framework's name does.
    like: Option<Py<PyAny>>,
    /// Whether that is an array, whose device the result is to have.
    is_placed_by_like: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Plan<'a> {
    request: Request,
    pub decision: Decision<'a>,
}

impl Plan<'_> {
    /// The bytes that are read and written, if all there is to do is a copy within ordinary memory.
    pub(super) fn traffic_on_host(&self, Imported { tensor, .. }: &Imported) -> Option<usize> {
        let devices = [tensor.device(), self.decision.memory(), self.decision.device()];
        let is_plain = devices == [Device::CPU; 3] && tensor.uses_if_any().is_none();
        (self.decision.needs_new_memory() && is_plain).then(|| {
            tensor.len().saturating_mul(tensor.dtype().size() + self.decision.dtype().size())
        })
    }
}

impl Conversion {
    #[inline(always)]
    pub(super) fn new<'py>(
        to: Argument<'_, 'py>,
        like: Argument<'_, 'py>,
        keywords: Keywords<'_, '_>,
    ) -> PyResult<Self> {
        let Keywords { dtype, device, copy, allow_readonly, contiguous, narrow } = keywords;
        let request = arguments::request(dtype, device, copy)?;
        let mut request = Request { allow_readonly, contiguous, needs_agreement: true, ..request };
        let (target, mut example) = match (to, like) {
            (Some(to), None) => match to.cast::<PyString>() {
                Ok(name) => (target_named(name)?, None),
                Err(_) => (target_of_module(to)?, Some(to.clone())),
            },
            (None, Some(like)) => (target_like(like)?, Some(like.clone())),
            _ => {
                return Err(raise::<PyTypeError>(
                    "the target is named by to= or by like=; pass exactly one of them",
                ));
            }
        };
        if let Some(device) = device {
            let (py, named) = (device.py(), devices::Named::parse(device)?);
            if named.is_current_gpu() {
                request.device = target.current_gpu(py)?.or(request.device);
            }
            example = target.example_on(py, named.device.kind(), named.index)?.or(example);
        }
        Ok(Self {
            target,
            request,
            checks: if narrow { Checks::Range } else { Checks::Nothing },
            like: example.map(Bound::unbind),
            is_placed_by_like: like.is_some() && device.is_none(),
        })
    }

    #[inline]
    fn like<'py>(&self, py: Python<'py>) -> Argument<'_, 'py> {
        self.like.as_ref().map(|like| like.bind(py))
    }

    /// A copy or a cast within one framework stays where `x` has been put.
    #[inline]
    fn example_for<'a, 'py>(&'a self, x: &'a Bound<'py, PyAny>) -> Argument<'a, 'py> {
        let is_own =
            || ArrayType::of(x).is_ok_and(|it| it.framework.is_some_and(|it| it.is(&*self.target)));
        let stays =
            || self.request.device.is_none() && is_own() && self.target.is_placed_for_good(x);
        self.like(x.py()).or_else(|| stays().then_some(x))
    }

    /// Whether `x` is already what is asked for, if it is to have `dtype`. It need have no memory.
    #[inline(always)]
    pub(super) fn is_met_by(&self, x: &Bound<'_, PyAny>, dtype: Option<DType>) -> PyResult<bool> {
        let kind = ArrayType::of(x)?;
        let is_of_target = match kind.target {
            _ if self.request.copy == CopyMode::Always => false,
            Some(own) => {
                own.is(&*self.target)
                    && !matches!(kind.route, Some(Route::Refused { is_opaque: false, .. }))
                    && own.is_like_export(x, self.like(x.py()))?
            }
            None if self.target.entrance().is_none() => false,
            None => FrameworkRef::like(x, kind)?
                .is_some_and(|own| own.entrance() == self.target.entrance()),
        };
        Ok(is_of_target
            && dtype.is_none_or(|dtype| dtype_of(x) == Some(dtype) && !is_weakly_typed(x))
            && self.is_placed(x, kind)
            && (!self.request.contiguous || is_contiguous(x)?))
    }

    /// Whether `x`, which is of the target's framework, is known to be where it is asked to be.
    fn is_placed(&self, x: &Bound<'_, PyAny>, kind: &ArrayType) -> bool {
        let py = x.py();
        if let Some(device) = self.request.device {
            return kind.device_of(x).is_ok_and(|found| found == Some(device));
        }
        let Some(like) = self.like(py).filter(|like| self.is_placed_by_like && !like.is(x)) else {
            return true;
        };
        // A framework's own names tell apart more devices than DLPack's do.
        if let [Ok(ours), Ok(theirs)] = [x, like].map(|array| array.getattr(intern!(py, "device")))
        {
            let is_same = ours.eq(theirs).unwrap_or(false);
            if is_same || kind.framework.is_none() {
                return is_same;
            }
        }
        match (kind.device_of(x), ArrayType::of(like).and_then(|kind| kind.device_of(like))) {
            (Ok(ours), Ok(theirs)) => ours.zip(theirs).is_none_or(|(ours, theirs)| ours == theirs),
            _ => false,
        }
    }

    #[inline]
    fn options(&self) -> Options {
        Options { checks: self.checks, ..Options::of(self.request) }
    }

    /// `x` as a source. Its address must be its own if it `is_compared` with others.
    #[inline(always)]
    pub(super) fn take(&self, x: &Bound<'_, PyAny>, is_compared: bool) -> PyResult<Imported> {
        let is_only_read = match (self.request.copy, self.target.target().writes) {
            (CopyMode::Never, _) => false,
            (_, Writes::AssumesNone) => true,
            (copy, writes) => {
                !is_compared && (copy == CopyMode::Always || writes == Writes::Asynchronously)
            }
        };
        let purpose = if is_only_read { Purpose::Read } else { Purpose::Use };
        import::array_like(x, Options { purpose, ..self.options() })
    }

    /// The whole request for `source` as `dtype`, and whether its cast is to be checked.
    #[inline(always)]
    fn request_for(
        &self,
        py: Python<'_>,
        source: &Imported,
        dtype: Option<DType>,
    ) -> PyResult<(Request, Checks)> {
        let mut request = Request { dtype, ..self.request };
        if let Some(like) = self.like(py).filter(|_| self.is_placed_by_like) {
            request =
                deliver::beside(&*self.target, ArrayType::of(like)?.device_of(like)?, request);
        }
        let is_untyped = source.sharing() == Sharing::Copied(Imported::PLAIN_NUMBERS);
        if self.checks == Checks::Nothing && !(is_untyped && dtype.is_none()) {
            return Ok((request, Checks::Nothing));
        }
        let narrowed = deliver::narrowed(py, &*self.target, source, request, self.like(py));
        if let Some(float) = narrowed.filter(|_| source.notes().has_long_integers) {
            return Err(lost_digits("an integer among them", float));
        }
        Ok((Request { dtype: narrowed.or(dtype), ..request }, Checks::Range))
    }

    /// Spares asking the array in `like=` where it is.
    pub(super) fn assume_like_on_cpu(&mut self) {
        (self.request.device, self.is_placed_by_like) = (Some(Device::CPU), false);
    }

    /// Whether a 64-bit type that the target lacks becomes its 32-bit one.
    pub(super) fn set_narrowing(&mut self, narrow: bool) {
        self.checks = if narrow { Checks::Range } else { Checks::Nothing };
    }

    /// Decides how the target gets `source` as `dtype`, and checks that cast. `None` if it is
    /// [shared](crate::python::frameworks::Framework::share) as it is.
    #[inline(always)]
    pub(super) fn plan(
        &self,
        py: Python<'_>,
        source: &Imported,
        dtype: Option<DType>,
    ) -> PyResult<Option<Plan<'_>>> {
        let (request, checks) = self.request_for(py, source, dtype)?;
        if deliver::is_as_wanted(&*self.target, source, &request) {
            return Ok(None);
        }
        let decision = self.target.decide(py, source, request)?;
        checks.require(py, source, decision.dtype())?;
        Ok(Some(Plan { request, decision }))
    }

    /// Gives the target `source`, which was taken from `x`.
    #[inline(always)]
    pub(super) fn deliver<'py>(
        &self,
        x: &Bound<'py, PyAny>,
        source: Imported,
        plan: Option<Plan<'_>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = x.py();
        let Some(Plan { request, decision }) = plan else {
            return self.target.share(py, source.tensor);
        };
        if self.target.is(&DLBRIDGE) {
            return imported(x, source, request).map(Bound::into_any);
        }
        deliver::as_decided(py, &self.target, decision, source, request, self.example_for(x))
    }

    /// Gives the target the copy that a plan with [traffic](Plan::traffic_on_host) has led to.
    pub(super) fn deliver_copy<'py>(
        &self,
        x: &Bound<'py, PyAny>,
        tensor: Tensor,
        Plan { request, .. }: Plan<'_>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.target.export(Export::on_host(x.py(), tensor, self.example_for(x), request))
    }

    #[inline(always)]
    pub(super) fn carry_out<'py>(
        &self,
        x: &Bound<'py, PyAny>,
        source: Imported,
        dtype: Option<DType>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let plan = self.plan(x.py(), &source, dtype)?;
        self.deliver(x, source, plan)
    }

    /// Whether `x` would be copied, and why.
    pub(super) fn explain(&self, x: &Bound<'_, PyAny>) -> PyResult<(bool, String)> {
        let (py, mut options) = (x.py(), self.options());
        if self.is_met_by(x, self.request.dtype)? {
            return Ok((false, "the array is already what was asked for".into()));
        }
        options.purpose =
            if self.checks == Checks::Nothing { Purpose::Describe } else { Purpose::Read };
        if options.copies == Copies::Allowed {
            options.copies = Copies::Reported;
        }
        let is_capsule = x.is_exact_instance_of::<PyCapsule>();
        let source = if is_capsule {
            // SAFETY: deciding touches no elements, and a capsule's are not checked.
            unsafe { capsule::peek(x) }?.into()
        } else {
            import::array_like(x, options)?
        };
        let (request, checks) = self.request_for(py, &source, self.request.dtype)?;
        let decision = self.target.decide(py, &source, request)?;
        if !is_capsule {
            checks.require(py, &source, decision.dtype())?;
        }
        if decision.needs_new_memory() && !decision.memory().is_reachable() {
            let target = Some(self.target.name());
            transport::sender(py, &source.tensor, &decision, target, self.like(py))?;
        }
        let copies = deliver::try_out(py, &*self.target, &decision, self.like(py))?;
        let is_as_it_was =
            (decision.dtype(), decision.device()) == (source.dtype(), source.tensor.device());
        match (copies.filter(|_| !decision.copies() && !source.tensor.is_empty()), source.sharing())
        {
            (Some(reason), _) if request.copy == CopyMode::Never => {
                Err(copy_required(py, &reason, None))
            }
            (Some(reason), _) => Ok((true, reason)),
            // A copy that was only foreseen has no layout to object to.
            (None, Sharing::Copied(reason)) if is_as_it_was => Ok((true, reason.into())),
            (None, _) => Ok((decision.copies(), decision.to_string())),
        }
    }
}

/// What can be learnt of `x` without touching it or its history.
fn described(x: &Bound<'_, PyAny>) -> Option<Imported> {
    import::producer(x, Options { purpose: Purpose::Compare, ..Options::default() }).ok()
}

pub(super) fn dtype_of(x: &Bound<'_, PyAny>) -> Option<DType> {
    let named = x.getattr(intern!(x.py(), "dtype")).and_then(|dtype| arguments::dtype(&dtype));
    named.ok().or_else(|| Some(described(x)?.dtype()))
}

/// JAX's array of a Python number has a data type that yields to any other operand's.
fn is_weakly_typed(x: &Bound<'_, PyAny>) -> bool {
    let flag = x.getattr_opt(intern!(x.py(), "weak_type")).ok().flatten();
    flag.is_some_and(|flag| flag.is_truthy().unwrap_or(false))
}

/// An array that has no memory, such as a traced one, has no layout either.
fn is_contiguous(x: &Bound<'_, PyAny>) -> PyResult<bool> {
    match x.getattr_opt(intern!(x.py(), "is_contiguous"))?.filter(Bound::is_callable) {
        Some(method) => method.call0()?.is_truthy(),
        None => Ok(described(x).is_none_or(|source| source.tensor.is_contiguous())),
    }
}

#[inline]
fn target_named(name: &Bound<'_, PyString>) -> PyResult<FrameworkRef> {
    FrameworkRef::named(&name.to_cow()?).map_or_else(|| target_of_loaded_module(name), Ok)
}

#[inline]
fn target_like(like: &Bound<'_, PyAny>) -> PyResult<FrameworkRef> {
    FrameworkRef::like(like, ArrayType::of(like)?)?.ok_or_else(|| {
        raise::<PyTypeError>(format!(
            "{} belongs to no framework that takes tensors; pass another array as like=, or name the target with to=",
            type_name(like)
        ))
    })
}

fn target_of_module(to: &Bound<'_, PyAny>) -> PyResult<FrameworkRef> {
    if !to.is_instance_of::<PyModule>() {
        return Err(wrong_type(to, "a framework's name or module as to=, or an array as like="));
    }
    FrameworkRef::of_namespace(to)?
        .ok_or_else(|| unknown_target(&to.getattr("__name__").unwrap_or(to.clone())))
}

/// The framework of the module with this name, if that is loaded: a mere name must not run an import.
#[cold]
fn target_of_loaded_module(name: &Bound<'_, PyString>) -> PyResult<FrameworkRef> {
    let module = name.py().import("sys")?.getattr("modules")?.call_method1("get", (name,))?;
    FrameworkRef::of_namespace(&module)?.ok_or_else(|| unknown_target(name))
}

#[cold]
fn unknown_target(name: &Bound<'_, PyAny>) -> PyErr {
    let name = name.to_string();
    let (names, nearest) = catalogue::suggestions(&name);
    raise::<PyValueError>(format!(
        "there is no target {name:?}; use one of {}, or register it{}",
        names.join(", "),
        did_you_mean(nearest)
    ))
}
