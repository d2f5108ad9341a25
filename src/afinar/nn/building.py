"""Choosing how a model is run."""

from collections.abc import Collection

from afinar.adapters.classifiers import is_classifier
from afinar.checkpoint import Checkpoint
from afinar.nn import decoder, sharding
from afinar.nn.loading import skeleton_of
from afinar.nn.lora import Lora
from afinar.nn.network import Network
from afinar.nn.precision import Compute
from afinar.nn.swapping import hollow_module, swapped_module
from afinar.nn.token_rows import TokenRows
from afinar.nn.transformers_network import TransformersNetwork


def build_network(
    model: Checkpoint,
    compute: Compute,
    lora: Lora | None = None,
    whole: Collection[str] = (),
    *,
    sharded: bool = False,
    token_rows: TokenRows | None = None,
) -> Network:
    """Our own decoder where it is known to be equal, and transformers' module elsewhere.

    The parameters named in `whole` are trained too, as `module.NAME`. The network starts in
    evaluation mode.
    """
    lora, classifies = lora or {}, is_classifier(model)
    network: Network
    if sharded:
        module, unread = hollow_module(model, compute, lora, whole)
        network = TransformersNetwork(module, compute, lora, classifies=classifies, sharded=True)
    elif not whole and decoder.fits(model, skeleton := skeleton_of(model)):
        network = decoder.Decoder(model, skeleton, compute, lora).eval()
    else:
        module = swapped_module(model, compute, lora, whole)
        network = TransformersNetwork(module, compute, lora, classifies=classifies)
    if token_rows:
        network.train_tokens(token_rows)
    if sharded:
        sharding.shard(network, {f"module.{name}": each for name, each in unread.items()}, compute)
    return network
