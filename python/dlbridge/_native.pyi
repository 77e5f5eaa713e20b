import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import EllipsisType, ModuleType
from typing import Any, ClassVar, Literal, SupportsIndex, TypeAlias, TypeVar, final, overload

from typing_extensions import Buffer, CapsuleType, Never, Self

__all__ = [
    "_C_API",
    "CopyRequiredError",
    "CudaError",
    "DType",
    "Explanation",
    "Tensor",
    "_AxisError",
    "_Converter",
    "_NotAProducerError",
    "_NotInPlaceError",
    "__version__",
    "_is_tensor",
    "_open_shared",
    "_unpickle",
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
    "register",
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

class CopyRequiredError(BufferError, ValueError): ...
class CudaError(RuntimeError, BufferError): ...
class _AxisError(IndexError, ValueError): ...
class _NotAProducerError(TypeError, AttributeError): ...

class _NotInPlaceError(CopyRequiredError):
    def add_note(self, note: str, /) -> None: ...

@final
class DType:
    def __new__(cls, dtype: _DTypeLike, /) -> Self: ...
    @property
    def bits(self) -> int: ...
    @property
    def lanes(self) -> int: ...
    @property
    def padded(self) -> bool: ...
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...

@final
class Explanation:
    @property
    def copies(self) -> bool: ...
    @property
    def reason(self) -> str: ...

@final
class _Converter:
    def __new__(
        cls,
        to: str | ModuleType | None,
        like: object,
        floats: _DTypeLike | None,
        device: _DeviceLike | None,
        copy: bool | None,
        contiguous: bool,
        narrow: bool,
        /,
    ) -> Self: ...
    def __call__(self, x: object, /) -> Any: ...

@final
class Tensor:
    __dlpack_c_exchange_api__: ClassVar[CapsuleType]
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def device(self) -> str: ...
    @property
    def data_ptr(self) -> int: ...
    @property
    def readonly(self) -> bool: ...
    @property
    def is_contiguous(self) -> bool: ...
    @property
    def is_shared(self) -> bool: ...
    @property
    def T(self) -> Tensor: ...
    def __getitem__(self, key: _Index | tuple[_Index, ...], /) -> Tensor: ...
    def __setitem__(self, key: _Index | tuple[_Index, ...], value: _ArrayLike, /) -> None: ...
    def __delitem__(self, key: Never, /) -> None: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Tensor]: ...
    def __bool__(self) -> bool: ...
    def __int__(self) -> int: ...
    def __float__(self) -> float: ...
    def __complex__(self) -> complex: ...
    def __index__(self) -> int: ...
    def __bytes__(self) -> bytes: ...
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...
    def __contains__(self, value: object, /) -> bool: ...
    def reshape(self, *shape: _Shape, copy: bool | None = None) -> Tensor: ...
    def flatten(self, start: int = 0, end: int = -1, *, copy: bool | None = None) -> Tensor: ...
    def permute(self, *axes: _Shape) -> Tensor: ...
    def squeeze(self, axis: SupportsIndex | None = None) -> Tensor: ...
    def unsqueeze(self, axis: SupportsIndex) -> Tensor: ...
    def broadcast_to(self, shape: _Shape) -> Tensor: ...
    def view(self, dtype: _DTypeLike) -> Tensor: ...
    def contiguous(self, *, stream: _StreamLike | None = None) -> Tensor: ...
    def aligned(self, alignment: int) -> Tensor: ...
    def copy(self, *, stream: _StreamLike | None = None) -> Tensor: ...
    def astype(
        self, dtype: _DTypeLike, *, copy: bool | None = None, stream: _StreamLike | None = None
    ) -> Tensor: ...
    def to(
        self, device: _DeviceLike, *, copy: bool | None = None, stream: _StreamLike | None = None
    ) -> Tensor: ...
    def copy_from(self, src: _ArrayLike, *, stream: _StreamLike | None = None) -> Self: ...
    def fill(self, value: complex | _ArrayLike, *, stream: _StreamLike | None = None) -> Self: ...
    def synchronize(self) -> None: ...
    def tolist(self) -> Any: ...
    def item(self) -> Any: ...
    def tobytes(self, *, stream: _StreamLike | None = None) -> bytes: ...
    def share_memory(self) -> Tensor: ...
    def _note_write(self) -> None: ...
    def _note_kernel(self, stream: int, has_written: bool, /) -> None: ...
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
    ) -> CapsuleType: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    @property
    def __array_interface__(self) -> dict[str, Any]: ...
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...
    def __arrow_c_array__(
        self, requested_schema: object | None = None
    ) -> tuple[CapsuleType, CapsuleType]: ...
    def __array__(self, dtype: _DTypeLike | None = None, copy: bool | None = None) -> Any: ...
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
) -> Tensor: ...
def asarray(
    x: _ArrayLike,
    /,
    *,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
    copy: bool | None = None,
) -> Tensor: ...
def convert(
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
) -> Explanation: ...
def framework_of(x: object, /) -> str | None: ...
def register(
    name: str,
    receive: Callable[[Any], object],
    /,
    *,
    takes: Literal["object", "capsule", "legacy capsule"] = "object",
    strides: Literal["any", "non-negative", "dense", "contiguous"] = "contiguous",
    alignment: int = 1,
    writes: bool = True,
    dtypes: Sequence[_DTypeLike] | None = None,
    devices: Sequence[_DeviceLike] | None = None,
    source: tuple[type, Callable[[Any], _ArrayLike]] | None = None,
) -> None: ...
def empty(
    shape: _Shape,
    dtype: _DTypeLike = "float32",
    *,
    device: _DeviceLike = "cpu",
    pinned: bool = False,
    shared: bool = False,
) -> Tensor: ...
def zeros(
    shape: _Shape,
    dtype: _DTypeLike = "float32",
    *,
    device: _DeviceLike = "cpu",
    pinned: bool = False,
    shared: bool = False,
    stream: _StreamLike | None = None,
) -> Tensor: ...
def frombytes(
    data: Buffer,
    /,
    shape: _Shape,
    dtype: _DTypeLike,
    *,
    device: _DeviceLike | None = None,
    stream: _StreamLike | None = None,
) -> Tensor: ...
@overload
def concat(
    tensors: Iterable[_ArrayLike],
    axis: int = 0,
    *,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
    out: None = None,
    stream: _StreamLike | None = None,
) -> Tensor: ...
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
) -> Tensor: ...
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
) -> bool: ...
def array_equal(a: _ArrayLike, b: _ArrayLike, *, equal_nan: bool = False) -> bool: ...
def release_cached_memory() -> None: ...
def get_num_threads() -> int: ...
def set_num_threads(threads: int, /) -> None: ...
def _is_tensor(x: object, /) -> bool: ...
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
