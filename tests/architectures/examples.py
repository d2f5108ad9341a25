"""Building the tiny models of `models.py`, and the ways to ask llama.cpp about one."""

import copy
import functools
import io
import json

import gguf
import numpy as np
import peft
import sentencepiece
import tokenizers
import torch
import transformers

import afinar
from afinar.architectures.pretokenizers import PRETOKENIZERS, definition
from afinar.checkpoint.experts import is_router
from tests.architectures.models import MODELS
from tests.support import peers, tiny

AWKWARD_TEXT = (
    "The quick brown fox  jumps\n\nover 12345 lazy dogs;   it's theFox's naïve café, 你好 🦙\tend. "
)
LONG_TEXT = tiny.TEXT + " " + AWKWARD_TEXT + tiny.TEXT[::-1][:60]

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


def build(name, path, *, fused=False, **changes):
    """The folder of one of MODELS: as it is published, or else as transformers holds it."""
    model_type, kind, settings = MODELS[name]
    settings = {"vocab_size": VOCABULARY} | copy.deepcopy(settings) | changes
    model = (_multimodal if "vision" in settings else tiny.model)(model_type, **settings)
    with torch.no_grad():
        for key, tensor in model.state_dict().items():  # those that start at 0 or 1
            if key.endswith(("_proj_bias", "correction_bias", "layer_scalar")):
                tensor += 0.1 * torch.randn_like(tensor)
            elif is_router(key) and tensor.ndim == 2:
                tensor.normal_(0, 0.3)
    return tiny.save(model, path, tokenizer(kind), save_original_format=not fused)


def _multimodal(model_type, text_type, vision, **settings):
    torch.manual_seed(0)
    text = tiny.SIZES | {"tie_word_embeddings": True, "initializer_range": 0.1} | settings
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text | {"model_type": text_type},
        vision_config=vision,
        tie_word_embeddings=text["tie_word_embeddings"],
    )
    return tiny.tuned(transformers.AutoModelForImageTextToText.from_config(config), 0, 0.05)


def loaded(folder):
    """transformers' model, in the class that the folder names. Every tensor must find its place."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, name).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model


def adapted(folder, path, **settings):
    """The model with a live adapter of PEFT's, which is also saved."""
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    live = peft.get_peft_model(loaded(folder), peft.LoraConfig(**settings))
    with torch.no_grad():
        for name, parameter in live.named_parameters():
            if "lora_" in name:
                parameter.normal_(std=0.1)
    live.save_pretrained(path, save_embedding_layers=False)
    return live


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
        model = loaded(model)
    with torch.no_grad():
        return model.eval()(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def llama_ids(path, text):
    prompt = path.with_suffix(".txt")
    prompt.write_bytes(text.encode())
    done = peers.run_llama("llama-tokenize", "-m", path, "-f", prompt, "--ids", "--no-escape")
    return json.loads(done.stdout)


def llama_logits(path, *options, text=LONG_TEXT, newer=False):
    """llama.cpp's token ids for a text, and its logits at each, computed in float32."""
    results = path.with_suffix(".results")
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 512, "-t", 1, "--no-escape")
    run = peers.run_newer_llama if newer else peers.run_llama
    run("llama-results", "-m", path, "-p", text, "-o", results, *exact, *options)
    found = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(results).tensors}
    return found["tokens"].tolist(), found["logits"].reshape(len(found["tokens"]), -1)
