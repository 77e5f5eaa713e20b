//! The alignment of new memory.

use crate::{DType, Error, Result};

/// A number of bytes that is a power of two.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Alignment(usize);

impl Alignment {
    /// What DLPack asks of a data pointer.
    pub(crate) const DEFAULT: Self = Self(256);
    pub(crate) const CACHE_LINE: Self = Self(64);

    #[inline]
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        if bytes.is_power_of_two() {
            return Ok(Self(bytes));
        }
        Err(Error::invalid(format!("alignment {bytes} is invalid; use a power of two")))
    }

    /// This, or more if the elements of `dtype` need it.
    #[inline]
    pub(crate) fn for_elements_of(self, dtype: DType) -> Self {
        Self(self.0.max(dtype.alignment()))
    }

    #[inline]
    pub(crate) const fn bytes(self) -> usize {
        self.0
    }
}
