//! What a kernel needs of a tensor, and whether a target shares or copies it.

use dlbridge::ffi::{DLTensor, DlpackFlags};
use dlbridge::{
    CopyMode, DType, Device, DeviceKind, ErrorKind, Index, Needs, Request, Strides, Target, Tensor,
};

use crate::support::producer::{describe, unreadable};
use crate::support::{assert_fails, numbered};

fn grid() -> Tensor {
    numbered(&[4, 6]).copy().unwrap()
}

fn columns(index: impl Into<Index>) -> Tensor {
    grid().slice(&[Index::Ellipsis, index.into()]).unwrap()
}

#[test]
fn each_need_is_checked() {
    let remote = || unreadable(Device::new(DeviceKind::Metal, 0), &[4, 6], 0);
    let any = Needs::new();
    for (needs, unfit, words) in [
        (any.dtype(DType::I32), grid().view(DType::U32).unwrap(), "have dtype int32"),
        (any.device(Device::CPU), remote(), "be on cpu"),
        (any.device_kind(DeviceKind::Cpu), remote(), "be on a cpu device"),
        (any.rank(2), numbered(&[4]), "have 2 axes"),
        (any.shape(&[-1, 6]), grid().transposed(), "have shape [-1, 6]"),
        (any.shape(&[-1, 6]), numbered(&[4, 6, 1]), "have shape [-1, 6]"),
        (any.non_empty(), numbered(&[4, 0]), "not be empty"),
        (any.contiguous(), columns(1..), "be contiguous"),
        (any.aligned(64), columns(1..), "be aligned to 64 bytes"),
        (any.writable(), grid().to_readonly(), "read-only"),
        (any.writable(), grid().broadcast_to(&[2, 4, 6]).unwrap(), "overlap"),
    ] {
        grid().check(&needs).unwrap();
        let message = unfit.check(&needs).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn one_error_lists_every_shortfall() {
    let needs = Needs::new().dtype(DType::F32).rank(2).contiguous().writable();
    let error = grid().transposed().to_readonly().check(&needs).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::UnmetNeeds { unmet, .. } if unmet.len() == 3));
}

/// Whether the target copies, having checked that deciding, preparing and forbidding all agree.
fn copies(target: &Target, tensor: &Tensor, request: Request) -> bool {
    let decision = target.decide(tensor, request).unwrap();
    let prepared = target.prepare(tensor, request).unwrap();
    assert_eq!(prepared.data_ptr() != tensor.data_ptr(), decision.copies(), "{decision}");
    assert_eq!((prepared.dtype(), prepared.device()), (decision.dtype(), decision.device()));
    assert!(prepared.equals(tensor).unwrap());
    assert_eq!(target.prepare(tensor, request.copy(CopyMode::Never)).is_err(), decision.copies());
    assert!(!target.decide(&prepared, request).unwrap().copies());
    decision.copies()
}

#[test]
fn a_target_shares_exactly_the_strides_that_it_reads() {
    let tensors = [
        grid(),
        grid().transposed(),
        columns(Index::step(2)),
        grid().broadcast_to(&[2, 4, 6]).unwrap(),
        columns(Index::step(-1)),
    ];
    for (strides, shared) in [
        (Strides::Contiguous, 1),
        (Strides::Dense, 2),
        (Strides::NonNegative, 4),
        (Strides::Any, 5),
    ] {
        let target = Target::new("kernel").strides(strides);
        for (position, tensor) in tensors.iter().enumerate() {
            assert_eq!(
                copies(&target, tensor, Request::new()),
                position >= shared,
                "{strides:?}, {tensor:?}"
            );
        }
    }
}

#[test]
fn alignment_write_access_and_requests_cause_one_copy() {
    let (target, plain) = (Target::new("kernel"), Request::new());
    assert!(copies(&target.clone().alignment(1024), &columns(1..), plain));
    let bytes = grid().view(DType::U8).unwrap().slice(&[Index::At(0), (1..9).into()]).unwrap();
    assert!(copies(&target, &bytes.view(DType::I32).unwrap(), plain));

    let (writer, readonly) = (target.clone().writes(), grid().to_readonly());
    assert!(copies(&writer, &readonly, plain));
    assert!(
        !copies(&writer, &readonly, plain.allow_readonly()) && !copies(&target, &readonly, plain)
    );

    assert!(copies(&target, &grid(), plain.dtype(DType::F64)));
    assert!(!copies(&target, &grid(), plain.dtype(DType::I32).device(Device::CPU)));
    assert!(target.decide(&grid(), plain.copy(CopyMode::Always)).unwrap().copies());
}

