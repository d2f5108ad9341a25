"""torch's optimizers by name, and clipping."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from afinar.errors import InputError, choose

if TYPE_CHECKING:
    import torch

_CLASSES = {"adamw": "AdamW", "adam": "Adam", "sgd": "SGD"}


def optimizer(
    name: str,
    module: "torch.nn.Module",
    *,
    lr: float,
    weight_decay: float = 0.0,
    lora_plus: float = 1.0,
) -> "torch.optim.Optimizer":
    """torch's `adamw`, `adam` or `sgd`, for the module's parameters that require a gradient.

    Weight decay spares vectors: biases, norms and DoRA's magnitudes. LoRA's B factors learn
    `lora_plus` times as fast as the rest (Hayou et al. 2024, "LoRA+").
    """
    import torch

    make = getattr(torch.optim, choose(_CLASSES, name, "optimizer"))
    alike: dict[tuple[float, float], list[torch.Tensor]] = {}
    for key, parameter in module.named_parameters():
        if parameter.requires_grad:
            ratio = lora_plus if "lora_B" in key else 1.0
            decay = weight_decay if parameter.ndim > 1 else 0.0
            alike.setdefault((ratio, decay), []).append(parameter)
    if not alike:
        raise InputError("None of the module's parameters requires a gradient.")
    if all(ratio != lora_plus for ratio, _ in alike):
        raise InputError("lora_plus is for LoRA's B factors, and no name holds 'lora_B'.")
    groups: list[dict[str, Any]] = [
        {"params": parameters, "lr": lr * ratio, "lr_ratio": ratio, "weight_decay": decay}
        for (ratio, decay), parameters in alike.items()
    ]
    made: torch.optim.Optimizer = make(groups, lr=lr, fused=True)
    return made


def clip_gradients(parameters: Iterable["torch.Tensor"], max_norm: float | None) -> "torch.Tensor":
    """Scale the gradients down until their joint norm is at most `max_norm`, if there is one.

    Returns the norm that they had. It stays on their device, so nothing waits for a GPU.
    """
    import torch

    moved = [parameter for parameter in parameters if parameter.grad is not None]
    norm = torch.nn.utils.get_total_norm([p.grad for p in moved if p.grad is not None])
    if max_norm is not None:
        torch.nn.utils.clip_grads_with_norm_(moved, max_norm, norm)
    return norm
