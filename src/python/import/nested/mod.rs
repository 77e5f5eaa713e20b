//! Building a tensor from Python numbers, and from nested sequences of numbers and arrays.
//!
//! One walk finds the data type and the device, and a second writes the result, so nothing is kept for
//! each value.

mod reader;
mod survey;
mod writer;

use pyo3::prelude::*;
pub(super) use reader::is_plain_value;
use reader::{Outline, Reader};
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
    reader.walk(object, &mut outline, 0, &mut |leaf| {
        survey.note(leaf);
        Ok(())
    })?;

    let placement = Placement::new(survey.dtype(wanted)?, survey.device.unwrap_or(Device::CPU));
    let shape = outline.shape.clone();
    let whole =
        run_on(py, 0, placement.device, || placement.allocate(&shape, Contents::Uninitialized))?;
    let mut writer = Writer::new(py, whole.with_shape(&[whole.len()])?, reader.met_plain_number);
    reader.keeps = false;
    reader.walk(object, &mut outline, 0, &mut |leaf| writer.take(leaf))?;
    writer.flush()?;
    let reason = if reader.met_array {
        "Python values that hold arrays have no one memory to share"
    } else {
        Source::PLAIN_NUMBERS
    };
    Ok(Source::from(whole).copied(reason))
}
