"""Operations with hand-derived backward passes, on PyTorch's tape."""

from afinar.autograd.attention import packed_attention
from afinar.autograd.lora import linear, lora_linear
from afinar.autograd.loss import Scores, linear_cross_entropy
from afinar.autograd.pointwise import rms_norm, rotate, swiglu
from afinar.autograd.quantized import Nf4Weight, fake_quantize

__all__ = [
    "Nf4Weight",
    "Scores",
    "fake_quantize",
    "linear",
    "linear_cross_entropy",
    "lora_linear",
    "packed_attention",
    "rms_norm",
    "rotate",
    "swiglu",
]
