//! Putting work on a stream, in order with what its memory has pending.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Arc;

use super::context::{Context, Current};
use super::driver::call;
use super::event::Event;
use super::kernels::{self, Arguments};
use super::stream::Capture;
use super::{Pending, Space, Stream};
use crate::{Error, Result};

/// A device, and the stream on which we work there.
#[derive(Clone, Copy)]
pub(crate) struct Queue {
    context: &'static Context,
    stream: Stream,
}

fn during_capture(problem: &str) -> Error {
    Error::not_exchangeable(format!(
        "{problem}, and a graph cannot own dlbridge's memory or events; copy outside the capture, or with the framework"
    ))
}

impl Pending {
    /// Refuses a copy of memory that was handed over during a capture. We cannot ask whether that
    /// capture has ended, but a caller who chooses a stream knows.
    pub(crate) fn require_uncaptured(&self) -> Result<()> {
        if Stream::chosen().is_none() && self.snapshot().iter().any(|work| work.event.is_captured())
        {
            return Err(during_capture(
                "the tensor came from a CUDA graph capture, so name the stream that replays it",
            ));
        }
        Ok(())
    }
}

impl Queue {
    /// The queues of the devices that one copy involves. The chosen stream serves its own device,
    /// and any other uses its legacy stream.
    pub(crate) fn for_devices<const N: usize>(ordinals: [u32; N]) -> Result<[Self; N]> {
        let chosen = Stream::chosen().unwrap_or(Stream::LEGACY);
        let mut queues = [Self { context: Context::of(ordinals[0])?, stream: chosen }; N];
        let home = chosen.context()?.map(|context| context.ordinal);
        if let Some(home) = home.filter(|home| Stream::is_named() && !ordinals.contains(home)) {
            return Err(Error::invalid(format!(
                "the stream is on cuda:{home}, but the copy is on cuda:{}; pass a stream of that device",
                ordinals[0]
            )));
        }
        for (queue, ordinal) in queues.iter_mut().zip(ordinals) {
            let stream =
                if home.is_none_or(|home| home == ordinal) { chosen } else { Stream::LEGACY };
            *queue = Self { context: Context::of(ordinal)?, stream };
            if stream.capture(&queue.context.enter()?)? != Capture::None {
                return Err(during_capture("a CUDA graph capture is under way"));
            }
        }
        Ok(queues)
    }

    /// The queue of one device, for a step of a copy whose stream may belong to another.
    pub(crate) fn for_step_on(ordinal: u32) -> Result<Self> {
        let home = Stream::chosen().map(Stream::context).transpose()?.flatten();
        Ok(Self::for_devices([ordinal, home.map_or(ordinal, |home| home.ordinal)])?[0])
    }

    pub(crate) fn ordinal(self) -> u32 {
        self.context.ordinal
    }

    /// Lets `enqueue` add work that uses `memories`, after what is pending on them. From then on,
    /// that work is what they have pending.
    pub(crate) fn submit(
        self,
        memories: &[&Pending],
        enqueue: impl FnOnce(&Submission) -> Result<()>,
    ) -> Result<()> {
        let submission = Submission { current: self.context.enter()?, stream: self.stream };
        let Submission { current, stream } = &submission;
        let earlier: Vec<_> = memories.iter().flat_map(|pending| pending.snapshot()).collect();
        memories.iter().try_for_each(|pending| pending.require_uncaptured())?;
        for work in &earlier {
            work.event.order_before(current, *stream, Capture::None)?;
        }
        enqueue(&submission)?;
        match Event::record(current, *stream, Capture::None).map(Arc::new) {
            Ok(event) => {
                memories.iter().for_each(|pending| pending.supersede(&earlier, Some(&event)))
            }
            // Work that cannot be tracked has to be over before its memory can go.
            // SAFETY: the stream exists.
            Err(_) => unsafe { call!(current.driver(), cuStreamSynchronize(stream.as_raw())) }?,
        }
        Ok(())
    }
}

/// The means to add work, inside [`Queue::submit`].
pub(crate) struct Submission {
    current: Current,
    stream: Stream,
}

impl Submission {
    /// # Safety
    /// Both ranges must be valid memory of their spaces, stay so until the work is done, and not
    /// overlap. At least one must be on a device.
    pub(crate) unsafe fn copy(
        &self,
        (dst, to): (*mut u8, Space),
        (src, from): (*const u8, Space),
        bytes: usize,
    ) -> Result<()> {
        let (driver, stream) = (self.current.driver(), self.stream.as_raw());
        let (dst_address, src_address) = (dst.addr() as u64, src.addr() as u64);
        // SAFETY: passed on to the caller.
        unsafe {
            match (to, from) {
                (_, Space::Pinned) => {
                    call!(driver, cuMemcpyHtoDAsync_v2(dst_address, src.cast(), bytes, stream))
                }
                (Space::Pinned, _) => {
                    call!(driver, cuMemcpyDtoHAsync_v2(dst.cast(), src_address, bytes, stream))
                }
                (Space::Device(to), Space::Device(from)) if to != from => {
                    let (to, from) = (Context::of(to)?.handle()?, Context::of(from)?.handle()?);
                    call!(
                        driver,
                        cuMemcpyPeerAsync(dst_address, to, src_address, from, bytes, stream)
                    )
                }
                _ => call!(driver, cuMemcpyDtoDAsync_v2(dst_address, src_address, bytes, stream)),
            }
        }
    }

    /// # Safety
    /// The range must be memory of this device, and stay valid until the work is done.
    pub(crate) unsafe fn zero(&self, dst: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            call!(
                self.current.driver(),
                cuMemsetD8Async(dst.addr() as u64, 0, bytes, self.stream.as_raw())
            )
        }
    }

    /// Launches the kernel `name`, which has work for `blocks` blocks.
    ///
    /// # Safety
    /// The arguments must suit the kernel, and describe memory that this device can reach until the
    /// work is done.
    pub(crate) unsafe fn launch(
        &self,
        name: &CStr,
        blocks: usize,
        arguments: &Arguments,
    ) -> Result<()> {
        let function = kernels::function(&self.current, name)?;
        // Every kernel strides over its grid.
        let blocks = blocks.min(i32::MAX as usize) as u32;
        let mut parameters = [ptr::from_ref(arguments).cast_mut().cast::<c_void>()];
        let (stream, parameters) = (self.stream.as_raw(), parameters.as_mut_ptr());
        // SAFETY: every kernel has one parameter of this type; the rest is the caller's.
        unsafe {
            call!(
                self.current.driver(),
                cuLaunchKernel(
                    function,
                    blocks,
                    1,
                    1,
                    kernels::THREADS as u32,
                    1,
                    1,
                    0,
                    stream,
                    parameters,
                    ptr::null_mut()
                )
            )
        }
    }
}
