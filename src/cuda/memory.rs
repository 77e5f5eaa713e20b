//! Device and pinned memory, pooled.
//!
//! A consumer may still have kernels queued on a block when it calls our deleter, on streams that we
//! know nothing of. So a freed block is first *quarantined*, and reused only after a wait for the
//! whole context. That wait is put off until it frees enough to be worth it.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::Mutex;

use super::context::Context;
use super::driver::{Driver, call, code};
use super::{Stream, lock, pending};
use crate::error::during;
use crate::{Device, DeviceKind, ErrorKind, Result};

/// The quarantine is emptied at the next allocation once it has this many bytes or blocks.
const QUARANTINE_BYTES: usize = 256 << 20;
const QUARANTINE_BLOCKS: usize = 64;
/// Idle blocks beyond this are freed whenever none of them suits an allocation.
const IDLE_BYTES: usize = 512 << 20;
/// The least that the driver aligns to.
const ALIGNMENT: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Space {
    Device(u32),
    Pinned,
}

/// Who gets to see an allocation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Users {
    /// Only our own work, all of which has finished when it is dropped.
    Ourselves,
    Anyone,
}

#[derive(Clone, Copy)]
struct Chunk {
    address: usize,
    size: usize,
}

#[derive(Default)]
struct Pool {
    /// Oldest first.
    idle: Vec<Chunk>,
    quarantined: Vec<Chunk>,
}

fn total(chunks: &[Chunk]) -> usize {
    chunks.iter().map(|chunk| chunk.size).sum()
}

static POOLS: Mutex<BTreeMap<Space, Pool>> = Mutex::new(BTreeMap::new());

impl Space {
    pub(crate) fn device(self) -> Device {
        match self {
            Self::Device(ordinal) => Device::cuda(ordinal as u16),
            Self::Pinned => Device::PINNED,
        }
    }

    /// `action` must not call the driver, which could keep a deleter waiting for the lock.
    fn pool<T>(self, action: impl FnOnce(&mut Pool) -> T) -> T {
        action(lock(&POOLS).entry(self).or_default())
    }

    fn context(self) -> Result<&'static Context> {
        match self {
            Self::Device(ordinal) => Context::of(ordinal),
            Self::Pinned => Context::any(),
        }
    }

    fn take_idle(self, size: usize) -> Option<Chunk> {
        self.pool(|pool| {
            pool.idle.iter().rposition(|chunk| chunk.size == size).map(|at| pool.idle.remove(at))
        })
    }

    /// Waits until nobody can be using the quarantined blocks, and makes them idle.
    fn end_quarantine(self) -> Result<()> {
        let chunks = self.pool(|pool| std::mem::take(&mut pool.quarantined));
        if chunks.is_empty() {
            return Ok(());
        }
        let contexts = if self == Self::Pinned {
            Context::active()
        } else {
            self.context().map(|context| vec![context])
        };
        let waited = contexts.and_then(|contexts| {
            contexts.iter().try_for_each(|context| context.enter()?.synchronize())
        });
        self.pool(|pool| {
            if waited.is_ok() { &mut pool.idle } else { &mut pool.quarantined }.extend(chunks)
        });
        waited
    }

    /// Frees the oldest idle blocks until at most `kept` bytes are left.
    fn trim(self, kept: usize) -> Result<()> {
        let current = self.context()?.enter()?;
        while let Some(chunk) =
            self.pool(|pool| (total(&pool.idle) > kept).then(|| pool.idle.remove(0)))
        {
            // SAFETY: the block came from the matching call, and nobody uses an idle one.
            unsafe {
                match self {
                    Self::Device(_) => call!(current.driver(), cuMemFree_v2(chunk.address as u64)),
                    Self::Pinned => call!(
                        current.driver(),
                        cuMemFreeHost(ptr::with_exposed_provenance_mut(chunk.address))
                    ),
                }
            }?;
        }
        Ok(())
    }

    /// A new block from the driver, or `None` if it is out of memory.
    fn request(self, size: usize) -> Result<Option<Chunk>> {
        /// Pinned for every device, not only the current one.
        const PORTABLE: u32 = 1;
        let current = self.context()?.enter()?;
        let (driver, mut on_device, mut on_host) = (current.driver(), 0, ptr::null_mut());
        // SAFETY: the outputs are ours.
        let (call, result, address) = unsafe {
            match self {
                Self::Device(_) => (
                    "cuMemAlloc",
                    (driver.api.cuMemAlloc_v2)(&mut on_device, size),
                    on_device as usize,
                ),
                Self::Pinned => (
                    "cuMemHostAlloc",
                    (driver.api.cuMemHostAlloc)(&mut on_host, size, PORTABLE),
                    on_host.expose_provenance(),
                ),
            }
        };
        match result {
            code::OUT_OF_MEMORY => Ok(None),
            _ => driver.check(call, result).map(|()| Some(Chunk { address, size })),
        }
    }

    fn obtain(self, size: usize) -> Result<Option<Chunk>> {
        let is_full = |pool: &mut Pool| {
            total(&pool.quarantined) >= QUARANTINE_BYTES
                || pool.quarantined.len() >= QUARANTINE_BLOCKS
        };
        if let Some(chunk) = self.take_idle(size) {
            return Ok(Some(chunk));
        }
        // Waiting for a whole context would break a capture in it.
        if self.pool(is_full) && !Stream::is_chosen_capturing(self.context()?)? {
            self.end_quarantine()?;
            if let Some(chunk) = self.take_idle(size) {
                return Ok(Some(chunk));
            }
        }
        self.trim(IDLE_BYTES)?;
        match self.request(size)? {
            None => release_cached_memory().and_then(|()| self.request(size)),
            chunk => Ok(chunk),
        }
    }
}

