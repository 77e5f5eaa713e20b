"""The stream that a kernel's arguments give, and the order that they keep."""

import pytest
from driver import LEGACY, Stream
from producers import NEW, PROTOCOLS, SIZE, ByExchangeApi, busy_tensor, filled

import dlbridge

extensions = pytest.importorskip("extensions", reason="make test-kernels-sim builds the extensions")


@pytest.fixture(params=["rust", "c"])
def kernel(request):
    return extensions.probes(request.param)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_launch_on_the_callers_stream_sees_its_input(kernel, protocol):
    first = protocol()
    stream = kernel.stream(first)
    assert stream == (first.stream.handle if protocol is ByExchangeApi else LEGACY)
    source = protocol(first.stream)
    address = source.buffer.address
    seen = kernel.during_input(source, lambda: Stream(handle=stream).read(address, SIZE))
    assert seen == filled(NEW)


def test_a_launch_sees_the_work_that_one_of_our_tensors_has_pending(kernel):
    tensor = busy_tensor(Stream())
    assert Stream(handle=kernel.stream(tensor)).read(tensor.data_ptr, SIZE) == filled(NEW)


def test_results_are_made_on_the_callers_device():
    like = dlbridge.zeros(2, device="cuda:0")
    result = extensions.probes("rust").zeros(like, [3], "int8")
    assert (result.device, result.tolist()) == ("cuda:0", [0, 0, 0])
    assert dlbridge.convert([1, 2], like=like).device == "cuda:0"
