"""Answers that the network writes while it is trained."""

from dataclasses import dataclass, replace

import numpy as np

from afinar import distributed
from afinar.checkpoint import Array
from afinar.data.store import Example
from afinar.errors import OptionError
from afinar.generation.engine import Engine, Request
from afinar.generation.sampling import Sampling
from afinar.nn.inference import cached_token_bytes
from afinar.nn.reference import evaluating
from afinar.objectives.protocol import Job, Setting

_ROWS, _GPU_ROWS = 64, 512
"""The most answers to write at once."""


@dataclass(frozen=True)
class Sampler:
    max_tokens: int
    temperature: float

    def longest(self, job: Job) -> int:
        """A prompt with its answer. Refuses a job in which nothing can be written."""
        if job.sharded:
            reason = "cannot go with writing answers, whose lengths differ between processes."
            raise OptionError({"shard": reason})
        prompt = max(int(part.examples.lengths.max()) for part in job.everything)
        return min(job.max_length, prompt + self.max_tokens)

    def own_answers(
        self, setting: Setting, prompts: list[Array], count: int, step: int | None
    ) -> dict[int, list[Example]]:
        """So many for each of this process's share of the prompts, by the prompt's index.

        An answer's draws follow from its place in the run, and not from who writes it.
        """
        job, requests = setting.job, dict[int, list[Request]]()
        how = Sampling(self.temperature, like_transformers=False)
        for index in range(distributed.rank(), len(prompts), distributed.count()):
            prompt = prompts[index].tolist()
            room = min(self.max_tokens, job.max_length - len(prompt))
            place = np.random.SeedSequence([job.seed, 0 if step is None else step + 1, index])
            seeds = place.generate_state(count, np.uint64).tolist()
            requests[index] = [Request(prompt, room, replace(how, seed=seed)) for seed in seeds]
        if waiting := [request for own in requests.values() for request in own]:
            engine = Engine(setting.network, job.chat.stop_tokens, _rows(setting, waiting))
            with evaluating(setting.network):
                for _ in engine.run(waiting):
                    pass
        return {index: [*map(_example, own)] for index, own in requests.items()}


def _rows(setting: Setting, requests: list[Request]) -> int:
    network = setting.network
    length = max(len(request.prompt) + request.max_tokens for request in requests)
    row_bytes = 2 * length * cached_token_bytes(network.config, network.compute)  # as it grows
    most = _ROWS if network.compute.device.type == "cpu" else _GPU_ROWS
    return max(1, min(most, len(requests), setting.free_bytes // max(1, row_bytes)))


def _example(request: Request) -> Example:
    tokens = np.array([*request.prompt, *request.tokens], np.int32)
    return Example(tokens, np.arange(len(tokens)) >= len(request.prompt), cut=not request.stopped)
