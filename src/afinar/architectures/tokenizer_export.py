"""transformers' tokenizer files as GGUF metadata."""

import re
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np

from afinar.architectures import pretokenizers, sentencepiece, wordpiece
from afinar.architectures.metadata import Metadata
from afinar.architectures.tokenizer_import import StoredTokenizer
from afinar.architectures.vocabulary import (
    BYTE_LEVEL_BPE,
    FURTHER_STOPS,
    GEMMA4,
    GEMMA4_MARKERS,
    PHI3_NAME,
    PHI3_UNSTRIPPED,
    PREFIX,
    ROLES,
    SAMPLING,
    SENTENCEPIECE,
    SPACE,
    TEMPLATE_KEY,
    WORDPIECE,
    TokenType,
    Vocabulary,
)
from afinar.checkpoint import Json, SideFiles
from afinar.checkpoint.side_files import (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    text_config,
)
from afinar.errors import InputError, refuse_any

_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_RULE_OF_MODEL_TYPE = {"gpt2": "gpt-2", "qwen2": "qwen2", "qwen3": "qwen2"}
"""vocab.json and merges.txt do not say how text is split."""


def to_metadata(files: SideFiles, size: int, name: str) -> tuple[Metadata, list[str]]:
    """The metadata for an embedding of `size` rows in a model of this name, and any warnings."""
    stored = files.source(TOKENIZER)
    try:
        if isinstance(stored, StoredTokenizer) and len(stored.values["tokens"]) == size:
            values, strips, warnings = stored.values, stored.strips_spaces, list[str]()
        else:
            values, strips, warnings = _translated(files, size)
        ids, unplaced = _special_ids(files, list(values["tokens"]))
        prompting = _prompting(files)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"The model's tokenizer files are malformed: {error!r}.") from None
    if unplaced:
        warnings.append(f"A GGUF file names three stop tokens at most. Left out: {unplaced}.")
    if values.get("add_bos_token") and "bos_token_id" in values:  # it is the one that is added
        ids.pop("bos_token_id", None)
    if values.get("model") == WORDPIECE:  # whose tokenizer has the last word
        ids = {key: index for key, index in ids.items() if key not in values}
    end = ids.get("eos_token_id", values.get("eos_token_id"))
    if values.get("add_eos_token") and values.get("eos_token_id", end) != end:
        raise InputError(
            "llama.cpp can put only the end token after a text, and this tokenizer puts another."
        )
    values = values | {key: np.uint32(index) for key, index in ids.items()}
    metadata = {PREFIX + key: value for key, value in values.items()}
    return {"general.name": _safe_name(name, strips), **metadata, **prompting}, warnings


def _translated(files: SideFiles, size: int) -> tuple[Metadata, bool, list[str]]:
    """The values, whether added tokens swallow the white space after them, and any warnings."""
    definition, settings = files.json(TOKENIZER), files.json(TOKENIZER_CONFIG)
    if not definition and wordpiece.VOCABULARY_FILE in files:
        definition = wordpiece.definition_of(files[wordpiece.VOCABULARY_FILE], settings)
    added = _added_tokens(files, definition, settings)
    in_use = f"{files.chat_template} {settings.get('bos_token')} {settings.get('eos_token')}"
    # Gemma 3's text models keep an image token that their embedding has no row for.
    spare = {i: t["content"] for i, t in added.items() if i >= size and t["content"] not in in_use}
    added = {index: token for index, token in added.items() if index not in spare}
    vocabulary = _completed(_vocabulary(files, definition), added, size)
    tokens = [f"[PAD{i}]" if token is None else token for i, token in enumerate(vocabulary.tokens)]
    if is_wordpiece := vocabulary.rules["model"] == WORDPIECE:
        tokens = list(map(wordpiece.stored, tokens, vocabulary.types))
    if len(set(tokens)) < size:
        repeated = [token for token, count in Counter(tokens).items() if count > 1]
        refuse_any(repeated, "llama.cpp needs one id for each token, and these have several")
    values = {
        **vocabulary.rules,
        "tokens": tokens,
        "token_type": np.array(vocabulary.types, np.int32),
        **({"scores": np.array(vocabulary.scores, np.float32)} if vocabulary.scores else {}),
    }
    strips = any(token.get("rstrip") and token["content"] != "</s>" for token in added.values())
    warnings = [
        f"{text} is left out of the vocabulary: the embedding has no row {index}."
        for index, text in spare.items()
    ]
    values |= _added_around(definition, settings, values["model"])
    if is_wordpiece:
        values, warnings = wordpiece.framed(values), warnings + wordpiece.warnings(values)
    return values, strips and {"</s>", *PHI3_UNSTRIPPED} <= set(tokens), warnings


