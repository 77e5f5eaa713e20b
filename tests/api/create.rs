//! Making tensors, reading them, printing them and getting the memory back.

use std::sync::Arc;

use dlbridge::{DType, Index, Scalar, Tensor, TensorSpec};

use crate::support::{assert_fails, dtype, numbered};

#[test]
fn a_tensor_is_one_pointer_that_threads_can_share() {
    fn size_of_shareable<T: Send + Sync>() -> usize {
        size_of::<Option<T>>()
    }
    assert_eq!(size_of_shareable::<Tensor>(), size_of::<usize>());
}

#[test]
fn new_memory_is_aligned_and_zeros_are_zero() {
    for len in [1, 1000, 5 << 20] {
        let zeros = Tensor::zeros(&[len], DType::U8).unwrap();
        assert!(
            zeros.data_ptr().addr().is_multiple_of(256)
                && zeros.as_bytes().unwrap() == vec![0; len]
        );
        assert_eq!(Tensor::uninit(&[len], DType::U8).unwrap().as_dl_tensor().data.addr() % 256, 0);
        assert_eq!(
            Tensor::zeros_aligned(&[len], DType::U8, 1 << 16).unwrap().data_ptr().addr()
                % (1 << 16),
            0
        );
        assert!(
            Tensor::uninit_aligned(&[len], DType::F64, 1).unwrap().as_uninit_slice::<f64>().is_ok()
        );
    }
}

#[test]
fn impossible_tensors_are_refused() {
    assert_fails!(Tensor::zeros(&[1; 65], DType::U8), RankTooHigh { rank: 65 });
    assert_fails!(Tensor::zeros(&[1 << 32, 1 << 32], DType::U8), TooLarge { .. });
    assert_fails!(Tensor::zeros(&[0, usize::MAX], DType::U1), TooLarge { .. });
    assert_fails!(Tensor::zeros(&[1 << 62], DType::U8), OutOfMemory { .. });
    assert_fails!(Tensor::zeros_aligned(&[1], DType::U8, 1 << 63), OutOfMemory { .. });
    assert_fails!(Tensor::zeros_aligned(&[1], DType::U8, 0), InvalidArgument { .. });
    assert_fails!(
        Tensor::from_vec(vec![1u16; 5], &[2, 3]),
        SizeMismatch { found: 10, expected: 12 }
    );
    assert_fails!(
        Tensor::from_bytes(&[0; 3], &[3], DType::I4),
        SizeMismatch { found: 3, expected: 2 }
    );
    assert_fails!(TensorSpec::new(&[1 << 61], DType::F64), TooLarge { .. });
}

#[test]
fn a_spec_is_a_value() {
    let spec = numbered(&[1, 2, 3]).spec();
    assert_eq!(spec, TensorSpec::new(&[1, 2, 3], DType::I32).unwrap());
    assert_eq!((spec.len(), spec.nbytes(), spec.to_string().as_str()), (6, 24, "int32[1, 2, 3]"));
    assert!(spec.has_shape_up_to_leading_ones(&[1, 1, 1, 2, 3]));
    assert!(!spec.has_shape_up_to_leading_ones(&[2, 3, 1]));
}

#[test]
fn a_sole_handle_gives_its_vec_back_and_any_other_copies() {
    let made = || {
        let mut values = Vec::with_capacity(10);
        values.extend([1i32, 2, 3, 4]);
        (values.as_ptr(), Tensor::from_vec(values, &[2, 2]).unwrap())
    };
    let (address, tensor) = made();
    assert_eq!(tensor.data_ptr().addr(), address.addr());
    let flat = tensor.reshape(&[4]).unwrap();
    let tensor = tensor.try_into_vec::<i32>().expect_err("the view shares it");
    let copy = tensor.into_vec::<i32>().unwrap();
    assert_ne!(copy.as_ptr(), address);
    let values = flat.into_vec::<i32>().unwrap();
    assert_eq!((values.as_ptr(), values.capacity(), &values[..]), (address, 10, &[1, 2, 3, 4][..]));

    let transposed = made().1.transposed();
    assert_eq!(transposed.into_vec::<i32>().unwrap(), [1, 3, 2, 4]);
    let last_row = made().1.slice(&[Index::At(1)]).unwrap();
    assert_eq!(last_row.into_vec::<i32>().unwrap(), [3, 4]);
    let bytes = made().1.view(DType::U8).unwrap();
    assert!(bytes.try_into_vec::<u8>().is_err(), "a Vec<u8> would free it with another alignment");
    assert_fails!(made().1.into_vec::<f32>(), DTypeMismatch { .. });
}

