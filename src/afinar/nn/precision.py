"""The arithmetic that a frozen network runs in."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from afinar.autograd import int16
from afinar.autograd.frozen import Dense, Frozen
from afinar.errors import InputError, choose


@dataclass(frozen=True)
class Precision:
    name: str
    activations: torch.dtype
    freeze: Callable[[torch.Tensor], Frozen]


FLOAT32 = Precision("float32", torch.float32, Dense)
BFLOAT16 = Precision("bfloat16", torch.bfloat16, Dense)
INT16 = Precision("int16", torch.float32, int16.Int16)


def choose_precision(name: str, own_decoder: bool) -> Precision:
    """The precision of that name; `auto` is the fastest on this processor."""
    abilities = torch.cpu.get_capabilities()
    if name == "auto":
        if any(abilities.get(feature) for feature in ("avx512_bf16", "amx_bf16")):
            return BFLOAT16
        return INT16 if own_decoder and int16.is_fastest() else FLOAT32
    precision = choose({row.name: row for row in (FLOAT32, BFLOAT16, INT16)}, name, "dtype")
    if precision is INT16 and not (own_decoder and abilities.get("avx2")):
        raise InputError("int16 products need a processor with AVX2 and a Llama-family model.")
    return precision
