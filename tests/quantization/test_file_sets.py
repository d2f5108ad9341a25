"""Several types in one run, and files in parts."""

import json
import random
from collections import Counter
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
import transformers

import afinar
from afinar import InputError
from tests.support import divergence, peers, tiny

TYPES = ("q4_0", "f16", "q5_k_m")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_each_file_is_what_its_type_alone_gives(base, tmp_path, cli):
    done = cli("quantize", base, "-o", tmp_path / "set", "--type", ",".join(TYPES), "--json")
    report = json.loads(done.out)
    assert names(tmp_path / "set") == [f"{base.name}-{k}.gguf" for k in ("F16", "Q4_0", "Q5_K_M")]
    for kind, file in zip(TYPES, report["files"], strict=True):
        alone = afinar.save(afinar.quantize(base, kind), tmp_path / f"{kind}.gguf")
        written = tmp_path / "set" / f"{base.name}-{kind.upper()}.gguf"
        assert written.read_bytes() == (tmp_path / f"{kind}.gguf").read_bytes()
        assert (file["type"], file["output"], file["kl_divergence"]) == (kind, str(written), None)
        assert file["mean_quantization_error"] == pytest.approx(alone.mean_quantization_error)
    assert report["size_bytes"] == sum(path.stat().st_size for path in (tmp_path / "set").iterdir())


def test_the_source_is_read_once(base, tmp_path):
    model, rows_read = afinar.load(base), Counter()

    def counting(name):
        def read(rows):
            rows_read[name] += rows.stop - rows.start
            return model[name].read(rows)

        return replace(model[name], read=read)

    source = replace(model, tensors={name: counting(name) for name in model})
    afinar.save(afinar.quantize(source, TYPES), tmp_path / "m.gguf")
    assert names(tmp_path) == ["m-F16.gguf", "m-Q4_0.gguf", "m-Q5_K_M.gguf"]
    assert rows_read == {name: tensor.height for name, tensor in model.items()}


def test_none_is_written_if_one_is_in_the_way(base, tmp_path):
    (tmp_path / "m-F16.gguf").write_text("mine")
    with pytest.raises(InputError, match=r"m-F16\.gguf already exists"):
        afinar.save(afinar.quantize(base, TYPES), tmp_path / "m.gguf")
    assert names(tmp_path) == ["m-F16.gguf"]


def test_what_cannot_be_a_set_is_refused(base, tmp_path):
    several = afinar.quantize(base, TYPES)
    for message, attempt in {
        "only if all are presets": lambda: afinar.quantize(base, "q4_0,int4"),
        "can only be saved": lambda: afinar.prune(several, sparsity=0.5),
        "should be a folder": lambda: afinar.save(several, tmp_path / "m.safetensors"),
        "names one file": lambda: afinar.save(several, tmp_path / "m.gguf", modelfile=True),
    }.items():
        with pytest.raises(InputError, match=message):
            attempt()


@pytest.mark.slow
def test_the_table_has_the_divergence_on_rows_that_calibration_did_not_see(base, tmp_path):
    words = random.Random(0).choices(tiny.TEXT.split(), k=80)
    seen, unseen = " ".join(words[:40]), " ".join(words[40:])
    sample = {"calibrate": [{"text": seen}, {"text": unseen}]}
    report = afinar.save(afinar.quantize(base, "q4_0,f16", **sample), tmp_path / "m.gguf")

    alone = afinar.quantize(base, "q4_0", calibrate=[{"text": seen}])
    for name, tensor in afinar.load(tmp_path / "m-Q4_0.gguf").items():
        np.testing.assert_array_equal(tensor.numpy(), alone[name].numpy())
    tokens = transformers.AutoTokenizer.from_pretrained(base)(unseen, return_tensors="pt").input_ids
    assert report.held_out_tokens == tokens.numel()  # the end token follows the last
    with torch.no_grad():
        logits = [afinar.to_transformers(model)(tokens).logits for model in (base, alone)]
    assert report.files[0].kl_divergence == pytest.approx(divergence.between(*logits), rel=1e-3)
    assert report.files[1].kl_divergence < 1e-4
    assert f"{report.files[0].kl_divergence:.4f}" in str(report)


def test_parts_hold_the_whole_files_tensors_within_the_limit(base, tmp_path):
    model, folder = afinar.quantize(base, "q8_0"), tmp_path / "parts"
    whole = afinar.save(model, tmp_path / "whole.gguf", max_shard_size="1GB")
    report = afinar.save(model, folder / "m.gguf", max_shard_size=40_000)

    count = len(report.parts)
    assert (whole.parts, report.output) == ([], report.parts[0])
    assert names(folder) == [f"m-{n + 1:05}-of-{count:05}.gguf" for n in range(count)]
    assert 2 < count <= 2 * whole.size_bytes / 40_000 + 1
    assert max(path.stat().st_size for path in folder.iterdir()) <= 40_000
    readers = [gguf.GGUFReader(part) for part in report.parts]
    expected = {t.name: t.data.tobytes() for t in gguf.GGUFReader(whole.output).tensors}
    assert {t.name: t.data.tobytes() for reader in readers for t in reader.tensors} == expected
    for number, reader in enumerate(readers):
        keys = (reader.get_field(f"split.{key}") for key in ("no", "count", "tensors.count"))
        assert [key.contents() for key in keys] == [number, count, len(expected)]
        assert ("general.architecture" in reader.fields) == (number == 0)
    assert afinar.load(report).nbytes == afinar.load(whole).nbytes


def test_a_recipe_skips_parts_and_sets_that_are_written_and_uses_the_first_part(base, tmp_path):
    (tmp_path / "recipe.yaml").write_text(f"""
        version: 1
        steps:
          split:
            quantize: {{model: {base}, type: q8_0, output: a.gguf, max_shard_size: 40kB}}
          several:
            quantize: {{model: split, type: [q4_0, q5_0], output: b.gguf}}
          look:
            inspect: {{model: split}}
    """)
    first, second = (afinar.run(tmp_path / "recipe.yaml") for _ in range(2))
    assert [step.status for step in second.steps[:2]] == ["unchanged"] * 2
    assert second.steps[1].report == first.steps[1].report
    assert (tmp_path / "b-Q5_0.gguf").exists()


@pytest.mark.peer
@pytest.mark.parametrize("limit", [40_000, 1])
def test_llama_cpp_runs_the_parts_as_it_does_the_whole(base, tmp_path, limit):
    (tmp_path / "text").write_text(divergence.HELD_OUT)

    def perplexities(name, **options):
        file = afinar.save(afinar.quantize(base, "q8_0"), tmp_path / name, **options).output
        words = "-m", file, "-f", tmp_path / "text", "-c", 64, "--chunks", 2
        done = peers.run_llama("llama-perplexity", *words)
        return (done.stdout + done.stderr).partition("Final estimate")[2].splitlines()[0]

    assert perplexities("parts.gguf", max_shard_size=limit) == perplexities("whole.gguf")
