"""A call and what has been derived from it: the one primitive that every caller records.

The jvp, the vjp and the batch of a function are functions too, so a caller needs three rules, and
any order and any composition follow.

A call that may be differentiated has one more result, its *ticket*: a number under which the run
has been recorded. A derivative takes that ticket as its first operand.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ._arrays import Arrays, Spec
from ._call import Call, Form
from ._operator import Backward, Forward


@dataclass(frozen=True)
class Derivative:
    # It takes the inner function's inputs, of which there are so many, and then some of its own.
    count: int
    inputs: tuple[int, ...]
    results: tuple[int, ...]


class Jvp(Derivative):
    """From tangents of those `inputs` to tangents of those `results`."""


class Vjp(Derivative):
    """From gradients of those `results` to gradients of those `inputs`."""


@dataclass(frozen=True)
class Batch:
    """Over the first axis of the inputs that are `mapped`."""

    mapped: tuple[bool, ...]
    size: int
    # Whether each element is a call of its own, and not another derivative of the same call.
    is_of_calls: bool


Layer = Derivative | Batch


def _specs_after(
    layers: Sequence[Layer], inputs: list[Spec], foresee: Callable[[list[Spec]], Form]
) -> list[Spec]:
    if not layers:
        return foresee(inputs).specs
    *inner, layer = layers
    if isinstance(layer, Vjp):
        return [inputs[at] for at in layer.inputs]
    if isinstance(layer, Derivative):
        results = _specs_after(inner, inputs[: layer.count], foresee)
        return [results[at] for at in layer.results]
    pairs = zip(inputs, layer.mapped, strict=True)
    elements = [Spec(shape[is_mapped:], dtype) for (shape, dtype), is_mapped in pairs]
    results = _specs_after(inner, elements, foresee)
    return [Spec((layer.size, *shape), dtype) for shape, dtype in results]


class Op:
    """It is never changed."""

    def __init__(
        self,
        call: Call,
        layers: tuple[Layer, ...] = (),
        has_ticket: bool = False,
        expected: tuple[int, ...] = (),
    ) -> None:
        """The `layers` go from the innermost on, and count no ticket among inputs or results. The
        gradients of the `expected` inputs are likely to follow, so a run keeps its residuals."""
        self.call, self.layers, self.has_ticket, self.expected = call, layers, has_ticket, expected
        self.is_derivative = False
        # The shape of the batch of calls, and so of a new ticket.
        self.calls: tuple[int, ...] = ()
        self.is_empty = False
        for layer in layers:
            if isinstance(layer, Batch):
                self.calls = (layer.size,) * layer.is_of_calls + self.calls
                self.is_empty = self.is_empty or (type(layer.size) is int and not layer.size)
            else:
                self.is_derivative = True
        # Whether only operators run, which only read their inputs and make new results.
        self.is_native = type(call.function.fn) is Forward and (
            type(call.function.backward) is Backward or not self.is_derivative
        )

    def __repr__(self) -> str:
        fn = self.call.function.fn
        name = getattr(fn, "__name__", type(fn).__name__)
        name = fn.operator.name if type(fn) is Forward else name
        return "_of_".join([*(type(each).__name__.lower() for each in self.layers[::-1]), name])

    def recorded(self, operands: Sequence[Any], expected: Iterable[int] = ()) -> "Op":
        """This op in a form that can be differentiated, perhaps with a ticket as a last result."""
        if self.has_ticket or self.is_derivative:
            return self
        self.call.prepare_to_record(operands)
        return Op(self.call, self.layers, True, tuple(expected))

    def primals(self, operands: Sequence[Any], results: Sequence[Any]) -> Arrays:
        """The first operands of a derivative of a run that had these operands and results."""
        return [results[-1], *operands] if self.has_ticket else list(operands)

    def derived(
        self, kind: type[Derivative], count: int, inputs: Iterable[int], results: Iterable[int]
    ) -> "Op":
        """The derivative of a recorded op that has `count` operands, by their positions."""
        shift = not self.has_ticket
        layer = kind(count - shift, tuple(at - shift for at in inputs), tuple(results))
        return Op(self.call, (*self.layers, layer))

    def batched(self, operands: Sequence[Any], mapped: Sequence[bool], size: int) -> "Op":
        self.call.prepare_to_record(operands)
        self.call.ties = False
        if self.is_derivative:
            return Op(self.call, (*self.layers, Batch(tuple(mapped[1:]), size, mapped[0])))
        return Op(self.call, (*self.layers, Batch(tuple(mapped), size, True)), self.has_ticket)

    def linear_from(self) -> int | None:
        """The position of the first tangent, if it is a jvp or a batch of one."""
        last = next((each for each in self.layers[::-1] if isinstance(each, Derivative)), None)
        return last.count + 1 if isinstance(last, Jvp) else None

    def transposed(self, results: Sequence[int]) -> "Op":
        """For such an op, all of whose tangents are mapped: the vjp for these results."""
        at = max(at for at, layer in enumerate(self.layers) if isinstance(layer, Jvp))
        jvp: Any = self.layers[at]
        layers: list[Layer] = [Vjp(jvp.count, jvp.inputs, tuple(jvp.results[i] for i in results))]
        for batch in self.layers[at + 1 :]:
            assert isinstance(batch, Batch)
            mapped = batch.mapped[: jvp.count] + (True,) * len(results)
            layers.append(dataclasses.replace(batch, mapped=mapped))
        return Op(self.call, (*self.layers[:at], *layers))

    def result_specs(self, operands: Sequence[Spec], device: str, *example: Any) -> list[Spec]:
        """The arguments are as for `Call.foresee`."""
        self.call.prepare_to_record(operands)
        specs = list(operands[self.is_derivative :])
        specs = _specs_after(self.layers, specs, lambda x: self.call.foresee(x, device, *example))
        return specs + [Spec(self.calls, "int32")] * self.has_ticket

    def result_path(self, position: int) -> str:
        form = self.call.form
        return form.outline.path(position) if form and not self.is_derivative else "a derivative"

    def require_possible(self) -> None:
        """Refuses a derivative that would be a constant only because it is unknown."""
        function, form = self.call.function, self.call.form
        if not self.is_derivative or not form:
            return
        derivatives = [layer for layer in self.layers if isinstance(layer, Derivative)]
        first, inside = derivatives[0], function.inside
        if function.backward:
            self._require_positional(first)
        elif not inside.order:
            raise RuntimeError(
                f"wrap: no gradient can flow through a function of {inside.name}; pass backward= "
                "to wrap, or stop the gradient at its arguments"
            )
        elif untracked := form.untracked.intersection(first.results):
            raise RuntimeError(
                f"wrap: no gradient can flow through {form.outline.path(min(untracked))}, which is "
                f"no array of {inside.name}; return one, or stop the gradient at that result"
            )
        if (len(derivatives) > 1 or isinstance(first, Jvp)) and inside.order < 2:
            raise RuntimeError(
                f"wrap: a function of {inside.name} has only first-order, reverse-mode gradients; "
                "write it in torch, JAX, TensorFlow or mlx"
            )

    def _require_positional(self, derivative: Derivative) -> None:
        for at in derivative.inputs if self.call.outline else ():
            if (path := self.call.path(self.call.places[at])).startswith("kwargs"):
                raise RuntimeError(
                    f"wrap: backward gives no gradient for {path}; pass it by position, or stop "
                    "its gradient"
                )
