"""Fetching from the Hugging Face Hub only the files that a model needs."""

import functools
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from afinar import progress
from afinar.checkpoint.side_files import CARRIED_FILES, PROVENANCE
from afinar.errors import AfinarError, InputError, without_secrets
from afinar.storage.model_folders import ENTRY_POINTS, shard_map

_REFERENCE = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\S+))?", re.ASCII)
_PATIENCE_IF_CACHED = 0.3
"""A share of HF_HUB_ETAG_TIMEOUT, which is 10 s unless it is set."""


def parse(reference: str) -> tuple[str, str | None] | None:
    """`owner/name@revision` as its two parts; None if it cannot be a hub id."""
    match = _REFERENCE.fullmatch(reference)
    return (match[1], match[2]) if match else None


@functools.cache  # so that all the steps of a run see one commit of a moving branch
def fetch(repository: str, revision: str | None) -> Path:
    """The model's folder in the hub's cache, named after the commit that `revision` stands for."""
    from huggingface_hub import HfApi, constants, errors, hf_hub_download

    with talking_to_hub(repository, revision):
        cached = None
        with suppress(errors.LocalEntryNotFoundError, InputError):
            cached = _snapshot(repository, revision, offline=True)
        # The client's own first request would wait for a silent hub without end.
        patience = constants.HF_HUB_ETAG_TIMEOUT * (_PATIENCE_IF_CACHED if cached else 1)
        try:
            with progress.waiting(f"Asking the hub for {repository}"):
                commit = HfApi().model_info(repository, revision=revision, timeout=patience).sha
        except Exception as error:
            if not cached or isinstance(error, errors.RevisionNotFoundError):
                raise
            if not isinstance(error, errors.OfflineModeIsEnabled):
                progress.say(f"Using the cached {repository}@{cached.name[:8]}: {_cause(error)}")
            return cached
        if cached and cached.name == commit:  # another tool may have fetched fewer of its files
            return _snapshot(repository, commit)
        with progress.waiting(f"Downloading {repository}"):
            path = _snapshot(repository, commit)
            # A request by the branch's name leaves that name in the cache, for offline use.
            name = next(name for name in ENTRY_POINTS if (path / name).is_file())
            hf_hub_download(repository, name, revision=revision)
            return path


def _snapshot(repository: str, revision: str | None, *, offline: bool = False) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    def download(at: str | None, *patterns: str) -> Path:
        """Those of these files that the repository has."""
        return Path(
            snapshot_download(
                repository, revision=at, allow_patterns=list(patterns), local_files_only=offline
            )
        )

    path = download(revision, *CARRIED_FILES, PROVENANCE)
    cached = [name for name in ENTRY_POINTS if (path / name).is_file()]
    for entry_point in cached or ENTRY_POINTS:
        if entry_point.endswith(".onnx"):
            download(path.name, f"{entry_point}*")  # its external data is named after it
        elif not cached:
            download(path.name, entry_point)
        if not (path / entry_point).is_file():
            continue
        shards = sorted(set((shard_map(path / entry_point) or {}).values()))
        if missing := [shard for shard in shards if not (path / shard).is_file()]:
            with progress.task("Shards", len(missing), "files") as task:
                for shard in missing:
                    hf_hub_download(repository, shard, revision=path.name, local_files_only=offline)
                    task.advance()
        return path
    raise InputError(f"{repository} holds no model: it has none of {', '.join(ENTRY_POINTS)}.")


@contextmanager
def talking_to_hub(repository: str, revision: str | None, kind: str = "model") -> Iterator[None]:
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
            f"{repository} is neither a path here nor a {kind} on the Hugging Face Hub. "
            f"Check the spelling; for a private {kind}, run `hf auth login`."
        ) from None
    except AfinarError:
        raise
    except Exception as error:  # a transfer fails with the types of whichever library carries it
        raise AfinarError(
            f"{repository} is not a path here, is not cached, and the Hugging Face Hub did not "
            f"supply it: {_cause(error)}"
        ) from None
    finally:
        logger.setLevel(level)


def _cause(error: BaseException) -> str:
    """In one line. The client quotes addresses and what the server said, and so perhaps a token."""
    from huggingface_hub import get_token

    error = error.__cause__ or error
    line = str(error).strip().partition("\n")[0] or type(error).__name__
    return without_secrets(line, get_token())
