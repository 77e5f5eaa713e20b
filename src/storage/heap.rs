//! Host memory: from the global allocator, or on Linux from mappings if it is large.

use std::alloc::{self, Layout};
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

use super::Alignment;
#[cfg(target_os = "linux")]
use super::pages::Pages;
use crate::{DType, Device, ErrorKind, Result};

#[cfg(target_os = "linux")]
pub(super) const HUGE_PAGE: usize = 2 << 20;

/// What new memory holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Contents {
    Zeros,
    Uninitialized,
}

impl Contents {
    /// This, unless new memory for `dtype` has to be cleared anyway. A scalar narrower than a byte is
    /// written by changing part of one, which reads the rest of it.
    #[inline]
    pub(crate) fn for_elements_of(self, dtype: DType) -> Self {
        if dtype.lane().bits() < 8 { Self::Zeros } else { self }
    }

    /// Whether memory from an allocator that clears nothing is fit for `dtype` as it comes.
    #[cfg(feature = "extension")]
    pub(crate) fn may_be_uninitialized(dtype: DType) -> bool {
        Self::Uninitialized.for_elements_of(dtype) == Self::Uninitialized
    }
}

/// Refuses `bytes` that could not be allocated, for work that would otherwise find that out late, or be
/// killed for it. A few are not worth asking about.
#[cfg(any(feature = "extension", target_os = "linux"))]
#[inline]
pub(crate) fn require_room(bytes: usize) -> Result<()> {
    const FEW_BYTES: usize = 32 << 10;
    if bytes > FEW_BYTES {
        std::hint::black_box(try_with_capacity::<u8>(bytes)?);
    }
    Ok(())
}

/// An empty `Vec` with room for `len` values, or an error where `with_capacity` would abort.
pub(crate) fn try_with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let (mut values, bytes) = (Vec::new(), len.saturating_mul(size_of::<T>()));
    values
        .try_reserve_exact(len)
        .map_err(|_| ErrorKind::OutOfMemory { bytes, device: Device::CPU })?;
    Ok(values)
}

/// `values.push(value)`, or an error where that would abort.
#[inline]
pub(crate) fn try_push<T>(values: &mut Vec<T>, value: T) -> Result<()> {
    let bytes = values.len().saturating_mul(2 * size_of::<T>());
    values.try_reserve(1).map_err(|_| ErrorKind::OutOfMemory { bytes, device: Device::CPU })?;
    values.push(value);
    Ok(())
}

/// `values.collect()`, or an error where that would abort.
pub(crate) fn try_collect<T>(values: impl Iterator<Item = T>) -> Result<Vec<T>> {
    let mut collected = try_with_capacity(values.size_hint().0)?;
    values.into_iter().try_for_each(|value| try_push(&mut collected, value))?;
    Ok(collected)
}

/// One allocation, ours or taken over from a `Vec`.
pub(crate) struct Heap(Origin);

enum Origin {
    Allocator {
        start: NonNull<u8>,
        layout: Layout,
    },
    #[cfg(target_os = "linux")]
    Pages(ManuallyDrop<Pages>),
}

// SAFETY: a `Heap` is the only owner of plain bytes, and gives no access to them.
unsafe impl Send for Heap {}

impl Heap {
    /// Allocates `bytes` at a multiple of `alignment`, and returns the owner and that address.
    /// The address of no bytes is NULL, as DLPack recommends.
    #[inline(always)]
    pub(crate) fn allocate(
        bytes: usize,
        alignment: Alignment,
        contents: Contents,
    ) -> Result<(Self, *mut u8)> {
        if bytes == 0 {
            return Ok((Self::from_vec(Vec::<u8>::new()).0, ptr::null_mut()));
        }
        let out_of_memory = || ErrorKind::OutOfMemory { bytes, device: Device::CPU };
        #[cfg(target_os = "linux")]
        if bytes >= 2 * HUGE_PAGE {
            return Ok(Self::on_huge_pages(bytes, alignment, contents).ok_or_else(out_of_memory)?);
        }

        // Aligning by hand keeps to `malloc` and `calloc`, which recycle freed blocks and leave
        // fresh zero pages untouched. An over-aligned request would do neither.
        let alignment = alignment.bytes();
        let padded = bytes.checked_add(alignment - 1).ok_or_else(out_of_memory)?;
        let layout = Layout::array::<u8>(padded).map_err(|_| out_of_memory())?;
        // glibc's `calloc` passes by the cache that each thread has for such blocks.
        let is_small = padded <= 1024;
        // SAFETY: the layout's size is not 0.
        let start = unsafe {
            match contents {
                Contents::Zeros if !is_small => alloc::alloc_zeroed(layout),
                _ => alloc::alloc(layout),
            }
        };
        let start = NonNull::new(start).ok_or_else(out_of_memory)?;
        let data = aligned(start.as_ptr(), alignment);
        if is_small && contents == Contents::Zeros {
            // SAFETY: the padding leaves room for `bytes` there.
            unsafe { data.write_bytes(0, bytes) };
        }
        Ok((Self(Origin::Allocator { start, layout }), data))
    }

