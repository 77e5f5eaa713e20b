"""Calling a function of one framework from another."""

import functools
import importlib
import operator
import os
import sys
import weakref
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any

from ._arrays import Arrays
from ._call import Call
from ._function import Function
from ._native import _call_plainly, _gpu_of, _is_tensor, _Operator, framework_of
from ._op import Op
from ._operator import Backward, Forward
from ._run import given_to, run
from ._tree import convert_tree
from ._turns import having_turn, turn
from ._walk import Outline, flatten_arguments
from .frameworks import built_in

# By a name that a compiled graph can hold.
FUNCTIONS = weakref.WeakValueDictionary[str, Function]()


def _cross_plainly(op: Op, operands: Arrays) -> Arrays:
    like = operands[0]
    if framework_of(like) != "numpy":
        for x, at in zip(operands, op.call.places, strict=True):
            if built_in(framework_of(x)).is_recording(x):
                raise RuntimeError(
                    f"wrap: at {op.call.path(at)}: {framework_of(x)} is recording a gradient, "
                    "which cannot flow through a wrapped function; detach the array, or call this "
                    "outside the recording"
                )
    return given_to(
        like if framework_of(like) else sys.modules["numpy"].empty(0), op, run(op, operands)
    )


def _value_of(leaf: Any) -> Any:
    """A Keras variable stands for its backend's array, which has the gradient."""
    return leaf.value if type(leaf).__module__.startswith("keras.") else leaf


def _split(function: Function, leaves: Arrays, outline: Outline | None) -> tuple[str, Call, Arrays]:
    """The caller's framework, the call and its operands. NumPy's arrays and those of the function's
    own framework are constants beside any other's."""
    if len(names := set(map(framework_of, leaves))) == 1 and (only := names.pop()):
        return only, Call(function, outline, [], [*range(len(leaves))]), leaves
    frameworks = [framework_of(leaf) or "numpy" for leaf in leaves]
    ranks = {"numpy": 0, function.name: function.name != "numpy"}
    caller = max(frameworks, key=lambda name: ranks.get(name, 2), default="numpy")
    places = [at for at, name in enumerate(frameworks) if name == caller]
    constants = [x for x, name in zip(leaves, frameworks, strict=True) if name != caller]
    call = Call(function, outline, constants, places)
    for at, (leaf, name) in enumerate(zip(leaves, frameworks, strict=True)):
        if name != caller and name not in ranks:
            raise TypeError(
                f"wrap: {call.path(places[0])} is of {caller} and {call.path(at)} of {name}, so "
                "the results have no one framework; convert one of them"
            )
        if caller == "numpy" and framework_of(leaf) is None and _is_tensor(leaf):
            raise TypeError(
                f"wrap: at {call.path(at)}: no result can be given as a {type(leaf).__name__}; "
                "convert it to a framework, or register its own"
            )
    return caller, call, [leaves[at] for at in places]


