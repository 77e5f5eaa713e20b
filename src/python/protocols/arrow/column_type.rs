//! Arrow's types as dtypes and axes.

use arrow_schema::DataType;
use arrow_schema::ffi::FFI_ArrowSchema;
use pyo3::PyResult;
use serde_json::Value;

use super::structs::{format_of, item_schema};
use super::{Declined, malformed};
use crate::DType;
use crate::layout::check_rank;

/// Each type of element that Arrow has, with its format.
const ELEMENTS: [(DType, &str, DataType); 12] = [
    (DType::BOOL, "b", DataType::Boolean),
    (DType::I8, "c", DataType::Int8),
    (DType::I16, "s", DataType::Int16),
    (DType::I32, "i", DataType::Int32),
    (DType::I64, "l", DataType::Int64),
    (DType::U8, "C", DataType::UInt8),
    (DType::U16, "S", DataType::UInt16),
    (DType::U32, "I", DataType::UInt32),
    (DType::U64, "L", DataType::UInt64),
    (DType::F16, "e", DataType::Float16),
    (DType::F32, "f", DataType::Float32),
    (DType::F64, "g", DataType::Float64),
];

pub(super) fn arrow_type_of(dtype: DType) -> Option<DataType> {
    ELEMENTS.into_iter().find(|element| element.0 == dtype).map(|element| element.2)
}

/// Numbers or bools, inside any number of lists.
pub(super) struct ColumnType {
    pub dtype: DType,
    /// The size of the lists at each level, outermost first.
    pub list_sizes: Vec<usize>,
    /// The extents of a row as it is stored. A list has one, and a fixed-shape tensor any number.
    pub row_shape: Vec<usize>,
    /// Axis i of the tensor is stored axis `order[i]`. Axis 0 is the rows.
    pub order: Vec<isize>,
}

impl ColumnType {
    /// Lists of varying length are taken only if the `shape` of the whole column is known.
    pub(super) fn of(schema: &FFI_ArrowSchema, shape: Option<&[usize]>) -> Result<Self, Declined> {
        let (mut schema, mut list_sizes, mut row_shape) = (schema, Vec::new(), Vec::new());
        let mut order = vec![0];
        loop {
            // Counting the lists too ends a schema that contains itself.
            check_rank(order.len().max(list_sizes.len()))?;
            let (format, first_axis) = (format_of(schema)?, order.len());
            if schema.dictionary().is_some() {
                return Err(declined("dictionary codes", "decode it first"));
            }
            let tensor = tensor_type_of(schema)?;
            let size = match (format.strip_prefix("+w:"), shape) {
                (Some(size), _) => (size.parse::<i32>().ok())
                    .and_then(|size| usize::try_from(size).ok())
                    .ok_or_else(|| malformed(format!("{format:?} gives no list size")))?,
                _ if tensor.is_some() => {
                    return Err(malformed("a fixed-shape tensor is no fixed-size list").into());
                }
                (None, Some(shape)) if matches!(format, "+l" | "+L") => {
                    shape.get(first_axis).copied().unwrap_or(0)
                }
                _ => {
                    let element = ELEMENTS.into_iter().find(|element| element.1 == format);
                    let (dtype, ..) = element.ok_or_else(|| not_numbers(format))?;
                    return Ok(Self { dtype, list_sizes, row_shape, order });
                }
            };
            let TensorType { shape, permutation } =
                tensor.unwrap_or(TensorType { shape: vec![size], permutation: vec![0] });
            if shape.iter().try_fold(1, |len: usize, &extent| len.checked_mul(extent)) != Some(size)
            {
                let problem = format!("tensors of shape {shape:?} lie in lists of {size}");
                return Err(malformed(problem).into());
            }
            order.extend(permutation.iter().map(|axis| (first_axis + axis) as isize));
            row_shape.extend(shape);
            list_sizes.push(size);
            schema = item_schema(schema)?;
        }
    }

    pub(super) fn stored_shape(&self, rows: usize) -> Vec<usize> {
        [&[rows], &*self.row_shape].concat()
    }

    pub(super) fn shape(&self, rows: usize) -> Vec<usize> {
        let stored = self.stored_shape(rows);
        self.order.iter().map(|&axis| stored[axis as usize]).collect()
    }
}

struct TensorType {
    shape: Vec<usize>,
    permutation: Vec<usize>,
}

/// Any other extension type is declined, as its storage need not be its values.
fn tensor_type_of(schema: &FFI_ArrowSchema) -> Result<Option<TensorType>, Declined> {
    const REMEDY: &str = "pass its storage, if that holds the numbers you mean";
    let metadata =
        schema.metadata().map_err(|_| declined("a type with binary metadata", REMEDY))?;
    match metadata.get("ARROW:extension:name").map(String::as_str) {
        None => Ok(None),
        Some("arrow.fixed_shape_tensor") => {
            let text = metadata.get("ARROW:extension:metadata").map_or("", String::as_str);
            Ok(Some(parse_tensor_type(text)?))
        }
        Some(name) => Err(declined(&format!("the extension type {name}"), REMEDY)),
    }
}

fn parse_tensor_type(text: &str) -> PyResult<TensorType> {
    let numbers = |list: &Value| -> Option<Vec<usize>> {
        list.as_array()?.iter().map(|number| usize::try_from(number.as_u64()?).ok()).collect()
    };
    let parse = || {
        let fields: Value = serde_json::from_str(text).ok()?;
        let shape = numbers(&fields["shape"])?;
        // arrow-rs has written the key in the plural.
        let given = ["permutation", "permutations"].map(|key| &fields[key]);
        let permutation = match given.into_iter().find(|list| !list.is_null()) {
            Some(list) => numbers(list)?,
            None => (0..shape.len()).collect(),
        };
        let mut sorted = permutation.clone();
        sorted.sort_unstable();
        sorted.into_iter().eq(0..shape.len()).then_some(TensorType { shape, permutation })
    };
    parse().ok_or_else(|| malformed(format!("'{text}' gives no tensor's shape and permutation")))
}

fn declined(what: &str, remedy: &'static str) -> Declined {
    Declined::Type { what: what.into(), remedy }
}

fn not_numbers(format: &str) -> Declined {
    const NUMBERS: &str = "pass an array of numbers";
    const CAST: &str = "cast it to integers or floats first";
    match format {
        "+l" | "+L" | "+vl" | "+vL" => declined(
            "nested lists that may vary in length",
            "cast it to a fixed-size list if they do not",
        ),
        "+s" => declined("nested structs, such as a table's rows", "pass one column at a time"),
        "u" | "U" | "vu" => declined("strings", NUMBERS),
        "z" | "Z" | "vz" => declined("binary strings", NUMBERS),
        "n" => declined("nulls", NUMBERS),
        _ if format.starts_with("d:") => declined("decimals", CAST),
        _ if format.starts_with('t') => declined("timestamps, dates or durations", CAST),
        _ => declined(&format!("the format {format:?}"), NUMBERS),
    }
}
