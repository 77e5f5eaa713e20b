"""Callers in torch, for which an op is an `autograd.Function` over a custom operator."""

import inspect
import secrets
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from ..._arrays import Arrays, Spec
from ..._native import _is_idle, _PlainStep, convert
from ..._op import Jvp, Op, Vjp
from ..._records import new_number
from ..._run import given_to, require_foreseen, run
from ..._step import Step
from . import private
from .inside import dense

_STAND_INS = frozenset(["FakeTensor", "FunctionalTensor"])
_CPU = torch.device("cpu")


def cross(op: Op, operands: Sequence[Any]) -> Arrays:
    if _is_eager(operands) and torch.is_grad_enabled():
        wanted = tuple([at for at, x in enumerate(operands) if x.requires_grad])
        if wanted and (step := Step.of(op, operands, wanted, _leader(op, operands))):
            return list(take_step(step, *operands))
    if transforms := private.transforms():
        return _cross_transformed(op, operands, [each.key().name for each in transforms])
    if private.may_be_dual() or _needs_gradient(operands):
        return _record(op, operands)
    if not _is_tracing(operands):
        return _run_now(op, operands)
    return _record(op, operands) if _has_dual_level() else _trace(op, operands)


def _is_eager(tensors: Sequence[Any]) -> bool:
    """Whether nothing but reverse-mode autograd can see a use of them."""
    return _is_idle("torch") and _STAND_INS.isdisjoint([type(x).__name__ for x in tensors])


def _cross_transformed(op: Op, operands: Sequence[Any], kinds: list[str]) -> Arrays:
    """`kinds` are those of `torch.func`'s transforms, from the outermost on."""
    if kinds[-1] == "Functionalize":
        from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
        from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI

        # No `autograd.Function` can be functionalized, and this one mutates nothing.
        interpreter: Any = retrieve_current_functorch_interpreter()
        level = FunctorchFunctionalizeAPI(interpreter)
        inner: Any = level.unwrap_tensors(tuple(operands))
        with level.redispatch_to_next():
            results = cross(op, inner)
        return list(level.wrap_tensors(tuple(results)))
    if "Functionalize" in kinds or _is_exporting():
        raise RuntimeError(
            "wrap: within export or functionalize, torch.func cannot transform a wrapped function; "
            "transform it in its own framework, or trace with make_fx or torch.compile"
        )
    inner = list(map(private.unwrapped, operands))
    is_dual = private.may_be_dual() or (_is_tracing(inner) and _has_dual_level())
    if is_dual or _needs_gradient(inner) or any(kind != "Vmap" for kind in kinds):
        return _record(op, operands)
    return list(_Crossing.apply(op, *operands))


def _record(op: Op, operands: Sequence[Any]) -> Arrays:
    recorded = op.recorded(operands, [at for at, x in enumerate(operands) if x.requires_grad])
    crossing = _Crossing if private.transforms() else _UntransformedCrossing
    results = list(crossing.apply(recorded, *operands))
    return results if recorded is op else results[:-1]


def _needs_gradient(operands: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any([x.requires_grad for x in operands])


def _has_dual_level() -> bool:
    """A graph enters forward mode without telling `forward_ad`. But there can be only one level."""
    try:
        level = torch._C._enter_dual_level()
    except RuntimeError:
        return True
    torch._C._exit_dual_level(level=level)
    return False


def _is_inexact(x: torch.Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


class _Crossing(torch.autograd.Function):
    @staticmethod
    def forward(op: Op, *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple((_trace if _is_tracing(operands) else _run_now)(op, operands))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], results: tuple[Any, ...]) -> None:
        ctx.op, *operands = inputs
        ctx.floats = [at for at, x in enumerate(results) if _is_inexact(x)]
        ctx.count, ctx.result_count = len(operands), len(results)
        # The ticket holds the residuals, so they go when torch lets go of what was saved.
        primals = ctx.op.primals(operands, results)
        ctx.primal_count = len(primals)
        ctx.save_for_forward(*primals)
        # Memory that is shared may be among the residuals, so torch has to watch for writes to it.
        ctx.save_for_backward(*primals, *results * (ctx.op.call.function.copy is False))
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        wanted = [at for at, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed]
        live = {at: dense(seeds[at]) for at in ctx.floats if seeds[at] is not None}
        if not live:
            return (None,) * len(ctx.needs_input_grad)
        primals = ctx.saved_tensors[: ctx.primal_count]
        found = cross(ctx.op.derived(Vjp, ctx.count, wanted, live), [*primals, *live.values()])
        return _for_each_input(primals[-ctx.count :], wanted, found)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        inputs = [at for at, x in enumerate(tangents) if x is not None and _is_inexact(x)]
        slopes = {}
        if inputs and ctx.floats:
            # torch turns forward mode off in here, which would make a jvp of a jvp silently zero.
            with forward_ad._set_fwd_grad_enabled(True):
                primals = [forward_ad.unpack_dual(x, level=0).primal for x in ctx.saved_tensors]
                jvp = ctx.op.derived(Jvp, ctx.count, inputs, ctx.floats)
                found = cross(jvp, [*primals, *(tangents[at] for at in inputs)])
            slopes = dict(zip(ctx.floats, found, strict=True))
        return tuple(map(slopes.get, range(ctx.result_count)))

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], op: Op, *operands: Any) -> tuple[Any, Any]:
        pairs = list(zip(operands, axes[1:], strict=True))
        moved = [x if axis is None else x.movedim(axis, 0) for x, axis in pairs]
        batch = op.batched(moved, [axis is not None for _, axis in pairs], info.batch_size)
        results = cross(batch, moved)
        return tuple(results), (0,) * len(results)


