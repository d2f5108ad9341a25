"""The small files that travel with weights: config, tokenizer, chat template."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from afinar import limits
from afinar.checkpoint.own_code import code_of
from afinar.errors import InputError

Json = dict[str, Any]
Content = bytes | Callable[[], bytes]

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
ADAPTER_CONFIG = "adapter_config.json"
MODEL_CARD = "README.md"
METRICS = "metrics.jsonl"
PROVENANCE = "afinar.json"
PROCESSOR_TEMPLATE = "chat_template.json"
NAMED_TEMPLATES = "additional_chat_templates"
MODULES = "modules.json"
"""What sentence-transformers runs after the model, such as pooling. Each module has a folder."""
NAMED_WEIGHTS = "transformers_weights"
"""The key by which a config can name the file of its weights."""

TOKENIZER_FILES = (
    *(TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE, PROCESSOR_TEMPLATE),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "sentencepiece.model"),
    *("spm.model", "spm_char.model", "source.spm", "target.spm", "target_vocab.json"),
    *("tekken.json", "tiktoken.model", "normalizer.json", "entity_vocab.json", "byte_maps.json"),
    *("bpe.codes", "dict.txt", "vocab-src.json", "vocab-tgt.json", "prophetnet.tokenizer"),
    *("emoji.json", "word_shape.json", "word_pronunciation.json"),
)
_MORE_OF_TOKENIZER = re.compile(rf"[^/]+\.tiktoken|tokenizer\.model\.v\w+|{NAMED_TEMPLATES}/.+")
_OF_PROCESSOR = re.compile(r"((video_)?preprocessor|processor|audio_tokenizer)_config\.json")
_OF_MODULES = re.compile(r"(modules|config_sentence_transformers|sentence_[\w-]+_config)\.json")

_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


def is_of_tokenizer(name: str) -> bool:
    return name in TOKENIZER_FILES or bool(_MORE_OF_TOKENIZER.fullmatch(name))


def is_of_processor(name: str) -> bool:
    """Whether the file says how images, video or sound are prepared."""
    return bool(_OF_PROCESSOR.fullmatch(name)) or name.startswith("audio_tokenizer/")


def is_of_modules(name: str) -> bool:
    """Whether a carried file is sentence-transformers'. All other subfolders have known names."""
    is_elses = is_of_tokenizer(name) or is_of_processor(name) or name.endswith(".py")
    is_nested = "/" in name and not name.startswith("custom_generate/")
    return bool(_OF_MODULES.fullmatch(name)) or (is_nested and not is_elses)


def is_carried(name: str) -> bool:
    """Whether a file at the top of a model's folder travels with the weights, for its name."""
    is_config = name in (CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG)
    return is_config or is_of_tokenizer(name) or is_of_processor(name) or is_of_modules(name)


class SideFiles(Mapping[str, bytes]):
    """File contents by path in a folder. Content given as a function is made when first needed."""

    def __init__(self, contents: Mapping[str, Content] | None = None) -> None:
        self._contents = dict(contents or {})
        self._made: dict[Content, bytes] = {}
        self._checked: set[tuple[str, bytes]] = set()

    def __getitem__(self, name: str) -> bytes:
        content = self._contents[name]
        if not callable(content):
            return content
        if content not in self._made:
            self._made[content] = content()
        return self._made[content]

    def __contains__(self, name: object) -> bool:
        return name in self._contents

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents)

    def __len__(self) -> int:
        return len(self._contents)

    def source(self, name: str) -> Content | None:
        """One file's content as it was given, without making it."""
        return self._contents.get(name)

    def json(self, name: str) -> Json:
        """A fresh parse of one file; empty if there is no such file."""
        if name not in self:
            return {}
        if (name, content := self[name]) in self._checked:
            return dict(json.loads(content))
        from afinar.checkpoint import schemas  # pydantic is slow to import

        document = parse_json(content, name, whole_characters=name in TOKENIZER_FILES)
        schemas.check(name, document)
        self._checked.add((name, content))
        return document

    def replacing(self, contents: Mapping[str, Content | None]) -> "SideFiles":
        """A copy with these files added or replaced, or removed where the content is None."""
        merged = {**self._contents, **contents}
        copy = SideFiles({name: content for name, content in merged.items() if content is not None})
        copy._made, copy._checked = self._made, self._checked
        return copy

    def updating(self, name: str, changes: Json) -> "SideFiles":
        """A copy with some keys of one JSON file set."""
        document = self.json(name)
        if document | changes == document:
            return self
        return self.replacing({name: dump_json(document | changes)})

    def taking(self, belongs: Callable[[str], bool], other: "SideFiles") -> "SideFiles":
        """A copy with the other's files of one kind in place of its own, and the code they name."""
        theirs = list(filter(belongs, other))
        taken = {name: other._contents[name] for name in (*theirs, *code_of(theirs, other))}
        return self.replacing(dict.fromkeys(filter(belongs, self)) | taken)

    def with_tokenizer_of(self, other: "SideFiles") -> "SideFiles":
        return self.taking(is_of_tokenizer, other)

    @property
    def chat_template(self) -> str | None:
        """The default template, from wherever transformers would take it."""
        if CHAT_TEMPLATE in self:
            return self._text(CHAT_TEMPLATE)
        return self.named_templates.get("default") or None

    @property
    def named_templates(self) -> dict[str, str]:
        """Those in their folder, and in the tokenizer's settings or else the processor's. In the
        settings, a lone one is the default."""
        settings = map(self.json, (TOKENIZER_CONFIG, PROCESSOR_TEMPLATE))
        found: Any = next(filter(None, (each.get("chat_template") for each in settings)), {})
        if isinstance(found, list):
            found = {item["name"]: item["template"] for item in found}
        filed = filter(None, (re.fullmatch(rf"{NAMED_TEMPLATES}/(.+)\.jinja", n) for n in self))
        listed = {"default": found} if isinstance(found, str) else found
        return listed | {match[1]: self._text(match[0]) for match in filed}

    def _text(self, name: str) -> str:
        try:
            return self[name].decode()
        except UnicodeDecodeError:
            raise InputError(f"{name} is not UTF-8 text.") from None

    @property
    def stop_tokens(self) -> list[int]:
        """The ids that end generation."""
        ids = self.json(GENERATION_CONFIG).get("eos_token_id")
        if ids is None:
            ids = self.json(CONFIG).get("eos_token_id")
        return [ids] if isinstance(ids, int) else list(ids or [])


