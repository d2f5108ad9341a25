"""The one type that every reader returns, every operation maps and every writer takes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from afinar.checkpoint.dtypes import DType
from afinar.checkpoint.side_files import CONFIG, Json, SideFiles
from afinar.checkpoint.tensor import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint(Mapping[str, Tensor]):
    """Lazy tensors by name, with the files and history that belong to them."""

    tensors: Mapping[str, Tensor]
    files: SideFiles = field(default_factory=SideFiles)
    name: str = "the model"
    """What messages call it."""
    provenance: Json = field(default_factory=dict)
    """How it came to be: a source with its revision, or an operation with its inputs."""
    sources: frozenset[Path] = frozenset()
    """The files that it reads from, which no output may replace."""
    warnings: tuple[str, ...] = ()
    """What the user should know about how it was read or made."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.name}: {len(self)} tensors, {self.parameters:,} parameters>"

    @cached_property
    def config(self) -> Json:
        """The parsed config.json; empty for a bare state dict."""
        return self.files.json(CONFIG)

    @property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.values())

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.values())

    def astype(self, dtype: DType) -> "Checkpoint":
        """Every float tensor stored as `dtype`, with a config that says so."""
        tensors = {name: tensor.astype(dtype) for name, tensor in self.items()}
        return replace(self, tensors=tensors, files=declare_dtype(self.files, dtype))


def declare_dtype(files: SideFiles, dtype: DType) -> SideFiles:
    if CONFIG not in files:
        return files
    keys = [key for key in ("dtype", "torch_dtype") if key in files.json(CONFIG)] or ["dtype"]
    return files.updating(CONFIG, dict.fromkeys(keys, dtype.name))


def derive(
    operation: str,
    inputs: Iterable[Checkpoint],
    options: Json,
    *,
    tensors: Mapping[str, Tensor],
    files: SideFiles,
    name: str,
    warnings: Iterable[str] = (),
) -> Checkpoint:
    """The result of an operation, which inherits its inputs' history, sources and warnings."""
    inputs = list(inputs)
    inherited = [warning for model in inputs for warning in model.warnings]
    return Checkpoint(
        tensors,
        files,
        name,
        provenance={
            "operation": operation,
            "inputs": [model.provenance for model in inputs],
            "options": options,
        },
        sources=frozenset().union(*(model.sources for model in inputs)),
        warnings=tuple(dict.fromkeys([*inherited, *warnings])),
    )
