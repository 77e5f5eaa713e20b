"""Moves tensors between frameworks: shared when that is safe, copied once when it is not."""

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
    from_dlpack,
    frombytes,
    get_num_threads,
    register,
    release_cached_memory,
    set_num_threads,
    zeros,
)

# Pickle looks for these here when an exception crosses to another process.
from ._native import _AxisError as _AxisError
from ._native import _NotAProducerError as _NotAProducerError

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
    "empty",
    "explain",
    "from_dlpack",
    "frombytes",
    "get_num_threads",
    "register",
    "release_cached_memory",
    "set_num_threads",
    "zeros",
]
