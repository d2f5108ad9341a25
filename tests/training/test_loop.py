"""The loop on small networks of its own, beside loops written out in plain torch."""

import math
import runpy
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from afinar import AfinarError, InputError, optim
from afinar.training import Checkpoints, Loss, Validation, fit

X = torch.randn(10, 3, generator=torch.Generator().manual_seed(0))
Y = X @ torch.tensor([[1.0], [-2.0], [0.5]]) + 0.3
BATCHES = [(X[:6], Y[:6]), (X[6:], Y[6:])]


def network(*middle):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(3, 5), *middle, nn.Tanh(), nn.Linear(5, 1))


def squared_error(module, batch):
    return nn.functional.mse_loss(module(batch[0]), batch[1])


def scalar():
    """One weight, which `descend` lowers by 1 in each step."""
    module = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(module.weight)
    return module


def descend(module, steps, loss=lambda module, step: module.weight.sum(), **settings):
    sgd = torch.optim.SGD(module.parameters(), lr=1.0)
    return fit(module, lambda step: step, loss, optimizer=sgd, steps=steps, **settings)


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["adamw", "adam", "sgd"])
def test_it_equals_a_plain_loop_even_with_the_loss_in_parts(name):
    def row_by_row(module, batch):
        return (squared_error(module, row) / len(batch[0]) for row in zip(*batch, strict=True))

    ours, theirs = network(), network()
    optimizer = optim.optimizer(name, ours, lr=9, weight_decay=0.3)
    settings = {"schedule": optim.linear(0.1, 0.0, 5), "max_grad_norm": 0.8, "sync_every": 2}
    history = fit(ours, BATCHES, row_by_row, optimizer=optimizer, steps=5, **settings)

    plain = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}[name](
        [
            {"params": [theirs[0].weight, theirs[2].weight], "weight_decay": 0.3},
            {"params": [theirs[0].bias, theirs[2].bias], "weight_decay": 0.0},
        ],
        lr=0.1,
    )
    rates = torch.optim.lr_scheduler.LinearLR(plain, 1.0, 0.0, total_iters=5)
    losses, norms = [], []
    for batch in (BATCHES * 3)[:5]:
        losses.append(squared_error(theirs, batch))
        losses[-1].backward()
        norms.append(nn.utils.clip_grad_norm_(theirs.parameters(), 0.8).item())
        plain.step()
        rates.step()
        plain.zero_grad()

    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert history.losses == pytest.approx([loss.item() for loss in losses], rel=1e-5)
    assert history.gradient_norms == pytest.approx(norms, rel=1e-5)
    assert history.rates == pytest.approx([0.1, 0.08, 0.06, 0.04, 0.02])


@pytest.mark.parametrize(
    ("target", "settings", "measured", "weight"),
    [
        (-4.4, {}, [0, 2, 4, 6, 8, 10, 11], -11),
        (-4.4, {"keep_best": True}, [0, 2, 4, 6, 8, 10, 11], -4),
        (-4.4, {"patience": 2}, [0, 2, 4, 6, 8], -8),
        (-4.4, {"patience": 1, "keep_best": True}, [0, 2, 4, 6], -4),
        (3, {"patience": 2, "keep_best": True}, [0, 2, 4], 0),
    ],
)
def test_early_stopping_and_keeping_the_best(target, settings, measured, weight):
    def distance(module):
        assert not module.training
        assert not torch.is_grad_enabled()
        return (module.weight - target).abs()

    module = scalar()
    history = descend(module, 11, validation=Validation(distance, every=2, **settings))
    assert history.validation_losses == pytest.approx({s: abs(s + target) for s in measured})
    assert module.weight.item() == weight


def test_a_callback_sees_each_step_and_can_end_the_run():
    module, seen = scalar(), []
    callbacks = [lambda h: seen.append(module.weight.item()), lambda h: h.steps == 3, lambda h: 7]
    history = descend(module, 9, callbacks=callbacks, validation=Validation(lambda m: 1, every=5))
    assert seen == [-1, -2, -3]
    assert list(history.validation_losses) == [0, 3]


