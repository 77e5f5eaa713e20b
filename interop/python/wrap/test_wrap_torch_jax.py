"""wrap under torch's in-place checks and compiler, and under JAX's transformations."""

import collections

import numpy as np
import pytest
from support import assert_same, jax_x64, run_python

from dlbridge import _records, wrap

torch = pytest.importorskip("torch")
jax = pytest.importorskip("jax")
jnp = jax.numpy

X, W = np.random.default_rng(0).normal(size=(2, 3, 4))


@pytest.fixture(autouse=True)
def float64():
    with jax_x64(jax):
        yield


def leaf(values=X):
    return torch.tensor(values, requires_grad=True)


class TestFromTorch:
    @pytest.mark.parametrize("steps", [1, 1000, 1_000_000])
    def test_a_result_is_waited_for_however_long_it_takes(self, steps):
        count = jax.jit(lambda x: jax.lax.fori_loop(0, steps, lambda _, y: y + 1, x))
        function = wrap(count, "jax")
        for start in range(3):
            assert function(torch.full((64,), float(start))).tolist() == [start + steps] * 64

    def test_a_deleted_result_is_an_error(self):
        def deleted(x):
            (result := x + 1).delete()
            return result

        wrap(jnp.sin, "jax")(torch.ones(3))
        with pytest.raises(BufferError, match="at result: the JAX array was deleted"):
            wrap(deleted, "jax")(torch.ones(3))

    def test_gradcheck(self):
        function = wrap(lambda x, w: (jnp.tanh(x @ w.T), jnp.exp(w).T, x.argmax(0)), "jax")
        assert torch.autograd.gradcheck(function, (leaf(), leaf(W)), check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, (leaf(), leaf(W)), fast_mode=True)
        assert torch.autograd.gradcheck(wrap(lambda z: z * z.conj() * z, "jax"), leaf(X + 1j * W))

    @pytest.mark.parametrize("written", ["input", "result", "integers"])
    @pytest.mark.parametrize("copy", [None, False])
    def test_a_write_before_the_backward_pass_is_harmless_or_torchs_error(self, written, copy):
        x, positions = leaf(), torch.tensor([1, 0])
        given = x * 1
        y = wrap(lambda x, positions: jnp.exp(x[positions]), "jax", copy=copy)(given, positions)
        {"input": given, "result": y, "integers": positions}[written].mul_(2)
        if written == "result" and copy is None:
            y.sum().backward()
            np.testing.assert_allclose(x.grad[:2], 2 * np.exp(X[:2]))
        else:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                y.sum().backward()

    def test_a_result_is_no_hidden_alias_of_an_input(self):
        x = leaf()
        wrap(lambda x: x, "jax")(x).detach().zero_()
        assert_same(x.detach(), X)

    def test_a_write_under_hooks_for_saved_tensors_is_harmless(self):
        x = leaf()
        with torch.autograd.graph.save_on_cpu():
            y = wrap(jnp.exp, "jax")(x)
        y.mul_(2).sum().backward()
        np.testing.assert_allclose(x.grad, 2 * np.exp(X))

    def test_copy_false_shares_the_arguments_and_the_results(self):
        x, kept = torch.tensor(X), np.zeros(3)
        function = wrap(lambda x: (x.ctypes.data, kept), "numpy", copy=False)
        address, result = function(x)
        assert (address, result.data_ptr()) == (x.data_ptr(), kept.ctypes.data)

    def test_a_result_does_not_follow_the_functions_state(self):
        kept = np.zeros(3)
        result = wrap(lambda x: kept, "numpy")(torch.tensor(X))
        kept += 1
        assert not result.any()

    @pytest.mark.parametrize("function", [lambda x, w: x, lambda x, w: x + w, lambda x, w: x * w])
    def test_compiled_gradients_are_the_callers_to_write(self, function):
        inputs, seed = (leaf(), leaf(W)), torch.ones(3, 4, dtype=torch.float64)
        result = wrap(jax.jit(function), "jax")(*inputs)
        expected = torch.autograd.grad(function(*inputs), inputs, seed, materialize_grads=True)
        for _ in range(2):
            found = torch.autograd.grad(result, inputs, seed, retain_graph=True)
            for ours, theirs in zip(found, expected, strict=True):
                assert torch.equal(ours, theirs) and seed.all()
                ours.zero_()

    @pytest.mark.parametrize("disables_jit", [False, True])
    @pytest.mark.parametrize("how", ["plain", "step", "recorded", "batched"])
    def test_compiled_results_are_the_callers_to_write(self, how, disables_jit):
        kept = jnp.array(W)
        function = wrap(jax.jit(lambda x, w: (x, w, kept, y := jnp.exp(x), y * 1, y[...])), "jax")
        x = torch.tensor(X, requires_grad=how != "plain")
        call = {
            "batched": lambda: torch.func.vmap(lambda x: function(x, kept))(x[None]),
            "recorded": lambda: torch.func.vjp(lambda x: function(x, kept), x)[0],
        }.get(how, lambda: function(x, kept))
        with jax.disable_jit(disables_jit):
            results = call()
            for result, expected in zip(results, [X, W, W, *[np.exp(X)] * 3], strict=True):
                np.testing.assert_allclose(result.detach().reshape(3, 4), expected)
                # The same object that is returned twice stays one.
                if sum(it is result for it in results) == 1 and how != "batched":
                    result.detach().zero_()
            if how == "step":
                results[-1].sum().backward()
                np.testing.assert_allclose(x.grad, np.exp(X))
        assert np.array_equal(kept, W) and np.array_equal(x.detach(), X)

    @pytest.mark.parametrize("disables_jit", [False, True])
    @pytest.mark.parametrize("function", [jnp.add, jax.jit(jnp.add)])
    def test_gradients_accumulate_apart(self, function, disables_jit):
        x, w, add = leaf(), leaf(W), wrap(function, "jax")
        for _ in range(2):
            total = (add(x, w) * torch.tensor(W)).sum()
            with jax.disable_jit(disables_jit):
                total.backward()
        assert_same(x.grad, 2 * W)
        assert_same(w.grad, 2 * W)

    def test_an_array_that_a_results_class_adds_is_copied(self):
        kept = jnp.ones(2)

        class Result(collections.namedtuple("Result", "y")):
            def __init__(self, y):
                self.table = kept

        wrap(jax.jit(lambda x: Result(x * 2)), "jax")(torch.ones(2)).table.zero_()
        assert kept.tolist() == [1, 1]

    def test_a_backward_may_write_its_arguments_for_each_row_of_a_jacobian(self):
        sin = wrap(np.sin, "numpy", backward=lambda seed, x: seed * np.cos(x, out=x))
        np.testing.assert_allclose(torch.func.jacrev(sin)(leaf(X[0])).diag().detach(), np.cos(X[0]))

    def test_with_nothing_to_differentiate_nothing_is_traced(self):
        is_traced = wrap(lambda x, w: [isinstance(v, jax.core.Tracer) for v in (x, w)], "jax")
        assert is_traced(torch.tensor(X), torch.tensor(W)) == [False, False]
        assert is_traced(torch.tensor(X), leaf()) == [False, True]
        with torch.no_grad():
            assert is_traced(leaf(), leaf()) == [False, False]

    def test_the_graph_can_be_retained_and_is_otherwise_freed(self):
        x = leaf()
        total = wrap(lambda x: jnp.sin(x).sum(), "jax")(x)
        total.backward(retain_graph=True)
        total.backward()
        np.testing.assert_allclose(x.grad, 2 * np.cos(X))
        with pytest.raises(RuntimeError, match="a second time"):
            total.backward()

    def test_checkpointing_frees_the_residuals(self):
        from torch.utils.checkpoint import checkpoint

        sin, before = wrap(lambda x: jnp.sin(x), "jax"), len(_records._held)
        kept = [sin(leaf()), checkpoint(sin, leaf(), use_reentrant=False)]
        assert len(_records._held) == before + 1
        kept[0].sum().backward()
        assert len(_records._held) == before

    def test_the_derivatives_of_a_compiled_function_are_compiled(self):
        traces = []
        sin = wrap(jax.jit(lambda x: traces.append(1) or jnp.sin(x)), "jax")
        sin(leaf()).sum().backward()
        x, before = leaf(W), len(traces)
        with jax.no_tracing():
            sin(x).sum().backward()
        assert len(traces) == before
        np.testing.assert_allclose(x.grad, np.cos(W))

    def test_an_exported_graph_can_be_differentiated(self):
        sin, x = wrap(jnp.sin, "jax"), leaf()

        class Model(torch.nn.Module):
            def forward(self, x):
                return sin(x)

        exported = torch.export.export(Model(), (torch.tensor(W),), strict=False)
        exported.module()(x).sum().backward()
        np.testing.assert_allclose(x.grad, np.cos(X))
        with pytest.raises(RuntimeError, match="before it is traced"):
            torch.func.grad(lambda x: exported.module()(x).sum())(x)

    def test_a_transform_within_functionalize_is_refused(self):
        with pytest.raises(RuntimeError, match="transform it in its own framework"):
            torch.func.functionalize(torch.func.vmap(wrap(jnp.sin, "jax")))(torch.tensor(X))

    def test_a_function_without_known_shapes_breaks_the_graph(self):
        unique = wrap(np.unique, "numpy")
        compiled = torch.compile(lambda x: unique(x * 2) + 1, backend="aot_eager")
        assert compiled(torch.tensor([2, 1, 2])).tolist() == [3, 5]

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_checkpointing(self, reentrant):
        from torch.utils.checkpoint import checkpoint

        x, sin = leaf(), wrap(jnp.sin, "jax")
        checkpoint(sin, x, use_reentrant=reentrant).sum().backward()
        np.testing.assert_allclose(x.grad, np.cos(X))

    def test_compiled(self):
        sin, x = wrap(jnp.sin, "jax"), leaf()
        total = torch.compile(lambda x: (sin(x * 2) * 3).sum(), backend="aot_eager")(x)
        total.backward()
        assert total.item() == pytest.approx(3 * np.sin(2 * X).sum())
        np.testing.assert_allclose(x.grad, 6 * np.cos(2 * X))

    def test_labels_reach_jax_without_x64_and_doubles_do_not(self):
        take = wrap(lambda x, labels: x[labels], "jax")
        with jax_x64(jax, False):
            assert take(torch.arange(3.0), torch.tensor([2])).tolist() == [2]
            with pytest.raises(ValueError, match=r"at args\[1\]: 2147483648 does not fit"):
                take(torch.arange(3.0), torch.tensor([2**31]))
            with pytest.raises(BufferError, match=r"at args\[0\]: .*x64"):
                take(torch.tensor(X), 0)


