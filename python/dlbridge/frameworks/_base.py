"""The terms in which a framework is described."""

import functools
import importlib
import operator
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from .._arrays import Arrays
from .._errors import failure
from .._inside import Inside
from .._native import DType, Tensor, _Imported, _Importer

if TYPE_CHECKING:
    from .._op import Op

INTEGERS = "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"
FLOATS = "float32", "float64", "float16"
COMPLEX = "complex64", "complex128"

Strides = Literal["any", "non-negative", "dense", "contiguous"]
Takes = Literal["object", "capsule", "legacy capsule", "early capsule"]


class Target(NamedTuple):
    """What a framework needs of a tensor. It gets a copy of one that falls short."""

    strides: Strides = "contiguous"
    alignment: int = 1
    # "assumes none": its arrays are immutable, and it counts on nobody else writing either.
    # "unless overlapping": it makes broadcasts itself, and so knows one when it is given one.
    # "asynchronously": it goes on reading and writing after a call has returned.
    writes: Literal["never", "assumes none", "unless overlapping", "anything", "asynchronously"] = (
        "anything"
    )
    # None stands for all.
    dtypes: Sequence[object] | None = None
    devices: Sequence[object] | None = None
    ranks: tuple[int, int] = 0, 64


class Refused(NamedTuple):
    """Why the instances of a class cannot be imported."""

    what: str
    remedy: str
    # Whether they are plain arrays to their own framework, as traced values are.
    is_opaque: bool = False


class Framework:
    """What differs between frameworks. The members here are right for most."""

    # What people also call it.
    nicknames: Sequence[str] = ()

    # Its classes are known by name. Those in `arrays` are imported by `read`, and those in `tables`
    # as `Tables` says. Any other is left to the protocols.
    arrays: Sequence[str] = ()
    tables: Sequence[str] = ()
    refused: Mapping[str, Refused] = {}

    # None if it cannot be given tensors.
    target: Target | None = None
    # What it needs instead if it does not `admit` a tensor.
    fallback: Target | None = None
    # Whether `receive` gets a `Tensor`, or a DLPack capsule. In an early one, a bool has one bit.
    takes: Takes = "object"
    # Why it always makes a copy of its own, if it does.
    copies: str | None = None

    # Whether `cross` records a gradient.
    has_autograd = False

    def __init__(self, name: str) -> None:
        self.name = name

    def overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Framework, method)

    @functools.cached_property
    def is_immutable(self) -> bool:
        return self.target is not None and self.target.writes == "assumes none"

    def read(self, array: Any, via: _Importer) -> _Imported:
        return via.dlpack(array)

    def device_of(self, array: Any) -> object:
        """Where an array lives, as `device=` takes it, or None. Nothing is exported to find out."""
        return array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else None

    def admits(self, dtype: DType, device: str, size: int) -> bool:
        """Whether `target` is all that such a tensor has to meet. It may raise a `refusal`."""
        return True

    def receive(self, tensor: Any, like: Any) -> Any:
        """Its own array. `like` is the array or the module that the caller pointed at, or None."""
        raise NotImplementedError

    def finish_work(self) -> None:
        """For one that releases host memory while queued work still needs it: waits for that."""

    def is_like_received(self, array: Any, like: Any) -> bool:
        """Whether one of its arrays is of the kind that `receive` makes."""
        return True

    # On a GPU, the host waits before `receive`, unless the framework has these.

    def current_stream(self, gpu: int) -> object:
        """Its allocator must reuse memory only in the order of its streams."""
        raise NotImplementedError

    def block_of(self, array: Any) -> tuple[object, int] | None:
        """The allocation that an array keeps, as an object that lives as long, and its bytes."""
        return None

    def empty(self, shape: tuple[int, ...], dtype: DType, gpu: int) -> Any:
        """A contiguous array that is yet to be written, or None if that cannot be asked for."""
        return None

    # On any other accelerator, the framework makes the copies. Devices have dlbridge's names.

    def has_device(self, device: str, dtype: str = "uint8") -> bool:
        """Whether it can have such arrays there. One that ever says so needs `from_host`."""
        return False

    def default_device(self) -> str | None:
        """Where it puts what comes from a device that it lacks, if that is such an accelerator."""
        return None

    def device_named(self, device: Any) -> str | None:
        """What one of its own names or objects for a device stands for."""
        return None

    def to_host(self, array: Any) -> Any:
        """A finished copy of the elements as they lie in memory, in a form that `asarray` takes."""
        try:
            return array.__dlpack__(max_version=(1, 0), dl_device=(1, 0))
        except (AttributeError, BufferError, NotImplementedError, TypeError, ValueError) as error:
            raise refusal(
                f"dlbridge has no driver for the device of this {type(array).__name__}, which "
                "makes no copy on the host either; use the framework that owns it"
            ) from error

    def from_host(self, tensor: Tensor, device: str, like: Any) -> Any:
        """Its own array, with a finished copy of a contiguous tensor. `like` is one of its arrays
        on that device, or None."""
        raise NotImplementedError

    def wait_for(self, array: Any) -> None:
        """Until its queued work on an array is done, if exporting that has not seen to it."""

    # For `wrap`.

    def inside(self) -> type[Inside]:
        """How a function that is written in it is run and differentiated."""
        return Inside

    def cross(self, op: "Op", operands: Sequence[Any]) -> Arrays:
        """The results of `op`, recorded so that its transformations reach the op's derivatives."""
        raise NotImplementedError

    def apart(self, new: Arrays, old: Sequence[Any]) -> Arrays:
        """`new`, with copies of those that its autograd must not find in shared memory."""
        return new

    def is_recording(self, array: Any) -> bool:
        """Without `has_autograd`: whether an autograd of its own has to see this use of `array`."""
        is_tracked = getattr(array, "stop_gradient", None) is False
        if not is_tracked and getattr(array, "requires_grad", None) is not True:
            return False
        return bool(getattr(sys.modules.get(self.name), "is_grad_enabled", lambda: True)())


