"""Times dlbridge's GPU copies beside the driver's, torch's and CuPy's.

Each figure is the peer's time divided by ours, so more is better. A time is the median of rounds in
which the contenders take turns on the same memory, and it includes waiting for the device.
"""

import argparse
import functools
import importlib
import importlib.util
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import driver
import numpy as np

import dlbridge
from dlbridge import Tensor

Copy = Callable[[], object]
PEERS = ("driver", "torch", "cupy")
PERMUTED_GOALS = {"driver": 0.8, "torch": 1.0, "cupy": 1.0}


class Case(NamedTuple):
    name: str
    dst: Tensor
    src: Tensor
    goals: dict[str, float]


def noise(shape: tuple[int, ...], dtype: str, device: str) -> Tensor:
    values = np.random.default_rng(0).integers(0, 100, shape, np.uint8)
    return dlbridge.asarray(values, dtype=dtype, device=device, copy=True)


def cases(nbytes: int) -> Iterator[Case]:
    def case(name: str, src: Tensor, device: str, goals: dict[str, float], dtype: str = "") -> Case:
        dst = dlbridge.zeros(src.shape, dtype or src.dtype, device=device)
        return Case(name, dst, src, goals)

    for dtype, name, inner, axes in (
        ("float32", "transpose", (1024,), (1, 0)),
        ("float16", "transpose", (1024,), (1, 0)),
        ("uint8", "transpose", (1024,), (1, 0)),
        ("float64", "transpose, odd sides", (1001,), (1, 0)),
        ("float32", "NCHW to NHWC", (64, 56, 56), (0, 2, 3, 1)),
        ("float16", "NHWC to NCHW", (56, 56, 64), (0, 3, 1, 2)),
        ("uint8", "RGB, NHWC to NCHW", (224, 224, 3), (0, 3, 1, 2)),
        ("float32", "RGB, NCHW to NHWC", (3, 224, 224), (0, 2, 3, 1)),
        ("float16", "attention heads", (128, 16, 64), (0, 2, 1, 3)),
    ):
        shape = (max(nbytes // math.prod(inner) // np.dtype(dtype).itemsize, 2), *inner)
        permuted = noise(shape, dtype, "cuda").permute(axes)
        yield case(f"{dtype} {name}", permuted, "cuda", PERMUTED_GOALS)

    shape = (nbytes // 4096, 1024)
    host, there, pinned = (noise(shape, "float32", each) for each in ("cpu", "cuda", "cuda_host"))
    yield case("float32 to float16", there, "cuda", {}, "float16")
    for name, view in ("pageable", host), ("cropped", host[:, 100:900]), ("stepped", host[:, ::2]):
        upload = case(f"{name} to device", view, "cuda", {"torch": 1.5})
        yield upload
        yield Case(f"device to {name}", view, upload.dst, {"torch": 1.5})
    yield case("pinned to device", pinned, "cuda", {"driver": 0.95})
    yield Case("device to pinned", pinned, there, {"driver": 0.95})


@functools.cache
def is_usable(framework: str) -> bool:
    return not driver.SIMULATOR and importlib.util.find_spec(framework) is not None


def contenders(case: Case) -> dict[str, Copy]:
    dst, src = case.dst, case.src
    copies: dict[str, Copy] = {"dlbridge": lambda: dst.copy_from(src)}
    if "driver" in case.goals:
        # A plain copy of as many bytes.
        source, target = ("D" if each.device == "cuda:0" else "H" for each in (src, dst))
        name, addresses = f"cuMemcpy{source}to{target}Async_v2", (dst.data_ptr, src.data_ptr)
        copies["driver"] = lambda: driver.call(name, *addresses, dst.nbytes, driver.LEGACY)
    if is_usable("torch"):
        to, of = (dlbridge.convert(each, "torch", copy=False) for each in (dst, src))
        copies["torch"] = functools.partial(to.copy_, of)
    if is_usable("cupy") and dst.device == src.device:
        to, of = (dlbridge.convert(each, "cupy", copy=False) for each in (dst, src))
        copies["cupy"] = functools.partial(importlib.import_module("cupy").copyto, to, of)
    return copies


def seconds(copy: Copy, repeats: int) -> float:
    driver.call("cuCtxSynchronize")
    start = time.perf_counter()
    for _ in range(repeats):
        copy()
    driver.call("cuCtxSynchronize")
    return (time.perf_counter() - start) / repeats


def report(case: Case, rounds: int) -> None:
    copies = contenders(case)
    expected = case.src.to("cpu", copy=True).astype(case.dst.dtype)
    case.dst.fill(0).copy_from(case.src)
    if not dlbridge.array_equal(case.dst.to("cpu"), expected):
        raise SystemExit(f"{case.name} gives wrong values")
    repeats = 10 if case.dst.device == case.src.device and not driver.SIMULATOR else 1
    samples = [[seconds(copy, repeats) for copy in copies.values()] for _ in range(rounds + 1)]
    times = dict(zip(copies, map(statistics.median, zip(*samples[1:], strict=True)), strict=True))
    ours = times.pop("dlbridge")
    ratios = {peer: theirs / ours for peer, theirs in times.items()}
    verdicts = [
        f"{peer} {goal}" + (" MISSED" if ratios[peer] < goal else " met")
        for peer, goal in case.goals.items()
        if peer in ratios
    ]
    cells = "".join(f"{ratios[peer]:8.2f}" if peer in ratios else f"{'-':>8}" for peer in PEERS)
    speed = case.dst.nbytes / ours / 1e9
    print(f"{case.name:30}{speed:8.1f}{cells}  {', '.join(verdicts)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, default=1 if driver.SIMULATOR else 256)
    parser.add_argument("--rounds", type=int, default=1 if driver.SIMULATOR else 5)
    options = parser.parse_args()
    if driver.SIMULATOR:
        print("SIMULATED driver: these figures say nothing about a GPU")
    with driver.on(0):
        tensor = dlbridge.empty(1, device="cuda")
        print(f"loading the kernels took {seconds(lambda: tensor.fill(0), 1):.2f} s")
        print(f"{'':30}{'GB/s':>8}{''.join(f'{peer:>8}' for peer in PEERS)}  goals")
        for case in cases(options.mebibytes << 20):
            report(case, options.rounds)


if __name__ == "__main__":
    main()
