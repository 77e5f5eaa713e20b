# The docstrings here are also those at run time: build.rs compiles them into the module.

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import EllipsisType, ModuleType
from typing import (
    Any,
    ClassVar,
    Literal,
    Protocol,
    SupportsIndex,
    TypeAlias,
    TypeVar,
    final,
    overload,
)

from typing_extensions import Buffer, CapsuleType, Never, Self

from ._array_types import _JaxArray, _NumPyArray, _TorchTensor

__all__ = [
    "_C_API",
    "CopyRequiredError",
    "CudaError",
    "DType",
    "Explanation",
    "Tensor",
    "_AxisError",
    "_Imported",
    "_Importer",
    "_NotAProducerError",
    "_NotInPlaceError",
    "_Operator",
    "_Outline",
    "_PlainStep",
    "__version__",
    "_call_on",
    "_call_plainly",
    "_convert_tree",
    "_flatten",
    "_give",
    "_give_back",
    "_gpu_of",
    "_has_exact_floats",
    "_is_idle",
    "_is_tensor",
    "_open_shared",
    "_register",
    "_set_built_in",
    "_unpickle",
    "_xla_handlers",
    "allclose",
    "array_equal",
    "asarray",
    "concat",
    "convert",
    "empty",
    "explain",
    "framework_of",
    "from_dlpack",
    "frombytes",
    "get_num_threads",
    "release_cached_memory",
    "set_num_threads",
    "stack",
    "zeros",
]
__version__: str
_C_API: CapsuleType

# Other frameworks' tensors, dtypes, devices and streams have no common type to name.
_ArrayLike: TypeAlias = object
_DTypeLike: TypeAlias = object
_DeviceLike: TypeAlias = object
_StreamLike: TypeAlias = object
_Shape: TypeAlias = SupportsIndex | Iterable[SupportsIndex]
_Index: TypeAlias = SupportsIndex | slice | EllipsisType | None
_Out = TypeVar("_Out")

# `like=` is told by a member that only one framework's arrays have. The class of a framework that
# is not installed would be Any, and so would match every other's arrays too.
class _OfNumPy(Protocol):
    @property
    def __array_struct__(self) -> object: ...

class _OfTorch(Protocol):
    def untyped_storage(self) -> object: ...

class _OfJax(Protocol):
    @property
    def addressable_shards(self) -> object: ...

class _OfArrayApi(Protocol):
    def __array_namespace__(self) -> object: ...

_StandardArray = TypeVar("_StandardArray", bound=_OfArrayApi)
# An ndarray's type has Any in it. mypy then gives Any, unless all the overloads that match agree on
# the type of `like`, which they do as `T | None`.
_AnyOfNumPy = TypeVar("_AnyOfNumPy", bound=_OfNumPy)
_AnyLike = TypeVar("_AnyLike")

class CopyRequiredError(BufferError, ValueError):
    """Only a copy would do, and `copy=False` or an `out=` argument rules one out.

    The message gives the reason. It is both a `BufferError` and a `ValueError`.
    """

class CudaError(RuntimeError, BufferError):
    """The CUDA driver is missing, or one of its calls failed.

    It is both a `RuntimeError` and a `BufferError`.
    """

class _AxisError(IndexError, ValueError): ...
class _NotAProducerError(TypeError, AttributeError): ...

class _NotInPlaceError(CopyRequiredError):
    def add_note(self, note: str, /) -> None: ...

@final
class DType:
    """The type of a tensor's elements.

    It prints as its NumPy or ml_dtypes name, and equals that name and the matching dtypes of
    NumPy and torch.

    Args:
        dtype: A name such as "float32", "bfloat16", "float8_e4m3fn" or "int4", any framework's
            dtype, or one of Python's `bool`, `int`, `float` and `complex`. Every `dtype` argument
            of this package takes the same, or a `DType`.

    Raises:
        TypeError: If it is none of those.

    Example:
        >>> half = dlbridge.DType("bfloat16")
        >>> half.bits, str(half), half == "bfloat16"
        (16, 'bfloat16', True)
    """
    def __new__(cls, dtype: _DTypeLike, /) -> Self: ...
    @property
    def name(self) -> str:
        """What it prints as, such as "float32"."""
    @property
    def kind(self) -> str:
        """NumPy's letter for it, such as "f". It is "V" for a type that NumPy itself lacks."""
    @property
    def bits(self) -> int:
        """The bits that one element takes, lanes and padding included."""
    @property
    def lanes(self) -> int:
        """How many scalars make one element: 4 for "float32x4", and 1 for a plain type."""
    @property
    def padded(self) -> bool:
        """Whether an element is filled up to whole bytes, as ml_dtypes stores its int4."""
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...

@final
class Explanation:
    """What `convert` would do, and why. `explain` returns it."""
    @property
    def copies(self) -> bool:
        """Whether the target would get a copy, and not the same memory."""
    @property
    def reason(self) -> str:
        """Why it would or would not be a copy, in words."""

@final
class _Imported:
    def copied(self, reason: str, /) -> _Imported: ...
    def readonly(self) -> _Imported: ...
    def reshaped(self, shape: Sequence[int], /) -> _Imported: ...

