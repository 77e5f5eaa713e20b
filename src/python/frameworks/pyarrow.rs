//! Apache Arrow.

use std::borrow::Cow;

use pyo3::prelude::*;

use super::profile::{
    Audience, Deliver, Intake, Origin, Parcel, Profile, Receiver, admit_all, always_on_cpu,
};
use crate::handover::Source;
use crate::python::protocols::{Options, dlpack, numpy};
use crate::python::values::errors::refusal;
use crate::{DeviceKind, MAX_RANK, Strides, Target};

const TABLE: Intake = Intake::Refused { what: "a table", remedy: "pass one column at a time" };
const SPARSE: Intake =
    Intake::Refused { what: "a sparse tensor", remedy: "call .to_tensor() first" };

pub(super) static PROFILE: Profile = Profile {
    package: "pyarrow",
    sources: &[
        ("Array", Intake::With(|array, _, _| take(array))),
        ("ChunkedArray", Intake::With(take_chunked)),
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
            writes: false,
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

fn refuse_nulls(array: &Bound<'_, PyAny>) -> PyResult<()> {
    match array.getattr("null_count")?.is_truthy()? {
        true => Err(refusal(
            "DLPack cannot describe an Arrow array with nulls; call .fill_null(value) first",
        )),
        false => Ok(()),
    }
}

fn take(array: &Bound<'_, PyAny>) -> PyResult<Source> {
    refuse_nulls(array)?;
    let (py, kind) = (array.py(), array.getattr("type")?);
    let is = |test| py.import("pyarrow.types")?.call_method1(test, (&kind,))?.is_truthy();
    if is("is_boolean")? {
        let unpacked = numpy::Api::get(py)?.take(&array.call_method1("to_numpy", (false,))?)?;
        return Ok(unpacked.copied("Arrow packs booleans into bits"));
    }
    if kind.get_type().name()? == "FixedShapeTensorType" {
        return take_tensors(array, &kind);
    }
    if !is("is_integer")? && !is("is_floating")? {
        let nested = if is("is_nested")? { "nested " } else { "" };
        return Err(refusal(format!(
            "DLPack cannot describe a {nested}Arrow array of {kind}; pass an array of numbers"
        )));
    }
    Ok(dlpack::take(array, Options::default())?.readonly())
}

/// pyarrow's own export has wrong strides for some permutations, so the layout is read from the type.
fn take_tensors(array: &Bound<'_, PyAny>, kind: &Bound<'_, PyAny>) -> PyResult<Source> {
    let values = take(&array.getattr("storage")?.call_method0("flatten")?)?;
    let stored: Vec<usize> = kind.getattr("shape")?.extract()?;
    let mut tensor = values.tensor.with_shape(&[&[array.len()?], &*stored].concat())?;
    // Logical axis i is stored axis `permutation[i]`, after the rows.
    if let Some(permutation) = kind.getattr("permutation")?.extract::<Option<Vec<isize>>>()? {
        let order: Vec<_> =
            [0].into_iter().chain(permutation.iter().map(|axis| axis + 1)).collect();
        tensor = tensor.permute(&order)?;
    }
    Ok(Source { tensor, ..values })
}

fn take_chunked(array: &Bound<'_, PyAny>, _: &Origin, _: Options) -> PyResult<Source> {
    refuse_nulls(array)?;
    if array.getattr("num_chunks")?.eq(1)? {
        return take(&array.call_method1("chunk", (0,))?);
    }
    Ok(take(&array.call_method0("combine_chunks")?)?.copied("the Arrow array is in several chunks"))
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
