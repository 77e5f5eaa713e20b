"""Whole calls under default settings, beside what an expert would write by hand.

Where a conversion has to copy to be safe, the rival copies too.
"""

import pickle
import timeit
from collections.abc import Callable, Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd  # type: ignore[import-untyped]
import polars as pl
import torch
from measure import geometric_mean, print_table, race

import dlbridge
from dlbridge import convert, convert_tree, wrap

Job = tuple[str, Callable[[], Any], Callable[[], Any]]
ready: Callable[[Any], Any] = jax.block_until_ready
each = jax.tree.map


def from_jax(x: Any) -> torch.Tensor:
    return torch.utils.dlpack.from_dlpack(x)


def arrays(rows: int) -> Iterator[Job]:
    t = torch.rand(rows, 16)
    a = t.numpy()
    j, frame, other = jnp.array(a), pd.DataFrame(a.copy()), pl.DataFrame(a)
    mixed = frame.assign(count=np.arange(rows))
    yield "NumPy to JAX", lambda: ready(convert(a, "jax")), lambda: ready(jnp.array(a))
    yield "JAX to NumPy", lambda: convert(j, "numpy"), lambda: np.asarray(j)
    yield "JAX to torch", lambda: convert(j, "torch"), lambda: from_jax(j).clone()
    yield "pandas to torch", lambda: convert(frame, "torch"), lambda: torch.tensor(frame.to_numpy())
    yield (
        "the same, with integers",
        lambda: convert(mixed, "torch"),
        lambda: torch.from_numpy(mixed.to_numpy()),
    )
    yield "polars to torch", lambda: convert(other, "torch"), other.to_torch


