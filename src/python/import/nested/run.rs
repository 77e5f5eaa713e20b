//! Reading neighbouring numbers of one class together, which is what most lists hold.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyComplex, PyFloat, PyInt, PyType};

use crate::python::downcast::Downcast;
use crate::python::protocols::numpy::ScalarClass;
use crate::{Complex, DType, Scalar};

/// The most numbers that are held at a time.
const LONGEST: usize = 1024;

#[derive(Clone, Copy)]
enum Kind {
    Float,
    Int,
    Bool,
    Complex,
    NumPy(ScalarClass),
}

/// Numbers that follow one of their class, which has been visited on its own.
#[derive(Default)]
pub(super) struct Run<'py> {
    class: Option<(Bound<'py, PyType>, Kind)>,
    /// At most one of these has any. Bools count as integers.
    pub integers: Vec<i64>,
    pub reals: Vec<f64>,
    pub complex: Vec<Complex<f64>>,
}

impl<'py> Run<'py> {
    /// Starts an empty run of numbers like `first`, if they are of a class that can be read quickly.
    pub(super) fn start(&mut self, first: &Bound<'py, PyAny>, dtype: DType) {
        if self.class.as_ref().is_some_and(|(class, _)| class.as_type_ptr() == first.get_type_ptr())
        {
            return;
        }
        let kind = match () {
            _ if first.is_exact_instance_of::<PyFloat>() => Some(Kind::Float),
            // An integer beyond `int64` says nothing of the data type of those that follow it.
            _ if first.is_exact_instance_of::<PyInt>() => {
                Some(Kind::Int).filter(|_| dtype == DType::I64)
            }
            _ if first.is_exact_instance_of::<PyBool>() => Some(Kind::Bool),
            _ if first.is_exact_instance_of::<PyComplex>() => Some(Kind::Complex),
            _ => ScalarClass::of(first).map(Kind::NumPy),
        };
        self.class = kind.map(|kind| (first.get_type(), kind));
    }

    /// Whether `object` belongs to the run, and has been added.
    #[inline(always)]
    pub(super) fn try_add(&mut self, object: &Bound<'py, PyAny>) -> bool {
        let Some((class, kind)) = &self.class else { return false };
        if class.as_type_ptr() != object.get_type_ptr() {
            return false;
        }
        let value = match kind {
            Kind::Float => object.if_exactly::<PyFloat>().map(|value| value.value().into()),
            Kind::Int => object.extract::<i64>().ok().map(Scalar::from),
            Kind::Bool => object.if_exactly::<PyBool>().map(|value| value.is_true().into()),
            Kind::Complex => object
                .if_exactly::<PyComplex>()
                .map(|value| Complex::new(value.real(), value.imag()).into()),
            Kind::NumPy(class) => class.read(object),
        };
        match value {
            Some(Scalar::Float(value)) => self.reals.push(value),
            Some(Scalar::Int(value)) if i64::try_from(value).is_ok() => {
                self.integers.push(value as i64)
            }
            Some(Scalar::Bool(value)) => self.integers.push(value.into()),
            Some(Scalar::Complex(value)) => self.complex.push(value),
            _ => return false,
        }
        true
    }

    /// The data type that NumPy would take the integers for.
    pub(super) fn integer_dtype(&self) -> DType {
        match self.class {
            Some((_, Kind::Bool)) => DType::BOOL,
            Some((_, Kind::NumPy(class))) => class.dtype(),
            _ => DType::I64,
        }
    }

    pub(super) fn integer_range(&self) -> Option<[i64; 2]> {
        Some([*self.integers.iter().min()?, *self.integers.iter().max()?])
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.integers.len() + self.reals.len() + self.complex.len()
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.len() == LONGEST
    }

    pub(super) fn clear(&mut self) {
        self.integers.clear();
        self.reals.clear();
        self.complex.clear();
    }
}
