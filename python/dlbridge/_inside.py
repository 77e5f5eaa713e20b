"""What `wrap` asks of the framework that a function is written in."""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, TypeVar

from ._arrays import Arrays, Spec, is_inexact
from ._native import Tensor, _call_on, allclose, array_equal, asarray, convert, stack, zeros
from ._state import Cell

T = TypeVar("T")
Flat = Callable[[Arrays], Arrays]
# From the gradients of some results, by position, to one for each input. None stands for zeros. For
# complex numbers both are the conjugates of JAX's, as torch and TensorFlow have them.
Pullback = Callable[[dict[int, Any]], Arrays]
# From arrays in containers to results, perhaps their pullback, and what depends only on shapes.
Evaluator = Callable[..., tuple[Arrays, Pullback | None, Any]]

# How many elements of a result are compared when the function has run again.
_SAMPLE = 4096


def sample_step(size: int) -> int:
    """It is odd, so that it does not keep to one column of a matrix."""
    return size // _SAMPLE | 1


def tolerance_of(dtype: str) -> float:
    """Relative to the largest value: what another order of summing could explain."""
    return 1e-9 if dtype in ("float64", "complex128") else 1e-4 if "16" not in dtype else 3e-2


def floats_apart(f: Flat, *inputs: Any) -> tuple[dict[int, Any], dict[int, Any]]:
    """The results of `f` that have gradients, and the others, each by position."""
    results = dict(enumerate(f(list(inputs))))
    floats = {at: x for at, x in results.items() if is_inexact(x.dtype)}
    return floats, {at: x for at, x in results.items() if at not in floats}


class Inside:
    """A framework without gradients. Those that have them add to it."""

    # The highest order of the derivatives that it has.
    order: float = 0
    is_immutable = False
    # Whether its functions share generators and modules, so that threads have to take turns.
    has_state = False
    # Whether `vjp` gives the results, and a pullback that does not run the function again.
    has_residuals = True
    # Whether the arrays that `foresee` makes are on its device, so that all others have to be.
    has_placed_stand_ins = False
    # Whether a function can write its arguments under `vmap`.
    has_vmap_that_writes = False

    def __init__(self, name: str, target: str | ModuleType) -> None:
        self.name, self.target = name, target

    def vjp(self, f: Flat, inputs: Arrays, is_nested: bool) -> tuple[Arrays, Pullback]:
        """If it `is_nested`, the pullback's results are differentiated in their turn."""
        raise NotImplementedError

    def jvp(self, f: Flat, inputs: Arrays, tangents: Arrays) -> Arrays:
        """The tangents of the results of `f`, which are all floating. It may fail on any `f`."""
        raise NotImplementedError

    def vmap(self, f: Flat, inputs: Arrays, mapped: Sequence[bool], draws_apart: bool) -> Arrays:
        """Over the first axis of the inputs that are `mapped`. It may fail on any `f`."""
        raise NotImplementedError

    def foresee(self, f: Flat, specs: list[Spec], device: str) -> bool:
        """Runs `f` on arrays without data. Returns whether it surely has no effect."""
        raise NotImplementedError

    def running(self, is_differentiated: bool) -> contextlib.AbstractContextManager[Any]:
        """The modes in which arguments are made and the function runs."""
        return contextlib.nullcontext()

    def call_on(self, gpu: str, work: Callable[[], T]) -> T:
        """Calls `work` so that the framework's new GPU arrays are on this one."""
        result: T = _call_on(gpu, work)
        return result

    def is_compiled(self, fn: Callable[..., Any]) -> bool:
        """Whether `fn` is compiled and pure, so that its derivatives should be compiled too."""
        return False

    def compile(self, work: Evaluator) -> Evaluator:
        raise NotImplementedError

    def static_arguments(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> frozenset[int] | None:
        """The ids of those that the compiled `fn` does not trace, or None if that is unknown."""
        return None

    def packed(self, values: list[Any], static: frozenset[int]) -> Any:
        """Values that are no arrays, as they are now, as an argument of compiled code. That traces
        their numbers but for what is `static`. None if it cannot take them."""
        raise NotImplementedError

    def unpacked(self, packed: Any) -> list[Any]:
        raise NotImplementedError

    def global_cells(self) -> Iterable[Cell]:
        return ()

    def state_of(self, thing: Any) -> Iterable[Any] | None:
        """The cells of one of the framework's own objects, and what else it holds that may lead to
        some. None for any other object."""
        return None

    def is_stand_in(self, x: Any) -> bool:
        """Whether it is an array that `foresee` has made."""
        return False

    def wait_for(self, results: Arrays) -> None:
        """Until the calls that make them have had their effects."""

    def watching(
        self, fn: Callable[..., Any], note: Callable[[Any, Iterable[Cell]], None]
    ) -> contextlib.AbstractContextManager[Any]:
        """Calls `note` with each module that is about to run on this thread, and its state."""
        return contextlib.nullcontext()

    def is_opaque(self, x: Any) -> bool:
        """Whether one of its arrays is of a kind that no other framework has."""
        return False

    def usable(self, arrays: Arrays) -> Arrays:
        """Arguments as the framework's operators take them."""
        return arrays

    def detached(self, x: Any) -> Any:
        return x

    def copy(self, x: Any) -> Any:
        """What the function may write without changing `x`. Gradients flow through it."""
        return x if self.is_immutable else convert(x, like=x, copy=True)

    def zeros(self, spec: Spec, like: Any) -> Any:
        return self.usable([convert(zeros(spec.shape, spec.dtype), like=like)])[0]

    def element(self, x: Any, index: int) -> Any:
        return self.usable([convert(asarray(x)[index], like=x)])[0]

    def stack(self, parts: Arrays) -> Any:
        return convert(stack(parts), self.target)

    def total(self, x: Any) -> Any:
        """The sum over the first axis."""
        return convert(convert(x, "numpy").sum(0), like=x)

    def differs(self, result: Any, sample: Any) -> bool:
        """Whether the sample of an earlier result shows that this is another one."""
        values = asarray(self.detached(result)).flatten()
        found, expected = values[:: sample_step(values.size)], asarray(sample)
        return not array_equal(found, expected, equal_nan=True) and not _is_close(found, expected)


class Differentiable(Inside):
    """A framework that has derivatives of any order, which can follow only its own operators."""

    order = float("inf")
    # Its functions under NumPy's names.
    ops: Any

    def element(self, x: Any, index: int) -> Any:
        return x[index]

    def stack(self, parts: Arrays) -> Any:
        return self.ops.stack(parts)

    def total(self, x: Any) -> Any:
        return self.ops.sum(x, 0)


def _is_close(found: Tensor, expected: Tensor) -> bool:
    scale = max((size for size in map(abs, expected.tolist()) if math.isfinite(size)), default=0)
    limit = tolerance_of(str(expected.dtype)) * scale
    return allclose(found, expected, rtol=0, atol=limit, equal_nan=True)
