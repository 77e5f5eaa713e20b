//! Keeping a torch storage's memory, which holding the storage does not do.
//!
//! `resize_`, a larger `out=` and `share_memory_` give a storage new memory and free the old. So the
//! storage's ownership is turned into one count of several, as `c10::RefcountedDeleterContext` does for
//! torch's own aliases. That lasts as long as the memory, and makes `_lazy_clone` raise.
//!
//! torch recognises GPU, pinned and shared memory by its deleter, which therefore has to stay. Such a
//! storage is locked instead: what would move its memory raises.
//!
//! No API of torch's offers either, so both write to its `StorageImpl`. The start of that has been
//! the same from 2.3 to 2.16, and is compared with real storages before it is relied on.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::{Mutex, PoisonError};

use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::critical_section::with_critical_section;
use pyo3::types::{PySlice, PyType};

use crate::py_once::intern;
use crate::python::owner::{self, Held};
use crate::storage::Callback;

type Deleter = unsafe extern "C" fn(*mut c_void);

/// The start of a `c10::StorageImpl`. torch changes it without the interpreter, so no reference to one
/// is ever made.
#[repr(C)]
struct StorageImpl {
    vtable_and_counts: [usize; 2],
    data: *mut c_void,
    /// A `std::unique_ptr`: the deleter and its context, in the order of the C++ library.
    ownership: [*mut c_void; 2],
    device_type: i8,
    bytes: usize,
    is_size_symbolic: u8,
    is_resizable: u8,
}

const CPU: i8 = 0;

/// What a storage owned before it was counted.
struct Counted {
    references: AtomicUsize,
    deleter: Deleter,
    context: *mut c_void,
}

enum Change {
    Add,
    Remove,
    NeverResize,
}

fn count(deleter: Deleter, context: *mut c_void) -> *mut Counted {
    Box::into_raw(Box::new(Counted { references: AtomicUsize::new(1), deleter, context }))
}

/// The deleter of a counted storage, which is known by its address.
///
/// # Safety
/// `counted` must have come from [`count`], and the caller gives up one of its references.
#[inline(never)]
unsafe extern "C" fn release(counted: *mut c_void) {
    let counted = counted.cast::<Counted>();
    // SAFETY: our reference keeps the box alive, and the last one owns it and the context.
    unsafe {
        if (*counted).references.fetch_sub(1, AcqRel) == 1 {
            let Counted { deleter, context, .. } = *Box::from_raw(counted);
            deleter(context);
        }
    }
}

/// Changes a storage's locks, and says whether that has left none of one that is not resizable.
///
/// # Safety
/// `storage` must be live, and stay so from its first lock to its last.
unsafe fn change_locks(storage: *mut StorageImpl, change: Change) -> bool {
    /// By address: the number of locks, and whether it is to be resizable after them.
    static LOCKED: Mutex<BTreeMap<usize, (usize, u8)>> = Mutex::new(BTreeMap::new());
    let mut locked = LOCKED.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: the storage is live. torch reads the flag as it starts to resize, and either value will do.
    unsafe {
        let flag = &raw mut (*storage).is_resizable;
        let (locks, after) = locked.entry(storage.addr()).or_insert_with(|| (0, flag.replace(0)));
        match change {
            Change::Add => *locks += 1,
            Change::Remove => *locks = locks.saturating_sub(1),
            Change::NeverResize => *after = 0,
        }
        if *locks > 0 {
            return false;
        }
        flag.write(*after);
    }
    locked.remove(&storage.addr()).is_some_and(|(_, is_resizable)| is_resizable == 0)
}

/// Where things are in the installed torch.
pub(crate) struct Storages {
    class: Py<PyType>,
    /// The word of a Python storage, after its header, that points to its `StorageImpl`.
    pointer_at: usize,
    context_at: usize,
    /// That of the CPU's allocator, which needs no interpreter.
    plain_deleter: usize,
    /// `TensorBase`, if the way from such an object to its `StorageImpl` is as [`storage_in`] has it.
    tensor_class: Option<Py<PyType>>,
}

/// A storage's memory, and what keeps it where it is.
pub(crate) struct Kept {
    pub addresses: Range<usize>,
    pub holder: Callback,
}

