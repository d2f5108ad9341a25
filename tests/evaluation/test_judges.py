"""Each metric on answers as models write them."""

import json
import math

import numpy as np
import pytest
from scipy import stats

from afinar.evaluation import estimates
from afinar.evaluation.metrics import METRICS

CALL = json.dumps({"name": "weather", "arguments": {"city": "12", "days": 3}})
ARGUMENTS = '{"days": 3, "city": "12"}'
CASES = [
    ("match", " The  Café. ", "the cafe\u0301", True),
    ("match", "<think>Lyon?</think>Paris", "Paris", True),
    ("match", "<think>Paris", "Paris", False),
    ("match", "35", "3.5", False),
    ("match", "5", "-5", False),
    ("match", "C", "C++", False),
    ("match", "!", "?", False),
    ("contains", "It is in New York, I think.", "new york", True),
    ("contains", "17 apples", "7", False),
    ("contains", "It costs $7.", "7", True),
    ("contains", "答案是北京。", "北京", True),
    ("contains", "yes", "?", False),
    ("number", "3 + 4 is 7, so $1,200.00.", "First 5, then\n#### 1200", True),
    ("number", "It fell to \u22123", "-3", True),
    ("number", "10-3", "3", True),
    ("number", "1,2,3", "3", True),
    ("number", "About .5", "0.50", True),
    ("number", "7, or rather 8", "7", False),
    ("number", "None", "0", False),
    ("json", '```json\n{"b": [1.0], "a": null}\n```', '{"a": null, "b": [1]}', True),
    ("json", '{"a": true}', '{"a": 1}', False),
    ("json", '{"a": 1} and more', '{"a": 1}', False),
    ("json", "NaN", "1", False),
    ("tool_call", f"Let me see.<tool_call>\n{CALL}\n</tool_call>", CALL, True),
    ("tool_call", f'{{"name": "weather", "parameters": {ARGUMENTS}}}', CALL, True),
    ("tool_call", f"[TOOL_CALLS][{CALL}]", CALL, True),
    ("tool_call", f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}", CALL, True),
    (
        "tool_call",
        f" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}",
        CALL,
        True,
    ),
    ("tool_call", '<|tool_call>call:weather{city:<|"|>12<|"|>,days:3}<tool_call|>', CALL, True),
    ("tool_call", "[weather(city='12', days=3)]", CALL, True),
    (
        "tool_call",
        "<function=weather>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n3\n</parameter>"
        "\n</function>",
        CALL,
        True,
    ),
    ("tool_call", CALL.replace('"12"', "12"), CALL, False),
    ("tool_call", CALL + CALL, CALL, False),
    ("tool_call", "It is sunny.", CALL, False),
    ("tool_call", "Hello there.", "Hello.", True),
    ("tool_call", CALL, "Hello.", False),
]


@pytest.mark.parametrize(("metric", "completion", "expected", "right"), CASES)
def test_an_answer_is_judged(metric, completion, expected, right):
    assert (
        METRICS[metric].judge(prompt="", completion=completion, expected=expected, row={}) is right
    )


@pytest.mark.parametrize("right", [0, 7, 20])
def test_a_shares_interval_is_wilsons(right):
    share = estimates.off_the_edge(estimates.mean(np.arange(20) < right), 20)
    expected = stats.binomtest(right, 20).proportion_ci(method="wilson")
    assert estimates.interval(share, 20, True) == pytest.approx(expected, abs=1e-6)
    assert share.error > 0.05


def test_the_paired_test_equals_scipys():
    assert estimates.paired_p_value([1] * 40 + [0] * 9 + [-1] * 22) == pytest.approx(
        stats.binomtest(22, 62).pvalue
    )
    assert estimates.paired_p_value([0, 0]) == 1
    for count, tolerance in [(9, 1e-9), (200, 0.01)]:
        values = np.random.default_rng(0).standard_normal(count) + 1 / math.sqrt(count)
        expected = stats.permutation_test([values], np.sum, permutation_type="samples", rng=0)
        assert estimates.paired_p_value(values) == pytest.approx(expected.pvalue, abs=tolerance * 3)
