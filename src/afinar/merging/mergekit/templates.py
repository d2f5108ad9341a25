"""The chat templates that a configuration may ask for by name."""

from afinar.errors import choose
from afinar.merging.merge import AUTO

_SYSTEM = "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"


def _turns(turn: str, opening: str, start: str = "") -> str:
    """A template from Jinja expressions for its start, a message `m`, and an answer's opening."""
    return (
        (f"{{{{ {start} }}}}" if start else "")
        + f"{{% for m in messages %}}{{{{ {turn} }}}}{{% endfor %}}"
        + f"{{% if add_generation_prompt %}}{{{{ {opening} }}}}{{% endif %}}"
    )


_TEMPLATES = {
    "alpaca": _turns(
        r"{'user': '### Instruction:\n', 'assistant': '### Response:\n'}.get(m.role, '')"
        r" + m.content | trim + (eos_token if m.role == 'assistant' else '') + '\n\n'",
        r"'### Response:\n'",
    ),
    "chatml": _turns(
        r"'<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n'",
        r"'<|im_start|>assistant\n'",
    ),
    "exaone": _SYSTEM
    + _turns(
        r"'[|' + m.role + '|]' + m.content + ('' if m.role == 'user' else '[|endofturn|]') + '\n'",
        "'[|assistant|]'",
        start=r"'' if system else '[|system|][|endofturn|]\n'",
    ),
    "llama3": _turns(
        r"'<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' + m.content | trim"
        " + '<|eot_id|>'",
        r"'<|start_header_id|>assistant<|end_header_id|>\n\n'",
        start="bos_token",
    ),
    "mistral": _SYSTEM
    + _turns(
        r"' [INST] ' + (system + '\n\n' if system and loop.index == 2 else '') + m.content"
        " + ' [/INST]' if m.role == 'user'"
        " else ' ' + m.content + eos_token if m.role == 'assistant' else ''",
        "''",
        start="bos_token",
    ),
}


def chat_template(setting: str | None) -> str | None:
    """What a `chat_template` setting stands for: a name, or a template itself."""
    if setting is None or "{" in setting:
        return setting
    return choose({AUTO: AUTO, **_TEMPLATES}, setting, "chat template")