#[test]
fn packed_and_padded_stand_in_for_each_other() {
    let target = Target::new("kernel").dtypes([DType::I4.padded()]);
    assert!(copies(&target, &grid().astype(DType::I4).unwrap(), Request::new()));
}

#[test]
fn what_a_target_cannot_hold_is_refused() {
    let (target, plain) = (|| Target::new("kernel"), Request::new());
    assert_fails!(target().dtypes([DType::F32]).prepare(&grid(), plain), NotExchangeable { .. });
    assert_fails!(
        target().devices([DeviceKind::Metal]).prepare(&grid(), plain),
        NotExchangeable { .. }
    );
    assert_fails!(target().ranks(0..=1).prepare(&grid(), plain), NotExchangeable { .. });
    assert_fails!(target().alignment(48).prepare(&grid(), plain), InvalidArgument { .. });
    let remote = unreadable(Device::new(DeviceKind::Metal, 0), &[4, 6], 0).transposed();
    assert!(!target().decide(&remote, plain).unwrap().copies());
    assert_fails!(
        target().strides(Strides::Contiguous).decide(&remote, plain),
        UnreachableDevice { .. }
    );
}

#[test]
fn a_writer_gets_what_needs_call_writable() {
    let (writer, plain) = (Target::new("kernel").writes(), Request::new());
    let repeated = grid().slice(&[Index::At(0)]).unwrap().broadcast_to(&[3, 6]).unwrap();
    for tensor in [grid(), grid().transposed(), grid().to_readonly(), repeated.clone()] {
        let is_writable = tensor.check(&Needs::new().writable()).is_ok();
        assert_eq!(copies(&writer, &tensor, plain), !is_writable, "{tensor:?}");
        writer.prepare(&tensor, plain).unwrap().check(&Needs::new().writable()).unwrap();
    }
    assert!(!copies(&Target::new("reader"), &repeated, plain));
    assert!(!copies(&writer, &repeated, plain.allow_readonly()));
    assert_fails!(writer.prepare(&repeated, plain.copy(CopyMode::Never)), CopyRequired { .. });
}

#[test]
fn remedies_are_rusts() {
    let (target, plain) = (|| Target::new("kernel"), Request::new());
    let wide = grid().astype(DType::I64).unwrap();
    let refusals = [
        (target().dtypes([DType::F32]).prepare(&grid(), plain), "astype to a type that it has"),
        (target().dtypes([DType::F32, DType::I32]).prepare(&wide, plain), "such as int32"),
        (target().dtypes([DType::I32.with_lanes(2).unwrap()]).prepare(&grid(), plain), "with view"),
        (target().devices([DeviceKind::Metal]).prepare(&grid(), plain), "ask for a device"),
        (
            target().writes().prepare(&grid().to_readonly(), plain.copy(CopyMode::Never)),
            "CopyMode::IfNeeded",
        ),
        (
            target().dtypes([DType::F32]).prepare(&wide.astype(DType::COMPLEX64).unwrap(), plain),
            "no cast leads to one",
        ),
        (grid().transposed().reshape(&[-1]), "call to_shape"),
    ];
    for (result, remedy) in refusals {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(remedy) && !message.contains('='), "{message}");
    }
}

#[test]
fn pinned_memory_is_kept_where_it_is_needed_or_asked_for() {
    let mut values = [0f32; 24];
    let raw = describe(values.as_mut_ptr().cast(), DType::F32, &[4, 6], &[6, 1]);
    let raw = DLTensor { device: Device::PINNED.into(), ..raw };
    // SAFETY: the values outlive the tensor. They are only labelled as pinned, and nothing is copied.
    let pinned = unsafe { Tensor::from_unowned(&raw, DlpackFlags::empty()) }.unwrap();
    let plain = Request::new();
    let target =
        |kinds: &[_]| Target::new("kernel").strides(Strides::Contiguous).devices(kinds.to_vec());
    for (kinds, expected) in [
        (&[DeviceKind::CudaHost][..], Device::PINNED),
        (&[DeviceKind::CudaHost, DeviceKind::Cuda], Device::PINNED),
        (&[DeviceKind::CudaHost, DeviceKind::Cpu], Device::CPU),
    ] {
        assert_eq!(target(kinds).decide(&pinned.transposed(), plain).unwrap().device(), expected);
    }
    let (on_cpu, request) = (target(&[DeviceKind::Cpu]), plain.device(Device::PINNED));
    assert!(!on_cpu.decide(&pinned, request).unwrap().copies());
    let decision = on_cpu.decide(&grid(), request).unwrap();
    assert_eq!(decision.to_string(), "the device changes from cpu to cuda_host:0");
}
