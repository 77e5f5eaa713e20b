//! The memory that kernels are using, so that no write goes to what one of them reads.
//!
//! All copies of the crate keep one table, through the functions of the first that needed it. So the
//! signatures in [`Registry`] can never change.

use std::borrow::Borrow;
use std::num::{NonZeroU32, NonZeroU64};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::siblings;
use super::values::errors::NOT_IN_PLACE;
use crate::Tensor;
use crate::ffi::{DLTensor, DlpackFlags};
use crate::tensor::meeting;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub(super) enum Access {
    /// A kernel's `In`.
    Input = 1,
    /// A kernel's `Out`.
    Output = 2,
    /// A write by a method of the Python class. As in NumPy, two of these are free to race.
    Assignment = 3,
}

#[derive(Clone, Copy)]
struct Claim {
    /// From the lowest byte to just past the highest.
    start: usize,
    end: usize,
    tensor: *const DLTensor,
    flags: DlpackFlags,
    access: Access,
}

// SAFETY: a claim's tensor is immutable.
unsafe impl Send for Claim {}

/// The number of the table in the high half, and in the low half twice the claim's position, plus 1 if
/// it writes.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Ticket(NonZeroU64);

#[repr(C, u64)]
enum Answer {
    Granted(Ticket),
    InTheWay(Access),
}

#[repr(C)]
struct Registry {
    /// Takes the fields of a [`Claim`], whose tensor must last until a ticket has been released.
    acquire: unsafe extern "C" fn(usize, usize, *const DLTensor, DlpackFlags, Access) -> Answer,
    release: unsafe extern "C" fn(Ticket),
}

impl Claim {
    /// Of memory that is mapped twice, this sees what the registry's own copy of the crate mapped.
    #[inline]
    fn clashes_with(&self, other: Self) -> bool {
        let may_race = self.access == Access::Assignment && other.access == Access::Assignment;
        meeting(self.start..self.end, &(other.start..other.end)).is_some()
            && !may_race
            && self.shares_a_byte(other)
    }

    #[cold]
    fn shares_a_byte(self, other: Self) -> bool {
        // SAFETY: a tensor lasts as long as its claim, and no elements are touched.
        let tensor = |claim: Self| unsafe { Tensor::from_unowned(&*claim.tensor, claim.flags) };
        match [self, other].map(tensor) {
            [Ok(ours), Ok(theirs)] => ours.overlaps(&theirs),
            _ => true,
        }
    }
}

/// Claims that keep their positions.
#[derive(Default)]
struct Claims {
    places: Vec<Option<Claim>>,
    vacant: Vec<usize>,
}

impl Claims {
    #[inline]
    fn insert(&mut self, claim: Claim) -> usize {
        let Some(place) = self.vacant.pop() else {
            self.places.push(Some(claim));
            return self.places.len() - 1;
        };
        self.places[place] = Some(claim);
        place
    }

    #[inline]
    fn remove(&mut self, place: usize) {
        // Starting afresh keeps one call with many tensors from slowing all later ones.
        if self.vacant.len() + 1 == self.places.len() {
            self.places.clear();
            self.vacant.clear();
        } else {
            self.places[place] = None;
            self.vacant.push(place);
        }
    }

    #[inline]
    fn clash_with(&self, claim: Claim) -> Option<Access> {
        Some(self.places.iter().flatten().find(|held| held.clashes_with(claim))?.access)
    }
}

struct Table {
    /// One more in each forked child, so that it ignores its parent's tickets.
    number: NonZeroU32,
    /// The claims that read, and those that write.
    claims: Mutex<[Claims; 2]>,
}

static TABLE: AtomicPtr<Table> = AtomicPtr::new(ptr::null_mut());

#[inline]
fn table() -> Option<&'static Table> {
    // SAFETY: only leaked tables are stored.
    unsafe { TABLE.load(Ordering::Acquire).as_ref() }
}

/// Starts an empty table. So does a forked child, which lacks the threads that held claims or the lock.
#[pyfunction]
fn start_table() {
    let number = table().map_or(NonZeroU32::MIN, |old| old.number.saturating_add(1));
    TABLE.store(Box::leak(Box::new(Table { number, claims: Mutex::default() })), Ordering::Release);
}

