"""What only a process of its own can show: a real kill, a real rival and another locale."""

import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import afinar
from tests.faults.disks import contents
from tests.support.arrays import assert_holds

pytestmark = pytest.mark.slow

OLD, NEW = {"old": np.ones(3, np.int32)}, {"new": np.zeros(2, np.int32)}

PAUSING = """
import os, sys
from afinar.cli import main

def pause(*_):
    print("between the renames", flush=True)
    sys.stdin.read()

os.replace = pause
main(sys.argv[1:])
"""


def test_a_live_run_is_left_alone_and_a_killed_one_is_undone(tmp_path, cli):
    save_file(NEW, tmp_path / "new.safetensors")
    afinar.save(OLD, tmp_path / "out")
    older = contents(tmp_path)
    words = ["convert", tmp_path / "new.safetensors", "-o", tmp_path / "out"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PAUSING, *words, "--force"], **pipes) as first:
        assert first.stdout.readline().startswith(b"between")
        assert not (tmp_path / "out").exists()
        assert "Another run is writing" in cli(*words, "--force").err
        first.kill()
        assert first.wait() not in (0, 128 + signal.SIGINT)
    assert "already exists" in cli(*words).err
    assert contents(tmp_path) == older


@pytest.mark.skipif(sys.platform != "linux", reason="file names are always Unicode elsewhere")
def test_accents_work_in_an_ascii_locale(tmp_path):
    (folder := tmp_path / "mi año").mkdir()
    save_file(NEW, folder / "niño.safetensors")
    shutil.copy(folder / "niño.safetensors", folder / "niña.safetensors")
    (folder / "receta ñ.yaml").write_text(
        """version: 1
steps:
  pequeño: {convert: {model: niño.safetensors}}
  después: {convert: {model: pequeño, output: señal/día.safetensors}}
  más: {diff: {first: después, second: niña.safetensors, values: false, html: página.html}}
""",
        "utf-8",
    )
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    words = [sys.executable, "-m", "afinar", "run", folder / "receta ñ.yaml"]
    assert b"(diff): done" in subprocess.check_output(words, env=os.environ | locale)
    assert_holds(load_file(folder / "señal/día.safetensors"), NEW)
    assert (folder / "página.html").exists()
    again = json.loads(subprocess.check_output([*words, "--json"], env=os.environ | locale))
    assert [step["status"] for step in again["steps"]] == ["unchanged"] * 3
