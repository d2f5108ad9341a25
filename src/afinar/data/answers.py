"""What a model must write for each answer of a conversation, as text.

It is what follows the template's generation prompt, through the token that stops generation. That
holds for any template, since both ends come from running it: on the turns before the answer, as a
server would, and then with the answer as the last turn.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from afinar.data.reasoning import THINK, Tags, Thought, split_reasoning, tags_in
from afinar.data.stops import Stops
from afinar.data.templates import ASKED, Template
from afinar.data.turns import Message, is_answer
from afinar.errors import InputError

Turns = Sequence[Message]

_WINDOW = 8
_NO_PLACE = "the chat template has no place for the answer's reasoning. See --drop-reasoning"


class Exchange(NamedTuple):
    prompt: str
    written: str
    stop: str
    """The token that `written` ends with. It is empty if the template writes none."""
    loses_text: bool = False
    """Whether the template has no place for the text beside a call."""


def exchange(template: Template, stops: Stops, context: Turns, answer: Message) -> Exchange:
    prompt = template.render(context, opening_answer=True)
    written, stop = stops.ended(_continuation(template, prompt, context, answer), answer)
    thought, bare = split_reasoning(answer, tags_in(template.source))
    names = [call["function"]["name"] for call in answer.get("tool_calls", ())]
    has_text = _holds(written, bare["content"])
    if thought and not _holds(written, thought.text):
        raise InputError(_NO_PLACE)
    if not all(name in written for name in names) or not (names or has_text):
        raise InputError(
            "the chat template leaves out a part of the answer, or stops the model before it. "
            "Give it another with --chat-template"
        )
    return Exchange(prompt, written, stop, loses_text=not has_text)


def _holds(written: str, text: str) -> bool:
    """A template may trim a text, change its white space, or escape it."""
    if text.strip() in written:
        return True
    lowered = written.lower()
    return all(word in lowered for word in set(re.findall(r"\w+", text.lower())))


def _continuation(template: Template, prompt: str, context: Turns, answer: Message) -> str:
    """All that the template writes after the prompt, with exactly one block of any reasoning."""
    known = tags_in(template.source)
    head, opens, closes = known.split_end(prompt) if known else (prompt.rstrip(), False, False)
    supplied = prompt[len(head) :]
    thought, bare = split_reasoning(answer, known)
    if thought and thought.text and closes:
        raise InputError(
            "the answer has reasoning, and the prompt rules that out. Turn thinking on with "
            "--template-args, or give --drop-reasoning"
        )

    rest = _after(template, prompt, head, context, answer)
    written = rest.removeprefix(supplied)
    is_kept = not thought or (_holds(written, thought.text) and not closes)
    is_balanced = not known or _is_one_block(written, bare, known, opens)
    if rest.startswith(supplied) and is_kept and is_balanced:
        return written
    if thought and not known:
        raise InputError(_NO_PLACE)

    # The template writes finished answers in another way than it prompts for them.
    rest = _after(template, prompt, head, context, bare) if thought else rest
    space = supplied.removesuffix(supplied.lstrip())
    rest = rest.removeprefix(space) if rest.startswith(space) else rest.lstrip()
    if not known or not (opens or closes or thought):
        return rest
    if closes:
        return known.split_start(rest)[2]
    return _with_reasoning(rest, thought or Thought(""), known, opens)


def _is_one_block(written: str, bare: Message, tags: Tags, is_opened: bool) -> bool:
    """Or no block, if the prompt has opened none."""
    closers = written.count(tags.closer.strip()) - bare["content"].count(tags.closer.strip())
    opens_again = bool(tags.split_start(written)[0])
    return (closers == 1 and not opens_again) if is_opened else closers <= 1


def _with_reasoning(rest: str, thought: Thought, tags: Tags, is_opened: bool) -> str:
    """The reasoning goes into the empty block that the template wrote, or else into a new one."""
    opener, closer, body = tags.split_start(rest)
    opener = "" if is_opened else opener or tags.opener
    closer = closer or (tags == THINK and thought.closer) or tags.closer
    return opener + thought.text.strip() + closer + body.lstrip()


def _after(template: Template, prompt: str, head: str, context: Turns, answer: Message) -> str:
    """The text of the conversation with its answer, beyond the `head` of the prompt."""
    whole = template.render([*context, answer])
    if whole.startswith(head):
        return whole[len(head) :]
    # An answer may change earlier turns: with Mistral, it moves the system message. So take the
    # answer as it follows a lone question, if the template opens it in the same way there.
    lone, whole = template.render([ASKED], opening_answer=True), template.render([ASKED, answer])
    lone_head = lone.removesuffix(prompt[len(head) :])
    opener = lone.removeprefix(template.render([ASKED]))
    if not (prompt.endswith(opener) and whole.startswith(lone_head)):
        raise InputError(
            "the chat template's answers do not go on from its generation prompt, so there is no "
            "telling what the model must write. Give it another with --chat-template"
        )
    return whole[len(lone_head) :]


def threads(template: Template, stops: Stops, messages: Turns) -> Iterator[list[Exchange]]:
    """The answers, in the fewest sequences that give each one the prompt that it has in use.

    A sequence goes on while the next prompt begins with all of it. Each `prompt` but its first
    holds only what is new.

    Rendering every prompt whole would take quadratic time. So the middle of a long conversation is
    left out while a sequence grows, and its last exchange, rendered whole, confirms the result.
    """
    spoken = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    answers = [rank for rank, turn in enumerate(spoken) if is_answer(messages[turn])]

    @lru_cache(maxsize=4)
    def at(rank: int, since: int) -> Exchange:
        """The assistant's turn of this rank, without those before the rank `since`."""
        context = [*messages[: spoken[0]], *messages[spoken[since] : spoken[rank]]]
        return exchange(template, stops, context, messages[spoken[rank]])

    def thread(first: int, window: int) -> list[Exchange]:
        found = [at(answers[first], 0)]
        for last, rank in itertools.pairwise(itertools.islice(answers, first, None)):
            before, now = (at(each, last // window * window) for each in (last, rank))
            if not (before.stop and now.prompt.startswith(so_far := _text([before]))):
                break
            found.append(now._replace(prompt=now.prompt[len(so_far) :]))
        return found

    done = 0
    while done < len(answers):
        found = None
        with suppress(InputError):  # it may be the shortened conversation that is refused
            found = thread(done, _WINDOW)
        if not found or _text(found) != _text([at(answers[done + len(found) - 1], 0)]):
            found = thread(done, len(spoken))
        yield found
        done += len(found)


def _text(exchanges: Sequence[Exchange]) -> str:
    return "".join(each.prompt + each.written for each in exchanges)
