"""Casts on the GPU give the host's bits, NaNs included."""

import numpy as np
import pytest
from driver import LEGACY, SIMULATOR, Buffer, Simulator, Stream
from producers import ByExchangeApi, describe, immortal, tensor_over

import dlbridge

NARROW = """bool int8 uint8 float8_e3m4 float8_e4m3 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz
    float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float6_e2m3fn float6_e3m2fn float4_e2m1fn
    int1 int2 int4 uint1 uint2 uint4 int4_padded float6_e2m3fn_padded"""
WIDE = "int16 uint16 float16 bfloat16 int32 uint32 float32 int64 uint64 float64"
COMPLEX = ["complex32", "bcomplex32", "complex64", "complex128"]
COMMON = ["bool", "int8", "uint8", *WIDE.split()]
DTYPES = NARROW.split() + WIDE.split() + COMPLEX


def patterns(dtype):
    """Every value of up to 16 bits. For wider types, the edges of every narrower type."""
    rng, bits = np.random.default_rng(0), dlbridge.DType(dtype).bits
    if bits <= 8:
        return np.tile(np.arange(256, dtype=np.uint8), 3).tobytes() + rng.bytes(768)
    if bits == 16:
        return np.arange(1 << 16, dtype=np.uint16).tobytes()
    if dtype in COMPLEX:
        part = {"complex64": "float32", "complex128": "float64"}.get(dtype)
        return patterns(part)[: 1 << 16] if part else patterns("float16")
    # A few leading bits, a tie below them, and the tie's neighbours, at every position.
    ties = [(1 << top) + (odd << low + 1) + (1 << low) for top in range(1, 64) for odd in (0, 1)
            for low in (top - n for n in (1, 2, 3, 4, 5, 8, 11, 24, 53)) if low >= 0]  # fmt: skip
    near = [value + step for value in ties + [1 << n for n in range(64)] for step in (-1, 0, 1)]
    if "int" in dtype:
        values = np.array([n % 2**64 for n in near], np.uint64)
        return np.concatenate([values, -values]).astype(dtype).tobytes() + rng.bytes(8192)
    fractions = [1, 2 - 2**-11, 2 - 2**-8, *(1 + k * 2.0**-n for n in (1, 2, 3, 4, 5, 8, 11, 24)
                                             for k in (1, 3))]  # fmt: skip
    powers = [*range(-152, -120), *range(-28, 18), 30, 31, 32, 62, 63, 64, 126, 127, 128]
    with np.errstate(over="ignore"):
        values = np.append(np.outer(2.0 ** np.array(powers), fractions), [0, np.inf, np.nan])
        codes = np.concatenate([values, -values]).astype(dtype).view(f"uint{bits}")
    return np.concatenate([codes[::-1], codes - 1, codes + 1]).tobytes() + rng.bytes(8192)


@pytest.mark.parametrize("source", DTYPES)
def test_all_pairs(source):
    data = patterns(source)
    count = len(data) * 8 // dlbridge.empty(8, source).nbytes
    buffers = Buffer.holding(data), Buffer.holding(data, "cpu")
    there, here = (tensor_over(buffer, source, (count,)) for buffer in buffers)
    wrong = {}
    for target in COMPLEX if source in COMPLEX else DTYPES:
        found, expected = (np.frombuffer(t.astype(target).tobytes(), "u1") for t in (there, here))
        if len(differences := np.flatnonzero(found != expected)):
            at = differences[0] * count // len(found)
            wrong[target] = f"{len(differences)} bytes differ, first for {here[at].tobytes().hex()}"
    assert not wrong


# The kernel, the source's view, and how many bytes each side lies past an aligned address, for
# items of `size` bytes.
PATHS = {
    "vectors": ("cast_sweep", lambda t: t, lambda size: 0, lambda size: 0),
    "scalar reads": ("cast_sweep", lambda t: t, lambda size: size, lambda size: 0),
    "scalars": ("cast_sweep", lambda t: t, lambda size: size, lambda size: size),
    "channels": ("cast_sweep", lambda t: t.reshape(-1, 3).T, lambda size: 0, lambda size: 0),
    "tiles": ("cast_transpose", lambda t: t.reshape(-1, 123).T, lambda size: 0, lambda size: 0),
    "misaligned": ("convert_any", lambda t: t, lambda size: 1, lambda size: 1),
}


