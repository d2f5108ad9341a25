"""Small valid inputs for the parsers. Each function fills one folder for each sample."""

import argparse
import gzip
import json
import shutil
import struct
import zipfile
from pathlib import Path

import h5py
import numpy as np
from safetensors.numpy import save_file

import afinar
from afinar.architectures.families import FAMILIES
from afinar.architectures.settings import of_config
from afinar.architectures.slots import slots
from afinar.checkpoint import Checkpoint, SideFiles, Tensor
from afinar.codecs import ggml, schemes
from afinar.formats import safetensors
from afinar.formats.gguf import container
from afinar.storage.disk import FilePlan, length

MATRIX = np.linspace(-1, 1, 4 * 64, dtype=np.float32).reshape(4, 64)
WEIGHTS = {"a.0.weight": MATRIX[:3, :4].copy(), "a.0.bias": MATRIX[0, :3].copy()}
SCHEMES = [
    *ggml.BLOCK_TYPES,
    "int3-g20-asym",
    "int8-channel",
    "int4-tensor",
    "nf4-g32-dq",
    "nf4-g64",
]

_TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
_TEMPLATE += "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
_PIECES = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
_FACTORS = {"long_factor": [2.0] * 4, "short_factor": [1.0] * 4}
_ORIGINAL = {"original_max_position_embeddings": 16}
_ROPES = {
    "llama": {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4, **_ORIGINAL},
    "qwen2": {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.5, **_ORIGINAL},
    "phi3": {"rope_type": "longrope", **_FACTORS, **_ORIGINAL},
    "gemma3_text": {"sliding_attention": {"rope_theta": 50}, "full_attention": {"rope_theta": 99}},
}


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        if isinstance(content, FilePlan):
            content = _planned(content)
        elif not isinstance(content, bytes):
            content = (content if isinstance(content, str) else json.dumps(content)).encode()
        (folder / name).write_bytes(content)
    return folder


def zipped(path, entries):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return path


def _planned(plan):
    content = bytearray(plan.size)
    for at, piece in plan.pieces:
        data = piece if isinstance(piece, bytes) else piece.numpy().tobytes()
        content[at : at + length(piece)] = data
    return bytes(content)


def language_model(model_type="llama", tokenizer="byte level"):
    """One layer, with the tensors that its family's table lists."""
    family = next(family for family in FAMILIES if family.model_type == model_type)
    files = TOKENIZERS[tokenizer]()
    rows = 8 if tokenizer in ("byte level", "vocab.json") else len(_PIECES) + 2
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "head_dim": 8}
    sizes |= {"num_attention_heads": 4, "max_position_embeddings": 32, "sliding_window": 32}
    config = {family.spellings.get(key, key): size for key, size in sizes.items()} | {
        "architectures": [family.model_class],
        "model_type": model_type,
        "num_key_value_heads": 4 if family.spellings else 2,
        "query_pre_attn_scalar": 8,
        "sliding_window_pattern": 2,
        "vocab_size": rows,
        "tie_word_embeddings": True,
        "eos_token_id": 2,
        "dtype": "float32",
        "rope_theta": 500.0,
        "rope_scaling": {"factor": 2.0} | _ROPES.get(model_type, {}),
    }
    found = slots(of_config(config, family), family)
    tensors = {slot.label: np.resize(MATRIX, slot.shape) for slot in found}
    del tensors["lm_head.weight"]
    files |= {
        "config.json": config,
        "generation_config.json": {"eos_token_id": [2, 1], "top_k": 5, "temperature": 0.5},
        "special_tokens_map.json": {"bos_token": {"content": "<s>"}},
        "tokenizer_config.json": {
            "eos_token": "</s>",
            "added_tokens_decoder": {"1": {"content": "<s>", "special": True}},
            "chat_template": [{"name": n, "template": _TEMPLATE} for n in ("default", "tools")],
        },
    }
    contents = {n: c if isinstance(c, bytes) else json.dumps(c).encode() for n, c in files.items()}
    return Checkpoint(afinar.load(tensors).tensors, SideFiles(contents))


