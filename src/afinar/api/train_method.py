"""The options that say which weights are trained, and on what."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from afinar.adapters.config import is_adapter
from afinar.adapters.method import Method
from afinar.api.options import COMMA_SEPARATED, Model, options
from afinar.checkpoint import Checkpoint
from afinar.codecs.ggml import BLOCK_TYPES
from afinar.errors import OptionError, choose
from afinar.formats.loading import open_source
from afinar.quantization.planning import INTEGER_TYPES
from afinar.quantization.presets import PRESETS

_SHAPE_AN_ADAPTER = ("rank", "alpha", "targets", "rslora", "dora")


AWARE_TYPES = [*(name for name, row in PRESETS.items() if row.body in BLOCK_TYPES), *INTEGER_TYPES]


def _quantized_type(name: str) -> str:
    return choose({kind: kind for kind in AWARE_TYPES}, name.lower(), "type to train for")


@options
class MethodOptions:
    _: KW_ONLY
    rank: PositiveInt | None = None
    """The rank of the update to each linear layer. The default is 16."""
    alpha: PositiveFloat | None = None
    """The update is scaled by alpha / rank. The default is 32."""
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The share of the adapter's inputs that are dropped. The default is 0."""
    targets: Annotated[Sequence[str], COMMA_SEPARATED, Field(min_length=1)] | None = None
    """The linear layers to adapt, such as q_proj,v_proj or layers.1*.mlp.*. The default is all
    but a mixture's experts and routers, which all-linear adds."""
    rslora: bool = False
    """Scale the update by alpha / √rank, which suits high ranks."""
    dora: bool = False
    """Also train the length of each output's weights, apart from their direction."""
    quantize_base: Literal["nf4"] | None = None
    """Hold the frozen linear layers in four bits (QLoRA)."""
    quantize_aware: Annotated[str, AfterValidator(_quantized_type)] | None = None
    """Train the weights as they will be stored in this type: a GGUF preset such as q4_0, or int8
    to int2. `afinar quantize` to that type then stores exactly those."""
    adapter: Model | None = None
    """Go on training this adapter of the model, in place of a new one."""
    full: bool = False
    """Train every weight, and write a whole model."""
    device: str = "auto"
    """cpu, cuda, cuda:N or mps; auto is a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int16", "int8"] = "auto"
    """The arithmetic of the matrix multiplications; auto is the fastest on the device."""

    def __post_init__(self) -> None:
        if self.full:
            self._refuse(
                (*_SHAPE_AN_ADAPTER, "dropout", "quantize_base", "adapter"),
                "is for training an adapter, and not all the weights.",
            )
        if self.adapter is not None:
            self._refuse(_SHAPE_AN_ADAPTER, "is already settled by the adapter that is continued.")

    def _refuse(self, names: Sequence[str], reason: str) -> None:
        values = {name: getattr(self, name) for name in names}
        if given := [name for name, v in values.items() if v is not None and v is not False]:
            raise OptionError(dict.fromkeys(given, reason))

    def method(self) -> Method:
        defaults = Method()
        return Method(
            full=self.full,
            rank=self.rank or defaults.rank,
            alpha=self.alpha or defaults.alpha,
            dropout=self.dropout,
            targets=tuple(self.targets or ()),
            rslora=self.rslora,
            dora=self.dora,
            quantize_base=self.quantize_base,
            quantize_aware=self.quantize_aware,
            adapter=self._continued(),
            device=self.device,
            dtype=self.dtype,
        )

    def _continued(self) -> Checkpoint | None:
        if self.adapter is None:
            return None
        adapter = self.adapter if isinstance(self.adapter, Checkpoint) else None
        adapter = adapter or open_source(str(self.adapter))
        if not is_adapter(adapter):
            raise OptionError({"adapter": f"needs an adapter, and {adapter.name} is not one."})
        return adapter
