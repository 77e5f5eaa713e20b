//! Imports that start other imports, through Python code. Python's own recursion limit would let the
//! frames in between overflow the stack.

use std::cell::Cell;

use pyo3::exceptions::PyRecursionError;
use pyo3::prelude::*;

use super::errors::raise;

thread_local!(static DEPTH: Cell<usize> = const { Cell::new(0) });

/// One level of nesting, until it is dropped.
pub(crate) struct Level(());

impl Level {
    /// `who` is what would lead to the next level.
    #[inline]
    pub(crate) fn enter(who: &str) -> PyResult<Self> {
        const MAX_DEPTH: usize = 64;
        if DEPTH.get() == MAX_DEPTH {
            return Err(raise::<PyRecursionError>(format!(
                "{who} lead to each other more than {MAX_DEPTH} times; make one of them return an array"
            )));
        }
        DEPTH.set(DEPTH.get() + 1);
        Ok(Self(()))
    }
}

impl Drop for Level {
    #[inline]
    fn drop(&mut self) {
        DEPTH.set(DEPTH.get() - 1);
    }
}
