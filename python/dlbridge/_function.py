"""What `wrap` was given, and what has been learnt of it."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable
from types import ModuleType
from typing import Any, NamedTuple

from ._arrays import Arrays, is_array
from ._containers import split
from ._inside import Evaluator, Inside
from ._native import framework_of
from ._operator import Backward, Forward
from ._state import Cell, HostGenerator, Journal, find_cells
from .frameworks import built_in


class Plain(NamedTuple):
    """What the native module needs for a call that nothing records."""

    fn: Callable[..., Any]
    target: str | ModuleType
    copy: bool | None
    may_write: bool
    has_new_results: bool
    is_compiled: bool
    is_array: Callable[[Any], bool]
    is_result: Callable[[Any], bool]
    split: Callable[[Any], Any]
    detached: Callable[[Any], Any] | None
    apart: Callable[[Arrays, Arrays], Arrays]
    # For a step: either of these, and whether the second is an operator.
    compiled: dict[Hashable, Evaluator] | None
    backward: Callable[..., Any] | None
    is_backward_native: bool


def _is_result(inside: Inside, x: Any) -> bool:
    # NumPy's reductions give scalars where all others give arrays.
    if framework_of(x) == "numpy":
        return x.dtype.kind not in "SUTOMm"
    return is_array(x) and not inside.is_opaque(x)


def _apart(results: Arrays, operands: Arrays) -> Arrays:
    return built_in(framework_of(operands[0])).apart(results, operands)


class Function:
    def __init__(
        self,
        fn: Callable[..., Any],
        target: str | ModuleType,
        returns: Any,
        backward: Callable[..., Any] | None,
        copy: bool | None,
    ) -> None:
        self.fn, self.target, self.returns = fn, target, returns
        self.backward, self.copy = backward, copy
        self.name = target if isinstance(target, str) else target.__name__.partition(".")[0]
        # The modules that it has been seen to run, by id.
        self.modules: weakref.WeakValueDictionary[int, Any] | None = None
        self.compiled: dict[Hashable, Evaluator] = {}

    @functools.cached_property
    def inside(self) -> Inside:
        return built_in(self.name).inside()(self.name, self.target)

    @functools.cached_property
    def plain(self) -> Plain | None:
        """None if the framework's arguments need more than a conversion."""
        inside, is_native = self.inside, type(self.fn) is Forward
        if type(inside).usable is not Inside.usable:
            return None
        may_write = not (inside.is_immutable or is_native)
        detached = None if type(inside).detached is Inside.detached else inside.detached
        helpers = is_array, functools.partial(_is_result, inside), split, detached, _apart
        are_new = is_native or self.is_compiled
        facts = self.fn, self.target, self.copy, may_write, are_new, self.is_compiled
        compiled = self.compiled if self.is_compiled else None
        backward = self.backward if self.has_stateless_backward else None
        return Plain(*facts, *helpers, compiled, backward, type(backward) is Backward)

    @property
    def has_stateless_backward(self) -> bool:
        """No state is looked for in a framework that has no derivatives."""
        return self.backward is not None and not self.inside.order

    def is_result(self, x: Any) -> bool:
        return _is_result(self.inside, x)

    @functools.cached_property
    def is_compiled(self) -> bool:
        """And pure."""
        return not self.backward and self.inside.is_compiled(self.fn) and self.are_pure([self.fn])

    def are_pure(self, roots: Iterable[Any]) -> bool:
        """Whether they lead compiled code to no state, and to no other wrapped function."""
        nested: list[Function] = []
        cells = self._own_cells(roots, nested, None)
        # It draws from those only while it is traced.
        return not nested and all(isinstance(cell, HostGenerator) for cell in cells)

    def cells(
        self, arguments: Iterable[Any], is_stand_in: Callable[[Any], bool] | None = None
    ) -> list[Cell]:
        """The state that a call could change, also through the wrapped functions that it calls.
        `is_stand_in` is as for `find_cells`."""
        if not self.inside.order:
            return []
        nested: list[Function] = []
        roots = arguments if self.is_compiled else [self.fn, *arguments]
        cells = self._own_cells(roots, nested, is_stand_in)
        for function in nested:
            cells += function._own_cells([function.fn], nested, is_stand_in)
        return cells

    def _own_cells(
        self,
        roots: Iterable[Any],
        nested: list["Function"],
        is_stand_in: Callable[[Any], bool] | None,
    ) -> list[Cell]:
        """It adds the functions that it meets to `nested`."""

        def contents_of(thing: Any) -> Iterable[Any] | None:
            if type(thing) is not Function:
                return self.inside.state_of(thing)
            if thing not in nested:
                nested.append(thing)
            return ()

        roots = [*roots, *(self.modules or {}).values()]
        return [*self.inside.global_cells(), *find_cells(roots, contents_of, is_stand_in)]

    def watched(self, journal: Journal, work: Callable[[], Any], always: bool = False) -> Any:
        """Runs `work`, and the first time also notes the modules that no reference leads to."""
        if self.modules is not None and not always:
            return work()
        modules = self.modules = self.modules or weakref.WeakValueDictionary()

        def note(module: Any, cells: Iterable[Cell]) -> None:
            modules[id(module)] = module
            journal.note(cells)

        with self.inside.watching(self.fn, note):
            return work()
