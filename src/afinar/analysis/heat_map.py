"""A figure for each tensor, arranged by layer and module."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from afinar.analysis.differences import DiffReport
from afinar.checkpoint.names import split_layer


@dataclass(frozen=True)
class Cell:
    name: str
    percent: float
    heat: float | None
    """From 0 to 1 along the map's scale; None where there is nothing to show."""


@dataclass(frozen=True)
class Stack:
    """The layers that share a prefix, such as an encoder's."""

    prefix: str
    layers: list[int]
    modules: dict[str, list[Cell | None]]
    """A cell for each layer that has the module."""


@dataclass(frozen=True)
class HeatMap:
    title: str
    low: float
    high: float
    stacks: list[Stack]


def heat_map(report: DiffReport) -> HeatMap | None:
    """None if no tensor of a numbered layer has a change or, given a base, a conflict."""
    if report.task_vectors:
        found = report.task_vectors.tensors
        figures = {
            t.parameter_name: (t.sign_conflict_percent, t.sign_conflict_percent > 0) for t in found
        }
        return _arranged("Sign conflicts", figures)
    changes = report.value_differences
    figures = {d.parameter_name: (d.relative_diff_percent, d.changed) for d in changes}
    return _arranged("Relative difference", figures)


def _arranged(title: str, figures: Mapping[str, tuple[float, bool]]) -> HeatMap | None:
    places = {name: place for name in figures if (place := split_layer(name))}
    shown = [percent for percent, changed in map(figures.__getitem__, places) if changed]
    if not shown:
        return None
    finite = [percent for percent in shown if math.isfinite(percent)] or [0.0]
    low, high = min(finite), max(finite)

    grids: dict[str, dict[str, dict[int, Cell]]] = defaultdict(lambda: defaultdict(dict))
    for name, (prefix, layer, module) in places.items():
        percent, changed = figures[name]
        heat = min((percent - low) / (high - low), 1.0) if high > low else 1.0
        grids[prefix][module[1:]][layer] = Cell(name, percent, heat if changed else None)
    stacks = []
    for prefix, grid in grids.items():
        layers = sorted({layer for cells in grid.values() for layer in cells})
        rows = {module: [cells.get(layer) for layer in layers] for module, cells in grid.items()}
        stacks.append(Stack(prefix, layers, rows))
    return HeatMap(title, low, high, stacks)
