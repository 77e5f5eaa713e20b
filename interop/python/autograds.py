"""Each framework's own way to take a gradient, for the tests of wrap."""

import contextlib
import importlib

import numpy as np
from frameworks import is_installed
from support import jax_x64


class Torch:
    name = "torch"

    def __init__(self):
        self.ops = importlib.import_module("torch")

    def array(self, values):
        return self.ops.tensor(values)

    def numpy(self, array):
        return array.detach().resolve_conj().numpy()

    def take(self, array, positions):
        return array[positions.long()]

    def gradients(self, loss, *values):
        inputs = [self.array(each).requires_grad_() for each in values]
        found = self.ops.autograd.grad(loss(*inputs), inputs, materialize_grads=True)
        return list(map(self.numpy, found))

    def second_order(self, loss, values):
        x = self.array(values).requires_grad_()
        (first,) = self.ops.autograd.grad(loss(x), x, create_graph=True)
        (first.sum() + x.sum()).backward()


class Jax:
    name = "jax"
    transform = staticmethod(lambda f: f)

    def __init__(self):
        self.jax, self.ops = importlib.import_module("jax"), importlib.import_module("jax.numpy")
        self.array, self.numpy = self.ops.array, np.asarray

    def take(self, array, positions):
        return array[positions]

    def gradients(self, loss, *values):
        gradient = self.transform(self.jax.grad(loss, tuple(range(len(values)))))
        return list(map(np.asarray, gradient(*map(self.array, values))))

    def second_order(self, loss, values):
        self.gradients(lambda x: self.jax.grad(loss)(x).sum() + x.sum(), values)


class TensorFlow:
    name = "tensorflow"

    def __init__(self):
        self.tf = importlib.import_module("tensorflow")
        self.ops, self.array, self.take = (
            self.tf.experimental.numpy,
            self.tf.constant,
            self.tf.gather,
        )

    def numpy(self, array):
        return self.tf.convert_to_tensor(array).numpy()

    def gradients(self, loss, *values):
        inputs = list(map(self.tf.Variable, values))
        with self.tf.GradientTape() as tape:
            total = loss(*inputs)
        return list(map(self.numpy, tape.gradient(total, inputs, unconnected_gradients="zero")))

    def second_order(self, loss, values):
        def outer(x):
            with self.tf.GradientTape() as tape:
                total = loss(x)
            return self.ops.sum(tape.gradient(total, x)) + self.ops.sum(x)

        self.gradients(outer, values)


class MXNet:
    name = "mxnet"

    def __init__(self):
        self.mx = importlib.import_module("mxnet")
        self.ops, self.take = self.mx.nd, self.mx.nd.take

    def array(self, values):
        return self.ops.array(values, dtype=values.dtype)

    def numpy(self, array):
        return array.asnumpy()

    def gradients(self, loss, *values):
        inputs = list(map(self.array, values))
        for each in inputs:
            each.attach_grad()
        with self.mx.autograd.record():
            total = loss(*inputs)
        total.backward()
        return [each.grad.asnumpy() for each in inputs]

    def second_order(self, loss, values):
        def outer(x):
            (first,) = self.mx.autograd.grad(loss(x), [x], create_graph=True)
            return first.sum() + x.sum()

        self.gradients(outer, values)


AUTOGRADS = [kind for kind in (Torch, Jax, TensorFlow, MXNet) if is_installed(kind.name)]


def in_float64():
    """JAX needs to be told."""
    if is_installed("jax"):
        return jax_x64(importlib.import_module("jax"))
    return contextlib.nullcontext()