@final
class _Operator:
    @property
    def key(self) -> str: ...
    @property
    def name(self) -> str: ...
    def run(
        self, args: Sequence[object], specs: Sequence[tuple[Sequence[int], _DTypeLike]], /
    ) -> list[Tensor]: ...
    def __call__(self, /, *args: object, **kwargs: object) -> Never: ...

# The protocols by which a `Framework` can import one array.
@final
class _Importer:
    # With `holds_array`, the array is kept as well as its capsule.
    def dlpack(
        self, array: object, /, *, stream: object = None, holds_array: bool = False
    ) -> _Imported: ...
    def capsule(self, capsule: object, /) -> _Imported: ...
    def buffer(self, exporter: object, /) -> _Imported: ...
    def arrow(self, column: object, /) -> _Imported: ...
    def interface(self, holder: object, interface: dict[str, Any], /) -> _Imported: ...
    def cuda_interface(self, array: object, /, dtype: _DTypeLike | None = None) -> _Imported: ...

@final
class _Outline:
    @property
    def leaf_count(self) -> int: ...
    def path(self, position: int, /) -> str: ...
    def filled(self, leaves: Sequence[Any], /) -> Any: ...
    def others(self) -> list[Any]: ...
    def with_others(self, others: list[Any], /) -> _Outline: ...
    def key(self) -> tuple[Any, ...] | None: ...
    def leaves_in(
        self,
        tree: object,
        split: Callable[[Any], Any],
        is_partial: bool,
        is_same: Callable[[Any, Any], bool] | None,
        /,
    ) -> list[tuple[int, Any]]: ...

@final
class _PlainStep:
    @property
    def wanted(self) -> tuple[int, ...]: ...
    @property
    def compiled(self) -> object: ...
    @property
    def shares(self) -> bool: ...
    def forward(self, operands: tuple[Any, ...], /) -> tuple[list[Any], Any]: ...
    def backward(
        self, operands: Sequence[Any], seeds: dict[int, Any], pullback: object, /
    ) -> list[Any]: ...
    def general(self, operands: Sequence[Any], /) -> Any: ...

