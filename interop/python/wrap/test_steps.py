"""A training step from torch keeps no record. It has to do just what a recorded call does."""

import contextlib
import gc
import os
import random
import sys
import weakref

import numpy as np
import pytest

import dlbridge
from dlbridge import _call, _function, _step, wrap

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
    is_warm = rng.random() < 0.7

    def function(x, w):
        y, more = wrapped(wrapped(x, pack(w))[0] if is_chained else x, pack(w))
        return y, more["second"]

    return function, is_warm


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
    function, is_warm = draw_function(rng, copy)

    def draw():
        return torch.tensor([rng.uniform(-1, 1) for _ in range(3)])

    x, constant = draw().requires_grad_(), draw().numpy()
    w = rng.choice([x, draw(), draw().requires_grad_(), constant])
    given, inputs = x * 1, [x, w] if w is not x and getattr(w, "requires_grad", False) else [x]
    seen = {}
    pack = rng.choice([torch.clone, torch.detach, lambda x: seen.setdefault(x.data_ptr(), x)])
    hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x)
    try:
        if is_warm:
            # The first call compiles, and later ones take another way.
            function(given, given if w is x else w)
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


# What a function returns, given its one array, and where its array's seed is among the seeds.
RESULTS = [
    (lambda y: y, lambda seeds: seeds),
    (lambda y: (y,), lambda seeds: seeds[0]),
    (lambda y: [y, y], lambda seeds: seeds[1]),
    (lambda y: {"y": y, "name": "text", "count": 3}, lambda seeds: seeds["y"]),
    (lambda y: (y, y.sum()), lambda seeds: seeds[0] + seeds[1]),
    (lambda y: (y, y > 0), lambda seeds: seeds[0]),
    (lambda y: (y, 0.5), lambda seeds: seeds[0] + seeds[1]),
    (lambda y: (y, [0.5]), lambda seeds: seeds[0] + seeds[1][0]),
    (lambda y: (y, np.ones(2, "f4")), lambda seeds: seeds[0]),
]
# What `backward` makes of a gradient.
GRADIENTS = [
    *[lambda it: it] * 6,
    lambda it: None,
    lambda it: it.astype("f8"),
    lambda it: it.astype(">f4"),
    lambda it: it.tolist(),
    lambda it: it[::-1],
    lambda it: it[:1],
    lambda it: np.broadcast_to(it[0], it.shape),
    lambda it: "text",
]


def outcome_of_forms(seed):
    """Like `outcome`, for a plain backward pass through functions of many forms."""
    rng = random.Random(seed)
    (as_result, find_seed), count = rng.choice(RESULTS), rng.randint(1, 3)
    changes = rng.choices(GRADIENTS, k=count)
    as_given = rng.choice([tuple, tuple, list, lambda it: it[0], lambda it: (*it, None)])
    extra = rng.choice([(), (), (2,), (0.5,), (None,), ([1.5],)])
    kwargs = rng.choice([{}, {}, {"scale": 3}, {"scale": -1.5}, {"scale": torch.tensor(2.0)}])

    def fn(*args, scale=1):
        return as_result(scale * sum((at + 1) * x * x for at, x in enumerate(args[:count])))

    def backward(seeds, *args, scale=1):
        slopes = [2 * (at + 1) * scale * x * find_seed(seeds) for at, x in enumerate(args[:count])]
        changed = [change(x) for change, x in zip(changes, slopes, strict=True)]
        return as_given([*changed, *[None] * len(extra)])

    copy = rng.choice([None, None, True, False])
    if rng.random() < 0.3:
        function = wrap(jax.jit(fn), "jax", copy=copy)
    else:
        function = wrap(fn, "numpy", backward=backward, copy=copy)
    dtype = rng.choice([torch.float32, torch.float32, torch.float64])
    pool = [torch.tensor([rng.uniform(-1, 1) for _ in range(4)], dtype=dtype) for _ in range(3)]
    pool = [x.requires_grad_(at == 0 or rng.random() < 0.5) for at, x in enumerate(pool)]
    args, seen = [pool[0], *rng.choices(pool, k=count - 1)], []
    for _ in range(2):
        try:
            results, form = torch.utils._pytree.tree_flatten(function(*args, *extra, **kwargs))
            live = [y for y in results if getattr(y, "requires_grad", False)]
            sum(y.sum() for y in rng.sample(live, rng.randint(1, len(live)))).backward()
        except (BufferError, TypeError, ValueError) as error:
            seen.append(f"{type(error)}: {error}")
            continue
        for it in *results, *(x.grad for x in pool):
            is_tensor = torch.is_tensor(it)
            seen += [str(it.dtype), it.requires_grad, it.tolist()] if is_tensor else [it]
        seen.append(str(form))
    return seen


@pytest.mark.parametrize("observe", [outcome, outcome_of_forms])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_step_is_like_a_recorded_call(seed, observe, monkeypatch):
    native = observe(seed)
    monkeypatch.setattr(_function.Function, "plain", None)
    general = observe(seed)
    monkeypatch.setattr(_step.Step, "of", lambda *_: None)
    expected = observe(seed)
    for found in native, general:
        assert type(found) is type(expected), (found, expected)
        for ours, theirs in zip(found, expected, strict=True):
            assert ours == theirs or (type(ours) is list and np.allclose(ours, theirs, atol=1e-6))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_usual_step_makes_no_call_object(is_compiled, monkeypatch):
    if torch.__version__ < "2.7" and "torch._dynamo" in sys.modules:
        pytest.skip("this torch cannot tell that it is not compiling")

    def backward(seed, x, rest):
        return seed * rest["w"], {"w": seed * x}

    def fn(x, rest):
        return x * rest["w"]

    f = wrap(jax.jit(fn), "jax") if is_compiled else wrap(fn, "numpy", backward=backward)
    x, w = torch.ones(2, requires_grad=True), torch.full((2,), 3.0, requires_grad=True)
    f(x, {"w": w})
    monkeypatch.delattr(_call.Call, "__init__")
    gradients = torch.autograd.grad(f(x, {"w": w}).sum(), (x, w))
    assert [it.tolist() for it in gradients] == [[3, 3], [1, 1]]


def test_a_function_that_keeps_its_own_result_is_collected():
    class Layer:
        def __call__(self, x):
            return 2 * x

    layer = Layer()
    f = wrap(layer, "numpy", backward=lambda seed, x: 2 * seed)
    layer.last, alive = f(torch.ones(2, requires_grad=True)), weakref.ref(layer)
    del layer, f
    gc.collect()
    assert alive() is None


def test_the_residuals_go_with_what_torch_has_saved(monkeypatch):
    from torch.utils.checkpoint import checkpoint

    sin, x = wrap(jax.jit(jax.numpy.sin), "jax"), torch.ones(3, requires_grad=True)
    pullbacks, inside = [], sin._function.inside

    def compile_noting(evaluate, compile=inside.compile):
        def noting(*arguments, compiled=compile(evaluate)):  # noqa: B008
            results, pullback, form = compiled(*arguments)
            pullbacks.append(weakref.ref(pullback))
            return results, pullback, form

        return noting

    monkeypatch.setattr(inside, "compile", compile_noting)
    kept = [sin(x), checkpoint(sin, x, use_reentrant=False)]
    if not dlbridge._native._is_idle("torch"):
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
