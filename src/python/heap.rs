//! The package's allocator: the system's, with a reserve and a cache of small blocks.
//!
//! Rust aborts when a small allocation fails, and reporting a failure takes small allocations too. So
//! a reserve is given up when one fails, and no further work starts until it is back. That makes running
//! out of memory a `MemoryError`.
//!
//! glibc keeps only seven freed blocks of a size at hand, and locks its heap for the others. That would
//! be half of the time that it takes to list a tensor's rows.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use pyo3::prelude::*;

/// It is never written, so it takes addresses and no pages.
const RESERVED: Layout = Layout::new::<[u8; 4 << 20]>();
/// Anything larger is asked for in a way that can fail.
const MOST_INFALLIBLE: usize = 256 << 10;

static RESERVE: AtomicPtr<u8> = AtomicPtr::new(ptr::null_mut());

/// To be asked before each step of work whose bookkeeping stays, such as a tensor's header.
#[inline(always)]
pub(super) fn require_reserve() -> PyResult<()> {
    #[cold]
    fn renew() -> PyResult<()> {
        // SAFETY: the size is not 0.
        let reserve = unsafe { System.alloc(RESERVED) };
        replace_reserve(reserve);
        if reserve.is_null() { Err(pyo3::exceptions::PyMemoryError::new_err(())) } else { Ok(()) }
    }
    if RESERVE.load(Relaxed).is_null() { renew() } else { Ok(()) }
}

#[cold]
fn replace_reserve(reserve: *mut u8) {
    let old = RESERVE.swap(reserve, AcqRel);
    if !old.is_null() {
        // SAFETY: it was allocated with this layout, and the swap gives it to one thread.
        unsafe { System.dealloc(old, RESERVED) };
    }
}

#[inline]
fn with_reserve(bytes: usize, allocate: impl Fn() -> *mut u8) -> *mut u8 {
    let memory = allocate();
    if !memory.is_null() || bytes > MOST_INFALLIBLE {
        return memory;
    }
    replace_reserve(ptr::null_mut());
    allocate()
}

const WORD: usize = size_of::<usize>();
/// The header of a tensor with four axes has fewer.
const MOST_CACHED_WORDS: usize = 32;
/// Of one size. That is under 2 MiB of headers.
const MOST_CACHED_BLOCKS: usize = 8192;

struct Cache {
    /// For each number of words, a list of free blocks. The first word of each leads to the next.
    free: [Cell<*mut u8>; MOST_CACHED_WORDS + 1],
    /// How many more blocks each list may keep. One limit for all would let a size that is no longer asked
    /// for shut the others out.
    room: [Cell<usize>; MOST_CACHED_WORDS + 1],
}

thread_local! {
    static CACHE: Cache = const {
        Cache { free: [const { Cell::new(ptr::null_mut()) }; _], room: [const { Cell::new(0) }; _] }
    };
}

/// Nothing empties a thread's cache, so this is for the main thread. A debug build has none, so that a
/// sanitizer sees every release.
pub(super) fn start_caching_on_this_thread() {
    if !cfg!(debug_assertions) {
        CACHE.with(|cache| cache.room.iter().for_each(|room| room.set(MOST_CACHED_BLOCKS)));
    }
}

/// The list for blocks of just this layout.
#[inline]
fn list_of(layout: Layout) -> Option<usize> {
    let is_of_words = layout.align() == WORD && layout.size().is_multiple_of(WORD);
    Some(layout.size() / WORD).filter(|&words| is_of_words && words <= MOST_CACHED_WORDS)
}

struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

// SAFETY: every block is the system allocator's, and has the layout that it was asked for with. A call to
// that is repeated only if it has failed, which changes nothing.
unsafe impl GlobalAlloc for Heap {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let take = |cache: &Cache, list: usize| {
            let block = Some(cache.free[list].get()).filter(|block| !block.is_null())?;
            // SAFETY: a block in a list is free, and `dealloc` has written its first word.
            cache.free[list].set(unsafe { block.cast::<*mut u8>().read() });
            cache.room[list].set(cache.room[list].get() + 1);
            Some(block)
        };
        let cached = list_of(layout).and_then(|list| CACHE.with(|cache| take(cache, list)));
        // SAFETY: the caller keeps the same contract.
        cached.unwrap_or_else(|| with_reserve(layout.size(), || unsafe { System.alloc(layout) }))
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        with_reserve(layout.size(), || unsafe { System.alloc_zeroed(layout) })
    }

    #[inline]
    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        with_reserve(bytes, || unsafe { System.realloc(memory, layout, bytes) })
    }

    #[inline]
    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        let keep = |cache: &Cache, list: usize| {
            cache.room[list].set(cache.room[list].get().checked_sub(1)?);
            // SAFETY: the block is ours now, and no layout has size 0, so it has an aligned word.
            unsafe { memory.cast::<*mut u8>().write(cache.free[list].replace(memory)) };
            Some(())
        };
        if list_of(layout).and_then(|list| CACHE.with(|cache| keep(cache, list))).is_none() {
            // SAFETY: the caller keeps the same contract.
            unsafe { System.dealloc(memory, layout) }
        }
    }
}
