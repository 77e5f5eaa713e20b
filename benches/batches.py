"""Collating HWC uint8 images into NCHW float32, beside permute, float and default_collate."""

import timeit
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from measure import print_table, race
from torch.utils.data import DataLoader, default_collate

import dlbridge


def by_torch(images: Sequence[Any]) -> Any:
    """In a worker, default_collate stacks straight into shared memory."""
    return default_collate([torch.from_numpy(image).permute(2, 0, 1).float() for image in images])


def into_shared_memory(images: Sequence[Any]) -> dlbridge.Tensor:
    height, width, channels = images[0].shape
    batch = dlbridge.empty((len(images), channels, height, width), "float32", shared=True)
    dlbridge.stack(images, out=batch.permute(0, 2, 3, 1))
    return batch


def in_process(images: Sequence[Any]) -> dlbridge.Tensor:
    return dlbridge.stack([image.transpose(2, 0, 1) for image in images], dtype="float32")


def epoch(
    images: Any, batch_size: int, workers: int, collate: Callable[[Any], Any]
) -> timeit.Timer:
    loader = DataLoader(
        images, batch_size, num_workers=workers, collate_fn=collate, persistent_workers=workers > 0
    )

    def run() -> None:
        for batch in loader:
            dlbridge.convert(batch, "torch")

    run()
    return timeit.Timer(run)


def run(seconds: float, smoke: bool) -> None:
    rows, batches = [], 2 if smoke else 16
    for side, batch_size in [(32, 8)] if smoke else [(224, 64), (32, 256)]:
        shape = (batch_size, side, side, 3)
        images = list(np.random.default_rng(0).integers(0, 256, shape, np.uint8)) * batches
        for workers in 0, 2:
            collates = {
                "dlbridge": into_shared_memory if workers else in_process,
                "torch": by_torch,
            }
            timers = {name: epoch(images, batch_size, workers, f) for name, f in collates.items()}
            ours, theirs = (time / batches * 1e3 for time in race(timers, 8 * seconds).values())
            job = f"{batch_size} images of {side} x {side}, {workers or 'no'} workers"
            rows.append([job, f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}x"])
    header = ["DataLoader", "dlbridge, ms", "torch, ms", "Speed-up"]
    print_table("Collating a batch", header, rows)
