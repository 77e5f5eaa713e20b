use std::sync::Arc;

use dlbridge::ffi::{DLManagedTensor, DLManagedTensorVersioned, DlpackFlags};
use dlbridge::{ErrorKind, Index, Tensor};
use dlpark::allocation::dynamic::Initialized;
use dlpark::{Managed, ManagedTensorBase, legacy, versioned};
use ndarray::{Array2, array};

fn made_by_dlpark<M: ManagedTensorBase>(array: Array2<i32>) -> Managed<M> {
    // SAFETY: dlpark has described an array that it owns.
    unsafe { Initialized::try_from(Box::new(array)).unwrap().finish() }
}

#[test]
fn dlparks_tensors_come_in_without_a_copy() {
    let (new, old) = (array![[1, 2], [3, 4]].reversed_axes(), array![[5, 6]]);
    let addresses = [new.as_ptr().addr(), old.as_ptr().addr()];
    // SAFETY: each owns its array.
    let (new, old) = unsafe {
        (
            Tensor::from_dlpark(made_by_dlpark::<DLManagedTensorVersioned>(new)).unwrap(),
            Tensor::from_dlpark_legacy(made_by_dlpark::<DLManagedTensor>(old)).unwrap(),
        )
    };
    assert_eq!([new.data_ptr().addr(), old.data_ptr().addr()], addresses);
    assert_eq!(new.to_vec::<i32>().unwrap(), [1, 3, 2, 4]);
    assert_eq!(old.to_vec::<i32>().unwrap(), [5, 6]);
}

#[test]
fn tensors_go_out_in_both_abis_without_a_copy() {
    let tensor = Tensor::from_array([[1, 2, 3], [4, 5, 6]]).slice(&[Index::step(-1)]).unwrap();
    let new = versioned::Dlpack::from(tensor.clone());
    let old = legacy::Dlpack::try_from(tensor.clone()).unwrap();
    for seen in [new.validate().unwrap(), old.validate().unwrap()] {
        assert_eq!(seen.data_ptr().addr(), tensor.data_ptr().addr());
        assert_eq!((seen.shape(), seen.strides().unwrap()), (&[2, 3][..], &[-3, 1][..]));
    }
    // `validate_mut` borrows the struct mutably, so it must not be the one that `tensor` reads.
    assert_ne!(new.validate().unwrap().shape().as_ptr().addr(), tensor.shape().as_ptr().addr());
}

#[test]
fn read_only_is_kept_or_refused_and_the_owner_is_released() {
    let owner: Arc<[u8]> = Arc::new([1, 2]);
    let tensor = Tensor::from_owner(owner.clone(), &[2]).unwrap();
    let refusal = legacy::Dlpack::try_from(tensor.clone()).err().unwrap();
    assert!(matches!(refusal.kind(), ErrorKind::CopyRequired { .. }));
    let managed = versioned::Dlpack::from(tensor);
    assert_eq!((managed.flags(), Arc::strong_count(&owner)), (DlpackFlags::READ_ONLY, 2));
    drop(managed);
    assert_eq!(Arc::strong_count(&owner), 1);
}
