//! Taking a kernel's arguments and giving its results back, for Rust and for C alike.

use pyo3::prelude::*;

use super::allocator::Allocator;
use super::borrows::{Access, Borrow};
use super::casts::Checks;
use super::frameworks::streams::StreamSource;
use super::frameworks::{ArrayType, DLBRIDGE, FrameworkRef};
use super::object::PyTensor;
use super::protocols::{Copies, Options};
use super::values::errors::{COPY_REQUIRED, NOT_IN_PLACE};
use super::work::{into_plain_tensor, order_export, run_on, wait};
use super::{deliver, import, rust_numpy};
use crate::allocate::Placement;
use crate::cuda::{Buffer, LaunchScope, Stream, StreamUser};
use crate::handover::{Imported, Sharing, Writes};
use crate::storage::Contents;
use crate::{DType, Decision, Device, DeviceKind, Request, Target, Tensor};

/// A tensor argument, and whom it came from.
pub(super) struct Argument {
    pub launch: Option<Box<LaunchScope>>,
    pub borrow: Borrow,
    pub tensor: Tensor,
    pub kind: &'static ArrayType,
    /// The caller's current stream, which already waits for what the tensor has pending.
    pub stream: Option<Stream>,
}

impl Argument {
    #[inline(always)]
    pub(super) fn input(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        /// Read-only, because a write to it would be lost.
        #[cold]
        fn private_copy(py: Python<'_>, imported: Imported) -> PyResult<Tensor> {
            Ok(into_plain_tensor(py, imported, Request::new())?.to_readonly())
        }
        let imported = import::array_like(object, Options::default())?;
        let is_shared = imported.is_plain() && !matches!(imported.sharing(), Sharing::Copied(_));
        let tensor = if is_shared { imported.tensor } else { private_copy(object.py(), imported)? };
        Self::new(object, tensor, Access::Input, true)
    }

    #[inline(always)]
    pub(super) fn output(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::new(object, writable_memory_of(object)?, Access::Output, true)
    }

    /// An input that takes no part in a launch.
    #[inline]
    pub(super) fn plain(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let imported = import::producer(object, Options::default())?;
        Self::new(
            object,
            into_plain_tensor(object.py(), imported, Request::new())?,
            Access::Input,
            false,
        )
    }

    #[inline(always)]
    fn new(
        object: &Bound<'_, PyAny>,
        tensor: Tensor,
        access: Access,
        is_launched: bool,
    ) -> PyResult<Self> {
        // It may be dlbridge's own memory, which would otherwise pass for a result.
        tensor.block.note_lent();
        let borrow =
            Borrow::new(&tensor, access)?.keeping(rust_numpy::borrow(object, &tensor, access)?);
        let mut argument =
            Self { launch: None, borrow, tensor, kind: ArrayType::of(object)?, stream: None };
        if argument.tensor.device() != Device::CPU {
            argument.order(object, is_launched.then_some(access))?;
        }
        Ok(argument)
    }

    #[cold]
    fn order(&mut self, object: &Bound<'_, PyAny>, access: Option<Access>) -> PyResult<()> {
        let (tensor, device) = (&self.tensor, self.tensor.device());
        match (caller_of(object, self.kind, device), access) {
            (Some(caller), Some(access)) => {
                let (launch, stream) =
                    LaunchScope::new(Box::new(tensor.clone()), caller, access == Access::Output)?;
                (self.launch, self.stream) = (Some(Box::new(launch)), Some(stream));
            }
            (None, Some(_)) if !device.is_reachable() => {
                self.stream = stream_of(object, self.kind, device)?;
                let number = self.stream.map(|stream| stream.as_raw().addr() as isize);
                order_export(object.py(), tensor, number)?
            }
            (None, _) if device.kind() == DeviceKind::CudaHost => wait(object.py(), tensor)?,
            _ => {}
        }
        Ok(())
    }
}

/// The framework of `object`, as a user of `device`. `None` if no stream is needed there.
#[inline]
fn caller_of(object: &Bound<'_, PyAny>, kind: &ArrayType, device: Device) -> Option<StreamUser> {
    let device = device.for_copies();
    device.has_streams().then(|| {
        let framework = match object.cast_exact::<PyTensor>() {
            Ok(ours) => ours.get().tensor().uses().frameworks().into_iter().next(),
            Err(_) => Some(StreamSource::of(object, kind, device).into_framework()),
        };
        StreamUser { framework, device }
    })
}

/// The stream on which the framework of `object` now works on `device`, if one is needed there.
#[inline]
pub(super) fn stream_of(
    object: &Bound<'_, PyAny>,
    kind: &ArrayType,
    device: Device,
) -> PyResult<Option<Stream>> {
    if device.kind() == DeviceKind::Rocm {
        let stream = StreamSource::of(object, kind, device).ask(object.py(), device)?;
        // ROCm has no number for its default stream but NULL.
        return Ok(stream.filter(|&stream| stream != Stream::LEGACY));
    }
    Ok(caller_of(object, kind, device).map(|caller| caller.stream()).transpose()?)
}

/// The object's own memory, if that can be written.
#[inline(always)]
pub(super) fn writable_memory_of(object: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let options = Options { copies: Copies::Forbidden, ..Options::default() };
    let imported =
        import::array_like(object, options).map_err(|error| as_output_error(object.py(), error))?;
    let is_own = imported.is_plain()
        && matches!(imported.sharing(), Sharing::Borrowed | Sharing::Asynchronous);
    if is_own && imported.tensor.why_unwritable().is_none() {
        Ok(imported.tensor)
    } else {
        Err(not_writable(imported))
    }
}

