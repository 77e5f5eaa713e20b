"""Several copies of the crate in one process, and tensors that are dropped on workers."""

import re
import subprocess
import sys
import threading
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from extensions import CPP, HERE, WARNINGS, C, compile_library, probes
from support import eventually, run_python

import dlbridge

ROOT = HERE.parents[1]


@pytest.mark.parametrize("order", ["dlbridge, example, probes", "example, probes"])
def test_two_extensions_and_the_package_agree(order):
    program = f"""
        import pickle, sys, numpy, {order}
        x = numpy.ones((2, 3), "float32")
        early = [example.transposed(x), probes.plain(x)]
        assert type(early[0]) is type(early[1])
        try:
            probes.flat_view(x.T)
        except Exception as error:
            refusal = error
        assert ("dlbridge" in sys.modules) == {"dlbridge" in order}

        import dlbridge
        late = [example.transposed(x), probes.plain(x)]
        assert all(type(tensor) is dlbridge.Tensor for tensor in late)
        assert isinstance(refusal, dlbridge.CopyRequiredError)
        for tensor in early + late:
            assert isinstance(tensor, dlbridge.Tensor) and isinstance(tensor.T, dlbridge.Tensor)
            assert isinstance(tensor.dtype, dlbridge.DType)
            assert tensor.dtype == dlbridge.DType("float32") == tensor.dtype
            assert tensor.dtype != dlbridge.DType("int8")
            assert dlbridge.zeros(1, pickle.loads(pickle.dumps(tensor.dtype))).dtype == tensor.dtype
            assert dlbridge.framework_of(tensor) == "dlbridge"
            assert probes.plain(tensor).data_ptr == x.ctypes.data
            assert pickle.loads(pickle.dumps(tensor)).tolist() == tensor.tolist()
    """
    run_python(program)


def test_flags_survive_between_copies():
    padded = dlbridge.asarray(b"\1\2").view("int4_padded")
    back = probes("rust").plain(padded)
    assert (back.readonly, back.dtype, back.tolist()) == (True, padded.dtype, [1, 2])


class Producer:
    def __init__(self, **keywords):
        self.array, self.keywords = np.ones(3), keywords

    def __dlpack__(self, **_):
        return self.array.__dlpack__(**self.keywords)


@pytest.mark.parametrize(
    ("make", "memory_of"),
    [
        (lambda: np.ones(3), lambda x: x),
        (lambda: torch.ones(3), lambda x: x.untyped_storage()),
        (lambda: dlbridge.asarray(np.ones(3)), lambda x: x),
        (lambda: jnp.ones(3) + 1, lambda x: x),
        (Producer, lambda x: x.array),
        (lambda: Producer(max_version=(1, 0)), lambda x: x.array),
    ],
    ids=["numpy", "torch", "dlbridge", "jax", "legacy", "versioned"],
)
def test_workers_drop_tensors_while_the_caller_holds_the_interpreter(make, memory_of):
    xs = [make() for _ in range(200)]
    references = [weakref.ref(memory_of(x)) for x in xs]
    assert probes("rust").count_in_parallel(xs) == 600
    del xs
    assert eventually(lambda: not any(reference() is not None for reference in references))


def test_a_detached_python_thread_does_not_wait_either():
    rust, x = probes("rust"), np.ones(3)
    flag, references = rust.Flag(), sys.getrefcount(x)
    thread = threading.Thread(target=rust.drop_detached, args=(x, flag))
    thread.start()
    assert eventually(lambda: flag.get() == 1)
    assert flag.pass_turn(2)
    thread.join()
    assert sys.getrefcount(x) == references


def test_the_table_and_the_header_have_every_function():
    def names(path, pattern):
        return set(re.findall(pattern, re.sub(r"/\*.*?\*/", "", path.read_text(), flags=re.S)))

    header = ROOT / "include/dlbridge_python.h"
    declared = names(ROOT / "include/dlbridge.h", r"\b(dlb_\w+)\(")
    declared |= names(header, r"DLB_ONCE [\w *]*?(dlb_\w+)\(") - {"dlb_import_python"}
    assert names(header, r"X\(\w+, (dlb_\w+)") == declared
    table = (ROOT / "src/python/capi.rs").read_text().split("static TABLE")[1]
    assert set(re.findall(r"::(dlb_\w+)", table)) == declared


@pytest.mark.parametrize(("compiler", "suffix"), [(C, "c"), (CPP, "cpp")])
def test_an_extension_of_several_files_links_and_exports_nothing_of_ours(
    tmp_path, compiler, suffix
):
    uses = "int {}(void) {{ return dlb_set_num_threads(1); }}\n"
    headers = {"a": "dlbridge_python.h", "b": "dlbridge_python.h", "c": "dlbridge.h"}
    for name, header in headers.items():
        (tmp_path / f"{name}.{suffix}").write_text(f"#include <{header}>\n" + uses.format(name))
    flags = [*WARNINGS, "-Wpedantic", "-Wshadow", "-Wconversion", "-fvisibility=default"]
    library = compile_library(f"several_{suffix}", compiler, *flags, *tmp_path.iterdir())
    assert "dlb_" not in subprocess.check_output(["nm", "--dynamic", library], text=True)
