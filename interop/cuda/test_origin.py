"""Work keeps to the current stream of the frameworks whose memory it touches."""

import ctypes as c
import threading

import numpy as np
import pytest
from driver import LEGACY, Buffer, Stream
from producers import (
    API_CAPSULE,
    NEW,
    OLD,
    PROTOCOLS,
    SIZE,
    ByExchangeApi,
    ByInterface,
    ByMethod,
    ExchangeApi,
    Framework,
    Managed,
    busy_tensor,
    capsule_of,
    contents,
    describe,
    export,
    filled,
)

import dlbridge

RAMP = (np.arange(SIZE) % 251).astype(np.uint8)
WRITES = {
    "fill": (lambda t, s: t.fill(0x33, stream=s), filled(0x33)),
    "from the host": (lambda t, s: t.copy_from(RAMP, stream=s), RAMP.tobytes()),
    "through a view": (
        lambda t, s: t.reshape(64, 64).T.copy_from(
            dlbridge.asarray(RAMP.reshape(64, 64).T, dtype="int16", device="cuda"), stream=s
        ),
        RAMP.tobytes(),
    ),
}


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_comes_before_the_frameworks_next_use(protocol, write):
    out, (action, expected) = protocol(), WRITES[write]
    out.overwrite = lambda _: None
    action(dlbridge.asarray(out), None)
    assert out.stream.read(out.address, SIZE) == expected


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("is_named", [False, True])
def test_the_stream_is_asked_for_at_each_use(sim, write, is_named):
    framework, (action, expected) = Framework(), WRITES[write]
    out = framework.array()
    tensor = dlbridge.from_dlpack(out)[:]
    framework.stream = Stream()
    out.stream.precede(framework.stream.handle)
    framework.stream.fill(out.address, SIZE, OLD)
    action(tensor, Stream() if is_named else None)
    assert framework.stream.is_busy()
    assert framework.read(out) == expected


@pytest.mark.parametrize("protocol", [ByExchangeApi, ByInterface])
def test_what_the_framework_writes_after_the_import_is_seen(protocol):
    source, consumer = protocol(), Stream()
    tensor = dlbridge.asarray(source)
    for byte, read in enumerate(
        [
            tensor.tobytes,
            lambda: bytes(tensor.tolist()),
            lambda: tensor.copy(stream=Stream()).tobytes(),
            lambda: consumer.read(export(tensor, stream=consumer.handle).data, SIZE),
        ]
    ):
        source.stream.delay()
        source.overwrite(byte)
        assert read() == filled(byte)


def test_a_copy_between_two_frameworks_is_ordered_with_both():
    ours, theirs = Framework(), Framework()
    out, source = ours.array(), theirs.array()
    source.overwrite(0x44)
    tensor = dlbridge.from_dlpack(out).copy_from(source)
    source.overwrite(OLD)
    assert ours.read(out) == tensor.tobytes() == filled(0x44)


def test_results_stay_on_the_frameworks_stream():
    framework = Framework()
    result = dlbridge.from_dlpack(framework.array()).astype("float32")[::-1].astype("uint8")
    assert framework.stream.read(result.data_ptr, SIZE) == filled(NEW)


def test_a_framework_that_is_given_a_tensor_is_ordered_with_it_from_then_on():
    framework, tensor = Framework(), busy_tensor(Stream())
    array = dlbridge.convert(tensor, like=framework.array())
    assert (array.address, framework.read(array)) == (tensor.data_ptr, filled(NEW))
    tensor.fill(OLD, stream=Stream().delay())
    assert framework.read(array) == filled(OLD)


@pytest.mark.parametrize("source", ["host", "device", "framework"])
def test_a_copy_for_a_framework_is_in_its_own_memory(sim, source):
    framework, wide = Framework(), np.full(SIZE, NEW, np.int32)
    x = {
        "host": lambda: wide,
        "device": lambda: dlbridge.asarray(wide, device="cuda"),
        "framework": lambda: Framework().array(),
    }[source]()
    like = framework.array()
    with sim.unchanged("host_waits"):
        array = dlbridge.convert(x, like=like, dtype="uint8", copy=True)
    assert framework.allocated == [array.address]
    assert framework.read(array) == filled(NEW)


