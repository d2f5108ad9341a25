import os
import sys
from dataclasses import replace
from threading import current_thread

import numpy as np
import pytest
import torch
import transformers
from sklearn.metrics import f1_score, log_loss

import afinar
from afinar.kernels import backends
from afinar.nn.network import Network
from tests.support import processes, rows, tiny

WINDOW = 32


@pytest.fixture
def text(tmp_path):
    (tmp_path / "prose.txt").write_text(tiny.TEXT * 2)
    return tmp_path / "prose.txt"


def log_probabilities(folder, windows):
    """transformers' own, for every token but each window's first."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    with torch.no_grad():
        return [model(torch.tensor([w])).logits[0, :-1].log_softmax(1) for w in windows]


def losses(folder, windows):
    pairs = zip(log_probabilities(folder, windows), windows, strict=True)
    return [-logs[range(len(logs)), window[1:]].numpy() for logs, window in pairs]


def llama_windows(count):
    return np.reshape(
        tiny.tokenizer().encode(tiny.TEXT * 2)[: count * WINDOW], (count, -1)
    ).tolist()


def test_scores_equal_transformers_loss_and_greedy_answers(taught, tmp_path, cli):
    pairs = [*rows.COLOURS[:2], ("world", "green"), ("dog", "brown fox"), ("sky", "red")]
    chats = [rows.chat(f"The {thing}?", colour) for thing, colour in pairs]
    data = rows.write(tmp_path / "test.jsonl", [{"messages": messages} for messages in chats])
    report = cli("eval", taught, "--data", data, "--show", 3, "--json").json

    model = transformers.AutoModelForCausalLM.from_pretrained(taught)
    tokenizer, total, count, answers = tiny.tokenizer(), 0, 0, []
    for question, answer in chats:
        prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
        wanted = tokenizer.encode(answer["content"] + "<|im_end|>")
        labels = torch.tensor([[-100] * len(prompt) + wanted])
        total += model(torch.tensor([prompt + wanted]), labels=labels).loss.item() * len(wanted)
        count += len(wanted)
        written = model.generate(torch.tensor([prompt]), max_new_tokens=20)[0, len(prompt) :]
        answers.append(tokenizer.decode(written, skip_special_tokens=True))

    [result] = report["models"]
    assert answers == ["blue", "red", "green and blue", "brown", "blue"]
    assert result["scores"][0]["exact_match"] == 2 / 5
    assert result["scores"][0]["loss"] == pytest.approx(total / count, rel=1e-4)
    assert result["scores"][0]["errors"]["exact_match"] == pytest.approx((0.4 * 0.6 / 4) ** 0.5)
    assert result["size_bytes"] == 4 * model.num_parameters()
    assert result["answers"] == answers[:3]
    assert report["questions"][2] == {"prompt": "The world?", "expected": "green"}


def test_a_row_that_is_cut_is_no_exact_match(taught, tmp_path):
    """The model's answer is "green and blue", and the limit cuts this one after those words."""
    tokenizer, cut = tiny.tokenizer(), rows.chat("The world?", "green and blue things")
    prompt = tokenizer.apply_chat_template(cut[:1], add_generation_prompt=True)["input_ids"]
    limit = len(prompt) + len(tokenizer.encode("green and blue"))
    for chats, expected in ([cut], None), ([cut, rows.chat("The fox?", "blue")], 0):
        data = rows.write(tmp_path / "rows.jsonl", [{"messages": each} for each in chats])
        [score] = afinar.evaluate(taught, data=data, max_length=limit).models[0].scores
        assert (score.rows, score.exact_match) == (len(chats), expected)


