"""Calibrating on text that the model writes."""

import itertools

import pytest
import torch
import transformers

import afinar
from afinar import InputError
from afinar.api.calibration import CalibrationOptions
from afinar.calibration import own_sample
from afinar.calibration.openings import openings
from afinar.nn.inference import InferencePlan
from tests.support import divergence

SMALL = {"self_calibrate": True, "calibration_tokens": 1024}


@pytest.fixture(autouse=True)
def short_texts(monkeypatch):
    monkeypatch.setattr(own_sample, "TEXT_TOKENS", 24)


def sample(model, **options):
    options = {"self_calibrate": True, "calibration_tokens": 256, "max_length": 64} | options
    return CalibrationOptions(**options).calibration(afinar.load(model))


def test_the_sample_follows_from_the_seed_and_not_from_the_batch(base, monkeypatch):
    first = torch.stack(sample(base).windows)
    opening = next(openings(0)).text
    assert first.shape == (4, 64)
    assert opening in transformers.AutoTokenizer.from_pretrained(base).decode(first[0, :20])
    assert not torch.equal(torch.stack(sample(base, seed=1).windows), first)
    monkeypatch.setattr(InferencePlan, "rows", lambda *_: 5)
    assert torch.equal(torch.stack(sample(base).windows), first)


def test_the_openings_vary():
    drawn = list(itertools.islice(openings(0), 120))
    assert len(set(drawn)) > 90
    assert 20 < sum(opening.is_request for opening in drawn) < 60


def test_beside_data_it_is_half_or_what_the_data_lacks(base, text):
    mixed = sample(base, calibrate=text)
    assert (len(mixed.from_data), mixed.own.count) == (2, 2)
    assert sample(base, calibrate=[{"text": "the"}]).own.count == 4


def test_a_dry_run_writes_no_sample(base, tmp_path, monkeypatch, cli):
    monkeypatch.setattr(InferencePlan, "load", None)
    words = "-o", tmp_path / "m.gguf", "--self-calibrate", "--dry-run"
    assert cli("quantize", base, *words, "--type", "q4_0", "--save-imatrix").status == 0
    assert cli("prune", base, *words, "--sparsity", 0.5).status == 0


@pytest.mark.slow
def test_quantizing_and_pruning_lose_less_with_no_data(base):
    own, plain = (afinar.quantize(base, "q4_0", **options) for options in (SMALL, {}))
    assert divergence.of(own, base) < 0.8 * divergence.of(plain, base)
    assert own.provenance["options"] == {"type": "q4_0", **SMALL}
    own, plain = (afinar.prune(base, sparsity=0.5, **options) for options in (SMALL, {}))
    assert divergence.of(own, base) < 0.9 * divergence.of(plain, base)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"type": "q4_0", "seed": 0}, "seed: has no effect unless"),
        ({"type": "q4_0", "self_calibrate": True, "text_column": "a"}, "text_column: has no eff"),
        ({"type": "nf4", "self_calibrate": True}, "self_calibrate: does not apply to nf4"),
    ],
)
def test_idle_options_are_refused(base, options, message):
    with pytest.raises(InputError, match=message):
        afinar.quantize(base, **options)
