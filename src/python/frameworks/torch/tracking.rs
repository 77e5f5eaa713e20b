//! What torch records of a tensor's uses: gradients, tangents and traces. None follows it out of torch.

use pyo3::exceptions::PyAttributeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::Loaded;
use crate::py_once::intern;
use crate::python::libtorch::{LibTorch, Recorders, Tensors};
use crate::python::protocols::{Options, Purpose};
use crate::python::values::errors::refusal;

#[inline]
pub(super) fn requires_grad(abi: Option<&Tensors>, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    let ask = || tensor.getattr(intern!(tensor.py(), "requires_grad"))?.is_truthy();
    abi.and_then(|abi| abi.requires_grad(tensor)).map_or_else(ask, Ok)
}

/// Autograd records nothing while grad mode is off, so nothing is lost by leaving torch then.
pub(super) fn require_no_grad(py: Python<'_>, options: Options) -> PyResult<()> {
    let is_recording = || Loaded::get(py)?.is_grad_enabled.bind(py).call0()?.is_truthy();
    if options.purpose == Purpose::Compare || !is_recording()? {
        return Ok(());
    }
    Err(refusal(
        "the tensor requires grad, and autograd cannot follow it out of torch; pass its .detach(), or call this under torch.no_grad()",
    ))
}

const MODES: [&str; 2] = ["_len_torch_dispatch_stack", "_is_torch_function_mode_enabled"];

/// The quick questions, whose answers are almost always no. They are private, so any may be missing.
pub(super) struct Tracking {
    /// The globals of `torch.autograd.forward_ad`.
    forward_mode: Py<PyDict>,
    recorders: Option<&'static Recorders>,
    is_jit_tracing: Option<Py<PyAny>>,
    /// `make_fx` and what is built on it have a dispatch mode or a function mode on.
    has_modes: Vec<Py<PyAny>>,
}

impl Tracking {
    pub(super) fn find(torch: &Bound<'_, PyModule>) -> PyResult<Self> {
        let inner = torch.getattr("_C")?;
        let function = |name| inner.getattr(name).ok().map(Bound::unbind);
        Ok(Self {
            forward_mode: torch.py().import("torch.autograd.forward_ad")?.dict().unbind(),
            recorders: LibTorch::get(torch.py()).and_then(|library| library.recorders.as_ref()),
            is_jit_tracing: function("_is_tracing"),
            has_modes: MODES.into_iter().filter_map(function).collect(),
        })
    }

    #[inline]
    fn may_be_dual(&self, py: Python<'_>) -> PyResult<bool> {
        let level = self.forward_mode.bind(py).get_item(intern!(py, "_current_level"))?;
        Ok(!level.is_some_and(|level| level.extract().is_ok_and(|level: i64| level < 0)))
    }

    /// Whether it is known that no trace, mode or transform is on.
    pub(super) fn is_idle(&self, py: Python<'_>) -> PyResult<bool> {
        let is_quiet = self.recorders.is_some_and(|it| it.are_absent() && !it.has_transform());
        Ok(is_quiet && !self.may_be_dual(py)?)
    }

    /// Refuses a tensor that has a tangent, or whose values a trace would take for constants.
    #[inline(always)]
    pub(super) fn require_none(&self, tensor: &Bound<'_, PyAny>, options: Options) -> PyResult<()> {
        let py = tensor.py();
        if self.may_be_dual(py)? && options.purpose != Purpose::Compare {
            require_no_tangent(tensor)?;
        }
        if self.recorders.is_some_and(Recorders::are_absent) {
            Ok(())
        } else {
            self.require_no_trace(tensor)
        }
    }

    /// Whether a dispatch mode or a function mode is on, or that cannot be told.
    #[inline]
    pub(super) fn may_have_mode(&self, py: Python<'_>) -> PyResult<bool> {
        if self.recorders.is_some_and(Recorders::are_absent) {
            return Ok(false);
        }
        (self.has_modes.iter()).try_fold(self.has_modes.len() < MODES.len(), |found, question| {
            Ok(found || question.bind(py).call0()?.is_truthy()?)
        })
    }

    fn require_no_trace(&self, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = tensor.py();
        let says = |question: &Py<PyAny>| question.bind(py).call0()?.is_truthy();
        if self.is_jit_tracing.as_ref().map_or(Ok(false), says)? {
            return Err(traced());
        }
        for has_modes in &self.has_modes {
            if says(has_modes)? {
                return match has_proxy(tensor) {
                    Ok(true) => Err(traced()),
                    Err(error) if !error.is_instance_of::<PyAttributeError>(py) => Err(error),
                    _ => Ok(()),
                };
            }
        }
        Ok(())
    }
}

#[cold]
fn require_no_tangent(tensor: &Bound<'_, PyAny>) -> PyResult<()> {
    let forward_mode = tensor.py().import("torch.autograd.forward_ad")?;
    // What cannot be unpacked, such as a sparse tensor, is refused later under its own name.
    let Ok(dual) = forward_mode.call_method1("unpack_dual", (tensor,)) else { return Ok(()) };
    if dual.getattr("tangent")?.is_none() {
        return Ok(());
    }
    Err(refusal(
        "the tensor has a forward-mode tangent, which cannot follow it out of torch; pass its .detach()",
    ))
}

#[cold]
fn traced() -> PyErr {
    refusal(
        "torch is tracing the tensor, and would take what is made of it for a constant; call this outside the trace, or inside a torch.library.custom_op",
    )
}

/// Whether `make_fx` is recording the uses of `tensor` on this thread.
#[cold]
fn has_proxy(tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    let py = tensor.py();
    let modules = py.import("sys")?.getattr("modules")?;
    let Ok(proxies) = modules.get_item("torch.fx.experimental.proxy_tensor") else {
        return Ok(false);
    };
    let inner = py.import("torch._C")?;
    let key = inner.getattr("_TorchDispatchModeKey")?.getattr("PROXY")?;
    let before_dispatch = py.import("torch._ops")?.getattr("_get_dispatch_mode_pre_dispatch")?;
    for find in [inner.getattr("_get_dispatch_mode")?, before_dispatch] {
        let mode = find.call1((&key,))?;
        if !mode.is_none() {
            let tracer = mode.getattr("tracer")?;
            return proxies.call_method1("has_proxy_slot", (tensor, tracer))?.is_truthy();
        }
    }
    Ok(false)
}
