"""Methods that go by the angles between tensors.

Each result is a weighted sum of its inputs, with weights that follow from their Gram matrix (all
their inner products). So each is one pass to measure, a little float64 algebra, and one to sum.
"""

import itertools
from collections.abc import Callable
from typing import Literal

import numpy as np

from afinar.checkpoint import Array, Reader
from afinar.checkpoint.dtypes import for_kernel, value_of
from afinar.checkpoint.jit import summing_kernel
from afinar.checkpoint.scheduler import once
from afinar.errors import InputError
from afinar.merging.operands import Operands, check_finite, normalised, weighted_sum

_Solver = Callable[[Array], Array]
"""From Gram matrices [..., n, n] to weights [..., n]."""

_NEARLY_PARALLEL = 0.9995


def slerp(operands: Operands) -> Reader:
    """Spherical interpolation. More than two models fold from the left."""

    def solve(gram: Array) -> Array:
        so_far, *others = np.eye(len(gram))
        for other in others:
            pair = np.array([so_far, other])
            cosine = _cosines(pair @ gram @ pair.T)[0, 1]
            so_far = _arc(cosine, operands.shared["t"], abs(cosine) > _NEARLY_PARALLEL) @ pair
        return np.asarray(so_far)

    return _by_tensor(operands, solve)


def nuslerp(operands: Operands) -> Reader:
    """SLERP by two weights, of deltas if there is a base, and optionally vector by vector."""
    t = normalised(operands.weights)[1] if operands.weights.any() else 0.5

    def solve(gram: Array) -> Array:
        cosine = _cosines(gram)[..., 0, 1]
        return _arc(cosine, t, 1 - np.abs(cosine) < 1e-7)  # parallel, as far as float32 can tell

    if operands.shared["nuslerp_flatten"]:
        return _by_tensor(operands, solve)
    return _by_vector(operands, solve, "column" if operands.shared["nuslerp_row_wise"] else "row")


def multislerp(operands: Operands) -> Reader:
    """The weighted mean direction, at the weighted mean length."""
    weights, epsilon = operands.weights, operands.shared["eps"]
    if operands.shared["normalize_weights"]:
        weights = normalised(weights)

    def solve(gram: Array) -> Array:
        lengths = np.sqrt(np.diag(gram))
        mean = weights / (lengths + epsilon)
        size = _length(mean, gram)
        # Directions that cancel have no mean, and the plain average is the natural limit.
        return weights if size < max(epsilon, 1e-6) else mean / size * (weights @ lengths)

    return _by_tensor(operands, solve)


def karcher(operands: Operands) -> Reader:
    """The point on the sphere nearest to all the directions, at the mean length."""
    tolerance = operands.shared["tol"]

    def solve(gram: Array) -> Array:
        lengths, cosines = np.sqrt(np.diag(gram)), _cosines(gram)
        shares = (lengths > 0) / max(np.count_nonzero(lengths), 1)
        size = _length(shares, cosines)
        if size < max(tolerance, 1e-6):
            return np.full(len(gram), 1 / len(gram))
        mean = shares / size  # like every vector here, in terms of the inputs' directions
        for _ in range(int(operands.shared["max_iter"])):
            toward = np.clip(cosines @ mean, -1 + 1e-12, 1)
            pulls = shares / np.sinc(np.arccos(toward) / np.pi)
            step = pulls - (pulls @ toward) * mean
            if (angle := _length(step, cosines)) <= tolerance:
                break
            mean = np.cos(angle) * mean + np.sin(angle) / angle * step
        return np.asarray(mean / np.where(lengths > 0, lengths, 1) * lengths.mean())

    return _by_tensor(operands, solve)


def model_stock(operands: Operands) -> Reader:
    """Model Stock (Jang et al., 2024): the more deltas agree, the more of their mean is kept."""
    count = len(operands.models)
    first, second = np.triu_indices(count, 1)

    def solve(gram: Array) -> Array:
        cosine = _cosines(gram)[..., first, second].mean(-1, keepdims=True)
        divisor = 1 + (count - 1) * cosine
        # Deltas that cancel exactly make the formula singular, and leave the base.
        share = np.divide(cosine, divisor, out=np.zeros_like(cosine), where=divisor > 1e-6)
        return np.repeat(share, count, axis=-1)

    if operands.shared["filter_wise"]:
        return _by_vector(operands, solve, "row")
    return _by_tensor(operands, solve)


