from dataclasses import replace

import numpy as np
import pytest

import afinar
from afinar.checkpoint import Tensor
from tests.support import tiny


@pytest.fixture(scope="module")
def tensors():
    generator = np.random.default_rng(0)
    made = {f"{name}.weight": generator.standard_normal((8, 256), np.float32) for name in "abc"}
    made["b.weight"][3, 7] = 60
    return made | {"a.bias": np.ones(8, np.float32), "steps": np.arange(3)}


@pytest.fixture(scope="module")
def report(tensors):
    return afinar.sweep(tensors)


def test_each_result_is_what_its_options_give(tensors, report):
    assert len(report.results) == 23 + 2 + 7 * 5 * 2
    names = ["a.weight", "b.weight", "c.weight"]
    exact = np.stack([tensors[name] for name in names]).astype(float)
    for result in report.results:
        if result.needs_importance:
            with pytest.raises(afinar.InputError, match=r"would ruin .* --calibrate FILE"):
                afinar.quantize(tensors, **result.options)
            continue
        model = afinar.quantize(tensors, **result.options)
        misses = np.stack([model[name].numpy() for name in names]) - exact
        assert result.size_bytes == model.nbytes
        assert result.mse == pytest.approx(np.mean(misses**2))
        assert result.max_error == pytest.approx(np.abs(misses).max())
        assert result.sqnr_db == pytest.approx(10 * np.log10(np.mean(exact**2) / result.mse))


def test_the_front_and_the_recommendation(report):
    front = [result for result in report.results if result.pareto]
    assert [result.mse for result in front] == sorted((r.mse for r in front), reverse=True)
    for result in report.results:
        if not result.pareto:
            assert any(r.size_bytes <= result.size_bytes and r.mse <= result.mse for r in front)
    good = [result for result in report.results if result.sqnr_db >= 22]
    assert report.recommended == min(good, key=lambda r: (r.size_bytes, r.mse)).name


def test_the_tensor_with_an_outlier_suffers_most(report):
    result = next(result for result in report.results if result.name == "int8-tensor")
    assert result.worst_tensors[0].tensor == "b.weight"


def test_the_model_is_read_once(tensors):
    rows_read = []
    source = Tensor.of(tensors["a.weight"], "a")
    counted = replace(source, read=lambda rows: rows_read.append(rows) or source.read(rows))
    afinar.sweep({"a.weight": counted})
    assert rows_read == [slice(0, 8)]


def test_the_command_prints_flags_that_quantize_takes(cli, base, tmp_path):
    words = ("sweep", base, "--types", "int4,nf4,q8_0")
    printed = cli(*words, "--min-sqnr", 40, "--html", tmp_path / "s.html").out
    assert "The smallest with 40 dB or more: --type q8_0" in printed
    assert "nf4-g64-dq" in (tmp_path / "s.html").read_text()
    assert "None reaches 99 dB" in cli(*words, "--min-sqnr", 99).out
    for result in cli(*words, "--json").json["results"]:
        assert result["size_bytes"] == afinar.quantize(base, **result["options"]).nbytes
    assert "Did you mean 'int4'" in cli("sweep", base, "--types", "in4").err


def test_an_architecture_that_gguf_lacks_is_still_measured(tmp_path):
    report = afinar.sweep(tiny.save(tiny.model("gpt_neox"), tmp_path / "neox"), types=["q8_0"])
    assert "as for a model with no config" in report.warnings[0]
    assert report.results[0].sqnr_db == pytest.approx(45.4, abs=0.5)
