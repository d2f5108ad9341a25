import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

import afinar
from afinar.formats.references import split_reference
from tests.support import tiny
from tests.support.arrays import assert_holds, every_dtype


def adapt(built, path, seed, **saving):
    """Save a random LoRA adapter of `built`, and return PEFT's own fold of it."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(built, config)
    adapted.save_pretrained(path, **saving)
    return adapted.merge_and_unload()


def assert_close(model, built):
    for name, expected in built.state_dict().items():
        np.testing.assert_allclose(model[name].numpy(), expected, atol=1e-6)


def test_a_torch_state_dict_of_any_dtype():
    assert_holds(afinar.load(every_dtype()), every_dtype())
    with pytest.raises(afinar.InputError, match="optimizer is not a tensor"):
        afinar.load({"optimizer": {"lr": 0.1}})


@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "bin"])
def test_a_bare_adapter_means_its_base_with_it_folded_in(base, tmp_path, safe):
    built = transformers.AutoModelForCausalLM.from_pretrained(base)
    folded = adapt(built, tmp_path / "adapter", 1, safe_serialization=safe)
    assert_close(afinar.load(tmp_path / "adapter"), folded)


def test_adapters_are_folded_in_the_order_written(base, tmp_path):
    folded = adapt(adapt(tiny.model(), tmp_path / "a", 1), tmp_path / "b+c", 2)
    assert_close(afinar.load(f"{base}+{tmp_path / 'a'}+{tmp_path / 'b+c'}"), folded)


def test_an_adapter_whose_base_is_gone_asks_for_it(tmp_path):
    adapt(tiny.model(), tmp_path / "a", 1)
    config = json.loads((path := tmp_path / "a" / "adapter_config.json").read_text())
    for recorded, cause in {
        None: "cannot be found",
        str(tmp_path / "gone"): "cannot be found",
        str(tmp_path / "a"): "cannot be found",
        f"{tmp_path}/a/.": "lead back to it",
    }.items():
        path.write_text(json.dumps(config | {"base_model_name_or_path": recorded}))
        with pytest.raises(afinar.InputError, match=rf"{cause}.*MODEL\+"):
            afinar.load(tmp_path / "a")


def test_an_existing_path_wins_over_other_spellings(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("c++", "owner/model@v1"):
        shutil.copytree(base, name)
        assert_holds(afinar.load(name), tiny.weights(base))
    assert split_reference("c+++owner/adapter+b") == ["c++", "owner/adapter", "b"]


@pytest.mark.parametrize("name", ["model.gguf", "./model", "here/model", "a b", "~old.pt"])
def test_a_mistyped_path_is_not_looked_for_on_the_hub(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    with pytest.raises(afinar.InputError, match="does not exist"):
        afinar.load(name)


def test_an_empty_part_and_a_misplaced_key_are_refused(base):
    with pytest.raises(afinar.InputError, match="name is empty"):
        afinar.load(f"{base}+")
    with pytest.raises(afinar.InputError, match="part of a PyTorch file"):
        afinar.load(base, key="model")
