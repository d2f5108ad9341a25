"""Tiny stand-ins for the models and data files that the docs' examples name."""

import shutil

import numpy as np
import onnx
import openpyxl
import torch
import transformers

import afinar
from tests.support import rows, tiny

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = [(f"Colour of the {thing}?", colour) for thing, colour in rows.COLOURS] * 2
MERGEKIT = """\
merge_method: ties
base_model: base
models:
  - {model: tune-a, parameters: {weight: 1, density: 0.5}}
  - {model: tune-b, parameters: {weight: 1, density: 0.5}}
"""


def make(folder, base, fine_tunes):
    """A path wins over a hub id of the same spelling, so hub models are folders too."""
    copies = {
        base: ["MODEL", "base", "smol", BASE, "HuggingFaceTB/SmolLM2-360M"],
        fine_tunes[0]: ["tune-a", "tickets", "HuggingFaceTB/SmolLM2-135M"],
        fine_tunes[1]: ["tune-b", "dates", "HuggingFaceTB/SmolLM2-360M-Instruct"],
    }
    for source, names in copies.items():
        for name in names:
            shutil.copytree(source, folder / name)
    for name in ("ADAPTER", "my-adapter"):
        afinar.extract(fine_tunes[0], base=base, rank=2, output=folder / name)
    for name, kind in {"a": "q8_0", "b": "q4_0", "q8_0": "q8_0", "q4_k_m": "q4_k_m"}.items():
        afinar.save(afinar.quantize(base, kind), folder / f"{name}.gguf")
    torch.save({"state_dict": tiny.weights(base)}, folder / "checkpoint.ckpt")
    _onnx(folder / "a.onnx", 1)
    _onnx(folder / "b.onnx", 3)
    _distilberts(folder / "distilbert")
    _bert(folder / "sentence-transformers" / "all-MiniLM-L6-v2")
    tiny.save(tiny.model("mixtral", num_local_experts=4), folder / "MIXTURE")
    (folder / "config.yaml").write_text(MERGEKIT)
    _data(folder)


def _onnx(path, value):
    weight = onnx.numpy_helper.from_array(np.full((2, 3), value, np.float32), "fc.weight")
    node = onnx.helper.make_node("Gemm", ["x", "fc.weight"], ["y"], transB=1)
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([node], "g", [], [], [weight])), path)


def _distilberts(folder):
    sizes = {
        "vocab_size": tiny.VOCABULARY,
        "dim": 16,
        "hidden_dim": 24,
        "n_layers": 1,
        "n_heads": 2,
    }
    config = transformers.DistilBertConfig(**sizes)
    tiny.save(transformers.DistilBertForMaskedLM(config), folder / "distilbert-base-uncased")
    config = transformers.DistilBertConfig(**sizes, id2label={0: "NEGATIVE", 1: "POSITIVE"})
    classifier = transformers.DistilBertForSequenceClassification(config)
    tiny.save(classifier, folder / "distilbert-base-uncased-finetuned-sst-2-english")


def _bert(folder):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "##a"]
    tokenizer = transformers.BertTokenizer({piece: i for i, piece in enumerate(pieces)})
    tiny.save(transformers.BertModel(transformers.BertConfig(**tiny.SIZES)), folder, tokenizer)


def _data(folder):
    (folder / "examples").mkdir()
    chats = "a b rows test chats tickets dates tickets-test dates-test orders-test examples/orders"
    for name in [*chats.split(), "examples/tools", "examples/tools-test"]:
        rows.write(folder / f"{name}.jsonl", [{"prompt": p, "completion": c} for p, c in PAIRS])
    pairs = [{"prompt": p, "chosen": c, "rejected": "No."} for p, c in PAIRS]
    for name in ("pairs", "examples/tool-pairs"):
        rows.write(folder / f"{name}.jsonl", pairs)
    for name in ("text.txt", "sample.txt", "wiki.test.txt"):
        (folder / name).write_text(tiny.TEXT * 4)
    for name in ("reviews.csv", "new-reviews.csv", "held-out.csv"):
        (folder / name).write_text("text,label\nA joy,positive\nDull,negative\n")

    book = openpyxl.Workbook()
    headers = {
        "Orders": ["Question", "Answer"],
        "Tickets": ["Customer message", "Our\nreply"],
        "Checks": ["Prompt", "Completion"],
    }
    for name, header in headers.items():
        sheet = book.create_sheet(name)
        for cells in [[f"{name}, first quarter"], [], header, *PAIRS]:
            sheet.append(cells)
    book.save(folder / "shop.xlsx")
