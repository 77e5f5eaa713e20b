"""MegEngine. It crashes on what it cannot take, and leaks what it refuses."""

import os
from typing import Any

from .._native import _Imported, _Importer
from ._base import Framework, Target, lazy_import, refusal

mge, np = lazy_import("megengine"), lazy_import("numpy")
dlpack, grad = lazy_import("megengine.utils.dlpack"), lazy_import("megengine.core.autodiff.grad")


class MegEngine(Framework):
    nicknames = ("mge",)
    arrays = ("Tensor",)
    target = Target(
        writes="asynchronously",
        dtypes=("float32", "float16", "bfloat16", "int8", "int16", "int32", "uint8", "uint16"),
        devices=("cpu", "cuda"),
        ranks=(1, 7),
    )
    takes = "legacy capsule"

    def read(self, array: Any, via: _Importer) -> _Imported:
        dtype = np.dtype(array.dtype)
        if dtype.metadata is not None:
            raise refusal(
                'DLPack cannot describe a quantized tensor; call .astype("float32") first'
            )
        if dtype == "bool":
            return via.buffer(array.numpy().copy()).copied("megengine cannot export bool")
        # Its export waits neither for earlier work nor for the copy that it queues to pack a view.
        mge._full_sync()
        imported = via.capsule(array.__dlpack__())
        mge._full_sync()
        # It gives a scalar one axis.
        return imported if array.ndim else imported.reshaped(())

    def device_of(self, array: Any) -> object:
        kind, index, *_ = array.device.physical_locator
        return "cpu" if kind == "cpu" else f"cuda:{index}"

    def receive(self, tensor: Any, like: Any) -> Any:
        self._process = os.getpid()
        return dlpack.from_dlpack(tensor)

    def finish_work(self) -> None:
        # A forked child has no thread that would do its parent's work.
        if self._process == os.getpid():
            mge.core._imperative_rt.CompNode._sync_all()

    def is_recording(self, array: Any) -> bool:
        return any(manager._is_attached_to(array) for manager in grad.get_grad_managers())
