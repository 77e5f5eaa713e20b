"""Calling a function of one framework from another."""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from ._call import Call, Function, give
from ._native import _Converter, _is_tensor, framework_of
from ._tree import Outline, Positional, flatten

_WITH_AUTOGRAD = frozenset(["jax", "mxnet", "tensorflow", "torch"])


def _load_hooks(framework: str | None) -> Any:
    if framework not in _WITH_AUTOGRAD:
        return None
    return importlib.import_module(f"_dlbridge_autograd.{framework}")


_hooks: Callable[[str | None], Any] = functools.cache(_load_hooks)
_positional: Callable[[int], Positional] = functools.lru_cache(Positional)


def _call(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    leaves: Sequence[Any]
    outline: Outline
    if not kwargs and all(map(_is_tensor, args)):
        leaves, outline = args, _positional(len(args))
    else:
        leaves, outline = flatten((args, kwargs), _is_tensor, "wrap", "")
    caller, tensors, constants = "numpy", [], []
    frameworks = list(map(framework_of, leaves))
    for framework in frameworks:
        if framework is not None and caller == "numpy":
            caller = framework
    for leaf, framework in zip(leaves, frameworks, strict=True):
        constants.append(None if framework == caller else leaf)
        if framework == caller:
            tensors.append(leaf)
    call = Call(function, outline, constants)
    for at, framework in enumerate(frameworks if len(tensors) < len(leaves) else ()):
        if framework not in (caller, "numpy", None):
            raise TypeError(
                f"wrap: {call.path(frameworks.index(caller))} is of {caller} and {call.path(at)} "
                f"of {framework}, so the results have no one framework; convert one of them"
            )
    if not tensors:
        return call.apply(call.take_in([]))
    if caller == function.name:
        return call.apply(_with_own(call, tensors))
    if hooks := _hooks(caller):
        results, outline = hooks.attach(call, tensors)
        return outline.filled(results)
    results = call.run(tensors)
    return results.outline.filled(results.given_to(tensors[0]))


def _with_own(call: Call, tensors: list[Any]) -> list[Any]:
    """The leaves for a caller in the function's own framework, whose autograd needs no help."""
    return [
        leaf if constant is None else give(leaf, call.function.inside)
        for leaf, constant in zip(call.leaves_with(tensors), call.constants, strict=True)
    ]


# Holds `_call` once it is hidden from torch.compile, which would warn of a functools.cache.
_UNCOMPILED: list[Callable[..., Any]] = []


def _call_outside_compiler() -> Callable[..., Any]:
    if not _UNCOMPILED:
        _UNCOMPILED.append(sys.modules["torch"].compiler.disable(_call))
    return _UNCOMPILED[0]


def wrap(
    fn: Callable[..., Any], inside: str | ModuleType, *, returns: Any = None
) -> Callable[..., Any]:
    """Makes `fn`, which is written in the framework `inside`, callable from any other.

    First-order gradients flow in reverse mode between torch, JAX, MXNet and TensorFlow. What `fn`
    closes over is constant to the caller.

    Args:
        fn: The function. Tensors among its arguments, nested or not, are converted for it.
        inside: The name or the module of the framework that it is written in.
        returns: For `jax.jit` and `vmap`, which need the results' shapes in advance: the result
            with anything that has a `shape` and a `dtype` for each tensor, or a function that makes
            that from such arguments. If `inside` is torch, a run without data mostly finds them.

    Returns:
        A function with the arguments of `fn`. The tensors among its results are in the caller's
        framework, on the device of the caller's first tensor.

    Raises:
        ValueError: If there is no such framework.

    Example:
        >>> import dlbridge, numpy as np
        >>> dlbridge.wrap(np.cumsum, "numpy")(dlbridge.asarray([1, 2, 3]))
        Tensor([1, 3, 6], shape=[3], dtype=int64, device=cpu)
    """
    if not callable(fn):
        raise TypeError(f"wrap: got {type(fn).__name__}; pass a function first")
    try:
        # Only to refuse an unknown framework now, and not at the first call.
        _Converter(inside, None, None, None, None, False, False)
    except (TypeError, ValueError) as error:
        error.args = (str(error).replace("convert_tree", "wrap", 1),)
        raise
    name = inside if isinstance(inside, str) else inside.__name__.partition(".")[0]
    function = Function(fn, inside, name, functools.partial(_hooks, name), returns)

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        # torch.compile would follow the call into the other framework's code.
        call = _call_outside_compiler() if "torch._dynamo" in sys.modules else _call
        return call(function, args, kwargs)

    return wrapped
