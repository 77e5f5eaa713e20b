//! How objects of a type are imported, worked out once for each type.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::exchange::{self, ExchangeApi};
use crate::python::lifetime;
use crate::python::profiles::{self, Intake};

/// How many types are remembered, and so kept alive.
const REMEMBERED: usize = 32;

static ROUTES: Mutex<Vec<(Py<PyType>, Route)>> = Mutex::new(Vec::new());

/// The classes that nearly every call has, which are worth not taking the lock for. Their built-in
/// profiles cannot be replaced.
const COMMON_CLASSES: [&str; 2] = ["numpy.ndarray", "torch.Tensor"];
static COMMON: [OnceLock<(Py<PyType>, Route)>; 2] = [const { OnceLock::new() }; 2];

fn routes() -> MutexGuard<'static, Vec<(Py<PyType>, Route)>> {
    ROUTES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For when the profiles have changed.
pub(in crate::python) fn forget_routes() {
    // Dropped after the lock is released, because freeing a class can run any code.
    let forgotten = std::mem::take(&mut *routes());
    drop(forgotten);
}

#[derive(Clone, Copy)]
pub(in crate::python) struct Route {
    /// What the type's framework asks for, if we know the framework.
    pub intake: Option<&'static Intake>,
    pub exchange: Option<ExchangeApi>,
    /// Whether a subclass of the framework's class has a way of its own to export.
    pub is_customised: bool,
}

impl Route {
    #[inline(always)]
    pub(in crate::python) fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let class = object.get_type_ptr().cast();
        let route_for =
            |(known, route): &(Py<PyType>, Self)| (known.as_ptr() == class).then_some(*route);
        let known = COMMON
            .iter()
            .filter_map(OnceLock::get)
            .find_map(route_for)
            .or_else(|| routes().iter().find_map(route_for));
        known.map_or_else(|| Self::learn(object.get_type()), Ok)
    }

    #[cold]
    fn learn(class: Bound<'_, PyType>) -> PyResult<Self> {
        let py = class.py();
        lifetime::watch_for_exit(py)?;
        let mut route = Self { intake: None, exchange: None, is_customised: false };
        // The most derived class that says how to export decides, so an override is honoured.
        let mut has_method = false;
        for base in class.mro() {
            let base = base.cast_into::<PyType>()?;
            let namespace = base.getattr(intern!(py, "__dict__"))?;
            if route.intake.is_none() {
                route.intake = profiles::intake_for(&base)?;
                route.is_customised = has_method || route.exchange.is_some();
            }
            if !has_method && route.exchange.is_none() && namespace.contains(exchange::ATTRIBUTE)? {
                route.exchange = ExchangeApi::of(&base)?;
            }
            has_method |= namespace.contains(intern!(py, "__dlpack__"))?;
        }

        let name = class.fully_qualified_name()?;
        if let Some(slot) = COMMON_CLASSES.iter().position(|common| name == *common)
            && COMMON[slot].set((class.clone().unbind(), route)).is_ok()
        {
            return Ok(route);
        }
        let mut routes = routes();
        let oldest = (routes.len() == REMEMBERED).then(|| routes.remove(0));
        routes.push((class.unbind(), route));
        drop(routes);
        drop(oldest);
        Ok(route)
    }
}
