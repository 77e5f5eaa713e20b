"""One call of a wrapped function, as a function from a list of arrays to a list of arrays."""

import copy as _copy
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from ._arrays import Arrays, Example, Spec, dtype_name, is_inexact
from ._containers import PLAIN_TYPES, split
from ._function import Function
from ._inside import Inside
from ._native import _flatten, _give, _gpu_of, convert, framework_of
from ._operator import Backward, Forward
from ._state import Cell, Journal
from ._walk import Outline, blank, flatten_returns, frozen

T = TypeVar("T")


@functools.cache
def _flat_outline(count: int) -> Outline:
    arguments = {"args": tuple(object() for _ in range(count)), "kwargs": {}}
    return _flatten(arguments, bool, split, False, True, False)[1]


class Form(NamedTuple):
    """What a call returns, but for the values of its arrays."""

    outline: Outline
    specs: list[Spec]
    # The results that the framework's autograd has not seen, such as Python's numbers.
    untracked: frozenset[int] = frozenset()


class UnknownShapesError(TypeError, NotImplementedError):
    """To `torch.compile`, the second class means that it should run the call outside the graph."""


class Call:
    """A function and all its arguments but the caller's arrays, which are its operands."""

    form: Form | None = None
    # The outline for later runs, which do not see what has been done to its lists and dicts.
    frozen: Outline | None = None
    # Whether results that are one object stay so. Other values could tell them apart.
    ties = True
    # Whether the form was worked out in advance, so that a graph has its other values in it.
    is_foreseen = False
    # The dtype in which Python's floats are results like arrays, once the call is recorded.
    float_dtype: str | None = None
    # Whether the records of its runs differ, so that a derivative has to read its ticket.
    do_runs_differ = False
    # Until they do, the first stands for all.
    first_record: Any = None
    # The ids of the arguments that a compiled function takes as static, if that can be told.
    static: frozenset[int] | None = None
    # Once it is recorded: equal for calls that can share their compiled derivatives, if it has any.
    structure: Hashable = None
    # Its other arguments as they were then, if those are arguments of the compiled code.
    packed: Any = None

    def __init__(
        self, function: Function, outline: Outline | None, constants: Arrays, places: list[int]
    ) -> None:
        """The operands go to these `places` among the leaves, and the `constants` to the rest.
        There is no `outline` if the leaves are the arguments, all by position."""
        self.function, self.outline = function, outline
        self.constants, self.places = constants, places
        self.is_pure = type(function.fn) is Forward

    def prepare_to_record(self, operands: Sequence[Any]) -> None:
        """For a call that is differentiated, batched or traced, and so may run again later."""
        if self.float_dtype is not None:
            return
        is_wide = any([dtype_name(x.dtype) in ("float64", "complex128") for x in operands])
        self.float_dtype = "float64" if is_wide else "float32"
        self.frozen = self.outline and frozen(self.outline)
        if self.function.copy is not False:
            self.constants = list(map(self._kept, self.constants))
        if self.function.is_compiled and self.function.returns is None:
            self._find_structure()

    def _find_structure(self) -> None:
        function, outline, constants = self.function, self.outline, self.constants
        count = len(self.places) + len(constants)
        key = outline.key() if outline else count
        if key is not None and not any(map(function.inside.is_opaque, constants)):
            self.structure = (key, *self.places) if constants else key
            return
        # Numbers and random keys may differ at every call, so they are no part of the structure.
        key, others = blank(outline).key() if outline else count, self.others()
        if key is not None and self.static is not None and function.are_pure(others + constants):
            self.packed = function.inside.packed(others, self.static)
            self.structure = self.packed and ("packed", key, *self.places)

    def _kept(self, x: Any) -> Any:
        """A constant as it is now. A framework's own autograd would notice a later write."""
        inside = self.function.inside
        if framework_of(x) in ("numpy", None):
            return convert(x, "numpy", copy=True)
        return inside.copy(inside.detached(x)) if self.function.backward else x

    def is_passed_through(self, constant: Any) -> bool:
        """Whether it is the caller's object, and of the function's own framework."""
        name = self.function.name
        return framework_of(constant) == name and (name != "numpy" or self.float_dtype is None)

    def others(self) -> list[Any]:
        """The arguments that have no arrays, as they were when it was made."""
        outline = self.frozen or self.outline
        return outline.others() if outline else []

    def without_arrays(self, others: list[Any] | None = None) -> "Call":
        bare = _copy.copy(self)
        bare.constants, bare.form, bare.packed = [], None, None
        if others and self.outline:
            bare.outline, bare.frozen = self.outline.with_others(others), None
        return bare

    def path(self, position: int) -> str:
        return self.outline.path(position) if self.outline else f"args[{position}]"

    def arguments(self, operands: Sequence[Any], constants: Arrays) -> tuple[Any, Any]:
        leaves = operands
        if constants:
            placed, rest = dict(zip(self.places, operands, strict=True)), iter(constants)
            count = len(operands) + len(constants)
            leaves = [placed[at] if at in placed else next(rest) for at in range(count)]
        if self.outline is None:
            return leaves, {}
        is_later = self.form or self.is_foreseen
        outline = frozen(self.frozen) if self.frozen and is_later else self.outline
        arguments = outline.filled(leaves)
        return arguments["args"], arguments["kwargs"]

    def take_in(
        self,
        arrays: Sequence[Any],
        places: Sequence[int],
        copy: bool | None,
        gpu: str | None = None,
    ) -> Arrays:
        """In the function's framework. Errors name their `places`, and for a seed, the first."""
        function = self.function

        def path(at: int) -> str:
            return self.path(places[at if at < len(places) else 0])

        given = _give(arrays, function.target, copy, gpu, function.is_compiled, path)
        return function.inside.usable(given)

    def take_in_constants(self, copy: bool | None, gpu: str | None) -> Arrays:
        if not self.constants:
            return []
        count = len(self.places) + len(self.constants)
        positions = sorted(set(range(count)).difference(self.places))
        return [
            x if self.is_passed_through(x) else self.take_in([x], [at], copy, gpu)[0]
            for x, at in zip(self.constants, positions, strict=True)
        ]

    def run_with(self, inputs: Arrays, copy: bool | None, work: Callable[[Arrays, Arrays], T]) -> T:
        """Calls `work` with the inputs and the constants. If an input is on a GPU, that is the
        current device meanwhile, and the constants and any scalars go there."""
        if (gpu := _gpu_of(inputs)) is None:
            return work(inputs, self.take_in_constants(copy, None) if self.constants else [])
        inside = self.function.inside
        inputs = [x if len(x.shape) else convert(x, inside.target, device=gpu) for x in inputs]
        return inside.call_on(gpu, lambda: work(inputs, self.take_in_constants(copy, gpu)))

    def evaluate(self, operands: Arrays, constants: Arrays) -> tuple[Arrays, Form]:
        args, kwargs = self.arguments(operands, constants)
        return self.results_in(self.function.fn(*args, **kwargs))

    def results_in(self, result: Any) -> tuple[Arrays, Form]:
        if self.form:
            leaves, outline = self._as_before(result, self.form.outline), self.form.outline
        else:
            floats = self.float_dtype is not None and type(self.function.fn) is not Forward
            leaves, outline = _flatten(result, self._is_result, split, True, self.ties, floats)
        if self.float_dtype is None:
            return leaves, Form(outline, [])
        untracked = frozenset(
            at for at, leaf in enumerate(leaves) if framework_of(leaf) != self.function.name
        )
        for at in untracked:
            leaves[at] = self._as_own(leaves[at], at)
        return leaves, Form(outline, list(map(Spec.of, leaves)), untracked)

    @functools.cached_property
    def _numbers_given(self) -> frozenset[int]:
        """By id. One that comes back as it is stays a number."""
        others = self.outline.others() if self.outline else ()
        return frozenset(id(x) for x in others if type(x) in PLAIN_TYPES)

    def _is_result(self, x: Any) -> bool:
        if type(x) in PLAIN_TYPES:
            return id(x) not in self._numbers_given
        return self.function.is_result(x)

    def _as_own(self, x: Any, position: int) -> Any:
        dtype = None
        if type(x) in PLAIN_TYPES and self.form:
            dtype = self.form.specs[position].dtype
        elif type(x) in PLAIN_TYPES:
            is_wide = self.float_dtype == "float64"
            dtype = self.float_dtype if type(x) is float else f"complex{128 if is_wide else 64}"
        inside = self.function.inside
        return inside.usable([convert(x, inside.target, dtype=dtype, narrow=True)])[0]

    def _as_before(self, result: Any, outline: Outline) -> Arrays:
        leaves: Arrays = [None] * outline.leaf_count
        is_same = _is_same if self.is_foreseen else None
        try:
            for at, found in outline.leaves_in(result, split, False, is_same):
                if not (isinstance(found, int | float | complex) or self._is_result(found)):
                    kind = type(found).__name__
                    raise LookupError(f"{outline.path(at)} is a {kind} in the place of an array")
                leaves[at] = found
        except LookupError as error:
            raise ValueError(
                f"wrap: {error}; return what changes as an array, and if you pass returns=, give "
                "it the form of the result"
            ) from None
        return leaves

    def gradients(
        self, operands: Arrays, constants: Arrays, seeds: dict[int, Any], wanted: Sequence[int]
    ) -> Arrays:
        """What the user's `backward` gives for the `wanted` operands. Seeds that are missing, and
        gradients too, are zeros."""
        backward, inside, form = self.function.backward, self.function.inside, self.form
        assert backward and form
        every_seed = [seeds.get(at) for at in range(len(form.specs))]
        for at, spec in enumerate(form.specs):
            if at not in seeds and is_inexact(spec.dtype):
                every_seed[at] = inside.zeros(spec, next(iter(seeds.values())))
        args, kwargs = self.arguments(operands, constants)
        as_result = every_seed if type(backward) is Backward else form.outline.filled(every_seed)
        given = backward(as_result, *args, **kwargs)
        given = (given,) if len(args) == 1 and not isinstance(given, tuple | list) else given
        return self.gradients_in(given, operands, wanted)

    def gradients_in(self, given: Any, operands: Arrays, wanted: Sequence[int]) -> Arrays:
        """Those of the `wanted` operands, among what `backward` has `given` for the arguments."""
        inside = self.function.inside
        outline = self.outline or _flat_outline(len(self.places) + len(self.constants))
        try:
            leaves = outline.leaves_in({"args": given, "kwargs": None}, split, True, None)
        except LookupError:
            raise ValueError(
                "wrap: backward must return a tuple with a gradient or None for each positional "
                "argument, in the form of that argument"
            ) from None
        placed = dict(zip(self.places, operands, strict=True))
        found: dict[int, Any] = {}
        for at, given_here in leaves:
            if at in placed:
                gradient = self._as_gradient(given_here, at, placed[at])
                if (tied := found.get(at)) is not None:
                    gradient = inside.total(inside.stack([tied, gradient]))
                found[at] = gradient
        pairs = [(found.get(self.places[at]), operands[at]) for at in wanted]
        return [inside.zeros(Spec.of(like), like) if x is None else x for x, like in pairs]

    def _as_gradient(self, gradient: Any, position: int, operand: Any) -> Any:
        spec = Spec.of(operand)
        if not is_inexact(spec.dtype):
            return None
        gradient = convert(gradient, self.function.target, dtype=spec.dtype)
        if (shape := Spec.of(gradient).shape) != spec.shape:
            raise ValueError(
                f"wrap: backward has returned shape {shape} for {self.path(position)}, which has "
                f"{spec.shape}; sum over the axes that were broadcast"
            )
        return gradient

    def cells(self, is_stand_in: Callable[[Any], bool] | None = None) -> list[Cell]:
        others = self.outline.others() if self.outline else ()
        return self.function.cells([*others, *self.constants], is_stand_in)

    def foresee(
        self, specs: list[Spec], device: str, example: Callable[[Spec], Any] = Example
    ) -> Form:
        """The form for operands like these. `example` makes what a `returns` function is given."""
        if self.form is None:
            returns, self.is_foreseen, self.ties = self.function.returns, True, False
            if returns is None:
                self.form = self._run_without_data(specs, device)
            else:
                results, outline = flatten_returns(
                    returns, lambda: self.arguments(list(map(example, specs)), self.constants)
                )
                self.form = Form(outline, results)
        return self.form

    def _run_without_data(self, specs: list[Spec], device: str) -> Form:
        if any(None in spec.shape for spec in specs):
            # An extent of a result is open if it depends on those that are.
            first, second = (
                self._run_without_data([_closed(spec, extent) for spec in specs], device)
                for extent in (720, 1680)
            )
            return first._replace(specs=list(map(_in_common, first.specs, second.specs)))
        inside, forms = self.function.inside, []
        journal = Journal(self.cells(inside.is_stand_in))
        problem = "wrap: compiled code needs the shapes of the results in advance"
        if type(inside).foresee is Inside.foresee:
            raise UnknownShapesError(
                f"{problem}, which {inside.name} cannot tell; pass returns= to wrap"
            )

        gpu = device if inside.has_placed_stand_ins and device.startswith("cuda") else None

        def evaluate(operands: Arrays) -> Arrays:
            leaves, form = self.evaluate(operands, self.take_in_constants(True, gpu))
            forms.append(form)
            return leaves

        try:
            work = functools.partial(inside.foresee, evaluate, specs, device)
            if gpu:
                work = functools.partial(inside.call_on, gpu, work)
            self.is_pure = (
                self.function.watched(journal, work, always=True) and not journal.changes()
            )
        except Exception as error:
            failure = str(error).partition("\n")[0]
            raise UnknownShapesError(
                f"{problem}, and the function failed without data ({type(error).__name__}: "
                f"{failure}); mend that, or pass returns= to wrap"
            ) from error
        finally:
            journal.undo()
        self.require_no_opaque(forms[0])
        return forms[0]

    def require_no_opaque(self, form: Form) -> None:
        """A result that stays in its framework has no value yet while that traces."""
        others = form.outline.others()
        if others and _flatten(others, self.function.inside.is_opaque, split, True, True, False)[0]:
            raise UnknownShapesError(
                "wrap: a random key cannot be a result of a compiled or batched call; return its "
                "jax.random.key_data"
            )


def _is_same(expected: Any, found: Any) -> bool:
    """Whether a result that is no array is as it was, as far as that can be told."""
    if type(expected) in PLAIN_TYPES:
        return type(found) in PLAIN_TYPES and expected == found
    if type(expected) in (list, tuple, dict) and type(found) is type(expected):
        keys, others = (set(x if type(x) is dict else range(len(x))) for x in (expected, found))
        return expected is found or (
            keys == others and all(_is_same(expected[key], found[key]) for key in keys)
        )
    return type(found) is type(expected)


def _closed(spec: Spec, extent: int) -> Spec:
    return spec._replace(shape=tuple(extent if each is None else each for each in spec.shape))


def _in_common(first: Spec, second: Spec) -> Spec:
    extents = zip(first.shape, second.shape, strict=True)
    return first._replace(shape=tuple(ours if ours == theirs else None for ours, theirs in extents))
