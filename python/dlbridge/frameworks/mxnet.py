"""MXNet 1.9.

Its engine works after a call has returned, and a convolution rearranges its weights in the memory
that it was given.
"""

import atexit
import contextlib
import ctypes
import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from .._arrays import Arrays, is_inexact
from .._inside import Flat, Inside, Pullback
from .._native import DType, _Imported, _Importer, asarray, concat, convert
from .._op import Op, Vjp
from .._run import given_to, run, without_zeros
from ._base import FLOATS, Framework, Refused, Target, lazy_import, refusal

mx, _runtime = lazy_import("mxnet"), lazy_import("mxnet.runtime")


class MXNet(Framework):
    arrays = ("NDArray",)
    # Its own export would pass off the stored values as the whole array.
    refused = {  # noqa: RUF012
        "BaseSparseNDArray": Refused("a sparse array", 'call .tostype("default") first')
    }
    target = Target(
        writes="asynchronously",
        dtypes=(*FLOATS, "bfloat16", "bool", "int8", "int32", "int64", "uint8"),
        devices=("cpu", "cuda"),
    )
    takes = "early capsule"
    has_autograd = True

    def read(self, array: Any, via: _Importer) -> _Imported:
        # Asking for the address puts an oneDNN result, such as a convolution's, in plain order.
        array.wait_to_read()
        address = ctypes.pointer(ctypes.c_void_p())
        mx.base.check_call(mx.base._LIB.MXNDArrayGetData(array.handle, address))
        # Memory that we may write has to wait for the engine's pending reads as well.
        if array.writable:
            return via.capsule(mx.nd.to_dlpack_for_write(array))
        return via.capsule(mx.nd.to_dlpack_for_read(array)).readonly()

    def device_of(self, array: Any) -> object:
        return f"cuda:{array.ctx.device_id}" if array.ctx.device_type == "gpu" else "cpu"

    def admits(self, dtype: DType, device: str, size: int) -> bool:
        # Its usual build counts elements in 32 bits, and checks that only for arrays that it makes.
        if size >= 2**31 - 1 and not _runtime.Features().is_enabled("INT64_TENSOR_SIZE"):
            raise refusal(
                f"this build of mxnet cannot count {size} elements; convert the tensor in pieces"
            )
        return True

    def receive(self, tensor: Any, like: Any) -> Any:
        array = mx.nd.from_dlpack(tensor)
        return array.as_np_ndarray() if _wants_numpy_style(like) else array

    def is_like_received(self, array: Any, like: Any) -> bool:
        return _wants_numpy_style(array) == _wants_numpy_style(like)

    def inside(self) -> type[Inside]:
        return _InMXNet

    def cross(self, op: Op, operands: Sequence[Any]) -> Arrays:
        """An op is an `autograd.Function`, which has only a first derivative."""
        # It cannot be asked whether an array is part of the recording.
        inputs = [
            at for at, x in enumerate(operands) if mx.autograd.is_recording() and _has_gradient(x)
        ]
        with mx.autograd.pause(train_mode=mx.autograd.is_training()):
            if not inputs:
                return list(map(_usable, given_to(operands[0], op, run(op, operands))))
            op = op.recorded(operands, inputs)
            *results, ticket = given_to(operands[0], op, run(op, operands))
            # It would not notice a write before the backward pass.
            primals = [
                ticket,
                *(asarray(x, copy=op.call.function.copy is not False) for x in operands),
            ]
        floats = [at for at, x in enumerate(results) if _has_gradient(x)]
        shapes = [results[at].shape for at in floats]
        vjp = op.derived(Vjp, len(operands), inputs, floats)

        def pullback(seeds: Sequence[Any]) -> Arrays:
            shaped = [asarray(x).reshape(shape) for x, shape in zip(seeds, shapes, strict=True)]
            return run(*without_zeros(vjp, [*primals, *shaped]))

        results = list(map(_usable, results))
        if floats:
            crossing = _crossing_class()(pullback, tuple(results[at] for at in floats))
            crossing(_joined([operands[at].as_nd_ndarray() for at in inputs]))
        return results


