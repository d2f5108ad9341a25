"""No file makes afinar run its code, or read outside its folder."""

import json
import shutil

import h5py
import numpy as np
import pytest
import transformers

import afinar
from afinar.formats.gguf import container
from afinar.nn.loading import load_module, load_tokenizer
from afinar.yaml_file import read_yaml
from tests.architectures.examples import edit
from tests.fuzzing import samples


@pytest.fixture
def model(base, tmp_path):
    return shutil.copytree(base, tmp_path / "model")


@pytest.fixture
def sharded(tmp_path):
    afinar.save(samples.language_model(), tmp_path / "sharded", max_shard_size=20_000, sync=False)
    return tmp_path / "sharded"


def link(path, target):
    """Move a file, and leave a link in its place."""
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)
    path.symlink_to(target)


def test_no_file_of_a_folder_may_be_a_link_out_of_it(sharded, tmp_path):
    files = sorted(sharded.iterdir())
    assert {"afinar.json", "tokenizer.json", "model.safetensors.index.json"} < {
        file.name for file in files
    }
    for file in files:
        link(file, tmp_path / "private")
        with pytest.raises(afinar.InputError, match=f"{file.name} is a link out of its folder"):
            afinar.load(sharded)
        (tmp_path / "private").replace(file)


def test_links_inside_a_folder_and_those_of_the_hubs_cache_are_followed(sharded, tmp_path):
    repository = tmp_path / "hub" / "models--a--b"
    snapshot = shutil.copytree(sharded, repository / "snapshots" / "0123")
    link(snapshot / "afinar.json", snapshot / "..data" / "afinar.json")
    link(snapshot / "config.json", repository / "blobs" / "45")
    link(next(snapshot.glob("*.safetensors")), repository / "blobs" / "67")
    link(repository / "blobs" / "67", tmp_path / "hub" / "blobs" / "89" / "89ab")
    (tmp_path / "mine").symlink_to(snapshot)
    assert not afinar.diff(tmp_path / "mine", sharded).differs

    link(snapshot / "tokenizer.json", tmp_path / "hub" / "token")
    with pytest.raises(afinar.InputError, match="link out of its folder"):
        afinar.load(snapshot)


def test_a_part_of_a_split_gguf_file_may_not_be_a_link_out_of_the_folder(tmp_path):
    plan = container.plan({"split.count": np.uint16(2), "split.no": np.uint16(0)}, {})
    names = [f"a-0000{number}-of-00002.gguf" for number in (1, 2)]
    folder = samples.write(tmp_path / "parts", dict.fromkeys(names, plan))
    link(folder / names[1], tmp_path / "private")
    with pytest.raises(afinar.InputError, match="link out of its folder"):
        afinar.inspect(folder / names[0])


def test_hdf5_does_not_lead_to_another_file(tmp_path):
    with h5py.File(other := tmp_path / "private.h5", "w") as file:
        file["w"] = np.ones(2)
    with h5py.File(tmp_path / "linked.h5", "w") as file:
        file.update({"own": np.zeros(2), "w": h5py.ExternalLink(other, "w")})
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        layout = h5py.VirtualLayout((2,), "f8")
        layout[:] = h5py.VirtualSource(other, "w", (2,))
        file.create_virtual_dataset("w", layout)
    for name in ("linked.h5", "virtual.h5"):
        with pytest.raises(afinar.InputError, match="keeps its data in another file"):
            afinar.load(tmp_path / name)


@pytest.mark.parametrize("settings", ["tokenizer_config.json", "special_tokens_map.json"])
def test_a_tokenizers_settings_do_not_lead_to_another_file(tmp_path, settings):
    (tmp_path / "private.txt").write_text("[UNK]\nsecret\n")
    files = {"tokenizer_config.json": {"tokenizer_class": "BertTokenizer"}, "config.json": {}}
    files[settings] = files.get(settings, {}) | {"vocab": str(tmp_path / "private.txt")}
    afinar.save({"w": np.ones(1)}, tmp_path / "model", sync=False)
    folder = samples.write(tmp_path / "model", files)
    assert "secret" in transformers.AutoTokenizer.from_pretrained(folder).get_vocab()
    assert "secret" not in load_tokenizer(afinar.load(folder)).get_vocab()


def test_a_models_own_code_neither_runs_nor_is_offered(model, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("asked whether to run the code"))
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit(model / "config.json", auto_map=classes)
    edit(model / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Slow", "own.Fast"]})
    assert afinar.generate(model, "The", max_tokens=1).tokens == 1

    edit(model / "config.json", model_type="own")
    edit(model / "tokenizer_config.json", tokenizer_class="Fast")
    for load in (load_module, load_tokenizer):
        with pytest.raises(afinar.InputError, match=r"transformers (does not know|cannot load)"):
            load(afinar.load(model))
    afinar.save(model, tmp_path / "copy", sync=False)
    assert (tmp_path / "copy" / "own.py").read_text() == (model / "own.py").read_text()
    assert not (tmp_path / "ran").exists()


def test_a_yaml_tag_calls_nothing(tmp_path):
    text = f"a: !!python/object/apply:open [{json.dumps(str(tmp_path / 'ran'))}, w]"
    assert read_yaml(tmp_path / "a.yaml", text).content == {"a": [str(tmp_path / "ran"), "w"]}
    assert not (tmp_path / "ran").exists()


def test_a_config_cannot_name_a_kernel_to_fetch(model):
    edit(model / "config.json", attn_implementation="owner/kernel")
    theirs = transformers.LlamaConfig.from_dict(json.loads((model / "config.json").read_text()))
    assert theirs._attn_implementation == "owner/kernel"
    assert load_module(afinar.load(model)).config._attn_implementation == "sdpa"


RENDERERS = {
    "modelfile": lambda model, at: afinar.save(model, at / "a.gguf", modelfile=True, dry_run=True),
    "generate": lambda model, at: afinar.generate(model, "The", max_tokens=1),
    "train": lambda model, at: afinar.train(model, data=at / "rows.csv", output=at / "adapter"),
}


@pytest.mark.parametrize("render", RENDERERS.values(), ids=RENDERERS)
@pytest.mark.parametrize("call", ["{open}", "1 // 0"])
def test_a_chat_template_stays_in_its_sandbox(model, tmp_path, render, call):
    opening = f"cycler.__init__.__globals__.__builtins__.open({str(tmp_path / 'ran')!r}, 'w')"
    (model / "chat_template.jinja").write_text("{{ " + call.format(open=opening) + " }}")
    (tmp_path / "rows.csv").write_text("prompt,completion\na,b\n")
    with pytest.raises(afinar.InputError, match="chat template"):
        render(model, tmp_path)
    assert not (tmp_path / "ran").exists()
