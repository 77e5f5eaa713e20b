//! What a consumer can take.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use super::{Decision, Request, Source};
use crate::error::during;
use crate::{DType, DeviceKind, MAX_RANK, Result, Tensor};

/// The strides that a consumer reads correctly.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Strides {
    /// Any at all.
    Any,
    /// None below zero.
    NonNegative,
    /// [Contiguous in some order of the axes](crate::Layout::is_dense).
    Dense,
    /// [Row-major without gaps](crate::Layout::is_contiguous).
    Contiguous,
}

/// What a consumer may write. None that writes honours the read-only flag.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writes {
    Never,
    /// A framework that makes broadcasts itself, and so knows one when it is given one.
    #[cfg_attr(not(feature = "python"), expect(dead_code, reason = "frameworks are Python's"))]
    UnlessOverlapping,
    Anything,
}

/// A consumer's needs. A tensor that meets them is shared, and any other is copied once.
///
/// ```
/// use dlbridge::{DType, Request, Strides, Target, Tensor};
///
/// let kernel = Target::new("my_kernel").strides(Strides::Contiguous).alignment(64).writes();
/// let tensor = Tensor::zeros(&[4, 8], DType::F32)?;
/// assert_eq!(kernel.prepare(&tensor, Request::new())?.data_ptr(), tensor.data_ptr());
///
/// let decision = kernel.decide(&tensor.transposed(), Request::new())?;
/// assert!(decision.copies());
/// assert_eq!(decision.to_string(), "my_kernel takes only contiguous tensors");
/// # Ok::<(), dlbridge::Error>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Target {
    pub(crate) name: Cow<'static, str>,
    pub(crate) strides: Strides,
    /// `None` if it takes even elements that are not aligned to their own size.
    pub(crate) alignment: Option<usize>,
    pub(crate) writes: Writes,
    pub(crate) dtypes: Option<Cow<'static, [DType]>>,
    pub(crate) devices: Option<Cow<'static, [DeviceKind]>>,
    pub(crate) ranks: RangeInclusive<usize>,
}

impl Target {
    /// dlbridge's own tensor, which can be anything that DLPack can describe.
    pub(crate) const ANYTHING: Self = Self {
        name: Cow::Borrowed("DLPack"),
        strides: Strides::Any,
        alignment: None,
        writes: Writes::Never,
        dtypes: None,
        devices: None,
        ranks: 0..=MAX_RANK,
    };

    /// A consumer that reads any tensor whose elements are aligned to their size. `name` appears in
    /// reasons and errors.
    pub fn new(name: impl Into<Cow<'static, str>>) -> Self {
        Self { name: name.into(), alignment: Some(1), ..Self::ANYTHING }
    }

    /// It reads only such strides.
    pub fn strides(self, strides: Strides) -> Self {
        Self { strides, ..self }
    }

    /// It needs the first element at a multiple of `bytes`, which is a power of two.
    pub fn alignment(self, bytes: usize) -> Self {
        Self { alignment: Some(bytes), ..self }
    }

    /// It may write what it is given. So it gets a copy of a tensor that is not
    /// [writable](crate::Needs::writable): one that is read-only, or overlaps itself as a broadcast does.
    pub fn writes(self) -> Self {
        Self { writes: Writes::Anything, ..self }
    }

    /// It holds only these data types. Others are refused, since a silent cast could lose values.
    pub fn dtypes(self, dtypes: impl IntoIterator<Item = DType>) -> Self {
        Self { dtypes: Some(dtypes.into_iter().collect()), ..self }
    }

    /// It takes only memory of these kinds. Pinned and managed memory is relabelled if that helps,
    /// and other memory is copied to the CPU, or else to the first GPU.
    pub fn devices(self, kinds: impl IntoIterator<Item = DeviceKind>) -> Self {
        Self { devices: Some(kinds.into_iter().collect()), ..self }
    }

    /// It takes only tensors with this many axes.
    pub fn ranks(self, ranks: RangeInclusive<usize>) -> Self {
        Self { ranks, ..self }
    }

    /// What [`prepare`](Self::prepare) would do and why, without moving data.
    ///
    /// # Errors
    /// If the target cannot hold the data type, device or rank, or a copy is needed and the request
    /// forbids it.
    pub fn decide(&self, tensor: &Tensor, request: Request) -> Result<Decision<'_>> {
        during("decide", || Decision::new(self, &tensor.clone().into(), request))
    }

    /// The tensor in a form that the target takes: the same memory if possible, or else one copy.
    ///
    /// # Errors
    /// As for [`decide`](Self::decide), or if the copy fails.
    pub fn prepare(&self, tensor: &Tensor, request: Request) -> Result<Tensor> {
        let source = Source::from(tensor.clone());
        during("prepare", || Decision::new(self, &source, request)?.carry_out(source))
    }
}
