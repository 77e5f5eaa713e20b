//! The fuzzer's bytes as a descriptor and a list of steps. Most values are sensible, and any can
//! be nonsense.

use arbitrary::{Arbitrary, Result, Unstructured};
use dlbridge::ffi::{DLDataType, DLDataTypeCode};
use dlbridge::{DType, Index};

/// Mostly small, and sometimes near a power of two or the end of the range.
#[derive(Debug, Clone, Copy)]
pub struct Number(pub isize);

impl Arbitrary<'_> for Number {
    fn arbitrary(input: &mut Unstructured<'_>) -> Result<Self> {
        Ok(Self(match input.arbitrary::<u8>()? {
            byte @ ..160 => [1, 2, 3, 0, -1, 4, 1, -2, 8, 5][usize::from(byte) % 10],
            byte @ 160..224 => isize::from(byte) - 160,
            224..240 => input.arbitrary::<i8>()?.into(),
            240..244 => input.arbitrary::<i16>()?.into(),
            byte @ 244..254 => {
                let power = 1isize << (input.arbitrary::<u8>()? % 64);
                let near = power.wrapping_add(isize::from(byte) % 3 - 1);
                if byte % 2 == 0 { near } else { near.wrapping_neg() }
            }
            _ => input.arbitrary()?,
        }))
    }
}

/// A few values, and sometimes about as many as a tensor can have axes.
#[derive(Debug, Clone)]
pub struct Few<T>(pub Vec<T>);

impl<'a, T: Arbitrary<'a>> Arbitrary<'a> for Few<T> {
    fn arbitrary(input: &mut Unstructured<'a>) -> Result<Self> {
        let len = match input.arbitrary::<u8>()? {
            byte @ ..252 => byte % 6,
            byte => byte - 190,
        };
        (0..len).map(|_| input.arbitrary()).collect::<Result<_>>().map(Self)
    }
}

impl Few<Number> {
    pub fn signed(&self) -> Vec<isize> {
        self.0.iter().map(|number| number.0).collect()
    }

    pub fn extents(&self) -> Vec<usize> {
        self.0.iter().map(|number| number.0 as usize).collect()
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Type {
    pub raw: DLDataType,
    pub is_padded: bool,
}

impl Arbitrary<'_> for Type {
    fn arbitrary(input: &mut Unstructured<'_>) -> Result<Self> {
        let [first, second] = input.arbitrary::<[u8; 2]>()?;
        let widths: &[u8] = match first % 19 {
            0 | 1 => &[8, 16, 32, 64, 1, 2, 4],
            2 => &[16, 32, 64],
            3 | 5 => &[32, 64, 128],
            4 => &[16],
            15 | 16 => &[6],
            17 => &[4],
            18 => &[32],
            _ => &[8],
        };
        let (code, bits) = (first % 19, widths[usize::from(first / 19) % widths.len()]);
        let (code, bits, lanes) = match second {
            ..200 => (code, bits, 1),
            200..250 => (code, bits, u16::from(second % 9)),
            250..253 => (code, bits, input.arbitrary()?),
            _ => input.arbitrary()?,
        };
        let raw = DLDataType::new(DLDataTypeCode(code), bits, lanes);
        Ok(Self { raw, is_padded: second % 4 == 3 })
    }
}

impl Type {
    pub fn known(self) -> Option<DType> {
        let dtype = DType::try_from(self.raw).ok()?;
        Some(if self.is_padded { dtype.padded() } else { dtype })
    }
}

#[derive(Debug, Clone, Copy, Arbitrary)]
pub enum Entry {
    At(Number),
    Slice(Option<Number>, Option<Number>, Number),
    Step(Number),
    Ellipsis,
    NewAxis,
}

impl From<Entry> for Index {
    fn from(entry: Entry) -> Self {
        match entry {
            Entry::At(at) => Self::At(at.0),
            Entry::Slice(start, stop, step) => {
                Self::Slice { start: start.map(|at| at.0), stop: stop.map(|at| at.0), step: step.0 }
            }
            Entry::Step(step) => Self::step(step.0),
            Entry::Ellipsis => Self::Ellipsis,
            Entry::NewAxis => Self::NewAxis,
        }
    }
}

/// A field of the descriptor that is wrong, or merely unusual.
#[derive(Debug, Clone, Copy, PartialEq, Arbitrary)]
pub enum Oddity {
    Version(u32, u32),
    Rank(i32),
    NullShape,
    MisalignedShape,
    NullData,
    ByteOffset(u64),
    Device(u8, i8),
    ReadOnly,
    Copied,
}

#[derive(Debug, Arbitrary)]
pub struct Descriptor {
    pub dtype: Type,
    /// The extent and stride of each axis.
    pub axes: Few<(Number, Number)>,
    pub has_strides: bool,
    pub is_legacy: bool,
    pub misalignment: u8,
    pub seed: u8,
    pub oddity: Option<Oddity>,
}

#[derive(Debug, Arbitrary)]
pub enum View {
    Slice(Few<Entry>),
    Permute(Few<Number>),
    SwapAxes(Number, Number),
    Transposed,
    Squeeze(Number),
    Unsqueeze(Number),
    Broadcast(Few<Number>),
    Collapsed,
    Reshape(Few<Number>),
    Flatten(Number, Number),
    FlattenTo(Number),
    FlattenAround(Number, Number),
    As(Type),
    Reinterpret(Few<Number>, Type),
    ReadOnly,
    Export,
    ExportLegacy,
    /// Through a managed tensor that dlbridge does not know as its own.
    RoundTrip,
}

#[derive(Debug, Arbitrary)]
pub enum Step {
    View(View),
    /// Goes on from an earlier view.
    Return(u8),
    Copy,
    Cast(Type),
    /// Joins the tensor to itself.
    Concat(Number),
    /// Overwrites the tensor with an earlier view.
    Assign(u8),
    Fill(i8),
}
