"""A model that a command cannot run is told so from its config."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support import rows, tiny

LINES = {
    "train": "train MODEL --data ROWS -o OUT",
    "eval": "eval BASE MODEL --data ROWS",
    "generate": "generate MODEL Hello",
    "quantize": "quantize MODEL --type int8 --calibrate ROWS -o OUT",
    "prune": "prune MODEL --sparsity 0.5 --calibrate ROWS -o OUT",
}


@pytest.mark.parametrize("command", LINES)
@pytest.mark.parametrize(
    ("model_type", "kind"),
    [
        ("whisper", "an encoder-decoder model"),
        ("t5", "an encoder-decoder model"),
        ("bert", "an encoder"),
        ("vit", "another kind of model"),
    ],
)
def test_the_wrong_kind_is_named_before_any_weight_is_read(
    command, model_type, kind, base, tmp_path, cli, monkeypatch
):
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text(json.dumps({"model_type": model_type}))
    save_file({"layers.0.fc.weight": np.ones((2, 64), np.float32)}, model / "model.safetensors")
    if model_type != "vit":
        tiny.tokenizer().save_pretrained(model)
    monkeypatch.setattr("afinar.checkpoint.Tensor.map_tiles", None)
    names = {"MODEL": model, "BASE": base, "OUT": tmp_path / "out"}
    names["ROWS"] = rows.uneven(tmp_path / "rows.jsonl", 2)
    done = cli(*(names.get(word, word) for word in LINES[command].split()))
    assert (done.status, f"is {kind} ({model_type}), and" in done.err) == (2, True), done.err
    assert ("--task classify" in done.err) == (model_type == "bert")
