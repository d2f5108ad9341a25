import json
import shutil

import gguf
import pytest
import torch

import afinar
from tests.formats.test_loading import adapt
from tests.support import tiny
from tests.support.arrays import assert_holds


def test_a_cast_rounds_as_torch_does_and_is_declared_and_recorded(base, tmp_path, cli):
    report = cli("convert", base, "-o", tmp_path / "out", "--dtype", "bf16", "--json").json
    expected = {name: weight.bfloat16() for name, weight in tiny.weights(base).items()}
    assert_holds(tiny.weights(tmp_path / "out"), expected)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["dtype"] == "bfloat16"
    record = json.loads((tmp_path / "out" / "afinar.json").read_text())
    assert (record["operation"], record["options"]) == ("convert", {"dtype": "bfloat16"})
    assert (report["source_format"], report["target_format"]) == ("folder", "folder")
    assert report["conversion_time_ms"] >= 1000 * report["seconds"]
    assert report["warnings"] == report["unsupported_operations"] == []


def test_a_bare_file_cannot_take_side_files_and_says_so(base, tmp_path, cli):
    printed = cli("convert", base, "-o", tmp_path / "a.pt", "--dry-run").out
    assert "from folder to pytorch" in printed
    assert "not carried over: config.json, generation_config.json, tokenizer.json" in printed
    assert not list(tmp_path.iterdir())


def test_a_git_lfs_pointer_is_not_copied_as_the_tokenizer(base, tmp_path):
    pointer = "version https://git-lfs.github.com/spec/v1\nsize 17209920\n"
    (shutil.copytree(base, tmp_path / "a") / "tokenizer.json").write_text(pointer)
    with pytest.raises(afinar.InputError, match=r"tokenizer\.json is a Git LFS pointer"):
        afinar.convert(tmp_path / "a", tmp_path / "b")


def test_a_chain_through_every_writable_format_changes_no_value(base, tmp_path):
    source = base
    for name in ("a.gguf", "b.pt", "c.safetensors", "d.npz", "e"):
        afinar.convert(source, source := tmp_path / name)
    weights = tiny.weights(source)
    assert torch.equal(weights.pop("lm_head.weight"), weights["model.embed_tokens.weight"])
    assert_holds(weights, tiny.weights(base))


def test_quantized_tensors_are_decoded_on_leaving_gguf(base, tmp_path):
    afinar.save(afinar.quantize(base, "q8_0"), tmp_path / "a.gguf")
    assert "are decoded" in afinar.convert(tmp_path / "a.gguf", tmp_path / "a.pt").warnings[0]
    loaded = torch.load(tmp_path / "a.pt")
    for name, weight in tiny.weights(base).items():
        torch.testing.assert_close(loaded[name], weight, atol=weight.abs().max() / 200, rtol=0)


def test_as_adapter_writes_the_adapter_and_not_its_fold(tmp_path):
    adapt(tiny.model(), tmp_path / "old", 1, safe_serialization=False)
    afinar.convert(tmp_path / "old", tmp_path / "new", as_adapter=True)
    expected = torch.load(tmp_path / "old" / "adapter_model.bin")
    assert_holds(tiny.weights(tmp_path / "new"), expected)
    names = sorted(file.name for file in (tmp_path / "new").iterdir())
    assert names == ["adapter_config.json", "adapter_model.safetensors", "afinar.json"]


def test_as_adapter_lays_a_gguf_adapter_out_by_its_base(base, tmp_path):
    adapt(tiny.model(), tmp_path / "adapter", 1)
    with pytest.raises(afinar.InputError, match="base: is required"):
        afinar.convert(tmp_path / "adapter", tmp_path / "a.gguf", as_adapter=True)
    afinar.convert(tmp_path / "adapter", tmp_path / "a.gguf", as_adapter=True, base=base)
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    factor = "base_model.model.model.layers.1.self_attn.q_proj.lora_A.weight"
    expected = tiny.weights(tmp_path / "adapter")[factor]
    assert torch.equal(torch.tensor(stored["blk.1.attn_q.weight.lora_a"]), expected)
    assert afinar.inspect(tmp_path / "a.gguf").architecture == "llama adapter"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-o", "a.pt", "--as-adapter"], "--as-adapter: needs a .gguf file or a folder"),
        (["-o", "a", "--as-adapter"], "--as-adapter: needs an adapter"),
        (["-o", "a", "--as-adapter", "--max-shard-size", "1MB"], "applies to a whole model"),
        (["-o", "a.gguf", "--as-adapter", "--modelfile"], "applies to a whole model"),
        (["-o", "a", "--base", "b"], "--base: applies only to --as-adapter"),
        (["-o", "a.pt", "--max-shard-size", "1GB"], "applies only to a folder"),
        (["-o", "a", "--dtype", "flaot16"], "Did you mean 'float16'"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(
    base, cli, monkeypatch, tmp_path, words, message
):
    monkeypatch.chdir(tmp_path)
    outcome = cli("convert", base, *words)
    assert outcome.status == 2
    assert message in outcome.err