impl Storages {
    /// `None` if a storage is not laid out as we know it.
    pub(crate) fn find(torch: &Bound<'_, PyModule>) -> PyResult<Option<Self>> {
        const BYTES: usize = 200;
        let class = torch.getattr("UntypedStorage")?.cast_into::<PyType>()?;
        let resizable = class.call1((BYTES,))?;
        let fixed = resizable.get_item(PySlice::new(torch.py(), 8, BYTES as isize, 1))?;
        let Some(address) = resizable.getattr_opt("_cdata")? else { return Ok(None) };
        let size = class.getattr("__basicsize__")?.extract::<usize>()?;
        let (address, data) =
            (address.extract::<usize>()?, resizable.call_method0("data_ptr")?.extract::<usize>()?);

        // SAFETY: the words are within the object, and one that equals `_cdata`
        // points to a live `StorageImpl`, which has more members than we name.
        unsafe {
            let mut words = 0..(size - size_of::<ffi::PyObject>()) / size_of::<usize>();
            let Some(pointer_at) = words.find(|&at| inside(&resizable, at).addr() == address)
            else {
                return Ok(None);
            };
            let (first, second) = (inside(&resizable, pointer_at), inside(&fixed, pointer_at));
            let ownership = (*first).ownership.map(|word| word.addr());
            let facts = |it: *mut StorageImpl| {
                ((*it).data.addr(), (*it).device_type, (*it).bytes, (*it).is_resizable)
            };
            let is_as_known = [first, second].map(facts)
                == [(data, CPU, BYTES, 1), (data + 8, CPU, BYTES - 8, 0)];
            let context_at = ownership.iter().position(|&word| word == data);
            let Some(context_at) = context_at.filter(|_| is_as_known) else { return Ok(None) };
            Ok(Some(Self {
                class: class.unbind(),
                pointer_at,
                context_at,
                plain_deleter: ownership[1 - context_at],
                tensor_class: class_if_laid_out_as_known(torch).ok().flatten(),
            }))
        }
    }

    /// The `StorageImpl` that `storage` keeps alive.
    #[inline]
    fn inner(&self, storage: &Bound<'_, PyAny>) -> Option<*mut StorageImpl> {
        let is_storage = storage.get_type_ptr() == self.class.as_ptr().cast();
        // SAFETY: an instance of the class has that word.
        is_storage.then(|| unsafe { inside(storage, self.pointer_at) }).filter(|it| !it.is_null())
    }

    /// Keeps the memory of `storage`, which is that of `tensor`, for any time. `None` if it has none.
    #[inline(always)]
    pub(crate) fn keep(
        &self,
        tensor: &Bound<'_, PyAny>,
        storage: &Bound<'_, PyAny>,
    ) -> PyResult<Option<Kept>> {
        let Some(inner) = self.inner(storage) else { return Ok(None) };
        loop {
            // SAFETY: the object keeps it alive.
            let (data, deleter) = unsafe { ((*inner).data, self.deleter_of(inner)) };
            if data.is_null() {
                return Ok(None);
            }
            if deleter != self.plain_deleter
                && deleter != release as Deleter as usize
                && let Some(movers) = self.movers_if_known_by_deleter(tensor, storage, inner)?
            {
                return self.lock_for_good_on_host(storage, inner, movers).map(Some);
            }
            // SAFETY: the object keeps it alive, and no other thread of ours is changing it. torch may
            // have while it was asked, and then the answers are of other memory.
            let counted = with_critical_section(storage, || unsafe {
                (self.deleter_of(inner) == deleter).then(|| self.add_reference(inner))
            });
            match counted {
                Some(Some((counted, addresses))) => {
                    let holder = self.holder_of(counted);
                    return Ok(Some(Kept { addresses, holder }));
                }
                Some(None) => return self.lock_for_good_on_host(storage, inner, &MOVERS).map(Some),
                None => {}
            }
        }
    }

