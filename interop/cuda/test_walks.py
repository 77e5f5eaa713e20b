"""The fast kernels put every element in its place, whatever is left over at their blocks' edges."""

import math
import random

import pytest
from driver import Buffer
from producers import tensor_over
from test_copies import PLACES, Twins, random_twins

import dlbridge

PAIRS = [
    *((dtype, dtype) for dtype in ("uint8", "bool", "int16", "float32", "int64", "complex128")),
    ("uint8", "float16"),
    ("float32", "uint8"),
    ("bfloat16", "float32"),
    ("int64", "int32"),
    ("int8", "float64"),
    ("float64", "bool"),
]
pairs = pytest.mark.parametrize("pair", PAIRS, ids="-".join)


def laid_out(rng, dtype, shape, order, offset=0, padding=0):
    """Twins whose axes lie in memory in `order`, outermost first, after `offset` elements."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis] + (padding if step == 1 else 0)
    size = dlbridge.DType(dtype).bits // 8
    return Twins(rng, PLACES["gpu"], dtype, shape, strides, offset * size)


def check_copy(dst, src):
    dst.there.copy_from(src.there)
    dst.here.copy_from(src.here)
    dst.assert_equal(src.description)


@pairs
def test_runs_of_any_length_and_offset(pair):
    rng = random.Random(0)
    near_edges = [edge + step for edge in (256, 1024, 4096, 24_576) for step in range(-2, 4)]
    for length in *range(1, 10), *near_edges, 50_003:
        offsets = rng.choice([(0, 0), (0, 0), (1, 0), (0, 1), (3, 2)])
        src, dst = (laid_out(rng, pair[n], (length,), [0], offsets[n]) for n in (0, 1))
        check_copy(dst, src)


@pairs
@pytest.mark.parametrize("width", [5, 64, 100, 1030, 4099])
def test_padded_rows(pair, width):
    rng, shape = random.Random(0), (30_000 // width, width)
    for paddings in (-width % 4 + 4, -width % 4 + 8), (3, 0), (0, 1):
        src, dst = (laid_out(rng, pair[n], shape, [0, 1], padding=paddings[n]) for n in (0, 1))
        check_copy(dst, src)


@pairs
@pytest.mark.parametrize("channels", [2, 3, 4, 5, 15, 16, 17, 32, 33])
def test_channels_both_ways(pair, channels):
    rng, planar, interleaved = random.Random(0), [0, 1, 2], [0, 2, 1]
    for images, pixels, offset in (2, 2052, 0), (2, 2052, 1), (1, 57 * 57, 0), (21, 49, 0):
        for orders in (planar, interleaved), (interleaved, planar):
            shape = images, channels, pixels
            src, dst = (laid_out(rng, pair[n], shape, orders[n], offset) for n in (0, 1))
            check_copy(dst, src)


@pairs
def test_random_layouts_of_many_blocks(pair):
    rng, extents = random.Random(str(pair)), [2, 3, 4, 8, 16, 17, 31, 64, 65, 128, 299, 700, 5000]
    for _ in range(40):
        shape = []
        while not 4000 < math.prod(shape) < 100_000:
            shape = rng.choices(extents, k=rng.choice([2, 2, 3, 3, 4, 5]))
        src = random_twins(rng, PLACES["gpu"], pair[0], shape, may_repeat=True)
        check_copy(random_twins(rng, PLACES["gpu"], pair[1], shape), src)


@pytest.mark.parametrize("step", [2**29 - 1, 2**31 - 1, 2**31 + 1, -(2**31) - 1])
@pytest.mark.parametrize("target", ["uint8", "float32"])
def test_steps_around_31_bits(step, target):
    reach, rows = 2 * abs(step), [bytes(range(n, n + 200)) for n in range(3)]
    buffer, start = Buffer(reach + 200), reach if step < 0 else 0
    for n, row in enumerate(rows):
        buffer.write(row, start + n * step)
    far = tensor_over(buffer, "uint8", (3, 200), (step, 1), start)
    expected = dlbridge.frombytes(b"".join(rows), (3, 200), "uint8")
    for view in lambda t: t, lambda t: t.T, lambda t: t[:, 7]:
        found = dlbridge.empty(view(far).shape, target, device="cuda").copy_from(view(far))
        assert found.tolist() == view(expected).tolist()


def test_a_cast_of_more_than_four_billion_elements(sim):
    """Only the first and the last blocks are run."""
    count, ends = 2**32 + 1001, bytes(range(250)) * 8
    src, dst = Buffer(count), Buffer(2 * count)
    src.write(ends)
    src.write(ends, count - len(ends))
    found, launches = tensor_over(dst, "float16", (count,)), sim["kernel:cast_sweep_4"]
    with sim.setting("only_end_blocks", 2):
        found.copy_from(tensor_over(src, "uint8", (count,))).synchronize()
    assert found[: len(ends)].tolist() == found[-len(ends) :].tolist() == list(ends)
    assert sim["kernel:cast_sweep_4"] == launches + 1
