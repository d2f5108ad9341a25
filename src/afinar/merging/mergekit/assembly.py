"""Putting a plan and its models together as a merge."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from afinar.checkpoint import Checkpoint, SideFiles
from afinar.errors import refuse_any
from afinar.merging.engine import Blend, nearest_part
from afinar.merging.merge import Merge
from afinar.merging.mergekit import layers
from afinar.merging.mergekit.plan import Part, Plan
from afinar.merging.mergekit.settings import resolve
from afinar.merging.operands import Parameters
from afinar.merging.parameters import check_together
from afinar.merging.restacking import renumbered

_Names = dict[str, str]
"""A source's tensor names, by the names that they get in the result."""


def describe(plan: Plan, inputs: Sequence[Checkpoint], *, strict: bool = False) -> Merge:
    """`inputs` are the models of `plan.references`."""
    notes: list[str] = []  # complete once the tensors' names are known

    def blends(aligned: Sequence[Checkpoint]) -> list[Blend]:
        models = dict(zip(plan.references, aligned, strict=True))
        names = _new_names(plan, models)
        known = {n for part in names for own in part for n in (*own, *own.values())}
        notes[:] = noted(plan, _idle_filters(plan, known), strict)
        made = [_blend(plan, *pair, models) for pair in zip(plan.parts, names, strict=True)]
        layers.check_fit([blend.lead for blend in made], aligned[0])
        return made

    def restack(files: SideFiles) -> SideFiles:
        models = dict(zip(plan.references, inputs, strict=True))
        leads = [part.sources[0] for part in plan.parts]
        origins = [(models[lead.reference], index) for lead in leads for index in lead.layers or ()]
        return renumbered(files, origins, inputs[0].name) if origins else files

    return Merge(
        plan.name,
        inputs,
        plan.has_base,
        blends,
        settings={"mergekit": plan.document.content},
        vocabulary=plan.vocabulary,
        chat_template=plan.chat_template,
        dtype=plan.dtype,
        lenders=plan.lenders,
        warnings=notes,
        edit_files=restack,
    )


def _new_names(plan: Plan, models: Mapping[str, Checkpoint]) -> list[list[_Names]]:
    """For each source of each part. Embeddings come from the first part, the head from the last."""
    offset, by_part = 0, []
    for part in plan.parts:
        ends = {"inputs": part is plan.parts[0], "outputs": part is plan.parts[-1]}
        by_part.append(
            [
                {name: name for name in models[source.reference]}
                if source.layers is None
                else layers.slice_names(models[source.reference], source.layers, offset, **ends)
                for source in part.sources
            ]
        )
        offset += len(part.sources[0].layers or ())
    return by_part


def _blend(plan: Plan, part: Part, names: list[_Names], models: Mapping[str, Checkpoint]) -> Blend:
    method, places = plan.method, layers.positions(names[0])
    sources = list(zip(part.sources, names, strict=True))

    def parameters(tensor: str) -> tuple[list[Parameters], Parameters]:
        """A model's own parameters go by its name for the tensor, shared ones by the new name."""
        shared = resolve(method.shared, part.levels, tensor, places[tensor])
        if shared.get("nuslerp_flatten"):
            shared = {**shared, "nuslerp_row_wise": False}
        check_together(plan.name, method, shared)
        own = []
        for source, old in sources[part.uses_base :]:
            own.append(
                resolve(method.own, [source.level, *part.levels], old[tensor], places[tensor])
            )
            check_together(f"In {plan.name}, {source.reference}", method, own[-1])
        return own, shared

    views = []
    for source, old in sources:
        model = models[source.reference]
        views.append(replace(model, tensors={new: model[name] for new, name in old.items()}))
    base = views[0] if part.uses_base else None
    return Blend(method, views[0], views[part.uses_base :], base, parameters)


def noted(plan: Plan, more: Sequence[str], strict: bool) -> list[str]:
    """The warnings about the plan's idle settings and `more`, unless those are to be refused."""
    idle, path = [*plan.idle, *more], plan.document.path
    refuse_any(idle if strict else [], f"{path} has settings that would do nothing")
    return [f"{path}, {note}" for note in idle]


def _idle_filters(plan: Plan, names: set[str]) -> list[str]:
    levels = [lv for part in plan.parts for lv in (*part.levels, *(s.level for s in part.sources))]
    idle = {
        f"{rule.place}: '{rule.filter}' matches no tensor.{nearest_part(rule.filter, names)}": None
        for level in levels
        for rules in level.values()
        for rule in rules
        if rule.filter and not any(rule.filter in name for name in names)
    }
    return list(idle)