def _definition(tokens, merges, model, **stages):
    single = [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]
    around = {"single": single, "special_tokens": {"<s>": {"ids": [1]}}}
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return {
        "added_tokens": [{"id": 2, "content": "</s>", "special": True}],
        "post_processor": {"type": "TemplateProcessing", **around},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, **model},
        **stages,
    }


def _sentencepiece_file():
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = ModelProto(
        pieces=[
            {"piece": piece, "score": -index, "type": 1} for index, piece in enumerate(_PIECES)
        ],
        trainer_spec={"model_type": 2},
        normalizer_spec={"add_dummy_prefix": True, "remove_extra_whitespaces": False},
    )
    return {
        "tokenizer.model": model.SerializeToString(),
        "added_tokens.json": {"<x>": len(_PIECES)},
    }


_LETTERS = [*_PIECES[:3], "a", "b", "ab"]
_SPLITS = [
    {"type": "Digits", "individual_digits": True},
    {"type": "ByteLevel", "add_prefix_space": False},
]
TOKENIZERS = {
    "byte level": lambda: {
        "tokenizer.json": _definition(
            _LETTERS, [["a", "b"]], {}, pre_tokenizer={"type": "Sequence", "pretokenizers": _SPLITS}
        )
    },
    "metaspace": lambda: {
        "tokenizer.json": _definition(
            _PIECES,
            ["▁ a"],
            {"byte_fallback": True},
            pre_tokenizer={"type": "Metaspace", "replacement": "▁", "split": False},
        )
    },
    "vocab.json": lambda: {
        "vocab.json": {token: index for index, token in enumerate(_LETTERS)},
        "merges.txt": b"#version: 0.2\na b\n",
    },
    "sentencepiece": _sentencepiece_file,
}
_LANGUAGE_MODELS = {
    "llama": "byte level",
    "qwen2": "byte level",
    "phi3": "metaspace",
    "gemma3_text": "byte level",
    "gpt2": "vocab.json",
}


def safetensors_files(root):
    afinar.save(WEIGHTS | {"n": np.int64(3)}, root / "plain" / "model.safetensors", sync=False)
    for name in SCHEMES:
        values = Tensor.of(np.resize(MATRIX, (256, 3)), name)
        encoded = schemes.encode(values, schemes.named(name), across=True)
        write(root / name, {"model.safetensors": safetensors.plan_tensors({"w": encoded}, {})})


def quantized_folders(root):
    files = SideFiles({"config.json": b'{"model_type": "llama", "dtype": "float16"}'})
    model = Checkpoint(afinar.load({"layers.0.up.weight": MATRIX}).tensors, files)
    grouped = {"type": "int4", "group_size": 32, "asymmetric": True}
    for number, options in enumerate([{"type": "nf4"}, {"type": "int8"}, grouped, grouped]):
        afinar.save(afinar.quantize(model, **options), root / str(number), sync=False)
        (root / str(number) / "afinar.json").unlink()
    afinar.save(afinar.quantize(model, "fp8"), root / "our-fp8", sync=False)
    ordered = safetensors.read_tensors(root / "3" / "model.safetensors")[0]
    ordered["layers.0.up.weight_g_idx"] = Tensor.of(np.arange(64, dtype=np.int32) % 2, "")
    write(root / "3", {"model.safetensors": _planned(safetensors.plan_tensors(ordered, {}))})
    codes = {"up.weight": MATRIX.astype("float8_e4m3fn"), "up.weight_scale_inv": MATRIX[:2, :2]}
    block = {"quant_method": "fp8", "weight_block_size": [2, 32]}
    plan = safetensors.plan_tensors(afinar.load(codes), {})
    write(root / "fp8", {"model.safetensors": plan, "config.json": {"quantization_config": block}})


def folders(root):
    merged = afinar.merge([language_model(), language_model()], method="linear")
    afinar.save(merged, root / "sharded", max_shard_size=20_000, sync=False)
    afinar.save(language_model("gpt2", "vocab.json"), root / "whole", sync=False)


