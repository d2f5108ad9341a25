import json
import shutil

import pytest
import sentencepiece
import tokenizers
import transformers
from gguf import TokenType
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX
from transformers.models.qwen3_5 import tokenization_qwen3_5

import afinar
from afinar import InputError
from afinar.architectures import pretokenizers, tokenizer_export
from afinar.checkpoint import SideFiles
from tests.architectures import examples
from tests.support import tiny

BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
QWEN35_REGEX = tokenization_qwen3_5.PRETOKENIZE_REGEX
WITH_LINE_BREAKS = PRETOKENIZE_REGEX.replace(r"\r\n", "\r\n")  # as DeepSeek spells its rule
QWEN_SPLIT = {"type": "Split", "pattern": {"Regex": PRETOKENIZE_REGEX}, "behavior": "Isolated"}


def files_of(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    return SideFiles({path.name: path.read_bytes() for path in folder.iterdir()})


def exported(files, size=examples.VOCABULARY, name="model"):
    metadata, warnings = tokenizer_export.to_metadata(files, size, name)
    return {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}, warnings


@pytest.fixture
def byte_level(tmp_path):
    return files_of(tiny.tokenizer(), tmp_path)


@pytest.fixture
def pieces(tmp_path):
    return files_of(examples.tokenizer("spm"), tmp_path)


@pytest.mark.parametrize(
    ("steps", "name"),
    [
        ([{"type": "ByteLevel", "add_prefix_space": False}], "gpt-2"),
        ([{"type": "Digits", "individual_digits": True}, BYTES | {"use_regex": True}], "smollm"),
        ([QWEN_SPLIT, BYTES], "qwen2"),
        ([QWEN_SPLIT | {"behavior": "Removed", "invert": True}, BYTES], "qwen2"),
        ([QWEN_SPLIT | {"pattern": {"Regex": QWEN35_REGEX}}, BYTES], "qwen35"),
        ([QWEN_SPLIT | {"pattern": {"Regex": WITH_LINE_BREAKS}}, BYTES], "qwen2"),
    ],
)
def test_a_split_rule_is_recognised_from_its_definition(steps, name):
    assert pretokenizers.recognise(steps, ignore_merges=False) == name


def test_ignore_merges_may_differ_only_where_it_changes_nothing(tmp_path):
    """gpt-oss's tokenizer sets it, and llama.cpp's rule for that tokenizer does not."""
    files = files_of(examples.tokenizer("gpt-4o"), tmp_path)
    model = files.json("tokenizer.json")["model"] | {"ignore_merges": True}
    unreachable = model | {"merges": model["merges"][:-1]}

    assert exported(files.updating("tokenizer.json", {"model": model}))[0]["pre"] == "gpt-4o"
    with pytest.raises(InputError, match="ignore_merges true"):
        exported(files.updating("tokenizer.json", {"model": unreachable}))


def test_gemma4s_markers_are_printed_by_llama_cpp_and_special_again_after(example, tmp_path):
    folder = shutil.copytree(example("gemma4 with experts"), tmp_path / "model")
    tokenizer = examples.tokenizer("gemma")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|turn>", "<|channel>"]})
    tokenizer.save_pretrained(folder)
    ids = tokenizer.convert_tokens_to_ids(["<|turn>", "<|channel>"])

    path = examples.to_gguf(folder, tmp_path / "model.gguf")
    afinar.save(path, tmp_path / "back", sync=False)

    fields = examples.fields(path)
    kinds = [TokenType(fields["tokenizer.ggml.token_type"][i]).name for i in ids]
    assert (fields["tokenizer.ggml.model"], kinds) == ("gemma4", ["CONTROL", "USER_DEFINED"])
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "back").decode(ids, True) == ""


def test_gpt_oss_does_not_stop_at_the_end_of_a_thought(tmp_path):
    tokenizer, ends = tiny.tokenizer(), ["<|end|>", "<|return|>", "<|call|>"]
    tokenizer.add_special_tokens({"extra_special_tokens": ends})
    tokenizer.chat_template = "".join(ends)
    folder = tiny.save(tiny.model(vocab_size=examples.VOCABULARY), tmp_path / "model", tokenizer)

    files = afinar.load(examples.to_gguf(folder, tmp_path / "model.gguf")).files

    assert files.stop_tokens == [2, *tokenizer.convert_tokens_to_ids(ends[1:])]


