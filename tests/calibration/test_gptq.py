import json

import gguf
import numpy as np
import pytest
import torch
import transformers

import afinar
from afinar import InputError
from afinar.api.calibration import CalibrationOptions
from afinar.calibration import gptq
from afinar.checkpoint.scheduler import use_threads
from tests.architectures import examples
from tests.support import divergence, peers, tiny

DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "phi3", "gpt2"])
def test_a_gguf_file_loses_less(family, text, tmp_path):
    folder = examples.build(family, tmp_path / "model")
    path = examples.to_gguf(afinar.quantize(folder, "q4_0", calibrate=text), tmp_path / "m.gguf")
    ours, plain = (
        divergence.of(m, folder) for m in (afinar.load(path), afinar.quantize(folder, "q4_0"))
    )
    assert ours < 0.7 * plain


@pytest.mark.parametrize("kind", ["q3_k_m", "iq3_m", "int4", "int8"])
def test_k_types_and_integers_lose_less_and_report_their_error(kind, wide, text, tmp_path):
    path = tmp_path / ("m" if kind.startswith("int") else "m.gguf")
    report = afinar.save(afinar.quantize(wide, kind, calibrate=text), path)
    written, plain = afinar.load(path), afinar.quantize(wide, kind)
    assert written[DOWN].stored_as == plain[DOWN].stored_as or kind.startswith("int")
    assert divergence.of(written, wide) < 0.6 * divergence.of(plain, wide)
    misses = (
        np.abs(written[name].numpy() - t.numpy()).sum() for name, t in afinar.load(wide).items()
    )
    expected = sum(misses) / report.parameters_quantized
    assert report.mean_quantization_error == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_size_below_q2_k_takes_the_types_that_need_calibration(wide, text):
    with pytest.raises(InputError, match="does not fit"):
        afinar.quantize(wide, bits_per_weight=2.4)
    fitted = afinar.quantize(wide, bits_per_weight=2.4, calibrate=text)
    assert {"iq2_xxs", "iq2_xs", "iq2_s"} & {tensor.stored_as for tensor in fitted.values()}
    assert divergence.of(fitted, wide) < divergence.of(afinar.quantize(wide, "q2_k"), wide)


def test_later_layers_make_up_for_earlier_ones(base, text, monkeypatch):
    def loss():
        early = {"tensor_type": r"layers\.0\.=int3"}
        return divergence.of(afinar.quantize(base, "int8", calibrate=text, **early), base)

    corrected = loss()
    monkeypatch.setattr(gptq, "_target", lambda linear, _: linear.weight)
    assert corrected < 0.9 * loss()


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])  # GGUF keeps the copy, and drops it
def test_a_tied_head_that_is_stored_too_is_calibrated(family, text, tmp_path):
    once = afinar.load(examples.build(family, tmp_path / "model", tie_word_embeddings=True))
    embedding, head = "model.embed_tokens.weight", "lm_head.weight"
    twice = afinar.Checkpoint({**once, head: once[embedding]}, once.files)
    tied, copied = (afinar.quantize(model, "q4_0", calibrate=text) for model in (once, twice))
    as_head = copied[head if family == "qwen3" else embedding]
    np.testing.assert_array_equal(as_head.numpy(), tied[embedding].numpy())
    fitted = afinar.quantize(twice, bits_per_weight=6, calibrate=text)
    assert 5.8 < afinar.save(fitted, tmp_path / "m.gguf", dry_run=True).bits_per_weight <= 6


def test_rows_that_are_too_long_to_use_are_counted(base, tmp_path):
    rows = [{"prompt": "red " * count, "completion": "blue"} for count in (1, 300, 400)]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert "2 rows have no answer" in afinar.quantize(base, "q4_0", calibrate=path).warnings[0]


def test_a_pruned_model_keeps_its_zeros(text, tmp_path):
    built = tiny.model()
    weight = built.get_parameter(DOWN).data
    weight *= weight.abs() > weight.abs().median()
    quantized = afinar.quantize(tiny.save(built, tmp_path), "q4_1", calibrate=text)
    assert not quantized[DOWN].numpy()[weight == 0].any()


def test_a_few_chat_rows_calibrate_with_a_warning(base, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text(json.dumps({"q": "red or blue", "a": "green"}))
    settings = {"calibrate": rows, "prompt_column": "q", "completion_column": "a"}
    [window] = CalibrationOptions(**settings).calibration(afinar.load(base)).windows
    spelt = "<|im_start|>user\nred or blue<|im_end|>\n<|im_start|>assistant\ngreen<|im_end|>"
    assert tiny.tokenizer().decode(window) == spelt
    quantized = afinar.quantize(base, "q8_0", **settings)
    assert f"only {len(window)} tokens" in quantized.warnings[0]
    assert divergence.of(quantized, base) < 2 * divergence.of(afinar.quantize(base, "q8_0"), base)


def test_windows_come_from_all_through_the_file(base, tmp_path):
    (path := tmp_path / "two.txt").write_text("red " * 200 + "blue " * 200)
    given = CalibrationOptions(calibrate=path, calibration_tokens=80, max_length=20)
    windows = given.calibration(afinar.load(base)).windows
    assert [len(window) for window in windows] == [20] * 4
    assert ["blue" in tiny.tokenizer().decode(windows[i]) for i in (0, -1)] == [False, True]


def test_the_importance_matrix_holds_each_columns_squared_inputs(base, text, tmp_path, cli):
    words = "--type", "f16", "--calibrate", text, "--save-imatrix", "--json"
    report = cli("quantize", base, "-o", tmp_path / "m.gguf", *words).json
    assert report["imatrix"] == str(tmp_path / "m.imatrix.gguf")
    found = {tensor.name: tensor.data for tensor in gguf.GGUFReader(report["imatrix"]).tensors}
    built, seen = tiny.model(), []
    built.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, x: seen.append(x[0][0]))
    with torch.no_grad():
        for window in CalibrationOptions(calibrate=text).calibration(afinar.load(base)).windows:
            built(window[None])
    x = torch.cat(seen)
    assert len(found) == 2 * (2 * 7 + 1)
    assert found["blk.1.ffn_down.weight.counts"].item() == len(x)
    np.testing.assert_allclose(found["blk.1.ffn_down.weight.in_sum2"][0], x.square().sum(0), 2e-2)

    (tmp_path / "m.gguf").unlink()
    assert "m.imatrix.gguf" in cli("quantize", base, "-o", tmp_path / "m.gguf", *words).err


