"""A training step from torch keeps no record. It has to do just what a recorded call does."""

import contextlib
import os
import random
import weakref

import numpy as np
import pytest

from dlbridge import _step, wrap

torch = pytest.importorskip("torch")
jax = pytest.importorskip("jax")

SEEDS = range(*map(int, os.environ.get("WRAP_SEEDS", "0:200").split(":")))
pytestmark = pytest.mark.filterwarnings("ignore")

# Each with its gradients, given a seed and the two arguments.
FORMULAS = [
    (lambda x, w: x * w, lambda seed, x, w: (seed * w, seed * x)),
    (lambda x, w: x * x - w, lambda seed, x, w: (2 * seed * x, -seed)),
    (lambda x, w: x + w, lambda seed, x, w: (seed, seed)),
    (lambda x, w: x, lambda seed, x, w: (seed, None)),
    # It is wrong, but shows whether a gradient is the argument's own memory.
    (lambda x, w: -x, lambda seed, x, w: (x, w)),
]
NESTS = [
    (lambda x: x, lambda it: it),
    (lambda x: [x, None], lambda it: it[0]),
    (lambda x: {"x": x, "empty": ()}, lambda it: it["x"]),
]


def draw_function(rng, copy):
    """A function of two tensors, of which one may be a constant, that gives two."""
    (first, of_first), (second, of_second) = rng.choices(FORMULAS, k=2)
    (pack, unpack), is_chained = rng.choice(NESTS), rng.random() < 0.3
    is_compiled, writes = rng.random() < 0.5, rng.random() < 0.3 and copy is not False

    def fn(x, nested):
        results = first(x, unpack(nested)), {"second": second(x, unpack(nested)), "at": x.argmax()}
        if writes and not is_compiled:
            x[0] += 1
        return results

    def backward(seeds, x, nested):
        parts = of_first(seeds[0], x, unpack(nested)), of_second(seeds[1]["second"], x, x)
        return parts[0][0] if x[1] > 0 else parts[1][0], pack(parts[0][1])

    wrapped = wrap(fn, "numpy", backward=backward, copy=copy)
    wrapped = wrap(jax.jit(fn), "jax", copy=copy) if is_compiled else wrapped

    def function(x, w):
        y, more = wrapped(wrapped(x, pack(w))[0] if is_chained else x, pack(w))
        return y, more["second"]

    return function


def twice(ys, inputs, seeds):
    for _ in range(2):
        torch.autograd.backward(ys, seeds, retain_graph=True)
    return [x.grad for x in inputs]


def second_order(ys, inputs, seeds):
    slopes = torch.autograd.grad(ys, inputs, seeds, create_graph=True)
    return [*slopes, *torch.autograd.grad(sum((x * x).sum() for x in slopes), inputs)]


def mapped(ys, inputs, seeds):
    pull = torch.func.vmap(lambda *seeds: torch.autograd.grad(ys, inputs, seeds))
    return pull(*(torch.stack([seed, -seed]) for seed in seeds))


def dual(ys, inputs, seeds):
    ad = torch.autograd.forward_ad
    with ad.dual_level():
        found = torch.autograd.grad(ys, inputs, [ad.make_dual(x, x * 2) for x in seeds])
        return [ad.unpack_dual(x).tangent for x in found]


def traced(ys, inputs, seeds):
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(lambda seeds: torch.autograd.grad(ys, inputs, seeds))(seeds)
    return graph([3 * seed for seed in seeds])


def after_it_is_freed(ys, inputs, seeds):
    return [torch.autograd.grad(ys, inputs, seeds) for _ in range(2)]


BACKWARD_PASSES = [
    torch.autograd.grad,
    twice,
    second_order,
    mapped,
    dual,
    traced,
    after_it_is_freed,
]