def with_random_values(dtype):
    """`patterns`, with more of what random bits seldom give: NaNs, and numbers of middling size."""
    rng, bits = np.random.default_rng(1), dlbridge.DType(dtype).bits
    if bits <= 16:
        return patterns(dtype)
    noise = np.frombuffer(rng.bytes(1024 * bits), f"uint{bits}")
    if "int" in dtype:
        more = [noise.view(dtype) >> rng.integers(0, bits, len(noise)).astype(dtype)]
    else:
        middling = rng.standard_normal(len(noise)) * 2.0 ** rng.integers(-30, 66, len(noise))
        infinities = np.array([np.inf, -np.inf], dtype).view(noise.dtype)
        payloads = np.array([1 << n for n in range(np.finfo(dtype).nmant)], noise.dtype)
        more = [middling.astype(dtype), infinities[:, None] | np.append(payloads, noise[:256])]
    return patterns(dtype) + b"".join(each.tobytes() for each in more)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("source", COMMON)
def test_common_pairs_by_every_path(source, path):
    kernel, view, source_offset, target_offset = PATHS[path]
    size, data = dlbridge.DType(source).bits // 8, with_random_values(source)
    data += data[: -len(data) % (4 * 123 * size)] + data[: 12 * 123 * size]
    count, offset = len(data) // size, source_offset(size)
    buffers = [Buffer.holding(bytes(offset) + data, kind) for kind in ("cuda", "cpu")]
    there, here = (view(tensor_over(each, source, (count,), None, offset)) for each in buffers)
    for target in COMMON:
        expected, target_size = here.astype(target), dlbridge.DType(target).bits // 8
        if target == source != "bool" or (path == "misaligned" and size == target_size == 1):
            continue
        offset = target_offset(target_size)
        output = Buffer(offset + expected.nbytes)
        slot = "" if kernel == "convert_any" else f"_{max(size, target_size, 4)}"
        launches = SIMULATOR and Simulator()[f"kernel:{kernel}{slot}"]
        tensor_over(output, target, here.shape, None, offset).copy_from(there).synchronize()
        is_equal = output.read()[offset:] == expected.tobytes()
        assert is_equal, target
        assert not SIMULATOR or Simulator()[f"kernel:{kernel}{slot}"] == launches + 1, target


@pytest.mark.parametrize(
    "source", ["int8", "uint8", "int64", "float16", "bfloat16", "float32", "float64", *COMPLEX[2:]]
)
def test_negated_and_conjugated_sources(source):
    """Only torch has such tensors. It supplies the flags here, and a buffer the memory."""
    torch = pytest.importorskip("torch")

    class Flagged(torch.Tensor):
        __dlpack_c_exchange_api__ = ByExchangeApi.__dlpack_c_exchange_api__
        stream = Stream(handle=LEGACY)

        def managed(self):
            return immortal(describe(self.buffer, source, self.shape))

    data = patterns(source)
    data = data[:4096] + data[len(data) // 2 - 4096 : len(data) // 2] + data[-4096:]
    plain = torch.frombuffer(bytearray(data), dtype=getattr(torch, source))
    views = [torch._neg_view(plain)]
    if source in COMPLEX:
        views += [plain.conj(), torch._neg_view(plain).conj()]
    for view in views:
        there = view.as_subclass(Flagged)
        there.buffer = Buffer.holding(data)
        for target in COMPLEX if source in COMPLEX else DTYPES:
            found, expected = (dlbridge.asarray(each, dtype=target) for each in (there, view))
            is_equal = found.tobytes() == expected.tobytes()
            assert found.device == "cuda:0" and is_equal, target


@pytest.mark.parametrize("source", ["cuda", "cuda_host", "cpu"])
@pytest.mark.parametrize("target", ["cuda:0", "cuda_host", "cpu"])
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t[::-1], lambda t: t[1].broadcast_to(4)])
def test_every_copy_writes_bools_as_0_or_1(source, target, view):
    buffer = Buffer.holding(bytes([0, 255, 2, 1]), source)
    copy = view(tensor_over(buffer, "bool", (4,))).to(target, copy=True)
    assert copy.view("uint8").tolist() == view(dlbridge.asarray([0, 1, 1, 1])).tolist()