def test_a_dry_run_runs_no_model_and_a_rerun_gives_the_same_bytes(
    base, text, tmp_path, monkeypatch
):
    with use_threads(1):
        for name in "ab":
            afinar.save(afinar.quantize(base, "q4_0", calibrate=text), tmp_path / f"{name}.gguf")
    written = (tmp_path / "a.gguf").read_bytes()
    assert written == (tmp_path / "b.gguf").read_bytes()
    monkeypatch.setattr(gptq, "walk", None)
    planned = afinar.quantize(base, "q4_0", calibrate=text)
    assert afinar.save(planned, tmp_path / "c.gguf", dry_run=True).size_bytes == len(written)
    with pytest.raises(InputError, match="the input"):
        afinar.save(planned, text, format="gguf", force=True)


def test_experts_that_keep_their_own_code_are_refused_unless_left_out(text, tmp_path):
    folder = tiny.save(tiny.model("llama4_text", num_local_experts=2, head_dim=8), tmp_path)
    with pytest.raises(InputError, match=r"(?s)cannot reach.*experts\.down_proj.*=keep"):
        afinar.quantize(folder, "int4", calibrate=text)
    kept = afinar.quantize(folder, "int4", calibrate=text, tensor_type=r"\.experts=keep")
    assert np.isfinite(kept["model.layers.1.self_attn.o_proj.weight"].numpy()).all()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--type nf4 --calibrate TEXT", "--calibrate: does not apply to nf4"),
        ("--type f16 --calibrate TEXT", "would change nothing"),
        ("--type q4_0 --calibrate TEXT --imatrix TEXT", "--imatrix: cannot go with calibration"),
        ("--type q4_0 --save-imatrix", "--save-imatrix: needs a file"),
        ("--type int4 --calibrate TEXT --save-imatrix", "--save-imatrix: does not apply to int4"),
        ("--type q4_0 --device cpu", "--device: has no effect"),
        ("--type q4_0 --calibrate TEXT --device cuda:99", "no device cuda:99"),
        ("--type q4_0 --calibrate TEXT --max-length 9999", "beyond the model's context"),
    ],
)
def test_options_that_cannot_apply_are_refused(words, message, base, text, tmp_path, cli):
    words = [text if word == "TEXT" else word for word in words.split()]
    outcome = cli("quantize", base, "-o", tmp_path / "m.gguf", *words)
    assert (outcome.status, list(tmp_path.iterdir())) == (2, [])
    assert message in outcome.err


@pytest.mark.peer
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_importance_matrix_equals_llama_imatrixs(family, text, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)  # so float32, as llama.cpp has
    folder, exact = examples.build(family, tmp_path / "model"), tmp_path / "m.gguf"
    one_window = {"calibrate": text, "calibration_tokens": 256}
    afinar.save(afinar.quantize(folder, "f16", save_imatrix=True, **one_window), exact)
    words = "-f", text, "-c", 256, "--chunks", 1, "-t", 1, "-o", tmp_path / "theirs.gguf"
    peers.run_llama("llama-imatrix", "-m", exact, *words)
    ours, theirs = (examples.arrays(tmp_path / name) for name in ("m.imatrix.gguf", "theirs.gguf"))
    assert ours.keys() - theirs.keys() == {"token_embd.weight.in_sum2", "token_embd.weight.counts"}
    for name, sums in theirs.items():
        np.testing.assert_allclose(ours[name].ravel(), sums.ravel(), rtol=2e-2, err_msg=name)


@pytest.mark.peer
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_in_llama_cpp_it_beats_llama_quantize_with_our_matrix(family, text, tmp_path):
    folder = examples.build(family, tmp_path / "model")
    exact, ours, theirs = (tmp_path / f"{name}.gguf" for name in ("exact", "ours", "theirs"))
    afinar.save(folder, exact)
    report = afinar.save(afinar.quantize(folder, "q4_0", calibrate=text, save_imatrix=True), ours)
    peers.run_llama("llama-quantize", "--imatrix", report.imatrix, exact, theirs, "q4_0", 1)
    original, *logits = (
        examples.llama_logits(path, text=divergence.HELD_OUT[:400])[1]
        for path in (exact, ours, theirs)
    )
    calibrated, by_matrix = (divergence.between(original, each) for each in logits)
    assert calibrated < 0.75 * by_matrix


@pytest.mark.peer
def test_transformers_loads_a_calibrated_folder(base, text, tmp_path):
    peers.library("compressed_tensors")
    quantized = afinar.quantize(base, "int4", group_size=32, asymmetric=True, calibrate=text)
    afinar.save(quantized, tmp_path / "packed")
    built = tiny.model()
    for name, tensor in quantized.items():
        built.get_parameter(name).data = torch.from_numpy(tensor.numpy())
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "packed")
    torch.testing.assert_close(tiny.logits(loaded), tiny.logits(built), atol=1e-4, rtol=0)
