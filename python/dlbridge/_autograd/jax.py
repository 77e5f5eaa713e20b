"""JAX."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from .._call import Call, Pullback, Tensors, is_inexact
from .._native import Tensor, convert, from_dlpack
from .._staged import Staged, signature_of
from .._tree import Outline


def _conjugated(value: Any) -> Any:
    return value.conj() if value is not None and value.dtype.kind == "c" else value


def take_vjp(f: Callable[[Tensors], Tensors], inputs: Tensors) -> tuple[Tensors, Pullback]:
    outputs: Tensors = []
    traced: list[int] = []

    def only_traced(*inputs: Any) -> tuple[Tensors, dict[int, Any]]:
        outputs.extend(f(list(inputs)))
        ours = [at for at, each in enumerate(outputs) if isinstance(each, jax.Array)]
        traced.extend(at for at in ours if is_inexact(outputs[at].dtype))
        exact = {at: outputs[at] for at in ours if not is_inexact(outputs[at].dtype)}
        return [outputs[at] for at in traced], exact

    values, vjp, exact = jax.vjp(only_traced, *inputs, has_aux=True)
    for at, value in [*zip(traced, values, strict=True), *exact.items()]:
        outputs[at] = value

    def pullback(cotangents: Tensors) -> Tensors:
        seeds = [
            jnp.zeros_like(outputs[at]) if cotangents[at] is None else _conjugated(cotangents[at])
            for at in traced
        ]
        return [_conjugated(each) for each in vjp(seeds)]

    return outputs, pullback


def call_plainly(f: Callable[[Tensors], Any], inputs: Tensors) -> Any:
    return f(inputs)


def _is_traced(values: Sequence[Any]) -> bool:
    return any(isinstance(each, jax.core.Tracer) for each in values)


def attach(call: Call, tensors: Tensors) -> tuple[Sequence[Any], Outline]:
    outlines: list[Outline] = []

    def primal(*tensors: Any) -> Tensors:
        if _is_traced(tensors):
            compiled = _Compiled.of(call, tensors)
            outlines.append(compiled.staged.outline)
            return compiled.run(*tensors)
        results = call.run(tensors, are_immutable=True)
        outlines.append(results.outline)
        return results.given_to(tensors[0])

    def forward(*primals: Any) -> tuple[Tensors, Any]:
        tensors = [each.value for each in primals]
        wanted = tuple(each.perturbed and is_inexact(each.value.dtype) for each in primals)
        if _is_traced(tensors):
            compiled = _Compiled.of(call, tensors)
            outlines.append(compiled.staged.outline)
            outputs, state = compiled.run_for_gradient(wanted, *tensors)
            rule = functools.partial(compiled.gradients, wanted)
            return outputs, jax.tree_util.Partial(_backward(rule, wanted), tensors, outputs, state)
        results, pullback = call.differentiate(tensors, wanted, are_immutable=True)
        outlines.append(results.outline)
        inputs = [x for x, is_wanted in zip(tensors, wanted, strict=True) if is_wanted]
        rule = functools.partial(_pull_back, pullback, inputs)
        return results.given_to(tensors[0]), jax.tree_util.Partial(_backward(rule, wanted))

    if not _is_traced(tensors):
        return primal(*tensors), outlines[0]
    crossing = jax.custom_vjp(primal)
    crossing.defvjp(forward, lambda backward, seeds: backward(seeds), symbolic_zeros=True)
    return crossing(*tensors), outlines[0]


def _backward(rule: Callable[..., Tensors], wanted: Sequence[bool]) -> Callable[..., Any]:
    """`rule`, which takes residuals and then gradients as a `Pullback` does, in JAX's terms."""

    def backward(*arguments: Any) -> tuple[Any, ...]:
        *residuals, cotangents = arguments
        seeds = [
            None if isinstance(each, SymbolicZero) or not is_inexact(each.dtype) else each
            for each in cotangents
        ]
        gradients = map(_conjugated, rule(*residuals, [_conjugated(each) for each in seeds]))
        return tuple(next(gradients) if is_wanted else None for is_wanted in wanted)

    return backward


def _pull_back(pullback: Pullback, inputs: Tensors, seeds: Tensors) -> Tensors:
    if _is_traced(seeds):
        # As under jacrev, which maps one pullback over many seeds.
        return _in_callback(pullback, inputs, seeds)
    pairs = zip(pullback(seeds), inputs, strict=True)
    return [each if each is None else convert(each, like=x) for each, x in pairs]


def _in_callback(work: Callable[..., Tensors], like: Sequence[Any], *arguments: Any) -> Tensors:
    """Has compiled code lend its buffers to `work`, and store the results. None is zeros."""
    from jax.experimental.buffer_callback import buffer_callback

    def callback(context: Any, outputs: Tensors, *buffers: Any) -> None:
        stream = None
        if any(each.__dlpack_device__()[0] != 1 for each in outputs):
            stream = context.stream or 1

        def lent(buffer: Any) -> Tensor:
            return from_dlpack(buffer, stream=stream)

        for output, result in zip(outputs, work(*jax.tree.map(lent, buffers)), strict=True):
            lent(output).copy_from(0 if result is None else result, stream=stream)

    specs = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in like]
    results: Tensors = buffer_callback(callback, specs, vmap_method="sequential")(*arguments)
    return results


class _Compiled:
    """A call on traced values."""

    # Outside jit, as under a bare vmap, every call would otherwise be compiled anew.
    _latest: "OrderedDict[object, _Compiled]" = OrderedDict()  # noqa: RUF012
    _KEPT = 32

    @classmethod
    def of(cls, call: Call, tensors: Sequence[Any]) -> "_Compiled":
        specs = tuple(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in tensors)
        signature = signature_of(call)
        if signature is None:
            return cls(call, specs)
        key = signature, specs, jax.dtypes.canonicalize_dtype("int64")
        compiled = cls._latest.pop(key, None) or cls(call, specs)
        cls._latest[key] = compiled
        if len(cls._latest) > cls._KEPT:
            cls._latest.popitem(last=False)
        return compiled

    def __init__(self, call: Call, specs: Sequence[Any]) -> None:
        device = "cpu" if jax.default_backend() == "cpu" else "cuda"
        self.staged = staged = Staged(call, specs, device, _spec)

        def run(*tensors: Any) -> Tensors:
            return _in_callback(staged.run, staged.specs, list(tensors))

        def run_for_gradient(wanted: Sequence[bool], *tensors: Any) -> tuple[Tensors, Tensors]:
            work = functools.partial(staged.run_for_gradient, wanted)
            results = _in_callback(work, [*staged.specs, *staged.state_specs], list(tensors))
            return results[: len(staged.specs)], results[len(staged.specs) :]

        def gradients(wanted: Sequence[bool], tensors: Tensors, *rest: Tensors) -> Tensors:
            inputs = [x for x, is_wanted in zip(tensors, wanted, strict=True) if is_wanted]
            return _in_callback(functools.partial(staged.gradients, wanted), inputs, tensors, *rest)

        self.run: Callable[..., Tensors] = jax.jit(run)
        self.run_for_gradient = jax.jit(run_for_gradient, static_argnums=0)
        self.gradients = jax.jit(gradients, static_argnums=0)


def _spec(shape: Sequence[int], dtype: str) -> Any:
    held = jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))
    if held != jnp.dtype(dtype) and is_inexact(dtype):
        raise BufferError(
            f"wrap: jax would silently narrow a result of {dtype}; turn on jax_enable_x64, or have "
            "the function cast it"
        )
    return jax.ShapeDtypeStruct(tuple(shape), held)