def test_an_unknown_split_rule_is_refused_before_any_weight_is_read(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "model")
    steps = {"type": "Sequence", "pretokenizers": [{"type": "Whitespace"}, BYTES]}
    examples.edit(folder / "tokenizer.json", pre_tokenizer=steps)
    model = afinar.quantize(folder, "q8_0")
    (folder / "model.safetensors").write_bytes(b"")

    with pytest.raises(InputError, match=r"Whitespace.*known: gpt-2, smollm, llama-bpe"):
        afinar.save(model, tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"normalizer": {"type": "Lowercase"}}, "normalizer.*Lowercase"),
        ({"pre_tokenizer": BYTES | {"add_prefix_space": True}}, "split text differently"),
        ({"pre_tokenizer": None}, "split text differently"),
        ({"post_processor": {"type": "BertProcessing"}}, "BertProcessing"),
        ({"model": {"type": "Unigram", "vocab": []}}, "Unigram tokenizer is none of those"),
        ({"model": {"type": "WordPiece", "vocab": {}}}, "as BERT does"),
        ({"added_tokens": [{"id": 400, "content": "a"}]}, r"one id for each token.*\n  a"),
        ({"added_tokens": [{"content": "a"}]}, "malformed"),
    ],
)
def test_a_tokenizer_that_llama_cpp_cannot_follow_is_refused(changes, message, byte_level):
    with pytest.raises(InputError, match=message):
        exported(byte_level.updating("tokenizer.json", changes))


@pytest.mark.parametrize("kind", ["gpt-2", "spm"])
def test_added_tokens_keep_their_ids_and_kinds_in_both_directions(kind, tmp_path):
    tokenizer = examples.tokenizer(kind)
    tokenizer.add_tokens([tokenizers.AddedToken(t, normalized=False) for t in ("<think>", "<|x|>")])
    tokenizer.add_special_tokens({"extra_special_tokens": ["[CALL]"]})
    folder = tiny.save(tiny.model(vocab_size=examples.VOCABULARY), tmp_path / "model", tokenizer)

    path = examples.to_gguf(folder, tmp_path / "model.gguf")
    afinar.save(path, tmp_path / "back", sync=False)

    fields, added = examples.fields(path), ["<think>", "<|x|>", "[CALL]"]
    ids = [*tokenizer.convert_tokens_to_ids(added), 415]
    assert [fields["tokenizer.ggml.tokens"][i] for i in ids] == [*added, "[PAD415]"]
    kinds = [TokenType(fields["tokenizer.ggml.token_type"][i]).name for i in ids]
    assert kinds == ["USER_DEFINED", "CONTROL", "CONTROL", "UNUSED"]
    text = "the<think> dog<|x|>[CALL]"
    assert examples.ids(tmp_path / "back", text) == examples.ids(folder, text)
    back = transformers.AutoTokenizer.from_pretrained(tmp_path / "back")
    assert (len(back), back.decode(back(tiny.TEXT).input_ids, True)) == (len(tokenizer), tiny.TEXT)


def test_the_embedding_must_have_a_row_for_each_token_in_use(byte_level):
    image = {"added_tokens_decoder": {"320": {"content": "<image>", "special": True}}}
    with_image = byte_level.updating("tokenizer_config.json", image)

    values, warnings = exported(with_image, 320)

    assert len(values["tokens"]) == 320
    assert "<image> is left out" in warnings[0]
    with pytest.raises(InputError, match="321 ids, and the embedding only 320 rows"):
        exported(with_image.replacing({"chat_template.jinja": b"<image>"}), 320)
    with pytest.raises(InputError, match="320 ids, and the embedding only 300 rows"):
        exported(byte_level, 300)


