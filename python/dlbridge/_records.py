"""What is remembered of a run, under its ticket, for the derivatives that may follow."""

import functools
import itertools
import sys
import threading
import weakref
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from ._arrays import Spec
from ._inside import Pullback
from ._native import Tensor, _gpu_of, asarray, empty
from ._op import Op
from ._state import Changes

# Nothing tells when compiled code is done with a ticket, so its records are kept up to this size.
_CACHE_BYTES = 256 << 20
_BYTES_OF_A_RECORD = 16 << 10


@dataclass(eq=False)
class Record:
    op: Op
    # The state that the run has changed, as it was before.
    changes: Changes
    # The modules' attributes, which may be set to others before a derivative is taken.
    settings: Changes
    samples: dict[int, Tensor] = field(default_factory=dict)
    # For the inputs that the op expects, which are like these.
    pullback: Pullback | None = None
    inputs: list[Spec] = field(default_factory=list)
    is_compiled: bool = False

    def size(self) -> int:
        state = sum(cell.size_of(value) for cell, value in self.changes)
        state += sum(sys.getsizeof(entries) for _, entries in self.settings)
        return _BYTES_OF_A_RECORD + state + sum(each.nbytes for each in self.samples.values())


class _Cache:
    def __init__(self) -> None:
        self.records: OrderedDict[int, tuple[Record, int]] = OrderedDict()
        self.size, self.lock = 0, threading.RLock()

    def add(self, number: int, record: Record) -> None:
        with self.lock:
            self.records[number] = record, (size := record.size())
            self.size += size
            while self.size > _CACHE_BYTES and len(self.records) > 1:
                self.size -= self.records.popitem(last=False)[1][1]

    def take(self, number: int) -> Record | None:
        """One that has no state to replay is needed only to check the first derivative."""
        with self.lock:
            record, size = self.records.get(number, (None, 0))
            if record and not record.changes:
                del self.records[number]
                self.size -= size
            return record


# Each with a reference to its ticket, whose callback removes it.
_held: dict[int, tuple[Record, object]] = {}
_cache = _Cache()
_numbers = itertools.count()


def _compare_with_first(record: Record, is_staged: bool) -> None:
    call = record.op.call
    first = call.first_record or record
    is_alike = (
        is_staged
        and not (call.do_runs_differ or record.changes or record.samples)
        and (first.op.calls, len(first.settings)) == (record.op.calls, len(record.settings))
        and all(cell.holds(value) for cell, value in first.settings)
    )
    call.do_runs_differ, call.first_record = not is_alike, first if is_alike else None


def new_number(needs_record: bool) -> int:
    """The lowest bit outlasts the record, and says whether a derivative can do without it."""
    return (next(_numbers) % ((1 << 30) - 1) + 1) * 2 + needs_record


def issue(record: Record, is_staged: bool) -> Tensor:
    """A ticket for `record`, which lives as long as this very object unless the run `is_staged`."""
    number = new_number(bool(record.changes))
    ticket = empty(record.op.calls, "int32").fill(number)
    _compare_with_first(record, is_staged)
    if is_staged:
        _cache.add(number, record)
    else:
        _held[number] = record, weakref.ref(ticket, functools.partial(_held.pop, number))
    return ticket


def redeem(ticket: Any, op: Op) -> Record | None:
    """The record of the run that `op` is a derivative of, if it is there and fits."""
    first: Record | None = op.call.first_record
    # Reading a ticket on a GPU waits for all that is queued before it.
    if first and first.op.calls == op.calls and _gpu_of([ticket]):
        return first
    numbers = set(asarray(ticket).flatten().tolist())
    if len(numbers) == 1:
        (number,) = numbers
        record = _held[number][0] if number in _held else _cache.take(number)
        if record and record.op.calls == op.calls:
            return record
    if any(number % 2 for number in numbers):
        raise RuntimeError(
            "wrap: the random numbers and the state that the function had are no longer known; "
            "take the derivative after fewer calls, or pass them as arguments"
        )
    return None
