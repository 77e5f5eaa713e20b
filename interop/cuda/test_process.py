"""Loading the driver, exit and fork, each in a process of its own."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PRELUDE = """
import os, sys, dlbridge, driver
from producers import *
sim = driver.Simulator()

def error_of(action):
    try:
        action()
    except dlbridge.CudaError as error:
        return str(error)
"""


def start(script, prelude=PRELUDE, **environment):
    return subprocess.run(
        [sys.executable, "-W", "ignore", "-c", prelude + textwrap.dedent(script)],
        cwd=Path(__file__).parent,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )


def run(*arguments, **environment):
    result = start(*arguments, **environment)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_cpu_paths_never_load_the_driver():
    maps = run(
        """
        t = dlbridge.zeros((64, 64)).T.astype("int8").fill(3)
        dlbridge.concat([t, dlbridge.from_dlpack(t.__dlpack__())]).tobytes()
        t.synchronize()
        dlbridge.release_cached_memory()
        print(open("/proc/self/maps").read())
        """,
        "import dlbridge",
        LD_LIBRARY_PATH=os.path.dirname(os.environ.get("DLBRIDGE_SIMULATOR", "")),
    )
    assert "_native" in maps and "libcuda" not in maps


def test_no_driver(tmp_path):
    (tmp_path / "libcuda.so.1").write_text("This hides the machine's own driver.")
    result = start(
        "dlbridge.empty(1, device='cuda')", "import dlbridge\n", LD_LIBRARY_PATH=tmp_path
    )
    assert "CudaError" in result.stderr and "install the NVIDIA driver" in result.stderr


@pytest.mark.parametrize(
    ("setup", "remedy"),
    [
        ("sim['failure'], sim['fail:cuInit'] = 34, 1", "stub"),
        ("sim['failure'], sim['fail:cuInit'] = 100, 1", "CUDA_VISIBLE_DEVICES"),
        ("sim['version'] = 11080", "12 or later"),
    ],
)
def test_a_driver_that_cannot_start(sim, setup, remedy):
    printed = run(f"""
        {setup}
        print(error_of(lambda: dlbridge.zeros(1, device="cuda")))
        print(error_of(lambda: dlbridge.zeros(1, pinned=True)))
        assert dlbridge.zeros(1).copy().tolist() == [0]
        """)
    assert printed.count(remedy) == 2


def test_no_visible_device():
    hide = "if driver.SIMULATOR: sim['failure'], sim['fail:cuInit'] = 100, 1\n"
    script = hide + "print(error_of(lambda: dlbridge.zeros(1, device='cuda')))"
    assert "CUDA_VISIBLE_DEVICES" in run(script, CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize("name", ["cuModuleLoadData", "cuModuleGetFunction"])
def test_loading_the_kernels_can_be_tried_again(sim, name):
    printed = run(f"""
        tensor = dlbridge.zeros(2, device="cuda")
        sim["failure"], sim["fail:{name}"] = 221, 1
        print(error_of(lambda: tensor.fill(1)), tensor.fill(2).tolist())
        """)
    assert "PTX compiler [2.0, 2.0]" in printed


def test_work_on_one_gpu_starts_no_context_on_another(sim):
    printed = run("""
        import ctypes
        there = dlbridge.frombytes(bytes(64), 64, "uint8", device="cuda:1")
        pinned = there[::2].to("cuda_host", stream=Stream(1))
        export(pinned, stream=1)
        dlbridge.from_dlpack(pinned, stream=2).tobytes()
        del there, pinned
        dlbridge.release_cached_memory()
        flags, is_active = ctypes.c_int(), ctypes.c_int()
        driver.call("cuDevicePrimaryCtxGetState", 0, ctypes.byref(flags), ctypes.byref(is_active))
        print(is_active.value)
        """)
    assert printed == "0\n"


@pytest.mark.parametrize("driver_goes_first", [False, True])
def test_exit_with_live_tensors_and_queued_work(request, driver_goes_first):
    if driver_goes_first:
        request.getfixturevalue("sim")
    printed = run(f"""
        live = [busy_tensor(Stream()), dlbridge.zeros(4, pinned=True)]
        live += [dlbridge.asarray(ByInterface()), live[0].__dlpack__()]
        live.append(dlbridge.asarray(ByInterface()).copy(stream=Stream().delay()))
        if {driver_goes_first}:
            sim["lasting_failure"] = 4
        print("done")
        """)
    assert printed == "done\n"


def test_fork_after_use():
    printed = run("""
        live = [busy_tensor(Stream()), dlbridge.zeros(4, pinned=True)]
        live.append(dlbridge.asarray(ByInterface()).copy(stream=Stream().delay()))
        if (child := os.fork()) == 0:
            calls = driver.SIMULATOR and sim["calls"]
            print(error_of(live[0].tobytes))
            print(error_of(lambda: dlbridge.zeros(1, device="cuda")))
            live.clear()
            dlbridge.release_cached_memory()
            assert dlbridge.zeros(2).T.copy().tolist() == [0, 0]
            assert not driver.SIMULATOR or sim["calls"] == calls
            sys.stdout.flush()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert live[0].tobytes() == live[2].tobytes() == filled(NEW)
        """)
    assert printed.count("spawn") == 2


def test_fork_after_another_library_started_the_driver():
    printed = run("""
        driver.device_count()
        if (child := os.fork()) == 0:
            print(error_of(lambda: dlbridge.zeros(1, device="cuda")), flush=True)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        """)
    assert "spawn" in printed


def test_the_host_cannot_touch_simulated_device_memory(sim):
    result = start("""
        import ctypes, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(Buffer(16).address, 16)
        """)
    assert result.returncode == -signal.SIGSEGV
