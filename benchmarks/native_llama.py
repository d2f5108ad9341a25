"""llama.cpp built for this processor: `python -m benchmarks.native_llama`, about 15 CPU-minutes.

conda-forge's build uses only SSE3. It serves the tests, and would flatter afinar in a timing.
"""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.converter import unpack
from benchmarks.tools import MissingTool, llama_program, peer_program

_PROGRAMS = [
    f"llama-{name}" for name in ("batched-bench", "imatrix", "perplexity", "quantize", "results")
]
_VECTORS = {
    **{name: name for name in ("avx2", "fma", "avx_vnni", "avx512_vnni", "avx512_bf16")},
    "avx512f": "avx512",
    "amx_int8": "amx_int8",
    "asimddp": "dotprod",
    "i8mm": "matmul_int8",
}
"""ggml's name for each of Linux's flags."""
_UNWANTED = ("OPENSSL", "BUILD_SERVER", "BUILD_APP", "BUILD_TESTS", "BUILD_EXAMPLES")


def native_program(name: str) -> Path:
    if not (path := _home() / "build" / "bin" / name).exists():
        raise MissingTool(f"there is no native {name}: run `python -m benchmarks.native_llama`")
    flags = set(Path("/proc/cpuinfo").read_text().split()) if sys.platform == "linux" else set()
    check_vectors(path.with_name("libggml-cpu.so"), flags)
    return path


def check_vectors(library: Path, flags: set[str]) -> None:
    """A build that was copied from another machine would be an unfair peer."""
    present = sorted(flags & _VECTORS.keys())
    ggml = ctypes.CDLL(str(library)) if present else None
    if lacking := [
        name for name in present if not getattr(ggml, f"ggml_cpu_has_{_VECTORS[name]}")()
    ]:
        raise MissingTool(
            f"{library} lacks this processor's {', '.join(lacking)}: "
            "run `python -m benchmarks.native_llama`"
        )


def fastest_program(name: str) -> Path:
    """For what is not timed, and for llama-quantize, which vectors do not speed up."""
    try:
        return native_program(name)
    except MissingTool:
        return llama_program(name)


def install() -> None:
    build = _home() / "build"
    shutil.rmtree(build, ignore_errors=True)  # make would keep what another processor built
    flags = [f"-DLLAMA_{name}=OFF" for name in (*_UNWANTED, "USE_PREBUILT_UI")]
    flags += ["-DGGML_NATIVE=ON", "-DCMAKE_BUILD_TYPE=Release"]
    subprocess.run(["cmake", "-S", unpack(_home()), "-B", build, *flags], check=True)
    jobs = str(os.cpu_count())
    subprocess.run(["cmake", "--build", build, "-j", jobs, "--target", *_PROGRAMS], check=True)


def _home() -> Path:
    return peer_program("python").parent.parent / "native"


if __name__ == "__main__":
    install()
