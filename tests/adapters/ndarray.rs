use dlbridge::ffi::{DLTensor, DlpackFlags};
use dlbridge::{DType, Device, ErrorKind, Index, Tensor};
use ndarray::{Array, Array3, ArrayD, Axis, Ix0, Ix1, Ix2, Ix3, IxDyn, Slice, array, s};

/// Every order of the axes, with every mix of steps.
fn layouts() -> impl Iterator<Item = Array3<i32>> {
    let orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
    orders.into_iter().flat_map(|order| {
        (0..125).map(move |choice| {
            let mut array = Array::from_iter(0..60).into_shape_with_order((3, 4, 5)).unwrap();
            for axis in 0..3 {
                let step = [1, -1, 2, -2, 7][choice / 5usize.pow(axis as u32) % 5];
                array.slice_axis_inplace(Axis(axis), Slice::new(0, None, step));
            }
            array.permuted_axes(order)
        })
    })
}

/// A tensor over `values` with hand-made strides.
fn strided(values: &mut [i32], mut shape: [i64; 2], mut strides: [i64; 2]) -> Tensor {
    let raw = DLTensor {
        data: values.as_mut_ptr().cast(),
        device: Device::CPU.into(),
        ndim: 2,
        dtype: DType::I32.into(),
        shape: shape.as_mut_ptr(),
        strides: strides.as_mut_ptr(),
        byte_offset: 0,
    };
    // SAFETY: each test keeps its values for longer than the tensor.
    unsafe { Tensor::from_unowned(&raw, DlpackFlags::empty()) }.unwrap()
}

#[test]
fn every_layout_is_shared_both_ways() {
    let mut moved_back = 0;
    for array in layouts() {
        let (expected, first) = (array.as_standard_layout().into_owned(), array.as_ptr());
        let shows_start = array.iter().any(|&value| value == 0);
        let mut tensor = Tensor::try_from(array).unwrap();
        assert_eq!(tensor.data_ptr().addr(), first.addr());
        assert_eq!(tensor.to_vec::<i32>().unwrap(), expected.as_slice().unwrap());

        let view = tensor.as_ndarray::<i32, Ix3>().unwrap();
        assert_eq!((view.as_ptr(), view), (first, expected.view()));

        let mut writer = tensor.get_mut().unwrap();
        writer.as_ndarray_mut::<i32, Ix3>().unwrap().zip_mut_with(&expected, |a, b| *a += b);
        drop(writer);

        let back = tensor.into_ndarray::<i32, Ix3>().unwrap();
        assert_eq!(back, expected * 2);
        assert_eq!(back.as_ptr() == first, shows_start);
        moved_back += usize::from(shows_start);
    }
    assert!(moved_back > 100);
}

#[test]
fn a_shared_or_broadcast_tensor_is_copied_out() {
    let tensor = Tensor::try_from(array![1, 2]).unwrap();
    let copy = tensor.clone().into_ndarray::<i32, Ix1>().unwrap();
    assert_ne!(copy.as_ptr().addr(), tensor.data_ptr().addr());
    let repeated = tensor.broadcast_to(&[2, 2]).unwrap();
    drop(tensor);
    assert_eq!(repeated.as_ndarray::<i32, Ix2>().unwrap().strides(), [0, 1]);
    assert_eq!(repeated.into_ndarray::<i32, Ix2>().unwrap(), array![[1, 2], [1, 2]]);
}

#[test]
fn views_and_shared_arrays_come_in_without_a_copy() {
    let mut array = array![[1, 2, 3], [4, 5, 6]];
    // SAFETY: the array is left alone while each tensor lives.
    unsafe {
        let tensor = Tensor::from_ndarray_view(array.slice(s![..;-1, 1..])).unwrap();
        assert!(tensor.is_readonly() && tensor.iter::<i32>().unwrap().eq([5, 6, 2, 3]));
        drop(tensor);
        let tensor = Tensor::from_ndarray_view_mut(array.slice_mut(s![.., ..;-2])).unwrap();
        tensor.assume_exclusive().unwrap().fill(0).unwrap();
    }
    assert_eq!(array, array![[0, 2, 0], [0, 5, 0]]);

    let mut shared = array.into_shared();
    let tensor = Tensor::try_from(shared.clone()).unwrap();
    assert_eq!((tensor.data_ptr().addr(), tensor.is_readonly()), (shared.as_ptr().addr(), true));
    shared.fill(9);
    assert_eq!(tensor.get::<i32>(&[1, 1]).unwrap(), 5);
}

