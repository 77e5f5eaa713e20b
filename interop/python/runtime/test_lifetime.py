"""Ownership, interpreter exit, forks and threads."""

import gc
import mmap
import os
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from frameworks import TARGETS, usable
from numpy.lib.stride_tricks import sliding_window_view
from support import assert_same, releases_the_gil, run_python

import dlbridge


def test_import_and_use_load_no_framework():
    program = """
        import sys
        before = set(sys.modules)
        import dlbridge
        dlbridge.asarray([1, 2]).astype("bfloat16").tolist()
        loaded = {name.split(".")[0] for name in set(sys.modules) - before}
        print(*sorted(loaded - sys.stdlib_module_names))
    """
    assert run_python(program) == "dlbridge"


def test_clean_exit_with_tensors_alive():
    program = f"""
        import atexit, sys, threading, numpy, dlbridge
        alive = [dlbridge.asarray(bytearray(8)), dlbridge.asarray(numpy.ones(8)).__dlpack__()]
        for target in {[target.name for target in usable(TARGETS)]}:
            there = dlbridge.convert(numpy.ones((64, 64), "float32"), target)
            alive += [there, dlbridge.asarray(there)[1:], dlbridge.convert(there, "numpy")]
        alive.append(alive)
        sys.alive = alive
        atexit.register(lambda: print(dlbridge.asarray(numpy.ones(1)).item()))

        def copy_for_ever(source=numpy.ones((1024, 1024))):
            while True:
                dlbridge.asarray(source).T.copy()
        threading.Thread(target=copy_for_ever, daemon=True).start()
    """
    assert run_python(program).endswith("1.0")


@pytest.mark.parametrize(
    ("needs", "step"),
    [
        ("numpy", "dlbridge.from_dlpack(numpy.from_dlpack(x))"),
        ("numpy", "dlbridge.convert(x, 'numpy')"),
        ("numpy", "dlbridge.asarray(memoryview(x))"),
        ("numpy", "x[::-1]"),
        ("torch", "dlbridge.convert(x, 'torch')"),
    ],
)
def test_a_million_round_trips_are_released(needs, step):
    pytest.importorskip(needs)
    if "numpy.from_dlpack" in step and np.lib.NumpyVersion(np.__version__) < "2.1.0":
        pytest.skip("this NumPy makes its imports read-only, so a copy ends the chain")
    program = f"""
        import weakref, numpy, dlbridge
        root = numpy.ones(4)
        x, reference = dlbridge.asarray(root), weakref.ref(root)
        del root
        for _ in range(1_000_000):
            x = {step}
        assert reference() is not None
        del x
        print(reference())
    """
    assert run_python(program) == "None"


@pytest.mark.parametrize(
    "holder",
    [
        lambda t: t[1:].T,
        lambda t: t.__dlpack__(),
        lambda t: t.__dlpack__(max_version=(1, 0)),
        memoryview,
        np.asarray,
        iter,
    ],
)
def test_last_holder_releases_the_owner(holder):
    array = np.ones(4)
    reference, held = weakref.ref(array), holder(dlbridge.from_dlpack(array))
    del array
    assert reference() is not None
    del held
    assert reference() is None


def test_calls_and_refusals_leak_no_references():
    array = np.ones((2, 3))
    tensor = dlbridge.asarray(array)

    def work():
        dlbridge.convert(array, "numpy", dtype="float32")
        dlbridge.explain(array, "numpy")
        dlbridge.concat([array, tensor]).tolist()
        memoryview(tensor).release()
        for refused in (
            lambda: dlbridge.convert(array, "numpy", dtype="int8", copy=False),
            lambda: dlbridge.concat([array, tensor.T]),
            lambda: dlbridge.asarray([array, "text"]),
        ):
            try:
                refused()
            except (BufferError, ValueError):
                continue
            raise AssertionError

    def counts():
        gc.collect()  # Without a GIL, only this adds up the counts that threads keep of a class.
        return [sys.getrefcount(x) for x in (array, array.dtype, tensor, dlbridge.Tensor)]

    work()
    references, blocks = counts(), sys.getallocatedblocks()
    for _ in range(5000):
        work()
    assert counts() == references
    assert sys.getallocatedblocks() - blocks < 1000


def test_copies_work_in_a_child_forked_after_the_pool_was_used():
    program = """
        import os, signal, numpy, dlbridge
        dlbridge.set_num_threads(4)
        array = numpy.arange(1 << 22, dtype="float32").reshape(2048, 2048)

        def copies():
            return numpy.array_equal(dlbridge.asarray(array).T.copy(), array.T)

        assert copies()
        if (child := os.fork()) == 0:
            signal.alarm(120)
            os._exit(0 if copies() else 1)
        print(os.waitpid(child, 0)[1], copies())
    """
    assert run_python(program) == "0 True"


