//! Which frameworks there are, and which of them a name, a module or an array stands for.

use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyType;

use super::in_python::InPython;
use super::jax::JAX;
use super::torch::TORCH;
use super::undescribed::Undescribed;
use super::{ArrayType, DLBRIDGE, Entrance, Framework, NUMPY};
use crate::py_once::intern;

pub(crate) enum FrameworkRef {
    BuiltIn(&'static dyn Framework),
    Other(Arc<dyn Framework>),
}

impl Deref for FrameworkRef {
    type Target = dyn Framework;

    #[inline]
    fn deref(&self) -> &Self::Target {
        match self {
            Self::BuiltIn(framework) => *framework,
            Self::Other(framework) => &**framework,
        }
    }
}

/// One for each module of `dlbridge.frameworks`.
static IN_PYTHON: OnceLock<Vec<InPython>> = OnceLock::new();

/// The package does this as it loads. Later, an import could come at exit, or in the midst of another.
pub(crate) fn set_built_in(frameworks: Vec<InPython>) {
    let _ = IN_PYTHON.set(frameworks);
    ArrayType::forget_all();
}

fn in_python() -> &'static [InPython] {
    IN_PYTHON.get().map_or(&[], Vec::as_slice)
}

pub(super) fn all_built_in() -> impl Iterator<Item = &'static dyn Framework> {
    in_python().iter().filter_map(|described| built_in(&described.target().name))
}

/// The built-in framework of this top-level package. The package itself is not imported.
#[inline]
pub(super) fn built_in(name: &str) -> Option<&'static dyn Framework> {
    Some(match name {
        "numpy" => &NUMPY,
        "torch" => &TORCH,
        "jax" => &JAX,
        "dlbridge" => &DLBRIDGE,
        _ => in_python().iter().find(|described| described.target().name == name)?,
    })
}

/// The built-in target of this name, which no user can replace.
#[inline]
pub(crate) fn reserved(name: &str) -> Option<&'static dyn Framework> {
    built_in(name).filter(|framework| framework.is_target())
}

/// The top-level package that the attribute `name` of `object` names a module of.
pub(super) fn package_in(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Option<String>> {
    let module = object.getattr_opt(name)?.map(|module| module.to_string());
    Ok(module.and_then(|module| module.split('.').next().map(String::from)))
}

/// A framework that a user has described, or that was seen without a description.
struct Added {
    framework: Arc<dyn Framework>,
    /// A class, and the function that turns its instances into something that we can import.
    source: Option<(Py<PyType>, Py<PyAny>)>,
}

/// Freeing a Python object can run any code, so none may be dropped under this lock.
fn added() -> MutexGuard<'static, Vec<Added>> {
    static ADDED: Mutex<Vec<Added>> = Mutex::new(Vec::new());
    ADDED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Adds `framework`, in the place of any that was added under its name.
pub(crate) fn register(framework: Arc<dyn Framework>, source: Option<(Py<PyType>, Py<PyAny>)>) {
    let mut all = added();
    let earlier = all.iter().position(|earlier| earlier.framework.name() == framework.name());
    let replaced = earlier.map(|position| all.remove(position));
    all.push(Added { framework, source });
    drop(all);
    drop(replaced);
    ArrayType::forget_all();
}

/// Records a framework that was seen without a description, unless one has its name.
pub(crate) fn remember(framework: &Arc<dyn Framework>) {
    let mut all = added();
    if all.iter().all(|known| known.framework.name() != framework.name()) {
        all.push(Added { framework: framework.clone(), source: None });
    }
}

type Registration<'py> = (Arc<dyn Framework>, Bound<'py, PyAny>);

/// The framework and the function that were last registered with exactly this class.
pub(super) fn registered_with<'py>(class: &Bound<'py, PyAny>) -> Option<Registration<'py>> {
    added().iter().rev().find_map(|Added { framework, source }| {
        let (_, function) = source.as_ref().filter(|(known, _)| known.is(class))?;
        Some((framework.clone(), function.bind(class.py()).clone()))
    })
}

