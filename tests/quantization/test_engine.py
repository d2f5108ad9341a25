"""`quantize`, from the command line to the files that other libraries read."""

import json
from dataclasses import replace

import gguf
import numpy as np
import pytest

import afinar
from afinar import InputError
from tests.support import tiny


def read_gguf(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def types_in(path):
    return {name: tensor.tensor_type.name.lower() for name, tensor in read_gguf(path).items()}


def test_q4_k_m_spends_its_bits_where_llama_cpp_does(cli, wide, tmp_path):
    path = tmp_path / "m.gguf"
    report = cli("quantize", wide, "-o", path, "--type", "Q4_K_M", "--json").json

    favoured = [f"blk.{i}.{role}.weight" for i in (0, 3, 6, 7) for role in ("attn_v", "ffn_down")]
    types = types_in(path)
    assert {name for name in types if types[name] == "q6_k"} == {"output.weight", *favoured}
    assert report["types"] == {"q4_k": 49, "float32": 17, "q6_k": 9}
    assert report["fallbacks"] == []
    assert gguf.GGUFReader(path).fields["general.file_type"].contents() == 15


@pytest.mark.parametrize("kind", ["q5_k_s", "f16"])
def test_the_report_tells_the_truth_about_the_file(cli, wide, tmp_path, kind):
    report = cli("quantize", wide, "-o", tmp_path / "q.gguf", "--type", kind, "--json").json
    afinar.save(wide, tmp_path / "exact.gguf")

    exact, stored = read_gguf(tmp_path / "exact.gguf"), read_gguf(tmp_path / "q.gguf")
    misses = np.concatenate(
        [
            np.abs(gguf.dequantize(tensor.data, tensor.tensor_type) - exact[name].data).ravel()
            for name, tensor in stored.items()
            if len(tensor.shape) == 2
        ]
    )
    before, after = (sum(int(t.n_bytes) for t in file.values()) for file in (exact, stored))
    assert report["mean_quantization_error"] == pytest.approx(misses.mean(dtype=float))
    assert report["max_quantization_error"] == misses.max()
    assert report["parameters_quantized"] == misses.size
    assert (report["original_size_bytes"], report["quantized_size_bytes"]) == (before, after)
    assert report["compression_ratio"] == before / after
    assert report["bits_per_weight"] == 8 * after / (before / 4)


def test_fallbacks_are_listed_by_a_dry_run(cli, tmp_path):
    sizes = {"hidden_size": 896, "intermediate_size": 172, "num_hidden_layers": 1}
    source = tiny.save(tiny.model(**sizes), tmp_path / "odd")
    words = ("quantize", source, "-o", tmp_path / "m.gguf", "--type", "q4_k_m")

    report = cli(*words, "--dry-run", "--json").json

    assert not (tmp_path / "m.gguf").exists()
    assert report["mean_quantization_error"] is None
    listed = {
        f["tensor"].split(".")[-2]: (f["row_length"], f["wanted"], f["used"])
        for f in report["fallbacks"]
    }
    assert listed["embed_tokens"] == listed["v_proj"] == (896, "q6_k", "q8_0")
    assert listed["up_proj"] == (896, "q4_k", "q5_0")
    assert listed["down_proj"] == (172, "q6_k", "float16")
    assert "fallback from q6_k to float16, for rows of 172" in cli(*words).out
    stored = sum(int(tensor.n_bytes) for tensor in read_gguf(tmp_path / "m.gguf").values())
    assert report["bits_per_weight"] == 8 * stored / report["parameters"]


def test_overrides_match_either_name_and_the_first_wins(cli, wide, tmp_path):
    overrides = [r"blk\.1\.attn_v=f16", "v_proj=q8_0", "token_embd=keep"]
    cli("quantize", wide, "-o", tmp_path / "m.gguf", "--type", "q4_0", "--tensor-type", *overrides)
    types = types_in(tmp_path / "m.gguf")
    names = ("blk.1.attn_v", "blk.2.attn_v", "blk.2.attn_k", "token_embd")
    assert [types[f"{name}.weight"] for name in names] == ["f16", "q8_0", "q4_0", "f32"]


def test_gpt2s_blocks_run_along_its_inputs(tmp_path):
    source = tiny.save(tiny.model("gpt2", num_key_value_heads=8), tmp_path / "gpt2")
    afinar.save(afinar.quantize(source, "q8_0"), tmp_path / "m.gguf")
    weight = tiny.weights(source)["transformer.h.0.mlp.c_fc.weight"].numpy()
    stored = read_gguf(tmp_path / "m.gguf")
    expected = gguf.quantize(weight.T.copy(), gguf.GGMLQuantizationType.Q8_0)
    np.testing.assert_array_equal(stored["blk.0.ffn_up.weight"].data, expected)
    assert stored["position_embd.weight"].tensor_type.name == "F32"


def test_what_gguf_leaves_out_is_not_counted(base, tmp_path):
    model = afinar.load(base)
    buffer = afinar.load({"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(999)})
    padded = replace(model, tensors={**model, **buffer})
    report = afinar.save(afinar.quantize(padded, "q8_0"), tmp_path / "m.gguf")
    assert (report.parameters, report.original_size_bytes) == (model.parameters, model.nbytes)


def test_requantizing_warns_and_leaves_blocks_of_the_same_type_alone(cli, wide, tmp_path):
    first, second = tmp_path / "first.gguf", tmp_path / "second.gguf"
    cli("quantize", wide, "-o", first, "--type", "q6_k")
    assert "already quantized" in cli("quantize", first, "-o", second, "--type", "q4_0").err
    before, after = read_gguf(first), read_gguf(second)
    np.testing.assert_array_equal(after["output.weight"].data, before["output.weight"].data)
    query = before["blk.0.attn_q.weight"]
    values = gguf.dequantize(query.data, query.tensor_type)
    expected = gguf.quantize(values, gguf.GGMLQuantizationType.Q4_0)
    np.testing.assert_array_equal(after["blk.0.attn_q.weight"].data, expected)


@pytest.mark.parametrize(("kind", "name"), [("q3_k_m", "gguf"), ("nf4", "safetensors")])
def test_bytes_do_not_depend_on_the_thread_count(cli, wide, tmp_path, kind, name):
    for threads in (1, 3):
        cli(
            "quantize",
            wide,
            "-o",
            tmp_path / f"{threads}.{name}",
            "--type",
            kind,
            "--threads",
            threads,
        )
    assert (tmp_path / f"1.{name}").read_bytes() == (tmp_path / f"3.{name}").read_bytes()


def test_a_merge_that_is_quantized_gets_the_report(cli, fine_tunes, tmp_path):
    words = ("--method", "linear", "--quantize", "int8", "--json")
    report = cli("merge", *fine_tunes, "-o", tmp_path / "out", *words).json
    assert report["parameters_quantized"] == 2 * (2 * 64 * 64 + 2 * 16 * 64 + 3 * 64 * 96)
    assert 0 < report["max_quantization_error"] < 0.6 / 127 / 2


def test_a_cast_after_quantizing_drops_the_report(base, tmp_path):
    report = afinar.save(
        afinar.quantize(base, "int4").astype(np.dtype("float16")), tmp_path / "out"
    )
    assert report.types == {"float16": 20}
    assert not hasattr(report, "compression_ratio")
    assert "quantization_config" not in json.loads((tmp_path / "out" / "config.json").read_text())


def test_a_modelfile_is_written_beside_the_model_and_not_over_another(cli, base, tmp_path):
    words = ("--type", "q8_0", "--modelfile")
    assert cli("quantize", base, "-o", tmp_path / "a.gguf", *words).status == 0
    assert "already exists" in cli("quantize", base, "-o", tmp_path / "b.gguf", *words).err
    assert "FROM ./a.gguf" in (tmp_path / "Modelfile").read_text()
    assert not (tmp_path / "b.gguf").exists()


@pytest.mark.parametrize(
    ("name", "value", "kind", "message"),
    [
        ("a.weight", 70000, "f16", r"a\.weight has 2 values too large.*bfloat16"),
        *(
            ("a.weight", np.nan, kind, r"a\.weight has 2 NaN")
            for kind in ("f16", "q4_0", "int4", "nf4")
        ),
        ("a.bias", np.inf, "int8", r"a\.bias has 2 NaN"),
    ],
)
def test_values_that_cannot_be_stored_stop_the_write(tmp_path, name, value, kind, message):
    tensors = {"a.weight": np.ones((4, 32), np.float32), "a.bias": np.ones(4, np.float32)}
    tensors[name].flat[:2] = value
    with pytest.raises(InputError, match=message):
        afinar.save(afinar.quantize(tensors, kind), tmp_path / "m.safetensors")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("output", "words", "message"),
    [
        ("m.gguf", "q4_km", "Did you mean 'q4_k_m'"),
        ("m.gguf", "int4", "llama.cpp cannot load int4"),
        ("out", "q8_0", "transformers cannot load q8_0"),
        ("m.gguf", "q8_0 --asymmetric", "--asymmetric: does not apply to q8_0"),
        ("out", "int4 --no-double-quantization", "does not apply to int4"),
        ("out", "int4 --granularity channel --group-size 32", "--group-size: does not apply"),
        ("out", "int4 --range-method mse --percentile 99", "--percentile: does not apply"),
        ("out", "nf4 --group-size 48", "power of two"),
        ("out", "int4 --modelfile", "only to a .gguf"),
        ("m.gguf", "q8_0 --tensor-type attn_v", "is not PATTERN=TYPE"),
        ("m.gguf", "q8_0 --tensor-type (=f16", "not a regular expression"),
        ("m.gguf", "q8_0 --tensor-type attn_w=f16", "match no tensor"),
        ("out", "int4 --tensor-type v_proj=nf4", "Unknown tensor type 'nf4'"),
        ("out", "int4 --tensor-type .=keep", "Nothing in"),
    ],
)
def test_what_cannot_be_done_is_refused(cli, base, tmp_path, output, words, message):
    outcome = cli("quantize", base, "-o", tmp_path / output, "--type", *words.split())
    assert outcome.status == 2
    assert message in outcome.err
    assert list(tmp_path.iterdir()) == []


def test_keep_leaves_a_gguf_inputs_blocks_as_they_are(base, tmp_path):
    afinar.save(afinar.quantize(base, "q8_0"), tmp_path / "first.gguf")
    again = afinar.quantize(tmp_path / "first.gguf", "q4_0", tensor_type="up_proj=keep")
    afinar.save(again, tmp_path / "second.gguf")
    first, second = (
        {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(tmp_path / name).tensors}
        for name in ("first.gguf", "second.gguf")
    )
    assert second["blk.0.ffn_up.weight"] == first["blk.0.ffn_up.weight"]
    assert len(second["blk.0.ffn_gate.weight"]) < len(first["blk.0.ffn_gate.weight"])
