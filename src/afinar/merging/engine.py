"""Merging whole checkpoints with one method and one set of parameters."""

from collections.abc import Sequence

from afinar.checkpoint import Checkpoint
from afinar.checkpoint.dtypes import is_float
from afinar.checkpoint.mapping import derive
from afinar.errors import refuse_any
from afinar.merging.methods import METHODS
from afinar.merging.operands import Operands, Parameters


def merge(
    models: Sequence[Checkpoint],
    base: Checkpoint | None,
    method: str,
    own: Sequence[Parameters],
    shared: Parameters,
) -> Checkpoint:
    inputs = [base, *models] if base else list(models)
    lead = inputs[0]
    problems = [
        f"{name} differs between {lead.name} and {model.name}"
        for model in inputs[1:]
        for name in {**lead, **model}
        if name not in model or name not in lead or model[name].shape != lead[name].shape
    ]
    refuse_any(problems, "The models do not match")
    tensors = dict(lead)
    for name in (name for name in lead if is_float(lead[name].dtype)):
        operands = Operands(
            [m[name] for m in models], base[name] if base else None, own, shared, name
        )
        tensors[name] = operands.result(METHODS[method].merge(operands), f"Merged tensor {name}")
    options = {"method": method, "models": list(own), **shared}
    return derive("merge", inputs, options, tensors=tensors, files=lead.files, name="the merge")
