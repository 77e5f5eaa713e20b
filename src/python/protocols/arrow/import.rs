//! Taking a column: one chunk is shared, and several are joined in one copy.

use std::ops::Range;

use arrow_buffer::bit_chunk_iterator::{BitChunks, UnalignedBitChunk};
use arrow_data::ffi::FFI_ArrowArray;
use pyo3::prelude::*;

use super::column_type::{ColumnType, List};
use super::structs::{self, ArrayStream, Chunk, DeviceArray, Node};
use super::{Declined, malformed};
use crate::allocate::Placement;
use crate::copy::{Encoding, Join, check_cast};
use crate::handover::Imported;
use crate::layout::checked_size;
use crate::python::heap;
use crate::python::protocols::{Copies, Options, buffer};
use crate::python::values::errors::{copy_required, wrong_type};
use crate::python::work::run_on;
use crate::storage::{Contents, try_push, try_with_capacity};
use crate::{DType, Device, Element, Result, Tensor};

const SEVERAL_CHUNKS: &str = "the Arrow array is in several chunks";
const BITS: &str = "Arrow packs booleans into bits";

/// The buffers of a level. A fixed-size list has only the first, and any other has offsets for values.
const VALIDITY: usize = 0;
const VALUES: usize = 1;

type Read = fn(&Bound<'_, PyAny>, Options) -> Result<(ColumnType, Vec<Tensor>), Declined>;

/// Those for devices come first, as the others would copy to the host.
const METHODS: [(&str, Read); 4] = [
    ("__arrow_c_device_array__", read_array::<DeviceArray>),
    ("__arrow_c_array__", read_array::<FFI_ArrowArray>),
    ("__arrow_c_device_stream__", read_stream::<DeviceArray>),
    ("__arrow_c_stream__", read_stream::<FFI_ArrowArray>),
];

fn method_of<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<(Bound<'py, PyAny>, Read)>> {
    let find = |(name, read)| Some(object.getattr_opt(name).transpose()?.map(|it| (it, read)));
    METHODS.into_iter().find_map(find).transpose()
}

pub(crate) fn is_column(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(method_of(object)?.is_some())
}

pub(crate) fn take(column: &Bound<'_, PyAny>, options: Options) -> Result<Imported, Declined> {
    let py = column.py();
    let (method, read) = method_of(column)?.ok_or_else(|| wrong_type(column, "an Arrow column"))?;
    let (kind, mut chunks) = read(&method.call0()?, options)?;
    let reason = match chunks.len() {
        0 => "the Arrow array has no chunk to share",
        _ if kind.dtype == DType::BOOL => BITS,
        1 => return Ok(Imported::from(chunks.remove(0)).frozen()),
        _ => SEVERAL_CHUNKS,
    };
    if options.copies == Copies::Forbidden {
        return Err(copy_required(py, reason, None).into());
    }
    let dtype = options.dtype.unwrap_or(kind.dtype);
    let rows = chunks.iter().map(|chunk| chunk.shape()[0]).fold(0, usize::saturating_add);
    if options.foresees() {
        check_cast(kind.dtype, dtype)?;
        return Ok(Imported::foreseen(&kind.shape(rows), dtype, reason)?);
    }
    for chunk in &chunks {
        options.checks.require(py, &chunk.clone().into(), dtype)?;
    }
    let device = chunks.first().map_or(Device::CPU, |chunk| chunk.device().for_copies());
    let joined = allocate(column, &kind.shape(rows), Placement::new(dtype, device))?;
    if !chunks.is_empty() {
        run_on(py, joined.nbytes(), device, || {
            let parts = Join::concat(chunks.iter().map(|chunk| (chunk, Encoding::PLAIN)), 0)?;
            // SAFETY: the memory is new, and nobody else has it yet.
            parts.write_to(&mut unsafe { joined.assume_exclusive() }?)
        })?;
    }
    Ok(Imported::from(joined).copied(reason))
}

/// Memory for the joined `column`, which is yet to be written.
///
/// pyarrow's pool keeps the pages of what it has freed, such as a file's buffers or the last column.
/// Fresh ones would take longer to fault in than to fill.
fn allocate(column: &Bound<'_, PyAny>, shape: &[usize], place: Placement) -> PyResult<Tensor> {
    let dtype = place.dtype;
    let (_, nbytes) = checked_size(shape, dtype)?;
    if column.get_type().module()? == "pyarrow.lib"
        && place.device == Device::CPU
        && nbytes > 0
        && Contents::may_be_uninitialized(dtype)
    {
        let memory = column.py().import("pyarrow")?.call_method1("allocate_buffer", (nbytes,))?;
        return Ok(buffer::bytes_of(&memory)?.reinterpret(shape, dtype)?);
    }
    Ok(place.allocate(shape, Contents::Uninitialized)?)
}

fn read_array<C: Chunk>(
    capsules: &Bound<'_, PyAny>,
    _: Options,
) -> Result<(ColumnType, Vec<Tensor>), Declined> {
    let (schema, array): (Bound<'_, PyAny>, Bound<'_, PyAny>) =
        capsules.extract().map_err(|_| {
            wrong_type(capsules, "an object whose __arrow_c_array__ returns two capsules")
        })?;
    let mut kind = ColumnType::of(structs::peek(&schema)?)?;
    let chunk = read_chunk(capsules.py(), structs::consume::<C>(&array)?.into(), &mut kind)?;
    Ok((kind, vec![chunk]))
}

/// A chunk without rows is kept only if there is no other.
fn read_stream<C: Chunk>(
    capsule: &Bound<'_, PyAny>,
    options: Options,
) -> Result<(ColumnType, Vec<Tensor>), Declined> {
    let (py, mut stream) = (capsule.py(), structs::consume::<ArrayStream<C>>(capsule)?);
    let mut kind = ColumnType::of(&structs::schema_of(py, &mut stream)?)?;
    let mut chunks = Vec::<Tensor>::new();
    while let Some(array) = structs::next_chunk(py, &mut stream)? {
        py.check_signals().and(heap::require_reserve())?;
        let chunk = read_chunk(py, array.into(), &mut kind)?;
        chunks.pop_if(|last| last.shape()[0] == 0);
        if chunks.is_empty() || chunk.shape()[0] > 0 {
            try_push(&mut chunks, chunk)?;
        }
        if chunks.len() > 1 && options.copies == Copies::Forbidden {
            break;
        }
    }
    Ok((kind, chunks))
}

/// Bools come as `uint1`. `kind` learns the sizes of its lists from the first that it meets.
fn read_chunk(
    py: Python<'_>,
    array: DeviceArray,
    kind: &mut ColumnType,
) -> Result<Tensor, Declined> {
    Node::with_root(py, array, |mut node| {
        let rows = node.array.len();
        let mut shown = 0..rows;
        for list in &mut kind.lists {
            let place = place_without_nulls(node, shown, 1 + usize::from(list.offsets.is_some()))?;
            shown = match list.offsets {
                Some(DType::I32) => items_of::<i32>(node, place, list)?,
                Some(_) => items_of::<i64>(node, place, list)?,
                None => scaled(place, list.size())?,
            };
            node = node.items()?;
        }
        let place = place_without_nulls(node, shown, 2)?;
        let values = read_values(node, place, kind.dtype)?;
        let dtype = if kind.dtype == DType::BOOL { DType::U1 } else { kind.dtype };
        let (stored, order) = kind.storage(rows);
        Ok(values.reinterpret(&stored, dtype)?.permute(&order)?)
    })
}

/// The items of the lists at `place`, which have offsets of type `T` and must all have one length.
fn items_of<T: Element + Into<i64>>(
    node: Node<'_, '_>,
    place: Range<usize>,
    list: &mut List,
) -> Result<Range<usize>, Declined> {
    if place.is_empty() {
        return Ok(0..0);
    }
    let offsets = read_values(node, place.start..place.end + 1, T::DTYPE)?.view(T::DTYPE)?;
    let offsets = offsets.to_slice::<T>()?;
    let at = |index: usize| {
        usize::try_from(offsets[index].into()).map_err(|_| malformed("a list's offset is negative"))
    };
    let length = |pair: &[T]| pair[1].into().wrapping_sub(pair[0].into());
    let first =
        at(1)?.checked_sub(at(0)?).ok_or_else(|| malformed("a list ends before it starts"))?;
    let size = *list.size.get_or_insert(first);
    if let Some(other) = offsets.windows(2).map(length).find(|&length| length != size as i64) {
        return Err(Declined::Ragged(size, other));
    }
    // So the differences have not wrapped.
    scaled(0..place.len(), size)?;
    Ok(at(0)?..at(place.len())?)
}

fn scaled(range: Range<usize>, factor: usize) -> PyResult<Range<usize>> {
    let end = range.end.checked_mul(factor).filter(|&end| isize::try_from(end).is_ok());
    let end = end.ok_or_else(|| malformed("an array is larger than any memory"))?;
    Ok(range.start * factor..end)
}

/// Where the entries that are `shown` lie in this level's buffers, of which it must have so many.
fn place_without_nulls(
    node: Node<'_, '_>,
    shown: Range<usize>,
    buffers: usize,
) -> Result<Range<usize>, Declined> {
    let array = node.array;
    let (offset, len) = (array.offset() as isize, array.len() as isize);
    let problem = if array.is_released() {
        "a list's child is released".into()
    } else if offset < 0 || len < 0 || offset.checked_add(len).is_none() {
        format!("an array has offset {offset} and length {len}")
    } else if array.num_buffers() != buffers {
        format!(
            "an array has {} buffers, where its type has {buffers}",
            array.num_buffers() as isize
        )
    } else if shown.end > array.len() && !shown.is_empty() {
        format!("a list needs {} items, and its child has {len}", shown.end)
    } else {
        if shown.is_empty() {
            return Ok(0..0);
        }
        let place = array.offset() + shown.start..array.offset() + shown.end;
        return if has_nulls(node, &place)? { Err(Declined::Nulls) } else { Ok(place) };
    };
    Err(malformed(problem).into())
}

/// The count may be unknown, and is for the whole level, of which a parent may show only a part.
fn has_nulls(node: Node<'_, '_>, place: &Range<usize>) -> PyResult<bool> {
    let count = node.array.null_count_opt();
    if count == Some(0) {
        return Ok(false);
    }
    // SAFETY: the place is within the array, whose bitmap has a bit for each entry.
    match unsafe { node.bytes(VALIDITY, bytes_of_bits(place)) }? {
        Some(bitmap) => {
            let bitmap = bitmap.to_slice::<u8>()?;
            let bits = UnalignedBitChunk::new(&bitmap, place.start % 8, place.len());
            Ok(bits.count_ones() != place.len())
        }
        None if count.is_none() => Ok(false),
        None => Err(malformed("an array counts nulls, and has no bitmap of them")),
    }
}

fn bytes_of_bits(bits: &Range<usize>) -> Range<usize> {
    bits.start / 8..bits.end.div_ceil(8)
}

/// Memory that starts with the values at `place`, which is within the array.
fn read_values(node: Node<'_, '_>, place: Range<usize>, dtype: DType) -> PyResult<Tensor> {
    if place.is_empty() {
        return Ok(Placement::new(dtype, node.device.for_copies())
            .allocate(&[0], Contents::Zeros)?
            .to_readonly());
    }
    let is_bits = dtype == DType::BOOL;
    let range = if is_bits { bytes_of_bits(&place) } else { scaled(place.clone(), dtype.size())? };
    // SAFETY: the array has a value of this type for each entry, and a list has one more offset.
    let bytes = unsafe { node.bytes(VALUES, range) }?
        .ok_or_else(|| malformed("an array has entries, and no buffer of values"))?;
    if !is_bits || place.start.is_multiple_of(8) {
        return Ok(bytes);
    }
    // A tensor cannot start inside a byte.
    let bytes = bytes.to_slice::<u8>()?;
    let (bits, len) = (BitChunks::new(&bytes, place.start % 8, place.len()), place.len() / 64 + 1);
    let mut shifted = try_with_capacity(len)?;
    shifted.extend(bits.iter_padded().map(u64::to_le));
    Ok(Tensor::from_vec(shifted, &[len])?.to(node.device.for_copies())?)
}