    /// Keeps the memory of `tensor` if that is the CPU allocator's or is counted already, and asks torch
    /// nothing. The storage's Python object would be a fifth of an import, and only a lock needs it: one is
    /// taken in the place of a first count, unless it `may_count`.
    #[inline(always)]
    pub(crate) fn keep_if_usual<'py>(
        &self,
        tensor: &Bound<'py, PyAny>,
        may_count: bool,
        storage: impl FnOnce() -> PyResult<Bound<'py, PyAny>>,
    ) -> PyResult<Option<Kept>> {
        let Some(inner) = self.usual_storage_of(tensor) else { return Ok(None) };
        // SAFETY: the tensor keeps its storage alive. This build has a GIL, and no Python code runs before
        // the count, so no other thread of ours is changing it.
        let counted = unsafe {
            if !may_count && self.deleter_of(inner) == self.plain_deleter {
                return Ok(self.lock(&storage()?));
            }
            self.add_reference(inner)
        };
        let Some((counted, addresses)) = counted else { return Ok(None) };
        Ok(Some(Kept { addresses, holder: self.holder_of(counted) }))
    }

    /// Whether [`keep_if_usual`](Self::keep_if_usual) would keep the memory of `tensor`.
    pub(crate) fn is_usual(&self, tensor: &Bound<'_, PyAny>) -> bool {
        self.usual_storage_of(tensor).is_some()
    }

    #[inline(always)]
    fn usual_storage_of(&self, tensor: &Bound<'_, PyAny>) -> Option<*mut StorageImpl> {
        let class = self.tensor_class.as_ref()?;
        // SAFETY: the object is checked to be a tensor, which keeps its storage alive.
        unsafe {
            if ffi::PyObject_TypeCheck(tensor.as_ptr(), class.as_ptr().cast()) == 0 {
                return None;
            }
            let usual = [self.plain_deleter, release as Deleter as usize];
            Some(storage_in(tensor)).filter(|&it| {
                !it.is_null() && !(*it).data.is_null() && usual.contains(&self.deleter_of(it))
            })
        }
    }

    /// # Safety
    /// `storage` must be live.
    #[inline]
    unsafe fn deleter_of(&self, storage: *mut StorageImpl) -> usize {
        // SAFETY: the storage is live.
        unsafe { (*storage).ownership[1 - self.context_at].addr() }
    }

    /// Whether one of torch's allocators has given the memory. Theirs is its own context, as
    /// `c10::Allocator::is_simple_data_ptr` has it, where another library's has its deleter's state.
    pub(crate) fn is_from_allocator(&self, storage: &Bound<'_, PyAny>) -> bool {
        // SAFETY: the object keeps it alive.
        self.inner(storage)
            .is_some_and(|it| unsafe { (*it).ownership[self.context_at] == (*it).data })
    }

    /// The methods that would move the memory, if it is of a kind that cannot be counted.
    #[cold]
    fn movers_if_known_by_deleter(
        &self,
        tensor: &Bound<'_, PyAny>,
        storage: &Bound<'_, PyAny>,
        inner: *mut StorageImpl,
    ) -> PyResult<Option<&'static [&'static str]>> {
        // This gives a copy-on-write storage memory of its own.
        storage.call_method0(intern!(storage.py(), "data_ptr"))?;
        // SAFETY: the object keeps it alive.
        Ok(if unsafe { (*inner).device_type } != CPU {
            Some(&[])
        } else if ask(storage, "is_shared")? {
            // Each of torch's two ways to share moves what the other has made.
            let has_descriptor = storage.call_method0("_get_shared_fd").is_ok();
            Some(if has_descriptor { &MOVERS[1..] } else { &MOVERS[..1] })
        } else {
            ask(tensor, "is_pinned")?.then_some(&MOVERS)
        })
    }

    /// `None` if the storage does not own its memory.
    ///
    /// # Safety
    /// The storage must be live, and no other thread may change its memory meanwhile.
    #[inline]
    unsafe fn add_reference(
        &self,
        storage: *mut StorageImpl,
    ) -> Option<(NonNull<Counted>, Range<usize>)> {
        // SAFETY: the pair is a deleter and its context, and is replaced by one that calls them in the
        // end. Until then the storage's own reference keeps the count alive.
        unsafe {
            let ownership = (&raw mut (*storage).ownership).cast::<*mut c_void>();
            let context = ownership.add(self.context_at);
            let deleter = ownership.add(1 - self.context_at).cast::<Option<Deleter>>();
            let (old_deleter, old_context) = (deleter.read()?, NonNull::new(context.read())?);
            if !ptr::fn_addr_eq(old_deleter, release as Deleter) {
                context.write(count(old_deleter, old_context.as_ptr()).cast());
                deleter.write(Some(release));
            }
            let counted = NonNull::new(context.read().cast::<Counted>())?;
            counted.as_ref().references.fetch_add(1, Relaxed);
            Some((counted, addresses_of(storage)))
        }
    }

    /// Takes over a reference.
    #[inline]
    fn holder_of(&self, counted: NonNull<Counted>) -> Callback {
        // SAFETY: the reference is ours, and the count's own function gives it up on any thread.
        let (holder, deleter) = unsafe {
            let give_up = |counted| release(counted);
            (Callback::new(counted.as_ptr().cast(), give_up), counted.as_ref().deleter)
        };
        if deleter as usize == self.plain_deleter {
            return holder;
        }
        // Any other deleter may wait for the interpreter, as that of `torch.from_numpy` does.
        owner::released_attached(holder)
    }

    /// Keeps the memory of `storage` by making `resize_` raise. It is as it was once the holder is gone.
    #[inline(never)]
    pub(crate) fn lock(&self, storage: &Bound<'_, PyAny>) -> Option<Kept> {
        self.inner(storage).map(|inner| self.lock_inner(storage, inner))
    }

    fn lock_inner(&self, storage: &Bound<'_, PyAny>, inner: *mut StorageImpl) -> Kept {
        // SAFETY: the object keeps it alive, and the guard holds the object.
        let addresses = unsafe {
            change_locks(inner, Change::Add);
            addresses_of(inner)
        };
        let guard = Lock { storage: Held::new(storage), inner };
        Kept { addresses, holder: owner::released_attached(guard) }
    }

    /// A lock that outlasts the call, under which these `movers` raise too. `.numpy()` guards its own
    /// arrays with the same flag, and nothing would show that it has, so on the host that stays off.
    #[cold]
    fn lock_for_good_on_host(
        &self,
        storage: &Bound<'_, PyAny>,
        inner: *mut StorageImpl,
        movers: &[&str],
    ) -> PyResult<Kept> {
        let kept = self.lock_inner(storage, inner);
        if !movers.is_empty() {
            // SAFETY: the lock keeps it alive.
            unsafe { change_locks(inner, Change::NeverResize) };
            let refuse = wrap_pyfunction!(refuse_to_move, storage.py())?;
            movers.iter().try_for_each(|&name| storage.setattr(name, &refuse))?;
        }
        Ok(kept)
    }
}

