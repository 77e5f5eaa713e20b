//! The native module of the Python package: importing tensors from any framework, and giving them to any.
//!
//! The rules live in the rest of the crate, and this module translates. Each of its parts uses only
//! those that are declared before it.

mod daemon;
mod downcast;
mod heap;

mod owner;

mod object;

mod values;

mod libtorch;
mod transport;

mod work;

mod casts;

mod protocols;

mod borrows;

mod rust_numpy;

mod frameworks;

mod allocator;
mod import;

mod deliver;

mod tree;

mod items;
mod numbers;
mod pickle;
mod sharing;

mod class;
mod kernel;

mod operations;
mod operator;

mod capi;

mod module;

pub(crate) use object::PyTensor;
