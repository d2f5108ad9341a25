"""A micro-batch reads nothing from its device, so on a GPU the host never waits for one.

The meta device holds no values, and so refuses every read.
"""

import numpy as np
import pytest
import torch
import transformers

import afinar
from afinar.data.examples import Example
from afinar.data.packing import pack
from afinar.nn.building import build_network
from afinar.nn.loading import skeleton_of
from afinar.nn.lora import linear_shapes, new_lora
from afinar.nn.precision import Compute
from tests.support import tiny
from tests.support.networks import losses

META = Compute(torch.device("meta"), "float32")
WINDOW = {"head_dim": 8, "sliding_window": 8}
ROWS = [Example(np.arange(n, 2 * n, dtype=np.int32), np.arange(n) > 4) for n in (9, 12, 30)]


def differentiate(network, packed, recompute):
    network.recompute = recompute
    losses(network.train(), packed).sum().backward()
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    assert {parameter.grad.device.type for parameter in trained} == {"meta"}


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{}, {"model_type": "gpt2"}, {"model_type": "gemma2", **WINDOW}],
    ids=["llama", "gpt2", "gemma2"],
)
def test_a_language_model(tmp_path, settings, recompute):
    model = afinar.load(tiny.save(tiny.model(**settings), tmp_path))
    skeleton = skeleton_of(model)
    lora = new_lora(linear_shapes(skeleton), 4, 1.5, 0)
    differentiate(build_network(model, META, lora), pack(ROWS), recompute)
    everything = [name for name, _ in skeleton.named_parameters()]
    differentiate(build_network(model, META, {}, everything), pack(ROWS), recompute)


@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_a_classifier(tmp_path, model_type):
    config = transformers.AutoConfig.for_model(model_type, **tiny.SIZES)
    built = transformers.AutoModelForSequenceClassification.from_config(config)
    model = afinar.load(tiny.save(built, tmp_path))
    lora = new_lora(linear_shapes(skeleton_of(model)), 4, 1.5, 0)
    rows = [Example(row.tokens, np.arange(len(row.tokens)) < 0, label=1) for row in ROWS]
    differentiate(build_network(model, META, lora), pack(rows), recompute=False)
