"""A merge that has been checked, and awaits its coefficients.

Every merge that tuning looks at comes from a configuration's text, as its repeat will.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from afinar.checkpoint import Checkpoint, Json
from afinar.errors import InputError
from afinar.formats.loading import ModelSource, load
from afinar.formats.references import locate, split_reference
from afinar.merging.embeddings import choose_vocabulary
from afinar.merging.merge import Blended, Merge
from afinar.merging.mergekit import assembly, schema
from afinar.merging.mergekit.plan import read_plan
from afinar.merging.mergekit.writing import Draft
from afinar.merging.uniform import Uniform


@dataclass(frozen=True)
class TuningPlan:
    draft: Draft
    blended: Blended
    """The untuned merge's parts, before any quantization."""
    untuned: Checkpoint
    finish: Callable[[str], Checkpoint]
    """From a configuration's text to the model that would be written."""
    unstored: list[str]
    """What the configuration calls the inputs that have no path or hub id."""


def make_plan(
    settings: Uniform,
    models: Sequence[ModelSource],
    base: ModelSource | None,
    *,
    tokenizer: str | None,
    dtype: str | None,
    own_keys: Json,
    blend: Callable[[Merge], Blended],
    quantize: Callable[[Blended], Checkpoint],
) -> TuningPlan:
    """`own_keys` go in the configuration's `afinar` section. `blend` and `quantize` obey them."""
    has_base = base is not None
    sources = models if base is None else [base, *models]
    references = [_reference(source, index) for index, source in enumerate(sources)]
    if has_base and references[0] in references[1:]:
        raise InputError("The base is also among the models, and has no change to weigh.")
    inputs = dict(zip(references, map(load, sources), strict=True))
    vocabulary = choose_vocabulary(tokenizer, [inputs[reference] for reference in references])
    tokenizers: dict[int | None, str] = dict([(None, "union"), *enumerate(references)])
    draft = Draft(
        settings,
        references[has_base and not settings.base_is_model :],
        {
            "base_model": references[0] if has_base else None,
            "out_dtype": dtype,
            "tokenizer_source": vocabulary and tokenizers[vocabulary.source],
            "afinar": own_keys and {"version": schema.VERSION, **own_keys},
        },
    )

    unstored = [
        name for name, model in zip(references, sources, strict=True) if isinstance(model, Mapping)
    ]
    warnings = [
        f"{name} is not stored, so the configuration cannot name it. Save it, and put its path "
        "there."
        for name in unstored
    ]

    def from_text(text: str) -> Blended:
        planned = read_plan(Path("the tuned configuration"), text)
        described = assembly.describe(planned, [inputs[name] for name in planned.references])
        return blend(replace(described, warnings=warnings))

    def finish(text: str) -> Checkpoint:
        return quantize(from_text(text))

    blended = from_text(draft.text())
    return TuningPlan(draft, blended, quantize(blended), finish, unstored)


def _reference(model: ModelSource, index: int) -> str:
    """What a configuration calls a model: its path as it was given, or its hub id and revision."""
    if isinstance(model, Mapping):
        return f"<input {index + 1}: {load(model).name}>"
    origins = ((part, locate(part)[1]) for part in split_reference(os.fspath(model)))
    return "+".join(f"{o['model']}@{o['revision']}" if "model" in o else p for p, o in origins)