def folders_for_gguf(root):
    for model_type, tokenizer in _LANGUAGE_MODELS.items():
        afinar.save(language_model(model_type, tokenizer), root / model_type, sync=False)


def sentencepiece_folder(root):
    afinar.save(language_model("mistral", "sentencepiece"), root / "mistral", sync=False)


def gguf_files(root):
    for model_type, tokenizer in _LANGUAGE_MODELS.items():
        model = afinar.quantize(language_model(model_type, tokenizer), "q4_0")
        afinar.save(model, root / model_type / "model.gguf", sync=False)


def adapters(root):
    afinar.save(language_model(), root / "base", sync=False)
    module = "model.layers.0.self_attn.k_proj"
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "use_rslora": True, "revision": None}
    config |= {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"self_attn.k_proj": 3}}
    config |= {"init_lora_weights": True, "base_model_name_or_path": "../base", "task_type": None}
    factors = {"lora_A.weight": MATRIX[:2, :32], "lora_B.weight": MATRIX[:2, :16].T}
    factors = {f"base_model.model.{module}.{key}": np.array(a) for key, a in factors.items()}
    rounded = {"scheme": "nf4-g64-dq", "tensors": [f"{module}.weight"]}
    record = {"base_path": "../base", "quantized_base": rounded, "inputs": [{}], "labels": ["a"]}
    rows = {"model.embed_tokens.trainable_tokens_delta": MATRIX[:2, :32].copy()}
    tokens = {"trainable_token_indices": {"embed_tokens": [1, 3]}}
    for name, (more, options) in {"plain": ({}, {}), "tokens": (rows, tokens)}.items():
        files = {"adapter_config.json": config | options, "afinar.json": record}
        save_file(factors | more, write(root / name, files) / "adapter_model.safetensors")
    config = {"model": "../base", "lora_parameters": {"rank": 2, "scale": 1.5, "dropout": 0.0}}
    factors = {
        f"{module}.lora_a": MATRIX[:2, :32].T.copy(),
        f"{module}.lora_b": MATRIX[:2, :16].copy(),
    }
    save_file(
        factors, write(root / "mlx", {"adapter_config.json": config}) / "adapters.safetensors"
    )


def families(root):
    """Those whose settings and tensors are least like a Llama's, as folders and as GGUF files."""
    from tests.architectures import examples

    for name in ("qwen35moe", "gemma4", "gpt-oss", "granitemoe", "lfm2", "glm4moe", "deepseek2"):
        examples.to_gguf(examples.build(name, root / name), root / f"{name}-gguf" / "model.gguf")


def answer_journals(root):
    lines = [{"format_version": 1, "settings": {"seed": 0}}]
    lines += [{"row": row, "text": "é", "tokens": 1, "finished": True} for row in (1, 0)]
    write(root / "job", {"answers.jsonl": "".join(json.dumps(line) + "\n" for line in lines)})


def pytorch_files(root):
    import torch

    layer = torch.nn.Linear(3, 2)
    layer.load_state_dict({"weight": torch.ones(2, 3), "bias": torch.zeros(2)})
    whole = torch.arange(24.0).reshape(4, 6)
    views = {"a": whole, "tied": whole, "b": whole.T[1:], "c": torch.ones(2, dtype=torch.uint16)}
    contents = [
        {"state_dict": views, "args": argparse.Namespace(lr=0.1)},
        torch.nn.Sequential(layer),
    ]
    for number, (content, protocol) in enumerate(zip(contents, (2, 5), strict=True)):
        torch.save(content, write(root / f"zip{number}", {}) / "model.pt", pickle_protocol=protocol)
        path = write(root / f"legacy{number}", {}) / "model.bin"
        torch.save(content, path, _use_new_zipfile_serialization=False)
    afinar.save(WEIGHTS, root / "ours" / "model.pt", sync=False)


def npz_files(root):
    arrays = WEIGHTS | {"f": np.asfortranarray(MATRIX[:, :2], ">f8"), "s": np.array(["a"])}
    np.savez(write(root / "stored", {}) / "model.npz", **arrays)
    np.savez_compressed(write(root / "deflated", {}) / "model.npz", **arrays)
    afinar.save(WEIGHTS, root / "ours" / "model.npz", sync=False)