unsafe extern "C" fn acquire(
    start: usize,
    end: usize,
    tensor: *const DLTensor,
    flags: DlpackFlags,
    access: Access,
) -> Answer {
    let table = table().expect("one is started before this function is published");
    let mut claims = table.claims.lock().unwrap_or_else(PoisonError::into_inner);
    let (claim, writes) = (Claim { start, end, tensor, flags, access }, access != Access::Input);
    let rivals = if writes { &claims[..] } else { &claims[1..] };
    if let Some(rival) = rivals.iter().find_map(|rivals| rivals.clash_with(claim)) {
        return Answer::InTheWay(rival);
    }
    let place = 2 * claims[usize::from(writes)].insert(claim) as u64 + u64::from(writes);
    let first =
        NonZeroU64::from(table.number).saturating_mul(const { NonZeroU64::new(1 << 32).unwrap() });
    Answer::Granted(Ticket(first | place))
}

unsafe extern "C" fn release(Ticket(ticket): Ticket) {
    let (number, place) = ((ticket.get() >> 32) as u32, ticket.get() as u32 as usize);
    if let Some(table) = table().filter(|table| table.number.get() == number) {
        table.claims.lock().unwrap_or_else(PoisonError::into_inner)[place % 2].remove(place / 2);
    }
}

#[inline]
fn registry(py: Python<'_>) -> PyResult<&'static Registry> {
    static OURS: Registry = Registry { acquire, release };
    static AGREED: PyOnceLock<&Registry> = PyOnceLock::new();
    let propose = || {
        start_table();
        #[cfg(unix)]
        {
            let hook = [("after_in_child", wrap_pyfunction!(start_table, py)?)];
            let hook = pyo3::types::IntoPyDict::into_py_dict(hook, py)?;
            py.import("os")?.call_method("register_at_fork", (), Some(&hook))?;
        }
        Ok(&OURS)
    };
    // SAFETY: the name is this type's.
    AGREED
        .get_or_try_init(py, || unsafe {
            siblings::agree_on_table(py, c"dlbridge.leases", propose)
        })
        .copied()
}

/// A tensor whose memory is claimed until this is dropped, on any thread.
pub(super) struct Leased<T: Borrow<Tensor> = Tensor> {
    tensor: T,
    /// An empty tensor needs none.
    ticket: Option<(&'static Registry, Ticket)>,
}

impl<T: Borrow<Tensor>> Leased<T> {
    #[inline(always)]
    pub(super) fn new(py: Python<'_>, held: T, access: Access) -> PyResult<Self> {
        let tensor = held.borrow();
        let Some(bytes) = tensor.span_in_bytes() else {
            return Ok(Self { tensor: held, ticket: None });
        };
        let (registry, flags) = (registry(py)?, tensor.flags());
        // SAFETY: the result holds the tensor's header until it has released the ticket.
        match unsafe {
            (registry.acquire)(bytes.start, bytes.end, tensor.as_dl_tensor(), flags, access)
        } {
            Answer::Granted(ticket) => Ok(Self { tensor: held, ticket: Some((registry, ticket)) }),
            Answer::InTheWay(rival) => Err(in_use(access, rival)),
        }
    }

    #[inline(always)]
    pub(super) fn tensor(&self) -> &Tensor {
        self.tensor.borrow()
    }
}

impl<T: Borrow<Tensor>> Drop for Leased<T> {
    #[inline]
    fn drop(&mut self) {
        if let Some((registry, ticket)) = self.ticket {
            // SAFETY: the ticket is this registry's, and is released once.
            unsafe { (registry.release)(ticket) }
        }
    }
}

#[cold]
fn in_use(access: Access, rival: Access) -> PyErr {
    let rival = match rival {
        Access::Input => "an input that a kernel is reading",
        Access::Output => "an output that a kernel is writing",
        Access::Assignment => "a tensor that another thread is writing",
    };
    let remedy = match access {
        Access::Assignment => "write it once the kernel has returned",
        _ => "pass memory of its own, such as a copy",
    };
    NOT_IN_PLACE.raise(format!("the memory overlaps {rival}; {remedy}"))
}
