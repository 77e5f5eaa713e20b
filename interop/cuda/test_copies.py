"""Copies in every direction and layout give the bytes that the host engine gives."""

import contextlib
import copy
import math
import pickle
import random
import re
from pathlib import Path

import driver
import numpy as np
import pytest
from driver import Buffer, Stream
from producers import tensor_over

import dlbridge

PLACES = {
    "cpu": ("cpu", 0),
    "pinned": ("cuda_host", 0),
    "managed": ("cuda_managed", 0),
    "gpu": ("cuda", 0),
    "gpu1": ("cuda", 1),
}
DIRECTIONS = [
    *(("gpu", place) for place in PLACES),
    *((place, "gpu") for place in PLACES if place != "gpu"),
    ("managed", "managed"),
    ("cpu", "gpu1"),
    ("gpu1", "gpu1"),
]
DTYPES = ["uint8", "float16", "float32", "int64", "complex128", "uint8x3", "float32x4", "int16x16"]
PACKED = ["int4", "uint1", "float6_e2m3fn", "float4_e2m1fn_x2", "uint2x3", "int4_padded"]
CASTS = [
    ("uint8", "float32"),
    ("float64", "float16"),
    ("int32", "float32"),
    ("float32", "complex128"),
    ("int4", "int16"),
    ("float32", "float6_e3m2fn"),
    ("float16x2", "int8x2"),
]


def bits_of(dtype):
    return dlbridge.empty(8, dtype).nbytes


def place_or_skip(name):
    if PLACES[name][1] >= driver.device_count():
        pytest.skip("needs two GPUs")
    return PLACES[name]


