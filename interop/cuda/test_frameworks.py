"""Exchange among torch, CuPy and JAX on a GPU, with a slow kernel pending on a side stream."""

import contextlib
import functools
import os

import driver
import numpy as np
import pytest

import dlbridge

if driver.SIMULATOR:
    pytest.skip("the frameworks need a real driver", allow_module_level=True)

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
COUNT = 1 << 14
SLOW_CYCLES = 400_000_000
SEVENS = np.full(COUNT, 7, np.float32)


class Torch:
    name = "torch"

    def __init__(self):
        self.torch = pytest.importorskip("torch")

    def side_stream(self):
        return self.torch.cuda.stream(self.torch.cuda.Stream())

    def slow_sevens(self):
        array = self.torch.zeros(COUNT, device="cuda")
        self.torch.cuda._sleep(SLOW_CYCLES)
        return array.fill_(7)

    def address(self, array):
        return array.data_ptr()

    def to_numpy(self, array):
        return array.clone().cpu().numpy()

    def from_dlpack(self, tensor):
        return self.torch.from_dlpack(tensor)


class Cupy:
    name = "cupy"

    def __init__(self):
        self.cupy = pytest.importorskip("cupy")
        spin = "long long start = clock64(); while (clock64() - start < cycles) {} y = 7"
        self.kernel = self.cupy.ElementwiseKernel("int64 cycles", "float32 y", spin, "slow_sevens")

    @contextlib.contextmanager
    def side_stream(self):
        stream = self.cupy.cuda.Stream(non_blocking=True)
        driver.cleanup.callback(stream.synchronize)
        with stream:
            yield

    def slow_sevens(self):
        return self.kernel(SLOW_CYCLES, self.cupy.zeros(COUNT, "float32"))

    def address(self, array):
        return array.data.ptr

    def to_numpy(self, array):
        return array.copy().get()

    def from_dlpack(self, tensor):
        return self.cupy.from_dlpack(tensor)


class Jax:
    name = "jax"
    # JAX always works on streams of its own.
    side_stream = contextlib.nullcontext

    def __init__(self):
        self.jax = jax = pytest.importorskip("jax")

        def slow(matrix):
            for _ in range(6):
                matrix = jax.numpy.matmul(matrix, matrix, precision="highest")
            return jax.numpy.full(COUNT, matrix.max() * 7)

        self.slow = jax.jit(slow)

    def slow_sevens(self):
        return self.slow(self.jax.numpy.eye(8192))

    def address(self, array):
        return array.unsafe_buffer_pointer()

    def to_numpy(self, array):
        return np.asarray(self.jax.numpy.copy(array))

    def from_dlpack(self, tensor):
        return self.jax.numpy.from_dlpack(tensor)


FRAMEWORKS = {each.name: each for each in (Torch, Cupy, Jax)}


@functools.cache
def warmed_up(name):
    """A kernel's first launch may wait for the whole device, which would hide a missing wait."""
    framework = FRAMEWORKS[name]()
    assert np.array_equal(framework.to_numpy(framework.slow_sevens()), SEVENS)
    return framework


@pytest.fixture(params=list(FRAMEWORKS))
def producer(request):
    return warmed_up(request.param)


@pytest.fixture(params=list(FRAMEWORKS))
def consumer(request):
    return warmed_up(request.param)


@pytest.fixture
def torch():
    return warmed_up("torch").torch


@pytest.fixture
def cupy():
    return warmed_up("cupy").cupy


def test_convert_shares_and_orders(producer, consumer):
    with producer.side_stream():
        array = producer.slow_sevens()
        with consumer.side_stream() if consumer.name != producer.name else contextlib.nullcontext():
            result = dlbridge.convert(array, consumer.name, copy=False, allow_readonly=True)
            assert np.array_equal(consumer.to_numpy(result), SEVENS)
    assert consumer.address(result) == producer.address(array)


def test_the_consumers_own_from_dlpack_is_ordered(producer, consumer):
    with producer.side_stream():
        view = dlbridge.from_dlpack(producer.slow_sevens()).reshape(128, -1).T
    with consumer.side_stream():
        assert np.array_equal(consumer.to_numpy(consumer.from_dlpack(view)).ravel(), SEVENS)


def test_copies_are_ordered(producer, consumer):
    for _ in range(2):
        with producer.side_stream():
            view = dlbridge.from_dlpack(producer.slow_sevens())[::-1]
        with consumer.side_stream():
            result = dlbridge.convert(view, consumer.name, dtype="float16")
            assert np.array_equal(consumer.to_numpy(result), SEVENS)


def test_the_host_does_not_wait(producer):
    stream = driver.Stream()
    with producer.side_stream():
        tensor = dlbridge.from_dlpack(producer.slow_sevens(), stream=stream)
    assert stream.is_busy()
    assert stream.read(tensor.data_ptr, tensor.nbytes) == SEVENS.tobytes()


