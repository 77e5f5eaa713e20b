//! What several topics share.

pub mod arena;
pub mod model;
pub mod producer;

use dlbridge::{DType, Tensor};
use proptest::test_runner::{Config, RngSeed};

/// Asserts that a result is an error of this kind.
macro_rules! assert_fails {
    ($result:expr, $kind:pat) => {{
        #[allow(clippy::enum_glob_use)]
        use dlbridge::ErrorKind::*;
        let error = $result.map(drop).expect_err("it should have been refused");
        assert!(matches!(error.kind(), $kind), "{error:?}");
    }};
}
pub(crate) use assert_fails;

/// The same cases on every run.
pub fn seeded(cases: u32) -> Config {
    let rng_seed = RngSeed::Fixed(1);
    Config {
        cases,
        rng_seed,
        failure_persistence: None,
        max_shrink_time: 5000,
        ..Config::default()
    }
}

/// 0, 1, 2 and so on, as `i32`.
pub fn numbered(shape: &[usize]) -> Tensor {
    Tensor::from_vec((0..shape.iter().product::<usize>() as i32).collect(), shape).unwrap()
}

pub fn dtype(name: &str) -> DType {
    name.parse().unwrap()
}

/// Calls `visit` with every index of `shape`, in row-major order.
pub fn for_each_index(shape: &[usize], mut visit: impl FnMut(&[usize])) {
    let mut index = vec![0; shape.len()];
    for _ in 0..shape.iter().product::<usize>() {
        visit(&index);
        for (position, &extent) in index.iter_mut().zip(shape).rev() {
            *position += 1;
            if *position < extent {
                break;
            }
            *position = 0;
        }
    }
}

/// The offset of every element, in row-major order.
pub fn offsets(shape: &[usize], strides: &[isize]) -> Vec<isize> {
    let mut offsets = vec![0];
    for (&extent, &stride) in shape.iter().zip(strides) {
        let mut finer = Vec::with_capacity(offsets.len() * extent);
        for offset in offsets {
            finer.extend((0..extent as isize).map(|at| offset + at * stride));
        }
        offsets = finer;
    }
    offsets
}
