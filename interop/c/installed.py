"""An installed copy of the C library, and the tools that use it."""

import os
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
C99 = [os.environ.get("CC", "cc"), "-std=c99", *WARNINGS]
CPP17 = [os.environ.get("CXX", "c++"), "-std=c++17", *WARNINGS]
VALGRIND = ["valgrind", "--quiet", "--error-exitcode=1", "--leak-check=full"]


def run(*command: object, stdin: str | None = None, **environment: str) -> str:
    """The output of a command that has to succeed."""
    words = [str(word) for word in command]
    result = subprocess.run(
        words, input=stdin, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, f"{shlex.join(words)}\n{result.stdout}{result.stderr}"
    return result.stdout


@dataclass
class Installed:
    prefix: Path

    def pkg_config(self, *options: str) -> list[str]:
        folder = str(self.prefix / "lib/pkgconfig")
        return shlex.split(run("pkg-config", *options, "dlbridge", PKG_CONFIG_PATH=folder))

    def build(self, source: Path, output: Path, *options: object) -> Path:
        flags = [*self.pkg_config("--cflags", "--libs"), f"-Wl,-rpath,{self.prefix / 'lib'}"]
        run(*C99, "-g", "-pthread", *options, source, *flags, "-o", output)
        return output
