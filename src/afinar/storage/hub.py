"""Talking to the Hugging Face Hub: what a repository holds, its files, and pieces of them."""

import functools
import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from afinar import progress
from afinar.checkpoint.overlapping import overlapping
from afinar.checkpoint.side_files import MODEL_CARD
from afinar.errors import AfinarError, InputError, without_secrets
from afinar.storage import remote

T = TypeVar("T")

_COMMIT = re.compile(r"[0-9a-f]{40}")
_PATIENCE_IF_CACHED = 0.3
"""A share of HF_HUB_ETAG_TIMEOUT, which is 10 s unless it is set."""
_PASSING_FAULTS = (408, 429, 500, 502, 503, 504)
_WAITS = (1, 2, 4, 8, 8)
"""The seconds before each further try. These and the statuses are the client's own."""
_LONGEST_WAIT = 300
_MOST_SKIPPED = 1 << 25


@dataclass(frozen=True)
class Snapshot:
    """One commit of a model's repository."""

    repository: str
    revision: str | None
    folder: Path
    """In the hub's cache, named after the commit."""
    sizes: Mapping[str, int]
    """Of every file, by its name in the repository."""
    outage: str | None = None
    """Why the hub cannot be asked, if it cannot."""

    def download(self, names: Sequence[str]) -> None:
        """Those of these files that are not cached."""
        from huggingface_hub import hf_hub_download

        if not (missing := [name for name in names if not (self.folder / name).exists()]):
            return
        total = sum(self.sizes[name] for name in missing)
        with (
            self._asking_for(missing[0]),
            progress.task(f"Downloading {self.repository}", total, "bytes") as task,
        ):
            get = functools.partial(
                hf_hub_download, self.repository, revision=self.folder.name, tqdm_class=_bar(task)
            )
            for name in missing:
                retrying(functools.partial(get, filename=name))

    def piece(self, name: str, start: int, stop: int) -> bytes | None:
        """Some of a file's bytes; None if the server cannot leave out the many before them."""
        from huggingface_hub import constants, hf_hub_url, utils

        url = hf_hub_url(self.repository, name, revision=self.folder.name)
        asked = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with (
            self._asking_for(name),
            utils.http_stream_backoff(
                "GET",
                url,
                headers=utils.build_hf_headers(headers=asked),
                follow_redirects=True,
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            ) as response,
        ):
            utils.hf_raise_for_status(response)
            skipped = 0 if response.status_code == 206 else start
            if skipped > _MOST_SKIPPED:
                return None
            content = bytearray()
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) >= skipped + stop - start:
                    return bytes(content[skipped:][: stop - start])
            raise OSError(f"{name} ended early.")

    def remember_branch(self) -> None:
        """Note the commit under its branch's name, as the client does, for offline use."""
        if self.outage or _COMMIT.fullmatch(self.revision or ""):
            return
        note = _branch_note(self.repository, self.revision)
        with suppress(OSError):  # the cache may be read-only
            if not note.exists() or note.read_text() != self.folder.name:
                note.parent.mkdir(parents=True, exist_ok=True)
                note.write_text(self.folder.name)

    @contextmanager
    def _asking_for(self, name: str) -> Iterator[None]:
        if self.outage:
            raise _not_supplied(f"{self.repository}/{name}", self.outage)
        with talking_to_hub(self.repository, self.revision):
            yield


@functools.cache  # so that all the steps of a run see one commit of a moving branch
def fetch(repository: str, revision: str | None) -> Snapshot:
    """The commit that `revision` stands for. Its files can then be read, and none is downloaded."""
    with talking_to_hub(repository, revision), progress.waiting(f"Asking the hub for {repository}"):
        commit, outage = _resolve(repository, revision)
        folder = _cache(repository) / "snapshots" / commit
        sizes = _listing(repository, folder, offline=outage is not None)
    sizes = {name: size for name, size in sizes.items() if {"", ".."}.isdisjoint(name.split("/"))}
    if outage and not (folder / MODEL_CARD).exists():  # it only tells of the licence
        sizes.pop(MODEL_CARD, None)
    snapshot = Snapshot(repository, revision, folder, sizes, outage)

    def remote_file(name: str) -> remote.RemoteFile:
        piece = functools.partial(snapshot.piece, name)
        return remote.RemoteFile(
            folder / name, sizes[name], piece, lambda: snapshot.download([name])
        )

    remote.announce(folder, {name: remote_file(name) for name in sizes})
    return snapshot


