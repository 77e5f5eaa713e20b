"""Nested containers of tensors."""

import copy as _copy
import dataclasses
from collections import UserDict, UserList
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

from ._native import _Converter, _is_tensor

_LEAF_TYPES = frozenset([bool, int, float, complex, str, bytes, type(None)])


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


class _Walk:
    def __init__(
        self, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool], root: str
    ) -> None:
        self.change, self.is_leaf, self.root = change, is_leaf, root
        self.keys: list[Any] = []
        # By id. Each node is kept beside its result, so that no other gets its id.
        self.done: dict[int, tuple[Any, Any]] = {}
        self.depths: dict[int, int] = {}

    def path(self, depth: int | None = None) -> str:
        steps = (f".{k}" if isinstance(k, _Field) else f"[{k!r}]" for k in self.keys[:depth])
        return self.root + "".join(steps)

    def visit(self, node: Any) -> Any:
        if type(node) in _LEAF_TYPES:
            return node
        if id(node) not in self.done:
            result = self.change(node) if self.is_leaf(node) else self.visit_children(node)
            self.done[id(node)] = node, result
        return self.done[id(node)][1]

    def visit_children(self, node: Any) -> Any:
        children = _children(node)
        if children is None:
            return node
        if id(node) in self.depths:
            error = ValueError()
            ancestor = self.path(self.depths[id(node)])
            vars(error)[_CAUSE] = f"this is {ancestor} again; break the cycle, or pass its parts"
            raise error
        self.depths[id(node)], values = len(self.keys), []
        for key, child in children:
            self.keys.append(key)
            values.append(self.visit(child))
            self.keys.pop()
        if type(node) is list:
            return values
        is_same = all(new is old for new, (_, old) in zip(values, children, strict=True))
        if is_same and type(node) is not dict:
            return node
        return _rebuilt(node, [key for key, _ in children], values)


# Our own exceptions keep their message without its operation here.
_CAUSE = "_dlbridge_cause"


def map_tensors(
    change: Callable[[Any], Any],
    tree: Any,
    operation: str,
    root: str,
    is_leaf: Callable[[Any], bool] = _is_tensor,
) -> Any:
    """`tree` with `change` applied once to each tensor. An error names its path from `root`."""
    walk = _Walk(change, is_leaf, root)
    try:
        return walk.visit(tree)
    except RecursionError:
        raise
    except Exception as error:
        if cause := getattr(error, _CAUSE, None):
            error.args = (f"{operation}: at {walk.path()}: {cause}",)
        else:
            vars(error).setdefault("__notes__", []).append(f"in {operation}, at {walk.path()}")
        raise
    finally:
        # A traceback would keep the results.
        walk.done.clear()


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
    return map_tensors(converter, tree, "convert_tree", "tree")
