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
use writer::{Rules, Writer};

use crate::Device;
use crate::allocate::Placement;
use crate::handover::Imported;
use crate::python::casts::{Checks, is_inexact};
use crate::python::protocols::Options;
use crate::python::work::run_on;
use crate::storage::Contents;

pub(super) fn from_values(object: &Bound<'_, PyAny>, options: Options) -> PyResult<Imported> {
    let (py, wanted) = (object.py(), options.dtype);
    let mut reader = Reader::new(options.for_part());
    let mut outline = Outline::new(wanted);
    let mut survey = Survey::default();
    reader.read(object, &mut outline, &mut |leaf| {
        survey.note(leaf);
        Ok(())
    })?;

    let placement = Placement::new(survey.dtype(wanted)?, survey.device.unwrap_or(Device::CPU));
    let shape = outline.shape.clone();
    let reason = if reader.met_array {
        "Python values that hold arrays have no one memory to share"
    } else {
        Imported::PLAIN_NUMBERS
    };
    let keeps_digits = wanted.is_none() && is_inexact(placement.dtype) && survey.met_integers;
    let has_checks = reader.met_plain_number || keeps_digits;
    if options.foresees() && !has_checks && placement.device == Device::CPU {
        return Ok(Imported::foreseen(&shape, placement.dtype, reason)?);
    }
    let whole =
        run_on(py, 0, placement.device, || placement.allocate(&shape, Contents::Uninitialized))?;
    let checks_numbers = reader.met_plain_number || options.checks != Checks::Nothing;
    let rules = Rules { checks: options.checks, checks_numbers, keeps_digits };
    let mut writer = Writer::new(py, whole.clone(), rules);
    reader.keeps = false;
    reader.read(object, &mut outline, &mut |leaf| writer.take(leaf))?;
    writer.flush()?;
    Ok(Imported::from(whole).with_long_integers(writer.has_long_integers).copied(reason))
}
