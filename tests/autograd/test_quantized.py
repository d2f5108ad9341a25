import pytest
import torch
from bitsandbytes import functional

from afinar.autograd import Nf4Weight, fake_quantize, linear


def test_the_packed_weight_equals_what_bitsandbytes_restores():
    torch.manual_seed(0)
    weight = torch.randn(24, 40)
    restored = functional.dequantize_4bit(*functional.quantize_4bit(weight, quant_type="nf4"))
    packed = Nf4Weight.of(weight)
    x = torch.randn(3, 40, dtype=torch.float64, requires_grad=True)

    torch.testing.assert_close(linear(x, packed), x @ restored.double().T, atol=1e-5, rtol=0)
    assert torch.autograd.gradcheck(lambda x: linear(x, packed), [x])
    assert packed.codes.nbytes + packed.scales.nbytes == weight.numel() * 4.5 / 8


def test_the_tape_keeps_no_decoded_weight():
    kept, packed = [], Nf4Weight.of(torch.randn(24, 40))
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda x: x):
        y = linear(torch.randn(3, 40, requires_grad=True), packed)
    assert y.requires_grad
    assert not kept


def test_fake_quantization_equals_torchs_in_value_and_gradient():
    x = (torch.linspace(-3, 3, 120) + 0.013).view(4, 30).requires_grad_()
    scales, zeros = torch.tensor([0.1, 0.2, 0.05, 0.4]), torch.tensor([7, 0, -3, 1]).int()
    ours = fake_quantize(x, scales[:, None], zeros[:, None], -8, 7)
    theirs = torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, -8, 7)
    upstream = torch.randn_like(x)
    [gradient], [expected] = (torch.autograd.grad(y, x, upstream) for y in (ours, theirs))

    torch.testing.assert_close(ours, theirs)
    assert torch.equal(gradient, expected)
    assert 0 < gradient.count_nonzero() < x.numel()


def test_what_would_get_no_gradient_is_refused():
    with pytest.raises(ValueError, match="no gradient"):
        fake_quantize(torch.ones(2), torch.ones(2, requires_grad=True), 0, -8, 7)
    with pytest.raises(ValueError, match="no gradient"):
        linear(torch.ones(1, 2), torch.ones(2, 2, requires_grad=True))
