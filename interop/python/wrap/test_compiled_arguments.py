"""The derivatives of a `jax.jit` are compiled once, whatever numbers and keys it is given."""

import collections
import contextlib
import dataclasses
import functools
import os
import random
from typing import NamedTuple

import numpy as np
import pytest

from dlbridge import wrap

torch = pytest.importorskip("torch")
jax = pytest.importorskip("jax")
jnp = jax.numpy

SEEDS = range(*map(int, os.environ.get("WRAP_SEEDS", "0:40").split(":")))


class Scaled(NamedTuple):
    x: object
    scale: float


def model(first, power, options, key=None, *, mode="plain", axes=(0,), shift=0):
    x, scale = first if isinstance(first, Scaled) else (first, 1)
    y = scale * sum(x**each for each in range(power + 1)) * options["gain"][0] + shift * x
    y = y.sum(axes) if mode == "sum" else y
    if key is None:
        return {"y": y, "rest": None}
    key, other = jax.random.split(key)
    return {"y": y * jax.random.uniform(other, y.shape), "rest": {"key": key}}


def compiled_model():
    return jax.jit(model, static_argnums=1, static_argnames=("power", "mode", "axes"))


def draw_call(rng, has_key):
    """Calls a function on an array. Small integers stand both in static places and in others."""

    def number():
        return rng.choice([rng.uniform(-2, 2), rng.randint(0, 3), True])

    scale, power, options = number(), rng.randint(1, 2), {"gain": [number()]}
    kwargs = {"mode": rng.choice(["plain", "sum"]), "axes": (rng.randint(0, 1),), "shift": number()}
    kwargs = dict(rng.sample(sorted(kwargs.items()), rng.randint(0, 3)))
    if has_key:
        kwargs["key"] = jax.random.key(rng.randrange(100))
    is_nested, is_by_name = rng.random() < 0.5, rng.random() < 0.3

    def call(f, x):
        first = Scaled(x, scale) if is_nested else x
        if is_by_name:
            return f(first, power=power, options=options, **kwargs)
        return f(first, power, options, **kwargs)

    return call


def loss(call, f, x):
    return (call(f, x)["y"] ** 2).sum()


@pytest.mark.parametrize("seed", SEEDS)
def test_derivatives_are_those_of_jax(seed):
    rng, native = random.Random(seed), compiled_model()
    wrapped = wrap(compiled_model(), "jax")
    kind = rng.choice(["step", "step", "second", "batch"])
    for _ in range(3):
        call = draw_call(rng, kind != "batch" and rng.random() < 0.5)
        values = np.array([[rng.uniform(0.5, 1.5) for _ in range(2)] for _ in range(2)], "f4")
        x, theirs = torch.tensor(values, requires_grad=True), functools.partial(loss, call, native)
        ours = functools.partial(loss, call, wrapped)
        if kind == "step":
            result, rest = call(wrapped, x), call(native, values)["rest"]
            assert result["rest"] == rest
            found = torch.autograd.grad((result["y"] ** 2).sum(), x)[0]
            expected = jax.grad(theirs)(values)
        elif kind == "second":
            found = torch.autograd.functional.hessian(ours, x)
            expected = jax.hessian(theirs)(values)
        else:
            found = torch.func.vmap(torch.func.grad(ours))(torch.stack([x, 2 * x])).detach()
            expected = jax.vmap(jax.grad(theirs))(np.stack([values, 2 * values]))
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_another_number_or_key_is_not_traced_again(monkeypatch):
    f, x = wrap(compiled_model(), "jax"), torch.ones(2, 2, requires_grad=True)

    def gradient(gain, key):
        result = f(x, 1, {"gain": [gain]}, jax.random.key(key), mode="sum")
        return torch.autograd.grad(result["y"].sum(), x)[0]

    first = gradient(0.5, 0)
    monkeypatch.delattr(jax, "linearize")
    assert torch.allclose(gradient(1.5, 0), 3 * first)
    assert not torch.allclose(gradient(0.5, 1), first)


def test_static_values_that_are_equal_but_of_two_types_are_told_apart():
    f = wrap(jax.jit(lambda x, n: x * (2 if type(n) is int else 3), static_argnums=1), "jax")
    x = torch.ones(1, requires_grad=True)
    assert [torch.autograd.grad(f(x, n).sum(), x)[0].item() for n in (7, 7.0, 7)] == [2, 3, 2]


def test_an_argument_that_jit_refuses_gets_its_error():
    f, x = jax.jit(lambda x, name, scale: x * scale), torch.ones(1, requires_grad=True)
    with pytest.raises(TypeError, match="at path name"):
        wrap(f, "jax")(x, "text", 0.5)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass
class Settings:
    scale: float

    def __post_init__(self):
        assert isinstance(self.scale, int | float | jax.Array)

    def tree_flatten(self):
        return (self.scale,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def test_a_number_may_be_traced_in_one_place_and_static_in_another():
    f = wrap(jax.jit(lambda x, settings, n: x * settings.scale * n, static_argnums=2), "jax")
    x = torch.ones(1, requires_grad=True)
    slopes = [torch.autograd.grad(f(x, Settings(scale), 2), x)[0].item() for scale in (3, 2, 5)]
    assert slopes == [6, 4, 10]


@pytest.mark.parametrize("is_disabled", [False, True])
@pytest.mark.parametrize("kind", [Settings, collections.OrderedDict])
def test_a_container_that_changes_after_the_call_changes_no_derivative(kind, is_disabled):
    f = wrap(jax.jit(lambda x, settings: x**3 * jax.tree.leaves(settings)[0]), "jax")
    x, settings = torch.ones(1, requires_grad=True), kind(scale=2.0)
    refusal = pytest.raises(RuntimeError, match="has changed")
    with jax.disable_jit(is_disabled), refusal if is_disabled else contextlib.nullcontext():
        y = f(x, settings)
        (vars(settings) if kind is Settings else settings)["scale"] = 5.0
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        assert [slope.item(), torch.autograd.grad(slope, x)[0].item()] == [6, 12]


def test_without_jit_a_dict_keeps_its_order():
    f = wrap(jax.jit(lambda x, scales: x * next(iter(scales.values()))), "jax")
    with jax.disable_jit():
        assert f(torch.ones(1, requires_grad=True), {"b": 2.0, "a": 3.0}).item() == 2


@pytest.mark.parametrize("nest", [lambda key: key, lambda key: {"key": key}])
def test_a_key_among_the_results_passes_derivatives_and_is_refused_in_a_batch(nest):
    f = wrap(jax.jit(lambda x, key: (x**3, nest(jax.random.split(key)[0]))), "jax")
    x, key = torch.ones(2), jax.random.key(0)
    assert torch.func.jacrev(lambda x: f(x, key)[0])(x).tolist() == [[3, 0], [0, 3]]
    assert torch.func.jvp(lambda x: f(x, key)[0], (x,), (x,))[1].tolist() == [3, 3]
    with pytest.raises(TypeError, match="key_data"):
        torch.vmap(lambda x: f(x, key)[0])(x)
