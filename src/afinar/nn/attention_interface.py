"""Our attention inside a transformers module, through its registries of attention and masks.

A module runs either padded rows, with torch's attention, or a pack as one long row, with ours. In
the second case its "mask" is a `_Packed`, which the layers hand on to attention untouched.

Masks are built without reading a value from the device, since on a GPU each read makes the host
wait. Given no padding mask, transformers reads the positions to see whether rows are packed; given
one, it reads that to see whether anything is padded. So it always gets one, and the functions here
know the answer beforehand.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from afinar.autograd.attention import packed_attention
from afinar.nn.configs import has_fixed_rotation
from afinar.nn.kv_cache import Attend

_CAUSAL, _PADDED, _ONE_ROW = "afinar_causal", "afinar_padded", "afinar_one_row"
_ATTENDING_LAYERS = {"full_attention", "sliding_attention"}
_NOT_OURS = ("softcap", "s_aux", "position_bias", "indices")

_attend: ContextVar[Attend | None] = ContextVar("attend", default=None)


@dataclass(frozen=True)
class _Packed:
    attend: Attend
    window: int


def install(module: Any, causal: bool) -> None:
    name, mask = (_CAUSAL, _causal_mask) if causal else (_PADDED, _padded_mask)
    _install(module, name, _attention, mask)


def install_for_one_row(module: Any) -> None:
    """For a module that is only ever given one whole row, and cannot be tried beforehand."""
    _install(module, _ONE_ROW, _one_row, sdpa_mask)


def _install(module: Any, name: str, attention: Any, mask: Any) -> None:
    """A model with an attention of its own keeps it."""
    if module.config._attn_implementation == "sdpa":
        AttentionInterface.register(name, attention)
        AttentionMaskInterface.register(name, mask)
        module.set_attn_implementation(name)


def can_pack(module: Any) -> bool:
    """Whether tokens meet only in attention, and know their places only from `position_ids`."""
    config, convolutions = module.config.get_text_config(), torch.nn.Conv1d
    return (
        config._attn_implementation == _CAUSAL
        and module._supports_attention_backend
        and set(getattr(config, "layer_types", None) or ()) <= _ATTENDING_LAYERS
        and not getattr(config, "attention_chunk_size", None)
        and getattr(config, "is_causal", True)
        and has_fixed_rotation(config)
        and not any(isinstance(part, convolutions) for part in module.get_decoder().modules())
    )


@contextmanager
def attending_with(attend: Attend) -> Iterator[None]:
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def _causal_mask(**settings: Any) -> Any:
    if attend := _attend.get():
        return _Packed(attend, settings.get("local_size") or 0)
    # No token sees the padding after it. With no mask for it, the fastest kernel can be used.
    settings["attention_mask"] = None
    return sdpa_mask(**settings)


def _padded_mask(**settings: Any) -> Any:
    settings.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    return sdpa_mask(**settings)


def _attention(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **settings: Any
) -> Any:
    """The inputs are [rows, heads, tokens, d], and the result is [rows, tokens, heads, d]."""
    q, k, v, mask = query, key, value, attention_mask
    if not isinstance(mask, _Packed):
        if _attend.get():
            raise NotImplementedError("this layer has a mask of its own")
        return sdpa_attention_forward(layer, q, k, v, mask, **settings)
    if not _is_plain(layer, k, v, settings):
        raise NotImplementedError("this layer's attention is not ours")
    q, k, v = (x.squeeze(0).transpose(0, 1).to(v.dtype) for x in (q, k, v))
    scale = settings.get("scaling") or q.shape[2] ** -0.5
    out = mask.attend(q, k, v, scale, mask.window, settings.get("dropout", 0.0))
    return out.contiguous()[None], None


def _one_row(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **settings: Any
) -> Any:
    """transformers makes no mask where a causal one would do."""
    if attention_mask is not None or not _is_plain(layer, key, value, settings):
        return sdpa_attention_forward(layer, query, key, value, attention_mask, **settings)
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return packed_attention(q, k, v, [0, len(q)], settings.get("scaling"))[None], None


def _is_plain(layer: Any, k: Tensor, v: Tensor, settings: dict[str, Any]) -> bool:
    has_more = any(settings.get(name) is not None for name in _NOT_OURS)
    is_causal = getattr(layer, "is_causal", True) and settings.get("is_causal") is not False
    return is_causal and k.shape == v.shape and not has_more
