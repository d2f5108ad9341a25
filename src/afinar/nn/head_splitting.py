"""Taking the head off a transformers module, whatever its family does after it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from afinar.autograd.loss import capped
from afinar.nn.head import FrozenHead, Head, Tail, TrainedHead
from afinar.nn.precision import Compute

_SMALL, _HUGE = 2.0**-20, 2.0**40


class _Reached(Exception):
    """Carries the head's input out of the module."""


def split_head(module: Any, compute: Compute, run: Callable[[], Tensor]) -> Head | None:
    """None if the head is no linear layer, or what follows it is more than a scale and a soft cap.

    `run` gives the module's logits for any input.
    """
    layer = module.get_output_embeddings()
    if type(layer) is not torch.nn.Linear or not (tail := _find_tail(layer, run)):
        return None
    if any(parameter.requires_grad for parameter in layer.parameters()):
        return TrainedHead(layer, tail, compute)
    head = FrozenHead.of(layer.weight.detach(), layer.bias, tail, compute)
    # It is never called again, but a model may still ask for its weight's dtype.
    layer.weight = torch.nn.Parameter(layer.weight.new_empty(0, layer.in_features), False)
    return head


def head_input(module: Any, run: Callable[[], object]) -> Tensor:
    """What the module gives its head while `run` calls it. The head is not run."""

    def stop(_: Any, inputs: tuple[Tensor]) -> None:
        raise _Reached(inputs[0])

    try:
        with module.get_output_embeddings().register_forward_pre_hook(stop):
            run()
    except _Reached as reached:
        states: Tensor = reached.args[0]
        return states
    raise AssertionError("the module did not call its head")


def _find_tail(layer: torch.nn.Linear, run: Callable[[], Tensor]) -> Tail | None:
    """Configs name these settings in many ways, so the model is shown known logits instead."""
    ramp = torch.linspace(-100, 100, layer.out_features)
    ramp[:2] = torch.tensor([_SMALL, _HUGE])
    calls = []

    def answer(_: Any, inputs: Any, output: Tensor) -> Tensor:
        calls.append(output)
        return ramp.repeat(*output.shape[:-1], 1)

    with layer.register_forward_hook(answer):
        logits = run()
    if len(calls) != 1 or logits.shape != calls[0].shape:
        return None
    found = logits.flatten(0, -2)[0].float()
    scale, largest = float(found[0]) / _SMALL, float(found[1])
    scale = 1.0 if abs(scale - 1) < 1e-6 else scale
    tail = Tail(scale, largest if largest < scale * _HUGE / 2 else None)
    expected = capped(ramp * scale, tail.softcap)
    return tail if scale > 0 and torch.allclose(found, expected, 1e-5, 1e-5) else None
