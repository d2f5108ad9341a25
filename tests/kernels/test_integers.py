import pytest
import torch

from afinar.autograd import Nf4Weight
from afinar.kernels.cpu.integers import Int8, Int16
from afinar.kernels.cpu.nf4_panels import RepackedNf4
from afinar.kernels.cpu.trained_linear import int16_linear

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


@pytest.mark.parametrize(
    ("outputs", "inputs", "block"), [(77, 1728, 64), (1601, 64, 64), (32, 192, 256)]
)
def test_nf4_multiplies_as_its_decoded_matrix_does(outputs, inputs, block):
    torch.manual_seed(0)
    stored = Nf4Weight.of(torch.randn(outputs, inputs) * (1 + 3 * torch.rand(outputs, 1)), block)
    matrix, x, grad = stored.decode(), torch.randn(9, inputs), torch.randn(9, outputs)
    weight = RepackedNf4(matrix, stored.codes, stored.scales, True)
    assert worst_row_error(weight.forward(x), x.double() @ matrix.double().T) < 0.04
    assert worst_row_error(weight.backward(grad), grad.double() @ matrix.double()) < 0.04
    assert worst_row_error(weight.forward(x), Int8(matrix).forward(x)) < 2e-3
    assert not weight.forward(0 * x).any()


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(65, 33, 1031), (1027, 160, 97)])
def test_a_trained_weights_three_products_are_close_to_float64(tokens, inputs, outputs):
    torch.manual_seed(0)
    x, weight = (torch.randn(n, inputs, requires_grad=True) for n in (tokens, outputs))
    grad = 1e-6 * torch.randn(tokens, outputs)
    y = int16_linear(x, weight)
    y.backward(grad)
    assert worst_row_error(y, x.double() @ weight.double().T) < 1e-3
    assert worst_row_error(x.grad, grad.double() @ weight.double()) < 1e-3
    assert worst_row_error(weight.grad, grad.double().T @ x.double()) < 1e-3
