//! Views against ndarray, and the layout algebra against brute force.

use std::collections::HashSet;

use dlbridge::{DType, Index, Scalar, Tensor};
use ndarray::{ArrayD, Axis, Slice};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::support::arena::{Arena, Place, lies, strides_of};
use crate::support::{assert_fails, for_each_index, numbered, offsets, seeded};

/// Axis numbers are taken modulo the rank.
#[derive(Debug, Clone)]
enum Step {
    Slice { axis: usize, start: Option<isize>, stop: Option<isize>, step: isize },
    Pick { axis: usize, position: isize },
    Rotate(usize),
    Swap(usize, usize),
    Transpose,
    Unsqueeze(usize),
    Broadcast(usize),
}

fn steps() -> impl Strategy<Value = Step> {
    let axis = || 0..60usize;
    let extreme = || prop_oneof![Just(isize::MIN), Just(isize::MAX)];
    let bound = || prop::option::weighted(0.4, prop_oneof![8 => -8..8isize, 1 => extreme()]);
    let step = prop_oneof![6 => 1..4isize, 6 => -3..0isize, 1 => extreme()];
    prop_oneof![
        4 => (axis(), bound(), bound(), step).prop_map(|(axis, start, stop, step)| Step::Slice { axis, start, stop, step }),
        1 => (axis(), -7..7isize).prop_map(|(axis, position)| Step::Pick { axis, position }),
        1 => axis().prop_map(Step::Rotate),
        1 => (axis(), axis()).prop_map(|(a, b)| Step::Swap(a, b)),
        1 => Just(Step::Transpose),
        1 => axis().prop_map(Step::Unsqueeze),
        1 => (1..4usize).prop_map(Step::Broadcast),
    ]
}

/// The positions that Python's `start:stop:step` picks, found by walking the axis.
fn picked(extent: usize, start: Option<isize>, stop: Option<isize>, step: isize) -> Vec<usize> {
    let absolute = |at: isize| if at < 0 { at + extent as isize } else { at };
    let precedes = |a: isize, b: isize| if step > 0 { a < b } else { a > b };
    let walk = (0..extent).map(|at| if step > 0 { at } else { extent - 1 - at });
    walk.skip_while(|&at| start.is_some_and(|start| precedes(at as isize, absolute(start))))
        .take_while(|&at| stop.is_none_or(|stop| precedes(at as isize, absolute(stop))))
        .step_by(step.unsigned_abs())
        .collect()
}

fn apply(step: &Step, tensor: Tensor, mut array: ArrayD<i32>) -> (Tensor, ArrayD<i32>) {
    let rank = array.ndim();
    // Even axes are reached from the front, and odd ones through an ellipsis.
    let index_axis = |axis: usize, entry: Index| {
        let whole = |count| vec![Index::from(..); count];
        let (before, after) = if axis.is_multiple_of(2) {
            (whole(axis), vec![])
        } else {
            (vec![Index::Ellipsis], whole(rank - axis - 1))
        };
        tensor.slice(&[before, vec![entry], after].concat())
    };
    match *step {
        Step::Unsqueeze(axis) => {
            let axis = axis % (rank + 1);
            let view = tensor.unsqueeze(axis as isize).unwrap();
            assert_eq!(view.squeeze(axis as isize).unwrap().layout(), tensor.layout());
            (view, array.insert_axis(Axis(axis)))
        }
        Step::Broadcast(extent) => {
            let widened = array.shape().iter().map(|&old| if old == 1 { extent } else { old });
            let shape: Vec<_> = [2].into_iter().chain(widened).collect();
            (tensor.broadcast_to(&shape).unwrap(), array.broadcast(shape).unwrap().to_owned())
        }
        Step::Transpose => (tensor.transposed(), array.reversed_axes()),
        _ if rank == 0 => (tensor.slice(&[Index::NewAxis]).unwrap(), array.insert_axis(Axis(0))),
        Step::Slice { axis, start, stop, step } => {
            let axis = axis % rank;
            let range = match picked(array.shape()[axis], start, stop, step)[..] {
                [] => Slice::from(0..0),
                [only] => Slice::from(only..=only),
                [first, .., last] => Slice::from(first.min(last)..=first.max(last)).step_by(step),
            };
            array.slice_axis_inplace(Axis(axis), range);
            (index_axis(axis, Index::Slice { start, stop, step }).unwrap(), array)
        }
        Step::Pick { axis, position } => {
            let (axis, extent) = (axis % rank, array.shape()[axis % rank] as isize);
            let view = index_axis(axis, position.into());
            if !(-extent..extent).contains(&position) {
                assert_fails!(view, IndexOutOfRange { .. });
                return (tensor, array);
            }
            (view.unwrap(), array.index_axis_move(Axis(axis), position.rem_euclid(extent) as usize))
        }
        Step::Rotate(by) => {
            let order: Vec<_> = (0..rank).map(|axis| (axis + by) % rank).collect();
            let from_the_end: Vec<_> =
                order.iter().map(|&axis| axis as isize - rank as isize).collect();
            (tensor.permute(&from_the_end).unwrap(), array.permuted_axes(order))
        }
        Step::Swap(a, b) => {
            array.swap_axes(a % rank, b % rank);
            (tensor.swap_axes((a % rank) as isize, (b % rank) as isize).unwrap(), array)
        }
    }
}

