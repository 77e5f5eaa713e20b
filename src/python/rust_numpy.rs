//! One table of borrows for kernels and for rust-numpy, so that no array is `&` in one and `&mut` in the
//! other.
//!
//! The extensions of rust-numpy share the table that the first of them leaves in NumPy's module. If we
//! come first, we leave one that leads to our own. Otherwise we borrow each NumPy argument in theirs too.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::borrows::{Access, Borrow, addresses};
use super::owner::{self, Held};
use super::protocols::numpy::Api;
use super::values::errors::NOT_IN_PLACE;
use crate::Tensor;
use crate::py_once::PyOnce;
use crate::storage::Callback;

const NAME: &CStr = c"_RUST_NUMPY_BORROW_CHECKING_API";
const IN_USE: c_int = -1;
const NOT_WRITABLE: c_int = -2;

/// Version 1, to which later ones only add. Each function takes the state and an array, and needs the
/// interpreter.
#[repr(C)]
struct Table {
    version: u64,
    state: *mut c_void,
    /// To read and to write.
    acquire: [unsafe extern "C" fn(*mut c_void, *mut PyObject) -> c_int; 2],
    release: [unsafe extern "C" fn(*mut c_void, *mut PyObject); 2],
}

// SAFETY: a table is never written, and its functions lock its state.
unsafe impl Sync for Table {}

static OURS: Table = Table {
    version: 1,
    state: ptr::null_mut(),
    acquire: [acquire::<false>, acquire::<true>],
    release: [release::<false>, release::<true>],
};
static USES_OURS: AtomicBool = AtomicBool::new(false);

/// Whether rust-numpy is known to borrow in our table, so that a borrow there is all that is needed.
#[inline]
pub(super) fn uses_our_table() -> bool {
    USES_OURS.load(Relaxed)
}

fn shared_table(py: Python<'_>, numpy: &Api) -> PyResult<&'static Table> {
    static SHARED: PyOnce<(&Table, Py<PyCapsule>)> = PyOnce::new();
    let find = || {
        let names = py.import(format!("numpy.{}.multiarray", numpy.core))?.dict();
        // SAFETY: our table and the name are static. A capsule of this name has a table that starts like
        // ours, and lasts as long as the capsule, which is kept.
        unsafe {
            let ours = PyCapsule::new_with_pointer(py, NonNull::from(&OURS).cast(), NAME)?;
            let first = names.call_method1("setdefault", (NAME.to_string_lossy(), &ours))?;
            let first = first.cast_into::<PyCapsule>()?;
            let table: &Table = first.pointer_checked(Some(NAME))?.cast().as_ref();
            USES_OURS.store(ptr::eq(table, &OURS), Relaxed);
            PyResult::Ok((table, first.unbind()))
        }
    };
    Ok(SHARED.get_or_try_init(py, find)?.0)
}

/// Leaves our table now, if NumPy has been imported. A fault of NumPy's is raised when an array is met.
pub(super) fn offer_our_table(py: Python<'_>) {
    let offer = || {
        if py.import("sys")?.getattr("modules")?.contains("numpy")? {
            shared_table(py, Api::get(py)?)?;
        }
        PyResult::Ok(())
    };
    drop(offer());
}

/// What rust-numpy has borrowed in our table, by its array and whether it writes.
type Granted = BTreeMap<(usize, bool), Vec<Borrow>>;

fn granted() -> MutexGuard<'static, Granted> {
    static GRANTED: Mutex<Granted> = Mutex::new(BTreeMap::new());
    GRANTED.lock().unwrap_or_else(PoisonError::into_inner)
}

unsafe extern "C" fn acquire<const WRITES: bool>(_: *mut c_void, array: *mut PyObject) -> c_int {
    let grant = || {
        // SAFETY: the table's contract: the thread is attached, and the array is live.
        let object = unsafe { Borrowed::from_ptr(Python::assume_attached(), array) };
        let bytes =
            Api::get(object.py()).and_then(|api| api.bytes_of(&object)).map_err(|_| IN_USE)?;
        if WRITES && !bytes.is_writable {
            return Err(NOT_WRITABLE);
        }
        let access = if WRITES { Access::Output } else { Access::Input };
        let borrow =
            Borrow::new(&addresses(bytes.first, &bytes.axes), access).map_err(|_| IN_USE)?;
        granted().entry((array.addr(), WRITES)).or_default().push(borrow);
        Ok(())
    };
    // So that PyO3 can drop a refusal at once.
    let outcome = std::panic::catch_unwind(|| Python::attach(|_| grant()));
    outcome.unwrap_or(Err(IN_USE)).err().unwrap_or(0)
}

extern "C" fn release<const WRITES: bool>(_: *mut c_void, array: *mut PyObject) {
    let (mut all, key) = (granted(), (array.addr(), WRITES));
    let ended = all.get_mut(&key).and_then(Vec::pop);
    if all.get(&key).is_some_and(Vec::is_empty) {
        all.remove(&key);
    }
    drop((all, ended));
}

/// A borrow in rust-numpy's own table, which must be dropped with the interpreter attached.
struct Theirs {
    table: &'static Table,
    /// It finds the borrow again by the array's layout, and nobody can change that of this view.
    view: Held,
    writes: bool,
}

impl Drop for Theirs {
    fn drop(&mut self) {
        // SAFETY: we are attached, and the view has been borrowed in this way.
        unsafe {
            let view = self.view.bind(Python::assume_attached());
            self.table.release[usize::from(self.writes)](self.table.state, view.as_ptr())
        }
    }
}

/// Borrows `object` in rust-numpy's own table, if that is in use and `tensor` is a NumPy array's memory.
#[inline]
pub(super) fn borrow(
    object: &Bound<'_, PyAny>,
    tensor: &Tensor,
    access: Access,
) -> PyResult<Option<Callback>> {
    if uses_our_table() {
        return Ok(None);
    }
    let Some(numpy) = Api::of_array(object).filter(|_| !tensor.is_empty()) else { return Ok(None) };
    let (table, writes) = (shared_table(object.py(), numpy)?, access == Access::Output);
    if ptr::eq(table, &OURS) || numpy.bytes_of(object)?.first != tensor.data_ptr().addr() {
        return Ok(None);
    }
    let view = numpy.view_of(object)?;
    // SAFETY: we are attached, and the view is an array.
    if unsafe { table.acquire[usize::from(writes)](table.state, view.as_ptr()) } != 0 {
        return Err(NOT_IN_PLACE.raise(
            "rust-numpy finds that the memory overlaps an array that is in use; pass memory of its own, such as a copy",
        ));
    }
    Ok(Some(owner::released_attached(Theirs { table, view: Held::new(&view), writes })))
}