/// Like [`registered_with`], for the class of `object` or a base.
pub(crate) fn registered_for<'py>(object: &Bound<'py, PyAny>) -> Option<Registration<'py>> {
    object.get_type().mro().iter().find_map(|base| registered_with(&base))
}

/// The names that [`FrameworkRef::named`] knows, and the one that `typed` may have meant.
#[cold]
pub(crate) fn suggestions(typed: &str) -> (Vec<String>, Option<String>) {
    let targets = || in_python().iter().filter(|each| reserved(&each.target().name).is_some());
    let nicknames: Vec<_> =
        targets().map(|each| (&*each.target().name, &*each.nicknames)).collect();
    let mut names: Vec<_> = targets().map(|each| each.target().name.to_string()).collect();
    names.extend(added().iter().map(|known| known.framework.name().to_string()));
    let nearest = crate::suggest::nearest(typed, names.iter().map(String::as_str), &nicknames);
    let nearest = nearest.map(String::from);
    (names, nearest)
}

impl FrameworkRef {
    /// The target of this name.
    #[inline]
    pub(crate) fn named(name: &str) -> Option<Self> {
        let other = || {
            let all = added();
            let known = all.iter().find(|known| known.framework.name() == name)?;
            Some(Self::Other(known.framework.clone()))
        };
        reserved(name).map(Self::BuiltIn).or_else(other)
    }

    /// The framework of a module or an array API namespace.
    pub(crate) fn of_namespace(namespace: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let py = namespace.py();
        let package = match namespace.getattr_opt("__name__")?.map(|name| name.to_string()) {
            // array-api-compat, also as others vendor it, has a module for each framework that it wraps.
            Some(name) => {
                name.rsplit("array_api_compat.").flat_map(|it| it.split('.')).take(1).collect()
            }
            None => package_in(&namespace.get_type(), "__module__")?.unwrap_or_default(),
        };
        // One that was merely seen may be for another namespace of the same package.
        if let Some(known) = Self::named(&package).filter(|known| known.entrance().is_none()) {
            return Ok(Some(known));
        }
        let takes_tensors = namespace.hasattr(intern!(py, "from_dlpack"))?;
        Ok(takes_tensors
            .then(|| Self::undescribed(package, Entrance::Namespace(namespace.clone().unbind()))))
    }

    /// The target that `object`, whose type is of this `kind`, belongs to.
    #[inline]
    pub(crate) fn like(object: &Bound<'_, PyAny>, kind: &ArrayType) -> PyResult<Option<Self>> {
        match kind.target {
            Some(framework) => Ok(Some(Self::BuiltIn(framework))),
            None => Self::like_any_other(object, kind),
        }
    }

    fn like_any_other(object: &Bound<'_, PyAny>, kind: &ArrayType) -> PyResult<Option<Self>> {
        if let Some((framework, _)) = registered_for(object) {
            return Ok(Some(Self::Other(framework)));
        }
        if let Some((api, package)) = kind.exchange.filter(|(api, _)| api.takes_tensors()) {
            return Ok(Some(Self::undescribed(package.into(), Entrance::Exchange(api))));
        }
        let method = intern!(object.py(), "__array_namespace__");
        let class = object.get_type();
        if class.hasattr(method)? {
            return Self::of_namespace(&object.call_method0(method)?);
        }
        // Warp, for one, has no namespace, but its package takes back what its arrays export.
        let py = object.py();
        if !class.hasattr(intern!(py, "__dlpack__"))? && !class.hasattr(intern!(py, "to_dlpack"))? {
            return Ok(None);
        }
        let modules = py.import("sys")?.getattr("modules")?;
        for base in class.mro() {
            let module = base.getattr(intern!(py, "__module__"))?.to_string();
            let ends = module.match_indices('.').map(|(at, _)| at).chain([module.len()]);
            for package in ends.map(|end| &module[..end]).filter(|&name| name != "__main__") {
                if let Some(found) = Self::of_namespace(&modules.call_method1("get", (package,))?)?
                {
                    return Ok(Some(found));
                }
            }
        }
        Ok(None)
    }

    fn undescribed(name: String, entrance: Entrance) -> Self {
        Self::Other(Arc::new(Undescribed::new(name, entrance)))
    }
}
