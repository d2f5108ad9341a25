"""Answers, by transformers' own generation, handed on as they are written."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from afinar.adapters.classifiers import is_classifier
from afinar.checkpoint import Checkpoint
from afinar.data.chat import Chat
from afinar.data.rows import Message
from afinar.errors import InputError
from afinar.nn.loading import load_module
from afinar.nn.precision import Compute

_HALF_A_CHARACTER = "\ufffd"


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: int
    finished: bool
    """Whether the model ended it, and not the token limit."""


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    """At 0 each token is the likeliest."""
    top_p: float = 1.0
    seed: int = 0


GREEDY = Sampling()


def load_writer(model: Checkpoint, compute: Compute) -> Any:
    if is_classifier(model):
        raise InputError(f"{model.name} is a classifier, and writes no text. See `afinar predict`.")
    return load_module(model, compute.activations).to(compute.device)


def complete(
    module: Any,
    chat: Chat,
    messages: list[Message],
    max_tokens: int,
    sampling: Sampling = GREEDY,
    on_text: Callable[[str], object] = lambda text: None,
) -> Completion:
    """`on_text` gets what each token adds, perhaps nothing."""
    prompt = torch.tensor([chat.prompt(messages)], device=module.device)
    length = prompt.shape[1]
    context = getattr(module.config, "max_position_embeddings", None) or length + max_tokens
    if not 0 < length < context:
        raise InputError(f"The prompt has {length} tokens; the model takes 1 to {context - 1}.")
    settings = transformers.GenerationConfig(
        do_sample=sampling.temperature > 0,
        max_new_tokens=min(max_tokens, context - length),
        eos_token_id=chat.stop_tokens,
        pad_token_id=chat.stop_tokens[0],
    )
    writer = _Writer(chat, length, on_text)
    with torch.random.fork_rng():
        if settings.do_sample:
            torch.manual_seed(sampling.seed)
            settings.update(temperature=sampling.temperature, top_p=sampling.top_p, top_k=0)
        written = module.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            generation_config=settings,
            stopping_criteria=transformers.StoppingCriteriaList([writer]),
        )[0, length:].tolist()
    text = writer.decode(written)
    if rest := text[writer.sent :]:
        on_text(rest)
    return Completion(text, len(written), written[-1] in chat.stop_tokens)


class _Writer(transformers.StoppingCriteria):
    """Stops nothing: it is the hook that generation calls after each token."""

    def __init__(self, chat: Chat, prompt_length: int, on_text: Callable[[str], object]) -> None:
        self.chat, self.prompt_length, self.on_text, self.sent = chat, prompt_length, on_text, 0

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        # A token can end inside a character, so the whole answer is decoded each time.
        text = self.decode(input_ids[0, self.prompt_length :].tolist()).rstrip(_HALF_A_CHARACTER)
        self.on_text(text[self.sent :])
        self.sent = max(self.sent, len(text))
        return torch.zeros(1, dtype=torch.bool, device=input_ids.device)

    def decode(self, tokens: list[int]) -> str:
        said = tokens[:-1] if tokens[-1] in self.chat.stop_tokens else tokens
        return str(self.chat.tokenizer.decode(said, clean_up_tokenization_spaces=False))
