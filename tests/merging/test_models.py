"""Whole models: names, ties, vocabularies and side files."""

import json
import os
import sys

import numpy as np
import pytest
import torch
import transformers

import afinar
from tests.support import multimodal, tiny

EMBEDDING = "model.embed_tokens.weight"


def state(**values):
    return {name.replace("_", "."): np.asarray(value) for name, value in values.items()}


def values(model):
    return {name: tensor.numpy().tolist() for name, tensor in model.items()}


def test_a_merge_loads_in_transformers_as_the_average_and_says_how_it_was_made(
    fine_tunes, tmp_path, cli
):
    flags = ("--method", "linear", "--weights", "3,1", "-o", tmp_path / "out")
    assert cli("merge", *fine_tunes[:2], *flags).status == 0

    first, second = (tiny.tuned(tiny.model(), seed) for seed in (1, 2))
    with torch.no_grad():
        for ours, theirs in zip(first.parameters(), second.parameters(), strict=True):
            ours.lerp_(theirs, 0.25)
    torch.testing.assert_close(tiny.logits(tmp_path / "out"), tiny.logits(first), rtol=0, atol=1e-4)
    assert "lm_head.weight" not in tiny.weights(tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert all(word in card for word in ("linear", "`tune1`", "`tune2`", "3.0"))
    assert str(fine_tunes[0].parent) not in card


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_the_card_names_an_input_whose_name_is_not_utf_8(base, tmp_path):
    (link := tmp_path / os.fsdecode(b"caf\xe9")).symlink_to(base)
    assert rb"`caf\udce9`" in afinar.merge([link, base], method="linear").files["README.md"]


def test_a_tied_model_lends_its_embedding_as_its_head(base, tmp_path):
    untied = tiny.save(tiny.model(seed=1, tie_word_embeddings=False), tmp_path / "untied")
    afinar.save(afinar.merge([base, untied], method="linear"), tmp_path / "out")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    expected = (tiny.weights(base)[EMBEDDING] + tiny.weights(untied)["lm_head.weight"]) / 2
    torch.testing.assert_close(loaded.lm_head.weight, expected)
    assert not loaded.config.tie_word_embeddings


def test_a_wrappers_prefix_is_matched_and_the_bases_names_are_kept():
    merged = afinar.merge(
        [state(module_a_w=2.0, module_b_w=4.0)],
        base=state(a_w=1.0, b_w=1.0),
        method="task_arithmetic",
    )
    assert values(merged) == {"a.w": 2, "b.w": 4}
    assert "module.a.w to a.w" in merged.warnings[0]
    with pytest.raises(afinar.InputError, match="no tensor name in common"):
        afinar.merge([state(a=1.0), state(b=1.0)], method="linear")


def test_integers_are_copied_from_the_base_and_a_difference_is_reported():
    models = [state(w=1.0, ids=[0, 1], count=10), state(w=3.0, ids=[0, 1], count=21)]
    merged = afinar.merge(models, method="linear", dtype="float16")
    assert values(merged) == {"w": 2, "ids": [0, 1], "count": 10}
    assert merged["count"].dtype == np.int64
    assert [warning.split()[0] for warning in merged.warnings] == ["count"]


def test_mismatches_are_listed_together_or_passed_over_and_reported():
    models = [state(w=1.0, grown=[1.0], mine=5.0), state(w=3.0, grown=[1.0, 2.0], theirs=6.0)]
    with pytest.raises(afinar.InputError, match=r"grown is \[1\].*\[2\].*\n.*mine.*\n.*theirs"):
        afinar.merge(models, method="linear")
    kept, skipped = (
        afinar.merge(models, method="linear", on_mismatch=way) for way in ("keep-base", "skip")
    )
    assert values(kept) == {"w": 2, "grown": [1], "mine": 5}
    assert values(skipped) == {"w": 2}
    assert len(kept.warnings) == len(skipped.warnings) == 3


def test_only_and_exclude_leave_the_rest_byte_identical(base, fine_tunes, tmp_path, cli):
    words = ("merge", *fine_tunes, "--base", base, "--method", "linear", "-o", tmp_path / "out")
    assert cli(*words, "--only", "mlp", "*.1.*_proj.*", "--exclude", "down_proj").status == 0
    original, merged = tiny.weights(base), tiny.weights(tmp_path / "out")
    changed = {name for name in original if not torch.equal(original[name], merged[name])}
    parts = ["0.mlp.gate", "0.mlp.up", "1.mlp.gate", "1.mlp.up"]
    parts += [f"1.self_attn.{letter}" for letter in "qkvo"]
    assert changed == {f"model.layers.{part}_proj.weight" for part in parts}
    assert "matches no tensor. Did you mean 'self_attn'" in cli(*words, "--only", "selfattn").err


def test_the_fine_tunes_template_and_stop_tokens_survive(tmp_path):
    plain = tiny.tokenizer(chat_template=None)
    plain.eos_token = "<|endoftext|>"
    base = tiny.save(tiny.model(eos_token_id=0), tmp_path / "base", plain)
    chatty = tiny.save(
        tiny.model(eos_token_id=[2, 6], max_position_embeddings=99), tmp_path / "chat"
    )
    report = afinar.save(afinar.merge([chatty], base=base, method="ties"), tmp_path / "out")

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (tokenizer.chat_template, tokenizer.eos_token) == (tiny.CHAT_TEMPLATE, "<|im_end|>")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [2, 6, 0]
    assert ["max_position" in report.warnings[0], "Stop tokens" in report.warnings[1]] == [True] * 2


def test_other_tokens_at_the_same_ids_are_refused_or_aligned(base, tmp_path):
    theirs = tiny.tokenizer(tiny.TEXT[::-1])
    other = tiny.save(tiny.model(seed=1), tmp_path / "other", theirs)
    with pytest.raises(afinar.InputError, match=r"Token \d+ is .* --tokenizer union"):
        afinar.merge([base, other], method="linear")
    assert afinar.merge([base, other], method="linear", exclude="embed")

    afinar.save(afinar.merge([base, other], method="linear", tokenizer="union"), tmp_path / "out")
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "out").get_vocab()
    rows = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").lm_head.weight
    owners = [
        (tokenizer.get_vocab(), tiny.weights(path)[EMBEDDING])
        for tokenizer, path in ((tiny.tokenizer(), base), (theirs, other))
    ]
    assert ids.keys() == owners[0][0].keys() | owners[1][0].keys()
    for token, index in ids.items():
        known = [table[vocabulary[token]] for vocabulary, table in owners if token in vocabulary]
        torch.testing.assert_close(rows[index], torch.stack(known).mean(0))


