import json
import shutil

import gguf
import numpy as np
import pytest

import afinar
from afinar.storage.disk import InputFile
from tests.formats.test_loading import adapt
from tests.support import tiny


def test_a_folder_is_described_as_transformers_sees_it(base, cli):
    built, report = tiny.model(), cli("inspect", base, "--json").json
    count = built.num_parameters()
    assert (report["format"], report["architecture"]) == ("folder", "LlamaForCausalLM")
    assert report["types"] == {
        "float32": {"tensors": 20, "parameters": count, "size_bytes": 4 * count}
    }
    assert (report["parameters"], report["size_bytes"]) == (count, 4 * count)
    assert {t["name"]: tuple(t["shape"]) for t in report["tensors"]} == {
        name: parameter.shape for name, parameter in built.named_parameters()
    }
    assert report["tokenizer"]["vocabulary_size"] == len(tiny.tokenizer())
    assert report["tokenizer"]["special_tokens"]["eos"] == "<|im_end|>"
    assert report["chat_template"] == tiny.CHAT_TEMPLATE
    assert "layers 2, hidden size 64, heads 8, KV heads 2" in cli("inspect", base).out


def test_layers_fold_only_where_shape_and_type_agree():
    model = {f"h.{layer}.w": np.ones(3 if layer == 3 else 2) for layer in range(12)}
    model |= {f"h.0.experts.{expert}.w": np.ones(1) for expert in range(4)}
    folded = {row.name: row.parameters for row in afinar.inspect(model).folded_tensors}
    assert folded == {"h.{0-2,4-11}.w": 22, "h.3.w": 3, "h.0.experts.{0-3}.w": 4}


def test_only_the_header_is_read(tmp_path, monkeypatch):
    afinar.save({"w": np.zeros((2000, 1000), np.float32)}, tmp_path / "a.safetensors")
    counts, array = [], InputFile.array
    monkeypatch.setattr(InputFile, "array", lambda *given: counts.append(given[2]) or array(*given))
    assert afinar.inspect(tmp_path / "a.safetensors").parameters == 2_000_000
    assert 0 < sum(counts) < 10_000


def test_statistics_match_numpy_across_tiles_and_layers():
    values = np.random.default_rng(0).normal(1e6, 1, (2, 900, 700))
    values[0, :9], values[1, 5, :3], values[1, 800, 0] = 0, np.nan, -np.inf
    report = afinar.inspect({"h.0.w": values[0], "h.1.w": values[1]}, stats=True)
    for row, array in ((report.tensors[1], values[1]), (report.folded_tensors[0], values)):
        finite, stats = array[np.isfinite(array)], row.stats
        expected = (finite.min(), finite.max(), finite.mean(), finite.std(), np.mean(array == 0))
        assert (stats.min, stats.max, stats.mean, stats.std, stats.sparsity) == pytest.approx(
            expected
        )
        assert (stats.nan_count, stats.inf_count) == (3, 1)


def test_a_gguf_file_of_any_architecture(tmp_path, cli):
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "novel")
    writer.add_block_count(2)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<s>", "</s>", "a"])
    writer.add_eos_token_id(1)
    writer.add_chat_template("{{ messages }}")
    kind = gguf.GGMLQuantizationType.Q8_0
    for layer in range(2):
        blocks = gguf.quantize(np.full((3, 64), 127, np.float32), kind)
        writer.add_tensor(f"blk.{layer}.ssm.weight", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    printed = " ".join(cli("inspect", tmp_path / "a.gguf", "--stats").out.split())
    assert (
        "architecture novel: layers 2 parameters 384 in 2 tensors size 408 B, 8.50 bits" in printed
    )
    assert "SentencePiece, 3 tokens, eos </s> chat template {{ messages }}" in printed
    assert printed.endswith("blk.{0-1}.ssm.weight q8_0 [3, 64] 127 127 127 0 0.0% 0 0")


def test_provenance_is_shown(base, tmp_path, cli):
    afinar.convert(base, tmp_path / "a.pt", dtype="float16")
    assert ": convert(base, dtype=float16)" in cli("inspect", tmp_path / "a.pt").out


def test_an_adapter_is_described_without_its_base(tmp_path):
    adapt(tiny.model(), tmp_path, 1)
    report = afinar.inspect(tmp_path)
    assert (report.architecture, report.settings) == ("LORA adapter", {"rank": 4, "alpha": 6})
    assert report.parameters == 2 * 2 * 4 * 64


def test_an_unknown_quantization_is_shown_as_stored(base, tmp_path):
    path = shutil.copytree(base, tmp_path / "model")
    (path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "new"}}))
    assert "not of its weights" in afinar.inspect(path).warnings[0]


def test_names_cannot_steer_the_terminal(tmp_path, cli):
    afinar.save({"[bold]\x1b]0;x\x07": np.ones(1)}, tmp_path / "a.safetensors")
    assert "[bold]\\x1b]0;x\\x07" in cli("inspect", tmp_path / "a.safetensors").out
