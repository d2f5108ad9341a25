"""Which layers an adapter changes."""

import re
from collections.abc import Collection, Sequence

from afinar.checkpoint.experts import GATE_UP
from afinar.errors import refuse_any, suggestion

EVERYTHING = "all-linear"


def chosen(
    linears: Collection[str], mixture: Collection[str], patterns: Sequence[str]
) -> list[str]:
    """By default the linear layers. A pattern matches the last parts of names, and `*` any text.

    One that matches no linear layer is tried on the experts and routers of the `mixture`.
    """
    if not patterns:
        return list(linears)
    found: set[str] = set()
    names = (*linears, *(_spellings(parameter)[-1] for parameter in mixture))
    problems, endings = [], dict.fromkeys(name.rpartition(".")[2] for name in names)
    for pattern in patterns:
        matches = set(filter(_ending(pattern).fullmatch, linears)) or reached(mixture, pattern)
        if pattern == EVERYTHING:
            matches = {*linears, *mixture}
        elif not matches:
            problems.append(f"'{pattern}'.{suggestion(pattern, [*endings, EVERYTHING])}")
        found |= matches
    refuse_any(
        problems,
        "These targets match no linear layer in the model's body",
        f"Its layers' names end in: {', '.join(endings)}.",
    )
    return [name for name in (*linears, *mixture) if name in found]


def reached(mixture: Collection[str], pattern: str) -> set[str]:
    return {name for name in mixture if any(map(_ending(pattern).fullmatch, _spellings(name)))}


def _ending(pattern: str) -> re.Pattern[str]:
    return re.compile(r"(.*\.)?" + ".*".join(map(re.escape, pattern.split("*"))))


def _spellings(parameter: str) -> list[str]:
    """The names that people know it by. Its own is the last."""
    halves = [parameter.replace(GATE_UP, half) for half in ("gate_proj", "up_proj")]
    return [*halves, parameter.removesuffix(".weight")]
