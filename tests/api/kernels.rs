//! The copy engine against a naive model, between fences and guard bytes.

use dlbridge::{DType, DTypeKind, Tensor};
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::arena::{Arena, Place, lies, places, shapes, strides_of};
use crate::support::model::{assert_copies, read_bits, write_bits};
use crate::support::{dtype, seeded};

/// Every element size that has a kernel, some that have none, and every width of packing.
fn stored_types() -> impl Strategy<Value = DType> {
    let plain = select(&["uint8", "float16", "float32", "int64", "complex128"][..]);
    let odd = select(
        &[
            "uint8x3",
            "int16x3",
            "float32x3",
            "uint8x5",
            "float32x8",
            "float64x9",
            "uint8x257",
            "handle64",
            "bool",
            "int4_padded",
            "float4_e2m1fn_x2",
            "float6_e2m3fn_x3_padded",
        ][..],
    );
    let packed = select(&["uint1", "int2", "float4_e2m1fn", "float6_e3m2fn", "int4x3"][..]);
    prop_oneof![5 => plain, 2 => odd, 2 => packed].prop_map(dtype)
}

/// Pairs that the model can cast.
fn casts() -> impl Strategy<Value = (DType, DType)> {
    const TARGETS: &[&str] = &[
        "bool",
        "int8",
        "uint8",
        "int16",
        "uint16",
        "int32",
        "uint32",
        "int64",
        "uint64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex32",
        "complex64",
        "complex128",
        "uint1",
        "int2",
        "int4",
        "uint4",
        "int4_padded",
        "uint2_padded",
    ];
    let source = prop_oneof![12 => select(TARGETS), 1 => select(&["float4_e2m1fn", "float4_e2m1fn_padded"][..])];
    let lanes = prop_oneof![6 => Just(1u16), 1 => 2..5u16];
    (source, select(TARGETS), lanes)
        .prop_map(|(from, to, lanes)| {
            (dtype(from).with_lanes(lanes).unwrap(), dtype(to).with_lanes(lanes).unwrap())
        })
        .prop_map(
            |(from, to)| {
                if from.is_complex() && !to.is_complex() { (to, from) } else { (from, to) }
            },
        )
}

proptest! {
    #![proptest_config(seeded(2500))]

    #[test]
    fn any_layout_is_copied_to_any_other(
        dtype in stored_types(), shape in shapes(12_000),
        lies in [lies(), lies()], places in [places(), places()],
    ) {
        let src = Arena::new(dtype, &shape, &strides_of(&shape, &lies[0], true), places[0], 1);
        let mut dst = Arena::new(dtype, &shape, &strides_of(&shape, &lies[1], false), places[1], 2);
        assert_copies(&mut dst, &src);
    }

    #[test]
    fn any_layout_is_cast_to_any_other(
        (from, to) in casts(), shape in shapes(6000), seed: u64,
        lies in [lies(), lies()], places in [places(), places()],
    ) {
        let src = Arena::new(from, &shape, &strides_of(&shape, &lies[0], true), places[0], seed);
        let mut dst = Arena::new(to, &shape, &strides_of(&shape, &lies[1], false), places[1], 2);
        assert_copies(&mut dst, &src);
    }

    #[test]
    fn any_layout_is_made_contiguous(
        dtype in stored_types(), shape in shapes(12_000), lies in lies(), places in [places(), places()],
    ) {
        let src = Arena::new(dtype, &shape, &strides_of(&shape, &lies, true), places[0], 1);
        assert_copies(&mut Arena::new(dtype, &shape, &row_major(&shape), places[1], 2), &src);
    }
}

proptest! {
    #![proptest_config(seeded(150))]

    /// Smaller copies are left to plain loops, and do not reach the shuffles and tiles.
    #[test]
    fn middle_sizes_are_copied_and_cast(
        (from, to) in prop_oneof![stored_types().prop_map(|dtype| (dtype, dtype)), casts()],
        shape in shapes(2000), axis: prop::sample::Index,
        lies in [lies(), lies()], is_dense: bool, places in [places(), places()],
    ) {
        let shape = grown(shape, axis, to, 60_000);
        let strides = if is_dense { row_major(&shape) } else { strides_of(&shape, &lies[1], false) };
        let src = Arena::new(from, &shape, &strides_of(&shape, &lies[0], true), places[0], 1);
        assert_copies(&mut Arena::new(to, &shape, &strides, places[1], 2), &src);
    }

    #[test]
    fn a_shift_is_a_copy_through_a_temporary(
        dtype in stored_types().prop_filter("views start on bytes", |dtype| !dtype.is_packed()),
        shape in shapes(3000), lies in lies(), place in places(), cuts in prop::array::uniform8(-2..3isize),
    ) {
        let strides = strides_of(&shape, &lies, false);
        let [ours, model, before] = [(); 3].map(|()| Arena::new(dtype, &shape, &strides, place, 1));
        let part = |arena: &Arena, sign: isize| {
            let cut = |&by: &isize| if by * sign >= 0 { (by * sign..).into() } else { (..by * sign).into() };
            arena.tensor.slice(&cuts[..shape.len()].iter().map(cut).collect::<Vec<_>>()).unwrap()
        };
        prop_assume!(cuts[..shape.len()].iter().any(|&by| by != 0));
        for (dst, src) in [(&ours, &ours), (&model, &before)] {
            let dst = part(dst, 1);
            // SAFETY: nothing else uses the memory, and the source may overlap.
            unsafe { dst.assume_exclusive() }.unwrap().copy_from(&part(src, -1)).unwrap();
        }
        assert!(ours.bytes() == model.bytes());
    }
}

