"""Planning a pruning takes steps in proportion to the number of tensors."""

import itertools
import sys

import numpy as np
import pytest

import afinar
from afinar.pruning.depth import layers_are_alike

SHAPES = {"mlp.up_proj.weight": (8, 4), "mlp.down_proj.weight": (4, 8), "norm.weight": (4,)}
SHAPES |= {f"attention.{index}.weight": (4, 4) for index in range(20)}


class Name(str):
    """Searching a list for one makes calls, which can be counted."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return str.__eq__(self, other)


def calls(work, layers):
    arrays = {part: np.ones(shape, np.float32) for part, shape in SHAPES.items()}
    model = afinar.load({Name(f"h.{i}.{p}"): arrays[p] for i in range(layers) for p in SHAPES})
    counter = itertools.count()
    sys.setprofile(lambda *_: next(counter))
    try:
        work(model)
    finally:
        sys.setprofile(None)
    return next(counter)


@pytest.mark.parametrize(
    "work",
    [
        lambda model: afinar.prune(model, sparsity=0.5, include="norm", exclude="down"),
        lambda model: afinar.prune(model, sparsity=0.5, scope="global"),
        lambda model: afinar.prune(model, pattern="2:4"),
        lambda model: afinar.prune(model, drop_layers=[1]),
        lambda model: afinar.prune(model, mlp_width=4),
        layers_are_alike,
    ],
    ids=["sparsity", "global", "pattern", "drop_layers", "mlp_width", "depth"],
)
def test_eight_times_the_layers_take_about_eight_times_the_calls(work):
    calls(work, 4)  # for what only a first call does
    assert calls(work, 64) < 10 * calls(work, 8)
