"""What holds for every family, on a tiny random model in its published layout."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

import afinar
from afinar import InputError
from afinar.adapters.method import Method
from afinar.architectures.families import FAMILIES, family_of
from afinar.checkpoint.layers import main_stack
from afinar.data.packing import pack
from afinar.training.plan import plan_model
from tests.architectures import examples
from tests.support import networks, tiny

CAUSAL = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
TOKENS = list(range(3, 300, 13))
ROUNDED = ("norm.weight", "A_log")
"""A file holds 1 + w or -exp(w) for some of these, in float32."""


def test_every_family_has_an_example(example):
    found = [family_of(afinar.load(example(name)).config) for name in examples.FAMILIES]

    assert [family.name for family in FAMILIES if family not in found] == ["bert"]  # see its tests


@pytest.mark.peer
@pytest.mark.parametrize("newer", [False, True], ids=["9222", "newer"])
@pytest.mark.parametrize("name", examples.MODELS)
def test_llama_cpp_gives_transformers_ids_and_logits(name, newer, example, tmp_path):
    path = examples.to_gguf(example(name), tmp_path / "model.gguf")

    tokens, logits = examples.llama_logits(path, newer=newer)

    assert tokens == examples.ids(example(name))
    tolerance = 1e-2 if name.startswith(("gemma", "gpt2")) else 3e-4  # ggml's GELU is a table
    np.testing.assert_allclose(logits, examples.logits(example(name), tokens), atol=tolerance)


@pytest.mark.parametrize("name", examples.MODELS)
def test_the_way_back_gives_the_same_ids_weights_and_logits(name, example, tmp_path):
    afinar.save(examples.to_gguf(example(name), tmp_path / "m.gguf"), tmp_path / "back", sync=False)

    tokens = examples.ids(example(name))
    assert examples.ids(tmp_path / "back") == tokens
    back, original = examples.loaded(tmp_path / "back"), examples.loaded(example(name))
    logits = examples.logits(back, tokens)
    np.testing.assert_allclose(logits, examples.logits(original, tokens), atol=3e-4)
    expected = {key.replace("language_model.", ""): t for key, t in original.state_dict().items()}
    for key, tensor in back.state_dict().items():
        if name != "granite 4" or key in expected:  # whose MLP comes back under Granite's names
            torch.testing.assert_close(
                tensor, expected[key], rtol=0, atol=5e-7 * key.endswith(ROUNDED), msg=key
            )


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "qwen3moe", "qwen3vlmoe", "deepseek2"])
def test_experts_as_transformers_holds_them_give_the_same_file(name, example, tmp_path):
    fused = examples.build(name, tmp_path / "fused", fused=True)

    ours = examples.arrays(examples.to_gguf(fused, tmp_path / "fused.gguf"))

    published = examples.arrays(examples.to_gguf(example(name), tmp_path / "published.gguf"))
    np.testing.assert_equal(ours, published)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", examples.FAMILIES)
def test_a_peft_adapter_folds_to_pefts_logits(name, example, tmp_path):
    live = examples.adapted(example(name), tmp_path / "adapter")

    afinar.save(f"{example(name)}+{tmp_path / 'adapter'}", tmp_path / "folded", sync=False)

    logits = examples.logits(tmp_path / "folded", TOKENS)
    np.testing.assert_allclose(logits, examples.logits(live, TOKENS), atol=1e-3)
    assert np.abs(logits - examples.logits(example(name), TOKENS)).max() > 0.1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", examples.FAMILIES)
def test_our_adapter_gives_peft_the_logits_that_it_folds_to(name, example, tmp_path):
    data, adapter = tmp_path / "rows.jsonl", tmp_path / "adapter"
    data.write_text(json.dumps({"text": tiny.TEXT[:60]}) + "\n")
    settings = {"steps": 3, "lr": 0.01, "rank": 2, "targets": "all-linear", "sync": False}
    afinar.train(example(name), data=data, output=adapter, **settings)

    causal = afinar.load(example(name)).config["model_type"] in CAUSAL
    live = (
        peft.AutoPeftModelForCausalLM.from_pretrained(adapter, attn_implementation="eager")
        if causal
        else peft.PeftModel.from_pretrained(examples.loaded(example(name)), adapter)
    )

    afinar.save(adapter, tmp_path / "folded", sync=False)
    logits = examples.logits(live, TOKENS)
    np.testing.assert_allclose(logits, examples.logits(tmp_path / "folded", TOKENS), atol=1e-3)
    assert np.abs(logits - examples.logits(example(name), TOKENS)).max() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", examples.FAMILIES)
def test_training_starts_from_transformers_loss(name, example):
    network = plan_model(afinar.load(example(name)), Method(dtype="float32"), 0).build()
    rows = networks.examples()

    found = networks.losses(network, pack(rows)).detach()

    reference, expected = examples.loaded(example(name)), []
    for row in rows:
        log_probs = torch.tensor(examples.logits(reference, row.tokens.tolist())).log_softmax(-1)
        expected += [-log_probs[i - 1, row.tokens[i]] for i in np.flatnonzero(row.supervised)]
    np.testing.assert_allclose(found, expected, atol=1e-3)


REFUSED = {
    ("gemma4", 0): "layer 2 uses the keys and values of layer 0",
    ("gemma4", 1): "layer 3 uses the keys and values of layer 1",
    ("gemma4", 3): "layer 2 would be last",
    ("gemma4 with experts", 3): "layer 2 would be last",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", examples.FAMILIES)
def test_dropping_a_layer_is_skipping_it_or_is_refused(name, example, tmp_path):
    original, (_, depth) = examples.loaded(example(name)), main_stack(afinar.load(example(name)))
    decoder = original.base_model if name == "gpt2" else original.get_decoder()
    layers = decoder.h if name == "gpt2" else decoder.layers

    for layer in range(depth) if name.startswith("gemma4") else (0, depth - 1):
        if message := REFUSED.get((name, layer)):
            with pytest.raises(InputError, match=message):
                afinar.prune(example(name), drop_layers=str(layer))
            continue
        pruned = tmp_path / str(layer)
        afinar.save(afinar.prune(example(name), drop_layers=str(layer)), pruned, sync=False)
        with layers[layer].register_forward_hook(lambda _, inputs, output: inputs[0]):
            expected = examples.logits(original, TOKENS)
        np.testing.assert_allclose(examples.logits(pruned, TOKENS), expected, atol=1e-4)
