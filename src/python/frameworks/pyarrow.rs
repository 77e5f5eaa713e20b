//! Apache Arrow.

use std::borrow::Cow;

use pyo3::prelude::*;

use super::profile::{
    Audience, Deliver, Intake, Origin, Parcel, Profile, Receiver, admit_all, always_on_cpu,
};
use crate::handover::{Source, Writes};
use crate::python::protocols::{Options, arrow};
use crate::python::values::errors::refusal;
use crate::{DeviceKind, MAX_RANK, Strides, Target};

const TABLE: Intake = Intake::Refused { what: "a table", remedy: "pass one column at a time" };
const SPARSE: Intake =
    Intake::Refused { what: "a sparse tensor", remedy: "call .to_tensor() first" };

pub(super) static PROFILE: Profile = Profile {
    package: "pyarrow",
    sources: &[
        ("Array", Intake::With(take)),
        ("ChunkedArray", Intake::With(take)),
        ("Table", TABLE),
        ("RecordBatch", TABLE),
        ("SparseCOOTensor", SPARSE),
        ("SparseCSFTensor", SPARSE),
        ("SparseCSCMatrix", SPARSE),
        ("SparseCSRMatrix", SPARSE),
    ],
    receiver: Some(&Receiver {
        target: Target {
            name: Cow::Borrowed("pyarrow"),
            strides: Strides::NonNegative,
            alignment: Some(1),
            writes: Writes::Never,
            dtypes: Some(Cow::Borrowed(dtypes![F32 F64 F16 I8 I16 I32 I64 U8 U16 U32 U64])),
            devices: Some(Cow::Borrowed(&[DeviceKind::Cpu])),
            // It takes a 0-d tensor, and then crashes on comparing it.
            ranks: 1..=MAX_RANK,
        },
        admit: admit_all,
        fallback: None,
        deliver: Deliver::With(deliver),
    }),
    device_of: always_on_cpu,
    ..Profile::USUAL
};

fn take(column: &Bound<'_, PyAny>, _: &Origin, options: Options) -> PyResult<Source> {
    if !arrow::is_column(column)? {
        return Err(refusal("this pyarrow lacks the PyCapsule interface; install 16 or later"));
    }
    Ok(arrow::take(column, options)?)
}

/// An `Array` for one contiguous axis, which is what Arrow's compute functions take, and otherwise
/// a `Tensor`.
fn deliver<'py>(parcel: Parcel<'_, 'py>) -> PyResult<Bound<'py, PyAny>> {
    let (py, tensor) = (parcel.py, &parcel.tensor);
    let class = if tensor.ndim() == 1 && tensor.is_contiguous() { "Array" } else { "Tensor" };
    py.import("pyarrow")?
        .getattr(class)?
        .call_method1("from_dlpack", (parcel.into_object(Audience::Framework)?,))
}
