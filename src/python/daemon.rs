//! Keeping a daemon thread from aborting the process at exit.
//!
//! Before 3.14, Python ends a thread that wants the interpreter during finalization with
//! `pthread_exit`. glibc then unwinds its stack, and aborts at the first Rust frame. Such a thread is
//! made to sleep until the process ends instead, which is what newer versions do themselves.

/// Must have been called on a thread before it runs Python code under a Rust frame.
#[inline]
pub(super) fn guard_this_thread() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if !glibc::is_main_thread() {
        let _ = glibc::HANDLER.try_with(glibc::Handler::arm);
    }
}

/// Python's main thread is the one that finalizes, so it is never ended and needs no guard.
/// Returns whether this is it.
pub(super) fn note_main_thread(py: pyo3::Python<'_>) -> pyo3::PyResult<bool> {
    use pyo3::prelude::*;
    let threading = py.import("threading")?;
    let id: usize = threading.call_method0("main_thread")?.getattr("ident")?.extract()?;
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    glibc::MAIN_THREAD.store(id, std::sync::atomic::Ordering::Relaxed);
    threading.call_method0("get_ident")?.eq(id)
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod glibc {
    use std::ffi::{c_int, c_void};
    use std::ptr;
    use std::sync::atomic::{AtomicUsize, Ordering};

    pub(super) static MAIN_THREAD: AtomicUsize = AtomicUsize::new(0);

    #[inline]
    pub(super) fn is_main_thread() -> bool {
        // SAFETY: any thread can ask for its own handle, which is also Python's number for it.
        MAIN_THREAD.load(Ordering::Relaxed) == unsafe { libc::pthread_self() } as usize
    }

    /// A `struct _pthread_cleanup_buffer`, which ends with the one that was pushed before it.
    type Buffer = [usize; 4];

    unsafe extern "C" {
        fn _pthread_cleanup_push(
            buffer: *mut Buffer,
            run: extern "C" fn(*mut c_void),
            with: *mut c_void,
        );
        fn _pthread_cleanup_pop(buffer: *mut Buffer, execute: c_int);
    }

    /// glibc runs a handler once unwinding has passed its buffer, and counts a buffer on the heap as
    /// passed from the start. So this one runs before any frame is touched.
    pub(super) struct Handler(*mut Buffer);

    thread_local! {
        pub(super) static HANDLER: Handler = Handler(Box::into_raw(Box::default()));
    }

    impl Handler {
        /// Any `longjmp`, such as libjpeg's on a bad file, silently empties the thread's list. Only
        /// pushing shows whether it is empty.
        #[inline]
        pub(super) fn arm(&self) {
            // SAFETY: the buffer lasts until it is popped. It stays only as the list's last entry, so
            // a list that had any is left as it was.
            unsafe {
                _pthread_cleanup_push(self.0, sleep_if_finalizing, ptr::null_mut());
                if (*self.0)[3] != 0 {
                    _pthread_cleanup_pop(self.0, 0);
                    (*self.0)[3] = 0;
                }
            }
        }
    }

    impl Drop for Handler {
        fn drop(&mut self) {
            // SAFETY: this empties the list, and the thread is ending with no later handler in force.
            unsafe {
                _pthread_cleanup_pop(self.0, 0);
                drop(Box::from_raw(self.0));
            }
        }
    }

    extern "C" fn sleep_if_finalizing(_: *mut c_void) {
        // SAFETY: this can be asked at any time.
        while unsafe { pyo3::ffi::Py_IsInitialized() } == 0 {
            std::thread::sleep(std::time::Duration::MAX);
        }
    }
}
