//! Import and export in both ABIs, and who releases what.

use std::{ptr, thread};

use dlbridge::ffi::{DLManagedTensor, DLManagedTensorVersioned, DLTensor, DlpackFlags, VERSION};
use dlbridge::{DType, ErrorKind, Index, Tensor};

use crate::support::producer::{ABIS, Abi, Counter, import, per_axis};
use crate::support::{assert_fails, numbered};

type Edit = fn(&mut DLTensor);

#[test]
fn the_deleter_runs_once_after_the_last_view_on_any_thread() {
    for abi in ABIS {
        let (tensor, deleted) = import(abi, |_| ());
        let mut tensor = tensor.unwrap();
        assert_fails!(tensor.get_mut(), Shared);
        let column = tensor.transposed().slice(&[Index::At(2)]).unwrap();
        let clones = [(); 4].map(|()| tensor.clone());
        drop(tensor);
        for racer in clones
            .map(|clone| thread::spawn(move || (0..1000).for_each(|_| drop(clone.transposed()))))
        {
            racer.join().unwrap();
        }
        assert_eq!((column.to_vec::<i32>().unwrap(), deleted.get()), (vec![2, 5], 0));
        thread::spawn(move || drop(column)).join().unwrap();
        assert_eq!(deleted.get(), 1);
    }
}

#[test]
fn malformed_descriptors_are_refused_and_released() {
    let cases: &[(&str, Edit)] = &[
        ("ndim is -1", |raw| raw.ndim = -1),
        ("ndim is 65", |raw| raw.ndim = 65),
        ("shape is NULL", |raw| raw.shape = ptr::null_mut()),
        ("data is NULL", |raw| raw.data = ptr::null_mut()),
        ("misaligned", |raw| raw.shape = raw.shape.wrapping_byte_add(1)),
        ("misaligned", |raw| raw.strides = raw.strides.wrapping_byte_add(4)),
        ("negative extent", |raw| raw.shape = per_axis(&[2, -3])),
        ("negative extent", |raw| raw.shape = per_axis(&[0, -1])),
        ("too large", |raw| raw.shape = per_axis(&[1 << 32, 1 << 32])),
        ("too large", |raw| raw.shape = per_axis(&[1 << 61, 1])),
        ("outside", |raw| raw.strides = per_axis(&[i64::MAX, 1])),
        ("outside", |raw| raw.strides = per_axis(&[1, i64::MIN])),
        ("outside", |raw| raw.strides = per_axis(&[-(1 << 56), 1])),
        ("outside", |raw| raw.byte_offset = u64::MAX),
        ("no dtype", |raw| raw.dtype.code.0 = 99),
        ("no dtype", |raw| raw.dtype.bits = 0),
        ("no dtype", |raw| raw.dtype.bits = 24),
        ("no dtype", |raw| raw.dtype.lanes = 0),
        ("no dtype", |raw| raw.dtype.code.0 = 6),
        ("no device", |raw| raw.device.device_type.0 = 0),
        ("no device", |raw| (raw.device.device_type.0, raw.device.device_id) = (4, -1)),
    ];
    for (abi, (words, edit)) in cases.iter().flat_map(|case| ABIS.map(|abi| (abi, case))) {
        let (result, deleted) = import(abi, |managed| edit(&mut managed.dl_tensor));
        let error = result.map(drop).expect_err(words);
        assert!(
            matches!(error.kind(), ErrorKind::InvalidDescriptor { problem } if problem.contains(words)),
            "{error}"
        );
        assert_eq!(deleted.get(), 1, "{error}");
    }
    // SAFETY: NULL is allowed.
    unsafe {
        assert_fails!(Tensor::from_dlpack(ptr::null_mut()), InvalidDescriptor { .. });
        assert_fails!(Tensor::from_dlpack_legacy(ptr::null_mut()), InvalidDescriptor { .. });
    }
}

