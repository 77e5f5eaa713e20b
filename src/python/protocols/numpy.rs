//! The few parts of NumPy's C API that we use, which are the same in its ABI versions 1 and 2.

use std::ffi::{c_char, c_int, c_long, c_uint, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::{mem, slice};

use pyo3::exceptions::PyValueError;
use pyo3::ffi::{self, PyObject, PyTypeObject};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple, PyType};

use super::buffer;
use super::strided::Strided;
use crate::dlpack::validate;
use crate::dtype::Lane;
use crate::handover::Imported;
use crate::layout::PerAxis;
use crate::py_once::{PyOnce, intern};
use crate::python::values::errors::{refusal, wrong_type};
use crate::python::values::typestr;
use crate::storage::Description;
use crate::{Complex, DType, Device, Layout, Scalar, Tensor};

/// The start of an array object.
#[repr(C)]
struct Array {
    object: PyObject,
    data: *mut u8,
    rank: c_int,
    shape: *const isize,
    byte_strides: *const isize,
    base: *mut PyObject,
    descriptor: *mut Descriptor,
    flags: c_int,
}

/// The start of a dtype object.
#[repr(C)]
struct Descriptor {
    object: PyObject,
    scalar_type: *mut PyTypeObject,
    kind: c_char,
    letter: c_char,
    byte_order: c_char,
    unused: c_char,
    number: c_int,
}

const C_CONTIGUOUS: c_int = 0x1;
const OWNS_DATA: c_int = 0x4;
const WRITEABLE: c_int = 0x400;
/// Set on the results of `broadcast_arrays`, which are writable only for old code's sake.
const WARN_ON_WRITE: c_int = 1 << 31;

type NewFromDescr = unsafe extern "C" fn(
    *mut PyTypeObject,
    *mut PyObject,
    c_int,
    *const isize,
    *const isize,
    *mut c_void,
    c_int,
    *mut PyObject,
) -> *mut PyObject;
type SetBaseObject = unsafe extern "C" fn(*mut PyObject, *mut PyObject) -> c_int;

pub(crate) struct Api {
    pub max_rank: usize,
    /// The name of its inner package.
    pub core: &'static str,
    array_type: Py<PyType>,
    new_from_descr: NewFromDescr,
    set_base_object: SetBaseObject,
    scalar_classes: Vec<(Py<PyAny>, DType)>,
    descriptors: [PyOnce<Py<PyAny>>; Lane::ALL.len()],
    /// The class of the bases that we give arrays, once there has been one. It is only compared.
    our_base: AtomicPtr<PyTypeObject>,
}

pub(crate) struct Bytes {
    pub first: usize,
    /// Extents, and strides in bytes.
    pub axes: Vec<(usize, isize)>,
    pub is_writable: bool,
}

static API: PyOnce<Api> = PyOnce::new();

