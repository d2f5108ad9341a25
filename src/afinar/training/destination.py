"""A run's output, and the folder beside it that holds the run's checkpoint and log."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from afinar.checkpoint import Json
from afinar.checkpoint.side_files import METRICS
from afinar.errors import InputError
from afinar.storage import atomic
from afinar.storage.disk_space import check_disk_space
from afinar.storage.run_dir import run_dir
from afinar.training import checkpoints, metrics, trackers
from afinar.training.history import History

_FLOATS = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Destination:
    """`TrainOptions` describes each field."""

    output: Path
    force: bool
    sync: bool
    resume: bool
    checkpoint_every: int | None
    tensorboard: bool
    report_to: str | None

    @property
    def folder(self) -> Path:
        return run_dir(self.output)

    @property
    def checkpoint(self) -> Path:
        return self.folder / checkpoints.FILE_NAME

    @property
    def gathered(self) -> Path:
        """Sharded weights reach the output by way of this file."""
        return self.folder / "weights.safetensors"

    @contextmanager
    def logging(self, settings: Json) -> Iterator[Callable[[History], None]]:
        """A callback for `fit`, which writes the metrics wherever they are wanted."""
        wanted = []
        if self.report_to:
            wanted.append(trackers.tracking(self.report_to, self.output.resolve().name, settings))
        if self.tensorboard:
            wanted.append(trackers.tensorboard(run_dir(self.output, "tensorboard")))
        with ExitStack() as stack:
            logs = [stack.enter_context(tracker) for tracker in wanted]
            yield stack.enter_context(metrics.logging_to(self.folder / METRICS, logs))

    def check(self, inputs: Iterable[Path]) -> None:
        atomic.check_destination(self.output, inputs, is_folder=True, force=self.force)
        folder = self.folder
        if folder.is_file():
            raise InputError(
                f"The run needs the folder {folder}, which is a file. Choose another -o."
            )
        if self.checkpoint.exists() and not (self.resume or self.force):
            raise InputError(
                f"{folder} holds an unfinished run. Go on with --resume, or start again with "
                "--force."
            )

    def check_space(self, needed: int) -> None:
        reusable = sum(file.stat().st_size for file in self.folder.glob("*.safetensors"))
        check_disk_space(self.output, needed - reusable, " with its checkpoints")

    def resumed_dtype(self) -> str | None:
        """The float type of the run to be resumed. `auto` keeps it, though it may now be able to
        take integers for that model."""
        if not (self.resume and self.checkpoint.exists()):
            return None
        dtype = checkpoints.stored_state(self.checkpoint)["settings"].get("dtype")
        return dtype if dtype in _FLOATS else None

    def clear(self) -> None:
        """Remove a run's own files, and the folder if nothing else is in it."""
        checkpoints.discard(self.folder)
        with atomic.claim(self.gathered):
            for path in (self.folder / METRICS, self.gathered):
                path.unlink(missing_ok=True)
        with suppress(OSError):
            self.folder.rmdir()
