//! Device and pinned memory, pooled.
//!
//! A dropped block waits in its pool along with the events of its last work. Work on the same stream
//! can have it at once, and any other once those are done.
//!
//! That is not enough for a block that was exported, as its consumer may still have kernels queued on
//! streams that we know nothing of. Such a block is *quarantined* until a wait for the whole context,
//! which is put off until it frees enough to be worth it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use super::backlog::{Backlog, Line, Waiting};
use super::{MemoryKind, QUARANTINED_BLOCKS, deferred_release};
use crate::cuda::driver::{Context, Driver, Event};
use crate::cuda::{Queue, interpreter, lock};
use crate::error::during;
use crate::{ErrorKind, Result};

/// How much dropped memory a pool keeps, and as much again in quarantine.
const KEPT_BYTES: usize = 1 << 30;
/// A *raise* lets a pool keep this much, or two blocks, for a loop that asks again for what was freed.
const MOST_KEPT_BYTES: usize = 4 << 30;
/// A raise ends once the pool has given out nothing for this long.
const RAISE_IDLE_TIME: Duration = Duration::from_secs(2);

const KEPT_STAGING_BYTES: usize = 64 << 20;
/// Each stream has its own share of staging memory, so a busy one cannot make an idle one wait.
const STAGING_BYTES_PER_STREAM: usize = 16 << 20;
const MOST_STAGING_BYTES: usize = 256 << 20;

/// The least that the driver aligns to.
const ALIGNMENT: usize = 256;

/// An address and a size.
type Block = Waiting<usize>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pool {
    Tensors(MemoryKind),
    /// The pinned buffers through which ordinary host memory reaches a GPU.
    Staging,
}

struct Stock {
    /// The blocks that can be reused, classed by their size.
    dropped: Backlog<usize>,
    quarantined: Vec<Block>,
    quarantined_bytes: usize,
    /// How many blocks of each size were freed for lack of room.
    freed: BTreeMap<usize, usize>,
    /// The bytes that are kept without a raise.
    usual: usize,
    /// The bytes that are kept beyond those.
    raise: usize,
    last_use: Instant,
}

static STOCKS: Mutex<BTreeMap<Pool, Stock>> = Mutex::new(BTreeMap::new());

impl Stock {
    fn new(pool: Pool) -> Self {
        Self {
            usual: if pool == Pool::Staging { KEPT_STAGING_BYTES } else { KEPT_BYTES },
            dropped: Backlog::new(),
            quarantined: Vec::new(),
            quarantined_bytes: 0,
            freed: BTreeMap::new(),
            raise: 0,
            last_use: Instant::now(),
        }
    }

    fn allowance(&self) -> usize {
        self.usual + self.raise
    }

    fn is_overfull(&self) -> bool {
        self.dropped.bytes() > self.allowance()
    }

    /// Freeing pinned memory can wait for the whole device, so it is left until the uploads are over.
    /// Says whether that has begun a raise.
    fn raise_for_staging(&mut self) -> bool {
        let begins = self.raise == 0 && self.is_overfull();
        if begins {
            self.raise = MOST_STAGING_BYTES - KEPT_STAGING_BYTES;
        }
        begins
    }

    fn quarantine(&mut self, block: Block) {
        self.quarantined_bytes += block.bytes;
        self.quarantined.push(block);
    }

    /// Notes that a new block is needed, and says whether that has begun a raise.
    fn raise_for_new_block(&mut self, size: usize) -> bool {
        let Some(count @ 1..) = self.freed.get_mut(&size) else { return false };
        *count -= 1;
        let (before, most) = (self.raise, MOST_KEPT_BYTES.max(size.saturating_mul(2)) - KEPT_BYTES);
        self.raise = (before + size).min(most).max(before);
        before == 0
    }

    fn end_raise(&mut self) {
        self.raise = 0;
        self.freed.clear();
    }
}

impl Pool {
    pub(crate) fn memory_kind(self) -> MemoryKind {
        match self {
            Self::Tensors(kind) => kind,
            Self::Staging => MemoryKind::Pinned,
        }
    }

    /// `action` must not wait for the GPU, which would keep other threads waiting for the lock.
    fn stock<T>(self, action: impl FnOnce(&mut Stock) -> T) -> T {
        action(lock(&STOCKS).entry(self).or_insert_with(|| Stock::new(self)))
    }

    fn put(self, block: Block) {
        self.stock(|stock| stock.dropped.push(block.bytes, block));
    }

    /// `block` once its work is done. If that cannot be told, it goes back.
    fn wait_for(self, mut block: Block) -> Result<Block> {
        match block.synchronize() {
            Ok(()) => Ok(block),
            Err(error) => {
                self.put(block);
                Err(error)
            }
        }
    }

