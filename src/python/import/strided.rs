//! Memory described the NumPy way, with strides in bytes.

use pyo3::prelude::*;

use crate::copy::Encoding;
use crate::dlpack::Dialect;
use crate::ffi::{DLTensor, DlpackFlags};
use crate::handover::Source;
use crate::layout::{PerAxis, check_rank};
use crate::python::lifetime;
use crate::python::typestr::Stored;
use crate::{DType, Device, Tensor};

pub(in crate::python) struct Strided<'a> {
    pub data: *mut u8,
    pub device: Device,
    pub stored: Stored,
    pub shape: &'a [isize],
    /// As long as the shape; `None` for row-major order.
    pub byte_strides: Option<&'a [isize]>,
    pub readonly: bool,
}

impl Strided<'_> {
    /// Validates the description like any import, and keeps `holder` alive with the result.
    ///
    /// # Safety
    /// If the description is valid, `holder` must keep the memory that it describes alive.
    #[inline(always)]
    pub(in crate::python) unsafe fn into_source(
        self,
        holder: Bound<'_, PyAny>,
    ) -> PyResult<Source> {
        check_rank(self.shape.len())?;
        let (dtype, swapped) = self.stored;
        let size = dtype.size() as isize;
        debug_assert!(dtype.size().is_power_of_two());

        let byte_strides = self.byte_strides.unwrap_or_default();
        let is_ragged =
            |(&extent, &stride): (&isize, &isize)| extent > 1 && stride & (size - 1) != 0;
        let is_byte_strided =
            self.shape.iter().zip(byte_strides).any(is_ragged) && !self.shape.contains(&0);
        let shift = if is_byte_strided { 0 } else { size.trailing_zeros() };
        let mut strides = PerAxis::new();
        strides.extend(byte_strides.iter().map(|stride| stride >> shift));

        let raw = DLTensor {
            data: self.data.cast(),
            device: self.device.into(),
            ndim: self.shape.len() as i32,
            dtype: if is_byte_strided { DType::U8 } else { dtype }.into(),
            shape: self.shape.as_ptr().cast_mut().cast(),
            strides: if strides.len() == self.shape.len() {
                strides.as_mut_ptr().cast()
            } else {
                std::ptr::null_mut()
            },
            byte_offset: 0,
        };
        let mut flags = DlpackFlags::empty();
        flags.set(DlpackFlags::READ_ONLY, self.readonly);
        flags.set(DlpackFlags::IS_SUBBYTE_TYPE_PADDED, dtype.is_padded());
        // SAFETY: the arrays have `ndim` entries, and the caller vouches for the memory.
        let tensor =
            unsafe { Tensor::adopt(&raw, Dialect::Versioned(flags), lifetime::owner(holder)) }?;
        let encoding =
            Encoding { swapped, byte_strided: is_byte_strided.then_some(dtype), ..Encoding::PLAIN };
        Ok(Source { encoding, ..tensor.into() })
    }
}
