//! Data frames and their columns, which can have missing values.
//!
//! Their libraries write a null as NaN, and make floats of its neighbours to do so. That is taken where
//! it loses nothing.

use pyo3::prelude::*;

use super::array_method;
use crate::handover::Source;
use crate::python::frameworks::Tables;
use crate::python::protocols::{Copies, Options};
use crate::python::values::errors::refusal;
use crate::python::work::run_on;
use crate::{DType, DTypeKind, Device, Index, Scalar, Tensor};

fn has_nan(dtype: DType) -> bool {
    let is_nan = |value| matches!(value, Scalar::Float(value) if value.is_nan());
    let nan = || Tensor::from_array(f32::NAN).astype(dtype)?.scalar(&[]);
    dtype.is_complex() || dtype.kind() == DTypeKind::Float && nan().is_ok_and(is_nan)
}

/// Whether the name of the column's dtype starts with `kind`.
fn is_named(column: &Bound<'_, PyAny>, kind: &str) -> bool {
    column.getattr("dtype").is_ok_and(|name| name.to_string().to_lowercase().starts_with(kind))
}

/// Whether the float that the library has chosen holds each value of a column without nulls.
fn survives(column: &Bound<'_, PyAny>, float: DType) -> PyResult<bool> {
    let Ok(Source { tensor: exact, .. }) = array_method::take(column, Options::default()) else {
        return Ok(true);
    };
    Ok(!exact.dtype().lane().is_integer() || exact.astype(float)?.equals(&exact)?)
}

/// A frame as `dtype`. Its library would go through one type for all columns, and round on the way.
fn gathered(py: Python<'_>, columns: &[Bound<'_, PyAny>], dtype: DType) -> PyResult<Source> {
    let mut frame = Tensor::zeros(&[columns[0].len()?, columns.len()], dtype.padded())?;
    for (position, column) in columns.iter().enumerate() {
        py.check_signals()?;
        let values =
            array_method::take(column, Options { dtype: Some(dtype), ..Options::default() })?;
        run_on(py, values.tensor.nbytes(), Device::CPU, || {
            let index = [Index::Ellipsis, position.into()];
            frame.get_mut()?.slice(&index)?.assign(&values.tensor, values.encoding)
        })?;
    }
    Ok(Source::from(frame).copied("the frame's columns have several dtypes"))
}

pub(super) fn take(
    table: &Bound<'_, PyAny>,
    library: &Tables,
    options: Options,
) -> PyResult<Source> {
    if let Some(source) = (library.by_arrow)(table, options)? {
        return Ok(source);
    }
    let (py, remedy) = (table.py(), library.remedy);
    let columns = || PyResult::Ok((library.columns)(table)?.unwrap_or_else(|| vec![table.clone()]));
    let has_nulls = |columns: &[Bound<'_, PyAny>]| {
        columns
            .iter()
            .try_fold(false, |found, column| PyResult::Ok(found || (library.has_nulls)(column)?))
    };

    if let Some(dtype) = options.dtype {
        let columns = columns()?;
        if !has_nan(dtype) && has_nulls(&columns)? {
            return Err(refusal(format!("{dtype} has no value for a null; {remedy}")));
        }
        let differs =
            |pair: &[Bound<'_, PyAny>]| pair[0].getattr("dtype")?.ne(pair[1].getattr("dtype")?);
        let is_mixed = columns.windows(2).any(|pair| differs(pair).unwrap_or(true));
        // A frame has no dtype to show that NumPy's cast would drop its imaginary parts.
        let drops_parts =
            !dtype.is_complex() && columns.iter().any(|column| is_named(column, "complex"));
        if drops_parts || is_mixed && options.copies != Copies::Forbidden {
            return gathered(py, &columns, dtype);
        }
        return array_method::take(table, options);
    }

    let source = array_method::take(table, options)?;
    let float = source.dtype();
    if float.kind() == DTypeKind::Float {
        let columns = columns()?;
        let is_float = |column: &Bound<'_, PyAny>| is_named(column, "float");
        if !columns.iter().all(is_float) && has_nulls(&columns)? {
            for column in columns.iter().filter(|column| !is_float(column)) {
                if !survives(&(library.present)(column)?, float)? {
                    return Err(refusal(format!(
                        "the nulls would turn integers into {float}, which lacks some of their digits; {remedy}"
                    )));
                }
            }
        }
    }
    Ok(source)
}
