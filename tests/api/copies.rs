//! When the copying operations copy, and when they refuse.

use dlbridge::{Complex, DType, Device, DeviceKind, Index, Tensor};
use proptest::prelude::*;

use crate::support::producer::unreadable;
use crate::support::{assert_fails, numbered, seeded};

#[test]
fn what_needs_no_copy_makes_none() {
    let tensor = Tensor::zeros(&[4, 6], DType::F32).unwrap();
    for same in [
        tensor.contiguous(),
        tensor.aligned(256),
        tensor.astype(DType::F32),
        tensor.to(Device::CPU),
        tensor.to_shape(&[-1]),
    ] {
        assert_eq!(same.unwrap().data_ptr(), tensor.data_ptr());
    }
    let copy = tensor.to_readonly().copy().unwrap();
    assert!(copy.data_ptr() != tensor.data_ptr() && !copy.is_readonly());
}

#[test]
fn realigning_and_reshaping_copy_where_they_must() {
    let shifted = Tensor::zeros(&[4], DType::I32).unwrap().slice(&[(1..).into()]).unwrap();
    let aligned = shifted.aligned(4096).unwrap();
    assert!(aligned.data_ptr().addr().is_multiple_of(4096) && aligned.equals(&shifted).unwrap());
    assert_fails!(shifted.aligned(3), InvalidArgument { .. });
    let flat = numbered(&[2, 3]).transposed().to_shape(&[6]).unwrap();
    assert_eq!(flat.as_slice::<i32>().unwrap(), [0, 3, 1, 4, 2, 5]);
}

#[test]
fn the_source_is_broadcast() {
    let mut grid = Tensor::zeros(&[2, 3], DType::I32).unwrap();
    for (shape, expected) in
        [(&[1, 1, 3][..], [0, 1, 2, 0, 1, 2]), (&[2, 1], [0, 0, 0, 1, 1, 1]), (&[], [0; 6])]
    {
        grid.get_mut().unwrap().copy_from(&numbered(shape)).unwrap();
        assert_eq!(grid.as_slice::<i32>().unwrap(), expected);
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn overlapping_copies_act_as_if_through_a_temporary(
        side in 1..40isize, corners in prop::array::uniform4(0..4isize), flips: bool, transposes: bool, casts: bool,
    ) {
        let whole = numbered(&[44, 44]);
        let block = |top: isize, left: isize| whole.slice(&[(top..top + side).into(), (left..left + side).into()]).unwrap();
        let src = block(corners[0], corners[1]).slice(&[Index::step(if flips { -1 } else { 1 })]).unwrap();
        let src = if transposes { src.transposed() } else { src };
        let dst = block(corners[2], corners[3]).view(if casts { DType::F32 } else { DType::I32 }).unwrap();

        let mut expected: Vec<_> = (0..44 * 44).collect();
        for (value, at) in src.iter::<i32>().unwrap().zip(block(corners[2], corners[3]).iter::<i32>().unwrap()) {
            expected[at as usize] = if casts { (value as f32).to_bits() as i32 } else { value };
        }
        // SAFETY: nothing else uses the memory, and the source may overlap.
        unsafe { dst.assume_exclusive() }.unwrap().copy_from(&src).unwrap();
        assert_eq!(whole.as_slice::<i32>().unwrap(), expected);
    }
}

#[test]
fn a_refused_write_changes_nothing() {
    let mut tensor = numbered(&[2, 3]);
    let mut writer = tensor.get_mut().unwrap();
    assert_fails!(writer.copy_from(&numbered(&[2])), ShapeMismatch { .. });
    assert_fails!(writer.copy_from(&numbered(&[2, 2, 3])), ShapeMismatch { .. });
    assert_fails!(
        writer.copy_from(&Tensor::from_array(Complex::new(1.0, 0.0))),
        UnsupportedCast { .. }
    );
    let remote = unreadable(Device::new(DeviceKind::Vulkan, 0), &[2, 3], 0);
    assert_fails!(writer.copy_from(&remote), UnreachableDevice { .. });
    assert_fails!(writer.copy_from_bytes(&[9; 23]), SizeMismatch { found: 23, expected: 24 });
    assert_fails!(writer.fill(1i64 << 31), InvalidArgument { .. });
    assert_fails!(writer.fill(Complex::new(1.0, 0.0)), UnsupportedCast { .. });
    assert_fails!(writer.set(&[2, 0], 9), IndexOutOfRange { .. });
    assert_fails!(writer.set(&[0, 0], 9.0), DTypeMismatch { .. });
    drop(writer);
    assert_eq!(tensor.as_slice::<i32>().unwrap(), [0, 1, 2, 3, 4, 5]);
}

#[test]
fn only_a_sole_plain_handle_may_write() {
    let mut tensor = numbered(&[4]);
    for other in [Tensor::clone, Tensor::transposed, Tensor::to_readonly] {
        let _other = other(&tensor);
        assert_fails!(tensor.get_mut(), Shared);
        assert_fails!(tensor.transposed().get_mut(), Shared);
    }
    tensor.get_mut().unwrap().slice(&[Index::step(2)]).unwrap().fill(7).unwrap();
    assert_eq!(tensor.as_slice::<i32>().unwrap(), [7, 1, 7, 3]);
    assert_fails!(numbered(&[4]).to_readonly().get_mut(), ReadOnly);
    assert_fails!(numbered(&[4]).broadcast_to(&[2, 4]).unwrap().get_mut(), SelfOverlapping);
}

#[test]
fn two_parts_of_one_opaque_buffer_are_not_taken_for_the_same() {
    let buffer = unreadable(Device::new(DeviceKind::OpenCl, 0), &[2, 3], 0);
    let [first, second] = [0, 1].map(|row| buffer.slice(&[Index::At(row)]).unwrap());
    // SAFETY: nothing else uses the buffer.
    let mut writer = unsafe { first.assume_exclusive() }.unwrap();
    assert_fails!(writer.copy_from(&second), UnreachableDevice { .. });
}

#[test]
fn memory_that_cannot_be_had_is_an_error() {
    let vast = Tensor::from_array(0u8).broadcast_to(&[1 << 62]).unwrap();
    assert_fails!(vast.copy(), OutOfMemory { .. });
    assert_fails!(vast.to_vec::<u8>(), OutOfMemory { .. });
    assert_fails!(vast.astype(DType::F64), TooLarge { .. });
    assert_fails!(Tensor::concat([&vast; 5], 0), TooLarge { .. });
}

#[test]
fn concat_refuses_parts_that_do_not_go_together() {
    let grid = numbered(&[2, 3]);
    assert_fails!(Tensor::concat([], 0), InvalidArgument { .. });
    assert_fails!(Tensor::concat([&grid], 2), AxisOutOfRange { .. });
    assert_fails!(Tensor::concat([&grid, &numbered(&[2, 4])], 0), ShapeMismatch { .. });
    assert_fails!(Tensor::concat([&grid, &numbered(&[2])], 1), ShapeMismatch { .. });
    assert_fails!(
        Tensor::concat([&grid, &grid.view(DType::F32).unwrap()], 0),
        DTypeMismatch { .. }
    );
}

#[test]
fn sixty_four_axes_are_copied() {
    let shape: Vec<_> = (0..64).map(|axis| if axis % 5 == 0 { 2 } else { 1 }).collect();
    let reversed = numbered(&shape).transposed();
    assert!(reversed.iter::<i32>().unwrap().eq(reversed.to_vec::<i32>().unwrap()));
}