class Twins:
    """The same random bytes and layout in some place and on the CPU."""

    def __init__(self, rng, place, dtype, shape, strides, misalignment=0):
        reach = [
            (extent - 1) * s * bits_of(dtype) for extent, s in zip(shape, strides, strict=True)
        ]
        offset = -(sum(bits for bits in reach if bits < 0) // 8) + misalignment
        size = offset + math.ceil((sum(bits for bits in reach if bits > 0) + bits_of(dtype)) / 8)
        self.description = dtype, shape, strides, offset
        data = rng.randbytes(size)
        self.buffers = Buffer.holding(data, *place), Buffer.holding(data, "cpu")
        self.there, self.here = (tensor_over(each, *self.description) for each in self.buffers)

    def assert_equal(self, *context):
        """Compares whole buffers, so a write between the elements shows too."""
        self.there.synchronize()
        is_equal = self.buffers[0].read() == self.buffers[1].read()
        assert is_equal, (self.description, *context)


def random_twins(rng, place, dtype, shape, may_repeat=False):
    strides, step = [0] * len(shape), 1
    order = list(reversed(range(len(shape))))
    if rng.random() < 0.6:
        rng.shuffle(order)
    is_dense = rng.random() < 0.4
    for axis in order:
        step *= 1 if is_dense else rng.choice([1, 1, 2])
        strides[axis] = step * (1 if is_dense else rng.choice([1, 1, 1, -1, int(not may_repeat)]))
        step = step * shape[axis] + (0 if is_dense else rng.choice([0, 0, 1, 4]))
    return Twins(rng, place, dtype, shape, strides, rng.choice([0, 0, 0, 1, 2, 4, 8]))


def random_shape(rng):
    rank = rng.choice([0, 1, 2, 2, 3, 4])
    while True:
        shape = [rng.choice([1, 2, 3, 4, 7, 16, 33, 64, 68]) for _ in range(rank)]
        if math.prod(shape) <= 5000:
            return shape


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_random_layouts(source, target):
    rng = random.Random(source + target)
    places = place_or_skip(source), place_or_skip(target)
    pairs = [(dtype, dtype) for dtype in DTYPES + PACKED] + CASTS
    for from_dtype, to_dtype in pairs * (20 if source == target == "gpu" else 4):
        shape = random_shape(rng)
        src = random_twins(rng, places[0], from_dtype, shape, may_repeat=True)
        dst = random_twins(rng, places[1], to_dtype, shape)
        dst.there.copy_from(src.there)
        dst.here.copy_from(src.here)
        dst.assert_equal(src.description)
        src.assert_equal("the source changed")


@pytest.mark.parametrize("dtype", DTYPES + PACKED)
def test_fill_and_tobytes(dtype):
    rng = random.Random(dtype)
    for _ in range(12):
        twins = random_twins(rng, PLACES["gpu"], dtype, random_shape(rng))
        assert twins.there.tobytes() == twins.here.tobytes(), twins.description
        twins.there.fill(1)
        twins.here.fill(1)
        twins.assert_equal()


def kernel_cases():
    """For each kernel, a copy or a fill that needs it."""
    tiny_axes = (3,) * 7, [3**n for n in range(7)], [3**n for n in reversed(range(7))]
    odd_transpose = (2, 137, 145), (19865, 1, 137), (19865, 145, 1)
    for size, dtype in {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}.items():
        yield f"fill_{size}", dtype, None, (1500,), None, (2,)
        yield f"gather_{size}", dtype, dtype, *tiny_axes
        yield f"sweep_{size}", dtype, dtype, (40_001,), (-3,), (1,)
        yield f"transpose_{size}", dtype, dtype, *odd_transpose
    for name, dtype in ("transpose_1x4", "uint8"), ("transpose_2x2", "int16"):
        yield name, dtype, dtype, (136, 132), (1, 136), (132, 1)
    for size in 4, 8:
        yield f"cast_sweep_{size}", "int16", f"float{size * 8}", (40_001,), (1,), (1,)
        yield f"cast_transpose_{size}", "int16", f"float{size * 8}", *odd_transpose
    yield "convert_any", "int16", "complex64", (1500,), (1,), (1,)


def run_kernel_case(from_dtype, to_dtype, shape, from_strides, to_strides):
    rng = random.Random(0)
    dst = Twins(rng, PLACES["gpu"], to_dtype or from_dtype, shape, to_strides)
    if to_dtype is None:
        dst.there.fill(77)
        dst.here.fill(77)
    else:
        src = Twins(rng, PLACES["gpu"], from_dtype, shape, from_strides)
        dst.there.copy_from(src.there)
        dst.here.copy_from(src.here)
    dst.assert_equal()


@pytest.mark.parametrize("case", list(kernel_cases()), ids=lambda case: case[0])
def test_each_kernel(case):
    run_kernel_case(*case[1:])


def test_every_kernel_is_reached_and_strides_over_a_small_grid(sim):
    embedded = re.findall(rb"\.entry (\w+)\(", Path(dlbridge._native.__file__).read_bytes())
    assert {case[0].encode() for case in kernel_cases()} == set(embedded)
    for name, *case in kernel_cases():
        launches = sim[f"kernel:{name}"]
        with sim.setting("most_blocks", 1):
            run_kernel_case(*case)
        assert sim[f"kernel:{name}"] == launches + 1, name


def test_the_most_axes():
    shape = (2,) * 12 + (1,) * 52
    host = dlbridge.asarray(np.arange(4096, dtype=np.int16)).reshape(shape)
    assert host.to("cuda").T.contiguous().tobytes() == host.T.tobytes()


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_empty_and_scalar(shape):
    host = np.full(shape, 2.5, np.float32)
    there = dlbridge.asarray(host, device="cuda")
    assert (there.device, there.shape) == ("cuda:0", shape)
    assert there.T.copy().astype("int8").fill(3).to("cpu").T.tolist() == np.full(shape, 3).tolist()
    assert there.tolist() == host.tolist()


@pytest.mark.parametrize("dtype", [">i2", ">f4", ">c16"])
def test_byte_swapped_sources(dtype):
    values = np.arange(60).reshape(6, 10).astype(dtype)
    assert dlbridge.asarray(values.T, device="cuda").tolist() == values.T.tolist()

    class Swapped:
        buffer = Buffer.holding(values.tobytes())

        @property
        def __cuda_array_interface__(self):
            data = self.buffer.address, False
            return {"version": 3, "shape": (6, 10), "typestr": dtype, "data": data}

    assert dlbridge.asarray(Swapped()).tolist() == values.tolist()
    assert dlbridge.asarray(Swapped(), device="cpu").tolist() == values.tolist()


def test_overlapping_copy_reads_first():
    values = np.arange(3000, dtype=np.int32)
    there = dlbridge.asarray(values, device="cuda")
    there[1:].copy_from(there[:-1])
    there.copy_from(there[::-1])
    assert there.tolist() == [0, *range(2999)][::-1]


def test_zeros_clears_recycled_memory():
    for keywords in {"device": "cuda"}, {"pinned": True}:
        for _ in range(80):
            tensor = dlbridge.zeros(100, "uint8", **keywords)
            assert tensor.tobytes() == bytes(100)
            tensor.fill(9)


@pytest.mark.parametrize("device", ["cpu", "cuda:0", "cuda:1", "cuda_host"])
@pytest.mark.parametrize("axis", [0, 1])
def test_concat_from_everywhere(device, axis):
    if device == "cuda:1":
        place_or_skip("gpu1")
    rng = random.Random(axis)
    places = [place for place in PLACES.values() if place[1] < driver.device_count()]
    parts = [random_twins(rng, place, "int16", (5, 6), may_repeat=True) for place in places]
    joined = dlbridge.concat([part.there for part in parts], axis, device=device)
    assert joined.device.startswith(device)
    assert joined.tobytes() == dlbridge.concat([part.here for part in parts], axis).tobytes()
    with pytest.raises(ValueError, match="name the device"):
        dlbridge.concat([part.there for part in parts])


def test_reading_values_never_touches_device_memory_from_the_host():
    values = np.arange(12.0).reshape(3, 4)
    there = dlbridge.asarray(values, device="cuda")
    assert dlbridge.array_equal(there, values) and not dlbridge.allclose(there, values + 1)
    assert there[2, 1].item() == 9.0 and there[2, 1] and "cuda:0" in repr(there)
    assert [row.tolist() for row in there.T] == values.T.tolist()
    assert there.T.reshape(-1).tolist() == values.T.reshape(-1).tolist()
    assert dlbridge.asarray([there[0], there[2]], device="cpu").tolist() == values[::2].tolist()
    assert np.array_equal(dlbridge.convert(there, "numpy", device="cpu"), values)
    for clone in copy.deepcopy(there.T), pickle.loads(pickle.dumps(there.T)):
        assert (clone.device, clone.tolist()) == ("cuda:0", values.T.tolist())
    with pytest.raises(dlbridge.CopyRequiredError):
        dlbridge.convert(there, "numpy", copy=False)
    with pytest.raises(BufferError, match="CPU"):
        memoryview(there)


@pytest.mark.parametrize("index", [np.s_[:], np.s_[::-1, 3:-2], np.s_[:, ::2]], ids=str)
def test_transfers_of_many_slabs(index):
    values = np.random.default_rng(0).integers(0, 2**31, (1301, 1000), np.int32)
    stream = Stream()
    there = dlbridge.asarray(values[index]).to("cuda", stream=stream.delay())
    back = np.zeros_like(values)
    dlbridge.asarray(back[index]).copy_from(there, stream=stream)
    assert np.array_equal(back[index], values[index])


def test_strided_transfers_of_many_slabs_between_gpus(second_gpu):
    values = np.random.default_rng(0).integers(0, 2**31, (400, 1024), np.int64)
    target = dlbridge.zeros((400, 1024), "int64", device="cuda:1")
    target[:, 8:].copy_from(dlbridge.asarray(values, device="cuda:0")[:, :-8])
    assert np.array_equal(np.asarray(target.to("cpu"))[:, 8:], values[:, :-8])


def test_staging_is_bounded(sim):
    values = np.resize(np.arange(251, dtype=np.uint8), 80 << 20)
    assert np.array_equal(np.asarray(dlbridge.asarray(values, device="cuda").to("cpu")), values)
    assert 0 < sim["pinned_bytes"] <= 64 << 20


def test_the_host_fills_one_chunk_while_the_last_is_in_flight(sim):
    target = dlbridge.empty(2 << 20, "uint8", device="cuda")
    target.copy_from(np.ones(2 << 20, np.uint8)).synchronize()
    stream, transfers = Stream(), sim["cuMemcpyHtoDAsync_v2"]
    target.copy_from(np.ones(2 << 20, np.uint8), stream=stream)
    assert sim["cuMemcpyHtoDAsync_v2"] == transfers + 2
    assert stream.is_busy()


def test_pinned_memory_is_sent_as_it_lies(sim):
    pinned = dlbridge.zeros(20 << 20, "uint8", pinned=True)
    for source in pinned, np.asarray(pinned):
        transfers = sim["cuMemcpyHtoDAsync_v2"]
        dlbridge.asarray(source, device="cuda")
        assert sim["cuMemcpyHtoDAsync_v2"] == transfers + 1


def test_only_distinct_and_narrow_elements_cross(sim):
    target, before = dlbridge.empty((100, 64), "float32", device="cuda"), sim["bytes_copied"]
    target.copy_from(np.arange(64, dtype=np.uint8))
    assert sim["bytes_copied"] == before + 64
    assert target[99].tolist() == list(range(64))


def test_offsets_beyond_32_bits():
    buffer, step = Buffer((5 << 30) + 64), 1 << 30
    far = tensor_over(buffer, "uint8", (6, 32), (step, 1))
    values = np.arange(192, dtype=np.uint8).reshape(6, 32)
    far.copy_from(values)
    assert Stream(handle=driver.LEGACY).read(buffer.address + 5 * step, 32) == values[5].tobytes()
    assert far[::-1].T.astype("float32").tolist() == values[::-1].T.tolist()
    square = tensor_over(buffer, "uint8", (20, 32), (step // 4, 1))
    square.copy_from(np.arange(20, dtype=np.uint8)[:, None])
    assert square.T.contiguous().tolist() == [list(range(20))] * 32


@pytest.mark.parametrize("rows", [(2**31 - 1) // 7, 2**32 // 7 + 5])
def test_positions_around_32_bits(rows):
    """The simulator runs only the first and the last blocks of these grids."""
    row = dlbridge.asarray(np.arange(14, dtype=np.uint8), device="cuda")[::2]
    sampled = driver.SIMULATOR and driver.Simulator().setting("only_end_blocks", 2)
    with sampled or contextlib.nullcontext():
        repeated = row.broadcast_to((rows, 7)).contiguous()
        repeated.synchronize()
    assert repeated[:100].tolist() == repeated[-100:].tolist() == [list(range(0, 14, 2))] * 100
