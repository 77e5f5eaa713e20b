"""Running an op on a caller's arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ._arrays import Arrays, Spec, is_inexact
from ._call import Call, Form, T
from ._derive import Evaluation, Samples
from ._inside import Evaluator, Pullback, sample_step
from ._native import (
    Tensor,
    _give,
    _give_back,
    _gpu_of,
    allclose,
    asarray,
    convert,
    explain,
    framework_of,
    zeros,
)
from ._op import Derivative, Layer, Op, Vjp
from ._records import Record, issue, redeem
from ._state import Journal, restore
from ._turns import having_turn, turn
from ._walk import blank
from .frameworks import built_in

_COMPILED_FORMS = 64


class Unshared(list[Any]):
    """Results in buffers that nothing else has, as compiled code makes a new one for each."""


def run(op: Op, operands: Sequence[Any], is_staged: bool = False) -> Arrays:
    """The results in the function's framework, and a new ticket as a `Tensor`.

    A run that `is_staged` is for compiled code: it borrows its operands and keeps no residuals.
    """
    call, inside = op.call, op.call.function.inside
    is_plain = not op.layers and not op.has_ticket
    if is_plain and not is_staged:
        copy = call.function.copy
        may_write = not (inside.is_immutable or op.is_native)
        if copy is None and may_write and built_in(framework_of(operands[0])).is_immutable:
            copy = True
        inputs = call.take_in(operands, call.places, copy)
        results, call.form = call.run_with(inputs, call.function.copy, call.evaluate)
        return _detached(op, results, False)

    op.require_possible()
    if op.is_empty and call.function.returns is not None:
        return [zeros(*spec) for spec in op.result_specs(list(map(Spec.of, operands)), "cpu")]
    is_differentiated = op.has_ticket or op.is_derivative
    needs_turn = (is_staged and inside.has_state) or turn.is_mine
    with inside.running(is_differentiated), having_turn(needs_turn):
        if not op.is_derivative:
            first = functools.partial(_run_first, op, is_staged)
            return with_inputs(op, operands, is_staged, first)
        record = redeem(operands[0], op)
        if record and (gradients := _by_pullback(op, record, operands)):
            return gradients
        again = functools.partial(_run_again, op, record or Record(op, [], []))
        return with_inputs(op, operands[1:], is_staged, again)


def _detached(op: Op, results: Arrays, is_compiled: bool) -> Arrays:
    kind = Unshared if is_compiled or op.is_native else list
    return kind(map(op.call.function.inside.detached, results))


def with_inputs(
    op: Op, operands: Sequence[Any], is_staged: bool, work: Callable[[Arrays, Arrays], T]
) -> T:
    """Calls `work` with the inputs and the constants in the function's framework."""
    call = op.call
    copy = call.function.copy
    # The function may write or keep what it is given, and a derivative needs it as it was.
    if copy is None and not op.is_native and (is_staged or not call.function.inside.is_immutable):
        copy = True
    # A batch gives the function copies in any case.
    is_only_batch = op.layers and not (op.is_derivative or op.expected)
    is_lent = call.function.copy is None and is_only_batch and not call.function.inside.is_immutable
    inputs = call.take_in(operands, call.places, False if is_lent else copy)
    return call.run_with(inputs, copy, work)


def _evaluate(
    layers: tuple[Layer, ...],
    expected: tuple[int, ...],
    journal: Journal,
    call: Call,
    inputs: Arrays,
    constants: Arrays,
    samples: Samples | None = None,
) -> tuple[Arrays, Pullback | None, Any]:
    evaluation = Evaluation(call, constants, journal, len(layers) + bool(expected))
    if expected:
        return *evaluation.with_pullback(layers, inputs, expected), evaluation.form
    return evaluation.results(layers, inputs, samples or {}), None, evaluation.form


def _traced(op: Op, *arrays: Any) -> tuple[Arrays, Pullback | None, Any]:
    results, pullback, form = _evaluate(op.layers, op.expected, Journal(), op.call, *arrays)
    if op.is_derivative:
        return results, pullback, None
    op.call.require_no_opaque(form)
    return results, pullback, form


