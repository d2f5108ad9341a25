"""An Ollama Modelfile for a GGUF file.

Ollama wants a Go template where the model has a Jinja one. So the model's own is run on a few
conversations of marker words, and the text that it puts between them is copied.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from afinar.architectures import tokenizer_export
from afinar.architectures.metadata import Metadata, plain
from afinar.architectures.tensors import EMBEDDING, placements
from afinar.architectures.vocabulary import FURTHER_STOPS, PREFIX, SAMPLING, TEMPLATE_KEY
from afinar.checkpoint import Checkpoint
from afinar.errors import InputError

_SYSTEM = "SystemWords"
_TURNS = [f"{role}Words{n}" for n in range(3) for role in ("User", "Assistant")][:-1]
_MARKER = re.compile(f"({'|'.join([_SYSTEM, *_TURNS])})")
_GO_TEMPLATE = (
    "{{ if .System }}<before_system>{{ .System }}<after_system>{{ else }}<opening>{{ end }}"
    '{{ $last := "" }}{{ range .Messages }}{{ if eq .Role "user" }}'
    '{{ if eq $last "assistant" }}<after_answer>{{ end }}{{ .Content }}{{ $last = .Role }}'
    '{{ else if eq .Role "assistant" }}<before_answer>{{ .Content }}{{ $last = .Role }}'
    '{{ end }}{{ end }}{{ if ne $last "assistant" }}<before_new_answer>{{ end }}'
)

_Render = Callable[[list[str]], list[str] | None]
"""Maps a conversation's markers to the text around them, or None if the template refuses it."""


@dataclass(frozen=True)
class _Framing:
    """The text that a template puts around a conversation."""

    opening: str
    before_system: str
    after_system: str
    before_answer: str
    after_answer: str
    before_new_answer: str


def modelfile(model: Checkpoint, gguf_file_name: str) -> bytes:
    """The text of a Modelfile that lies beside the GGUF file."""
    if not gguf_file_name.isprintable() or '"' in gguf_file_name or gguf_file_name.endswith(" "):
        raise InputError(f"A Modelfile cannot name {gguf_file_name!r}. Choose another name.")
    size = next(model[n].height for n, p in placements(model).items() if p.gguf_name == EMBEDDING)
    metadata, _ = tokenizer_export.to_metadata(model.files, size, "")
    lines = [f"FROM ./{gguf_file_name}"]
    if TEMPLATE_KEY in metadata:
        lines.append(f'TEMPLATE """{_go_template(_framing(_renderer(metadata)))}"""')
    stops = dict.fromkeys(_token(metadata, key) for key in ("eos_token_id", *FURTHER_STOPS))
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop and '"' not in stop]
    lines += [
        f"PARAMETER {key.replace('repetition', 'repeat')} {plain(metadata[gguf_key])}"
        for key, gguf_key in SAMPLING.items()
        if gguf_key in metadata
    ]
    return "".join(f"{line}\n" for line in lines).encode()


def _token(metadata: Metadata, key: str) -> str:
    """llama.cpp too passes over an id that is out of range."""
    tokens, index = metadata[f"{PREFIX}tokens"], metadata.get(PREFIX + key, -1)
    return str(tokens[index]) if 0 <= index < len(tokens) else ""


def _renderer(metadata: Metadata) -> _Render:
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> None:
        raise TemplateError(message)

    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # transformers' own tag, which marks the answers for training, prints nothing.
    source = re.sub(r"(\{%-?\s*(?:end)?)generation\b", r"\1with", metadata[TEMPLATE_KEY])
    tokens = {f"{role}_token": _token(metadata, f"{role}_token_id") for role in ("bos", "eos")}
    added_by_ollama = tokens["bos_token"] if metadata.get(f"{PREFIX}add_bos_token") else ""

    def render(markers: list[str]) -> list[str] | None:
        messages = [{"role": word.split("Words")[0].lower(), "content": word} for word in markers]
        try:
            text = jinja.from_string(source).render(
                messages=messages, add_generation_prompt=True, raise_exception=refuse, **tokens
            )
        except Exception:  # a template is a program, and can fail in any way
            return None
        pieces = _MARKER.split(text.removeprefix(added_by_ollama))
        return pieces[::2] if pieces[1::2] == markers else None

    return render


def _framing(render: _Render) -> _Framing:
    first, later = render(_TURNS[:1]), render(_TURNS)
    if not (first and later and later == [first[0], *later[1:3] * 2, first[1]]):
        raise InputError(
            "The chat template cannot be restated for Ollama: it does not put the same text around "
            "every turn. Leave out --modelfile, and write the Modelfile's TEMPLATE by hand."
        )
    # Where a template has no fixed place for a system message, it opens the first request.
    system = render([_SYSTEM, *_TURNS])
    opening = system[:2] if system and system[2:] == later[1:] else [first[0], "\n\n"]
    return _Framing(first[0], opening[0], opening[1], later[1], later[2], first[1])


def _go_template(framing: _Framing) -> str:
    literals = {name: _literal(text) for name, text in vars(framing).items()}
    return re.sub(r"<(\w+)>", lambda field: literals[field[1]], _GO_TEMPLATE)


def _literal(text: str) -> str:
    """Text in a Go template inside a Modelfile's triple quotes."""
    if "{" not in text and '"' not in text:
        return text
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"
