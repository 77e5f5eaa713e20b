"""C and C++ programs, built against the installed library."""

import ctypes
import subprocess
import sysconfig
import weakref

import numpy as np
import pytest
import torch
from installed import C99, CPP17, HERE, ROOT, run, run_under_valgrind
from pages import blocks


@pytest.mark.parametrize("name", ["calls", "errors", "processes"])
def test_c_program_is_clean_under_valgrind(library, tmp_path, name):
    run_under_valgrind(library.build(HERE / f"{name}.c", tmp_path / name))


def test_threads_also_run_in_parallel_on_the_static_library(library, tmp_path):
    flags = library.pkg_config("--cflags", "--libs", "--static")
    flags[flags.index("-ldlbridge")] = "-l:libdlbridge.a"
    run(*C99, HERE / "calls.c", *flags, "-o", tmp_path / "calls")
    assert "libdlbridge" not in run("readelf", "--dynamic", tmp_path / "calls")
    run(tmp_path / "calls")


def test_the_benchmark_runs(library, tmp_path):
    assert "| concat |" in run(library.build(ROOT / "benches/c_calls.c", tmp_path / "bench"))


def test_copies_on_streams(library, tmp_path):
    program = library.build(HERE / "streams.c", tmp_path / "streams", "-ldl")
    result = subprocess.run([program], capture_output=True, text=True)
    if result.returncode == 77:
        pytest.skip(result.stdout)
    assert result.returncode == 0, result.stderr


def test_cpp_program_by_cmake_is_clean_under_valgrind(library, tmp_path):
    run("cmake", "-S", HERE / "cpp", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={library.prefix}")
    run("cmake", "--build", tmp_path)
    run(tmp_path / "with_static")
    run_under_valgrind(tmp_path / "with_shared")


def test_the_manuals_commands_build_its_program_in_any_prefix(tmp_path):
    (tmp_path / "main.c").write_text(*blocks("docs/c.md", "c"))
    (tmp_path / "CMakeLists.txt").write_text(*blocks("docs/c.md", "cmake"))
    (printed,) = blocks("docs/c.md", "text")
    settings = {"DLBRIDGE": str(ROOT), "PREFIX": str(tmp_path / "prefix"), "MAKEFLAGS": ""}
    with_pkg_config, with_cmake = blocks("docs/c.md", "sh")
    for commands in with_pkg_config, with_cmake:
        assert run("sh", "-ec", f"cd '{tmp_path}'\n{commands}", **settings).endswith(printed)
    assert run_under_valgrind(tmp_path / "main") == printed


def test_the_manuals_cpp_function_doubles_a_tensor(library, tmp_path):
    (function,) = blocks("docs/c.md", "cpp")
    main = """int main() {
        auto ones = dlb::Tensor::empty({3}, dlb::dtype_of<float>());
        for (int i = 0; i < 3; i++) ones.data<float>()[i] = 1;
        return dlb::Tensor::from_dlpack(doubled(ones.to_dlpack())).data<float>()[2] != 2;
    }"""
    flags = [*library.pkg_config("--cflags", "--libs"), f"-Wl,-rpath,{library.prefix / 'lib'}"]
    run(*CPP17, "-xc++", "-", *flags, "-o", tmp_path / "doubled", stdin=function + main)
    run_under_valgrind(tmp_path / "doubled")


def test_the_readmes_function_makes_a_tensor_contiguous(library, tmp_path):
    (tmp_path / "readme.c").write_text(*blocks("README.md", "c"))
    path = library.build(tmp_path / "readme.c", tmp_path / "readme.so", "-shared", "-fPIC")
    api, pointer = ctypes.PyDLL(None), ctypes.c_void_p
    api.PyCapsule_GetPointer.restype, api.PyCapsule_New.restype = pointer, ctypes.py_object
    name, used = b"dltensor_versioned", b"used_dltensor_versioned"

    x = torch.arange(6).reshape(2, 3).T
    capsule = ctypes.py_object(x.__dlpack__(max_version=(1, 0)))
    given, made = pointer(api.PyCapsule_GetPointer(capsule, name)), pointer()
    api.PyCapsule_SetName(capsule, used)
    assert ctypes.PyDLL(path).make_contiguous(given, ctypes.byref(made)) == 0
    result = np.from_dlpack(Producer(api.PyCapsule_New(made, name, None)))
    assert result.flags.c_contiguous and result.tolist() == x.tolist()


class Producer:
    """NumPy takes no bare capsule."""

    def __init__(self, capsule):
        self.capsule = capsule

    def __dlpack__(self, **_):
        return self.capsule


def test_c_library_takes_torchs_capsule_and_returns_one_for_numpy(library, tmp_path):
    options = ["-shared", "-fPIC", "-isystem", sysconfig.get_path("include")]
    path = library.build(HERE / "capsules.c", tmp_path / "capsules.so", *options)
    relu_transposed = ctypes.PyDLL(path).relu_transposed
    relu_transposed.argtypes, relu_transposed.restype = [ctypes.py_object], ctypes.py_object

    memory = np.array([[-1, -2, 3], [4, -5, -6]], np.float32)
    tensor = torch.from_numpy(memory)
    result = np.from_dlpack(
        Producer(relu_transposed(tensor[:, ::2].__dlpack__(max_version=(1, 0))))
    )
    assert tensor.tolist() == [[0, -2, 3], [4, -5, 0]]
    assert (result.dtype, result.tolist()) == (np.float64, [[0, 4], [3, 0]])

    with pytest.raises(BufferError, match="must have 2 axes"):
        relu_transposed(tensor[0].__dlpack__(max_version=(1, 0)))
    alive = weakref.ref(memory)
    del memory, tensor
    assert alive() is None
