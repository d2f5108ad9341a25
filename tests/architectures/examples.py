"""A tiny model for each family and rotary scaling, and the ways to ask llama.cpp about one."""

import functools
import io
import json

import gguf
import numpy as np
import sentencepiece
import tokenizers
import torch
import transformers

import afinar
from afinar.architectures.pretokenizers import PRETOKENIZERS, definition
from tests.support import peers, tiny

AWKWARD_TEXT = (
    "The quick brown fox  jumps\n\nover 12345 lazy dogs;   it's theFox's naïve café, 你好 🦙\tend. "
)
LONG_TEXT = tiny.TEXT + " " + AWKWARD_TEXT + tiny.TEXT[::-1][:60]

_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8, "num_hidden_layers": 3}
_WINDOWED, _FULL = "sliding_attention", "full_attention"
_LONG_CONTEXT = {"max_position_embeddings": 2048}


def _rope(rope_type, **values):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, **values}}


def _longrope(pairs, original):
    factors = {
        "long_factor": np.linspace(1.5, 9, pairs).tolist(),
        "short_factor": np.linspace(1, 2, pairs).tolist(),
    }
    return _LONG_CONTEXT | _rope("longrope", original_max_position_embeddings=original, **factors)


_YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
_PHI3_SHORT = _longrope(3, 1024) | {"original_max_position_embeddings": 1024}
_PHI3_SHORT["rope_parameters"]["partial_rotary_factor"] = 0.75
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 6.0}

MODELS = {
    "llama": ("llama", "llama-bpe", {}),
    "llama, untied with biases": (
        "llama",
        "smollm",
        {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True, "head_dim": 12},
    ),
    "llama, linear": ("llama", "spm", _rope("linear", factor=3.0)),
    "llama, llama3": (
        "llama",
        "llama-bpe",
        {"head_dim": 32} | _rope("llama3", original_max_position_embeddings=64, **_LLAMA3),
    ),
    "llama, longrope": ("llama", "dbrx", _longrope(4, 32)),
    "mistral": ("mistral", "spm", {"sliding_window": None, "tie_word_embeddings": False}),
    "mistral, tekken": ("mistral", "tekken", {"head_dim": 16} | _rope("default")),
    "qwen2": ("qwen2", "qwen2", {}),
    "qwen2, yarn": ("qwen2", "qwen2", _rope("yarn", **_YARN)),
    "qwen3": ("qwen3", "qwen2", {"head_dim": 16}),
    "qwen3, yarn with its own gain": (
        "qwen3",
        "qwen2",
        {"head_dim": 16} | _rope("yarn", attention_factor=1.4, **_YARN),
    ),
    "gemma2": (
        "gemma2",
        "gemma",
        _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": ("gemma3_text", "gemma", _GEMMA | {"num_hidden_layers": 7}),
    "gemma3, linear": (
        "gemma3_text",
        "gemma",
        _GEMMA
        | {
            "layer_types": [_WINDOWED, _WINDOWED, _FULL],
            "rope_parameters": {
                _FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 3000.0},
                _WINDOWED: {"rope_type": "default", "rope_theta": 50.0},
            },
        },
    ),
    "phi3": ("phi3", "spm", {"tie_word_embeddings": False, "max_position_embeddings": 4096}),
    "phi3, long factors": (
        "phi3",
        "spm",
        _longrope(4, 32) | {"original_max_position_embeddings": 32},
    ),
    "phi3, partial with short factors": ("phi3", "gpt-4o", _PHI3_SHORT),
    "gpt2": ("gpt2", "gpt-2", {"n_inner": 96}),
}
"""A model type, a kind of tokenizer, and settings."""
FAMILIES = [name for name in MODELS if "," not in name]
VOCABULARY = 416
"""More rows than any of the tokenizers has tokens."""


@functools.cache
def sentencepiece_model(**changes):
    """A tokenizer.model trained as Llama's was."""
    model = io.BytesIO()
    settings = {
        "model_type": "bpe",
        "vocab_size": 400,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "hard_vocab_limit": False,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([tiny.TEXT, "so    far   apart      here"]),
        model_writer=model,
        minloglevel=2,
        num_threads=1,
        **settings | changes,
    )
    return model.getvalue()


def tokenizer(kind):
    if kind in ("spm", "gemma"):
        return _sentencepiece_tokenizer(kind)
    rule = PRETOKENIZERS[kind]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=rule.ignore_merges))
    document = json.loads(backend.to_str()) | {"pre_tokenizer": definition(rule)}
    backend = tokenizers.Tokenizer.from_str(json.dumps(document))
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([AWKWARD_TEXT * 2, tiny.TEXT], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        add_bos_token=rule.adds_bos,
        chat_template=tiny.CHAT_TEMPLATE,
    )


def _sentencepiece_tokenizer(kind):
    pieces = sentencepiece.SentencePieceProcessor(
        model_proto=sentencepiece_model(add_dummy_prefix=kind == "spm")
    )
    vocabulary = {pieces.id_to_piece(i): i for i in range(len(pieces))}
    scores = {piece: pieces.get_score(i) for piece, i in vocabulary.items()}
    merges = transformers.tokenization_utils_base.generate_merges(vocabulary, scores)
    build = transformers.LlamaTokenizer if kind == "spm" else transformers.GemmaTokenizer
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return build(vocab=vocabulary, merges=merges, add_bos_token=True, **roles)


def build(name, path, **changes):
    """The folder of one of MODELS."""
    model_type, kind, settings = MODELS[name]
    model = tiny.model(model_type, **{"vocab_size": VOCABULARY} | settings | changes)
    return tiny.save(model, path, tokenizer(kind))


def edit(path, **changes):
    """Set keys of a JSON file."""
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def to_gguf(model, path):
    afinar.save(model, path, sync=False, force=True)
    return path


def fields(path):
    """A file's metadata, as the gguf package reads it."""
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def arrays(path):
    """A file's tensors, as the gguf package reads them."""
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}


def ids(folder, text=LONG_TEXT):
    return transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids


def logits(model, tokens):
    if not isinstance(model, torch.nn.Module):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not report["missing_keys"]
        assert not report["unexpected_keys"]
    with torch.no_grad():
        return model.eval()(torch.tensor([tokens])).logits[0].numpy()


def llama_ids(path, text):
    prompt = path.with_suffix(".txt")
    prompt.write_bytes(text.encode())
    done = peers.run_llama("llama-tokenize", "-m", path, "-f", prompt, "--ids", "--no-escape")
    return json.loads(done.stdout)


def llama_logits(path, *options, text=LONG_TEXT):
    """llama.cpp's token ids for a text, and its logits at each, computed in float32."""
    results = path.with_suffix(".results")
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 512, "-t", 1, "--no-escape")
    peers.run_llama("llama-results", "-m", path, "-p", text, "-o", results, *exact, *options)
    found = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(results).tensors}
    return found["tokens"].tolist(), found["logits"].reshape(len(found["tokens"]), -1)
