"""What fuzzing found, each reduced to one change in a valid sample."""

import functools
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import afinar
from afinar.formats import safetensors
from afinar.yaml_file import read_yaml
from tests.fuzzing import samples
from tests.fuzzing.parsers import PARSERS

CONFIG, TOKENIZER, SETTINGS = "config.json", "tokenizer.json", "tokenizer_config.json"
ADAPTER, GENERATION = "adapter_config.json", "generation_config.json"
YARN = {"rope_type": "yarn", "factor": 2, "mscale": 1, "mscale_all_dim": 1}
FP8 = {"quant_method": "fp8", "weight_block_size": {"a": 1}}
MEASURES = {"mse": 0, "max_error": 0, "sqnr_db": 0, "compression_ratio": 1}
METASPACE = {"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": True}

CHANGED_KEYS = [
    ("folder/whole", CONFIG, {"architectures": 5}, "under 'architectures', at 5"),
    ("folder/whole", SETTINGS, {"chat_template": [{"name": "a"}]}, "under 'chat_template'"),
    ("folder/sharded", TOKENIZER, {"model": "x"}, "under 'model'.*should be an object"),
    ("folder/sharded", TOKENIZER, {"version": "\ud800"}, "not valid JSON.*surrogates"),
    ("folder/sharded", "model.safetensors.index.json", {"weight_map": {"w": "x" * 999}}, "missing"),
    ("quantized/fp8", CONFIG, {"quantization_config": FP8}, "quantization_config.* is malformed"),
    ("gguf-export/llama", GENERATION, {"top_k": 10**400}, "under 'top_k'"),
    ("gguf-export/llama", GENERATION, {"temperature": 1e308}, "under 'temperature'"),
    ("gguf-export/llama", SETTINGS, {"added_tokens_decoder": {"1": {"content": 1}}}, "string"),
    ("gguf-export/qwen2", CONFIG, {"rope_scaling": YARN | {"mscale": [1]}}, "mscale should be"),
    ("gguf-export/phi3", TOKENIZER, {"pre_tokenizer": METASPACE}, "cannot apply this step"),
    ("gguf-export/llama", CONFIG, {"num_hidden_layers": 10**9}, "2,000 layers"),
    ("adapter/plain", ADAPTER, {"rank_pattern": True}, "under 'rank_pattern'"),
    ("adapter/plain", ADAPTER, {"alpha_pattern": {"k_proj": {}}}, "under 'alpha_pattern'"),
    ("adapter/tokens", ADAPTER, {"trainable_token_indices": [-1, 1]}, "greater than or equal"),
    ("adapter/plain", "afinar.json", {"base_path": []}, "how the adapter is to be folded"),
    ("adapter/plain", "afinar.json", {"base_path": "x" * 999}, "cannot be found"),
    ("adapter/plain", "afinar.json", {"base_path": "."}, "lead back to it"),
    ("states/v1", "scheduler.json", {"step": []}, "not a scheduler state"),
    ("states/v1", "suite.json", {"results": [{"mse": 10**400}]}, "malformed result"),
    ("states/v1", "suite.json", {"results": [MEASURES | {"bits": np.nan}]}, "malformed.*range"),
]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @functools.cache
    def build(parser):
        PARSERS[parser].samples(root := tmp_path_factory.mktemp(parser))
        return root

    return build


def use_all(parser, folder):
    for use in PARSERS[parser].uses:
        use(folder)


@pytest.mark.parametrize(("sample", "file", "changes", "message"), CHANGED_KEYS)
def test_a_value_of_the_wrong_kind_is_named(built, tmp_path, sample, file, changes, message):
    parser, name = sample.split("/")
    path = shutil.copytree(built(parser), tmp_path / "copy") / name / file
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))
    with pytest.raises(afinar.InputError, match=message):
        use_all(parser, path.parent)