def onnx_files(root):
    import onnx
    from onnx import helper, numpy_helper

    def constant(name):
        return numpy_helper.from_array(MATRIX[:2, :3].copy(), name)

    outside = onnx.TensorProto(name="far", dims=[2], data_type=1, data_location=1)
    for key, text in {"location": "data", "offset": "4", "length": "8"}.items():
        outside.external_data.add(key=key, value=text)
    branch = helper.make_graph([], "branch", [], [], [constant("w")])
    nodes = [
        helper.make_node("Gemm", ["x", "onnx::MatMul_7", "fc.bias"], ["y"], "/fc/Gemm", transB=0),
        helper.make_node("Identity", ["fc.bias"], ["other.bias"]),
        helper.make_node("Constant", [], ["table"], value=constant("")),
        helper.make_node("If", ["flag"], ["z"], "gate", then_branch=branch, else_branch=branch),
    ]
    typed = [helper.make_tensor(f"t{kind}", kind, [1, 2], [1, 7]) for kind in (1, 7, 10)]
    tensors = [constant("onnx::MatMul_7"), constant("fc.bias"), outside, *typed]
    model = helper.make_model(helper.make_graph(nodes, "graph", [], [], tensors))
    write(root / "graph", {"model.onnx": model.SerializeToString(), "data": bytes(12)})


def keras_files(root):
    with h5py.File(path := write(root / "h5", {}) / "model.h5", "w") as file:
        file.update({f"model_weights/{name}": array for name, array in WEIGHTS.items()})
    afinar.save(path, root / "ours" / "model.h5", sync=False)
    entries = {"model.weights.h5": path.read_bytes(), "config.json": "{}"}
    zipped(write(root / "zip", {}) / "model.keras", entries)


def torsh_file(root):
    content = b"TORSH_V1" + struct.pack("<I", len(WEIGHTS))
    for name, array in WEIGHTS.items():
        content += struct.pack("<I", len(name)) + name.encode() + struct.pack("<I", array.ndim)
        content += np.array([*array.shape, array.size], "<u4").tobytes() + array.tobytes()
    write(root / "v1", {"model.torsh": content})


def imatrix_files(root):
    name, sums = "blk.0.ffn_up.weight", np.ones((1, 32), np.float32)
    tensors = afinar.load({f"{name}.in_sum2": sums, f"{name}.counts": sums[:, :1]})
    plan = container.plan({"general.type": "imatrix"}, tensors)
    legacy = struct.pack(f"<ii{len(name)}sii", 1, len(name), name.encode(), 2, 32) + sums.tobytes()
    write(root / "gguf", {"imatrix.gguf": plan})
    write(root / "legacy", {"imatrix.dat": legacy})


def recipes(root):
    recipe = """\
version: 1
steps:
  tuned: {train: {model: a/b, data: rows.txt, rank: 4, lr: 1e-4, targets: [q_proj]}}
  both: {merge: {models: [tuned, a/c], base: a/b, method: ties, weights: [1, 2]}}
  small: {quantize: {model: both, type: q8_0, output: model.gguf}}
  check: {eval: {models: [both, small], data: [rows.txt]}}
"""
    write(root / "steps", {"recipe.yaml": recipe, "rows.txt": "text"})
    grid = """\
version: 1
steps:
  tuned:
    train: {model: a/b, data: rows.txt, objective: dpo}
    grid: {lr: [1e-4, 5e-4], beta: [0.1, 0.2]}
    score: {data: rows.txt, by: loss}
"""
    write(root / "grid", {"recipe.yaml": grid, "rows.txt": "text"})


