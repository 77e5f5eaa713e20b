//! Private mappings for large tensors, of which the last few that were freed are kept for reuse.
//!
//! glibc keeps about as much, but gives it all back when several large blocks are freed together. A loop
//! then waits for fresh pages at every step, in its framework's allocations too.

use std::ptr;
use std::sync::Mutex;

use arrayvec::ArrayVec;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use super::heap::HUGE_PAGE;

/// The most bytes of one mapping, and of all. Each has a huge page of padding.
const MOST_OF_ONE: usize = (32 << 20) + HUGE_PAGE;
const MOST_OF_ALL: usize = 4 * ((16 << 20) + HUGE_PAGE);

/// The oldest is first. Nobody waits for the lock, which a forked child may find taken for good.
static SPARE: Mutex<Spare> = Mutex::new(Spare(ArrayVec::new_const()));

pub(super) struct Pages {
    start: *mut u8,
    len: usize,
}

// SAFETY: it is the only owner of plain bytes, and gives no access to them.
unsafe impl Send for Pages {}

impl Pages {
    /// At least `len` bytes, and whether they are fresh and so zeros. `None` if there is no room.
    pub(super) fn new(len: usize) -> Option<(Self, bool)> {
        let spare = || SPARE.try_lock().ok()?.take(len);
        let fresh = || {
            let access = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: the kernel chooses addresses that nobody has.
            let start = unsafe { mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) };
            start.ok().map(|start| Self { start: start.cast(), len })
        };
        let after_release = || {
            release_spare_pages();
            fresh()
        };
        spare().map(|it| (it, false)).or_else(|| Some((fresh().or_else(after_release)?, true)))
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.start
    }

    /// Keeps them for reuse, or else unmaps them.
    pub(super) fn recycle(self) {
        // What is pushed out is unmapped after the lock is open.
        let _unmapped = SPARE.try_lock().ok().map(|mut spare| spare.keep(self));
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the addresses are ours, and whatever used them has held us.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}

#[derive(Default)]
struct Spare(ArrayVec<Pages, 16>);

impl Spare {
    /// The newest that wastes little, as it is the likeliest to be in a cache.
    fn take(&mut self, len: usize) -> Option<Pages> {
        let suits = |pages: &Pages| pages.len.checked_sub(len).is_some_and(|more| more <= len / 4);
        self.0.iter().rposition(suits).map(|at| self.0.remove(at))
    }

    /// Returns those for which it has no room.
    fn keep(&mut self, pages: Pages) -> Self {
        let mut left_over = Self::default();
        if pages.len > MOST_OF_ONE {
            left_over.0.push(pages);
            return left_over;
        }
        while self.0.is_full() || self.bytes() + pages.len > MOST_OF_ALL {
            left_over.0.push(self.0.remove(0));
        }
        self.0.push(pages);
        left_over
    }

    fn bytes(&self) -> usize {
        self.0.iter().map(|pages| pages.len).sum()
    }
}

pub(crate) fn release_spare_pages() {
    let _unmapped = SPARE.try_lock().map(|mut spare| std::mem::take(&mut *spare));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn spare_pages_are_bounded_and_fit(steps in prop::collection::vec((1..48usize, any::<bool>()), 0..60)) {
            let (mut spare, mut freed) = (Spare::default(), Vec::new());
            for (mebibytes, is_freed) in steps {
                let len = mebibytes << 20;
                if is_freed {
                    let pages = Pages::new(len).unwrap().0;
                    let len = pages.len;
                    freed.push(pages.start);
                    let (before, left_over) = (spare.bytes(), spare.keep(pages));
                    prop_assert_eq!(before + len, spare.bytes() + left_over.bytes());
                    let newest = spare.0.last().map(|pages| pages.start);
                    prop_assert_eq!(newest == freed.last().copied(), len <= MOST_OF_ONE);
                } else if let Some(pages) = spare.take(len) {
                    prop_assert!((len..=len + len / 4).contains(&pages.len));
                    prop_assert!(spare.0.iter().all(|other| other.start != pages.start));
                }
                prop_assert!(spare.bytes() <= MOST_OF_ALL);
            }
        }
    }
}
