"""Quantized folders, beside the libraries whose formats they are."""

import ctypes
import itertools
import json
import re

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import afinar
from afinar import InputError
from tests.support import peers, tiny

UP = "model.layers.0.mlp.up_proj.weight"


def folder_of(path, tensors, block):
    path.mkdir()
    save_file(tensors, path / "model.safetensors")
    (path / "config.json").write_text(
        json.dumps({"dtype": "float32", "quantization_config": block})
    )
    return path


@pytest.fixture
def any_shape(monkeypatch):
    """With AVX-512, bitsandbytes needs heights in 32s, and blocks that do not span two rows."""
    bitsandbytes = peers.library("bitsandbytes")
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: False)
    kernels, name = bitsandbytes.cextension.lib, "cdequantize_blockwise_cpu_nf4_fp32"
    decode = getattr(kernels, name)

    def as_one_row(*arguments):
        *rest, height, width = arguments
        decode(*rest, ctypes.c_longlong(1), ctypes.c_longlong(height.value * width.value))

    monkeypatch.setattr(kernels, name, as_one_row)


def assert_transformers_agrees(model, folder):
    """transformers runs the folder as the weights that afinar meant, and that it reads back."""
    afinar.save(model, folder)
    reloaded = afinar.load(folder)
    assert set(reloaded) == set(model)
    for name, tensor in model.items():
        np.testing.assert_array_equal(reloaded[name].numpy(), tensor.numpy())
        assert reloaded[name].stored_as == tensor.stored_as
    report = afinar.save(reloaded, folder.with_name("decoded"))
    assert "are decoded" in report.warnings[0]
    expected = tiny.logits(folder.with_name("decoded"))
    torch.testing.assert_close(tiny.logits(folder), expected, atol=1e-4, rtol=0)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("int8", {}),
        ("int4", {}),
        ("int4", {"group_size": 32, "asymmetric": True, "range_method": "mse"}),
        ("int8", {"granularity": "tensor", "asymmetric": True}),
        ("int3", {"granularity": "channel", "asymmetric": True}),
        ("int4", {"tensor_type": ["v_proj=int8", r"1\.mlp=keep"]}),
        ("fp8", {}),
        ("fp8", {"granularity": "tensor", "tensor_type": r"1\.mlp=keep"}),
        ("nf4", {}),
        ("nf4", {"group_size": 128, "double_quantization": False, "tensor_type": "k_proj=keep"}),
    ],
)
@pytest.mark.parametrize("tied", [True, False])
def test_transformers_runs_our_folders(tmp_path, kind, options, tied, any_shape):
    peers.library("compressed_tensors")
    built = tiny.model(tie_word_embeddings=tied, intermediate_size=96 if tied else 172)
    model = afinar.quantize(tiny.save(built, tmp_path / "source"), kind, **options)
    assert_transformers_agrees(model, tmp_path / "out")


@pytest.mark.peer
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("gpt2", "nf4"),
        ("mixtral", "int8"),
        *itertools.product(["qwen2", "gpt_neox"], ["int8", "nf4"]),
    ],
)
def test_transformers_runs_other_architectures(tmp_path, family, kind, any_shape):
    peers.library("compressed_tensors")
    model = afinar.quantize(tiny.save(tiny.model(family), tmp_path / "source"), kind)
    assert_transformers_agrees(model, tmp_path / "out")


@pytest.mark.peer
@pytest.mark.parametrize(("kind", "double"), [("nf4", True), ("nf4", False), ("fp4", False)])
def test_bitsandbytes_own_folders_are_read_and_its_codes_matched(base, tmp_path, kind, double):
    functional = peers.library("bitsandbytes").functional
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double
    )
    built = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=config)
    weight = built.get_parameter(UP)
    expected = functional.dequantize_4bit(weight.data, weight.quant_state).numpy()
    built.save_pretrained(tmp_path / "theirs")

    np.testing.assert_allclose(afinar.load(tmp_path / "theirs")[UP].numpy(), expected, rtol=1e-6)
    if kind == "nf4":
        ours = afinar.quantize(base, "nf4", double_quantization=double)[UP]
        np.testing.assert_array_equal(ours.encoding.parts["codes"].numpy(), weight.data.numpy())
        np.testing.assert_allclose(ours.numpy(), expected, rtol=1e-2 if double else 1e-6)


def test_an_int4_folder_worked_by_hand(tmp_path):
    weight = torch.tensor([[-7.0, -1, 0, 1, 2, 3, 4, 7], [14, 0, 0, 0, 0, 0, 0, -2]])
    source = folder_of(tmp_path / "source", {"fc.weight": weight}, None)
    afinar.save(afinar.quantize(source, "int4", granularity="channel"), tmp_path / "out")
    stored = tiny.weights(tmp_path / "out")
    assert stored["fc.weight_packed"].numpy().view("u4").tolist() == [[0xFCBA9871], [0x7888888F]]
    assert stored["fc.weight_scale"].tolist() == [[1], [2]]
    model = afinar.load(tmp_path / "out")
    assert (list(model), model["fc.weight"].numpy().tolist()) == (["fc.weight"], weight.tolist())
    assert "quantization_config" not in model.config


