import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import afinar
from tests.support import tiny
from tests.support.arrays import assert_holds

INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def original_shards(tmp_path_factory):
    return tiny.save(tiny.model(), tmp_path_factory.mktemp("shards"), max_shard_size="100KB")


@pytest.fixture
def sharded(original_shards, tmp_path):
    return shutil.copytree(original_shards, tmp_path / "sharded")


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def as_bin(source, path, shards=1):
    """The folder as transformers used to write it: pickles, in which the tied head has a name."""
    shutil.copytree(source, path, ignore=shutil.ignore_patterns("*.safetensors"))
    state = tiny.model().state_dict()
    if shards == 1:
        torch.save(state, path / "pytorch_model.bin")
        return path
    files = [f"pytorch_model-0000{number}-of-00002.bin" for number in (1, 2)]
    places = {name: files["layers.1" in name] for name in state}
    for file in files:
        torch.save({name: state[name] for name in state if places[name] == file}, path / file)
    (path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    return path


def test_reads_the_shards_that_transformers_writes(sharded, base):
    assert len(list(sharded.glob("*.safetensors"))) > 2
    model = afinar.load(sharded)
    assert_holds(model, tiny.weights(base))
    assert model["lm_head.weight"] is model["model.embed_tokens.weight"]
    assert not model.warnings + model.left_out


def test_transformers_loads_the_shards_that_are_written(base, tmp_path, cli):
    assert cli("convert", base, "-o", tmp_path / "out", "--max-shard-size", "100KB").status == 0
    sizes = [file.stat().st_size for file in (tmp_path / "out").glob("*.safetensors")]
    assert len(sizes) > 2
    assert max(sizes) < 103_000
    assert torch.equal(tiny.logits(tmp_path / "out"), tiny.logits(base))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.chat_template == tiny.CHAT_TEMPLATE
    assert tokenizer.encode(tiny.TEXT) == tiny.tokenizer().encode(tiny.TEXT)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_folder_of_pickles_is_the_same_model_and_stays_tied(base, tmp_path, shards):
    model = afinar.load(as_bin(base, tmp_path / "old", shards))
    assert not model.warnings
    afinar.save(model, tmp_path / "new")
    assert_holds(tiny.weights(tmp_path / "new"), tiny.weights(base))
    assert torch.equal(tiny.logits(tmp_path / "new"), tiny.logits(base))


def test_a_shared_head_is_written_when_the_config_would_not_restore_it(base, tmp_path):
    old = as_bin(base, tmp_path / "old")
    afinar.save(old / "pytorch_model.bin", tmp_path / "bare")
    assert "lm_head.weight" in tiny.weights(tmp_path / "bare")
    edit_json(old / "config.json", lambda config: config.update(tie_word_embeddings=False))
    afinar.save(old, tmp_path / "new")
    assert torch.equal(tiny.logits(tmp_path / "new"), tiny.logits(base))


def test_a_llama_whose_config_does_not_speak_of_ties_keeps_its_head(base, tmp_path):
    old = as_bin(base, tmp_path / "old")
    edit_json(old / "config.json", lambda config: config.pop("tie_word_embeddings"))
    afinar.save(old, tmp_path / "new")
    assert torch.equal(tiny.logits(tmp_path / "new"), tiny.logits(base))


def test_an_index_may_list_the_embedding_only_as_the_head(base, tmp_path):
    old = as_bin(base, tmp_path / "old", shards=2)
    index = old / "pytorch_model.bin.index.json"
    edit_json(index, lambda index: index["weight_map"].pop("model.embed_tokens.weight"))
    assert_holds(afinar.load(old), tiny.weights(base))


def test_there_may_be_more_shards_than_a_process_starts_with_room_for(tmp_path):
    resource = pytest.importorskip("resource")
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = len(list(Path("/dev/fd").iterdir())) + 20
    weights = {f"w{number}": np.full(2, float(number)) for number in range(limit)}
    afinar.save(weights, tmp_path / "out", max_shard_size=16, sync=False)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, usual[1]))
    try:
        assert_holds(afinar.load(tmp_path / "out"), weights)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)


def test_a_stale_shard_is_reported_and_not_read(sharded, base):
    save_file({"model.norm.weight": torch.zeros(64)}, sharded / "model-00009-of-00009.safetensors")
    model = afinar.load(sharded)
    assert_holds(model, tiny.weights(base))
    assert "model-00009-of-00009.safetensors" in model.warnings[0]


def test_a_missing_shard_is_an_error(sharded):
    (shard := sorted(sharded.glob("*.safetensors"))[1]).unlink()
    with pytest.raises(afinar.InputError, match=f"(?s)shards that are missing.*{shard.name}"):
        afinar.load(sharded)


def test_a_tensor_that_its_shard_lacks_is_an_error(sharded):
    shard = min(sharded.glob("*.safetensors")).name
    edit_json(sharded / INDEX, lambda index: index["weight_map"].update(ghost=shard))
    with pytest.raises(afinar.InputError, match=f"ghost is not in {shard}"):
        afinar.load(sharded)


@pytest.mark.parametrize("shard", ["../other.safetensors", "{}/other.safetensors", "..\\a", ".."])
def test_a_shard_outside_the_folder_is_refused(sharded, tmp_path, shard):
    save_file({"w": torch.zeros(1)}, tmp_path / "other.safetensors")
    edit_json(sharded / INDEX, lambda index: index["weight_map"].update(w=shard.format(tmp_path)))
    with pytest.raises(afinar.InputError, match="outside its folder"):
        afinar.load(sharded)


def test_files_that_are_not_carried_are_reported(sharded, tmp_path):
    for name in ("modeling_custom.py", "optimizer.pt", "README.md", ".gitattributes"):
        (sharded / name).touch()
    report = afinar.convert(sharded, tmp_path / "out")
    assert report.unsupported_operations == ["README.md", "modeling_custom.py", "optimizer.pt"]


def test_full_weights_beside_an_adapter_are_not_taken_for_it(sharded, base):
    (sharded / "adapter_config.json").write_text("{}")
    model = afinar.load(sharded)
    assert_holds(model, tiny.weights(base))
    assert "not the adapter beside them" in model.warnings[0]


def test_a_folder_without_weights_says_what_it_lacks(tmp_path):
    with pytest.raises(afinar.InputError, match=r"holds no model.*model\.safetensors"):
        afinar.load(tmp_path)


def test_the_report_counts_the_copy_that_a_tied_name_gets(tmp_path):
    shared = torch.ones(2, 3)
    torch.save({"a": shared, "b": shared}, tmp_path / "tied.pt")
    report = afinar.convert(tmp_path / "tied.pt", tmp_path / "out")
    assert (report.tensors, report.parameters) == (len(tiny.weights(tmp_path / "out")), 12)


def test_a_side_file_whose_link_is_broken_is_not_taken_for_absent(sharded):
    (sharded / "tokenizer.json").unlink()
    (sharded / "tokenizer.json").symlink_to("../../blobs/0123")
    with pytest.raises(afinar.InputError, match=r"lead nowhere:\n  tokenizer\.json"):
        afinar.load(sharded)