def layer(ops):
    return lambda x, w: (ops.tanh(x * w).sum(-1), (x * w).argmax(-1))


def total(f):
    return lambda x, w: (f(x, w)[0] ** 2).sum()


TRANSFORMS = {
    "jit": jax.jit,
    "vmap": jax.vmap,
    "vmap of one": lambda f: jax.vmap(f, (0, None)),
    "jit of vmap of vmap": lambda f: jax.jit(jax.vmap(jax.vmap(f, (0, None)), (None, 0))),
    "grad": lambda f: jax.grad(total(f), (0, 1)),
    "jit of grad": lambda f: jax.jit(jax.value_and_grad(total(f), 1)),
    "grad of jit": lambda f: jax.grad(total(jax.jit(f))),
    "grad of vmap": lambda f: jax.grad(total(jax.vmap(f))),
    "jit of vmap of grad": lambda f: jax.jit(jax.vmap(jax.grad(total(f), (0, 1)))),
    "jacrev": lambda f: jax.jacrev(lambda x, w: f(x, w)[0]),
    "jit of jacrev": lambda f: jax.jit(jax.jacrev(lambda x, w: f(x, w)[0])),
    "grad of remat": lambda f: jax.grad(total(jax.checkpoint(f))),
    "grad of scan": lambda f: jax.grad(
        lambda x, w: jax.lax.scan(lambda c, row: (c * f(c, row)[0], None), x[0], w)[0].sum(), (0, 1)
    ),
}


