//! torch's stable C ABI and a few C++ functions, in the copy of torch that Python has loaded. Older versions have less of it.

#[cfg(target_os = "linux")]
mod openmp;
mod pool;
pub(super) mod raw_bytes;
pub(super) mod storage;

use std::ffi::{CStr, c_void};
use std::ptr;

use libloading::Library;
use pool::Pool;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyType};

use crate::copy::offer_pool;
use crate::py_once::{PyOnce, intern};

/// Each function returns 0 if it has succeeded.
type Status = i32;
type Handle = *mut c_void;
type Getter<T> = unsafe extern "C" fn(Handle, *mut T) -> Status;

pub(super) struct LibTorch {
    pub tensors: Option<Tensors>,
    pub recorders: Option<Recorders>,
    pool: Option<Pool>,
}

impl LibTorch {
    /// `None` until torch has been imported, which this never does. From the first `Some` on, large
    /// copies use torch's threads.
    pub(super) fn get(py: Python<'_>) -> Option<&'static Self> {
        static LOADED: PyOnce<LibTorch> = PyOnce::new();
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
            recorders: library.and_then(Recorders::find),
            pool: library.and_then(Pool::find),
        }
    }
}

/// # Safety
/// `F` must be the type of the function, if there is one.
unsafe fn function<F: Copy>(library: &'static Library, name: &CStr) -> Option<F> {
    // SAFETY: `F` is the function's type, and the library stays loaded.
    unsafe { library.get::<F>(name) }.ok().map(|symbol| *symbol)
}

/// Whether anything on this thread may be recording the uses of tensors. Through Python, these
/// questions are a sixth of an import.
pub(super) struct Recorders {
    /// A reference to a `std::shared_ptr`, which starts with its pointer.
    tracing_state: unsafe extern "C" fn() -> *const *const c_void,
    dispatch_modes: unsafe extern "C" fn() -> i64,
    has_function_mode: unsafe extern "C" fn() -> bool,
    /// A reference to a `std::vector`, which starts with its first and its last pointer.
    transforms: unsafe extern "C" fn() -> *const [*const c_void; 2],
}

impl Recorders {
    fn find(library: &'static Library) -> Option<Self> {
        // SAFETY: the names fix the parameters, and the results have had these types from 2.3 to 2.16.
        unsafe {
            Some(Self {
                tracing_state: function(library, c"_ZN5torch3jit6tracer15getTracingStateEv")?,
                dispatch_modes: function(
                    library,
                    c"_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv",
                )?,
                has_function_mode: function(
                    library,
                    c"_ZN2at4impl27torch_function_mode_enabledEv",
                )?,
                transforms: function(library, c"_ZN2at9functorch20getDynamicLayerStackEv")?,
            })
        }
    }

    #[inline]
    pub(super) fn are_absent(&self) -> bool {
        // SAFETY: each only reads this thread's state, and the first gives a reference into that.
        unsafe {
            (*(self.tracing_state)()).is_null()
                && (self.dispatch_modes)() == 0
                && !(self.has_function_mode)()
        }
    }

    /// Whether one of `torch.func` is on.
    #[inline]
    pub(super) fn has_transform(&self) -> bool {
        // SAFETY: it gives a reference into this thread's state, which is read at once.
        let [first, end] = unsafe { *(self.transforms)() };
        first != end
    }
}

/// What torch knows of a tensor, and DLPack cannot say.
pub(super) struct Facts {
    pub is_negated: bool,
    pub is_conjugated: bool,
}

/// Since torch 2.16.
pub(super) struct Tensors {
    class: Py<PyType>,
    from_pyobject: unsafe extern "C" fn(*mut ffi::PyObject, *mut Handle) -> Status,
    delete: unsafe extern "C" fn(Handle) -> Status,
    is_neg: Getter<bool>,
    is_conj: Getter<bool>,
    /// A method of `TensorImpl`, which throws nothing.
    requires_grad: unsafe extern "C" fn(*const c_void) -> bool,
    /// A reference to a tensor's pointer to its version counter.
    version_counter: unsafe extern "C" fn(Handle) -> *const *const c_void,
    /// It throws only for a tensor that is undefined or has no counter.
    bump_version: unsafe extern "C" fn(Handle),
    /// A handle points to a C++ tensor, and the Python object has one straight after its header.
    /// Pointing there saves a quarter of an import, so that is checked once against a real handle.
    has_handle_inside: PyOnce<bool>,
}

impl Tensors {
    fn find(library: &'static Library, module: &Bound<'_, PyAny>) -> Option<Self> {
        // SAFETY: the fields have the types of these functions, which the stable ABI or the name fixes.
        unsafe {
            Some(Self {
                class: module.getattr("TensorBase").ok()?.cast_into().ok()?.unbind(),
                from_pyobject: function(library, c"torch_tensor_from_pyobject")?,
                delete: function(library, c"aoti_torch_delete_tensor_object")?,
                is_neg: function(library, c"torch_is_neg")?,
                is_conj: function(library, c"torch_is_conj")?,
                requires_grad: function(library, c"_ZNK3c1010TensorImpl13requires_gradEv")?,
                version_counter: function(
                    library,
                    c"_ZN5torch8autograd4impl15version_counterERKN2at6TensorE",
                )?,
                bump_version: function(
                    library,
                    c"_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE",
                )?,
                has_handle_inside: PyOnce::new(),
            })
        }
    }

    /// A handle that is valid until Python code runs.
    #[inline]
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

    #[inline]
    pub(super) fn requires_grad(&self, tensor: &Bound<'_, PyAny>) -> Option<bool> {
        let handle = self.borrow_handle(tensor)?;
        // SAFETY: a valid handle points to the pointer to its `TensorImpl`, which is only read.
        Some(unsafe { (self.requires_grad)(handle.cast::<*const c_void>().read()) })
    }

    /// Tells autograd of a write. `None` leaves that to torch's own function.
    #[inline]
    pub(super) fn note_write(&self, tensor: &Bound<'_, PyAny>) -> Option<()> {
        let handle = self.borrow_handle(tensor)?;
        // SAFETY: the handle is valid, and no Python object has an undefined tensor. So neither call throws.
        unsafe {
            (!(*(self.version_counter)(handle)).is_null()).then(|| (self.bump_version)(handle))
        }
    }

    /// torch logs a failure, so this is for a tensor that is known to have ordinary storage.
    #[inline]
    pub(super) fn facts_of(&self, tensor: &Bound<'_, PyAny>) -> Option<Facts> {
        let handle = self.borrow_handle(tensor)?;
        let (mut is_negated, mut is_conjugated) = (false, false);
        // SAFETY: the handle is valid, and these only read it.
        let status = unsafe {
            (self.is_neg)(handle, &mut is_negated) | (self.is_conj)(handle, &mut is_conjugated)
        };
        (status == 0).then_some(Facts { is_negated, is_conjugated })
    }
}
