"""CUDA beside the CPU, whose results the other tests check against other tools."""

import signal

import pytest
import torch

import afinar
from afinar import progress
from tests.support import processes, rows, tiny

GPU = "cuda"
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]

# SGD moves a weight in proportion to its gradient. Adam would magnify rounding near zero.
RUN = {"steps": 6, "batch_size": 3, "optimizer": "sgd", "lr": 0.05, "schedule": "constant"}
METHODS = {
    "lora": {"rank": 4},
    "qlora": {"rank": 4, "quantize_base": "nf4"},
    "dora": {"rank": 4, "dora": True},
    "full": {"full": True},
}


@pytest.fixture
def data(tmp_path):
    return rows.uneven(tmp_path / "rows.jsonl")


@pytest.fixture
def train(base, data, tmp_path):
    def run(device, dtype, **settings):
        output = tmp_path / f"{device}-{dtype}"
        given = {"model": base, "output": output, **RUN, **settings}
        report = afinar.train(data=data, device=device, dtype=dtype, force=True, **given)
        return report, tiny.weights(output)

    return run


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_float32_training_equals_the_cpus(train, tmp_path, model_type, method):
    model = tiny.save(tiny.model(model_type), tmp_path / "model")
    expected, weights = train("cpu", "float32", model=model, **method)
    report, ours = train(GPU, "float32", model=model, **method)
    assert report.device == GPU
    assert report.losses == pytest.approx(expected.losses, rel=1e-3)
    torch.testing.assert_close(ours, weights, rtol=0, atol=1e-3)


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
@pytest.mark.parametrize("dtype", ["auto", "float16"])
def test_16_bit_training_learns_as_much(train, data, dtype, method):
    settings = {"steps": 40, "validation": data, **method}  # loss scaling skips the first few
    expected, report = (train(*how, **settings)[0] for how in (("cpu", "float32"), (GPU, dtype)))
    assert report.validation_loss_before == pytest.approx(expected.validation_loss_before, rel=0.02)
    gains = [run.validation_loss_before - run.validation_loss_after for run in (report, expected)]
    assert gains[0] == pytest.approx(gains[1], rel=0.2)


@pytest.mark.parametrize("method", ["lora", "qlora", "full"])
@pytest.mark.parametrize("dtype", ["auto", "float16"])
def test_the_host_does_not_wait_between_readings(train, monkeypatch, dtype, method):
    """Steps 11 to 19 lie between two readings of the loss."""
    from afinar.training import run as train_run

    def batches(*arguments, original=train_run.batches):
        batch = original(*arguments)

        def take(index):
            torch.cuda.set_sync_debug_mode("error" if 10 <= index < 19 else "default")
            return batch(index)

        return take

    monkeypatch.setattr(train_run, "batches", batches)
    try:
        assert train(GPU, dtype, steps=20, **METHODS[method])[0].steps == 20
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_run_with_dropout_resumes(train, monkeypatch):
    settings = {"dropout": 0.2, "optimizer": "adamw", "lr": 1e-3}
    expected, _ = train(GPU, "float32", **settings)
    processes.Signal(signal.SIGINT, step=4)(0, monkeypatch.setattr)
    with pytest.raises(KeyboardInterrupt):
        train(GPU, "float32", **settings)
    news = []
    with progress.listening(news.append):
        report, _ = train(GPU, "float32", resume=True, **settings)
    assert "Resuming after step 4" in news
    assert report.losses == pytest.approx(expected.losses, rel=1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two CUDA devices")
@pytest.mark.parametrize("how", [[], ["--shard"], ["--full"], ["--full", "--shard"]])
def test_two_gpus_train_the_same_model_as_one(train, base, data, tmp_path, how):
    flags = [word for key, value in RUN.items() for word in (f"--{key.replace('_', '-')}", value)]
    words = ("train", base, "--data", data, "-o", tmp_path / "two", "--dtype", "float32", "--json")
    report = processes.run(2, *words, *flags, *how)[0].json
    expected, weights = train(GPU, "float32", full="--full" in how)
    assert report["losses"] == pytest.approx(expected.losses, rel=1e-3)
    torch.testing.assert_close(tiny.weights(tmp_path / "two"), weights, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("auto", 0.05)])
def test_eval_equals_the_cpus(base, fine_tunes, data, dtype, tolerance):
    def scores(**settings):
        [result] = afinar.evaluate(fine_tunes[0], data=data, reference=base, **settings).models
        return [result.scores[0].loss, result.scores[0].kl]

    assert scores(device=GPU, dtype=dtype) == pytest.approx(scores(device="cpu"), rel=tolerance)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, **how: afinar.quantize(model, "int4", group_size=32, **how),
        lambda model, **how: afinar.prune(model, method="sparsegpt", sparsity=0.5, **how),
    ],
    ids=["gptq", "sparsegpt"],
)
def test_calibration_is_as_good_as_the_cpus(base, tmp_path, change):
    """Rounding decisions differ between devices, so it compares what they achieve."""
    data = rows.uneven(tmp_path / "rows.jsonl", 16)
    models = [change(base, calibrate=data, device=device) for device in (GPU, "cpu")]
    results = afinar.evaluate(models, data=data, reference=base, device="cpu").models
    assert results[0].scores[0].kl == pytest.approx(results[1].scores[0].kl, rel=0.3)
