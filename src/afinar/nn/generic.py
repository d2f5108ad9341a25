"""Any transformers causal language model, run by its own code a row at a time."""

import inspect
import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor

from afinar.autograd.loss import Scores, cross_entropy
from afinar.checkpoint import Checkpoint
from afinar.nn.loading import load_module
from afinar.nn.lora import Lora, Pair
from afinar.nn.pack import Pack
from afinar.nn.precision import Precision


class Generic:
    def __init__(self, model: Checkpoint, lora: Lora, precision: Precision) -> None:
        self.module = load_module(model, precision.activations)
        self.picks_logits = "logits_to_keep" in inspect.signature(self.module.forward).parameters
        for name, pair in lora.factors.items():
            hook = partial(_add_update, pair, lora.scale)
            self.module.get_submodule(name).register_forward_hook(hook)

    def __call__(self, pack: Pack) -> Scores:
        prefix, logits = pack.bounds[0], []
        for start, stop in itertools.pairwise(pack.bounds):
            tokens = torch.cat([pack.tokens[:prefix], pack.tokens[start:stop]])
            here = pack.predictors[(pack.predictors >= start) & (pack.predictors < stop)]
            logits.append(self._logits(tokens[None], here - start + prefix))
        return cross_entropy(torch.cat(logits), pack.targets)

    def _logits(self, tokens: Tensor, wanted: Tensor) -> Any:
        if self.picks_logits:
            return self.module(tokens, use_cache=False, logits_to_keep=wanted).logits[0]
        return self.module(tokens, use_cache=False).logits[0, wanted]


def _add_update(pair: Pair, scale: float, _: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    a, b = (factor.to(output.dtype) for factor in pair)
    return output + (inputs[0] @ a.T * scale) @ b.T
