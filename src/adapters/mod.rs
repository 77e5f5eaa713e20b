//! Conversions to and from other crates' types, each behind the feature of that crate's name.

#[cfg(feature = "cudarc-unpinned")]
mod cudarc;
#[cfg(feature = "dlpark")]
mod dlpark;
#[cfg(feature = "ndarray")]
mod ndarray;
#[cfg(feature = "serde")]
mod serde;
