//! JAX.

use std::borrow::Cow;

use pyo3::prelude::*;

use super::{Deliver, Intake, Profile, Receiver};
use crate::handover::Source;
use crate::python::class::PyTensor;
use crate::python::errors::refusal;
use crate::python::import::{self, Options, Route};
use crate::python::streams;
use crate::{DType, Decision, DeviceKind, MAX_RANK, Strides, Target, Tensor};

pub(super) static PROFILE: Profile = Profile {
    package: "jax",
    sources: &[
        ("Array", Intake::With(take)),
        // Its `__name__` where it is defined in C++.
        ("jaxlib._jax.Array", Intake::With(take)),
        (
            "PRNGKeyArray",
            Intake::Refused { what: "random keys", remedy: "call jax.random.key_data first" },
        ),
        ("JAXSparse", Intake::Refused { what: "a sparse array", remedy: "call .todense() first" }),
        ("Tracer", Intake::Refused { what: "a traced value", remedy: "convert it outside jit" }),
    ],
    receiver: Some(&Receiver {
        target: Target {
            name: Cow::Borrowed("jax"),
            strides: Strides::Dense,
            alignment: Some(64),
            writes: false,
            dtypes: Some(Cow::Borrowed(dtypes![
                F32 F64 F16 BF16 BOOL I8 I16 I32 I64 U8 U16 U32 U64 COMPLEX64 COMPLEX128 F8_E3M4 F8_E4M3
                F8_E4M3B11FNUZ F8_E4M3FN F8_E4M3FNUZ F8_E5M2 F8_E5M2FNUZ F8_E8M0FNU
            ])),
            devices: Some(Cow::Borrowed(&[DeviceKind::Cpu, DeviceKind::Cuda, DeviceKind::Rocm])),
            ranks: 0..=MAX_RANK,
        },
        admit,
        fallback: None,
        deliver: Deliver::ByProtocol(deliver),
    }),
};

fn take(array: &Bound<'_, PyAny>, route: Route, options: Options) -> PyResult<Source> {
    if array.call_method0("is_deleted")?.is_truthy()? {
        return Err(refusal("the JAX array was deleted or donated; pass one that has data"));
    }
    let name = array.getattr("dtype")?.to_string();
    let dtype: DType = name.parse().map_err(|_| {
        refusal(format!(
            "DLPack cannot describe an array of {name}; cast it to another dtype first"
        ))
    })?;
    if array.getattr("sharding")?.getattr("num_devices")?.gt(1)? {
        let gathered = import::by_array_method(array)?.tensor;
        return Ok(Source::built(gathered, "the JAX array lies on several devices"));
    }
    // JAX exports few of its sub-byte types, but gives all of them to NumPy.
    if dtype.is_packed() && dtype != DType::F4_E2M1FN {
        return Ok(Source::built(
            import::by_array_method(array)?.tensor,
            "JAX cannot export this dtype",
        ));
    }
    // It would hand -1 to the driver as a stream.
    let stream = options.stream.filter(|&stream| stream != streams::UNORDERED);
    Ok(Source::immutable(import::by_protocol(array, route, Options { stream, ..options })?))
}

fn admit(py: Python<'_>, _: &Source, decision: &Decision<'_>) -> PyResult<()> {
    let dtype = decision.dtype();
    let is_wide = matches!(dtype, DType::I64 | DType::U64 | DType::F64 | DType::COMPLEX128);
    if is_wide && !py.import("jax")?.getattr("config")?.getattr("jax_enable_x64")?.is_truthy()? {
        return Err(refusal(format!(
            "jax would silently narrow {dtype}; turn on jax_enable_x64, or pass dtype= to cast"
        )));
    }
    Ok(())
}

fn deliver(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    py.import("jax.dlpack")?.call_method1("from_dlpack", (PyTensor::for_consumer(py, tensor)?,))
}
