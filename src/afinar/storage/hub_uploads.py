"""Committing files to a model's repository on the hub."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from afinar import progress
from afinar.checkpoint.side_files import MODEL_CARD
from afinar.errors import AfinarError, InputError
from afinar.storage import hub


class Existing(NamedTuple):
    is_private: bool | None
    files: list[str]


def look_up(repository: str) -> Existing | None:
    """None if there is no such repository yet."""
    from huggingface_hub import HfApi, constants, errors

    ask = partial(HfApi().model_info, repository, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    with _pushing_to(repository):
        try:
            found = hub.retrying(ask)
        except errors.RepositoryNotFoundError:
            return None
        return Existing(found.private, HfApi().list_repo_files(repository))


def current_card(repository: str) -> str:
    from huggingface_hub import hf_hub_download

    with _pushing_to(repository):
        path = hub.retrying(lambda: hf_hub_download(repository, MODEL_CARD))
    return Path(path).read_bytes().decode(errors="replace")


def create(repository: str, *, private: bool) -> None:
    from huggingface_hub import HfApi

    with _pushing_to(repository):
        hub.retrying(lambda: HfApi().create_repo(repository, private=private, exist_ok=True))


def commit(
    repository: str, files: Mapping[str, Path | bytes], removed: Sequence[str], message: str
) -> str:
    """One commit, so that the repository never holds half of a model. Returns its hash."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api = HfApi()
    with (
        _pushing_to(repository),
        progress.task(f"Uploading to {repository}", size_of(files), "bytes") as task,
    ):
        additions = []
        for name, content in files.items():
            additions.append(addition := CommitOperationAdd(name, content))
            if isinstance(content, Path):  # the small ones go with the commit itself
                api.preupload_lfs_files(repository, [addition])
            task.advance(size_of({name: content}))
        changes = [*additions, *map(CommitOperationDelete, removed)]
        send = partial(api.create_commit, repository, changes, commit_message=message)
        return str(hub.retrying(send).oid)


def size_of(files: Mapping[str, Path | bytes]) -> int:
    return sum(len(f) if isinstance(f, bytes) else f.stat().st_size for f in files.values())


@contextmanager
def _pushing_to(repository: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        with hub.quiet_client():
            yield
    except Exception as error:  # a transfer fails with the types of whichever library carries it
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
            raise InputError(
                f"You may not write to {repository}. Check its owner's name, and run "
                "`hf auth login` with a token that can write."
            ) from None
        raise AfinarError(f"Cannot push to {repository}: {hub.cause(error)}") from None
