//! Strided copies into existing row-major memory, beside strided-perm and ndarray.
//!
//! strided-perm gets as many threads as dlbridge. ndarray's `assign` has one.

mod support;

use dlbridge::{Element, Tensor, num_threads};
use ndarray::{ArrayViewD, ArrayViewMutD};
use strided_view::{StridedView, StridedViewMut};
use support::{best_times, is_full_run, print_header};
use threadteam::{Exec, Pool};

const ROUNDS: usize = 7;
/// The longest extent when only the results are checked.
const SMALL_EXTENT: usize = 20;

/// Prints one row for a row-major array of `shape` whose axes are put in `order`.
fn compare<T: Element + From<u8> + PartialEq>(
    pool: &Pool,
    name: &str,
    shape: &[usize],
    order: &[usize],
) {
    let limit = if is_full_run() { usize::MAX } else { SMALL_EXTENT };
    let shape: Vec<_> = shape.iter().map(|&extent| extent.min(limit)).collect();
    let len = shape.iter().product();
    let values = (0..len).map(|at: usize| T::from((at % 251) as u8)).collect();
    let tensor = Tensor::from_vec::<T>(values, &shape).unwrap();
    let values = tensor.as_slice::<T>().unwrap();

    let src = tensor.permute(&order.iter().map(|&axis| axis as isize).collect::<Vec<_>>()).unwrap();
    let strided = StridedView::new(values, src.shape(), src.strides(), 0).unwrap();
    let array = ArrayViewD::from_shape(shape, values).unwrap().permuted_axes(order);

    // All three outputs come from the same allocator, so none has better pages or alignment.
    let [ours, mut by_strided, mut by_ndarray] = [(); 3].map(|()| vec![T::from(255); len]);
    let mut dst = Tensor::from_vec(ours, src.shape()).unwrap();
    let row_major = dst.strides().to_vec();
    let times = best_times(
        ROUNDS,
        [
            &mut || dst.get_mut().unwrap().copy_from(&src).unwrap(),
            &mut || {
                let mut dst =
                    StridedViewMut::new(&mut by_strided, src.shape(), &row_major, 0).unwrap();
                strided_perm::copy_into(
                    &mut dst,
                    &strided,
                    Exec::new(pool, num_threads()).unwrap(),
                )
                .unwrap();
            },
            &mut || ArrayViewMutD::from_shape(src.shape(), &mut by_ndarray).unwrap().assign(&array),
        ],
    );
    assert!(dst.as_slice::<T>().unwrap() == by_ndarray && by_strided == by_ndarray, "{name}");

    let [ours, strided, ndarray] = times.map(|seconds| seconds * 1e3);
    println!(
        "| {name}, {} | {ours:.3} | {strided:.3} | {ndarray:.3} | {:.2} | {:.2} |",
        tensor.spec(),
        strided / ours,
        ndarray / ours,
    );
}

fn main() {
    let pool = &Pool::builder().threads(num_threads()).build().unwrap();
    print_header(&[
        &format!("Copy on {} threads", num_threads()),
        "dlbridge, ms",
        "strided-perm, ms",
        "ndarray, ms",
        "Ratio to strided-perm",
        "Ratio to ndarray",
    ]);
    compare::<f32>(pool, "plain", &[4096, 4096], &[0, 1]);
    compare::<f32>(pool, "transpose", &[4096, 4096], &[1, 0]);
    compare::<f32>(pool, "transpose", &[256, 256], &[1, 0]);
    compare::<f64>(pool, "transpose", &[3001, 2003], &[1, 0]);
    compare::<u16>(pool, "transpose", &[4096, 4096], &[1, 0]);
    compare::<u8>(pool, "transpose", &[4096, 4096], &[1, 0]);
    compare::<u8>(pool, "HWC to CHW", &[2160, 3840, 3], &[2, 0, 1]);
    compare::<f32>(pool, "CHW to HWC", &[3, 1080, 1920], &[1, 2, 0]);
    compare::<f32>(pool, "NCHW to NHWC", &[32, 64, 56, 56], &[0, 2, 3, 1]);
    compare::<u16>(pool, "swap heads and tokens", &[8, 1024, 16, 64], &[0, 2, 1, 3]);
    compare::<f64>(pool, "reverse the axes", &[12; 6], &[5, 4, 3, 2, 1, 0]);
}
