"""The models that a student learns from.

A teacher's logits are far too large to keep. Its head's inputs are about a hundredth of that, and
give the logits again for one matrix multiplication.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from afinar.adapters.classifiers import is_classifier
from afinar.checkpoint import Checkpoint
from afinar.data.packing import pack
from afinar.data.store import Groups
from afinar.errors import InputError
from afinar.nn.head import Head
from afinar.nn.inference import InferencePlan
from afinar.nn.loading import load_tokenizer
from afinar.nn.network import Network
from afinar.nn.precision import Compute, choose_compute
from afinar.objectives.divergence import joined
from afinar.objectives.protocol import Job


def plan_teacher(teacher: Checkpoint, job: Job, longest: int) -> InferencePlan:
    """Refuses one that cannot read the student's rows."""
    if is_classifier(teacher):
        raise InputError(f"The teacher {teacher.name} is a classifier, and writes no text.")
    plan = InferencePlan(teacher, _compute(teacher, job.compute))
    ours, theirs = (
        {index: token for token, index in tokenizer.get_vocab().items()}
        for tokenizer in (job.chat.tokenizer, load_tokenizer(teacher))
    )
    # A token that only the teacher has is like a row of padding: the student never writes it.
    for index in sorted(index for index in ours if index < (job.chat.vocabulary or len(ours))):
        known = theirs.get(index) if index < plan.config.vocab_size else None
        if known != ours[index]:
            found = "absent" if known is None else repr(known)
            raise InputError(
                f"The teacher {teacher.name} has another vocabulary: token {index} is "
                f"{ours[index]!r} for the student, and {found} for it. To learn from its text, "
                "answer the prompts with `afinar generate`, and train on that."
            )
    if longest > (context := getattr(plan.config, "max_position_embeddings", None) or longest):
        raise InputError(f"The teacher {teacher.name} reads {context} tokens. Lower --max-length.")
    return plan


def _compute(teacher: Checkpoint, student: Compute) -> Compute:
    """The student's, but a quantized teacher stays as small as it is stored, which bytes forbid."""
    if student.automatic and not student.integer_bits:
        return choose_compute(str(student.device))  # it is frozen, even if the student is not
    return student.precise() if any(tensor.encoding for tensor in teacher.values()) else student


def states_of(networks: Sequence[Network]) -> Callable[[Groups], Tensor]:
    """Gives the inputs of all their heads, side by side."""

    @torch.no_grad()
    def states(groups: Groups) -> Tensor:
        packed = pack(groups.examples, groups.sizes)
        return torch.cat([network.hidden(packed) for network in networks], 1)

    return states


@dataclass(frozen=True)
class Heads:
    heads: Sequence[Head]
    weights: Sequence[float]
    vocabulary: int
    """The rows that the student and every teacher have."""

    def logits(self, states: Tensor) -> Tensor:
        """The teachers' weighted mean."""
        inputs = states.split([head.inputs for head in self.heads], 1)
        each = [
            joined(head.logits(own.contiguous()))[:, : self.vocabulary]
            for head, own in zip(self.heads, inputs, strict=True)
        ]
        if len(each) == 1:
            return each[0]
        shares = (weight / sum(self.weights) for weight in self.weights)
        return torch.stack([*map(Tensor.mul, each, shares)]).sum(0)
