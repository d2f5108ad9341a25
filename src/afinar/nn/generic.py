"""Any transformers causal language model or sequence classifier, run by its own code."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from afinar.adapters.classifiers import is_classifier
from afinar.autograd.lora import linear
from afinar.autograd.loss import Scores, chunks
from afinar.autograd.quantized import Nf4Weight
from afinar.checkpoint import Checkpoint
from afinar.checkpoint import Tensor as Stored
from afinar.errors import InputError
from afinar.kernels.devices import send
from afinar.kernels.frozen import Frozen
from afinar.nn.base import Network
from afinar.nn.loading import load_module, skeleton_of, stored_names
from afinar.nn.lora import Lora, Update, is_transposed, linear_shapes
from afinar.nn.masks import mask_without_waiting
from afinar.nn.pack import Pack
from afinar.nn.precision import Compute
from afinar.nn.weights import frozen, packed_scheme


def own_code(
    model: Checkpoint,
    compute: Compute,
    lora: Lora,
    whole: Collection[str] = (),
    *,
    hollow: bool = False,
) -> "Generic":
    """The parameters named in `whole` are trained too, and the module is then float32.

    With `hollow`, those among the `stored_names` are left on the meta device, for the caller to
    fill from the network's `unread`, and the module is not moved to the compute device.
    """
    compute, skeleton = compute.for_own_code(), skeleton_of(model)
    stored = stored_names(model, skeleton)
    packed = {
        name: frozen([model[stored[weight]]], compute, is_transposed(skeleton, name))
        for name in linear_shapes(skeleton)
        if (weight := f"{name}.weight") in stored and weight not in whole and not hollow
        if packed_scheme(model[stored[weight]], is_transposed(skeleton, name))
    }
    unread = [name for name, _ in skeleton.named_parameters() if hollow and name in stored]
    dtype = torch.float32 if whole else compute.activations
    module = load_module(model, dtype, hollow=[*unread, *(f"{name}.weight" for name in packed)])
    for name, held in packed.items():
        module.set_submodule(name, _FrozenLinear(held, module.get_submodule(name).bias, dtype))
    for name in whole:
        module.get_parameter(name).requires_grad_()
    module = module if hollow else module.to(compute.device)
    network = Generic(module, compute, lora, is_classifier(model)).eval()
    network.unread = {f"module.{name}": model[stored[name]] for name in unread}
    return network


class _FrozenLinear(torch.nn.Module):
    def __init__(self, weight: Frozen, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.frozen, self.bias, self.dtype = weight, bias, dtype

    @property
    def weight(self) -> Tensor:
        """Some models, such as Mamba, multiply by a layer's weight without calling the layer."""
        assert isinstance(self.frozen, Nf4Weight)
        return self.frozen.decode(self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        y = linear(x.reshape(-1, x.shape[-1]), self.frozen).view(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias


def _with_update(update: Update, layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    x, bias = inputs[0], 0 if layer.bias is None else layer.bias
    y: Tensor = output + update(x)
    if update.magnitude is None:
        return y
    gain = update.gain(lambda a: layer.forward(a.to(x.dtype)) - bias)
    scaled: Tensor = (y - bias) * gain.to(y.dtype) + bias
    return scaled


class Generic(Network):
    """Rows of about equal length run together, padded on the right."""

    def __init__(self, module: Any, compute: Compute, lora: Lora, classifies: bool) -> None:
        super().__init__(module.config.get_text_config(), compute, lora)
        self.module, self.classifies = module, classifies
        mask_without_waiting(module, causal=not classifies)
        for name, update in lora.items():
            module.get_submodule(name).register_forward_hook(partial(_with_update, update))
        self.unread: dict[str, Stored] = {}
        """The values of the parameters that are on the meta device."""
        self.padding = 0.1 if compute.device.type == "cpu" else 1.0
        """The most padding in one call, as a share of its tokens. With infinity a pack is one."""
        if self.classifies and self.config.pad_token_id is None:
            self.padding = -math.inf  # such a classifier takes only one row at a time

    def forward(self, pack: Pack) -> Scores:
        logits, targets = self._logits(pack), send(pack.targets, self.compute.device)
        losses = torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")
        return Scores(losses.sum(), losses.detach(), logits.argmax(1) == targets)

    def logits(self, pack: Pack) -> Iterator[Tensor]:
        logits = self._logits(pack)
        return (part.float() for part in chunks(logits, logits.shape[1]))

    def pass_bytes(self, tokens: int, recompute: bool) -> int:
        width, layers = self.config.hidden_size, self.config.num_hidden_layers
        inner = getattr(self.config, "intermediate_size", None) or 4 * width
        saved = 16 * width + 5 * (max(inner) if isinstance(inner, Sequence) else inner)
        values = 2 * saved + layers * (width if recompute else saved)
        logits = 0 if self.classifies else 4 * 4 * self.config.vocab_size  # four float32 copies
        return int(tokens * (values * self.compute.activations.itemsize + logits))

    def _logits(self, pack: Pack) -> Tensor:
        self._settle_recompute()
        prefix, rows, wanted = pack.bounds[0], [], []
        for start, stop in itertools.pairwise(pack.bounds):
            rows.append(torch.cat([pack.tokens[:prefix], pack.tokens[start:stop]]))
            here = pack.predictors[(pack.predictors >= start) & (pack.predictors < stop)]
            wanted.append(here - start + prefix)
        by_row: dict[int, Tensor] = {}
        run = self._classify if self.classifies else self._predict
        for group in _similar_lengths([len(row) for row in rows], self.padding):
            with self._autocast():
                logits = run([rows[i] for i in group], [wanted[i] for i in group])
            by_row.update(zip(group, logits.split([len(wanted[i]) for i in group]), strict=True))
        return torch.cat([by_row[i] for i in range(len(rows))])

    def _predict(self, rows: list[Tensor], wanted: list[Tensor]) -> Any:
        """Only wanted tokens reach the head. What the model does after that, such as a soft
        cap, is for each logit alone."""
        inputs = self._inputs(rows, 0)
        width = inputs["input_ids"].shape[1]
        places = torch.cat([i * width + each for i, each in enumerate(wanted)])
        places, picked = send(places, self.compute.device), []

        def pick(_: Any, features: tuple[Tensor]) -> Tensor:
            picked.append(True)
            return features[0].flatten(0, 1)[None, places]

        head = self.module.get_output_embeddings()
        with head.register_forward_pre_hook(pick) if head else nullcontext():
            logits = self.module(**inputs, use_cache=False).logits.flatten(0, 1)
        return logits if picked else logits[places]

    def _classify(self, rows: list[Tensor], _: list[Tensor]) -> Any:
        return self.module(**self._inputs(rows, self.config.pad_token_id or 0)).logits

    def _inputs(self, rows: list[Tensor], pad: int) -> dict[str, Tensor]:
        tokens = pad_sequence(rows, batch_first=True, padding_value=pad)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        device = self.compute.device
        return {"input_ids": send(tokens, device), "attention_mask": send(mask, device)}

    def _autocast(self) -> AbstractContextManager[Any]:
        """Float32 weights that are being trained are multiplied in the compute dtype."""
        if self.module.dtype == self.compute.activations:
            return nullcontext()
        return torch.autocast(self.compute.device.type, self.compute.activations)

    def _settle_recompute(self) -> None:
        if self.recompute == self.module.is_activation_checkpointing:
            return
        if not self.recompute:
            self.module.activation_checkpointing_disable()
        elif self.module.supports_gradient_checkpointing:
            self.module.activation_checkpointing_enable()
        else:
            raise InputError(
                f"{type(self.module).__name__} has no activation checkpointing, and its rows do "
                "not fit in memory without. Lower --max-length."
            )


def _similar_lengths(lengths: Sequence[int], padding: float) -> list[list[int]]:
    """Groups of indices, each of which needs no more than that share of padding."""
    groups: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        joined = [lengths[i] for i in (*groups[-1], index)] if groups else []
        if joined and joined[0] * len(joined) <= (1 + padding) * sum(joined):
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups
