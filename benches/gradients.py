"""A torch training step through a JAX function, beside the same by hand and by another package."""

import sys
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from measure import print_table, race
from torch.utils.dlpack import from_dlpack

import dlbridge


@jax.jit
def loss(x: jax.Array, w: jax.Array) -> jax.Array:
    return (jnp.tanh(x * w) ** 2).mean()


class ByHand(torch.autograd.Function):
    """It neither sees a write before the backward pass nor refuses a second one."""

    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> torch.Tensor:
        result, ctx.vjp = jax.vjp(loss, *(jax.dlpack.from_dlpack(x.detach()) for x in inputs))
        return from_dlpack(result)

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(map(from_dlpack, ctx.vjp(jax.dlpack.from_dlpack(seeds[0].contiguous()))))


def step(function: Callable[..., Any], size: int) -> timeit.Timer:
    inputs = [torch.rand(size, requires_grad=True) for _ in range(2)]
    return timeit.Timer(lambda: torch.autograd.grad(function(*inputs), inputs))


def run(seconds: float, smoke: bool) -> None:
    rivals: dict[str, Callable[..., Any]] = {
        "wrap": dlbridge.wrap(loss, "jax"),
        "by hand": ByHand.apply,
    }
    if sys.version_info >= (3, 11):
        # jax2torch no longer runs: it passes JAX bare capsules.
        from torch_jax_interop import WrappedJaxFunction

        rivals["torch-jax-interop"] = WrappedJaxFunction(jax.jit(lambda _, x, w: loss(x, w)), ())
    rows = []
    for size in [64] if smoke else [64, 1 << 16, 1 << 23]:
        timers = {name: step(function, size) for name, function in rivals.items()}
        for timer in timers.values():
            timer.timeit(2)
        times = race(timers, 8 * seconds)
        ratio = times["wrap"] / times["by hand"]
        rows.append([f"{size:,}", *(f"{t * 1e6:,.0f}" for t in times.values()), f"{ratio:.2f}"])
    header = ["Elements", *(f"{name}, us" for name in rivals), "wrap / by hand"]
    print_table("A forward and a backward pass from torch through JAX", header, rows)