# Otherwise `apply` works it out at every call.
vars(_Crossing.forward)["__signature__"] = inspect.signature(_Crossing.forward)


class _UntransformedCrossing(torch.autograd.Function):
    """`torch.func` needs a `setup_context`, for which every call binds its arguments in Python."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[torch.Tensor, ...]:
        results = _Crossing.forward(*inputs)
        _Crossing.setup_context(ctx, inputs, results)
        return results

    backward = staticmethod(_Crossing.backward)
    jvp = staticmethod(_Crossing.jvp)


class _Step(torch.autograd.Function):
    """An eager call that is a step."""

    @staticmethod
    def forward(
        ctx: Any, step: Step | _PlainStep, *operands: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        (results, pullback), ctx.step = step.forward(operands), step
        # It saves what a recorded call would, as `checkpoint` may repeat either as the other.
        ticket = torch.scalar_tensor(new_number(False), dtype=torch.int32, device=_CPU)
        if pullback:
            # On the storage, the residuals last as long as torch or a hook keeps what was saved.
            vars(ticket.untyped_storage())["pullback"] = pullback
        if step.shares:
            results = apart(results, operands)
            ctx.save_for_backward(ticket, *operands, *results, ticket)
        else:
            ctx.save_for_backward(ticket, *operands)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        step, count = ctx.step, len(ctx.needs_input_grad)
        live = {at: dense(seed) for at, seed in enumerate(seeds) if seed is not None}
        if not live:
            return (None,) * count
        ticket, *operands = ctx.saved_tensors[:count]
        is_plain, pullback = _is_eager(seeds) and not torch.is_grad_enabled(), None
        if step.compiled:
            is_real = type(ticket) is torch.Tensor and not private.is_wrapped(ticket)
            pullback = vars(ticket.untyped_storage()).get("pullback") if is_real else None
        if not is_plain or (step.compiled and not pullback):
            step = step.general(operands)
            ticket = _as_tensor(step.recorded(pullback)) if pullback else ticket
            found = cross(step.vjp(live), [ticket, *operands, *live.values()])
        else:
            found = step.backward(operands, live, pullback)
            if step.shares:
                found = apart(found, [*operands, *live.values()])
        return _for_each_input(operands, step.wanted, found)


take_step = _Step.apply


def _for_each_input(
    operands: Sequence[Any], wanted: Sequence[int], gradients: Arrays
) -> tuple[Any, ...]:
    """What a `backward` returns, whose first input is no tensor."""
    found: Arrays = [None] * len(operands)
    for at, gradient in zip(wanted, gradients, strict=True):
        is_beside = gradient.is_cpu and operands[at].is_cpu
        found[at] = gradient if is_beside else gradient.to(operands[at].device)
    return None, *found


def _is_exporting() -> bool:
    proxy = torch._C._TorchDispatchModeKey.PROXY
    return torch._ops._get_dispatch_mode_pre_dispatch(proxy) is not None


def _is_tracing(operands: Sequence[Any]) -> bool:
    if private.is_jit_tracing():
        return True
    if not private.dispatch_modes() and not private.has_function_mode():
        return not _STAND_INS.isdisjoint([type(x).__name__ for x in operands])
    keys = torch._C._TorchDispatchModeKey
    modes = map(torch._C._get_dispatch_mode, (keys.PROXY, keys.FAKE, keys.FUNCTIONAL))
    return any(mode is not None for mode in modes) or _is_exporting()


def _trace(op: Op, operands: Sequence[Any]) -> Arrays:
    # Numbers differ between processes, so that a stored graph finds no other function.
    number = secrets.randbits(62)
    _TRACED[number] = op
    _specs_for(op, operands)
    with torch._C._AutoDispatchBelowAutograd():
        return list(torch.ops.dlbridge.call(number, list(operands)))


def _leader(op: Op, operands: Sequence[Any]) -> int:
    """The operand beside which the results are. As in torch's own operators, a GPU wins."""
    for at, x in enumerate(operands):
        if not x.is_cpu:
            return at
    return op.is_derivative