class Tables(Framework):
    """A library of data frames. They are imported by `__array__`, which hides missing values."""

    # Its way to replace missing values.
    remedy: str

    def device_of(self, array: Any) -> object:
        return "cpu"

    def columns(self, table: Any) -> list[Any]:
        """Those of a frame, or else the one that it is."""
        raise NotImplementedError

    def plain_kind(self, table: Any, may_mix: bool) -> str | None:
        """NumPy's letter for the dtype of its `to_numpy`, if that surely hides and rounds nothing.
        Unless it `may_mix`, all columns must have that dtype."""
        return None

    def plain_array(self, table: Any) -> Any:
        """The `to_numpy` of a table that has such a kind."""
        return table.to_numpy()

    def as_rows(self, table: Any) -> list[Any] | None:
        """A column of Python's lists, of arrays or of integers that NumPy lacks, as a list."""
        return None

    def as_arrow(self, table: Any) -> Any:
        """An Arrow column for it, where that does better than its `__array__`, or else None."""
        raise NotImplementedError

    def require_nulls_as_nan(self, column: Any) -> None:
        """That Arrow column has nulls. Refuses it unless its `__array__` would write NaN."""
        raise NotImplementedError

    def has_nulls(self, column: Any) -> bool:
        raise NotImplementedError

    def present(self, column: Any) -> Any:
        """A flat column of the values that are not missing."""
        raise NotImplementedError

    def rounds_as_float(self, column: Any, bits: int) -> bool:
        """Whether whole numbers that NumPy has no type for would lose digits as such floats."""
        return False


def refusal(cause: str) -> BufferError:
    return failure(BufferError, cause)


def lazy_import(name: str) -> Any:
    """Stands for a module, which is imported when one of its members is first used."""
    load = functools.cache(lambda: importlib.import_module(name))

    class LazyModule:
        def __getattribute__(self, member: str) -> Any:
            # `isinstance` asks for this.
            return LazyModule if member == "__class__" else getattr(load(), member)

    return LazyModule()


def private(module: object, path: str, otherwise: Any) -> Any:
    """What a framework does not promise to keep. docs/private-apis.md lists all of them."""
    try:
        return operator.attrgetter(path)(module)
    except AttributeError:
        return otherwise
