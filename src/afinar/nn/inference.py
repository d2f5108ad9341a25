"""Loading a network that only runs, once it is clear that it fits in memory."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from afinar.checkpoint import Checkpoint
from afinar.checkpoint.layers import is_conv1d, is_linear
from afinar.codecs.stacks import unstacked
from afinar.memory import MemoryLimit
from afinar.nn import decoder
from afinar.nn.building import build_network
from afinar.nn.experts import expert_layers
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
    beside: int = 0
    """The bytes of whatever else is held meanwhile."""

    @cached_property
    def _skeleton(self) -> Any:
        return skeleton_of(self.model)

    @property
    def config(self) -> Any:
        return self._skeleton.config.get_text_config()

    @cached_property
    def _limit(self) -> MemoryLimit:
        """Read once, before loading: under ulimit it is what is left."""
        return device_memory(self.compute.device)

    def check(self, cached_tokens: int = 0) -> None:
        remedy = "Quantize it, and run it in float32 or int16."
        if self.compute.device.type != "cpu":
            remedy = "Use --dtype auto, or quantize it to nf4."
        if cached_tokens:
            remedy += " A lower --batch-size or --max-tokens needs less too."
        needed = self._fixed_bytes + cached_tokens * self._token_bytes
        self._limit.require(needed, f"Running {self.model.name}", remedy)

    def rows(self, asked: int | None, count: int, length: int) -> int:
        """How many of `count` sequences to write at once. By default, what fits easily."""
        fitting = (self._limit.nbytes - self._fixed_bytes) // max(1, 2 * length * self._token_bytes)
        rows = max(1, min(count, asked or min(_USUAL_ROWS, fitting)))
        self.check(rows * length)
        return rows

    @property
    def _fixed_bytes(self) -> int:
        return self.weight_bytes + self.beside + _RUNTIME_BYTES

    def load(self) -> Network:
        self.model.prepare()
        return build_network(self.model, self.compute.for_inference())

    @cached_property
    def weight_bytes(self) -> int:
        model, compute, total = self.model, self.compute.for_inference(), 0.0
        is_ours = decoder.fits(model, self._skeleton)  # whose embedding and head are compact too
        layers = expert_layers(model, self._skeleton).values()
        experts = {name: s for layer in layers for s in layer.values() for name in s.names}
        for name, tensor in unstacked(model):
            stack = experts.get(name)
            across = stack.transposed if stack else is_conv1d(name, model.config)
            is_swapped = bool(stack) or is_linear(name, tensor)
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
        return cached_token_bytes(self.config, self.compute)


def cached_token_bytes(config: Any, compute: Compute) -> int:
    """Of a token's keys and values. A model with no heads has a state of fixed size."""
    if not isinstance(heads := getattr(config, "num_attention_heads", None), int):
        return 0
    settings = config.to_dict()  # where layers differ, there is no one value to ask for
    size = settings.get("head_dim") or config.hidden_size // heads
    shared = settings.get("num_key_value_heads")
    width = (shared if isinstance(shared, int) else heads) * size
    return int(2 * config.num_hidden_layers * width * compute.activations.itemsize)
