//! Frameworks that users describe at run time.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::{Deliver, Intake, Receiver, admit_all, built_in_receiver};
use crate::handover::Source;
use crate::python::class::PyTensor;
use crate::python::errors::{named, raise, wrong_type};
use crate::python::import::{self, Options, Route};
use crate::python::{arguments, capsule};
use crate::{Strides, Target, Tensor};

struct Registered {
    receiver: Arc<Receiver>,
    /// A class, and the function that turns its instances into something that we can take.
    source: Option<(Py<PyType>, Py<PyAny>)>,
}

static REGISTERED: Mutex<Vec<Registered>> = Mutex::new(Vec::new());

fn registered() -> MutexGuard<'static, Vec<Registered>> {
    REGISTERED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) struct Consumer {
    receive: Py<PyAny>,
    package: fn(Python<'_>, Tensor) -> PyResult<Bound<'_, PyAny>>,
}

impl Consumer {
    pub(super) fn deliver<'py>(
        &self,
        py: Python<'py>,
        tensor: Tensor,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.receive.bind(py).call1(((self.package)(py, tensor)?,))
    }
}

pub(super) fn receiver(name: &str) -> Option<Arc<Receiver>> {
    registered()
        .iter()
        .find(|entry| entry.receiver.target.name == name)
        .map(|entry| entry.receiver.clone())
}

pub(super) fn names() -> Vec<String> {
    registered().iter().map(|entry| entry.receiver.target.name.to_string()).collect()
}

fn exporter<'py>(class: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
    let entries = registered();
    let (_, export) = entries
        .iter()
        .rev()
        .filter_map(|entry| entry.source.as_ref())
        .find(|(known, _)| known.is(class))?;
    Some(export.bind(class.py()).clone())
}

pub(super) fn intake_for(class: &Bound<'_, PyType>) -> Option<&'static Intake> {
    exporter(class).map(|_| &Intake::With(take))
}

fn take(object: &Bound<'_, PyAny>, _: Route, options: Options) -> PyResult<Source> {
    let export = object.get_type().mro().iter().find_map(|base| exporter(&base));
    let exported = export
        .ok_or_else(|| wrong_type(object, "an instance of a registered class"))?
        .call1((object,))?;
    match exported.is_instance(&object.get_type())? {
        true => import::by_method(&exported, options.stream, None),
        false => import::array_like(&exported, options),
    }
}

/// Adds a target to convert, or replaces one that was added.
///
/// receive is called with a tensor that meets the stated needs, and its result is returned. If
/// source is a class and a function, instances of the class are taken through that function.
#[pyfunction]
#[pyo3(signature = (name, receive, /, *, takes="object", strides="contiguous", alignment=1, writes=true, dtypes=None, devices=None, source=None))]
#[expect(clippy::too_many_arguments, reason = "they are keywords")]
pub(in crate::python) fn register(
    name: String,
    receive: Bound<'_, PyAny>,
    takes: &str,
    strides: &str,
    #[pyo3(from_py_with = arguments::integer)] alignment: isize,
    writes: bool,
    dtypes: Option<Vec<Bound<'_, PyAny>>>,
    devices: Option<Vec<Bound<'_, PyAny>>>,
    source: Option<(Py<PyType>, Py<PyAny>)>,
) -> PyResult<()> {
    named("register", || {
        let invalid = |problem: String| Err(raise::<PyValueError>(problem));
        if built_in_receiver(&name).is_some() {
            return invalid(format!("{name:?} is built in; choose another name"));
        }
        if !receive.is_callable() {
            return Err(wrong_type(&receive, "a function that receives the tensor"));
        }
        if alignment < 1 || !(alignment as usize).is_power_of_two() {
            return invalid(format!("alignment {alignment} is invalid; use a power of two"));
        }
        let package = match takes {
            "object" => PyTensor::for_consumer,
            "capsule" => capsule::versioned,
            "legacy capsule" => capsule::legacy,
            _ => {
                return invalid(format!(
                    "takes={takes:?} is unknown; use \"object\", \"capsule\" or \"legacy capsule\""
                ));
            }
        };
        let strides = match strides {
            "any" => Strides::Any,
            "non-negative" => Strides::NonNegative,
            "dense" => Strides::Dense,
            "contiguous" => Strides::Contiguous,
            _ => {
                return invalid(format!(
                    "strides={strides:?} is unknown; use \"any\", \"non-negative\", \"dense\" or \"contiguous\""
                ));
            }
        };
        let mut target =
            Target { writes, ..Target::new(name).strides(strides).alignment(alignment as usize) };
        if let Some(dtypes) = dtypes {
            target =
                target.dtypes(dtypes.iter().map(arguments::dtype).collect::<PyResult<Vec<_>>>()?);
        }
        if let Some(devices) = devices {
            target = target.devices(
                devices
                    .iter()
                    .map(|device| Ok(arguments::device(device)?.kind()))
                    .collect::<PyResult<Vec<_>>>()?,
            );
        }
        let deliver = Deliver::Registered(Consumer { receive: receive.unbind(), package });
        let entry = Registered {
            receiver: Arc::new(Receiver { target, admit: admit_all, fallback: None, deliver }),
            source,
        };

        let mut entries = registered();
        let earlier = entries
            .iter()
            .position(|earlier| earlier.receiver.target.name == entry.receiver.target.name);
        let replaced = earlier.map(|position| entries.remove(position));
        entries.push(entry);
        // Freeing a Python object can run any code, so the lock goes first.
        drop(entries);
        drop(replaced);
        import::forget_routes();
        Ok(())
    })
}
