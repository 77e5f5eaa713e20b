//! Data frames and their columns, which can have missing values.
//!
//! Their libraries write a null as NaN, and make floats of its neighbours to do so. That is taken where
//! it loses nothing, and so is the float that they choose for a frame's integers and floats together.

use pyo3::prelude::*;

use super::{array_like, array_method, nested};
use crate::handover::Imported;
use crate::py_once::intern;
use crate::python::casts::{Checks, is_inexact, losing_digits, lost_digits};
use crate::python::protocols::arrow::{self, Declined};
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

/// A frame as `dtype`. Its library would go through one type for all columns, and round on the way.
fn gathered(columns: &[Bound<'_, PyAny>], dtype: DType, options: Options) -> PyResult<Imported> {
    const REASON: &str = "the frame's columns have several dtypes";
    let (py, shape) = (columns[0].py(), [columns[0].len()?, columns.len()]);
    if options.foresees() {
        let first_rows = columns.iter().map(|column| column.call_method1("head", (1,)));
        gathered(&first_rows.collect::<PyResult<Vec<_>>>()?, dtype, options.with_values())?;
        return Ok(Imported::foreseen(&shape, dtype.padded(), REASON)?);
    }
    let mut frame = Tensor::zeros(&shape, dtype.padded())?;
    for (position, column) in columns.iter().enumerate() {
        py.check_signals()?;
        let values = array_like(column, options.for_part())?;
        options.checks.require(py, &values, dtype)?;
        run_on(py, values.tensor.nbytes(), Device::CPU, || {
            let index = [Index::Ellipsis, position.into()];
            frame.get_mut()?.slice(&index)?.assign(&values.tensor, values.encoding())
        })?;
    }
    Ok(Imported::from(frame).copied(REASON))
}

/// A column by way of Arrow, where its library finds that better than its `__array__`.
fn by_arrow(
    column: &Bound<'_, PyAny>,
    library: &Bound<'_, PyAny>,
    options: Options,
) -> PyResult<Option<Imported>> {
    let array = library.call_method1(intern!(column.py(), "as_arrow"), (column,))?;
    if array.is_none() {
        return Ok(None);
    }
    match arrow::take(&array, options) {
        Ok(imported) => Ok(Some(imported)),
        Err(Declined::Type { .. }) => Ok(None),
        Err(Declined::Nulls) => {
            library.call_method1("require_nulls_as_nan", (column,)).map(|_| None)
        }
        Err(declined) => Err(declined.into()),
    }
}

/// `library` is a `dlbridge.frameworks.Tables`.
pub(super) fn take<'py>(
    table: &Bound<'py, PyAny>,
    library: &Bound<'py, PyAny>,
    options: Options,
) -> PyResult<Imported> {
    let py = table.py();
    let may_mix = options.dtype.is_none() && options.checks == Checks::Nothing;
    let plain_kind =
        library.call_method1(intern!(py, "plain_kind"), (table, may_mix))?.extract()?;
    let is_plain = match plain_kind {
        Some('b' | 'i' | 'u') => true,
        Some('f' | 'c') => options.dtype.is_none_or(has_nan),
        _ => false,
    };
    // Our own cast follows. pandas takes ten times as long over `__array__`, which alone can refuse to copy.
    if is_plain && options.copies == Copies::Allowed {
        return array_method::take_result(
            &library.call_method1(intern!(py, "plain_array"), (table,))?,
        );
    }
    if is_plain {
        return array_method::take(table, Options { dtype: None, ..options });
    }
    if let Some(imported) = by_arrow(table, library, options)? {
        return Ok(imported);
    }
    let rows = library.call_method1(intern!(py, "as_rows"), (table,))?;
    if !rows.is_none() {
        return nested::from_values(&rows, options);
    }
    let ask = |question, column: &Bound<'py, PyAny>| library.call_method1(question, (column,));
    let remedy = library.getattr(intern!(table.py(), "remedy"))?;
    let columns = || ask("columns", table)?.extract::<Vec<Bound<'py, PyAny>>>();
    let has_nulls = |columns: &[Bound<'py, PyAny>]| {
        columns.iter().try_fold(false, |found, column| {
            PyResult::Ok(found || ask("has_nulls", column)?.is_truthy()?)
        })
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
            return gathered(&columns, dtype, options);
        }
        return array_method::take(table, options);
    }

    // A null anywhere can change the data type of the whole, which a first row would not show.
    let needs_values = options.foresees() && has_nulls(&columns()?)?;
    let source =
        array_method::take(table, if needs_values { options.with_values() } else { options })?;
    let float = source.dtype();
    if !is_inexact(float) {
        return Ok(source);
    }
    let mut has_long_integers = false;
    for column in columns()?.iter().filter(|column| !is_named(column, "float")) {
        let rounds_as = |float: DType| {
            library.call_method1("rounds_as_float", (column, float.lane().bits()))?.is_truthy()
        };
        if rounds_as(DType::F64)? {
            return Err(lost_digits(format_args!("column {}", column.getattr("name")?), float));
        }
        has_long_integers |= options.checks != Checks::Nothing && rounds_as(DType::F32)?;
        let has_nulls = ask("has_nulls", column)?.is_truthy()?;
        let present = if has_nulls { ask("present", column)? } else { column.clone() };
        let Ok(exact) = array_method::take(&present, Options::default()) else { continue };
        match losing_digits(py, &exact, float)? {
            Some(_) if has_nulls => {
                return Err(refusal(format!(
                    "the nulls would turn integers into {float}, which lacks some of their digits; {remedy}"
                )));
            }
            Some(value) => return Err(lost_digits(value, float)),
            None => has_long_integers |= options.checks.finds_long_integers(py, &exact)?,
        }
    }
    Ok(source.with_long_integers(has_long_integers))
}
