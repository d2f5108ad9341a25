"""A loss curve in text."""

import itertools
import statistics
from collections.abc import Mapping, Sequence

_WIDTH, _HEIGHT = 60, 8
_DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))
"""The bit of each dot in a Braille character, by row and column."""
_BLANK = 0x2800
_VALIDATION = "●"


def loss_curve(losses: Sequence[float], validation: Mapping[int, float]) -> list[str]:
    """Lines that show each step's loss, or the mean of several, with a mark for each validation."""
    steps, columns, rows = len(losses), 2 * _WIDTH, 4 * _HEIGHT
    groups = min(steps, columns // 2)
    edges = [steps * index // groups for index in range(groups + 1)]
    points = [
        ((a + b - 1) / 2, statistics.fmean(losses[a:b])) for a, b in itertools.pairwise(edges)
    ]
    values = [*(loss for _, loss in points), *validation.values()]
    low, high = min(values), max(values)

    def place(step: float, loss: float) -> tuple[int, int]:
        down = (high - loss) / (high - low) if high > low else 0.5
        return round(step / steps * (columns - 1)), round(down * (rows - 1))

    cells = [[0] * _WIDTH for _ in range(_HEIGHT)]
    for (x0, y0), (x1, y1) in itertools.pairwise(itertools.starmap(place, points)):
        length = max(x1 - x0, abs(y1 - y0), 1)
        for along in range(length + 1):
            x, y = round(x0 + (x1 - x0) * along / length), round(y0 + (y1 - y0) * along / length)
            cells[y // 4][x // 2] |= _DOTS[y % 4][x % 2]
    text = [[chr(_BLANK + cell) if cell else " " for cell in row] for row in cells]
    for x, y in itertools.starmap(place, validation.items()):
        text[y // 4][x // 2] = _VALIDATION

    labels = [f"{high:.3f} ┤", *["│"] * (_HEIGHT - 2), f"{low:.3f} ┤"]
    margin = max(map(len, labels))
    key = f"⠤⠤ training  {_VALIDATION} validation" if validation else "training loss"
    last = f"step {steps}"
    return [
        *(
            f"{label:>{margin}}{''.join(row)}".rstrip()
            for label, row in zip(labels, text, strict=True)
        ),
        f"{'0':>{margin + 1}}{key:^{_WIDTH - len(last) - 1}}{last}",
    ]
