//! torch's stable C ABI, in the copy of torch that Python has loaded. Older versions have less of it.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;

use libloading::Library;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyType};
use pyo3::{ffi, intern};

use crate::copy::{HostPool, Work, offer_pool};

/// Each function returns 0 if it has succeeded.
type Status = i32;
type Handle = *mut c_void;
type Getter<T> = unsafe extern "C" fn(Handle, *mut T) -> Status;
type Task = unsafe extern "C" fn(i64, i64, *mut c_void);

pub(super) struct LibTorch {
    pub tensors: Option<Tensors>,
    pool: Option<Pool>,
}

impl LibTorch {
    /// `None` until torch has been imported, which this never does. From the first `Some` on, large
    /// copies use torch's threads.
    pub(super) fn get(py: Python<'_>) -> Option<&'static Self> {
        static LOADED: PyOnceLock<LibTorch> = PyOnceLock::new();
        LOADED.get(py).or_else(|| {
            // SAFETY: the interpreter keeps its table of modules.
            let modules = unsafe { Bound::from_borrowed_ptr(py, ffi::PyImport_GetModuleDict()) };
            let module =
                modules.cast::<PyDict>().ok()?.get_item(intern!(py, "torch._C")).ok()??;
            let path: std::path::PathBuf = module.getattr("__file__").ok()?.extract().ok()?;
            let torch = LOADED.get_or_init(py, || Self::load(&module, &path));
            if let Some(pool) = &torch.pool {
                offer_pool(pool);
            }
            Some(torch)
        })
    }

    /// A symbol is looked for in the extension module at `path` and in the libraries that it needs.
    #[cold]
    fn load(module: &Bound<'_, PyAny>, path: &std::path::Path) -> Self {
        // SAFETY: Python has loaded it already, so no initialiser runs.
        let library =
            unsafe { Library::new(path) }.ok().map(|library| &*Box::leak(Box::new(library)));
        Self {
            tensors: library.and_then(|library| Tensors::find(library, module)),
            pool: library.and_then(Pool::find),
        }
    }
}

/// # Safety
/// `F` must be the type of the function, if there is one.
unsafe fn function<F: Copy>(library: &'static Library, name: &CStr) -> Option<F> {
    // SAFETY: the caller vouches for the type, and the library stays loaded.
    unsafe { library.get::<F>(name) }.ok().map(|symbol| *symbol)
}

/// What torch knows of a tensor, and DLPack cannot say.
pub(super) struct Facts {
    pub is_negated: bool,
    pub is_conjugated: bool,
    pub storage_bytes: usize,
    /// In elements.
    pub storage_offset: usize,
}

/// Since torch 2.16.
pub(super) struct Tensors {
    class: Py<PyType>,
    from_pyobject: unsafe extern "C" fn(*mut ffi::PyObject, *mut Handle) -> Status,
    delete: unsafe extern "C" fn(Handle) -> Status,
    is_neg: Getter<bool>,
    is_conj: Getter<bool>,
    storage_size: Getter<i64>,
    storage_offset: Getter<i64>,
    /// A handle points to a C++ tensor, and the Python object has one straight after its header.
    /// Pointing there saves a quarter of an import, so that is checked once against a real handle.
    has_handle_inside: PyOnceLock<bool>,
}

impl Tensors {
    fn find(library: &'static Library, module: &Bound<'_, PyAny>) -> Option<Self> {
        // SAFETY: the fields have the types of these functions, which the stable ABI fixes.
        unsafe {
            Some(Self {
                class: module.getattr("TensorBase").ok()?.cast_into().ok()?.unbind(),
                from_pyobject: function(library, c"torch_tensor_from_pyobject")?,
                delete: function(library, c"aoti_torch_delete_tensor_object")?,
                is_neg: function(library, c"torch_is_neg")?,
                is_conj: function(library, c"torch_is_conj")?,
                storage_size: function(library, c"aoti_torch_get_storage_size")?,
                storage_offset: function(library, c"aoti_torch_get_storage_offset")?,
                has_handle_inside: PyOnceLock::new(),
            })
        }
    }

    /// A handle that is valid until Python code runs.
    #[inline(always)]
    fn borrow_handle(&self, tensor: &Bound<'_, PyAny>) -> Option<Handle> {
        // SAFETY: both objects are live.
        if unsafe { ffi::PyObject_TypeCheck(tensor.as_ptr(), self.class.as_ptr().cast()) } == 0 {
            return None;
        }
        let inside: Handle = tensor.as_ptr().wrapping_add(1).cast();
        let is_like_a_real_one = || {
            let mut real = ptr::null_mut();
            // SAFETY: we are attached, and the handle is deleted once. It and the object each have
            // at least the word that points to the tensor.
            unsafe {
                (self.from_pyobject)(tensor.as_ptr(), &mut real) == 0
                    && (real.cast::<usize>().read() == inside.cast::<usize>().read())
                        & ((self.delete)(real) == 0)
            }
        };
        self.has_handle_inside.get_or_init(tensor.py(), is_like_a_real_one).then_some(inside)
    }

