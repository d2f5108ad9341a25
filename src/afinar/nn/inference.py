"""Loading a network that only runs, once it is clear that it fits in memory."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from afinar.checkpoint import Checkpoint
from afinar.checkpoint.layers import is_conv1d, is_linear
from afinar.nn import decoder
from afinar.nn.building import build_network
from afinar.nn.inference_weights import stays_compact, stored_bytes
from afinar.nn.loading import skeleton_of
from afinar.nn.memory import device_memory
from afinar.nn.network import Network
from afinar.nn.precision import Compute
from afinar.nn.weights import packed_scheme

_RUNTIME_BYTES = 700_000_000
"""The libraries, and a micro-batch's activations."""
_SCALES = 1.1
"""A compact weight's scales are held wider than they are stored."""
_USUAL_ROWS = 32


@dataclass(frozen=True)
class InferencePlan:
    model: Checkpoint
    compute: Compute

    @cached_property
    def _skeleton(self) -> Any:
        return skeleton_of(self.model)

    @property
    def config(self) -> Any:
        return self._skeleton.config.get_text_config()

    def check(self, cached_tokens: int = 0, beside: int = 0) -> None:
        """`beside` is the bytes of whatever else is held."""
        remedies = ["Quantize it first, or use --dtype auto."]
        if cached_tokens:
            remedies.append("A lower --batch-size or --max-tokens needs less too.")
        needed = self.weight_bytes + _RUNTIME_BYTES + cached_tokens * self._token_bytes + beside
        limit = device_memory(self.compute.device)
        limit.require(needed, f"Running {self.model.name}", " ".join(remedies))

    def rows(self, asked: int | None, count: int, length: int) -> int:
        """How many of `count` sequences to write at once. By default, what fits easily."""
        spare = (
            device_memory(self.compute.device).nbytes - self.weight_bytes - _RUNTIME_BYTES
        ) // 2
        fitting = spare // max(1, length * self._token_bytes)
        rows = max(1, min(count, asked or min(_USUAL_ROWS, fitting)))
        self.check(rows * length)
        return rows

    def load(self) -> Network:
        self.model.prepare()
        return build_network(self.model, self.compute.for_inference())

    @cached_property
    def weight_bytes(self) -> int:
        model, compute, total = self.model, self.compute.for_inference(), 0.0
        is_ours = decoder.fits(model, self._skeleton)  # whose embedding and head are compact too
        for name, tensor in model.items():
            across, is_swapped = is_conv1d(name, model.config), is_linear(name, tensor)
            if (is_swapped or is_ours) and compute.compact and stays_compact(tensor, across):
                total += stored_bytes(tensor) * (_SCALES if tensor.encoding else 1)
            elif is_swapped and packed_scheme(tensor, across):
                total += tensor.nbytes
            else:
                bits = compute.integer_bits if is_swapped else None
                total += tensor.size * (bits / 8 if bits else compute.activations.itemsize)
        return int(total)

    @property
    def _token_bytes(self) -> int:
        """Of a token's keys and values. A model with no heads has a state of fixed size."""
        config = self.config
        if not isinstance(heads := getattr(config, "num_attention_heads", None), int):
            return 0
        settings = config.to_dict()  # where layers differ, there is no one value to ask for
        size = settings.get("head_dim") or config.hidden_size // heads
        shared = settings.get("num_key_value_heads")
        width = (shared if isinstance(shared, int) else heads) * size
        return int(2 * config.num_hidden_layers * width * self.compute.activations.itemsize)