/// Waits for the GPU, then gives the driver back the device and pinned memory in dlbridge's pools,
/// and releases producers' tensors that were waiting for a copy to finish. The staging buffers,
/// 64 MiB at most, are kept.
///
/// It does nothing if CUDA has not been used.
pub fn release_cached_memory() -> Result<()> {
    during("release_cached_memory", || {
        if Driver::running().is_none() {
            return Ok(());
        }
        pending::release_all()?;
        let spaces: Vec<_> = lock(&POOLS).keys().copied().collect();
        spaces.into_iter().try_for_each(|space| space.end_quarantine().and_then(|()| space.trim(0)))
    })
}

/// A block that goes back to its pool when dropped. Dropping calls neither the driver nor a
/// deleter, so it is safe at exit and during a graph capture.
pub(crate) struct Allocation {
    space: Space,
    users: Users,
    chunk: Option<Chunk>,
}

impl Allocation {
    /// Returns the owner and the address, which is NULL if there are no bytes.
    pub(crate) fn new(
        space: Space,
        bytes: usize,
        alignment: usize,
        users: Users,
    ) -> Result<(Self, *mut u8)> {
        space.context()?;
        let mut allocation = Self { space, users, chunk: None };
        if bytes == 0 {
            return Ok((allocation, ptr::null_mut()));
        }
        // Eight sizes to each doubling, so that similar requests share blocks and waste little.
        let padded = bytes + alignment.saturating_sub(ALIGNMENT);
        let size = padded.checked_next_multiple_of(((1 << padded.ilog2()) / 8).max(2 * ALIGNMENT));
        let chunk = size.map(|size| space.obtain(size)).transpose()?.flatten();
        let chunk = chunk.ok_or(ErrorKind::OutOfMemory { bytes, device: space.device() })?;
        allocation.chunk = Some(chunk);
        Ok((
            allocation,
            ptr::with_exposed_provenance_mut(chunk.address.next_multiple_of(alignment)),
        ))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // A forked child leaks, as the memory and perhaps the lock are its parent's.
        if let (Some(chunk), Some(_)) = (self.chunk, Driver::running()) {
            self.space.pool(|pool| {
                if self.users == Users::Anyone { &mut pool.quarantined } else { &mut pool.idle }
                    .push(chunk)
            });
        }
    }
}

/// What the driver knows of an address.
pub(crate) struct Residence {
    pub device: Device,
    /// The end of the allocation that the address is in.
    pub end: usize,
}

/// Memory that the driver does not know is taken to be the CPU's.
pub(crate) fn residence_of(address: usize) -> Result<Residence> {
    const MEMORY_TYPE: u32 = 2;
    const IS_MANAGED: u32 = 8;
    const DEVICE_ORDINAL: u32 = 9;
    const RANGE_START: u32 = 11;
    const RANGE_SIZE: u32 = 12;
    let driver = Driver::get()?;
    let mut attributes = [MEMORY_TYPE, IS_MANAGED, DEVICE_ORDINAL, RANGE_START, RANGE_SIZE];
    let (mut memory_type, mut is_managed, mut ordinal, mut start, mut size) =
        (0u32, 0u32, 0i32, 0usize, 0usize);
    let mut outputs: [*mut c_void; 5] = [
        (&raw mut memory_type).cast(),
        (&raw mut is_managed).cast(),
        (&raw mut ordinal).cast(),
        (&raw mut start).cast(),
        (&raw mut size).cast(),
    ];
    // SAFETY: each output has the size of its attribute. Any address may be asked about.
    unsafe {
        call!(
            driver,
            cuPointerGetAttributes(
                5,
                attributes.as_mut_ptr(),
                outputs.as_mut_ptr(),
                address as u64
            )
        )
    }?;
    let device = match memory_type {
        _ if is_managed != 0 => Device::new(DeviceKind::CudaManaged, ordinal.max(0) as u16),
        1 => Device::PINNED,
        2 => Device::cuda(ordinal as u16),
        _ => Device::CPU,
    };
    Ok(Residence { device, end: start.saturating_add(size) })
}
