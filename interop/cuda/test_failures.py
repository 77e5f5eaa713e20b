"""A driver that fails gives an ordinary error, and nothing leaks."""

import itertools

import driver
import numpy as np
import pytest
from driver import Buffer, Stream
from producers import NEW, ByExchangeApi, capsule_of, describe, export, filled

import dlbridge

FALLIBLE = """cuDeviceGet cuDevicePrimaryCtxGetState cuCtxPushCurrent_v2 cuCtxSynchronize
    cuCtxGetCurrent cuStreamGetCtx cuStreamGetCaptureInfo_v2 cuStreamWaitEvent cuEventCreate
    cuEventRecord cuEventQuery cuEventSynchronize cuMemAlloc_v2 cuMemHostAlloc
    cuPointerGetAttributes cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyDtoDAsync_v2
    cuMemcpyPeerAsync cuMemsetD8Async cuLaunchKernel"""


def test_a_bad_ordinal():
    device = f"cuda:{driver.device_count()}"
    with pytest.raises(ValueError, match=f"no device {device}"):
        dlbridge.empty(0, device=device)
    with pytest.raises(ValueError, match=f"no device {device}"):
        dlbridge.zeros(4, device="cuda").to(device)


@pytest.mark.parametrize("size", [1 << 44, (1 << 59) + 1])
def test_out_of_memory(size):
    with pytest.raises(MemoryError, match=f"{size} bytes on cuda:0"):
        dlbridge.empty(size, "uint8", device="cuda")
    assert dlbridge.zeros(2, device="cuda").tolist() == [0, 0]


def test_out_of_pinned_memory(sim):
    with pytest.raises(MemoryError, match="cuda_host"):
        dlbridge.empty(sim["pinned_capacity"] + 1, "uint8", pinned=True)


def test_a_copy_with_an_unreachable_device():
    managed = describe(Buffer(16))
    managed.device = 10, 0
    rocm, there = dlbridge.from_dlpack(capsule_of(managed)), dlbridge.zeros(16, device="cuda")
    for copy in lambda: there.copy_from(rocm), lambda: rocm.to("cuda"), lambda: there.to("rocm"):
        with pytest.raises(BufferError, match="rocm"):
            copy()


def test_a_code_from_a_later_driver(sim):
    sim["failure"], sim["fail:cuMemsetD8Async"] = 12345, 1
    with pytest.raises(dlbridge.CudaError, match=r"zeros.*cuMemsetD8Async.*12345"):
        dlbridge.zeros(4, device="cuda")


def test_after_a_kernel_has_faulted(sim):
    tensor = dlbridge.zeros(4, device="cuda")
    with sim.setting("lasting_failure", 700):
        with pytest.raises(dlbridge.CudaError, match="must restart"):
            tensor.tolist()
        del tensor


def journey(source, stream):
    tensor = dlbridge.asarray(source)
    joined = dlbridge.concat([tensor[::2], np.full(2048, NEW, np.uint8)], device="cuda:0")
    far = dlbridge.zeros(4096, "int16", device="cuda:1")[::-1].copy_from(joined, stream=stream)
    export(far.copy(), stream=stream.handle)
    back = far.astype("uint8").copy().to("cuda_host", stream=stream).to("cuda:0")
    dlbridge.release_cached_memory()
    return back.tobytes()


@pytest.mark.parametrize("name", FALLIBLE.split())
def test_each_call_may_fail_at_any_point(sim, name):
    stream = Stream(1)
    assert journey(ByExchangeApi(), stream) == filled(NEW)
    sim["failure"], events = 999, sim["events"]
    for nth in itertools.count(1):
        source = ByExchangeApi()
        dlbridge.release_cached_memory()
        held = sim["device_bytes"], sim["pinned_bytes"]
        sim[f"fail:{name}"] = nth
        source.overwrite = lambda _: None  # The failure is meant for dlbridge's calls.
        try:
            assert journey(source, stream) == filled(NEW)
        except dlbridge.CudaError as error:
            assert "999" in str(error)
        is_past_the_end, sim[f"fail:{name}"] = sim[f"fail:{name}"] > 0, 0
        dlbridge.release_cached_memory()
        assert (sim["device_bytes"], sim["pinned_bytes"]) == held, nth
        assert sim["events"] <= events + 2, "only a pair of staging buffers may remember work"
        assert (source.releases, driver.output("cuCtxGetCurrent")) == (1, 0), nth
        assert sim.take_violations() == "", nth
        if is_past_the_end:
            break
    assert nth > 1
