"""Finding the weights among everything else that a training checkpoint holds."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from afinar import limits
from afinar.errors import InputError, refuse_any, suggestion
from afinar.formats.pytorch.unpickling import Inert, View, as_key

_EVERYTHING = "."
_TRAINING_STATE = re.compile(r"(^|_)(rng|random_state|scheduler|scaler|callbacks|loops)", re.I)

_Place = tuple[str, ...]


@dataclass(frozen=True)
class StateDict:
    views: dict[str, View]
    key: str
    """Where it is in the file; empty at the top."""
    others: tuple[str, ...]
    """What else the file holds."""


def find(root: Any, key: str | None, path: Path) -> StateDict:
    """The state dict at `key`, or else the only one. Dicts inside it add to its names."""
    # Shared references can make a small pickle describe a vast tree, or one without end.
    limits.check_unfolded(root, _size_and_children, limits.VALUES, path)
    leaves = dict(_leaves({"tensor": root} if isinstance(root, View) else root))
    chosen = _choose(leaves, key, path)
    inside = {at[len(chosen) :]: leaf for at, leaf in leaves.items() if at[: len(chosen)] == chosen}
    refuse_any(
        [f"{'.'.join(at)} ({leaf.origin})" for at, leaf in inside.items() if _is_exotic(leaf)],
        f"{path} has sparse, quantized or meta tensors, which afinar does not read",
        "Save them as dense float tensors.",
    )
    named = {at: ".".join(at) for at, leaf in inside.items() if isinstance(leaf, View)}
    refuse_any(
        [name for name, count in Counter(named.values()).items() if count > 1],
        f"{path} has tensors in different dicts that would get the same name",
        "Choose one of the dicts with --key.",
    )
    views = {name: inside[at] for at, name in named.items()}
    kept = {(*chosen, *at) for at in named}
    branches = {at[:depth] for at in kept for depth in range(len(at) + 1)}
    others = (
        ".".join(next(at[:depth] for depth in range(len(at) + 1) if at[:depth] not in branches))
        for at in leaves
        if at not in branches
    )
    return StateDict(views, ".".join(chosen), tuple(dict.fromkeys(others)))


def _choose(leaves: dict[_Place, Any], key: str | None, path: Path) -> _Place:
    views = {at: leaf for at, leaf in leaves.items() if isinstance(leaf, View) or _is_exotic(leaf)}
    if not views:
        raise InputError(f"{path} is a PyTorch file, and holds no model's tensors.")
    if key is not None:
        places = {".".join(at[:depth]): at[:depth] for at in views for depth in range(1, len(at))}
        places[_EVERYTHING] = ()
        if key not in places:
            raise InputError(
                f"{path} has no tensors under '{key}'.{suggestion(key, places)} "
                f"The keys are: {', '.join(list(places)[:12])}"
            )
        return places[key]
    holders = _holders(views)
    if len(holders) > 1:
        raise InputError(
            f"{path} holds several sets of tensors: "
            f"{', '.join('.'.join(at) or 'the top level' for at in holders[:12])}. Choose one with "
            f"--key, or all with `--key {_EVERYTHING}`. For a command without --key, convert first."
        )
    return holders[0]


def _holders(views: dict[_Place, Any]) -> list[_Place]:
    """The dicts that could be a model's. A loss, a counter or a generator's state is no model."""
    weights = [
        at
        for at, view in views.items()
        if isinstance(view, View)
        and view.shape
        and view.dtype.kind not in "biu"
        and not any(map(_TRAINING_STATE.search, at[:-1]))
    ]
    return list(dict.fromkeys(at[:-1] for at in weights or views))


def _is_exotic(leaf: Any) -> bool:
    return isinstance(leaf, Inert) and leaf.origin.startswith("torch._utils._rebuild")


def _leaves(node: Any, at: _Place = (), joined: bool = False) -> Iterator[tuple[_Place, Any]]:
    """Everything that is not a container, with the keys that lead to it.

    A module's parts are `joined` into one dotted key, which is its state dict's name.
    """
    parts = _module_parts(node)
    children = _children(node) if parts is None else parts
    if not children and parts is None:
        yield at, node
    for name, child in children.items():
        place = (*at[:-1], f"{at[-1]}.{name}") if joined else (*at, str(name))
        yield from _leaves(child, place, joined or parts is not None)


def _size_and_children(node: Any) -> tuple[int, Iterable[Any]]:
    return 1, (_module_parts(node) or _children(node)).values()


def _children(node: Any) -> dict[Any, Any]:
    if isinstance(node, Inert):  # a subclass of dict or list keeps its items
        node = node.items
    if isinstance(node, dict):
        return {} if "param_groups" in node else node  # an optimizer's state is never weights
    return dict(enumerate(node)) if isinstance(node, list) else {}


def _module_parts(node: Any) -> dict[str, Any] | None:
    """The tensors and submodules of a pickled or scripted nn.Module; None for anything else."""
    if not isinstance(node, Inert) or not isinstance(state := node.state, dict):
        return None
    if node.origin.startswith("__torch__"):
        return {name: part for name, part in state.items() if isinstance(part, View | Inert)}
    groups = [state.get(group) for group in ("_parameters", "_buffers", "_modules")]
    if not all(isinstance(group, dict) for group in groups):
        return None
    transient = state.get("_non_persistent_buffers_set", ())
    if isinstance(transient, Inert):  # older pickles build a set by calling it on a list
        transient = transient.arguments[0] if transient.arguments else ()
    skipped = set(map(as_key, transient)) if isinstance(transient, list) else set()
    parts = {name: part for group in groups if group for name, part in group.items()}
    return {name: part for name, part in parts.items() if part and name not in skipped}
