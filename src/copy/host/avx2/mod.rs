//! The gather kernels for processors with AVX2.

mod shuffle;
mod transpose;

pub(super) use shuffle::Shuffle;
pub(super) use transpose::transpose;
