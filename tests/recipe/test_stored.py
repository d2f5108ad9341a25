"""A recipe, its step cache and its output, as the first release wrote them."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import afinar

DATA = Path(__file__).parent / "data"


@pytest.fixture
def recipe(tmp_path):
    save_file({"w": np.float32([3, 4])}, tmp_path / "model.safetensors")
    cache = shutil.copy(DATA / "ledger-v1.json", tmp_path / ".recipe-v1.afinar.json")
    [(name, _, changed)] = json.loads(cache.read_bytes())["steps"]["half"]["output"]
    os.utime(shutil.copy(DATA / "provenance-v1.safetensors", tmp_path / name), ns=(0, changed))
    return shutil.copy(DATA / "recipe-v1.yaml", tmp_path)


def test_the_step_cache_still_tells_that_an_output_is_the_recipes_to_replace(recipe, tmp_path):
    afinar.run(recipe)
    assert load_file(tmp_path / "half.safetensors")["w"].tolist() == [3, 4]


@pytest.mark.parametrize(
    ("old", "new"),
    [('"format_version": 1', '"format_version": 2'), ('"output"', '"put"'), ("{", "[")],
)
def test_a_newer_or_damaged_step_cache_vouches_for_nothing(recipe, tmp_path, old, new):
    cache = tmp_path / ".recipe-v1.afinar.json"
    cache.write_text(cache.read_text().replace(old, new, 1))
    with pytest.raises(afinar.InputError, match="already exists"):
        afinar.run(recipe)


def test_an_outputs_record_is_still_read():
    made = afinar.load(DATA / "provenance-v1.safetensors").provenance["made"]
    assert (made["format_version"], made["operation"]) == (1, "convert")
    assert made["inputs"] == [{"path": "model.safetensors"}]
    assert made["options"] == {"dtype": "float16"}