impl Api {
    #[inline]
    pub(crate) fn get(py: Python<'_>) -> PyResult<&'static Self> {
        API.get_or_try_init(py, || Self::load(py))
    }

    /// The API, if it has been loaded and `object` is an array of no subclass.
    #[inline]
    pub(crate) fn of_exact_array(object: &Bound<'_, PyAny>) -> Option<&'static Self> {
        API.get(object.py()).filter(|api| api.array_type.as_ptr() == object.get_type_ptr().cast())
    }

    /// The API, if it has been loaded and `object` is an array.
    #[inline]
    pub(crate) fn of_array(object: &Bound<'_, PyAny>) -> Option<&'static Self> {
        // SAFETY: the object is live.
        API.get(object.py()).filter(|api| unsafe { api.is_array(object.as_ptr()) })
    }

    /// Whether `object` is an array of no subclass, and of one of NumPy's own types of number.
    #[inline]
    pub(crate) fn has_built_in_numbers(&self, object: &Bound<'_, PyAny>) -> bool {
        // SAFETY: it is called for an array, which starts with an `Array` and keeps its descriptor alive.
        let number = || unsafe { (*(*object.as_ptr().cast::<Array>()).descriptor).number };
        self.array_type.as_ptr() == object.get_type_ptr().cast()
            && built_in_dtype(number()).is_some()
    }

    /// The data type of such an array, whose extents are added to `shape`. `None` for any other object.
    #[inline]
    pub(crate) fn describe(
        &self,
        object: &Bound<'_, PyAny>,
        shape: &mut PerAxis<usize>,
    ) -> Option<DType> {
        self.has_built_in_numbers(object).then_some(())?;
        // SAFETY: it is an array, which starts with an `Array`, as in `take`.
        unsafe {
            let fields = object.as_ptr().cast::<Array>();
            shape.extend((0..(*fields).rank as usize).map(|at| *(*fields).shape.add(at) as usize));
            built_in_dtype((*(*fields).descriptor).number)
        }
    }

    /// An array of no subclass with the elements of `array`.
    pub(crate) fn view_of<'py>(&self, array: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let class = self.array_type.bind(array.py());
        class.call_method1(intern!(array.py(), "view"), (array, class))
    }

    /// The memory of an array of any dtype.
    pub(crate) fn bytes_of(&self, array: &Bound<'_, PyAny>) -> PyResult<Bytes> {
        let py = array.py();
        // SAFETY: once the type is checked, the object starts with an `Array`, as in `take`, and keeps
        // its descriptor alive.
        unsafe {
            if !self.is_array(array.as_ptr()) {
                return Err(wrong_type(array, "an array of the NumPy that is installed"));
            }
            let fields = array.as_ptr().cast::<Array>();
            let dtype = Bound::from_borrowed_ptr(py, (*fields).descriptor.cast());
            let size = dtype.getattr(intern!(py, "itemsize"))?.extract()?;
            let Array { data, rank, shape, byte_strides, flags, .. } = *fields;
            let axes =
                (0..rank as usize).map(|at| (*shape.add(at) as usize, *byte_strides.add(at)));
            // Without those of extent 1, an array that has elements has room for one more.
            let mut axes: Vec<_> = axes.chain([(size, 1)]).filter(|axis| axis.0 != 1).collect();
            if axes.iter().any(|axis| axis.0 == 0) {
                axes = vec![(0, 1)];
            }
            Ok(Bytes { first: data.addr(), axes, is_writable: flags & WRITEABLE != 0 })
        }
    }

    #[cold]
    fn load(py: Python<'_>) -> PyResult<Self> {
        let version = py.import("numpy")?.getattr("__version__")?.to_string();
        let core = if version.starts_with("1.") { "core" } else { "_core" };
        let capsule =
            py.import(format!("numpy.{core}._multiarray_umath"))?.getattr("_ARRAY_API")?;
        let mut scalar_classes = Vec::new();
        for dtype in DTYPE_NUMBERS.filter_map(built_in_dtype) {
            let descriptor = py.import("numpy")?.call_method1("dtype", (dtype.to_string(),))?;
            scalar_classes.push((descriptor.getattr("type")?.unbind(), dtype));
        }
        // SAFETY: the capsule holds NumPy's static table. Slot 0 gives the ABI version, which fixes
        // the types of the other slots and the layout of the two structs.
        unsafe {
            let table =
                ffi::PyCapsule_GetPointer(capsule.as_ptr(), ptr::null()).cast::<*mut c_void>();
            let table = NonNull::new(table).ok_or_else(|| PyErr::fetch(py))?;
            let slot = |index| table.add(index).read();
            let max_rank =
                match mem::transmute::<*mut c_void, unsafe extern "C" fn() -> c_uint>(slot(0))()
                    >> 24
                {
                    1 => 32,
                    2 => 64,
                    _ => {
                        return Err(refusal(format!(
                            "NumPy {version} has an unknown C ABI; upgrade dlbridge"
                        )));
                    }
                };
            Ok(Self {
                max_rank,
                core,
                array_type: PyType::from_borrowed_type_ptr(py, slot(2).cast()).unbind(),
                new_from_descr: mem::transmute::<*mut c_void, NewFromDescr>(slot(94)),
                set_base_object: mem::transmute::<*mut c_void, SetBaseObject>(slot(282)),
                scalar_classes,
                descriptors: [const { PyOnce::new() }; _],
                our_base: AtomicPtr::default(),
            })
        }
    }

    /// NumPy's dtype object for a scalar type.
    #[inline]
    pub(crate) fn descriptor(&self, py: Python<'_>, dtype: DType) -> PyResult<&Py<PyAny>> {
        self.descriptors[dtype.lane() as usize].get_or_try_init(py, || {
            let (make, name) = (py.import("numpy")?.getattr("dtype")?, dtype.lane().name());
            if typestr::format_of(dtype).is_some() {
                return Ok(make.call1((name,))?.unbind());
            }
            let scalar_type = py.import("ml_dtypes").and_then(|module| module.getattr(name)).map_err(|cause| {
                let error = refusal(format!("numpy holds {name} only with a recent ml_dtypes; install it, or cast first, as convert does with dtype="));
                error.set_cause(py, Some(cause));
                error
            })?;
            Ok(make.call1((scalar_type,))?.unbind())
        })
    }

    #[inline(always)]
    pub(crate) fn take(&self, array: &Bound<'_, PyAny>) -> PyResult<Imported> {
        // SAFETY: once the type is checked, the object starts with an `Array`, whose dtype starts
        // with a `Descriptor`. No Python code runs on this thread between reading its arrays and
        // copying them. Like NumPy, we count on no other thread reshaping it in place meanwhile.
        unsafe {
            if !self.is_array(array.as_ptr()) {
                return Err(wrong_type(array, "an array of the NumPy that is installed"));
            }
            let fields = array.as_ptr().cast::<Array>();
            let with_export = match self.foreign_base(array.as_ptr()) {
                Some(base) => {
                    self.holding_export(array, Bound::from_borrowed_ptr(array.py(), base))?
                }
                None => None,
            };
            let descriptor = (*fields).descriptor;
            let dtype = match built_in_dtype((*descriptor).number) {
                Some(dtype) => dtype,
                None => extension_dtype(array, descriptor)?,
            };
            if (*fields).descriptor != descriptor {
                return Err(refusal(
                    "the array's dtype changed while it was read; do not change it from another thread",
                ));
            }
            let rank = (*fields).rank as usize;
            let per_axis =
                |values| if rank == 0 { &[] } else { slice::from_raw_parts(values, rank) };
            let description = Strided {
                data: (*fields).data,
                device: Device::CPU,
                stored: (
                    dtype,
                    typestr::is_foreign_order((*descriptor).byte_order as u8) && dtype.size() > 1,
                ),
                shape: per_axis((*fields).shape),
                byte_strides: Some(per_axis((*fields).byte_strides)),
                readonly: (*fields).flags & (WRITEABLE | WARN_ON_WRITE) != WRITEABLE,
            };
            Ok(description.into_imported(with_export.as_ref().unwrap_or(array))?)
        }
    }

    /// Describes a contiguous array that the object alone keeps valid, with its axes copied to `shape`
    /// and `strides`. Also gives its addresses. `None` for any other array, and no Python code runs.
    #[inline]
    pub(crate) fn plain<'a>(
        &self,
        array: &Bound<'_, PyAny>,
        shape: &'a mut [MaybeUninit<i64>],
        strides: &'a mut [MaybeUninit<i64>],
    ) -> Option<(Layout<'a>, Description, Range<usize>)> {
        // SAFETY: once the type is checked, the object starts with an `Array`, as in `take`. The slices
        // are made of what has just been written.
        unsafe {
            let fields = Some(array.as_ptr()).filter(|&it| self.is_array(it))?.cast::<Array>();
            let Array { data, rank, descriptor, flags, .. } = *fields;
            let (dtype, rank) = (built_in_dtype((*descriptor).number)?, rank as usize);
            if flags & C_CONTIGUOUS == 0
                || typestr::is_foreign_order((*descriptor).byte_order as u8)
                || self.foreign_base(array.as_ptr()).is_some()
            {
                return None;
            }
            let (shape, strides, mut len) =
                (shape.get_mut(..rank)?, strides.get_mut(..rank)?, 1usize);
            for axis in (0..rank).rev() {
                let extent = (*fields).shape.add(axis).read() as usize;
                shape[axis].write(extent as i64);
                strides[axis].write(len as i64);
                len = len.checked_mul(extent)?;
            }
            let layout = Layout {
                shape: slice::from_raw_parts(shape.as_ptr().cast(), rank),
                strides: slice::from_raw_parts(strides.as_ptr().cast(), rank),
            };
            let end = data.addr().checked_add(len.checked_mul(dtype.size())?)?;
            let readonly = flags & (WRITEABLE | WARN_ON_WRITE) != WRITEABLE;
            let tensor = Description { data, byte_offset: 0, device: Device::CPU, dtype, readonly };
            (len > 0).then_some((layout, validate(layout, tensor).ok()?, data.addr()..end))
        }
    }

    /// What the memory of `array` belongs to, unless that is an array or a tensor of ours.
    ///
    /// # Safety
    /// `array` must be a live array.
    #[inline]
    unsafe fn foreign_base(&self, array: *mut PyObject) -> Option<*mut PyObject> {
        let mut link = array;
        // SAFETY: each link is checked to be an array, and keeps its base alive.
        unsafe {
            loop {
                link = NonNull::new((*link.cast::<Array>()).base)?.as_ptr();
                if !self.is_array(link) {
                    return (ffi::Py_TYPE(link) != self.our_base.load(Relaxed)).then_some(link);
                }
            }
        }
    }

    /// `array` and an export of its `base`, if that is a buffer. `np.ndarray(buffer=)` and `np.memmap`
    /// keep none, so a mapping could be closed under them.
    #[inline(never)]
    fn holding_export<'py>(
        &self,
        array: &Bound<'py, PyAny>,
        mut base: Bound<'py, PyAny>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let py = array.py();
        // `as_strided` and `sliding_window_view` put one of these in between.
        while !buffer::is_buffer(&base) && base.get_type().name()? == "DummyArray" {
            let inner = base.getattr(intern!(py, "base"))?;
            let Some(next) = self.base_of(&inner) else { return Ok(None) };
            base = next;
        }
        if !buffer::is_buffer(&base) || base.is_exact_instance_of::<PyBytes>() {
            return Ok(None);
        }
        match buffer::view_of(&base) {
            Ok(export) => Ok(Some(PyTuple::new(py, [array, export.as_any()])?.into_any())),
            Err(error) if error.is_instance_of::<PyValueError>(py) => {
                let refusal = refusal(
                    "the array lies over a buffer that has been closed; pass one that has data",
                );
                refusal.set_cause(py, Some(error));
                Err(refusal)
            }
            Err(_) => Ok(None),
        }
    }