def _vocabulary(files: SideFiles, definition: Json) -> Vocabulary:
    """From the files that transformers would choose."""
    model_type = str(files.json(CONFIG).get("model_type"))
    if definition:
        return _from_definition(definition, model_type.startswith(GEMMA4))
    if sentencepiece.MODEL_FILE in files:
        return sentencepiece.read_model(files[sentencepiece.MODEL_FILE])
    rule = _RULE_OF_MODEL_TYPE.get(model_type)
    if rule and "vocab.json" in files and "merges.txt" in files:
        lines = files["merges.txt"].decode().split("\n")
        merges = [line.rstrip("\r") for line in lines if line and not line.startswith("#version")]
        rules = {"model": BYTE_LEVEL_BPE, "pre": rule, "merges": merges}
        return _listed(files.json("vocab.json"), rules)
    raise InputError(
        f"A GGUF file needs the model's {TOKENIZER} or {sentencepiece.MODEL_FILE}, and this model "
        "has neither."
    )


def _listed(ids: dict[str, int], rules: Metadata) -> Vocabulary:
    by_id = {index: token for token, index in ids.items()}
    if len(by_id) < len(ids) or not 0 <= min(by_id) <= max(by_id) < 1 << 24:
        raise InputError("The tokenizer's vocabulary has ids that are repeated or out of range.")
    tokens = list(map(by_id.get, range(max(by_id) + 1)))
    return Vocabulary(tokens, [TokenType.NORMAL] * len(tokens), None, rules)


def _from_definition(definition: Json, is_gemma4: bool) -> Vocabulary:
    model = definition["model"]
    if "max_input_chars_per_word" in model or model.get("type") == "WordPiece":
        return _listed(model["vocab"], wordpiece.rules(definition))
    if (
        "merges" not in model
        or model.get("continuing_subword_prefix")
        or model.get("end_of_word_suffix")
    ):
        raise InputError(
            "A GGUF file takes WordPiece, or a byte-level or SentencePiece BPE, and this "
            f"{model.get('type')} tokenizer is none of those."
        )
    normalizers = _steps(definition.get("normalizer"), "normalizers")
    splitters = _steps(definition.get("pre_tokenizer"), "pretokenizers")
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]
    if model.get("byte_fallback") and all(step["type"] != "ByteLevel" for step in splitters):
        rules = _sentencepiece_rules(normalizers + splitters)
        if is_gemma4 and not rules["add_space_prefix"]:
            rules |= {"model": GEMMA4, "merges": merges}
        vocabulary = _listed(model["vocab"], rules)
        pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
        for byte in _BYTES:
            if byte in model["vocab"]:
                vocabulary.types[model["vocab"][byte]] = TokenType.BYTE
        return replace(vocabulary, scores=sentencepiece.scores_of(vocabulary.tokens, pairs))
    if normalizers not in ([], [{"type": "NFC"}]):
        raise InputError(f"llama.cpp cannot apply this tokenizer's normalizer: {normalizers}.")
    added = {token["content"] for token in definition.get("added_tokens") or ()}
    merges_suffice = partial(pretokenizers.merges_make, model["vocab"].keys() - added, merges)
    rules = {
        "model": BYTE_LEVEL_BPE,
        "pre": pretokenizers.recognise(splitters, bool(model.get("ignore_merges")), merges_suffice),
        "normalizer.nfc": np.bool_(bool(normalizers)),
        "merges": merges,
    }
    return _listed(model["vocab"], rules)


def _steps(stage: Json | None, key: str) -> list[Json]:
    """One stage of a tokenizer.json, as a flat list."""
    if stage and stage["type"] == "Sequence":
        return [step for inner in stage[key] for step in _steps(inner, key)]
    return [stage] if stage else []


def _sentencepiece_rules(steps: list[Json]) -> Metadata:
    rules: Metadata = {"model": SENTENCEPIECE, "pre": "default"}
    adds_space = marks_spaces = False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                adds_space = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                marks_spaces = True
            case {"type": "Split", "pattern": {"String": " "}} if marks_spaces:
                pass  # no space is left to split at
            case {"type": "Metaspace", "replacement": "▁", "split": False} if (
                scheme := step.get("prepend_scheme", "always")
            ) in ("always", "first", "never"):
                rules["metaspace.prepend_scheme"] = scheme
                adds_space, marks_spaces = adds_space or scheme != "never", True
            case _:
                raise InputError(f"llama.cpp cannot apply this step of the tokenizer: {step}.")
    if not marks_spaces:
        raise InputError(f"llama.cpp writes a space as {SPACE}, and this tokenizer does not.")
    return rules | {"add_space_prefix": np.bool_(adds_space)}


def _added_tokens(files: SideFiles, definition: Json, settings: Json) -> dict[int, Json]:
    added = {index: {"content": text} for text, index in files.json("added_tokens.json").items()}
    added |= {token["id"]: token for token in definition.get("added_tokens") or ()}
    by_id = settings.get("added_tokens_decoder") or {}
    return added | {int(index): token for index, token in by_id.items()}