@final
class Tensor:
    """A strided array on any device, shared with the framework that it came from.

    `asarray`, `from_dlpack`, `empty` and `zeros` make one, and `convert` gives it to a framework.
    It keeps its source's memory alive, and sees writes to it.

    An index holds integers, slices, `...` and None, as in NumPy, and gives a view. Assigning to
    one broadcasts and casts the value. There is no arithmetic, and tensors with axes compare by
    identity: use `array_equal` for their values.

    Example:
        >>> grid = dlbridge.zeros((2, 3), "int16")
        >>> grid[:, ::2] = [1, 2]
        >>> grid[0, ::-1]
        Tensor([2, 0, 1], shape=[3], dtype=int16, device=cpu)
    """

    __dlpack_c_exchange_api__: ClassVar[CapsuleType]
    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis."""
    @property
    def strides(self) -> tuple[int, ...]:
        """The distance between neighbours along each axis, in elements and not in bytes."""
    @property
    def ndim(self) -> int:
        """The number of axes."""
    @property
    def size(self) -> int:
        """The number of elements."""
    @property
    def nbytes(self) -> int:
        """The bytes that the elements would take if they were contiguous."""
    @property
    def dtype(self) -> DType:
        """The type of the elements."""
    @property
    def device(self) -> str:
        """Where the elements live, such as "cpu", "cuda:0" or, if pinned, "cuda_host:0"."""
    @property
    def data_ptr(self) -> int:
        """The first element's address. On oneAPI and on a device without addresses, its buffer."""
    @property
    def byte_offset(self) -> int:
        """How far into such a buffer the first element lies. It is 0 on the host, CUDA and ROCm."""
    @property
    def __numpy_dtype__(self) -> Any: ...
    @property
    def readonly(self) -> bool:
        """Whether the elements must not be written. Views inherit this, and copies do not."""
    @property
    def is_contiguous(self) -> bool:
        """Whether the elements lie in row-major order without gaps."""
    @property
    def is_shared(self) -> bool:
        """Whether it is in shared memory, so that multiprocessing sends it without a copy."""
    @property
    def T(self) -> Tensor:
        """A view with the axes in reverse order."""
    def __getitem__(self, key: _Index | tuple[_Index, ...], /) -> Tensor: ...
    def __setitem__(self, key: _Index | tuple[_Index, ...], value: _ArrayLike, /) -> None: ...
    def __delitem__(self, key: Never, /) -> None: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Tensor]: ...
    def __reversed__(self) -> Iterator[Tensor]: ...
    def __bool__(self) -> bool: ...
    def __int__(self) -> int: ...
    def __float__(self) -> float: ...
    def __complex__(self) -> complex: ...
    def __index__(self) -> int: ...
    def __bytes__(self) -> bytes: ...
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...
    def __contains__(self, value: object, /) -> bool: ...
    def reshape(self, *shape: _Shape, copy: bool | None = None) -> Tensor:
        """The elements in another shape: a view where one exists, and otherwise a copy.

        Args:
            *shape: The extents, one by one or as a sequence. One may be -1, and is worked out.
            copy: None shares if it can, True always copies, and False shares or raises.

        Raises:
            ValueError: If the shape has another number of elements.
            CopyRequiredError: If there is no such view, and `copy` is False.

        Example:
            >>> dlbridge.asarray([1, 2, 3, 4]).reshape(2, -1).tolist()
            [[1, 2], [3, 4]]
        """
    def flatten(self, start: int = 0, end: int = -1, *, copy: bool | None = None) -> Tensor:
        """Merges a run of axes into one: a view where one exists, and otherwise a copy.

        Args:
            start: The first axis to merge.
            end: The last axis to merge. Negative axes count from the end.
            copy: None shares if it can, True always copies, and False shares or raises.

        Raises:
            CopyRequiredError: If there is no such view, and `copy` is False.

        Example:
            >>> dlbridge.zeros((2, 3, 4)).flatten(1).shape
            (2, 12)
        """
    def ravel(self) -> Tensor:
        """The elements along one axis without gaps: the same memory if it has none, or a copy.

        Example:
            >>> dlbridge.asarray([[1, 2], [3, 4]]).T.ravel().tolist()
            [1, 3, 2, 4]
        """
    def permute(self, *axes: _Shape) -> Tensor:
        """A view with the axes in another order.

        Args:
            *axes: Every axis once, one by one or as a sequence. Axis `i` of the view is axis
                `axes[i]` of this tensor. Negative axes count from the end.

        Example:
            >>> dlbridge.zeros((8, 32, 32, 3)).permute(0, 3, 1, 2).shape
            (8, 3, 32, 32)
        """
    def squeeze(self, axis: SupportsIndex | None = None) -> Tensor:
        """A view without an axis of extent 1.

        Args:
            axis: The axis to remove. None removes all whose extent is 1.

        Raises:
            ValueError: If that axis has another extent.

        Example:
            >>> column = dlbridge.zeros((1, 3, 1))
            >>> column.squeeze(0).shape, column.squeeze().shape
            ((3, 1), (3,))
        """
    def unsqueeze(self, axis: SupportsIndex) -> Tensor:
        """A view with a new axis of extent 1.

        Args:
            axis: Its position among the view's axes, so -1 puts it last.

        Example:
            >>> dlbridge.zeros((2, 3)).unsqueeze(-1).shape
            (2, 3, 1)
        """
    def broadcast_to(self, shape: _Shape) -> Tensor:
        """A view that repeats the elements to fill a shape, by NumPy's rules.

        If it does repeat any, `fill`, `copy_from` and assignment refuse to write it.

        Args:
            shape: The view's shape.

        Raises:
            ValueError: If the tensor does not broadcast to it.

        Example:
            >>> dlbridge.asarray([1, 2]).broadcast_to((2, 2)).tolist()
            [[1, 2], [1, 2]]
        """
    def view(self, dtype: _DTypeLike) -> Tensor:
        """A view of the same bytes as another dtype. To keep the values, use `astype`.

        Args:
            dtype: The view's dtype. If its size differs, so does the last extent.

        Raises:
            ValueError: If the size differs, and the last axis has gaps or does not divide evenly.

        Example:
            >>> hex(dlbridge.asarray([1.0], dtype="float32").view("uint32").item())
            '0x3f800000'
        """
    def contiguous(self, *, stream: _StreamLike | None = None) -> Tensor:
        """The same memory if it is in row-major order without gaps, and otherwise a copy that is.

        Args:
            stream: The CUDA stream to work on: a framework's stream object, or its number.

        Example:
            >>> columns = dlbridge.zeros((2, 3)).T
            >>> columns.strides, columns.contiguous().strides
            ((1, 3), (2, 1))
        """
    def aligned(self, alignment: int) -> Tensor:
        """The same memory if its address is a multiple of `alignment`, else a copy whose is.

        Args:
            alignment: A number of bytes, which must be a power of two.

        Example:
            >>> dlbridge.zeros(8)[1:].aligned(64).data_ptr % 64
            0
        """
    def copy(self, *, stream: _StreamLike | None = None) -> Tensor:
        """A contiguous, writable copy.

        Args:
            stream: The CUDA stream to work on: a framework's stream object, or its number.

        Example:
            >>> original = dlbridge.asarray([1, 2])
            >>> original.copy().fill(0).tolist(), original.tolist()
            ([0, 0], [1, 2])
        """
    def astype(
        self,
        dtype: _DTypeLike,
        *,
        order: str | None = None,
        copy: bool | None = None,
        stream: _StreamLike | None = None,
    ) -> Tensor:
        """The values as a dtype: the same memory if it has that one, and otherwise a copy.

        Floats round once, to nearest even. Into integers they truncate and saturate, and NaN gives
        0. Integers wrap into narrower ones.

        Args:
            dtype: The result's dtype.
            order: For code that was written for NumPy: "C", "F", or "K" or "A" for any layout. With
                it, `copy=False` has NumPy's meaning too, and copies if it must.
            copy: None shares if it can, True always copies, and False shares or raises.
            stream: The CUDA stream to work on: a framework's stream object, or its number.

        Raises:
            TypeError: If there is no such cast, as from complex to real.
            CopyRequiredError: If the dtype differs, and `copy` is False.

        Example:
            >>> dlbridge.asarray([-1.9, 300.0]).astype("int8").tolist()
            [-1, 127]
        """
    def to(
        self, device: _DeviceLike, *, copy: bool | None = None, stream: _StreamLike | None = None
    ) -> Tensor:
        """The values on a device: the same memory if it is there, and otherwise a copy.

        Args:
            device: A name such as "cpu", "cuda" or "cuda:0", or a framework's device object.
            copy: None shares if it can, True always copies, and False shares or raises.
            stream: The CUDA stream to work on: a framework's stream object, or its number.

        Raises:
            CopyRequiredError: If the values have to move, and `copy` is False.
            CudaError: If the copy needs CUDA, and there is no driver or it fails.
            BufferError: If dlbridge cannot copy from or to that kind of device.

        Example:
            >>> tensor = dlbridge.zeros(3)
            >>> tensor.to("cpu").data_ptr == tensor.data_ptr
            True
        """
    def pin_memory(self) -> Tensor:
        """The values in pinned host memory, as `to("cuda_host")` gives them.

        torch's `DataLoader` calls this for each batch if it has `pin_memory=True`.

        Raises:
            CudaError: If there is no driver, or it fails.

        Example:
            >>> dlbridge.zeros(3).pin_memory().device  # doctest: +SKIP
            'cuda_host:0'
        """
    def copy_from(self, src: _ArrayLike, *, stream: _StreamLike | None = None) -> Self:
        """Overwrites the elements in place, as `tensor[...] = src` does.

        Args:
            src: Anything that `asarray` takes. It is broadcast and cast, and may overlap the
                tensor.
            stream: The CUDA stream to work on: a framework's stream object, or its number.

        Returns:
            This tensor.

        Raises:
            ValueError: If `src` does not broadcast to the shape, or the tensor is read-only or
                overlaps itself. Nothing has been written then.

        Example:
            >>> dlbridge.empty((2, 2)).copy_from([1, 2]).tolist()
            [[1.0, 2.0], [1.0, 2.0]]
        """
    def fill(self, value: complex | _ArrayLike, *, stream: _StreamLike | None = None) -> Self:
        """Sets every element to one number, in place.

        Args:
            value: A Python number or a 0-d array. It is cast to the tensor's dtype.
            stream: The CUDA stream to work on: a framework's stream object, or its number.

        Returns:
            This tensor.

        Raises:
            ValueError: If `value` is NaN or out of range for an integer dtype, or the tensor is
                read-only or overlaps itself.

        Example:
            >>> dlbridge.empty(3, "uint8").fill(7).tolist()
            [7, 7, 7]
        """
    def synchronize(self) -> None:
        """Waits until the GPU work that is known to use the tensor is done.

        dlbridge waits by itself before it reads on the host. This is for code that already holds
        the address, such as a NumPy array over pinned memory. With no such work it returns at once.

        Example:
            >>> dlbridge.zeros(3).synchronize()
        """
    def tolist(self) -> Any:
        """The values as nested lists of Python numbers, from the CPU or a CUDA device.

        Returns:
            One level of lists for each axis, so a 0-d tensor gives a bare number. An element of a
            vector dtype is a list of its lanes.

        Example:
            >>> dlbridge.asarray([[1, 2], [3, 4]]).T.tolist()
            [[1, 3], [2, 4]]
        """
    def item(self) -> Any:
        """The only element, as a Python number, or for a vector dtype a list of its lanes.

        Raises:
            ValueError: If the tensor does not have exactly one element.

        Example:
            >>> dlbridge.asarray([[1.5, 2.5]])[0, 1].item()
            2.5
        """
    def tobytes(self, *, stream: _StreamLike | None = None) -> bytes:
        """A copy of the elements in row-major order, as the bytes that `frombytes` takes.

        Args:
            stream: The CUDA stream to work on: a framework's stream object, or its number.

        Example:
            >>> dlbridge.asarray([[65, 66], [67, 68]], dtype="uint8").T.tobytes()
            b'ACBD'
        """
    def share_memory(self) -> Tensor:
        """The same memory if it is shared memory, and otherwise a contiguous copy there.

        The result and its views cross `multiprocessing` over the same pages.

        Raises:
            OSError: If the memory cannot be made, as when file descriptors have run out.
            BufferError: If the system is not Linux.

        Example:
            >>> private = dlbridge.zeros(3)
            >>> private.share_memory().is_shared, private.is_shared
            (True, False)
        """
    def _shared_place(self) -> tuple[int, int] | None: ...
    def __reduce_ex__(self, protocol: SupportsIndex, /) -> tuple[Any, ...]: ...
    def __copy__(self) -> Tensor: ...
    def __deepcopy__(self, memo: object, /) -> Tensor: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> CapsuleType:
        """Exports a DLPack capsule, as the array API standard describes.

        A framework's `from_dlpack` calls this. `convert` also knows what each framework can share.

        Args:
            stream: The number of the consumer's stream, which is made to wait for the tensor's
                queued work. -1 orders nothing. It must be None on the CPU.
            max_version: The newest DLPack version that the consumer reads. None or a major version
                of 0 gives a legacy capsule, which gets a copy of a read-only tensor.
            dl_device: DLPack's type and index of the device that the consumer wants it on.
            copy: None shares if it can, True always copies, and False shares or raises.

        Example:
            >>> capsule = dlbridge.asarray([1, 2]).__dlpack__(max_version=(1, 0))
            >>> dlbridge.from_dlpack(capsule).tolist()
            [1, 2]
        """
    def __dlpack_device__(self) -> tuple[int, int]:
        """DLPack's type and index of the tensor's device.

        Example:
            >>> dlbridge.zeros(3).__dlpack_device__()
            (1, 0)
        """
    @property
    def __array_interface__(self) -> dict[str, Any]:
        """NumPy's array interface, version 3. Only host tensors of NumPy's own dtypes have it."""
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """The CUDA array interface, version 3. Only CUDA tensors have it.

        It waits for the tensor's queued work, since some consumers ignore the stream that it names.
        """
    def __arrow_c_array__(
        self, requested_schema: object | None = None
    ) -> tuple[CapsuleType, CapsuleType]:
        """Exports an Arrow column whose rows are the first axis.

        Each further axis becomes a fixed-size list. Contiguous host memory is shared, unless it
        holds bools or is cast.

        Args:
            requested_schema: A capsule with the type that the consumer would like.

        Returns:
            The capsules of the schema and the array.

        Raises:
            BufferError: If the tensor is 0-d, or Arrow lacks its dtype.

        Example:
            >>> import pyarrow as pa
            >>> pa.array(dlbridge.asarray([[1, 2], [3, 4]])).to_pylist()
            [[1, 2], [3, 4]]
        """
    def __arrow_c_device_array__(
        self, requested_schema: object | None = None, **kwargs: object
    ) -> tuple[CapsuleType, CapsuleType]:
        """Like `__arrow_c_array__`, but CUDA memory stays on its GPU unless a type is requested.

        The host waits for the tensor's pending work, so the array has no event.

        Args:
            requested_schema: A capsule with the type that the consumer would like.
            **kwargs: Later options of the protocol, which must be None.

        Example:
            >>> schema, array = dlbridge.asarray([1, 2]).__arrow_c_device_array__()
        """
    def __arrow_array__(self, type: object | None = None) -> Any:
        """The column on the host, for `pyarrow.array`, which mostly cannot use a GPU's memory.

        Args:
            type: The type of pyarrow's that it is to have.

        Example:
            >>> import pyarrow as pa
            >>> pa.array(dlbridge.asarray([1, 2]), pa.float32()).to_pylist()
            [1.0, 2.0]
        """
    def __array__(self, dtype: _DTypeLike | None = None, copy: bool | None = None) -> _NumPyArray:
        """The tensor as a NumPy array. NumPy calls this where the buffer protocol will not do.

        Args:
            dtype: The array's dtype. One that dlbridge does not know is left for NumPy to cast to.
            copy: None shares if it can, True always copies, and False shares or raises.

        Example:
            >>> dlbridge.asarray([1, 2]).__array__("float32")
            array([1., 2.], dtype=float32)
        """
    if sys.version_info >= (3, 12):
        def __buffer__(self, flags: int, /) -> memoryview: ...
        def __release_buffer__(self, buffer: memoryview, /) -> None: ...

