//! Memory described the NumPy way, with strides in bytes.

use pyo3::prelude::*;

use crate::copy::Encoding;
use crate::handover::Imported;
use crate::layout::{LayoutSink, check_rank};
use crate::python::owner;
use crate::python::values::typestr::Stored;
use crate::storage::{Callback, Description, Draft, Owner};
use crate::{DType, Device, Result, Tensor};

pub(crate) struct Strided<'a> {
    pub data: *mut u8,
    pub device: Device,
    pub stored: Stored,
    pub shape: &'a [isize],
    /// As long as the shape; `None` for row-major order.
    pub byte_strides: Option<&'a [isize]>,
    pub readonly: bool,
}

impl Strided<'_> {
    /// Validates the description like any import.
    ///
    /// # Safety
    /// If the description is valid, `holder` must keep the memory that it describes alive.
    #[inline(always)]
    pub(crate) unsafe fn into_imported(self, holder: &Bound<'_, PyAny>) -> Result<Imported> {
        // SAFETY: the callback keeps the holder.
        unsafe { self.into_imported_with(|| owner::callback_holding(holder.clone())) }
    }

    /// # Safety
    /// As for [`into_imported`](Self::into_imported), of what `holder` gives.
    #[inline(always)]
    pub(crate) unsafe fn into_imported_with(
        self,
        holder: impl FnOnce() -> Callback,
    ) -> Result<Imported> {
        let Self { data, device, stored: (dtype, swapped), shape, byte_strides, readonly } = self;
        check_rank(shape.len())?;
        let size = dtype.size() as isize;
        debug_assert!(dtype.size().is_power_of_two());

        let (mut layout, mut is_byte_strided) = (Draft::with_capacity(shape.len()), false);
        if let Some(byte_strides) = byte_strides {
            for (&extent, &stride) in shape.iter().zip(byte_strides) {
                is_byte_strided |= extent > 1 && stride & (size - 1) != 0;
                layout.push((extent as usize, stride >> size.trailing_zeros()));
            }
            is_byte_strided = is_byte_strided && !layout.layout().is_empty();
            if is_byte_strided {
                layout.axes_mut().1.copy_from_slice(byte_strides);
            }
        } else {
            layout.set_contiguous(bytemuck::cast_slice(shape));
        }

        let shown = if is_byte_strided { DType::U8 } else { dtype };
        let description = Description { data, byte_offset: 0, device, dtype: shown, readonly };
        // SAFETY: the holder, which the owner keeps, keeps the memory.
        let tensor = unsafe { Tensor::validated(layout, description, || Owner::Lent(holder())) }?;
        let encoding =
            Encoding { swapped, byte_strided: is_byte_strided.then_some(dtype), ..Encoding::PLAIN };
        Ok(Imported::from(tensor).with_encoding(encoding))
    }
}