def test_a_named_stream_spares_the_host_the_wait_for_a_producer_that_tells_none(sim):
    out = ByMethod()
    tensor = dlbridge.from_dlpack(out)
    with sim.unchanged("host_waits"):
        tensor.fill(OLD, stream=out.stream)
    assert out.stream.read(out.address, SIZE) == filled(OLD)


def test_each_thread_has_the_framework_asked():
    framework = Framework()
    out = framework.array()
    tensor = dlbridge.from_dlpack(out)
    thread = threading.Thread(target=tensor.fill, args=(OLD,))
    thread.start()
    thread.join()
    assert framework.read(out) == filled(OLD)


def test_zero_is_the_default_stream_in_the_array_interface():
    class Numba(ByInterface):
        @property
        def __cuda_array_interface__(self):
            return super().__cuda_array_interface__ | {"stream": 0}

    source = Numba(Stream(handle=LEGACY))
    assert dlbridge.asarray(source).copy(stream=Stream()).tobytes() == filled(NEW)


def test_an_array_whose_interface_leads_back_to_its_own_import():
    class Wrapper:
        def __init__(self):
            self.inner = busy_tensor(Stream())

        @property
        def __cuda_array_interface__(self):
            return self.inner.__cuda_array_interface__

    wrapper = Wrapper()
    wrapper.inner, first = dlbridge.asarray(wrapper), wrapper.inner
    assert wrapper.inner.tobytes() == filled(NEW)
    wrapper.inner = first


def launch_like_tvm_ffi(*tensors):
    """Asks for the stream after the first tensor, and fills all of them there."""
    api = contents(dlbridge.Tensor.__dlpack_c_exchange_api__, ExchangeApi, API_CAPSULE)
    addresses, handle = [c.c_void_p() for _ in tensors], c.c_void_p()
    for tensor, address in zip(tensors, addresses, strict=True):
        assert api.export(tensor, address) == 0
        if tensor is tensors[0]:
            assert api.current_stream(2, 0, handle) == 0
    stream = Stream(handle=handle.value or LEGACY).delay()
    for address in addresses:
        managed = Managed.from_address(address.value)
        stream.fill(managed.data, SIZE, 0x55)
        managed.deleter(address)
    return stream.handle


@pytest.mark.parametrize("ours_is_first", [False, True])
def test_our_current_stream_is_the_frameworks(ours_is_first):
    framework = Framework()
    tensors = [dlbridge.from_dlpack(framework.array())[:], busy_tensor(Stream())]
    framework.stream = Stream()
    assert launch_like_tvm_ffi(*tensors[:: -1 if ours_is_first else 1]) == framework.stream.handle
    assert [each.tobytes(stream=Stream()) for each in tensors] == [filled(0x55)] * 2


def test_a_launch_on_our_default_stream_is_waited_for():
    tensor = busy_tensor(Stream())
    assert launch_like_tvm_ffi(tensor) == LEGACY
    assert tensor.tobytes(stream=Stream()) == filled(0x55)


class OnRocm:
    def __init__(self):
        self.buffer, self.streams = Buffer(SIZE, "cpu"), []

    def __dlpack_device__(self):
        return 10, 0

    def __dlpack__(self, *, stream=None, max_version=None):
        self.streams.append(stream)
        managed = describe(self.buffer)
        managed.device = self.__dlpack_device__()
        return capsule_of(managed)


def test_a_rocm_consumers_stream_is_ordered_by_the_producer():
    producer = OnRocm()
    view = dlbridge.from_dlpack(producer)[8:]
    for stream in 0x7F00, -1, 0, None:
        assert export(view, stream=stream).data == producer.buffer.address + 8
    assert producer.streams == [None, 0x7F00, 0, None]
    with pytest.raises(ValueError, match="not a ROCm stream"):
        export(view, stream=2)


