"""Moving quantized weights off their levels, so that training for their own type can change them.

A weight that lies on a level keeps it until it has moved half a step, and a fine-tune's changes are
far smaller. One that is placed at random between the two thresholds rounds as before, and a change
then tips it over with just the chance that makes the rounding right on average.
"""

from dataclasses import replace

import numpy as np

from afinar.adapters.low_rank import Folded, updated
from afinar.checkpoint import Array, Tensor
from afinar.checkpoint.jit import kernel
from afinar.checkpoint.views import transposed
from afinar.merging.randomness import uniform
from afinar.quantization.planning import Choice

_RUN = 16  # values that share their levels, in every type
_REACH = np.float32(0.999)  # of a step, so that nothing tips over by itself


def dithered(tensor: Tensor, choice: Choice) -> Tensor:
    """It changes only a tensor, or the weight under an adapter, that has `choice`'s type."""
    if isinstance(fold := tensor.read, Folded):
        if not fold.weight.encoding:
            return tensor
        return replace(tensor, read=updated(dithered(fold.weight, choice), fold.update).read)
    if not tensor.encoding or tensor.stored_as != choice.scheme.name:
        return tensor
    turn = transposed if choice.transposed else lambda each: each
    matrix = turn(tensor)
    if matrix.width % _RUN:
        return tensor

    def read(rows: slice) -> Array:
        values = matrix.values(rows).astype(np.float32)
        _dither(values.reshape(-1, _RUN), np.uint32(rows.start * matrix.width & 0xFFFFFFFF))
        return values

    return turn(replace(matrix, read=read, encoding=None))


@kernel
def _dither(runs: Array, first: np.uint32) -> None:
    """A run's step is the least gap between its values. Its extremes set the scale, and so stay."""
    for index in range(len(runs)):
        run, step = runs[index], np.float32(np.inf)
        least, greatest = run.min(), run.max()
        for i in range(_RUN):
            for j in range(_RUN):
                gap = run[i] - run[j]
                step = gap if 0 < gap < step else step
        for i in range(_RUN):
            if least < run[i] < greatest:
                draw = uniform(np.uint32(first + index * _RUN + i), np.uint32(1), np.uint32(2))
                run[i] += (draw - np.float32(0.5)) * _REACH * step
