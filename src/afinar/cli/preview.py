"""What `afinar train --preview` prints."""

from afinar.api.preview import Preview, Span
from afinar.cli.text import in_colour, printable

_ENDS = 300  # characters shown at each end of a long span
_MOST_LABELS = 20
_KINDS = {"chat": "conversations", "text": "windows of text", "classify": "labelled rows"}


def render_preview(preview: Preview) -> None:
    for number, example in enumerate(preview.first, 1):
        label = "" if example.label is None else f", label {printable(example.label)}"
        print(f"── {number} of {preview.examples:,}: {example.tokens:,} tokens{label}")
        print("".join(map(_marked, example.spans)), end="\n\n")

    counts = list(preview.labels.items())
    labels = [f"{name} ({count:,})" for name, count in counts[:_MOST_LABELS]]
    trained = f", of which {preview.trained_tokens:,} are trained, marked ⟦so⟧"
    unused = f"; not read: {', '.join(preview.unused_columns)}" if preview.unused_columns else ""
    lines = {
        "columns": ", ".join(preview.columns) + unused,
        "labels": ", ".join(labels + ["…"] * (len(counts) > _MOST_LABELS)),
        "tokens": f"{preview.tokens:,}{'' if labels else trained}",
        "length": f"median {preview.median_length:,}, longest {preview.longest:,}",
        "too long": f"{preview.rows_cut:,} rows cut and {preview.rows_dropped:,} dropped, at "
        f"{preview.max_length:,} tokens",
    }
    print(f"{printable(preview.data)}: {preview.examples:,} {_KINDS[preview.kind]}")
    for name, text in lines.items():
        if text:
            print(f"  {name:<10}{printable(text)}")


def _marked(span: Span) -> str:
    """Brackets, so that the marks survive in a log, and colour too on a terminal."""
    text, hidden = span.text, len(span.text) - 2 * _ENDS
    if hidden > _ENDS:
        text = f"{text[:_ENDS]} … {hidden:,} characters … {text[-_ENDS:]}"
    if not span.trained:
        return printable(text)
    return f"\x1b[32m⟦{printable(text)}⟧\x1b[0m" if in_colour() else f"⟦{printable(text)}⟧"
