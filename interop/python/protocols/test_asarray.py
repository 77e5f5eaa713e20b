"""What `asarray` takes besides DLPack, and the buffer that a tensor offers."""

import array
import ctypes
import hashlib
import io
import mmap
import sys
import sysconfig
from types import SimpleNamespace

import numpy as np
import pytest
from frameworks import NATIVE
from support import assert_same, peak_growth

import dlbridge
from dlbridge import asarray


class HasArrayMethod:
    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


def with_interface(values, **changes):
    return SimpleNamespace(__array_interface__=values.__array_interface__ | changes, holds=values)


every_route = pytest.mark.parametrize(
    "route", [np.asarray, memoryview, with_interface, HasArrayMethod]
)


@pytest.mark.parametrize(
    "make",
    [
        lambda: b"abc",
        lambda: bytearray(b"abc"),
        lambda: memoryview(b"abcdef")[::-2],
        lambda: array.array("h", [1, -2]),
        lambda: array.array("d", [1.5]),
        lambda: array.array("l", [1, 2]),
        lambda: (ctypes.c_float * 2 * 3)((1, 2), (3, 4), (5, 6)),
        lambda: mmap.mmap(-1, 16),
    ],
)
def test_buffers_are_shared(make):
    source = make()
    tensor, expected = asarray(source, copy=False), np.asarray(memoryview(source))
    assert_same(tensor, expected)
    assert tensor.data_ptr == expected.ctypes.data
    assert tensor.readonly == memoryview(source).readonly


@pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="without a GIL the view is exported"
)
def test_a_memoryview_can_be_released_while_its_memory_is_shared():
    with memoryview(bytearray(b"ab")) as view:
        tensor = dlbridge.asarray(view)
    assert tensor.tolist() == [97, 98]


def test_a_buffer_of_pointers_is_refused_and_released():
    exporters = pytest.importorskip("_testbuffer")
    rows = exporters.ndarray([*range(6)], shape=[2, 3], format="i", flags=exporters.ND_PIL)
    before = sys.getrefcount(rows)
    with pytest.raises(BufferError, match="pointers to rows"):
        dlbridge.asarray(rows)
    assert sys.getrefcount(rows) == before


def test_shared_buffer_cannot_be_resized():
    source = bytearray(4)
    tensor = asarray(source)[1:]
    with pytest.raises(BufferError):
        source.clear()
    del tensor
    source.clear()


@every_route
@pytest.mark.parametrize("dtype", sorted(NATIVE))
def test_strided_memory_is_shared(route, dtype):
    values = np.arange(24).astype(dtype).reshape(4, 6)[::-1, 1::2].T
    tensor = asarray(route(values), copy=False)
    assert_same(tensor, values)
    assert tensor.data_ptr == values.ctypes.data


@every_route
@pytest.mark.parametrize("dtype", ["i2", "u4", "f2", "f8", "c8", "c16"])
@pytest.mark.parametrize(("order", "gap"), [("S", 0), ("=", 1), ("S", 3)])
def test_byte_order_and_odd_strides_take_one_copy(route, dtype, order, gap):
    fields = [("value", np.dtype(dtype).newbyteorder(order)), ("gap", "u1", (gap,))]
    values = np.zeros((3, 4), fields)["value"].T[::-1]
    values[...] = np.arange(12).reshape(4, 3) * (1 + 2j if dtype[0] == "c" else 1)
    assert_same(asarray(route(values)), values.astype(dtype))
    assert_same(asarray(route(values), dtype="complex128"), values.astype(complex))
    assert_same(dlbridge.concat([route(values)]), values.astype(dtype))
    with pytest.raises(dlbridge.CopyRequiredError, match=r"byte order|item size"):
        asarray(route(values), copy=False)


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_no_second_copy_is_made_on_the_way(dtype):
    setup = "values = numpy.ones(1 << 24, '>f4,u1')['f0'][::-1]"
    nbytes = np.dtype(dtype or "float32").itemsize << 24
    growth = peak_growth(setup, f"dlbridge.asarray(values, dtype={dtype!r})")
    assert 0.9 * nbytes < growth < 1.25 * nbytes


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "I;16", "I;16B", "F", "1"])
def test_pillow_images(mode):
    image = pytest.importorskip("PIL.Image").frombytes(mode, (5, 3), bytes(range(60)))
    assert asarray(image).tolist() == np.asarray(image).tolist()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"data": bytes(8)}, "outside its buffer"),
        ({"data": bytes(32), "offset": -1}, "outside its buffer"),
        ({"data": (0, False)}, "NULL"),
        ({"strides": (8, 8)}, "different lengths"),
        ({"shape": (-4,)}, "negative"),
        ({"mask": np.ones(4, bool)}, "masked"),
    ],
)
def test_bad_array_interface(changes, cause):
    with pytest.raises(BufferError, match=cause):
        asarray(with_interface(np.zeros(4), **changes))


@pytest.mark.parametrize(
    "values",
    [
        True,
        3,
        2.5,
        1j,
        2**63,
        np.float32(2),
        np.float64(2),
        np.bool_(True),
        [],
        [[], []],
        range(4),
        [True, 2],
        [(1, 2.5), (3, 4)],
        [1, 2j],
        [np.int8(1), np.int8(2)],
        [np.int8(1), 2.5],
        [np.ones(2, np.int16), np.zeros(2, np.int16)],
    ],
    ids=repr,
)
def test_python_values_become_what_numpy_makes(values):
    assert_same(asarray(values), np.asarray(values))


def test_python_values_take_the_dtype_exactly():
    assert asarray([2**63 + 1, 1.9], dtype="uint64").tolist() == [2**63 + 1, 1]
    with pytest.raises(dlbridge.CopyRequiredError):
        asarray([1], copy=False)


