//! The functions that give tensors to frameworks.

use std::collections::HashMap;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyModule, PyString};

use super::exchange::imported;
use crate::copy::check_values_fit;
use crate::handover::{Sharing, Source};
use crate::python::frameworks::catalogue::Destination;
use crate::python::frameworks::{DLBRIDGE, Deliver, Intake, Origin};
use crate::python::protocols::{Copies, Options, capsule};
use crate::python::values::arguments::{self, Argument};
use crate::python::values::errors::{
    copy_required, raise, type_name, with_operation_name, wrong_type,
};
use crate::python::work::run_on;
use crate::python::{deliver, import};
use crate::suggest::did_you_mean;
use crate::{CopyMode, DType, DTypeKind, Device, Request, Tensor};

/// Where a conversion goes, and what is asked of it.
struct Order {
    receiver: Destination,
    request: Request,
    narrows: bool,
}

/// The array in `like=` or the module in `to=`, which can say more than the framework's name does.
#[inline(always)]
fn array_or_module<'a, 'py>(to: Argument<'a, 'py>, like: Argument<'a, 'py>) -> Argument<'a, 'py> {
    like.or(to.filter(|to| !to.is_instance_of::<PyString>()))
}

impl Order {
    #[inline(always)]
    fn new(
        to: Argument<'_, '_>,
        like: Argument<'_, '_>,
        request: Request,
        [allow_readonly, contiguous, narrows]: [bool; 3],
    ) -> PyResult<Self> {
        let request = Request { allow_readonly, contiguous, ..request };
        let receiver = match (to, like) {
            (Some(to), None) => match to.cast::<PyString>() {
                Ok(name) => Destination::named(&name.to_cow()?)
                    .map_or_else(|| destination_of_loaded_module(name), Ok)?,
                Err(_) => destination_of_module(to)?,
            },
            (None, Some(like)) => return Self::like(like, request, narrows),
            _ => {
                return Err(raise::<PyTypeError>(
                    "the target is named by to= or by like=; pass exactly one of them",
                ));
            }
        };
        Ok(Self { receiver, request, narrows })
    }

    fn like(like: &Bound<'_, PyAny>, request: Request, narrows: bool) -> PyResult<Self> {
        let origin = Origin::of(like)?;
        let receiver = Destination::like(like, origin)?.ok_or_else(|| {
            raise::<PyTypeError>(format!(
                "{} belongs to no framework that takes tensors; pass another array as like=, or name the target with to=",
                type_name(like)
            ))
        })?;
        let device = if request.device.is_some() { None } else { origin.device_of(like)? };
        Ok(Self { request: deliver::beside(&receiver, device, request), receiver, narrows })
    }

    /// The 32-bit type that `source` is to get in the place of the 64-bit one of `request`, if any.
    #[inline(always)]
    fn narrowing(
        &self,
        py: Python<'_>,
        source: &Source,
        request: Request,
        like: Argument<'_, '_>,
    ) -> Option<DType> {
        let is_untyped = source.sharing == Sharing::Copied(Source::PLAIN_NUMBERS);
        if !(self.narrows || is_untyped && request.dtype.is_none()) {
            return None;
        }
        if request.dtype.is_some() && request.dtype == source.dtype().narrowed() {
            return request.dtype;
        }
        let wide = request.dtype.unwrap_or(source.dtype());
        wide.narrowed().filter(|&narrowed| {
            !self.holds(py, source, wide, like) && self.holds(py, source, narrowed, like)
        })
    }

    /// Whether the receiver would take `source` as `dtype`.
    #[cold]
    fn holds(&self, py: Python<'_>, source: &Source, dtype: DType, like: Argument<'_, '_>) -> bool {
        let request = Request { dtype: Some(dtype), copy: CopyMode::IfNeeded, ..self.request };
        (self.receiver.decide(py, source, request))
            .is_ok_and(|decision| self.try_sample(py, dtype, decision.device(), like).is_ok())
    }

    /// Gives one element to a framework without a profile, to learn what it does with such a tensor.
    /// Returns the reason if it copies, and fails if it refuses or changes the data type.
    fn try_sample(
        &self,
        py: Python<'_>,
        dtype: DType,
        device: Device,
        like: Argument<'_, '_>,
    ) -> PyResult<Option<String>> {
        let Deliver::Namespace(namespace) = &self.receiver.deliver else { return Ok(None) };
        let sample = Tensor::zeros_on(&[1], dtype, device.for_copies())?;
        Ok(deliver::to_namespace(&self.receiver, namespace.bind(py), sample, like)?.1)
    }

