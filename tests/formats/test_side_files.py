"""Every file that changes what a model computes is carried, and every other one is listed."""

import os
import re
import shutil
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import transformers
from markdown_it import MarkdownIt

import afinar
from afinar.checkpoint.side_files import is_of_tokenizer
from tests.architectures.examples import edit
from tests.support import folders, tiny
from tests.support.arrays import assert_holds

MODULES = {
    "modules.json": [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize")],
    "sentence_bert_config.json": {"max_seq_length": 99},
    "config_sentence_transformers.json": {"prompts": {"query": "Q: "}},
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
    "2_Dense/model.safetensors": b"weights",
}
MORE = {
    "chat_template.json": {"chat_template": "for the processor"},
    "additional_chat_templates/tool_use.jinja": "{{ tools }}",
    "preprocessor_config.json": {"auto_map": {"AutoImageProcessor": "images.Processor"}},
    "images.py": "from . import helper\nfrom .parts.deep import f\nraise SystemExit",
    "helper.py": "from .images import Processor",
    "parts/deep.py": "from ..outer import g\nfrom ...private import h",
    "outer.py": "",
    "custom_generate/generate.py": "",
}
OPERATIONS = {
    "convert": lambda model: afinar.load(model),
    "merge": lambda model: afinar.merge([model, model], method="linear"),
    "quantize": lambda model: afinar.quantize(model, "int8"),
    "prune": lambda model: afinar.prune(model, sparsity=0.5),
}


def field_of(file, key):
    return gguf.GGUFReader(file).fields[key].contents()


@pytest.fixture
def model(base, tmp_path):
    return shutil.copytree(base, tmp_path / "model")


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_each_file_is_carried_or_listed(model, tmp_path, operation):
    others = {"LICENSE": "", "onnx/model.onnx": "", "parts/unused.py": "", "train.py": ""}
    before = folders.read(folders.write(model, MODULES | MORE | others))
    (model / "3_Normalize").mkdir()
    for _ in range(2):  # the output can be replaced, subfolders and all
        report = afinar.save(operation(model), tmp_path / "out", force=True, sync=False)
    after = folders.read(tmp_path / "out")
    assert [name for name in MODULES | MORE if after.get(name) != before[name]] == []
    assert report.not_carried == ["LICENSE", "onnx/", "parts/unused.py", "train.py"]


def test_training_carries_them_too_but_a_classifier_has_no_pooling(model, tmp_path):
    folders.write(model, MODULES | {"train.py": ""})
    folders.write(tmp_path, {"a.csv": "text\nred fox\n", "b.csv": "text,label\nred,x\nfox,y\n"})
    settings = {"full": True, "steps": 1, "sync": False}
    report = afinar.train(model, data=tmp_path / "a.csv", output=tmp_path / "a", **settings)
    assert MODULES.keys() <= folders.read(tmp_path / "a").keys()
    assert "Not carried over from the base: train.py." in report.warnings

    settings["task"] = "classify"
    report = afinar.train(model, data=tmp_path / "b.csv", output=tmp_path / "b", **settings)
    assert not MODULES.keys() & folders.read(tmp_path / "b").keys()
    assert "1_Pooling/config.json" in report.warnings[-1]


def test_an_adapter_lists_what_it_cannot_hold_and_brings_what_it_has(base, fine_tunes, tmp_path):
    tune = folders.write(shutil.copytree(fine_tunes[0], tmp_path / "tune"), MODULES)
    report = afinar.extract(tune, base=base, rank=2, output=tmp_path / "adapter")
    assert MODULES.keys() <= set(report.not_carried)
    folders.write(tmp_path / "adapter", MODULES)
    assert MODULES.keys() <= afinar.load(tmp_path / "adapter").files.keys()


def test_a_file_lists_what_it_cannot_hold(model, tmp_path, cli):
    done = cli(
        "quantize", folders.write(model, MODULES), "--type", "q8_0", "-o", tmp_path / "a.gguf"
    )
    listed = done.out.partition("not carried over: ")[2].splitlines()[0]
    assert sorted(listed.split(", ")) == sorted(MODULES)


def test_a_strangers_file_in_a_subfolder_keeps_a_folder_from_being_replaced(model, base):
    folders.write(model, MORE | {"parts/notes.txt": ""})
    with pytest.raises(afinar.InputError, match=r"not part of a model \(parts/notes.txt\)"):
        afinar.save(base, model, force=True)


def test_a_merge_takes_the_fine_tunes_modules_and_says_where_they_differ(
    base, fine_tunes, tmp_path
):
    tunes = [shutil.copytree(tune, tmp_path / tune.name) for tune in fine_tunes[:2]]
    folders.write(tunes[0], MODULES)
    folders.write(tunes[1], MODULES | {"2_Dense/model.safetensors": b"others"})
    merged = afinar.merge(tunes, base=base, method="ties")
    assert merged.files["2_Dense/model.safetensors"] == b"weights"
    [warning] = merged.warnings
    assert warning.endswith("tune2's (2_Dense/model.safetensors).")


def test_a_tokenizer_brings_its_code_and_a_missing_module_is_named(model, base, tmp_path):
    edit(model / "tokenizer_config.json", auto_map={"AutoTokenizer": ["words.Slow", None]})
    assert "names words.py, which it lacks" in afinar.save(model, tmp_path / "a").warnings[0]
    folders.write(model, {"words.py": "pass", "chat_template.jinja": "its own"})
    assert afinar.merge([model], base=base, method="ties").files["words.py"] == b"pass"


@pytest.mark.parametrize("path", ["..", "../private", "{}/private", "link"])
def test_a_module_cannot_lead_out_of_the_folder(model, tmp_path, path):
    folders.write(tmp_path, {"private/key": "secret"})
    (model / "link").symlink_to(tmp_path / "private")
    folders.write(model, {"modules.json": [{"path": path.format(tmp_path)}]})
    if path == "link":
        with pytest.raises(afinar.InputError, match="link out of its folder"):
            afinar.load(model)
    else:
        assert b"secret" not in afinar.load(model).files.values()


def test_named_templates_reach_transformers_and_gguf(model, tmp_path):
    folders.write(model, {"additional_chat_templates/tool_use.jinja": "T"})
    afinar.save(model, tmp_path / "a.gguf")
    assert field_of(tmp_path / "a.gguf", "tokenizer.chat_template.tool_use") == "T"
    (tmp_path / "m.yaml").write_text(
        "merge_method: passthrough\nmodels: [{model: a.gguf}]\nchat_template: '{{ 1 }}'"
    )
    afinar.save(afinar.merge(tmp_path / "m.yaml"), tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.chat_template == {"default": "{{ 1 }}", "tool_use": "T"}


def test_a_template_that_only_the_processor_has_reaches_gguf(model, tmp_path):
    (model / "chat_template.jinja").unlink()
    afinar.save(
        folders.write(model, {"chat_template.json": {"chat_template": "P"}}), tmp_path / "a.gguf"
    )
    assert field_of(tmp_path / "a.gguf", "tokenizer.chat_template") == "P"


@pytest.mark.peer
def test_every_vocabulary_file_of_transformers_is_known():
    modules = Path(transformers.__file__).parent.glob("models/*/tokenization_*.py")
    tables = (re.findall(r"(?ms)^VOCAB_FILES_NAMES = \{.*?\}", m.read_text()) for m in modules)
    names = {name for found in tables for name in re.findall(r': "([\w.-]+)"', "".join(found))}
    assert len(names) > 20
    assert [name for name in names if not is_of_tokenizer(name)] == []


@pytest.mark.parametrize("stale", [False, True])
def test_the_single_file_comes_before_an_index(model, stale, tmp_path):
    tiny.model(seed=1).save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    for file in (tmp_path / "shards").glob("model*.json" if stale else "model*"):
        shutil.copy(file, model)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(model).model.norm.weight
    ours = afinar.load(model)
    np.testing.assert_array_equal(ours["model.norm.weight"].numpy(), theirs.detach())
    assert "model.safetensors.index.json" in ours.warnings[0]


def test_a_config_may_name_its_weights(model, fine_tunes, tmp_path):
    shutil.copy(fine_tunes[0] / "model.safetensors", model / "own.safetensors")
    edit(model / "config.json", transformers_weights="own.safetensors")
    afinar.save(model, tmp_path / "out")
    assert_holds(afinar.load(model), tiny.weights(fine_tunes[0]))
    assert tiny.logits(tmp_path / "out").equal(tiny.logits(model))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_stays_text(base, tmp_path):
    (link := tmp_path / "a\n# b``c\x1b[31m<img>").symlink_to(base)
    card = afinar.merge([link, base], method="linear").files["README.md"].decode()
    inline = [t for block in MarkdownIt().parse(card) for t in block.children or ()]
    assert r"a\n# b``c\x1b[31m<img>" in [t.content for t in inline if t.type == "code_inline"]
    with pytest.raises(afinar.InputError, match="A Modelfile cannot name"):
        afinar.save(base, tmp_path / "a\nSYSTEM evil\n.gguf", modelfile=True)

    (link := tmp_path / os.fsdecode(b"caf\xe9")).symlink_to(base)
    afinar.save(link, tmp_path / "a.gguf")
    assert field_of(tmp_path / "a.gguf", "general.name") == r"caf\udce9"


@pytest.mark.parametrize("text", [b"<|endoftext|>", b"add_generation_prompt", b"AFINAR"])
def test_a_gguf_string_that_is_not_utf_8_is_kept_or_refused(base, tmp_path, text):
    (link := tmp_path / "AFINAR").symlink_to(base)
    afinar.save(link, file := tmp_path / "a.gguf")
    content, spoilt = file.read_bytes(), b"\xff" + text[1:]
    file.write_bytes(content.replace(text, spoilt))
    assert afinar.inspect(file).tensors
    if text == b"AFINAR":
        afinar.convert(file, tmp_path / "b.gguf")
        assert b"\6\0\0\0\0\0\0\0" + spoilt in (tmp_path / "b.gguf").read_bytes()
    else:
        with pytest.raises(afinar.InputError, match="is not UTF-8"):
            afinar.convert(file, tmp_path / "b.gguf")