    /// Like [`foreign_base`](Self::foreign_base), for any object.
    fn base_of<'py>(&self, object: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
        // SAFETY: the object is live and is checked to be an array, which keeps its base alive.
        unsafe {
            let base = self.is_array(object.as_ptr()).then(|| self.foreign_base(object.as_ptr()));
            Some(Bound::from_borrowed_ptr(object.py(), base??))
        }
    }

    /// Whether `object` is an array whose memory nothing but the caller's one reference leads to.
    pub(crate) fn is_sole_holder(&self, object: &Bound<'_, PyAny>) -> bool {
        let mut link = object.as_ptr();
        // SAFETY: each link is checked to be an array, and keeps its base alive.
        unsafe {
            while !link.is_null() && self.is_array(link) && has_one_reference(link) {
                let fields = link.cast::<Array>();
                if (*fields).flags & OWNS_DATA != 0 {
                    return true;
                }
                link = (*fields).base;
            }
        }
        false
    }

    /// # Safety
    /// `object` must be live.
    #[inline]
    unsafe fn is_array(&self, object: *mut PyObject) -> bool {
        // SAFETY: both objects are live.
        unsafe { ffi::PyObject_TypeCheck(object, self.array_type.as_ptr().cast()) != 0 }
    }

    /// An array over a host tensor whose data type NumPy holds. `hold` makes the array's base, which
    /// must keep the tensor.
    #[inline]
    pub(crate) fn array_over<'py>(
        &self,
        py: Python<'py>,
        tensor: Tensor,
        hold: impl FnOnce(Tensor) -> PyResult<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        tensor.require_host()?;
        let descriptor = self.descriptor(py, tensor.dtype())?.clone_ref(py);
        let size = tensor.dtype().size() as isize;
        let mut byte_strides = PerAxis::new();
        byte_strides.extend(tensor.strides().iter().map(|stride| stride.wrapping_mul(size)));
        // Given NULL, NumPy would allocate.
        let data = NonNull::new(tensor.data_ptr().cast()).unwrap_or(NonNull::<u128>::dangling());
        // SAFETY: the arguments describe the tensor, which becomes the array's base and so outlives
        // it. Each call takes over one reference, also when it fails.
        unsafe {
            let array = (self.new_from_descr)(
                self.array_type.as_ptr().cast(),
                descriptor.into_ptr(),
                tensor.ndim() as c_int,
                tensor.shape().as_ptr().cast(),
                byte_strides.as_ptr(),
                data.as_ptr().cast(),
                if tensor.is_readonly() { 0 } else { WRITEABLE },
                ptr::null_mut(),
            );
            let array = Bound::from_owned_ptr_or_err(py, array)?;
            let base = hold(tensor)?;
            self.our_base.store(base.get_type_ptr(), Relaxed);
            if (self.set_base_object)(array.as_ptr(), base.into_ptr()) != 0 {
                return Err(PyErr::fetch(py));
            }
            Ok(array)
        }
    }
}

