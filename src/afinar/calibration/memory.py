"""Refusing a calibration that cannot fit, before any weight is read."""

from torch import empty
from torch.nn import Module, Parameter

from afinar.calibration.layered import stages_of
from afinar.calibration.windows import Calibration
from afinar.checkpoint import Checkpoint
from afinar.nn.experts import expert_layers
from afinar.nn.loading import skeleton_of
from afinar.nn.memory import device_memory


def check_memory(
    model: Checkpoint, calibration: Calibration, *, hessians: int, runs: float = 1, copies: int = 1
) -> None:
    """`hessians` is how many matrices of that size the method holds at once, `runs` how many
    times each token goes through the model, and `copies` how many numbers it holds for each of a
    layer's weights. All is float32, and only the large parts count."""
    skeleton = skeleton_of(model)
    for name, layer in expert_layers(model, skeleton).items():  # they are read one at a time
        for key, stack in layer.items():
            one = Parameter(empty(stack.shape[1:], device="meta"))
            setattr(skeleton.get_submodule(name), key, one)
    embedding, *layers = stages_of(skeleton)
    head = skeleton.get_output_embeddings()
    staged = {weight for stage in (embedding, *layers, head) for weight in stage.parameters()}
    resident = sum(weight.numel() for weight in skeleton.parameters() if weight not in staged)
    hidden = next(embedding.parameters()).shape[1]
    matrices = [weight for layer in layers for weight in layer.parameters() if weight.ndim == 2]
    widest = max((weight.shape[1] for weight in matrices), default=hidden)
    # Every token waits at a linear layer with its residual, its norm's output and that input.
    waiting = runs * calibration.tokens * (2 * hidden + widest)
    largest = copies * max(map(_size, layers), default=0)
    peak = resident + largest + max(waiting + hessians * widest**2, _size(head))
    device_memory(calibration.compute.device).require(
        int(4 * peak),
        f"Calibrating {model.name}",
        "Lower --calibration-tokens, or go without --calibrate, which needs almost none.",
    )


def _size(module: Module) -> int:
    """Experts that run in their own code are there twice while they are put together."""
    return sum(weight.numel() * (2 if weight.ndim == 3 else 1) for weight in module.parameters())