#[test]
fn empty_and_zero_dimensional_tensors_convert() {
    let empty = Tensor::zeros(&[3, 0], DType::F64).unwrap().slice(&[Index::step(-1)]).unwrap();
    assert_eq!(empty.as_ndarray::<f64, Ix2>().unwrap().dim(), (3, 0));
    let empty = Tensor::try_from(empty.into_ndarray::<f64, IxDyn>().unwrap()).unwrap();
    assert_eq!(empty.shape(), [3, 0]);
    let scalar = Tensor::try_from(ndarray::arr0(7u8)).unwrap();
    assert_eq!(scalar.into_ndarray::<u8, Ix0>().unwrap().into_scalar(), 7);
}

#[test]
fn hand_made_strides_keep_ndarrays_invariants() {
    let mut values = [0, 1, 2, 3, 4, 5, 6, 7];
    let unused_stride = strided(&mut values, [1, 3], [i64::MIN, 2]);
    assert_eq!(unused_stride.as_ndarray::<i32, Ix2>().unwrap(), array![[0, 2, 4]]);

    let interleaved = strided(&mut values, [3, 2], [2, 3]);
    assert_eq!(interleaved.as_ndarray::<i32, Ix2>().unwrap(), array![[0, 3], [2, 5], [4, 7]]);
    // SAFETY: nothing else uses the values.
    let mut writer = unsafe { interleaved.assume_exclusive() }.unwrap();
    let refusal = writer.as_ndarray_mut::<i32, Ix2>().unwrap_err();
    assert!(matches!(refusal.kind(), ErrorKind::CopyRequired { .. }));
}

#[test]
fn invalid_bools_never_reach_ndarray() {
    let bools = |bytes: [u8; 3]| Tensor::from_array(bytes).view(DType::BOOL).unwrap();
    assert!(bools([1, 2, 0]).as_ndarray::<bool, Ix1>().is_err());
    assert!(bools([1, 2, 0]).get_mut().unwrap().as_ndarray_mut::<bool, Ix1>().is_err());
    assert_eq!(bools([1, 2, 0]).into_ndarray::<bool, Ix1>().unwrap(), array![true, true, false]);

    // The invalid byte lies in a gap, which a view skips but an owned array's `Vec` would hold.
    let ends = bools([1, 2, 0]).slice(&[Index::step(2)]).unwrap();
    assert_eq!(ends.as_ndarray::<bool, Ix1>().unwrap(), array![true, false]);
    let (buffer, _) = ends.into_ndarray::<bool, Ix1>().unwrap().into_raw_vec_and_offset();
    assert_eq!(buffer, [true, false]);

    let vast = bools([1, 0, 1]).broadcast_to(&[1 << 50, 3]).unwrap();
    assert!(vast.as_ndarray::<bool, Ix2>().unwrap()[[1 << 49, 2]]);
}

#[test]
fn mismatches_are_errors() {
    let tensor = Tensor::zeros(&[9], DType::U8).unwrap();
    let error = tensor.as_ndarray::<u8, Ix2>().unwrap_err();
    assert!(error.to_string().starts_with("as_ndarray: the tensor has 1 axes, not 2"), "{error}");
    let error = tensor.clone().into_ndarray::<i8, Ix1>().unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::DTypeMismatch { .. }));
    let shifted = tensor.slice(&[(1..).into()]).unwrap().view(DType::U32).unwrap();
    let error = shifted.as_ndarray::<u32, Ix1>().unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::Misaligned { .. }));
    assert_eq!(shifted.into_ndarray::<u32, Ix1>().unwrap(), array![0, 0]);
    let error = Tensor::try_from(ArrayD::<u8>::zeros(vec![1; 65])).unwrap_err();
    assert_eq!(error.kind(), &ErrorKind::RankTooHigh { rank: 65 });
}
