"""The one place where an operation's back end is chosen."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from afinar import progress
from afinar.checkpoint import Array
from afinar.kernels.cpu import cached_attention as cpu_cached
from afinar.kernels.cpu import logits as cpu_logits
from afinar.kernels.cpu import nf4 as cpu_nf4
from afinar.kernels.cpu.attention import FusedAttention
from afinar.kernels.cpu.dropout import FusedDropout
from afinar.kernels.cpu.lora import FusedLoraLinear
from afinar.kernels.cpu.pointwise import FusedGelu, FusedRmsNorm, FusedRotate, FusedSwiGlu
from afinar.kernels.cpu.rounding import round_block
from afinar.kernels.cpu.tiles import COLUMNS
from afinar.kernels.frozen import Frozen
from afinar.kernels.gpu.launch import or_plain
from afinar.kernels.plain import logits, nf4
from afinar.kernels.plain.attention import Attention
from afinar.kernels.plain.cached_attention import cached_attention
from afinar.kernels.plain.lora import LoraLinear
from afinar.kernels.plain.padded_attention import padded_attention
from afinar.kernels.plain.pointwise import RmsNorm, Rotate, SwiGlu
from afinar.kernels.segments import Segments
from afinar.kernels.tape import taped


@dataclass(frozen=True)
class Backend:
    """An implementation of each operation. Its callers have checked the shapes."""

    attention: Callable[[Tensor, Tensor, Tensor, Segments, float, float], Tensor]
    cached_attention: Callable[[Tensor, Tensor, Tensor, Tensor, Array, float, int], Tensor]
    lora_linear: Callable[[Tensor, Frozen, Tensor, Tensor, list[int], Tensor | None], Tensor]
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    swiglu: Callable[[Tensor], Tensor]
    gelu: Callable[[Tensor], Tensor]
    dropout: Callable[[Tensor, float], Tensor]
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor]
    exponentiate: Callable[[Tensor], tuple[Tensor, Tensor]]
    decode_nf4: Callable[[Tensor, Tensor, Tensor, torch.dtype], Tensor]
    round_block: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, int, Tensor | None], Tensor] = (
        round_block
    )
    multiple: int = 1
    """What the widths of its matrices must be multiples of."""
    chunk_logits: int = 7_500_000
    """How many logits to hold at once. As float32, the heap still recycles so many."""
    takes_bfloat16_logits: bool = False
    """Whether they should reach `exponentiate` as they are, and not as a float32 copy."""


def _plain_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, dropout: float
) -> Tensor:
    if dropout:
        return padded_attention(q, k, v, segments, scale, dropout)
    out: Tensor = Attention.apply(q, k, v, segments, scale)
    return out


PLAIN = Backend(
    attention=_plain_attention,
    cached_attention=cached_attention,
    lora_linear=taped(LoraLinear),
    rms_norm=taped(RmsNorm),
    swiglu=taped(SwiGlu),
    gelu=partial(torch.nn.functional.gelu, approximate="tanh"),
    dropout=torch.nn.functional.dropout,
    rotate=taped(Rotate),
    exponentiate=logits.exponentiate,
    decode_nf4=nf4.decode,
)
PLAIN_GPU = replace(PLAIN, attention=padded_attention, chunk_logits=1 << 27)
NUMBA = Backend(
    attention=taped(FusedAttention),
    cached_attention=cpu_cached.cached_attention,
    lora_linear=taped(FusedLoraLinear),
    rms_norm=taped(FusedRmsNorm),
    swiglu=taped(FusedSwiGlu),
    gelu=taped(FusedGelu),
    dropout=taped(FusedDropout),
    rotate=taped(FusedRotate),
    exponentiate=cpu_logits.exponentiate,
    decode_nf4=cpu_nf4.decode,
    multiple=COLUMNS,
)


def fused_gpu() -> Backend:
    """It imports Triton, which comes with torch's CUDA builds for Linux."""
    from afinar.kernels.gpu import attention, logits, nf4, pointwise, rounding

    plain = PLAIN_GPU
    packed = or_plain("attention", attention.FusedAttention, padded_attention)

    def attend(
        q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, dropout: float
    ) -> Tensor:
        if dropout:
            return padded_attention(q, k, v, segments, scale, dropout)
        return packed(q, k, v, segments, scale)

    return replace(
        plain,
        attention=attend,
        cached_attention=or_plain("cached attention", attention.cached_attention, cached_attention),
        rms_norm=or_plain("RMSNorm", pointwise.FusedRmsNorm, plain.rms_norm),
        swiglu=or_plain("SwiGLU", pointwise.FusedSwiGlu, plain.swiglu),
        rotate=or_plain("rotation", pointwise.FusedRotate, plain.rotate),
        exponentiate=or_plain("softmax", logits.exponentiate, plain.exponentiate),
        decode_nf4=or_plain("NF4 decoder", nf4.decode, plain.decode_nf4),
        round_block=or_plain("rounding", rounding.round_block, plain.round_block),
        takes_bfloat16_logits=True,
    )


@functools.cache
def _cuda_backend(device: torch.device) -> Backend:
    why = "they need an Ampere GPU or a later one"
    if torch.cuda.get_device_capability(device) >= (8, 0):
        try:
            return fused_gpu()
        except ImportError as error:
            why = f"they need Triton ({error})"
    progress.say(f"The plain operations run on {device}, and not the fused ones: {why}")
    return PLAIN_GPU


def backend_for(*tensors: Tensor, widths: Iterable[int] = ()) -> Backend:
    """The fastest that takes these tensors, in matrices of these widths."""
    if not (first := tensors[0]).is_cpu:
        has_kernels = first.is_cuda and first.dtype != torch.float64
        return _cuda_backend(first.device) if has_kernels else PLAIN_GPU
    for tensor in tensors:
        if tensor.dtype != torch.float32:
            return PLAIN
    return PLAIN if math.gcd(*widths) % NUMBA.multiple else NUMBA
