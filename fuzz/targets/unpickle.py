"""The Python half of the pickle target. It runs where `_native` is a built-in module."""

import importlib
import math
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.modules["dlbridge._native"] = native = importlib.import_module("_native")
sys.path.insert(0, str(Path(__file__).parents[2] / "python"))
dlbridge = importlib.import_module("dlbridge")

# The bits of one lane, and the bytes that a change of byte order reverses.
LANES = {
    "uint8": (8, 1),
    "bool": (8, 1),
    "int16": (16, 2),
    "bfloat16": (16, 2),
    "float32": (32, 4),
    "int64": (64, 8),
    "complex32": (32, 2),
    "complex128": (128, 8),
    "handle128": (128, 16),
    "float8_e4m3fn": (8, 1),
    "float6_e2m3fn": (6, 1),
    "int4": (4, 1),
    "uint1": (1, 1),
}
DEVICES = ["cpu"] * 12 + ["cuda:0", "cuda_host:0", "cuda_managed:1", "vulkan:0"]
BUFFERS: list[Callable[[bytes], Any]] = [
    bytes,
    bytearray,
    lambda data: memoryview(b"." + data)[1:],
    lambda data: pickle.PickleBuffer(bytearray(data)),
    lambda data: dlbridge.frombytes(data, (len(data),), "uint8"),
]
REFUSALS = (ValueError, TypeError, BufferError, dlbridge.CudaError)


def dense_strides(shape: list[int], order: int) -> list[int]:
    axes, strides, covered = list(range(len(shape))), [0] * len(shape), 1
    while axes:
        order, choice = divmod(order, len(axes))
        axis = axes.pop(choice)
        strides[axis] = covered
        covered *= max(shape[axis], 1)
    return strides


def gathered(data: bytes, shape: list[int], strides: list[int], bits: int) -> bytes:
    offsets = [0]
    for extent, stride in zip(shape, strides, strict=True):
        offsets = [offset + at * stride for offset in offsets for at in range(extent)]
    source, mask = int.from_bytes(data, "little"), (1 << bits) - 1
    elements = ((source >> offset * bits & mask) << at * bits for at, offset in enumerate(offsets))
    return sum(elements).to_bytes(len(data), "little")


def check(choices: bytes, extents: bytes, damage: list[tuple[int, Any]], noise: bytes) -> None:
    lane, lanes, device, buffer, order, flags = choices
    name, (bits, swapped_bytes) = list(LANES.items())[lane % len(LANES)]
    lanes = max(lanes % 8 - 3, 1)
    dtype, bits = f"{name}x{lanes}", bits * lanes
    if flags & 1 and bits % 8:
        dtype, bits = f"{dtype}_padded", -(-bits // 8) * 8
    shape = [extent % 5 for extent in extents[:4]]
    strides, nbytes = dense_strides(shape, order), -(-math.prod(shape) * bits // 8)
    data = ((noise or b"\x01") * nbytes)[:nbytes]
    fields = [
        BUFFERS[buffer % len(BUFFERS)](data),
        dtype,
        tuple(shape),
        tuple(strides),
        DEVICES[device % len(DEVICES)],
        "big" if flags & 2 else "little",
        bool(flags & 4),
    ]
    is_sound = not damage and fields[4] == "cpu" and not (name == "handle128" and flags & 2)
    version: Any = 1
    state: Any = None
    for field, junk in damage:
        junk = tuple(junk) if isinstance(junk, list) and field & 16 else junk
        if field % 16 == 14:
            version = junk
        elif field % 16 == 15:
            state = junk
        else:
            fields[field % 16 % 7] = junk

    try:
        tensor = native._unpickle(version, tuple(fields) if state is None else state)
    except REFUSALS:
        if is_sound:
            raise
        return
    values = tensor.tobytes()
    if is_sound:
        if fields[5] == "big":
            starts = range(0, nbytes, swapped_bytes)
            data = b"".join(data[start : start + swapped_bytes][::-1] for start in starts)
        if name == "bool":
            data = bytes(map(bool, data))
        assert tensor.shape == tuple(shape)
        assert values == gathered(data, shape, strides, bits)
    again = pickle.loads(pickle.dumps(tensor, 4 if flags & 8 else 5))
    assert (again.shape, again.dtype, again.tobytes()) == (tensor.shape, tensor.dtype, values)