def _arc(cosine: Array, t: float, straight: Array) -> Array:
    """The two weights [..., 2] of the point at `t` on the arc, or on the line where `straight`."""
    angle = np.arccos(np.where(straight, 0, cosine))[..., None]
    ends = np.array([1 - t, t])
    curved = np.sin(ends * angle) / np.sin(angle)
    return np.asarray(np.where(np.asarray(straight)[..., None], ends, curved))


def _cosines(gram: Array) -> Array:
    """A zero vector counts as at right angles to all."""
    lengths = np.sqrt(np.maximum(np.diagonal(gram, axis1=-2, axis2=-1), 0))
    products = lengths[..., :, None] * lengths[..., None, :]
    return np.asarray(np.clip(gram / np.where(products > 0, products, np.inf), -1, 1))


def _length(weights: Array, gram: Array) -> float:
    return float(np.sqrt(max(weights @ gram @ weights, 0)))


def _by_tensor(operands: Operands, solve: _Solver) -> Reader:
    """One set of weights for the whole tensor."""

    def measure(rows: slice) -> Array:
        if operands.base:
            return _grams([tile.reshape(1, -1) for tile in operands.tiles(rows)[1]])
        gram = _grams([for_kernel(model.read(rows)).reshape(1, -1) for model in operands.models])
        if not np.isfinite(gram).all():
            check_finite(operands.models, rows)
        return gram

    @once
    def weights() -> Array:
        found = solve(np.sum(operands.models[0].map_tiles(measure), axis=0)[0])
        return np.asarray([*found, 1 - found.sum()] if operands.base else found)

    return weighted_sum([t for t in (*operands.models, operands.base) if t], weights)


def _by_vector(operands: Operands, solve: _Solver, along: Literal["row", "column"]) -> Reader:
    """A set of weights for each row, or for each column."""
    first = operands.models[0]
    if along == "column" and len(first.shape) > 2:
        raise InputError(f"nuslerp_row_wise takes matrices, and {first.label} has more axes.")

    @once
    def by_column() -> Array:
        def measure(rows: slice) -> Array:
            return _grams([np.ascontiguousarray(tile.T) for tile in _vectors(operands, rows)[1]])

        return solve(np.sum(first.map_tiles(measure), axis=0)).T[:, None, :]

    def read(rows: slice) -> Array:
        base, tiles = _vectors(operands, rows)
        columns = along == "column" and len(first.shape) == 2
        weights = by_column() if columns else solve(_grams(tiles)).T[:, :, None]
        terms = (w.astype(tile.dtype) * tile for w, tile in zip(weights, tiles, strict=True))
        return np.asarray(sum(terms) + base)

    return read


def _vectors(operands: Operands, rows: slice) -> tuple[Array | int, list[Array]]:
    """An origin, and each model's offset from it."""
    if operands.base:
        return operands.tiles(rows)
    return 0, [model.values(rows) for model in operands.models]


def _grams(tiles: list[Array]) -> Array:
    """[rows, n, n] for n tiles of [rows, width]."""
    grams = np.empty((len(tiles[0]), len(tiles), len(tiles)))
    for i, j in list(itertools.combinations(range(len(tiles)), 2)) or [(0, 0)]:
        grams[:, i, i], grams[:, j, j], across = _row_dots(tiles[i], tiles[j])
        grams[:, i, j] = grams[:, j, i] = across
    return grams


@summing_kernel
def _row_dots(first: Array, second: Array) -> Array:
    """a·a, b·b and a·b for each row. Widening costs more than the products, so they share it."""
    dots = np.empty((3, len(first)))
    for row in range(len(first)):
        aa = bb = ab = 0.0
        for i in range(first.shape[1]):
            a, b = np.float64(value_of(first[row, i])), np.float64(value_of(second[row, i]))
            aa, bb, ab = aa + a * a, bb + b * b, ab + a * b
        dots[0, row], dots[1, row], dots[2, row] = aa, bb, ab
    return dots
