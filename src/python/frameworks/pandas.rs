//! pandas, whose `__array__` turns integers with missing values into floats.

use pyo3::prelude::*;

use super::profile::{Intake, Profile, Tables, always_on_cpu};

const TABLE: Intake = Intake::Table(&Tables {
    columns,
    has_nulls: |column| column.call_method0("isna")?.call_method0("any")?.is_truthy(),
    present: |column| column.call_method0("dropna"),
    remedy: "call .fillna(value) or .dropna() first",
});

pub(super) static PROFILE: Profile = Profile {
    package: "pandas",
    sources: &[
        ("DataFrame", TABLE),
        ("Series", TABLE),
        ("Index", TABLE),
        ("ExtensionArray", TABLE),
    ],
    is_replaceable: true,
    device_of: always_on_cpu,
    ..Profile::USUAL
};

fn columns<'py>(table: &Bound<'py, PyAny>) -> PyResult<Option<Vec<Bound<'py, PyAny>>>> {
    if table.getattr("ndim")?.ne(2)? {
        return Ok(None);
    }
    table
        .call_method0("items")?
        .try_iter()?
        .map(|item| item?.get_item(1))
        .collect::<PyResult<_>>()
        .map(Some)
}
