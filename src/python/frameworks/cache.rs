//! The [`ArrayType`] of each class, worked out once for each change of the class, and read without a lock.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::ffi::PyTypeObject;
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::{ArrayType, Habit, Masks, Route, catalogue};
use crate::py_once::intern;
use crate::python::protocols::exchange::{self, ExchangeApi};

/// A type can be in any slot of one set. So this many types are remembered, and kept alive.
const SETS: usize = 16;
const WAYS: usize = 4;

/// Written only under [`WRITER`].
struct Slot {
    /// Odd during a write. A reader that sees one even value before and after has read a true pair.
    version: AtomicUsize,
    class: AtomicPtr<PyTypeObject>,
    /// The class's [`edition`] when the kind was worked out, which is never 0.
    edition: AtomicU32,
    kind: AtomicPtr<ArrayType>,
}

static SLOTS: [[Slot; WAYS]; SETS] = [const { [const { Slot::empty() }; WAYS] }; SETS];

struct Writer {
    /// Holding a type keeps another from getting its address.
    held: [[Option<Py<PyType>>; WAYS]; SETS],
    /// Each distinct kind, for good. They are few, because they say nothing of one subclass.
    kinds: Vec<&'static ArrayType>,
    texts: Vec<&'static str>,
    writes: usize,
    /// How often the frameworks have changed.
    generation: usize,
}

static WRITER: Mutex<Writer> = Mutex::new(Writer {
    held: [const { [const { None }; WAYS] }; SETS],
    kinds: Vec::new(),
    texts: Vec::new(),
    writes: 0,
    generation: 0,
});

/// Freeing a class can run any code, so none may be dropped under this lock.
fn writer() -> MutexGuard<'static, Writer> {
    WRITER.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline]
fn set_of(class: *mut PyTypeObject) -> usize {
    class.addr().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - SETS.ilog2())
}

/// CPython's version tag of a class. Any change to the class or to a base sets it to 0, and the next
/// lookup of an attribute gives it a number that no class has had.
///
/// # Safety
/// `class` must be live.
#[inline]
unsafe fn edition(class: *mut PyTypeObject) -> u32 {
    // SAFETY: the field is in the class, and CPython writes it atomically where there is no GIL.
    unsafe { AtomicU32::from_ptr(&raw mut (*class).tp_version_tag) }.load(Relaxed)
}

/// Whether an attribute of `class` has been looked up since it last changed, as making an instance does.
pub(super) fn has_been_used(class: &Bound<'_, PyType>) -> bool {
    // SAFETY: we hold the class.
    unsafe { edition(class.as_type_ptr()) != 0 }
}

impl Slot {
    const fn empty() -> Self {
        let (class, kind) = (AtomicPtr::new(ptr::null_mut()), AtomicPtr::new(ptr::null_mut()));
        Self { version: AtomicUsize::new(0), class, edition: AtomicU32::new(0), kind }
    }

    #[inline(always)]
    fn read(&self, class: *mut PyTypeObject, edition: u32) -> Option<&'static ArrayType> {
        let version = self.version.load(Acquire);
        if self.class.load(Acquire) != class || self.edition.load(Acquire) != edition {
            return None;
        }
        // SAFETY: only NULL and static references are stored.
        let kind = unsafe { self.kind.load(Acquire).as_ref() };
        kind.filter(|_| version.is_multiple_of(2) && self.version.load(Acquire) == version)
    }

    fn write(&self, class: *mut PyTypeObject, edition: u32, kind: Option<&'static ArrayType>) {
        self.version.fetch_add(1, Release);
        self.class.store(class, Release);
        self.edition.store(edition, Release);
        self.kind.store(kind.map_or(ptr::null(), ptr::from_ref).cast_mut(), Release);
        self.version.fetch_add(1, Release);
    }
}

/// One lasting copy of a package's name or of a built-in framework's wording.
pub(super) fn interned(text: &str) -> &'static str {
    let texts = &mut writer().texts;
    texts.iter().copied().find(|&known| known == text).unwrap_or_else(|| {
        texts.push(text.to_string().leak());
        texts[texts.len() - 1]
    })
}

impl Writer {
    fn kind(&mut self, kind: ArrayType) -> &'static ArrayType {
        let identity = |kind: &ArrayType| {
            let ArrayType {
                framework,
                route,
                exchange,
                hides_exchange,
                is_customised,
                masks,
                habit,
                ..
            } = *kind;
            let addresses =
                (framework.map(|it| ptr::from_ref(it.target())), route.map(ptr::from_ref));
            (addresses, exchange, hides_exchange, is_customised, masks, habit)
        };
        let known = self.kinds.iter().copied().find(|known| identity(known) == identity(&kind));
        known.unwrap_or_else(|| {
            self.kinds.push(Box::leak(Box::new(kind)));
            self.kinds[self.kinds.len() - 1]
        })
    }

    /// Returns the class that had to make room.
    fn remember(
        &mut self,
        class: &Bound<'_, PyType>,
        edition: u32,
        kind: &'static ArrayType,
    ) -> Option<Py<PyType>> {
        let set = set_of(class.as_type_ptr());
        self.writes += 1;
        // Ways fill in order, so an earlier edition comes before any that is free.
        let is_free = |held: &Option<Py<PyType>>| held.as_ref().is_none_or(|held| held.is(class));
        let way = self.held[set].iter().position(is_free).unwrap_or(self.writes % WAYS);
        SLOTS[set][way].write(class.as_type_ptr(), edition, Some(kind));
        self.held[set][way].replace(class.clone().unbind())
    }
}

