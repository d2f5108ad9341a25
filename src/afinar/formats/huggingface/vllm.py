"""What vLLM asks of a compressed-tensors folder, beyond what transformers does.

These rules are read from its source and those of its Marlin kernels.
"""

from collections import defaultdict
from collections.abc import Mapping

from afinar.codecs.fp8 import Fp8
from afinar.codecs.integer_grid import Grid

_BITS, _GROUP_SIZES = (4, 8), (32, 64, 128)
_FUSED = {"q_proj": "qkv", "k_proj": "qkv", "v_proj": "qkv", "gate_proj": "mlp", "up_proj": "mlp"}
"""The layers that it runs as one, and so in one scheme."""


def is_fused(module: str) -> bool:
    return module.rpartition(".")[2] in _FUSED


def warnings(grids: Mapping[str, Grid | Fp8], skipped: list[str]) -> list[str]:
    """`grids` is by module, and `skipped` are the modules that are not quantized."""
    reasons = dict.fromkeys(filter(None, map(_objection, grids.values())))
    fellows = defaultdict(set)
    for module in (*grids, *skipped):
        block, _, leaf = module.rpartition(".")
        if leaf in _FUSED:
            fellows[block, _FUSED[leaf]].add(grids[module].name if module in grids else None)
    if block := next((block for (block, _), schemes in fellows.items() if len(schemes) > 1), ""):
        reasons[f"one type for q, k and v and one for gate and up, unlike in {block}"] = None
    if not reasons:
        return []
    return [f"transformers loads this folder, but vLLM will not: it needs {'; '.join(reasons)}."]


def _objection(grid: Grid | Fp8) -> str | None:
    if isinstance(grid, Fp8):
        return None
    if grid.bits not in _BITS:
        return f"4 or 8 bits, not {grid.bits}"
    if grid.granularity == "tensor":
        return "a scale for each row or group, not each tensor"
    if grid.group_size not in (None, *_GROUP_SIZES):
        return f"groups of 32, 64 or 128, not {grid.group_size}"
    return None