fn row_major(shape: &[usize]) -> Vec<isize> {
    (1..=shape.len()).map(|axis| shape[axis..].iter().product::<usize>() as isize).collect()
}

/// The elements' bits end to end, as a contiguous tensor has them.
fn packed_up<'a>(elements: impl IntoIterator<Item = (&'a Arena, usize)>) -> Vec<u8> {
    let (mut bytes, mut end) = (Vec::new(), 0);
    for (arena, position) in elements {
        let bits = arena.tensor.dtype().bits();
        if bits % 8 == 0 {
            let greatest = if arena.tensor.dtype().kind() == DTypeKind::Bool { 1 } else { u8::MAX };
            let element = &arena.bytes()[position / 8..][..bits / 8];
            bytes.extend(element.iter().map(|&byte| byte.min(greatest)));
            continue;
        }
        bytes.resize((end + bits).div_ceil(8), 0);
        for bit in 0..bits {
            write_bits(&mut bytes, end + bit, 1, read_bits(arena.bytes(), position + bit, 1));
        }
        end += bits;
    }
    bytes
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn bytes_go_out_and_come_back(dtype in stored_types(), shape in shapes(3000), lies in lies(), place in places()) {
        let src = Arena::new(dtype, &shape, &strides_of(&shape, &lies, true), place, 1);
        let expected = packed_up(src.positions().into_iter().map(|position| (&src, position)));
        assert_eq!(src.tensor.to_bytes().unwrap(), expected);
        assert_eq!(src.tensor.copy().unwrap().as_bytes().unwrap(), expected);
        assert_eq!(Tensor::from_bytes(&expected, &shape, dtype).unwrap().as_bytes().unwrap(), expected);

        let mut dst = Arena::new(dtype, &shape, &strides_of(&shape, &lies, false), place, 2);
        dst.write(|dst| dst.copy_from_bytes(&expected)).unwrap();
        let mut bytes = vec![0xff; expected.len()];
        dst.tensor.copy_to_bytes(&mut bytes).unwrap();
        assert_eq!(bytes, expected);
    }

    #[test]
    fn fill_sets_every_lane_and_nothing_else(
        (name, lane_bits, code) in select(&[
            ("uint8", 8, 3u128), ("int64", 64, 3), ("float16", 16, 0x4200), ("float32x3", 32, 0x4040_0000),
            ("complex128", 128, 0x4008 << 48), ("bool", 8, 1), ("uint2", 2, 3), ("int4x3", 4, 3),
            ("float4_e2m1fn", 4, 5), ("float6_e2m3fn", 6, 0x14), ("float8_e5m2", 8, 0x42),
        ][..]),
        shape in shapes(8000), lies in lies(), place in places(),
    ) {
        let mut dst = Arena::new(dtype(name), &shape, &strides_of(&shape, &lies, false), place, 1);
        let mut expected = dst.bytes().to_vec();
        for position in dst.positions() {
            for lane in 0..usize::from(dtype(name).lanes()) {
                write_bits(&mut expected, position + lane * lane_bits, lane_bits, code);
            }
        }
        dst.write(|dst| dst.fill(3)).unwrap();
        assert!(dst.bytes() == expected);
    }

    #[test]
    fn concat_joins_any_layouts_on_any_axis(
        dtype in stored_types(), mut shape in shapes(200), axis: prop::sample::Index,
        parts in prop::collection::vec((0..20usize, lies(), places()), 1..4),
    ) {
        let axis = axis.index(shape.len() + 1);
        shape.insert(axis, 0);
        let parts: Vec<_> = (parts.iter().zip(1..)).map(|((extent, lies, place), seed)| {
            shape[axis] = *extent;
            Arena::new(dtype, &shape, &strides_of(&shape, lies, true), *place, seed)
        }).collect();
        let joined = Tensor::concat(parts.iter().map(|part| &part.tensor), axis as isize).unwrap();

        shape[axis] = parts.iter().map(|part| part.tensor.shape()[axis]).sum();
        let positions: Vec<_> = parts.iter().map(Arena::positions).collect();
        let mut elements = Vec::new();
        for row in 0..shape[..axis].iter().product() {
            for (part, positions) in parts.iter().zip(&positions) {
                let len = part.tensor.shape()[axis..].iter().product();
                elements.extend(positions[row * len..][..len].iter().map(|&position| (part, position)));
            }
        }
        assert_eq!(joined.shape(), shape);
        assert_eq!(joined.as_bytes().unwrap(), packed_up(elements));
    }
}

