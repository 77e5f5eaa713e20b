"""One Rust kernel takes torch, NumPy and JAX arrays, and each comes back as what it was."""

import importlib

import jax.numpy as jnp
import numpy as np
import torch

import dlbridge


def main() -> None:
    softmax = importlib.import_module("softmax_rust").softmax
    logits = [[0.0, 1.0, 2.0]]
    for x in torch.tensor(logits).bfloat16(), np.array(logits, np.float16), jnp.array(logits):
        print(f"softmax in Rust of {dlbridge.framework_of(x):<5} gives {softmax(x)!r}")


if __name__ == "__main__":
    main()
