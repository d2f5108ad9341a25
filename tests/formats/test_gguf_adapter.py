from dataclasses import replace

import numpy as np
import pytest

import afinar
from afinar import InputError
from afinar.formats.gguf import model as gguf
from afinar.formats.loading import open_source
from afinar.formats.saving import save
from tests.architectures import examples
from tests.architectures.models import MODELS
from tests.support import tiny

_OF_TEXT = r"(?!.*vis).*\.\d+\..*(proj(_\w+)?|expert_gate|\.c_\w+|mlp\.\w+_linear|\.w\d)"
_EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
TARGETS = {
    name: {"target_modules": _OF_TEXT} for name in examples.FAMILIES if "vision" in MODELS[name][2]
}
TARGETS["deepseek2"] = {"target_modules": ["o_proj", "gate_proj", "up_proj", "down_proj"]}
TARGETS["gpt-oss"] = {"target_modules": ["q_proj"], "target_parameters": _EXPERTS}
TARGETS["granitemoe"] = {
    "target_modules": ["q_proj"],
    "target_parameters": [*_EXPERTS, "router.weight"],
}
TARGETS["gemma4 with experts"] = {"target_modules": ["proj"], "target_parameters": _EXPERTS}
"""Where PEFT's all-linear takes a vision tower or what llama.cpp ignores, or leaves out experts."""
UNEVEN = {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 3}}


def adapted(folder, path, **settings):
    """A model with a live adapter, and that adapter as a checkpoint with its base's config."""
    live = examples.adapted(folder, path, **settings)
    adapter = open_source(str(path))
    config = {"config.json": (folder / "config.json").read_bytes()}
    return live, replace(adapter, files=adapter.files.replacing(config))


def test_each_modules_scaled_product_is_pefts_change(base, tmp_path, cli):
    live, _ = adapted(base, tmp_path / "adapter", **UNEVEN)
    tiny.save(live.merge_and_unload(), tmp_path / "folded")

    done = cli("convert", tmp_path / "adapter", "-o", tmp_path / "adapter.gguf", "--as-adapter")

    assert done.status == 0, done.err
    fields, factors = (f(tmp_path / "adapter.gguf") for f in (examples.fields, examples.arrays))
    assert (fields["general.type"], fields["adapter.type"]) == ("adapter", "lora")
    before = examples.arrays(examples.to_gguf(base, tmp_path / "before.gguf"))
    after = examples.arrays(examples.to_gguf(tmp_path / "folded", tmp_path / "after.gguf"))
    assert len(factors) == 2 * 7 * 2
    for name in {key.rpartition(".")[0] for key in factors}:
        a, b = factors[f"{name}.lora_a"], factors[f"{name}.lora_b"]
        change = fields["adapter.lora.alpha"] / len(a) * b @ a
        np.testing.assert_allclose(change, after[name] - before[name], atol=1e-6)
    with pytest.raises(InputError, match="GGUF adapter, not a model"):
        afinar.load(tmp_path / "adapter.gguf")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "lora_magnitude_vector is not a LoRA factor"),
        ({"modules_to_save": ["norm"]}, r"norm\.weight is not a LoRA factor"),
        ({"target_modules": ["embed_tokens"]}, "also the head"),
    ],
)
def test_an_adapter_that_is_not_plain_is_refused(settings, message, base, tmp_path):
    _, adapter = adapted(base, tmp_path, **settings)

    with pytest.raises(InputError, match=f"(?s){message}.*Fold it into its base"):
        gguf.plan(adapter)


def test_an_adapter_that_llama_cpp_would_ignore_is_refused(tmp_path):
    folder = examples.build("deepseek2", tmp_path / "model")
    _, adapter = adapted(folder, tmp_path / "adapter", target_modules=["q_a_proj", "kv_b_proj"])

    with pytest.raises(
        InputError, match=r"(?s)(?=.*q_a_proj: llama).*kv_b_proj: llama.cpp adapts no"
    ):
        gguf.plan(adapter)


def test_an_adapter_of_another_base_is_refused(base, tmp_path):
    _, adapter = adapted(base, tmp_path, target_modules=["up_proj"])
    files = adapter.files.updating("config.json", {"intermediate_size": 128})

    with pytest.raises(InputError, match=r"\[96, 4\] and \[4, 64\], and the base needs \[128, 4\]"):
        gguf.plan(replace(adapter, files=files))


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, TARGETS.get(name, {})) for name in examples.FAMILIES),
        ("llama", UNEVEN),
        ("mistral", {"target_modules": ["embed_tokens", "lm_head"]}),
    ],
)
def test_llama_cpp_applies_it_as_peft_does(name, settings, tmp_path):
    folder = examples.build(name, tmp_path / "model")
    live, adapter = adapted(folder, tmp_path / "adapter", **settings)
    save(adapter, tmp_path / "adapter.gguf")

    model = examples.to_gguf(folder, tmp_path / "model.gguf")
    newer = name.startswith("glm4")  # 9222 aborts on these
    tokens, logits = examples.llama_logits(model, "--lora", tmp_path / "adapter.gguf", newer=newer)

    misses = np.abs(logits - examples.logits(live, tokens)).max(axis=1)
    assert np.sum(misses > 1e-2) <= (name == "gemma4 with experts")  # ggml's GELU may tip a router
    assert np.abs(logits - examples.logits(folder, tokens)).max() > 0.3
