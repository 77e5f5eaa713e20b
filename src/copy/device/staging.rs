//! The pinned buffers through which ordinary host memory reaches a GPU.

use std::sync::{Condvar, Mutex, PoisonError};

use super::temporary;
use crate::cuda::Space;
use crate::{DType, Result, Tensor};

pub(super) const CHUNK_BYTES: usize = 8 << 20;
/// How many copies can be staged at once. With two chunks each, that is 64 MiB.
const PAIRS: usize = 4;

struct Shelf {
    idle: Vec<[Tensor; 2]>,
    lent: usize,
}

static SHELF: Mutex<Shelf> = Mutex::new(Shelf { idle: Vec::new(), lent: 0 });
static RETURNED: Condvar = Condvar::new();

/// Two chunks: the host works on one while the other is in flight. Each remembers its pending
/// work, so a pair can go back before its last transfer is done.
pub(super) struct Staging(Option<[Tensor; 2]>);

impl Staging {
    /// Waits if every pair is in use.
    pub(super) fn borrow() -> Result<Self> {
        let shelf = SHELF.lock().unwrap_or_else(PoisonError::into_inner);
        let mut shelf = RETURNED
            .wait_while(shelf, |shelf| shelf.lent == PAIRS)
            .unwrap_or_else(PoisonError::into_inner);
        shelf.lent += 1;
        let mut staging = Self(shelf.idle.pop());
        drop(shelf);
        if staging.0.is_none() {
            let chunk = || temporary(Space::Pinned, &[CHUNK_BYTES], DType::U8);
            staging.0 = Some([chunk()?, chunk()?]);
        }
        Ok(staging)
    }

    pub(super) fn chunks(&self) -> &[Tensor] {
        self.0.as_ref().map_or(&[], |pair| pair)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let mut shelf = SHELF.lock().unwrap_or_else(PoisonError::into_inner);
        shelf.lent -= 1;
        // Swapped, so that a run of small copies alternates and need not wait for the last one.
        shelf.idle.extend(self.0.take().map(|[first, second]| [second, first]));
        RETURNED.notify_one();
    }
}
