"""Work within one GPU is captured, and the rest is refused. A broken capture raises."""

import threading

import numpy as np
import pytest
from driver import Stream
from producers import (
    NEW,
    OLD,
    PROTOCOLS,
    SIZE,
    ByExchangeApi,
    ByInterface,
    ByMethod,
    Framework,
    busy_tensor,
    export,
    filled,
)

import dlbridge


def fill_the_quarantine():
    """After this, the next allocation would wait for the whole device."""
    blocks = [dlbridge.empty(1, device="cuda") for _ in range(1100)]
    blocks += [dlbridge.empty(1, pinned=True) for _ in range(1100)]
    for block in blocks:
        export(block, stream=-1)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("blocking", [False, True])
def test_a_handover_on_one_stream(protocol, blocking):
    stream = Stream(blocking=blocking)
    source = protocol(stream)
    with stream.capturing():
        if protocol is ByMethod:
            tensor = dlbridge.from_dlpack(source, stream=stream)
        else:
            tensor = dlbridge.asarray(source)
        stream.fill(export(tensor[8:], stream=stream.handle).data, SIZE - 8, OLD)
    assert stream.read(tensor.data_ptr, SIZE) == filled(NEW)
    stream.replay()
    assert tensor.tobytes(stream=stream) == filled(NEW, 8) + filled(OLD, SIZE - 8)


def test_a_handover_between_two_streams_of_one_capture():
    source, branch = ByExchangeApi(), Stream()
    with source.stream.capturing():
        source.stream.precede(branch.handle)
        tensor = dlbridge.asarray(source)
        branch.fill(export(tensor, stream=branch.handle).data, SIZE, OLD)
        branch.precede(source.stream.handle)
    source.stream.replay()
    assert tensor.tobytes(stream=source.stream) == filled(OLD)


def test_work_from_before_the_capture_is_waited_for():
    stream, tensor = Stream(), busy_tensor(Stream())
    with stream.capturing():
        stream.fill(export(tensor, stream=stream.handle).data, 8, OLD)
    stream.replay()
    assert stream.read(tensor.data_ptr, SIZE) == filled(OLD, 8) + filled(NEW, SIZE - 8)


RAMP = (np.arange(SIZE) % 113).astype(np.uint8)
SQUARE = RAMP.reshape(64, 64)
CAPTURED = {
    "copy": (lambda t, s: t.copy(stream=s), RAMP),
    "transpose": (lambda t, s: t.reshape(64, 64).T.contiguous(stream=s), SQUARE.T),
    "two casts": (lambda t, s: t.astype("float32", stream=s).astype("int8", stream=s), RAMP),
    "concat": (lambda t, s: dlbridge.concat([t[9:], t[:9]], stream=s), np.roll(RAMP, -9)),
    "overlap": (lambda t, s: t.copy_from(t[::-1], stream=s), RAMP[::-1]),
    "fill": (lambda t, s: t.fill(7, stream=s), np.full(SIZE, 7)),
    "number": (lambda t, s: t.copy_from(7, stream=s), np.full(SIZE, 7)),
    "bool": (lambda t, s: t.view("bool").fill(True, stream=s), np.full(SIZE, 1)),
    "packed": (lambda t, s: t.view("uint4").fill(3, stream=s), np.full(SIZE, 0x33)),
}


@pytest.mark.parametrize("operation", CAPTURED)
@pytest.mark.parametrize("protocol", [*PROTOCOLS, None])
@pytest.mark.parametrize("blocking", [False, True])
def test_a_replay_works_on_the_data_of_that_moment(operation, protocol, blocking):
    (action, expected), stream = CAPTURED[operation], Stream(blocking=blocking)
    tensor = dlbridge.asarray(protocol(stream)) if protocol else busy_tensor(Stream())
    is_told = protocol in (ByExchangeApi, ByInterface)
    fill_the_quarantine()
    with stream.capturing():
        result = action(tensor, None if is_told else stream)
    assert tensor.tobytes(stream=stream) == filled(NEW), "nothing runs before the replay"
    for _ in range(2):
        tensor.copy_from(RAMP, stream=stream)
        stream.replay()
        assert result.tobytes(stream=None if is_told else stream) == bytes(
            expected.ravel().tolist()
        )


def test_zeros_and_copies_for_the_framework_are_captured():
    framework = Framework()
    stream, source = framework.stream, framework.array()
    source.overwrite = lambda _: None
    scratch = dlbridge.empty(SIZE, "int16", device="cuda")
    with stream.capturing():
        zeros = dlbridge.zeros(SIZE, "uint8", device="cuda", stream=stream)
        array = dlbridge.convert(scratch.copy_from(source)[::-1], like=source, dtype="uint8")
    zeros.fill(1, stream=stream)
    stream.fill(source.address, SIZE, OLD)
    stream.replay()
    assert (framework.read(array), zeros.tobytes(stream=stream)) == (filled(OLD), filled(0))


