"""The real hub client, against a hub on loopback."""

import io
import json
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.numpy import save

import afinar
from afinar import progress
from afinar.formats.references import locate
from afinar.storage import hub, hub_models
from tests.support import folders
from tests.support.arrays import assert_holds
from tests.support.hub import PASSWORD, TOKEN

ONES, TWOS = {"w": np.ones(2, np.float32)}, {"w": np.full(2, 2, np.float32)}


def pickled(tensors):
    torch.save({name: torch.tensor(value) for name, value in tensors.items()}, file := io.BytesIO())
    return file.getvalue()


def index(**places):
    return json.dumps({"weight_map": places}).encode()


def test_a_revision_fetches_only_the_files_that_are_needed(fake):
    fake.publish("owner/model", {"model.safetensors": save(ONES)})
    needed = {"config.json": b"{}", "model.safetensors": save(TWOS)}
    unwanted = ("pytorch_model.bin", "pytorch_model.bin.index.json", "onnx/model.onnx", "a.gguf")
    commit = fake.publish("owner/model", needed | dict.fromkeys(unwanted, b"large"), "v2")

    model = afinar.load("owner/model@v2")
    assert_holds(model, TWOS)
    assert sorted(fake.downloaded) == sorted(needed)
    assert model.provenance == {"model": "owner/model", "revision": commit}
    assert_holds(afinar.load("owner/model"), ONES)
    assert_holds(afinar.load(f"owner/model@{commit}"), TWOS)


@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors.index.json": index(w="a.safetensors"), "a.safetensors": save(ONES)},
        {"pytorch_model.bin.index.json": index(w="a.bin"), "a.bin": pickled(ONES)},
        {"pytorch_model.bin": pickled(ONES)},
    ],
)
def test_shards_and_pickles_are_fetched_without_strays(fake, files):
    fake.publish("owner/model", files | {"model-stale.safetensors": b"?", "optimizer.pt": b"?"})
    assert_holds(afinar.load("owner/model"), ONES)
    assert sorted(fake.downloaded) == sorted(files)


def test_a_pickled_adapter_is_folded_into_its_recorded_revision_of_the_base(fake):
    fake.publish("owner/base", {"model.safetensors": save({"fc.weight": np.zeros((2, 3), "f4")})})
    fake.publish(
        "owner/base", {"model.safetensors": save({"fc.weight": np.ones((2, 3), "f4")})}, "v1"
    )
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 2}
    config |= {"base_model_name_or_path": "owner/base", "revision": "v1"}
    factors = {"lora_A.weight": [[1.0, 2, 3]], "lora_B.weight": [[1.0], [-1]]}
    weights = pickled({f"base_model.model.fc.{name}": value for name, value in factors.items()})
    files = {"adapter_config.json": json.dumps(config).encode(), "adapter_model.bin": weights}
    fake.publish("owner/adapter", files)
    assert_holds(afinar.load("owner/adapter"), {"fc.weight": np.float32([[3, 5, 7], [-1, -3, -5]])})


@pytest.mark.parametrize("fault", ["failing", "hanging up", "silent"])
def test_a_cached_model_opens_without_the_hub_and_another_says_why_not(
    fake, cli, monkeypatch, fault
):
    commit = fake.publish("owner/model", {"config.json": b"{}", "model.safetensors": save(ONES)})
    afinar.load("owner/model")
    hub.fetch.cache_clear()
    fake.fault = fault
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 0.1)
    done = cli("convert", "owner/model", "-o", "out.safetensors")
    assert f"Using the cached owner/model@{commit[:8]}" in done.err
    assert_holds(afinar.load("out.safetensors"), ONES)
    with pytest.raises(afinar.AfinarError, match="is not cached") as raised:
        afinar.load("owner/other")
    shown = done.err + "".join(traceback.format_exception(raised.value))
    assert not [secret for secret in (TOKEN, PASSWORD) if secret in shown]


def test_a_branch_that_has_moved_is_followed_and_then_remembered(fake):
    for weights, fault in ((ONES, None), (TWOS, None), (TWOS, "hanging up")):
        fake.publish("owner/model", {"model.safetensors": save(weights)})
        fake.fault = fault
        hub.fetch.cache_clear()
        assert_holds(afinar.load("owner/model"), weights)


def test_a_download_that_breaks_off_is_an_error_and_can_be_taken_up_again(fake):
    fake.publish("owner/model", {"model.safetensors": save(ONES)})
    for fake.fault in ("cutting files short", "hanging up"):
        with pytest.raises(afinar.AfinarError, match="did not supply it"):
            afinar.load("owner/model")
    fake.fault = None
    assert_holds(afinar.load("owner/model"), ONES)


