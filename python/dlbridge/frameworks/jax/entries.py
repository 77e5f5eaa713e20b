"""Making JAX arrays over memory. jaxlib's private entries take a tenth of the public one's time."""

import functools
import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from ..._caching import cached
from ..._native import Tensor, asarray, convert

# Host memory, one of the CPU's devices, and whether the array is committed to it.
Entry = Callable[[Any, Any, bool], Any]

_CPU = 1
# JAX lets go of a NumPy array only during some later call, so no more bytes than this go that way.
MOST_BY_NUMPY = 256 << 10


def sharding_on(device: Any) -> Any:
    # Later versions of JAX warn of the class, and earlier ones lack the function.
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    return (make or jax.sharding.SingleDeviceSharding)(device)


def uncommitted(array: Any) -> Any:
    try:
        return type(array)(array.aval, array.sharding, array._arrays, False, True)
    except (AttributeError, TypeError):
        with jax.ensure_compile_time_eval(), jax.default_device(array.device):
            return jax.device_put(np.asarray(array))


def _publicly(memory: Any, device: Any, is_committed: bool) -> Any:
    tensor = asarray(memory)
    # JAX can divide the CPU into several devices, and its `device=` would copy between them.
    label = _CPU, device.local_hardware_id
    producer = SimpleNamespace(__dlpack__=tensor.__dlpack__, __dlpack_device__=lambda: label)
    with jax.ensure_compile_time_eval():
        array = jax.dlpack.from_dlpack(producer)
    return array if is_committed else uncommitted(array)


def _by_capsule(tensor: Tensor, device: Any, is_committed: bool) -> Any:
    array = _jaxlib().dlpack_managed_tensor_to_buffer(tensor.__dlpack__(), device, None)
    return array if is_committed else uncommitted(array)


def _by_numpy(array: Any, device: Any, is_committed: bool) -> Any:
    aval, sharding = _described(array.shape, array.dtype, device)
    return _jaxlib().batched_device_put(aval, sharding, [array], [device], is_committed)


@cached
def _described(shape: tuple[int, ...], dtype: Any, device: Any) -> tuple[Any, Any]:
    return jax.core.ShapedArray(shape, dtype), sharding_on(device)


@functools.cache
def _jaxlib() -> Any:
    return importlib.import_module("jaxlib._jax")


@functools.cache
def _checked(entry: Entry) -> Entry:
    """`entry` if it does with a sample what the public one would, and otherwise that."""
    sample, device = asarray([[1, 2]], dtype="int16"), jax.local_devices(backend="cpu")[-1]
    try:
        for is_committed in False, True:
            x = entry(np.asarray(sample) if entry is _by_numpy else sample, device, is_committed)
            found = np.asarray(x).tolist(), x.unsafe_buffer_pointer(), x.devices(), x.committed
            if found != (sample.tolist(), sample.data_ptr, {device}, is_committed):
                return _publicly
    except (AttributeError, ImportError, RuntimeError, TypeError):
        return _publicly
    return entry


def over_numpy(array: Any, device: Any, is_committed: bool) -> Any:
    return _checked(_by_numpy)(array, device, is_committed)


def over_host_memory(tensor: Tensor, device: Any, is_committed: bool) -> Any:
    if tensor.nbytes <= MOST_BY_NUMPY and tensor.is_contiguous:
        return over_numpy(convert(tensor, "numpy"), device, is_committed)
    return _checked(_by_capsule)(tensor, device, is_committed)
