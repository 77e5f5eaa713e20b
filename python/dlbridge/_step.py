"""A training step: a call and its plain gradient, for a function that has no state to replay.

Such a call needs no record, so none is made unless another derivative of it is taken. The native
module's `_PlainStep` takes the usual ones on the host, and turns to a `Step` for all else.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from ._arrays import Arrays, Spec, dtype_name
from ._call import Call, Form
from ._function import Function
from ._inside import Evaluator, Pullback
from ._native import Tensor
from ._op import Op, Vjp
from ._records import Record, issue
from ._run import Unshared, compiled_form, given_to, pull_back, with_inputs
from ._walk import Outline


class Step:
    def __init__(
        self, op: Op, wanted: tuple[int, ...], compiled: Evaluator | None, leader: int
    ) -> None:
        """Without a `compiled` form, the user's `backward` gives the `wanted` inputs' gradients.
        They and the results are beside the operand at `leader`."""
        self.op, self.wanted, self.compiled, self.leader = op, wanted, compiled, leader
        self.shares = op.call.function.copy is False

    @staticmethod
    def of(op: Op, operands: Sequence[Any], wanted: tuple[int, ...], leader: int) -> "Step | None":
        if op.layers:
            return None
        op.call.prepare_to_record(operands)
        compiled = compiled_form(op, wanted)
        is_stateless = compiled or op.call.function.has_stateless_backward
        return Step(op, wanted, compiled, leader) if is_stateless else None

    def general(self, _operands: Sequence[Any]) -> "Step":
        return self

    def forward(self, operands: Sequence[Any]) -> tuple[Arrays, Pullback | None]:
        """The results, and the pullback of a compiled function."""
        op, call, pullback = self.op, self.op.call, None
        if self.compiled:
            results, pullback, call.form = with_inputs(op, operands, False, self.compiled)
        else:
            results, call.form = with_inputs(op, operands, False, call.evaluate)
        results = Unshared(results) if self.compiled or op.is_native else results
        return given_to(operands[self.leader], op, results), pullback

    def results_in(self, result: Any) -> tuple[Arrays, Form]:
        results, form = self.op.call.results_in(result)
        self.op.call.form = form
        return results, form

    def gradients_in(self, given: Any, inputs: Arrays) -> Arrays:
        return self.op.call.gradients_in(given, inputs, self.wanted)

    def recorded(self, pullback: Pullback) -> Tensor:
        """The ticket of a record that has the residuals."""
        op = Op(self.op.call, (), True, self.wanted)
        return issue(Record(op, [], [], pullback=pullback, is_compiled=True), False)

    def vjp(self, results: Iterable[int]) -> Op:
        call = self.op.call
        return Op(call, (Vjp(len(call.places), self.wanted, tuple(results)),))

    def backward(
        self, operands: Sequence[Any], seeds: dict[int, Any], pullback: Pullback | None
    ) -> Arrays:
        """The `seeds` are by the positions of their results."""
        call, count, like = self.op.call, len(operands), operands[self.leader]
        if pullback:
            return given_to(like, self.op, Unshared(pull_back(call, pullback, seeds, True)))
        vjp = self.vjp(seeds)
        vjp.require_possible()

        def work(inputs: Arrays, constants: Arrays) -> Arrays:
            given = dict(zip(seeds, inputs[count:], strict=True))
            return call.gradients(inputs[:count], constants, given, self.wanted)

        gradients = with_inputs(vjp, [*operands, *seeds.values()], False, work)
        return given_to(like, vjp, Unshared(gradients) if vjp.is_native else gradients)


def like_plain_step(
    function: Function,
    outline: Outline | None,
    operands: Arrays,
    wanted: tuple[int, ...],
    compiled: Evaluator | None,
    form: Any,
) -> Step:
    """Once there are results, `form` is a `Form`, but may have a framework's shapes and dtypes."""
    call = Call(function, outline, [], [*range(len(operands))])
    call.prepare_to_record(operands)
    if form:
        specs = [Spec(tuple(shape), dtype_name(dtype)) for shape, dtype in form[1]]
        call.form = Form(form[0], specs, *form[2:])
    return Step(Op(call), wanted, compiled, 0)
