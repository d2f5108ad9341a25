"""mergekit configurations, on values worked by hand."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import save_file

import afinar
from tests.support import rows, tiny
from tests.support.arrays import assert_holds

NAMES = [
    "embed.weight",
    *(f"blocks.{i}.{part}.weight" for part in ("attn", "mlp") for i in range(3)),
]
PAIR = "models: [{model: zeros.safetensors}, {model: ones.safetensors}]\n"
TIES = "merge_method: ties\nbase_model: zeros.safetensors\nmodels: [{model: ones.safetensors}]\n"
SLICE = (
    "merge_method: passthrough\nslices: [{sources: [{model: ones.safetensors, layer_range: %s}]}]"
)


@pytest.fixture
def merge(tmp_path):
    """Merges a configuration that lies beside two models of an architecture nobody knows."""
    for name, value in (("zeros", 0), ("ones", 1)):
        tensors = {key: np.full(2, value, np.float32) for key in NAMES}
        save_file(tensors, tmp_path / f"{name}.safetensors")

    def run(text, **options):
        (tmp_path / "merge.yaml").write_text(text)
        return afinar.merge(tmp_path / "merge.yaml", **options)

    return run


def test_filters_gradients_and_precedence(merge):
    merged = merge("""
merge_method: linear
models:
  - model: {model: {path: zeros.safetensors}}
  - model: ones.safetensors
    parameters: {weight: [{filter: mlp, value: [1, 2, 4, 8]}, {filter: 0.attn, value: 1e-1}]}