def mergekit_configurations(root):
    models = """\
merge_method: ties
base_model: {model: {path: a/b, revision: main}}
models:
  - {model: a/c, parameters: &both {weight: [0.2, 0.8], density: 0.5}}
  - {model: a/d, parameters: *both}
tokenizer: {source: union, tokens: {x: {source: {kind: model_token, model: a/c, token_id: 3}}}}
chat_template: chatml
dtype: bfloat16
afinar: {seed: 1, only: [mlp]}
"""
    slices = """\
merge_method: slerp
base_model: a/b
slices:
  - sources: [{model: a/b, layer_range: [0, 2]}, {model: a/c, layer_range: [1, 3]}]
parameters:
  t: [{filter: mlp, value: [0, 1]}, {value: 0.5}]
"""
    write(root / "models", {"merge.yaml": models})
    write(root / "slices", {"merge.yaml": slices})


def training_checkpoint(root):
    sample = Path(__file__).parents[1] / "training" / "data" / "run-v1.safetensors"
    shutil.copy(sample, write(root / "v1", {}) / "checkpoint.safetensors")


def saved_states(root):
    sample = Path(__file__).parents[1] / "quantization" / "data" / "suite-v1.json"
    files = {"suite.json": sample.read_bytes(), "scheduler.json": {"version": 1, "step": 3}}
    write(root / "v1", files)


def json_datasets(root):
    call = {"type": "function", "function": {"name": "f", "arguments": "{}"}}
    turns = [{"role": "user", "content": [{"type": "text", "text": "a"}]}]
    turns += [{"role": "assistant", "content": "é", "tool_calls": [call], "weight": 1}]
    shared = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    rows = [{"messages": turns}, {"conversations": shared}, {"prompt": "a", "completion": 1.5}]
    rows += [{"instruction": "a", "input": "b", "output": "c"}]
    labelled = [{"text": "a", "label": 0}, {"text": "b", "label": "1"}]
    lines = "\n".join(map(json.dumps, rows)).encode()
    files = {
        "rows.jsonl": lines,
        "rows.jsonl.gz": gzip.compress(lines, mtime=0),
        "labelled.jsonl": "\n".join(map(json.dumps, labelled)),
        "list.json": rows,
        "wrapped.json": {"version": 1, "data": labelled},
        "columns.json": {"text": ["a", "b"], "label": ["x", "y"]},
        "pandas.json": {"text": {"0": "a"}, "label": {"0": "x"}},
    }
    for name, content in files.items():
        write(root / name, {name: content})


def chat_datasets(root):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    call = {"id": "1", "function": {"name": "f", "arguments": '{"a": [1]}'}}
    asked = {"role": "user", "content": "a"}
    called = {"role": "assistant", "content": None, "tool_calls": [call], "thinking": "b"}
    result = {"role": "tool", "content": "c", "tool_call_id": "1"}
    answered = {"role": "assistant", "content": "<think>d</think>e"}
    shared = {"human": "a", "function_call": '{"name": "f", "arguments": {}}', "observation": "b"}
    rows = {
        "tools": {"messages": [asked, called, result, answered], "tools": [tool]},
        "sharegpt": {
            "conversations": [{"from": k, "value": v} for k, v in (shared | {"gpt": "c"}).items()],
            "tools": json.dumps([tool]),
            "chat_template_kwargs": {"enable_thinking": False},
        },
        "pair": {"prompt": [asked], "chosen": [called], "rejected": "No.", "tools": [tool]},
        "whole-pair": {"chosen": [asked, called], "rejected": [asked, answered]},
        "verdict": {"prompt": "a", "completion": "b", "label": True},
        "choices": {"question": "a", "choices": ["b", "c"], "answer": 1, "history": [["d", "e"]]},
    }
    for name, row in rows.items():
        write(root / name, {"rows.jsonl": "\n".join([json.dumps(row)] * 2)})


def text_datasets(root):
    files = {
        "rows.csv": 'A title\n\nprompt,completion\n"a, ""b""",é\nc,"d\ne"\n',
        "labels.csv": "text;label\r\ncafé;1\r\nb;2\r\n".encode("cp1252"),
        "rows.tsv": 'text\tlabel\n"a\tx\nb\ty\n',
        "unicode.txt": "prompt\tcompletion\na\tb\n".encode("utf-16"),
        "prose.txt": "Some words.\n\nAnd more.\n",
    }
    for name, content in files.items():
        write(root / name, {name: content})