#[test]
fn an_owner_lives_as_long_as_the_last_view() {
    let owner: Arc<[u8]> = Arc::new([1, 2, 3, 4]);
    assert_fails!(Tensor::from_owner(owner.clone(), &[5]), SizeMismatch { .. });
    let view = Tensor::from_owner(owner.clone(), &[2, 2]).unwrap().transposed();
    assert!(view.is_readonly() && view.data_ptr().addr() == owner.as_ptr().addr());
    assert_eq!(Arc::strong_count(&owner), 2);
    drop(view);
    assert_eq!(Arc::strong_count(&owner), 1);
}

#[test]
fn an_owner_with_its_elements_inline_can_be_written() {
    let mut tensor = Tensor::from_owner_mut([1u16, 2, 3], &[3]).unwrap();
    tensor.get_mut().unwrap().set(&[1], 9u16).unwrap();
    assert_eq!(tensor.as_slice::<u16>().unwrap(), [1, 9, 3]);
}

#[test]
fn safe_code_never_sees_an_invalid_bool() {
    let odd = Tensor::from_array([0u8, 1, 2]).view(DType::BOOL).unwrap();
    assert_fails!(odd.as_slice::<bool>(), InvalidArgument { .. });
    assert!(odd.iter::<bool>().unwrap().map(u8::from).eq([0, 1, 1]));
    assert!(odd.into_vec::<bool>().unwrap().into_iter().map(u8::from).eq([0, 1, 1]));
    let mut lent = Tensor::from_owner_mut(vec![true], &[1]).unwrap().view(DType::U8).unwrap();
    assert_fails!(lent.get_mut(), Shared);
}

#[test]
fn typed_access_checks_type_layout_and_alignment() {
    let grid = numbered(&[2, 3]);
    assert_fails!(grid.as_slice::<u32>(), DTypeMismatch { .. });
    assert_fails!(grid.transposed().as_slice::<i32>(), NotContiguous { .. });
    assert_fails!(grid.get::<i32>(&[0]), IndexCount { .. });
    assert_fails!(grid.get::<i32>(&[0, 3]), IndexOutOfRange { .. });
    assert_fails!(grid.item::<i32>(), InvalidArgument { .. });
    assert_eq!(Tensor::from_array([[[7i8]]]).item::<i8>().unwrap(), 7);
    assert!(Tensor::zeros(&[0, 3], DType::F64).unwrap().as_slice::<f64>().unwrap().is_empty());

    let bytes = Tensor::from_bytes(&[0, 1, 1], &[3], DType::U8).unwrap();
    let misaligned = bytes.slice(&[(1..).into()]).unwrap().view(DType::U16).unwrap();
    assert_fails!(misaligned.as_slice::<u16>(), Misaligned { alignment: 2, .. });
    assert_fails!(misaligned.iter::<u16>(), Misaligned { .. });
    assert_fails!(misaligned.get::<u16>(&[0]), Misaligned { .. });
    assert_eq!(misaligned.scalar(&[0]).unwrap(), Scalar::Int(257));
    assert_eq!(misaligned.to_vec::<u16>().unwrap(), [257]);
}

#[test]
fn a_preview_is_short_whatever_the_size() {
    assert_eq!(
        numbered(&[100]).to_string(),
        "Tensor([0, 1, 2, ..., 97, 98, 99], shape=[100], dtype=int32, device=cpu)"
    );
    assert_eq!(
        numbered(&[2]).view(dtype("int32x2")).unwrap().to_string(),
        "Tensor([(0, 1)], shape=[1], dtype=int32x2, device=cpu)"
    );
    assert!(numbered(&[3, 0]).to_string().starts_with("Tensor([], shape=[3, 0]"));
    assert!(Tensor::from_array(1u8).broadcast_to(&[2; 62]).unwrap().to_string().len() < 1000);
}
