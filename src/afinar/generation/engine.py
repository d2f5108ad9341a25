"""Continuing many prompts at once. It knows token ids, and no tokenizer.

Each row of the cache serves one request, and goes to the next as soon as that one ends (Yu et al.,
"Orca", 2022). A step runs the newest token of every answer together with some prompts.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from afinar.errors import AfinarError
from afinar.generation.sampling import GREEDY, Sampling, draw, likeliest
from afinar.nn.network import Network
from afinar.nn.pack import Pack, Span

_PROMPT_TOKENS, _GPU_PROMPT_TOKENS = 512, 8192
"""The most in one step, which bounds its activations."""

_USUAL_ANSWER = 256

_WORTH_WAITING = 8
"""A prompt waits a step if another is about to compute so many of its first tokens."""


@dataclass(eq=False)
class Request:
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = GREEDY
    tokens: list[int] = field(default_factory=list)
    """The answer so far, with its stop token."""
    stopped: bool = False
    """Whether a stop token ended it. Whoever reads the answer may set this too."""

    @property
    def is_done(self) -> bool:
        return self.stopped or len(self.tokens) >= self.max_tokens


class Engine:
    """Its cache outlives a run, so a later prompt that begins as an earlier one costs less."""

    def __init__(self, network: Network, stop_tokens: Collection[int], rows: int = 1) -> None:
        self._network, self._stop_tokens = network, stop_tokens
        self._cache, self._is_used = network.new_cache(rows, 1), False
        self._held: list[list[int]] = [[] for _ in range(rows)]
        """The tokens in each row of the cache."""

    def run(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Yields a request each time that it gains a token."""
        waiting, device = iter(requests), self._network.compute.device
        active: dict[int, Request] = {}
        generators: dict[int, torch.Generator] = {}
        upcoming = next(waiting, None)
        if upcoming and not self._is_used:  # so that it seldom has to grow
            length = len(upcoming.prompt) + min(upcoming.max_tokens, _USUAL_ANSWER)
            self._cache, self._is_used = self._network.new_cache(len(self._held), length), True
        while active or upcoming:
            while upcoming and (row := self._seat(upcoming.prompt, active)) is not None:
                generators[row] = torch.Generator(device).manual_seed(upcoming.sampling.seed)
                active[row], upcoming = upcoming, next(waiting, None)
            for row, token in self._step(active, generators).items():
                request = active[row]
                request.tokens.append(token)
                request.stopped = token in self._stop_tokens
                yield request
                if request.is_done:
                    del active[row]

    @torch.inference_mode()
    def _seat(self, prompt: Sequence[int], active: dict[int, Request]) -> int | None:
        """A free row, which now holds as much of the prompt as any row does. None to wait."""
        free = [row for row in range(len(self._held)) if row not in active]
        if not free:
            return None
        known = [_common_length(held, prompt[:-1]) for held in self._held]
        coming = (_common_length(other.prompt, prompt[:-1]) for other in active.values())
        if max(coming, default=0) >= max(known) + _WORTH_WAITING:
            return None
        row, source = max(free, key=known.__getitem__), known.index(max(known))
        self._held[row] = []  # should the copy be interrupted
        if known[source] > known[row]:
            self._cache.copy(source, row, known[source])
        self._held[row] = list(prompt[: known[source]])
        return row

    @torch.inference_mode()
    def _step(
        self, active: dict[int, Request], generators: dict[int, torch.Generator]
    ) -> dict[int, int]:
        """The next token of each row that is through its prompt."""
        spans = self._spans(active)
        hidden = self._network.hidden(Pack.continuing(spans), self._cache)
        for span in spans:
            self._held[span.row] += span.tokens
        ready = {
            span.row: line
            for line, span in enumerate(spans)
            if len(self._held[span.row]) >= len(active[span.row].prompt)
        }
        if not ready:
            return {}
        chunks = list(self._network.logits(hidden[list(ready.values())]))
        logits = torch.cat(chunks) if len(chunks) > 1 else chunks[0]
        chosen = likeliest(logits)
        if not logits.gather(1, chosen[:, None]).isfinite().all():
            raise AfinarError("The model's logits are not finite. Is --dtype too narrow for it?")
        for line, row in enumerate(ready):
            if (sampling := active[row].sampling).temperature:
                chosen[line] = draw(logits[line], sampling, generators[row])
        return dict(zip(ready, chosen.tolist(), strict=True))

    def _spans(self, active: dict[int, Request]) -> list[Span]:
        budget = (
            _PROMPT_TOKENS if self._network.compute.device.type == "cpu" else _GPU_PROMPT_TOKENS
        )
        spans = []
        for row, request in active.items():
            start = len(self._held[row])
            if request.tokens:
                spans.append(Span(row, start, request.tokens[-1:]))
            elif budget > 0:
                end = start + budget if self._cache.extends_by_many else None
                spans.append(Span(row, start, request.prompt[start:end]))
                budget -= len(spans[-1].tokens)
        return spans


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