    /// Gives the receiver `source`, which was taken from `x`. `request` is this order's, but for its
    /// data type.
    #[inline(always)]
    fn carry_out<'py>(
        &self,
        x: &Bound<'py, PyAny>,
        source: Source,
        mut request: Request,
        like: Argument<'_, 'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if std::ptr::eq(&*self.receiver, &DLBRIDGE) {
            return Ok(Bound::new(x.py(), imported(x, source, request)?)?.into_any());
        }
        if let Some(narrowed) = self.narrowing(x.py(), &source, request, like) {
            request.dtype = Some(narrowed);
            self.receiver.decide(x.py(), &source, request)?;
            check_fit(x.py(), &source, narrowed)?;
        }
        deliver::convert(x.py(), &self.receiver, source, request, like)
    }
}

fn check_fit(
    py: Python<'_>,
    Source { tensor, encoding, .. }: &Source,
    narrowed: DType,
) -> PyResult<()> {
    run_on(py, tensor.nbytes(), tensor.device(), || check_values_fit(tensor, *encoding, narrowed))
}

fn destination_of_module(to: &Bound<'_, PyAny>) -> PyResult<Destination> {
    if !to.is_instance_of::<PyModule>() {
        return Err(wrong_type(to, "a framework's name or module as to=, or an array as like="));
    }
    Destination::of_namespace(to)?
        .ok_or_else(|| unknown_target(&to.getattr("__name__").unwrap_or(to.clone())))
}

/// The framework of the module with this name, if that is loaded: a mere name must not run an import.
#[cold]
fn destination_of_loaded_module(name: &Bound<'_, PyString>) -> PyResult<Destination> {
    let module = name.py().import("sys")?.getattr("modules")?.call_method1("get", (name,))?;
    Destination::of_namespace(&module)?.ok_or_else(|| unknown_target(name))
}

#[cold]
fn unknown_target(name: &Bound<'_, PyAny>) -> PyErr {
    let name = name.to_string();
    raise::<PyValueError>(format!(
        "there is no target {name:?}; use one of {}, or register it{}",
        Destination::names().join(", "),
        did_you_mean(Destination::nearest_name(&name))
    ))
}

#[doc = include_str!(env!("DOC_convert"))]
#[pyfunction]
#[pyo3(signature = (x, to=None, *, like=None, dtype=None, device=None, copy=None, allow_readonly=false, contiguous=false, narrow=false))]
#[expect(clippy::too_many_arguments, reason = "they are keywords")]
pub(super) fn convert<'py>(
    x: &Bound<'py, PyAny>,
    to: Argument<'_, 'py>,
    like: Argument<'_, 'py>,
    dtype: Argument<'_, 'py>,
    device: Argument<'_, 'py>,
    copy: Option<bool>,
    allow_readonly: bool,
    contiguous: bool,
    narrow: bool,
) -> PyResult<Bound<'py, PyAny>> {
    with_operation_name("convert", || {
        let flags = [allow_readonly, contiguous, narrow];
        let order = Order::new(to, like, arguments::request(dtype, device, copy)?, flags)?;
        let source = import::array_like(x, Options::of(order.request))?;
        order.carry_out(x, source, order.request, array_or_module(to, like))
    })
}

#[doc = include_str!(env!("DOC_Explanation"))]
#[pyclass(frozen, get_all, module = "dlbridge")]
pub(super) struct Explanation {
    #[doc = include_str!(env!("DOC_Explanation_copies"))]
    copies: bool,
    #[doc = include_str!(env!("DOC_Explanation_reason"))]
    reason: String,
}

#[pymethods]
impl Explanation {
    fn __repr__(&self) -> String {
        format!(
            "Explanation(copies={}, reason={:?})",
            if self.copies { "True" } else { "False" },
            self.reason
        )
    }
}

#[doc = include_str!(env!("DOC_explain"))]
#[pyfunction]
#[pyo3(signature = (x, to=None, *, like=None, dtype=None, device=None, copy=None, allow_readonly=false, contiguous=false, narrow=false))]
#[expect(clippy::too_many_arguments, reason = "they are keywords")]
pub(super) fn explain<'py>(
    x: &Bound<'py, PyAny>,
    to: Argument<'_, 'py>,
    like: Argument<'_, 'py>,
    dtype: Argument<'_, 'py>,
    device: Argument<'_, 'py>,
    copy: Option<bool>,
    allow_readonly: bool,
    contiguous: bool,
    narrow: bool,
) -> PyResult<Explanation> {
    with_operation_name("explain", || {
        let flags = [allow_readonly, contiguous, narrow];
        let order = Order::new(to, like, arguments::request(dtype, device, copy)?, flags)?;
        order.explain(x, array_or_module(to, like))
    })
}

