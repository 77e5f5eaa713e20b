"""A torch module is trained by JAX under jit, beside its all-JAX twin."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import dlbridge

Params = dict[str, Any]


def twin(params: Params, x: jax.Array) -> Any:
    hidden = jnp.tanh(x @ params["0.weight"].T + params["0.bias"])
    return hidden @ params["2.weight"].T + params["2.bias"]


def losses(apply: Callable[..., Any], params: Params) -> list[float]:
    x = jnp.linspace(-2, 2, 64)[:, None]

    @jax.jit
    def step(params: Params) -> tuple[jax.Array, Params]:
        loss, grads = jax.value_and_grad(lambda p: ((apply(p, x) - jnp.cos(x)) ** 2).mean())(params)
        return loss, jax.tree.map(lambda value, grad: value - 0.1 * grad, params, grads)

    curve = []
    for _ in range(100):
        loss, params = step(params)
        curve.append(float(loss))
    return curve


def main() -> None:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))

    # As arguments the parameters get gradients, which they would not as a closure's.
    apply = dlbridge.wrap(lambda p, x: torch.func.functional_call(model, p, (x,)), "torch")
    params = dlbridge.convert_tree(dict(model.state_dict()), "jax", copy=True)
    curve = losses(apply, params)

    np.testing.assert_allclose(curve, losses(twin, params), rtol=1e-3)
    assert curve[-1] < curve[0] / 4
    print(f"the loss falls from {curve[0]:.3f} to {curve[-1]:.3f}, as its twin's does")


if __name__ == "__main__":
    main()
