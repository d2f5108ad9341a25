"""How much memory a network may use on its device."""

import torch

from afinar import distributed
from afinar.memory import MemoryLimit, memory_limit


def device_memory(device: torch.device) -> MemoryLimit:
    if device.type == "cuda":
        return MemoryLimit(torch.cuda.get_device_properties(device).total_memory, f"{device} has")
    if device.type == "mps":
        return MemoryLimit(torch.mps.recommended_max_memory(), "this Mac's GPU may use")
    return memory_limit(distributed.count_on_this_machine())
