"""A call that nothing records takes no Python. It has to do just what the general way does."""

import importlib
import random
import sys

import numpy as np
import pytest
from frameworks import is_installed

import dlbridge

NAMES = ["dlbridge", *filter(is_installed, ["numpy", "torch", "jax"])]


def random_call(rng):
    """Makes a function, its arguments and all the arrays that it keeps, alike each time."""
    caller, inside = rng.choice(NAMES), rng.choice(NAMES)
    kept = dlbridge.convert(np.arange(4, dtype="f4"), inside, copy=True)

    def array(name):
        values = np.arange(8).astype(rng.choice(["f4", "i4", "i8", "bool"]))
        x = dlbridge.convert(values, name, copy=True, narrow=True)
        return x[::2] if rng.random() < 0.3 else x

    leaves = [array(caller), *(array(rng.choice([caller, inside, "numpy"])) for _ in range(2))]
    nest = rng.choice([lambda x: x, lambda x: [x, 1], lambda x: {"a": (x, x), "b": None}])
    args = [leaves[0], *(nest(x) for x in leaves[1:] if rng.random() < 0.5)]
    kwargs = rng.choice([{}, {"scale": 2.5}, {"more": nest(leaves[2])}])
    writes = inside != "jax" and rng.random() < 0.4
    answers = [
        lambda x, rest: x,
        lambda x, rest: x[1:],
        lambda x, rest: kept,
        lambda x, rest: dlbridge.convert(x, inside, copy=True),
        lambda x, rest: np.float32(2),
        lambda x, rest: rest,
        lambda x, rest: "text",
    ]
    chosen = rng.sample(answers, rng.randint(1, 2))

    def fn(x, *args, **kwargs):
        if writes and not dlbridge.asarray(x).readonly:
            x[0] = 1
        results = [answer(x, (args, kwargs)) for answer in chosen]
        return results[0] if len(results) == 1 else {"both": results, "again": results[0]}

    copy = rng.choice([None, None, True, False])
    return dlbridge.wrap(fn, inside, copy=copy), args, kwargs, [*leaves, kept]


def arrays_in(tree):
    if isinstance(tree, dict | list | tuple):
        return [x for it in (tree.values() if type(tree) is dict else tree) for x in arrays_in(it)]
    return [tree] if hasattr(tree, "shape") else []


def described(tree):
    if isinstance(tree, dict):
        return {key: described(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(map(described, tree))
    return (type(tree), str(tree.dtype), tree.tolist()) if hasattr(tree, "shape") else tree


def observe(seed, is_general):
    """The result, the arguments afterwards, and which of all the arrays share memory."""
    f, args, kwargs, known = random_call(random.Random(seed))
    if is_general:
        f._function.plain = None
    result = f(*args, **kwargs)
    views = [dlbridge.convert(x, "numpy") for x in [*arrays_in(result), *known]]
    shared = [[np.shares_memory(a, b) for a in views] for b in views]
    return described(result), described(known), shared


@pytest.mark.parametrize("seed", range(300))
def test_it_agrees_with_the_general_way(seed):
    assert observe(seed, False) == observe(seed, True)


@pytest.mark.parametrize("caller", [name for name in NAMES if name != "numpy"])
def test_the_general_way_is_not_taken(caller, monkeypatch):
    if "torch._dynamo" in sys.modules and importlib.import_module("torch").__version__ < "2.7":
        pytest.skip("this torch cannot tell that it is not compiling")
    f, x = dlbridge.wrap(np.cumsum, "numpy"), dlbridge.convert(np.ones(2, "f4"), caller)
    monkeypatch.delattr(dlbridge._wrap, "call_wrapped")
    assert f(x, axis=0).tolist() == [1, 2]


def test_a_transform_of_torchs_takes_the_general_way():
    torch = pytest.importorskip("torch")
    function, constant, outcomes = dlbridge.wrap(np.sin, "numpy")._function, torch.ones(2), []

    def note(x):
        result = dlbridge._native._call_plainly(function, function.plain, (constant,), {})
        outcomes.append(result is function.plain)
        return x.sum()

    for transform in torch.func.vmap, torch.func.grad, lambda f: f:
        transform(note)(torch.ones(3))
    assert outcomes == [True, True, False]


@pytest.mark.parametrize("size", [0, 3, 1 << 17])
@pytest.mark.parametrize("is_differentiated", [False, True])
def test_a_compiled_function_gets_what_jax_would_give_it(size, is_differentiated):
    jax, torch = pytest.importorskip("jax"), pytest.importorskip("torch")
    f = dlbridge.wrap(jax.jit(lambda x, labels: x.at[:1].mul(2) * labels), "jax")
    for is_disabled in False, True:
        x, labels = torch.ones(size, requires_grad=is_differentiated), torch.arange(size) + 1
        expected = labels + (labels == 1)
        with jax.disable_jit(is_disabled):
            y = f(x, labels)
            assert torch.equal(y, expected.float())
            if is_differentiated:
                assert torch.equal(torch.autograd.grad(y.sum(), x)[0], expected.float())
    with pytest.raises(BufferError, match="silently narrow float64"):
        f(x.double(), labels)
    with pytest.raises(ValueError, match="does not fit in int32"):
        f(x, torch.tensor(1 << 40))


def test_a_compiled_function_keeps_no_view_of_its_callers_memory():
    jax = pytest.importorskip("jax")
    x = np.asarray(dlbridge.zeros(16))
    y = dlbridge.wrap(jax.jit(lambda x: x), "jax")(x)
    x[:] = 1
    assert not y.any()