#[cold]
fn cannot_write(reason: &str) -> PyErr {
    NOT_IN_PLACE.raise(format!(
        "the result cannot be written there, because {reason}; pass a plain, writable array"
    ))
}

#[cold]
fn as_output_error(py: Python<'_>, error: PyErr) -> PyErr {
    if !COPY_REQUIRED.class(py).is_ok_and(|class| error.is_instance(py, &class)) {
        return error;
    }
    let refusal = cannot_write("the object gives only a copy of its memory");
    refusal.set_cause(py, error.cause(py));
    refusal
}

#[cold]
fn not_writable(source: Imported) -> PyErr {
    match Decision::new(&Target::ANYTHING, &source, Request::new()) {
        Err(error) => error.into(),
        Ok(decision) if decision.copies() => {
            cannot_write(&format!("it would go to a copy: {decision}"))
        }
        Ok(decision) if matches!(source.sharing(), Sharing::Unsure(_)) => {
            cannot_write(&decision.to_string())
        }
        _ if matches!(source.sharing(), Sharing::Immutable | Sharing::Frozen) => {
            cannot_write("its framework takes the array's memory to be immutable, and so read-only")
        }
        _ if source.tensor.is_readonly() => cannot_write("the array is read-only"),
        _ => cannot_write("the array's elements overlap, as after a broadcast"),
    }
}

/// Unwritten memory, from the allocator of the framework of `like` if it has one.
#[inline]
pub(super) fn allocate(
    like: &Bound<'_, PyAny>,
    shape: &[usize],
    placement: Placement,
) -> PyResult<Tensor> {
    let (py, kind) = (like.py(), ArrayType::of(like)?);
    let caller = caller_of(like, kind, placement.device);
    let stream = caller.as_ref().map(StreamUser::stream).transpose()?;
    // One that speaks for a single array would keep that array alive with the result.
    let user = caller.and_then(|caller| caller.framework).filter(|user| user.identity().is_some());
    let order = user.as_ref().zip(stream).filter(|&(_, stream)| kind.allocates_in_order_of(stream));
    let allocator = Allocator { framework: kind.framework, api: kind.allocator() };
    // torch would report a data type that it lacks as a lack of memory.
    if kind.holds(placement.dtype)
        && let Some(mut tensor) = allocator.allocate(py, shape, placement, order)?
    {
        if !Contents::may_be_uninitialized(placement.dtype) {
            let stream = stream.unwrap_or(Stream::LEGACY);
            run_on(py, tensor.nbytes(), placement.device, || {
                stream.suggest(|| tensor.get_mut()?.clear())
            })?;
        }
        return Ok(tensor);
    }
    let allocate = || placement.allocate(shape, Contents::Uninitialized);
    let Some(stream) = stream else { return Ok(allocate()?) };
    let tensor = run_on(py, 0, placement.device, || stream.suggest(allocate))?;
    tensor.order_before(stream)?;
    user.inspect(|user| tensor.uses().add_framework(user));
    Ok(tensor)
}

/// `tensor` in the framework of `like`, which is on `device`, or else as a `dlbridge.Tensor`. The kernel
/// has written it on `stream`.
#[inline(always)]
pub(super) fn reply<'py>(
    like: &Bound<'py, PyAny>,
    kind: &ArrayType,
    device: Option<Device>,
    tensor: Tensor,
    stream: Option<Stream>,
) -> PyResult<Bound<'py, PyAny>> {
    stream.map_or(Ok(()), |stream| tensor.record_stream(stream))?;
    let target = FrameworkRef::like(like, kind)?.unwrap_or(FrameworkRef::BuiltIn(&DLBRIDGE));
    let request = Request { needs_agreement: true, ..Request::new() };
    let (mut request, source) =
        (deliver::beside(&*target, device, request), Imported::from(tensor));
    // What can be shared as another's memory can be so whoever has it.
    if deliver::is_as_wanted(&*target, &source, &request) {
        return target.share(like.py(), source.tensor);
    }
    let sharing = match target.target().writes {
        _ if !source.tensor.block.is_lent() => Sharing::Result,
        Writes::AssumesNone if is_part_of(&source.tensor, like) => Sharing::Frozen,
        _ => Sharing::Borrowed,
    };
    let source = source.with_stream(stream).with_sharing(sharing);
    if matches!(source.dtype(), DType::I64 | DType::U64)
        && let Some(half) = deliver::narrowed(like.py(), &*target, &source, request, Some(like))
    {
        Checks::Range.require(like.py(), &source, half)?;
        request = request.dtype(half);
    }
    deliver::convert(like.py(), &target, source, request, Some(like))
}

/// Whether `tensor` lies in the memory of `array`.
#[cold]
fn is_part_of(tensor: &Tensor, array: &Bound<'_, PyAny>) -> bool {
    let whole = import::producer(array, Options::default()).ok();
    let spans = whole.and_then(|whole| whole.tensor.span_in_bytes()).zip(tensor.span_in_bytes());
    spans.is_some_and(|(whole, part)| whole.start <= part.start && part.end <= whole.end)
}
