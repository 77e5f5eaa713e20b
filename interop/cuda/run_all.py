"""Runs every GPU test and the benchmark in under 8 minutes, and prints a short table.

Each step has a process of its own, since a faulted kernel spoils every later call in its process.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
TOTAL_SECONDS = 460


def pytest(*arguments: str) -> list[str]:
    options = ["-q", "-ra", "--tb=short", "-p", "no:cacheprovider"]
    return [sys.executable, "-m", "pytest", *options, *arguments]


def sanitized(tool: str) -> list[str]:
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    return ["compute-sanitizer", *options, *pytest("test_copies.py::test_each_kernel")]


# The most seconds that each may take. The later ones get what is left of the total.
STEPS = {
    "copies": (60, pytest("test_copies.py")),
    "casts": (60, pytest("test_casts.py")),
    "ordering": (70, pytest("test_ordering.py")),
    "lifetime": (40, pytest("test_lifetime.py", "test_failures.py")),
    "capture": (30, pytest("test_capture.py")),
    "frameworks": (150, pytest("test_frameworks.py")),
    "benchmark": (120, [sys.executable, "bench.py"]),
    "process": (60, pytest("test_process.py")),
    "memcheck": (45, sanitized("memcheck")),
    "racecheck": (45, sanitized("racecheck")),
}


def run(command: list[str], seconds: float, log: Path) -> str:
    paths = [str(HERE / "packages"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    with log.open("w") as output:
        if seconds <= 0:
            return "NO TIME"
        if not shutil.which(command[0]):
            print(f"{command[0]} is not installed", file=output)
            return "skipped"
        process = subprocess.Popen(
            command, cwd=HERE, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        # pytest gives 5 if it skipped everything.
        return {0: "ok", 5: "skipped"}.get(process.wait(seconds), "FAILED")
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return "TIMEOUT"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, default=Path("logs"), help="where full output goes")
    parser.add_argument("--only", nargs="+", choices=STEPS, default=STEPS, help="the steps to run")
    options = parser.parse_args()
    options.logs.mkdir(parents=True, exist_ok=True)
    print("driver:", "SIMULATED" if os.environ.get("DLBRIDGE_SIMULATOR") else "real")

    deadline, outcomes = time.monotonic() + TOTAL_SECONDS, set()
    details: list[str] = []
    for name in options.only:
        (seconds, command), log, start = STEPS[name], options.logs / f"{name}.log", time.monotonic()
        outcome = run(command, min(seconds, deadline - start), log)
        outcomes.add(outcome)
        lines = log.read_text(errors="replace").strip().splitlines() or [""]
        summary = "see below" if name == "benchmark" else lines[-1][:80]
        print(f"{name:11}{outcome:8}{time.monotonic() - start:4.0f} s  {summary}", flush=True)
        failures = [line for line in lines if line.startswith(("FAILED", "ERROR"))]
        details += lines[-30:] if name == "benchmark" else failures[:5]
    print("", *(line[:160] for line in details), f"\nfull output is in {options.logs}", sep="\n")
    return 0 if outcomes <= {"ok", "skipped"} else 1


if __name__ == "__main__":
    sys.exit(main())
