//! The protocols through which our Python class gives its data away.

pub(super) mod buffer;
pub(super) mod dlpack;
pub(super) mod exchange;
pub(super) mod interface;
pub(super) mod values;