@pytest.mark.parametrize("bits", [3, 4])
def test_tall_folders_with_zero_points_load_back(tmp_path, bits):
    weight = 10 + torch.rand(4301, 128, generator=torch.Generator().manual_seed(0))
    source = folder_of(tmp_path / "source", {"fc.weight": weight}, None)
    afinar.save(
        afinar.quantize(source, f"int{bits}", group_size=2, asymmetric=True), tmp_path / "out"
    )
    misses = np.abs(afinar.load(tmp_path / "out")["fc.weight"].numpy() - weight.numpy())
    assert misses.max() <= 11 / (2**bits - 1) / 2


def test_groups_shrink_to_fit_the_rows(base, tmp_path):
    report = afinar.save(afinar.quantize(base, "int4", group_size=64), tmp_path / "out")
    assert {(f.row_length, f.wanted, f.used) for f in report.fallbacks} == {
        (96, "int4-g64", "int4-g32")
    }
    assert tiny.weights(tmp_path / "out")["model.layers.0.mlp.down_proj.weight_scale"].shape == (
        64,
        3,
    )


@pytest.mark.parametrize(
    ("family", "kind", "message"),
    [
        ("gpt2", "int8", "Conv1D"),
        ("mixtral", "nf4", "experts=keep"),
        ("granitemoe", "int4", "stack of granitemoe's experts.*block_sparse_moe=keep"),
    ],
)
def test_a_folder_that_transformers_could_not_load_is_refused(tmp_path, family, kind, message):
    model = afinar.quantize(tiny.save(tiny.model(family), tmp_path / "source"), kind)
    with pytest.raises(InputError, match=message):
        afinar.save(model, tmp_path / "out")


CODES = torch.arange(-7.0, 8).reshape(3, 5)
BLOCKS = torch.tensor([[1.0, 2], [3, 4]])
COMPRESSED = {"quant_method": "compressed-tensors"}


@pytest.mark.parametrize(
    ("dtype", "extra", "block", "expected"),
    [
        (
            torch.float8_e4m3fn,
            {"weight_scale_inv": BLOCKS},
            {"quant_method": "fp8", "weight_block_size": [2, 4]},
            CODES * BLOCKS[[0, 0, 1]][:, [0, 0, 0, 0, 1]],
        ),
        (
            torch.float8_e5m2,
            {"weight_scale": torch.tensor(0.5), "input_scale": torch.tensor(9.0)},
            None,
            CODES / 2,
        ),
        (  # as Ministral 3 is published
            torch.float8_e4m3fn,
            {"weight_scale_inv": torch.tensor(0.5), "activation_scale": torch.tensor(9.0)},
            {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
            CODES / 2,
        ),
        (
            torch.int8,
            {"weight_scale": CODES[:, :1] + 8, "weight_zero_point": torch.ones(3, 1).char()},
            COMPRESSED,
            (CODES - 1) * (CODES[:, :1] + 8),
        ),
        (
            torch.int8,
            {"weight_scale": BLOCKS[[0, 1, 1]], "weight_g_idx": torch.tensor([1, 0, 0, 1, 0])},
            COMPRESSED | {"config_groups": {"g": {"weights": {"group_size": 3}}}},
            CODES * BLOCKS[[0, 1, 1]][:, [1, 0, 0, 1, 0]],
        ),
    ],
)
def test_codes_beside_scales_are_decoded(tmp_path, dtype, extra, block, expected):
    tensors = {"fc.weight": CODES.to(dtype)} | {f"fc.{name}": t for name, t in extra.items()}
    afinar.save(folder_of(tmp_path / "source", tensors, block), tmp_path / "out")
    written = tiny.weights(tmp_path / "out")
    assert list(written) == ["fc.weight"]
    assert written["fc.weight"].tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("tensors", "block", "message"),
    [
        ({"fc.weight": CODES}, {"quant_method": "awq"}, "quantized with awq"),
        ({"fc.weight": CODES}, {"quant_method": "bitsandbytes", "load_in_8bit": True}, "8 bits"),
        ({"fc.weight": CODES}, COMPRESSED | {"transform_config": {"a": 1}}, "rotated"),
        ({"fc.weight": CODES}, COMPRESSED | {"config_groups": [1]}, "malformed"),
        ({"fc.qweight": CODES.int()}, None, "fc.qweight"),
        ({"fc.weight": CODES.to(torch.float8_e4m3fn)}, {"quant_method": "fp8"}, "fc.weight"),
        (
            {"fc.weight_packed": CODES.byte(), "fc.weight_scale": BLOCKS},
            COMPRESSED,
            "weight_packed",
        ),
        ({"fc.weight_packed": CODES.int(), "fc.weight_scale": BLOCKS}, COMPRESSED, "weight_shape"),
        ({"fc.weight": CODES.char(), "fc.weight_scale": BLOCKS}, COMPRESSED, "no fit"),
    ],
)
def test_codes_that_cannot_be_decoded_never_pass_for_weights(tmp_path, tensors, block, message):
    with pytest.raises(InputError, match=message):
        afinar.load(folder_of(tmp_path / "source", tensors, block))


