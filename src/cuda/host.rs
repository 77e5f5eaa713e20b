//! The program around us, which in Python has frameworks and an interpreter lock.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock, Weak};

use super::context::Context;
use super::{Lender, Queue};
use crate::Device;

/// Runs its argument once, without the interpreter's lock, after any releases that waited for that.
pub(crate) type Unlock = fn(&mut (dyn FnMut() + Send));

pub(crate) static UNLOCK: OnceLock<Unlock> = OnceLock::new();

thread_local! {
    static LATEST: RefCell<Option<(Weak<dyn Lender>, Device)>> = const { RefCell::new(None) };
}

/// Notes that this thread deals with `lender` on `device`.
#[cfg(feature = "python")]
pub(crate) fn follow(lender: &Arc<dyn Lender>, device: Device) {
    let met = (Arc::downgrade(lender), device.for_copies());
    let _ = LATEST.try_with(|latest| latest.replace(Some(met)));
}

/// The lender that this thread has dealt with last, if it is still there.
pub(crate) fn latest_lender() -> Option<(Arc<dyn Lender>, Device)> {
    let (lender, device) = LATEST.try_with(|latest| latest.borrow().clone()).ok()??;
    Some((lender.upgrade()?, device))
}

/// Runs other libraries' code, which is no part of our operation and may change the thread's context.
pub(super) fn run_foreign<T>(work: impl FnOnce() -> T) -> T {
    Queue::with_current(None, || Context::set_guards_aside(work))
}

/// Runs `work`, which may wait for the GPU, so that it holds up no other thread.
pub(super) fn unlocked<T: Send>(work: impl Fn() -> T + Send) -> T {
    let Some(unlock) = UNLOCK.get() else { return work() };
    let mut result = None;
    let slot = &mut result;
    run_foreign(|| unlock(&mut move || *slot = Some(work())));
    result.expect("the hook runs its argument")
}
