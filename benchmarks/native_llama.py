"""llama.cpp built for this processor: `python -m benchmarks.native_llama`, about 15 CPU-minutes.

conda-forge's build uses only SSE3. It serves the tests, and would flatter afinar in a timing.
"""

import os
import subprocess
from pathlib import Path

from benchmarks.converter import unpack
from benchmarks.tools import MissingTool, llama_program, peer_program

_PROGRAMS = [
    f"llama-{name}" for name in ("batched-bench", "imatrix", "perplexity", "quantize", "results")
]
_UNWANTED = ("OPENSSL", "BUILD_SERVER", "BUILD_APP", "BUILD_TESTS", "BUILD_EXAMPLES")


def native_program(name: str) -> Path:
    if not (path := _home() / "build" / "bin" / name).exists():
        raise MissingTool(f"there is no native {name}: run `python -m benchmarks.native_llama`")
    return path


def fastest_program(name: str) -> Path:
    try:
        return native_program(name)
    except MissingTool:
        return llama_program(name)


def install() -> None:
    build = _home() / "build"
    flags = [f"-DLLAMA_{name}=OFF" for name in (*_UNWANTED, "USE_PREBUILT_UI")]
    flags += ["-DGGML_NATIVE=ON", "-DCMAKE_BUILD_TYPE=Release"]
    subprocess.run(["cmake", "-S", unpack(_home()), "-B", build, *flags], check=True)
    jobs = str(os.cpu_count())
    subprocess.run(["cmake", "--build", build, "-j", jobs, "--target", *_PROGRAMS], check=True)


def _home() -> Path:
    return peer_program("python").parent.parent / "native"


if __name__ == "__main__":
    install()