def test_an_nf4_weight_whose_scales_do_not_fit_is_refused(base, tmp_path):
    afinar.save(afinar.quantize(base, "nf4"), tmp_path / "out")
    stored = tiny.weights(tmp_path / "out")
    stored[f"{UP}.absmax"] = stored[f"{UP}.absmax"][1:]
    with pytest.raises(InputError, match="not those of 6,144 values"):
        afinar.load(folder_of(tmp_path / "damaged", stored, {"quant_method": "bitsandbytes"}))


SMALL = {"vocab_size": 320, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 64}
ENCODERS = {
    "DistilBertForMaskedLM": {"hidden_dim": 128},
    "DistilBertForSequenceClassification": {"hidden_dim": 128},
    "BertForMaskedLM": {"intermediate_size": 128},
    "AlbertForMaskedLM": {"intermediate_size": 128},
    "T5ForConditionalGeneration": {"d_ff": 128},
    "ViTModel": {"intermediate_size": 128},
    "FalconForCausalLM": {},
}


def saved_as(name, folder):
    kind = getattr(transformers, name)
    kind(kind.config_class(**SMALL, **ENCODERS[name])).save_pretrained(folder)
    return folder


@pytest.mark.peer
@pytest.mark.parametrize("name", list(ENCODERS)[:4])
@pytest.mark.parametrize("kind", ["int8", "nf4"])
def test_a_folder_loads_in_its_own_class(tmp_path, name, kind, any_shape):
    afinar.save(afinar.quantize(saved_as(name, tmp_path / "source"), kind), tmp_path / "out")
    afinar.convert(tmp_path / "out", tmp_path / "decoded")
    found, expected = (
        tiny.logits(getattr(transformers, name).from_pretrained(tmp_path / folder))
        for folder in ("out", "decoded")
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_tied_head_of_another_name_is_set_aside(tmp_path):
    source = saved_as("DistilBertForMaskedLM", tmp_path / "source")
    [warning] = afinar.save(afinar.quantize(source, "int8"), tmp_path / "out").warnings
    assert "58% are embeddings or heads" in warning
    pattern = block_of(tmp_path / "out")["ignore"][-1].removeprefix("re:")
    assert re.match(pattern, "vocab_projector")
    assert not re.match(pattern, "vocab_transform")


@pytest.mark.parametrize(
    ("name", "kind", "kept", "message"),
    [
        ("T5ForConditionalGeneration", "int8", (), "its code needs the weight"),
        ("T5ForConditionalGeneration", "nf4", (), r"\.wo, would be taken for another type"),
        ("ViTModel", "int8", "query=keep", "q_proj, would be taken for another type"),
        ("FalconForCausalLM", "nf4", (), "FalconLinear's, which cannot hold codes"),
    ],
)
def test_transformers_is_asked_about_other_families(tmp_path, name, kind, kept, message):
    model = afinar.quantize(saved_as(name, tmp_path / "source"), kind, tensor_type=kept)
    with pytest.raises(InputError, match=message):
        afinar.save(model, tmp_path / "out", dry_run=True)


def block_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("int4", {"group_size": 32}, None),
        ("int8", {"tensor_type": "down_proj=keep"}, None),
        ("int3", {"group_size": 32}, "4 or 8 bits, not 3"),
        ("int8", {"granularity": "tensor"}, "not each tensor"),
        ("int4", {"group_size": 16}, "not 16"),
        ("int8", {"tensor_type": "v_proj=int4"}, "unlike in model.layers.0.self_attn"),
        ("int8", {"tensor_type": "up_proj=keep"}, "unlike in model.layers.0.mlp"),
    ],
)
def test_the_report_says_when_vllm_will_not_load_a_folder(base, tmp_path, kind, options, reason):
    report = afinar.save(afinar.quantize(base, kind, **options), tmp_path / "out", dry_run=True)
    assert [reason in warning for warning in report.warnings] == ([True] if reason else [])


def test_linear_does_not_shadow_the_layers_that_vllm_fuses(base, tmp_path):
    model = afinar.quantize(base, "int8", tensor_type=r"0\.self_attn\.[qkv]_=int4")
    assert not afinar.save(model, tmp_path / "out").warnings
    groups = block_of(tmp_path / "out")["config_groups"].values()
    bits = {name: group["weights"]["num_bits"] for group in groups for name in group["targets"]}
    assert bits == {
        name.removesuffix(".weight"): 4 if re.search(r"0\.self_attn\.[qkv]_", name) else 8
        for name in tiny.weights(base)
        if "_proj" in name
    }