def test_the_callers_generator_and_mode_are_left_alone():
    module = network(nn.Dropout(0.5)).eval()
    before = torch.get_rng_state()
    fit(module, BATCHES, squared_error, optimizer=optim.optimizer("sgd", module, lr=0.1), steps=2)
    assert torch.equal(before, torch.get_rng_state())
    assert not module.training


def test_batches_that_run_out_are_an_error():
    module = network()
    sgd = optim.optimizer("sgd", module, lr=0.1)
    with pytest.raises(InputError, match="ran out"):
        fit(module, iter(BATCHES), squared_error, optimizer=sgd, steps=3)


def shuffled_run(folder, *callbacks, **settings):
    """With dropout, BatchNorm and a shuffling loader of three batches to an epoch."""
    module = network(nn.BatchNorm1d(5), nn.Dropout(0.3))
    history = fit(
        module,
        DataLoader(TensorDataset(X, Y), batch_size=4, shuffle=True),
        squared_error,
        optimizer=optim.optimizer("adamw", module, lr=0.3),
        steps=9,
        validation=Validation(lambda m: squared_error(m, (X, Y + 1)), every=2, keep_best=True),
        checkpoints=Checkpoints(folder, resume=True, **settings),
        callbacks=callbacks,
        scale_loss=True,
    )
    history.seconds = 0
    return module, history


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_after_a_signal_the_run_resumes_to_the_same_bits(tmp_path, number):
    with pytest.raises(KeyboardInterrupt):
        shuffled_run(tmp_path, lambda history: history.steps == 5 and signal.raise_signal(number))
    seen = []
    resumed, history = shuffled_run(tmp_path, lambda history: seen.append(history.steps))
    unbroken, expected = shuffled_run(tmp_path / "other")
    assert seen == [6, 7, 8, 9]
    assert history == expected
    assert_same(resumed, unbroken)


def test_weights_that_are_not_contiguous_resume_too(tmp_path):
    def run(folder, steps):
        torch.manual_seed(0)
        module = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        fit(
            module,
            lambda step: torch.randn(2, 3, 4, 4),
            lambda module, images: module(images).square().mean(),
            optimizer=optim.optimizer("adamw", module, lr=0.1),
            steps=steps,
            checkpoints=Checkpoints(tmp_path / folder, every=2, resume=True),
        )
        return module

    run("broken", 3)
    assert_same(run("broken", 5), run("unbroken", 5))


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        shuffled_run(tmp_path, *[lambda history: signal.raise_signal(signal.SIGINT)] * 2)
    assert not list(tmp_path.iterdir())
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("sync_every", [1, 10])
def test_divergence_keeps_a_checkpoint_whose_loss_was_finite(tmp_path, sync_every):
    def cliff(module, step):  # the weights that step 4 leaves give the first bad loss
        return module.weight.sum() * (math.nan if module.weight <= -4 else 1)

    with pytest.raises(AfinarError, match=r"At step 5 the loss is nan.* from step 2"):
        descend(
            scalar(), 9, cliff, checkpoints=Checkpoints(tmp_path, every=2), sync_every=sync_every
        )
    assert load_file(tmp_path / "checkpoint.safetensors")["weights/weight"].item() == -2


def test_a_gradient_that_is_not_finite_never_reaches_the_weights():
    module = scalar()
    with pytest.raises(AfinarError, match="At step 2 the gradient's norm is inf"):
        descend(module, 9, lambda module, step: 2 * (module.weight.sum() + 1).sqrt())
    assert module.weight.item() == -1


def test_loss_scaling_saves_small_float16_gradients_and_skips_overflows():
    def in_float16(size):
        return lambda module, step: (module.weight.half() * 1).float().sum() * size

    plain, scaled, large = scalar(), scalar(), scalar()
    descend(plain, 1, in_float16(2.0**-30))
    descend(scaled, 1, in_float16(2.0**-30), scale_loss=True)
    assert (plain.weight.item(), scaled.weight.item()) == (0, -(2.0**-30))

    history = descend(large, 5, in_float16(4.0), scale_loss=True)  # 4 × 65536 halves thrice to fit
    assert history.gradient_norms == [math.inf] * 3 + [4, 4]
    assert large.weight.item() == -8

    with pytest.raises(AfinarError, match=r"At step 33 the gradient.*--dtype"):
        descend(scalar(), 99, lambda module, step: module.weight.sum().sqrt(), scale_loss=True)


