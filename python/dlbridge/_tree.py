"""Nested containers of tensors."""

import copy as _copy
import dataclasses
from collections import UserDict, UserList
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

from ._native import _Converter, _is_tensor

PLAIN_TYPES = frozenset([bool, int, float, complex, str, bytes, type(None)])
# Our own exceptions keep their message without its operation here.
_CAUSE = "_dlbridge_cause"


class _Field(str):
    """A key that is an attribute's name."""


def _children(node: Any) -> list[tuple[Any, Any]] | None:
    """The keys and values of a container, or None for a leaf."""
    if isinstance(node, Mapping):
        return list(node.items())
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return list(zip(map(_Field, node._fields), node, strict=True))
    if isinstance(node, list | tuple | UserList):
        return list(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = (field.name for field in dataclasses.fields(node))
        return [(_Field(name), getattr(node, name)) for name in names if hasattr(node, name)]
    return None


def _rebuilt(node: Any, keys: Iterable[Any], values: list[Any]) -> Any:
    """A container like `node` with other values. A copy keeps what else it holds, such as the
    metadata of torch's state dicts, and does not run a dataclass's initialiser again."""
    kind = type(node)
    if kind is list:
        return values
    if kind is dict:
        return dict(zip(keys, values, strict=True))
    if isinstance(node, tuple):
        return kind._make(values) if hasattr(kind, "_make") else kind(values)
    items = zip(keys, values, strict=True)
    if not isinstance(node, Mapping | list | UserList):
        result = _copy.copy(node)
        for name, value in items:
            object.__setattr__(result, str(name), value)
        return result
    # Any other mapping's copy could share its storage, and this one's attributes are its items.
    if (
        isinstance(node, dict | list | UserDict | UserList)
        and getattr(node, "__dict__", 0) is not node
    ):
        try:
            result = _copy.copy(node)
            for key, value in items:
                result[key] = value
        except (TypeError, NotImplementedError):  # It is immutable.
            pass
        else:
            return result
    return kind(dict(zip(keys, values, strict=True)) if isinstance(node, Mapping) else values)


def _path(root: str, keys: Iterable[Any]) -> str:
    return root + "".join(f".{key}" if isinstance(key, _Field) else f"[{key!r}]" for key in keys)


def name_place(error: Exception, operation: str, path: str) -> None:
    """Makes `error` say where it arose. One that is not ours keeps its message, and gets a note."""
    if cause := getattr(error, _CAUSE, None):
        error.args = (f"{operation}: at {path}: {cause}",)
    else:
        vars(error).setdefault("__notes__", []).append(f"in {operation}, at {path}")


class _Walk:
    """Rebuilds a tree with `change` applied to each leaf. A container without any stays itself."""

    def __init__(self, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool]) -> None:
        self.change, self.is_leaf = change, is_leaf
        self.root = ""
        self.keys: list[Any] = []
        # Of the containers that lead to the current node, by id.
        self.depths: dict[int, int] = {}

    def run(self, tree: Any, operation: str, root: str) -> Any:
        self.root = root
        try:
            return self.visit(tree)
        except Exception as error:
            if not isinstance(error, RecursionError):
                name_place(error, operation, _path(root, self.keys))
            raise

    def visit(self, node: Any) -> Any:
        if type(node) in PLAIN_TYPES:
            return node
        if self.is_leaf(node):
            return self.change(node)
        children = _children(node)
        if children is None:
            return node
        if id(node) in self.depths:
            error, ancestor = ValueError(), _path(self.root, self.keys[: self.depths[id(node)]])
            vars(error)[_CAUSE] = f"this is {ancestor} again; break the cycle, or pass its parts"
            raise error
        self.depths[id(node)], values, is_same = len(self.keys), [], True
        for key, child in children:
            self.keys.append(key)
            values.append(self.visit(child))
            self.keys.pop()
            is_same &= values[-1] is child
        del self.depths[id(node)]
        return node if is_same else _rebuilt(node, [key for key, _ in children], values)


class _WalkOnce(_Walk):
    """What occurs twice in the tree is visited once, and is one object in the result too."""

    def __init__(self, change: Callable[[Any], Any]) -> None:
        super().__init__(change, _is_tensor)
        # By id. Each node is kept beside its result, so that no other gets its id.
        self.done: dict[int, tuple[Any, Any]] = {}

    def visit(self, node: Any) -> Any:
        if type(node) in PLAIN_TYPES:
            return node
        if id(node) not in self.done:
            result = super().visit(node)
            # Changing the result should not change the original.
            is_shared = result is node and type(node) in (list, dict)
            self.done[id(node)] = node, result.copy() if is_shared else result
        return self.done[id(node)][1]


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands in a tree for a leaf."""

    position: int


class Outline:
    """A tree without its leaves."""

    def __init__(self, skeleton: Any, keys: list[tuple[Any, ...]], root: str) -> None:
        self.skeleton, self._keys, self._root = skeleton, keys, root

    def path(self, position: int) -> str:
        return _path(self._root, self._keys[position])

    def filled(self, leaves: Sequence[Any]) -> Any:
        if type(self.skeleton) is Slot:
            return leaves[0]
        walk = _Walk(lambda slot: leaves[slot.position], lambda node: type(node) is Slot)
        return walk.visit(self.skeleton)


class Positional(Outline):
    """The arguments of a call that has only tensors, by position. Most calls are such."""

    def __init__(self, count: int) -> None:
        super().__init__((tuple(map(Slot, range(count))), {}), [(0, at) for at in range(count)], "")

    def filled(self, leaves: Sequence[Any]) -> Any:
        return leaves, {}


def flatten(
    tree: Any, is_leaf: Callable[[Any], bool], operation: str, root: str
) -> tuple[list[Any], Outline]:
    if is_leaf(tree):
        return [tree], Outline(Slot(0), [()], root)
    leaves: list[Any] = []
    keys: list[tuple[Any, ...]] = []

    def take(leaf: Any) -> Slot:
        leaves.append(leaf)
        keys.append(tuple(walk.keys))
        return Slot(len(leaves) - 1)

    walk = _Walk(take, is_leaf)
    try:
        return leaves, Outline(walk.run(tree, operation, root), keys, root)
    finally:
        # The two refer to each other, which would keep the leaves until a collection.
        del walk.change


def convert_tree(
    tree: Any,
    to: str | ModuleType | None = None,
    *,
    like: object = None,
    floats: object = None,
    device: object = None,
    copy: bool | None = None,
    contiguous: bool = False,
    narrow: bool = False,
) -> Any:
    """Converts every tensor in nested dicts, lists, tuples, named tuples and dataclasses.

    The containers keep their types, and other leaves stay as they are. A tensor that occurs twice
    is converted once. `floats` is the dtype for the floating tensors, and for no others. The other
    arguments are those of `convert`.

    >>> import numpy as np
    >>> tree = convert_tree({"w": np.ones(2), "step": np.array(7)}, "dlbridge", floats="float16")
    >>> str(tree["w"].dtype), str(tree["step"].dtype)
    ('float16', 'int64')
    """
    converter = _Converter(to, like, floats, device, copy, contiguous, narrow)
    return _WalkOnce(converter).run(tree, "convert_tree", "tree")
