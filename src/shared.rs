//! Tensors in memory that other processes can map. Linux only.

use std::os::fd::{BorrowedFd, OwnedFd};

use crate::copy::Encoding;
use crate::error::during;
use crate::layout::checked_size;
use crate::storage::{Owner, Segment};
use crate::tensor::Memory;
use crate::{DType, Result, Tensor, TensorSpec};

impl Tensor {
    /// All the bytes of `segment`.
    fn over_segment(segment: Segment, readonly: bool) -> Result<Self> {
        let (data, nbytes) = (segment.data(), segment.len());
        let owner = Owner::Typed { value: Box::new(segment), is_exclusive: false };
        // SAFETY: the segment maps `nbytes` at `data`, and its file cannot shrink.
        unsafe {
            Self::over(
                Memory { readonly, ..Memory::host(data, nbytes, owner) },
                &[nbytes],
                DType::U8,
            )
        }
    }

    /// Like [`zeros`](Self::zeros), in anonymous shared memory. Linux only.
    ///
    /// Another process gets the same pages through [`shared_fd`](Self::shared_fd), or by being
    /// forked. Since one may have them, writing takes [`assume_exclusive`](Self::assume_exclusive).
    ///
    /// ```
    /// # use dlbridge::{DType, Tensor};
    /// let shared = Tensor::zeros_shared(&[2], DType::I32)?;
    /// // SAFETY: no other process or handle has the memory yet.
    /// unsafe { shared.assume_exclusive() }?.set(&[1], 7)?;
    /// assert_eq!(shared.as_slice::<i32>()?, [0, 7]);
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the memory cannot be had, or the process has no file descriptor left.
    pub fn zeros_shared(shape: &[usize], dtype: DType) -> Result<Self> {
        during("zeros_shared", || {
            let (_, nbytes) = checked_size(shape, dtype)?;
            Self::over_segment(Segment::create(nbytes)?, false)?.reinterpret(shape, dtype)
        })
    }

    /// This tensor if it is in shared memory, and otherwise a contiguous copy there. Linux only.
    ///
    /// ```
    /// # use dlbridge::Tensor;
    /// let shared = Tensor::from_array([1, 2]).share_memory()?;
    /// assert_eq!(shared.share_memory()?.data_ptr(), shared.data_ptr());
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`zeros_shared`](Self::zeros_shared) and [`copy`](Self::copy).
    pub fn share_memory(&self) -> Result<Self> {
        during("share_memory", || {
            if self.is_shared() {
                return Ok(self.clone());
            }
            self.require_reachable()?;
            let shared = Self::zeros_shared(self.shape(), self.dtype())?;
            // SAFETY: the memory is new, and its descriptor has gone nowhere yet.
            unsafe { shared.assume_exclusive() }?.assign(self, Encoding::PLAIN)?;
            Ok(shared)
        })
    }

    /// Whether the tensor was made in shared memory, or is a view of one that was.
    ///
    /// ```
    /// # use dlbridge::{DType, Tensor};
    /// let shared = Tensor::zeros_shared(&[2, 2], DType::U8)?;
    /// assert!(shared.transposed().is_shared() && !shared.copy()?.is_shared());
    /// # Ok::<(), dlbridge::Error>(())
    /// ```
    pub fn is_shared(&self) -> bool {
        self.block.typed_owner::<Segment>().is_some()
    }

    /// The descriptor of a shared tensor's memory, and the offset in bytes of its first element.
    ///
    /// Send both to another process, with the shape, strides and data type, for
    /// [`from_shared_fd`](Self::from_shared_fd). The descriptor reaches the whole allocation, also
    /// if this is a view of part of it.
    ///
    /// ```
    /// # use dlbridge::{Index, Tensor};
    /// let row = Tensor::from_array([[1, 2], [3, 4]]).share_memory()?.slice(&[Index::At(1)])?;
    /// // SAFETY: nothing writes the memory.
    /// let received = unsafe {
    ///     let (fd, offset) = row.shared_fd().expect("it is shared");
    ///     Tensor::from_shared_fd(fd.try_clone_to_owned()?, offset, &row.spec(), row.strides(), true)?
    /// };
    /// assert_eq!(received.as_slice::<i32>()?, [3, 4]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Safety
    /// Nobody may write through the descriptor while Rust reads the elements or holds a slice of
    /// them.
    pub unsafe fn shared_fd(&self) -> Option<(BorrowedFd<'_>, usize)> {
        let segment = self.block.typed_owner::<Segment>()?;
        Some((segment.descriptor(), self.data_ptr().addr() - segment.data().addr()))
    }

    /// Maps the memory of `fd`, and views the tensor whose first element is `offset` bytes into it.
    ///
    /// ```
    /// # use dlbridge::{DType, Tensor, TensorSpec};
    /// # let sent = Tensor::from_array([1, 2, 3, 4]).share_memory()?;
    /// # let fd = unsafe { sent.shared_fd() }.unwrap().0.try_clone_to_owned()?;
    /// let spec = TensorSpec::new(&[2], DType::I32)?; // `fd` holds 1, 2, 3 and 4.
    /// // SAFETY: the sender no longer writes the memory.
    /// let evens = unsafe { Tensor::from_shared_fd(fd, 4, &spec, &[2], true) }?;
    /// assert_eq!(evens.to_vec::<i32>()?, [2, 4]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Safety
    /// No process may write the elements while Rust reads them or holds a slice of them.
    ///
    /// # Errors
    /// If `fd` is not a `memfd` sealed against shrinking, or the layout reaches outside it.
    pub unsafe fn from_shared_fd(
        fd: OwnedFd,
        offset: usize,
        spec: &TensorSpec,
        strides: &[isize],
        readonly: bool,
    ) -> Result<Self> {
        during("from_shared_fd", || {
            Self::over_segment(Segment::open(fd, readonly)?, readonly)?
                .within(offset, spec, strides)
        })
    }
}
