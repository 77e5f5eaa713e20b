//! What no caller can choose: the stores of the other kind of processor, and encoded sources.

use super::job::Store;
use super::*;
use crate::copy::Encoding;
use crate::{Complex, DType, Index, Tensor};

fn numbered(shape: &[usize]) -> Tensor {
    Tensor::from_vec((0..shape.iter().product::<usize>() as i32).collect(), shape).unwrap()
}

fn store_of(dst: &Tensor, src: &Tensor, simd: Simd, streams_slowly: bool) -> Store {
    let mut plan = Plan::new(Region::of(dst), Region::of(src));
    let tiling = Tiling::new(&mut plan, simd);
    Job::new((src.data_ptr(), dst.data_ptr()), &plan, &tiling, None, simd, streams_slowly).store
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
        for (dtype, streams_slowly) in
            [(DType::I32, false), (DType::F32, false), (DType::I32, true)]
        {
            let buffer =
                Tensor::from_vec(vec![-1i32; src.len() + 2 * margin], &[src.len() + 2 * margin])
                    .unwrap();
            let inside = buffer.slice(&[(margin as isize..).into()]).unwrap();
            let dst = inside.reinterpret(src.shape(), dtype).unwrap();
            let is_streamed = simd.has_streaming_stores() && !streams_slowly;
            let store = if is_streamed { Store::Streamed } else { Store::Prefetched };
            assert_eq!(store_of(&dst, src, simd, streams_slowly), store, "{src:?}");

            let mut plan = Plan::new(Region::of(&dst), Region::of(src));
            let cast = Cast::new(src.dtype().lane(), dtype.lane(), Encoding::PLAIN, simd);
            let (team, data) =
                (Team::for_traffic(plan.traffic()), (src.data_ptr().cast_const(), dst.data_ptr()));
            // SAFETY: the buffer is this test's own, and apart from the source.
            unsafe { copy_in_tiles(team, data, &mut plan, cast.as_ref(), simd, streams_slowly) }
                .unwrap();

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
                copy_in_tiles(Team::ALONE, data(&tiled), &mut plan, cast.as_ref(), simd, false)
                    .unwrap();
            }
            assert!(tiled.as_bytes().unwrap() == looped.as_bytes().unwrap(), "{src:?} as {target}");
        }
    }
}
