"""Functions that are written in torch."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ..._arrays import Arrays, Spec, dtype_name
from ..._inside import Differentiable, Flat, Pullback, floats_apart, sample_step, tolerance_of
from ..._state import Cell
from . import private, state

_VMAP_STEPS = private.vmap_steps()


def dense(gradient: torch.Tensor) -> torch.Tensor:
    """That of an embedding may be sparse."""
    return gradient if gradient.layout is torch.strided else gradient.to_dense()


class _Writable(torch.autograd.Function):
    """The same memory as no leaf and no view, so that the function may write it."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def _vjp_under_transform(f: Flat, inputs: Arrays) -> tuple[Arrays, Pullback]:
    apart = functools.partial(floats_apart, f)
    floats, pull, others = torch.func.vjp(apart, *inputs, has_aux=True)  # type: ignore[misc]

    def pullback(seeds: dict[int, Any]) -> Arrays:
        return list(pull({at: seeds[at] for at in floats}))

    return [x for _, x in sorted((floats | others).items())], pullback


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


class InTorch(Differentiable):
    ops = torch
    has_state = has_placed_stand_ins = has_vmap_that_writes = True

    def vjp(self, f: Flat, inputs: Arrays, is_nested: bool) -> tuple[Arrays, Pullback]:
        # Autograd itself takes more than `torch.func` does, such as a write to a buffer.
        if private.transforms():
            return _vjp_under_transform(f, inputs)
        inputs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
        results = f(list(map(_Writable.apply, inputs)))

        def pullback(seeds: dict[int, Any]) -> Arrays:
            used = [at for at in seeds if results[at].requires_grad]
            if not used:
                return [None] * len(inputs)
            gradients = torch.autograd.grad(
                [results[at] for at in used],
                inputs,
                [seeds[at] for at in used],
                retain_graph=True,
                create_graph=is_nested,
                allow_unused=True,
            )
            return [x if x is None else dense(x) for x in gradients]

        return results, pullback

    def jvp(self, f: Flat, inputs: Arrays, tangents: Arrays) -> Arrays:
        # A dual tensor cannot be a broadcast.
        inputs = [x.contiguous() for x in inputs]
        return list(torch.func.jvp(f, (inputs,), (tangents,))[1])

    def vmap(self, f: Flat, inputs: Arrays, mapped: Sequence[bool], draws_apart: bool) -> Arrays:
        randomness = "different" if draws_apart else "same"
        if _VMAP_STEPS is None:
            axes = [0 if each else None for each in mapped]
            return list(torch.func.vmap(f, (axes,), randomness=randomness)(inputs))
        # These are that function's own steps. It spends ten times as long on walking pytrees.
        load_rules, nesting, add_axis, remove_axis = _VMAP_STEPS
        load_rules()
        size = inputs[mapped.index(True)].shape[0]
        with nesting(size, randomness) as level:
            pairs = zip(inputs, mapped, strict=True)
            results = f([add_axis(x, 0, level) if is_mapped else x for x, is_mapped in pairs])
            return [remove_axis(x, level, size, 0) for x in results]

    def foresee(self, f: Flat, specs: list[Spec], device: str) -> bool:
        """Only the arguments are fake, so that a table which the function keeps is real."""
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

        effects = []

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(
                self, op: Any, _: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                effects.append(_has_effect(op, args, kwargs or {}))
                return op(*args, **kwargs or {})

        with _disable_current_modes(), self.running(True):
            with FakeTensorMode(allow_non_fake_inputs=True):
                inputs = [
                    torch.empty(x.shape, dtype=getattr(torch, x.dtype), device=device)
                    for x in specs
                ]
            with Watch():  # type: ignore[no-untyped-call]
                f(inputs)
        return not any(effects)

    def running(self, is_differentiated: bool) -> contextlib.AbstractContextManager[Any]:
        return _recording() if is_differentiated else super().running(False)

    def global_cells(self) -> Iterable[Cell]:
        on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        return map(state.Generator, [torch.default_generator, *on_gpus])

    def state_of(self, thing: Any) -> Iterable[Any] | None:
        return state.state_of(thing)

    def is_stand_in(self, x: Any) -> bool:
        return type(x).__name__ == "FakeTensor"

    @contextlib.contextmanager
    def watching(
        self, fn: Callable[..., Any], note: Callable[[Any, Iterable[Cell]], None]
    ) -> Iterator[None]:
        # Compiled code would be compiled once more for the hook, and would not run it.
        if hasattr(fn, "_torchdynamo_orig_callable") or hasattr(fn, "_orig_mod"):
            yield
            return
        hook = functools.partial(_note_module, threading.get_ident(), note)
        with torch.nn.modules.module.register_module_forward_pre_hook(hook):
            yield

    def detached(self, x: Any) -> Any:
        return x.detach() if getattr(x, "requires_grad", False) else x

    def copy(self, x: Any) -> Any:
        return x.clone()

    def zeros(self, spec: Spec, like: Any) -> Any:
        return torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype), device=like.device)

    def differs(self, result: Any, sample: Any) -> bool:
        found = result.detach().reshape(-1)[:: sample_step(result.numel())]
        if not private.transforms() and torch.equal(found, sample):
            return False
        scale = sample.abs().nan_to_num(0, 0).max()
        excess = (found - sample).abs() > scale * tolerance_of(dtype_name(sample.dtype))
        with state.untransformed():
            return bool(private.unwrapped(excess).any())


def _has_effect(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether an operator in a run without data draws random numbers, or writes a real tensor."""
    name, schema = op.name(), op._schema.arguments
    if torch.Tag.nondeterministic_seeded in op.tags:
        # Attention has the tag even when its dropout is 0.
        return "attention" not in name or any(type(x) is float and x for x in args)
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    # A batch norm does not declare that it writes its statistics.
    written = ["running_mean"] * ("_norm" in name and given.get("training", False))
    written += [each.name for each in schema if each.alias_info and each.alias_info.is_write]
    return any(
        type(given.get(each)) in (torch.Tensor, torch.nn.Parameter, list) for each in written
    )


def _note_module(thread: int, note: Callable[..., None], module: Any, _inputs: Any) -> None:
    if not torch.compiler.is_compiling() and threading.get_ident() == thread:
        note(module, state.cells_of_running(module))
