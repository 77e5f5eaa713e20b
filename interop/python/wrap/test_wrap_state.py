"""State, memory and arguments that change around a wrapped function."""

import random

import numpy as np
import pytest
from support import run_python

from dlbridge import wrap

torch = pytest.importorskip("torch")
jax = pytest.importorskip("jax")
jnp = jax.numpy

pytestmark = pytest.mark.filterwarnings("ignore")
STEPS = {
    "jit": jax.jit,
    "grad": jax.grad,
    "jit of grad": lambda f: jax.jit(jax.grad(f)),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(lambda x: f(x) ** 2)),
    "second order": lambda f: jax.grad(jax.grad(lambda x: f(x) ** 2)),
}


class Accumulator(torch.nn.Module):
    """It adds its argument to a total, which is kept in one of several places."""

    def __init__(self, place):
        super().__init__()
        self.register_buffer("buffer", torch.zeros(()))
        self.frozen = torch.nn.Parameter(torch.zeros(()), requires_grad=False)
        self.attribute, self.listed, self.place = torch.zeros(()), [torch.zeros(())], place

    def total(self):
        return self.listed[0] if self.place == "listed" else getattr(self, self.place)

    def forward(self, x):
        return x * self.total().add_(x.detach()).clone()


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("place", ["buffer", "frozen", "attribute", "listed"])
def test_a_step_changes_state_once(step, place):
    module = Accumulator(place)
    assert STEPS[step](wrap(module, "torch"))(3.0) == STEPS[step](lambda x: x * 3)(3.0)
    assert module.total() == 3


def test_statistics_change_once_under_checkpoint():
    module, twin = (torch.nn.InstanceNorm1d(1, track_running_stats=True) for _ in range(2))
    x, norm = np.float32([[[1, 2, 6]]]), wrap(module, "torch")
    STEPS["checkpoint"](lambda x: norm(x)[0, 0, 0])(jnp.array(x)).block_until_ready()
    twin(torch.tensor(x))
    assert module.running_mean == twin.running_mean


def test_a_write_that_cannot_be_undone_is_an_error():
    large = torch.zeros(2 << 20)
    function = wrap(lambda x: x * large.data.add_(1)[0], "torch", returns=np.float32(0))
    with pytest.raises(Exception, match="too large to restore"):
        jax.jit(jax.grad(function))(1.0).block_until_ready()


@pytest.mark.parametrize("source", ["attribute", "global"])
def test_numpys_generators_in_a_module(source):
    class Noisy(torch.nn.Module):
        def forward(self, x):
            return x * (self.generator.random() if source == "attribute" else np.random.rand())

    module = Noisy()
    module.generator = np.random.default_rng(0)
    noisy = wrap(module, "torch")
    value, slope = jax.jit(jax.value_and_grad(noisy))(1.0)
    assert value == slope
    assert len(set(jax.vmap(noisy)(jnp.ones(4)).tolist())) == 4


def test_a_generator_is_found_through_its_built_in_method():
    draw = random.Random(0).random
    value, slope = jax.jit(jax.value_and_grad(wrap(lambda x: x * draw(), "torch")))(1.0)
    assert value == slope


def test_a_derivative_has_the_settings_of_its_call():
    class Reversal(torch.nn.Module):
        factor = None

        def forward(self, x):
            return x.detach() - self.factor * (x - x.detach())

    module = Reversal()
    module.factor = 1
    result, pullback = jax.vjp(jax.jit(wrap(module, "torch")), 2.0)
    module.factor = 5 + 0 * int(result)
    assert (pullback(1.0)[0], module.factor) == (-1, 5)


@pytest.mark.parametrize("inner", [lambda f: f, jax.jit])
def test_the_state_of_a_nested_call(inner):
    dropout, x = wrap(torch.nn.Dropout(0.5), "torch"), torch.ones(200)
    outer = wrap(inner(lambda x: dropout(x)), "jax")
    assert torch.equal(*torch.func.jvp(outer, (x,), (x,)))
    rows = torch.func.vmap(torch.func.grad_and_value(lambda x: outer(x).sum()))(x.expand(3, -1))
    assert torch.equal(rows[0].sum(1), rows[1])


def test_nested_compiled_calls_do_not_wait_for_each_other():
    program = """
        import faulthandler, dlbridge, jax, torch
        faulthandler.dump_traceback_later(100, exit=True)
        inner = dlbridge.wrap(torch.sin, "torch")
        branches = jax.jit(lambda x: inner(x @ x) + inner(x.T @ x) + inner(x @ x.T))
        middle = dlbridge.wrap(lambda x: branches(x) * 2, "jax")
        outer = dlbridge.wrap(lambda x: middle(x).sum(), "torch")
        for _ in range(3):
            middle(torch.rand(300, 300, requires_grad=True)).sum().backward()
        print(float(outer(jax.numpy.zeros((300, 300)))))
    """
    assert run_python(program) == "0.0"


def test_finding_shapes_leaves_no_tensor_without_data():
    cache, log = {}, []

    def function(x):
        log.append("run")
        return cache.setdefault("first", x * 2) + x

    assert jax.jit(wrap(function, "torch"))(1.0) == 3
    assert log == ["run"] * 2


def test_results_that_are_one_object_only_for_some_values():
    clipped = wrap(lambda x: (x, x / x.max() if x.max() > 1 else x), "torch")
    rows = jnp.array([[0.5, 1], [2, 4]])
    assert jax.vmap(clipped)(rows)[1].tolist() == [[0.5, 1]] * 2


@pytest.mark.parametrize("inside", [np, torch])
def test_the_elements_of_a_batch_share_no_memory(inside):
    kept = inside.zeros(1, dtype=inside.float32)

    def function(x, factor):
        factor *= 2
        kept[:] = float(x * factor)
        return kept

    rows = jax.vmap(lambda x: wrap(function, inside)(x, np.ones((), "f4")))(jnp.arange(3.0))
    assert rows.tolist() == [[0], [2], [4]]


def test_other_arguments_are_as_they_were_at_the_call():
    scaled = wrap(lambda x, c: x * c[0], "torch", backward=lambda seed, x, c: (seed * c[0], None))

    def total(x, factors):
        result = 0
        for factors[0] in 1.0, 2.0, 3.0:
            result += scaled(x, factors)
        return result

    assert jax.jit(lambda x: total(x, [0]))(1.0) == 6
    for factors in [0], torch.zeros(1):
        assert jax.grad(total)(1.0, factors) == 6


def test_a_compiled_graph_keeps_a_call_whose_result_is_unused():
    calls = []
    count = wrap(lambda x: calls.append(1) or x, "numpy", returns=np.float32([0]))
    torch.compile(lambda x: (count(x), x + 1)[1], backend="aot_eager")(torch.ones(1))
    assert calls == [1]
