//! The stream that our C exchange API calls its current one.
//!
//! dlbridge has none of its own, and the question names no tensor. So the answer is the current stream
//! of the framework whose tensor this thread has last taken or given out.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use crate::cuda::{Lender, Stream, host};
use crate::{Device, Result, Tensor};

/// Whose stream a consumer works on.
#[derive(Clone)]
enum User {
    Legacy,
    Lender(Weak<dyn Lender>, Device),
}

thread_local! {
    /// A consumer asks once, after its first tensor, and uses that stream for the others as well.
    static ANSWERED: RefCell<Option<User>> = const { RefCell::new(None) };
}

/// Speaks for one array's lender without keeping the array, which may itself hold the tensor.
struct WhileAlive(Weak<dyn Lender>);

impl Lender for WhileAlive {
    fn stream(&self, device: Device) -> Result<Option<Stream>> {
        self.0.upgrade().map_or(Ok(Some(Stream::LEGACY)), |lender| lender.stream(device))
    }

    fn framework(&self) -> Option<usize> {
        None
    }
}

impl User {
    fn latest(device: Device) -> Result<(Self, Stream)> {
        if let Some((lender, met_on)) =
            host::latest_lender().filter(|(_, met_on)| *met_on == device.for_copies())
            && let Some(stream) = lender.stream(device)?
        {
            return Ok((Self::Lender(Arc::downgrade(&lender), met_on), stream));
        }
        Ok((Self::Legacy, Stream::LEGACY))
    }

    /// `None` if it is gone, or works on another device.
    fn stream(&self, device: Device) -> Result<Option<Stream>> {
        match self {
            Self::Legacy => Ok(Some(Stream::LEGACY)),
            Self::Lender(lender, met_on) => {
                let lender = lender.upgrade().filter(|_| *met_on == device.for_copies());
                lender.map_or(Ok(None), |lender| lender.stream(device))
            }
        }
    }

    /// Later work on `tensor` is ordered with this user.
    fn claim(&self, tensor: &Tensor) {
        let pending = tensor.block.pending();
        let Self::Lender(weak, _) = self else { return pending.add_legacy_user() };
        match weak.upgrade() {
            Some(lender) if lender.framework().is_some() => pending.add_lender(&lender),
            _ => pending.add_lender(&(Arc::new(WhileAlive(weak.clone())) as _)),
        }
    }
}

/// What the table's `current_work_stream` answers.
pub(super) fn answer(device: Device) -> Result<Stream> {
    let (user, stream) = User::latest(device)?;
    let _ = ANSWERED.try_with(|answered| answered.replace(Some(user)));
    Ok(stream)
}

/// Notes that a consumer works with `tensor` on our current stream, and returns that.
pub(super) fn join(tensor: &Tensor) -> Result<Stream> {
    if let Some(lender) = tensor.block.pending().lenders().first() {
        host::follow(lender, tensor.device());
    }
    let (user, stream) = User::latest(tensor.device())?;
    user.claim(tensor);
    Ok(stream)
}

/// Readies `tensor` for a consumer that has asked for our current stream, or is about to.
pub(super) fn order_export(tensor: &Tensor) -> Result<()> {
    let stream = join(tensor)?;
    tensor.order_before(stream)?;
    if let Ok(Some(user)) = ANSWERED.try_with(|answered| answered.borrow().clone())
        && let Some(earlier) = user.stream(tensor.device())?.filter(|&earlier| earlier != stream)
    {
        tensor.order_before(earlier)?;
        user.claim(tensor);
    }
    Ok(())
}