def _run_now(op: Op, operands: Sequence[Any], specs: Sequence[Spec] | None = None) -> Arrays:
    operands = [x.detach() for x in operands]
    results = run(op, operands)
    if specs is not None:
        require_foreseen(op, results, specs)
    results = given_to(operands[_leader(op, operands)], op, results)
    if op.has_ticket:
        results[-1] = _as_tensor(results[-1])
    return apart(results, operands) if op.call.function.copy is False else results


def _as_tensor(ticket: Any) -> Any:
    # A buffer holds the object that it came from.
    return convert(memoryview(ticket), "torch")


def apart(new: Arrays, old: Sequence[torch.Tensor]) -> Arrays:
    """`new`, with a clone for each that shares memory with another or with one of `old`.

    torch would not know them for aliases, and so miss a write to one through the other.
    """
    spans = []
    for position, tensor in enumerate([*new, *old]):
        if tensor.layout is torch.strided and not tensor._is_zerotensor():
            storage = tensor.untyped_storage()
            spans.append((storage.data_ptr(), storage.nbytes(), position))
    clusters: list[list[int]] = []
    end = 0
    for start, size, position in sorted(spans):
        if start >= end:
            clusters.append([])
        clusters[-1].append(position)
        end = max(end, start + size)
    for cluster in clusters:
        for position in sorted(cluster)[:-1]:
            if position < len(new):
                new[position] = new[position].clone()
    return new


# The operator is what compile, export and make_fx record. Nothing tells when a graph is gone.

_TRACED: dict[int, Op] = {}


def _traced(number: int) -> Op:
    if number not in _TRACED:
        raise RuntimeError(
            "wrap: the graph calls a function that was wrapped in another process; trace it again"
        )
    return _TRACED[number]


def _spec_of(x: torch.Tensor) -> Spec:
    spec = Spec.of(x)
    return spec._replace(shape=tuple(map(int, spec.shape)))


def _specs_for(op: Op, operands: Sequence[Any]) -> list[Spec]:
    device = operands[_leader(op, operands)].device
    return op.result_specs(list(map(_spec_of, operands)), str(device))


def _on_real(number: int, operands: list[torch.Tensor]) -> Arrays:
    op = _traced(number)
    specs = _specs_for(op, operands)
    pairs = zip(_run_now(op, operands, specs), specs, strict=True)
    return [x.to(getattr(torch, spec.dtype)).contiguous() for x, spec in pairs]


def _on_fake(number: int, operands: list[torch.Tensor]) -> Arrays:
    op = _traced(number)
    like, specs = operands[_leader(op, operands)], _specs_for(op, operands)
    devices = [like.device] * (len(specs) - op.has_ticket) + ["cpu"] * op.has_ticket
    pairs = zip(specs, devices, strict=True)
    return [like.new_empty(x.shape, dtype=getattr(torch, x.dtype), device=on) for x, on in pairs]


def _with_autograd(number: int, operands: list[torch.Tensor]) -> Arrays:
    """For a graph that is differentiated after it has been recorded."""
    if _is_tracing(operands):
        is_dual = _has_dual_level()
    else:
        is_dual = any(forward_ad.unpack_dual(x, level=0).tangent is not None for x in operands)
    if is_dual or _needs_gradient(operands):
        if private.transforms():
            raise RuntimeError(
                "wrap: torch.func cannot differentiate a graph that has a wrapped function; use "
                "torch.autograd, or transform the function before it is traced"
            )
        return _record(_traced(number), operands)
    with torch._C._AutoDispatchBelowAutograd():
        return list(torch.ops.dlbridge.call(number, operands))


_LIBRARY = torch.library.Library("dlbridge", "DEF")
_LIBRARY.define("call(int number, Tensor[] operands) -> Tensor[]")
# A call may change state, so it stays in a graph even if its results are unused.
torch.fx.node.has_side_effect(torch.ops.dlbridge.call.default)
_LIBRARY.impl("call", _on_real, "CompositeExplicitAutograd")
_LIBRARY.impl("call", _with_autograd, "Autograd")
(getattr(torch.library, "register_fake", None) or torch.library.impl_abstract)("dlbridge::call")(
    _on_fake
)
