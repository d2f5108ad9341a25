import gguf
import numpy as np
import pytest
import torch

from afinar.calibration.feedback import Feedback
from afinar.checkpoint import Tensor
from afinar.checkpoint.dtypes import BFLOAT16
from afinar.codecs import schemes
from afinar.codecs.codebook_search import nearest_codes
from afinar.codecs.ggml import BLOCK_TYPES
from afinar.codecs.integer_grid import Grid
from afinar.codecs.levels import has_codebook, levels_for

GRIDS = [Grid(4, "group", 32), Grid(3, "channel", symmetric=False), Grid(8, "tensor")]
CODECS = {codec.name: codec for codec in (*BLOCK_TYPES.values(), *GRIDS)}

_random = np.random.default_rng(0)
WEIGHT = _random.normal(size=(133, 256)).astype(np.float32)
_MIXING = _random.normal(size=(40, 256)) * _random.uniform(0.5, 2, 256)
INPUTS = _random.normal(size=(600, 40)) @ _MIXING + _random.normal(size=(600, 256))
HESSIAN = (INPUTS.T @ INPUTS / 600).astype(np.float32)


def damped(hessian):
    shrunk = hessian.astype(float) + 0.25 * np.diag(hessian.diagonal())
    return shrunk + 0.01 * shrunk.diagonal().mean() * np.eye(len(hessian))


def rounded(weight, hessian, codec):
    matrix = Tensor.of(weight, "w").astype(BFLOAT16)
    levels = levels_for(matrix, codec, hessian.diagonal().copy())
    feedback = Feedback.of(torch.from_numpy(hessian), has_codebook(codec))
    codes = feedback.codes(torch.from_numpy(weight), levels)
    encoded = schemes.decode(levels.parts(codes), matrix.shape, matrix.dtype, codec, "w")
    return levels, codes, encoded.values(slice(0, len(weight))), encoded


def spread(levels):
    return (np.repeat(x, 256 // x.shape[1], axis=1) for x in (levels.scales, levels.offsets))


def test_codes_equal_those_of_the_papers_algorithm():
    levels, codes, _, _ = rounded(WEIGHT, HESSIAN, CODECS["q4_k"])
    scales, offsets = spread(levels)
    weight, inverse = WEIGHT.astype(float), np.linalg.inv(damped(HESSIAN))
    expected = np.empty_like(codes)
    for j in np.argsort(-HESSIAN.diagonal()):
        expected[:, j] = np.rint((weight[:, j] - offsets[:, j]) / scales[:, j]).clip(0, 15)
        error = weight[:, j] - (scales[:, j] * expected[:, j] + offsets[:, j])
        weight -= np.outer(error, inverse[j] / inverse[j, j])
        inverse -= np.outer(inverse[:, j], inverse[j] / inverse[j, j])
    assert (codes == expected).all(axis=1).mean() > 0.95  # a near tie may change the rest of a row


def test_a_codebooks_codes_equal_those_of_eliminating_a_group_at_a_time():
    levels, codes, _, _ = rounded(WEIGHT, HESSIAN, CODECS["iq2_xs"])
    scales, _ = spread(levels)
    weight, inverse = WEIGHT.astype(float), np.linalg.inv(damped(HESSIAN))
    expected = np.empty_like(codes)
    for first in 8 * np.argsort(-HESSIAN.diagonal().reshape(-1, 8).sum(1)):
        group = slice(first, first + 8)
        metric = np.linalg.inv(inverse[group, group])
        aims, weights = weight[:, group].astype(np.float32), metric.diagonal().astype(np.float32)
        expected[:, group] = nearest_codes(levels.codebook, aims, weights, scales[:, first])
        error = weight[:, group] - scales[:, group] * levels.table[expected[:, group]]
        weight -= error @ metric @ inverse[group]
        inverse -= inverse[:, group] @ metric @ inverse[group]
    assert (codes == expected).all(axis=1).mean() > 0.95


def test_dividing_by_the_damped_hessian():
    found = Feedback.of(torch.from_numpy(HESSIAN)).divide(torch.from_numpy(WEIGHT))
    np.testing.assert_allclose(found.numpy() @ damped(HESSIAN), WEIGHT, atol=1e-4)


@pytest.mark.parametrize("codec", CODECS.values(), ids=CODECS)
def test_every_type_stores_its_codes_and_beats_plain_rounding(codec):
    levels, codes, values, encoded = rounded(WEIGHT, HESSIAN, codec)
    scales, offsets = spread(levels)
    stand_for = codes if levels.table is None else levels.table[codes]
    np.testing.assert_allclose(values, scales * stand_for + offsets, atol=1e-6)
    if codec.name in BLOCK_TYPES:
        blocks = encoded.encoding.parts["blocks"].numpy()
        theirs = gguf.dequantize(blocks, gguf.GGMLQuantizationType(codec.code))
        np.testing.assert_allclose(values, theirs, atol=1e-6)
    plain = schemes.encode(Tensor.of(WEIGHT, "w"), codec, importance=HESSIAN.diagonal().copy())
    ours, theirs = (np.square((q - WEIGHT) @ INPUTS.T).sum() for q in (values, plain.numpy()))
    assert ours < 0.4 * theirs


@pytest.mark.parametrize("codec", CODECS.values(), ids=CODECS)
def test_zeros_stay_and_dead_inputs_do_no_harm(codec):
    weight, hessian = WEIGHT * (np.abs(WEIGHT) > 0.7), HESSIAN.copy()
    weight[3] = hessian[:40] = hessian[:, :40] = 0
    for statistics in (hessian, 0 * hessian):
        _, _, values, _ = rounded(weight, statistics, codec)
        assert not (getattr(codec, "has_zero", True) and values[weight == 0].any())
        assert np.square(values - weight)[:, :40].mean() < 0.5 * np.square(weight).mean()
