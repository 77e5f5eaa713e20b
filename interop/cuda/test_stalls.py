"""Streams do not hold each other up, and a GPU that is behind costs no more calls."""

import driver_calls
import numpy as np
import pytest
from driver import Stream

import dlbridge


@pytest.mark.parametrize("size", [100, 3 << 20, 40 << 20])
@pytest.mark.parametrize("busy_count", [1, 6])
def test_an_upload_does_not_wait_for_other_streams(sim, size, busy_count):
    values, busy = np.resize(np.arange(251, dtype=np.uint8), size), []
    for _ in range(busy_count):
        busy.append(Stream())
        for _ in range(2):
            dlbridge.asarray(values).to("cuda", stream=busy[-1])
    idle = Stream()
    for _ in range(3):
        there = dlbridge.asarray(values).to("cuda", stream=idle)
        assert there.tobytes(stream=idle) == values.tobytes()
    assert all(stream.is_busy() for stream in busy)


def test_staging_stays_bounded_behind_any_number_of_streams(sim):
    values, target = np.zeros(8 << 20, np.uint8), dlbridge.empty(8 << 20, "uint8", device="cuda")
    one = Stream()
    for _ in range(20):
        target.copy_from(values, stream=one)
    assert sim["pinned_bytes"] <= 18 << 20
    for _ in range(80):
        for _ in range(2):
            target.copy_from(values, stream=one)
        one = Stream()
    assert sim["pinned_bytes"] <= 256 << 20


@pytest.mark.parametrize("device", ["cuda", "cuda_host"])
def test_readers_do_not_wait_for_each_other(sim, device):
    source, busy, idle = dlbridge.zeros(64, device=device), Stream(), Stream()
    kept = source.to("cuda", copy=True, stream=busy)
    assert source.to("cuda", copy=True, stream=idle).tobytes(stream=idle) == bytes(256)
    assert busy.is_busy()
    source.fill(1)
    assert kept.tobytes() == bytes(256)


def test_peer_access_is_enabled_both_ways_and_once(sim):
    for _ in range(2):
        assert dlbridge.zeros(3, device="cuda:0").to("cuda:1").tolist() == [0, 0, 0]
    assert sim["peer_access_from:0"] == sim["peer_access_from:1"] == 1


@pytest.mark.parametrize("name", driver_calls.OPERATIONS)
@pytest.mark.parametrize("is_behind", [False, True])
def test_driver_calls(sim, name, is_behind):
    prepare, most = driver_calls.OPERATIONS[name]
    assert 0 < driver_calls.most_calls(prepare, is_behind) <= most


@pytest.mark.parametrize("axis", [0, -1])
def test_many_small_parts_cross_in_few_transfers(sim, axis):
    images = [np.full((20, 30, 3), at, np.uint8).T for at in range(100)]
    images.append(np.full((3, 30, 20), -5, np.int16))
    expected, stream = np.stack(images, axis).astype(np.float32), Stream()
    before = sim["cuMemcpyHtoDAsync_v2"], sim["host_waits"]
    batch = dlbridge.stack(images, axis, dtype="float32", device="cuda", stream=stream)
    assert (sim["cuMemcpyHtoDAsync_v2"], sim["host_waits"]) == (before[0] + 2, before[1])
    assert batch.tobytes() == expected.tobytes()
    for device in "cuda", "cuda_host":
        out = dlbridge.zeros(expected.shape[::-1], device=device).T
        mixed = [images[0], dlbridge.asarray(images[1], device=device), *images[2:]]
        assert dlbridge.stack(mixed, axis, out=out).tobytes() == expected.tobytes()
