"""No value changes without a word: checked casts, digits and masks."""

import array
import math
import random

import numpy as np
import pytest
from frameworks import is_installed
from support import assert_same

import dlbridge
from dlbridge import asarray, convert, explain

BIG = 2**53 + 1
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", "float32", "float64"]
SMALL_FLOATS = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float4_e2m1fn"]


class HasArray:
    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return np.array(self.values, dtype)


def containers():
    """Each makes something with the values of a flat array, in its order."""
    found = {
        "array": lambda x: x,
        "strided": lambda x: np.repeat(x, 2)[::2],
        "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
        "list": np.ndarray.tolist,
        "scalars": list,
        "rows": lambda x: [x[: len(x) // 2], x[len(x) // 2 :]],
        "__array__": HasArray,
        "objects": lambda x: HasArray(x.astype(object)),
    }
    if is_installed("pandas"):
        import pandas as pd
        import polars as pl
        import pyarrow as pa

        def column(library, x):
            return library.Series(np.float32(x) if x.dtype == "float16" else x)

        found |= {
            "chunks": lambda x: pa.chunked_array([x[:1], x[1:]]),
            "pandas": lambda x: column(pd, x),
            "pandas frame": lambda x: pd.DataFrame({"x": column(pd, x), "flag": True}),
            "polars": lambda x: column(pl, x),
            "polars chunks": lambda x: pl.concat([column(pl, x[:1]), column(pl, x[1:])]),
            "polars frame": lambda x: pl.DataFrame({"x": column(pl, x), "flag": True}),
        }
    return found


CONTAINERS = containers()


def fits(value, name):
    """Whether a cast only truncates or rounds `value`, by Python's and NumPy's own arithmetic."""
    if name == "bool":
        return value in (0, 1)
    if name in INTEGERS:
        return math.isfinite(value) and np.iinfo(name).min <= int(value) <= np.iinfo(name).max
    with np.errstate(all="ignore"):
        cast = float(np.float64(value).astype(name))
    if name == "float4_e2m1fn":
        return abs(value) < 7
    return math.isfinite(cast) if math.isfinite(value) else str(cast) == str(float(value))


def edge_values(name):
    powers = [sign * 2**bits for sign in (1, -1) for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64)]
    whole = [power + step for power in powers for step in (-1, 0, 1)]
    whole += [6, 7, 240, 248, 464, 465, 61439, 61440, 65519, 65520]
    if name in INTEGERS:
        return np.array([value for value in whole if fits(value, name)], name)
    others = [0.5, -0.5, 255.5, -128.5, 3.39e38, 3.4e38, 1e39, math.inf, -math.inf, math.nan]
    with np.errstate(all="ignore"):
        return np.array([float(value) for value in whole] + others).astype(name)


@pytest.mark.parametrize("container", CONTAINERS)
def test_narrow_refuses_exactly_the_casts_that_lose_a_value(container):
    pytest.importorskip("ml_dtypes")
    rng = random.Random(container)
    for _ in range(400):
        source, target = rng.choice(INTEGERS + FLOATS), rng.choice(INTEGERS + FLOATS + SMALL_FLOATS)
        target = "bool" if rng.random() < 0.05 else target
        values = np.ones(4, source)
        values[rng.randrange(4)] = odd_one = rng.choice(edge_values(source))
        given = CONTAINERS[container](values)
        print(source, target, odd_one)
        if fits(odd_one.item(), target):
            assert explain(given, "numpy", dtype=target, narrow=True)
            result = convert(given, "numpy", dtype=target, narrow=True)
            found = result[:, 0] if "frame" in container else result.ravel()
            assert found.tobytes() == convert(values, "numpy", dtype=target).tobytes()
            continue
        for function in convert, explain:
            with pytest.raises((ValueError, BufferError), match=r"does not fit|outside|null"):
                function(given, "numpy", dtype=target, narrow=True)


def test_narrow_checks_a_cast_to_a_tensor_and_of_a_tree():
    with pytest.raises(ValueError, match="300 does not fit in int8"):
        convert(np.array([300]), "dlbridge", dtype="int8", narrow=True)
    with pytest.raises(ValueError, match=r"tree\[0\]: 100000.0 does not fit in float16"):
        dlbridge.convert_tree([np.float32([1e5])], "numpy", floats="float16", narrow=True)
    with pytest.raises(ValueError, match="does not fit in complex64"):
        convert(np.array([1e39j]), "numpy", dtype="complex64", narrow=True)


def test_a_broadcast_is_checked_once():
    rows = np.broadcast_to(np.array([1, 2**40]), (2**40, 2))
    assert explain(rows[:, 0], "numpy", dtype="int8", narrow=True).copies
    with pytest.raises(ValueError, match="does not fit"):
        explain(rows, "numpy", dtype="int8", narrow=True)


@pytest.mark.parametrize("container", CONTAINERS)
def test_an_out_takes_no_value_that_it_would_change(container):
    def stacked(values, dtype, /, **keywords):
        part = CONTAINERS[container](np.array(values))
        out = np.zeros((1, *asarray(part, dtype="float64").shape), dtype)
        try:
            dlbridge.stack([part], out=out, **keywords)
        except Exception:
            assert not out.any()
            raise
        return (out[0, :, 0] if "frame" in container else out.ravel()).tolist()

    assert stacked([1, 255], "uint8") == [1, 255]
    assert stacked([1, 3], "float16") == stacked([1.0, 3.0001], "float16") == [1, 3]
    assert stacked([0.5, 2.7], "uint8", dtype="uint8") == [0, 2]
    for dtype in "uint8", "int64", "bool":
        with pytest.raises(TypeError, match=f'fractions in {dtype}; pass dtype="{dtype}"'):
            stacked([1.0, 0.0], dtype)
    for values, dtype in ([1, 300], "uint8"), ([-1, 0], "uint64"), ([1e5, 0], "float16"):
        with pytest.raises(ValueError, match=r"does not fit|outside"):
            stacked(values, dtype)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e10, -2147483649.0])
