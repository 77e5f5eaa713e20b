"""A DataLoader's workers turn HWC uint8 images into one NCHW float32 batch, in a single pass."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset

import dlbridge

Image = NDArray[np.uint8]


class Images(Dataset[Image]):
    def __init__(self, count: int, side: int = 224) -> None:
        self.images = np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Image:
        image: Image = self.images[index]
        return image


def collate(images: Sequence[Image]) -> dlbridge.Tensor:
    """The batch is in shared memory, so it reaches the main process without another copy."""
    height, width, channels = images[0].shape
    batch = dlbridge.empty((len(images), channels, height, width), "float32", shared=True)
    dlbridge.stack(images, out=batch.permute(0, 2, 3, 1))
    return batch


def main() -> None:
    images = Images(70)
    loader = DataLoader(images, batch_size=32, num_workers=2, collate_fn=collate)
    batches = [dlbridge.convert(batch, "torch") for batch in loader]

    assert all(batch.is_contiguous() for batch in batches)
    assert torch.equal(torch.cat(batches), torch.from_numpy(images.images).permute(0, 3, 1, 2))
    print(f"batches of {[tuple(batch.shape) for batch in batches]} agree")


if __name__ == "__main__":
    main()
