import json
import subprocess
import sys

import pytest
import torch
import transformers

from afinar import InputError, optim
from afinar.optim import Scheduler, warmup_cosine


@pytest.mark.parametrize(
    ("warmup", "total", "expected"),
    [
        (10, 100, {0: 0, 5: 0.5, 10: 1, 40: 0.775, 55: 0.55, 100: 0.1, 1000: 0.1}),
        (0, 4, {0: 1, 2: 0.55, 4: 0.1}),
        (4, 4, {3: 0.75, 4: 0.1}),
        (10, 4, {4: 0.4, 9: 0.9, 10: 0.1}),
        (0, 0, {0: 0.1}),
    ],
)
def test_rates_worked_by_hand(warmup, total, expected):
    rate = warmup_cosine(lr_max=1.0, lr_min=0.1, warmup_steps=warmup, total_steps=total)
    assert {step: rate(step) for step in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("cosine", optim.cosine(0.5, 0.0, total_steps=11, warmup_steps=3)),
        ("linear", optim.linear(0.5, 0.0, total_steps=11, warmup_steps=3)),
        ("constant_with_warmup", optim.constant(0.5, warmup_steps=3)),
    ],
)
def test_rates_equal_those_of_transformers(name, ours):
    optimizer = torch.optim.SGD([torch.ones(1)], lr=0.5)
    [share] = transformers.get_scheduler(name, optimizer, 3, 11).lr_lambdas
    assert [ours(step) for step in range(12)] == pytest.approx([share(s) / 2 for s in range(12)])


def test_step_decay_counts_from_the_warm_up_and_has_a_floor():
    rate = optim.step_decay(8.0, 1.5, every=2, factor=0.5, warmup_steps=2)
    assert [rate(step) for step in range(10)] == [0, 4, 8, 8, 4, 4, 2, 2, 1.5, 1.5]


def test_lora_plus_keeps_its_ratio_under_a_schedule():
    factors = torch.nn.ParameterDict({f"lora_{letter}": torch.zeros(1, 1) for letter in "AB"})
    optimizer = optim.optimizer("sgd", factors, lr=9.0, lora_plus=16)
    Scheduler(optim.constant(0.5)).apply(optimizer)
    sum(factors.values()).backward()
    optimizer.step()
    assert [factor.item() for factor in factors.values()] == [-0.5, -8]
    with pytest.raises(InputError, match="lora_B"):
        optim.optimizer("sgd", torch.nn.Linear(1, 1), lr=1.0, lora_plus=16)


@pytest.mark.parametrize("arguments", [(0.1, 1, 0, 9), (1, -1, 0, 9), (1, 0, -1, 9)])
def test_impossible_settings_are_refused(arguments):
    with pytest.raises(InputError):
        warmup_cosine(*arguments)


def test_a_scheduler_sets_an_optimizers_rate_and_resumes_from_state_version_1():
    scheduler = Scheduler(warmup_cosine(1.0, 0.0, 4, 8))
    scheduler.load_state_dict(json.loads('{"version": 1, "step": 2}'))
    scheduler.step()
    optimizer = torch.optim.SGD([{"params": [torch.ones(1)]}, {"params": [torch.ones(1)]}])
    scheduler.apply(optimizer)
    assert [group["lr"] for group in optimizer.param_groups] == [0.75, 0.75]
    assert scheduler.state_dict() == {"version": 1, "step": 3}


def test_schedules_need_no_torch():
    code = (
        "import afinar, sys; afinar.optim.warmup_cosine(1, 0, 1, 2); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
