"""An Ollama Modelfile for a GGUF file."""

from collections.abc import Callable

from afinar.architectures import tokenizer_export
from afinar.architectures.metadata import Metadata, plain
from afinar.architectures.tensors import EMBEDDING, placements
from afinar.architectures.vocabulary import FURTHER_STOPS, PREFIX, SAMPLING, TEMPLATE_KEY
from afinar.checkpoint import Checkpoint
from afinar.errors import InputError
from afinar.formats.gguf.go_template import go_template
from afinar.formats.gguf.probing import renderer


def modelfile(
    model: Checkpoint, gguf_file_name: str, warn: Callable[[str], object] = lambda _: None
) -> bytes:
    """The text of a Modelfile that lies beside the GGUF file."""
    if not gguf_file_name.isprintable() or '"' in gguf_file_name or gguf_file_name.endswith(" "):
        raise InputError(f"A Modelfile cannot name {gguf_file_name!r}. Choose another name.")
    size = next(model[n].height for n, p in placements(model).items() if p.gguf_name == EMBEDDING)
    metadata, _ = tokenizer_export.to_metadata(model.files, size, "")
    lines = [f"FROM ./{gguf_file_name}"]
    if TEMPLATE_KEY in metadata:
        lines.append(f'TEMPLATE """{_template(metadata, warn)}"""')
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


def _template(metadata: Metadata, warn: Callable[[str], object]) -> str:
    tokens = {f"{role}_token": _token(metadata, f"{role}_token_id") for role in ("bos", "eos")}
    added_by_ollama = tokens["bos_token"] if metadata.get(f"{PREFIX}add_bos_token") else ""
    source: str = metadata[TEMPLATE_KEY]
    usual, for_tools = (
        renderer(str(each), tokens, added_by_ollama)
        for each in (source, metadata.get(f"{TEMPLATE_KEY}.tool_use", source))
    )
    return go_template(
        lambda **given: (for_tools if "tools" in given else usual)(**given), source, warn
    )
