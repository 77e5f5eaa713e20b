//! Weighing one source against one target.

use std::fmt;

use super::{CopyMode, Imported, Notes, Request, Sharing, Strides, Target, Wording, Writes};
use crate::allocate::{Placement, require_allocator};
use crate::copy::check_cast;
use crate::storage::Alignment;
use crate::tensor::Unwritable;
use crate::{DType, Device, DeviceKind, Error, Result, Tensor};

/// Why a tensor cannot be shared.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Reason {
    Cast { from: DType },
    Move { from: Device },
    Conjugated,
    Negated,
    Swapped,
    ByteStrided,
    Strides,
    NotContiguous,
    Misaligned { alignment: usize },
    Unwritable(Unwritable),
    Disagreement(Disagreement),
    Copied(&'static str),
    Requested,
}

/// How the two sides differ on whether memory can change.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Disagreement {
    ImmutableSource,
    ImmutableTarget,
    AsynchronousSource,
    AsynchronousTarget,
}

/// Whether a hand-over copies. It prints as the reason.
#[derive(Debug, Clone, Copy)]
pub struct Decision<'a> {
    target: &'a Target,
    reason: Option<Reason>,
    /// Whether row-major order was asked for.
    contiguous: bool,
    sharing: Sharing,
    dtype: DType,
    /// The label under which the target gets the tensor.
    device: Device,
    /// The memory that was asked for, which the target may know by another label.
    requested: Option<Device>,
}

impl Target {
    #[inline]
    fn alignment_of_copies(&self) -> Result<Alignment> {
        Ok(Alignment::new(self.alignment.unwrap_or(1))?.max(Alignment::DEFAULT))
    }

    /// The form of `dtype` that the target holds. Packed and padded forms have the same values and
    /// the same name, so one stands in for the other.
    #[inline]
    fn held_form(&self, dtype: DType, wording: Wording) -> Result<DType> {
        let Some(held) = &self.dtypes else { return Ok(dtype) };
        if held.contains(&dtype) {
            return Ok(dtype);
        }
        held.iter().copied().find(|form| form.unpadded() == dtype.unpadded()).ok_or_else(|| {
            let remedy = wording.for_dtype(dtype, held);
            Error::not_exchangeable(format!("{} cannot hold {dtype}; {remedy}", self.name))
        })
    }

    /// The label under which the target takes memory on `device`, if it does.
    #[inline]
    fn label_for(&self, device: Device) -> Option<Device> {
        let takes = |device: Device| {
            self.devices.as_ref().is_none_or(|kinds| kinds.contains(&device.kind()))
        };
        if takes(device) { Some(device) } else { device.other_labels().find(|&label| takes(label)) }
    }

    #[cfg(feature = "extension")]
    pub(crate) fn takes_memory_on(&self, device: Device) -> bool {
        self.label_for(device).is_some()
    }

    /// Where the target is to find a tensor that is on `from`. If it takes no memory there, that is
    /// the CPU or else the current GPU.
    #[inline]
    fn destination(&self, from: Device, request: Request) -> Result<Device> {
        let requested = request.device;
        let on_gpu = || self.label_for(Device::cuda(0)).map(|_| crate::cuda::current_device());
        let elsewhere = || self.label_for(Device::CPU).or_else(on_gpu);
        let wanted = requested.unwrap_or(from);
        self.label_for(wanted).or_else(|| elsewhere().filter(|_| requested.is_none())).ok_or_else(
            || {
                Error::not_exchangeable(format!(
                    "{} cannot take memory on {wanted}; {}",
                    self.name,
                    request.wording.for_device()
                ))
            },
        )
    }

    /// Whether `source` is ordinary memory that a default request shares, given that the target has its
    /// data type and its rank.
    #[cfg(feature = "extension")]
    #[inline(always)]
    pub(crate) fn reads_on_cpu(&self, source: &Imported) -> bool {
        source.tensor.device() == Device::CPU
            && source.tensor.block.gpu_uses_if_any().is_none()
            && self.objection(source, false).is_none()
            && self.disagreement(source, false).is_none()
    }