@pytest.mark.parametrize(
    "name",
    [
        f"https://me:{PASSWORD}@example.invalid/owner/model",
        f"https://example.invalid/model.gguf?token={PASSWORD}&download=1",
        "owner/model@" + TOKEN.replace("3", "4"),
    ],
)
def test_a_secret_in_a_name_is_not_repeated(fake, name):
    fake.publish("owner/model", {})
    with pytest.raises(afinar.InputError, match=r"\*\*\*") as raised:
        afinar.load(name)
    assert not [secret for secret in ("s4cret", PASSWORD) if secret in repr(raised.value)]


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("owner/absent", "neither a path here nor a model"),
        ("owner/model@v9", "has no revision 'v9'"),
        ("owner/gated", "is gated"),
        ("owner/model", "holds no model"),
    ],
)
def test_what_the_hub_refuses_is_explained(fake, reference, message):
    fake.publish("owner/model", {"README.md": b"Soon."})
    with pytest.raises(afinar.InputError, match=message):
        afinar.load(reference)


@pytest.mark.parametrize("status", [429, 503])
def test_each_request_is_tried_again_when_the_hub_is_busy(fake, status):
    fake.publish("owner/model", {"config.json": b"{}", "model.safetensors": save(ONES)})
    fake.busy = status
    assert_holds(afinar.load("owner/model"), ONES)


def test_the_listing_chooses_the_weights_whatever_is_cached(fake):
    fake.publish("owner/model", {"onnx/model.onnx": b"other", "model.safetensors": save(ONES)})
    hf_hub_download("owner/model", "onnx/model.onnx")
    model = afinar.load("owner/model")
    assert_holds(model, ONES)
    assert model.left_out == ("onnx/",)


def test_what_another_tool_cached_opens_offline(fake):
    fake.publish("owner/model", {"README.md": b"", "model.safetensors": save(ONES)})
    hf_hub_download("owner/model", "model.safetensors")
    fake.fault = "hanging up"
    assert_holds(afinar.load("owner/model"), ONES)


def test_modules_and_code_are_fetched_and_the_rest_is_listed(fake):
    needed = {
        "config.json": b'{"auto_map": {"AutoModel": "own.Model"}}',
        "own.py": b"from .parts import Block",
        "parts.py": b"",
        "modules.json": b'[{"path": ""}, {"path": "1_Pooling"}]',
        "1_Pooling/config.json": b"{}",
        "additional_chat_templates/tools.jinja": b"T",
    }
    fake.publish("owner/model", needed | {"model.safetensors": save(ONES), "train.py": b"?"})
    assert afinar.convert("owner/model", "out").not_carried == ["train.py"]
    assert needed.items() <= folders.read(Path("out")).items()
    assert "train.py" not in fake.downloaded


@pytest.fixture(scope="module")
def ggufs(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ggufs")
    for name, dtype in (("x-F16", "float16"), ("x-BF16", "bfloat16"), ("big/x.Q4_K_M", "float32")):
        afinar.convert(base, folder / f"{name}.gguf", dtype=dtype, sync=False)
    return folders.read(folder) | {"mmproj-F16.gguf": b"?", "x-Q4_K_M_L.gguf": b"?"}


@pytest.mark.parametrize(
    ("reference", "file"),
    [
        ("owner/x:F16", "x-F16.gguf"),
        ("owner/x:q4_k_m", "big/x.Q4_K_M.gguf"),
        ("owner/x:BF16@main", "x-BF16.gguf"),
        ("hf.co/owner/x@main:BF16", "x-BF16.gguf"),
        ("owner/x/x-BF16.gguf", "x-BF16.gguf"),
        ("owner/x/big", "big/x.Q4_K_M.gguf"),
        ("hf://owner/x@main/big/x.Q4_K_M.gguf", "big/x.Q4_K_M.gguf"),
    ],
)
def test_a_gguf_is_named_by_its_file_or_its_type(fake, ggufs, reference, file):
    fake.publish("owner/x", ggufs)
    Path("owner").mkdir()
    assert afinar.load(reference).provenance["model"] == f"owner/x/{file}"
    assert fake.downloaded == [file]


def test_every_part_of_a_split_gguf_is_fetched(fake):
    parts = [f"Q8_0/x-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    fake.publish("owner/x", {name: name.encode() for name in (*parts, "x-F16.gguf")})
    assert locate("owner/x:Q8_0")[0].name == Path(parts[0]).name
    assert fake.downloaded == parts


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("owner/x", "several GGUF files.*\n  big/x.Q4_K_M.gguf\n  x-BF16.gguf"),
        ("owner/x:Q4_K", "no GGUF files of type Q4_K"),
        ("owner/x/x-F61.gguf", "Did you mean 'x-F16.gguf'"),
        ("owner/two", "These subfolders of owner/two have one: a, b/c"),
        ("owner/two:F16", "no GGUF files to choose"),
        ("here/typo", "here/typo does not exist"),
    ],
)
def test_a_name_that_chooses_no_one_model_says_what_there_is(fake, ggufs, reference, message):
    fake.publish("owner/x", ggufs)
    fake.publish("owner/two", {"a/model.safetensors": b"?", "b/c/model.safetensors": b"?"})
    Path("here").mkdir()
    with pytest.raises(afinar.InputError, match=message):
        afinar.load(reference)


