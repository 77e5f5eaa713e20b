//! State that a forked child must not inherit.

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

/// A static that starts afresh in each process.
///
/// A child has its parent's memory but not its threads, so inherited thread pools never answer and
/// inherited locks may never open. The parent's value is leaked, as dropping it could block too.
pub(crate) struct ProcessLocal<T> {
    current: AtomicPtr<(u32, T)>,
    value: PhantomData<T>,
}

impl<T: Default + Sync> ProcessLocal<T> {
    pub(crate) const fn new() -> Self {
        Self { current: AtomicPtr::new(ptr::null_mut()), value: PhantomData }
    }

    pub(crate) fn get(&'static self) -> &'static T {
        let process = std::process::id();
        loop {
            let seen = self.current.load(Ordering::Acquire);
            // SAFETY: only leaked boxes are stored, and none is freed once stored.
            let current = unsafe { seen.as_ref() };
            if let Some((_, value)) = current.filter(|(owner, _)| *owner == process) {
                return value;
            }
            let fresh = Box::into_raw(Box::new((process, T::default())));
            if self
                .current
                .compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire)
                .is_err()
            {
                // SAFETY: another thread was first, so nobody has seen this box.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
