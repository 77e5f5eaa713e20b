//! The GPU arguments of the kernels that are running on this thread.
//!
//! A kernel is launched on one argument's stream, and the others may be of frameworks that work
//! elsewhere. So each argument's memory is ordered with every argument's stream, before and after.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use pyo3::prelude::*;

use super::frameworks::Origin;
use super::frameworks::lender::Teller;
use super::object::PyTensor;
use super::owner;
use crate::cuda::{Lender, Stream};
use crate::{Device, Result, Tensor};

/// Whom a kernel's argument came from.
#[derive(Clone)]
pub(super) struct Caller {
    /// `None` for a tensor of ours that no framework uses.
    pub lender: Option<Arc<dyn Lender>>,
    device: Device,
}

impl Caller {
    /// The framework of `object`, as a user of `device`. `None` if no stream is needed there.
    #[inline]
    pub(super) fn of(object: &Bound<'_, PyAny>, origin: &Origin, device: Device) -> Option<Self> {
        let device = device.for_copies();
        device.has_streams().then(|| {
            let lender = match object.cast_exact::<PyTensor>() {
                Ok(ours) => ours.get().tensor().block.pending().lenders().into_iter().next(),
                Err(_) => Some(Teller::of(object, origin, device).into_lender()),
            };
            Self { lender, device }
        })
    }

    /// The stream on which it works now. One that cannot tell was ordered with the legacy stream when
    /// its tensor was taken.
    pub(super) fn stream(&self) -> Result<Stream> {
        let told = self.lender.as_ref().map(|lender| lender.stream(self.device)).transpose()?;
        Ok(told.flatten().unwrap_or(Stream::LEGACY))
    }
}

struct Member {
    tensor: Tensor,
    caller: Caller,
    /// Only compared. A handle can outlast its call, and so the stream.
    first_stream: Stream,
}

thread_local!(static MEMBERS: RefCell<Vec<Weak<Member>>> = const { RefCell::new(Vec::new()) });

impl Member {
    fn others_elsewhere(&self) -> Vec<Arc<Self>> {
        let live = MEMBERS.try_with(|members| {
            members.borrow_mut().retain(|member| member.strong_count() > 0);
            members.borrow().iter().filter_map(Weak::upgrade).collect()
        });
        let mut others: Vec<Arc<Self>> = live.unwrap_or_default();
        others.retain(|other| {
            other.first_stream != self.first_stream && other.caller.device == self.caller.device
        });
        others
    }
}

/// Notes that a kernel on `stream` uses `tensor`, and makes the frameworks that share it wait for that.
pub(super) fn note_kernel(tensor: &Tensor, stream: Stream, has_written: bool) -> Result<()> {
    let (pending, device) = (tensor.block.pending(), tensor.device());
    let lenders = pending.lenders();
    if let Some(first) = lenders.first()
        && first.note_kernel(stream, has_written)?
    {
        return tensor.arrived_on(stream);
    }
    tensor.record_stream(stream)?;
    for lender in lenders {
        match lender.stream(device)? {
            Some(theirs) => pending.order_before(device, theirs)?,
            // Nothing else can keep a framework whose stream is unknown from reading too early.
            None if has_written => {
                let wait = || tensor.wait_for_pending();
                owner::if_python_thread(|py| py.detach(wait)).unwrap_or_else(wait)?;
            }
            None => {}
        }
    }
    Ok(())
}

/// An argument's part in a call. Dropping it says that the kernel has been launched.
pub(super) struct Membership {
    member: Arc<Member>,
    is_output: bool,
}

impl Membership {
    /// Also returns the caller's stream, which waits for this tensor and for the other arguments.
    #[cold]
    pub(super) fn new(tensor: &Tensor, caller: Caller, is_output: bool) -> Result<(Self, Stream)> {
        let stream = caller.stream()?;
        tensor.order_before(stream)?;
        let member = Arc::new(Member { tensor: tensor.clone(), caller, first_stream: stream });
        for other in member.others_elsewhere() {
            other.tensor.order_before(stream)?;
            tensor.order_before(other.caller.stream()?)?;
        }
        let _ = MEMBERS.try_with(|members| members.borrow_mut().push(Arc::downgrade(&member)));
        Ok((Self { member, is_output }, stream))
    }

    pub(super) fn caller(&self) -> &Caller {
        &self.member.caller
    }

    fn end(&self) -> Result<()> {
        let Member { tensor, caller, .. } = &*self.member;
        let stream = caller.stream()?;
        for other in self.member.others_elsewhere() {
            note_kernel(&other.tensor, stream, false)?;
            note_kernel(tensor, other.caller.stream()?, false)?;
        }
        // The kernel may have had dlbridge copy on other streams.
        tensor.block.pending().order_before(tensor.device(), stream)?;
        note_kernel(tensor, stream, self.is_output)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // The driver reports the same failure to the caller's next use of the stream.
        let _ = self.end();
    }
}