def test_an_added_stop_token_keeps_its_meaning_in_a_union(base, tmp_path):
    paths = []
    for token in ("<tool>", "<done>"):
        tokenizer = tiny.tokenizer()
        tokenizer.add_tokens([token], special_tokens=True)
        model = tiny.model(vocab_size=321, eos_token_id=320 if token == "<done>" else 2)
        paths.append(tiny.save(model, tmp_path / token.strip("<>"), tokenizer))
    with pytest.raises(afinar.InputError, match=r"(?s)\[320, 64\].*\[321, 64\].*--tokenizer"):
        afinar.merge(paths, base=base, method="ties")

    merged = afinar.merge(paths, base=base, method="ties", tokenizer="union")
    afinar.save(merged, tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.encode("<tool><done>") == [320, 321]
    assert json.loads(merged.files["generation_config.json"])["eos_token_id"] == [2, 321]
    assert tiny.logits(tmp_path / "out").shape[-1] == 322


@pytest.mark.parametrize(
    "options", [{"on_mismatch": "keep-base"}, {"only": "mlp"}, {"tokenizer": "base"}]
)
def test_tokens_that_get_no_row_reach_neither_tokenizer_nor_template(tmp_path, options):
    base = tiny.save(tiny.model(), tmp_path / "base", tiny.tokenizer(chat_template=None))
    tokenizer = tiny.tokenizer(chat_template="{{ messages[0].content }}<eot>")
    tokenizer.add_tokens(["<eot>"], special_tokens=True)
    grown = tiny.save(tiny.model(vocab_size=321, eos_token_id=320), tmp_path / "grown", tokenizer)
    merged = afinar.merge([grown], base=base, method="ties", **options)
    assert not any(b"<eot>" in content for content in merged.files.values())
    assert (merged[EMBEDDING].shape[0], merged.files.stop_tokens) == (320, [2])


def test_a_token_in_a_spare_row_is_kept_or_reported(tmp_path):
    """Qwen's embedding has more rows than tokens, so a fine-tune can add some without resizing."""
    base = tiny.save(tiny.model(vocab_size=328), tmp_path / "base")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<tool>"], special_tokens=True)
    tuned = tiny.save(tiny.model(vocab_size=328), tmp_path / "tuned", tokenizer)
    [warning] = afinar.merge([tuned], base=base, method="ties").warnings
    assert all(words in warning for words in ("lacks 1 of", "'<tool>'", "--tokenizer union"))

    for options in ({"method": "linear"}, {"method": "linear", "tokenizer": "union"}):
        merged = afinar.merge([tuned, base], **options)
        assert not afinar.save(merged, tmp_path / "out", force=True, sync=False).warnings
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("<tool>") == [
            320
        ]


@pytest.mark.parametrize("change", [0, 1])
def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(base, fine_tunes, change):
    def with_head(path, change):
        model = afinar.load(path)
        head = afinar.load({"lm_head.weight": model[EMBEDDING].numpy() + change})
        return afinar.Checkpoint({**model, **head}, model.files)

    merged = afinar.merge(
        [with_head(fine_tunes[0], change)], base=with_head(base, 0), method="dare"
    )
    assert ("lm_head.weight" in merged) == bool(change)
    assert merged.config["tie_word_embeddings"] != bool(change)


@pytest.mark.parametrize("output", ["folder", "state.pt"])
def test_a_wrapped_state_dict_first_still_gives_names_that_load(base, tmp_path, output):
    model = tiny.model()
    torch.save({f"module.{k}": v for k, v in model.state_dict().items()}, tmp_path / "wrapped.pt")
    afinar.save(afinar.merge([tmp_path / "wrapped.pt", base], method="linear"), tmp_path / output)
    if output == "folder":
        torch.testing.assert_close(tiny.logits(tmp_path / output), tiny.logits(model))
    else:
        torch.testing.assert_close(dict(torch.load(tmp_path / output)), dict(model.state_dict()))


def test_a_name_that_two_models_tie_differently_is_merged(tmp_path):
    one, two = torch.ones(2), torch.full((2,), 2.0)
    for name, tied in (("first.pt", one), ("second.pt", two)):
        torch.save({"a": one, "b": two, "c": tied}, tmp_path / name)
    merged = afinar.merge([tmp_path / "first.pt", tmp_path / "second.pt"], method="linear")
    assert values(merged)["c"] == [1.5, 1.5]


def test_models_of_one_name_all_keep_their_stop_tokens_and_have_their_settings_compared():
    def named_alike(stop, theta):
        config = {"eos_token_id": stop, "text_config": {"rope_theta": theta}}
        files = afinar.load({}).files.updating("config.json", config)
        return afinar.Checkpoint(dict(afinar.load(state(w=1.0))), files)

    merged = afinar.merge([named_alike(1, 10), named_alike(6, 50)], method="linear")
    assert merged.files.stop_tokens == [1, 6]
    assert "differ on rope_theta (10 in the model, 50 in" in merged.warnings[0]


def test_tensors_of_no_known_architecture_are_merged_and_a_vision_tower_is_no_layer(tmp_path):
    first, second = (multimodal.model(seed) for seed in (1, 2))
    paths = [tiny.save(built, tmp_path / str(n)) for n, built in enumerate((first, second))]
    afinar.save(afinar.merge(paths, method="linear"), tmp_path / "mean", sync=False)
    a, b = map(tiny.weights, paths)
    assert any("q_norm" in name for name in a)
    torch.testing.assert_close(tiny.weights(tmp_path / "mean"), {n: (a[n] + b[n]) / 2 for n in a})

    afinar.save(afinar.prune(paths[0], drop_layers=0), tmp_path / "shallow", sync=False)
    found, report = type(first).from_pretrained(tmp_path / "shallow", output_loading_info=True)
    assert not any(report.values())
    [layer], layers = found.model.language_model.layers, first.model.language_model.layers
    torch.testing.assert_close(layer.state_dict(), layers[1].state_dict())


def test_rows_of_a_grown_embedding_are_aligned_by_token(base, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<a>", "<b>", "<c>"])
    grown = tiny.save(tiny.model(seed=1, vocab_size=323), tmp_path / "grown", tokenizer)
    found = afinar.merge([base, grown], method="linear", tokenizer="union")[EMBEDDING].numpy()
    short, long = (tiny.weights(path)[EMBEDDING] for path in (base, grown))
    np.testing.assert_allclose(found, torch.cat([(short + long[:320]) / 2, long[320:]]), atol=1e-7)


def test_a_prefix_that_is_ambiguous_is_not_guessed():
    with pytest.raises(afinar.InputError, match="no tensor name in common"):
        afinar.merge([state(w=1.0), state(student_w=2.0, teacher_w=3.0)], method="linear")


def test_a_quantized_fine_tunes_rounding_is_reported_as_part_of_its_change(base, fine_tunes):
    rounded = afinar.quantize(fine_tunes[0], "int4")
    [warning] = afinar.merge([rounded, fine_tunes[1]], base=base, method="ties").warnings
    assert warning.startswith(f"{rounded.name} is quantized")
    assert afinar.diff(rounded, fine_tunes[1], base=base).warnings == [warning]
    assert not afinar.merge([rounded, fine_tunes[1]], method="linear").warnings


def test_the_config_declares_the_dtype_that_two_narrow_ones_are_promoted_to(base):
    models = [afinar.load(base).astype(np.dtype(name)) for name in ("float16", "bfloat16")]
    merged = afinar.merge(models, method="linear")
    assert merged[EMBEDDING].stored_as == merged.config["dtype"] == "float32"
