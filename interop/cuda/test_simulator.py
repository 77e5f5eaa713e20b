"""The simulator catches the faults that it is there to catch, when they are planted."""

import subprocess
import sys
from pathlib import Path

import driver
import pytest
from driver import Buffer, DriverError, Stream
from producers import NEW, SIZE, ByExchangeApi, ByMethod, busy_tensor, filled, tensor_over

import dlbridge


def test_a_removed_wait_gives_stale_data_and_a_race(sim):
    with sim.setting("ignores_waits", 1):
        copy = dlbridge.asarray(ByExchangeApi()).copy(stream=Stream())
    assert copy.tobytes() != filled(NEW)
    driver.synchronize_all()
    assert "race: a memset writes what a copy reads" in sim.take_violations()


def test_a_removed_wait_is_a_race_even_if_the_data_is_right(sim):
    first = Stream()
    tensor = busy_tensor(first)
    with sim.setting("ignores_waits", 1):
        copy = tensor[::-1].copy(stream=Stream())
    first.synchronize()
    assert copy.tobytes() == filled(NEW)
    assert "race: sweep_1 reads what fill_16 writes" in sim.take_violations()


def test_an_early_release_of_a_producers_memory(sim):
    source = ByMethod()
    with sim.setting("events_lie", 1):
        copy = dlbridge.asarray(source).copy(stream=Stream())
    assert source.releases == 1
    source.stream.synchronize()
    assert copy.tobytes() != filled(NEW)
    assert "race: a copy reads what a memset writes" in sim.take_violations()


def test_freeing_under_queued_work(sim):
    stream = Stream()
    buffer = Buffer(SIZE)
    stream.fill(buffer.address, SIZE, NEW)
    driver.cleanup.close()
    driver.synchronize_all()
    assert "has been freed" in sim.take_violations()


def test_a_removed_host_wait(sim):
    tensor = busy_tensor(Stream())
    with sim.setting("ignores_host_waits", 1):
        assert tensor.fill(0x5A).tobytes() != filled(0x5A)


@pytest.mark.parametrize("is_write", [False, True])
def test_a_kernel_that_overruns_by_one_byte(sim, is_write):
    tensor = tensor_over(Buffer(100), "uint8", (51,), (2,))
    (tensor.fill(1) if is_write else tensor.copy()).synchronize()
    assert "out of bounds" in sim.take_violations()


@pytest.mark.parametrize(
    ("kernel", "view"), [("sweep_1", lambda t: t[:, ::2]), ("transpose_1x4", lambda t: t.T)]
)
def test_a_misaligned_vector(sim, kernel, view):
    copy = view(dlbridge.zeros((256, 256), "uint8", device="cuda")).copy()
    with sim.setting("kernel_skew", 2):
        copy.synchronize()
    assert f"{kernel}: an access is misaligned" in sim.take_violations()


def test_ptx_that_the_simulator_was_not_built_from(sim):
    with driver.on(0), pytest.raises(DriverError, match="218"):
        driver.output("cuModuleLoadData", b".version 8.0\n.target sm_50\n.address_size 64\n")
    assert "built from other PTX" in sim.take_violations()


@pytest.mark.parametrize(
    ("known", "unknown"),
    [
        ("cvt.rn.f16.f32", "cvt.rz.f16.f32"),
        ("cvt.rzi.s32.f32", "cvt.rzi.ftz.s32.f32"),
        ("ld.shared.u32", "ld.local.u32"),
        ("%tid.x", "%laneid"),
        (".target sm_50", ".target sm_90"),
    ],
)
def test_unknown_ptx_stops_the_build(sim, tmp_path, known, unknown):
    here, changed = Path(__file__).parent, tmp_path / "changed.ptx"
    changed.write_text(
        (here / "../../src/cuda/kernels/casts.ptx").read_text().replace(known, unknown)
    )
    command = [sys.executable, here / "sim/translate.py", changed, tmp_path / "changed.cpp"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and f"does not know {unknown} on line" in result.stderr


@pytest.mark.parametrize(("step", "sectors"), [(2, 64), (8, 256), (32, 1024), (64, 1024)])
def test_scattered_writes_show_in_the_count_of_sectors(sim, step, sectors):
    tensor, before = tensor_over(Buffer(1 << 16), "uint8", (1024,), (step,)), sim["sectors_written"]
    with sim.setting("counts_sectors", 1):
        tensor.fill(1).synchronize()
    assert sim["sectors_written"] == before + sectors


def test_calls_that_break_a_capture(sim):
    stream, other = Stream(blocking=True), Stream()
    for mistake in (
        lambda: Buffer(16),
        driver.synchronize_all,
        stream.synchronize,
        Stream(handle=driver.LEGACY).delay,
        lambda: other.precede(stream.handle),
    ):
        with (
            pytest.raises(DriverError, match="cuStreamEndCapture gave 901"),
            stream.capturing(),
            pytest.raises(DriverError),
        ):
            mistake()