/// The methods by which `share_memory_` and `multiprocessing` move a storage.
const MOVERS: [&str; 2] = ["_share_fd_cpu_", "_share_filename_cpu_"];

#[pyfunction]
fn refuse_to_move() -> PyResult<()> {
    Err(PyRuntimeError::new_err(
        "the tensor cannot move to shared memory while dlbridge shares it; send a clone, or drop what was made from it",
    ))
}

struct Lock {
    storage: Held,
    inner: *mut StorageImpl,
}

// SAFETY: the pointer is used only under the table's mutex, and the object keeps it valid.
unsafe impl Send for Lock {}

impl Drop for Lock {
    fn drop(&mut self) {
        // SAFETY: the object has kept it alive since the lock was added.
        if unsafe { change_locks(self.inner, Change::Remove) } {
            let allow_moves = |py: Python<'_>| {
                let members = self.storage.bind(py).getattr(intern!(py, "__dict__"))?;
                let mut set = MOVERS.iter().filter(|name| members.contains(name).unwrap_or(false));
                set.try_for_each(|name| members.del_item(name))
            };
            Python::try_attach(|py| drop(allow_moves(py)));
        }
    }
}

/// A tensor's object starts with a pointer to a `TensorImpl`, whose first member is its storage or NULL.
///
/// # Safety
/// `tensor` must start with a pointer that is NULL or leads to three words.
#[inline]
unsafe fn storage_in(tensor: &Bound<'_, PyAny>) -> *mut StorageImpl {
    // SAFETY: the storage follows the vtable and the counts.
    unsafe {
        let inner = NonNull::new(inside(tensor, 0).cast::<*mut StorageImpl>());
        inner.map_or(ptr::null_mut(), |inner| inner.add(2).read())
    }
}

/// Without a GIL, only the storage's object has a lock under which to count it.
fn class_if_laid_out_as_known(torch: &Bound<'_, PyModule>) -> PyResult<Option<Py<PyType>>> {
    let class = torch.getattr("_C")?.getattr("TensorBase")?.cast_into::<PyType>()?;
    let sample = torch.getattr("Tensor")?.call0()?;
    let address = |object: &Bound<'_, PyAny>| object.getattr("_cdata")?.extract::<usize>();
    let (tensor, storage) = (address(&sample)?, address(&sample.call_method0("untyped_storage")?)?);
    // SAFETY: a tensor's object has members, and one that equals `_cdata` points to a `TensorImpl`.
    let agrees =
        || unsafe { inside(&sample, 0).addr() == tensor && storage_in(&sample).addr() == storage };
    let is_as_known = sample.is_instance(&class)? && agrees();
    Ok((is_as_known && !cfg!(Py_GIL_DISABLED)).then(|| class.unbind()))
}

/// # Safety
/// `object` must have that many words and one more after its header.
#[inline]
unsafe fn inside(object: &Bound<'_, PyAny>, at: usize) -> *mut StorageImpl {
    // SAFETY: the word is in the object.
    unsafe { object.as_ptr().add(1).cast::<*mut StorageImpl>().add(at).read() }
}

/// # Safety
/// `storage` must be live.
#[inline(always)]
unsafe fn addresses_of(storage: *mut StorageImpl) -> Range<usize> {
    // SAFETY: the storage is live.
    let (start, bytes, is_symbolic) =
        unsafe { ((*storage).data.addr(), (*storage).bytes, (*storage).is_size_symbolic != 0) };
    start..start.saturating_add(if is_symbolic { 0 } else { bytes })
}

fn ask(object: &Bound<'_, PyAny>, method: &str) -> PyResult<bool> {
    object.call_method0(method)?.is_truthy()
}
