"""A model's files, laid out and checked against their destinations, then written."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from afinar import progress
from afinar.checkpoint import Checkpoint
from afinar.checkpoint.own_code import missing_code
from afinar.formats import keras
from afinar.formats.gguf import model as gguf
from afinar.formats.huggingface import folder, ties
from afinar.formats.table import FOLDER, FORMATS
from afinar.storage import atomic
from afinar.storage.disk import FilePlan, reserve, write_files, write_in_step
from afinar.wording import counted


@dataclass(frozen=True)
class Output:
    destinations: Mapping[Path, FilePlan | Mapping[str, FilePlan]]
    """A file's plan, or those of a folder's files. The first is the output that was asked for,
    or its first part; any other is a file beside it."""
    warnings: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return sum(
            plan.size if isinstance(plan, FilePlan) else sum(file.size for file in plan.values())
            for plan in self.destinations.values()
        )

    def write(
        self, prepare: Callable[[], None], *, sync: bool, force: bool, in_step: bool = False
    ) -> None:
        """Disk space is reserved before `prepare`, which is slow and may need some of its own."""
        paths = list(self.destinations)
        with atomic.staged_together(paths, sync=sync, force=force) as stagings:
            files: dict[Path, FilePlan] = {}
            for staging, plan in zip(stagings, self.destinations.values(), strict=True):
                if isinstance(plan, FilePlan):
                    files[staging] = plan
                else:
                    files |= {staging / name: file for name, file in plan.items()}
            for path, file in files.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                reserve(path, file.size)
            prepare()
            what = counted(len(paths), "file") if in_step else paths[0].name
            with progress.task(f"Writing {what}", self.size, "bytes") as task:
                (write_in_step if in_step else write_files)(files.items(), task)


def plan_output(
    model: Checkpoint, path: Path, kind: str, *, shard_bytes: int | None, force: bool
) -> Output:
    """Refuse whatever headers and the destination can tell. Nothing is computed or written."""
    atomic.check_destination(path, model.sources, is_folder=kind == FOLDER, force=force)
    warnings = _keras_warnings(model, kind)
    if kind == FOLDER:
        warnings += tuple(
            f"The model's config names {name}, which it lacks. Copy that file into the output."
            for name in missing_code(model.files)
        )
        files = folder.plan(ties.as_configured(model), shard_bytes or folder.DEFAULT_SHARD_BYTES)
        return Output({path: files}, warnings)
    planner = FORMATS[kind].plan
    assert planner, "output_format chooses only formats that can be written"
    if kind == "gguf" and shard_bytes:
        planner = partial(gguf.plan_parts, limit=shard_bytes)
    plans = planner(model, path)
    for other in plans.keys() - {path}:
        atomic.check_sidecar(other, path, model.sources, force=force)
    warnings += tuple(dict.fromkeys(text for plan in plans.values() for text in plan.warnings))
    return Output(plans, warnings)


def _keras_warnings(model: Checkpoint, kind: str) -> tuple[str, ...]:
    container = model.container
    if container is None or container.framework != keras.FRAMEWORK:
        return ()
    if kind == FOLDER or FORMATS[kind].framework != keras.FRAMEWORK:
        return (
            "The tensors were copied with Keras's names and layout, and not laid out for another "
            "framework: a Dense kernel is [inputs, outputs], where PyTorch has the transpose.",
        )
    if keras.OPTIMIZER in container.holds and "operation" in model.provenance:
        return (f"The optimizer's state is still that of {container.path}. Compile it afresh.",)
    return ()
