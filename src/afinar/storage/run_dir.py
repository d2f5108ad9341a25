"""Where a training run works: beside its output, which is then whole or absent like any other."""

from pathlib import Path


def run_dir(output: Path, suffix: str = "run") -> Path:
    named = output.resolve() if output.name in ("", "..") else output
    return named.with_name(f"{named.name}.{suffix}")
