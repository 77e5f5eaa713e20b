"""The manual's kernel in each language, from each framework that is installed."""

import importlib
import os
import runpy
import sys

import numpy as np
import pytest
from extensions import EXAMPLES, example, run
from frameworks import is_installed
from support import releases_the_gil

import dlbridge

VALUES = np.linspace(-3, 4, 24, dtype=np.float32).reshape(4, 6)
TOLERANCES = {"float32": 1e-6, "float16": 1e-3, "bfloat16": 1e-2}
FRAMEWORKS = ["numpy", *(["mxnet"] if is_installed("mxnet") else ["torch", "jax"])]

every_framework = pytest.mark.parametrize("framework", FRAMEWORKS)
every_dtype = pytest.mark.parametrize("dtype", TOLERANCES)


@pytest.fixture(params=["rust", "c", "nanobind"])
def softmax(request):
    return example(request.param).softmax


def make(values, framework, dtype="float32"):
    if (framework, dtype) == ("numpy", "bfloat16"):
        pytest.importorskip("ml_dtypes")
    return dlbridge.convert(values, framework, dtype=dtype, copy=True)


def assert_softmax(result, x, tolerance=1e-6):
    x, result = (dlbridge.convert(side, "numpy", dtype="float64") for side in (x, result))
    expected = np.exp(x) / np.exp(x).sum(axis=-1 if x.ndim else None, keepdims=True)
    assert result.shape == x.shape
    np.testing.assert_allclose(result, expected, rtol=tolerance)


@every_framework
@every_dtype
def test_the_result_is_what_the_argument_was(softmax, framework, dtype):
    x = make(VALUES, framework, dtype)
    result = softmax(x)
    assert (type(result), dlbridge.asarray(result).dtype) == (type(x), dtype)
    assert_softmax(result, x, TOLERANCES[dtype])


@every_framework
@every_dtype
def test_out_is_written_and_returned(softmax, framework, dtype):
    x, out = make(VALUES, framework, dtype), make(VALUES * 0, framework, dtype)
    if framework == "jax":
        with pytest.raises(BufferError, match=r"^argument 'out'|immutable"):
            softmax(x, out=out)
        assert not out.any()
    else:
        assert softmax(x, out=out) is out
        assert_softmax(out, x, TOLERANCES[dtype])


@pytest.mark.parametrize(
    "x",
    [
        VALUES.T,
        VALUES[::-1, ::2],
        VALUES.astype(">f4"),
        np.broadcast_to(VALUES[0], (2, 3, 6)),
        np.frombuffer(b"\0" + VALUES.tobytes(), np.float32, offset=1),
        np.array(2, np.float32),
        np.zeros((0, 3), np.float32),
        np.zeros((3, 0), np.float32),
    ],
    ids=["transposed", "stepped", "swapped", "broadcast", "misaligned", "0-d", "no rows", "hollow"],
)
def test_any_layout_in_and_out(softmax, x):
    assert_softmax(softmax(x), x)
    out = np.zeros((*x.shape[::-1], 2), np.float32).T[1, ...]
    assert_softmax(softmax(x, out), x)


def test_frameworks_can_be_mixed_and_other_inputs_get_a_tensor(softmax):
    out = make(VALUES, FRAMEWORKS[1])
    assert softmax(VALUES, out) is out
    assert_softmax(out, VALUES)
    for x in memoryview(VALUES), dlbridge.asarray(VALUES):
        assert type(softmax(x)) is dlbridge.Tensor


def test_each_kind_of_mxnet_array_comes_back_as_itself(softmax):
    mxnet = pytest.importorskip("mxnet")
    assert type(softmax(mxnet.np.array(VALUES))) is mxnet.np.ndarray
    mxnet.npx.set_np()
    try:
        assert type(softmax(mxnet.np.array(VALUES).as_nd_ndarray())) is mxnet.nd.NDArray
    finally:
        mxnet.npx.reset_np()


def test_bad_arguments_say_what_is_wrong_and_write_nothing(softmax):
    out = np.zeros((4, 5), np.float32)
    with pytest.raises(ValueError, match="must have dtype float32, float16 or bfloat16"):
        softmax(VALUES.astype(np.int32))
    with pytest.raises(ValueError, match=r"must have shape \[4, 6\]"):
        softmax(VALUES, out)
    with pytest.raises(BufferError, match="overlaps"):
        softmax(out, out)
    with pytest.raises(TypeError):
        softmax(object())
    assert not out.any()


def test_the_gil_is_released(softmax):
    x = np.zeros((64, 64), np.float32)
    assert releases_the_gil(lambda: softmax(x))


def test_the_manual_shows_these_kernels():
    manual = (EXAMPLES / "../../docs/kernels.md").read_text()
    for path in "rust/src/lib.rs", "c/softmax.c", "c/setup.py", "nanobind/softmax.cpp":
        assert (EXAMPLES / path).read_text() in manual


@pytest.mark.skipif("jax" not in FRAMEWORKS, reason="needs torch and JAX")
class TestWithTorch:
    def test_the_demo_shows_each_type(self, capsys):
        runpy.run_path(str(EXAMPLES / "one_kernel.py"), run_name="__main__")
        results = [line.split("gives ")[1] for line in capsys.readouterr().out.splitlines()]
        assert [result.split("(")[0] for result in results] == ["tensor", "array", "Array"]

    def test_the_manuals_custom_op_compiles_and_trains(self, tmp_path):
        manual = (EXAMPLES / "../../docs/kernels.md").read_text()
        program = manual.split("```python\nimport softmax_rust")[1].split("```")[0]
        (tmp_path / "custom_op.py").write_text(f"import softmax_rust{program}")
        cache = str(tmp_path / "cache")
        run(sys.executable, tmp_path / "custom_op.py", TORCHINDUCTOR_CACHE_DIR=cache)
        assert os.listdir(cache)

    def test_an_autograd_function_can_call_it(self, softmax):
        torch = importlib.import_module("torch")

        class Softmax(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                y = softmax(x)
                context.save_for_backward(y)
                return y

            @staticmethod
            def backward(context, gradient):
                (y,) = context.saved_tensors
                return y * (gradient - (gradient * y).sum(-1, keepdim=True))

        x = torch.tensor(VALUES, requires_grad=True)
        ours, theirs = (
            torch.autograd.grad(f(x)[:, 0].sum(), x)[0]
            for f in (Softmax.apply, torch.nn.Softmax(-1))
        )
        torch.testing.assert_close(ours, theirs)
        with pytest.raises(BufferError, match="requires grad"):
            softmax(x)