def tensors(rows: int) -> Iterator[Job]:
    a = np.ones((rows, 16), "f4")
    d, parts = dlbridge.asarray(a), [a[: rows // 8]] * 8
    yield "zeros", lambda: dlbridge.zeros((rows, 16)), lambda: np.zeros((rows, 16), "f4")
    yield "stack", lambda: dlbridge.stack(parts), lambda: np.stack(parts)
    yield "pickle", lambda: pickle.loads(pickle.dumps(d)), lambda: pickle.loads(pickle.dumps(a))


def models(width: int) -> Iterator[Job]:
    shapes = {"qkv": (3 * width, width), "out": (width, width), "bias": (width,), "norm": (width,)}
    model = [{name: torch.rand(shape) for name, shape in shapes.items()} for _ in range(24)]
    plain = each(torch.Tensor.numpy, model)
    params = each(jnp.array, plain)
    yield (
        "a model to NumPy",
        lambda: convert_tree(model, "numpy"),
        lambda: each(torch.Tensor.numpy, model),
    )
    yield (
        "a model to torch",
        lambda: convert_tree(plain, "torch"),
        lambda: each(torch.from_numpy, plain),
    )
    yield (
        "a model to JAX",
        lambda: ready(convert_tree(model, "jax")),
        lambda: ready(jax.device_put(each(lambda x: x.clone().numpy(), model))),
    )
    yield (
        "a model from JAX",
        lambda: convert_tree(params, "torch"),
        lambda: each(lambda x: from_jax(x).clone(), params),
    )


def differentiable(f: Callable[..., Any], *numbers: float) -> Callable[..., Any]:
    """It sees no write before the backward pass, and has no derivative but the first."""
    forward = jax.jit(lambda numbers, *xs: jax.vjp(lambda *xs: f(*xs, *numbers), *xs))
    backward = jax.jit(lambda pullback, seed: pullback(seed))

    class ByHand(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *xs: torch.Tensor) -> torch.Tensor:
            result, ctx.pullback = forward(numbers, *(x.detach().numpy() for x in xs))
            return from_jax(result)

        @staticmethod
        def backward(ctx: Any, *seeds: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return tuple(map(from_jax, backward(ctx.pullback, seeds[0].numpy())))

    return cast("Callable[..., Any]", ByHand.apply)


class HypotByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *xs: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*xs)
        return torch.from_numpy(np.hypot(*(x.detach().numpy() for x in xs)))

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor) -> tuple[torch.Tensor, ...]:
        xs = (x.detach().numpy() for x in ctx.saved_tensors)
        return tuple(map(torch.from_numpy, hypot_gradients(seeds[0].numpy(), *xs)))


def hypot_gradients(seed: Any, x: Any, w: Any) -> tuple[Any, Any]:
    scale = seed / np.hypot(x, w)
    return scale * x, scale * w


def functions(rows: int) -> Iterator[Job]:
    x, w = torch.rand(2, rows, 16)
    jx, jw = jnp.array(x.numpy()), jnp.array(w.numpy())
    in_jax = jax.jit(jnp.hypot)
    of_numpy, of_jax = wrap(np.hypot, "numpy", backward=hypot_gradients), wrap(in_jax, "jax")
    of_torch, step = wrap(torch.hypot, "torch"), differentiable(in_jax)
    leaves = [x.clone().requires_grad_(), w.clone().requires_grad_()]

    def through_torch(*arrays: Any) -> Any:
        return torch.hypot(*map(from_jax, arrays)).numpy()

    def called_back(x: Any, w: Any) -> Any:
        return jax.pure_callback(through_torch, x, x, w, vmap_method="expand_dims")

    def compiled(name: str, transform: Callable[[Any], Any]) -> Job:
        ours, theirs = (jax.jit(transform(f)) for f in (of_torch, called_back))
        return name, lambda: ready(ours(jx, jw)), lambda: ready(theirs(jx, jw))

    yield (
        "torch calls NumPy",
        lambda: of_numpy(x, w),
        lambda: torch.from_numpy(np.hypot(x.numpy(), w.numpy())),
    )
    yield "torch calls JAX", lambda: of_jax(x, w), lambda: from_jax(in_jax(x.numpy(), w.numpy()))
    yield (
        "JAX calls torch",
        lambda: ready(of_torch(jx, jw)),
        lambda: ready(jax.device_put(through_torch(jx, jw))),
    )
    yield compiled("the same under jit", lambda f: f)
    yield compiled("the same under vmap", jax.vmap)

    def gradient(f: Callable[..., Any]) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(f(*leaves).sum(), leaves)

    yield "a gradient through JAX", gradient(of_jax), gradient(step)
    scaled = jax.jit(lambda x, w, scale: jnp.hypot(x, w) * scale)
    of_scaled, scaled_step = wrap(scaled, "jax"), differentiable(scaled, 0.5)
    yield (
        "the same, with a number",
        gradient(lambda *xs: of_scaled(*xs, 0.5)),
        gradient(scaled_step),
    )
    yield "a gradient through NumPy", gradient(of_numpy), gradient(HypotByHand.apply)


def measure(job: Job, seconds: float) -> tuple[float, float]:
    name, ours, theirs = job
    for found, expected in zip(*map(jax.tree.leaves, (ours(), theirs())), strict=True):
        if not np.allclose(np.asarray(found), np.asarray(expected), atol=1e-5):
            raise SystemExit(f"{name}: the results differ")
    times = race({"ours": timeit.Timer(ours), "theirs": timeit.Timer(theirs)}, seconds)
    return times["ours"], times["theirs"] / times["ours"]


def run(seconds: float, smoke: bool) -> None:
    rows, widths = ((8, 64), (4, 8)) if smoke else ((32, 1 << 18), (32, 512))
    table, ratios = [], []
    for jobs, sizes in (arrays, rows), (models, widths), (functions, rows), (tensors, rows):
        for pair in zip(*map(jobs, sizes), strict=True):
            figures = [measure(job, seconds) for job in pair]
            ratios.append([ratio for _, ratio in figures])
            cells = [(f"{time * 1e6:,.1f}", f"{ratio:.2f}x") for time, ratio in figures]
            table.append([pair[0][0], *cells[0], *cells[1]])
    small, large = (f"{geometric_mean(column):.2f}x" for column in zip(*ratios, strict=True))
    header = ["Call", "Small, us", "vs. by hand", "Large, us", "vs. by hand"]
    print_table("Whole calls", header, [*table, ["geometric mean", "", small, "", large]])
