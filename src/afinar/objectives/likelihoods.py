"""How likely a network, or its reference, finds each of some answers."""

from collections.abc import Callable

import torch
from torch import Tensor

from afinar.data.packing import pack
from afinar.data.store import Groups
from afinar.kernels.devices import send
from afinar.nn.network import Network
from afinar.nn.reference import as_it_is_now


def log_probs(network: Network, groups: Groups, temperature: float = 1.0) -> Tensor:
    """Of each supervised token. What the sequences of a group begin with is computed once."""
    packed = pack(groups.examples, groups.sizes)
    return network.log_probs(network.hidden(packed), packed.targets, temperature)


def reference_of(network: Network, temperature: float = 1.0) -> Callable[[Groups], Tensor]:
    """`log_probs` under the network as it is now, however it is trained later."""
    as_it_was = as_it_is_now(network)

    def score(groups: Groups) -> Tensor:
        with as_it_was():
            return log_probs(network, groups, temperature)

    return score


def by_answer(by_token: Tensor, groups: Groups) -> Tensor:
    """The sum for each sequence."""
    return torch.stack([own.sum() for own in by_token.split(groups.examples.targets.tolist())])


def per_answer_token(sums: Tensor, groups: Groups) -> Tensor:
    return sums / send(torch.from_numpy(groups.examples.targets), sums.device)


def preference_metrics(margins: Tensor) -> dict[str, Tensor]:
    """Summed over pairs. A margin is the chosen answer's reward less the rejected one's."""
    return {"accuracy": (margins > 0).sum(), "margin": margins.sum()}
