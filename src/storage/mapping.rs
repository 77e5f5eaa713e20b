//! A shared mapping of a whole file, which can be put on huge pages.
//!
//! Most systems give shared memory only small pages, and faulting those in takes several times as long
//! as writing them.

use std::ffi::c_void;
use std::fs::File;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{io, ptr};

use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

use super::heap::HUGE_PAGE;

pub(super) struct Mapping {
    /// The addresses that are ours. The file lies somewhere within them.
    reserved: Range<usize>,
    start: usize,
    len: usize,
    /// For each whole huge page, whether it has been asked for.
    is_asked: Box<[AtomicBool]>,
}

impl Mapping {
    /// A file of `len` bytes. It starts on a huge page if it has room for one.
    pub(super) fn new(file: &File, len: usize, readonly: bool) -> io::Result<Self> {
        let alignment = if len >= HUGE_PAGE { HUGE_PAGE } else { 1 };
        let room = len.checked_add(alignment).ok_or(io::ErrorKind::OutOfMemory)?;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses addresses that nobody has.
        let first = unsafe { mmap_anonymous(ptr::null_mut(), room, ProtFlags::empty(), flags) }?
            .expose_provenance();
        let mapping = Self {
            reserved: first..first + room,
            start: first.next_multiple_of(alignment),
            len,
            is_asked: (0..len / HUGE_PAGE).map(|_| AtomicBool::new(false)).collect(),
        };
        let access = if readonly { ProtFlags::READ } else { ProtFlags::READ | ProtFlags::WRITE };
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: this replaces part of the reservation, which nothing uses.
        unsafe { mmap(mapping.data().cast(), len.max(1), access, flags, file, 0) }?;
        Ok(mapping)
    }

    pub(super) fn data(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start)
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Asks for huge pages under `addresses`, all of which are about to be written.
    pub(super) fn prepare_to_write(&self, addresses: Range<usize>) {
        const MADV_COLLAPSE: i32 = 25;
        let [from, to] = [addresses.start, addresses.end].map(|at| at.saturating_sub(self.start));
        for page in from.div_ceil(HUGE_PAGE)..(to / HUGE_PAGE).min(self.is_asked.len()) {
            if self.is_asked[page].swap(true, Ordering::Relaxed) {
                continue;
            }
            let first: *mut c_void = self.data().wrapping_add(page * HUGE_PAGE).cast();
            // SAFETY: the page is in the mapping. The advice changes no contents, so a kernel that
            // refuses it does no harm. One small page has to exist for the rest to be added.
            unsafe {
                libc::madvise(first, 1, libc::MADV_POPULATE_READ);
                libc::madvise(first, HUGE_PAGE, MADV_COLLAPSE);
            }
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let first = ptr::with_exposed_provenance_mut(self.reserved.start);
        // SAFETY: the addresses are ours, and whatever used them has held us.
        let _ = unsafe { munmap(first, self.reserved.len()) };
    }
}
