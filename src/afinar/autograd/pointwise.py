"""RMSNorm, activations, dropout and rotary embedding."""

from torch import Tensor

from afinar.kernels.backends import backend_for


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """x / √(mean(x²) + epsilon) · weight along the last axis (Zhang and Sennrich, 2019).

    x and the result are [..., width], and weight is [width].
    """
    if weight.requires_grad or weight.shape != x.shape[-1:]:
        return rms_norm(x, weight.new_ones(x.shape[-1]), epsilon) * weight
    y = backend_for(x, weight).rms_norm(_rows(x), weight, epsilon)
    return y if x.ndim == 2 else y.view(x.shape)


def swiglu(gate_and_up: Tensor) -> Tensor:
    """gate · sigmoid(gate) · up (Shazeer, "GLU Variants Improve Transformer", 2020).

    The input is [..., 2 × width], with the gate first. The result is [..., width].
    """
    *leading, both = gate_and_up.shape
    if both % 2:
        raise ValueError(f"{list(gate_and_up.shape)} has no two halves")
    return backend_for(gate_and_up).swiglu(_rows(gate_and_up)).view(*leading, both // 2)


def gelu(x: Tensor) -> Tensor:
    """x/2 · (1 + tanh(√(2/π) · (x + 0.044715·x³))) (Hendrycks and Gimpel, 2016), for any shape."""
    return backend_for(x).gelu(_rows(x)).view(x.shape)


def dropout(x: Tensor, rate: float) -> Tensor:
    """Each value is 0 with this chance, and else divided by 1 − rate (Srivastava et al., 2014)."""
    return backend_for(x).dropout(_rows(x), rate).view(x.shape)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """(x₁·cos − x₂·sin, x₂·cos + x₁·sin) for the halves of each head (Su et al., "RoFormer", 2021).

    x and the result are [tokens, heads, d]. cos and sin are [tokens, 1, d/2], or broadcast in any
    other way against a half of x.
    """
    if cos.requires_grad or sin.requires_grad:
        raise ValueError("rotate has no gradient for its angles: detach them")
    rotation, (*leading, width) = backend_for(x, cos, sin).rotate, x.shape
    if len(leading) == 2 and cos.shape == sin.shape == (leading[0], 1, width / 2):
        return rotation(x, cos, sin)
    half = (*leading, width // 2)
    if not all(_broadcasts(wave.shape, half) for wave in (cos, sin)) or width % 2:
        raise ValueError(f"{list(cos.shape)} and {list(sin.shape)} do not rotate {list(x.shape)}")
    by_head = (_rows(each)[:, None] for each in (x, cos.expand(half), sin.expand(half)))
    return rotation(*by_head).view(x.shape)


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.flatten(0, -2) if x.ndim > 1 else x[None]


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    sizes = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in sizes)
