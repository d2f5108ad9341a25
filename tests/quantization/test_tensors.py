import numpy as np
import pytest
import torch

from afinar import InputError
from afinar.quantization import (
    QuantParams,
    calibrate,
    dequantize_with_params,
    quantize_nf4,
    quantize_tensor,
    quantize_with_params,
)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def by_the_formula(run, bits, symmetric):
    """One run's codes and scale, a value at a time."""

    def rounded(x):
        return int(np.copysign(np.floor(abs(float(x)) + 0.5), x))

    if symmetric:
        top = 2 ** (bits - 1) - 1
        scale = np.float32(float(np.abs(run).max()) / top)
        return [min(max(rounded(x / scale), -top - 1), top) for x in run], scale
    low, high, top = min(float(run.min()), 0), max(float(run.max()), 0), 2**bits - 1
    scale, zero = np.float32((high - low) / top), rounded(-low * top / (high - low))
    return [min(max(rounded(x / scale + np.float32(zero)), 0), top) for x in run], scale


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("options", "length"),
    [({}, 105), ({"granularity": "channel"}, 35), ({"granularity": "group", "group_size": 16}, 16)],
)
def test_codes_scales_and_size_follow_the_formulas(bits, symmetric, options, length):
    values = normal(3, 5, 7)
    flat = values.ravel()
    runs = [by_the_formula(flat[i : i + length], bits, symmetric) for i in range(0, 105, length)]

    result = quantize_tensor(values, bits, symmetric=symmetric, **options)

    assert result.codes.ravel().tolist() == [code for codes, _ in runs for code in codes]
    assert result.params.scales.tolist() == [scale for _, scale in runs]
    assert result.nbytes == -(-105 * bits // 8) + len(runs) * (4 if symmetric else 5)
    assert result.shape == result.dequantize().shape == (3, 5, 7)
    steps = np.repeat(result.params.scales, length)[:105].reshape(3, 5, 7)
    assert (np.abs(result.dequantize() - values) <= steps * 0.5001).all()


def test_halves_round_away_from_zero():
    assert quantize_tensor([7, 0.5, -0.5, 2.5, -2.5], 4).codes.tolist() == [7, 1, -1, 3, -3]
    result = quantize_tensor([-2, 13, -0.5, 0.5], 4, symmetric=False)
    assert result.params.zero_points.tolist() == [2]
    assert result.codes.tolist() == [0, 15, 2, 3]
    assert calibrate([-1, 1], 8, symmetric=False).zero_points.tolist() == [128]


def test_codes_are_packed_lowest_bit_first():
    # 3-bit codes 3, -3, 1 are stored as 7, 1, 5.
    assert quantize_tensor([3, -3, 1], 3).packed.tolist() == [0b01_001_111, 0b1]


def test_parameters_apply_to_other_values_and_clamp_them():
    params = QuantParams([0.5, 2.0], [0, 0], "channel", "symmetric", 4)
    codes = quantize_with_params([[1, -100, 100], [1, -3, 1e30]], params)
    assert codes.tolist() == [[2, -8, 7], [1, -2, 7]]
    assert dequantize_with_params(codes, params).tolist() == [[1, -4, 3.5], [2, -4, 14]]


def test_the_asymmetric_range_is_widened_to_hold_zero():
    params = calibrate([10, 10.5, 15], 4, symmetric=False)
    assert (params.scales.tolist(), params.zero_points.tolist()) == ([1], [0])
    assert calibrate([-10, -15], 4, symmetric=False).zero_points.tolist() == [15]


def test_a_percentile_ignores_an_outlier():
    values = np.append(np.arange(100.0), -1e6)
    assert calibrate(values, 8, range_method="percentile", percentile=99).scales[0] == np.float32(
        99 / 127
    )
    params = calibrate(
        np.arange(-50, 51), 4, symmetric=False, range_method="percentile", percentile=80
    )
    assert (params.scales.tolist(), params.zero_points.tolist()) == ([4], [8])


@pytest.mark.parametrize("symmetric", [True, False])
def test_the_search_finds_what_brute_force_does(symmetric):
    values = np.random.default_rng(0).standard_t(4, 5000).astype(np.float32)

    def mse(params):
        return np.mean(
            (dequantize_with_params(quantize_with_params(values, params), params) - values) ** 2
        )

    tried = [mse(calibrate(values * f, 3, symmetric=symmetric)) for f in np.linspace(0.02, 1, 200)]
    found = mse(calibrate(values, 3, symmetric=symmetric, range_method="mse"))
    assert found < 1.01 * min(tried) < tried[-1] / 2


@pytest.mark.parametrize("method", ["minmax", "percentile", "mse"])
@pytest.mark.parametrize("symmetric", [True, False])
def test_zeros_stay_zeros_and_constants_survive(method, symmetric):
    values = np.stack([np.zeros(64), np.full(64, -0.3), normal(64) * (np.arange(64) % 2)])
    options = {"granularity": "channel", "symmetric": symmetric, "range_method": method}
    restored = quantize_tensor(values, 4, **options).dequantize()
    np.testing.assert_array_equal(restored[values == 0], 0)
    np.testing.assert_allclose(restored[1], -0.3, rtol=1e-6)


def test_torch_tensors_and_strided_arrays_are_taken():
    values = torch.tensor([[7.0, 1], [-2, 3]], dtype=torch.bfloat16, requires_grad=True)
    assert quantize_tensor(values, 4).codes.tolist() == [[7, 1], [-2, 3]]
    assert quantize_tensor(np.float16([[7, 1], [-2, 3]]).T, 4).codes.tolist() == [[7, -2], [1, 3]]
    assert quantize_tensor(3.5, 4).dequantize().tolist() == 3.5


def test_nf4_takes_the_nearest_level_and_knows_its_size():
    values = np.zeros(65, np.float32)
    values[:5], values[64] = [-2, 2, 0.17, -1.1, 0.01], -0.001
    result = quantize_nf4(values, double_quantization=False)
    assert result.codes[[0, 1, 2, 3, 4, 64]].tolist() == [0, 15, 8, 2, 7, 0]
    expected = [-2, 2, 0.1591606, -1.0501461, 0, -0.001]
    np.testing.assert_allclose(result.dequantize()[[0, 1, 2, 3, 4, 64]], expected, rtol=1e-6)
    assert result.nbytes == 33 + 2 * 4
    # The paper's 4.127 bits for each weight, and the offset.
    assert quantize_nf4(normal(256, 128)).nbytes == 16384 + 512 + 2 * 4 + 4
    np.testing.assert_array_equal(quantize_nf4(np.zeros((3, 5))).dequantize(), np.zeros((3, 5)))


SYMMETRIC = QuantParams([1.0, 1.0], [0, 0], "channel", "symmetric", 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: calibrate([1], 9), "from 2 to 8"),
        (lambda: calibrate([1], 4.5), "from 2 to 8"),
        (lambda: calibrate([]), "no values"),
        (lambda: calibrate([1, np.nan, 1e300]), "2 of the values"),
        (lambda: calibrate(["a"]), "real numbers"),
        (lambda: calibrate([[1], [1, 2]]), "rectangular"),
        (lambda: calibrate([1], granularity="chanel"), "Did you mean 'channel'"),
        (lambda: calibrate([1], group_size=4), "needs granularity"),
        (lambda: calibrate([1], granularity="group", group_size=0), "above zero"),
        (lambda: calibrate([1], percentile=99), "needs range_method"),
        (lambda: quantize_nf4([1], block_size=48), "power of two"),
        (lambda: quantize_with_params(np.ones((3, 2)), SYMMETRIC), "2 scales"),
        (lambda: dequantize_with_params([[8], [0]], SYMMETRIC), "from -8 to 7"),
        (lambda: QuantParams([0], [0], "tensor", "symmetric", 4), "above zero"),
        (lambda: QuantParams([1], [16], "tensor", "asymmetric", 4), "from 0 to 15"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