    /// torch logs a failure, so this is for a tensor that is known to have ordinary storage.
    #[inline(always)]
    pub(super) fn facts_of(&self, tensor: &Bound<'_, PyAny>) -> Option<Facts> {
        let handle = self.borrow_handle(tensor)?;
        let (mut is_negated, mut is_conjugated, mut bytes, mut offset) = (false, false, 0, 0);
        // SAFETY: the handle is valid, and these only read it.
        let status = unsafe {
            (self.is_neg)(handle, &mut is_negated)
                | (self.is_conj)(handle, &mut is_conjugated)
                | (self.storage_size)(handle, &mut bytes)
                | (self.storage_offset)(handle, &mut offset)
        };
        let (storage_bytes, storage_offset) = (bytes.try_into().ok()?, offset.try_into().ok()?);
        (status == 0).then_some(Facts { is_negated, is_conjugated, storage_bytes, storage_offset })
    }
}

enum Count {
    Stable(unsafe extern "C" fn(*mut u32) -> Status),
    /// C++'s `at::get_num_threads`, in versions before 2.10.
    Old(unsafe extern "C" fn() -> c_int),
}

struct Pool {
    count: Count,
    parallel_for: Option<unsafe extern "C" fn(i64, i64, i64, Task, *mut c_void) -> Status>,
    /// The process in which it was found to work.
    process: u32,
}

impl Pool {
    fn find(library: &'static Library) -> Option<Self> {
        // SAFETY: these are the types of the functions. The C++ one is used only in released versions.
        unsafe {
            let count = (function(library, c"torch_get_num_threads").map(Count::Stable))
                .or_else(|| function(library, c"_ZN2at15get_num_threadsEv").map(Count::Old))?;
            let parallel_for =
                function(library, c"torch_parallel_for").filter(|_| fork::make_safe(library));
            Some(Self { count, parallel_for, process: std::process::id() })
        }
    }
}

// SAFETY: torch gives each number of the range to one task, and waits for all of them.
unsafe impl HostPool for Pool {
    fn threads(&self) -> usize {
        let mut threads = 1;
        // SAFETY: both can be called on any thread, and the first writes only to `threads`.
        unsafe {
            match self.count {
                Count::Stable(count) => _ = count(&mut threads),
                Count::Old(count) => threads = count().max(1) as u32,
            }
        }
        threads as usize
    }

    fn is_usable(&self) -> bool {
        self.parallel_for.is_some() && self.process == std::process::id()
    }

    fn run(&self, threads: usize, work: Work<'_>) {
        unsafe extern "C" fn task(first: i64, end: i64, work: *mut c_void) {
            // SAFETY: this is the pointer below, and `run` has not returned.
            (first as usize..end as usize).for_each(unsafe { *work.cast::<Work<'_>>() });
        }
        let parallel_for = self.parallel_for.expect("the pool is usable");
        fork::note_use();
        // SAFETY: the task is given what it expects, which outlives the call.
        let status = unsafe {
            parallel_for(0, threads as i64, 1, task, (&raw const work).cast_mut().cast())
        };
        assert_eq!(status, 0, "torch fails only if a task throws");
    }
}

/// GNU OpenMP keeps threads for each thread that has used it. A forked child lacks them, and waits
/// for them for good.
#[cfg(target_os = "linux")]
mod fork {
    use std::cell::Cell;
    use std::ffi::c_int;
    use std::sync::OnceLock;

    static PAUSE: OnceLock<unsafe extern "C" fn(c_int) -> c_int> = OnceLock::new();

    thread_local! {
        static HAS_USED_POOL: Cell<bool> = const { Cell::new(false) };
    }

    /// Whether the pool works in this process, and our using it will not keep torch from working in a
    /// child.
    pub(super) fn make_safe(library: &'static libloading::Library) -> bool {
        // SAFETY: OpenMP 5 gives the function this type.
        let pause = unsafe { super::function(library, c"omp_pause_resource_all") };
        is_first_of_its_program()
            && pause.is_some_and(|pause| PAUSE.set(pause).is_ok())
            // SAFETY: the handler can run on any thread, and Python never unloads an extension.
            && unsafe { libc::pthread_atfork(Some(stop_threads), None, None) } == 0
    }

    pub(super) fn note_use() {
        HAS_USED_POOL.set(true);
    }

    /// They start again when they are next needed, in the parent and in the child.
    extern "C" fn stop_threads() {
        const SOFT: c_int = 1;
        if let Some(pause) = PAUSE.get().filter(|_| HAS_USED_POOL.replace(false)) {
            // SAFETY: it may be called at any time, and refuses inside a parallel region.
            unsafe { pause(SOFT) };
        }
    }

    /// This library may have been loaded after a fork, which only the kernel then remembers. A kernel
    /// that shows no flags at all is not trusted.
    fn is_first_of_its_program() -> bool {
        const FORKED_WITHOUT_EXEC: u32 = 0x40;
        let status = std::fs::read_to_string("/proc/self/stat").unwrap_or_default();
        let flags = status.rsplit(')').next().and_then(|fields| fields.split_whitespace().nth(6));
        (flags.and_then(|flags| flags.parse::<u32>().ok()))
            .is_some_and(|flags| flags != 0 && flags & FORKED_WITHOUT_EXEC == 0)
    }
}

/// Elsewhere torch uses an OpenMP that starts afresh in a child.
#[cfg(not(target_os = "linux"))]
mod fork {
    pub(super) fn make_safe(_: &'static libloading::Library) -> bool {
        true
    }

    pub(super) fn note_use() {}
}