def test_minus_one_as_the_stream(producer):
    array = producer.slow_sevens()
    assert dlbridge.from_dlpack(array, stream=-1).data_ptr == producer.address(array)


def test_convert_between_devices(producer):
    with producer.side_stream():
        on_host = dlbridge.convert(producer.slow_sevens(), "numpy", device="cpu")
        assert np.array_equal(on_host, SEVENS)
        values = np.arange(60, dtype=np.float32).reshape(6, 10)[::-1, ::2]
        there = dlbridge.convert(values, producer.name, device="cuda:0")
        assert np.array_equal(producer.to_numpy(there), values)


def test_managed_memory(consumer, cupy):
    array = cupy.ndarray(COUNT, "float32", cupy.cuda.malloc_managed(COUNT * 4))
    array.fill(7)
    assert dlbridge.from_dlpack(array).device == "cuda_managed:0"
    result = dlbridge.convert(array, consumer.name, copy=False)
    assert np.array_equal(consumer.to_numpy(result), SEVENS)
    assert np.array_equal(dlbridge.convert(array, "numpy"), SEVENS)


def test_pinned_memory_and_torch(torch):
    ours = dlbridge.zeros(COUNT, pinned=True).fill(7)
    theirs = dlbridge.convert(ours, "torch", copy=False)
    assert theirs.is_pinned() and theirs.data_ptr() == ours.data_ptr
    pinned = torch.full((COUNT,), 7.0).pin_memory()
    assert dlbridge.from_dlpack(pinned, device="cuda").tobytes() == SEVENS.tobytes()


def test_the_array_interface_both_ways(torch, cupy):
    library = warmed_up("cupy")
    with library.side_stream():
        array = library.slow_sevens()
        holder = type("Holder", (), {"__cuda_array_interface__": array.__cuda_array_interface__})
        tensor = dlbridge.asarray(holder())
    assert np.array_equal(cupy.asarray(tensor).get(), SEVENS)
    assert torch.as_tensor(tensor, device="cuda").data_ptr() == array.data.ptr


def test_cupy_with_negative_strides(cupy):
    array = cupy.arange(24, dtype="int32").reshape(4, 6)[::-1, ::-2]
    assert dlbridge.from_dlpack(array).tolist() == array.tolist()
    assert dlbridge.convert(dlbridge.from_dlpack(array), "cupy").tolist() == array.tolist()
    assert dlbridge.convert(array, "torch").tolist() == array.tolist()


def test_lazy_views_of_torch(torch):
    values = torch.randn(5, 7, dtype=torch.complex64, device="cuda")
    for view in values.conj(), values.conj().imag, values.T.conj():
        assert dlbridge.from_dlpack(view).tolist() == view.tolist()


@pytest.mark.parametrize("is_held", [True, False], ids=["held", "control"])
def test_torch_cannot_recycle_a_source_under_our_copy(torch, is_held):
    """The control hides the owner from dlbridge, and so shows that the hazard is real."""
    torch.cuda.empty_cache()
    stream, target = driver.Stream(), dlbridge.empty(COUNT, device="cuda")
    source = torch.full((COUNT,), 7.0, device="cuda")
    unowned = type("Unowned", (), {"__cuda_array_interface__": source.__cuda_array_interface__})
    tensor = dlbridge.asarray(source if is_held else unowned())
    target.copy_from(tensor, stream=stream.delay())
    del source, tensor
    recycled = [torch.full((COUNT,), 9.0, device="cuda") for _ in range(8)]
    assert (target.tobytes() == SEVENS.tobytes()) == is_held
    del recycled


def test_torch_may_overwrite_its_tensor_after_our_copy(torch):
    with Torch().side_stream():
        array = Torch().slow_sevens()
        copy = dlbridge.from_dlpack(array, copy=True, stream=driver.Stream().delay().delay())
        array.zero_()
    assert copy.tobytes() == SEVENS.tobytes()


def test_a_torch_graph(torch):
    array, graph = torch.zeros(COUNT, device="cuda"), torch.cuda.CUDAGraph()
    doomed = dlbridge.zeros(COUNT, device="cuda").copy()
    array.add_(5)
    with torch.cuda.graph(graph):
        dlbridge.convert(dlbridge.from_dlpack(array)[:], "torch").add_(1)
        del doomed
        with pytest.raises(BufferError, match="capture"):
            dlbridge.from_dlpack(array, copy=True)
    graph.replay()
    graph.replay()
    assert np.array_equal(array.cpu().numpy(), SEVENS)


def test_torchs_current_device_is_kept(torch, second_gpu):
    array = torch.full((COUNT,), 7.0, device="cuda:1")
    assert dlbridge.from_dlpack(array)[::-1].tobytes() == SEVENS.tobytes()
    assert torch.cuda.current_device() == 0
