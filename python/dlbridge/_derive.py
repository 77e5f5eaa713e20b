"""Evaluating an op's layers in the framework that its function is written in."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from ._arrays import Arrays, Spec
from ._call import Call, Form
from ._inside import Flat, Pullback
from ._native import convert
from ._op import Batch, Derivative, Jvp, Layer, Vjp
from ._state import Journal

# Samples of the first run's results, by position, which a later run has to agree with.
Samples = dict[int, Any]
Checked = Callable[[Arrays, Samples], Arrays]


class ChangedError(RuntimeError):
    """A later run has not agreed with the first."""


class Evaluation:
    def __init__(self, call: Call, constants: Arrays, journal: Journal, depth: int) -> None:
        """`depth` is the number of layers, and 1 more if a pullback is kept."""
        self.call, self.inside = call, call.function.inside
        self.constants, self.journal, self.depth = constants, journal, depth
        self.form: Form | None = None
        # Whether the function may be given the same arrays more than once.
        self.may_repeat = False
        self.are_inputs_copied = False

    def results(self, layers: Sequence[Layer], inputs: Arrays, samples: Samples) -> Arrays:
        if not layers:
            return self._of_the_function(inputs, samples)
        *inner, layer = layers
        if isinstance(layer, Batch):
            return self._batch(functools.partial(self.results, inner), layer, inputs, samples)
        primals, more = inputs[: layer.count], inputs[layer.count :]
        if isinstance(layer, Jvp):
            return self._jvp(inner, layer, primals, more, samples)
        return self._vjp(inner, layer, primals, more, samples, len(layers) < self.depth)

    def with_pullback(
        self, layers: Sequence[Layer], inputs: Arrays, wanted: Sequence[int]
    ) -> tuple[Arrays, Pullback]:
        f = self._of_some(layers, inputs, wanted, {})
        return self.inside.vjp(f, [inputs[at] for at in wanted], False)

    def _writable(self, inputs: Arrays) -> tuple[Arrays, Arrays]:
        """The inputs and the constants for one run of the user's code, which may write them."""
        constants, copy = self.constants, self.inside.copy
        if self.may_repeat and not self.are_inputs_copied:
            inputs = list(map(copy, inputs))
        if self.may_repeat and not self.inside.is_immutable:
            pairs = zip(constants, self.call.constants, strict=True)
            constants = [x if x is given else copy(x) for x, given in pairs]
        return inputs, constants

    def _of_the_function(self, inputs: Arrays, samples: Samples) -> Arrays:
        results, self.form = self.call.evaluate(*self._writable(inputs))
        for at, sample in samples.items():
            if self.inside.differs(results[at], sample):
                raise ChangedError(
                    f"wrap: {self.form.outline.path(at)} has changed when the function was run "
                    "again for a derivative; pass its random numbers and its state as arguments"
                )
        return results

    def _of_some(
        self, layers: Sequence[Layer], inputs: Arrays, positions: Sequence[int], samples: Samples
    ) -> Flat:
        """The layers as a function of the inputs at these positions."""

        def f(values: Arrays) -> Arrays:
            changed = dict(zip(positions, values, strict=True))
            return self.results(
                layers, [changed.get(at, x) for at, x in enumerate(inputs)], samples
            )

        return f

    def _vjp(
        self,
        inner: Sequence[Layer],
        layer: Derivative,
        primals: Arrays,
        seeds: Arrays,
        samples: Samples,
        is_nested: bool,
    ) -> Arrays:
        if self._is_given_by_user(inner):
            return self._by_backward(inner, layer, primals + seeds, {})
        wanted = [primals[at] for at in layer.inputs]
        f = self._of_some(inner, primals, layer.inputs, samples)
        pullback = self.inside.vjp(f, wanted, is_nested)[1]
        return self._or_zeros(pullback(dict(zip(layer.results, seeds, strict=True))), wanted)

    def _or_zeros(self, values: Arrays, likes: Arrays) -> Arrays:
        pairs = zip(values, likes, strict=True)
        return [self.inside.zeros(Spec.of(like), like) if x is None else x for x, like in pairs]

    def _is_given_by_user(self, inner: Sequence[Layer]) -> bool:
        return bool(self.call.function.backward) and all(type(each) is Batch for each in inner)

    def _by_backward(
        self, batches: Sequence[Any], layer: Derivative, inputs: Arrays, samples: Samples
    ) -> Arrays:
        """The user's `backward` is for one call, so the batch is made of its results."""
        if batches:
            *inner, batch = batches
            batch = dataclasses.replace(batch, mapped=batch.mapped + (True,) * len(layer.results))
            each = functools.partial(self._by_backward, inner, layer)
            pairs = zip(self._batch(each, batch, inputs, samples), layer.inputs, strict=True)
            return [x if batch.mapped[at] else self.inside.total(x) for x, at in pairs]
        inputs, constants = self._writable(inputs)
        seeds = dict(zip(layer.results, inputs[layer.count :], strict=True))
        return self.call.gradients(inputs[: layer.count], constants, seeds, layer.inputs)

    def _jvp(
        self,
        inner: Sequence[Layer],
        layer: Derivative,
        primals: Arrays,
        tangents: Arrays,
        samples: Samples,
    ) -> Arrays:
        f = self._of_some(inner, primals, layer.inputs, samples)
        wanted = [primals[at] for at in layer.inputs]
        before, self.may_repeat = self.journal.from_now(), True

        def chosen(values: Arrays) -> Arrays:
            results = f(values)
            return [results[at] for at in layer.results]

        if not self._is_given_by_user(inner):
            try:
                return self.inside.jvp(chosen, wanted, tangents)
            except ChangedError:
                raise
            except Exception:
                before.undo()

        # A vjp is linear in its seeds, and its own vjp is the jvp.
        likes = chosen(wanted)
        before.undo()
        vjp = Vjp(layer.count, layer.inputs, layer.results)
        seeds = self._or_zeros([None] * len(likes), likes)
        pullback = self.inside.vjp(
            lambda seeds: self._vjp(inner, vjp, primals, seeds, samples, True), seeds, True
        )[1]
        return self._or_zeros(pullback(dict(enumerate(tangents))), likes)

    def _batch(self, f: Checked, layer: Batch, inputs: Arrays, samples: Samples) -> Arrays:
        """One call through the framework's own vmap, or else one for each element."""
        count, before, self.may_repeat = len(inputs), self.journal.from_now(), True
        mapped = [*layer.mapped, *[layer.is_of_calls] * len(samples)]
        values = [*inputs, *samples.values()]

        def flat(values: Arrays) -> Arrays:
            return f(values[:count], dict(zip(samples, values[count:], strict=True)))

        # Where no gradient flows, dlbridge makes the copies, as it reuses their memory.
        self.are_inputs_copied = self.depth == 1 and self.inside.has_vmap_that_writes
        try:
            given = values
            if self.are_inputs_copied:
                given = [convert(x, like=x, copy=True) for x in values]
            results = self.inside.vmap(flat, given, mapped, layer.is_of_calls)
            if not layer.is_of_calls or not before.has_drawn_on_host():
                return results
        except ChangedError:
            raise
        except Exception:
            pass

        rows, self.are_inputs_copied = [], False
        for index in range(layer.size):
            if not (layer.is_of_calls and index):
                before.undo()
            pairs = zip(values, mapped, strict=True)
            row = flat([self.inside.element(x, index) if it else x for x, it in pairs])
            # The function may return the same memory for the next element.
            rows.append(list(map(self.inside.copy, row)))
            if self.form and self.call.form is None:
                # The other elements are held to the form of the first.
                self.call.form, self.call.is_foreseen = self.form, True
        if not rows:
            raise ValueError(
                "wrap: the batch is empty, and the function can only be run for each element; "
                "pass returns= to wrap, or leave the call out for an empty batch"
            )
        return [self.inside.stack(list(parts)) for parts in zip(*rows, strict=True)]