    /// A tensor that is shared. A target that minds strides also minds those of axes that it never steps along.
    #[inline]
    pub(crate) fn as_it_takes(&self, tensor: Tensor) -> Tensor {
        if self.strides == Strides::Any { tensor } else { tensor.with_canonical_strides() }
    }

    /// Why the target cannot read `source` as it lies in memory, if it cannot.
    #[inline(always)]
    fn objection(&self, source: &Imported, allow_readonly: bool) -> Option<Reason> {
        let (tensor, Notes { encoding, sharing, .. }) = (&source.tensor, source.notes());
        let layout = tensor.layout();
        let reads_strides = match self.strides {
            Strides::Any => true,
            Strides::NonNegative => {
                layout.moving_axes().all(|(_, stride)| stride >= 0) || layout.is_empty()
            }
            Strides::Dense => layout.is_dense(),
            Strides::Contiguous => layout.is_contiguous(),
        };
        let alignment = self.alignment.map_or(1, |bytes| bytes.max(tensor.dtype().alignment()));
        let fault = match self.writes {
            _ if allow_readonly => None,
            Writes::Never | Writes::AssumesNone => None,
            Writes::UnlessOverlapping => tensor.is_readonly().then_some(Unwritable::ReadOnly),
            Writes::Anything | Writes::Asynchronously => tensor.why_unwritable(),
        };
        Some(match () {
            _ if encoding.conjugated => Reason::Conjugated,
            _ if encoding.negated => Reason::Negated,
            _ if encoding.swapped => Reason::Swapped,
            _ if encoding.byte_strided.is_some() => Reason::ByteStrided,
            _ if !reads_strides => Reason::Strides,
            _ if !tensor.is_aligned_to(alignment) => Reason::Misaligned { alignment },
            _ if *sharing == Sharing::Immutable => return None,
            _ => Reason::Unwritable(fault?),
        })
    }

    /// What would go wrong later if the target shared `source`, though it can read it.
    #[inline]
    fn disagreement(&self, source: &Imported, allow_readonly: bool) -> Option<Disagreement> {
        use Sharing::*;
        let disagreement = match (source.sharing(), self.writes) {
            (Copied(_) | Result, _) if !source.tensor.is_readonly() => None,
            (_, Writes::Asynchronously) => Some(Disagreement::AsynchronousTarget),
            (Asynchronous, _) => Some(Disagreement::AsynchronousSource),
            (Borrowed | Unsure(_), Writes::AssumesNone) => Some(Disagreement::ImmutableTarget),
            (Immutable, Writes::UnlessOverlapping | Writes::Anything) if !allow_readonly => {
                Some(Disagreement::ImmutableSource)
            }
            _ => None,
        };
        disagreement.filter(|_| !source.tensor.is_empty())
    }
}

