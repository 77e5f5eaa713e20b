//! DLPack's C structs, as [`dlpark`] declares them.

pub use dlpark::DlpackFlags;
pub use dlpark::ffi::{
    DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned,
    DLPackVersion, DLTensor,
};

/// The version of DLPack that exports carry. Any minor version of the same major is imported.
pub const VERSION: DLPackVersion = DLPackVersion { major: 1, minor: 4 };
