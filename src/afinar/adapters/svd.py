"""The best low-rank factors of a matrix, nearly, by randomized subspace iteration.

Halko, Martinsson and Tropp, "Finding structure with randomness" (2011). It is written here because
scikit-learn and torch each take longer to import than this takes on a small model.
"""

from dataclasses import dataclass

import numpy as np

from afinar.checkpoint import Array

_LEAST_OVERSAMPLING = 16
_ITERATIONS = 4
"""A fine-tune's singular values fall slowly, which is the hard case for the method."""


@dataclass(frozen=True)
class Factors:
    """`left @ right` is the approximation. Each holds the singular values' square roots."""

    left: Array
    """[rows, rank]"""
    right: Array
    """[rank, columns]"""
    energy: float
    """The squared norm of the product. What it misses of the matrix's is the squared error."""


def factorize(matrix: Array, rank: int, random: np.random.Generator) -> Factors:
    """Where `rank` is more than the matrix has, the factors end in zeros."""
    height, width = matrix.shape
    if height < width:  # QR is the dear part, so it runs along the shorter side
        across = factorize(matrix.T, rank, random)
        return Factors(across.right.T, across.left.T, across.energy)

    basis = _row_space(matrix, rank + max(_LEAST_OVERSAMPLING, rank // 4), random)
    image = (matrix @ basis).astype(np.float64)
    squares, turn = np.linalg.eigh(image.T @ image)  # ascending
    found = min(rank, np.count_nonzero(squares > 0))
    squares, turn = squares[::-1][:found], turn[:, ::-1][:, :found]

    left, right = np.zeros((height, rank), np.float32), np.zeros((rank, width), np.float32)
    left[:, :found] = image @ (turn / squares**0.25)
    right[:found] = (basis @ (turn * squares**0.25)).T
    return Factors(left, right, float(squares.sum()))


def _row_space(matrix: Array, size: int, random: np.random.Generator) -> Array:
    """[columns, at most `size`]: orthonormal, and close to the leading right singular vectors."""
    width = matrix.shape[1]
    if size >= width:
        return np.eye(width, dtype=matrix.dtype)
    basis = random.standard_normal((width, size), np.float32)
    for _ in range(_ITERATIONS):
        basis = np.linalg.qr(matrix.T @ (matrix @ basis)).Q
    return basis
