"""Classifiers, whose heads their pretrained base does not have."""

import pytest
import torch
import transformers

import afinar
from tests.support import rows, tiny

CLASSIFIER = transformers.AutoModelForSequenceClassification


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """It has a head for masked words, and no pooler."""
    torch.manual_seed(0)
    built = transformers.BertForMaskedLM(transformers.BertConfig(**tiny.SIZES))
    return tiny.save(built, tmp_path_factory.mktemp("bert"))


def classifier(pretrained, labels, seed, folder):
    built = CLASSIFIER.from_pretrained(pretrained, id2label=dict(enumerate(labels)))
    return tiny.save(tiny.tuned(built, seed), folder / f"{labels}{seed}")


def written(merged, path):
    afinar.save(merged, path, sync=False)
    built, found = CLASSIFIER.from_pretrained(path, output_loading_info=True)
    assert not any(found.values()), found
    return built


def test_bodies_are_merged_by_the_method_and_heads_averaged(pretrained, tmp_path):
    models = [classifier(pretrained, "abc", seed, tmp_path) for seed in (1, 2)]
    merged = afinar.merge(models, base=pretrained, method="task_arithmetic", weights=[3, 1])
    assert written(merged, tmp_path / "out").config.id2label == dict(enumerate("abc"))
    origin, a, b = map(tiny.weights, (pretrained, *models))
    expected = {
        name: 3 * a[name] + b[name] - 3 * origin[name]
        if name in origin
        else 0.75 * a[name] + 0.25 * b[name]
        for name in a
    }
    torch.testing.assert_close(tiny.weights(tmp_path / "out"), expected)
    assert "weighted mean: bert.pooler.dense.bias" in merged.warnings[0]


@pytest.mark.parametrize(
    ("labels", "message", "remedy"),
    [
        ("acb", r"Output 1 is 'b' in .* and 'c' in .* --exclude classifier", "exclude"),
        ("xyz", "Output 0 is 'a'", "exclude"),
        ("ab", r"classifier.bias is \[3\](?s:.*)--on-mismatch keep-base", "on_mismatch"),
    ],
)
def test_heads_for_other_labels_are_refused_and_the_remedy_keeps_the_first(
    pretrained, tmp_path, labels, message, remedy
):
    models = [classifier(pretrained, own, n, tmp_path) for n, own in enumerate(("abc", labels))]
    with pytest.raises(afinar.InputError, match=message):
        afinar.merge(models, base=pretrained, method="ties")
    option = {remedy: "classifier" if remedy == "exclude" else "keep-base"}
    built = written(afinar.merge(models, base=pretrained, method="ties", **option), tmp_path / "o")
    assert torch.equal(built.classifier.weight, tiny.weights(models[0])["classifier.weight"])
    assert built.config.id2label == dict(enumerate("abc"))


def test_tuning_leaves_the_mean_of_the_heads_alone(pretrained, tmp_path):
    models = [classifier(pretrained, "ab", seed, tmp_path) for seed in (1, 2)]
    data = rows.write(tmp_path / "rows.jsonl", [{"text": "red", "label": "a"}] * 5)
    options = {"method": "task_arithmetic", "weights": [3, 1], "tune": data, "steps": 2}
    tuned = afinar.merge(models, base=pretrained, **options)
    a, b = (tiny.weights(model)["classifier.weight"] for model in models)
    assert tuned.tuning.tuned.loss < tuned.tuning.untuned.loss
    torch.testing.assert_close(torch.tensor(tuned["classifier.weight"].numpy()), (3 * a + b) / 4)


def test_regressors_are_not_tuned(pretrained, tmp_path):
    models = [classifier(pretrained, "s", seed, tmp_path) for seed in (1, 2)]
    data = rows.write(tmp_path / "rows.jsonl", [{"text": "red", "label": 0.5}] * 5)
    with pytest.raises(afinar.InputError, match=r"tune: .* For regressors, try --weights"):
        afinar.merge(models, method="linear", tune=data)
