"""A sample that the model writes itself, so that calibration needs no data."""

from collections import deque
from collections.abc import Iterator

import torch

from afinar import progress
from afinar.calibration.openings import Opening, openings
from afinar.data.chat import Chat
from afinar.errors import InputError
from afinar.generation.engine import Engine, Request
from afinar.generation.sampling import Sampling
from afinar.nn.inference import InferencePlan

TEXT_TOKENS = 128
"""The most that follow one opening. Many short texts cover more than a few long ones."""
WINDOW_TOKENS = 2 * TEXT_TOKENS


def own_windows(
    plan: InferencePlan, chat: Chat, count: int, length: int, seed: int
) -> list[torch.Tensor]:
    """The model's texts end to end, cut into `count` windows of `length` tokens."""
    start = torch.tensor(chat.start_tokens, dtype=torch.long)
    wanted, tokens = count * (length - len(start)), list[int]()
    rows = plan.rows(None, -(-wanted // TEXT_TOKENS), 2 * TEXT_TOKENS)
    engine = Engine(plan.load(), chat.stop_tokens, rows)
    texts = _in_order(engine, _requests(plan, chat, seed))
    with progress.task("Writing a sample", wanted, "tokens") as task:
        while len(tokens) < wanted:
            tokens += next(texts)
            task.advance(min(len(tokens), wanted) - task.done)
    return [torch.cat([start, row]) for row in torch.tensor(tokens[:wanted]).view(count, -1)]


def _requests(plan: InferencePlan, chat: Chat, seed: int) -> Iterator[Request]:
    """Tokens are drawn from the model's own distribution, with nothing cut off."""
    context = getattr(plan.config, "max_position_embeddings", None) or 2 * TEXT_TOKENS
    for index, opening in enumerate(openings(seed)):
        prompt = _prompt(chat, opening)[: context - 1]
        if chat.vocabulary and max(prompt) >= chat.vocabulary:
            raise InputError(
                f"{plan.model.name} cannot write its own sample: its tokenizer has tokens beyond "
                f"its {chat.vocabulary} embeddings. Use --calibrate FILE."
            )
        room = min(TEXT_TOKENS, context - len(prompt))
        yield Request(prompt, room, Sampling(temperature=1, seed=seed).for_row(index))


def _prompt(chat: Chat, opening: Opening) -> list[int]:
    if opening.is_request and chat.tokenizer.chat_template:
        return chat.prompt([{"role": "user", "content": opening.text}])
    text = f"{opening.text}\n" if opening.is_request else opening.text
    tokens = [*chat.start_tokens, *chat.tokenizer.encode(text, add_special_tokens=False)]
    return tokens or chat.stop_tokens[:1]  # a vocabulary may lack a whole script


def _in_order(engine: Engine, requests: Iterator[Request]) -> Iterator[list[int]]:
    """Each prompt with its answer, in an order that does not depend on how many run at once."""
    begun: deque[Request] = deque()

    def noted() -> Iterator[Request]:
        for request in requests:
            begun.append(request)
            yield request

    for _ in engine.run(noted()):
        while begun and begun[0].is_done:
            done = begun.popleft()
            yield [*done.prompt, *done.tokens]
