"""One model in several GGUF types, written in one run and named as on the hub."""

import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from afinar.checkpoint import Checkpoint, Tensor
from afinar.errors import InputError
from afinar.formats.reports import SaveReport
from afinar.printing import Printable
from afinar.quantization.stats import QuantizeReport


@dataclass(frozen=True)
class SetMember(QuantizeReport):
    type: str = ""
    kl_divergence: float | None = None
    """From the original, as a mean over the held-out tokens. There is none without calibration."""


@dataclass(frozen=True)
class QuantizeSetReport(Printable):
    """What `save` reports of a model that is quantized to several types."""

    output: str
    dry_run: bool
    size_bytes: int
    seconds: float
    files: list[SetMember]
    held_out_tokens: int
    warnings: list[str]


@dataclass(frozen=True)
class HeldOut:
    tokens: int
    divergences: Callable[[Sequence[Path]], list[float]]
    """Of each file from the original."""


@dataclass(frozen=True)
class FileSet(Mapping[str, Tensor]):
    """Takes the place of a checkpoint's tensors, so that nothing but saving can use it."""

    source: Checkpoint
    members: Mapping[str, Checkpoint]
    """By type."""
    held_out: HeldOut | None

    def __getitem__(self, name: str) -> Tensor:
        raise self._not_one_model()

    def __iter__(self) -> Iterator[str]:
        raise self._not_one_model()

    def __len__(self) -> int:
        raise self._not_one_model()

    def _not_one_model(self) -> InputError:
        return InputError(
            f"{self.source.name} as {', '.join(self.members)} is several models, which can only be "
            "saved. Quantize it to one type, or name one of the saved files."
        )

    def save(
        self,
        output: Path,
        is_folder: bool,
        write: Callable[[Mapping[Path, Checkpoint]], list[SaveReport]],
    ) -> QuantizeSetReport:
        started = time.perf_counter()
        stem = output / _short_name(self.source) if is_folder else output.with_suffix("")
        saved = write({Path(f"{stem}-{k.upper()}.gguf"): m for k, m in self.members.items()})
        judge = None if saved[0].dry_run else self.held_out
        found = judge.divergences([Path(each.output) for each in saved]) if judge else []
        return QuantizeSetReport(
            output=str(output),
            dry_run=saved[0].dry_run,
            size_bytes=sum(each.size_bytes for each in saved),
            seconds=time.perf_counter() - started,
            files=[
                SetMember(**vars(each), type=kind, kl_divergence=found[index] if found else None)
                for index, (kind, each) in enumerate(zip(self.members, saved, strict=True))
            ],
            held_out_tokens=judge.tokens if judge else 0,
            warnings=list(dict.fromkeys(text for each in saved for text in each.warnings)),
        )


def _short_name(model: Checkpoint) -> str:
    """The last part of its path or hub id, without a revision, a suffix or the name of a type."""
    name = model.name.rpartition("+")[2]
    last = Path(name).resolve().name if Path(name).name in ("", "..") else Path(name).name
    bare = re.sub(r"(?i)@.*|([-._](b?f16|f32|i?q\d\w*))?(-\d+-of-\d+)?\.gguf$", "", last)
    return re.sub(r"[^\w.]+", "-", bare).strip("-.") or "model"
