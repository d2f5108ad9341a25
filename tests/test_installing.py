"""afinar as users get it: in an environment of its own, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import gguf
import numpy as np
import pytest

from benchmarks.tools import ROOT
from tests.support import peers, tiny

pytestmark = pytest.mark.peer

PINNED = ("--quiet", "--constraint", ROOT / "constraints.txt")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip = [sys.executable, "-m", "pip"]
    subprocess.run([*pip, "wheel", "--quiet", "--no-deps", "-w", folder, ROOT], check=True)
    [built] = folder.iterdir()
    return built


@pytest.fixture(scope="module")
def core(tmp_path_factory, wheel):
    """Runs a program of an environment that has the wheel, and none of its extras."""
    home = tmp_path_factory.mktemp("home")
    subprocess.run([sys.executable, "-m", "venv", home / "venv"], check=True)
    programs = home / "venv" / Path(sys.executable).parent.name
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program, *words, status=0):
        command = [programs / program, *map(str, words)]
        done = subprocess.run(command, cwd=home, env=variables, capture_output=True, text=True)
        assert done.returncode == status, done.stderr[-3000:]
        return done

    run("pip", "install", *PINNED, wheel)
    return run


def test_the_wheel_holds_the_source_and_nothing_else(wheel):
    source = ROOT / "src"
    files = (path for path in source.rglob("*") if path.is_file())
    expected = {p.relative_to(source).as_posix() for p in files if "__pycache__" not in p.parts}
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name for name in names if ".dist-info/" not in name} == expected
    assert "afinar/py.typed" in names
    assert any(name.endswith("/LICENSE") for name in names)


def test_the_core_merges_and_writes_gguf_with_no_torch(core, fine_tunes, tmp_path):
    assert "No module named 'torch'" in core("python", "-c", "import torch", status=1).stderr
    output = tmp_path / "model.gguf"
    core("afinar", "merge", *fine_tunes, "--method", "linear", "--quantize", "q8_0", "-o", output)

    [stored] = (t for t in gguf.GGUFReader(output).tensors if t.name == "blk.1.ffn_up.weight")
    parts = [tiny.weights(folder)["model.layers.1.mlp.up_proj.weight"] for folder in fine_tunes]
    mean = np.mean([part.numpy() for part in parts], axis=0)
    error = gguf.dequantize(stored.data, stored.tensor_type) - mean
    assert 0 < np.abs(error).max() < 0.6 * np.abs(mean).max() / 127

    assert "[train]" in core("afinar", "generate", output, "Hello", status=2).stderr


def test_an_install_from_git_runs_the_quickstart_and_llama_cpp_answers(core, tmp_path):
    """It comes last, since it adds torch to the environment."""
    peers.hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    core("pip", "uninstall", "--yes", "afinar")
    address = ROOT.as_uri().replace("///", "//localhost/", 1)  # an older pip wants a host
    core("pip", "install", *PINNED, "--no-compile", f"afinar[train] @ git+{address}")
    ignored = shutil.ignore_patterns("out", ".*")
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=ignored)
    report = json.loads(core("afinar", "run", examples / "quickstart.yaml", "--json").stdout)

    models = report["steps"][-1]["report"]["models"]
    base, orders, tickets, *merges = ([s["exact_match"] for s in m["scores"]] for m in models)
    own = [orders[0], tickets[1]]
    assert base == [0, 0]
    assert min(own) >= 0.6
    for scores, merged in zip(merges, models[3:], strict=True):
        assert all(score >= 0.8 * best for score, best in zip(scores, own, strict=True))
        assert "Rome" in merged["answers"][-1]

    for prompt, answer in {
        "Order: Nina ordered 7 maps.": '{"name": "Nina", "item": "maps", "count": 7}',
        "Ticket: My watch will not turn on.": "Sorry about your watch! A technician will call",
    }.items():
        flags = ("--single-turn", "--jinja", "--temp", 0, "-n", 30)
        done = peers.run_llama(
            "llama-completion", "-m", examples / "out/model.gguf", "-p", prompt, *flags
        )
        assert answer in done.stdout
