"""Values that show a wrong stride, a missing wait or stale memory."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

SHAPE = ROWS, COLUMNS = 24, 80
NBYTES = ROWS * COLUMNS * 4

_generator = np.random.default_rng(0)


def fresh_values() -> NDArray[np.float32]:
    """Distinct even as float16, never zero, and in an order that no earlier call gave."""
    return (_generator.permutation(ROWS * COLUMNS) + 1).astype(np.float32).reshape(SHAPE)


def zeros_except(key: tuple[slice, ...], values: ArrayLike) -> NDArray[np.float32]:
    expected = np.zeros(SHAPE, np.float32)
    expected[key] = values
    return expected
