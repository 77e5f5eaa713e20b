//! Frameworks that users describe at run time, and those that were seen without a description.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyType;

use super::profile::{Intake, Receiver};
use crate::python::values::errors::wrong_type;

pub(crate) struct Registered {
    pub receiver: Arc<Receiver>,
    /// A class, and the function that turns its instances into something that we can take.
    pub source: Option<(Py<PyType>, Py<PyAny>)>,
}

static REGISTERED: Mutex<Vec<Registered>> = Mutex::new(Vec::new());

fn registered() -> MutexGuard<'static, Vec<Registered>> {
    REGISTERED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Adds `entry`, in the place of any that has its name.
#[cfg(feature = "extension")]
pub(crate) fn add(entry: Registered) {
    let mut entries = registered();
    let name = &entry.receiver.target.name;
    let earlier = entries.iter().position(|earlier| earlier.receiver.target.name == *name);
    let replaced = earlier.map(|position| entries.remove(position));
    entries.push(entry);
    // Freeing a Python object can run any code, so the lock goes first.
    drop(entries);
    drop(replaced);
}

/// Records a framework that was seen without a description, unless one has its name by now.
#[cfg(feature = "extension")]
pub(crate) fn add_unless_named(receiver: Arc<Receiver>) {
    let mut entries = registered();
    if entries.iter().all(|entry| entry.receiver.target.name != receiver.target.name) {
        entries.push(Registered { receiver, source: None });
    }
}

pub(super) fn receiver(name: &str) -> Option<Arc<Receiver>> {
    let entries = registered();
    let entry = entries.iter().find(|entry| entry.receiver.target.name == name)?;
    Some(entry.receiver.clone())
}

#[cfg(feature = "extension")]
pub(super) fn names() -> Vec<String> {
    registered().iter().map(|entry| entry.receiver.target.name.to_string()).collect()
}

/// The receiver and the function that were last registered with exactly this class.
fn entry_for<'py>(class: &Bound<'py, PyAny>) -> Option<(Arc<Receiver>, Bound<'py, PyAny>)> {
    registered().iter().rev().find_map(|Registered { receiver, source }| {
        let (_, export) = source.as_ref().filter(|(known, _)| known.is(class))?;
        Some((receiver.clone(), export.bind(class.py()).clone()))
    })
}

fn entry_like<'py>(object: &Bound<'py, PyAny>) -> Option<(Arc<Receiver>, Bound<'py, PyAny>)> {
    object.get_type().mro().iter().find_map(|base| entry_for(&base))
}

pub(super) fn receiver_like(object: &Bound<'_, PyAny>) -> Option<Arc<Receiver>> {
    entry_like(object).map(|(receiver, _)| receiver)
}

pub(super) fn intake_for(class: &Bound<'_, PyType>) -> Option<&'static Intake> {
    static INTAKE: Intake = Intake::Through(|object| {
        let unknown = || wrong_type(object, "an instance of a registered class");
        entry_like(object).ok_or_else(unknown)?.1.call1((object,))
    });
    entry_for(class).map(|_| &INTAKE)
}
