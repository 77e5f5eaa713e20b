//! NumPy 1.23 and 2.x, with ml_dtypes for the types that NumPy lacks.
//!
//! Its C API is used instead of DLPack. That is several times faster, and loses nothing: NumPy's
//! DLPack has no ml_dtypes, and in 1.x no `bool`, no read-only export and no writable import.

use std::borrow::Cow;

use pyo3::prelude::*;

use super::{ArrayType, Export, Framework, Route};
use crate::dtype::Lane;
use crate::handover::{Imported, Writes};
use crate::python::object::PyTensor;
use crate::python::protocols::Options;
use crate::python::protocols::numpy::{self, Api};
use crate::python::values::arguments::Argument;
use crate::python::values::errors::refusal;
use crate::python::values::typestr;
use crate::{DType, Decision, Device, DeviceKind, MAX_RANK, Request, Strides, Target};

/// Every scalar type but the handles, which come last, each with a byte of its own.
const DTYPES: [DType; Lane::Handle8 as usize] = {
    let (mut dtypes, mut at) = ([DType::F32; _], 0);
    while at < dtypes.len() {
        dtypes[at] = DType::of_lane(Lane::ALL[at]).padded();
        at += 1;
    }
    dtypes
};

pub(crate) struct NumPy(Target);

pub(crate) static NUMPY: NumPy = NumPy(Target {
    name: Cow::Borrowed("numpy"),
    strides: Strides::Any,
    alignment: None,
    writes: Writes::Never,
    dtypes: Some(Cow::Borrowed(&DTYPES)),
    devices: Some(Cow::Borrowed(&[DeviceKind::Cpu])),
    ranks: 0..=MAX_RANK,
});

static ROUTES: [(&str, Route); 3] =
    [("ndarray", Route::NumPy), ("generic", Route::Scalar), ("MaskedArray", Route::Framework)];

impl Framework for NumPy {
    fn target(&self) -> &Target {
        &self.0
    }

    fn routes(&self) -> &[(&'static str, Route)] {
        &ROUTES
    }

    fn import(&self, array: &Bound<'_, PyAny>, kind: &ArrayType, _: Options) -> PyResult<Imported> {
        if matches!(kind.route, Some(Route::Framework)) {
            let is_masked = array.py().import("numpy.ma")?.call_method1("is_masked", (array,));
            if !is_masked.is_ok_and(|answer| answer.is_truthy().is_ok_and(|it| !it)) {
                return Err(refusal(
                    "DLPack cannot describe a masked array; pass its .filled() or .data",
                ));
            }
        }
        if !matches!(kind.route, Some(Route::Scalar)) {
            return Api::get(array.py())?.take(array);
        }
        Ok(numpy::take_method_result(array, "__array__")?
            .copied("a NumPy scalar has no array memory to share"))
    }

    fn device_of(&self, _: &Bound<'_, PyAny>) -> PyResult<Option<Device>> {
        Ok(Some(Device::CPU))
    }

    /// What cannot be shared, such as the other byte order, is made plain even for NumPy.
    fn is_like_export(&self, array: &Bound<'_, PyAny>, _: Argument<'_, '_>) -> PyResult<bool> {
        let api = Api::get(array.py())?;
        Ok(Api::of_exact_array(array).is_some() && api.take(array)?.is_plain())
    }

    fn decide(
        &self,
        py: Python<'_>,
        imported: &Imported,
        request: Request,
    ) -> PyResult<Decision<'_>> {
        let decision = Decision::new(&self.0, imported, request)?;
        let (api, rank) = (Api::get(py)?, imported.tensor.ndim());
        if rank > api.max_rank {
            return Err(refusal(format!(
                "this NumPy takes at most {} axes, not {rank}; reshape the tensor",
                api.max_rank
            )));
        }
        api.descriptor(py, decision.dtype()).map(|_| decision)
    }

    fn surely_shares(&self, source: &Imported) -> bool {
        const RANK_OF_EVERY_VERSION: usize = 32;
        typestr::format_of(source.tensor.dtype()).is_some()
            && source.tensor.ndim() <= RANK_OF_EVERY_VERSION
            && self.0.reads_on_cpu(source)
    }

    fn is_surely_numeric(&self, array: &Bound<'_, PyAny>) -> bool {
        Api::get(array.py()).is_ok_and(|api| api.has_built_in_numbers(array))
    }

    fn is_idle(&self, _: Python<'_>) -> PyResult<bool> {
        Ok(true)
    }

    #[inline]
    fn export<'py>(
        &self,
        Export { py, tensor, .. }: Export<'_, 'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        Api::get(py)?.array_over(py, tensor, |tensor| PyTensor::object(py, tensor))
    }
}