def _wants_numpy_style(like: Any) -> bool:
    """Whether the result is to be of `mx.np` and not of `mx.nd`. Unless the caller has shown which,
    that is the kind that Gluon expects."""
    if not isinstance(like, ModuleType | None):
        return isinstance(like, mx.np.ndarray)
    return bool(mx.is_np_array()) if like is None or like.__name__ == "mxnet" else like is mx.np


def _finish_backward_passes() -> None:
    """At exit, MXNet stops the threads that run these, and then waits for them for good."""
    with contextlib.suppress(mx.MXNetError):
        mx.nd.waitall()


def _joined(inputs: Arrays) -> Any:
    """A function's backward pass stops at the first input that needs no gradient, and leaves
    garbage in the gradients of the rest. So it is given only one."""
    flat = [each.reshape(-1) for each in inputs]
    if len(flat) == 1:
        return flat[0]
    dtype = "float64" if any("64" in str(each.dtype) for each in flat) else "float32"
    return mx.nd.concat(
        *(x.astype(dtype, copy=False).as_in_context(flat[0].ctx) for x in flat), dim=0
    )


@functools.cache
def _crossing_class() -> Any:
    atexit.register(_finish_backward_passes)

    class Crossing(mx.autograd.Function):  # type: ignore[misc, name-defined]
        def __init__(
            self, pullback: Callable[[Sequence[Any]], Arrays], results: tuple[Any, ...]
        ) -> None:
            super().__init__()
            self.pullback, self.results = pullback, results

        def forward(self, joined: Any) -> tuple[Any, ...]:
            self.dtype = joined.dtype
            # The recording holds this object, so it must not hold the recording.
            results, self.results = self.results, ()
            return results

        def backward(self, *seeds: Any) -> Any:
            parts = [asarray(each).flatten() for each in self.pullback(seeds)]
            joined = concat(parts, dtype=self.dtype, device=asarray(seeds[0]).device)
            return convert(joined, like=seeds[0], copy=False)

    return Crossing


def _has_gradient(value: Any) -> bool:
    return isinstance(value, mx.nd.NDArray) and is_inexact(value.dtype) and value.size > 0


def _usable(array: Any) -> Any:
    """Without NumPy's shapes, its operators take no 0-d array, and its own sums have one axis."""
    if array.ndim > 0 or mx.is_np_shape():
        return array
    return convert(asarray(array).reshape(1), like=array)


def _is_recorded(array: Any) -> bool:
    try:
        mx.autograd.get_symbol(array)
    except mx.MXNetError:
        return False
    return True


class _InMXNet(Inside):
    order = 1

    def vjp(self, f: Flat, inputs: Arrays, is_nested: bool) -> tuple[Arrays, Pullback]:
        for each in inputs:
            each.attach_grad()
        with mx.autograd.record():
            results = f(inputs)
            # It refuses a head that it has not recorded, and an input that no head depends on.
            heads = {
                at: y.reshape(y.shape)
                for at, y in enumerate(results)
                if _has_gradient(y) and _is_recorded(y)
            }
            anchors = [x.reshape(x.shape) for x in inputs]

        def pullback(seeds: dict[int, Any]) -> Arrays:
            used = [at for at in seeds if at in heads]
            given = [seeds[at] for at in used] + [x.grad for x in inputs]
            ends = [heads[at] for at in used] + anchors
            return list(mx.autograd.grad(ends, inputs, given, retain_graph=True))

        return results, pullback

    def running(self, is_differentiated: bool) -> contextlib.AbstractContextManager[Any]:
        return mx.autograd.pause(train_mode=mx.autograd.is_training())  # type: ignore[no-any-return]

    def usable(self, arrays: Arrays) -> Arrays:
        return list(map(_usable, arrays))

    def copy(self, x: Any) -> Any:
        return x * 1 if _has_gradient(x) else x.copy()

    def element(self, x: Any, index: int) -> Any:
        return x[index]

    def stack(self, parts: Arrays) -> Any:
        return mx.np.stack(parts) if isinstance(parts[0], mx.np.ndarray) else mx.nd.stack(*parts)