def outcome(seed):
    """The values of all that a drawn step makes and touches, or else its error."""
    from torch.utils.checkpoint import checkpoint

    rng = random.Random(seed)
    copy = rng.choice([None, None, True, False])
    function = draw_function(rng, copy)

    def draw():
        return torch.tensor([rng.uniform(-1, 1) for _ in range(3)])

    x, constant = draw().requires_grad_(), draw().numpy()
    w = rng.choice([x, draw(), draw().requires_grad_(), constant])
    given, inputs = x * 1, [x, w] if w is not x and getattr(w, "requires_grad", False) else [x]
    seen = {}
    pack = rng.choice([torch.clone, torch.detach, lambda x: seen.setdefault(x.data_ptr(), x)])
    hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x)
    try:
        with rng.choice([hooks, contextlib.nullcontext()]):
            if rng.random() < 0.2:
                results = checkpoint(function, given, w, use_reentrant=False)
            else:
                results = function(given, given if w is x else w)
        ys = rng.sample(results, rng.randint(1, 2))
        if rng.random() < 0.3:
            # Nothing watches a NumPy array that is shared.
            rng.choice([given, ys[0], given if copy is False else torch.from_numpy(constant)]).mul_(
                2
            )
        seeds = [draw() for _ in ys]
        found = rng.choice(BACKWARD_PASSES)(ys, inputs, seeds)
    except (RuntimeError, TypeError) as error:
        return type(error), str(error)[:40]
    return [it if it is None else it.tolist() for it in (*found, *results, *seeds, given, x)]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_step_is_like_a_recorded_call(seed, monkeypatch):
    found = outcome(seed)
    monkeypatch.setattr(_step.Step, "of", lambda *_: None)
    expected = outcome(seed)
    assert type(found) is type(expected), (found, expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours == theirs or np.allclose(ours, theirs, atol=1e-6)


def test_the_residuals_go_with_what_torch_has_saved(monkeypatch):
    from torch.utils.checkpoint import checkpoint

    pullbacks, forward = [], _step.Step.forward

    def noting(*arguments):
        results, pullback = forward(*arguments)
        pullbacks.append(weakref.ref(pullback))
        return results, pullback

    monkeypatch.setattr(_step.Step, "forward", noting)
    sin, x = wrap(jax.jit(jax.numpy.sin), "jax"), torch.ones(3, requires_grad=True)
    kept = [sin(x), checkpoint(sin, x, use_reentrant=False)]
    if not pullbacks:
        pytest.skip("this torch cannot tell that it is idle, so every call is recorded")
    assert [it() is None for it in pullbacks] == [False, True]
    sum(kept).sum().backward()
    assert all(it() is None for it in pullbacks)
    np.testing.assert_allclose(x.grad, [2 * np.cos(1)] * 3, 1e-6)


def test_a_step_that_fails_in_inference_mode_spoils_no_other():
    sin, x = wrap(jax.jit(jax.numpy.sin), "jax"), torch.zeros(2, requires_grad=True)
    with torch.inference_mode(), torch.enable_grad(), contextlib.suppress(RuntimeError):
        sin(x)
    assert torch.autograd.grad(sin(x).sum(), x)[0].tolist() == [1, 1]


@pytest.mark.parametrize("backward_pass", [twice, second_order, mapped, dual])
@pytest.mark.parametrize("source", ["closure", "argument", "callback"])
def test_a_compiled_function_changes_its_state_once(source, backward_pass):
    from jax.experimental import io_callback

    if not hasattr(jax, "Ref"):
        pytest.skip("this JAX has no Ref")

    def gradients(make):
        count, generator = jax.new_ref(jax.numpy.ones(())), np.random.default_rng(0)

        def counted(x, count):
            count[...] += 1
            return x * x * count[...]

        def drawn(x):
            like = jax.ShapeDtypeStruct((), "float32")
            return x * x * io_callback(lambda: np.float32(generator.random()), like)

        function = {
            "closure": wrap(jax.jit(lambda x: counted(x, count)), "jax"),
            "argument": lambda x: wrap(jax.jit(counted), "jax")(x, count),
            "callback": wrap(jax.jit(drawn), "jax"),
        }[source]
        x = torch.ones(2, requires_grad=True)
        found = backward_pass([make(function, x)], [x], [torch.ones(2)])
        return [it.tolist() for it in found], float(count[...]), generator.random()

    expected = gradients(lambda function, x: x * x * function(x.detach()))
    found = gradients(lambda function, x: function(x))
    np.testing.assert_allclose(found[0], expected[0], 1e-6)
    assert found[1:] == expected[1:]
