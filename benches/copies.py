"""Copies and casts, beside NumPy, torch and a plain copy on as many threads."""

import math
import timeit
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from measure import geometric_mean, print_table, race

import dlbridge

RIVALS = ["dlbridge", "NumPy", "torch", "plain copy"]
MIB = 1 << 20

# For each row, the GB/s of each rival, counting the bytes read and the bytes written.
Speeds = dict[str, dict[str, float]]


@dataclass
class Job:
    name: str
    # The source's shape. Its -1 extents are made equal, and as large as the size allows.
    shape: tuple[int, ...]
    view: Callable[[np.ndarray], np.ndarray]
    source: str = "float32"
    target: str | None = None

    def array(self, nbytes: int) -> np.ndarray:
        fixed = math.prod(extent for extent in self.shape if extent > 0)
        widest = max(
            np.dtype(dtype).itemsize for dtype in (self.source, self.target or self.source)
        )
        free = round((nbytes / widest / fixed) ** (1 / self.shape.count(-1)))
        shape = tuple(extent if extent > 0 else max(free, 1) for extent in self.shape)
        # A prime period, so that no misplaced row or tile goes unnoticed.
        period = np.random.default_rng(0).integers(0, 256, min(math.prod(shape), 65521))
        return self.view(np.resize(period.astype(self.source), shape))


def nchw(images: np.ndarray) -> np.ndarray:
    return images.transpose(0, 3, 1, 2)


CONTIGUOUS = Job("contiguous f32", (-1,), np.asarray)
TRANSPOSE = Job("transpose f32", (-1, -1), np.transpose)
JOBS = [
    CONTIGUOUS,
    TRANSPOSE,
    Job("transpose f32, ragged", (-1, 5003), np.transpose),
    Job("transpose u8", (-1, -1), np.transpose, "uint8"),
    Job("transpose f16", (-1, -1), np.transpose, "float16"),
    Job("transpose f64", (-1, -1), np.transpose, "float64"),
    Job("swap attention heads f16", (-1, 128, 16, 64), lambda x: x.swapaxes(1, 2), "float16"),
    Job("NHWC to NCHW u8", (-1, 224, 224, 3), nchw, "uint8"),
    Job("NCHW to NHWC f32", (-1, 3, 224, 224), lambda x: x.transpose(0, 2, 3, 1)),
    Job("BGR to RGB u8", (-1, 224, 224, 3), lambda x: x[..., ::-1], "uint8"),
    Job("every other column f32", (-1, -1), lambda x: x[:, ::2]),
    Job("cast f32 to f16", (-1,), np.asarray, "float32", "float16"),
    Job("cast f64 to f32", (-1,), np.asarray, "float64", "float32"),
    Job(
        "BGR NHWC u8 to NCHW f32",
        (-1, 224, 224, 3),
        lambda x: nchw(x[..., ::-1]),
        "uint8",
        "float32",
    ),
]


def torch_view(array: np.ndarray) -> Callable[[], torch.Tensor]:
    """torch has no negative strides, so its users have to flip."""
    flipped = [axis for axis, stride in enumerate(array.strides) if stride < 0]
    tensor = torch.from_numpy(np.flip(array, tuple(flipped)))
    return (lambda: tensor.flip(flipped)) if flipped else (lambda: tensor)


def plain_copy(nbytes: int, allocates: bool) -> Callable[[], object]:
    """torch's own contiguous copy, whose threads then spin as they do in any program with torch."""
    source, existing = torch.ones(nbytes // 4), torch.ones(nbytes // 4)
    return source.clone if allocates else lambda: existing.copy_(source)


def measure(
    job: Job, nbytes: int, allocates: bool, seconds: float, rivals: list[str]
) -> dict[str, float]:
    array, dtype = job.array(nbytes), job.target or job.source
    out, ours, theirs = np.empty(array.shape, dtype), dlbridge.asarray(array), torch_view(array)
    our_out, their_out = dlbridge.asarray(out), torch.from_numpy(out)
    is_flipped, their_dtype = min(array.strides) < 0, their_out.dtype
    calls: dict[str, Callable[[], object]]
    if allocates:
        calls = {
            "dlbridge": lambda: ours.astype(dtype, copy=True),
            "NumPy": lambda: array.astype(dtype, order="C"),
            "torch": lambda: (
                theirs()
                .to(their_dtype, copy=not is_flipped, memory_format=torch.contiguous_format)
                .contiguous()
            ),
        }
    else:
        calls = {
            "dlbridge": lambda: our_out.copy_from(ours),
            "NumPy": lambda: np.copyto(out, array),
            "torch": lambda: their_out.copy_(theirs()),
        }

    result = np.asarray(calls["dlbridge"]())
    # In blocks, because NumPy is very slow to compare a large transposed array at once.
    blocks = (np.array_split(x, -(-result.nbytes // (4 * MIB)), -1) for x in (result, array))
    if not all(np.array_equal(a, b) for a, b in zip(*blocks, strict=True)):
        raise SystemExit(f"{job.name}: the result is wrong")
    del result

    moved = array.nbytes + out.nbytes
    calls["plain copy"] = plain_copy(moved // 2, allocates)
    times = race({rival: timeit.Timer(calls[rival]) for rival in rivals}, seconds)
    return {rival: moved / time / 1e9 for rival, time in times.items()}


def report(title: str, speeds: Speeds, with_mean: bool) -> None:
    rows, over_peers, of_plain = [], [], []
    for name, speed in speeds.items():
        peers = [speed[peer] for peer in ("NumPy", "torch") if peer in speed]
        over_peers += [speed["dlbridge"] / max(peers)] if peers else []
        of_plain.append(speed["dlbridge"] / speed["plain copy"])
        cells = [f"{speed[rival]:.1f}" if rival in speed else "" for rival in RIVALS]
        rows.append(
            [name, *cells, f"{over_peers[-1]:.2f}x" if peers else "", f"{of_plain[-1]:.0%}"]
        )
    if with_mean:
        means = [f"{geometric_mean(over_peers):.2f}x", f"{geometric_mean(of_plain):.0%}"]
        rows.append(["geometric mean", *[""] * len(RIVALS), *means])
    print_table(f"{title}, in GB/s", ["Job", *RIVALS, "vs. better peer", "vs. plain copy"], rows)


def run_layouts(nbytes: int, allocates: bool, seconds: float) -> Speeds:
    speeds = {job.name: measure(job, nbytes, allocates, seconds, RIVALS) for job in JOBS}
    into = "new" if allocates else "existing"
    report(f"Copies of {nbytes // MIB} MiB into {into} memory", speeds, with_mean=True)
    return speeds


def run_sizes(largest: int, seconds: float) -> None:
    speeds: Speeds = {}
    for job in CONTIGUOUS, TRANSPOSE:
        for power in 10, 14, 18, 22, 26, 30:
            if (nbytes := 1 << power) > largest:
                break
            # The peers take many seconds to transpose a gibibyte.
            rivals = ["dlbridge", "plain copy"] if job is TRANSPOSE and power == 30 else RIVALS
            size = f"{1 << power % 10} {' KMG'[power // 10]}iB"
            speeds[f"{job.name}, {size}"] = measure(job, nbytes, False, seconds, rivals)
    report("Copies into existing memory by size", speeds, with_mean=False)
