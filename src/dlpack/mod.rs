//! Tensors in and out of both DLPack ABIs.

mod export;
mod import;
mod validate;

#[cfg(any(feature = "python", feature = "capi"))]
pub(crate) use import::{delete_legacy, delete_versioned};
pub(crate) use validate::Dialect;
#[cfg(feature = "python")]
pub(crate) use validate::read_prototype;

use crate::ffi::{DLDataType, DLDataTypeCode};

/// How MXNet and old TVM write a bool in the legacy ABI. It takes a whole byte.
const LEGACY_BOOL: DLDataType = DLDataType::scalar(DLDataTypeCode::UINT, 1);
