"""llama.cpp itself as the judge: a round trip through our own code would hide paired errors."""

import functools
import json
import subprocess
import unicodedata

import numpy as np
import pytest
import tokenizers
import transformers
from safetensors.torch import save_file

import afinar
from afinar.architectures import tokenizer_export, tokenizer_import
from afinar.checkpoint import SideFiles
from afinar.formats.gguf import container
from benchmarks import converter, tools
from tests.architectures import examples
from tests.support import peers, tiny

pytestmark = pytest.mark.peer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_VOCABULARIES = ["gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "starcoder"]
REAL_VOCABULARIES += ["qwen35", "gemma-4", "bert-bge"]


def installed(find, *arguments):
    try:
        return find(*arguments)
    except tools.MissingTool as error:
        peers.missing(error)


def convert(folder, path, outtype="f32"):
    command = [*installed(converter.converter_command), folder, "--outfile", path]
    done = subprocess.run([*command, "--outtype", outtype], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return path


def test_real_gpt2_gives_transformers_ids_and_logits(tmp_path):
    folder = peers.hub_model("distilbert/distilgpt2")

    tokens, logits = examples.llama_logits(examples.to_gguf(folder, tmp_path / "model.gguf"))

    assert tokens == examples.ids(folder)
    np.testing.assert_allclose(logits, examples.logits(folder, tokens), atol=0.1)  # of about 100


@pytest.mark.parametrize("preset", ["q8_0", "q4_0"])
def test_smollm_answers_a_question(preset, tmp_path):
    path = examples.to_gguf(afinar.quantize(peers.hub_model(SMOLLM), preset), tmp_path / "m.gguf")

    question = ("-p", "What is the capital of France?", "--jinja", "--single-turn")
    done = peers.run_llama("llama-completion", "-m", path, *question, "--temp", 0, "-n", 200)

    assert "Paris" in done.stdout
    assert "[end of text]" in done.stdout


@pytest.mark.parametrize("kind", ["smollm", "spm"])
def test_an_added_token_is_one_id_in_llama_cpp_too(kind, tmp_path):
    tokenizer = examples.tokenizer(kind)
    tokenizer.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    tokenizer.add_special_tokens({"extra_special_tokens": ["[CALL]"]})
    folder = tiny.save(tiny.model(vocab_size=examples.VOCABULARY), tmp_path / "model", tokenizer)
    text = "the dog<think>[CALL]"

    tokens = examples.llama_ids(examples.to_gguf(folder, tmp_path / "model.gguf"), text)

    assert tokens == examples.ids(folder, text)
    assert tokens[-2:] == tokenizer.convert_tokens_to_ids(["<think>", "[CALL]"])


def test_a_lone_sentencepiece_model_gives_sentencepieces_ids(tmp_path):
    folder = tmp_path / "model"
    tiny.model(vocab_size=examples.VOCABULARY).save_pretrained(folder)
    (folder / "tokenizer.model").write_bytes(examples.sentencepiece_model())
    pieces = examples.sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))

    tokens = examples.llama_ids(examples.to_gguf(folder, tmp_path / "m.gguf"), examples.LONG_TEXT)

    assert tokens == pieces.encode(examples.LONG_TEXT, add_bos=True)


@functools.cache
def real_vocabulary(name):
    """One of llama.cpp's own test files, and the tokenizer files that afinar makes of it."""
    path = installed(converter.converter_file, f"models/ggml-vocab-{name}.gguf")
    metadata, _ = container.read(path)
    size = len(metadata["tokenizer.ggml.tokens"])
    return path, metadata, dict(SideFiles(tokenizer_import.from_metadata(metadata, size, name)[1]))


@pytest.mark.parametrize("name", REAL_VOCABULARIES)
def test_a_real_vocabulary_gives_the_recorded_ids_in_both_directions(name, tmp_path):
    path, metadata, files = real_vocabulary(name)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    recorded = [[int(word) for word in line.split()] for line in lines]

    imported = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode())

    pairs = zip(texts, recorded, strict=False)  # llama.cpp does not compose Unicode
    expected = {text: ids for text, ids in pairs if unicodedata.is_normalized("NFC", text)}
    found = {text: imported.encode(text, add_special_tokens=False).ids for text in expected}
    assert len(found) > 40
    assert found == expected

    size = len(metadata["tokenizer.ggml.tokens"])
    exported, _ = tokenizer_export.to_metadata(SideFiles(files), size, "model")
    rest = {key: value for key, value in metadata.items() if not key.startswith("tokenizer.")}
    copy = tmp_path / "copy.gguf"
    copy.write_bytes(container.plan(rest | exported, {}).pieces[0][1] + bytes(32))
    text = " ".join([*expected, "<s> a <|user|>\n b <|endoftext|> c"])
    assert examples.llama_ids(copy, text) == imported.encode(text).ids


CONVERTED = {"llama, llama3": "llama-bpe", "qwen2, yarn": "qwen2", "qwen35moe": "qwen35"}
CONVERTED |= dict.fromkeys(("mistral", "gemma2", "gemma3", "phi3, long factors", "mixtral"))
CONVERTED |= dict.fromkeys(("gpt2", "qwen3", "qwen2moe", "gpt-oss"), "gpt-2")
CONVERTED |= dict.fromkeys(("granitemoe", "olmo3", "lfm2", "glm4", "glm4moe", "deepseek2"), "gpt-2")
"""The converter knows a byte-level tokenizer only by its real vocabulary."""
AS_PUBLISHED = {
    "gpt2": {"n_inner": None, "n_ctx": 256},
    "gpt-oss": {"rope_parameters": None},
    "qwen2moe": {"tie_word_embeddings": False},
    "deepseek2": {"scoring_func": "sigmoid"},
}
GLM_TOKENS = ["<|user|>", "<|observation|>", "[gMASK]"]
_CONVERT_ALL = """
import os, runpy, sys
script, *folders = sys.argv[1:]
sys.path.insert(0, os.path.dirname(script))
for folder in folders:
    sys.argv = [script, folder, "--outfile", f"{folder}.gguf", "--outtype", "f32"]
    runpy.run_path(script, run_name="__main__")
"""


