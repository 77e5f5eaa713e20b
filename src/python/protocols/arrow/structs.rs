//! Arrow's C structs: their capsules, their callbacks and their buffers.
//!
//! As with DLPack, a pointer that is not NULL has to be believed. Everything else is checked.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use arrow_buffer::{Buffer, MutableBuffer};
use arrow_data::ffi::FFI_ArrowArray;
use arrow_schema::ffi::FFI_ArrowSchema;
use pyo3::prelude::*;
use pyo3::sync::critical_section::with_critical_section;
use pyo3::types::PyCapsule;

use super::malformed;
use crate::cuda::{self, Stream};
use crate::ffi::{DLDevice, DLDeviceType};
use crate::python::owner;
use crate::python::values::errors::{refusal, wrong_type};
use crate::storage::called_from_c;
use crate::tensor::Memory;
use crate::{DType, Device, Result, Tensor};

/// A struct that travels in a capsule, and is released when it is dropped.
pub(super) trait Struct: Sized + Send + 'static {
    const NAME: &'static CStr;
    fn released() -> Self;
    fn is_live(&self) -> bool;
}

macro_rules! structs {
    ($($type:ty = $name:literal),*) => {$(
        impl Struct for $type {
            const NAME: &'static CStr = $name;
            fn released() -> Self {
                Self::empty()
            }
            fn is_live(&self) -> bool {
                self.release().is_some()
            }
        }
    )*};
}

structs!(FFI_ArrowSchema = c"arrow_schema", FFI_ArrowArray = c"arrow_array");

/// The C device interface's `ArrowDeviceArray`.
#[repr(C)]
pub(super) struct DeviceArray {
    array: FFI_ArrowArray,
    device_id: i64,
    /// It has DLPack's numbers.
    device_type: i32,
    /// NULL, or the address of an event after which the buffers may be read.
    sync_event: *mut *mut c_void,
    reserved: [i64; 3],
}

// SAFETY: as the array itself, and the event is only waited for.
unsafe impl Send for DeviceArray {}

impl Struct for DeviceArray {
    const NAME: &'static CStr = c"arrow_device_array";
    fn released() -> Self {
        FFI_ArrowArray::empty().into()
    }
    fn is_live(&self) -> bool {
        self.array.is_live()
    }
}

impl From<FFI_ArrowArray> for DeviceArray {
    fn from(array: FFI_ArrowArray) -> Self {
        Self::ready(array, Device::CPU)
    }
}

impl DeviceArray {
    pub(super) fn ready(array: FFI_ArrowArray, device: Device) -> Self {
        let device_id = if device == Device::CPU { -1 } else { device.index().into() };
        let (device_type, sync_event) = (device.kind() as i32, ptr::null_mut());
        Self { array, device_id, device_type, sync_event, reserved: [0; 3] }
    }

    /// Its device, on whose default stream the buffers are then ready.
    fn arrive(&self) -> PyResult<Device> {
        let device_id = i32::try_from(self.device_id.max(0)).unwrap_or(-1);
        let device_type = DLDeviceType(self.device_type as _);
        let device = Device::try_from(DLDevice { device_type, device_id })?;
        if self.sync_event.is_null() || device == Device::CPU {
            return Ok(device);
        }
        if !device.has_streams() {
            return Err(refusal(format!(
                "dlbridge cannot wait for the event of an Arrow array on {device}; copy it to the host first"
            )));
        }
        // SAFETY: on CUDA's devices it is the address of an event, which lasts as long as the array.
        unsafe { cuda::follow_event(device, self.sync_event.read_unaligned()) }?;
        Ok(device)
    }
}

/// What a stream gives.
pub(super) trait Chunk: Struct + Into<DeviceArray> {
    const STREAM_NAME: &'static CStr;
    /// What the stream's struct has before its callbacks.
    type Prefix;
}

impl Chunk for FFI_ArrowArray {
    const STREAM_NAME: &'static CStr = c"arrow_array_stream";
    type Prefix = ();
}

impl Chunk for DeviceArray {
    const STREAM_NAME: &'static CStr = c"arrow_device_array_stream";
    type Prefix = i32;
}

type Callback<C, S> = unsafe extern "C" fn(*mut ArrayStream<C>, *mut S) -> c_int;

/// `ArrowArrayStream` or `ArrowDeviceArrayStream`.
#[repr(C)]
pub(super) struct ArrayStream<C: Chunk> {
    device_type: C::Prefix,
    get_schema: Option<Callback<C, FFI_ArrowSchema>>,
    get_next: Option<Callback<C, C>>,
    get_last_error: Option<unsafe extern "C" fn(*mut Self) -> *const c_char>,
    release: Option<unsafe extern "C" fn(*mut Self)>,
    private_data: *mut c_void,
}