def test_a_graph_keeps_the_memory_that_our_copies_in_it_use(sim):
    stream, out = Stream(), dlbridge.empty(SIZE, "uint8", device="cuda")
    source = ByMethod(stream)
    with stream.capturing():
        wide = dlbridge.from_dlpack(source, stream=stream).astype("int32", stream=stream)
        out.copy_from(wide, stream=stream)
    del wide
    dlbridge.release_cached_memory()
    stream.replay()
    assert (out.tobytes(stream=stream), source.releases) == (filled(NEW), 0)
    held = sim["device_bytes"]
    stream.destroy_graph()
    dlbridge.release_cached_memory()
    assert (sim["device_bytes"], source.releases) == (held - 4 * SIZE, 1)


@pytest.mark.parametrize("blocking", [False, True])
def test_what_cannot_be_captured_is_refused(blocking):
    stream, tensor = Stream(blocking=blocking), busy_tensor(Stream())
    producer, silent, outside = ByInterface(stream), ByMethod(stream), Stream()
    pinned = dlbridge.zeros(SIZE, "uint8", pinned=True)
    silent.overwrite = lambda _: None
    copies = [
        lambda: tensor.tobytes(stream=stream),
        lambda: tensor.to("cuda_host", stream=stream),
        lambda: tensor.copy_from(pinned, stream=stream),
        lambda: tensor.copy_from(np.ones(1, np.uint8), stream=stream),
        lambda: dlbridge.asarray(np.ones(4)).to("cuda", stream=stream),
        lambda: dlbridge.asarray(producer).to("cuda_host"),
        lambda: dlbridge.asarray(producer).tolist(),
        lambda: dlbridge.asarray(producer).copy(stream=outside),
        lambda: dlbridge.from_dlpack(silent, stream=stream).copy(),
        *([tensor.copy, lambda: dlbridge.zeros(4, device="cuda")] if blocking else []),
    ]
    for copy in copies:
        fill_the_quarantine()
        with stream.capturing(), pytest.raises(BufferError, match="capture"):
            copy()
    assert tensor.tobytes() == filled(NEW)


def test_a_replay_is_waited_for_where_nobody_can_tell_its_stream():
    stream, tensor = Stream(), busy_tensor(Stream())
    with stream.capturing():
        tensor.fill(9, stream=stream)
    tensor.fill(1, stream=stream)
    stream.delay().replay()
    assert tensor.tobytes() == filled(9)


@pytest.mark.parametrize("call", [lambda t: t.synchronize(), lambda t: dlbridge.asarray([t, t])])
def test_no_wait_for_the_device_breaks_the_frameworks_capture(sim, call):
    framework = Framework()
    tensor = dlbridge.from_dlpack(framework.array())
    exported = [export(dlbridge.empty(1 << 30, "uint8", device="cuda")) for _ in range(3)]
    exported.clear()
    with sim.unchanged("cuCtxSynchronize"), framework.stream.capturing():
        call(tensor)


def test_a_copy_between_gpus_is_refused(second_gpu):
    stream, tensor = Stream(), busy_tensor(Stream())
    with stream.capturing(), pytest.raises(BufferError, match="two GPUs"):
        tensor.to("cuda:1", stream=stream)


def test_trimming_the_pool_leaves_a_capture_intact(sim):
    stream = Stream()
    tensors = [dlbridge.empty(256 << 20, "uint8", device="cuda") for _ in range(16)]
    for tensor in tensors[:8]:
        export(tensor[:1].fill(1))
    for tensor in tensors[8:]:
        tensor[:1].fill(1)
    del tensor
    with stream.capturing():
        tensors.clear()
    assert sim["device_bytes"] < 13 * (256 << 20)


def test_deleters_and_allocation_during_a_capture():
    source, stream = ByMethod(), Stream()
    tensors = [busy_tensor(Stream()), dlbridge.zeros(4, pinned=True), dlbridge.asarray(source)]
    tensors.append(tensors[-1].copy(stream=Stream().delay()))
    with stream.capturing():
        thread = threading.Thread(target=tensors.pop)
        thread.start()
        thread.join()
        tensors.clear()
        assert dlbridge.empty(12345, device="cuda").data_ptr
    dlbridge.release_cached_memory()
    assert source.releases == 1