def containing_itself():
    values = []
    values.append(values)
    return values


def sharing_rows(depth):
    return [sharing_rows(depth - 1)] * 1000 if depth else 0


@pytest.mark.parametrize(
    ("error", "cause", "make"),
    [
        (ValueError, "ragged", lambda: [[1], [1, 2]]),
        (ValueError, "ragged", lambda: [1, [2]]),
        (ValueError, "contains itself", containing_itself),
        (MemoryError, "allocate", lambda: sharing_rows(5)),
        (ValueError, "no integer dtype", lambda: [-1, 2**63]),
        (TypeError, "NoneType", lambda: [None]),
        (TypeError, "dict", dict),
        (BufferError, "string", lambda: "text"),
        (BufferError, "string", lambda: np.array(["text"])),
        (BufferError, "string", lambda: np.array([b"text"])),
        (BufferError, "object", lambda: np.array([{}])),
        (BufferError, "structured", lambda: np.zeros(2, "i4,f4")),
        (BufferError, "date", lambda: np.zeros(2, "datetime64[s]")),
        (BufferError, "masked", lambda: np.ma.array([1, 2], mask=[0, 1])),
        (BufferError, "masked", lambda: HasArrayMethod(np.ma.array([1], mask=[1]))),
        (BufferError, "sparse", lambda: pytest.importorskip("scipy.sparse").csr_matrix([[1]])),
        (BufferError, "sparse", lambda: pytest.importorskip("scipy.sparse").coo_array([[1]])),
    ],
)
def test_refusals_name_their_cause(error, cause, make):
    source = make()
    with pytest.raises(error, match=rf"^asarray: .*{cause}"):
        asarray(source)


@pytest.mark.parametrize("dtype", ["int16", np.int16, np.dtype("int16"), dlbridge.DType("int16")])
def test_ways_to_name_a_dtype(dtype):
    assert dlbridge.zeros(1, dtype).dtype == "int16"


def test_tensor_offers_a_buffer():
    tensor = asarray([[1, 2], [3, 4]], dtype="int16")
    view = memoryview(tensor.T)
    assert (view.format, view.strides, view.tolist()) == ("h", (2, 4), [[1, 3], [2, 4]])
    assert hashlib.sha256(tensor).digest() == hashlib.sha256(tensor.tobytes()).digest()
    io.BytesIO(bytes(2)).readinto(tensor)
    assert tensor.tolist() == [[0, 2], [3, 4]]
    with pytest.raises(BufferError, match="contiguous"):
        hashlib.sha256(tensor.T)
    with pytest.raises(TypeError):
        io.BytesIO(b"x").readinto(asarray(b"a"))
    assert not np.asarray(asarray(b"a")).flags.writeable


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn"])
def test_ml_dtypes_are_shared_both_ways(ml_dtypes, name):
    values = np.array([0.5, 1, 4], getattr(ml_dtypes, name))
    tensor = asarray(values, copy=False)
    assert tensor.tolist() == [0.5, 1, 4]
    back = np.asarray(tensor)
    assert (back.dtype, back.ctypes.data) == (values.dtype, values.ctypes.data)


def test_numpy_array_that_is_reshaped_in_place_leaves_the_tensor_alone():
    values = np.arange(6)
    tensor = asarray(values)
    values.resize((2, 3), refcheck=False)
    assert tensor.tolist() == list(range(6))
    with pytest.raises(ValueError, match="resize"):
        values.resize(1000)


def test_object_pointers_are_never_taken_as_bytes():
    with pytest.raises(BufferError, match="object array"):
        dlbridge.frombytes(np.array([None]), 8, "uint8")
    assert dlbridge.frombytes(np.ones(1, [("Odd", "u1")]), 1, "uint8").tolist() == [1]


RUNS = [
    [1, -2, 3],
    [2**62, -(2**62), 2**53 + 1],
    [0.5, -1e300, float("inf")],
    [True, False, True],
    [1 + 2j, -3j, 0j],
    *(list(np.arange(3).astype(name)) for name in "?bBhHiIlLqefdFD"),
]


@pytest.mark.parametrize("second", RUNS, ids=lambda run: type(run[0]).__name__)
def test_long_runs_of_numbers_give_what_numpy_does(second):
    for first in RUNS:
        values = first * 500 + second * 1500 + first
        expected = np.asarray(values)
        # NumPy makes floats of any signed integers with uint64, even where one type holds them all.
        has_floats = any(np.asarray(run).dtype.kind in "fc" for run in (first, second))
        if has_floats and any(run is RUNS[1] for run in (first, second)):
            with pytest.raises(BufferError, match=f"some digits of {2**53 + 1}"):
                dlbridge.asarray(values)
            assert_same(dlbridge.asarray(values, dtype=expected.dtype), expected)
        elif has_floats or expected.dtype.kind != "f":
            assert_same(dlbridge.asarray(values), expected)
            assert_same(
                dlbridge.asarray([values[i : i + 3] for i in range(0, len(values), 3)]),
                expected.reshape(-1, 3),
            )


@pytest.mark.parametrize("odd_one", [300, -1, 2**63, 2**200])
def test_one_integer_that_does_not_fit_is_found_in_a_run(odd_one):
    with pytest.raises(ValueError, match=r"range of uint8|128 bits"):
        dlbridge.asarray([1] * 1500 + [odd_one] + [1] * 9, dtype="uint8")


def test_a_number_in_the_place_of_a_row_is_ragged():
    with pytest.raises(ValueError, match="ragged"):
        dlbridge.asarray([[1.0, 2.0], 3.0])
