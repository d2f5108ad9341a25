"""What `afinar train --preview` prints."""

from collections.abc import Sequence

from afinar.api.preview import Preview, ShownExample, Span
from afinar.cli.text import in_colour, printable
from afinar.wording import counted

_ENDS = 300  # characters shown at each end of a long span
_MOST_LABELS = 20
_KINDS = {
    "chat": ("conversation", "conversations"),
    "text": ("window of text", "windows of text"),
    "classify": ("labelled row", "labelled rows"),
    "mixed": ("conversation or window of text", "conversations and windows of text"),
}


def render_examples(examples: Sequence[ShownExample], rows: int | None = None) -> None:
    """`rows` is how many there are, once that is known."""
    for example in examples:
        among = f" of {rows:,}" if rows else ""
        label = "" if example.label is None else f", label {printable(example.label)}"
        print(f"── {example.row:,}{among}: {counted(example.tokens, 'token')}{label}")
        print("".join(map(_marked, example.spans)), end="\n\n", flush=True)


def render_preview(preview: Preview, already_shown: int = 0) -> None:
    render_examples(preview.first[already_shown:], preview.examples)
    spells = any(span.spelt for example in preview.first for span in example.spans)
    leaks = counted(preview.also_in_validation, "also occurs", "also occur")
    counts = list(preview.labels.items())
    labels = [f"{name} ({count:,})" for name, count in counts[:_MOST_LABELS]]
    trained = f", of which {counted(preview.trained_tokens, 'is', 'are')} trained, marked ⟦so⟧"
    unused = f"; not read: {', '.join(preview.unused_columns)}" if preview.unused_columns else ""
    lines = {
        "columns": ", ".join(preview.columns) + unused,
        "labels": ", ".join(labels + ["…"] * (len(counts) > _MOST_LABELS)),
        "tokens": f"{preview.tokens:,}{'' if labels else trained}",
        "length": f"median {preview.median_length:,}, longest {preview.longest:,}",
        "too long": f"{counted(preview.rows_cut, 'row')} cut and {preview.rows_dropped:,} "
        f"dropped, at {preview.max_length:,} tokens",
        "repeats": counted(
            preview.duplicates, "row is an exact duplicate", "rows are exact duplicates"
        )
        + (f"; {leaks} in the validation data" if preview.also_in_validation else ""),
        "special": "text that only spells a special token is marked «so»" if spells else "",
    }
    print(f"{printable(preview.data)}: {counted(preview.examples, *_KINDS[preview.kind])}")
    for name, text in lines.items():
        if text:
            print(f"  {name:<10}{printable(text)}")


def _marked(span: Span) -> str:
    """Brackets, so that the marks survive in a log, and colour too on a terminal."""
    text = span.text
    for start, stop in reversed(span.spelt):
        text = f"{text[:start]}«{text[start:stop]}»{text[stop:]}"
    if (hidden := len(text) - 2 * _ENDS) > _ENDS:
        text = f"{text[:_ENDS]} … {hidden:,} characters … {text[-_ENDS:]}"
    if not span.trained:
        return printable(text)
    return f"\x1b[32m⟦{printable(text)}⟧\x1b[0m" if in_colour() else f"⟦{printable(text)}⟧"
