"""A training step: a call and its plain gradient, for a function that has no state to replay.

Such a call needs no record, so none is made unless another derivative of it is taken.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from ._arrays import Arrays
from ._inside import Evaluator, Pullback
from ._native import Tensor
from ._op import Op, Vjp
from ._records import Record, issue
from ._run import Unshared, compiled_form, given_to, pull_back, with_inputs


class Step:
    def __init__(self, op: Op, wanted: tuple[int, ...], compiled: Evaluator | None) -> None:
        """Without a `compiled` form, the user's `backward` gives the `wanted` inputs' gradients."""
        self.op, self.wanted, self.compiled = op, wanted, compiled

    @staticmethod
    def of(op: Op, operands: Sequence[Any], wanted: tuple[int, ...]) -> "Step | None":
        if op.layers:
            return None
        function = op.call.function
        op.call.prepare_to_record(operands)
        compiled = compiled_form(op, wanted)
        is_stateless = compiled or (function.backward and not function.inside.order)
        return Step(op, wanted, compiled) if is_stateless else None

    def forward(self, operands: Sequence[Any], like: Any) -> tuple[Arrays, Pullback | None]:
        """The results beside `like`, and the pullback of a compiled function."""
        op, call, pullback = self.op, self.op.call, None
        if self.compiled:
            results, pullback, call.form = with_inputs(op, operands, False, self.compiled)
            call.require_no_opaque(call.form)
        else:
            results, call.form = with_inputs(op, operands, False, call.evaluate)
        are_new = self.compiled or op.is_native
        return given_to(like, op, Unshared(results) if are_new else results), pullback

    def recorded(self, pullback: Pullback) -> Tensor:
        """The ticket of a record that has the residuals."""
        op = Op(self.op.call, (), True, self.wanted)
        return issue(Record(op, [], [], pullback=pullback, is_compiled=True), False)

    def vjp(self, results: Iterable[int]) -> Op:
        call = self.op.call
        return Op(call, (Vjp(len(call.places), self.wanted, tuple(results)),))

    def backward(
        self, operands: Sequence[Any], seeds: dict[int, Any], pullback: Pullback | None, like: Any
    ) -> Arrays:
        """The gradients beside `like`. The `seeds` are by the positions of their results."""
        call, count = self.op.call, len(operands)
        if pullback:
            return given_to(like, self.op, Unshared(pull_back(call, pullback, seeds, True)))
        vjp = self.vjp(seeds)
        vjp.require_possible()

        def work(inputs: Arrays, constants: Arrays) -> Arrays:
            given = dict(zip(seeds, inputs[count:], strict=True))
            return call.gradients(inputs[:count], constants, given, self.wanted)

        gradients = with_inputs(vjp, [*operands, *seeds.values()], False, work)
        return given_to(like, vjp, Unshared(gradients) if vjp.is_native else gradients)