def from_dlpack(
    x: object,
    /,
    *,
    device: _DeviceLike | None = None,
    copy: bool | None = None,
    stream: _StreamLike | None = None,
) -> Tensor:
    """Takes a framework's tensor as a `Tensor`, sharing its memory if it can.

    Args:
        x: A framework's tensor, any other object with `__dlpack__`, or an unused DLPack capsule.
            `asarray` takes more.
        device: Where the result is to be, such as "cpu" or "cuda:0". By default, where `x` is.
        copy: None shares if it can, True always copies, and False shares or raises.
        stream: The CUDA stream that will use the result, and so is made to wait for the work queued
            on `x`: a framework's stream object, or its number. -1 orders nothing.

    Raises:
        TypeError: If `x` is none of those.
        BufferError: If it cannot be exchanged, as a sparse array or a used capsule cannot.
        CopyRequiredError: If only a copy would do, and `copy` is False.

    Example:
        >>> import numpy as np
        >>> array = np.ones(3)
        >>> dlbridge.from_dlpack(array).data_ptr == array.ctypes.data
        True
    """

def asarray(
    x: _ArrayLike,
    /,
    *,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
    copy: bool | None = None,
) -> Tensor:
    """Takes anything array-like as a `Tensor`, sharing its memory if it can.

    Args:
        x: What `from_dlpack` takes, a buffer, an Arrow column, a number, nested sequences, or an
            object with `__array__`, `__array_interface__` or `__cuda_array_interface__`.
        dtype: The dtype to cast to. By default that of `x`, or for Python values the one that NumPy
            would give them.
        device: Where the result is to be, such as "cpu" or "cuda:0". By default, where `x` is.
        copy: None shares if it can, True always copies, and False shares or raises.

    Raises:
        BufferError: If `x` cannot be exchanged, as strings and sparse arrays cannot.
        CopyRequiredError: If only a copy would do, and `copy` is False.

    Example:
        >>> dlbridge.asarray([[1, 2], [3, 4]], dtype="uint8")
        Tensor([[1, 2], [3, 4]], shape=[2, 2], dtype=uint8, device=cpu)
    """

