"""Small data files."""

import json

from tests.support import tiny

COLOURS = [("sky", "blue"), ("fox", "red"), ("world", "green and blue"), ("dog", "brown")]

CALL = {"type": "function", "function": {"name": "stock", "arguments": {"x": 1}}}
TOOLS = [{"type": "function", "function": {"name": "stock", "description": "Counts lamps."}}]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def chat(*texts):
    """User and assistant in turn."""
    roles = ("user", "assistant")
    return [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]


def colours(path):
    return write(path, [{"prompt": f"The {a}?", "completion": b} for a, b in COLOURS])


def uneven(path, count=7):
    """Rows whose prompts and answers all differ in length."""
    words = tiny.TEXT.split()
    spans = ((words[i : 2 * i + 2], words[3 * i % 20 :][: 1 + 5 * i % 11]) for i in range(count))
    return write(path, [{"prompt": " ".join(a), "completion": " ".join(b)} for a, b in spans])