def _traced_with_others(op: Op, others: Any, *arrays: Any) -> tuple[Arrays, Pullback | None, Any]:
    """The last result has those that stay in their framework, such as random keys."""
    call = op.call.without_arrays(op.call.function.inside.unpacked(others))
    results, pullback, form = _evaluate(op.layers, op.expected, Journal(), call, *arrays)
    if op.is_derivative:
        return [*results, []], pullback, None
    if op.layers:
        call.require_no_opaque(form)
    return [*results, form.outline.others()], pullback, form._replace(outline=blank(form.outline))


def _with_others(
    compiled: Evaluator, others: Any, *arrays: Any
) -> tuple[Arrays, Pullback | None, Any]:
    (*results, kept), pullback, form = compiled(others, *arrays)
    return results, pullback, form and form._replace(outline=form.outline.with_others(kept))


def compiled_form(op: Op, expected: tuple[int, ...]) -> Evaluator | None:
    """If compiling is worth it, and calls of the same structure can be told."""
    call, function = op.call, op.call.function
    if call.structure is None or not (op.layers or expected):
        return None
    # A plain step looks under this key too.
    key = call.structure, op.layers, expected
    if (compiled := function.compiled.get(key)) is None:
        if len(function.compiled) >= _COMPILED_FORMS:
            function.compiled.clear()
        bare = call.without_arrays(call.packed and [None] * len(call.others()))
        traced = _traced_with_others if call.packed else _traced
        work = functools.partial(traced, Op(bare, op.layers, False, expected))
        compiled = function.compiled.setdefault(key, function.inside.compile(work))
    return functools.partial(_with_others, compiled, call.packed) if call.packed else compiled


def _evaluator(op: Op, expected: tuple[int, ...], journal: Journal) -> tuple[Evaluator, bool]:
    """A function from inputs, constants and samples to results, a pullback and a form, and whether
    it is compiled."""
    if compiled := compiled_form(op, expected):
        return compiled, True
    return functools.partial(_evaluate, op.layers, expected, journal, op.call), False


def _run_first(op: Op, is_staged: bool, inputs: Arrays, constants: Arrays) -> Arrays:
    call, function, inside = op.call, op.call.function, op.call.function.inside
    is_derived_inside = bool(inside.order) and not function.backward
    # A framework with modes takes the path that a derivative will take, so that the two agree.
    keeps = is_derived_inside and inside.has_residuals and not (is_staged and inside.is_immutable)
    expected = op.expected if keeps else ()
    journal = Journal(call.cells() if op.has_ticket or op.layers else ())
    evaluate, is_compiled = _evaluator(op, expected, journal)
    work = functools.partial(evaluate, inputs, constants)
    results, pullback, form = function.watched(journal, work) if op.has_ticket else work()
    if op.layers:
        call.require_no_opaque(form)
    call.form = form if call.form is None else call.form._replace(untracked=form.untracked)
    results = _detached(op, results, is_compiled)
    if not op.has_ticket:
        return results
    record = Record(op, [], [], is_compiled=is_compiled)
    if is_derived_inside and (journal or call.structure is None):
        if journal:
            inside.wait_for(results)
        record.changes, record.settings = journal.changes(), journal.entries()
        record.samples = _samples_of(results, form, op.calls)
    if pullback and not is_staged:
        record.pullback, record.inputs = pullback, [Spec.of(inputs[at]) for at in expected]
    results.append(issue(record, is_staged))
    return results


def _samples_of(results: Arrays, form: Form, calls: tuple[int, ...]) -> dict[int, Tensor]:
    samples = {}
    for at, spec in enumerate(form.specs):
        if is_inexact(spec.dtype) and at not in form.untracked:
            values = asarray(results[at])
            # On a GPU, comparing would stall it.
            if values.size and values.device == "cpu":
                rows = values.reshape(*calls, -1)
                samples[at] = rows[..., :: sample_step(rows.shape[-1])].copy()
    return samples


