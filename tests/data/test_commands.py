"""Sources and the options for rows, in each command that reads them."""

import json

import pandas
import pytest
import tokenizers
import torch
import transformers

import afinar
from afinar import InputError
from tests.support import hub, tiny
from tests.support.rows import COLOURS, chat, colours, write

RECORDS = [{"prompt": f"The {a}?", "completion": b} for a, b in COLOURS]
THINKING = (
    "{% for m in messages %}{{ m.role }}:{% if loop.last and m.role == 'assistant' %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:<think>{{ '' if enable_thinking else '</think>' }}"
    "{% endif %}"
)


def train(model, data, output, **options):
    settings = {"dtype": "float32", "sync": False, "steps": 1, "batch_size": 99} | options
    return afinar.train(model, data=data, output=output, **settings)


def summed_loss(model, tokens, start=1):
    """By transformers, of the tokens from `start` on."""
    tokens = torch.tensor(tokens)
    with torch.no_grad():
        logits = model(tokens[None]).logits[0]
    return torch.nn.functional.cross_entropy(
        logits[start - 1 : -1], tokens[start:], reduction="sum"
    )


def test_every_kind_of_source_trains_to_the_same_bytes(tmp_path, base):
    (parts := tmp_path / "parts").mkdir()
    halves = [write(parts / "a.jsonl", RECORDS[:2]), write(parts / "b.jsonl", RECORDS[2:])]
    sources = [colours(tmp_path / "a.jsonl"), halves, parts, f"{parts}/*.jsonl", RECORDS]
    sources += [[pandas.DataFrame(RECORDS[:2]), RECORDS[2:]], "owner/colours"]
    with hub.serving(tmp_path / "cache") as server:
        server.publish("owner/colours", {"train.jsonl": sources[0].read_bytes()})
        for index, source in enumerate(sources):
            train(base, source, tmp_path / str(index), steps=2, batch_size=3)
    assert len({each.read_bytes() for each in tmp_path.glob("*/adapter_model.safetensors")}) == 1
    made = [json.loads((tmp_path / f"{i}/afinar.json").read_text()) for i in (0, 1, 6)]
    assert [each["options"]["data"] for each in made] == [
        "a.jsonl",
        ["a.jsonl", "b.jsonl"],
        "owner/colours",
    ]


def test_a_weight_repeats_a_source_after_rows_are_held_out(tmp_path, base):
    weighted = train(base, [RECORDS[:1], RECORDS[1:]], tmp_path / "a", source_weights="3,1")
    repeated = train(base, RECORDS[:1] * 3 + RECORDS[1:], tmp_path / "b")
    assert (weighted.rows, weighted.losses) == (6, repeated.losses)
    settings = {"preview": True, "validation_split": 0.25}
    shown = afinar.train(base, data=RECORDS, source_weights=[2.4], **settings)
    assert (shown.rows, shown.validation_rows, shown.preview.also_in_validation) == (7, 1, 0)
    with pytest.raises(InputError, match="one weight for each source, and has 2 for 1"):
        afinar.train(base, data=RECORDS, source_weights=[1, 2], **settings)


def test_documents_that_share_a_row_do_not_see_each_other(tmp_path, base):
    texts = {"a.txt": "The quick brown fox", "b.md": "jumps over", "c.txt": "the lazy dog"}
    (tmp_path / "docs").mkdir()
    for name, text in texts.items():
        (tmp_path / "docs" / name).write_text(text)
    report = train(base, tmp_path / "docs", tmp_path / "out", batch_size=1)
    tokens = [[*tiny.tokenizer().encode(text), 2] for text in texts.values()]
    loss = sum(summed_loss(tiny.model(), each) for each in tokens) / sum(len(t) - 1 for t in tokens)
    assert (report.rows, report.losses[0]) == (1, pytest.approx(loss.item(), rel=1e-5))