    #[cfg(target_os = "linux")]
    fn on_huge_pages(
        bytes: usize,
        alignment: Alignment,
        contents: Contents,
    ) -> Option<(Self, *mut u8)> {
        let alignment = alignment.bytes().max(HUGE_PAGE);
        let (pages, is_fresh) = Pages::new(bytes.checked_add(alignment)?)?;
        let data = aligned(pages.start(), alignment);
        // SAFETY: the range is ours and starts on a page. The advice changes no contents, so a kernel
        // that refuses it does no harm.
        unsafe { libc::madvise(data.cast(), bytes - bytes % HUGE_PAGE, libc::MADV_HUGEPAGE) };
        if contents == Contents::Zeros && !is_fresh {
            // SAFETY: the padding leaves room for `bytes` there.
            unsafe { data.write_bytes(0, bytes) };
        }
        Some((Self(Origin::Pages(ManuallyDrop::new(pages))), data))
    }

    /// Takes over the buffer of `values`, and returns the owner and the buffer's address.
    pub(crate) fn from_vec<T: Copy>(values: Vec<T>) -> (Self, *mut u8) {
        let mut values = ManuallyDrop::new(values);
        let layout = Layout::array::<T>(values.capacity()).expect("a Vec's layout is valid");
        let start = NonNull::new(values.as_mut_ptr().cast()).expect("a Vec's pointer is not NULL");
        (Self(Origin::Allocator { start, layout }), start.as_ptr())
    }

    /// Moves the allocation into a `Vec` of `len` elements, if a `Vec<T>` at `data` can free it.
    ///
    /// # Safety
    /// `data` must point to `len` valid values of `T` in this allocation, which nothing else may use
    /// afterwards.
    pub(crate) unsafe fn take_vec<T>(&mut self, data: *mut u8, len: usize) -> Option<Vec<T>> {
        match &mut self.0 {
            Origin::Allocator { start, layout } => {
                let suits = data == start.as_ptr()
                    && layout.align() == align_of::<T>()
                    && layout.size().is_multiple_of(size_of::<T>());
                suits.then(|| {
                    let capacity = layout.size() / size_of::<T>();
                    *layout = Layout::new::<()>();
                    // SAFETY: the global allocator made this with the layout of `capacity` values of
                    // `T`, the first `len` are initialised, and we no longer free it.
                    unsafe { Vec::from_raw_parts(data.cast(), len, capacity) }
                })
            }
            #[cfg(target_os = "linux")]
            Origin::Pages(_) => None,
        }
    }
}

#[inline(always)]
fn aligned(start: *mut u8, alignment: usize) -> *mut u8 {
    start.map_addr(|address| (address + alignment - 1) & !(alignment - 1))
}

impl Drop for Heap {
    fn drop(&mut self) {
        match &mut self.0 {
            Origin::Allocator { layout, .. } if layout.size() == 0 => {}
            // SAFETY: `start` came from the global allocator with this layout.
            Origin::Allocator { start, layout } => unsafe {
                alloc::dealloc(start.as_ptr(), *layout)
            },
            #[cfg(target_os = "linux")]
            // SAFETY: they are not used again.
            Origin::Pages(pages) => unsafe { ManuallyDrop::take(pages) }.recycle(),
        }
    }
}
