"""Self-contained HTML pages: one file, which works offline and fetches nothing.

Every function here takes plain text and escapes it, unless a parameter says that it is markup.
"""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from importlib import resources
from pathlib import Path

from afinar.errors import InputError
from afinar.storage import atomic
from afinar.version import __version__


@dataclass(frozen=True)
class Number:
    """A table cell that sorts by its value and not by its text."""

    value: float
    text: str


def check_page_path(path: Path) -> None:
    """A page replaces an earlier one without asking, so its name must be that of a page."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"{path} cannot take an HTML page. Name a file that ends in .html.")


def write_page(path: Path, title: str, markup: Iterable[str]) -> None:
    check_page_path(path)
    assets = resources.files(__package__)
    style, script = (assets.joinpath(f"page.{kind}").read_text("utf-8") for kind in ("css", "js"))
    # The browser then runs our script alone, and loads nothing, whatever a name in the page says.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    lines = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        element("title", title),
        f"<style>{style}</style>",
        element("h1", title),
        *markup,
        element("footer", f"Written by afinar {__version__}"),
        f"<script>{script}</script>\n</html>\n",
    ]
    atomic.write_bytes(path, "\n".join(lines).encode(errors="backslashreplace"))


def element(tag: str, text: str, **attributes: str) -> str:
    written = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    return f"<{tag}{written}>{escape(text)}</{tag}>"


def figures(values: Iterable[tuple[str, str]]) -> str:
    """A row of headline numbers, each with its caption."""
    items = (f"<div>{element('dd', text)}{element('dt', name)}</div>" for name, text in values)
    return f"<dl>{''.join(items)}</dl>"


def table(header: Sequence[str], rows: Sequence[Sequence[str | Number]]) -> str:
    """A table that a click on a heading sorts."""
    kinds = ["number" if isinstance(cell, Number) else "text" for cell in rows[0]]
    headings = "".join(
        f'<th class="{kind}">{element("button", title)}</th>'
        for title, kind in zip(header, kinds, strict=True)
    )
    body = "\n".join(f"<tr>{''.join(map(_cell, row))}</tr>" for row in rows)
    return (
        f'<div class="scroll"><table class="sortable"><thead><tr>{headings}</tr></thead>\n'
        f"<tbody>\n{body}\n</tbody></table></div>"
    )


def _cell(cell: str | Number) -> str:
    if isinstance(cell, str):
        return element("td", cell)
    key = repr(float(cell.value)).replace("inf", "Infinity")  # as JavaScript spells it
    return element("td", cell.text, class_="number", **{"data-value": key})
