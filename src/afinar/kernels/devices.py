"""Moving small tensors to a GPU without making the host wait for it."""

import torch
from torch import Tensor


def send(x: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda" and x.is_cpu:
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)
