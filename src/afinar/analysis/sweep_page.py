"""The page of a quantization sweep: size against error, and the same figures as a table."""

import importlib.util
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from afinar.analysis import page
from afinar.analysis.page import Number
from afinar.errors import InputError, install_hint
from afinar.quantization.sweeping import SweepResult

_FRONT, _BEHIND = "#9c1c14", "#8a94a1"
_HEADER = (
    *("Setting", "Bits per weight", "Size (MB)", "Mean squared error", "Largest error"),
    *("SQNR (dB)", "On the Pareto front"),
)


@dataclass(frozen=True)
class SweepPoint:
    setting: str
    bits_per_weight: float
    size_bytes: int
    mse: float
    max_error: float
    sqnr_db: float
    """Infinite for a setting that loses nothing."""
    pareto: bool

    @staticmethod
    def of(result: SweepResult) -> "SweepPoint":
        return SweepPoint(
            setting=result.name,
            bits_per_weight=result.bits_per_weight,
            size_bytes=result.size_bytes,
            mse=result.mse,
            max_error=result.max_error,
            sqnr_db=result.sqnr_db,
            pareto=result.pareto,
        )


def check_sweep_page(path: Path) -> None:
    """Fail now, and not after the sweep, if the page cannot be written."""
    page.check_page_path(path)
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError(f"The plot needs matplotlib. {install_hint('report')}")


def write_sweep_page(path: Path, title: str, points: Sequence[SweepPoint]) -> None:
    check_sweep_page(path)
    points = sorted(points, key=lambda point: (point.size_bytes, point.mse))
    caption = "No other setting is both smaller and more exact than one on the front."
    if exact := [point.setting for point in points if not point.mse]:
        caption += f" Not drawn, since they have no error: {', '.join(exact)}."
    drawn = [point for point in points if 0 < point.mse < math.inf]
    page.write_page(
        path,
        title,
        [
            page.element("h2", "Size against error"),
            _plot(drawn) if drawn else "",
            page.element("p", caption),
            page.element("h2", "Settings"),
            page.table(_HEADER, [_row(point) for point in points]),
        ],
    )


def _row(point: SweepPoint) -> list[str | Number]:
    return [
        point.setting,
        Number(point.bits_per_weight, f"{point.bits_per_weight:.2f}"),
        Number(point.size_bytes, f"{point.size_bytes / 1e6:,.1f}"),
        Number(point.mse, f"{point.mse:.2e}"),
        Number(point.max_error, f"{point.max_error:.3g}"),
        Number(point.sqnr_db, f"{point.sqnr_db:.1f}"),
        "yes" if point.pareto else "no",
    ]


def _plot(points: Sequence[SweepPoint]) -> str:
    """An inline SVG whose labels are still text."""
    import matplotlib
    from matplotlib.figure import Figure

    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": "afinar", "font.size": 9}
    settings["lines.linewidth"] = 0.8
    with matplotlib.rc_context(settings):
        figure = Figure(figsize=(11, 5.5), layout="constrained")
        axes = figure.add_subplot(xlabel="Size (MB)", ylabel="Mean squared error", yscale="log")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e2e6ea")
        axes.margins(0.08)
        for pareto, style, colour in ((True, "o:", _FRONT), (False, "o", _BEHIND)):
            if chosen := [point for point in points if point.pareto == pareto]:
                label = "On the Pareto front" if pareto else "Behind it"
                axes.plot(*zip(*map(_place, chosen), strict=True), style, color=colour, label=label)
        axes.legend(frameon=False, loc="upper right")
        _label(figure, axes, points)
        text = io.StringIO()
        omitted = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", metadata=omitted)
    return text.getvalue()[text.getvalue().index("<svg") :]


def _place(point: SweepPoint) -> tuple[float, float]:
    return point.size_bytes / 1e6, point.mse


def _label(figure: Any, axes: Any, points: Sequence[SweepPoint]) -> None:
    """Name each point, at the nearest offset where the name covers no point and no other name."""
    from matplotlib.transforms import Bbox

    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    centres = axes.transData.transform([_place(point) for point in points])
    taken = [Bbox([centre, centre]).padded(5) for centre in centres]
    offsets = [(x, y) for step in range(0, 70, 11) for y in (step, -step) for x in (9, -9)]
    for point in sorted(points, key=lambda point: not point.pareto):
        colour = _FRONT if point.pareto else "#66707e"
        label = axes.annotate(
            point.setting,
            _place(point),
            offsets[0],
            textcoords="offset points",
            va="center",
            color=colour,
            parse_math=False,
        )
        for offset in offsets:
            label.set(position=offset, ha="left" if offset[0] > 0 else "right")
            box = label.get_window_extent()
            inside = all(axes.bbox.contains(*corner) for corner in box.corners())
            if inside and not box.count_overlaps(taken):
                break
        taken.append(box)
        if offset[1]:
            line = {"arrowstyle": "-", "color": colour, "linewidth": 0.5, "shrinkA": 0}
            axes.annotate("", _place(point), offset, textcoords="offset points", arrowprops=line)
