"""An adapter from SmolLM2-135M-Instruct and its base, beside mergekit-extract-lora."""

from functools import partial

from benchmarks.harness import Contender, Setup
from benchmarks.tools import AFINAR, peer_program


def against_mergekit(rank: int, setup: Setup) -> list[Contender]:
    """mergekit stores embeddings and norms whole, so afinar does too."""
    base = setup.hub_model("HuggingFaceTB/SmolLM2-135M")
    model = setup.hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    output = setup.output / "adapter"
    ours = [*AFINAR, "extract", model, "--base", base, "--rank", str(rank), "-o", output]
    theirs = [peer_program("mergekit-extract-lora"), "--model", model, "--base-model", base]
    return [
        Contender("afinar", [[*ours, "--save-modules", "--no-sync"]], warm_up=True),
        Contender(
            "mergekit", [[*theirs, "--max-rank", str(rank), "--out-path", output, "--quiet"]]
        ),
    ]


CASES = {"extract": partial(against_mergekit, 16), "extract-128": partial(against_mergekit, 128)}
