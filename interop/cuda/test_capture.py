"""Hand-overs leave a graph capture intact, and copies are refused. A broken capture raises."""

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
    busy_tensor,
    export,
    filled,
)

import dlbridge


def fill_the_quarantine():
    """After this, the next allocation would wait for the whole device."""
    blocks = [dlbridge.empty(1, device="cuda") for _ in range(100)]
    blocks += [dlbridge.empty(1, pinned=True) for _ in range(100)]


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


@pytest.mark.parametrize("blocking", [False, True])
def test_copies_on_the_captured_stream_are_refused(blocking):
    stream, tensor = Stream(blocking=blocking), busy_tensor(Stream())
    producer = ByInterface(stream)
    copies = [
        lambda: tensor.copy(stream=stream),
        lambda: tensor.fill(0, stream=stream),
        lambda: tensor.tobytes(stream=stream),
        lambda: tensor.to("cuda_host", stream=stream),
        lambda: dlbridge.zeros(4, device="cuda", stream=stream),
        lambda: dlbridge.asarray(np.ones(4)).to("cuda", stream=stream),
        lambda: export(tensor, stream=stream.handle, copy=True),
        lambda: dlbridge.asarray(producer, dtype="float32"),
        lambda: dlbridge.asarray(producer).copy(),
        lambda: dlbridge.asarray(producer).to("cuda_host"),
        lambda: dlbridge.concat([tensor, dlbridge.asarray(producer)]),
        *([tensor.copy] if blocking else []),
    ]
    for copy in copies:
        fill_the_quarantine()
        with stream.capturing(), pytest.raises(BufferError, match="capture"):
            copy()
    assert tensor.tobytes() == filled(NEW)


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
