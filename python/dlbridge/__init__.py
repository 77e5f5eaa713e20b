"""Moves tensors between frameworks: shared when that is safe, copied once when it is not."""

import os as _os

from ._native import (
    CopyRequiredError,
    CudaError,
    DType,
    Explanation,
    Tensor,
    __version__,
    allclose,
    array_equal,
    asarray,
    concat,
    convert,
    empty,
    explain,
    framework_of,
    from_dlpack,
    frombytes,
    get_num_threads,
    register,
    release_cached_memory,
    set_num_threads,
    stack,
    zeros,
)

# Pickle looks for these here when an exception crosses to another process.
from ._native import _AxisError as _AxisError
from ._native import _NotAProducerError as _NotAProducerError
from ._native import _NotInPlaceError as _NotInPlaceError
from ._tree import convert_tree
from ._wrap import wrap

__all__ = [
    "CopyRequiredError",
    "CudaError",
    "DType",
    "Explanation",
    "Tensor",
    "__version__",
    "allclose",
    "array_equal",
    "asarray",
    "concat",
    "convert",
    "convert_tree",
    "empty",
    "explain",
    "framework_of",
    "from_dlpack",
    "frombytes",
    "get_include",
    "get_num_threads",
    "register",
    "release_cached_memory",
    "set_num_threads",
    "stack",
    "wrap",
    "zeros",
]


def get_include() -> str:
    """The folder of the C and C++ headers, for building an extension that links nothing."""
    return _os.path.join(_os.path.dirname(__file__), "include")
