import pytest
import torch

from afinar.kernels.cpu.integers import Int8, Int16

pytestmark = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs AVX2")
both = pytest.mark.parametrize(("kind", "tolerance"), [(Int16, 7e-4), (Int8, 5e-2)])


def worst_row_error(found, expected):
    return ((found - expected).norm(dim=1) / expected.norm(dim=1)).max()


@both
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"), [(1, 3, 5), (203, 577, 33), (7, 64, 3301)]
)
def test_both_products_are_close_to_float64_at_any_scale(kind, tolerance, tokens, inputs, outputs):
    torch.manual_seed(0)
    weight, scales = torch.randn(outputs, inputs), torch.logspace(-20, 15, tokens)[:, None]
    x, grad = scales * torch.randn(tokens, inputs), scales * torch.randn(tokens, outputs)
    frozen = kind(weight)
    assert worst_row_error(frozen.forward(x), x.double() @ weight.double().T) < tolerance
    assert worst_row_error(frozen.backward(grad), grad.double() @ weight.double()) < tolerance


@both
def test_the_largest_possible_sums_do_not_overflow(kind, tolerance):
    # Bytes are at their worst when mixing leaves all values equal, as it does for a single one.
    weight = torch.cat([torch.ones(1, 1536), torch.eye(1536)[:130], torch.eye(64).repeat(1, 24)])
    weight = torch.cat([weight, -weight])
    assert worst_row_error(kind(weight).forward(weight), weight @ weight.T) < 2 * tolerance


def test_bytes_cope_with_large_inputs_that_meet_small_weights():
    torch.manual_seed(0)
    x, weight = torch.randn(20, 256), torch.randn(96, 256)
    x[:, 7] *= 1000
    weight[:, 7] /= 1000
    assert worst_row_error(Int8(weight).forward(x), x @ weight.T) < 0.03


@pytest.mark.parametrize("kind", [Int16, Int8])
def test_zeros_stay_zero_and_nan_is_not_hidden(kind):
    x = torch.zeros(3, 8)
    x[1, 2], x[2, 5] = torch.nan, torch.inf
    out = kind(torch.ones(4, 8)).forward(x)
    assert out[0].tolist() == [0] * 4
    assert not out[1:].isfinite().any()
    assert not kind(torch.zeros(4, 8)).forward(torch.ones(3, 8)).any()