impl<'a> Decision<'a> {
    pub(crate) fn new(target: &'a Target, source: &Imported, request: Request) -> Result<Self> {
        let (rank, from) = (source.tensor.ndim(), source.tensor.device());
        if !target.ranks.contains(&rank) {
            let (name, least, most) = (&target.name, target.ranks.start(), target.ranks.end());
            return Err(Error::not_exchangeable(format!(
                "{name} takes {least} to {most} axes, not {rank}; reshape the tensor"
            )));
        }
        target.alignment_of_copies()?;
        let dtype = target.held_form(request.dtype.unwrap_or(source.dtype()), request.wording)?;
        check_cast(source.dtype(), dtype)?;
        let device = target.destination(from, request)?;
        let is_elsewhere = |device: Device| device != from && !from.has_label(device);
        let requested = request.device.map(|device| match device.kind() {
            // Pinned memory is one kind for all GPUs.
            DeviceKind::CudaHost if from.kind() == DeviceKind::CudaHost => from,
            DeviceKind::CudaHost => Device::PINNED,
            _ => device,
        });

        let reason = match () {
            _ if dtype != source.dtype() => Some(Reason::Cast { from: source.dtype() }),
            _ if is_elsewhere(device) || requested.is_some_and(is_elsewhere) => {
                Some(Reason::Move { from })
            }
            _ if request.contiguous && !source.tensor.is_contiguous() => {
                Some(Reason::NotContiguous)
            }
            _ => target.objection(source, request.allow_readonly),
        };
        let disagreement = (request.needs_agreement && request.copy == CopyMode::IfNeeded)
            .then(|| target.disagreement(source, request.allow_readonly))
            .flatten();
        let reason = reason.or(disagreement.map(Reason::Disagreement));
        let reason = reason.or(match (source.sharing(), request.copy) {
            // A copy that was asked for is writable, in every element.
            (Sharing::Copied(_), CopyMode::Always) if source.tensor.why_unwritable().is_some() => {
                Some(Reason::Requested)
            }
            (Sharing::Copied(reason), _) => Some(Reason::Copied(reason)),
            (_, CopyMode::Always) => Some(Reason::Requested),
            _ => None,
        });
        let Request { contiguous, .. } = request;
        let mut decision = Self {
            target,
            reason,
            contiguous,
            sharing: source.sharing(),
            dtype,
            device,
            requested,
        };
        if decision.copies() {
            if request.copy == CopyMode::Never {
                return Err(Error::copy_required(
                    decision.to_string(),
                    "ask with CopyMode::IfNeeded",
                ));
            }
            // Where we have no driver, the Python package has a framework make the copy.
            let has_frameworks = cfg!(feature = "extension");
            if !has_frameworks {
                source.tensor.require_reachable()?;
            }
            let allocates = |device: &Device| !has_frameworks || device.is_reachable();
            (requested.filter(allocates).filter(|_| decision.needs_new_memory()))
                .map_or(Ok(()), require_allocator)?;
            // A copy goes to ordinary memory, unless the target has none and can do without.
            let can_stay = device == Device::PINNED || !decision.needs_new_memory();
            let stays = can_stay && target.label_for(device.for_copies()).is_none();
            if request.device.is_none() && !stays {
                decision.device = target.destination(device.for_copies(), request)?;
            }
        }
        Ok(decision)
    }

    /// Whether the target gets a copy.
    ///
    /// ```
    /// # use dlbridge::{Request, Target, Tensor};
    /// let (target, tensor) = (Target::new("sink").writes(), Tensor::from_array([1]));
    /// assert!(!target.decide(&tensor, Request::new())?.copies());
    /// assert!(target.decide(&tensor.to_readonly(), Request::new())?.copies());
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    #[inline]
    pub fn copies(&self) -> bool {
        self.reason.is_some()
    }

    /// Whether a copy has yet to be made. A source may be one already.
    #[inline]
    pub(crate) fn needs_new_memory(&self) -> bool {
        !matches!(self.reason, None | Some(Reason::Copied(_)))
    }

    /// The data type that the target gets.
    ///
    /// ```
    /// # use dlbridge::{DType, Request, Target, Tensor};
    /// let target = Target::new("sink").dtypes([DType::I4.padded()]);
    /// let packed = Tensor::zeros(&[2], DType::I4)?;
    /// assert_eq!(target.decide(&packed, Request::new())?.dtype(), DType::I4.padded());
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The device of the tensor that the target gets.
    ///
    /// ```
    /// # use dlbridge::{Device, DeviceKind, Request, Target, Tensor};
    /// let target = Target::new("sink").devices([DeviceKind::Cuda]);
    /// let decision = target.decide(&Tensor::from_array([1]), Request::new())?;
    /// assert_eq!(decision.device(), Device::cuda(0));
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn device(&self) -> Device {
        self.device
    }

    /// Where new memory is allocated.
    #[inline]
    pub(crate) fn memory(&self) -> Device {
        self.requested.unwrap_or(self.device)
    }

