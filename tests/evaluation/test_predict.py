import csv
import json

import numpy as np
import pytest
import torch
import transformers
from sklearn import metrics

import afinar
from tests.support import tiny
from tests.support.rows import write

LABELS = ["bad", "fine", "good"]
WORDS = tiny.TEXT.split()
TEXTS = [" ".join(WORDS[start : start + 1 + start * 5 % 11]) for start in range(24)]
TRUTH = [LABELS[index % 3] for index in range(24)]


def make(path, labels, seed):
    """A tiny DistilBERT's folder, and transformers' own outputs by label, a row at a time."""
    torch.manual_seed(seed)
    sizes = {"dim": 16, "hidden_dim": 24, "n_layers": 1, "n_heads": 2, "initializer_range": 0.5}
    config = transformers.DistilBertConfig(
        vocab_size=tiny.VOCABULARY, id2label=dict(enumerate(labels)), **sizes
    )
    built, tokenizer = transformers.DistilBertForSequenceClassification(config), tiny.tokenizer()
    with torch.no_grad():
        logits = [built.eval()(torch.tensor([tokenizer.encode(t)])).logits[0] for t in TEXTS]
    return tiny.save(built, path), torch.stack(logits)[:, np.argsort(labels)].double()


@pytest.fixture(scope="module")
def classifiers(tmp_path_factory):
    folder, orders = tmp_path_factory.mktemp("voters"), [LABELS, LABELS[::-1], np.roll(LABELS, 1)]
    made = [make(folder / f"c{i}", list(map(str, order)), i) for i, order in enumerate(orders)]
    return [path for path, _ in made], torch.stack([logits for _, logits in made])


@pytest.fixture
def data(tmp_path):
    rows = [{"id": f"{i:03}", "text": TEXTS[i], "label": TRUTH[i]} for i in range(24)]
    return write(tmp_path / "rows.jsonl", rows)


@pytest.mark.parametrize("voting", ["weighted", "soft", "majority"])
def test_labels_are_matched_by_name(classifiers, data, tmp_path, voting):
    models, logits = classifiers
    weights, out = torch.tensor([0.25, 0.35, 0.4]).double()[:, None, None], tmp_path / "out.jsonl"
    shares = {
        "weighted": (weights * logits).sum(0).softmax(-1),
        "soft": (weights * logits.softmax(-1)).sum(0),
        "majority": (weights * torch.eye(3)[logits.argmax(-1)]).sum(0),
    }[voting]
    report = afinar.predict(models, data=data, output=out, voting=voting, weights=[5, 7, 8])
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    chosen = [LABELS[index] for index in shares.argmax(-1)]
    assert [(row["id"], row["prediction"]) for row in rows] == [
        (f"{index:03}", label) for index, label in enumerate(chosen)
    ]
    prefix = "votes" if voting == "majority" else "probability"
    found = [[row[f"{prefix}_{label}"] for label in LABELS] for row in rows]
    np.testing.assert_allclose(found, shares, atol=1e-4)
    f1 = metrics.f1_score(TRUTH, chosen, average="macro")
    assert report.scores["f1"].value == pytest.approx(f1)
    for voter, own in zip(report.models, logits.argmax(-1), strict=True):
        expected = metrics.accuracy_score(TRUTH, [LABELS[index] for index in own])
        assert voter.scores["accuracy"].value == pytest.approx(expected)


def test_regressors_are_scored_on_the_rows_that_have_a_number(cli, classifiers, tmp_path):
    (a, first), (b, second) = (make(tmp_path / f"r{seed}", ["score"], seed) for seed in (1, 2))
    rows = [{"text": text, "label": i / 2 if i < 20 else None} for i, text in enumerate(TEXTS)]
    words = ["--data", write(tmp_path / "rows.jsonl", rows), "-o", tmp_path / "out.csv", "--force"]
    report = cli("predict", a, b, *words, "--weights", "2,-1", "--no-normalize", "--json").json
    expected = (2 * first - second)[:, 0]
    written = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    np.testing.assert_allclose([float(row["prediction"]) for row in written], expected, atol=1e-3)
    mse = metrics.mean_squared_error(np.arange(20) / 2, expected[:20])
    assert (report["labelled_rows"], report["scores"]["mse"]["value"]) == (
        20,
        pytest.approx(mse, rel=1e-4),
    )
    assert "is for classifiers" in cli("predict", a, b, *words, "--voting", "soft").err
    assert "is a regressor" in cli("predict", a, classifiers[0][0], *words).err


