"""An answer's reasoning, which a row has in a field of its own or between <think> tags."""

import re
from functools import cache
from typing import NamedTuple

from afinar.data.turns import REASONING, Message


class Tags(NamedTuple):
    """What a model writes before and after its reasoning, with the usual white space."""

    opener: str
    closer: str

    def split_end(self, prompt: str) -> tuple[str, bool, bool]:
        """A prompt without its last tags, and whether it opens and whether it closes reasoning."""
        trimmed = prompt.rstrip()
        unclosed = trimmed.removesuffix(self.closer.strip()).rstrip()
        unopened = unclosed.removesuffix(self.opener.strip()).rstrip()
        closes = unclosed != trimmed
        return unopened, unopened != unclosed and not closes, closes

    def split_start(self, text: str) -> tuple[str, str, str]:
        """Any opener that a text begins with, any closer right after that, and the rest."""
        opener, closer = (re.escape(tag.strip()) for tag in self)
        found = re.match(rf"(\s*{opener})?(\s*{closer}\s*)?", text)
        assert found
        return found[1] or "", found[2] or "", text[found.end() :]


THINK = Tags("<think>\n", "\n</think>\n\n")
_KNOWN_TAGS = (
    THINK,
    Tags("<|channel>thought\n", "\n<channel|>"),  # Gemma 4
    Tags("<|START_THINKING|>", "<|END_THINKING|>"),  # Command
    Tags("Here are my reasoning steps:\n", "\n[BEGIN FINAL RESPONSE]\n"),  # Apriel
)
"""Only a template whose finished answers do not go on from its own prompt needs a row here."""


class Thought(NamedTuple):
    text: str
    closer: str | None = None
    """As the row spells it, if the reasoning is inline."""


@cache
def tags_in(source: str) -> Tags | None:
    """Those that a template mentions."""
    return next((tags for tags in _KNOWN_TAGS if any(t.strip() in source for t in tags)), None)


def split_reasoning(answer: Message, tags: Tags | None) -> tuple[Thought | None, Message]:
    """An answer's reasoning, and the answer without it.

    Inline reasoning may lack its <think> only for a template that knows that tag, whose prompt
    may supply it.
    """
    bare = {key: value for key, value in answer.items() if key != REASONING}
    if REASONING in answer:
        return Thought(answer[REASONING]), bare
    before, closer, after = answer["content"].lstrip().partition("</think>")
    if not closer or not (
        before.startswith("<think>") or (tags == THINK and "<think>" not in before)
    ):
        return None, answer
    text, content = before.removeprefix("<think>").lstrip(), after.lstrip()
    closer = text[len(text.rstrip()) :] + closer + after.removesuffix(content)
    return Thought(text.rstrip(), closer), bare | {"content": content}
