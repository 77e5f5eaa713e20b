//! The refcounted header that is a DLPack managed tensor, and what keeps its data alive.

mod alignment;
mod block;
mod callback;
#[cfg(target_os = "linux")]
mod duplicate_mappings;
#[cfg(any(target_os = "linux", all(unix, feature = "extension")))]
pub(crate) mod fork;
mod heap;
#[cfg(target_os = "linux")]
mod mapping;
#[cfg(target_os = "linux")]
mod pages;
#[cfg(any(feature = "extension", target_os = "linux"))]
mod range_map;
#[cfg(target_os = "linux")]
mod segment;

pub(crate) use alignment::Alignment;
#[cfg(feature = "python")]
pub(crate) use block::END_BORROW;
pub(crate) use block::{Block, Description, Draft, Owner};
pub(crate) use callback::Callback;
#[cfg(any(feature = "capi", feature = "extension"))]
pub(crate) use callback::called_from_c;
#[cfg(feature = "extension")]
pub(crate) use callback::is_called_from_c;
#[cfg(target_os = "linux")]
pub(crate) use duplicate_mappings::seen_from;
#[cfg(all(feature = "extension", target_os = "linux"))]
pub(crate) use duplicate_mappings::{aliases, hold_mappings_during_forks};
#[cfg(any(feature = "extension", target_os = "linux"))]
pub(crate) use heap::require_room;
#[cfg(feature = "extension")]
pub(crate) use heap::try_push;
pub(crate) use heap::{Contents, Heap, try_collect, try_with_capacity};
#[cfg(target_os = "linux")]
pub(crate) use pages::release_spare_pages;
#[cfg(feature = "extension")]
pub(crate) use range_map::{RangeKey, RangeMap};
#[cfg(target_os = "linux")]
pub(crate) use segment::Segment;
