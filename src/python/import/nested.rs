//! Building a tensor from Python numbers and nested sequences.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyRange, PySequence, PyTuple};

use super::array_like;
use crate::copy::{check_integer_fits, concat};
use crate::handover::Source;
use crate::layout::{PerAxis, checked_size};
use crate::python::protocols::Options;
use crate::python::values::arguments;
use crate::python::values::errors::raise;
use crate::python::work::into_plain_tensor;
use crate::storage::try_with_capacity;
use crate::{Complex, DType, Element, MAX_RANK, Request, Scalar, Tensor};

pub(super) fn is_sequence(object: &Bound<'_, PyAny>) -> bool {
    object.is_instance_of::<PyList>()
        || object.is_instance_of::<PyTuple>()
        || object.is_instance_of::<PyRange>()
}

fn ragged(shape: &[usize]) -> PyErr {
    raise::<PyValueError>(format!(
        "the nested sequences are ragged, and do not all fit shape {shape:?}; pad them to one length"
    ))
}

/// The lengths met by following first entries.
fn outline(object: &Bound<'_, PyAny>) -> PyResult<PerAxis<usize>> {
    let (mut shape, mut first) = (PerAxis::new(), object.clone());
    while is_sequence(&first) {
        shape.try_push(first.len()?).map_err(|_| {
            raise::<PyValueError>(format!(
                "the sequence contains itself or is nested more than {MAX_RANK} deep; flatten it"
            ))
        })?;
        if shape.last() == Some(&0) {
            break;
        }
        first = first.get_item(0)?;
    }
    Ok(shape)
}

fn collect_leaves<'py>(
    object: Bound<'py, PyAny>,
    shape: &[usize],
    depth: usize,
    leaves: &mut Vec<Bound<'py, PyAny>>,
) -> PyResult<()> {
    match shape.get(depth) {
        None if !is_sequence(&object) => leaves.push(object),
        Some(&extent) if is_sequence(&object) && object.len()? == extent => {
            object.py().check_signals()?;
            let sequence = object.cast::<PySequence>()?;
            for position in 0..extent {
                collect_leaves(sequence.get_item(position)?, shape, depth + 1, leaves)?;
            }
        }
        _ => return Err(ragged(shape)),
    }
    Ok(())
}

pub(super) fn from_values(object: &Bound<'_, PyAny>, options: Options) -> PyResult<Source> {
    let shape = outline(object)?;
    checked_size(&shape, DType::F64)?;
    // Lists that share their rows can describe more than memory holds. Reserving room for every
    // entry, empty rows included, refuses those before the walk.
    let mut leaves = try_with_capacity(shape.iter().map(|&extent| extent.max(1)).product())?;
    collect_leaves(object.clone(), &shape, 0, &mut leaves)?;

    let tensor = match leaves.first().map(arguments::number).transpose()? {
        Some(None) => from_arrays(&leaves, &shape, options)?,
        _ => from_numbers(&leaves, &shape, options.dtype)?,
    };
    Ok(Source::from(tensor).copied("Python values have no array memory to share"))
}

/// Stacks arrays of one shape and data type. Scalars of different types count as numbers.
fn from_arrays(leaves: &[Bound<'_, PyAny>], shape: &[usize], options: Options) -> PyResult<Tensor> {
    let options = Options { dtype: options.dtype, ..Options::default() };
    let parts =
        leaves.iter().map(|leaf| array_like(leaf, options)).collect::<PyResult<Vec<_>>>()?;
    let inner = parts[0].tensor.shape();
    let whole = [shape, inner].concat();
    if parts.iter().any(|part| part.tensor.shape() != inner) {
        return Err(ragged(&whole));
    }
    if inner.is_empty() && parts.iter().any(|part| part.dtype() != parts[0].dtype()) {
        return from_numbers(leaves, shape, options.dtype);
    }
    let rows =
        parts.iter().map(|part| part.tensor.unsqueeze(0)).collect::<crate::Result<Vec<_>>>()?;
    let rows: Vec<_> = rows.iter().zip(&parts).map(|(row, part)| (row, part.encoding)).collect();
    Ok(concat(&rows, 0, None)?
        .reshape(&whole.iter().map(|&extent| extent as isize).collect::<Vec<_>>())?)
}

/// A Python number, or the value of a 0-d array.
pub(crate) fn scalar(object: &Bound<'_, PyAny>) -> PyResult<Scalar> {
    if let Some(value) = arguments::number(object)? {
        return Ok(value);
    }
    let tensor = into_plain_tensor(
        object.py(),
        array_like(object, Options::default())?,
        Request::new().device(crate::Device::CPU),
    )?;
    if tensor.ndim() > 0 {
        return Err(raise::<PyValueError>(format!(
            "got an array of shape {:?} in the place of a number; pass a number",
            tensor.shape()
        )));
    }
    Ok(tensor.scalar(&[])?)
}

/// The numbers in the type that NumPy would choose, or in one that casts exactly to `wanted`.
fn from_numbers(
    leaves: &[Bound<'_, PyAny>],
    shape: &[usize],
    wanted: Option<DType>,
) -> PyResult<Tensor> {
    let integer = wanted.filter(|dtype| dtype.lane().is_integer());
    let value = |leaf| {
        PyResult::Ok(match (scalar(leaf)?, integer) {
            (Scalar::Int(value), Some(dtype)) => {
                check_integer_fits(value, dtype).map(|()| Scalar::Int(value))?
            }
            (Scalar::Float(value), Some(dtype)) => {
                let (least, greatest) = dtype.lane().integer_range();
                Scalar::Int((value as i128).clamp(least, greatest))
            }
            (value, _) => value,
        })
    };
    fn build<T: Element>(
        values: impl ExactSizeIterator<Item = PyResult<Scalar>>,
        shape: &[usize],
        element: impl Fn(Scalar) -> T,
    ) -> PyResult<Tensor> {
        let mut elements = try_with_capacity(values.len())?;
        for value in values {
            elements.push(element(value?));
        }
        Ok(Tensor::from_vec(elements, shape)?)
    }

    let (mut has_int, mut has_float, mut has_complex) = (false, leaves.is_empty(), false);
    let (mut least, mut greatest) = (0, 0);
    for leaf in leaves {
        match value(leaf)? {
            Scalar::Int(value) => {
                (has_int, least, greatest) = (true, value.min(least), value.max(greatest))
            }
            Scalar::Float(_) => has_float = true,
            Scalar::Complex(_) => has_complex = true,
            Scalar::Bool(_) => {}
        }
    }
    let complex = |value| match value {
        Scalar::Bool(value) => f64::from(value).into(),
        Scalar::Int(value) => (value as f64).into(),
        Scalar::Float(value) => Complex::from(value),
        Scalar::Complex(value) => value,
    };
    let int =
        |value| if let Scalar::Int(value) = value { value } else { complex(value).re as i128 };
    let values = leaves.iter().map(value);
    match () {
        _ if has_complex => build(values, shape, complex),
        _ if has_float => build(values, shape, |value| complex(value).re),
        _ if !has_int => build(values, shape, |value| int(value) != 0),
        _ if least >= i64::MIN.into() && greatest <= i64::MAX.into() => {
            build(values, shape, |value| int(value) as i64)
        }
        _ if least >= 0 && greatest <= u64::MAX.into() => {
            build(values, shape, |value| int(value) as u64)
        }
        _ if wanted.is_some() => build(values, shape, |value| complex(value).re),
        _ => Err(raise::<PyValueError>(format!(
            "no integer dtype holds {least} to {greatest}; pass dtype=\"float64\""
        ))),
    }
}
