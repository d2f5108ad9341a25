"""Any transformers causal language model or sequence classifier, with our operations swapped in."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers.generation.utils import ALL_CACHE_NAMES

from afinar.errors import InputError
from afinar.kernels.devices import send
from afinar.nn import attention_interface
from afinar.nn.configs import has_dropout, has_fixed_rotation
from afinar.nn.experts import saved_for_a_token
from afinar.nn.head import NoHead
from afinar.nn.head_splitting import head_input, split_head
from afinar.nn.kv_cache import KvCache, attention_for
from afinar.nn.lora import Lora
from afinar.nn.network import Cache, Network
from afinar.nn.own_cache import OwnCache
from afinar.nn.pack import Pack, Span
from afinar.nn.precision import Compute
from afinar.nn.token_rows import TokenRows

_TRIAL = Pack.continuing([Span(0, 0, [0, 1])])
_CHECKPOINTING = (  # transformers renamed it, and warns of the older name
    "activation_checkpointing"
    if hasattr(PreTrainedModel, "activation_checkpointing_enable")
    else "gradient_checkpointing"
)


class TransformersNetwork(Network):
    """A pack runs as one long row where the model's attention can be ours. Elsewhere rows of about
    equal length run together, padded on the right."""

    def __init__(
        self, module: Any, compute: Compute, lora: Lora, *, classifies: bool, sharded: bool = False
    ) -> None:
        """A module that is to be `sharded` has no weights yet, and keeps its own head."""
        super().__init__(module.config.get_text_config(), compute, lora)
        self.module, self.classifies = module, classifies
        attention_interface.install(module, causal=not classifies)
        self.head = NoHead(module.config.num_labels if classifies else self.config.vocab_size)
        self.packs = False
        self.padding = math.inf if sharded else 0.1 if compute.device.type == "cpu" else 1.0
        """The most padding in one call, as a share of its tokens. With infinity a pack is one."""
        self.takes_rows_singly = classifies and self.config.pad_token_id is None
        self.eval()
        if not (classifies or sharded):
            self._try_our_parts()

    @torch.no_grad()
    def _try_our_parts(self) -> None:
        inputs = self._padded_inputs([_TRIAL.tokens])
        head = split_head(self.module, self.compute, lambda: self._call(inputs).logits)
        self.head = head or self.head
        if attention_interface.can_pack(self.module):
            # A layer may want more of attention than ours does, or compute with its mask.
            with suppress(NotImplementedError, AttributeError, TypeError):
                self._packed(_TRIAL, None)
                self.packs = True

    def train_tokens(self, rows: TokenRows) -> None:
        super().train_tokens(rows)

        def embedded(table: Any, inputs: tuple[Tensor], x: Tensor) -> Tensor:
            return rows.embedded(inputs[0], x, getattr(table, "embed_scale", 1))

        self.module.get_input_embeddings().register_forward_hook(embedded)
        self.module.get_output_embeddings().register_forward_hook(  # for a head that still runs
            lambda _, inputs, logits: rows.added_to(logits, inputs[0])
        )

    def forward(self, pack: Pack, cache: KvCache | OwnCache | None) -> Tensor:
        self._settle_recompute()
        if isinstance(cache, OwnCache):
            return torch.cat([cache.extend(span, self._step) for span in pack.spans])
        window = getattr(self.config, "sliding_window", None) or math.inf
        # In floats, dropout draws from torch as the model's own code does, which depends on layout.
        drops = self.training and has_dropout(self.config) and not self.compute.integer_bits
        if cache or (self.packs and pack.longest <= window and not drops):
            return self._packed(pack, cache)
        return self._padded(pack)

    def new_cache(self, rows: int, length: int) -> Cache:
        if self.packs:
            return KvCache(rows, length)
        rope = {} if has_fixed_rotation(self.config) else self.config.rope_parameters
        return OwnCache(rows, rope.get("original_max_position_embeddings"))

    def activation_bytes(self, tokens: int, recompute: bool, longest: int = 0) -> int:
        width, layers = self.config.hidden_size, self.config.num_hidden_layers
        inner = getattr(self.config, "intermediate_size", None) or 4 * width
        saved = 16 * width + 5 * (max(inner) if isinstance(inner, Sequence) else inner)
        saved += saved_for_a_token(self.config)
        values = 2 * saved + layers * (width if recompute else saved)
        logits = 4 * 4 * self.head.inputs if isinstance(self.head, NoHead) else 0  # four copies
        is_eager = self.config._attn_implementation == "eager"
        scores = self._score_bytes(tokens, recompute, longest, is_eager)
        return int(tokens * (values * self.compute.activations.itemsize + logits)) + scores

    def _packed(self, pack: Pack, cache: KvCache | None) -> Tensor:
        attend, pack = attention_for(pack, cache), pack.to(self.compute.device)
        tokens, positions = pack.tokens[None], pack.positions[None]
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        with attention_interface.attending_with(attend):
            run = partial(self._call, inputs | {"position_ids": positions})
            return self._hidden(run, pack.predictors)

    def _padded(self, pack: Pack) -> Tensor:
        """Each sequence runs whole, and a token that several share is taken from the last."""
        device, every = self.compute.device, torch.arange(len(pack.tokens))
        rows = [torch.cat([every[part] for part in each.seen]) for each in pack.sequences]
        owners = torch.empty_like(every)
        for index, row in enumerate(rows):
            owners[row] = index
        wanted = [
            (owners[pack.predictors] == index).nonzero().ravel() for index in range(len(rows))
        ]
        states, order = [], []
        padding = -math.inf if self.takes_rows_singly else self.padding
        for group in _similar_lengths([len(row) for row in rows], padding):
            inputs = self._padded_inputs([pack.tokens[rows[i]] for i in group])
            if pack.token_types is not None and self._takes("token_type_ids"):
                types = [pack.token_types[rows[i]] for i in group]
                inputs["token_type_ids"] = send(pad_sequence(types, True), device)
            run, width = partial(self._call, inputs), len(rows[group[0]])
            columns = (pack.positions[pack.predictors[wanted[i]]] for i in group)
            places = torch.cat([line * width + own for line, own in enumerate(columns)])
            states.append(
                run().logits if self.classifies else self._hidden(run, send(places, device))
            )
            order += [wanted[i] for i in group]
        return torch.cat(states)[send(torch.cat(order).argsort(), device)]

    def _padded_inputs(self, rows: list[Tensor]) -> dict[str, Any]:
        pad = (self.classifies and self.config.pad_token_id) or 0
        tokens = pad_sequence(rows, batch_first=True, padding_value=pad)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        device = self.compute.device
        return {"input_ids": send(tokens, device), "attention_mask": send(mask, device)}

    def _step(
        self, tokens: list[int], start: int, state: dict[str, Any]
    ) -> tuple[Tensor, dict[str, Any]]:
        """One row, with the module's own cache. That comes out of its body, before the head."""
        device, kept = self.compute.device, {}
        inputs: dict[str, Any] = {"input_ids": send(torch.tensor([tokens]), device), **state}
        if self._takes("position_ids"):
            inputs["position_ids"] = torch.arange(start, start + len(tokens), device=device)[None]

        def keep(_: Any, inputs: Any, output: Any) -> None:
            found = {name: getattr(output, name, None) for name in ALL_CACHE_NAMES}
            kept.update({name: cache for name, cache in found.items() if cache is not None})

        with ExitStack() as hooks:
            for part in self.module.children():
                hooks.enter_context(part.register_forward_hook(keep))
            hooks.enter_context(self.module.get_decoder().register_forward_hook(keep))
            run = partial(self._call, inputs | {"use_cache": True})
            return self._hidden(run, torch.tensor([len(tokens) - 1], device=device)), kept

    def _hidden(self, run: Callable[[], Any], places: Tensor) -> Tensor:
        """What `self.head` takes, at these places in the rows laid end to end."""
        if not isinstance(self.head, NoHead):
            states = head_input(self.module, run).flatten(0, -2).index_select(0, places)
            return states.to(self.compute.activations)
        picked = []

        def pick(_: Any, features: tuple[Tensor]) -> Tensor:
            """What a model does after its head is for each token alone."""
            picked.append(True)
            return features[0].flatten(0, 1).index_select(0, places)[None]

        head = self.module.get_output_embeddings()
        with head.register_forward_pre_hook(pick) if head else nullcontext():
            logits: Tensor = run().logits.flatten(0, 1)
        return logits if picked else logits.index_select(0, places)

    def _takes(self, argument: str) -> bool:
        return argument in inspect.signature(self.module.forward).parameters

    def _call(self, inputs: dict[str, Any]) -> Any:
        with self._autocast():
            return self.module(**(inputs if self.classifies else {"use_cache": False} | inputs))

    def _autocast(self) -> AbstractContextManager[Any]:
        """Float32 weights that are being trained are multiplied in the compute dtype."""
        if self.module.dtype == self.compute.activations:
            return nullcontext()
        return torch.autocast(self.compute.device.type, self.compute.activations)

    def _settle_recompute(self) -> None:
        if self.recompute == getattr(self.module, f"is_{_CHECKPOINTING}"):
            return
        if not self.recompute:
            getattr(self.module, f"{_CHECKPOINTING}_disable")()
        elif self.module.supports_gradient_checkpointing:
            getattr(self.module, f"{_CHECKPOINTING}_enable")()
        else:
            raise InputError(
                f"{type(self.module).__name__} has no activation checkpointing, and its rows do "
                "not fit in memory without. Lower --max-length."
            )


def _similar_lengths(lengths: Sequence[int], padding: float) -> list[list[int]]:
    """Groups of indices, longest first, each of which needs no more than that share of padding."""
    groups: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        joined = [lengths[i] for i in (*groups[-1], index)] if groups else []
        if joined and joined[0] * len(joined) <= (1 + padding) * sum(joined):
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups
