"""What `generate` returns."""

from dataclasses import dataclass

from afinar.printing import Printable


@dataclass(frozen=True)
class Answer(Printable):
    prompt: str
    """Of a conversation, its last turn."""
    text: str
    tokens: int
    finished: bool
    """Whether the model or a stop string ended the answer, and not the token limit."""
    warnings: list[str]


@dataclass(frozen=True)
class AnswerFile(Printable):
    output: str
    dry_run: bool
    rows: int
    warnings: list[str]
    rows_resumed: int = 0
    """Those that an earlier, unfinished run had answered."""
    rows_cut: int = 0
    tokens: int = 0
    """Written by this run, in `seconds`. Loading is left out."""
    seconds: float = 0.0
    tokens_per_second: float = 0.0
