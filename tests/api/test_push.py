"""Uploads by the real client to a hub on loopback, and the cards as the client reads them."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

import afinar
from tests.support import folders
from tests.support.hub import TOKEN

CARD = b"---\nlicense: apache-2.0\ntags:\n- mine\n---\n# Mine\n"


@pytest.fixture
def published(fake, base):
    fake.publish("owner/base", folders.read(base) | {"README.md": CARD})
    return "owner/base"


def card_of(fake, repository="me/x"):
    return ModelCard(fake.files(repository)["README.md"].decode())


def scores_file(**by_model):
    models = [
        {"model": name, "scores": [{"data": "/private/a|b.jsonl", "metrics": metrics}]}
        for name, metrics in by_model.items()
    ]
    Path("scores.json").write_text(json.dumps({"models": models}))
    return "scores.json"


@pytest.mark.parametrize("status", [None, 503])
def test_a_folder_arrives_whole_and_private(fake, published, cli, status):
    afinar.convert(published, "out", dtype="bfloat16", max_shard_size="50KB")
    written = folders.read(Path("out"))
    folders.write(Path("out"), {"notes.txt": "mine", ".env": "secret"})
    fake.busy, fake.requests = status, []
    done = cli("push", "out", "me/x")
    assert fake.files("me/x") == written | {".gitattributes": b""}
    assert fake.private["me/x"]
    assert "which is private" in done.out
    assert "not uploaded: notes.txt" in done.out


def test_a_dry_run_changes_nothing_and_needs_no_hub(fake, base):
    report = afinar.push(base, "me/x", dry_run=True)
    assert {method for method, _ in fake.requests} == {"GET"}
    assert (report.commit, report.files) == (None, sorted([*folders.read(base), "README.md"]))
    fake.fault = "hanging up"
    assert "is not known" in afinar.push(base, "me/x", dry_run=True).warnings[0]


def test_nothing_becomes_public_unasked(fake, base):
    afinar.push(base, "me/open", public=True)
    afinar.push(base, "hf://me/closed")
    assert fake.private == {"me/open": False, "me/closed": True}
    with pytest.raises(afinar.InputError, match="is public"):
        afinar.push(base, "me/open")
    with pytest.raises(afinar.InputError, match="is private"):
        afinar.push(base, "me/closed", public=True)


def test_an_earlier_models_files_do_not_shadow_the_new_one(fake, base):
    old = ["model.safetensors", "adapter_config.json"]
    fake.publish("me/x", dict.fromkeys([*old, "x.gguf", "LICENSE"], b"old"))
    afinar.convert(base, "out", max_shard_size="100KB")
    assert afinar.push("out", "me/x", public=True).removed == old
    assert set(fake.files("me/x")) == {*folders.read(Path("out")), "README.md", "x.gguf", "LICENSE"}
    assert not afinar.diff("me/x", base).differs


def test_a_saved_token_is_not_published(fake, base):
    folders.write(shutil.copytree(base, Path("old")), {"tokenizer_config.json": {"token": TOKEN}})
    afinar.push("old", "me/x")
    assert json.loads(fake.files("me/x")["tokenizer_config.json"]) == {"token": None}


def test_a_gguf_gets_a_card_from_its_record_and_leaves_an_existing_one(fake, published):
    afinar.save(afinar.quantize(published, "q8_0"), "x-Q8_0.gguf")
    afinar.push("x-Q8_0.gguf", "me/x")
    data = card_of(fake).data
    assert (data.base_model, data.base_model_relation) == ([published], "quantized")
    assert (data.license, data.library_name) == ("apache-2.0", "gguf")
    assert not afinar.diff("me/x:Q8_0", "x-Q8_0.gguf").differs

    fake.publish("me/x", {"README.md": CARD})
    assert afinar.push("x-Q8_0.gguf", "me/x").files == ["x-Q8_0.gguf"]
    assert fake.files("me/x")["README.md"] == CARD


def test_a_recipe_pushes_a_steps_output_once(fake, base):
    steps = {
        "small": {"quantize": {"model": str(base), "type": "int8", "output": "small"}},
        "up": {"push": {"path": "small", "repo": "me/x"}},
    }
    Path("recipe.yaml").write_text(json.dumps({"version": 1, "steps": steps}))
    runs = [afinar.run("recipe.yaml", dry_run=dry) for dry in (True, False, False)]
    assert [run.steps[1].status for run in runs] == ["planned", "done", "unchanged"]
    assert folders.read(Path("small")).items() <= fake.files("me/x").items()


def test_scores_join_the_owners_own_card(fake, base):
    folders.write(shutil.copytree(base, Path("out")), {"README.md": CARD})
    scores = scores_file(other={"loss": 9.0}, out={"loss": 1.25, "kl": None})
    afinar.push("out", "me/x", scores=scores)
    card = card_of(fake)
    [result] = card.data.eval_results
    assert (result.dataset_name, result.metric_type, result.metric_value) == (
        "a|b.jsonl",
        "loss",
        1.25,
    )
    assert (card.data.tags, card.text.count("# Mine")) == (["mine"], 1)
    assert "| `a\\|b.jsonl` | `loss` | 1.25 |" in card.text

    Path("out/README.md").write_text(card.content)  # with the index in YAML's block style
    afinar.push("out", "me/x", scores=scores_file(out={"loss": 2.5}))
    assert [result.metric_value for result in card_of(fake).data.eval_results] == [2.5]
    assert "1.25" not in card_of(fake).content


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"repo": "other/x"}, "may not write to other/x"),
        ({"repo": "me/x/y"}, "not a repository's name"),
        ({"path": "absent"}, "does not exist"),
        ({"path": {}}, "Write the model to one first"),
        ({"path": "."}, "holds no model"),
        ({"scores": "scores.json"}, "should score .* once, and it scores other"),
    ],
)
def test_what_cannot_be_pushed_is_explained(fake, base, arguments, message):
    scores_file(other={"loss": 1.0})
    with pytest.raises(afinar.InputError, match=message):
        afinar.push(**{"path": base, "repo": "me/x"} | arguments)
    assert not fake.revisions


@pytest.mark.parametrize(
    ("make", "relation"),
    [
        (lambda model: afinar.quantize(model, "int8"), "quantized"),
        (lambda model: afinar.prune(model, drop_layers=[1]), "finetune"),
        (lambda model: afinar.merge([model, model], method="linear", quantize="int8"), "merge"),
    ],
)
def test_an_outputs_card_has_the_hubs_metadata(published, make, relation):
    afinar.convert(published, "copy")
    afinar.save(make("copy"), "out")
    assert ModelCard.load("out/README.md").data.to_dict() | {"tags": None} == {
        "base_model": [published],
        "base_model_relation": relation,
        "license": "apache-2.0",
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": None,
    }


def test_a_merge_of_two_licences_claims_neither(fake, published, fine_tunes):
    fake.publish(
        "owner/tune", folders.read(fine_tunes[0]) | {"README.md": b"---\nlicense: mit\n---"}
    )
    afinar.save(afinar.merge([published, "owner/tune"], method="linear"), "out")
    card = ModelCard.load("out/README.md")
    assert (card.data.license, card.data.base_model) == (None, [published, "owner/tune"])
    assert "different licences: `apache-2.0`, `mit`" in card.text


def test_an_adapters_card_has_its_base_and_its_validation_loss(fake, published, base):
    Path("rows.csv").write_text("prompt,completion\nred,green\nfox,dog\n")
    rows = {"data": "rows.csv", "validation": "rows.csv", "steps": 1}
    report = afinar.train(published, output="out", **rows)
    assert not afinar.push("out", "me/x").warnings
    data = card_of(fake).data
    assert (data.base_model, data.base_model_relation) == ([published], "adapter")
    assert (data.library_name, data.license) == ("peft", "apache-2.0")
    assert data.eval_results[0].metric_value == report.validation_loss_after

    afinar.train(base, output="local", **rows)
    assert "is not on the hub" in afinar.push("local", "me/y", dry_run=True).warnings[0]