def listed_tokens(files: SideFiles) -> dict[str, int]:
    """Each token's id; empty if there is no tokenizer, or only a SentencePiece model."""
    if TOKENIZER in files:
        return tokens_of(files.json(TOKENIZER))
    lines = files.get("vocab.txt", b"").decode(errors="replace").removesuffix("\n").split("\n")
    listed = files.json("vocab.json") or {token: id_ for id_, token in enumerate(lines) if token}
    return listed and listed | files.json("added_tokens.json")


def tokens_of(tokenizer: Json) -> dict[str, int]:
    tokens = (tokenizer.get("model") or {}).get("vocab") or {}
    if isinstance(tokens, list):  # Unigram's (token, score) pairs
        tokens = {token: id_ for id_, (token, _) in enumerate(tokens)}
    return {**tokens, **{new["content"]: new["id"] for new in tokenizer.get("added_tokens") or ()}}


def text_config(config: Json) -> Json:
    """The part of a config that describes the language model: all of it, unless multimodal."""
    return config["text_config"] if isinstance(config.get("text_config"), dict) else config


def rope_parameters(config: Json) -> Json:
    """The rotary embedding's settings as transformers 5 keeps them, however a config has them."""
    outer = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key)}
    inner = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return outer | {key: value for key, value in inner.items() if value is not None}


def with_setting(files: SideFiles, key: str, value: Any) -> SideFiles:
    """One setting of the language model changed, if there is a config."""
    config = files.json(CONFIG)
    if not config or text_config(config).get(key) == value:
        return files
    text_config(config)[key] = value
    return files.replacing({CONFIG: dump_json(config)})


def with_stop_tokens(files: SideFiles, tokens: Iterable[int]) -> SideFiles:
    """With these among the tokens that end generation."""
    if not (new := [token for token in tokens if token not in files.stop_tokens]):
        return files
    return files.updating(GENERATION_CONFIG, {"eos_token_id": [*new, *files.stop_tokens]})


def parse_json(content: bytes, where: object, *, whole_characters: bool = False) -> Json:
    """`whole_characters` refuses half of a surrogate pair, which no name or token can hold."""
    try:
        document = json.loads(content.decode(json.detect_encoding(content)))
        if whole_characters and _SURROGATE.search(content):
            json.dumps(document, ensure_ascii=False).encode()
    except RecursionError:
        raise limits.NESTING.refusal(where) from None
    except ValueError as error:
        raise InputError(f"{where} is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise InputError(f"{where} should hold a JSON object.")
    limits.check_nesting(document, where)
    return document


def dump_json(document: Json) -> bytes:
    """A path may have bytes that are not UTF-8. Python's escape for those is JSON's too."""
    return (json.dumps(document, indent=2, ensure_ascii=False) + "\n").encode(
        errors="backslashreplace"
    )