def call_wrapped(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if turn.is_mine and not function.inside.has_state:
        # It may wait for compiled code that calls back on another thread.
        with having_turn(False):
            return call_wrapped(function, args, kwargs)
    leaves, outline = flatten_arguments(args, kwargs)
    is_flat = not kwargs and len(leaves) == len(args) and all(map(operator.is_, leaves, args))
    leaves = list(map(_value_of, leaves))
    caller, call, operands = _split(function, leaves, None if is_flat else outline)
    framework = built_in(caller)
    is_native = caller == function.name and not (function.backward and framework.has_autograd)
    if is_native or not operands:
        inputs = [
            call.take_in([x], [at], function.copy)[0] if framework_of(x) is None else x
            for x, at in zip(operands, call.places, strict=True)
        ]
        gpu = _gpu_of(inputs, are_converted=False) if call.constants else None
        args, kwargs = call.arguments(inputs, call.take_in_constants(function.copy, gpu))
        return function.fn(*args, **kwargs)
    if function.is_compiled:
        call.static = function.inside.static_arguments(function.fn, args, kwargs)
    results = (framework.cross if framework.has_autograd else _cross_plainly)(Op(call), operands)
    assert call.form
    return call.form.outline.filled(results)


def _may_dynamo_follow() -> bool:
    torch = sys.modules["torch"]
    if torch.compiler.is_dynamo_compiling():
        return True
    try:
        return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None
    except AttributeError:
        return True


class Wrapped:
    """A function of one framework that any can call."""

    def __init__(self, function: Function) -> None:
        functools.update_wrapper(self, function.fn, updated=())
        self._function, self._key = function, os.urandom(8).hex()
        self._is_torchs_own = function.name == "torch" and function.backward is None
        FUNCTIONS[self._key] = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" not in sys.modules or not _may_dynamo_follow():
            function = self._function
            if (
                (plain := function.plain) is None
                or turn.is_mine
                or (result := _call_plainly(function, plain, args, kwargs)) is plain
            ):
                return call_wrapped(function, args, kwargs)
            return result
        # torch.compile follows this import and these branches, and must not follow the call itself.
        from .frameworks.torch import dynamo

        if not dynamo.is_compiling():
            return dynamo.call_outside(self._function, args, kwargs)
        if self._is_torchs_own:
            return self._function.fn(*args, **kwargs)
        return dynamo.call_in_graph(self._key, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __deepcopy__(self, memo: object) -> "Wrapped":
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        # As a decorator's result it has taken the name under which `fn` would be pickled.
        name, function = getattr(self, "__qualname__", ""), self._function
        try:
            if operator.attrgetter(name)(sys.modules[self.__module__]) is self:
                return name
        except (AttributeError, KeyError):
            pass
        options = {
            "returns": function.returns,
            "backward": function.backward,
            "copy": function.copy,
        }
        target = function.target
        inside = target if isinstance(target, str) else _Module(target.__name__)
        return functools.partial(wrap, **options), (function.fn, inside)

    def __repr__(self) -> str:
        return f"wrap({self._function.fn!r}, {self._function.name!r})"


class _Module(str):
    """A name that is unpickled as its module."""

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (str(self),)


def wrap(
    fn: Callable[..., Any],
    inside: str | ModuleType = "dlbridge",
    *,
    returns: Any = None,
    backward: Callable[..., Any] | None = None,
    copy: bool | None = None,
) -> Callable[..., Any]:
    """Makes `fn`, which is written in the framework `inside`, callable from any other.

    Gradients of any order flow, forward and in reverse, and the call can be batched and compiled by
    its caller. What `fn` closes over is constant to the caller.

    Args:
        fn: The function, or an extension's operator. Arrays among its arguments, nested or not,
            are converted for it.
        inside: The name or the module of the framework that it is written in. A kernel needs none.
        returns: For compiled callers, which need the results' shapes in advance: the result with
            anything that has a `shape` and a `dtype` for each array, or a function that makes that
            from such arguments. For torch, JAX, TensorFlow and mlx, a run without data mostly finds
            them. An operator always needs it.
        backward: The gradient of `fn`, for NumPy code or a native kernel. `backward(seeds, *args,
            **kwargs)` gets the gradient of the result, in the form of the result, and returns a
            tuple with a gradient or None for each positional argument. It can be an operator too.
        copy: None copies whatever `fn` or the caller could otherwise change for the other. False
            shares all that can be shared: `fn` must then neither write nor keep its arguments, nor
            return memory that changes later. True copies everything.

    Returns:
        A function with the arguments of `fn`, which pickles if `fn` does. The arrays among its
        results are in the caller's framework, on the device of the caller's first array.

    Raises:
        ValueError: If there is no such framework.

    Example:
        >>> import dlbridge, numpy as np
        >>> dlbridge.wrap(np.cumsum, "numpy")(dlbridge.asarray([1, 2, 3]))
        Tensor([1, 3, 6], shape=[3], dtype=int64, device=cpu)
    """
    if not callable(fn):
        raise TypeError(f"wrap: got {type(fn).__name__}; pass a function first")
    if backward is not None and not callable(backward):
        raise TypeError(f"wrap: got {type(backward).__name__}; pass a function as backward=")
    try:
        # Only to refuse an unknown framework now, and not at the first call.
        convert_tree((), inside, copy=copy)
    except (TypeError, ValueError) as error:
        error.args = (str(error).replace("convert_tree", "wrap", 1),)
        raise
    if isinstance(fn, _Operator):
        if returns is None:
            raise TypeError(f"wrap: {fn.name} only fills its outputs; describe them with returns=")
        if inside != "dlbridge":
            raise TypeError(f"wrap: the operator {fn.name} is of no framework; leave out `inside`")
        fn = Forward(fn, returns)
    if isinstance(backward, _Operator):
        backward = Backward(backward)
    return Wrapped(Function(fn, inside, returns, backward, copy))