// SAFETY: the interface lets any thread use a stream, as long as only one does at a time.
unsafe impl<C: Chunk> Send for ArrayStream<C> {}

impl<C: Chunk> Struct for ArrayStream<C> {
    const NAME: &'static CStr = C::STREAM_NAME;
    fn released() -> Self {
        // SAFETY: it has only a number, optional functions and a pointer.
        unsafe { std::mem::zeroed() }
    }
    fn is_live(&self) -> bool {
        self.release.is_some()
    }
}

impl<C: Chunk> Drop for ArrayStream<C> {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: the stream is live, and this is its own callback.
            unsafe { release(self) }
        }
    }
}

/// A capsule that releases `value` when it is freed, unless a consumer has moved it out.
pub(super) fn wrap<S: Struct>(py: Python<'_>, value: S) -> PyResult<Bound<'_, PyAny>> {
    owner::capsule_owning(py, value, S::NAME)
}

/// Gives `visit` the struct in a capsule, unless it has been moved out. No other thread of ours can
/// move it meanwhile.
fn open<S: Struct, T>(
    capsule: &Bound<'_, PyAny>,
    visit: impl FnOnce(NonNull<S>) -> T,
) -> PyResult<T> {
    let name = S::NAME.to_string_lossy();
    let value = (capsule.cast::<PyCapsule>().ok())
        .and_then(|capsule| capsule.pointer_checked(Some(S::NAME)).ok())
        .ok_or_else(|| wrong_type(capsule, &format!("a capsule named \"{name}\"")))?
        .cast::<S>();
    // SAFETY: a capsule of this name holds such a struct.
    let is_unused = || value.is_aligned() && unsafe { value.as_ref() }.is_live();
    with_critical_section(capsule, || is_unused().then(|| visit(value)))
        .ok_or_else(|| refusal(format!("the {name} capsule has been used; export a new one")))
}

/// Moves the struct out of a capsule, which then has nothing to release.
pub(super) fn consume<S: Struct>(capsule: &Bound<'_, PyAny>) -> PyResult<S> {
    // SAFETY: Arrow's structs may be moved, if the old place is marked as released.
    open(capsule, |value| unsafe { value.replace(S::released()) })
}

/// The schema in a capsule that stays its caller's.
pub(super) fn peek<'a>(capsule: &'a Bound<'_, PyAny>) -> PyResult<&'a FFI_ArrowSchema> {
    // SAFETY: the capsule keeps the struct's memory, and we never move a schema out of one.
    open(capsule, |schema| unsafe { schema.as_ref() })
}

// arrow-rs keeps the fields private, and its accessors panic at NULL or at bad text. So these are
// looked at first, where the C data interface has fixed them: the numbers count fields of 8 bytes.
const FORMAT: usize = 0;
const NAME: usize = 1;
const SCHEMA_CHILDREN: usize = 5;
const BUFFERS: usize = 5;
const ARRAY_CHILDREN: usize = 6;

fn pointer_in<S: Struct>(value: &S, field: usize) -> *const c_void {
    assert!(field < size_of::<S>() / 8);
    // SAFETY: the field is inside the struct, which has no padding.
    unsafe { ptr::from_ref(value).cast::<*const c_void>().add(field).read() }
}

/// Whether the list of children in `field`, which is said to have one, really starts with one.
fn has_first_child<S: Struct>(value: &S, field: usize) -> bool {
    let children = pointer_in(value, field).cast::<*const S>();
    // SAFETY: a list of one child has one pointer.
    !children.is_null() && !unsafe { children.read_unaligned() }.is_null()
}

/// The format of a schema, whose name can then be asked for too.
pub(super) fn format_of(schema: &FFI_ArrowSchema) -> PyResult<&str> {
    let is_text = |field| {
        let text = pointer_in(schema, field);
        // SAFETY: a schema's format and name are C strings, where it has them.
        (!text.is_null()).then(|| unsafe { CStr::from_ptr(text.cast()) }.to_str().is_ok())
    };
    if !schema.is_live() || is_text(FORMAT) != Some(true) || is_text(NAME) == Some(false) {
        return Err(malformed("a schema is released, or its format or name is no UTF-8 text"));
    }
    Ok(schema.format())
}

pub(super) fn item_schema(list: &FFI_ArrowSchema) -> PyResult<&FFI_ArrowSchema> {
    const CHILD_COUNT: usize = 4;
    if pointer_in(list, CHILD_COUNT).addr() != 1 || !has_first_child(list, SCHEMA_CHILDREN) {
        return Err(malformed("a list's schema needs exactly one child"));
    }
    Ok(list.child(0))
}

/// One level of a producer's array.
#[derive(Clone, Copy)]
pub(super) struct Node<'a, 'py> {
    pub array: &'a FFI_ArrowArray,
    pub device: Device,
    /// The capsule of the outermost level, which releases all of them.
    holder: &'a Bound<'py, PyAny>,
}

impl Node<'_, '_> {
    /// `read` of the outermost level. The array lasts as long as any of its buffers.
    pub(super) fn with_root<T, E: From<PyErr>>(
        py: Python<'_>,
        root: DeviceArray,
        read: impl FnOnce(Node<'_, '_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let (device, holder) = (root.arrive()?, wrap(py, root.array)?);
        // SAFETY: the capsule is ours alone, and outlives the node.
        let array = open(&holder, |array| unsafe { array.as_ref() })?;
        read(Node { array, device, holder: &holder })
    }

    pub(super) fn items(self) -> PyResult<Self> {
        if self.array.num_children() != 1 || !has_first_child(self.array, ARRAY_CHILDREN) {
            return Err(malformed("a list needs exactly one child"));
        }
        Ok(Self { array: self.array.child(0), ..self })
    }

    /// These bytes of a buffer, read-only, or `None` if the array has no such buffer.
    ///
    /// # Safety
    /// The array's type, offset and length must imply that the buffer has these bytes.
    pub(super) unsafe fn bytes(self, buffer: usize, range: Range<usize>) -> Result<Option<Tensor>> {
        if buffer >= self.array.num_buffers() || pointer_in(self.array, BUFFERS).is_null() {
            return Ok(None);
        }
        let start = self.array.buffer(buffer).cast_mut();
        if start.is_null() || start.addr().checked_add(range.end).is_none() {
            return Ok(None);
        }
        let owner = owner::holding(self.holder.clone());
        let memory = Memory::host(start, range.end, owner);
        // SAFETY: the buffer has the bytes of `range`, and the holder keeps them.
        let bytes = unsafe {
            Tensor::over(
                Memory { readonly: true, device: self.device, ..memory },
                &[range.end],
                DType::U8,
            )
        }?;
        bytes.arrived_on(Stream::LEGACY)?;
        // On some devices the start is a handle, to which nothing can be added.
        bytes.slice(&[(range.start..).into()]).map(Some)
    }
}

pub(super) fn schema_of<C: Chunk>(
    py: Python<'_>,
    stream: &mut ArrayStream<C>,
) -> PyResult<FFI_ArrowSchema> {
    ask(py, stream, stream.get_schema)
}

pub(super) fn next_chunk<C: Chunk>(
    py: Python<'_>,
    stream: &mut ArrayStream<C>,
) -> PyResult<Option<C>> {
    Ok(Some(ask(py, stream, stream.get_next)?).filter(Struct::is_live))
}

/// The interpreter is let go, since a producer may wait for threads of its own that need it.
fn ask<C: Chunk, S: Struct>(
    py: Python<'_>,
    stream: &mut ArrayStream<C>,
    callback: Option<Callback<C, S>>,
) -> PyResult<S> {
    let callback = callback.ok_or_else(|| malformed("the stream lacks a callback"))?;
    let mut answer = S::released();
    // SAFETY: the callback is this stream's, which is live.
    let code = py.detach(|| unsafe { callback(&raw mut *stream, &raw mut answer) });
    if code == 0 {
        return Ok(answer);
    }
    // After a failure the struct's contents mean nothing, so it must not be released.
    std::mem::forget(answer);
    // SAFETY: the last call has failed, and the text lasts until the next.
    let message = stream.get_last_error.and_then(|last_error| unsafe {
        let text = last_error(stream);
        (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
    });
    let message = message.unwrap_or_else(|| std::io::Error::from_raw_os_error(code).to_string());
    Err(refusal(format!(
        "the Arrow stream failed with \"{message}\"; mend its source and read it anew"
    )))
}

/// The bytes of a contiguous tensor, which a consumer may release on any thread. Unless they are on the
/// host, they must not be read through the buffer.
pub(super) fn buffer_over(tensor: Tensor) -> Buffer {
    assert!(tensor.is_contiguous());

    struct Lent(Option<Tensor>);

    impl Drop for Lent {
        fn drop(&mut self) {
            called_from_c(|| self.0 = None);
        }
    }

    let len = tensor.nbytes();
    let Some(first) = NonNull::new(tensor.data_ptr().cast()).filter(|_| len > 0) else {
        // Unlike an empty slice of bytes, this is aligned for every type.
        return MutableBuffer::new(0).into();
    };
    let owner = Arc::new(AssertUnwindSafe(Lent(Some(tensor))));
    // SAFETY: the owner holds the tensor, and so its bytes.
    unsafe { Buffer::from_custom_allocation(first, len, owner) }
}
