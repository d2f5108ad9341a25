"""Attention masks that transformers builds without reading a value from the device.

On a GPU each such read makes the host wait. Given no padding mask, transformers reads the positions
to see whether rows are packed; given one, it reads that to see whether anything is padded. So it
always gets one, and the functions here know the answer beforehand.
"""

from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask


def _causal(**settings: Any) -> Any:
    """No token sees the padding after it. With no mask for it, the fastest kernel can be used."""
    settings["attention_mask"] = None
    return sdpa_mask(**settings)


def _padded(**settings: Any) -> Any:
    settings.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    return sdpa_mask(**settings)


def mask_without_waiting(module: Any, causal: bool) -> None:
    """For rows that are padded on the right. A model with an attention of its own keeps it."""
    if module.config._attn_implementation != "sdpa":
        return
    name, mask = ("afinar_causal", _causal) if causal else ("afinar_padded", _padded)
    AttentionInterface.register(name, sdpa_attention_forward)
    AttentionMaskInterface.register(name, mask)
    module.set_attn_implementation(name)
