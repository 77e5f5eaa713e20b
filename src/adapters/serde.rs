//! A tensor's values in any serde format.

use std::fmt;

use serde::de::{self, Deserializer, SeqAccess, Visitor};
use serde::ser::{self, Serializer};
use serde::{Deserialize, Serialize};

use crate::error::during;
use crate::layout::PerAxis;
use crate::{DType, DTypeKind, Device, ErrorKind, Result, Tensor};

#[cfg(target_endian = "big")]
compile_error!("the serde form is little-endian, so the `serde` feature needs such a target");

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename = "Tensor", deny_unknown_fields)]
struct Form<Data> {
    /// First, so that a later form is refused for its version and not for its other fields.
    #[serde(deserialize_with = "known_version")]
    version: u32,
    dtype: String,
    shape: PerAxis<usize>,
    data: Data,
}

fn known_version<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    match u32::deserialize(deserializer)? {
        VERSION => Ok(VERSION),
        other => Err(de::Error::custom(format!(
            "deserialize: the tensor has version {other} of the form, not {VERSION}; use the \
             release of dlbridge that wrote it"
        ))),
    }
}

/// Writes the struct `Tensor { version, dtype, shape, data }`: the number 1, the data type's name,
/// the extents, and the elements as little-endian bytes in row-major order.
///
/// A view writes only its own elements, and a device tensor goes through the host.
impl Serialize for Tensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // The last byte of packed elements may also hold their neighbours, and a bool any byte.
        let is_exact = !self.dtype().is_packed() && self.dtype().kind() != DTypeKind::Bool;
        let is_ready = is_exact && self.device().is_host_accessible() && self.is_contiguous();
        let gathered;
        let bytes = if is_ready {
            during("serialize", || self.as_bytes()).map_err(ser::Error::custom)?
        } else {
            gathered = during("serialize", || self.to_bytes()).map_err(ser::Error::custom)?;
            &gathered
        };
        let (dtype, shape) = (self.dtype().to_string(), self.shape().iter().copied().collect());
        Form { version: VERSION, dtype, shape, data: Written(bytes) }.serialize(serializer)
    }
}

/// Gives a contiguous, writable host tensor.
///
/// The data type and shape are checked as on an import, and against the length of the data. Memory
/// is allocated only for bytes that have arrived, whatever size the input claims.
///
/// ```
/// # use dlbridge::Tensor;
/// let text = r#"{"version": 1, "dtype": "int16", "shape": [2], "data": [1, 0, 0, 1]}"#;
/// assert_eq!(serde_json::from_str::<Tensor>(text)?.as_slice::<i16>()?, [1, 256]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
impl<'de> Deserialize<'de> for Tensor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Form { dtype, shape, data: AlignedBytes(bytes), .. } = Form::deserialize(deserializer)?;
        during("deserialize", || bytes.holding_exactly(&shape, dtype.parse()?))
            .map_err(de::Error::custom)
    }
}

struct Written<'a>(&'a [u8]);

impl Serialize for Written<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

/// Bytes, in memory that is aligned for any data type.
struct AlignedBytes(Tensor);

impl<'de> Deserialize<'de> for AlignedBytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Asked for borrowed bytes, some formats refuse more than fit in their scratch buffer.
        deserializer.deserialize_byte_buf(BytesVisitor)
    }
}

struct BytesVisitor;

impl<'de> Visitor<'de> for BytesVisitor {
    type Value = AlignedBytes;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a tensor's bytes")
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<AlignedBytes, E> {
        let tensor = during("deserialize", || Tensor::from_bytes(bytes, &[bytes.len()], DType::U8));
        tensor.map(AlignedBytes).map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut sequence: A) -> Result<AlignedBytes, A::Error> {
        // The size hint is the input's own claim, so it reserves nothing.
        let mut bytes = Vec::new();
        while let Some(byte) = sequence.next_element()? {
            bytes.try_reserve(1).map_err(|_| {
                let bytes = 2 * bytes.len();
                de::Error::custom(ErrorKind::OutOfMemory { bytes, device: Device::CPU })
            })?;
            bytes.push(byte);
        }
        self.visit_bytes(&bytes)
    }
}
