//! What no caller can choose: the tunings of other processors, and encoded sources.

use super::job::Store;
use super::*;
use crate::copy::Encoding;
use crate::{Complex, DType, Index, Tensor};

fn numbered(shape: &[usize]) -> Tensor {
    Tensor::from_vec((0..shape.iter().product::<usize>() as i32).collect(), shape).unwrap()
}

fn store_of(dst: &Tensor, src: &Tensor, simd: Simd, tuning: Tuning) -> Store {
    let mut plan = Plan::new(Region::of(dst), Region::of(src));
    let tiling = Tiling::new(&mut plan, 1, simd, tuning);
    Job::new((src.data_ptr(), dst.data_ptr()), &plan, &tiling, None, simd, tuning).store
}

#[test]
fn sequential_outputs_are_the_same_streamed_and_prefetched() {
    let simd = Simd::detect();
    let sliced = |shape: &[usize], last| numbered(shape).slice(&[Index::Ellipsis, last]).unwrap();
    let sources = [
        numbered(&[2_100_001]),
        sliced(&[2_100_001], Index::step(-1)),
        sliced(&[2101, 1003], (1..1002).into()),
        sliced(&[700_001, 3], Index::step(-1)),
        numbered(&[3, 700_001]).transposed(),
        numbered(&[700_001, 3]).transposed(),
        numbered(&[7, 300_001]).transposed(),
    ];
    for (src, margin) in sources.iter().zip([1, 3, 16, 5, 7, 9, 15]) {
        for (dtype, tuning) in [
            (DType::I32, Tuning::INTEL),
            (DType::F32, Tuning::INTEL),
            (DType::I32, Tuning::CAUTIOUS),
        ] {
            let buffer =
                Tensor::from_vec(vec![-1i32; src.len() + 2 * margin], &[src.len() + 2 * margin])
                    .unwrap();
            let inside = buffer.slice(&[(margin as isize..).into()]).unwrap();
            let dst = inside.reinterpret(src.shape(), dtype).unwrap();
            let is_streamed = simd.has_streaming_stores() && !tuning.streams_slowly;
            let store = if is_streamed { Store::Streamed } else { Store::Prefetched };
            assert_eq!(store_of(&dst, src, simd, tuning), store, "{src:?}");

            let mut plan = Plan::new(Region::of(&dst), Region::of(src));
            let cast = Cast::new(src.dtype().lane(), dtype.lane(), Encoding::PLAIN, simd);
            let (team, data) =
                (Team::for_traffic(plan.traffic()), (src.data_ptr().cast_const(), dst.data_ptr()));
            // SAFETY: the buffer is this test's own, and apart from the source.
            unsafe { copy_in_tiles(team, data, &mut plan, cast.as_ref(), simd, tuning) }.unwrap();

            let stored =
                |value| if dtype == DType::F32 { (value as f32).to_bits() as i32 } else { value };
            let guard = || std::iter::repeat_n(-1, margin);
            let expected = guard().chain(src.iter::<i32>().unwrap().map(stored)).chain(guard());
            assert!(
                buffer.as_slice::<i32>().unwrap().iter().copied().eq(expected),
                "{src:?} as {dtype}"
            );
        }
    }
}

proptest::proptest! {
    /// A small `large_bytes` takes these sizes through the ways of large copies.
    #[test]
    fn transposes_are_the_same_under_every_tuning(
        shape in (1..3usize, 1..700usize, proptest::prop_oneof![1..70usize, 1..700usize]),
        size in proptest::sample::select(&[DType::U8, DType::U16, DType::U32, DType::U64][..]),
        tuning in proptest::sample::select(&[Tuning::CAUTIOUS, Tuning::INTEL, Tuning::AMD][..]),
        large_bytes in proptest::sample::select(&[1usize, usize::MAX][..]),
        margin in 0..9usize,
    ) {
        let (batch, rows, columns) = shape;
        let (len, width) = (batch * rows * columns, size.size());
        let bytes: Vec<_> = (0..len * width).map(|at| (at % 251) as u8).collect();
        let src = Tensor::from_vec(bytes.clone(), &[len * width]).unwrap();
        let src = src.reinterpret(&[batch, columns, rows], size).unwrap().permute(&[0, 2, 1]).unwrap();
        let buffer = Tensor::zeros(&[(len + 2 * margin) * width], DType::U8).unwrap();
        let inside = buffer.slice(&[((margin * width) as isize..).into()]).unwrap();
        let dst = inside.reinterpret(src.shape(), size).unwrap();

        let mut plan = Plan::new(Region::of(&dst), Region::of(&src));
        let (team, data) = (Team::for_traffic(1 << 30), (src.data_ptr().cast_const(), dst.data_ptr()));
        let tuning = Tuning { large_bytes, large_narrow_bytes: large_bytes, ..tuning };
        // SAFETY: the buffer is this test's own, and apart from the source.
        unsafe { copy_in_tiles(team, data, &mut plan, None, Simd::detect(), tuning) }.unwrap();

        let mut expected = vec![0; buffer.len()];
        for (at, element) in expected[margin * width..].chunks_mut(width).take(len).enumerate() {
            let (image, row, column) = (at / (rows * columns), at / columns % rows, at % columns);
            let from = (image * columns + column) * rows + row;
            element.copy_from_slice(&bytes[from * width..][..width]);
        }
        proptest::prop_assert!(buffer.as_slice::<u8>().unwrap() == expected);
    }
}