@overload
def convert(
    x: _ArrayLike,
    to: Literal["numpy"],
    *,
    like: None = None,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
    copy: bool | None = None,
    allow_readonly: bool = False,
    contiguous: bool = False,
    narrow: bool = False,
) -> _NumPyArray:
    """Gives `x` to a framework: shared if that is safe, and otherwise copied once.

    Sharing is safe if both sides agree on whether the memory can change: NumPy and torch do, torch
    and JAX do not. `explain` tells whether there would be a copy, and why. Pass exactly one of `to`
    and `like`.

    Args:
        x: Anything that `asarray` takes.
        to: The framework's module, or its name: "numpy", "torch", "jax", "cupy", "tensorflow",
            "mxnet", "dgl", "pyarrow", "tvm_ffi", "megengine", "megenginelite", "onnxruntime",
            "mlx", "dlbridge", or one that `register` has added.
        like: An array whose framework and device the result is to have. Its dtype is not used.
        dtype: The dtype to cast to, within the one copy. By default, that of `x`.
        device: Where the result is to be, such as "cpu" or "cuda:0". By default where `like` is, or
            else where `x` is if the framework has that device. "cuda" is the framework's current
            GPU.
        copy: None shares if that is safe, and True always copies. False shares even if the two
            sides disagree, or raises.
        allow_readonly: Whether to share read-only or immutable memory even with a framework that
            could write it, as torch can. You must then not write the result.
        contiguous: Whether the result must be in row-major order without gaps.
        narrow: Whether a 64-bit dtype that the framework lacks becomes its 32-bit one. Every cast
            is then checked, also one to `dtype`.

    Returns:
        `x` itself if it is already what was asked for, with its autograd history. Otherwise an
        array of the framework's plain type, even if `like` is of a subclass.

    Raises:
        CopyRequiredError: If only a copy would do, and `copy` is False.
        BufferError: If `x` cannot be exchanged, or the framework lacks its dtype.
        ValueError: If there is no such framework, or `narrow` finds a value that does not fit.

    Example:
        >>> import numpy as np
        >>> import torch
        >>> array = np.zeros(3, np.float32)
        >>> dlbridge.convert(array, "torch").add_(1)
        tensor([1., 1., 1.])
        >>> array
        array([1., 1., 1.], dtype=float32)
        >>> dlbridge.convert(torch.arange(3), like=array)
        array([0, 1, 2])
    """

