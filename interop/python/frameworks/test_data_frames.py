"""pandas and polars, and their missing values."""

import random

import numpy as np
import pytest
from support import assert_same

import dlbridge
from dlbridge import asarray

pd, pl = pytest.importorskip("pandas"), pytest.importorskip("polars")
BIG = 2**53 + 1

with_a_null = pytest.mark.parametrize(
    "make",
    [
        lambda n: pd.Series([n, None], dtype="Int64"),
        lambda n: pd.Series([n, None], dtype="int64[pyarrow]"),
        lambda n: pd.Series([n, None], dtype="Int64").astype("category"),
        lambda n: pd.array([n, None], dtype="UInt64"),
        lambda n: pd.Index([n, None], dtype="Int64"),
        lambda n: pd.Series([n, None], dtype="Int64").to_frame(),
        lambda n: pl.Series([n, None]),
        lambda n: pl.Series([[n, None]], dtype=pl.Array(pl.Int64, 2)),
        lambda n: pl.Series([[n], None], dtype=pl.Array(pl.Int64, 1)),
        lambda n: pl.DataFrame({"a": [n], "b": pl.Series([None], dtype=pl.Int8)}),
        lambda n: pl.Series([{"a": n}, {"a": None}]),
    ],
)


@with_a_null
@pytest.mark.parametrize("dtype", ["int64", "uint8", "bool", "float4_e2m1fn"])
def test_a_null_becomes_no_number(make, dtype):
    with pytest.raises(BufferError, match=r"null; call \.fill"):
        asarray(make(1), dtype=dtype)
    with pytest.raises(BufferError, match="null"):
        asarray([make(1)], dtype=dtype)


@with_a_null
def test_a_null_is_nan_where_that_costs_no_digits(make):
    assert_same(asarray(make(7), dtype="float32").reshape(-1), np.float32([7, np.nan]))
    with pytest.raises(BufferError, match=r"digits|object array"):
        asarray(make(BIG))


@pytest.mark.parametrize(
    "column", [pd.Series([1.5, None]), pd.Series([True, None]), pl.Series([True, None])]
)
def test_other_nulls(column):
    for dtype in "int32", "bool":
        with pytest.raises(BufferError, match="null"):
            dlbridge.zeros(2, dtype).copy_from(column)
    assert np.isnan(asarray(column, dtype="float64")[1].item())


@pytest.mark.parametrize("library", [pd, pl])
def test_columns_without_nulls_are_shared_and_exact(library):
    column = library.Series([BIG, 2])
    assert asarray(column, copy=False).tolist() == [BIG, 2]
    assert asarray(library.Series([1.0, None])).tolist()[0] == 1


@pytest.mark.parametrize("library", [pd, pl])
def test_each_column_of_a_frame_is_cast_by_itself(library):
    frame = library.DataFrame({"a": [BIG, 1], "b": [0.5, 1e30], "c": [True, False]})
    result = asarray(frame, dtype="int64")
    assert (result.tolist(), result.is_contiguous) == ([[BIG, 0, 1], [1, 2**63 - 1, 0]], True)
    assert dlbridge.explain(frame, "numpy", dtype="float32").copies
    with pytest.raises(dlbridge.CopyRequiredError):
        asarray(frame[["a", "b"]], copy=False)


def test_a_frame_keeps_its_imaginary_parts():
    frame = pd.DataFrame({"a": [1 + 2j], "b": [3j]})
    assert asarray(frame, dtype="complex64").tolist() == [[1 + 2j, 3j]]
    with pytest.raises(TypeError, match="complex"):
        asarray(frame, dtype="float32")


@pytest.mark.parametrize("seed", range(100))
def test_a_frame_of_one_dtype_is_what_to_numpy_gives(seed):
    draw, table = random.Random(seed), pd.DataFrame(np.arange(24.0).reshape(4, 6))
    steps = [
        lambda x: x.T,
        lambda x: x.iloc[::-1, ::2],
        lambda x: x[draw.sample(list(x.columns), len(x.columns))],
        lambda x: x.assign(more=1.0),
        lambda x: x.copy(),
        lambda x: x.iloc[:0],
    ]
    for step in draw.choices(steps, k=3):
        table = step(table)
    for each in [table, *(column for _, column in table.items())]:
        expected, found = each.to_numpy(), dlbridge.convert(each, "numpy")
        assert (found.shape, found.tolist()) == (expected.shape, expected.tolist())
        assert not found.size or found.flags.writeable == expected.flags.writeable
    # Its own memory is still the frame's to write.
    table.iloc[:1, :1] = -1.0
