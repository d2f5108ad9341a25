"""Reports and progress in Python, beside the command line's."""

import sys
import threading
import typing
from xml.etree import ElementTree

import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter
from safetensors.numpy import save_file

import afinar
from afinar import progress
from afinar.api.commands import COMMANDS
from afinar.cli import inspect
from afinar.printing import Printable


def test_every_command_has_a_report_that_prints():
    reports = (typing.get_args(row.report) or [row.report] for row in COMMANDS.values())
    assert not [kind for kinds in reports for kind in kinds if not issubclass(kind, Printable)]


@pytest.mark.parametrize(
    ("line", "call"),
    [
        ("inspect A", lambda a, b: afinar.inspect(a)),
        ("diff A B", afinar.diff),
        ("convert A -o x.pt --dry-run", lambda a, b: afinar.convert(a, "x.pt", dry_run=True)),
        (
            "quantize A --type q4_k_m -o x.gguf --dry-run",
            lambda a, b: afinar.save(afinar.quantize(a, "q4_k_m"), "x.gguf", dry_run=True),
        ),
        (
            "prune A --drop-layers 1 -o x --dry-run",
            lambda a, b: afinar.save(afinar.prune(a, drop_layers=[1]), "x", dry_run=True),
        ),
    ],
)
def test_a_report_prints_as_its_command_does(line, call, fine_tunes, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = dict(zip("AB", fine_tunes, strict=False))
    done = cli(*(names.get(word, word) for word in line.split()))
    assert f"{call(*fine_tunes[:2])}\n" == done.err + done.out


def test_jupyter_gets_tables_in_which_names_stay_text(tmp_path):
    name = "<script>alert(1)</script> & $x$"
    save_file({name: np.ones((2, 3), np.float32)}, tmp_path / "<b>.safetensors")
    report = afinar.inspect(tmp_path / "<b>.safetensors")
    shown, _ = DisplayFormatter().format(report)
    page = ElementTree.fromstring(shown["text/html"])
    assert [[cell.text for cell in row] for row in page.iter("tr")] == [
        ["Tensor", "type", "shape", "parameters", "size"],
        [name, "float32", "[2, 3]", "6", "24 B"],
    ]
    assert "<b>.safetensors" in page.find("pre").text
    assert shown["text/plain"] == str(report)


def test_what_another_thread_prints_meanwhile_is_left_to_it(base, capsys, monkeypatch):
    def interrupted(*_, **__):
        (other := threading.Thread(target=print, args=["from elsewhere"])).start()
        other.join()

    monkeypatch.setattr(inspect, "print_table", interrupted)
    assert "elsewhere" not in str(afinar.inspect(base))
    assert capsys.readouterr().out == "from elsewhere\n"


def test_progress_is_shown_only_while_it_is_on(capsys):
    for news, on in {"first": True, "second": True, "third": False}.items():
        afinar.show_progress(on)
        progress.say(news)
    assert capsys.readouterr().err == "first\nsecond\n"


def test_a_notebook_gets_one_line_that_is_drawn_again(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.colab", None)
    monkeypatch.setattr("afinar.cli.display._SECONDS_BEFORE_SHOWN", 0)
    afinar.show_progress()
    try:
        with progress.task("Training", 4, "steps") as task:
            task.advance(1, "loss 2.5")
    finally:
        afinar.show_progress(False)
    _, started, advanced, erased, last = capsys.readouterr().err.split("\r")
    assert started == f"Training {'─' * 20} 0/4 steps"
    assert advanced.startswith(f"Training {'━' * 5}{'─' * 15} 1/4 steps, loss 2.5")
    assert (erased, last) == (" " * len(advanced), "")