class TestFromJax:
    @pytest.mark.parametrize("name", TRANSFORMS)
    @pytest.mark.parametrize("has_x64", [False, True])
    def test_transforms(self, name, has_x64):
        with jax_x64(jax, has_x64):
            found, expected = (
                jax.tree.leaves(TRANSFORMS[name](f)(jnp.array(X), jnp.array(W)))
                for f in (wrap(layer(torch), "torch"), layer(jnp))
            )
        for ours, theirs in zip(found, expected, strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            np.testing.assert_allclose(ours, theirs, rtol=1e-10 if has_x64 else 1e-3, atol=1e-6)

    @pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
    def test_check_grads(self, transform):
        from jax.test_util import check_grads

        function = transform(wrap(lambda x, w: (torch.tanh(x @ w.T), w.exp().T), "torch"))
        check_grads(lambda *v: function(*map(jnp.asarray, v)), (X, W), order=2)
        complex_function = transform(wrap(lambda z: z * z.conj() * z, "torch"))
        check_grads(lambda z: complex_function(jnp.asarray(z)), (X + 1j * W,), 2)

    @pytest.mark.parametrize("dtype", ["bfloat16", "float16", "bool", "uint8", "complex64"])
    @pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
    def test_dtypes_and_shapes_under_jit(self, dtype, shape):
        x = jnp.ones(shape, dtype)
        assert_same(jax.jit(wrap(lambda x: (x * x).t(), "torch"))(x), np.asarray(x).T)

    @pytest.mark.parametrize("inner", [lambda f: f, jax.jit, jax.checkpoint, jax.vmap])
    def test_calls_that_differentiate_different_arguments(self, inner):
        def gradients(product):
            product, x, w = inner(product), jnp.array(X), jnp.array(W)
            losses = [
                lambda w: product(x, product(w, x)).sum(),
                lambda w: product(w, x).sum() + product(w, w).sum() + product(x, w).sum(),
                lambda w: product(w, x).sum(),
            ]
            return [jax.jit(jax.grad(loss))(w) for loss in losses]

        found = gradients(wrap(lambda a, b: a * b * b, "torch"))
        np.testing.assert_allclose(found, gradients(lambda a, b: a * b * b))

    def test_a_modules_parameters_are_constants(self):
        module = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.LayerNorm(2)).double()
        x, wrapped = leaf(), wrap(module, "torch")
        (expected,) = torch.autograd.grad(module(x)[:, 0].sum(), x)
        for transform in jax.jit, lambda f: f:
            found = transform(jax.grad(lambda x: wrapped(x)[:, 0].sum()))(jnp.array(X))
            np.testing.assert_allclose(found, expected, atol=1e-12)
        assert all(each.grad is None for each in module.parameters())

    def test_dropout_has_one_mask_in_both_passes(self):
        dropout, x = wrap(torch.nn.Dropout(0.5), "torch"), jnp.ones(1000)

        @jax.jit
        def both(x):
            y, pullback = jax.vjp(dropout, x)
            return y, pullback(x)[0]

        (first, gradient), (second, _) = both(x), both(x)
        assert_same(gradient, np.asarray(first))
        assert 0 < (first == second).sum() < 1000

    def test_each_call_draws_for_itself(self):
        dropout, x = wrap(torch.nn.Dropout(0.5), "torch"), jnp.ones(1000)
        twice = jax.jit(lambda x: jnp.stack([dropout(x), dropout(x)]))(x)
        scanned = jax.lax.scan(lambda *_: (None, dropout(x * 1)), None, length=2)[1]
        for first, second in twice, scanned, jax.vmap(dropout)(jnp.stack([x, x])):
            assert (first != second).any()

    def test_a_function_that_draws_nothing_leaves_the_generator_alone(self):
        sin, before = wrap(torch.sin, "torch"), torch.get_rng_state()
        assert jax.jit(jax.grad(sin))(0.0) == jax.grad(sin)(0.0) == 1
        assert torch.equal(before, torch.get_rng_state())

    def test_other_randomness_is_an_error_and_no_wrong_gradient(self):
        noisy = wrap(lambda x: x * np.random.default_rng().normal(), "torch")
        with pytest.raises(Exception, match="has changed when the function was run again"):
            jax.jit(jax.grad(lambda x: noisy(x).sum()))(jnp.array(X)).block_until_ready()

    def test_returns(self):
        def function(x):
            return {"sorted": np.sort(x, axis=None), "count": (x > 0).sum()}

        def returns(x):
            count = jax.ShapeDtypeStruct((), "int64")
            return {"count": count, "sorted": jax.ShapeDtypeStruct((x.size,), x.dtype)}

        for given in returns, returns(X):
            result = jax.jit(wrap(function, "numpy", returns=given))(jnp.array(X))
            assert_same(result["sorted"], np.sort(X, axis=None))
            assert result["count"] == (X > 0).sum()

    @pytest.mark.parametrize(
        ("function", "inside", "returns", "message"),
        [
            (np.sin, "numpy", None, "numpy cannot tell; pass returns="),
            (lambda x: x[x > 0], "torch", None, "failed without data"),
            (np.sum, "numpy", X, r"result is float64 of shape \(\), not float64 of shape \(3, 4\)"),
            (np.sin, "numpy", np.float32(X), "is float64 of shape"),
            (np.sin, "numpy", (X, X), "in the place of"),
        ],
    )
    def test_shapes_that_are_unknown_or_wrong(self, function, inside, returns, message):
        with pytest.raises(Exception, match=message):
            jax.jit(wrap(function, inside, returns=returns))(jnp.array(X)).block_until_ready()

    def test_vmap_makes_one_call_unless_that_cannot_work(self):
        runs, x = [], jnp.array(X)
        assert_same(jax.vmap(wrap(lambda x: runs.append(1) or x * 2, "torch"))(x), 2 * X)
        assert len(runs) == 1
        by_value = wrap(lambda x: x if x[0] > 0 else -x, "torch")
        assert_same(jax.vmap(by_value)(x), X * np.sign(X[:, :1]))

    def test_finding_shapes_leaves_a_module_as_it_was(self):
        class Cached(torch.nn.Module):
            last = None

            def forward(self, x):
                self.last = x * 2
                return self.last

        module = Cached()
        jax.eval_shape(wrap(module, "torch"), X)
        assert module.last is None

    def test_a_program_on_several_devices_makes_one_call(self):
        runs, mesh = [], jax.sharding.Mesh(jax.devices(), "columns")
        columns = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(None, "columns"))
        x = jax.device_put(np.float32(X), columns)
        function = wrap(lambda x: runs.append(1) or x.cumsum(1), "torch", returns=x)
        np.testing.assert_allclose(jax.jit(function)(x), X.cumsum(1), atol=1e-5)
        assert len(runs) == 1
        gradient = jax.jit(jax.grad(lambda x: function(x).sum()))(x)
        assert gradient.tolist() == [[4, 3, 2, 1]] * 3

    def test_a_module_may_change_its_mode(self):
        module, x = torch.nn.Dropout(0.5), jnp.ones(100)
        dropout = wrap(module, "torch")
        for is_training in False, True:
            module.train(is_training)
            y, pullback = jax.vjp(jax.jit(lambda x: dropout(x)), x)
            assert_same(pullback(x)[0], np.asarray(y))
            assert y.all() != is_training

    def test_the_function_may_keep_what_compiled_code_gave_it(self):
        seen, x = [], jnp.array(X)
        function = wrap(lambda x: seen.append(x) or x * 2, "torch", returns=X)
        jax.jit(lambda x: function(function(x + 1) + 1))(x).block_until_ready()
        assert_same(seen[0], X + 1)


