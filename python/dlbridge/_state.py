"""What a function changes when it runs: random generators, modules' buffers and caches.

A derivative that runs the function again starts from the state that the first run had, and then
puts back the present one. So a step changes the state once, and both runs draw the same numbers.
"""

import functools
import itertools
import pickle
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ._caching import cached
from ._containers import PLAIN_TYPES

# The search for state goes this many references deep, and looks at this many items of each.
_DEPTH, _WIDTH = 8, 64


class Cell:
    """One piece of state. `owner` is what has it."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def read(self) -> Any:
        raise NotImplementedError

    def write(self, value: Any) -> None:
        raise NotImplementedError

    def holds(self, value: Any) -> bool:
        return bool(self.read() == value)

    def size_of(self, value: Any) -> int:
        return int(getattr(value, "nbytes", 4096))


class Entries(Cell):
    """Which objects a dict or a list holds."""

    def read(self) -> Any:
        return self.owner.copy()

    def write(self, value: Any) -> None:
        if isinstance(self.owner, list):
            self.owner[:] = value
        else:
            # Another thread never finds it empty.
            self.owner.update(value)
            for key in self.owner.keys() - value.keys():
                del self.owner[key]

    def holds(self, value: Any) -> bool:
        now = self.owner
        if len(now) != len(value) or (isinstance(now, dict) and now.keys() != value.keys()):
            return False
        keys = value if isinstance(now, dict) else range(len(now))
        return all(now[key] is value[key] for key in keys)


class HostGenerator(Cell):
    """One that no framework's vmap knows of."""


class _PythonGenerator(HostGenerator):
    def read(self) -> Any:
        return self.owner.getstate()

    def write(self, value: Any) -> None:
        self.owner.setstate(value)


class _NumPyGenerator(HostGenerator):
    """The `numpy.random` module, a `RandomState` or a `Generator`."""

    def read(self) -> Any:
        if hasattr(self.owner, "get_state"):
            return self.owner.get_state(legacy=False)
        return self.owner.bit_generator.state

    def write(self, value: Any) -> None:
        if hasattr(self.owner, "set_state"):
            self.owner.set_state(value)
        else:
            self.owner.bit_generator.state = value

    def holds(self, value: Any) -> bool:
        # The state has arrays in it.
        return pickle.dumps(self.read()) == pickle.dumps(value)


def _generator_in(thing: Any) -> Cell | None:
    name = thing.__name__ if isinstance(thing, ModuleType) else type(thing).__module__
    if name == "random" and hasattr(thing, "setstate") and type(thing).__name__ != "SystemRandom":
        return _PythonGenerator(thing)
    is_generator = hasattr(thing, "get_state") or type(thing).__name__ == "Generator"
    return _NumPyGenerator(thing) if name.startswith("numpy.random") and is_generator else None


@cached
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*inner)


@cached
def _library_folders() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def _referents(thing: Any, names: frozenset[str]) -> tuple[Iterable[Any], frozenset[str]]:
    """What code that has `thing` could reach next, and the names that this code uses."""
    if isinstance(thing, FunctionType):
        found = [*(thing.__defaults__ or ()), *vars(thing).values()]
        for cell in thing.__closure__ or ():
            found += [cell.cell_contents] if cell != type(cell)() else []
        if thing.__code__.co_filename.startswith(_library_folders()):
            return found, frozenset()
        names, scope = _names_in(thing.__code__), thing.__globals__
        return found + [scope[name] for name in names if name in scope], names
    if isinstance(thing, MethodType):
        return (thing.__self__, thing.__func__), names
    if isinstance(thing, BuiltinMethodType):
        return (thing.__self__,), names
    if isinstance(thing, functools.partial):
        return (thing.func, *thing.args, *thing.keywords.values()), names
    if isinstance(thing, ModuleType | type):
        members = vars(thing)
        return [members[name] for name in names if name in members], names
    if isinstance(thing, dict | list | tuple):
        return itertools.islice(thing.values() if isinstance(thing, dict) else thing, _WIDTH), names
    attributes = getattr(thing, "__dict__", None)
    values = attributes.values() if isinstance(attributes, dict) else ()
    return [*itertools.islice(values, _WIDTH), vars(type(thing)).get("__call__")], names


class _Stash(Entries):
    """A container that counts as changed only if it has got an array without data."""

    def __init__(self, owner: Any, is_stand_in: Callable[[Any], bool]) -> None:
        self.owner, self.is_stand_in = owner, is_stand_in

    def holds(self, value: Any) -> bool:
        return super().holds(value) or not _has_any(self.owner, self.is_stand_in, _DEPTH)


def _has_any(thing: Any, is_it: Callable[[Any], bool], depth: int) -> bool:
    if not depth or not isinstance(thing, dict | list | tuple):
        return is_it(thing)
    items = list(thing.values() if isinstance(thing, dict) else thing)
    return any(_has_any(item, is_it, depth - 1) for item in items[-_WIDTH:])


def find_cells(
    roots: Iterable[Any],
    state_of: Callable[[Any], Iterable[Any] | None],
    is_stand_in: Callable[[Any], bool] | None,
) -> Iterator[Cell]:
    """The state that functions and objects lead to. `state_of` knows a framework's own objects.
    Before a run without data, `is_stand_in` tells the arrays that must not be left anywhere."""
    level: list[tuple[Any, frozenset[str]]] = [(root, frozenset()) for root in roots]
    seen: dict[Any, Any] = {}
    for _ in range(_DEPTH):
        following: list[tuple[Any, frozenset[str]]] = []
        for thing, names in level:
            key = (id(thing), names) if isinstance(thing, ModuleType) else id(thing)
            if type(thing) in PLAIN_TYPES or key in seen:
                continue
            seen[key] = thing
            if is_stand_in and isinstance(thing, dict | list):
                yield _Stash(thing, is_stand_in)
            if (found := state_of(thing)) is None:
                if generator := _generator_in(thing):
                    yield generator
                    continue
                found, names = _referents(thing, names)
            for each in found:
                if isinstance(each, Cell):
                    yield each
                else:
                    following.append((each, names))
        level = following


Changes = list[tuple[Cell, Any]]


class Journal:
    """The values that cells had when it was made, or when they were noted."""

    def __init__(self, cells: Iterable[Cell] = ()) -> None:
        self._before: dict[int, tuple[Cell, Any]] = {}
        self.note(cells)

    def note(self, cells: Iterable[Cell]) -> None:
        for cell in cells:
            if id(cell.owner) not in self._before:
                self._before[id(cell.owner)] = cell, cell.read()

    def from_now(self) -> "Journal":
        return Journal(cell for cell, _ in self._before.values())

    def changes(self) -> Changes:
        """Each cell that has changed, with its earlier value."""
        return [(cell, value) for cell, value in self._before.values() if not cell.holds(value)]

    def entries(self) -> Changes:
        """What every dict and list held, among them the modules' modes and settings."""
        return [pair for pair in self._before.values() if isinstance(pair[0], Entries)]

    def has_drawn_on_host(self) -> bool:
        pairs = self._before.values()
        return any(isinstance(cell, HostGenerator) and not cell.holds(old) for cell, old in pairs)

    def __bool__(self) -> bool:
        return bool(self._before)

    def undo(self) -> None:
        restore(self.changes())


def restore(changes: Changes) -> None:
    for cell, value in changes:
        cell.write(value)