/// Whether any strides give these offsets in this shape. Only the first steps can be them.
fn has_view(wanted: &[isize], shape: &[usize]) -> bool {
    let first_step = |axis| *wanted.get(shape[axis + 1..].iter().product::<usize>()).unwrap_or(&0);
    offsets(shape, &(0..shape.len()).map(first_step).collect::<Vec<_>>()) == wanted
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn chains_of_views_agree_with_ndarray(shape in vec(1..7usize, 0..5), steps in vec(steps(), 1..6)) {
        let mut tensor = numbered(&shape);
        let mut array = ArrayD::from_shape_vec(shape, tensor.to_vec().unwrap()).unwrap();
        let origin = tensor.data_ptr().addr();
        for step in &steps {
            (tensor, array) = apply(step, tensor, array);
            assert_eq!(tensor.shape(), array.shape());
            assert!(tensor.iter::<i32>().unwrap().eq(array.iter().copied()));
            assert!(tensor.collapsed().iter::<i32>().unwrap().eq(array.iter().copied()));
            if let Some(&first) = array.first() {
                assert_eq!(tensor.data_ptr().addr(), origin + 4 * first as usize);
            }
        }
    }

    #[test]
    fn reshape_gives_a_view_exactly_when_one_exists(
        shape in vec(1..7usize, 0..5), lies in lies(), rank in 1..6usize, slots in vec(0..60usize, 9),
    ) {
        let strides = strides_of(&shape, &lies, true);
        let arena = Arena::new(DType::U8, &shape, &strides, Place::FromStart(0), 1);
        // The prime factors, dealt out to the new axes.
        let (mut target, mut left, mut slots) = (vec![1; rank], arena.tensor.len(), slots.into_iter());
        while let Some(factor) = [2, 3, 5].into_iter().find(|factor| left % factor == 0) {
            target[slots.next().unwrap() % rank] *= factor;
            left /= factor;
        }
        let mut request: Vec<_> = target.iter().map(|&extent| extent as isize).collect();
        request[slots.next().unwrap() % rank] = -1;

        let (wanted, view) = (offsets(&shape, &strides), arena.tensor.reshape(&request));
        if has_view(&wanted, &target) {
            let view = view.unwrap();
            assert_eq!((view.shape(), view.data_ptr()), (&target[..], arena.tensor.data_ptr()));
            assert_eq!(offsets(view.shape(), view.strides()), wanted);
        } else {
            assert_fails!(view, CopyRequired { .. });
        }
    }

    #[test]
    fn questions_about_any_strides_agree_with_brute_force(axes in vec((0..5usize, -12..13isize), 0..5)) {
        let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
        let arena = Arena::new(DType::U8, &shape, &strides, Place::FromStart(0), 1);
        let (layout, all) = (arena.tensor.layout(), offsets(&shape, &strides));
        let (distinct, len) = (all.iter().copied().collect::<HashSet<_>>(), all.len() as isize);
        assert_eq!(layout.is_self_overlapping(), distinct.len() < all.len());
        assert_eq!(layout.is_contiguous(), all.iter().copied().eq(0..len));
        assert_eq!(layout.is_dense(), distinct == (0..len).collect());

        let mut expected = all.iter();
        for_each_index(&shape, |index| assert_eq!(layout.offset_of(index).ok().as_ref(), expected.next()));
        for offset in (-150..150).chain([isize::MIN, isize::MAX]) {
            let found = layout.index_of(offset).map(|index| layout.offset_of(&index).unwrap());
            assert_eq!(found.as_ref(), distinct.get(&offset));
        }
    }
}

