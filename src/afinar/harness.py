"""Any afinar model, as a model for lm-evaluation-harness. It needs `pip install lm_eval`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from afinar.api.generator import Generator
from afinar.api.require_torch import require_torch
from afinar.data.store import Example, Examples
from afinar.errors import InputError
from afinar.evaluation.scoring import predictor, score
from afinar.generation.sampling import Sampling
from afinar.generation.text import Ask

_DEFAULT_LENGTH, _DEFAULT_ANSWER_TOKENS = 2048, 256  # as the harness's own back ends have them


@register_model("afinar")
class HarnessModel(TemplateLM):  # type: ignore[misc]
    def __init__(self, model: Any, *, max_length: int | None = None, **options: Any) -> None:
        """`options` are those of `afinar.Generator`."""
        super().__init__()
        if "parse_special" in options:
            raise InputError("parse_special has no effect: the harness writes whole prompts.")
        generator = Generator(model, **options)
        self._generator, self._name = generator, generator._plan.model.name
        self.tokenizer, config = generator._chat.tokenizer, generator._plan.config
        self.max_length = max_length or getattr(config, "max_position_embeddings", _DEFAULT_LENGTH)

    @property
    def eot_token_id(self) -> int:
        return self._generator._chat.stop_tokens[0]

    @property
    def prefix_token_id(self) -> int:
        start: int | None = self.tokenizer.bos_token_id
        return self.eot_token_id if start is None else start

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return list(self.tokenizer.encode(string, add_special_tokens=add_special_tokens))

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        ending = {
            "add_generation_prompt": add_generation_prompt,
            **self._generator._chat.style.arguments,
        }
        ending["continue_final_message"] = not add_generation_prompt
        return str(self.tokenizer.apply_chat_template(chat_history, tokenize=False, **ending))

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        def example(context: list[int], continuation: list[int]) -> Example:
            tokens = np.array([*context, *continuation][-self.max_length - 1 :], np.int32)
            if not 0 < len(continuation) < len(tokens):
                raise InputError(f"A continuation must have 1 to {self.max_length} tokens.")
            return Example(tokens, np.arange(len(tokens)) >= len(tokens) - len(continuation))

        examples = Examples.of(example(*request[1:]) for request in requests)
        with require_torch():
            network = self._generator._network
            device = network.compute.device
            rows = score(predictor(network), examples, "Scoring", device) if requests else []
        return [(-row.loss, bool(row.exact)) for row in rows]

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        def total(text: str) -> float:
            tokens = self.tok_encode(text)
            windows = get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1)
            pairs = [(None, *make_disjoint_window(window)) for window in windows]
            return sum(log_prob for log_prob, _ in self._loglikelihood_tokens(pairs))

        return [total(*request.args) for request in requests]

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        asks = [self._ask(index, *request.args[:2]) for index, request in enumerate(requests)]
        longest = max((len(ask.prompt) + ask.max_tokens for ask in asks), default=0)
        with require_torch():
            answers = dict(self._generator._ready(len(asks), longest).answers(enumerate(asks)))
        texts = [answers[index].text for index in range(len(answers))]
        for token in self.tokenizer.all_special_tokens:  # the harness decodes without them
            texts = [text.replace(token, "") for text in texts]
        return texts

    def _ask(self, index: int, context: str, given: dict[str, Any]) -> Ask:
        settings = dict(normalize_gen_kwargs(given, _DEFAULT_ANSWER_TOKENS))
        stops, limit = settings.pop("until"), settings.pop("max_gen_toks")
        settings["temperature"] = settings.get("temperature", 1.0) * settings.pop("do_sample")
        if unknown := settings.keys() - Sampling.__dataclass_fields__.keys():
            raise InputError(f"afinar cannot generate with {', '.join(sorted(unknown))}.")
        prompt = self.tok_encode(context)[-(self.max_length - limit) :]
        return Ask(prompt, limit, Sampling(**settings).for_row(index), [*filter(None, stops)])
