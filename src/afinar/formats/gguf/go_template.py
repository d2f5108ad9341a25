"""A Jinja chat template restated as the Go template that Ollama wants.

The result is a loop over the messages that remembers the kind of the last part, and prints the
text that the Jinja template puts between that and the next.
"""

import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from afinar.errors import InputError
from afinar.formats.gguf.probing import DEFINITIONS, Joints, Prober

_TEXT = ("user", "user assistant user assistant user")
_CALLS = (
    *_TEXT,
    "user call tool",
    "user call tool assistant user call tool call tool assistant user",
)
_IF_POSSIBLE = ("user call call tool tool", "user assistant call tool", "user call tool user")
_THINK_TAGS = re.compile(r"<[\w:]*think>|\[THINK\]")
_BY_HAND = "write the Modelfile's TEMPLATE by hand"


@dataclass(frozen=True)
class _Framing:
    """A template's joints, for one setting of its switch for thinking."""

    plain: Joints
    with_tools: Joints
    """Empty unless Ollama can parse the template's calls."""


def go_template(render: Callable[..., str], source: str, warn: Callable[[str], object]) -> str:
    if not (usual := _framing(Prober(render, {}))):
        raise InputError(
            "The chat template cannot be restated for Ollama: it does not put the same text around "
            f"every turn. Leave out --modelfile, and {_BY_HAND}."
        )
    on, off = (_framing(Prober(render, {"enable_thinking": s})) or usual for s in (True, False))
    if not usual.with_tools and "ToolWords" in Prober(render, {}).text("user", tools=True):
        warn(
            "The Modelfile has no tool calling. A Go template restates only tools and calls that "
            f"are JSON. Add Ollama's RENDERER and PARSER for this family, or {_BY_HAND}."
        )
    if not (tags := _THINK_TAGS.search(source)) and on != off:
        warn(f"The Modelfile has no thinking, since its tags are unknown. For that, {_BY_HAND}.")

    writer = _Writer(usual, on, off) if tags else _Writer(usual, usual, usual)
    return writer.head() + writer.loop(tags[0] if tags else "")


def _framing(prober: Prober) -> _Framing | None:
    if not (plain := prober.joints(*_TEXT)):
        return None
    # Where a template has no fixed place for a system message, it opens the first request.
    fallback = {("start", "system"): plain["start", "user"], ("system", "user"): "\n\n"}
    plain = prober.joints(*_TEXT, f"system {_TEXT[1]}") or plain | fallback
    probes, calling = list(_CALLS), prober.joints(*_CALLS, tools=True)
    for probe in (f"system {_TEXT[1]}", *_IF_POSSIBLE) if calling else ():
        if more := prober.joints(*probes, probe, tools=True):
            probes, calling = [*probes, probe], more
    shared = [pair for pair in plain if {*pair} <= {"user", "assistant", "end"}]
    if not calling or not _opening(calling, False) or any(calling[p] != plain[p] for p in shared):
        return _Framing(plain, {})
    return _Framing(plain, calling)


def _opening(joints: Joints, has_system: bool) -> list[str]:
    """The kinds of part from the start to the first request, if the tools are among them."""
    for kind in DEFINITIONS:
        for middle in ([kind, "system"], ["system", kind]) if has_system else ([kind],):
            kinds = ["start", *middle, "user"]
            if all(pair in joints for pair in (*itertools.pairwise(kinds), (kind, kind))):
                return kinds
    return []


@dataclass(frozen=True)
class _Writer:
    usual: _Framing
    thinking: _Framing
    not_thinking: _Framing

    def head(self) -> str:
        """All that comes before the first request."""
        plain = _either(
            ".System", *map(self._parts, (["start", "system", "user"], ["start", "user"]))
        )
        if not (joints := self.usual.with_tools):
            return plain
        alone = self._parts(_opening(joints, False), tools=True)
        kinds = _opening(joints, True)
        with_system = self._parts(kinds, tools=True) if kinds else alone + "{{ .System }}\n\n"
        return _either(".Tools", _either(".System", with_system, alone), plain)

    def loop(self, think_tag: str) -> str:
        def part(kind: str) -> str:
            return self._before(kind) + "{{ .Content }}{{ $last = .Role }}"

        answer, result = part("assistant"), ""
        if joints := self.usual.with_tools:
            # A template may have no place for text beside a call.
            shown = (
                "or .Content (not (len .ToolCalls))"
                if ("assistant", "call") in joints
                else "not (len .ToolCalls)"
            )
            answer = _either(shown, answer) + self._calls()
            result = '{{ else if eq .Role "tool" }}' + part("tool")
        if think_tag:  # Ollama looks here for the tags. Earlier reasoning is not sent again
            closer = f"{think_tag[0]}/{think_tag[1:]}"
            answer += _either("false", think_tag + "{{ .Thinking }}" + closer)
        return (
            '{{ $last := "" }}{{ range .Messages }}{{ if eq .Role "user" }}' + part("user")
            + '{{ else if eq .Role "assistant" }}' + answer + result + "{{ end }}{{ end }}"
            + _either('ne $last "assistant"', self._before("end"))
        )  # fmt: skip

    def _calls(self) -> str:
        """Ollama takes the first text here, though it is never printed, as what opens a call."""
        joints = self.usual.with_tools
        opening = joints["user", "call"].removeprefix(joints["user", "assistant"].rstrip())
        tag = _literal(opening.partition("{")[0].strip())
        call = (
            self._before("call") + "{{ .Function.Name }}" + self._joint("call", "arguments", True)
            + '{{ .Function.Arguments }}{{ $last = "arguments" }}'
        )  # fmt: skip
        return _either(
            ".ToolCalls", _either("false", tag) + "{{ range .ToolCalls }}" + call + "{{ end }}"
        )

    def _parts(self, kinds: list[str], tools: bool = False) -> str:
        text = ""
        for before, kind in itertools.pairwise(kinds):
            text += self._joint(before, kind, tools) + ("{{ .System }}" if kind == "system" else "")
            if kind in DEFINITIONS:
                each = "{{ json $tool }}" if kind == "definition" else "{{ json $tool.Function }}"
                between = _either("$index", self._joint(kind, kind, tools))
                text += "{{ range $index, $tool := .Tools }}" + between + each + "{{ end }}"
        return text

    def _before(self, kind: str) -> str:
        """The text before a part, by the kind of the last. The default follows a request."""
        known = self.usual.with_tools | self.usual.plain
        text = self._joint("user", kind) if ("user", kind) in known else ""
        for last in ("assistant", "arguments", "tool"):
            if (last, kind) in known:
                text = _either(f'eq $last "{last}"', self._joint(last, kind), text)
        return text

    def _joint(self, before: str, after: str, tools: bool | None = None) -> str:
        """As the switch for thinking has it."""
        pair = before, after
        tools = pair not in self.usual.plain if tools is None else tools
        usual, on, off = (f.with_tools if tools else f.plain for f in vars(self).values())
        default, if_on, if_off = (
            _literal(each.get(pair, usual[pair])) for each in (usual, on, off)
        )
        return _either("$.IsThinkSet", _either("$.Think", if_on, if_off), default)


def _either(condition: str, if_so: str, otherwise: str = "") -> str:
    if if_so == otherwise:
        return if_so
    alternative = otherwise and "{{ else }}" + otherwise
    return "{{ if " + condition + " }}" + if_so + alternative + "{{ end }}"


def _literal(text: str) -> str:
    """Text in a Go template inside a Modelfile's triple quotes."""
    if "{" not in text and '"' not in text:
        return text
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"
