"""An error about an unknown name ends with the name that may have been meant."""

import re

import pytest
from support import run_python

import dlbridge


def suggestion(error, call, *args, **kwargs):
    with pytest.raises(error) as raised:
        call(*args, **kwargs)
    found = re.search(r'\. Did you mean "(.*)"\?$', str(raised.value))
    return found and found[1]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("pytorch", "torch"),
        ("PyTorch", "torch"),
        ("Torch", "torch"),
        ("tourch", "torch"),
        ("JAX", "jax"),
        ("np", "numpy"),
        ("nmupy", "numpy"),
        ("numpy ", "numpy"),
        ("tf", "tensorflow"),
        ("tensrflwo", "tensorflow"),
        ("tvm-ffi", "tvm_ffi"),
        ("onnx", "onnxruntime"),
        ("", None),
        ("max", None),
        ("pandas", None),
        ("torchvision", None),
        ("İ" * 32, None),
        pytest.param("torch" * 200_000, None, id="long"),
    ],
)
def test_target(typed, meant):
    assert suggestion(ValueError, dlbridge.convert, [1], typed) == meant


@pytest.mark.parametrize("function", [dlbridge.explain, dlbridge.convert_tree, dlbridge.wrap])
def test_every_function_that_takes_a_target(function):
    assert suggestion(ValueError, function, len, "pytorch") == "torch"


def test_a_registered_target():
    program = """
        import dlbridge
        dlbridge.register("MyEngine", memoryview)
        try:
            dlbridge.convert([1], "myengin")
        except ValueError as error:
            print(error)
    """
    assert run_python(program).endswith('Did you mean "MyEngine"?')
