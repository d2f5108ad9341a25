"""The one type that every reader returns, every operation maps and every writer takes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, overload

from afinar.checkpoint.dtypes import DType
from afinar.checkpoint.side_files import CONFIG, Json, SideFiles
from afinar.checkpoint.tensor import Tensor
from afinar.wording import counted

T = TypeVar("T")


@dataclass(frozen=True)
class Container:
    """A file that holds a program as well as weights, and that an output can be a copy of."""

    framework: str
    path: Path
    holds: tuple[str, ...]
    """What it has besides the weights, in words."""


class Licence(NamedTuple):
    """As a model card's metadata has it, under the keys `license` and `license_...`."""

    id: str
    name: str | None = None
    link: str | None = None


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
    ties: Mapping[str, str] = field(default_factory=dict)
    """Further names of tensors, each with the name that it shares. Indexing resolves them, but
    they are not listed, so an operation meets a tied tensor once and the tie survives it."""
    format: str = "memory"
    """What it was read from."""
    container: Container | None = None
    left_out: tuple[str, ...] = ()
    """What its files hold that was not read, such as an optimizer's state, in words."""
    preparations: tuple[Callable[[], object], ...] = ()
    """Slow work, such as calibration, that the first read would start and that keeps its result."""
    reports: tuple[Any, ...] = ()
    """What the operations that made it will tell of it. Each is a `formats.reports.Report`."""
    licences: tuple[Licence, ...] = ()
    """Those that the models which it is made from declare."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name if name in self.tensors else self.aliases.get(name, name)]

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    @overload
    def get(self, name: str, /) -> Tensor | None: ...
    @overload
    def get(self, name: str, /, default: Tensor | T) -> Tensor | T: ...
    def get(self, name: str, /, default: Any = None) -> Any:
        return self.tensors.get(name, default)

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __repr__(self) -> str:
        sizes = counted(len(self), "tensor"), counted(self.parameters, "parameter")
        return f"<Checkpoint {self.name}: {', '.join(sizes)}>"

    @cached_property
    def config(self) -> Json:
        """The parsed config.json; empty for a bare state dict."""
        return self.files.json(CONFIG)

    @cached_property
    def aliases(self) -> dict[str, str]:
        """The ties that still hold: a name that has gained a tensor of its own is tied no more."""
        return {
            alias: name for alias, name in self.ties.items() if name in self and alias not in self
        }

    @property
    def tuning(self) -> Any:
        """The scores and the configuration of a tuned merge. No other checkpoint has them."""
        for report in self.reports:
            if hasattr(report, "tuning"):
                return report.tuning
        raise AttributeError(f"{self.name} is not a tuned merge, so it has no `tuning`.")

    def prepare(self) -> None:
        """Call it before reading: here the work has every thread, and Ctrl-C reaches it."""
        for work in self.preparations:
            work()

    def listing(self, aliases: Iterable[str]) -> "Checkpoint":
        """The same model, with a tensor of its own under each of these tied names."""
        return replace(self, tensors={**self.tensors, **{name: self[name] for name in aliases}})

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
    preparations: Iterable[Callable[[], object]] = (),
) -> Checkpoint:
    """The result of an operation, which inherits all but its inputs' tensors, files and reports."""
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
        ties={alias: name for model in inputs for alias, name in model.aliases.items()},
        container=next((model.container for model in inputs if model.container), None),
        left_out=tuple(dict.fromkeys(part for model in inputs for part in model.left_out)),
        preparations=(*(work for model in inputs for work in model.preparations), *preparations),
        licences=tuple(dict.fromkeys(each for model in inputs for each in model.licences)),
    )
