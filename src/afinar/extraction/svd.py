"""The best low-rank factors of a matrix, nearly, by randomized subspace iteration.

Halko, Martinsson and Tropp, "Finding structure with randomness" (2011). It is written here because
scikit-learn and torch each take longer to import than this takes on a small model.
"""

from dataclasses import dataclass

import numpy as np

from afinar.checkpoint import Array

_LEAST_OVERSAMPLING = 16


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
    basis, _ = _separated(matrix.T @ (matrix @ random.standard_normal((width, size), np.float32)))
    basis, least = _separated(matrix.T @ (matrix @ basis))
    # A fine-tune's singular values fall slowly. Centring the unwanted ones on zero makes the third
    # iteration do the work of two.
    return np.linalg.qr(matrix.T @ (matrix @ basis) - least / 2 * basis).Q


def _separated(columns: Array) -> tuple[Array, float]:
    """Nearly orthonormal columns with the same span, and the least that one added to those before.

    Cholesky takes under half the time of a QR. A ridge lets the columns be dependent; each has its
    own, or the long ones' would drown the short.
    """
    wide = columns.astype(np.float64)
    gram = wide.T @ wide
    limits = np.finfo(np.float64)
    ridge = columns.size * limits.eps * gram.diagonal() + limits.tiny  # more than rounding can take
    upper = np.linalg.cholesky(gram + np.diag(ridge), upper=True)
    return (wide @ np.linalg.inv(upper)).astype(np.float32), float(upper.diagonal().min())
