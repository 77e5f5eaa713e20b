//! Python objects as owners, released safely on any thread and at any time.
//!
//! Whatever an import holds is released with the interpreter attached, even a producer's managed tensor,
//! because a deleter may want it too. There is one way to do that, and it never makes a worker wait.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, ptr};

use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;
use pyo3::{ffi, wrap_pyfunction};

use super::daemon;
use crate::storage::{Callback, Draft, Owner, is_called_from_c};
use crate::{Result, Tensor};

/// Set once the interpreter has begun to exit. A thread that asks for it after that point can be
/// stopped for good, and one that a framework then joins would hang the process.
static EXITING: AtomicBool = AtomicBool::new(false);
/// How many threads have passed that check and not yet finished their release.
static RELEASING: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IS_EXITING_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` while the interpreter is sure to exist, and not at all once it has begun to exit.
#[inline]
fn unless_exiting(work: impl FnOnce()) {
    RELEASING.fetch_add(1, SeqCst);
    // SAFETY: this can be asked at any time.
    if (!EXITING.load(SeqCst) || IS_EXITING_THREAD.get()) && unsafe { ffi::Py_IsInitialized() } != 0
    {
        work();
    }
    RELEASING.fetch_sub(1, SeqCst);
}

/// Keeps `object` alive until the callback is dropped.
#[inline]
pub(super) fn callback_holding(object: Bound<'_, PyAny>) -> Callback {
    // SAFETY: the callback gets our reference, and `release` works on any thread.
    unsafe { Callback::new(object.into_ptr().cast(), release) }
}

/// Keeps `object` alive, as the owner of memory that Python can see.
#[inline]
pub(super) fn holding(object: Bound<'_, PyAny>) -> Owner {
    Owner::Lent(callback_holding(object))
}

/// A capsule that drops `value` when it is freed, which can be on any thread.
pub(super) fn capsule_owning<'py, T: Send + 'static>(
    py: Python<'py>,
    value: T,
    name: &'static CStr,
) -> PyResult<Bound<'py, PyAny>> {
    unsafe extern "C" fn free<T>(capsule: *mut ffi::PyObject) {
        // SAFETY: Python calls this attached, and once. The capsule owns the box.
        unsafe {
            let value = ffi::PyCapsule_GetPointer(capsule, ffi::PyCapsule_GetName(capsule));
            // Unless PyO3 is told that we are attached, it keeps the value's objects until our next call.
            let value = Box::from_raw(value.cast::<T>());
            keeping_exception(|| _ = Python::try_attach(|_| drop(value)));
        }
    }
    let value = Box::into_raw(Box::new(value));
    // SAFETY: the name is static. Without a capsule, the box is still ours.
    unsafe {
        let capsule = ffi::PyCapsule_New(value.cast(), name.as_ptr(), Some(free::<T>));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| drop(Box::from_raw(value)))
    }
}

/// Keeps `value` until the callback is dropped, and then drops it with the interpreter attached. PyO3
/// is not told of that, so its Python objects should be [`Held`].
#[inline]
pub(super) fn released_attached<T: Send + 'static>(value: T) -> Callback {
    unsafe fn free<T>(value: *mut c_void) {
        // SAFETY: this is the box below, and runs once and attached.
        unsafe { keeping_exception(|| drop(Box::from_raw(value.cast::<T>()))) }
    }
    // SAFETY: `when_attached` works on any thread, and frees the box once.
    unsafe {
        Callback::new(Box::into_raw(Box::new(value)).cast(), |it| when_attached(it, free::<T>))
    }
}

/// A Python object that can be dropped like a tensor's owner.
pub(super) struct Held {
    object: NonNull<ffi::PyObject>,
}

// SAFETY: the object is used only by attached threads, and `release` works on any.
unsafe impl Send for Held {}
// SAFETY: as for `Send`.
unsafe impl Sync for Held {}

impl Drop for Held {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the reference is ours.
        unsafe { release(self.object.as_ptr().cast()) }
    }
}

impl Held {
    #[inline]
    pub(super) fn new(object: &Bound<'_, PyAny>) -> Self {
        Self { object: NonNull::new(object.clone().into_ptr()).expect("an object is not NULL") }
    }

    pub(super) fn bind<'py>(&self, py: Python<'py>) -> Bound<'py, PyAny> {
        // SAFETY: our reference keeps the object alive.
        unsafe { Bound::from_borrowed_ptr(py, self.object.as_ptr()) }
    }
}

/// Runs `work` with the interpreter, if this thread is one of Python's. A worker never waits for it,
/// since the thread that has it may be waiting for the worker.
pub(super) fn if_python_thread<T>(work: impl FnOnce(Python<'_>) -> T) -> Option<T> {
    let mut result = None;
    // SAFETY: this can be asked on any thread.
    if !unsafe { ffi::PyGILState_GetThisThreadState() }.is_null() {
        daemon::guard_this_thread();
        // SAFETY: the interpreter exists, and the state is given back. PyO3 alone would trust a call
        // of its own further up the stack, though C may have detached since.
        unless_exiting(|| unsafe {
            let state = ffi::PyGILState_Ensure();
            keeping_exception(|| result = Some(Python::attach(work)));
            ffi::PyGILState_Release(state);
        });
    }
    result
}

pub(super) fn unlock(work: &mut (dyn FnMut() + Send)) {
    if_python_thread(|py| {
        release_deferred();
        py.detach(work);
        release_deferred();
    });
}

/// The elements of a tensor that has just been imported, which now keep `more` alive too.
pub(super) fn also_holding(tensor: Tensor, more: Callback) -> Result<Tensor> {
    let (layout, description) = (Draft::of(tensor.layout()), tensor.block.description());
    let owner = || Owner::Lent(Callback::dropping((tensor, more)).0);
    // SAFETY: the owner holds the tensor, and so its elements.
    unsafe { Tensor::validated(layout, description, owner) }
}

/// Whether this thread has the interpreter. PyO3 cannot tell, as C or another extension may have taken
/// it or let go of it.
#[inline]
pub(super) fn is_attached() -> bool {
    // SAFETY: both can be asked on any thread, at any time.
    unsafe {
        let current = ffi::compat::PyThreadState_GetUnchecked();
        // Before Python 3.12, that is the state of whichever thread has the interpreter.
        !current.is_null() && (cfg!(Py_3_12) || current == ffi::PyGILState_GetThisThreadState())
    }
}

/// # Safety
/// The caller gives up a reference to `object`.
#[inline]
pub(super) unsafe fn release(object: *mut c_void) {
    // SAFETY: the function is called attached, and the reference is ours.
    unsafe { when_attached(object, |object| ffi::Py_DECREF(object.cast())) }
}

/// Calls `free` with `context` now if this thread is attached, and otherwise on one that is.
///
/// # Safety
/// One such call must be sound on any attached thread.
#[inline(always)]
unsafe fn when_attached(context: *mut c_void, free: unsafe fn(*mut c_void)) {
    if !is_attached() {
        // SAFETY: the pair is passed on.
        return unsafe { release_detached(context, free) };
    }
    daemon::guard_this_thread();
    // SAFETY: the thread is attached.
    unsafe { free(context) }
}

/// What was given up without the interpreter. Each may be dropped only with it.
static DEFERRED: Mutex<Vec<Callback>> = Mutex::new(Vec::new());
static HAS_DEFERRED: AtomicBool = AtomicBool::new(false);

/// # Safety
/// As for [`when_attached`].
#[cold]
unsafe fn release_detached(context: *mut c_void, free: unsafe fn(*mut c_void)) {
    // SAFETY: this can be asked on any thread.
    let is_python_thread = !unsafe { ffi::PyGILState_GetThisThreadState() }.is_null();
    // torch lets go of the interpreter to call a deleter, and `del` is still expected to free.
    if is_python_thread && is_called_from_c() {
        daemon::guard_this_thread();
        // SAFETY: the interpreter exists, and we attach to it for the call.
        return unless_exiting(|| unsafe {
            let state = ffi::PyGILState_Ensure();
            free(context);
            ffi::PyGILState_Release(state);
        });
    }
    // SAFETY: only `release_deferred` drops it, which is attached.
    let later = unsafe { Callback::new(context, free) };
    DEFERRED.lock().unwrap_or_else(PoisonError::into_inner).push(later);
    HAS_DEFERRED.store(true, SeqCst);
    ask_main_thread_to_release();
}

#[inline]
pub(super) fn has_deferred() -> bool {
    HAS_DEFERRED.load(Relaxed)
}

/// Releases what was given up without the interpreter, if this thread has it.
#[inline]
pub(super) fn release_deferred() {
    #[cold]
    fn release_all() {
        if is_attached() && HAS_DEFERRED.swap(false, SeqCst) {
            let all = mem::take(&mut *DEFERRED.lock().unwrap_or_else(PoisonError::into_inner));
            // SAFETY: the thread is attached.
            unsafe { keeping_exception(|| drop(all)) }
        }
    }
    if has_deferred() {
        release_all();
    }
}

/// Without this, what a worker has dropped could stay until the next call into this library.
fn ask_main_thread_to_release() {
    static IS_ASKED: AtomicBool = AtomicBool::new(false);
    extern "C" fn on_main_thread(_: *mut c_void) -> c_int {
        IS_ASKED.store(false, SeqCst);
        release_deferred();
        0
    }
    if !IS_ASKED.swap(true, SeqCst) {
        // SAFETY: the interpreter exists, and takes this call from threads that are not attached.
        unless_exiting(|| unsafe {
            if ffi::Py_AddPendingCall(Some(on_main_thread), ptr::null_mut()) != 0 {
                IS_ASKED.store(false, SeqCst);
            }
        });
    }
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

/// A thread that Python did not start attaches to the main interpreter, whatever it is to release.
pub(super) fn require_main_interpreter(_: Python<'_>) -> PyResult<()> {
    // SAFETY: the thread is attached, so it has an interpreter.
    if unsafe { ffi::PyInterpreterState_GetID(ffi::PyInterpreterState_Get()) } == 0 {
        return Ok(());
    }
    Err(PyImportError::new_err(
        "dlbridge does not work in a sub-interpreter; use it in the main one",
    ))
}

/// Must have been called before an owner is dropped.
pub(super) fn watch_for_exit(py: Python<'_>) -> PyResult<()> {
    let _ = crate::cuda::interpreter::UNLOCK.set(unlock);
    py.import("atexit")?
        .call_method1("register", (wrap_pyfunction!(finish_releases, py)?,))
        .map(drop)
}

/// Runs `release` with any pending exception set aside. Python frees objects while it unwinds, and a
/// foreign deleter that runs Python code would otherwise fail or swallow that exception.
///
/// # Safety
/// The thread must be attached.
#[inline]
#[allow(deprecated, reason = "the replacements need Python 3.12")]
pub(super) unsafe fn keeping_exception(release: impl FnOnce()) {
    daemon::guard_this_thread();
    // SAFETY: the thread is attached, and the three references go back as they came.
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