#[test]
fn every_way_to_flatten() {
    let (tensor, scalar) = (numbered(&[2, 3, 4, 5]), numbered(&[]));
    for (view, shape) in [
        (tensor.flatten(0, -1), &[120][..]),
        (tensor.flatten(1, 2), &[2, 12, 5]),
        (tensor.flatten_to(1), &[120]),
        (tensor.flatten_to(3), &[6, 4, 5]),
        (tensor.flatten_to(5), &[1, 2, 3, 4, 5]),
        (tensor.flatten_around(2, 2), &[6, 4, 5]),
        (tensor.flatten_around(1, -1), &[2, 60, 1]),
        (scalar.flatten(0, -1), &[1]),
        (scalar.flatten_to(2), &[1, 1]),
        (Ok(tensor.slice(&[Index::Ellipsis, (..2).into()]).unwrap().collapsed()), &[24, 2]),
    ] {
        assert_eq!(view.unwrap().shape(), shape);
    }
    assert_fails!(tensor.transposed().flatten(0, 1), CopyRequired { .. });
}

#[test]
fn the_same_bytes_are_viewed_as_other_types() {
    let rows = numbered(&[3, 4]).slice(&[Index::step(-2)]).unwrap();
    let wide = rows.view(DType::I64).unwrap();
    assert_eq!((wide.shape(), wide.strides()), (&[2, 2][..], &[-4, 1][..]));
    assert_eq!(wide.get::<i64>(&[0, 0]).unwrap(), 9 << 32 | 8);
    assert!(wide.view(DType::U8).unwrap().view(DType::I32).unwrap().equals(&rows).unwrap());
    assert_eq!(
        numbered(&[3, 4]).reinterpret(&[2], DType::U64).unwrap().to_vec::<u64>().unwrap(),
        [1 << 32, 3 << 32 | 2]
    );

    assert_fails!(rows.transposed().view(DType::U8), InvalidArgument { .. });
    assert_fails!(numbered(&[3]).view(DType::I64), InvalidArgument { .. });
    assert_fails!(
        numbered(&[2, 3]).slice(&[Index::Ellipsis, (..2).into()]).unwrap().view(DType::I64),
        InvalidArgument { .. }
    );
    assert_fails!(numbered(&[3]).reinterpret(&[2], DType::I64), SizeMismatch { .. });
    assert_fails!(rows.reinterpret(&[1], DType::U8), NotContiguous { .. });
}

#[test]
fn a_packed_view_must_start_on_a_byte() {
    let nibbles = Tensor::from_array([0x21u8, 0x43]).view(DType::U4).unwrap();
    assert_eq!(nibbles.slice(&[(2..).into()]).unwrap().scalar(&[1]).unwrap(), Scalar::Int(4));
    assert_fails!(nibbles.slice(&[(1..).into()]), InsideByte { .. });
    assert_fails!(nibbles.slice(&[Index::step(-1)]), InsideByte { .. });
}

#[test]
fn bad_arguments_name_the_operation() {
    let (grid, deepest) = (numbered(&[2, 3]), numbered(&[1; 64]));
    for (operation, result) in [
        ("slice", grid.slice(&[Index::step(0)])),
        ("slice", grid.slice(&[Index::At(0); 3])),
        ("slice", grid.slice(&[Index::At(isize::MIN)])),
        ("slice", grid.slice(&[Index::Ellipsis; 2])),
        ("slice", deepest.slice(&[Index::NewAxis])),
        ("permute", grid.permute(&[0, -2])),
        ("permute", grid.permute(&[0])),
        ("swap_axes", grid.swap_axes(0, isize::MIN)),
        ("squeeze", grid.squeeze(0)),
        ("unsqueeze", grid.unsqueeze(3)),
        ("unsqueeze", deepest.unsqueeze(0)),
        ("broadcast_to", grid.broadcast_to(&[3])),
        ("broadcast_to", grid.broadcast_to(&[4, 3])),
        ("broadcast_to", grid.broadcast_to(&[usize::MAX, 2, 3])),
        ("reshape", grid.reshape(&[-1, -1])),
        ("reshape", grid.reshape(&[4, -1])),
        ("reshape", grid.reshape(&[isize::MAX, isize::MAX, 6])),
        ("reshape", numbered(&[0]).reshape(&[0, -1])),
        ("reshape", numbered(&[0]).reshape(&[0, isize::MAX, 2])),
        ("flatten", grid.flatten(1, 0)),
        ("flatten_to", grid.flatten_to(0)),
        ("flatten_to", grid.flatten_to(65)),
    ] {
        assert_eq!(result.unwrap_err().operation(), operation);
    }
}