parameters: {weight: [5, 7], normalize: false}
dtype: float16
out_dtype: float32
""")
    found = [merged[name].numpy()[0] for name in NAMES]
    np.testing.assert_allclose(found, [5, 0.1, 6, 7, 1, 3, 8], rtol=1e-6)


def test_stacked_layers_are_renumbered_with_their_lists_and_load(merge, tmp_path):
    kinds = ["sliding_attention", "full_attention", "full_attention"]
    settings = {"num_hidden_layers": 3, "layer_types": kinds, "head_dim": 8, "sliding_window": 4}
    model = tiny.model("gemma2", **settings)
    tiny.save(model, tmp_path / "model")
    pieces = [f"{{sources: [{{model: model, layer_range: {r}}}]}}" for r in ([0, 2], [0, 3])]
    afinar.save(
        merge(f"merge_method: passthrough\nslices: [{', '.join(pieces)}]"), tmp_path / "out"
    )

    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    order = [0, 1, 0, 1, 2]
    assert loaded.config.layer_types == [kinds[i] for i in order]
    for layer, source in zip(loaded.model.layers, order, strict=True):
        torch.testing.assert_close(layer.state_dict(), model.model.layers[source].state_dict())
    assert tiny.logits(loaded).isfinite().all()


def stacked(merge, *ranges):
    pieces = [f"{{sources: [{{model: model, layer_range: {r}}}]}}" for r in ranges]
    return merge(f"merge_method: passthrough\nslices: [{', '.join(pieces)}]")


def test_stacked_layers_keep_a_window_that_the_config_only_implies(merge, tmp_path):
    model = tiny.model("gemma2", num_hidden_layers=4, head_dim=8, sliding_window=4)
    file = tiny.save(model, tmp_path / "model") / "config.json"
    config = json.loads(file.read_text())
    del config["layer_types"]  # as transformers 4 wrote it
    file.write_text(json.dumps(config))

    afinar.save(stacked(merge, [0, 1], [2, 4]), tmp_path / "out")
    model.model.layers[1].register_forward_hook(lambda module, inputs, output: inputs[0])
    torch.testing.assert_close(tiny.logits(tmp_path / "out"), tiny.logits(model))


def test_stacked_dense_layers_are_counted_and_must_come_first(merge, tmp_path):
    experts = {"n_routed_experts": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
    tiny.save(tiny.model("glm4_moe", **experts), tmp_path / "model")
    assert stacked(merge, [0, 1], [0, 2]).config["first_k_dense_replace"] == 2
    with pytest.raises(afinar.InputError, match="first_k_dense_replace: 1"):
        stacked(merge, [0, 2], [0, 2])


def test_layers_that_go_by_their_numbers_stay_in_place(merge, tmp_path):
    tiny.save(tiny.model("gpt2", scale_attn_by_inverse_layer_idx=True), tmp_path / "model")
    assert stacked(merge, [0, 1], [1, 2]).config["n_layer"] == 2
    with pytest.raises(afinar.InputError, match="depend on their numbers"):
        stacked(merge, [0, 2], [1, 2])


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("auto", "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"),
        ("chatml", "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"),
        ("alpaca", "### Instruction:\nQ\n\n### Response:\nA<|im_end|>\n\n"),
        ("exaone", "[|system|][|endofturn|]\n[|user|]Q\n[|assistant|]A[|endofturn|]\n"),
        ("mistral", "<|im_start|> [INST] Q [/INST] A<|im_end|>"),
        (
            "llama3",
            "<|im_start|><|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\nA<|eot_id|>",
        ),
        ("'{{ messages | length }} turns'", "2 turns"),
    ],
)
def test_chat_templates(merge, base, tmp_path, setting, expected):
    text = f"merge_method: passthrough\nmodels: [{{model: {base}}}]\nchat_template: {setting}"
    afinar.save(merge(text), tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.apply_chat_template(rows.chat("Q", "A"), tokenize=False) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TIES + "parameters: {weight: 1, densty: 0.5}", "line 4: .*Did you mean 'density'"),
        (TIES + "paramters: {weight: 1}", "line 4: .*Did you mean 'parameters'"),
        (TIES + "afinar: {version: 2}", "line 4: `version`: 2 needs a later afinar"),
        (TIES + "modules: {vision: {}}", "only the module `default`, not `vision`"),
        (PAIR + "merge_method: slerp\nbase_model: third", "two models, the base included"),
        (TIES + "parameters: {weight: 2024-13-45}", "YAML cannot read"),
        (TIES + "parameters: {weight: 1, int8_mask: 2024-01-01}", "int8_mask should be true or"),
        ("merge_method: passthrough\nmodels: [{model: %s.pt}]" % ("x" * 300), "does not exist"),
        (TIES, "ones.safetensors needs a value for weight"),
        (TIES + "parameters: {weight: 1, density: [0.5, 2]}", "between 0 and 1, and is 2"),
        (TIES + "parameters: {weight: high}", "should be a number"),
        (TIES + "parameters: {weight: [{filtr: mlp, value: 1}]}", "may have a `filter`"),
        (TIES + "parameters: {weight: 1}\nnormalise: true", "line 5: 'normalise' is not a key"),
        (TIES + "afinar: {density: 1}", "'density' is not a key"),
        (TIES + "parameters: {weight: 1}\ndtype: int8", "Unknown dtype"),
        (TIES + "parameters: {weight: 1}\nchat_template: chatlm", "Did you mean 'chatml'"),
        (TIES + "tokenizer: {}\ntokenizer_source: base", "excludes"),
        (TIES + "slices: [{sources: [{model: a, layer_range: [0, 1]}]}]", "exactly one of"),
        (PAIR + "merge_method: ties", "needs a base"),
        (PAIR + "merge_method: linear\nparameters: {weight: [0, 1]}", "sum to 0.*blocks.0"),
        (PAIR, "`merge_method` is missing"),
        (SLICE % [1, 9], "beyond the 3 layers"),
        (SLICE % [2, 2], "is empty"),
        ("merge_method: [", "not valid YAML"),
    ],
)
def test_mistakes_are_named_with_their_line(merge, text, message):
    with pytest.raises(afinar.InputError, match=message):
        merge(text)


@pytest.mark.parametrize(
    ("setting", "note"),
    [
        ("parameters: {weight: 2}\nnormalize: true", "line 5: 'normalize' has no effect"),
        ("parameters: {weight: 2}\nname: first", "line 5: 'name' has no effect"),
        ("parameters: {weight: 2}\nrandom_seed: 7", "line 5: 'random_seed' has no effect"),
        ("parameters: {weight: 2, t: 0.5}", "line 4: 't' .* task_arithmetic does not read it"),
        ("parameters: {weight: 2, dtype: float16}", "line 4: 'dtype' has no effect"),
        ("parameters: {weight: [{filter: atn, value: 9}, {value: 2}]}", "Did you mean 'attn'"),
        ("parameters: {weight: [{value: 2, density: 0.5}]}", "'density' has no effect in an"),
        ("  parameters: {weight: 2, int8_mask: true}", "line 4: 'int8_mask' has no effect"),
        ("  parameters: {weight: 2, lambda: 9}", "line 4: 'lambda' .* a model in"),
        ("  parameters: {weight: 2}\n  weight: 9", "line 5: 'weight' has no effect"),
        ("  parameters: {weight: 2}\n  layer_range: [0, 1]", "line 5: 'layer_range'"),
    ],
)
def test_a_setting_that_mergekit_ignores_is_noted_or_under_strict_refused(merge, setting, note):
    text = "merge_method: task_arithmetic\nmodels:\n- model: ones.safetensors\n"
    text += f"{setting}\nbase_model: zeros.safetensors"
    merged = merge(text)
    assert_holds(merged, dict.fromkeys(NAMES, np.float32([2, 2])))
    [warning] = merged.warnings
    assert re.search(note, warning)
    with pytest.raises(afinar.InputError, match=note):
        merge(text, strict=True)


def test_nuslerp_by_rows_yields_to_flattening_as_in_mergekit(merge, fine_tunes):
    text = (
        f"merge_method: nuslerp\nmodels: [{{model: {fine_tunes[0]}}}, {{model: {fine_tunes[1]}}}]"
    )
    text += "\nparameters: {weight: 1, nuslerp_row_wise: %s}"
    merged = merge(text % "true")
    assert_holds(merged, {name: tensor.numpy() for name, tensor in merge(text % "false").items()})
    assert "no effect unless nuslerp_flatten is false" in merged.warnings[0]


def test_options_that_the_file_decides_are_refused(merge):
    with pytest.raises(afinar.InputError, match="density: cannot be combined"):
        merge(TIES, density=0.5)
    with pytest.raises(afinar.InputError, match="strict: applies only to a YAML"):
        afinar.merge(["a", "b"], method="linear", strict=True)


def test_a_card_with_one_module_a_weighted_base_and_old_booleans(merge):
    merged = merge("""
