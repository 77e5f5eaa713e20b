//! A tensor's elements as Python numbers and lists.
//!
//! These use the C API directly, because PyO3's constructors panic when memory runs out.

use arrayvec::ArrayVec;
use half::{bf16, f16};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::storage::require_room;
use crate::{Complex, Element, MAX_RANK, Scalar, Tensor};

/// How many Python objects are made or read between two looks for Ctrl-C.
pub(crate) const SIGNAL_INTERVAL: usize = 4096;

#[inline(always)]
pub(crate) fn number(py: Python<'_>, value: Scalar) -> PyResult<Bound<'_, PyAny>> {
    // SAFETY: each call returns a new reference, or NULL with an exception set.
    unsafe {
        let object = match value {
            Scalar::Bool(value) => ffi::PyBool_FromLong(value.into()),
            Scalar::Float(value) => ffi::PyFloat_FromDouble(value),
            Scalar::Complex(value) => ffi::PyComplex_FromDoubles(value.re, value.im),
            Scalar::Int(value) => match i64::try_from(value) {
                Ok(value) => ffi::PyLong_FromLongLong(value),
                Err(_) => return Ok(value.into_pyobject(py)?.into_any()),
            },
        };
        Bound::from_owned_ptr_or_err(py, object)
    }
}

fn nest<'py>(
    py: Python<'py>,
    shape: &[usize],
    values: &mut impl Iterator<Item = impl Into<Scalar>>,
    made: &mut usize,
) -> PyResult<Bound<'py, PyAny>> {
    #[inline(always)]
    fn next<'py>(
        py: Python<'py>,
        values: &mut impl Iterator<Item = impl Into<Scalar>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        number(py, values.next().expect("there is a value for each index").into())
    }
    let Some((&extent, inner)) = shape.split_first() else { return next(py, values) };
    let is_short_row = inner.is_empty() && extent <= SIGNAL_INTERVAL;
    count_made(py, made, if is_short_row { extent + 1 } else { 1 })?;
    // SAFETY: each slot of a new list is given a reference once. If Python code can run before that, the
    // collector is kept from the list, since it would show it to signal handlers and finalizers. Making a
    // number runs none. The list can be dropped meanwhile.
    unsafe {
        let list = Bound::from_owned_ptr_or_err(py, ffi::PyList_New(extent as isize))?;
        if is_short_row {
            for position in 0..extent as isize {
                ffi::PyList_SET_ITEM(list.as_ptr(), position, next(py, values)?.into_ptr());
            }
            return Ok(list);
        }
        ffi::PyObject_GC_UnTrack(list.as_ptr().cast());
        for position in 0..extent as isize {
            let entry = if inner.is_empty() {
                count_made(py, made, 1)?;
                next(py, values)?
            } else {
                nest(py, inner, values, made)?
            };
            ffi::PyList_SET_ITEM(list.as_ptr(), position, entry.into_ptr());
        }
        ffi::PyObject_GC_Track(list.as_ptr().cast());
        Ok(list)
    }
}

#[inline(always)]
fn count_made(py: Python<'_>, made: &mut usize, more: usize) -> PyResult<()> {
    *made += more;
    if *made < SIGNAL_INTERVAL {
        return Ok(());
    }
    *made = 0;
    py.check_signals()
}

/// Nested lists of a host tensor's values, with one more level for the lanes of a vector.
pub(crate) fn to_list<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    let lanes = Some(usize::from(tensor.dtype().lanes())).filter(|&lanes| lanes > 1);
    let mut shape = ArrayVec::<_, { MAX_RANK + 1 }>::new();
    shape.extend(tensor.shape().iter().copied().chain(lanes));
    // A broadcast can have more entries than memory has room for. Find that out before filling it.
    let entries = shape
        .iter()
        .take_while(|&&extent| extent > 0)
        .fold(1usize, |len, &extent| len.saturating_mul(extent));
    require_room(entries.saturating_mul(size_of::<*mut ffi::PyObject>()))?;
    macro_rules! try_as {
        ($($type:ty),*) => {$(
            if tensor.dtype() == <$type>::DTYPE && tensor.is_aligned_to(align_of::<$type>()) {
                return nest(py, &shape, &mut tensor.iter::<$type>()?, &mut 0);
            }
        )*};
    }
    try_as!(
        f32,
        f64,
        i64,
        i32,
        u8,
        bool,
        i8,
        i16,
        u16,
        u32,
        u64,
        f16,
        bf16,
        Complex<f32>,
        Complex<f64>
    );
    nest(py, &shape, &mut tensor.scalars()?, &mut 0)
}
