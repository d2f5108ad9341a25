"""Uploading a model to the Hugging Face Hub."""

import os
import re
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from afinar.api.options import InputPath, Model, command, options
from afinar.checkpoint.side_files import MODEL_CARD
from afinar.errors import AfinarError, InputError
from afinar.formats.huggingface import cards, publishing
from afinar.formats.references import as_path, exists
from afinar.printing import Printable
from afinar.storage import hub_uploads

_WORD = r"\w(?:(?!--|\.\.)[\w.-]){0,95}(?<![.-])"


def _repository(text: str) -> str:
    if not re.fullmatch(f"{_WORD}/{_WORD}", name := text.removeprefix("hf://"), re.ASCII):
        raise ValueError(f"{text!r} is not a repository's name, such as me/my-model.")
    return name


@options
class PushOptions:
    path: Model
    """A model's folder or file."""
    repo: Annotated[str, AfterValidator(_repository)]
    """The repository, as owner/name. It is made if it does not exist."""
    _: KW_ONLY
    public: bool = False
    """Let everyone see it. The default is a private repository."""
    scores: InputPath | None = None
    """What `afinar eval --json` printed for this model, to be added to its card."""
    dry_run: bool = False
    """Report what would be uploaded and removed, and change nothing."""


@dataclass(frozen=True)
class PushReport(Printable):
    repo: str
    private: bool
    dry_run: bool
    commit: str | None
    files: list[str]
    size_bytes: int
    removed: list[str]
    """An earlier model's files. They stay in the repository's history."""
    not_carried: list[str]
    """What the folder has that is no part of the model, and is not uploaded."""
    warnings: list[str]


@command(PushOptions)
def push(options: PushOptions) -> PushReport:
    """Upload a model with its card, in one commit."""
    path, repo = _stored(options.path), options.repo
    upload = publishing.upload_of(path)
    scores = publishing.read_scores(options.scores, path) if options.scores else []
    warnings = list(upload.warnings)
    try:
        existing = hub_uploads.look_up(repo)
    except AfinarError as error:
        if not options.dry_run:
            raise
        existing = None
        warnings.append(f"What {repo} holds now is not known. {error}")
    if existing and existing.is_private == options.public:
        raise InputError(
            f"{repo} is private. Leave out --public, or change that in its settings on the hub."
            if options.public
            else f"{repo} is public, so everyone would see this model. If they may, give --public."
        )

    present = existing.files if existing else []
    keeps_card = MODEL_CARD in present and not upload.has_own_card  # it may be its owner's work
    files = dict(upload.files)
    if scores or not keeps_card:
        card = hub_uploads.current_card(repo) if keeps_card else upload.card
        files[MODEL_CARD] = cards.with_scores(card, scores, path.absolute().name).encode()
    removed, commit = publishing.outdated(upload, present), None
    if not options.dry_run:
        if existing is None:
            hub_uploads.create(repo, private=not options.public)
        commit = hub_uploads.commit(repo, files, removed, "Upload a model with afinar")
    return PushReport(
        repo=repo,
        private=not options.public,
        dry_run=options.dry_run,
        commit=commit,
        files=sorted(files),
        size_bytes=hub_uploads.size_of(files),
        removed=removed,
        not_carried=list(upload.left_out),
        warnings=warnings,
    )


def _stored(model: Model) -> Path:
    if not isinstance(model, str | os.PathLike):
        raise InputError("Only a file or a folder can be pushed. Write the model to one first.")
    if not exists(path := as_path(os.fspath(model))):
        raise InputError(f"{path} does not exist.")
    return path