def test_the_template_stop_tokens_and_sampling_survive(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "model")
    assert "chat_template" not in json.loads((folder / "tokenizer_config.json").read_text())
    examples.edit(folder / "generation_config.json", eos_token_id=[0, 2], top_k=20, top_p=0.9)

    path = examples.to_gguf(folder, tmp_path / "model.gguf")

    fields, files = examples.fields(path), afinar.load(path).files
    assert fields["tokenizer.chat_template"] == files.chat_template == tiny.CHAT_TEMPLATE
    assert [fields[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot")] == [2, 0]
    assert fields["general.sampling.top_k"] == 20
    assert files.stop_tokens == [2, 0]
    assert files.json("generation_config.json")["top_p"] == 0.9


@pytest.mark.parametrize("as_list", [True, False])
def test_named_templates_survive(base, tmp_path, as_list):
    folder = shutil.copytree(base, tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    listed = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    given = listed if as_list else {"default": "plain", "tool_use": "tools"}
    examples.edit(folder / "tokenizer_config.json", chat_template=given)

    path = examples.to_gguf(folder, tmp_path / "model.gguf")

    assert examples.fields(path)["tokenizer.chat_template.tool_use"] == "tools"
    assert afinar.load(path).files.json("tokenizer_config.json")["chat_template"] == listed


@pytest.mark.parametrize(("bos", "eos"), [(False, False), (True, False), (True, True)])
def test_tokens_around_a_text_follow_the_post_processor(bos, eos, tmp_path):
    tokenizer = examples.tokenizer("spm")
    tokenizer.add_bos_token, tokenizer.add_eos_token = bos, eos

    values, _ = exported(files_of(tokenizer, tmp_path))

    assert (values["add_bos_token"], values["add_eos_token"]) == (bos, eos)


def test_vocab_json_and_merges_txt_stand_in_for_tokenizer_json(byte_level, tmp_path):
    tiny.tokenizer().backend_tokenizer.model.save(str(tmp_path))
    old = {name: (tmp_path / name).read_bytes() for name in ("vocab.json", "merges.txt")}
    old |= {"tokenizer.json": None, "config.json": b'{"model_type": "gpt2"}'}

    values, expected = exported(byte_level.replacing(old))[0], exported(byte_level)[0]

    for key in ("pre", "tokens", "merges", "eos_token_id", "add_bos_token"):
        assert values[key] == expected[key]


def test_a_sentencepiece_model_is_read_as_its_library_reads_it():
    content = examples.sentencepiece_model()
    model = sentencepiece.SentencePieceProcessor(model_proto=content)
    ids = range(len(model))

    values, _ = exported(SideFiles({"tokenizer.model": content}), len(model))

    assert values["tokens"] == [model.id_to_piece(i) for i in ids]
    assert values["scores"].tolist() == [model.get_score(i) for i in ids]
    assert [kind == TokenType.BYTE for kind in values["token_type"]] == list(
        map(model.is_byte, ids)
    )
    assert values["add_space_prefix"]


def test_scores_from_merges_alone_rank_pieces_as_sentencepiece_does(pieces):
    model = sentencepiece.SentencePieceProcessor(model_proto=examples.sentencepiece_model())
    joined = [i for i in range(259, len(model)) if len(model.id_to_piece(i)) > 1]

    values, _ = exported(pieces)

    assert sorted(joined, key=values["scores"].__getitem__) == sorted(joined, key=model.get_score)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "unigram"}, "not a BPE"),
        ({"remove_extra_whitespaces": True}, "collapses"),
        ({"byte_fallback": False}, "a token for every byte"),
    ],
)
def test_other_sentencepiece_models_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        exported(SideFiles({"tokenizer.model": examples.sentencepiece_model(**changes)}))


@pytest.mark.parametrize("end", [0, 1001, -3])
def test_a_damaged_sentencepiece_model_is_named(end):
    with pytest.raises(InputError, match=r"tokenizer\.model is not a SentencePiece model"):
        exported(SideFiles({"tokenizer.model": examples.sentencepiece_model()[:end]}))


def test_the_name_does_not_switch_on_llama_cpps_phi3_rules_by_accident(pieces):
    added = {
        "400": {"content": "<|endoftext|>", "special": True},
        "401": {"content": "<|user|>", "special": True, "rstrip": True},
    }
    stripping = pieces.updating("tokenizer_config.json", {"added_tokens_decoder": added})

    assert exported(pieces, name="dolphi3")[0]["general.name"] == "dolphi 3"
    assert exported(stripping, name="tuned")[0]["general.name"] == "tuned (phi3)"


def test_a_null_list_of_added_tokens_is_an_empty_one(byte_level):
    nulled = byte_level.updating("tokenizer_config.json", {"added_tokens_decoder": None})
    assert exported(nulled)[0]["tokens"] == exported(byte_level)[0]["tokens"]
