import numpy as np
import pytest
import tokenizers
import torch

import afinar
from afinar import InputError
from afinar.data import examples as encoding
from afinar.data import plain_text
from afinar.data.chat import Chat
from afinar.data.end_tokens import check_end_tokens
from afinar.data.examples import Example, Examples, encode_rows, text_windows
from afinar.data.packing import pack
from afinar.data.rows import Columns, read_rows
from tests.support import tiny
from tests.support.rows import colours, write

TEXT = (tiny.TEXT + " \n\n = Title = \n") * 5
BOS, END = 1, 2


def reader(around=None, adds_space=False):
    tokenizer = tiny.tokenizer()
    backend = tokenizer.backend_tokenizer
    if around:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=around, special_tokens=[("<|im_start|>", BOS), ("<|im_end|>", END)]
        )
    if adds_space:  # as SentencePiece does
        backend.normalizer = tokenizers.normalizers.Prepend(" ")
    return Chat(tokenizer, [END])


@pytest.fixture
def text(tmp_path, monkeypatch):
    """A text file that is read in many pieces and batches."""
    monkeypatch.setattr(plain_text, "_PIECE", 50)
    monkeypatch.setattr(encoding, "_BATCH_CHARACTERS", 120)
    (tmp_path / "a.txt").write_text(TEXT)
    return read_rows(tmp_path / "a.txt")


@pytest.mark.parametrize("length", [2, 17, 1000])
@pytest.mark.parametrize("has_bos", [False, True])
def test_each_token_of_a_text_is_a_target_once(text, has_bos, length):
    model = reader("<|im_start|> $A", adds_space=True) if has_bos else reader()
    data = encode_rows(text, model, length)
    targets = np.concatenate([example.tokens[example.supervised] for example in data.examples])
    assert targets.tolist() == [*model.tokenizer.encode(TEXT)[1:], END]
    assert set(data.examples.lengths[:-1]) <= {length}
    assert all((example.tokens[0] == BOS) == has_bos for example in data.examples)


def test_a_text_that_spells_its_bos_gets_no_second_one():
    model = reader("<|im_start|> $A <|im_end|>")
    [example] = encode_rows(read_rows([{"text": "<|im_start|>dog"}]), model, 50).examples
    assert model.tokenizer.decode(example.tokens) == "<|im_start|>dog<|im_end|>"


def test_texts_in_a_column_stay_apart_and_end_once(tmp_path):
    model, texts = reader(), ["the dog", "red fox<|im_end|>"]
    rows = read_rows(write(tmp_path / "a.jsonl", [{"text": text} for text in texts]))
    found = [model.tokenizer.decode(e.tokens) for e in encode_rows(rows, model, 50).examples]
    assert found == ["the dog<|im_end|>", "red fox<|im_end|>"]


@pytest.mark.parametrize("has_bos", [False, True])
def test_windows_are_cut_from_the_whole_texts_tokens(text, has_bos):
    model = reader("<|im_start|> $A" if has_bos else None)
    tokens = np.array(model.tokenizer.encode(TEXT))
    expected = tokens[: len(tokens) // 16 * 16].reshape(-1, 16)
    if has_bos:
        expected[:, 0] = BOS
    windows = text_windows(text, model, 16, scored_from=9)
    assert [window.tokens.tolist() for window in windows] == expected.tolist()
    assert windows[0].supervised.tolist() == [False] * 9 + [True] * 7
    assert len(text_windows(text, model, 16, limit=2)) == 2
    with pytest.raises(InputError, match="shorter than one window"):
        text_windows(text, model, len(tokens) + 1)


def test_a_cut_row_to_classify_keeps_its_special_tokens(tmp_path):
    model = Chat(reader("<|im_start|> $A <|im_end|>").tokenizer, [])
    records = [{"text": "1" * n, "label": label} for n, label in [(3, "no"), (4, 0), (1, "YES")]]
    rows = read_rows(write(tmp_path / "a.jsonl", records), Columns("classify"))
    data = encode_rows(rows, model, 5, ["yes", "no"])
    one = model.tokenizer.convert_tokens_to_ids("1")
    packed = pack(data.examples)
    assert packed.tokens.tolist() == [BOS, one, one, one, END] * 2 + [BOS, one, END]
    assert packed.positions.tolist() == [*range(5), *range(5), *range(3)]
    assert (packed.bounds, packed.predictors.tolist()) == ([0, 5, 10, 13], [4, 9, 12])
    assert (packed.targets.tolist(), data.cut) == ([1, 0, 0], 1)
    with pytest.raises(InputError, match="line 1: the label 'no' is not one of the model's"):
        encode_rows(rows, model, 5, ["good", "bad"])


def test_the_fingerprint_follows_tokens_masks_labels_and_order():
    def stored(*rows):
        return Examples.of(Example(np.array(t), np.array(s, bool), label) for t, s, label in rows)

    a, b = ([0, 5], [0, 1], None), ([7, 0, 9], [0, 1, 1], None)
    both = stored(a, b)
    assert (both[1].tokens.tolist(), both[1].supervised.tolist(), both[1].label) == b
    assert (both.lengths.tolist(), both.targets.tolist()) == ([2, 3], [1, 2])
    assert both.select([1, 0]).fingerprint == stored(b, a).fingerprint
    others = [([0, 6], [0, 1], None), ([0, 5], [1, 1], None), ([0, 5], [0, 1], 0)]
    sets = [both, both[::-1], both[:1], *(stored(other, b) for other in others)]
    assert len({each.fingerprint for each in sets}) == len(sets)


def check(model, folder, template=None):
    reader = Chat.of(model)
    reader.tokenizer.chat_template = template or reader.tokenizer.chat_template
    data = encode_rows(read_rows(colours(folder / "a.jsonl")), reader, 100)
    check_end_tokens(model, reader, data.examples)


def test_an_end_token_that_was_never_trained_is_refused(tmp_path, base):
    check(afinar.load(base), tmp_path)
    built = tiny.model(tie_word_embeddings=False)
    with torch.no_grad():
        built.lm_head.weight[END] = built.lm_head.weight[BOS] + 1e-4
    with pytest.raises(InputError, match=r"(?s)<\|im_end\|>.*never trained.*--full"):
        check(afinar.load(tiny.save(built, tmp_path / "model")), tmp_path)


@pytest.mark.peer
@pytest.mark.parametrize("size", ["135M", "360M"])
def test_smollm2s_bases_never_learnt_the_end_token_that_its_instruct_models_did(tmp_path, size):
    base, instruct = (afinar.load(f"HuggingFaceTB/SmolLM2-{size}{x}") for x in ("", "-Instruct"))
    check(instruct, tmp_path)
    check(base, tmp_path)
    with pytest.raises(InputError, match="never trained"):
        check(base, tmp_path, instruct.files.chat_template)
