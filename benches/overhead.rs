//! What an import, an export and a view cost, beside dlpark and ndarray.

mod support;

use std::hint::black_box;
use std::ptr;

use dlbridge::ffi::{DLManagedTensorVersioned, DlpackFlags, VERSION};
use dlbridge::{Index, Tensor};
use dlpark::allocation::dynamic::Initialized;
use dlpark::{TryFromDlpack, versioned};
use ndarray::{ArcArray, ArrayD, ArrayViewD, Axis, IxDyn, Slice};
use support::{best_times, is_full_run, print_header};

const ROUNDS: usize = 40;
const CALLS: usize = 20_000;

/// Prints one row, once both sides are seen to give the same answer.
fn compare(
    name: &str,
    peer: &str,
    mut ours: impl FnMut() -> usize,
    mut theirs: impl FnMut() -> usize,
) {
    fn repeat(calls: usize, call: &mut impl FnMut() -> usize) {
        (0..calls).for_each(|_| _ = black_box(call()));
    }
    assert_eq!(ours(), theirs(), "{name}");
    let calls = if is_full_run() { CALLS } else { 1 };
    let times =
        best_times(ROUNDS, [&mut || repeat(calls, &mut ours), &mut || repeat(calls, &mut theirs)]);
    let [ours, theirs] = times.map(|seconds| seconds * 1e9 / calls as f64);
    println!("| {name} | {ours:.0} | {peer} | {theirs:.0} | {:.2} |", theirs / ours);
}

/// Reads the innermost stride of an export and releases it, as a consumer would.
///
/// # Safety
/// `managed` must be a live export with strides and at least one axis, which the caller gives up.
unsafe fn consume(managed: *mut DLManagedTensorVersioned) -> usize {
    // SAFETY: passed on to the caller.
    unsafe {
        let DLManagedTensorVersioned { dl_tensor, deleter, .. } = black_box(managed).read();
        let stride = dl_tensor.strides.add(dl_tensor.ndim as usize - 1).read();
        deleter.expect("an export has a deleter")(managed);
        stride as usize
    }
}

fn exchange(shape: &[usize]) {
    let (rank, len) = (shape.len(), shape.iter().product());
    let tensor = Tensor::from_vec(vec![0f32; len], shape).unwrap();
    let mut foreign = DLManagedTensorVersioned {
        version: VERSION,
        manager_ctx: ptr::null_mut(),
        deleter: None,
        flags: DlpackFlags::empty(),
        dl_tensor: *tensor.as_dl_tensor(),
    };
    let foreign = &raw mut foreign;
    // SAFETY: `tensor` keeps the memory alive, and with no deleter the struct can be used again.
    let ours = || unsafe { Tensor::from_dlpack(black_box(foreign)) }.unwrap();
    // SAFETY: as above.
    let theirs = || unsafe { versioned::Dlpack::from_raw(black_box(foreign)) }.unwrap();
    compare(
        &format!("import and validate, {rank} axes"),
        "dlpark",
        || black_box(&ours()).ndim(),
        || {
            let managed = theirs();
            let validated = managed.validate().unwrap();
            black_box(&validated).shape().len()
        },
    );
    compare(
        &format!("import and read an element, {rank} axes"),
        "dlpark, ndarray",
        || ours().get::<f32>(&[0; 6][..rank]).unwrap() as usize,
        || {
            let managed = theirs();
            // SAFETY: nothing writes the memory.
            let view = unsafe { ArrayViewD::<f32>::try_from_dlpack(&managed, ()) }.unwrap();
            view[&[0; 6][..rank]] as usize
        },
    );
    compare(
        &format!("wrap a new Vec and export, {rank} axes"),
        "dlpark, ndarray",
        || {
            let tensor = Tensor::from_vec(vec![0f32; len], black_box(shape)).unwrap();
            // SAFETY: the export is given up.
            unsafe { consume(tensor.into_dlpack().as_ptr()) }
        },
        || {
            let array = ArrayD::from_shape_vec(black_box(shape), vec![0f32; len]).unwrap();
            let export: Initialized<DLManagedTensorVersioned> = Box::new(array).try_into().unwrap();
            // SAFETY: dlpark has described the array, and the export is given up.
            unsafe { consume(export.finish().into_raw()) }
        },
    );
}

/// The peer is `ArcArray`, whose views also keep their memory alive and have a run-time rank.
fn views(shape: &[usize]) {
    let (rank, len) = (shape.len(), shape.iter().product());
    let tensor = Tensor::from_vec(vec![0f32; len], shape).unwrap();
    let array = ArcArray::from_shape_vec(IxDyn(shape), vec![0f32; len]).unwrap();
    let (tensor, array) = (|| black_box(&tensor), || black_box(&array).clone());
    let ours = |view: Tensor| black_box(&view).shape()[0];
    let theirs = |view: ArcArray<f32, IxDyn>| black_box(&view).shape()[0];
    let name = |operation: &str| format!("{operation}, {rank} axes");
    compare(&name("clone"), "ndarray", || ours(tensor().clone()), || theirs(array()));
    compare(
        &name("transpose"),
        "ndarray",
        || ours(tensor().transposed()),
        || theirs(array().reversed_axes()),
    );
    compare(
        &name("slice"),
        "ndarray",
        || ours(tensor().slice(black_box(&[Index::step(2)])).unwrap()),
        || theirs(array().slice_axis_move(Axis(0), black_box(Slice::new(0, None, 2)))),
    );
    compare(
        &name("reshape"),
        "ndarray",
        || ours(tensor().reshape(black_box(&[2, len as isize / 2])).unwrap()),
        || theirs(array().into_shape_with_order(black_box(&[2, len / 2][..])).unwrap()),
    );
}

fn main() {
    print_header(&["Operation", "dlbridge, ns", "Peer", "Peer, ns", "Speed ratio"]);
    for shape in [&[8, 8][..], &[2; 6]] {
        exchange(shape);
        views(shape);
    }
}
