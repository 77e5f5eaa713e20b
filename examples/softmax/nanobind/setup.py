from pathlib import Path

import nanobind
from setuptools import Extension, setup

import dlbridge

root = Path(nanobind.__file__).parent
extension = Extension(
    "softmax_nanobind",
    ["softmax.cpp", str(root / "src/nb_combined.cpp")],
    include_dirs=[dlbridge.get_include(), root / "include", root / "ext/robin_map/include"],
    extra_compile_args=["-std=c++17", "-fvisibility=hidden", "-fno-strict-aliasing"],
)
setup(ext_modules=[extension])
