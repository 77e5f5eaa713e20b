//! The refcounted header that is a DLPack managed tensor, and what keeps its data alive.

mod block;
mod heap;
#[cfg(target_os = "linux")]
mod mapping;
#[cfg(all(test, loom))]
mod models;
mod owner;
mod release;
#[cfg(target_os = "linux")]
mod segment;
mod sync;

pub(crate) use block::{Block, Description, Draft};
pub(crate) use heap::{Contents, DEFAULT_ALIGNMENT, Heap, check_alignment, try_with_capacity};
pub(crate) use owner::{Callback, Owner};
#[cfg(any(feature = "capi", feature = "python"))]
pub(crate) use release::called_from_c;
#[cfg(feature = "python")]
pub(crate) use release::is_called_from_c;
#[cfg(target_os = "linux")]
pub(crate) use segment::Segment;
