"""A merge whose parameters are the same for every tensor: what options can say."""

from collections.abc import Sequence
from dataclasses import dataclass

from afinar.checkpoint import Checkpoint
from afinar.errors import InputError
from afinar.merging.embeddings import VocabularyPlan
from afinar.merging.engine import Blend
from afinar.merging.merge import Merge
from afinar.merging.methods import Method
from afinar.merging.operands import Parameters
from afinar.merging.parameters import check_inputs, check_together, checked_value, unknown_parameter
from afinar.wording import counted


@dataclass(frozen=True)
class Uniform:
    """Checked settings, which await only the models."""

    name: str
    method: Method
    own: Sequence[Parameters]
    shared: Parameters
    base_is_model: bool
    """For a method that uses no base: it is the first of the models that are merged."""


def settle(
    name: str,
    method: Method,
    given: Parameters,
    weights: Sequence[float] | None,
    *,
    models: int,
    has_base: bool,
    copies_from_base: bool,
) -> Uniform:
    """Check all that can be checked before any model is opened."""
    unused_base = has_base and method.base == "unused"
    base_is_model = unused_base and models < method.fewest
    if unused_base and not base_is_model and not copies_from_base:
        raise InputError(f"{name} does not use a base. To merge it in, list it among the models.")
    models += base_is_model
    check_inputs(name, method, models, has_base and not unused_base)

    defaults = method.parameters
    for key in (*given, *(["weight"] if weights is not None else [])):
        if key not in defaults:
            raise InputError(unknown_parameter(key, name, defaults))
    values = {**defaults, **{key: checked_value(key, given[key], defaults[key]) for key in given}}
    check_together(name, method, values)
    if values.get("density") == 1 and (idle := given.keys() & {"rescale", "epsilon", "gamma"}):
        raise InputError(f"{min(idle)} has no effect at a density of 1, which keeps every entry.")
    own = [{key: values[key] for key in method.own} for _ in range(models)]
    if weights is not None:
        _check_weights(weights, models, method, values)
        for parameters, weight in zip(own, weights, strict=True):
            parameters["weight"] = checked_value("weight", weight, 1.0)
    return Uniform(name, method, own, {key: values[key] for key in method.shared}, base_is_model)


def _check_weights(
    weights: Sequence[float], models: int, method: Method, values: Parameters
) -> None:
    if len(weights) != models:
        raise InputError(
            f"There {'is' if len(weights) == 1 else 'are'} {counted(len(weights), 'weight')} for "
            f"{counted(models, 'model')}."
        )
    if not any(weights):
        raise InputError("The weights are all 0.")
    if not (values.get("normalize") or values.get("normalize_weights")):
        return
    off = "--no-normalize" if "normalize" in values else "--parameters normalize_weights=false"
    if models == 1 and weights[0] != 1:
        raise InputError(f"A lone model's weight is divided by itself, unless you add {off}.")
    # After an election the divisor is the sum of only the weights that agree.
    if method.base == "required" and (min(weights) if method.elects else sum(weights)) < 0:
        raise InputError(
            f"Dividing by negative weights would add the change that they subtract. Add {off}."
        )


def describe(
    settings: Uniform,
    models: Sequence[Checkpoint],
    base: Checkpoint | None,
    vocabulary: VocabularyPlan | None,
) -> Merge:
    method, has_base = settings.method, base is not None

    def blends(inputs: Sequence[Checkpoint]) -> list[Blend]:
        origin = inputs[0] if has_base and method.base != "unused" else None
        merged = inputs[has_base and not settings.base_is_model :]
        return [Blend(method, inputs[0], merged, origin, lambda _: (settings.own, settings.shared))]

    record = {"method": settings.name, "first_input_is_base": has_base, **settings.shared}
    record |= {key: [own[key] for own in settings.own] for key in method.own}
    if vocabulary:
        record["tokenizer"] = "union" if vocabulary.source is None else vocabulary.source
    inputs = models if base is None else [base, *models]
    return Merge(settings.name, inputs, has_base, blends, record, vocabulary)
