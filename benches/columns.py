"""An embedding column into torch and a matrix into a table, beside pyarrow by hand."""

import math
import multiprocessing
import sys
import timeit
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import torch
from measure import print_table, race

import dlbridge

WIDTH, CHUNKS = 768, 16
# Peaks below this are the interpreter's noise, and count as equal.
LEAST_PEAK = 1 << 20

Rivals = dict[str, Callable[[], object]]


def jobs(rows: int) -> dict[str, Rivals]:
    matrix = torch.from_numpy(np.random.default_rng(0).random((rows, WIDTH), np.float32))
    whole = pa.FixedSizeListArray.from_arrays(matrix.numpy().ravel(), WIDTH)
    step = rows // CHUNKS
    chunked = pa.chunked_array([whole.slice(start, step) for start in range(0, rows, step)])
    single, by_columns = pa.chunked_array([whole]), matrix.T.contiguous().T

    def to_torch(array: pa.Array) -> torch.Tensor:
        return torch.from_numpy(array.flatten().to_numpy().reshape(-1, WIDTH))

    def to_table(tensor: torch.Tensor) -> pa.Table:
        return pa.table({"x": pa.FixedSizeListArray.from_arrays(tensor.numpy().ravel(), WIDTH)})

    def once(job: Callable[[], object]) -> None:
        """In a loop, Arrow's pool reuses the last result's pages, which a first call cannot."""
        job()
        pa.default_memory_pool().release_unused()

    # By hand, torch is given Arrow's read-only memory, and warns of it.
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    return {
        f"{CHUNKS} chunks to torch": {
            "dlbridge": lambda: dlbridge.convert(chunked, "torch"),
            "by hand": lambda: to_torch(chunked.combine_chunks()),
        },
        f"{CHUNKS} chunks to torch, into fresh pages": {
            "dlbridge": lambda: once(lambda: dlbridge.convert(chunked, "torch")),
            "by hand": lambda: once(lambda: to_torch(chunked.combine_chunks())),
        },
        f"{CHUNKS} chunks to torch, as bfloat16": {
            "dlbridge": lambda: dlbridge.convert(chunked, "torch", dtype="bfloat16"),
            "by hand": lambda: to_torch(chunked.combine_chunks()).bfloat16(),
        },
        "one chunk to torch, shared": {
            "dlbridge": lambda: dlbridge.convert(single, "torch", allow_readonly=True),
            "by hand": lambda: to_torch(single.chunk(0)),
        },
        "a matrix to a table, shared": {
            "dlbridge": lambda: pa.table({"x": dlbridge.asarray(matrix)}),
            "by hand": lambda: to_table(matrix),
        },
        "a transposed matrix to a table": {
            "dlbridge": lambda: pa.table({"x": dlbridge.asarray(by_columns)}),
            "by hand": lambda: to_table(by_columns),
        },
    }


def status(name: str) -> int:
    return int(Path("/proc/self/status").read_text().split(name)[1].split()[0]) << 10


def peaks(rows: int) -> dict[str, dict[str, int]]:
    """The bytes by which each rival raises the peak of the process, whoever allocates."""

    def peak(rival: Callable[[], object]) -> int:
        pa.default_memory_pool().release_unused()
        Path("/proc/self/clear_refs").write_text("5")
        before = status("VmRSS:")
        rival()
        return max(status("VmHWM:") - before, LEAST_PEAK)

    # Loading code and starting threads are not the job's memory.
    for rivals in jobs(1024).values():
        for rival in rivals.values():
            rival()
    return {
        job: {name: peak(rival) for name, rival in rivals.items()}
        for job, rivals in jobs(rows).items()
    }


def run(seconds: float, smoke: bool) -> None:
    rows = 1 << 8 if smoke else 1 << 16
    memory = {}
    if sys.platform == "linux":
        # In a fresh process, where no allocator has memory left over from other benchmarks.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            memory = pool.submit(peaks, rows).result()

    table = []
    for job, rivals in jobs(rows).items():
        times = race({name: timeit.Timer(rival) for name, rival in rivals.items()}, 4 * seconds)
        peak = memory.get(job, dict.fromkeys(rivals, math.nan))
        table.append(
            [
                job,
                f"{times['dlbridge'] * 1e3:.3f}",
                f"{times['dlbridge'] / times['by hand']:.2f}",
                f"{peak['dlbridge'] / 2**20:.0f}",
                f"{peak['dlbridge'] / peak['by hand']:.2f}",
            ]
        )
    title = f"Columns of {rows} x {WIDTH} float32, as ratios to pyarrow by hand; lower is better"
    print_table(title, ["Job", "ms", "Time ratio", "Peak MiB", "Peak ratio"], table)
