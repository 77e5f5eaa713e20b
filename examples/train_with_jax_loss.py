"""A torch model is trained against a loss that is written in JAX, beside its all-torch twin."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch

import dlbridge


@jax.jit
def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()


def losses(loss_of: Callable[..., Any]) -> list[float]:
    torch.manual_seed(0)
    points = torch.randn(256, 2)
    labels = (points[:, 0] * points[:, 1] > 0).long()
    model = torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))
    optimizer, curve = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9), []
    for _ in range(100):
        optimizer.zero_grad()
        loss = loss_of(model(points), labels)
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return curve


def main() -> None:
    curve = losses(dlbridge.wrap(cross_entropy, "jax"))

    torch.testing.assert_close(curve, losses(torch.nn.functional.cross_entropy), rtol=1e-3, atol=0)
    assert curve[-1] < curve[0] / 4
    print(f"the loss falls from {curve[0]:.3f} to {curve[-1]:.3f}, as its twin's does")


if __name__ == "__main__":
    main()