#[test]
fn encodings_are_resolved_in_the_same_pass_as_a_transpose_and_a_cast() {
    let values = (0..37 * 41).map(|at| Complex::new(at as f32, 0.5 - at as f32)).collect();
    let plain = Tensor::from_vec(values, &[37, 41]).unwrap();
    let words = plain.view(DType::U32).unwrap();
    let words = words.iter::<u32>().unwrap().map(u32::swap_bytes).collect();
    let swapped = Tensor::from_vec(words, &[37, 82]).unwrap().view(DType::COMPLEX64).unwrap();
    for bits in 0..8 {
        let encoding = Encoding {
            conjugated: bits & 1 != 0,
            negated: bits & 2 != 0,
            swapped: bits & 4 != 0,
            ..Encoding::PLAIN
        };
        let src = if encoding.swapped { &swapped } else { &plain }.transposed();
        let dst = Tensor::zeros(&[41, 37], DType::COMPLEX128).unwrap();
        // SAFETY: the destination is new.
        unsafe { copy(&Region::of(&dst), &Region::of(&src).encoded(encoding), Simd::detect()) }
            .unwrap();

        let decode = |z: Complex<f32>| {
            let z = if encoding.conjugated { z.conj() } else { z };
            Complex::new(f64::from(z.re), f64::from(z.im))
                * if encoding.negated { -1.0 } else { 1.0 }
        };
        assert!(
            dst.iter::<Complex<f64>>().unwrap().eq(plain.transposed().iter().unwrap().map(decode)),
            "{encoding:?}"
        );
    }
}

/// Plain loops take most small copies, so the tiles would otherwise be tried on few layouts.
#[test]
fn tiles_and_plain_loops_agree() {
    let simd = Simd::detect();
    let steps = [1, -1, 2, 3, -5].map(Index::step);
    for (dtype, target) in [DType::U8, DType::F16, DType::F32, DType::I64, DType::COMPLEX128]
        .into_iter()
        .flat_map(|dtype| [(dtype, dtype), (dtype, DType::COMPLEX64)])
    {
        let whole = numbered(&[7, 41, 131]).astype(dtype).unwrap();
        for (step, order) in steps
            .iter()
            .flat_map(|&step| [[0, 1, 2], [2, 0, 1], [1, 2, 0]].map(|order| (step, order)))
        {
            let src = whole.slice(&[Index::Ellipsis, step]).unwrap().permute(&order).unwrap();
            let [tiled, looped] = [(); 2].map(|()| Tensor::zeros(src.shape(), target).unwrap());
            let mut plan = Plan::new(Region::of(&tiled), Region::of(&src));
            let cast = Cast::new(dtype.lane(), target.lane(), Encoding::PLAIN, simd);
            let data = |dst: &Tensor| (src.data_ptr().cast_const(), dst.data_ptr());
            // SAFETY: both destinations are new, and have the layout that was planned.
            unsafe {
                rows::copy(Team::ALONE, data(&looped), &plan, cast.as_ref(), simd);
                copy_in_tiles(
                    Team::ALONE,
                    data(&tiled),
                    &mut plan,
                    cast.as_ref(),
                    simd,
                    simd.tuning(),
                )
                .unwrap();
            }
            assert!(tiled.as_bytes().unwrap() == looped.as_bytes().unwrap(), "{src:?} as {target}");
        }
    }
}
