"""Every installed source against every installed target, in each layout and dtype."""

import gc
import weakref

import numpy as np
import pytest
from frameworks import EVERY_DTYPE, FP8, NATIVE, SOURCES, TARGETS, is_installed, usable, widened
from matrix import LAYOUTS, PAGE, data_for, expected, updated_page
from support import assert_same, eventually, placed

import dlbridge

DTYPES = sorted(EVERY_DTYPE if is_installed("ml_dtypes") else EVERY_DTYPE - FP8)


def name_of(framework):
    return framework.name


def check_result(target, result, data, dtype):
    assert target.dtype_of(result) == dtype
    assert target.shape_of(result) == data.shape
    if dtype in NATIVE:
        assert_same(target.read(result, dtype), data)
    assert_same(target.operate(result, dtype), widened(data, dtype))


def check_cell(source, target, layout, dtype):
    data = data_for(layout, dtype)
    array = source.make(data, dtype, layout)
    address = source.address(array) if source.exports(dtype) and data.size else 0
    facts = {"itemsize": data.itemsize, "is_readonly": source.is_readonly(layout)}
    outcome = expected(target, layout, dtype, address=address, **facts)
    if outcome == "refused":
        for attempt in dlbridge.explain, dlbridge.convert:
            with pytest.raises(BufferError, match=r"dtype=|x64|ml_dtypes|axes|empty"):
                attempt(array, target.name)
        return

    copies = outcome == "copied" or not source.exports(dtype)
    explanation = dlbridge.explain(array, target.name)
    result = dlbridge.convert(array, target.name)
    check_result(target, result, data, dtype)
    assert explanation.copies == copies, explanation.reason
    if data.size:
        assert (target.address(result) != address) == copies
    if copies:
        with pytest.raises(dlbridge.CopyRequiredError) as refusal:
            dlbridge.convert(array, target.name, copy=False)
        assert explanation.reason in str(refusal.value)
    else:
        copy = dlbridge.convert(array, target.name, copy=True)
        check_result(target, copy, data, dtype)
        assert not data.size or target.address(copy) != address


@pytest.mark.parametrize("target", usable(TARGETS), ids=name_of)
@pytest.mark.parametrize(
    ("source", "layout"),
    [
        pytest.param(source, layout, id=f"{source.name}-{layout}")
        for source in usable(SOURCES)
        for layout in LAYOUTS
        if layout in source.layouts
    ],
)
def test_cells(source, target, layout):
    dtypes = [dtype for dtype in DTYPES if source.makes(layout, dtype)]
    assert dtypes
    for dtype in dtypes:
        print(dtype)  # the last line of a failure's output names its cell
        check_cell(source, target, layout, dtype)


@pytest.mark.parametrize("target", usable(TARGETS), ids=name_of)
@pytest.mark.parametrize("source", usable(SOURCES), ids=name_of)
def test_result_outlives_its_source(source, target):
    # Large enough to go back to the system when freed, so that a stale pointer would fault.
    values = np.arange(1 << 18, dtype=np.float32).reshape(512, 512)
    result = dlbridge.convert(source.make(placed(values), "float32", "contiguous"), target.name)
    gc.collect(0)
    others = [source.make(placed(-values), "float32", "contiguous") for _ in range(3)]
    check_result(target, result, values, "float32")
    del others


@pytest.mark.parametrize("target", usable(TARGETS), ids=name_of)
@pytest.mark.parametrize("layout", ["contiguous", "reversed", "empty", "0-d"])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_source_is_released_whether_shared_copied_or_refused(target, layout, dtype):
    array = data_for(layout, dtype)
    reference = weakref.ref(array)
    try:
        target.operate(dlbridge.convert(array, target.name), dtype)
    except BufferError:
        assert layout in target.refused_layouts or not target.holds(dtype)
    del array
    assert eventually(lambda: reference() is None)


@pytest.mark.parametrize("target", usable(TARGETS), ids=name_of)
def test_cast_is_fused_into_the_copy(target):
    data = data_for("reversed", "int16")
    result = dlbridge.convert(data, target.name, dtype="float32")
    check_result(target, result, data.astype(np.float32), "float32")


@pytest.mark.parametrize("target", usable(TARGETS), ids=name_of)
def test_allow_readonly_shares(target):
    data = data_for("read-only", "float32")
    result = dlbridge.convert(data, target.name, allow_readonly=True)
    assert (target.address(result) != data.ctypes.data) == target.always_copies


def test_documented_tables_are_those_of_the_matrix():
    assert PAGE.read_text() == updated_page(), "run interop/python/matrix.py"
