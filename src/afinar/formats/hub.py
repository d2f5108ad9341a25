"""Fetching from the Hugging Face Hub only the files that a model needs."""

import functools
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from afinar import progress
from afinar.checkpoint.side_files import CARRIED_FILES
from afinar.errors import AfinarError, InputError
from afinar.formats import folder, provenance

_REFERENCE = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\S+))?", re.ASCII)


def parse(reference: str) -> tuple[str, str | None] | None:
    """`owner/name@revision` as its two parts; None if it cannot be a hub id."""
    match = _REFERENCE.fullmatch(reference)
    return (match[1], match[2]) if match else None


@functools.cache  # so that all the steps of a run see one commit of a moving branch
def fetch(repository: str, revision: str | None) -> Path:
    """The model's folder in the hub's cache, named after the commit that `revision` stands for."""
    from huggingface_hub import hf_hub_download, snapshot_download

    def download(at: str | None, *patterns: str) -> Path:
        """Those of these files that the repository has."""
        return Path(snapshot_download(repository, revision=at, allow_patterns=list(patterns)))

    with _talking_to_hub(repository, revision):
        path = download(revision, *CARRIED_FILES, provenance.FILE_NAME)
        cached = [name for name in folder.ENTRY_POINTS if (path / name).is_file()]
        if not cached:
            progress.say(f"Downloading {repository}")
        for entry_point in cached or folder.ENTRY_POINTS:
            if entry_point.endswith(".onnx"):
                download(path.name, f"{entry_point}*")  # its external data is named after it
            elif not cached:
                download(path.name, entry_point)
            if not (path / entry_point).is_file():
                continue
            shards = sorted(set((folder.shard_map(path / entry_point) or {}).values()))
            if missing := [shard for shard in shards if not (path / shard).is_file()]:
                with progress.task(f"Downloading {repository}", len(missing), "files") as task:
                    for shard in missing:
                        hf_hub_download(repository, shard, revision=path.name)
                        task.advance()
            return path
    raise InputError(
        f"{repository} holds no model: it has none of {', '.join(folder.ENTRY_POINTS)}."
    )


@contextmanager
def _talking_to_hub(repository: str, revision: str | None) -> Iterator[None]:
    """Keep the hub client quiet, and turn its exceptions into ours."""
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with disable_progress_bars():
            yield
    except errors.GatedRepoError:
        raise InputError(
            f"{repository} is gated. Accept its terms on the hub, then run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{repository} has no revision '{revision}'.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{repository} is neither a path here nor a model on the Hugging Face Hub. "
            "Check the spelling; for a private model, run `hf auth login`."
        ) from None
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise AfinarError(
            f"{repository} is not a path here, is not cached, and the Hugging Face Hub did not "
            f"supply it: {cause}"
        ) from None
    finally:
        logger.setLevel(level)