/// # Safety
/// `object` must be live, and the thread attached.
unsafe fn has_one_reference(object: *mut PyObject) -> bool {
    // Without a GIL the count is kept in two parts, which cannot be read at one moment. An
    // object that another thread made then never passes, which can only cost a copy.
    #[cfg(all(Py_GIL_DISABLED, Py_3_14))]
    // SAFETY: any live object can be asked.
    return unsafe { ffi::PyUnstable_Object_IsUniquelyReferenced(object) } != 0;
    #[cfg(not(all(Py_GIL_DISABLED, Py_3_14)))]
    // SAFETY: any live object has a count.
    return unsafe { ffi::Py_REFCNT(object) } == 1;
}

/// One of NumPy's own scalar classes, whose instances have their value straight after the header.
#[derive(Clone, Copy)]
pub(crate) struct ScalarClass {
    /// It is static.
    class: *mut PyTypeObject,
    dtype: DType,
}

impl ScalarClass {
    /// The class of `object`, if it is one of these.
    pub(crate) fn of(object: &Bound<'_, PyAny>) -> Option<Self> {
        // This must not import NumPy, so it waits for the first array.
        let classes = &API.get(object.py())?.scalar_classes;
        let (class, dtype) =
            classes.iter().find(|(class, _)| class.as_ptr() == object.get_type_ptr().cast())?;
        Some(Self { class: class.as_ptr().cast(), dtype: *dtype })
    }

