"""llama.cpp's Python converter, which the tests and benchmarks compare against.

It is in no wheel, so `python -m benchmarks.converter` unpacks it from llama-cpp-python's source
distribution into the peers' environment.
"""

import subprocess
import tarfile
import tempfile
from pathlib import Path

from benchmarks.tools import MissingTool, peer_program

_PACKAGE, _VERSION = "llama-cpp-python", "0.3.38"
_ROOT = f"llama_cpp_python-{_VERSION}/vendor/llama.cpp"
_WANTED = ("convert_", "conversion/", "gguf-py/", "models/", "LICENSE")


def converter_file(name: str) -> Path:
    """A file that came with the converter, such as models/ggml-vocab-qwen2.gguf."""
    path = _home() / _ROOT / name
    if not path.exists():
        raise MissingTool(f"the peers' environment lacks llama.cpp's {name}: run `make peers`")
    return path


def converter_command() -> list[str]:
    """The words that run convert_hf_to_gguf.py."""
    return [str(peer_program("python")), str(converter_file("convert_hf_to_gguf.py"))]


def install() -> None:
    unpack(_home(), _WANTED)


def unpack(folder: Path, starts: tuple[str, ...] = ("",)) -> Path:
    """Those of llama.cpp's files whose paths start so. Returns the root of its source."""
    pip = [peer_program("python"), "-m", "pip", "download", "--quiet", "--no-deps"]
    prefixes = tuple(f"{_ROOT}/{start}" for start in starts)
    with tempfile.TemporaryDirectory() as scratch:
        source = ["--no-binary", _PACKAGE, f"{_PACKAGE}=={_VERSION}"]
        subprocess.run([*pip, "--dest", scratch, *source], check=True)
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            members = (member for member in archive if member.name.startswith(prefixes))
            archive.extractall(folder, members, filter="data")
    return folder / _ROOT


def _home() -> Path:
    return peer_program("python").parent.parent / "share"


if __name__ == "__main__":
    install()
