//! polars, whose `__array__` turns integers with nulls into floats.

use pyo3::prelude::*;

use super::profile::{Intake, Profile, Tables, always_on_cpu};

const TABLE: Intake = Intake::Table(&Tables {
    columns,
    has_nulls: |column| flat(column)?.call_method0("null_count")?.is_truthy(),
    present: |column| flat(column)?.call_method0("drop_nulls"),
    remedy: "call .fill_null(value) or .drop_nulls() first",
});

pub(super) static PROFILE: Profile = Profile {
    package: "polars",
    sources: &[("DataFrame", TABLE), ("Series", TABLE)],
    is_replaceable: true,
    device_of: always_on_cpu,
    ..Profile::USUAL
};

fn is_of(column: &Bound<'_, PyAny>, kind: &str) -> PyResult<bool> {
    column.getattr("dtype")?.is_instance(&column.py().import("polars")?.getattr(kind)?)
}

/// A column of structs becomes an array as the frame of its fields does.
fn columns<'py>(table: &Bound<'py, PyAny>) -> PyResult<Option<Vec<Bound<'py, PyAny>>>> {
    match table.getattr_opt("get_columns")? {
        Some(get_columns) => get_columns.call0()?.extract().map(Some),
        None if is_of(table, "Struct")? => {
            columns(&table.getattr("struct")?.call_method0("unnest")?)
        }
        None => Ok(None),
    }
}

/// The values of a column of fixed-size arrays, among which a missing row has left a null.
fn flat<'py>(column: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let mut column = column.clone();
    while is_of(&column, "Array")? && column.getattr("dtype")?.getattr("size")?.is_truthy()? {
        column = column.call_method0("explode")?;
    }
    Ok(column)
}