impl ArrayType {
    #[inline(always)]
    pub(crate) fn of(object: &Bound<'_, PyAny>) -> PyResult<&'static Self> {
        // SAFETY: an object keeps its class alive.
        unsafe { Self::remembered(object.get_type_ptr()) }
            .map_or_else(|| Self::learn(&object.get_type()), Ok)
    }

    /// # Safety
    /// `class` must be live.
    #[inline]
    unsafe fn remembered(class: *mut PyTypeObject) -> Option<&'static Self> {
        // SAFETY: the class is live.
        let edition = unsafe { edition(class) };
        SLOTS[set_of(class)].iter().find_map(|slot| slot.read(class, edition))
    }

    /// Notes a new habit for the type of `object`, for as long as its kind is remembered.
    #[cold]
    pub(super) fn note_habit(object: &Bound<'_, PyAny>, habit: Habit) {
        let class = object.get_type_ptr();
        let mut writer = writer();
        for slot in &SLOTS[set_of(class)] {
            let edition = slot.edition.load(Relaxed);
            if let Some(&kind) = slot.read(class, edition) {
                slot.write(class, edition, Some(writer.kind(Self { habit, ..kind })));
            }
        }
    }

    /// For when the frameworks have changed.
    pub(crate) fn forget_all() {
        let mut writer = writer();
        writer.generation += 1;
        SLOTS.iter().flatten().for_each(|slot| slot.write(ptr::null_mut(), 0, None));
        let forgotten = std::mem::take(&mut writer.held);
        drop(writer);
        drop(forgotten);
    }

    /// Going by names imports no framework.
    #[cold]
    fn learn(class: &Bound<'_, PyType>) -> PyResult<&'static Self> {
        let py = class.py();
        let generation = writer().generation;
        // This lookup also gives a class that has just changed its new edition.
        let declares_mask = class.hasattr(intern!(py, "mask"))?;
        // SAFETY: we hold the class.
        let edition = unsafe { edition(class.as_type_ptr()) };
        let (mut kind, mut has_method) = (Self::default(), false);
        // The most derived class that says how to export decides, so an override is honoured.
        for base in class.mro() {
            let base = base.cast_into::<PyType>()?;
            let package = catalogue::package_in(&base, "__module__")?.unwrap_or_default();
            let framework = catalogue::built_in(if package == "jaxlib" { "jax" } else { &package });
            let (name, members) = (base.name()?, base.getattr(intern!(py, "__dict__"))?);
            let defines_method = members.contains(intern!(py, "__dlpack__"))?;
            if kind.route.is_none() {
                static REGISTERED: Route = Route::Registered;
                let mut routes = framework.into_iter().flat_map(|framework| framework.routes());
                let built_in = routes.find(|(known, _)| name == *known).map(|(_, route)| route);
                // A library that is no target is not reserved, so a user may describe it.
                let own = catalogue::registered_with(&base).map(|_| &REGISTERED);
                let is_reserved = framework.is_some_and(|framework| framework.is_target());
                kind.route = if is_reserved { built_in.or(own) } else { own.or(built_in) };
                kind.is_customised = has_method || kind.exchange.is_some();
                if built_in.is_some() || defines_method && kind.framework.is_none() {
                    kind.framework = framework;
                }
            }
            if kind.exchange.is_none() && members.contains(exchange::ATTRIBUTE)? {
                kind.exchange = ExchangeApi::of(&base)?.map(|api| (api, interned(&package)));
                kind.hides_exchange = has_method;
            }
            has_method |= defines_method;
        }
        kind.target = kind.framework.filter(|framework| framework.is_target());
        kind.write_notice = kind.framework.and_then(|framework| framework.write_notice());
        let is_known = match kind.route {
            Some(Route::NumPy) => {
                catalogue::package_in(class, "__module__")?.is_some_and(|it| it == "numpy")
            }
            route => route.is_some() || kind.framework.is_some(),
        };
        kind.masks = match () {
            _ if is_known => Masks::Nowhere,
            _ if declares_mask || class.hasattr("_mask")? || class.hasattr("__getattr__")? => {
                Masks::Anywhere
            }
            _ if class.getattr("__dictoffset__")?.is_truthy()? => Masks::InInstance,
            _ => Masks::Nowhere,
        };

        let mut writer = writer();
        let kind = writer.kind(kind);
        let is_current = writer.generation == generation && edition != 0;
        let evicted = is_current.then(|| writer.remember(class, edition, kind));
        drop(writer);
        drop(evicted);
        Ok(kind)
    }
}