def test_a_lazy_batch_norm_counts_its_first_batch_once():
    norm = torch.nn.LazyBatchNorm1d()
    # That version cannot initialise a lazy module under a dispatch mode, and so without data.
    f = wrap(norm, "torch", returns=(lambda x: x) if torch.__version__.startswith("2.3.") else None)
    jax.block_until_ready(jax.jit(f)(jax.numpy.ones((4, 3), "float32")))
    assert norm.num_batches_tracked == 1
    assert torch.equal(norm.running_mean, torch.full((3,), 0.1))


def test_plain_gradients_need_no_private_name_that_serves_transformations():
    program = """
        import importlib, jax, numpy as np, sys, torch, dlbridge
        from unittest import mock
        hidden = {
            torch._C: "_functorch _is_tracing _len_torch_dispatch_stack _DisableFuncTorch",
            jax._src: "core util",
        }
        kept = [(it, name, getattr(it, name)) for it in hidden for name in hidden[it].split()]
        absent = ["torch._functorch.pyfunctorch", "torch._subclasses.functional_tensor"]
        with mock.patch.dict(sys.modules, dict.fromkeys(absent)):
            for owner, name, _ in kept:
                delattr(owner, name)
            parts = "jax.caller", "jax.inside", "torch.caller", "torch.inside"
            names = [f"dlbridge.frameworks.{part}" for part in parts]
            loaded = {name: importlib.import_module(name) for name in names}
            for owner, name, value in kept:
                setattr(owner, name, value)
        sys.modules.update(loaded)

        x = torch.tensor([1.0, 2.0], requires_grad=True)
        dlbridge.wrap(lambda x: (x * x).sum(), "jax")(x).backward()
        in_torch = dlbridge.wrap(lambda x: (x * x).sum(), "torch")
        print(x.grad.tolist(), jax.grad(in_torch)(jax.numpy.float32([1, 2])).tolist())
    """
    assert run_python(program) == "[2.0, 4.0] [2.0, 4.0]"