merge_method: task_arithmetic
base_model: zeros.safetensors
modules:
  default:
    slices:
      - sources:
          - {model: zeros.safetensors, layer_range: [0, 3], parameters: {weight: 9}}
          - {model: ones.safetensors, layer_range: [0, 3]}
    parameters: {weight: 2}
parameters: {weight: 5, lambda: 3, normalize: no, int8_mask: 'true'}
""")
    assert {merged[name].numpy()[0] for name in NAMES} == {6}
    assert "line 8: as in mergekit, the base's own weight" in merged.warnings[0]


def test_a_slice_with_one_source_is_copied_beside_merged_ones(merge):
    merged = merge("""
merge_method: slerp
base_model: zeros.safetensors
slices:
  - sources: [{model: ones.safetensors, layer_range: [0, 1]}]
  - sources:
      - {model: zeros.safetensors, layer_range: [0, 1]}
      - {model: ones.safetensors, layer_range: [0, 1]}
parameters: {t: 0.5}
""")
    found = [merged[f"blocks.{i}.mlp.weight"].numpy()[0] for i in (0, 1)]
    assert found == pytest.approx([1, 0.5**0.5])


def test_slices_of_different_widths_are_refused(merge, base, tmp_path):
    narrow = tiny.save(tiny.model(intermediate_size=32), tmp_path / "narrow")
    pieces = [f"{{sources: [{{model: {model}, layer_range: [0, 2]}}]}}" for model in (base, narrow)]
    with pytest.raises(afinar.InputError, match=r"narrow has a model.layers.N.mlp.up_proj.weight"):
        merge(f"merge_method: passthrough\nslices: [{', '.join(pieces)}]")


def test_a_model_that_lends_its_tokenizer_lends_its_template_and_no_head(
    merge, fine_tunes, tmp_path
):
    untied = tiny.model(tie_word_embeddings=False)
    tiny.save(untied, tmp_path / "lender", tiny.tokenizer(chat_template="{{ 'lent' }}"))
    merged = merge(
        f"merge_method: linear\nmodels: [{{model: {fine_tunes[0]}}}, {{model: {fine_tunes[1]}}}]\n"
        "parameters: {weight: 1}\ntokenizer_source: lender"
    )
    assert merged.files.chat_template == "{{ 'lent' }}"
    assert "lm_head.weight" not in merged


def test_a_version_1_file_holds_afinars_own_options(base, fine_tunes, tmp_path, monkeypatch):
    monkeypatch.chdir(base.parent)
    file = Path(__file__).parent / "data" / "merge-v1.yaml"
    options = {"seed": 4, "only": "layers", "exclude": "mlp", "quantize": "int8"}
    expected = afinar.merge(fine_tunes[0], base=base, method="dare", **options)
    found = afinar.merge(file)
    assert_holds(found, {name: tensor.numpy() for name, tensor in expected.items()})
    assert found.provenance["inputs"][0]["options"]["on_mismatch"] == "keep-base"
    with pytest.raises(afinar.InputError, match="seed: is already set in"):
        afinar.merge(file, seed=5)
