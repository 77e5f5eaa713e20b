"""For type checkers: each framework's array class, or Any if it is not installed.

mypy takes a name's first binding, and pyright its last. For mypy, a failed import is Any. For
pyright it is an unknown type, which strict mode would report at every use of `convert`. So the name
is bound to Any, and then by a star import, which binds nothing if the framework is missing.
"""

# ruff: noqa: F403, F811, I001, UP007
# mypy: ignore-errors

from typing import TYPE_CHECKING, Any, TypeAlias

__all__: list[str] = []

if TYPE_CHECKING:
    from jax import Array
    from typing import Any as Array
    from jax import *

    from numpy.typing import NDArray
    from typing import Union as NDArray  # NDArray[Any] is then Any.
    from numpy.typing import *

    from torch import Tensor
    from typing import Any as Tensor
    from torch import *

    _JaxArray: TypeAlias = Array
    _NumPyArray: TypeAlias = NDArray[Any]
    _TorchTensor: TypeAlias = Tensor
else:
    # stubtest looks for a name whose import has failed.
    Array = NDArray = Tensor = Any
