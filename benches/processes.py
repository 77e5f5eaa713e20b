"""Hands tensors to another process beside torch.multiprocessing, and measures pickle's memory."""

import multiprocessing
import pickle
import resource
import statistics
import time
from multiprocessing.connection import Connection

import torch
import torch.multiprocessing  # Teaches multiprocessing to send torch's shared tensors.

import dlbridge

MIB = 1 << 20
ROUNDS = 200
CONTEXT = multiprocessing.get_context("spawn")


def echo_last_element(pipe: Connection) -> None:
    while (tensor := pipe.recv()) is not None:
        last = tensor[-1].item()
        del tensor
        pipe.send(last)


def hand_over() -> None:
    ours, theirs = CONTEXT.Pipe()
    worker = CONTEXT.Process(target=echo_last_element, args=(theirs,))
    worker.start()
    print("| Hand over and read one element | dlbridge | torch | Speed-up |\n|---|--:|--:|--:|")
    for label, size in {"1 MiB": MIB, "1 GiB": 1024 * MIB}.items():
        tensors = [
            dlbridge.empty(size, "uint8", shared=True).fill(7),
            torch.full((size,), 7, dtype=torch.uint8).share_memory_(),
        ]
        times: list[list[float]] = [[], []]
        for _ in range(ROUNDS):
            for tensor, samples in zip(tensors, times, strict=True):
                start = time.perf_counter()
                ours.send(tensor)
                assert ours.recv() == 7
                samples.append(time.perf_counter() - start)
        bridge, peer = (statistics.median(samples) * 1e6 for samples in times)
        print(f"| {label} | {bridge:.0f} µs | {peer:.0f} µs | {peer / bridge:.2f} |")
    ours.send(None)
    worker.join()


def peak_growth(is_out_of_band: bool) -> float:
    """How many MiB a round trip of 256 MiB adds to the peak resident memory."""
    tensor = dlbridge.empty(256 * MIB, "uint8").fill(7)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    buffers: list[pickle.PickleBuffer] = []
    data = pickle.dumps(tensor, 5, buffer_callback=buffers.append if is_out_of_band else None)
    assert pickle.loads(data, buffers=buffers)[-1].item() == 7
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def pickle_memory() -> None:
    print("| Pickle round trip of 256 MiB | Growth of peak memory |\n|---|--:|")
    for label, is_out_of_band in {"out of band": True, "in band": False}.items():
        # A fresh process each time, since the peak never falls.
        with CONTEXT.Pool(1) as pool:
            print(f"| {label} | {pool.apply(peak_growth, (is_out_of_band,)):.1f} MiB |")


if __name__ == "__main__":
    # A child starts with its parent's peak, so this goes before the large hand-overs.
    pickle_memory()
    print()
    hand_over()
