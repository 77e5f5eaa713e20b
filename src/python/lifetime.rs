//! Python objects as owners, and releases that are safe on any thread and at any time.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::{ffi, wrap_pyfunction};

use crate::ffi::DlpackFlags;
use crate::storage::{Callback, Owner};
use crate::{Result, Tensor};

/// Set once the interpreter has begun to exit. A thread that asks for it after that point can be
/// stopped for good, and one that a framework then joins would hang the process.
static EXITING: AtomicBool = AtomicBool::new(false);
/// How many threads have passed that check and not yet finished their release.
static RELEASING: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IS_EXITING_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Runs `release` with the interpreter attached, from any thread, or not at all after exit.
#[inline(always)]
pub(super) fn while_attached(release: impl FnOnce()) {
    RELEASING.fetch_add(1, SeqCst);
    // SAFETY: the interpreter is running, and waits for us before it stops.
    unsafe {
        if (!EXITING.load(SeqCst) || IS_EXITING_THREAD.get()) && ffi::Py_IsInitialized() != 0 {
            let state = ffi::PyGILState_Ensure();
            release();
            ffi::PyGILState_Release(state);
        }
    }
    RELEASING.fetch_sub(1, SeqCst);
}

/// Keeps `object` alive. It is released with the interpreter attached, or leaked after exit.
#[inline]
pub(super) fn owner(object: Bound<'_, PyAny>) -> Owner {
    unsafe fn release(object: *mut c_void) {
        // SAFETY: we own a reference.
        while_attached(|| unsafe { ffi::Py_DECREF(object.cast()) })
    }
    // SAFETY: `release` attaches by itself.
    Owner::Foreign(unsafe { Callback::new(object.into_ptr().cast(), release) })
}

/// The same elements, released on a thread of their own so that no caller waits for the
/// interpreter.
pub(super) fn released_without_waiting(tensor: Tensor) -> Result<Tensor> {
    let (raw, mut flags) = (*tensor.as_dl_tensor(), DlpackFlags::empty());
    flags.set(DlpackFlags::READ_ONLY, tensor.is_readonly());
    flags.set(DlpackFlags::IS_SUBBYTE_TYPE_PADDED, tensor.dtype().is_padded());
    // If no thread can be started, the tensor is dropped on the releasing one after all.
    let release = move || drop(std::thread::Builder::new().spawn(move || drop(tensor)));
    // SAFETY: `release` holds the tensor, and so its shape, its strides and its elements.
    unsafe { Tensor::from_foreign(&raw, flags, release) }
}

#[pyfunction]
fn finish_releases(py: Python<'_>) {
    IS_EXITING_THREAD.set(true);
    EXITING.store(true, SeqCst);
    // Bounded, because a forked child can inherit the count of a thread that it does not have.
    let deadline = Instant::now() + Duration::from_secs(1);
    while RELEASING.load(SeqCst) != 0 && Instant::now() < deadline {
        py.detach(|| std::thread::sleep(Duration::from_millis(1)));
    }
}

/// Must have been called before an [`owner`] is dropped.
pub(super) fn watch_for_exit(py: Python<'_>) -> PyResult<()> {
    static REGISTERED: PyOnceLock<()> = PyOnceLock::new();
    let register = || {
        py.import("atexit")?
            .call_method1("register", (wrap_pyfunction!(finish_releases, py)?,))
            .map(drop)
    };
    REGISTERED.get_or_try_init(py, register).copied()
}

/// Runs `release` with any pending exception set aside. Python frees objects while it unwinds, and a
/// foreign deleter that runs Python code would otherwise fail or swallow that exception.
///
/// # Safety
/// The thread must be attached.
#[inline]
#[allow(deprecated, reason = "the replacements need Python 3.12")]
pub(super) unsafe fn keeping_exception(release: impl FnOnce()) {
    // SAFETY: passed on to the caller; the three references go back as they came.
    unsafe {
        if ffi::PyErr_Occurred().is_null() {
            return release();
        }
        let (mut class, mut value, mut traceback) =
            (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        ffi::PyErr_Fetch(&mut class, &mut value, &mut traceback);
        release();
        ffi::PyErr_Restore(class, value, traceback);
    }
}
