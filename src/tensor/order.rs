//! Ordering a tensor's uses on a GPU. All views of one memory share what it has pending.

use super::Tensor;
use crate::cuda::{self, Pending, Queue, Stream, Visit};
use crate::error::during;
use crate::{Device, DeviceKind, Result};

/// An operation that is to run in order with the frameworks whose GPU memory it touches.
pub(crate) struct Ordered<'a>(Option<Box<Visit<'a>>>);

impl<'a> Ordered<'a> {
    /// For an operation whose result, if any, is on `device`. The frameworks are asked for their streams here.
    #[inline(always)]
    pub(crate) fn new(
        written: Option<&'a Tensor>,
        read: impl IntoIterator<Item = &'a Tensor, IntoIter: Clone>,
        device: Device,
    ) -> Result<Self> {
        Self::with_streams(written, read.into_iter().map(|tensor| (tensor, None)), device)
    }

    /// Like [`new`](Self::new), with the streams on which tensors were imported during this call.
    #[inline(always)]
    pub(crate) fn with_streams(
        written: Option<&'a Tensor>,
        read: impl Iterator<Item = (&'a Tensor, Option<Stream>)> + Clone,
        device: Device,
    ) -> Result<Self> {
        let is_on_cpu = |tensor: &Tensor| tensor.device() == Device::CPU;
        if device == Device::CPU
            && written.is_none_or(is_on_cpu)
            && read.clone().all(|(tensor, _)| is_on_cpu(tensor))
        {
            return Ok(Self(None));
        }
        Self::visiting(written, read, device)
    }

    #[inline(never)]
    fn visiting(
        written: Option<&'a Tensor>,
        read: impl Iterator<Item = (&'a Tensor, Option<Stream>)> + Clone,
        device: Device,
    ) -> Result<Self> {
        let devices = (written.map(Tensor::device).into_iter().chain([device]))
            .chain(read.clone().map(|(tensor, _)| tensor.device()));
        let of_kind = |kind| devices.clone().find(|device| device.kind() == kind);
        let gpu = of_kind(DeviceKind::Cuda).or_else(|| of_kind(DeviceKind::CudaManaged));
        let Some(mut visit) = gpu.and_then(|gpu| Visit::new(gpu.index())) else {
            return Ok(Self(None));
        };
        let all = written.map(|tensor| (tensor, None, true)).into_iter();
        for (tensor, given, is_written) in
            all.chain(read.map(|(tensor, given)| (tensor, given, false)))
        {
            if tensor.device().has_streams() {
                visit.add(tensor.block.pending(), tensor.device(), is_written, given)?;
            }
        }
        Ok(Self(Some(Box::new(visit))))
    }

    #[inline]
    pub(crate) fn run(self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        match self.0 {
            Some(visit) => visit.run(work, |()| None),
            None => work(),
        }
    }

    /// Like [`run`](Self::run). Later work on the result goes on the same framework's stream.
    #[inline]
    pub(crate) fn make(self, work: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
        match self.0 {
            Some(visit) => {
                visit.run(work, |made| Some((made.block.pending_if_any()?, made.device())))
            }
            None => work(),
        }
    }
}

impl Tensor {
    /// Says that the work now queued on `stream` uses this tensor, as after launching a kernel on it
    /// or importing it from a producer that works there.
    ///
    /// dlbridge's copies, [`order_before`](Self::order_before) and host access will wait for that
    /// work, and the memory will not be released before it is done. This does nothing for memory
    /// that CUDA does not know.
    ///
    /// ```no_run
    /// # use dlbridge::{DType, Device, Tensor, cuda::Stream};
    /// # fn launch(_: *mut u8, _: *mut std::ffi::c_void) {}
    /// let mut output = Tensor::zeros_on(&[1024], DType::F32, Device::cuda(0))?;
    /// output.order_before(Stream::PER_THREAD)?;
    /// launch(output.get_mut()?.data_ptr(), Stream::PER_THREAD.as_raw());
    /// output.record_stream(Stream::PER_THREAD)?;
    /// let values = output.to_vec::<f32>()?; // Waits for the kernel.
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    ///
    /// # Errors
    /// If a call to the driver fails.
    pub fn record_stream(&self, stream: Stream) -> Result<()> {
        during("record_stream", || self.record(stream, true))
    }

    /// Like [`record_stream`](Self::record_stream) for the producer's own work, which need not hold
    /// up its deleter.
    #[cfg(any(feature = "python", feature = "capi", feature = "cudarc-unpinned"))]
    pub(crate) fn arrived_on(&self, stream: Stream) -> Result<()> {
        self.record(stream, false)
    }

    fn record(&self, stream: Stream, delays_release: bool) -> Result<()> {
        if !self.device().has_streams() {
            return Ok(());
        }
        if delays_release {
            cuda::make_room()?;
        }
        self.block.pending().record(self.device(), stream, delays_release)?;
        stream.scope(cuda::trim_exported)
    }

    /// Makes later work on `stream` wait for this tensor's pending work, and for what its Python
    /// framework has queued by now, without blocking the host.
    ///
    /// DLPack structs carry no ordering, so call this before exporting a CUDA tensor or launching a
    /// kernel on it.
    ///
    /// ```no_run
    /// # use dlbridge::{Device, Tensor, cuda::Stream};
    /// let tensor = Tensor::from_array([1f32, 2.]).to(Device::cuda(0))?;
    /// tensor.order_before(Stream::PER_THREAD)?;
    /// let managed = tensor.into_dlpack(); // For a consumer that works on that stream.
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    ///
    /// # Errors
    /// If a call to the driver fails, or the framework cannot be asked for its stream.
    #[inline]
    pub fn order_before(&self, stream: Stream) -> Result<()> {
        let Some(pending) = self.block.pending_if_any() else { return Ok(()) };
        during("order_before", || {
            pending.catch_up(self.device(), Some(stream))?;
            pending.order_before(self.device(), stream)
        })
    }

    /// Blocks until this tensor's pending work is done.
    ///
    /// ```no_run
    /// # use dlbridge::{Device, Tensor, cuda::Stream};
    /// let on_gpu = Tensor::from_array([7u8]).to(Device::cuda(0))?;
    /// let pinned = Stream::PER_THREAD.scope(|| on_gpu.to(Device::PINNED))?;
    /// pinned.synchronize()?;
    /// // SAFETY: the copy has finished, and the host can read pinned memory.
    /// assert_eq!(unsafe { pinned.data_ptr().read() }, 7);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`order_before`](Self::order_before). The driver also reports a failed kernel here.
    pub fn synchronize(&self) -> Result<()> {
        during("synchronize", || {
            self.wait_for_pending()?;
            cuda::release_finished();
            cuda::trim_exported()
        })
    }

    #[inline]
    pub(crate) fn wait_for_pending(&self) -> Result<()> {
        #[cold]
        fn wait(pending: &Pending, device: Device) -> Result<()> {
            // Inside an operation, the frameworks have been asked for their streams already.
            if Queue::current().is_none() {
                pending.catch_up(device, None)?;
            }
            pending.synchronize()
        }
        self.block.pending_if_any().map_or(Ok(()), |pending| wait(pending, self.device()))
    }

    #[inline]
    #[cfg(feature = "python")]
    pub(crate) fn has_pending(&self) -> bool {
        self.block.pending_if_any().is_some_and(|pending| !pending.is_idle())
    }
}
