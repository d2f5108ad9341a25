"""The chat templates that `--chat-template` knows by name."""

import os
from pathlib import Path

from afinar.formats.table import has_model_suffix
from afinar.merging.mergekit.templates import chat_template

_CHATML = r"""
{%- set system = messages[0].content if messages[0].role == 'system' else none %}
{%- set asked = namespace(last=0) %}
{%- for message in messages %}
    {%- if message.role == 'user' %}{% set asked.last = loop.index0 %}{% endif %}
{%- endfor %}
{%- if tools %}
    {{- '<|im_start|>system\n' + (system + '\n\n' if system else '') + '<tools>\n' }}
    {%- for tool in tools %}
        {{- tool | tojson + '\n' }}
    {%- endfor %}
    {{- '</tools>\nTo call a tool, write its name and arguments as JSON in <tool_call> tags.' }}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message.role == 'assistant' %}
        {{- '<|im_start|>assistant\n' }}
        {%- if message.reasoning_content and loop.index0 > asked.last %}
            {{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}
        {%- endif %}
        {{- message.content or '' }}
        {%- for call in message.tool_calls or [] %}
            {{- '\n' if message.content or not loop.first else '' }}
            {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
            {{- call.function.arguments | tojson + '}\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\n' }}
    {%- elif message.role == 'tool' %}
        {{- '<|im_start|>user\n<tool_response>\n' + message.content }}
        {{- '\n</tool_response><|im_end|>\n' }}
    {%- elif not (tools and loop.first and message.role == 'system') %}
        {{- '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}
"""
"""With the tags for tools and reasoning that llama.cpp, Ollama and vLLM parse."""

NAMES = ("chatml", "llama3", "mistral", "alpaca")
_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt")


def named(name: str, with_bos: bool) -> str:
    """`with_bos` says that the model expects a BOS before any text."""
    source = _CHATML.lstrip() if name == "chatml" else str(chat_template(name))
    return "{{- bos_token }}" + source if with_bos and "bos_token" not in source else source


def is_file(name: str | os.PathLike[str]) -> bool:
    """Whether it names a template's own file, and not a model."""
    path = Path(name)
    return path.suffix in _SUFFIXES or (os.path.isfile(path) and not has_model_suffix(path))  # noqa: PTH113