def build_for_converter(name, folder):
    files = {"tokenizer.model": examples.sentencepiece_model(add_dummy_prefix="gemma" not in name)}
    size, added = len(examples.tokenizer("spm")), GLM_TOKENS * name.startswith("glm")
    if CONVERTED[name]:
        _, metadata, files = real_vocabulary(CONVERTED[name])
        size = len(metadata["tokenizer.ggml.tokens"]) + len(added)
    examples.build(name, folder, vocab_size=size, **AS_PUBLISHED.get(name, {}))
    for file_name, content in files.items():
        (folder / file_name).write_bytes(content)
    if added:
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(added)
        tokenizer.save(str(folder / "tokenizer.json"))
    if name.startswith("qwen35"):  # with a layer that drafts tokens, as it is published
        tensors, last = tiny.weights(folder), "model.language_model.layers.3."
        tensors |= {k.replace(last, "mtp.layers.0."): t.clone() for k, t in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Gives a folder, beside which lies the converter's file. One process makes them all."""
    _, script = installed(converter.converter_command)
    folders = {name: tmp_path_factory.mktemp("converted") / "model" for name in CONVERTED}
    for name, folder in folders.items():
        build_for_converter(name, folder)
    peers.run_peer("python", "-c", _CONVERT_ALL, script, *folders.values())
    return folders


@pytest.mark.parametrize("name", CONVERTED)
def test_the_converters_file_converts_back_and_rewrites(name, converted, tmp_path):
    folder, theirs = converted[name], converted[name].with_suffix(".gguf")

    afinar.save(theirs, tmp_path / "back", sync=False)

    tokens = examples.ids(folder)
    assert examples.ids(tmp_path / "back") == tokens
    back = examples.logits(tmp_path / "back", tokens[:40])
    np.testing.assert_allclose(back, examples.logits(folder, tokens[:40]), atol=3e-4)
    _, expected = container.read(theirs)  # the gguf package is too slow for these
    # The converter joins some of Qwen3.5's tensors, under names that 9222 does not know.
    for source in () if name.startswith("qwen35") else (folder, theirs):
        _, ours = container.read(examples.to_gguf(source, tmp_path / "ours.gguf"))
        assert ours.keys() == expected.keys()
        for key in ours:
            # To ggml, a vector and a matrix of one row are the same.
            found, wanted = np.atleast_2d(ours[key].numpy(), expected[key].numpy())
            np.testing.assert_allclose(found, wanted, 1e-6, 2e-7, err_msg=key)


def test_llama_cpps_quantized_and_split_smollm_is_an_input(tmp_path):
    folder = peers.hub_model(SMOLLM)
    theirs = convert(folder, tmp_path / "theirs.gguf", "q8_0")
    peers.run_llama("llama-gguf-split", "--split-max-tensors", 100, theirs, tmp_path / "part")
    model = afinar.load(tmp_path / "part-00001-of-00003.gguf")

    afinar.save(model.astype(np.dtype("float32")), tmp_path / "back", sync=False)
    rewritten = examples.to_gguf(model, tmp_path / "rewritten.gguf")

    tokens, logits = examples.llama_logits(theirs)
    np.testing.assert_array_equal(examples.llama_logits(rewritten)[1], logits)
    assert examples.ids(tmp_path / "back") == tokens
    chosen = examples.logits(tmp_path / "back", tokens).argmax(axis=1)
    assert np.mean(chosen == logits.argmax(axis=1)) > 0.85  # llama.cpp quantizes activations too
    chat = [{"role": "user", "content": "Hello"}]
    original, back = map(transformers.AutoTokenizer.from_pretrained, (folder, tmp_path / "back"))
    assert back.apply_chat_template(chat) == original.apply_chat_template(chat)
    assert json.loads(model.files["generation_config.json"])["eos_token_id"] == 2


OWN_TYPES = {"deepseek2": ("attn_k_b.weight", "attn_v_b.weight")}  # stay exact
OWN_TYPES |= dict.fromkeys(("qwen2moe", "olmo2"), "token_embd.weight")  # is the head's copy


@pytest.mark.parametrize("name", examples.FAMILIES)
def test_a_quantized_file_has_llama_quantizes_types_and_runs(name, example, tmp_path):
    exact, theirs = examples.to_gguf(example(name), tmp_path / "f32.gguf"), tmp_path / "theirs.gguf"
    for preset in ("q4_k_m", "q8_0"):
        peers.run_llama("llama-quantize", exact, theirs, preset)

        ours = examples.to_gguf(afinar.quantize(example(name), preset), tmp_path / "ours.gguf")

        stored, expected = (container.read(path)[1] for path in (ours, theirs))
        for key in (key for key in expected if not key.endswith(OWN_TYPES.get(name, ()))):
            assert stored[key].stored_as == expected[key].stored_as, key
            if preset == "q8_0":
                np.testing.assert_array_equal(stored[key].numpy(), expected[key].numpy(), key)
    afinar.save(ours, tmp_path / "back", sync=False)
    tokens, logits = examples.llama_logits(ours)
    assert np.median(np.abs(logits - examples.logits(tmp_path / "back", tokens))) < 0.05