#[test]
fn unusual_but_valid_descriptors_are_read_correctly() {
    let cases: &[(&[i32], Edit)] = &[
        (&[0, 1, 2, 3, 4, 5], |raw| raw.strides = ptr::null_mut()),
        (&[2, 3, 4, 5, 6, 7], |raw| raw.byte_offset = 8),
        (&[5, 4, 3, 2, 1, 0], |raw| (raw.byte_offset, raw.strides) = (20, per_axis(&[-3, -1]))),
        (&[0, 0, 0, 1, 1, 1], |raw| raw.strides = per_axis(&[1, 0])),
        (&[0], |raw| (raw.ndim, raw.shape, raw.strides) = (0, ptr::null_mut(), ptr::null_mut())),
        (&[0], |raw| {
            (raw.ndim, raw.shape, raw.strides) = (64, per_axis(&[1; 64]), ptr::null_mut())
        }),
        (&[0, 1, 2], |raw| {
            (raw.shape, raw.strides) = (per_axis(&[1, 3]), per_axis(&[i64::MIN, 1]))
        }),
        (&[], |raw| (raw.shape, raw.data) = (per_axis(&[0, 3]), ptr::null_mut())),
        (&[], |raw| {
            (raw.shape, raw.strides) = (per_axis(&[5, 0]), per_axis(&[i64::MIN, i64::MAX]))
        }),
    ];
    for (abi, (values, edit)) in cases.iter().flat_map(|case| ABIS.map(|abi| (abi, case))) {
        let tensor = import(abi, |managed| edit(&mut managed.dl_tensor)).0.unwrap();
        assert_eq!(tensor.to_vec::<i32>().unwrap(), *values);
        assert!(tensor.iter::<i32>().unwrap().eq(values.iter().copied()));
        assert!(tensor.equals(&tensor.copy().unwrap()).unwrap());
        assert_eq!(tensor.collapsed().to_vec::<i32>().unwrap(), *values);
        assert_eq!(tensor.byte_offset(), 0);
    }
}

#[test]
fn any_minor_version_is_taken_and_no_other_major() {
    assert!(import(Abi::Versioned, |managed| managed.version.minor = 99).0.is_ok());
    for major in [0, 2] {
        let (result, deleted) = import(Abi::Versioned, |managed| managed.version.major = major);
        assert_fails!(result, UnsupportedVersion { .. });
        assert_eq!(deleted.get(), 1);
    }
}

#[test]
fn a_deleter_may_be_absent() {
    let owner = Tensor::from_array([3, 4]);
    let (dl_tensor, manager_ctx) = (*owner.as_dl_tensor(), ptr::null_mut());
    let (version, flags) = (VERSION, DlpackFlags::empty());
    let mut legacy = DLManagedTensor { dl_tensor, manager_ctx, deleter: None };
    let mut versioned =
        DLManagedTensorVersioned { version, manager_ctx, deleter: None, flags, dl_tensor };
    // SAFETY: the structs and the elements outlast the imports.
    let imports =
        unsafe { [Tensor::from_dlpack(&mut versioned), Tensor::from_dlpack_legacy(&mut legacy)] };
    for tensor in imports {
        assert_eq!(tensor.unwrap().get::<i32>(&[1]).unwrap(), 4);
    }
}

#[test]
fn one_block_is_exported_in_both_abis_and_released_even_through_a_copy_of_the_struct() {
    let (tensor, deleted) = import(Abi::Versioned, |_| ());
    let view = tensor.unwrap().transposed();
    let (data, versioned) = (view.data_ptr(), view.clone().into_dlpack());
    let legacy = view.into_dlpack_legacy().unwrap();
    // SAFETY: both exports are live until their deleters are called, once each.
    unsafe {
        let (mut versioned, mut legacy) = (versioned.read(), legacy.read());
        assert_eq!(
            (versioned.version.major, versioned.version.minor),
            (VERSION.major, VERSION.minor)
        );
        assert!(versioned.flags.is_empty());
        for raw in [versioned.dl_tensor, legacy.dl_tensor] {
            assert_eq!((raw.data.cast(), raw.ndim, raw.dtype), (data, 2, DType::I32.into()));
            assert_eq!(
                [raw.shape, raw.strides].map(|array| array.cast::<[i64; 2]>().read()),
                [[3, 2], [1, 3]]
            );
        }
        versioned.deleter.unwrap()(&mut versioned);
        assert_eq!(deleted.get(), 0);
        legacy.deleter.unwrap()(&mut legacy);
    }
    assert_eq!(deleted.get(), 1);
}

#[test]
fn an_altered_copy_of_an_export_is_imported_as_it_reads() {
    let (tensor, deleted) = import(Abi::Versioned, |_| ());
    // SAFETY: the copy stands for the export, describes part of it, and outlives the import.
    unsafe {
        let mut altered = tensor.unwrap().into_dlpack().read();
        altered.dl_tensor.ndim = 1;
        assert_eq!(Tensor::from_dlpack(&mut altered).unwrap().to_vec::<i32>().unwrap(), [0, 3]);
    }
    assert_eq!(deleted.get(), 1);
}

