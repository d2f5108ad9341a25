import numpy as np
import pytest
import torch

from afinar.calibration.spill import Spill
from afinar.calibration.statistics import Inputs, factor, inverse_factor
from afinar.checkpoint import Tensor
from afinar.checkpoint.dtypes import BFLOAT16
from afinar.errors import InputError
from afinar.nn.precision import choose_compute

INT16 = pytest.param(
    "int16",
    marks=pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs AVX2"),
)


@pytest.mark.parametrize("arithmetic", ["float32", INT16])
def test_statistics_equal_their_definitions(arithmetic):
    torch.manual_seed(0)
    x = torch.randn(2301, 300) * torch.logspace(-3, 3, 300)
    x[:, 5], x[0, 7] = 0, 100  # a dead input, and one token with nearly all of another
    original = x * (1 + 0.1 * torch.randn_like(x))
    sizes, compute = [700, 1, 1500, 100], choose_compute("cpu", arithmetic)
    inputs = Inputs(x.split(sizes), original.split(sizes)[::2], compute, "x")
    lost, half = (torch.cat(each.double().split(sizes)[::2]) for each in (original - x, x))
    for found, a, b in ((inputs.hessian, x.double(), x.double()), (inputs.drift, lost, half)):
        bound = 2e-4 * a.norm(dim=0)[:, None] * b.norm(dim=0)
        assert ((found * len(a) - a.T @ b).abs() <= bound).all()

    x = torch.full((4, 16), 1e30)
    with pytest.raises(InputError, match="inputs to x overflow"):
        _ = Inputs([x], [], compute, "x").hessian


def test_factors_of_a_singular_hessian():
    torch.manual_seed(0)
    x = torch.randn(5, 12, dtype=torch.float64)
    x[:, 3] = 0
    hessian = x.T @ x
    damped = hessian + 0.01 * hessian.diag().mean() * torch.eye(12)
    upper = factor(hessian)
    assert torch.equal(upper, upper.triu())
    torch.testing.assert_close(upper @ upper.T, damped)
    expected = torch.linalg.cholesky(damped.inverse(), upper=True)
    torch.testing.assert_close(inverse_factor(hessian), expected, atol=1e-6, rtol=1e-6)
    assert factor(torch.zeros(3, 3)).diag().min() > 0
    assert factor(hessian.float(), damping=1e-12).diag().min() > 0


def test_a_spill_keeps_tensors_rounded_to_their_dtype():
    arrays = [np.random.default_rng(n).normal(size=(700, 500)).astype(np.float32) for n in (0, 1)]
    spill = Spill(0)
    kept = [spill.keep(Tensor.of(array, "x").astype(BFLOAT16)) for array in arrays]
    del spill
    for tensor, array in zip(kept, arrays, strict=True):
        assert np.array_equal(tensor.numpy(), array.astype(BFLOAT16))
