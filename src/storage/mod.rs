//! The refcounted header that is a DLPack managed tensor, and what keeps its data alive.

mod block;
mod heap;
mod owner;
mod release;

pub(crate) use block::{Block, Description};
pub(crate) use heap::{Contents, DEFAULT_ALIGNMENT, Heap, try_with_capacity};
pub(crate) use owner::{Callback, Owner};
