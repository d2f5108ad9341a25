import subprocess
import sys
from importlib.metadata import version

import pytest

from afinar import progress
from afinar.api.commands import COMMANDS


def test_help_for_every_command_imports_neither_torch_nor_numba():
    code = f"""
import contextlib, sys
from afinar.cli import main
for words in [["--help"], *([command, "--help"] for command in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        main(words)
assert not {{"torch", "numba", "transformers"}} & set(sys.modules)
"""
    text = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert all(f"usage: afinar {command} " in text for command in COMMANDS)
    assert "The peak learning rate." in text


def test_python_dash_m_prints_the_version():
    printed = subprocess.check_output([sys.executable, "-m", "afinar", "--version"], text=True)
    assert printed == f"afinar {version('afinar')}\n"


def test_json_is_one_document_with_a_schema(fine_tunes, tmp_path, cli):
    output = tmp_path / "out.safetensors"
    words = ("merge", "--weights", "-1,2", *fine_tunes[:2], "--method", "linear", "-o", output)
    planned = cli(*words, "--dry-run", "--json").json
    assert not output.exists()
    assert cli(*words, "--json").json["schema"] == 1
    assert planned["size_bytes"] == output.stat().st_size


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["merg"], "Did you mean 'merge'?"),
        (["merge", "a", "b", "-o", "c", "--densty", "1"], "Did you mean '--density'?"),
        (["merge", "a", "b", "--method", "linear"], "required: -o/--output"),
        (["merge", "./a", "./b", "-o", "c", "--method", "linear"], "./a does not exist"),
        (["merge", "a", "b", "-o", "c", "--threads", "x"], "--threads: should be a valid integer"),
        (["merge", "a", "b", "-o", "c", "--t", "0", "--t", "1"], "--t is given twice"),
        (["generate", "./\x1b[2J", "hello"], "./\\x1b[2J does not exist"),
    ],
)
def test_bad_usage_is_a_short_message_and_status_2(cli, words, message):
    done = cli(*words)
    assert (done.status, done.out) == (2, "")
    assert message in done.err
    assert len(done.err.splitlines()) <= 3


@pytest.mark.parametrize("kind", [OSError, RuntimeError])
def test_a_librarys_error_is_shown_without_secrets(cli, monkeypatch, kind):
    def fail(*_):
        raise kind(f"no answer for hf_{'x' * 34} from https://ana:sesame@hub.invalid/a")

    monkeypatch.delenv("AFINAR_TRACEBACK")
    monkeypatch.setattr("afinar.cli.command.execute", fail)
    done = cli("inspect", "a")
    assert done.status == 1
    assert "no answer for *** from https://***@hub.invalid/a" in done.err


def test_running_out_of_memory_is_not_called_a_bug(cli, monkeypatch):
    import torch

    monkeypatch.setattr("afinar.cli.command.execute", lambda *_: torch.empty(2**60, dtype=bool))
    done = cli("inspect", "a")
    assert (done.status, done.err.startswith("afinar: ran out of memory, and ")) == (1, True)


def test_an_interrupt_gives_status_130_and_leaves_nothing(fine_tunes, tmp_path, cli, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(progress.Task, "advance", interrupt)
    done = cli("merge", *fine_tunes, "--method", "linear", "-o", tmp_path / "out")
    assert done.status == 130
    assert not list(tmp_path.iterdir())
