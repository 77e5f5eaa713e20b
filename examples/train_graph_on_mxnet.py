"""A DGL graph network on MXNet calls a torch function, beside its all-MXNet twin.

Run it with DGLBACKEND=mxnet.
"""

from collections.abc import Callable
from typing import Any

import dgl
import mxnet as mx
import numpy as np
import torch
from dgl.nn.mxnet import GraphConv

import dlbridge


def twin(h: Any) -> Any:
    return h * mx.nd.tanh(mx.nd.Activation(h, "softrelu"))


def losses(activation: Callable[..., Any]) -> list[float]:
    mx.random.seed(0)
    random, nodes = np.random.default_rng(0), np.arange(60)
    # Two communities, in each of which every node has edges to a few others.
    sources = nodes.repeat(4)
    targets = random.integers(0, 30, len(sources)) + sources // 30 * 30
    graph = dgl.add_self_loop(dgl.graph((sources, targets)))
    features, labels = mx.nd.array(random.normal(size=(60, 8))), mx.nd.array(nodes // 30)

    layers = mx.gluon.nn.Sequential()
    layers.add(GraphConv(8, 16), GraphConv(16, 2))
    layers.initialize()
    trainer = mx.gluon.Trainer(layers.collect_params(), "sgd", {"learning_rate": 1.0})
    loss_of, curve = mx.gluon.loss.SoftmaxCrossEntropyLoss(), []
    for _ in range(60):
        with mx.autograd.record():
            loss = loss_of(layers[1](graph, activation(layers[0](graph, features))), labels).mean()
        loss.backward()
        trainer.step(1)
        curve.append(float(loss.asscalar()))
    return curve


def main() -> None:
    curve = losses(dlbridge.wrap(torch.nn.functional.mish, "torch"))

    np.testing.assert_allclose(curve, losses(twin), rtol=1e-3)
    assert curve[-1] < curve[0] / 2
    print(f"the loss falls from {curve[0]:.3f} to {curve[-1]:.3f}, as its twin's does")


if __name__ == "__main__":
    main()
