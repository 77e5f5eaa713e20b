//! Data types as Python names them, and the class of `Tensor.dtype`.

use pyo3::exceptions::PyAttributeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyComplex, PyFloat, PyInt, PyString, PyType};

use super::errors::{type_name, with_operation_name, wrong_type};
use super::typestr;
use crate::py_once::{PyOnce, intern};
use crate::python::daemon;
use crate::python::downcast::Downcast;
use crate::{DType, Error, ErrorKind};

/// A name, or a dtype of ours, NumPy, torch or a framework that borrows NumPy's.
#[inline]
pub(crate) fn parse(object: &Bound<'_, PyAny>) -> PyResult<DType> {
    /// Frameworks have one object for each data type, and are slow to give its name. An entry is in
    /// the first free place from where its address points, and stays for good.
    static KNOWN: [PyOnce<(Py<PyAny>, DType)>; 256] = [const { PyOnce::new() }; _];
    const PROBES: usize = 4;
    let py = object.py();
    if let Some(name) = object.if_instance::<PyString>() {
        return name.to_string_lossy().parse().or_else(|error| by_letter(name, error));
    }
    if let Some(ours) = object.if_instance::<PyDType>() {
        return Ok(ours.get().0);
    }
    let first_place =
        object.as_ptr().addr().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - u8::BITS);
    let mut places = KNOWN[first_place.min(KNOWN.len() - PROBES)..][..PROBES].iter();
    if let Some((_, dtype)) =
        places.clone().map_while(|place| place.get(py)).find(|(known, _)| known.is(object))
    {
        return Ok(*dtype);
    }
    let dtype = ask_for_name(object)?;
    if is_constant(object)? {
        places.any(|place| place.set(py, (object.clone().unbind(), dtype)).is_ok());
    }
    Ok(dtype)
}

