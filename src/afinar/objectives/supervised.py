"""Supervised fine-tuning: the mean of −log p(token | those before it) over the answers' tokens."""

from afinar.checkpoint import Array
from afinar.data.packing import pack
from afinar.data.store import Groups
from afinar.nn.network import Network
from afinar.objectives.protocol import Batch, Loss, Objective, Prepare, Setting


class Supervised(Objective):
    def start(self, setting: Setting) -> Prepare:
        return lambda groups, _: supervised_batch(setting.network, groups)


def supervised_batch(network: Network, groups: Groups) -> Batch:
    tokens = int(groups.examples.targets.sum())

    def loss(indices: Array) -> Loss:
        packed = pack(groups.select(indices).examples)
        return Loss(-network.log_probs(network.hidden(packed), packed.targets).sum()) * (1 / tokens)

    return Batch(groups, loss)