impl Order {
    fn explain(&self, x: &Bound<'_, PyAny>, like: Argument<'_, '_>) -> PyResult<Explanation> {
        let (py, mut options) = (x.py(), Options::of(self.request));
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
        let narrowed = self.narrowing(py, &source, self.request, like);
        let request = Request { dtype: narrowed.or(self.request.dtype), ..self.request };
        let decision = self.receiver.decide(py, &source, request)?;
        narrowed
            .filter(|_| !is_capsule)
            .map_or(Ok(()), |narrowed| check_fit(py, &source, narrowed))?;
        let copies = self.try_sample(py, decision.dtype(), decision.device(), like)?;
        match copies.filter(|_| !decision.copies() && !source.tensor.is_empty()) {
            Some(reason) if request.copy == CopyMode::Never => {
                Err(copy_required(py, &reason, None))
            }
            Some(reason) => Ok(Explanation { copies: true, reason }),
            None => Ok(Explanation { copies: decision.copies(), reason: decision.to_string() }),
        }
    }
}

/// Whether x is a framework's tensor, and not merely something that one can be made of.
#[pyfunction]
#[pyo3(signature = (x, /))]
pub(super) fn _is_tensor(x: &Bound<'_, PyAny>) -> PyResult<bool> {
    let (py, origin) = (x.py(), Origin::of(x)?);
    Ok(match origin.intake {
        Some(Intake::Table(_)) => false,
        // NumPy's scalars are numbers.
        Some(Intake::With(_))
            if origin.profile.is_some_and(|profile| profile.package == "numpy") =>
        {
            false
        }
        Some(_) => true,
        None => {
            let class = x.get_type();
            origin.exporter().is_some()
                || class.hasattr(intern!(py, "__dlpack__"))?
                || class.hasattr(intern!(py, "__cuda_array_interface__"))?
        }
    })
}

/// The elements that a source shows. Two that agree on it are one tensor, whatever their objects.
#[derive(PartialEq, Eq, Hash)]
struct Elements {
    first: (Device, usize, u64),
    dtype: DType,
    shape: Vec<usize>,
    strides: Vec<isize>,
    flags: [bool; 4],
}

impl Elements {
    /// `None` if it has no memory that another could have too.
    fn of(source: &Source) -> Option<Self> {
        let Source { tensor, encoding, sharing, .. } = source;
        (!tensor.is_empty() && !matches!(sharing, Sharing::Copied(_) | Sharing::Unsure(_))).then(
            || Self {
                first: (tensor.device(), tensor.data_ptr().addr(), tensor.byte_offset()),
                dtype: source.dtype(),
                shape: tensor.shape().into(),
                strides: tensor.strides().into(),
                flags: [
                    encoding.conjugated,
                    encoding.negated,
                    encoding.swapped,
                    tensor.is_readonly(),
                ],
            },
        )
    }
}

/// Converts the leaves of one tree.
#[pyclass(name = "_Converter", module = "dlbridge")]
pub(super) struct Converter {
    order: Order,
    like: Option<Py<PyAny>>,
    floats: Option<DType>,
    /// Each source is kept, so that no other gets its address.
    done: HashMap<Elements, (Tensor, Py<PyAny>)>,
}

#[pymethods]
impl Converter {
    #[new]
    #[pyo3(signature = (to, like, floats, device, copy, contiguous, narrow, /))]
    fn new<'py>(
        to: Argument<'_, 'py>,
        like: Argument<'_, 'py>,
        floats: Argument<'_, '_>,
        device: Argument<'_, '_>,
        copy: Option<bool>,
        contiguous: bool,
        narrow: bool,
    ) -> PyResult<Self> {
        with_operation_name("convert_tree", || {
            let floats = floats.map(arguments::dtype).transpose()?;
            if let Some(dtype) = floats.filter(|&dtype| !is_float(dtype)) {
                return Err(raise::<PyTypeError>(format!(
                    "{dtype} is not a floating dtype; pass one such as \"bfloat16\" as floats="
                )));
            }
            let flags = [false, contiguous, narrow];
            let order = Order::new(to, like, arguments::request(None, device, copy)?, flags)?;
            let like = array_or_module(to, like).map(|like| like.clone().unbind());
            Ok(Self { order, like, floats, done: HashMap::new() })
        })
    }

    #[pyo3(signature = (x, /))]
    fn __call__<'py>(&mut self, x: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        with_operation_name("convert_tree", || {
            let (py, request) = (x.py(), self.order.request);
            let source = import::array_like(x, Options::of(request))?;
            let elements = Elements::of(&source);
            if let Some((_, result)) =
                elements.as_ref().and_then(|elements| self.done.get(elements))
            {
                return Ok(result.bind(py).clone());
            }
            let request =
                Request { dtype: self.floats.filter(|_| is_float(source.dtype())), ..request };
            let (kept, like) =
                (source.tensor.clone(), self.like.as_ref().map(|like| like.bind(py)));
            let result = self.order.carry_out(x, source, request, like)?;
            self.done.extend(elements.map(|elements| (elements, (kept, result.clone().unbind()))));
            Ok(result)
        })
    }
}

fn is_float(dtype: DType) -> bool {
    dtype.kind() == DTypeKind::Float && dtype.lanes() == 1
}