#[test]
fn our_own_export_comes_back_as_the_sole_handle() {
    // SAFETY: each export is live and given up.
    let mut tensor = unsafe {
        let tensor = Tensor::from_dlpack(numbered(&[3]).into_dlpack().as_ptr()).unwrap();
        Tensor::from_dlpack_legacy(tensor.into_dlpack_legacy().unwrap().as_ptr()).unwrap()
    };
    assert!(tensor.get_mut().is_ok());
}

#[test]
fn read_only_survives_views_and_export_and_a_legacy_consumer_gets_a_copy() {
    let (tensor, _) = import(Abi::Versioned, |managed| managed.flags = DlpackFlags::READ_ONLY);
    let view = tensor.unwrap().transposed().view(DType::U32).unwrap();
    assert_fails!(view.clone().into_dlpack_legacy(), CopyRequired { .. });
    // SAFETY: nothing is written, and each export is live and given up.
    unsafe {
        assert_fails!(view.assume_exclusive(), ReadOnly);
        let copy = Tensor::from_dlpack_legacy(view.to_dlpack_legacy().unwrap().as_ptr()).unwrap();
        assert!(copy.data_ptr() != view.data_ptr() && copy.equals(&view).unwrap());
        let managed = view.into_dlpack();
        assert!(managed.as_ref().flags.contains(DlpackFlags::READ_ONLY));
        assert!(Tensor::from_dlpack(managed.as_ptr()).unwrap().is_readonly());
    }
}

#[test]
fn foreign_memory_is_released_once_whether_taken_or_refused() {
    let memory = numbered(&[2, 3]);
    for (ndim, released_at_once) in [(2, 0), (-1, 1)] {
        let (raw, released) = (DLTensor { ndim, ..*memory.as_dl_tensor() }, Counter::default());
        let counter = released.clone();
        // SAFETY: `memory` outlives the result.
        let result =
            unsafe { Tensor::from_foreign(&raw, DlpackFlags::empty(), move || counter.bump()) };
        assert_eq!(released.get(), released_at_once);
        drop(result);
        assert_eq!(released.get(), 1);
    }
}

#[test]
fn a_panicking_release_stops_at_the_deleter() {
    struct PanicsWhenDropped;
    impl Drop for PanicsWhenDropped {
        fn drop(&mut self) {
            std::panic::resume_unwind(Box::new(()));
        }
    }
    let (memory, deleted) = import(Abi::Versioned, |_| ());
    let memory = memory.unwrap();
    let raw = *memory.as_dl_tensor();
    let release = move || {
        let _memory = memory;
        std::panic::resume_unwind(Box::new(PanicsWhenDropped))
    };
    // SAFETY: the closure keeps the memory, and the deleter is called once.
    unsafe {
        let managed =
            Tensor::from_foreign(&raw, DlpackFlags::empty(), release).unwrap().into_dlpack();
        managed.as_ref().deleter.unwrap()(managed.as_ptr());
    }
    assert_eq!(deleted.get(), 1);
}

/// What another framework does: wraps an export in a managed tensor of its own.
fn round_trip(tensor: Tensor) -> Tensor {
    unsafe extern "C" fn delete(wrapper: *mut DLManagedTensorVersioned) {
        // SAFETY: the wrapper is the box below, and owns the export in its context.
        unsafe {
            let inner = Box::from_raw(wrapper).manager_ctx.cast::<DLManagedTensorVersioned>();
            (*inner).deleter.unwrap()(inner);
        }
    }
    let inner = tensor.into_dlpack();
    // SAFETY: the export is live until the wrapper's deleter runs.
    unsafe {
        let wrapper = DLManagedTensorVersioned {
            manager_ctx: inner.as_ptr().cast(),
            deleter: Some(delete),
            ..inner.read()
        };
        Tensor::from_dlpack(Box::into_raw(Box::new(wrapper))).unwrap()
    }
}

#[test]
fn a_million_round_trips_or_views_are_released_on_a_small_stack() {
    let links: [fn(Tensor) -> Tensor; 3] =
        [round_trip, |tensor| tensor.transposed(), |tensor| round_trip(tensor.transposed())];
    for link in links {
        let (tensor, deleted) = import(Abi::Versioned, |_| ());
        let last = (0..1_000_000).fold(tensor.unwrap(), |tensor, _| link(tensor));
        assert_eq!((last.get::<i32>(&[1, 2]).unwrap(), deleted.get()), (5, 0));
        thread::Builder::new()
            .stack_size(64 << 10)
            .spawn(move || drop(last))
            .unwrap()
            .join()
            .unwrap();
        assert_eq!(deleted.get(), 1);
    }
}
