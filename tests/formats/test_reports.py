"""A report travels with a lazy checkpoint for as long as its tensors are the ones it speaks of."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import afinar
from afinar.formats.reports import Report, with_report
from afinar.storage.disk import FilePlan


@dataclass
class Note(Report):
    tensors: dict
    word: str

    def sidecars(self, output):
        return {output.with_suffix(f".{self.word}"): FilePlan.of(self.word.encode())}

    def finish(self, saved, written):
        return replace(saved, warnings=[*saved.warnings, self.word])


@pytest.fixture
def model():
    return afinar.load({"layers.0.up.weight": np.arange(1, 257, dtype=np.float32).reshape(4, 64)})


def test_reports_finish_in_order_and_their_files_arrive_with_the_model(model, tmp_path):
    for word in ("first", "second"):
        model = with_report(model, Note(model.tensors, word))
    output = tmp_path / "out.safetensors"
    assert afinar.save(model, output, dry_run=True).warnings == ["first", "second"]
    assert not list(tmp_path.iterdir())

    (tmp_path / "out.second").write_text("mine")
    with pytest.raises(afinar.InputError, match=r"out\.second already exists"):
        afinar.save(model, output)
    assert [path.name for path in tmp_path.iterdir()] == ["out.second"]

    afinar.save(model, output, force=True, sync=False)
    assert [(tmp_path / f"out.{word}").read_text() for word in ("first", "second")] == [
        "first",
        "second",
    ]


def test_only_the_operation_that_made_the_tensors_reports(model, tmp_path):
    def saved(model):
        return vars(afinar.save(model, tmp_path / "out.safetensors", force=True, sync=False))

    pruned = afinar.prune(model, sparsity=0.25)
    assert saved(pruned)["sparsity"] == 0.25
    assert saved(replace(pruned, name="another"))["sparsity"] == 0.25
    assert "sparsity" not in saved(pruned.astype(np.dtype(np.float16)))

    quantized = saved(afinar.quantize(pruned, "int8"))
    assert quantized["parameters_quantized"] == 256
    assert "sparsity" not in quantized
    assert not hasattr(pruned, "tuning")