def _resolve(repository: str, revision: str | None) -> tuple[str, str | None]:
    """The commit; and if it is only the one that was cached, why the hub did not say."""
    from huggingface_hub import HfApi, constants, errors

    cached = _cached_commit(repository, revision)
    # The client's own first request would wait for a silent hub without end.
    patience = constants.HF_HUB_ETAG_TIMEOUT * (_PATIENCE_IF_CACHED if cached else 1)
    ask = functools.partial(HfApi().model_info, repository, revision=revision, timeout=patience)
    try:
        commit = str(retrying(ask, is_cached=bool(cached)).sha)
    except Exception as error:
        if not cached or isinstance(error, errors.RevisionNotFoundError):
            raise
        if not isinstance(error, errors.OfflineModeIsEnabled):
            progress.say(f"Using the cached {repository}@{cached[:8]}: {cause(error)}")
        return cached, cause(error)
    if not _COMMIT.fullmatch(commit):
        raise OSError("its answer names no commit.")
    return commit, None


def _listing(repository: str, folder: Path, offline: bool) -> dict[str, int]:
    from huggingface_hub import HfApi, RepoFile, errors, get_cached_repo_tree, snapshot_download

    commit, entries = folder.name, None
    if not offline:  # this leaves the listing in the cache
        retrying(lambda: snapshot_download(repository, revision=commit, allow_patterns=[]))
    with suppress(errors.CachedRepoTreeNotFoundError):
        entries = get_cached_repo_tree(repository, revision=commit)
    if entries is None and offline:  # other tools cache files and no listing
        files = filter(Path.is_file, folder.rglob("*"))
        return {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}
    listed = entries or HfApi().list_repo_tree(repository, recursive=True, revision=commit)
    return {entry.path: entry.size for entry in listed if isinstance(entry, RepoFile)}


def _cache(repository: str) -> Path:
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    name = repo_folder_name(repo_id=repository, repo_type="model")
    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / name


def _branch_note(repository: str, revision: str | None) -> Path:
    return _cache(repository) / "refs" / (revision or "main")


def _cached_commit(repository: str, revision: str | None) -> str | None:
    commit = revision or ""
    with suppress(OSError, ValueError):
        commit = _branch_note(repository, revision).read_text()
    is_there = _COMMIT.fullmatch(commit) and (_cache(repository) / "snapshots" / commit).is_dir()
    return commit if is_there else None


def _bar(task: progress.Task) -> Any:
    """A class for the client to report a download's bytes to, in place of its progress bar."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, **settings: Any) -> None:
            super().__init__(**settings | {"disable": True})  # type: ignore[no-untyped-call]
            task.advance(settings.get("initial") or 0)

        def update(self, n: float | None = 1) -> None:
            task.advance(int(n or 0))

        def update_transfer(self, n: float | None = 1) -> None:
            """Without this, Xet would count the same bytes again on a second bar."""

        def set_transfer_postfix_str(self, *_: Any, **__: Any) -> None:
            pass

    return Bar


def retrying(request: Callable[[], T], is_cached: bool = False) -> T:
    """The client tries only some of its requests again when the hub is busy. Where the cache can
    answer instead, one more try is enough."""
    from huggingface_hub import errors, utils

    for wait in _WAITS[: 1 if is_cached else None]:
        try:
            return request()
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            response: Any = getattr(error, "response", getattr(error.__cause__, "response", None))
            if response is None or response.status_code not in _PASSING_FAULTS:
                raise
            headers = response.headers
        limit, after = utils.parse_ratelimit_headers(headers), headers.get("Retry-After", "")
        asked = int(after) if after.isdecimal() else 0
        if limit and not limit.remaining:
            asked = limit.reset_in_seconds
        with progress.waiting("Waiting for the hub, which is busy"):
            time.sleep(max(wait, min(asked, _LONGEST_WAIT)))
    return request()


@overlapping
@contextmanager
def quiet_client() -> Iterator[None]:
    from huggingface_hub.utils.logging import get_logger  # whose import sets the level
    from huggingface_hub.utils.tqdm import disable_progress_bars

    logger = get_logger()
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with disable_progress_bars():
            yield
    finally:
        logger.setLevel(level)


@contextmanager
def talking_to_hub(repository: str, revision: str | None, kind: str = "model") -> Iterator[None]:
    """Keep the hub client quiet, and turn its exceptions into ours."""
    from huggingface_hub import errors

    try:
        with quiet_client():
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
        raise _not_supplied(repository, cause(error)) from None


def _not_supplied(name: str, why: str) -> AfinarError:
    return AfinarError(
        f"{name} is not a path here, is not cached, and the Hugging Face Hub did not supply it: "
        f"{why}"
    )


def cause(error: BaseException) -> str:
    """In one line. The client quotes addresses and what the server said, and so perhaps a token."""
    from huggingface_hub import get_token

    error = error.__cause__ or error
    line = str(error).strip().partition("\n")[0] or type(error).__name__
    return without_secrets(line, get_token())