def test_a_pair_of_texts_is_scored_as_transformers_scores_it(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|im_start|> $A <|im_end|>",
        pair="<|im_start|> $A <|im_end|> $B:1 <|im_end|>:1",
        special_tokens=[("<|im_start|>", 1), ("<|im_end|>", 2)],
    )
    tokenizer.init_kwargs["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"]
    torch.manual_seed(0)
    config = transformers.BertConfig(**tiny.SIZES | {"pad_token_id": 0}, initializer_range=0.5)
    model = transformers.BertForSequenceClassification(config).eval()
    folder = tiny.save(model, tmp_path / "bert", tokenizer)
    pairs = [("the fox", "a dog jumps over it", 1), ("red, green and blue", "the world", 0)]
    records = [dict(zip(("premise", "hypothesis", "label"), each, strict=True)) for each in pairs]
    with torch.no_grad():
        logits = torch.cat(
            [model(**tokenizer(a, b, return_tensors="pt")).logits for a, b, _ in pairs]
        )
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([1, 0])).item()

    assert afinar.evaluate(folder, data=records).models[0].scores[0].loss == pytest.approx(
        loss, rel=1e-4
    )
    trained = train(folder, records, tmp_path / "out", validation=records)
    assert trained.validation_loss_before == pytest.approx(loss, rel=1e-4)
    afinar.predict(folder, data=[records[:1], records[1:]], output=tmp_path / "out.jsonl")
    found = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [row["probability_LABEL_1"] for row in found] == pytest.approx(
        logits.softmax(1)[:, 1], abs=1e-4
    )


def test_a_row_of_several_sequences_is_scored_as_one_row(tmp_path, base):
    (template := tmp_path / "thinking.jinja").write_text(THINKING)
    messages, tokenizer = chat("a", "b", "c", "d"), tiny.tokenizer(chat_template=THINKING)
    total = count = 0
    for turns in (messages[:2], messages):
        asked = tokenizer.apply_chat_template(
            turns[:-1], add_generation_prompt=True, enable_thinking=True
        )
        whole = tokenizer.apply_chat_template(turns)["input_ids"]
        total += summed_loss(tiny.model(), whole, len(asked["input_ids"]))
        count += len(whole) - len(asked["input_ids"])
    options = {"chat_template": template, "template_args": {"enable_thinking": True}}
    [score] = afinar.evaluate(base, data=[{"messages": messages}], **options).models[0].scores
    assert (score.rows, score.targets, score.loss) == (
        1,
        count,
        pytest.approx(total.item() / count, rel=1e-5),
    )


def test_calibration_and_tuning_take_sources_and_name_unread_columns(tmp_path, base, fine_tunes):
    records = [record | {"id": 1} for record in RECORDS]
    (text := tmp_path / "a.txt").write_bytes("café au lait".encode("cp850"))
    options = {"encoding": "cp850", "source_weights": [1, 2]}
    pruned = afinar.prune(base, sparsity=0.5, calibrate=[records, text], **options)
    tuned = afinar.merge(
        fine_tunes[:2], method="linear", tune=[records, RECORDS], steps=1, source_weights=[1, 3]
    )
    scored = afinar.evaluate(base, data=records)
    for warnings in (pruned.warnings, tuned.warnings, scored.warnings):
        assert "the list: not read: the column 'id'." in warnings
    report = afinar.save(tuned, tmp_path / "merged", sync=False).tuning.tuned
    first, second = (score.loss for score in report.scores)
    assert report.loss == pytest.approx((first + 3 * second) / 4)
    assert pruned.provenance["options"]["calibrate"] == ["the list", "a.txt"]


def test_a_tokenizer_that_ends_every_text_ends_no_prompt(tmp_path):
    tokenizer = tiny.tokenizer(chat_template=None)
    tokenizer.add_eos_token = True
    model = tiny.save(tiny.model(), tmp_path / "base", tokenizer)
    report = afinar.train(model, data=RECORDS, preview=True)
    assert [span.text for span in report.preview.first[0].spans] == ["The sky?", "blue<|im_end|>"]
    assert "load it with add_eos_token=False" in report.warnings[0]


