//! The decision to share a tensor with a consumer or to copy it. It is made here and nowhere else.

mod decision;
mod target;
mod wording;

pub use decision::Decision;
pub(crate) use target::Writes;
pub use target::{Strides, Target};
pub(crate) use wording::Wording;

use crate::copy::Encoding;
use crate::{DType, Device, Tensor};

/// Whether a hand-over may copy: Python's `copy=None`, `True` and `False`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum CopyMode {
    /// Share if that is safe, and copy otherwise.
    #[default]
    IfNeeded,
    /// Always copy.
    Always,
    /// Share, or fail.
    Never,
}

/// What the caller wants of one hand-over to a [`Target`]. By default, nothing in particular.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[must_use]
pub struct Request {
    pub(crate) dtype: Option<DType>,
    pub(crate) device: Option<Device>,
    pub(crate) copy: CopyMode,
    pub(crate) allow_readonly: bool,
    /// Asks for row-major order, for a consumer that is stricter than its framework.
    pub(crate) contiguous: bool,
    /// Shares only if both sides agree on whether the memory can change. The protocols do not ask
    /// for this, as their standards say to share.
    pub(crate) needs_agreement: bool,
    /// Whether only compiled code gets the result, which may take it in a cheaper form.
    #[cfg(feature = "extension")]
    pub(crate) is_for_compiled_code: bool,
    pub(crate) wording: Wording,
}

impl Request {
    /// The tensor as it is, copied only if need be.
    ///
    /// ```
    /// # use dlbridge::{Request, Target, Tensor};
    /// let tensor = Tensor::from_array([1, 2]);
    /// assert!(Target::new("sink").prepare(&tensor, Request::new())?.overlaps(&tensor));
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn new() -> Self {
        Self::default()
    }