def test_figures_leave_the_device_only_when_they_are_read():
    class Readings(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function.__name__ in ("item", "tolist", "numpy", "__bool__", "__float__")
            return function(*args, **kwargs or {})

    module = network()
    settings = {"optimizer": optim.optimizer("adamw", module, lr=0.1), "max_grad_norm": 1.0}
    with Readings() as readings:
        fit(module, BATCHES, squared_error, steps=8, sync_every=4, scale_loss=True, **settings)
    assert readings.count == 2


def test_a_checkpoint_of_version_1_still_resumes(tmp_path):
    """The sample is from step 2 of this run."""
    shutil.copy(
        Path(__file__).parent / "data/run-v1.safetensors", tmp_path / "checkpoint.safetensors"
    )
    module, straight = scalar(), scalar()
    plain = torch.optim.Adam(straight.parameters(), lr=0.5)
    for _ in range(4):
        (straight.weight.sum() - 3).square().backward()
        plain.step()
        plain.zero_grad()

    steps = []
    history = fit(
        module,
        lambda step: steps.append(step),
        lambda module, _: (module.weight.sum() - 3).square(),
        optimizer=optim.optimizer("adam", module, lr=0.5),
        steps=4,
        validation=Validation(lambda module: -module.weight.sum(), every=2, keep_best=True),
        checkpoints=Checkpoints(tmp_path, resume=True, settings={"lr": 0.5}),
    )
    assert (steps, history.losses[:2]) == ([2, 3], pytest.approx([9, 6.25]))
    assert module.weight.item() == pytest.approx(straight.weight.item())


def test_a_checkpoint_of_another_run_is_refused(tmp_path):
    descend(scalar(), 3, checkpoints=Checkpoints(tmp_path, every=1, settings={"data": "a"}))
    before = (tmp_path / "checkpoint.safetensors").read_bytes()
    for module, resume, data, message in [
        (scalar(), False, "a", "from an earlier run"),
        (scalar(), True, "b", 'data: "a" against "b"'),
        (nn.Linear(2, 1, bias=False), True, "a", r"weight: \[1, 1\] against \[1, 2\]"),
    ]:
        checkpoints = Checkpoints(tmp_path, resume=resume, settings={"data": data})
        with pytest.raises(InputError, match=message):
            descend(module, 3, checkpoints=checkpoints)
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == before


def test_the_example_learns_its_spirals(monkeypatch):
    monkeypatch.setattr("sys.argv", ["own_loop.py"])
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/own_loop.py"))
    assert example["accuracy"] > 0.97


def test_metrics_are_summed_over_parts_and_survive_in_a_checkpoint_of_version_2(tmp_path):
    """The sample is from step 2 of this run. The weight goes 0, 0.6, 1.08, 1.464."""

    def halves(module, _):
        weights = [module.weight.sum() for _ in range(2)]
        return [Loss((weight - 3).square() / 2, {"weight": weight / 2}) for weight in weights]

    sample = Path(__file__).parent / "data/run-v2.safetensors"
    shutil.copy(sample, tmp_path / "checkpoint.safetensors")
    module = scalar()
    history = fit(
        module,
        [None],
        halves,
        optimizer=torch.optim.SGD(module.parameters(), lr=0.1),
        steps=3,
        metrics=["weight"],
        validation=Validation(lambda module: halves(module, None)[0], every=2),
        checkpoints=Checkpoints(tmp_path, every=2, resume=True),
    )
    assert history.metrics == {"weight": pytest.approx([0, 0.6, 1.08])}
    assert history.validation_metrics == {
        step: {"weight": pytest.approx(half)} for step, half in {0: 0, 2: 0.54, 3: 0.732}.items()
    }
