"""`eval --metric`, from the rows to the table, the saved answers and the page."""

import csv
import json

import pytest
import torch

import afinar
from afinar.memory import MemoryLimit
from tests.support import rows, tiny

ROWS = [{"prompt": f"The {thing}?", "completion": f"{c.upper()}."} for thing, c in rows.COLOURS] * 2
OWN = """
def letters(completion, row):
    return len(completion) * row["weight"]

def broken(prompt, completion, expected, row):
    return 1 / (prompt != "The fox?")
"""


def test_metrics_are_scored_compared_saved_and_shown(cli, base, taught, tmp_path):
    hostile = {"prompt": "The dog?", "completion": "=<script>x</script>"}
    data = rows.write(tmp_path / "rows.jsonl", [*ROWS, hostile])
    words = (
        "eval",
        base,
        taught,
        "--data",
        data,
        "--metric",
        "match",
        "contains",
        "--max-tokens",
        9,
    )
    report = cli(*words, "-o", tmp_path / "a.csv", "--html", tmp_path / "a.html", "--json").json
    before, after = (model["scores"][0] for model in report["models"])
    assert (before["metrics"]["match"], after["metrics"]["match"]) == (0, pytest.approx(8 / 9))
    assert after["metrics"]["exact_match"] == 0  # which wants the capitals
    assert before["intervals"]["match"] == pytest.approx([0, 0.2991], abs=1e-4)
    [paired] = [each for each in report["comparisons"] if each["metric"] == "match"]
    assert (paired["p_value"], paired["significant"]) == (2 / 2**8, True)

    with (tmp_path / "a.csv").open() as file:
        saved = list(csv.DictReader(file))
    assert [row["text"] for row in saved[1:8:2]] == [colour for _, colour in rows.COLOURS]
    assert (len(saved), saved[-1]["expected"]) == (18, "'=<script>x</script>")
    page = (tmp_path / "a.html").read_text()
    assert "8 rows where the models&#x27; scores differ" in page
    assert "match +88.9%: more than noise (p = 0.008)" in cli(*words).out

    afinar.evaluate(taught, data=data, metric="match", html=tmp_path / "a.html")
    assert "<pre>=&lt;script&gt;x&lt;/script&gt;</pre>" in (tmp_path / "a.html").read_text()


def test_a_users_function_needs_no_expected_answer_and_its_error_names_the_row(taught, tmp_path):
    (own := tmp_path / "own.py").write_text(OWN)
    asked = [{"prompt": f"The {thing}?", "weight": 2} for thing, _ in rows.COLOURS]
    data = rows.write(tmp_path / "rows.jsonl", asked)
    report = afinar.evaluate(taught, data=data, metric=[f"{own}:letters", lambda: 1])
    assert report.models[0].scores[0].metrics == {f"{own}:letters": 13, "<lambda>": 1}
    assert "letters" in str(report)
    for metric, cause in {
        f"{own}:broken": "rows.jsonl, line 2: .*broken failed: ZeroDivisionError",
        f"{own}:leters": "Did you mean 'letters'",
        "match": "line 1: it has no expected answer",
        "matches": "Did you mean 'match'",
    }.items():
        with pytest.raises(afinar.InputError, match=cause):
            afinar.evaluate(taught, data=data, metric=metric)


@pytest.mark.parametrize("by_letter", [True, False])
def test_a_choice_is_the_likeliest_by_transformers(base, tmp_path, by_letter):
    words, tokenizer, model = tiny.TEXT.split(), tiny.tokenizer(), tiny.model()
    records, expected = [], []
    for n in range(6):
        choices = dict(zip("ABC", words[n + 1 : n + 4], strict=True))
        given = choices | {"answer": "B"} if by_letter else {"choices": [*choices.values()]}
        records.append({"question": words[n], "answer": choices["B"]} | given)
        listed = "\n".join(f"{letter}. {text}" for letter, text in choices.items())
        asked = rows.chat(f"{words[n]}\n\n{listed}")
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]

        def likelihood(answer, prompt=prompt):
            tokens = torch.tensor([prompt + tokenizer.encode(answer + "<|im_end|>")])
            labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < len(prompt), -100)
            return -model(tokens, labels=labels).loss * (tokens.shape[1] - len(prompt))

        expected.append(max(choices if by_letter else choices.values(), key=likelihood))
    report = afinar.evaluate(base, data=records, metric="choice", output=tmp_path / "a.jsonl")
    saved = map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines())
    assert [row["chosen"] for row in saved] == expected
    right = sum(row["answer"] == chosen for row, chosen in zip(records, expected, strict=True))
    assert report.models[0].scores[0].metrics["choice"] == right / 6


def test_a_model_that_does_not_fit_is_refused_before_it_is_read(base, monkeypatch):
    monkeypatch.setattr("afinar.nn.memory.memory_limit", lambda _: MemoryLimit(10**8, "there is"))
    monkeypatch.setattr("afinar.nn.inference.build_network", None)
    for call in (lambda: afinar.evaluate(base, data=ROWS), lambda: afinar.generate(base, "Hi")):
        with pytest.raises(afinar.InputError, match=r"needs about 70\d.\d MB .* there is 100.0 MB"):
            call()


def test_an_integer_beside_a_list_of_strings_is_an_index(base, tmp_path):
    row = {"question": "4 factorial?", "choices": ["8", "2", "24", "120"], "answer": 2}
    afinar.evaluate(base, data=[row], metric="choice", output=tmp_path / "a.jsonl")
    assert json.loads((tmp_path / "a.jsonl").read_text())["expected"] == "C"


def test_reasoning_that_the_prompt_opens_is_not_judged(tmp_path):
    template = tiny.CHAT_TEMPLATE.replace(
        "assistant\n{% endif %}", "assistant\n<think>\n{% endif %}"
    )
    model = tiny.save(tiny.model(), tmp_path / "model", tiny.tokenizer(chat_template=template))
    seen = []
    data = [{"prompt": "Hi"}]
    afinar.evaluate(
        model, data=data, metric=lambda completion: seen.append(completion) or 0, max_tokens=3
    )
    assert seen[0].startswith("<think>")
