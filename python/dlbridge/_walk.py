"""The arguments and results of a wrapped function, as leaves and an outline."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from ._arrays import Arrays, Spec, is_array
from ._containers import Parts, split
from ._native import _flatten
from ._native import _Outline as Outline

__all__ = ["Outline", "blank", "flatten_arguments", "flatten_returns", "frozen"]


def flatten_arguments(args: Any, kwargs: dict[str, Any]) -> tuple[Arrays, Outline]:
    return _flatten({"args": args, "kwargs": kwargs}, is_array, split, False, True, False)


def frozen(outline: Outline) -> Outline:
    """With copies of the lists, dicts and sets that have no leaves."""
    done: dict[int, Any] = {}
    return outline.with_others([_copied(node, done) for node in outline.others()])


def blank(outline: Outline) -> Outline:
    """With None for all that is no leaf."""
    return outline.with_others([None] * len(outline.others()))


def _copied(node: Any, done: dict[int, Any]) -> Any:
    kind = type(node)
    if kind not in (list, tuple, dict, set):
        return node
    if id(node) not in done:
        if kind is dict:
            done[id(node)] = {key: _copied(value, done) for key, value in node.items()}
        else:
            items = [_copied(item, done) for item in node]
            is_immutable = kind is tuple and all(map(operator.is_, items, node))
            done[id(node)] = node if is_immutable else kind(items)
    return done[id(node)]


def _split_unless_spec(node: Any) -> Parts | None:
    return None if _is_spec(node) else split(node)


def _is_spec(node: Any) -> bool:
    return hasattr(node, "shape") and hasattr(node, "dtype")


def _is_extent(x: Any) -> bool:
    """A compiler may leave one open, or have a symbol for it."""
    return x >= 0 if isinstance(x, int) else hasattr(x, "__index__") or not _is_spec(x)


def flatten_returns(returns: Any, arguments: Callable[[], Any]) -> tuple[list[Spec], Outline]:
    """What `returns=` describes. If it is a function, `arguments` gives its args and kwargs."""
    if callable(returns) and not _is_spec(returns):
        args, kwargs = arguments()
        returns = returns(*args, **kwargs)
    leaves, outline = _flatten(returns, _is_spec, _split_unless_spec, True, False, False)
    for at, leaf in enumerate(leaves):
        if not isinstance(leaf.shape, Iterable) or not all(map(_is_extent, leaf.shape)):
            raise ValueError(
                f"wrap: returns= gives {outline.path(at)} a shape that is no tuple of extents. If "
                "one comes from an argument, pass that as an int, which jax.jit needs to be static"
            )
    return list(map(Spec.of, leaves)), outline
