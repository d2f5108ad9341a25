"""The text that a chat template puts between the parts of a conversation.

The template is run on conversations of marker words. A probe names their parts in order, such as
"user call tool". Between any two kinds of part, the text must always be the same.
"""

import itertools
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from afinar.checkpoint.scheduler import once

Joints = dict[tuple[str, str], str]
"""The text between two kinds of part, of which "start" and "end" are the conversation's own."""

_ID = "call00001"
_FUNCTION = {
    "name": "ToolWords",
    "description": "Words.",
    "parameters": {
        "type": "object",
        "properties": {"key": {"type": "string", "description": "Words."}},
        "required": ["key"],
    },
}
_TOOL = {"type": "function", "function": _FUNCTION}
_ARGUMENTS = {"key": "ArgumentWords"}
_CALL = {"id": _ID, "type": "function", "function": {"name": "CallWords", "arguments": _ARGUMENTS}}


def _as_json(value: Any) -> str:
    """A pattern for it, with any white space."""
    return r"\s*".join(map(re.escape, re.findall(r'"[^"]*"|\S', json.dumps(value))))


_MARKERS = {
    **{role: f"{role.title()}Words" for role in ("system", "user", "assistant")},
    "tool": "ResultWords",
    "call": "CallWords",
    "arguments": _as_json(_ARGUMENTS),
    "definition": _as_json(_TOOL),
    "function": _as_json(_FUNCTION),
}
_MARKER = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _MARKERS.items()))
DEFINITIONS = ("definition", "function")
"""A tool's schema, with its wrapper or without."""


@dataclass(frozen=True)
class Prober:
    render: Callable[..., str]
    settings: Mapping[str, Any]
    """The template's arguments."""

    def text(self, probe: str, tools: bool = False) -> str:
        """Empty if the template refuses the conversation."""
        given = {"tools": [_TOOL, _TOOL]} if tools else {}
        try:
            return self.render(messages=_messages(probe), **given, **self.settings)
        except Exception:  # a template is a program, and can fail in any way
            return ""

    def joints(self, *probes: str, tools: bool = False) -> Joints | None:
        """None unless each probe comes out whole and in order, and all agree."""
        found: Joints = {}
        for probe in probes:
            text = self.text(probe, tools)
            marks = list(_MARKER.finditer(text))
            kinds = [str(mark.lastgroup) for mark in marks]
            spoken = [kind for kind in kinds if kind not in (*DEFINITIONS, "arguments")]
            if spoken != probe.split() or kinds.count("arguments") != kinds.count("call"):
                return None
            edges = [0, *(edge for mark in marks for edge in mark.span()), len(text)]
            between = (
                text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True)
            )
            for pair, joint in zip(
                itertools.pairwise(["start", *kinds, "end"]), between, strict=True
            ):
                if found.setdefault(pair, joint) != joint or _ID in joint or "ToolWords" in joint:
                    return None
        return found


def _messages(probe: str) -> list[dict[str, Any]]:
    """A call joins the assistant's text or call before it."""
    messages: list[dict[str, Any]] = []
    for kind in probe.split():
        if kind != "call":
            named = {"name": "CallWords", "tool_call_id": _ID} if kind == "tool" else {}
            messages.append({"role": kind, "content": _MARKERS[kind], **named})
            continue
        if messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        messages[-1].setdefault("tool_calls", []).append(_CALL)
    return messages


def renderer(source: str, tokens: Mapping[str, str], added_bos: str) -> Callable[..., str]:
    """The template as transformers runs it, up to the generation prompt and without `added_bos`."""
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> None:
        raise TemplateError(message)

    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = json.dumps
    # transformers' own tag, which marks the answers for training, prints nothing.
    source = re.sub(r"(\{%-?\s*(?:end)?)generation\b", r"\1with", source)
    compiled = once(lambda: jinja.from_string(source))

    def render(**values: Any) -> str:
        text = compiled().render(
            add_generation_prompt=True, raise_exception=refuse, **tokens, **values
        )
        return text.removeprefix(added_bos)

    return render