@overload
def convert(
    x: _ArrayLike,
    to: Literal["torch"],
    *,
    like: None = None,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
    copy: bool | None = None,
    allow_readonly: bool = False,
    contiguous: bool = False,
    narrow: bool = False,
) -> _TorchTensor: ...
@overload
def convert(
    x: _ArrayLike,
    to: Literal["jax"],
    *,
    like: None = None,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
    copy: bool | None = None,
    allow_readonly: bool = False,
    contiguous: bool = False,
    narrow: bool = False,
) -> _JaxArray: ...
@overload
def convert(
    x: _ArrayLike,
    to: Literal["dlbridge"],
    *,
    like: None = None,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
    copy: bool | None = None,
    allow_readonly: bool = False,
    contiguous: bool = False,
    narrow: bool = False,
) -> Tensor: ...
@overload
def convert(  # type: ignore[overload-overlap, unused-ignore]
    x: _ArrayLike,
    to: None = None,
    *,
    like: _AnyOfNumPy | None,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
    copy: bool | None = None,
    allow_readonly: bool = False,
    contiguous: bool = False,
    narrow: bool = False,
) -> _NumPyArray: ...
@overload
def convert(
    x: _ArrayLike,
    to: None = None,
    *,
    like: _OfTorch,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
    copy: bool | None = None,
    allow_readonly: bool = False,
    contiguous: bool = False,
    narrow: bool = False,
) -> _TorchTensor: ...
@overload
def convert(
    x: _ArrayLike,
    to: None = None,
    *,
    like: _OfJax,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
    copy: bool | None = None,
    allow_readonly: bool = False,
    contiguous: bool = False,
    narrow: bool = False,
) -> _JaxArray: ...
@overload
def convert(
    x: _ArrayLike,
    to: None = None,
    *,
    like: Tensor,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
    copy: bool | None = None,
    allow_readonly: bool = False,
    contiguous: bool = False,
    narrow: bool = False,
) -> Tensor: ...
@overload
def convert(
    x: _ArrayLike,
    to: None = None,
    *,
    like: _StandardArray | None,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
    copy: bool | None = None,
    allow_readonly: bool = False,
    contiguous: bool = False,
    narrow: bool = False,
) -> _StandardArray: ...
@overload
def convert(
    x: _ArrayLike,
    to: str | ModuleType | None = None,
    *,
    like: _AnyLike | None = None,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
    copy: bool | None = None,
    allow_readonly: bool = False,
    contiguous: bool = False,
    narrow: bool = False,
) -> Any: ...
def explain(
    x: _ArrayLike,
    to: str | ModuleType | None = None,
    *,
    like: object = None,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
    copy: bool | None = None,
    allow_readonly: bool = False,
    contiguous: bool = False,
    narrow: bool = False,
) -> Explanation:
    """Makes the decision of `convert` without carrying it out, and raises where that would.

    Args:
        x: Anything that `asarray` takes. A DLPack capsule stays unused.
        to: The framework's name or module.
        like: In the place of `to`, an array whose framework and device are meant.
        dtype: The dtype to cast to.
        device: Where the result is to be.
        copy: None shares if that is safe, True always copies, and False shares or raises.
        allow_readonly: Whether to share read-only or immutable memory with a framework that writes.
        contiguous: Whether the result must be in row-major order without gaps.
        narrow: Whether a 64-bit dtype that the framework lacks becomes its 32-bit one.

    Returns:
        An `Explanation`, which has `copies` and `reason`.

    Example:
        >>> dlbridge.explain(dlbridge.zeros((2, 3)).T, "numpy", contiguous=True)
        Explanation(copies=True, reason="a contiguous tensor was asked for")
    """