def test_perplexity_counts_each_token_of_a_text_once(base, text):
    tokens = tiny.tokenizer().encode(tiny.TEXT * 2 + "<|im_end|>")
    windows = [tokens[start : start + WINDOW] for start in range(0, len(tokens) - 1, WINDOW - 1)]
    expected = losses(base, windows)

    [score] = afinar.evaluate(base, data=text, max_length=WINDOW).models[0].scores
    assert (score.rows, score.targets) == (len(windows), len(tokens) - 1)
    assert score.perplexity == pytest.approx(np.exp(np.concatenate(expected).mean()), rel=1e-5)

    [score] = afinar.evaluate(base, data=text, max_length=WINDOW, max_rows=3).models[0].scores
    means = np.mean(expected[:3], axis=1)
    assert score.loss == pytest.approx(means.mean(), rel=1e-5)
    assert score.errors["loss"] == pytest.approx(means.std(ddof=1) / 3**0.5, rel=1e-3)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_divergence_from_a_reference_equals_torch(family, text, tmp_path, monkeypatch):
    for name in ("PLAIN", "NUMBA"):
        few = replace(getattr(backends, name), chunk_logits=7 * tiny.VOCABULARY)
        monkeypatch.setattr(backends, name, few)
    runs, hidden = [], Network.hidden
    monkeypatch.setattr(Network, "hidden", lambda *a: runs.append(1) or hidden(*a))
    original = tiny.save(tiny.model(family), tmp_path / "original")
    others = [tiny.save(tiny.tuned(tiny.model(family), n, 0.01), tmp_path / f"{n}") for n in (1, 2)]
    report = afinar.evaluate(
        [original, *others],
        reference=original,
        data=text,
        max_length=WINDOW,
        max_rows=4,
        llama_windows=True,
    )

    def second_halves(folder):
        return torch.cat([p[WINDOW // 2 :] for p in log_probabilities(folder, llama_windows(4))])

    truth = second_halves(original)
    for folder, result in zip(others, report.models[1:], strict=True):
        logs, [score] = second_halves(folder), result.scores
        each = torch.nn.functional.kl_div(logs, truth, log_target=True, reduction="none").sum(1)
        assert score.kl == pytest.approx(each.mean().item(), rel=1e-4)
        assert score.kl_p99 == pytest.approx(each.quantile(0.99).item(), rel=1e-3)
        assert score.top_agreement == (logs.argmax(1) == truth.argmax(1)).double().mean() < 1
    expected = np.array(losses(original, llama_windows(4)))[:, WINDOW // 2 :]
    assert report.reference.scores[0].loss == pytest.approx(expected.mean(), rel=1e-5)
    assert report.models[0] == report.reference
    assert len(runs) == 3  # the reference runs once


def test_a_reference_with_another_vocabulary_is_refused(base, text, tmp_path):
    retrained = tiny.tokenizer(tiny.TEXT[::-1])
    other = tiny.save(tiny.model(), tmp_path / "other", retrained)
    with pytest.raises(afinar.InputError, match=r"another vocabulary.* Token \d+ is"):
        afinar.evaluate(other, reference=base, data=text)
    wider = tiny.save(tiny.model(vocab_size=330), tmp_path / "wider")
    with pytest.raises(afinar.InputError, match="320 and 330 tokens"):
        afinar.evaluate(wider, reference=base, data=text)
    for limits in ({}, {"max_rows": 2, "max_length": WINDOW}):  # which give both as many tokens
        [warning] = afinar.evaluate([base, other], data=text, **limits).warnings
        assert "perplexities cannot be compared" in warning
    assert not afinar.evaluate([base, wider], data=text).warnings


def test_a_row_too_long_to_show_is_named_before_any_scoring(base, tmp_path, monkeypatch):
    chats = [{"messages": rows.chat("red " * count, "blue")} for count in (1, 300)]
    data = rows.write(tmp_path / "long.jsonl", chats)
    monkeypatch.setattr("afinar.evaluation.comparison.score", None)
    with pytest.raises(afinar.InputError, match=r"cannot answer .*long\.jsonl.*2: The prompt has"):
        afinar.evaluate(base, data=data, show=2, max_tokens=1)


def test_slow_preparation_is_done_where_ctrl_c_reaches_it(base, text):
    threads = []
    model = replace(afinar.load(base), preparations=(lambda: threads.append(current_thread()),))
    afinar.evaluate(model, data=text)
    afinar.generate(model, "Hello", max_tokens=1)
    assert threads == [current_thread()] * 2


def test_a_classifier_equals_transformers_and_scikit_learn(base, tmp_path):
    names, tokenizer = ["warm", "cold", "mild"], tiny.tokenizer()
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        base, id2label=dict(enumerate(names)), pad_token_id=0
    )
    folder = tiny.save(model, tmp_path / "classifier")
    texts = tiny.TEXT.split()[:20]
    labels = [names[len(text) % 3] for text in texts]
    pairs = zip(texts, labels, strict=True)
    data = rows.write(tmp_path / "rows.jsonl", [{"text": t, "label": label} for t, label in pairs])
    report = afinar.evaluate(folder, data=data, show=4)

    with torch.no_grad():
        logits = torch.cat([model(torch.tensor([tokenizer.encode(t)])).logits for t in texts])
    predicted = [names[index] for index in logits.argmax(1)]
    [score] = report.models[0].scores
    assert len(set(predicted)) > 1
    assert score.accuracy == np.mean(np.array(predicted) == labels)
    assert score.f1 == pytest.approx(f1_score(labels, predicted, average="macro"))
    ids = [names.index(label) for label in labels]
    assert score.loss == pytest.approx(log_loss(ids, logits.double().softmax(1)), rel=1e-4)
    assert report.models[0].answers == predicted[:4]
    assert [question.expected for question in report.questions] == labels[:4]
    with pytest.raises(afinar.InputError, match="base is not a classifier, unlike"):
        afinar.evaluate([folder, base], data=data)
    with pytest.raises(afinar.InputError, match="writes no text"):
        afinar.generate(folder, "Hello")


def test_the_table_has_a_row_for_each_model_and_splits_to_fit(taught, base, text, cli, monkeypatch):
    words = ("eval", base, "--reference", taught, "--data", taught.parent / "colours.jsonl", text)
    lines = cli(*words, "--ask", "The fox?").out.splitlines()
    assert lines[0].split() == ["colours", "prose"]
    assert lines[3].split()[:6] == [str(taught), "(reference)", "312.6", "kB", "100.0%", "±25.0"]
    assert lines[4].split()[:4] == [str(base), "312.6", "kB", "0.0%"]
    assert lines[-2].split() == [str(taught), "red"]

    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr("shutil.get_terminal_size", lambda: os.terminal_size((100, 24)))
    parts = [part.split()[0] for part in cli(*words).out.split("\n\n")]
    assert parts == ["colours", "prose", "colours:"]  # two tables, and the paired tests


def test_options_that_would_do_nothing_are_refused(taught, text):
    with pytest.raises(afinar.InputError, match="show: needs rows with answers"):
        afinar.evaluate(taught, data=text, show=1)
    with pytest.raises(afinar.InputError, match="llama_windows: has no effect"):
        afinar.evaluate(taught, data=taught.parent / "colours.jsonl", llama_windows=True)


@pytest.mark.slow
def test_two_processes_report_what_one_does(taught, base, tmp_path, cli):
    (text := tmp_path / "long.txt").write_text(tiny.TEXT * 30)
    words = ("eval", base, "--reference", taught, "--json", "--data", text)
    words += (taught.parent / "colours.jsonl",)  # one pass, so the second process has none
    first, second = processes.run(2, *words)
    assert first.json == cli(*words, "--threads", 1).json
    assert (second.status, second.out) == (0, "")
