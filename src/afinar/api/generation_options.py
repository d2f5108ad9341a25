"""The options of the commands that write answers."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from afinar.adapters.classifiers import is_classifier
from afinar.api.options import SEVERAL, options
from afinar.checkpoint import Checkpoint
from afinar.errors import InputError, OptionError

if TYPE_CHECKING:
    from afinar.generation.jobs import Decoding
    from afinar.nn.inference import InferencePlan

Stops = Annotated[Sequence[Annotated[str, Field(min_length=1)]], SEVERAL]

_OF_DRAWING = ("top_p", "top_k", "min_p", "seed")


@options
class DecodingOptions:
    _: KW_ONLY
    system: str | None = None
    """A system message to put first."""
    max_tokens: PositiveInt = 256
    """Stop an answer after this many tokens."""
    stop: Stops = ()
    """End an answer before any of these strings."""
    temperature: NonNegativeFloat = 0.0
    """Above 0, draw each token at random; the higher, the more freely."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Draw only from the likeliest tokens that together have this probability."""
    top_k: PositiveInt | None = None
    """Draw only from this many of the likeliest tokens."""
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    """Draw only from tokens that have at least this share of the likeliest's probability."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    """Seeds the draws. The default is 0."""

    def __post_init__(self) -> None:
        given = [name for name in _OF_DRAWING if getattr(self, name) is not None]
        if given and not self.temperature:
            raise OptionError(dict.fromkeys(given, "has no effect at a temperature of 0."))
        if 0 < self.temperature < 1e-6:  # logits over it could overflow
            raise OptionError({"temperature": "is too small. Give 0 for the likeliest tokens."})

    def decoding(self) -> "Decoding":
        from afinar.generation.jobs import Decoding
        from afinar.generation.sampling import Sampling

        top_p, min_p = self.top_p or 1.0, self.min_p or 0.0
        sampling = Sampling(self.temperature, top_p, self.seed or 0, self.top_k, min_p)
        return Decoding(self.max_tokens, sampling, tuple(self.stop))


@options
class RunningOptions:
    _: KW_ONLY
    device: str = "auto"
    """cpu, cuda, cuda:N or mps; auto is a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int16"] = "float32"
    """The arithmetic of the matrix multiplications; auto is the fastest on the device."""

    def plan(self, model: Checkpoint) -> "InferencePlan":
        from afinar.nn.inference import InferencePlan
        from afinar.nn.precision import choose_compute

        if is_classifier(model):
            raise InputError(
                f"{model.name} is a classifier, and writes no text. See `afinar predict`."
            )
        return InferencePlan(model, choose_compute(self.device, self.dtype))