def framework_of(x: object, /) -> str | None:
    """The name that `convert` takes for the framework of an array.

    Args:
        x: Any object. Its elements are not read.

    Returns:
        The name, or None if `x` belongs to no framework that takes tensors.

    Example:
        >>> import numpy as np
        >>> dlbridge.framework_of(np.ones(3)), dlbridge.framework_of([1, 2])
        ('numpy', None)
    """

def empty(
    shape: _Shape,
    dtype: _DTypeLike = "float32",
    *,
    device: _DeviceLike = "cpu",
    pinned: bool = False,
    shared: bool = False,
) -> Tensor:
    """Allocates a contiguous tensor, aligned to 256 bytes, whose elements are yet to be written.

    Args:
        shape: The extents, or one integer for one axis.
        dtype: A name such as "bfloat16", or a dtype of dlbridge, NumPy or torch.
        device: A name such as "cpu", "cuda" or "cuda:0", or a framework's device object.
        pinned: Whether to use host memory that CUDA has pinned, for faster transfers.
        shared: Whether to use host memory that `multiprocessing` sends without a copy. It needs
            Linux, and cannot be pinned too.

    Raises:
        MemoryError: If there is not enough memory.
        CudaError: If the memory needs CUDA, and there is no driver or it fails.

    Example:
        >>> dlbridge.empty((2, 3), "float16").nbytes
        12
    """

def zeros(
    shape: _Shape,
    dtype: _DTypeLike = "float32",
    *,
    device: _DeviceLike = "cpu",
    pinned: bool = False,
    shared: bool = False,
    stream: _StreamLike | None = None,
) -> Tensor:
    """Allocates a contiguous tensor, aligned to 256 bytes, with every bit zero.

    Args:
        shape: The extents, or one integer for one axis.
        dtype: A name such as "bfloat16", or a dtype of dlbridge, NumPy or torch.
        device: A name such as "cpu", "cuda" or "cuda:0", or a framework's device object.
        pinned: Whether to use host memory that CUDA has pinned, for faster transfers.
        shared: Whether to use host memory that `multiprocessing` sends without a copy. It needs
            Linux, and cannot be pinned too.
        stream: The CUDA stream to work on: a framework's stream object, or its number.

    Raises:
        MemoryError: If there is not enough memory.
        CudaError: If the memory needs CUDA, and there is no driver or it fails.

    Example:
        >>> dlbridge.zeros((2, 2), "int32").tolist()
        [[0, 0], [0, 0]]
    """

def frombytes(
    data: Buffer,
    /,
    shape: _Shape,
    dtype: _DTypeLike,
    *,
    device: _DeviceLike | None = None,
    stream: _StreamLike | None = None,
) -> Tensor:
    """Copies raw bytes into a new, contiguous tensor.

    Args:
        data: A contiguous buffer with the elements in row-major order and native byte order.
        shape: The extents, or one integer for one axis.
        dtype: What the bytes are to be read as.
        device: Where the result is to be. By default, on the CPU.
        stream: The CUDA stream to work on: a framework's stream object, or its number.

    Raises:
        ValueError: If the buffer does not have exactly as many bytes as the tensor.

    Example:
        >>> dlbridge.frombytes(b"ABCD", (2, 2), "uint8").tolist()
        [[65, 66], [67, 68]]
    """

@overload
def concat(
    tensors: Iterable[_ArrayLike],
    axis: int = 0,
    *,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
    out: None = None,
    stream: _StreamLike | None = None,
) -> Tensor:
    """Joins array-likes along an axis that they have, in one pass.

    Args:
        tensors: The parts, each anything that `asarray` takes. Their other extents must agree.
        axis: The axis to join along. A negative one counts from the end.
        dtype: The dtype to cast to. Without it or `out`, the parts must all have the same one.
        device: Where the result is to be. By default, where the parts are.
        out: Any framework's writable array of the result's shape, to be written in place. The parts
            may overlap it. They are cast to its dtype: as `dtype` would if that is given, and
            otherwise only if every value is in range and no float becomes an integer.
        stream: The CUDA stream to work on: a framework's stream object, or its number.

    Returns:
        `out`, or else a new, contiguous `Tensor`.

    Raises:
        ValueError: If there are no parts, or shapes or values do not fit. Nothing is written then.
        TypeError: If the parts' dtypes differ, and neither `dtype` nor `out` is given.
        CopyRequiredError: If `out` cannot be written in place.

    Example:
        >>> dlbridge.concat([[[1], [4]], [[2, 3], [5, 6]]], axis=1).tolist()
        [[1, 2, 3], [4, 5, 6]]
    """