    /// Cast to this data type.
    ///
    /// ```
    /// # use dlbridge::{DType, Request, Target, Tensor};
    /// let as_floats = Request::new().dtype(DType::F32);
    /// let cast = Target::new("sink").prepare(&Tensor::from_array([1, 2]), as_floats)?;
    /// assert_eq!(cast.as_slice::<f32>()?, [1.0, 2.0]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Move to this device.
    ///
    /// ```
    /// # use dlbridge::{Device, Request, Target, Tensor};
    /// let (target, request) = (Target::new("sink"), Request::new().device(Device::cuda(1)));
    /// let decision = target.decide(&Tensor::from_array([1]), request)?;
    /// assert_eq!(decision.to_string(), "the device changes from cpu to cuda:1");
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn device(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// Whether to copy.
    ///
    /// ```
    /// # use dlbridge::{CopyMode, Request, Target, Tensor};
    /// let (tensor, always) = (Tensor::from_array([1]), Request::new().copy(CopyMode::Always));
    /// assert!(!Target::new("sink").prepare(&tensor, always)?.overlaps(&tensor));
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn copy(self, copy: CopyMode) -> Self {
        Self { copy, ..self }
    }

    #[inline]
    #[cfg(feature = "extension")]
    pub(crate) fn is_plain(&self) -> bool {
        self.dtype.is_none()
            && self.device.is_none()
            && self.copy == CopyMode::IfNeeded
            && !self.contiguous
    }

    /// Share a tensor that must not be written even with a target that could write it.
    ///
    /// ```
    /// # use dlbridge::{Request, Target, Tensor};
    /// let (target, frozen) = (Target::new("sink").writes(), Tensor::from_array(1).to_readonly());
    /// assert!(!target.decide(&frozen, Request::new().allow_readonly())?.copies());
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn allow_readonly(self) -> Self {
        Self { allow_readonly: true, ..self }
    }
}

/// Whose a source's memory is, as far as that bears on sharing it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[cfg_attr(not(feature = "extension"), expect(dead_code, reason = "only frameworks say more"))]
pub(crate) enum Sharing {
    /// Someone else's, who may change it even if it is flagged read-only.
    #[default]
    Borrowed,
    /// Of a framework that still uses an array after the call that was given it has returned.
    Asynchronous,
    /// Immutable by its framework's convention, in memory that could be written.
    Immutable,
    /// Immutable, and perhaps in memory that cannot be written at all.
    Frozen,
    /// A kernel's result, which nobody else will write.
    Result,
    /// Already a copy, made for this reason because the original could not be shared.
    Copied(&'static str),
    /// From the named route, which cannot say whether it gives the original or a copy that it keeps.
    Unsure(&'static str),
}

/// A tensor as a framework gave it, with what DLPack cannot say about it.
///
/// It is two words, as every import passes through several calls, and a larger value would go through
/// memory at each.
#[derive(Debug, Clone)]
pub(crate) struct Imported {
    pub tensor: Tensor,
    /// `None` for the usual ones.
    notes: Option<Box<Notes>>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Notes {
    pub encoding: Encoding,
    pub sharing: Sharing,
    /// The stream that the producer works on. It can be relied on only during the importing call.
    #[cfg(feature = "extension")]
    pub stream: Option<crate::cuda::Stream>,
    /// Whether the import has made floats of integers that only 64-bit floats hold. It is found out
    /// wherever those may yet be narrowed.
    #[cfg(feature = "extension")]
    pub has_long_integers: bool,
}

impl Notes {
    const USUAL: Self = Self {
        encoding: Encoding::PLAIN,
        sharing: Sharing::Borrowed,
        #[cfg(feature = "extension")]
        stream: None,
        #[cfg(feature = "extension")]
        has_long_integers: false,
    };
}

impl From<Tensor> for Imported {
    #[inline]
    fn from(tensor: Tensor) -> Self {
        Self { tensor, notes: None }
    }
}

impl Imported {
    #[inline]
    pub(crate) fn notes(&self) -> &Notes {
        self.notes.as_deref().unwrap_or(&Notes::USUAL)
    }

    #[inline]
    pub(crate) fn encoding(&self) -> Encoding {
        self.notes().encoding
    }

    #[inline]
    pub(crate) fn sharing(&self) -> Sharing {
        self.notes().sharing
    }

    #[inline]
    pub(crate) fn dtype(&self) -> DType {
        self.encoding().dtype_of(&self.tensor)
    }
}

#[cfg(feature = "extension")]
impl Imported {
    /// Why a tensor that was made of Python's own numbers is a copy. Its data type is a mere default.
    pub(crate) const PLAIN_NUMBERS: &str = "Python values have no array memory to share";

    /// Stands in for a copy that would be made for `reason`. Its values are zeros.
    pub(crate) fn foreseen(
        shape: &[usize],
        dtype: DType,
        reason: &'static str,
    ) -> crate::Result<Self> {
        Ok(Self::from(Tensor::zeros(&[], dtype)?.broadcast_to(shape)?).copied(reason))
    }

    #[inline]
    pub(crate) fn stream(&self) -> Option<crate::cuda::Stream> {
        self.notes().stream
    }

    /// Whether the tensor shows the source's values as it is.
    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        self.notes.as_ref().is_none_or(|notes| notes.encoding == Encoding::PLAIN)
    }

    /// This with `value` as one of its notes.
    #[inline(always)]
    fn with<T: PartialEq>(mut self, value: T, note: impl Fn(&mut Notes) -> &mut T) -> Self {
        if self.notes.is_some() || *note(&mut { Notes::USUAL }) != value {
            *note(self.notes.get_or_insert_with(|| Box::new(Notes::USUAL))) = value;
        }
        self
    }

    #[inline]
    pub(crate) fn with_encoding(self, encoding: Encoding) -> Self {
        self.with(encoding, |notes| &mut notes.encoding)
    }

    #[inline]
    pub(crate) fn with_sharing(self, sharing: Sharing) -> Self {
        self.with(sharing, |notes| &mut notes.sharing)
    }

    #[inline]
    pub(crate) fn with_stream(self, stream: Option<crate::cuda::Stream>) -> Self {
        self.with(stream, |notes| &mut notes.stream)
    }

    pub(crate) fn with_long_integers(self, has_any: bool) -> Self {
        self.with(has_any, |notes| &mut notes.has_long_integers)
    }

    /// What `change` makes of the tensor, with the same notes.
    pub(crate) fn map<E>(
        self,
        change: impl FnOnce(Tensor) -> Result<Tensor, E>,
    ) -> Result<Self, E> {
        Ok(Self { tensor: change(self.tensor)?, notes: self.notes })
    }

    pub(crate) fn readonly(self) -> Self {
        match self.tensor.is_readonly() {
            true => self,
            false => Self { tensor: self.tensor.to_readonly(), ..self },
        }
    }

    pub(crate) fn immutable(self) -> Self {
        self.readonly().with_sharing(Sharing::Immutable)
    }

    pub(crate) fn frozen(self) -> Self {
        self.readonly().with_sharing(Sharing::Frozen)
    }

    /// This, known to be a copy that was made for `reason`.
    pub(crate) fn copied(self, reason: &'static str) -> Self {
        self.with_sharing(Sharing::Copied(reason))
    }
}