def test_a_python_float_that_is_no_int32(value):
    tensor = dlbridge.zeros(2, "int32")
    for write in (
        lambda: asarray([1.0] * 2000 + [value], dtype="int32"),
        lambda: asarray(value, dtype="int32"),
        lambda: tensor.fill(value),
        lambda: tensor.copy_from([1, value]),
        lambda: tensor.__setitem__(0, value),
    ):
        with pytest.raises(ValueError, match="the range of int32"):
            write()
    assert tensor.tolist() == [0, 0]
    assert tensor.fill(-2147483648.9).tolist() == [-(2**31)] * 2


def test_a_large_integer_is_rounded_once():
    value = 2**100 + 2**76 + 1
    for tensor in dlbridge.zeros(1).fill(value), asarray([value], dtype="float32"):
        assert tensor.item() == 2.0**100 + 2.0**77


def mixtures():
    found = [
        lambda n: [n, 0.5],
        lambda n: [[1j] * 2000, [1] * 1999 + [n]],
        lambda n: [np.array([n]), np.float32([1])],
        lambda n: [np.array([n]), np.uint64([1])],
    ]
    if is_installed("pandas"):
        import pandas as pd
        import polars as pl

        for library in pd, pl:
            found += [
                lambda n, frame=library.DataFrame: frame({"id": [1, n], "x": [0.5, 1]}),
                lambda n, frame=library.DataFrame: frame({"id": [n], "x": np.float32([1])}),
            ]
        found += [
            lambda n: pd.DataFrame({"id": [n], "count": np.uint64([1])}),
            lambda n: pd.DataFrame({"id": [n], "z": [1j]}),
            lambda n: pl.Series([{"id": n, "x": 0.5}]),
        ]
    return found


@pytest.mark.parametrize("mix", mixtures())
def test_integers_keep_their_digits_beside_floats(mix):
    for exact in 2**53, -(2**62):
        assert exact in asarray(mix(exact))
    for function in convert, explain:
        with pytest.raises(BufferError, match=f"some digits of {BIG}.*dtype="):
            function(mix(BIG), "numpy")
    assert 2**53 in asarray(mix(BIG), dtype="complex128")


def mixtures_with_nulls():
    if not is_installed("pandas"):
        return []
    import pandas as pd
    import polars as pl

    return [
        lambda n: pd.Series([n, None], dtype="Int32"),
        lambda n: pl.Series([n, None], dtype=pl.Int32),
        lambda n: [pd.DataFrame({"id": np.int32([n]), "x": [0.5]})],
        lambda n: pl.DataFrame({"id": pl.Series([n], dtype=pl.Int128), "x": 0.5}),
    ]


