"""Functions that are written in JAX."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import io_callback

from ..._arrays import Arrays, Spec
from ..._inside import Differentiable, Evaluator, Flat, Pullback, T, floats_apart
from ..._state import Cell


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Static:
    """Passes through compiled code as it was when that was traced."""

    value: Any


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Frame:
    """All of some values but their traced numbers. Code is compiled anew for each that differs."""

    tree: Any
    # For each leaf, None if it is traced, and otherwise its type and itself, as 1 equals 1.0.
    leaves: tuple[tuple[type, Any] | None, ...]


def _conjugated(x: Any) -> Any:
    return x.conj() if x.dtype.kind == "c" else x


def _transpose(linear: Callable[..., Any], inputs: _Static, seeds: dict[int, Any]) -> Arrays:
    """Results without a seed are left out, as an infinite slope would make NaNs of zeros."""

    def seeded(*tangents: Any) -> dict[int, Any]:
        return {at: x for at, x in linear(*tangents).items() if at in seeds}

    conjugates = {at: _conjugated(seed) for at, seed in seeds.items()}
    return list(map(_conjugated, jax.linear_transpose(seeded, *inputs.value)(conjugates)))


_COMPILED = type(jax.jit(abs))
_REF: Any = getattr(jax, "Ref", ())


class _Ref(Cell):
    def read(self) -> Any:
        return self.owner[...]

    def write(self, value: Any) -> None:
        self.owner[...] = value

    def holds(self, value: Any) -> bool:
        return bool(jnp.array_equal(self.read(), value))


class _Outside(Cell):
    """What a callback may change. It cannot be read, but it shows that a function is not pure."""

    def read(self) -> None:
        return None


class InJax(Differentiable):
    ops = jnp
    is_immutable = True

    def vjp(self, f: Flat, inputs: Arrays, is_nested: bool) -> tuple[Arrays, Pullback]:
        apart = functools.partial(floats_apart, f)
        floats, linear, others = jax.linearize(apart, *inputs, has_aux=True)
        likes = _Static([jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs])
        results = [x for _, x in sorted((floats | others).items())]
        return results, jax.tree_util.Partial(_transpose, linear, likes)

    def jvp(self, f: Flat, inputs: Arrays, tangents: Arrays) -> Arrays:
        return list(jax.jvp(f, (inputs,), (tangents,))[1])

    def vmap(self, f: Flat, inputs: Arrays, mapped: Sequence[bool], draws_apart: bool) -> Arrays:
        return jax.vmap(f, ([0 if each else None for each in mapped],))(inputs)

    def foresee(self, f: Flat, specs: list[Spec], device: str) -> bool:
        def held(spec: Spec) -> Any:
            dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(spec.dtype))
            return jax.ShapeDtypeStruct(spec.shape, dtype)

        jax.eval_shape(f, list(map(held, specs)))
        return True

    def call_on(self, gpu: str, work: Callable[[], T]) -> T:
        devices = jax.local_devices(backend="cuda")
        with jax.default_device(next(x for x in devices if gpu == f"cuda:{x.local_hardware_id}")):
            return super().call_on(gpu, work)

    def is_compiled(self, fn: Callable[..., Any]) -> bool:
        return type(fn) is _COMPILED

    def compile(self, work: Evaluator) -> Evaluator:
        @jax.jit
        def derived(*arrays: Any) -> tuple[Arrays, Arrays, _Static]:
            results, pullback, rest = work(*arrays)
            # Only arrays pass between the two at each call, as JAX needs Python for other nodes.
            residuals, structure = jax.tree.flatten(pullback)
            pull = pullback and jax.jit(
                lambda kept, seeds: jax.tree.unflatten(structure, kept)(seeds)
            )
            return results, residuals, _Static((pull, rest))

        def call(*arrays: Any) -> tuple[Arrays, Pullback | None, Any]:
            results, residuals, static = derived(*arrays)
            pull, rest = static.value
            return results, pull and functools.partial(pull, residuals), rest

        return call

    def static_arguments(
        self, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> frozenset[int] | None:
        try:
            positions, names = fn._jit_info.static_argnums, fn._jit_info.static_argnames
        except AttributeError:
            return None
        static = [args[at] for at in positions if -len(args) <= at < len(args)]
        return frozenset(map(id, static + [kwargs[name] for name in names if name in kwargs]))

    def packed(self, values: list[Any], static: frozenset[int]) -> Any:
        # A function that is not traced sees its dicts in their own order.
        if jax.config.jax_disable_jit:
            return None
        leaves, tree = jax.tree.flatten(values, lambda x: id(x) in static)
        numbers = [x for x in leaves if id(x) not in static]
        if not all(isinstance(x, int | float | complex) for x in numbers):
            return None
        return numbers, _Frame(
            tree, tuple((type(x), x) if id(x) in static else None for x in leaves)
        )

    def unpacked(self, packed: Any) -> list[Any]:
        numbers, frame = iter(packed[0]), packed[1]
        return list(frame.tree.unflatten(x[1] if x else next(numbers) for x in frame.leaves))

    def state_of(self, thing: Any) -> Any:
        if isinstance(thing, _REF):
            return [_Ref(thing)]
        if thing is io_callback:
            return [_Outside(thing)]
        return () if isinstance(thing, jax.Array) else None

    def is_stand_in(self, x: Any) -> bool:
        return isinstance(x, jax.core.Tracer)

    def wait_for(self, results: Arrays) -> None:
        jax.block_until_ready(results)

    def is_opaque(self, x: Any) -> bool:
        return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.extended)

    def zeros(self, spec: Spec, like: Any) -> Any:
        return jnp.zeros(*spec)

    def differs(self, result: Any, sample: Any) -> bool:
        # Under vmap there is no one value to compare.
        values = [
            x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x for x in (result, sample)
        ]
        return all(x is not None for x in values) and super().differs(*values)
