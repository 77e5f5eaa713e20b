//! The origin of each type, worked out once and then read without a lock.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::ffi::PyTypeObject;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::catalogue::{intake_in, package_in, profile_for_classes_of};
use super::profile::{Habit, Origin};
use super::registered;
use crate::python::owner;
use crate::python::protocols::exchange::{self, ExchangeApi};

/// A type can be in any slot of one set. So this many types are remembered, and kept alive.
const SETS: usize = 16;
const WAYS: usize = 4;

/// Written only under [`WRITER`].
struct Slot {
    /// Odd during a write. A reader that sees one even value before and after has read a true pair.
    version: AtomicUsize,
    class: AtomicPtr<PyTypeObject>,
    origin: AtomicPtr<Origin>,
}

static SLOTS: [[Slot; WAYS]; SETS] = [const { [const { Slot::empty() }; WAYS] }; SETS];

struct Writer {
    /// Holding a type keeps another from getting its address.
    held: [[Option<Py<PyType>>; WAYS]; SETS],
    /// Each distinct origin, for good. They are few, because they say nothing of one subclass.
    origins: Vec<&'static Origin>,
    packages: Vec<&'static str>,
    writes: usize,
    /// How often the profiles have changed.
    generation: usize,
}

static WRITER: Mutex<Writer> = Mutex::new(Writer {
    held: [const { [const { None }; WAYS] }; SETS],
    origins: Vec::new(),
    packages: Vec::new(),
    writes: 0,
    generation: 0,
});

/// Freeing a class can run any code, so none may be dropped under this lock.
fn writer() -> MutexGuard<'static, Writer> {
    WRITER.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline(always)]
fn set_of(class: *mut PyTypeObject) -> usize {
    class.addr().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - SETS.ilog2())
}

impl Slot {
    const fn empty() -> Self {
        let (class, origin) = (AtomicPtr::new(ptr::null_mut()), AtomicPtr::new(ptr::null_mut()));
        Self { version: AtomicUsize::new(0), class, origin }
    }

    #[inline(always)]
    fn read(&self, class: *mut PyTypeObject) -> Option<&'static Origin> {
        let version = self.version.load(Acquire);
        if self.class.load(Acquire) != class {
            return None;
        }
        // SAFETY: only NULL and static references are stored.
        let origin = unsafe { self.origin.load(Acquire).as_ref() };
        origin.filter(|_| version.is_multiple_of(2) && self.version.load(Acquire) == version)
    }

    fn write(&self, class: *mut PyTypeObject, origin: Option<&'static Origin>) {
        self.version.fetch_add(1, Release);
        self.class.store(class, Release);
        self.origin.store(origin.map_or(ptr::null(), ptr::from_ref).cast_mut(), Release);
        self.version.fetch_add(1, Release);
    }
}

impl Writer {
    fn package(&mut self, name: String) -> &'static str {
        self.packages.iter().copied().find(|&known| known == name).unwrap_or_else(|| {
            self.packages.push(name.leak());
            self.packages[self.packages.len() - 1]
        })
    }

    fn origin(&mut self, origin: Origin) -> &'static Origin {
        let identity = |origin: &Origin| {
            let Origin { profile, intake, exchange, hides_exchange, is_customised, habit } =
                *origin;
            let addresses = (profile.map(ptr::from_ref), intake.map(ptr::from_ref));
            (addresses, exchange, hides_exchange, is_customised, habit)
        };
        let known = self.origins.iter().copied().find(|known| identity(known) == identity(&origin));
        known.unwrap_or_else(|| {
            self.origins.push(Box::leak(Box::new(origin)));
            self.origins[self.origins.len() - 1]
        })
    }

    /// Returns the class that had to make room.
    fn remember(
        &mut self,
        class: &Bound<'_, PyType>,
        origin: &'static Origin,
    ) -> Option<Py<PyType>> {
        let set = set_of(class.as_type_ptr());
        self.writes += 1;
        let way = self.held[set].iter().position(Option::is_none).unwrap_or(self.writes % WAYS);
        SLOTS[set][way].write(class.as_type_ptr(), Some(origin));
        self.held[set][way].replace(class.clone().unbind())
    }
}

impl Origin {
    #[inline(always)]
    pub(crate) fn of(object: &Bound<'_, PyAny>) -> PyResult<&'static Self> {
        Self::remembered(object.get_type_ptr()).map_or_else(|| Self::learn(&object.get_type()), Ok)
    }

    #[cfg(not(feature = "extension"))]
    pub(crate) fn of_class(class: &Bound<'_, PyType>) -> PyResult<&'static Self> {
        Self::remembered(class.as_type_ptr()).map_or_else(|| Self::learn(class), Ok)
    }

    #[inline(always)]
    fn remembered(class: *mut PyTypeObject) -> Option<&'static Self> {
        SLOTS[set_of(class)].iter().find_map(|slot| slot.read(class))
    }

    /// Notes a new habit for the type of `object`, for as long as its origin is remembered.
    #[cold]
    pub(super) fn note_habit(object: &Bound<'_, PyAny>, habit: Habit) {
        let class = object.get_type_ptr();
        let mut writer = writer();
        for slot in &SLOTS[set_of(class)] {
            if let Some(&origin) = slot.read(class) {
                slot.write(class, Some(writer.origin(Self { habit, ..origin })));
            }
        }
    }

    /// For when the profiles have changed.
    #[cfg(feature = "extension")]
    pub(crate) fn forget_all() {
        let mut writer = writer();
        writer.generation += 1;
        SLOTS.iter().flatten().for_each(|slot| slot.write(ptr::null_mut(), None));
        let forgotten = std::mem::take(&mut writer.held);
        drop(writer);
        drop(forgotten);
    }

    /// Going by names imports no framework.
    #[cold]
    fn learn(class: &Bound<'_, PyType>) -> PyResult<&'static Self> {
        let py = class.py();
        owner::watch_for_exit(py)?;
        let generation = writer().generation;
        let (mut origin, mut has_method) = (Self::default(), false);
        // The most derived class that says how to export decides, so an override is honoured.
        for base in class.mro() {
            let base = base.cast_into::<PyType>()?;
            let package = package_in(&base, "__module__")?.unwrap_or_default();
            let (profile, members) =
                (profile_for_classes_of(&package), base.getattr(intern!(py, "__dict__"))?);
            let defines_method = members.contains(intern!(py, "__dlpack__"))?;
            if origin.intake.is_none() {
                let built_in =
                    profile.map(|profile| intake_in(profile, &base)).transpose()?.flatten();
                // A user's word beats a profile that came after the name could be registered.
                let own = registered::intake_for(&base);
                let is_replaceable = profile.is_some_and(|profile| profile.is_replaceable);
                origin.intake = if is_replaceable { own.or(built_in) } else { built_in.or(own) };
                origin.is_customised = has_method || origin.exchange.is_some();
                if built_in.is_some() || defines_method && origin.profile.is_none() {
                    origin.profile = profile;
                }
            }
            if origin.exchange.is_none() && members.contains(exchange::ATTRIBUTE)? {
                origin.exchange =
                    ExchangeApi::of(&base)?.map(|api| (api, writer().package(package)));
                origin.hides_exchange = has_method;
            }
            has_method |= defines_method;
        }

        let mut writer = writer();
        let origin = writer.origin(origin);
        let evicted = (writer.generation == generation).then(|| writer.remember(class, origin));
        drop(writer);
        drop(evicted);
        Ok(origin)
    }
}