def test_a_row_with_no_text_keeps_its_place_and_is_not_scored(classifiers, tmp_path):
    (model, *_), (logits, *_) = classifiers
    texts, out = [TEXTS[0], " ", TEXTS[1], None, TEXTS[2]], tmp_path / "out.csv"
    data = write(tmp_path / "rows.jsonl", [{"text": text, "label": "good"} for text in texts])
    report = afinar.predict(model, data=data, output=out)
    found = [row["probability_bad"] for row in csv.DictReader(out.read_text().splitlines())]
    assert found[1::2] == ["", ""]
    np.testing.assert_allclose(np.float64(found[::2]), logits[:3].softmax(-1)[:, 0], atol=1e-4)
    assert (report.rows, report.empty_rows, report.labelled_rows) == (5, 2, 3)
    assert report.warnings[0].endswith("rows.jsonl, line 2.")


def test_no_cell_of_a_csv_file_is_a_formula(classifiers, tmp_path):
    texts = ["=1+1", " @SUM(A1)", "-2+3", "+A1", "\tx", "-3.5", "a=b"]
    data = write(tmp_path / "rows.jsonl", [{"text": text, "=key": [1]} for text in texts])
    report = afinar.predict(classifiers[0][:1], data=data, output=tmp_path / "out.csv")
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header[:3] == ["text", "'=key", "prediction"]
    assert [row[0] for row in rows] == ["'" + text for text in texts[:5]] + texts[5:]
    assert report.scores == {}


def test_what_cannot_be_voted_on_is_refused(cli, classifiers, base, data, tmp_path):
    models, out = classifiers[0], tmp_path / "out.csv"
    other, _ = make(tmp_path / "other", ["bad", "fine", "great"], 0)
    numbered = write(tmp_path / "numbered.jsonl", [{"text": "a", "label": 0}])
    taken = write(tmp_path / "taken.jsonl", [{"text": "a", "prediction": "b"}])
    for words, cause in [
        ([models[0], other, "--data", data, "-o", out], "'great'], so they cannot vote"),
        ([base, "--data", data, "-o", out], "is not a sequence classifier"),
        ([*models, "--data", numbered, "-o", out], "number their classes differently"),
        ([*models, "--data", taken, "-o", out], "has a column 'prediction'"),
        ([*models, "--data", data, "-o", out, "--weights", "1,2"], "3 models and 2 weights"),
        ([models[0], "--data", data, "-o", out, "--weights", "2"], "no effect on a single model"),
        ([*models, "--data", data, "-o", data, "--force"], "the input"),
        ([*models, "--data", data, "-o", tmp_path / "out.xlsx"], "should end in .csv or .jsonl"),
    ]:
        outcome = cli("predict", *words)
        assert (outcome.status, out.exists()) == (2, False)
        assert cause in outcome.err
    assert cli("predict", *models, "--data", numbered, "-o", out, "--no-score").status == 0


def test_as_a_recipes_step(cli, classifiers, data, tmp_path):
    models, logits = classifiers
    step = {"models": list(map(str, models)), "data": data.name, "output": "votes.csv"}
    recipe = write(tmp_path / "r.yaml", [{"version": 1, "steps": {"vote": {"predict": step}}}])
    accuracy = metrics.accuracy_score(TRUTH, [LABELS[i] for i in logits.mean(0).argmax(-1)])
    for status in ("done", "unchanged"):
        out = cli("run", recipe).out
        assert status in out
        assert f"{accuracy:.1%}" in out.splitlines()[-1]
    assert len((tmp_path / "votes.csv").read_text().splitlines()) == 25


@pytest.mark.peer
def test_a_real_classifier_predicts_as_transformers_pipeline_does(tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = ["A joy to watch.", "Not bad, not good.", "It goes on and on. " * 150, "Dull."]
    data = write(tmp_path / "rows.jsonl", [{"sentence": text} for text in texts])
    report = afinar.predict(name, data=data, output=tmp_path / "out.jsonl")
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    expected = transformers.pipeline("text-classification", name)(texts, truncation=True)
    for row, peer in zip(rows, expected, strict=True):
        assert row["prediction"] == peer["label"]
        assert row[f"probability_{peer['label']}"] == pytest.approx(peer["score"], abs=1e-5)
    assert "1 row is longer than 512" in report.warnings[-1]