def test_a_model_may_follow_the_flag_for_sources(tmp_path, base, cli):
    data = colours(tmp_path / "a.jsonl")
    assert cli("train", "--data", data, data, base, "--preview", "--json").json["rows"] == 8
    assert "required: MODEL" in cli("train", "--data", data, "--preview").err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"template_args": "enable_thinkin=false"}, "has no argument 'enable_thinkin'"),
        ({"template_args": "tokenize=true"}, "has no argument 'tokenize'"),
        ({"template_args": "thinking"}, "is not NAME=VALUE"),
        ({"chat_template": "chatlm"}, "Did you mean 'chatml'"),
        ({"encoding": "base64"}, "not a text encoding"),
        ({"encoding": "cp1250"}, "none of the rows is in a text file"),
        ({"data": [{"text": "a"}], "drop_reasoning": True}, "no row is a conversation"),
        ({"data": "missing/rows.jsonl"}, "is not a file or a folder"),
        ({"data": {"prompt": 1}.keys()}, "not a path, a hub id, a list of dicts or a table"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(base, options, cause):
    with pytest.raises(InputError, match=cause):
        afinar.train(base, **{"data": RECORDS, "preview": True} | options)


def test_a_preview_marks_what_is_trained_and_counts_what_is_lost(tmp_path, base, cli):
    texts = [
        ("a<|im_end|>", "b", "c", "d\x1b"),
        ("1" * 60, "b"),
        ("a", "1" * 60),
        *[("e", "f")] * 3,
    ]
    path = write(tmp_path / "a.jsonl", [{"messages": chat(*each), "id": 1} for each in texts])
    held_out = write(tmp_path / "b.jsonl", [{"prompt": "e", "completion": "f"}])
    words = (
        "train",
        base,
        "--data",
        path,
        "--validation",
        held_out,
        "--max-length",
        60,
        "--preview",
    )
    out, found = cli(*words).out, cli(*words, "--json").json["preview"]
    assert "a«<|im_end|>»<|im_end|>\n<|im_start|>assistant\n⟦b<|im_end|>⟧\n<|im_start|>user" in out
    assert "⟦d\\x1b<|im_end|>⟧" in out
    assert "messages; not read: id" in out
    assert "2 rows are exact duplicates; 3 also occur in the validation data" in out
    assert [found[key] for key in ("examples", "rows_cut", "rows_dropped", "longest")] == [
        5,
        1,
        1,
        60,
    ]
    assert found["first"][0]["spans"][0]["spelt"] == [[18, 28]]


def test_a_preview_shows_its_first_rows_before_it_reads_the_rest(tmp_path, base, cli):
    path = write(tmp_path / "a.jsonl", RECORDS * 100)
    whole = cli("train", base, "--data", path, "--preview").out
    assert (whole.count("──"), "400 conversations" in whole) == (3, True)
    path.write_text(path.read_text() + "{oops\n")
    outcome = cli("train", base, "--data", path, "--preview")
    assert (outcome.status, outcome.out) == (2, whole.partition(str(path))[0])
    assert "line 401" in outcome.err


def test_a_recipe_finds_sources_beside_it_and_reruns_when_one_changes(tmp_path, base):
    (root := tmp_path / "[x]").mkdir()
    colours(root / "a.jsonl")
    steps = {"scores": {"eval": {"models": [str(base)], "data": "*.jsonl"}}}
    (recipe := root / "recipe.yaml").write_text(json.dumps({"version": 1, "steps": steps}))

    def rows_and_status():
        [step] = afinar.run(recipe).steps
        return step.report.models[0].scores[0].rows, step.status

    assert [rows_and_status(), rows_and_status()] == [(4, "done"), (4, "unchanged")]
    colours(root / "b.jsonl")
    assert rows_and_status() == (8, "done")