    /// What is left to do once a framework has copied the source to the host, as `fetched`.
    #[cfg(feature = "extension")]
    pub(crate) fn after_fetch(&self, fetched: &Imported) -> Result<Self> {
        let request = Request::new().dtype(self.dtype).device(self.memory()).copy(CopyMode::Always);
        Self::new(self.target, fetched, Request { contiguous: true, ..request })
    }

    /// Shares or copies the source for which this was decided.
    #[inline(always)]
    pub(crate) fn carry_out(&self, source: Imported) -> Result<Tensor> {
        let (encoding, tensor) = (source.encoding(), source.tensor);
        let tensor = if self.needs_new_memory() {
            let alignment = self.target.alignment_of_copies()?;
            tensor.duplicate(
                encoding,
                Placement { dtype: self.dtype, device: self.memory(), alignment },
            )?
        } else if self.contiguous {
            tensor.with_canonical_strides()
        } else {
            self.target.as_it_takes(tensor)
        };
        if tensor.device() == self.device || !tensor.device().has_label(self.device) {
            return Ok(tensor);
        }
        // Whoever is told that memory is the CPU's will not ask about streams.
        if self.device == Device::CPU {
            tensor.wait_for_pending()?;
        }
        Ok(tensor.relabelled(self.device))
    }
}

impl fmt::Display for Decision<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.target.name;
        let Some(reason) = self.reason else {
            return match self.sharing {
                Sharing::Unsure(route) => write!(
                    f,
                    "it cannot be known whether {route} gives the object's own memory or a copy that it keeps"
                ),
                _ => write!(f, "{name} can share the memory as it is"),
            };
        };
        match reason {
            Reason::Cast { from } => write!(f, "the dtype changes from {from} to {}", self.dtype),
            Reason::Move { from } => {
                write!(f, "the device changes from {from} to {}", self.memory())
            }
            Reason::Conjugated => {
                f.write_str("the source has torch's conj bit, which DLPack cannot express")
            }
            Reason::Negated => {
                f.write_str("the source has torch's neg bit, which DLPack cannot express")
            }
            Reason::Swapped => f.write_str("the source has the other byte order"),
            Reason::ByteStrided => {
                f.write_str("the source's strides are no multiple of its item size")
            }
            Reason::Strides => match self.target.strides {
                Strides::Dense => write!(
                    f,
                    "{name} takes only dense strides, without gaps, repeats or negative steps"
                ),
                Strides::Contiguous => write!(f, "{name} takes only contiguous tensors"),
                _ => write!(f, "{name} takes no negative strides"),
            },
            Reason::NotContiguous => f.write_str("a contiguous tensor was asked for"),
            Reason::Misaligned { alignment } => {
                write!(f, "{name} needs data aligned to {alignment} bytes")
            }
            Reason::Unwritable(Unwritable::ReadOnly) => {
                write!(f, "the source is read-only and {name} could write to it")
            }
            Reason::Unwritable(Unwritable::SelfOverlapping) => {
                write!(f, "the source's elements overlap and {name} could write to them")
            }
            Reason::Disagreement(disagreement) => {
                match disagreement {
                    Disagreement::ImmutableSource => {
                        write!(f, "the source is immutable and {name} could write to it")
                    }
                    Disagreement::ImmutableTarget => {
                        write!(
                            f,
                            "the source can change and {name} takes its arrays to be immutable"
                        )
                    }
                    Disagreement::AsynchronousSource => f.write_str(
                        "the source's framework uses its arrays after a call has returned",
                    ),
                    Disagreement::AsynchronousTarget => {
                        write!(f, "{name} uses its arrays after a call has returned")
                    }
                }?;
                f.write_str("; copy=False would share it")
            }
            Reason::Copied(reason) => f.write_str(reason),
            Reason::Requested => f.write_str("a copy was asked for"),
        }
    }
}