@pytest.mark.parametrize(
    "operation",
    [
        lambda t: t.T.copy(),
        lambda t: t.astype("float16"),
        lambda t: t.fill(1),
        lambda t: t.copy_from(t.T),
        lambda t: t.tobytes(),
        lambda t: dlbridge.concat([t, t]),
        lambda t: dlbridge.allclose(t, t),
    ],
)
def test_large_work_releases_the_gil(operation):
    tensor = dlbridge.zeros((1024, 1024))
    assert releases_the_gil(lambda: operation(tensor))


def test_threads_copy_at_once():
    array = np.arange(1 << 20, dtype=np.int32).reshape(1024, 1024)
    with ThreadPoolExecutor(4) as pool:
        for copy in pool.map(lambda _: dlbridge.asarray(array).T.copy(), range(16)):
            assert_same(copy, array.T)


def test_number_of_threads():
    program = """
        import dlbridge
        print(dlbridge.get_num_threads())
        dlbridge.set_num_threads(1)
        print(dlbridge.get_num_threads())
    """
    assert run_python(program, {**os.environ, "DLBRIDGE_NUM_THREADS": "5"}).split() == ["5", "1"]
    with pytest.raises(ValueError, match="1 or more"):
        dlbridge.set_num_threads(0)


@pytest.mark.parametrize(
    "operation", [lambda t: t.T.reshape(6, copy=False), lambda t: t.squeeze(5), lambda t: t[9]]
)
def test_errors_cross_to_other_processes(operation):
    with pytest.raises((ValueError, IndexError)) as caught:
        operation(dlbridge.zeros((2, 3)))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (type(error), error.args) == (caught.type, caught.value.args)


def over_a_mapping(folder):
    (folder / "file").write_bytes(bytes(4096))
    mapped, anonymous = np.memmap(folder / "file", np.float32), mmap.mmap(-1, 4096)
    return [(mapped, mapped.base), (np.ndarray(1024, np.float32, anonymous), anonymous)]


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x[4:][::2], lambda x: sliding_window_view(x[1:], 2)]
)
def test_an_array_over_a_mapping_holds_it_open(view, tmp_path):
    for array, mapping in over_a_mapping(tmp_path):
        tensor = dlbridge.asarray(view(array))
        with pytest.raises(BufferError, match="exported pointers"):
            mapping.close()
        assert dlbridge.allclose(tensor, 0)
        del tensor
        mapping.close()
        with pytest.raises(BufferError, match="has been closed"):
            dlbridge.asarray(array)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    "work",
    [
        "dlbridge.stack(parts)",
        "dlbridge.concat(iter(parts))",
        "dlbridge.asarray([memoryview(b'1')] * len(parts))",
        "list(dlbridge.asarray(parts[0]).broadcast_to(len(parts)))",
        "[tensor.T for tensor in [dlbridge.zeros(1)] for _ in parts]",
        "dlbridge.convert_tree(distinct, 'dlbridge')",
    ],
)
def test_bookkeeping_that_outgrows_memory_is_a_memory_error(work):
    program = f"""
        import gc, resource, dlbridge, numpy
        gc.disable()  # Without a GIL the collector needs memory too, and prints its own failure.
        parts = [numpy.ones(1, "u1")] * 3_000_000
        distinct = [numpy.empty(1) for _ in range(500_000)]
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        for room in 50, 64:
            resource.setrlimit(resource.RLIMIT_AS, (used + (room << 20), -1))
            try:
                {work}
            except MemoryError:
                print("refused")
        print(dlbridge.stack(parts[:2]).tolist())
    """
    assert run_python(program).split("\n") == ["refused", "refused", "[[1], [1]]"]


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_fork_during_another_threads_first_call_does_not_hang_the_child():
    program = """
        import builtins, os, signal, threading, dlbridge, numpy
        data, load = dlbridge.zeros(2), builtins.__import__
        is_loading, has_forked = threading.Event(), threading.Event()

        def load_slowly(name, *args, **kwargs):
            if threading.current_thread() is not threading.main_thread():
                is_loading.set()
                has_forked.wait()
            return load(name, *args, **kwargs)

        builtins.__import__ = load_slowly
        threading.Thread(target=dlbridge.convert, args=(data, "numpy")).start()
        assert is_loading.wait(60)
        if not os.fork():
            signal.alarm(20)
            os._exit(dlbridge.convert(data, "numpy").tolist() != [0, 0])
        has_forked.set()
        print(os.wait()[1])
    """
    assert run_python(program) == "0"


def test_large_blocks_are_reused_within_a_bound_and_released():
    if sys.platform != "linux":
        pytest.skip("only Linux has the cache")
    program = """
        import resource, dlbridge
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() >> 20
        def faults():
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        dlbridge.set_num_threads(1)
        source = dlbridge.zeros(8 << 20, "uint8").fill(1)
        start = resident()
        copies = [source.copy() for _ in range(30)]
        del copies
        print(40 <= resident() - start <= 74)
        before = faults()
        for _ in range(20):
            source.copy(), source.copy(), source.copy()
        print(faults() - before < 20)
        print(dlbridge.allclose(dlbridge.zeros(8 << 20, "uint8"), 0))
        dlbridge.release_cached_memory()
        print(resident() - start <= 4)
    """
    assert run_python(program).split() == ["True"] * 4