@overload
def concat(
    tensors: Iterable[_ArrayLike],
    axis: int = 0,
    *,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
    out: _Out,
    stream: _StreamLike | None = None,
) -> _Out: ...
@overload
def stack(
    tensors: Iterable[_ArrayLike],
    axis: int = 0,
    *,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
    out: None = None,
    stream: _StreamLike | None = None,
) -> Tensor:
    """Joins array-likes of one shape along a new axis, in one pass.

    Args:
        tensors: The parts, each anything that `asarray` takes.
        axis: The new axis's position among those of the result, so -1 puts it last.
        dtype: The dtype to cast to. Without it or `out`, the parts must all have the same one.
        device: Where the result is to be. By default, where the parts are.
        out: Any framework's writable array of the result's shape, to be written in place. The parts
            may overlap it. They are cast to its dtype: as `dtype` would if that is given, and
            otherwise only if every value is in range and no float becomes an integer.
        stream: The CUDA stream to work on: a framework's stream object, or its number.

    Returns:
        `out`, or else a new, contiguous `Tensor`.

    Raises:
        ValueError: If there are no parts, or shapes or values do not fit. Nothing is written then.
        TypeError: If the parts' dtypes differ, and neither `dtype` nor `out` is given.
        CopyRequiredError: If `out` cannot be written in place.

    Example:
        >>> import numpy as np
        >>> dlbridge.stack([[1, 2], np.array([3, 4])], out=np.empty((2, 2), np.float32))
        array([[1., 2.],
               [3., 4.]], dtype=float32)
    """

@overload
def stack(
    tensors: Iterable[_ArrayLike],
    axis: int = 0,
    *,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
    out: _Out,
    stream: _StreamLike | None = None,
) -> _Out: ...
def allclose(
    a: _ArrayLike, b: _ArrayLike, *, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `abs(a - b) <= atol + rtol * abs(b)` everywhere, after broadcasting.

    Args:
        a: Anything that `asarray` takes.
        b: The same, of any framework and dtype. It is the reference that `rtol` scales with.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        equal_nan: Whether two NaNs count as equal.

    Raises:
        ValueError: If the shapes do not broadcast, or a tolerance is negative.

    Example:
        >>> third = dlbridge.asarray([1 / 3], dtype="float16")
        >>> dlbridge.allclose(third, 1 / 3), dlbridge.allclose(third, 1 / 3, rtol=1e-3)
        (False, True)
    """

def array_equal(a: _ArrayLike, b: _ArrayLike, *, equal_nan: bool = False) -> bool:
    """Whether the shapes and all values are equal. Nothing is broadcast.

    Args:
        a: Anything that `asarray` takes.
        b: The same, of any framework and dtype.
        equal_nan: Whether two NaNs count as equal.

    Example:
        >>> dlbridge.array_equal([1, 2], [1.0, 2.0]), dlbridge.array_equal([1, 1], 1)
        (True, False)
    """

def release_cached_memory() -> None:
    """Waits for the GPU, and frees the device, pinned and host memory that is kept for reuse.

    It also releases the frameworks' dropped arrays that were waiting for queued work. Call it when
    a framework needs that memory. It never starts CUDA.

    Example:
        >>> dlbridge.release_cached_memory()
    """

def get_num_threads() -> int:
    """The most threads that one copy uses, the calling one included.

    Returns:
        The first that there is of: what `set_num_threads` was given, `DLBRIDGE_NUM_THREADS`,
        torch's number if torch is imported, and the number of usable processors up to 16.

    Example:
        >>> dlbridge.get_num_threads() >= 1
        True
    """

def set_num_threads(threads: int, /) -> None:
    """Sets the most threads that one copy uses, for the whole process.

    Args:
        threads: 1 or more, the calling thread included, so 1 starts none. Above 1024 means 1024.

    Example:
        >>> dlbridge.set_num_threads(1)
        >>> dlbridge.get_num_threads()
        1
    """

def _call_on(device: str, work: Callable[[], Any], /) -> Any: ...
def _call_plainly(
    function: object, plain: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any], /
) -> Any: ...
def _convert_tree(
    tree: object,
    is_array: Callable[[Any], bool],
    split: Callable[[Any], Any],
    to: str | ModuleType | None,
    like: object,
    floats: object,
    device: object,
    copy: bool | None,
    contiguous: bool,
    narrow: bool,
    /,
) -> Any: ...
def _flatten(
    tree: object,
    is_leaf: Callable[[Any], bool],
    split: Callable[[Any], Any],
    is_result: bool,
    ties: bool,
    floats: bool,
    /,
) -> tuple[list[Any], _Outline]: ...
def _give(
    arrays: Sequence[object],
    to: str | ModuleType,
    copy: bool | None,
    device: str | None,
    is_for_compiled_code: bool,
    path: Callable[[int], str],
    /,
) -> list[Any]: ...
def _give_back(
    results: list[Any],
    count: int,
    like: object,
    copy: bool | None,
    are_new: bool,
    path: Callable[[int], str],
    /,
) -> None: ...
def _gpu_of(arrays: list[Any], /, are_converted: bool = True) -> str | None: ...
def _has_exact_floats(integers: object, /) -> bool: ...
def _is_idle(name: str, /) -> bool: ...
def _is_tensor(x: object, /) -> bool: ...
def _register(
    framework: object, source: tuple[type, Callable[[Any], object]] | None, /
) -> None: ...
def _set_built_in(frameworks: Sequence[object], /) -> None: ...
def _xla_handlers() -> list[CapsuleType]: ...
def _unpickle(version: int, state: object, /) -> Tensor: ...
def _open_shared(
    fd: int,
    offset: int,
    shape: _Shape,
    strides: Sequence[int],
    dtype: _DTypeLike,
    readonly: bool,
    /,
) -> Tensor: ...
