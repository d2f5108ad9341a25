"""A family's table worked out for one model: each tensor's names and shapes, on both sides."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from afinar import limits
from afinar.architectures.family import (
    LAYER,
    Family,
    OneOf,
    Part,
    Storage,
    Weight,
    holds,
    size_of,
)
from afinar.architectures.layouts import INTERLEAVED, TRANSPOSED, Layout, Shape
from afinar.checkpoint import Json, Tensor, views

_EXPERT = "{expert}"


@dataclass(frozen=True)
class Slot:
    """A row of the table, in one layer."""

    weight: Weight
    settings: Json
    """The layer's."""

    @property
    def is_stack(self) -> bool:
        return _EXPERT in self.weight.name

    @property
    def is_used(self) -> bool:
        return holds(self.weight.when, self.settings)

    @cached_property
    def label(self) -> str:
        return self.weight.name.format(layer=self.settings[LAYER], expert="*")

    @cached_property
    def names(self) -> list[str]:
        """One, or one for each expert."""
        count = self.settings["num_experts"] if self.is_stack else 1
        return [self.label.replace("*", str(expert)) for expert in range(count)]

    @cached_property
    def shape(self) -> Shape:
        """Of each of `names`."""
        return tuple(size_of(axis, self.settings) for axis in self.weight.axes)

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        gguf = self.weight.gguf
        return (Part(gguf, 1),) if isinstance(gguf, str) else gguf

    @cached_property
    def gguf_shapes(self) -> dict[str, Shape]:
        """By GGUF name."""
        shape = (self.settings["num_experts"], *self.shape) if self.is_stack else self.shape
        shape = self._shaped(shape, self.weight.layouts)
        shapes = [shape]
        if len(self.parts) > 1:
            turns = shape[-2] // sum(self._counts)
            shapes = [(*shape[:-2], turns * count, shape[-1]) for count in self._counts]
        return {
            part.gguf_name.format(layer=self.settings[LAYER]): self._shaped(shape, part.layouts)
            for part, shape in zip(self.parts, shapes, strict=True)
        }

    @property
    def storage(self) -> Storage:
        is_vector = all(len(shape) < 2 for shape in self.gguf_shapes.values())
        return Storage.FLOAT32 if is_vector else self.weight.storage

    def to_gguf(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        """From the tensors of `names`."""
        tensor = views.stacked(tensors, f"Tensor {self.label}") if self.is_stack else tensors[0]
        pieces = self.split(self._applied(tensor, self.weight.layouts))
        return {
            name: self._applied(piece, part.layouts)
            for name, part, piece in zip(self.gguf_shapes, self.parts, pieces, strict=True)
        }

    def from_gguf(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        """From the tensors of `gguf_shapes`."""
        pieces = [
            self._undone(t, part.layouts) for t, part in zip(tensors, self.parts, strict=True)
        ]
        tensor = pieces[0]
        if len(pieces) > 1:
            tensor = views.join_rows(pieces, self._counts, " or ".join(t.label for t in tensors))
        tensor = self._undone(tensor, self.weight.layouts)
        matrices = views.unstacked(tensor) if self.is_stack else [tensor]
        return dict(zip(self.names, matrices, strict=True))

    def split(self, tensor: Tensor) -> list[Tensor]:
        return views.split_rows(tensor, self._counts) if len(self.parts) > 1 else [tensor]

    @property
    def _counts(self) -> list[int]:
        return [size_of(part.rows, self.settings) for part in self.parts]

    def _shaped(self, shape: Shape, layouts: Sequence[Layout]) -> Shape:
        for layout in layouts:
            shape = layout.shape(shape, self.settings)
        return shape

    def _applied(self, tensor: Tensor, layouts: Sequence[Layout]) -> Tensor:
        for layout in layouts:
            tensor = layout.apply(tensor, self.settings)
        return tensor

    def _undone(self, tensor: Tensor, layouts: Sequence[Layout]) -> Tensor:
        for layout in reversed(layouts):
            tensor = layout.undo(tensor, self.settings)
        return tensor


def slots(
    settings: Json, family: Family, fit: Callable[[Slot], int] = lambda slot: 0
) -> list[Slot]:
    """In the order of a file: the layers' tensors come last.

    Of several arrangements it takes the one whose slots `fit` best.
    """
    depth = settings["num_hidden_layers"]
    limits.TENSORS.check(depth * (settings.get("num_experts") or 0), "The model")
    inner = [row for row in family.weights if "{layer}" in weights_in([row])[0].name]
    outer = [row for row in family.weights if row not in inner]
    found = list(_slots(outer, settings | {LAYER: None}, fit))
    for layer in range(depth):
        own = settings | {LAYER: layer}
        found += _slots(inner, own | family.of_layer(own), fit)
    return found


def _slots(
    rows: Iterable[Weight | OneOf], settings: Json, fit: Callable[[Slot], int]
) -> Iterator[Slot]:
    for row in rows:
        if isinstance(row, OneOf):
            choices = [list(_slots(choice, settings, fit)) for choice in row.choices]
            yield from max(choices, key=lambda choice: sum(map(fit, choice)))
        elif row.spare or holds(row.when, settings):
            yield Slot(row, settings)
            if holds(row.bias, settings):
                yield Slot(bias_of(row), settings)


def bias_of(weight: Weight) -> Weight:
    assert isinstance(weight.gguf, str), "a weight that splits has its bias in a row of its own"
    return replace(
        weight,
        name=weight.name.removesuffix("weight") + "bias",
        gguf=weight.gguf.removesuffix("weight") + "bias",
        axes=weight.axes[-1:] if TRANSPOSED in weight.layouts else weight.axes[:1],
        layouts=tuple(layout for layout in weight.layouts if layout is INTERLEAVED),
        bias=False,
    )


def weights_in(rows: Iterable[Weight | OneOf]) -> list[Weight]:
    """Those of every arrangement."""
    nested = (row.choices if isinstance(row, OneOf) else ((row,),) for row in rows)
    return [weight for choices in nested for choice in choices for weight in choice]
