//! More than 2^32 elements. One test in a binary of its own, because it needs over 4 GiB.

use dlbridge::ffi::{DLTensor, DlpackFlags};
use dlbridge::{DType, Index, Tensor};

const ROWS: usize = (1 << 16) + 3;
const COLUMNS: usize = (1 << 16) + 1;
const LEN: usize = ROWS * COLUMNS;
/// Where a 32-bit position of either sign would go wrong, and the two ends.
const MARKS: [usize; 6] = [0, (1 << 31) - 1, 1 << 31, (1 << 32) - 1, 1 << 32, LEN - 1];

/// Row `row` shows `line` from position `row` on, so no two rows are alike and none takes memory.
fn sliding(line: &Tensor) -> Tensor {
    let (mut shape, mut strides) = ([ROWS as i64, COLUMNS as i64], [1, 1]);
    let (shape, strides, owner) = (shape.as_mut_ptr(), strides.as_mut_ptr(), line.clone());
    let raw = DLTensor { ndim: 2, shape, strides, ..*line.as_dl_tensor() };
    assert_eq!(line.len(), ROWS + COLUMNS);
    // SAFETY: every row lies within the line, which the closure keeps alive.
    unsafe { Tensor::from_foreign(&raw, DlpackFlags::READ_ONLY, || drop(owner)) }.unwrap()
}

/// Zeros that take no memory, and 1, 2 and so on at the marks.
fn marked() -> Tensor {
    let mut values = vec![0u8; LEN];
    MARKS.iter().zip(1..).for_each(|(&mark, value)| values[mark] = value);
    Tensor::from_vec(values, &[LEN]).unwrap()
}

/// Asserts that `tensor` holds nothing but the marks, each where `moved` puts it.
#[track_caller]
fn assert_marks(tensor: &Tensor, moved: fn(usize) -> usize) {
    const ZEROS: [u8; 4096] = [0; _];
    let found: Vec<_> = (tensor.as_bytes().unwrap().chunks(ZEROS.len()).enumerate())
        .filter(|(_, chunk)| **chunk != ZEROS[..chunk.len()])
        .flat_map(|(number, chunk)| (number * ZEROS.len()..).zip(chunk.iter().copied()))
        .filter(|&(_, value)| value != 0)
        .take(MARKS.len() + 1)
        .collect();
    let mut expected: Vec<_> = MARKS.map(moved).into_iter().zip(1..).collect();
    expected.sort_unstable();
    assert_eq!(found, expected);
}

#[test]
fn more_than_four_billion_elements_are_viewed_and_copied() {
    let noise = |at: usize| (at.pow(2).wrapping_mul(0x9e37_79b9) >> 24) as u8;
    let line: Vec<_> = (0..ROWS + COLUMNS).map(noise).collect();
    let value_at = |position: usize| line[position / COLUMNS + position % COLUMNS];
    let mut grid = sliding(&Tensor::from_vec(line.clone(), &[line.len()]).unwrap()).copy().unwrap();
    assert_eq!((grid.len(), grid.nbytes()), (LEN, LEN));
    assert!(grid.as_bytes().unwrap().chunks(COLUMNS).eq(line.windows(COLUMNS).take(ROWS)));

    // SAFETY: the export is ours.
    let flat = unsafe { Tensor::from_dlpack(grid.reshape(&[-1]).unwrap().into_dlpack().as_ptr()) };
    let flat = flat.unwrap();
    for mark in MARKS {
        assert_eq!(flat.get::<u8>(&[mark]).unwrap(), value_at(mark));
        let element = flat.slice(&[Index::At(mark as isize)]).unwrap();
        assert_eq!(element.item::<u8>().unwrap(), value_at(mark));
    }
    for step in [1_000_003, 1 << 31, 1 << 32] {
        let widened = flat.slice(&[Index::step(-(step as isize))]).unwrap().astype(DType::F32);
        let expected = (0..LEN).rev().step_by(step).map(|at| f32::from(value_at(at)));
        assert!(widened.unwrap().iter::<f32>().unwrap().eq(expected));
    }
    let last_columns = grid.transposed().slice(&[(-64..).into()]).unwrap().to_bytes().unwrap();
    assert!(last_columns.chunks(ROWS).eq(line[COLUMNS - 64..].windows(ROWS).take(64)));
    drop(flat);

    let (source, shape) = (marked(), [ROWS as isize, COLUMNS as isize]);
    let reversed = source.slice(&[Index::step(-1)]).unwrap().reshape(&shape).unwrap();
    grid.get_mut().unwrap().copy_from(&reversed).unwrap();
    assert_marks(&grid, |mark| LEN - 1 - mark);
    grid.get_mut().unwrap().copy_from(&source.reshape(&shape).unwrap()).unwrap();
    assert_marks(&grid, |mark| mark);
}