def _by_pullback(op: Op, record: Record, operands: Sequence[Any]) -> Arrays | None:
    """The gradients from the first run's residuals, if it expected this first-order vjp."""
    *inner, layer = op.layers
    if not record.pullback or not isinstance(layer, Vjp) or tuple(inner) != record.op.layers:
        return None
    positions = {of_input: at for at, of_input in enumerate(record.op.expected)}
    if not positions.keys() >= set(layer.inputs):
        return None
    seeds = dict(zip(layer.results, operands[1 + layer.count :], strict=True))
    found = pull_back(op.call, record.pullback, seeds, record.is_compiled, record.inputs)
    return _detached(op, [found[positions[at]] for at in layer.inputs], record.is_compiled)


def pull_back(
    call: Call,
    pullback: Pullback,
    seeds: dict[int, Any],
    is_compiled: bool,
    inputs: Sequence[Spec] = (),
) -> Arrays:
    """Applies `pullback` to a caller's seeds. Where it has no gradient, `inputs` say what is 0."""
    inside, copy = call.function.inside, call.function.copy
    given = _give(list(seeds.values()), inside.target, copy, None, is_compiled, _in_derivative)
    seeds = dict(zip(seeds, inside.usable(given), strict=True))
    gpu = _gpu_of(given)
    found = inside.call_on(gpu, functools.partial(pullback, seeds)) if gpu else pullback(seeds)
    return [inside.zeros(inputs[at], given[0]) if x is None else x for at, x in enumerate(found)]


def _run_again(op: Op, record: Record, inputs: Arrays, constants: Arrays) -> Arrays:
    inside = op.call.function.inside
    samples = {at: convert(x, inside.target, copy=True) for at, x in record.samples.items()}
    earlier = [(cell, value) for cell, value in record.settings if not cell.holds(value)]
    earlier += record.changes
    journal = Journal([*op.call.cells(), *(cell for cell, _ in earlier)])
    try:
        restore(earlier)
        evaluate, is_compiled = _evaluator(op, (), journal)
        results = evaluate(inputs, constants, samples)[0]
        if journal:
            inside.wait_for(results)
    finally:
        journal.undo()
    return _detached(op, results, is_compiled)


def given_to(like: Any, op: Op, results: Arrays) -> Arrays:
    """Makes the results of `op` arrays like `like`. A ticket stays as it is."""
    count, are_new = len(results) - op.has_ticket, type(results) is Unshared
    _give_back(results, count, like, op.call.function.copy, are_new, op.result_path)
    return results


def _in_derivative(_position: int) -> str:
    return "a derivative"


def require_foreseen(op: Op, results: Arrays, specs: Sequence[Spec]) -> None:
    """Compiled code has room for nothing else."""
    for at, (result, spec) in enumerate(zip(results, specs, strict=True)):
        if (found := Spec.of(result)) == spec:
            continue
        if not spec.admits(found):
            raise ValueError(
                f"wrap: {op.result_path(at)} is {found}, not {spec}; pass returns= to match it"
            )
        if found.dtype != spec.dtype:
            explain(result, "dlbridge", dtype=spec.dtype, narrow=True)


def without_zeros(op: Op, operands: Sequence[Any]) -> tuple[Op, Arrays]:
    """A first-order vjp without the seeds that are all zeros, unless they are the only ones.

    Some callers pass zeros for an unused result, and an infinite slope would make NaNs of them.
    """
    layer = op.layers[-1] if op.layers else None
    if len(op.layers) != 1 or not isinstance(layer, Derivative) or len(layer.results) < 2:
        return op, list(operands)
    primals, seeds = operands[: 1 + layer.count], operands[1 + layer.count :]
    live = [at for at, seed in enumerate(seeds) if not allclose(seed, 0, rtol=0, atol=0)] or [0]
    narrowed = Vjp(layer.count, layer.inputs, tuple(layer.results[at] for at in live))
    return Op(op.call, (narrowed,)), [*primals, *(seeds[at] for at in live)]
