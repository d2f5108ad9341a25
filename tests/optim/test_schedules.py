import json
import subprocess
import sys

import pytest
import torch

from afinar import InputError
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
