//! Shared memory that this process has mapped more than once, and so has at several addresses.
//!
//! It is recognised by address, because a bare pointer or another framework's array has no owner that
//! could tell. The list takes no lock, so a forked child can use the one that it inherits.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use arc_swap::ArcSwapOption;

/// A file's device and inode, which all mappings of it have in common.
pub(super) type FileId = (u64, u64);

#[derive(Clone)]
struct Entry {
    addresses: Range<usize>,
    file: FileId,
}

/// Every live mapping, in the order of their addresses.
static MAPPINGS: ArcSwapOption<Vec<Entry>> = ArcSwapOption::const_empty();
/// Whether any file has been mapped twice. In most processes none is, which spares the search.
static HAS_HAD_TWINS: AtomicBool = AtomicBool::new(false);

fn change(edit: impl Fn(&mut Vec<Entry>)) {
    MAPPINGS.rcu(|old| {
        let mut entries = old.as_deref().cloned().unwrap_or_default();
        edit(&mut entries);
        Some(entries.into())
    });
}

/// A mapping's place in the list. It must be dropped before its addresses are given up.
pub(super) struct Listing {
    start: usize,
}

impl Listing {
    pub(super) fn new(addresses: Range<usize>, file: FileId) -> Self {
        let start = addresses.start;
        change(|entries| {
            if entries.iter().any(|entry| entry.file == file) {
                HAS_HAD_TWINS.store(true, Ordering::Relaxed);
            }
            let place = entries.partition_point(|entry| entry.addresses.start < start);
            entries.insert(place, Entry { addresses: addresses.clone(), file });
        });
        Self { start }
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        change(|entries| entries.retain(|entry| entry.addresses.start != self.start));
    }
}

/// The addresses that `bytes` have in the mapping around `viewpoint`, if that maps the same file.
/// Otherwise `bytes` as they are.
#[inline]
pub(crate) fn seen_from(viewpoint: usize, bytes: Range<usize>) -> Range<usize> {
    #[cold]
    fn distance(from: usize, to: usize) -> Option<usize> {
        let entries = MAPPINGS.load();
        let entries = entries.as_deref()?;
        let [from, to] = [from, to].map(|address| {
            let entry =
                entries.get(entries.partition_point(|entry| entry.addresses.end <= address));
            entry.filter(|entry| entry.addresses.contains(&address))
        });
        let (from, to) = from.zip(to).filter(|(from, to)| from.file == to.file)?;
        Some(to.addresses.start.wrapping_sub(from.addresses.start))
    }
    // Whoever has the address of a twin has had it from the thread that set the flag.
    if !HAS_HAD_TWINS.load(Ordering::Relaxed) {
        return bytes;
    }
    let distance = distance(bytes.start, viewpoint).unwrap_or(0);
    bytes.start.wrapping_add(distance)..bytes.end.wrapping_add(distance)
}
