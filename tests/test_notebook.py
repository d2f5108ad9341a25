"""The example notebook runs in IPython, on a tiny stand-in and on the model that it names."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import afinar
from tests.support.docs_files import BASE

NOTEBOOK = Path(__file__).parents[1] / "examples/notebook.ipynb"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives the notebook's variables, and the HTML of each cell that shows some."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}))

    def run():
        pages = []
        for cell in json.loads(NOTEBOOK.read_text())["cells"]:
            if cell["cell_type"] == "code":
                done = shell.run_cell("".join(cell["source"]))
                done.raise_error()
                pages.append(shell.display_formatter.format(done.result)[0].get("text/html"))
        return shell.user_ns, [page for page in pages if page]

    yield run
    afinar.show_progress(False)
    shell.restore_sys_module_state()


@pytest.mark.slow
def test_its_gguf_holds_what_peft_makes_of_its_adapter(run, base):
    shutil.copytree(base, BASE)  # a path wins over a hub id
    _, pages = run()
    assert ["<table>" in page for page in pages] == [False, False, True]

    untuned = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    before = untuned.model.layers[1].mlp.up_proj.weight.detach().clone().numpy()
    merged = peft.PeftModel.from_pretrained(untuned, "orders").merge_and_unload()
    expected = merged.model.layers[1].mlp.up_proj.weight.detach().numpy()
    [stored] = [
        t for t in gguf.GGUFReader("orders.gguf").tensors if t.name == "blk.1.ffn_up.weight"
    ]
    error = np.linalg.norm(gguf.dequantize(stored.data, stored.tensor_type) - expected)
    assert error < 0.01 * np.linalg.norm(expected) < np.linalg.norm(before - expected)


@pytest.mark.peer
def test_the_real_model_learns_the_skill(run):
    variables, _ = run()
    assert variables["before"].exact_match == 0
    assert variables["after"].exact_match > 0.9