def test_a_subfolder_is_a_model_of_its_own(fake):
    inner = {"b/c/config.json": b'{"a": 1}', "b/c/model.safetensors": save(TWOS)}
    fake.publish("owner/two", inner | {"config.json": b"{}", "model.safetensors": save(ONES)}, "v1")
    model = afinar.load("owner/two/b/c@v1")
    assert_holds(model, TWOS)
    assert (model.config, sorted(fake.downloaded)) == ({"a": 1}, sorted(inner))


LARGE = {name: np.arange(2**18, dtype=np.float32).reshape(512, 512) for name in "ab"}
LAYOUTS = {
    "one file": {"model.safetensors": save(LARGE)},
    "shards": {f"{name}.st": save({name: LARGE[name]}) for name in LARGE}
    | {"model.safetensors.index.json": index(a="a.st", b="b.st")},
    "a pickle": {"pytorch_model.bin": pickled(LARGE)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "words",
    [
        "inspect owner/model",
        "convert owner/model -o out --dry-run",
        "quantize owner/model --type int8 -o out --dry-run",
        "merge owner/model owner/model --method linear -o out --dry-run",
    ],
)
def test_looking_and_planning_read_only_headers(fake, cli, layout, words):
    fake.publish("owner/model", LAYOUTS[layout])
    assert json.loads(cli(*words.split(), "--json").out)["parameters"] == 2**19
    assert set(fake.downloaded) <= {"model.safetensors.index.json"}
    assert fake.bytes_in_pieces < 2**16
    assert_holds(afinar.load("owner/model"), LARGE)


@pytest.mark.parametrize("fault", [None, "ignoring ranges"])
def test_a_gguf_header_is_read_from_afar(fake, ggufs, fault):
    fake.publish("owner/x", ggufs)
    fake.fault = fault
    Path("x.gguf").write_bytes(ggufs["x-F16.gguf"])
    far, near = afinar.inspect("owner/x:F16"), afinar.inspect("x.gguf")
    assert (far.tensors, far.tokenizer, fake.downloaded) == (near.tensors, near.tokenizer, [])


def test_planning_a_training_run_leaves_the_weights_on_the_hub(fake, base):
    fake.publish("owner/base", folders.read(base))
    Path("rows.csv").write_text("prompt,completion\nred,green\n")
    assert afinar.train("owner/base", data="rows.csv", output="out", dry_run=True).steps
    assert "model.safetensors" not in fake.downloaded


def test_a_plan_that_needs_values_gets_the_true_ones(fake, monkeypatch):
    monkeypatch.setattr("afinar.storage.remote._MOST_IN_PIECES", 0)
    fake.publish("owner/model", LAYOUTS["one file"])
    with hub_models.headers_only():
        model = afinar.load("owner/model")
    assert (model["b"].read(slice(7, 8)).tolist(), fake.downloaded) == ([[*LARGE["b"][7]]], [])
    assert_holds(model, LARGE)
    assert fake.downloaded == ["model.safetensors"]


def test_a_download_counts_its_bytes(fake):
    fake.publish("owner/model", LAYOUTS["shards"])
    events = []
    with progress.listening(events.append):
        afinar.load("owner/model")
    last = [task for task in events if task.unit == "bytes"][-1]
    assert last.done == last.total == sum(len(LAYOUTS["shards"][f"{name}.st"]) for name in "ab")


@pytest.mark.parametrize("words", ["convert", "quantize --type int8", "extract --base b --rank 1"])
def test_the_hub_is_no_place_for_an_output(fake, cli, words):
    done = cli(*words.split(), "owner/model", "-o", "hf://me/x")
    assert (done.status, fake.requests) == (2, [])
    assert "hf://me/x is an address" in done.err
    assert "afinar push" in done.err


def test_the_client_is_quiet_from_its_first_import():
    code = """
import logging
from afinar.storage import hub
with hub.quiet_client():
    from huggingface_hub import snapshot_download
    logging.getLogger("huggingface_hub.any").warning("noise")
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).stderr == b""


def test_train_refuses_an_encoder_decoder_before_its_weights_are_fetched(fake, tmp_path, cli):
    config = json.dumps({"model_type": "whisper", "is_encoder_decoder": True}).encode()
    fake.publish("owner/speech", {"config.json": config, "model.safetensors": save(ONES)})
    done = cli("train", "owner/speech", "--data", __file__, "-o", tmp_path / "out")
    assert "owner/speech is an encoder-decoder model (whisper), and" in done.err
    assert (done.status, list(fake.downloaded)) == (2, ["config.json"])