    /// Frees the blocks that `surplus` picks.
    fn free_each(self, surplus: impl Fn(&mut Stock) -> Option<Block>) -> Result<()> {
        while let Some(block) = self.stock(&surplus) {
            let block = self.wait_for(block)?;
            // SAFETY: the block is this kind's, nobody has it, and its work is done.
            unsafe { self.memory_kind().free(block.value) }.inspect_err(|_| self.put(block))?;
        }
        Ok(())
    }

    /// Frees what there is no room for. It waits only if that is still in use.
    fn trim(self) -> Result<()> {
        self.free_each(|stock| {
            let dropped = stock.is_overfull().then_some(&mut stock.dropped)?;
            let block =
                dropped.take_finished(|_| true).or_else(|| dropped.take_oldest(|_| true))?;
            if self != Self::Staging {
                *stock.freed.entry(block.bytes).or_default() += 1;
            }
            Some(block)
        })
    }

    /// Ends the raise once the loop that needed it has ended, which no later call may tell us.
    fn watch_raise(self) {
        let is_over = move |stock: &mut Stock| {
            if stock.last_use.elapsed() >= RAISE_IDLE_TIME {
                stock.end_raise();
            }
            stock.raise == 0
        };
        let watch = move || {
            while !self.stock(is_over) {
                thread::sleep(RAISE_IDLE_TIME / 4);
            }
            self.trim()
        };
        if thread::Builder::new().name("dlbridge-trim".into()).spawn(watch).is_err() {
            self.stock(Stock::end_raise);
        }
    }

    /// Waits until nobody can be using the quarantined blocks, so that they can be reused.
    fn end_quarantine(self) -> Result<()> {
        let blocks = self.stock(|stock| {
            stock.quarantined_bytes = 0;
            mem::take(&mut stock.quarantined)
        });
        let waited = if blocks.is_empty() { Ok(()) } else { self.memory_kind().synchronize() };
        for block in blocks {
            if waited.is_ok() {
                self.put(block);
            } else {
                self.stock(|stock| stock.quarantine(block));
            }
        }
        waited
    }

    /// A dropped block that `queue`, or else anyone, can use without waiting for another stream.
    fn take_ready(self, size: usize, queue: Option<Queue>) -> Option<Block> {
        let own = Line { class: size, stream: queue.map(Queue::name) };
        let is_stream_ordered = matches!(self.memory_kind(), MemoryKind::Device(_))
            && queue.is_some_and(|queue| !queue.is_capturing());
        self.stock(|stock| {
            stock.last_use = Instant::now();
            let dropped = &mut stock.dropped;
            let first = dropped.take_first_if(own, |block| {
                let is_ours = |event: &Arc<Event>| Some(event.stream_name()) == own.stream;
                is_stream_ordered && block.events.iter().all(is_ours) || block.is_done()
            });
            first.or_else(|| dropped.take_finished(|line| line.class == size && line != own))
        })
    }

    /// A block that is still in use, if there is no room for another.
    fn take_busy(self, size: usize, queue: Option<Queue>) -> Result<Option<Block>> {
        let is_own = |line: Line| line.stream == queue.map(Queue::name);
        let oldest = |stock: &mut Stock| match self {
            Self::Tensors(_) if stock.dropped.bytes() + size <= stock.allowance() => None,
            Self::Tensors(_) => stock.dropped.take_oldest(|line| line.class == size),
            Self::Staging => {
                let own = stock.dropped.lines().filter(|&line| is_own(line));
                let used: usize = own.map(|line| line.class * stock.dropped.count_in(line)).sum();
                (used + size > STAGING_BYTES_PER_STREAM)
                    .then(|| stock.dropped.take_oldest(is_own))?
            }
        };
        while let Some(block) = self.stock(oldest) {
            // A queue can do the waiting, unless it is the host that will write.
            let is_for_queue = queue.is_some() && self.memory_kind() != MemoryKind::Pinned;
            let block = if is_for_queue { block } else { self.wait_for(block)? };
            if block.bytes == size {
                return Ok(Some(block));
            }
            self.put(block);
        }
        Ok(None)
    }

    fn obtain(self, size: usize, queue: Option<Queue>) -> Result<Option<Block>> {
        let is_full = |stock: &mut Stock| {
            stock.quarantined_bytes >= stock.allowance()
                || stock.quarantined.len() >= QUARANTINED_BLOCKS
        };
        let mut block = self.take_ready(size, queue);
        if block.is_none() && self.stock(is_full) && self.memory_kind().may_synchronize()? {
            self.end_quarantine()?;
            block = self.take_ready(size, queue);
            self.trim()
                .inspect_err(|_| block.take().into_iter().for_each(|block| self.put(block)))?;
        }
        if let Some(block) = block.map_or_else(|| self.take_busy(size, queue), |b| Ok(Some(b)))? {
            return Ok(Some(block));
        }
        if self.stock(|stock| stock.raise_for_new_block(size)) {
            self.watch_raise();
        }
        let mut address = self.memory_kind().request(size)?;
        if address.is_none() {
            empty_pools(MemoryKind::Pinned.may_synchronize()?)?;
            address = self.memory_kind().request(size)?;
        }
        Ok(address.map(|value| Block { value, bytes: size, events: Vec::new() }))
    }
}