@pytest.mark.parametrize("mix", mixtures() + mixtures_with_nulls())
def test_integers_keep_their_digits_when_floats_are_narrowed(mix):
    pytest.importorskip("jax")
    for exact in 2**24, 3 << 28:
        assert exact in asarray(convert(mix(exact), "jax", narrow=True))
    for function in convert, explain:
        with pytest.raises(BufferError, match=r"(float32|complex64) .* lacks some digits.*dtype="):
            function(mix(2**24 + 1), "jax", narrow=True)
    assert 2**24 + 1 in asarray(convert(mix(2**24 + 1), "numpy", narrow=True))
    assert 2**24 in asarray(convert(mix(2**24 + 1), "jax", dtype="complex64", narrow=True))


@pytest.mark.parametrize("seed", range(200))
def test_a_list_reaches_jax_with_every_integer_or_not_at_all(seed):
    pytest.importorskip("jax")
    draw = random.Random(seed)
    values = [draw.randint(-999, 999) for _ in range(draw.choice([0, 3, 3000]))]
    whole = draw.choice([1, -1]) * draw.getrandbits(draw.randint(22, 27)) << draw.randint(0, 30)
    # A float may be rounded, whole or not.
    for value in whole, draw.choice([0.1, 16777217.0]):
        values.insert(draw.randint(0, len(values)), value)
    if int(np.float32(whole)) == whole:
        assert convert(values, "jax").tolist() == np.float32(values).tolist()
    else:
        with pytest.raises(BufferError, match="lacks some digits"):
            convert(values, "jax")


def test_whole_numbers_that_numpy_lacks_keep_their_digits_too():
    pl = pytest.importorskip("polars")
    for dtype in pl.Int128, pl.Decimal(30, 0), pl.Datetime("ns"):
        exact, inexact = (
            pl.DataFrame({"n": pl.Series([n]).cast(dtype), "x": 0.5}) for n in (7, BIG)
        )
        assert asarray(exact).tolist() == [[7, 0.5]]
        with pytest.raises(BufferError, match="some digits of column n"):
            asarray(inexact)


def test_an_empty_part_has_no_fractions():
    assert dlbridge.concat([np.array([1]), np.array([])], out=np.zeros(1, "i8")).tolist() == [1]


def test_a_sequence_is_read_once():
    class Draws:
        def __init__(self):
            self.values = iter([1, 2, 2.5, 3.5])

        def __len__(self):
            return 2

        def __getitem__(self, at):
            if at > 1:
                raise IndexError
            return next(self.values)

    assert asarray([Draws(), array.array("b", [3, 4]), Draws()]).tolist() == [
        [1, 2],
        [3, 4],
        [1, 2],
    ]


class Subclass(np.ndarray):
    pass


class Proxy:
    """Passes attributes on, as pint's quantities do."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.inner)


class Producer:
    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **keywords):
        return self.values.__dlpack__(**keywords)


def with_mask(holder, masked):
    holder.mask = masked.mask
    return holder


def lazily(make):
    return lambda masked: make(pytest.importorskip("dask.array"), masked)


MASKED = {
    "subclass": lambda masked: with_mask(masked.data.view(Subclass), masked),
    "__array__": lambda masked: with_mask(HasArray(masked.data), masked),
    "producer": lambda masked: with_mask(Producer(masked.data), masked),
    "proxy": Proxy,
    "dask": lazily(lambda da, masked: da.from_array(masked, chunks=2)),
    "dask, unannounced": lazily(
        lambda da, masked: da.ones(3).map_blocks(lambda _: masked, meta=np.ones(0))
    ),
}


@pytest.mark.parametrize("kind", MASKED)
def test_a_mask_is_never_dropped(kind):
    masked = MASKED[kind](np.ma.masked_greater([1.0, 2.0, 999.0], 100))
    for take in asarray, lambda x: asarray([x]), lambda x: dlbridge.stack([x], dtype="float32"):
        with pytest.raises(BufferError, match="masked array"):
            take(masked)


@pytest.mark.parametrize("kind", ["subclass", "__array__", "producer", "proxy"])
def test_a_mask_that_hides_nothing_is_no_obstacle(kind):
    values = np.ma.array([1.0, 2.0], mask=[False, False])
    assert_same(asarray(MASKED[kind](values)), values.data)


def test_dask_is_computed_once():
    da, computed = pytest.importorskip("dask.array"), []
    lazy = da.ones(4, chunks=2).map_blocks(lambda x: computed.append(x) or x, meta=np.ones(0))
    assert explain(lazy, "numpy").copies and not computed
    assert convert(lazy, "numpy", dtype="int8").tolist() == [1] * 4 and len(computed) == 2