def test_a_rocm_stream_is_refused_without_a_producer():
    tensor = dlbridge.from_dlpack(OnRocm().__dlpack__())
    with pytest.raises(BufferError, match="stream=-1"):
        export(tensor, stream=0x7F00)
    assert export(tensor).data == export(tensor, stream=-1).data == tensor.data_ptr


@pytest.mark.parametrize(
    "name", ["cuEventRecord", "cuEventQuery", "cuEventSynchronize", "cuStreamWaitEvent"]
)
def test_a_driver_that_insists_on_a_current_context(sim, name):
    source, stream = ByExchangeApi(), Stream()
    source.overwrite = lambda _: None
    with sim.setting(f"needs_context:{name}", 1):
        copy = dlbridge.from_dlpack(source).copy(stream=Stream())
        seen = export(copy, stream=stream.handle).data
        copy.synchronize()
    assert stream.read(seen, SIZE) == filled(NEW)


def test_a_copy_within_one_tensor_counts_as_a_write():
    first, tensor = Stream(), dlbridge.asarray(RAMP, device="cuda")
    tensor[:2048].copy_from(tensor[2048:], stream=first.delay())
    tensor.copy(stream=first)
    assert tensor.tobytes(stream=Stream()) == RAMP[2048:].tobytes() * 2


@pytest.mark.parametrize("kind", ["cuda_managed", "cuda_host"])
def test_the_host_waits_for_what_the_framework_queues_after_the_import(kind):
    source = ByInterface(kind=kind)
    tensor = dlbridge.asarray(source)
    reads = [
        tensor.tobytes,
        lambda: bytes(memoryview(tensor)),
        lambda: dlbridge.asarray(tensor, dtype="int8", device="cpu").tobytes(),
    ]
    for byte, read in enumerate(reads):
        source.overwrite(byte)
        assert read() == filled(byte)
    source.overwrite(OLD)
    tensor.fill(7).synchronize()
    assert source.buffer.read() == filled(7)


def test_a_launch_on_the_first_tensors_stream_is_waited_for_by_the_others():
    tensors = [dlbridge.from_dlpack(Framework().array()) for _ in range(2)]
    launch_like_tvm_ffi(*tensors)
    assert tensors[1].tobytes() == filled(0x55)


def test_a_write_waits_for_a_target_whose_stream_is_unknown():
    dlbridge.register("address", lambda tensor: tensor.data_ptr)
    tensor = dlbridge.zeros(SIZE, "uint8", device="cuda")
    address = dlbridge.convert(tensor, "address")
    tensor.fill(7)
    assert Stream().read(address, SIZE) == filled(7)


@pytest.mark.parametrize("protocol", [ByMethod, ByExchangeApi])
def test_an_import_onto_another_gpus_stream(second_gpu, protocol):
    moved = dlbridge.from_dlpack(protocol(), device="cuda:1", stream=Stream(1))
    assert moved.tobytes() == filled(NEW)


def test_a_batch_for_a_frameworks_array_is_ordered_with_it():
    framework = Framework()
    out = framework.array()
    out.overwrite = lambda _: None
    assert dlbridge.concat(np.split(RAMP, 16), out=out) is out
    assert framework.read(out) == RAMP.tobytes()


def test_narrowing_checks_values_on_the_gpu():
    dlbridge.register("narrow_gpu", dlbridge.from_dlpack, dtypes=["int32"])
    wide = dlbridge.asarray([[1, 2**31], [3, 4]], device="cuda")
    assert dlbridge.convert(wide[:, 0], "narrow_gpu", narrow=True).tolist() == [1, 3]
    with pytest.raises(ValueError, match="2147483648 does not fit"):
        dlbridge.convert(wide, "narrow_gpu", narrow=True)