def _completed(vocabulary: Vocabulary, added: dict[int, Json], size: int) -> Vocabulary:
    """With the added tokens, and an entry for each row of the embedding."""
    count = max(len(vocabulary.tokens), max(added, default=0) + 1)
    if count > size:
        raise InputError(
            f"The tokenizer has {count} ids, and the embedding only {size} rows. "
            "Resize the embedding after adding tokens."
        )
    padding = size - len(vocabulary.tokens)
    tokens: list[str | None] = [*vocabulary.tokens, *[None] * padding]
    types = [*vocabulary.types, *[TokenType.NORMAL] * padding]
    scores = vocabulary.scores and vocabulary.scores + [min(vocabulary.scores)] * padding
    for index, token in added.items():
        text, is_piece = token["content"], tokens[index] == token["content"]
        if vocabulary.rules["model"] == GEMMA4 and text in GEMMA4_MARKERS:
            tokens[index], types[index] = text, TokenType.USER_DEFINED
        elif token.get("special") or re.fullmatch(r"<\|.*\|>", text):
            if not (is_piece and types[index] == TokenType.UNKNOWN):
                tokens[index], types[index] = text, TokenType.CONTROL
        # Gemma lists its runs of ▁ as added tokens, yet spaces reach them only through merges.
        elif not (scores and is_piece and SPACE in text and token.get("normalized") is False):
            tokens[index], types[index] = text, TokenType.USER_DEFINED
    for index, text in enumerate(tokens):
        if text is None:
            types[index] = TokenType.UNUSED
        elif scores and types[index] == TokenType.USER_DEFINED:
            tokens[index] = text.replace(SPACE, " ")  # these are sought in the raw text
    if scores and (missing := _missing_bytes(tokens)):
        raise InputError(
            f"llama.cpp needs a token for every byte, and there is none for {missing}."
        )
    return replace(vocabulary, tokens=tokens, types=types, scores=scores)


def _missing_bytes(tokens: list[str | None]) -> str | None:
    known = set(tokens)
    lacking = (n for b, n in enumerate(_BYTES) if not (n in known or (b < 128 and chr(b) in known)))
    return next(lacking, None)


def _special_ids(files: SideFiles, tokens: list[str]) -> tuple[dict[str, int], list[int]]:
    """The special tokens' ids by key, and the stop tokens for which there is no key."""
    named = files.json("special_tokens_map.json") | files.json(TOKENIZER_CONFIG)
    config = files.json(CONFIG)
    config = text_config(config) | config
    ids = {}
    for role, gguf_role in ROLES.items():
        token = named.get(f"{role}_token")
        token = token["content"] if isinstance(token, dict) else token
        index = tokens.index(token) if token and token in tokens else config.get(f"{role}_token_id")
        if isinstance(index, int) and 0 <= index < len(tokens):
            ids[f"{gguf_role}_token_id"] = index
    first = [ids["eos_token_id"]] if "eos_token_id" in ids else []
    stops = [i for i in dict.fromkeys(first + files.stop_tokens) if 0 <= i < len(tokens)]
    keys = ("eos_token_id", *FURTHER_STOPS)
    return ids | dict(zip(keys, stops, strict=False)), stops[len(keys) :]


def _added_around(definition: Json, settings: Json, model: str) -> Metadata:
    """Whether a text gets a token before it and one after, and which."""
    if not definition:
        usual = {"bos": model == SENTENCEPIECE, "eos": False}
        wanted = {role: settings.get(f"add_{role}_token", usual[role]) for role in usual}
        return {f"add_{role}_token": np.bool_(wanted[role]) for role in usual}
    around: dict[str, list[int]] = {"bos": [], "eos": []}
    for step in _steps(definition.get("post_processor"), "processors"):
        if step["type"] == "TemplateProcessing":
            side = around["bos"]
            for item in step["single"]:
                if "Sequence" in item:
                    side = around["eos"]
                else:
                    side += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
        elif step["type"] == "BertProcessing" and model == WORDPIECE:
            around = {"bos": step["cls"][1:], "eos": step["sep"][1:]}
        elif step["type"] != "ByteLevel":
            raise InputError(f"llama.cpp cannot apply this tokenizer's {step['type']}.")
    if len(around["bos"]) > 1 or len(around["eos"]) > 1:
        raise InputError(
            "llama.cpp can put one token before a text and one after. This tokenizer puts "
            f"{around['bos']} before and {around['eos']} after."
        )
    flags: Metadata = {f"add_{role}_token": np.bool_(bool(ids)) for role, ids in around.items()}
    return flags | {f"{role}_token_id": np.uint32(ids[0]) for role, ids in around.items() if ids}


def _safe_name(name: str, strips: bool) -> str:
    """A name that makes llama.cpp treat white space as Phi-3 does if, and only if, `strips`."""
    if strips:
        return name if re.search(PHI3_NAME, name) else f"{name} (phi3)"
    return re.sub(PHI3_NAME, r"\1 \2", name)


def _prompting(files: SideFiles) -> Metadata:
    """The chat templates, and the sampling that the model's makers advise."""
    metadata: Metadata = {TEMPLATE_KEY: files.chat_template} if files.chat_template else {}
    if others := {name: text for name, text in files.named_templates.items() if name != "default"}:
        metadata |= {f"{TEMPLATE_KEY}.{name}": text for name, text in others.items()}
        metadata[f"{TEMPLATE_KEY}s"] = list(others)
    generation = files.json(GENERATION_CONFIG)
    for key, gguf_key in SAMPLING.items():
        if generation.get(key) is not None:
            metadata[gguf_key] = (np.int32 if key == "top_k" else np.float32)(generation[key])
    return metadata
