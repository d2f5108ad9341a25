import pytest
import torch

from afinar.autograd.int16 import Int16

pytestmark = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs AVX2")


def worst_row_error(found, expected):
    return ((found - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"), [(1, 3, 5), (203, 577, 33), (7, 64, 3301)]
)
def test_both_products_are_close_to_float64_at_any_scale(tokens, inputs, outputs):
    torch.manual_seed(0)
    weight, scales = torch.randn(outputs, inputs), torch.logspace(-20, 15, tokens)[:, None]
    x, grad = scales * torch.randn(tokens, inputs), scales * torch.randn(tokens, outputs)
    frozen = Int16(weight)
    assert worst_row_error(frozen.forward(x), x.double() @ weight.double().T) < 6e-4
    assert worst_row_error(frozen.backward(grad), grad.double() @ weight.double()) < 6e-4


def test_the_largest_possible_sums_do_not_overflow():
    weight = torch.stack([torch.ones(1536), -torch.ones(1536), torch.eye(1536)[0]])
    torch.testing.assert_close(Int16(weight).forward(weight), weight @ weight.T, rtol=1e-3, atol=0)


def test_zero_rows_stay_zero_and_nan_is_not_hidden():
    x = torch.zeros(3, 8)
    x[1, 2], x[2, 5] = torch.nan, torch.inf
    out = Int16(torch.ones(4, 8)).forward(x)
    assert out[0].tolist() == [0] * 4
    assert not out[1:].isfinite().any()
