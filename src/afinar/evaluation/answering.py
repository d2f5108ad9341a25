"""A model's answers to a file's rows, judged as they come. Processes share out the rows."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace

import torch

from afinar import distributed, progress
from afinar.data.chat import Chat
from afinar.data.packing import pack
from afinar.data.reasoning import THINK
from afinar.data.rows import Row
from afinar.data.store import Example
from afinar.errors import InputError
from afinar.evaluation.metrics import CHOICE
from afinar.evaluation.questions import Judges, candidates, judge_row
from afinar.evaluation.records import Judged
from afinar.generation.jobs import Decoding, answer_rows
from afinar.generation.text import Answerer
from afinar.nn.network import Network


def judge_rows(
    answerer: Answerer, rows: Sequence[Row], judges: Judges, decoding: Decoding, label: str
) -> list[Judged]:
    own, done = rows[distributed.rank() :: distributed.count()], {}

    def finish(index: int, text: str | None, finished: bool) -> None:
        choice = (
            _likeliest(answerer.network, answerer.chat, own[index]) if CHOICE in judges else None
        )
        if text is not None:
            text = with_opening(answerer.chat, answerer.chat.question(own[index]), text)
        place = distributed.rank() + index * distributed.count()
        done[place] = judge_row(own[index], text, finished, choice, judges)

    if judges.keys() == {CHOICE}:
        with progress.task(label, len(own), "rows") as task:
            for index in range(len(own)):
                finish(index, None, True)
                task.advance()
    else:
        for index, answer in answer_rows(answerer, own, len(own), decoding, label):
            finish(index, answer.text, answer.finished)
    gathered = ChainMap(*distributed.gather(done))
    return [gathered[index] for index in range(len(rows))]


def with_opening(chat: Chat, prompt: list[int], answer: str) -> str:
    """With the tag that opens reasoning, if the prompt ends in it. An answer that is cut off would
    have no tag at all."""
    opens = chat.tokenizer.decode(prompt[-8:]).rstrip().endswith(THINK.opener.strip())
    return THINK.opener + answer if opens else answer


@torch.no_grad()
def _likeliest(network: Network, chat: Chat, row: Row) -> str:
    """The candidate that the model is likeliest to write, with its end token."""
    texts = candidates(row)[0]
    answered = tuple([*row.messages[:-1], {"role": "assistant", "content": text}] for text in texts)
    try:
        sequences = [[*each][-1] for each in chat.encode(replace(row, alternatives=answered))]
    except InputError as error:
        raise InputError(f"{row.place}: {error}") from None
    examples = [Example(*sequence) for sequence in sequences]
    packed = pack(examples)
    log_probs = network.log_probs(network.hidden(packed), packed.targets)
    sums = [part.sum() for part in log_probs.split([example.targets for example in examples])]
    return texts[int(torch.stack(sums).argmax())]