@pytest.mark.parametrize(
    ("tensors", "state", "message"),
    [
        # Fused Adam would read and write beyond this one.
        ({"optimizer/exp_avg/weight": np.zeros((0, 1), "f4")}, {}, "exp_avg/weight .* no place"),
        ({"optimizer/step/weight": np.zeros(0, "f4")}, {}, "step/weight .* no place"),
        ({"optimizer/exp_avg_sq/weight": None}, {}, "state for weight is incomplete"),
        ({"history": np.zeros(8)}, {}, "lacks the history of its 2 steps"),
        ({}, {"seconds": "1", "validation_losses": {"x": 1}}, r"(?s)seconds.*validation_losses"),
        ({}, {"settings": None}, "settings is missing or malformed"),
    ],
)
def test_a_damaged_training_checkpoint_is_not_resumed(built, tmp_path, tensors, state, message):
    stored, notes = safetensors.read_tensors(built("checkpoint") / "v1" / "checkpoint.safetensors")
    kept = afinar.load({name: t for name, t in (stored | tensors).items() if t is not None})
    notes["afinar.run"] = json.dumps(json.loads(notes["afinar.run"]) | state)
    samples.write(tmp_path, {"checkpoint.safetensors": safetensors.plan_tensors(kept, notes)})
    with pytest.raises(afinar.InputError, match=message):
        use_all("checkpoint", tmp_path)


@pytest.mark.parametrize(
    "text", ["a: !!bool 3", "{[[1]]: 2}", "a: !!omap 1", "%YAML 1.3\n---\na: 1"]
)
def test_yaml_that_its_library_stumbles_on_is_refused(tmp_path, text):
    with pytest.raises(afinar.InputError, match=r"a\.yaml"):
        read_yaml(tmp_path / "a.yaml", text)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("sample", "parts"),
    [
        ("0", {"weight.nested_absmax": np.inf, "weight.absmax": 127}),  # level 127 is zero
        ("2", {"weight_scale": 3e38}),
    ],
)
def test_a_wild_scale_draws_no_warning_from_numpy(built, tmp_path, sample, parts):
    folder = shutil.copytree(built("quantized") / sample, tmp_path / "copy")
    stored = load_file(folder / "model.safetensors")
    for part, value in parts.items():
        stored[f"layers.0.up.{part}"][:] = value
    save_file(stored, folder / "model.safetensors")
    assert not np.isfinite(afinar.load(folder)["layers.0.up.weight"].read(slice(0, 4))).all()


@pytest.mark.parametrize(
    ("parser", "text", "message"),
    [
        ("mergekit", "tokenizer: {source: {a: null}}", "needs a model or a path"),
        ("mergekit", "tokenizer: {source: ''}", "source is empty"),
        ("mergekit", f"parameters: {{weight: {10**400}}}", "weight is too large"),
        ("recipe", f"steps: {{a: {{eval: {{models: a/b, data: {'x' * 999}}}}}}}", "not a file"),
    ],
    ids=["no-model", "empty-source", "huge-weight", "long-name"],
)
def test_an_odd_value_in_yaml_is_named(tmp_path, parser, text, message):
    name, start = {
        "mergekit": ("merge.yaml", "merge_method: linear\nmodels: [{model: a/b}, {model: a/c}]"),
        "recipe": ("recipe.yaml", "version: 1"),
    }[parser]
    (tmp_path / name).write_text(f"{start}\n{text}")
    with pytest.raises(afinar.InputError, match=message):
        use_all(parser, tmp_path)


@pytest.mark.parametrize(
    ("parser", "name", "text", "message"),
    [
        ("chat-rows", "a.jsonl", r'{"prompt": "a", "completion": "b", "label": "\ud800"}', "half"),
        ("answers", "answers.jsonl", "[" * 10_000, "first line is damaged"),
    ],
    ids=["cut-label", "deep-heading"],
)
def test_an_odd_line_of_json_is_named(tmp_path, parser, name, text, message):
    samples.write(tmp_path / "in", {name: f"{text}\n".encode()})
    with pytest.raises(afinar.InputError, match=message):
        use_all(parser, tmp_path / "in")


def test_a_scheduler_state_that_is_no_mapping_is_refused():
    with pytest.raises(afinar.InputError, match="not a scheduler state"):
        afinar.optim.Scheduler(lambda step: 1.0).load_state_dict("step")


def test_an_npy_shape_of_booleans_is_refused(tmp_path):
    header = b"{'descr': '<f4', 'fortran_order': False, 'shape': (True,)}"
    content = b"\x93NUMPY\1\0" + bytes([len(header), 0]) + header + bytes(4)
    with pytest.raises(afinar.InputError, match="not a list of lengths"):
        afinar.load(samples.zipped(tmp_path / "a.npz", {"w.npy": content}))
