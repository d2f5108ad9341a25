"""BERT, which gives embeddings in place of logits: its share of the contract, and its pooling."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import afinar
from afinar import InputError
from tests.architectures import examples
from tests.support import peers, servers, tiny

SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "Unbelievably, the naïve café's 12,345 résumés (all of them!) were in 中文.",
    "What is the capital of France?",
]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_THEIRS = """
import json, sys
from sentence_transformers import SentenceTransformer
print(json.dumps(SentenceTransformer(sys.argv[1], device="cpu").encode(sys.argv[2:]).tolist()))
"""


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder, letters = tmp_path_factory.mktemp("bert"), "abcdefghijklmnopqrstuvwxyz0123456789"
    pieces = [*SPECIAL, *letters, *".,'!?#", "the", "fox", "##ly", *(f"##{c}" for c in letters)]
    torch.manual_seed(0)
    config = transformers.BertConfig(**tiny.SIZES | {"vocab_size": len(pieces) + 3})
    tokenizer = transformers.BertTokenizer({piece: i for i, piece in enumerate(pieces)})
    return tiny.save(tiny.tuned(transformers.BertModel(config), 0, 0.1), folder, tokenizer)


def pooled(folder, path, modules=("Transformer", "Pooling"), **config):
    shutil.copytree(folder, path)
    listed = [{"type": f"sentence_transformers.models.{kind}", "path": kind} for kind in modules]
    (path / "modules.json").write_text(json.dumps(listed))
    (path / "Pooling").mkdir()
    (path / "Pooling" / "config.json").write_text(json.dumps(config))
    return path


def hidden(folder, text, model=None):
    model = model or transformers.AutoModel.from_pretrained(folder)
    with torch.no_grad():
        return model.eval()(torch.tensor([examples.ids(folder, text)]))[0][0].numpy()


def llama_embeddings(path, texts):
    # Not llama-embedding: it prints each number through a logger that can garble a burst.
    with servers.llama_server(path, "--embedding", "-fa", "off", route="embedding") as ask:
        return np.array(
            [ask({"content": text, "embd_normalize": -1})[0]["embedding"][0] for text in texts]
        )


@pytest.mark.peer
@pytest.mark.parametrize(
    ("config", "pool"),
    [
        ({"pooling_mode_mean_tokens": True}, lambda states: states.mean(0)),
        ({"pooling_mode": "cls"}, lambda states: states[0]),
        ({"pooling_mode_lasttoken": True, "include_prompt": True}, lambda states: states[-1]),
    ],
)
def test_llama_cpp_gives_transformers_ids_and_pooled_states(config, pool, bert, tmp_path):
    path = examples.to_gguf(pooled(bert, tmp_path / "model", **config), tmp_path / "model.gguf")

    found = llama_embeddings(path, SENTENCES)

    assert examples.llama_ids(path, examples.LONG_TEXT) == examples.ids(bert)
    np.testing.assert_allclose(found, [pool(hidden(bert, text)) for text in SENTENCES], atol=1e-2)


@pytest.mark.peer
def test_minilm_agrees_with_sentence_transformers_in_both_directions(tmp_path):
    folder = peers.hub_model("sentence-transformers/all-MiniLM-L6-v2")
    path = examples.to_gguf(folder, tmp_path / "model.gguf")
    rounded = examples.to_gguf(afinar.quantize(folder, "q8_0"), tmp_path / "q8_0.gguf")
    afinar.save(path, tmp_path / "back", sync=False)

    expected, back = (
        np.array(json.loads(peers.run_peer("python", "-c", _THEIRS, each, *SENTENCES).stdout))
        for each in (folder, tmp_path / "back")
    )

    np.testing.assert_allclose(back, expected, atol=1e-6)
    for file, least in ((path, 0.99999), (rounded, 0.999)):
        found = llama_embeddings(file, SENTENCES)
        assert ((found * expected).sum(1) / np.linalg.norm(found, axis=1)).min() > least


def test_the_way_back_gives_the_same_states_and_pooling(bert, tmp_path):
    folder = pooled(bert, tmp_path / "model", pooling_mode="cls")

    report = afinar.save(folder, tmp_path / "model.gguf", sync=False)
    afinar.save(tmp_path / "model.gguf", tmp_path / "back", sync=False)

    assert report.warnings == ["The pooler (2 tensors) is left out: embeddings do not use it."]
    assert examples.fields(tmp_path / "model.gguf")["bert.pooling_type"] == 2
    text = examples.LONG_TEXT[:300] + " [MASK]"
    np.testing.assert_array_equal(hidden(tmp_path / "back", text), hidden(bert, text))
    pooling = json.loads((tmp_path / "back" / "1_Pooling" / "config.json").read_text())
    assert [key for key in pooling if pooling[key] is True] == ["pooling_mode_cls_token"]


@pytest.mark.parametrize("lowercase", [True, False])
def test_a_vocab_txt_serves_for_a_tokenizer_json(lowercase, bert, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "model")
    pieces = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_bytes("".join(f"{piece}\r\n" for piece in pieces).encode())
    examples.edit(folder / "tokenizer_config.json", do_lower_case=lowercase)

    report = afinar.save(folder, tmp_path / "model.gguf", sync=False)
    afinar.save(tmp_path / "model.gguf", tmp_path / "back", sync=False)

    assert examples.ids(tmp_path / "back") == examples.ids(folder)
    assert any("keeps case" in warning for warning in report.warnings) != lowercase
    assert any("--pooling mean" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pooling_mode": "max"}, "this model by max"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}, "by cls and mean"),
        ({"modules": ("Transformer", "Pooling", "Dense")}, r"(?s)cannot apply.*Dense"),
    ],
)
def test_pooling_that_llama_cpp_lacks_is_refused(settings, message, bert, tmp_path):
    with pytest.raises(InputError, match=message):
        examples.to_gguf(pooled(bert, tmp_path / "model", **settings), tmp_path / "model.gguf")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_peft_adapter_folds_to_pefts_states(bert, tmp_path):
    live = examples.adapted(bert, tmp_path / "adapter")

    afinar.save(f"{bert}+{tmp_path / 'adapter'}", tmp_path / "folded", sync=False)

    expected = hidden(bert, SENTENCES[0], live)
    np.testing.assert_allclose(hidden(tmp_path / "folded", SENTENCES[0]), expected, atol=1e-4)


def test_dropping_a_layer_is_skipping_it(bert, tmp_path):
    afinar.save(afinar.prune(bert, drop_layers=[0]), tmp_path / "pruned", sync=False)

    original = examples.loaded(bert)
    del original.encoder.layer[0]
    expected = hidden(bert, SENTENCES[0], original)
    np.testing.assert_allclose(hidden(tmp_path / "pruned", SENTENCES[0]), expected, atol=1e-5)