fn pools() -> Vec<Pool> {
    lock(&STOCKS).keys().copied().collect()
}

/// Ends a quarantine that has grown large with no allocation to end it, unless a capture is known.
pub(crate) fn end_large_quarantines() -> Result<()> {
    let is_large = |stock: &Stock| stock.quarantined_bytes > 2 * stock.allowance();
    let large = lock(&STOCKS).iter().find(|(_, stock)| is_large(stock)).map(|(&pool, _)| pool);
    match large {
        Some(pool) if pool.memory_kind().may_synchronize()? => {
            interpreter::unlocked(move || pool.end_quarantine().and_then(|()| pool.trim()))
        }
        _ => Ok(()),
    }
}

fn empty_pools(ends_quarantines: bool) -> Result<()> {
    interpreter::run_foreign(|| deferred_release::release_all(ends_quarantines))?;
    for pool in pools() {
        if ends_quarantines {
            pool.end_quarantine()?;
        }
        pool.free_each(|stock| stock.dropped.take_oldest(|_| true))?;
        pool.stock(Stock::end_raise);
    }
    Ok(())
}

/// Waits for the GPU, then gives the driver back the device and pinned memory in dlbridge's pools,
/// and releases producers' tensors that were waiting for the GPU. It also unmaps the host memory that is
/// kept for large tensors.
///
/// It never starts CUDA.
///
/// ```no_run
/// # use dlbridge::{DType, Device, Tensor};
/// drop(Tensor::zeros_on(&[1 << 30], DType::U8, Device::cuda(0))?); // Back in the pool.
/// dlbridge::cuda::release_cached_memory()?; // Free for other libraries.
/// # Ok::<(), dlbridge::Error>(())
/// ```
///
/// # Errors
/// If a call to the driver fails.
pub fn release_cached_memory() -> Result<()> {
    #[cfg(target_os = "linux")]
    crate::storage::release_spare_pages();
    during("release_cached_memory", || {
        if Driver::running().is_none() {
            return Ok(());
        }
        empty_pools(true)?;
        Context::all()?.iter().for_each(|context| lock(&context.spare_events).clear());
        Ok(())
    })
}

/// A block that goes back to its pool when dropped. That is safe during a graph capture.
pub(crate) struct Allocation {
    pool: Pool,
    address: usize,
    size: usize,
    /// The work that may still be using it.
    pub(crate) events: Vec<Arc<Event>>,
    pub(crate) was_exported: bool,
}

impl Allocation {
    /// Returns the owner and the address, which is NULL if there are no bytes.
    ///
    /// `queue` is the one that will use it first, if that is known. Only then can it come with events.
    pub(crate) fn new(
        pool: Pool,
        bytes: usize,
        alignment: usize,
        queue: Option<Queue>,
    ) -> Result<(Self, *mut u8)> {
        if queue.is_none() {
            pool.memory_kind().context()?;
        }
        let mut allocation =
            Self { pool, address: 0, size: 0, events: Vec::new(), was_exported: false };
        if bytes == 0 {
            return Ok((allocation, ptr::null_mut()));
        }
        let padded = bytes + alignment.saturating_sub(ALIGNMENT);
        let size = match pool {
            // Eight sizes to each doubling, so that similar requests share blocks and waste little.
            Pool::Tensors(_) => {
                padded.checked_next_multiple_of(((1 << padded.ilog2()) / 8).max(2 * ALIGNMENT))
            }
            // Few sizes, so that there is room to keep them all. Pinning is slow.
            Pool::Staging => padded.max(64 << 10).checked_next_power_of_two(),
        };
        let block = size.map(|size| pool.obtain(size, queue)).transpose()?.flatten();
        let block =
            block.ok_or(ErrorKind::OutOfMemory { bytes, device: pool.memory_kind().device() })?;
        (allocation.address, allocation.size) = (block.value, block.bytes);
        allocation.events = block.events;
        Ok((allocation, ptr::with_exposed_provenance_mut(block.value.next_multiple_of(alignment))))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // A forked child leaks, as the memory and perhaps the lock are its parent's.
        if self.size == 0 || Driver::running().is_none() {
            return;
        }
        let mut block = Block { value: self.address, bytes: self.size, events: Vec::new() };
        if self.was_exported {
            return self.pool.stock(|stock| stock.quarantine(block));
        }
        block.events = mem::take(&mut self.events);
        self.pool.put(block);
        let pool = self.pool;
        if pool == Pool::Staging && pool.stock(Stock::raise_for_staging) {
            pool.watch_raise();
        }
        if pool.stock(|stock| stock.is_overfull()) {
            // The next call that needs the driver reports its failure.
            let _ = interpreter::unlocked(move || pool.trim());
        }
    }
}
