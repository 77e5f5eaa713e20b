//! Building a tensor from Python numbers, and from nested sequences of numbers and arrays.
//!
//! One walk finds the data type and the device, and a second writes the result, so nothing is kept for
//! each value.

mod reader;
mod run;
mod survey;
mod writer;

use pyo3::prelude::*;
use reader::{Outline, Reader};
pub(super) use reader::{is_builtin_value, is_plain_value};
use survey::Survey;
use writer::Writer;

use crate::Device;
use crate::allocate::Placement;
use crate::handover::Source;
use crate::python::protocols::Options;
use crate::python::work::run_on;
use crate::storage::Contents;

pub(super) fn from_values(object: &Bound<'_, PyAny>, options: Options) -> PyResult<Source> {
    let (py, wanted) = (object.py(), options.dtype);
    let options =
        Options { dtype: wanted, only_compares: options.only_compares, ..Options::default() };
    let mut reader = Reader::new(options);
    let mut outline = Outline::new(wanted);
    let mut survey = Survey::default();
    reader.read(object, &mut outline, &mut |leaf| {
        survey.note(leaf);
        Ok(())
    })?;

    let placement = Placement::new(survey.dtype(wanted)?, survey.device.unwrap_or(Device::CPU));
    let shape = outline.shape.clone();
    let whole =
        run_on(py, 0, placement.device, || placement.allocate(&shape, Contents::Uninitialized))?;
    let mut writer = Writer::new(py, whole.clone(), reader.met_plain_number);
    reader.keeps = false;
    reader.read(object, &mut outline, &mut |leaf| writer.take(leaf))?;
    writer.flush()?;
    let reason = if reader.met_array {
        "Python values that hold arrays have no one memory to share"
    } else {
        Source::PLAIN_NUMBERS
    };
    Ok(Source::from(whole).copied(reason))
}
