"""One of anything is singular."""

import re

import numpy as np
from safetensors.numpy import save_file

from afinar.wording import counted
from tests.support import rows


def test_a_count_agrees_with_its_noun():
    assert [counted(n, "row") for n in (0, 1, 2000)] == ["0 rows", "1 row", "2,000 rows"]
    assert [counted(n, "row has", "rows have") for n in (1, 2)] == ["1 row has", "2 rows have"]


def test_commands_that_meet_one_of_everything_say_so(base, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"a": 1, "b": 2, "nan": np.nan}.items():
        save_file({"w": np.full((1, 1), value, np.float32)}, f"{name}.st")
    rows.write(tmp_path / "row.jsonl", [{"prompt": "The", "completion": "quick brown fox " * 9}])
    lines = [
        *("inspect a.st", "diff a.st a.st", "diff a.st b.st", "convert a.st -o c.pt"),
        *("prune a.st --sparsity 0.9 -o d.pt", "merge a.st nan.st --method linear -o e.pt"),
        "merge a.st b.st --method linear --weights 1 -o e.pt",
        "train BASE --data row.jsonl --preview --max-length 24",
        "train BASE --data row.jsonl --validation row.jsonl --warmup-steps 1 -o f",
        "generate BASE Hello --max-tokens 1",
    ]
    for line in lines:
        done = cli(*(base if word == "BASE" else word for word in line.split()))
        said = done.out + done.err
        assert re.search(r"\b(1|one) [a-z]", said, re.IGNORECASE), said
        assert not re.search(
            r"(?<![\d.,])\b1 (\w+ )?(are|were|have|[a-z]{2,}[^isau\W]s)\b", said
        ), said
