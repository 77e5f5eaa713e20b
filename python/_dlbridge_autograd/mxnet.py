"""MXNet. It notices no write to what a backward pass needs, so its side of a call is copied."""

import atexit
import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import mxnet as mx

from dlbridge._call import Call, Pullback, Tensors, is_inexact, without_zeros
from dlbridge._native import asarray, concat, convert
from dlbridge._tree import Outline


@atexit.register
def _finish_backward_passes() -> None:
    """At exit, MXNet stops the threads that run these, and then waits for them for good."""
    with contextlib.suppress(mx.MXNetError):
        mx.nd.waitall()


def take_vjp(f: Callable[[Tensors], Tensors], inputs: Tensors) -> tuple[Tensors, Pullback]:
    for each in inputs:
        each.attach_grad()
    with mx.autograd.record():
        outputs = f(inputs)
        # It refuses a head that it has not recorded, and an input that no head depends on.
        heads = [
            y.reshape(y.shape) if _has_gradient(y) and _is_recorded(y) else None for y in outputs
        ]
        anchors = [x.reshape(x.shape) for x in inputs]

    def pullback(cotangents: Tensors) -> Tensors:
        pairs = [
            (y, seed)
            for y, seed in zip(heads, cotangents, strict=True)
            if y is not None and seed is not None
        ]
        used = [head for head, _ in pairs] + anchors
        seeds = [seed for _, seed in pairs] + [x.grad for x in inputs]
        return list(mx.autograd.grad(used, inputs, seeds, retain_graph=True))

    return outputs, pullback


def call_plainly(f: Callable[[Tensors], Any], inputs: Tensors) -> Any:
    with mx.autograd.pause(train_mode=mx.autograd.is_training()):
        return f(inputs)


def _has_gradient(value: Any) -> bool:
    return isinstance(value, mx.nd.NDArray) and is_inexact(value.dtype) and value.size > 0


def _is_recorded(array: Any) -> bool:
    try:
        mx.autograd.get_symbol(array)
    except mx.MXNetError:
        return False
    return True


def usable(array: Any) -> Any:
    """Without NumPy's shapes, its operators take no 0-d array, and its own sums have one axis."""
    if array.ndim > 0 or mx.is_np_shape():
        return array
    return convert(asarray(array).reshape(1), like=array)


def attach(call: Call, tensors: Tensors) -> tuple[Sequence[Any], Outline]:
    # It cannot be asked whether an array is part of the recording.
    wanted = [mx.autograd.is_recording() and _has_gradient(each) for each in tensors]
    if not any(wanted):
        results = call.run(tensors)
        return [usable(each) for each in results.given_to(tensors[0])], results.outline
    with mx.autograd.pause(train_mode=mx.autograd.is_training()):
        results, pullback = call.differentiate(tensors, wanted, copy=True)
        outputs = results.given_to(tensors[0], copy=True)
    inputs = [x.as_nd_ndarray() for x, is_wanted in zip(tensors, wanted, strict=True) if is_wanted]
    shapes = [each.shape if _has_gradient(each) else None for each in outputs]
    outputs = [usable(each) for each in outputs]
    if recorded := tuple(each for each in outputs if _has_gradient(each)):
        crossing = _Crossing(pullback, [each.shape for each in inputs], shapes, recorded)
        crossing(_joined(inputs))
    return outputs, results.outline


def _joined(inputs: Tensors) -> Any:
    """A function's backward pass stops at the first input that needs no gradient, and leaves
    garbage in the gradients of the rest. So it is given only one."""
    flat = [each.reshape(-1) for each in inputs]
    if len(flat) == 1:
        return flat[0]
    dtype = "float64" if any("64" in str(each.dtype) for each in flat) else "float32"
    return mx.nd.concat(
        *(x.astype(dtype, copy=False).as_in_context(flat[0].ctx) for x in flat), dim=0
    )


class _Crossing(mx.autograd.Function):  # type: ignore[misc]
    def __init__(
        self,
        pullback: Pullback,
        input_shapes: list[Any],
        shapes: list[Any],
        outputs: tuple[Any, ...],
    ) -> None:
        """`shapes` has None for each result that is not among `outputs`, as it has no gradient."""
        super().__init__()
        self.pullback, self.input_shapes, self.shapes = pullback, input_shapes, shapes
        self.outputs = outputs

    def forward(self, joined: Any) -> tuple[Any, ...]:
        self.dtype = joined.dtype
        # The recording holds this object, so it must not hold the recording.
        outputs, self.outputs = self.outputs, ()
        return outputs

    def backward(self, *cotangents: Any) -> Any:
        given = iter(cotangents)
        seeds = [
            None if shape is None else asarray(next(given)).reshape(shape) for shape in self.shapes
        ]
        parts = [
            asarray(0.0).broadcast_to(math.prod(shape)) if each is None else asarray(each).flatten()
            for each, shape in zip(
                self.pullback(without_zeros(seeds)), self.input_shapes, strict=True
            )
        ]
        if len(parts) > 1:
            parts = [concat(parts, dtype=self.dtype, device=asarray(cotangents[0]).device)]
        return convert(parts[0], like=cotangents[0], dtype=self.dtype)
