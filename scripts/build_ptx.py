"""Compiles src/cuda/kernels.cu to PTX with NVRTC, and writes or checks src/cuda/kernels.ptx.

The NVRTC of CUDA 12.0 and the target compute_50 give PTX that every CUDA 12 or 13 driver loads.
"""

import argparse
import ctypes
import importlib.util
import sys
from pathlib import Path

KERNELS = Path(__file__).parent.parent / "src" / "cuda" / "kernels.cu"
OPTIONS = [b"--gpu-architecture=compute_50", b"--std=c++17"]


def load_nvrtc() -> ctypes.CDLL:
    package = importlib.util.find_spec("nvidia.cuda_nvrtc")
    if package is None or package.submodule_search_locations is None:
        sys.exit("nvidia-cuda-nvrtc-cu12 is not installed; run `make ptx`")
    libraries = Path(next(iter(package.submodule_search_locations)), "lib")
    for builtins in libraries.glob("libnvrtc-builtins.so*"):
        ctypes.CDLL(str(builtins), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(libraries / "libnvrtc.so.12"))


def compile_ptx(source: bytes) -> str:
    nvrtc, program = load_nvrtc(), ctypes.c_void_p()

    def text(name: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{name}")(program, buffer)
        return buffer.value.decode()

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None)
    options = (ctypes.c_char_p * len(OPTIONS))(*OPTIONS)
    if nvrtc.nvrtcCompileProgram(program, len(OPTIONS), options) != 0 or text("ProgramLog"):
        sys.exit(text("ProgramLog"))
    return text("PTX")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare instead of writing")
    is_check = parser.parse_args().check
    ptx, committed = compile_ptx(KERNELS.read_bytes()), KERNELS.with_suffix(".ptx")
    if not is_check:
        committed.write_text(ptx)
    elif committed.read_text() != ptx:
        sys.exit(f"{committed.name} is out of date; run `make ptx`")


if __name__ == "__main__":
    main()
