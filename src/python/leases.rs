//! The memory that kernels are using, so that no write goes to what one of them reads.
//!
//! All copies of the crate keep one table, through the functions of the first that needed it. So the
//! `repr(C)` types here can never change.

use std::ffi::CStr;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, PoisonError};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyCapsule;

use super::siblings;
use super::values::errors::NOT_IN_PLACE;
use crate::Tensor;
use crate::ffi::{DLTensor, DlpackFlags};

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
#[repr(C)]
struct Claim {
    /// From the lowest byte to just past the highest.
    start: usize,
    end: usize,
    tensor: *const DLTensor,
    flags: DlpackFlags,
    access: Access,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Ticket {
    table: *const Mutex<Table>,
    /// Twice the claim's position, plus 1 if it writes.
    place: usize,
}

// SAFETY: a claim's tensor is immutable, and a table is never freed.
unsafe impl Send for Claim {}
// SAFETY: as above.
unsafe impl Send for Ticket {}
// SAFETY: as above.
unsafe impl Sync for Ticket {}

#[repr(C, u32)]
enum Answer {
    Granted(Ticket),
    InTheWay(Access),
}

#[repr(C)]
struct Registry {
    /// The claim's tensor must last until a ticket that is granted has been released.
    acquire: unsafe extern "C" fn(&Claim) -> Answer,
    release: unsafe extern "C" fn(Ticket),
}

impl Claim {
    #[inline]
    fn clashes_with(&self, other: &Self) -> bool {
        let may_race = self.access == Access::Assignment && other.access == Access::Assignment;
        self.start < other.end && other.start < self.end && !may_race && self.shares_a_byte(other)
    }

    #[cold]
    fn shares_a_byte(&self, other: &Self) -> bool {
        // SAFETY: a tensor lasts as long as its claim, and no elements are touched.
        let tensor = |claim: &Self| unsafe { Tensor::from_unowned(&*claim.tensor, claim.flags) };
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
    fn clash_with(&self, claim: &Claim) -> Option<Access> {
        Some(self.places.iter().flatten().find(|held| held.clashes_with(claim))?.access)
    }
}

/// The claims that read, and those that write.
type Table = [Claims; 2];

static TABLE: AtomicPtr<Mutex<Table>> = AtomicPtr::new(ptr::null_mut());

/// Also for a forked child, which has neither the threads that held claims nor one that held the lock.
#[pyfunction]
fn start_table() {
    TABLE.store(Box::into_raw(Box::default()), Ordering::Release);
}

unsafe extern "C" fn acquire(claim: &Claim) -> Answer {
    let current = TABLE.load(Ordering::Acquire);
    // SAFETY: a table was started before these functions were published, and none is freed.
    let mut table = unsafe { &*current }.lock().unwrap_or_else(PoisonError::into_inner);
    let writes = claim.access != Access::Input;
    let rivals = if writes { &table[..] } else { &table[1..] };
    if let Some(rival) = rivals.iter().find_map(|claims| claims.clash_with(claim)) {
        return Answer::InTheWay(rival);
    }
    let place = 2 * table[usize::from(writes)].insert(*claim) + usize::from(writes);
    Answer::Granted(Ticket { table: current, place })
}

unsafe extern "C" fn release(Ticket { table, place }: Ticket) {
    if table == TABLE.load(Ordering::Acquire) {
        // SAFETY: no table is freed.
        unsafe { &*table }.lock().unwrap_or_else(PoisonError::into_inner)[place % 2]
            .remove(place / 2);
    }
}

#[inline]
fn registry(py: Python<'_>) -> PyResult<&'static Registry> {
    const NAME: &CStr = c"dlbridge.leases";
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
        // SAFETY: the registry is static, and is only read.
        Ok(unsafe { PyCapsule::new_with_pointer(py, NonNull::from(&OURS).cast(), NAME) }?
            .into_any())
    };
    let find = || {
        let capsule =
            siblings::agree_on(intern!(py, "leases"), propose)?.cast_into::<PyCapsule>()?;
        // SAFETY: a capsule of this name holds a static registry, and Python unloads no extension.
        Ok(unsafe { capsule.pointer_checked(Some(NAME))?.cast().as_ref() })
    };
    AGREED.get_or_try_init(py, find).copied()
}

/// A tensor whose memory is claimed until this is dropped, on any thread.
pub(super) struct Leased {
    tensor: Tensor,
    /// An empty tensor needs none.
    ticket: Option<(&'static Registry, Ticket)>,
}

impl Leased {
    #[inline(always)]
    pub(super) fn new(py: Python<'_>, tensor: Tensor, access: Access) -> PyResult<Self> {
        let Some(bytes) = tensor.span_in_bytes() else { return Ok(Self { tensor, ticket: None }) };
        let flags = tensor.block.description().flags();
        let claim = Claim {
            start: bytes.start,
            end: bytes.end,
            tensor: tensor.as_dl_tensor(),
            flags,
            access,
        };
        let registry = registry(py)?;
        // SAFETY: the result holds the tensor's header until it has released the ticket.
        match unsafe { (registry.acquire)(&claim) } {
            Answer::Granted(ticket) => Ok(Self { tensor, ticket: Some((registry, ticket)) }),
            Answer::InTheWay(rival) => Err(in_use(access, rival)),
        }
    }

    #[inline(always)]
    pub(super) fn tensor(&self) -> &Tensor {
        &self.tensor
    }
}

impl Drop for Leased {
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