/// For an attribute, which is missing if NumPy has no such type or is not installed.
pub(crate) fn as_numpys(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyAny>> {
    let missing = || PyAttributeError::new_err(format!("NumPy has no dtype for {dtype}"));
    let typestr = typestr::typestr_of(dtype).ok_or_else(missing)?;
    py.import("numpy").map_err(|_| missing())?.call_method1("dtype", (typestr,))
}

/// NumPy's longer codes are not taken, as "i8" has 8 bytes there and 8 bits elsewhere.
#[cold]
fn by_letter(name: &Bound<'_, PyString>, error: Error) -> PyResult<DType> {
    let numpys = || name.py().import("numpy")?.call_method1("dtype", (name,));
    let found = (name.len()? == 1).then(|| ask_for_name(&numpys()?));
    found.and_then(Result::ok).ok_or_else(|| error.into())
}

/// Whether a data type's object is its framework's one and only for that type.
fn is_constant(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    let class = type_name(object);
    Ok(object.is_instance_of::<PyType>()
        || class == "torch.dtype"
        || class.starts_with("numpy.")
            && object.getattr_opt("isbuiltin")?.map_or(Ok(false), |kind| kind.ne(0))?)
}

#[cold]
fn ask_for_name(object: &Bound<'_, PyAny>) -> PyResult<DType> {
    let py = object.py();
    let unknown = |name: String| Error::from(ErrorKind::UnknownDType { name });
    let name = match object.cast::<PyType>() {
        Ok(class) if class.is(py.get_type::<PyBool>()) => return Ok(DType::BOOL),
        Ok(class) if class.is(py.get_type::<PyInt>()) => return Ok(DType::I64),
        Ok(class) if class.is(py.get_type::<PyFloat>()) => return Ok(DType::F64),
        Ok(class) if class.is(py.get_type::<PyComplex>()) => return Ok(DType::COMPLEX128),
        Ok(class) => class.name()?.to_string(),
        Err(_) => match object.getattr_opt(intern!(py, "name"))? {
            Some(name)
                if object
                    .getattr_opt("isnative")?
                    .is_none_or(|native| native.is_truthy().unwrap_or(false)) =>
            {
                name.str()?.to_string()
            }
            Some(_) => return Err(unknown(object.str()?.to_string()).into()),
            None if is_called_a_dtype(object)? => object.str()?.to_string(),
            None => return Err(wrong_type(object, "a dtype or its name")),
        },
    };
    let own_name = name.rsplit('.').next().unwrap_or_default().to_lowercase();
    let is_arrows = own_name.ends_with("[pyarrow]") || type_name(object).starts_with("pyarrow.");
    let ours = match own_name.trim_end_matches("[pyarrow]") {
        "bool_" | "boolean" => "bool",
        "longlong" => "int64",
        "ulonglong" => "uint64",
        "halffloat" if is_arrows => "float16",
        "float" if is_arrows => "float32",
        "double" if is_arrows => "float64",
        name if type_name(object) == "torch.dtype" => return Ok(name.parse()?),
        name => name,
    };
    Ok(typestr::from_numpy_name(ours).ok_or_else(|| unknown(name))?)
}

/// Whether its class or a base has a name such as `Dtype` or `DataType`. Such an object prints as its type.
fn is_called_a_dtype(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    object.get_type().mro().iter().try_fold(false, |found, base| {
        let name = base.getattr("__name__")?.to_string().to_lowercase();
        Ok(found || name.ends_with("dtype") || name.ends_with("datatype"))
    })
}

#[doc = include_str!(env!("DOC_DType"))]
#[pyclass(frozen, name = "DType", module = "dlbridge")]
pub(crate) struct PyDType(pub DType);

#[pymethods]
impl PyDType {
    #[new]
    #[pyo3(signature = (dtype, /))]
    fn new(dtype: &Bound<'_, PyAny>) -> PyResult<Self> {
        with_operation_name("DType", || parse(dtype).map(Self))
    }

    #[doc = include_str!(env!("DOC_DType_name"))]
    #[getter]
    fn name(&self) -> String {
        self.__str__()
    }

    #[doc = include_str!(env!("DOC_DType_kind"))]
    #[getter]
    fn kind(&self) -> char {
        typestr::typestr_of(self.0).and_then(|name| name.chars().nth(1)).unwrap_or('V')
    }

    #[doc = include_str!(env!("DOC_DType_bits"))]
    #[getter]
    fn bits(&self) -> usize {
        self.0.bits()
    }

    #[doc = include_str!(env!("DOC_DType_lanes"))]
    #[getter]
    fn lanes(&self) -> u16 {
        self.0.lanes()
    }

    #[doc = include_str!(env!("DOC_DType_padded"))]
    #[getter]
    fn padded(&self) -> bool {
        self.0.is_padded()
    }

    /// What code that was written for NumPy asks for.
    fn __getattr__<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
        match name {
            "__numpy_dtype__" => as_numpys(py, self.0),
            "itemsize" | "byteorder" | "char" | "str" => as_numpys(py, self.0)?.getattr(name),
            _ => Err(PyAttributeError::new_err(format!("a DType has no attribute {name:?}"))),
        }
    }

    fn __str__(&self) -> String {
        self.0.unpadded().to_string()
    }

    fn __repr__(&self) -> String {
        format!("dlbridge.DType('{}')", self.0)
    }

    fn __eq__(&self, other: &Bound<'_, PyAny>) -> bool {
        daemon::guard_this_thread();
        let is_name = other.is_instance_of::<PyString>();
        parse(other).is_ok_and(|other| other == self.0 || is_name && other == self.0.unpadded())
    }

    fn __hash__(&self, py: Python<'_>) -> PyResult<isize> {
        PyString::new(py, &self.__str__()).hash()
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> PyResult<(Bound<'py, PyAny>, (String,))> {
        Ok((this.get_type().into_any(), (this.get().0.to_string(),)))
    }
}
