import os

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "2"

from extensions import probes


@pytest.fixture(params=["rust", "c", "nanobind", "pybind11"])
def kernel(request):
    """The same small functions, in each way of writing an extension."""
    return probes(request.param)
