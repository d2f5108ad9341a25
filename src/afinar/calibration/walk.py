"""One forward pass over all the calibration windows, which stops at each linear layer.

Each window runs the model's own code, and waits at a linear layer until all have come. The caller
then sees the layer's inputs, and may replace its weight before they go on. So each weight is
fitted to the changed model before it, no layer runs twice, and no architecture needs its own code.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module
from transformers.pytorch_utils import Conv1D

from afinar import progress
from afinar.calibration import experts, skipping
from afinar.calibration.journal import Journal
from afinar.calibration.layered import Layered
from afinar.calibration.linear import Linear
from afinar.calibration.lockstep import Lockstep, wait
from afinar.calibration.statistics import STRIDE, Inputs
from afinar.calibration.windows import Calibration
from afinar.checkpoint import Checkpoint
from afinar.checkpoint.heap import keeping_freed_memory
from afinar.errors import InputError

Watcher = Callable[[int, Tensor, Tensor], None]
"""Takes a decoder layer's number, and one window's hidden states before and after it."""


def walk(
    model: Checkpoint,
    calibration: Calibration,
    journal: Journal,
    *,
    watch: Watcher | None = None,
    watch_experts: experts.Watcher | None = None,
    with_original: bool = False,
) -> Iterator[Linear]:
    """The linear layers in the order that they run, with the head last.

    Of those that the `journal` has finished, some may come again, to be given their kept weights.
    `with_original` runs the unchanged model too, for `Inputs.drift`, unless it is a mixture. Each
    of an expert's matrices comes as a linear layer, unless there is a watcher.
    """
    layered = Layered(model, calibration.compute)
    layers = layered.stages[1:]
    if finished := journal.layers:
        progress.say(f"Resuming calibration after layer {min(finished, len(layers))}")
    if finished > len(layers):
        return
    if watch:
        for index, layer in enumerate(layers[finished:], finished):
            layer.register_forward_hook(partial(_show, watch, index))
    # A token that changes experts drifts far and at random, and least squares would fit that.
    with_original = with_original and not layered.experts
    runs = [partial(layered.run, window) for window in calibration.windows]
    with (
        keeping_freed_memory(),
        Lockstep(runs[::STRIDE] if with_original else []) as original,
        Lockstep(runs) as changed,
    ):
        through: Callable[[Module], Iterable[Linear]] = partial(experts.walk, layered, changed)
        if watch or watch_experts:
            through = partial(experts.watch, layered, changed, watch_experts)
        yield from _up_to_the_head(layered, journal, original, changed, through)
        if changed.place is not layered.head:
            raise InputError(
                f"{model.name} cannot be calibrated: it does not take every window through each "
                "of its linear layers once."
            )
    journal.finish(len(layers))
    # The head is the largest matrix, so it waits until the runs have let go of their memory.
    name = layered.linears[layered.head]
    inputs = Inputs(changed.values, original.values, calibration.compute, name)
    yield Linear(name, inputs, False, True, partial(layered.read, name))
    journal.finish(len(layers) + 1)


def _up_to_the_head(
    layered: Layered,
    journal: Journal,
    original: Lockstep,
    changed: Lockstep,
    through_experts: Callable[[Module], Iterable[Linear]],
) -> Iterator[Linear]:
    stages, unseen, inputs = layered.stages, dict(layered.linears), None
    for stop in {*stages, *unseen}:
        stop.register_forward_pre_hook(lambda module, given: wait(module, *given[:1]))
    del unseen[layered.head]
    experts.stop_at(mixtures := set(layered.experts))
    layers, (skipped, states) = stages[1:], journal.states()
    chain = skipping.Chain(layers)
    skipping.skip(layers[:skipped])

    def enter(stage: Module) -> None:
        done, waiting = stages.index(stage) - 1, [*changed.values, *original.values]
        if skipped and done == skipped:
            skipping.restore(waiting, states)
        elif done > skipped:
            journal.finish(done, waiting if chain.is_plain else ())
            task.advance(journal.layers - task.done)
        if stage not in layers[:skipped]:
            layered.load(stage)

    with progress.task("Calibrating", len(layers), "layers", journal.layers) as task:
        original.advance()
        changed.advance()
        while (stop := changed.place) in stages or stop in unseen or stop in mixtures:
            if stop not in unseen:
                if stop in mixtures:
                    mixtures.remove(stop)
                    yield from through_experts(stop)
                else:
                    enter(stop)
                original.advance()
                changed.advance()
                continue
            name = unseen.pop(stop)
            if inputs is None or inputs.windows[0] is not changed.values[0]:
                inputs = Inputs(changed.values, original.values, layered.compute, name)
            linear = Linear(name, inputs, isinstance(stop, Conv1D), False, stop.weight.detach)
            unchanged = linear.weight
            yield linear
            for windows, weight in ((original, unchanged), (changed, linear.weight)):
                if windows.values:
                    layered.use(stop, weight)
                    windows.advance()
        task.advance(len(layers) - task.done)


def _show(watch: Watcher, index: int, _: Any, given: tuple[Tensor, ...], result: Any) -> None:
    watch(index, given[0], result[0] if isinstance(result, tuple) else result)
