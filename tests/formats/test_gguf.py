from dataclasses import replace

import gguf
import numpy as np
import pytest

import afinar
from afinar import InputError, progress
from afinar.checkpoint import Tensor
from afinar.checkpoint.dtypes import BFLOAT16, FLOAT16
from afinar.checkpoint.views import transposed
from afinar.codecs import ggml
from afinar.formats.gguf import container
from afinar.quantization.presets import PRESETS
from afinar.storage.disk import write_files
from tests.architectures import examples
from tests.support import tiny

FileType = gguf.LlamaFileType
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def small(base, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "small.gguf"
    return examples.to_gguf(afinar.quantize(base, "q4_0"), path)


def altered(source, path, values=(), tensors=()):
    """A copy of a file with some metadata and tensors replaced; None removes one."""
    parts = [
        {key: value for key, value in (found | dict(changes)).items() if value is not None}
        for found, changes in zip(container.read(source), (values, tensors), strict=True)
    ]
    with progress.task("Writing", 1, "bytes") as task:
        write_files([(path, container.plan(*parts))], task)
    return path


def blocks(path):
    return {t.name: (t.tensor_type, t.data.tobytes()) for t in gguf.GGUFReader(path).tensors}


def test_a_rewrite_keeps_blocks_vocabulary_file_type_and_credits(small, tmp_path):
    declared = {"general.file_type": np.uint32(14), "general.license": "mit"}
    source = altered(small, tmp_path / "in.gguf", declared)

    copy = examples.to_gguf(source, tmp_path / "out.gguf")

    assert blocks(copy) == blocks(source)
    assert examples.fields(copy) | {"afinar.provenance": ""} == examples.fields(source) | {
        "afinar.provenance": ""
    }


def test_a_tokenizer_that_cannot_be_translated_still_passes_to_another_file(small, tmp_path):
    source = altered(small, tmp_path / "in.gguf", {"tokenizer.ggml.pre": "deepseek-llm"})

    copy = examples.to_gguf(afinar.quantize(source, "q8_0"), tmp_path / "out.gguf")

    assert examples.fields(copy)["tokenizer.ggml.pre"] == "deepseek-llm"
    with pytest.raises(InputError, match=r"in\.gguf: its tokenizer .*deepseek-llm"):
        afinar.save(afinar.load(source).astype(FLOAT16), tmp_path / "folder")


def test_blocks_that_cannot_be_decoded_refuse_only_to_be_read(small, tmp_path):
    data = bytearray(small.read_bytes())
    data[data.index(b"blk.0.attn_v.weight") + 39] = 99  # its type
    (tmp_path / "in.gguf").write_bytes(data)

    model = afinar.load(tmp_path / "in.gguf")

    assert model["model.layers.0.self_attn.v_proj.weight"].stored_as == "type 99"
    with pytest.raises(InputError, match="type 99, which afinar cannot decode"):
        afinar.save(model, tmp_path / "folder")


def test_gpt2s_blocks_run_along_ggufs_rows_and_survive_reading(tmp_path):
    model, name = (
        afinar.load(examples.build("gpt2", tmp_path / "m")),
        "transformer.h.0.mlp.c_fc.weight",
    )
    encoded = transposed(ggml.encode(transposed(model[name]), ggml.BLOCK_TYPES["q8_0"]))

    path = examples.to_gguf(replace(model, tensors={**model, name: encoded}), tmp_path / "in.gguf")

    kind = gguf.GGMLQuantizationType.Q8_0
    expected = gguf.quantize(model[name].numpy().T.copy(), kind)
    assert blocks(path)["blk.0.ffn_up.weight"] == (kind, expected.tobytes())
    assert blocks(examples.to_gguf(path, tmp_path / "out.gguf")) == blocks(path)
    np.testing.assert_array_equal(
        afinar.load(path)[name].numpy(), gguf.dequantize(expected, kind).T
    )
    across = {name: ggml.encode(model[name], ggml.BLOCK_TYPES["q8_0"])}
    with pytest.raises(InputError, match="quantized by columns"):
        examples.to_gguf(replace(model, tensors={**model, **across}), tmp_path / "bad.gguf")


def test_a_file_merges_with_a_folder(fine_tunes, tmp_path):
    first = examples.to_gguf(fine_tunes[0], tmp_path / "first.gguf")

    merged = afinar.merge([first, fine_tunes[1]], method="linear")

    weights = [tiny.weights(folder) for folder in fine_tunes[:2]]
    for name, tensor in afinar.load(examples.to_gguf(merged, tmp_path / "both.gguf")).items():
        expected = (weights[0][name] + weights[1][name]) / 2
        np.testing.assert_allclose(tensor.numpy(), expected, atol=1e-7)


@pytest.mark.parametrize("preset", [name for name in PRESETS if name.startswith("q")])
def test_the_file_type_is_the_presets_whatever_the_tensors_fell_back_to(preset, small, tmp_path):
    history = {"operation": "quantize", "inputs": [{}], "options": {"type": preset}}

    path = examples.to_gguf(replace(afinar.load(small), provenance=history), tmp_path / "m.gguf")

    assert container.read(path)[0]["general.file_type"] == FileType[f"MOSTLY_{preset.upper()}"]


def test_the_file_type_of_a_cast_is_its_dtypes_and_vectors_stay_float32(small, tmp_path):
    path = examples.to_gguf(afinar.load(small).astype(BFLOAT16), tmp_path / "m.gguf")

    assert examples.fields(path)["general.file_type"] == FileType.MOSTLY_BF16
    kinds = {(len(t.shape), t.tensor_type.name) for t in gguf.GGUFReader(path).tensors}
    assert kinds == {(1, "F32"), (2, "BF16")}
    assert afinar.load(path).config["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (70000, np.float32, "2 values too large.*bfloat16"),
        (np.nan, np.float32, "2 NaN"),
        (np.inf, FLOAT16, "2 NaN or infinite"),
        (-np.inf, BFLOAT16, "2 NaN or infinite"),
    ],
)
def test_an_overflow_or_a_nan_stops_the_write(value, dtype, message, base, tmp_path):
    model = afinar.load(base)
    weight = model[UP].numpy().astype(dtype)
    weight[5, :2] = value
    model = replace(model, tensors={**model, UP: Tensor.of(weight, UP)})

    with pytest.raises(InputError, match=f"{UP} has {message}"):
        afinar.save(model.astype(FLOAT16), tmp_path / "m.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("values", "tensors", "message"),
    [
        (
            {"general.architecture": "mamba"},
            {},
            "'mamba' cannot be read. These can: llama, .*qwen2",
        ),
        ({"general.type": "imatrix"}, {}, "GGUF imatrix, not a model"),
        ({"llama.block_count": None}, {}, "num_hidden_layers is missing"),
        ({"llama.block_count": "two"}, {}, "block_count should be one int"),
        ({"llama.attention.head_count_kv": np.uint32(1)}, {}, r"attn_k.weight is \[16, 64\]"),
        ({"tokenizer.ggml.tokens": ["a"]}, {}, "1 token for 320 rows"),
        ({}, {"blk.1.ffn_up.weight": None}, r"blk\.1\.ffn_up\.weight is missing"),
    ],
)
def test_a_file_that_cannot_be_imported_says_why(values, tensors, message, small, tmp_path):
    with pytest.raises(InputError, match=rf"(?s)in\.gguf: .*{message}"):
        afinar.load(altered(small, tmp_path / "in.gguf", values, tensors))


def test_a_modelfile_passes_over_a_stop_token_that_is_out_of_range(small, tmp_path):
    values = {"tokenizer.ggml.eot_token_id": np.uint32(2**32 - 1)}
    source = altered(small, tmp_path / "odd.gguf", values)
    afinar.convert(source, tmp_path / "out.gguf", modelfile=True)
    assert (tmp_path / "Modelfile").read_text().count("PARAMETER stop") == 1