    pub(crate) fn dtype(self) -> DType {
        self.dtype
    }

    /// `None` if `object` is of another class.
    #[inline(always)]
    pub(crate) fn read(self, object: &Bound<'_, PyAny>) -> Option<Scalar> {
        if object.get_type_ptr() != self.class {
            return None;
        }
        macro_rules! read_as_one_of {
            ($($lane:ident: $type:ty),*) => {
                match self.dtype.lane() {
                    // SAFETY: this is NumPy's `PyArrayScalar_VAL`. Its bools are 0 or 1.
                    $(Lane::$lane => Some(unsafe { object.as_ptr().add(1).cast::<$type>().read() }.into()),)*
                    _ => None,
                }
            };
        }
        read_as_one_of!(F32: f32, F64: f64, F16: half::f16, Bool: bool, I8: i8, I16: i16, I32: i32,
            I64: i64, U8: u8, U16: u16, U32: u32, U64: u64, C64: Complex<f32>, C128: Complex<f64>)
    }
}

/// Takes the NumPy array that a method of `object` returns.
pub(crate) fn take_method_result(object: &Bound<'_, PyAny>, method: &str) -> PyResult<Imported> {
    Api::get(object.py())?.take(&object.call_method0(method)?)
}

/// The numbers of NumPy's own dtypes.
const DTYPE_NUMBERS: std::ops::Range<c_int> = 0..24;

#[inline]
fn built_in_dtype(number: c_int) -> Option<DType> {
    let is_long_wide = size_of::<c_long>() == 8;
    Some(match number {
        0 => DType::BOOL,
        1 => DType::I8,
        2 => DType::U8,
        3 => DType::I16,
        4 => DType::U16,
        7 if is_long_wide => DType::I64,
        8 if is_long_wide => DType::U64,
        5 | 7 => DType::I32,
        6 | 8 => DType::U32,
        9 => DType::I64,
        10 => DType::U64,
        11 => DType::F32,
        12 => DType::F64,
        14 => DType::COMPLEX64,
        15 => DType::COMPLEX128,
        23 => DType::F16,
        _ => return None,
    })
}

/// One of ml_dtypes' types, or else a refusal that names the kind of array.
///
/// # Safety
/// `descriptor` must be that of `array`.
unsafe fn extension_dtype(
    array: &Bound<'_, PyAny>,
    descriptor: *mut Descriptor,
) -> PyResult<DType> {
    let py = array.py();
    // SAFETY: the array keeps its descriptor alive.
    let (dtype, kind) =
        unsafe { (Bound::from_borrowed_ptr(py, descriptor.cast()), (*descriptor).kind as u8) };
    let scalar_type = dtype.getattr("type")?.cast_into::<PyType>()?;
    // MegEngine registers a bfloat16 of its own, with the same bits.
    let name = scalar_type.name()?.to_string();
    let is_trusted = name == "bfloat16" || scalar_type.module()? == "ml_dtypes";
    match typestr::from_numpy_name(&name) {
        Some(ours) if is_trusted && dtype.getattr("itemsize")?.eq(ours.size())? => Ok(ours),
        _ => {
            Err(typestr::unsupported(if is_trusted { 0 } else { kind }, &format!("dtype {dtype}")))
        }
    }
}