/// Widens `shape` until the destination has about `bytes`, which is where threads, prefetching and
/// streaming stores begin.
fn grown(
    mut shape: Vec<usize>,
    axis: prop::sample::Index,
    dtype: DType,
    bytes: usize,
) -> Vec<usize> {
    shape.retain(|&extent| extent > 0);
    shape.push(3);
    let (len, axis) = (shape.iter().product::<usize>(), axis.index(shape.len()));
    shape[axis] *= (bytes / dtype.bits().div_ceil(8)).div_ceil(len);
    shape
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn large_random_layouts_are_copied(
        name in select(&["float32", "int64", "complex128", "float32x3", "float32x8"][..]),
        shape in shapes(20_000), axis: prop::sample::Index, megabytes in select(&[1usize, 3, 9][..]),
        lies in [lies(), lies()], is_dense: bool, places in [places(), places()],
    ) {
        let shape = grown(shape, axis, dtype(name), megabytes << 20);
        let strides = if is_dense { row_major(&shape) } else { strides_of(&shape, &lies[1], false) };
        let src = Arena::new(dtype(name), &shape, &strides_of(&shape, &lies[0], true), places[0], 1);
        assert_copies(&mut Arena::new(dtype(name), &shape, &strides, places[1], 2), &src);
    }
}

/// Each case is copied to row-major order, once on cache lines and once off them.
macro_rules! large_cases {
    ($($name:ident: $from:literal => $to:literal, $shape:expr, $strides:expr;)*) => {
        mod large {
            use super::*;
            $(#[test]
            fn $name() {
                for (source, target) in [(Place::FromEnd(0), Place::FromStart(0)), (Place::FromStart(0), Place::FromEnd(21))] {
                    let src = Arena::new(dtype($from), &$shape, &$strides, source, 1);
                    assert_copies(&mut Arena::new(dtype($to), &$shape, &row_major(&$shape), target, 2), &src);
                }
            })*
        }
    };
}

large_cases! {
    streamed_transpose_of_bytes: "uint8" => "uint8", [2903, 2909], [1, 2903];
    streamed_transpose_of_halves: "float16" => "float16", [2048, 2048], [1, 2048];
    streamed_transpose_of_floats: "float32" => "float32", [1451, 1453], [1, 1451];
    streamed_transpose_flipped: "int64" => "int64", [1031, 1033], [-1, -1040];
    streamed_transpose_of_pixels: "uint8x3" => "uint8x3", [1699, 1667], [1, 1699];
    streamed_transpose_with_a_cast: "int16" => "float64", [1031, 1033], [1, 1031];
    streamed_transpose_of_batches: "complex128" => "complex128", [9, 251, 241], [60_491, 1, 251];
    threaded_transpose_in_the_cache: "float32" => "float32", [601, 607], [1, 601];
    prefetched_transpose: "float32" => "float32", [1001, 1003], [1, 1001];
    transpose_to_short_rows: "float32" => "float32", [300_007, 7], [1, 300_007];
    one_long_run: "int64" => "int64", [1_100_003], [1];
    streamed_run: "int64" => "int64", [1_600_003], [1];
    streamed_cast_of_reversed_rows: "int64" => "complex128", [1101, 1003], [1024, -1];
    threaded_fill_of_rows: "float32" => "float64", [3, 300_007], [0, 0];
    one_long_cast: "float32" => "float64", [1_100_003], [1];
    cropped_rows: "int64" => "int64", [1101, 1003], [1024, 1];
    reversed_run: "int64" => "int64", [1_100_003], [-1];
    reversed_channels: "uint8" => "uint8", [720_007, 3], [3, -1];
    dropped_channel: "uint8" => "uint8", [720_007, 3], [4, 1];
    planes_interleaved: "float32" => "float32", [700_001, 3], [1, 700_001];
    channels_split_with_a_cast: "uint8" => "float64", [3, 360_007], [1, 3];
    broadcast_column: "int64" => "int64", [1101, 1003], [1, 0];
    packed_rows_on_threads: "uint8" => "int4", [1031, 1032], [1032, 1];
    packed_rows_that_share_bytes: "uint8" => "int4", [1031, 1033], [1040, 1];
    unpacking_on_threads: "float4_e2m1fn" => "float32", [600_001], [1];
}
