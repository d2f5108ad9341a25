"""Small data files."""

import json

COLOURS = [("sky", "blue"), ("fox", "red"), ("world", "green and blue"), ("dog", "brown")]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def chat(*texts):
    """User and assistant in turn."""
    roles = ("user", "assistant")
    return [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]


def colours(path):
    return write(path, [{"prompt": f"The {a}?", "completion": b} for a, b in COLOURS])
