//! The stream that our C exchange API calls its current one.
//!
//! dlbridge has none of its own, and the question names no tensor. So the answer is the current stream
//! of the framework whose tensor this thread has last taken or given out, for as long as that lives.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use crate::cuda::{Lender, Stream};
use crate::{Device, Result, Tensor};

type Remembered = Option<(Weak<dyn Lender>, Device)>;

thread_local! {
    static LATEST: RefCell<Remembered> = const { RefCell::new(None) };
    /// A consumer asks once, after its first tensor, and uses that stream for the others as well.
    static ANSWERED: RefCell<Option<Remembered>> = const { RefCell::new(None) };
}

/// The lender and its stream, if it is still there and was met on `device`.
fn ask(remembered: &Remembered, device: Device) -> Result<Option<(Arc<dyn Lender>, Stream)>> {
    let met = remembered.as_ref().filter(|(_, met_on)| *met_on == device.for_copies());
    let Some(lender) = met.and_then(|(lender, _)| lender.upgrade()) else { return Ok(None) };
    Ok(lender.stream(device)?.map(|stream| (lender, stream)))
}

fn latest() -> Remembered {
    LATEST.try_with(|latest| latest.borrow().clone()).ok().flatten()
}

/// Notes that this thread deals with `lender` on `device`.
pub(super) fn follow(lender: &Arc<dyn Lender>, device: Device) {
    let _ = LATEST
        .try_with(|latest| latest.replace(Some((Arc::downgrade(lender), device.for_copies()))));
}

/// What the table's `current_work_stream` answers.
pub(super) fn answer(device: Device) -> Result<Stream> {
    let latest = latest();
    let stream = ask(&latest, device)?.map(|(_, stream)| stream);
    let _ = ANSWERED.try_with(|answered| answered.replace(Some(stream.and(latest))));
    Ok(stream.unwrap_or(Stream::LEGACY))
}

/// Notes that a consumer works with `tensor` on our current stream, and returns that.
pub(super) fn join(tensor: &Tensor) -> Result<Stream> {
    let (pending, device) = (tensor.block.pending(), tensor.device());
    if let Some(lender) = pending.lenders().first() {
        follow(lender, device);
    }
    let Some((lender, stream)) = ask(&latest(), device)? else {
        pending.add_legacy_user();
        return Ok(Stream::LEGACY);
    };
    pending.add_lender(&lender);
    Ok(stream)
}

/// Readies `tensor` for a consumer that has asked for our current stream, or is about to.
pub(super) fn order_export(tensor: &Tensor) -> Result<()> {
    let answered = ANSWERED.try_with(|answered| answered.borrow().clone()).ok().flatten();
    let earlier = match answered {
        None => None,
        Some(None) => Some(Stream::LEGACY),
        Some(remembered) => ask(&remembered, tensor.device())?.map(|(_, stream)| stream),
    };
    let stream = join(tensor)?;
    tensor.order_before(stream)?;
    earlier
        .filter(|&earlier| earlier != stream)
        .map_or(Ok(()), |earlier| tensor.order_before(earlier))
}
