"""What tensor names tell about a model, whatever its architecture."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

_LAYER = re.compile(r"(?:^|\.)(\d{1,9})\.")
_EMBEDDING = re.compile(
    r"(?:^|\.)(?:embed_tokens|wte|word_embeddings|tok_embeddings|embed_in|shared)\.weight$"
)
_HEAD = re.compile(r"(?:^|\.)(?:lm_head|embed_out)\.weight$")


def split_layer(name: str) -> tuple[str, int, str] | None:
    """`model.layers.3.mlp.weight` as ("model.layers.", 3, ".mlp.weight"); None outside layers."""
    match = _LAYER.search(name)
    return (name[: match.start(1)], int(match[1]), name[match.end(1) :]) if match else None


def embedding_name(names: Iterable[str]) -> str | None:
    """The name of the token embedding."""
    return min(filter(_EMBEDDING.search, names), key=len, default=None)


def head_name(names: Iterable[str]) -> str | None:
    """The name of the language-model head, which a tied model does not store."""
    return next(filter(_HEAD.search, names), None)


def natural_order(name: str) -> list[str]:
    """A sort key that puts layer 2 before layer 10."""
    return [part.zfill(12) if part.isdigit() else part for part in name.split(".")]


def match_prefix(names: Collection[str], wanted: Collection[str]) -> dict[str, str]:
    """New names for those of `names` that equal a `wanted` name but for a wrapper's prefix.

    The prefix, such as `module.` or `transformer.`, may be on either side. There are no new names
    if two prefixes fit equally well, or if the names already fit better as they are.
    """
    strays = {name for name in names if name not in wanted}
    vacant = {name for name in wanted if name not in names}
    votes = Counter((prefix, "") for prefix in _prefixes_to(strays, vacant))
    votes.update(("", prefix) for prefix in _prefixes_to(vacant, strays))
    ranked = [*votes.most_common(2), (("", ""), 0), (("", ""), 0)]
    ((old, new), best), (_, second) = ranked[:2]
    if best <= max(second, len(names) - len(strays) - 1):
        return {}
    renamed = {name: new + name.removeprefix(old) for name in strays if name.startswith(old)}
    return {name: renamed[name] for name in names if renamed.get(name) in vacant}


def _prefixes_to(longer: Iterable[str], shorter: Collection[str]) -> list[str]:
    """Each dotted prefix whose removal turns one of `longer` into one of `shorter`."""
    return [
        name[: dot.end()]
        for name in longer
        for dot in re.finditer(r"\.", name)
        if name[dot.end() :] in shorter
    ]
