"""Greedy answers, by transformers' own generation."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers

from afinar import progress
from afinar.data.chat import Chat
from afinar.data.rows import Message
from afinar.errors import InputError


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: int
    finished: bool
    """Whether the model ended it, and not the token limit."""


class _Counter(transformers.StoppingCriteria):
    """Stops nothing: it is the hook that generation calls after each token."""

    def __init__(self, task: progress.Task) -> None:
        self.task = task

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        self.task.advance()
        return torch.zeros(len(input_ids), dtype=torch.bool)


def complete(module: Any, chat: Chat, messages: list[Message], max_tokens: int) -> Completion:
    prompt = torch.tensor([chat.prompt(messages)])
    length = prompt.shape[1]
    context = getattr(module.config, "max_position_embeddings", None) or length + max_tokens
    if not 0 < length < context:
        raise InputError(f"The prompt has {length} tokens; the model takes 1 to {context - 1}.")
    settings = transformers.GenerationConfig(
        do_sample=False,
        max_new_tokens=min(max_tokens, context - length),
        eos_token_id=chat.stop_tokens,
        pad_token_id=chat.stop_tokens[0],
    )
    with progress.task("Answering", max_tokens, "tokens") as task:
        written = module.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            generation_config=settings,
            stopping_criteria=transformers.StoppingCriteriaList([_Counter(task)]),
        )[0, length:].tolist()
    finished = written[-1] in chat.stop_tokens
    text = chat.tokenizer.decode(written[:-1] if finished else written)
    return Completion(text, len(written), finished)
