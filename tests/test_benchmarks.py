"""The benchmarks' own guards, and the check of a GPU host at its small size."""

import json
import subprocess
import sys

import pytest

from benchmarks import native_llama, tools
from tests.support import peers


@pytest.mark.slow
def test_the_gpu_check_runs_on_a_cpu_and_trains_what_peft_does(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--device", "cpu", "-o"]
    done = subprocess.run([*command, tmp_path / "found.json"], cwd=tools.ROOT)

    report = json.loads((tmp_path / "found.json").read_text())
    steps = report["steps"]
    assert done.returncode == 0, [step for step in steps.values() if "failure" in step]
    assert list(steps) == ["tests", "model", "lora", "qlora", "peft", "generation", "calibration"]
    assert steps["lora"]["final_loss"] == pytest.approx(steps["peft"]["final_loss"], rel=0.01)
    assert "tokens_per_second" in steps["generation"]
    assert len(report["ratios"]) == 3


@pytest.mark.peer
def test_a_llama_cpp_without_the_processors_vectors_is_not_timed():
    library = tools.ROOT / ".llama.cpp" / "lib" / "libggml-cpu.so"
    if not library.exists():
        peers.missing(f"there is no {library}")
    native_llama.check_vectors(library, {"sse2", "pni"})
    with pytest.raises(tools.MissingTool, match="lacks this processor's avx2, fma"):
        native_llama.check_vectors(library, {"sse2", "fma", "avx2"})
