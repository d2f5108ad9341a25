import json
import math
import shutil
from dataclasses import replace

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch

import afinar
from afinar.checkpoint import Tensor
from tests.support import tiny


def figures(found):
    return (
        found.mean_absolute_diff,
        found.max_absolute_diff,
        found.relative_diff_percent,
        found.cosine_similarity,
    )


def by_numpy(a, b):
    a, b = (np.asarray(values, np.float64).ravel() for values in (a, b))
    gap = np.abs(a - b)
    cosine = a @ b / np.linalg.norm(a) / np.linalg.norm(b)
    return gap.mean(), gap.max(), 100 * gap.mean() / np.abs(a).mean(), cosine


def test_the_json_document_of_a_case_worked_by_hand(cli, tmp_path):
    first = {"w": np.float32([3, 4]), "s": np.ones((2, 3), "f4"), "a": np.ones(1, "i8")}
    second = {"w": np.float16([4, 3]), "s": np.ones((3, 2), "f2"), "b": np.ones(5, "u1")}
    np.savez(tmp_path / "a.npz", **first)
    torch.save({name: torch.tensor(array) for name, array in second.items()}, tmp_path / "b.pt")
    expected = {
        "common_parameters": ["s", "w"],
        "only_in_first": ["a"],
        "only_in_second": ["b"],
        "shape_differences": [
            {"parameter_name": "s", "shape_first": [2, 3], "shape_second": [3, 2]}
        ],
        "value_differences": [
            {
                "parameter_name": "w",
                "mean_absolute_diff": 1,
                "max_absolute_diff": 1,
                "relative_diff_percent": pytest.approx(100 / 3.5),
                "cosine_similarity": 24 / 25,
                "non_finite_mismatches": 0,
                "changed": True,
            }
        ],
        "tensor_counts": [3, 3],
        "param_counts": [9, 13],
        "memory_footprints": [40, 21],
    }
    document = cli("diff", tmp_path / "a.npz", tmp_path / "b.pt", "--json").json
    assert {key: document[key] for key in expected} == expected


@pytest.mark.parametrize(
    "dtypes",
    [
        (ml_dtypes.bfloat16, ml_dtypes.bfloat16),
        (ml_dtypes.bfloat16, np.float16),
        (np.float32, np.float64),
        (np.int64, ml_dtypes.float8_e4m3fn),
    ],
)
def test_sums_are_float64_and_the_same_on_any_number_of_threads(dtypes):
    random = np.random.default_rng(0)
    a, b = ((100 + 5 * random.normal(size=(1001, 999))).astype(dtype) for dtype in dtypes)
    found = []
    for threads in (1, 3):
        with afinar.use_threads(threads):
            found += afinar.diff({"w": a}, {"w": b}).value_differences
    assert found[0] == found[1]
    assert figures(found[0]) == pytest.approx(by_numpy(a, b), rel=1e-12)


def test_zero_norms_and_empty_tensors():
    zeros, ones, empty = np.zeros(3), np.ones(3), np.zeros((0, 2))
    first, second = dict(a=zeros, b=zeros, c=ones, d=empty), dict(a=zeros, b=ones, c=zeros, d=empty)  # noqa: C408
    assert [(*figures(d), d.changed) for d in afinar.diff(first, second).value_differences] == [
        (0, 0, 0, 0, False),
        (1, 1, math.inf, 0, True),
        (1, 1, 100, 0, True),
        (0, 0, 0, 0, False),
    ]


def test_a_nan_is_a_change_and_a_shared_infinity_is_not(cli, tmp_path):
    mask = np.float32([-np.inf, np.nan, 2])
    np.savez(tmp_path / "a.npz", mask=mask, w=np.float32([1, 2, 3]))
    np.savez(tmp_path / "b.npz", mask=mask, w=np.float32([1, np.nan, 3]))
    same, broken = afinar.diff(tmp_path / "a.npz", tmp_path / "b.npz").value_differences
    assert (*figures(same), same.changed) == (0, 0, 0, 1, False)
    assert (broken.max_absolute_diff, broken.non_finite_mismatches, broken.changed) == (0, 1, True)
    outcome = cli("diff", tmp_path / "a.npz", tmp_path / "b.npz", "--check")
    assert outcome.status == 3
    assert "NaN or infinite in one model and not the other:\n  w: 1" in outcome.out


def test_the_threshold_is_relative_and_decides_the_check(cli, tmp_path):
    paths = [tmp_path / f"{name}.npz" for name in "abc"]
    np.savez(paths[0], w=np.full(4, 1000.0))
    np.savez(paths[1], w=np.full(4, 1000.005))
    np.savez(paths[2], w=np.full(4, 1000.0), extra=np.ones(1))
    assert cli("diff", *paths[:2], "--check").status == 0
    assert cli("diff", *paths[:2], "--check", "--threshold", "4e-6").status == 3
    assert cli("diff", *paths[:2], "--threshold", "4e-6").status == 0
    assert cli("diff", paths[0], paths[2], "--check", "--no-values").status == 3


def test_no_values_and_max_tensors_read_no_more_than_they_say():
    def refuse(rows):
        raise AssertionError("read")

    model = {"a": np.ones(2), "b": replace(Tensor.of(np.ones(2), "b"), read=refuse)}
    report = afinar.diff(model, model, values=False)
    assert (report.value_differences, report.not_compared) == ([], 2)
    report = afinar.diff(model, model, max_tensors=1)
    assert [found.parameter_name for found in report.value_differences] == ["a"]
    assert report.warnings == ["Values were compared for only the first 1 of 2 tensors."]
    with pytest.raises(afinar.InputError, match="max_tensors: applies only when values"):
        afinar.diff(model, model, values=False, max_tensors=1)
    with pytest.raises(afinar.InputError, match="threshold: applies only when values"):
        afinar.diff(model, model, values=False, threshold=1)


def test_quantized_tensors_are_decoded_and_counted_as_stored(base, tmp_path):
    afinar.save(afinar.quantize(base, "q4_0"), tmp_path / "a.gguf")
    report = afinar.diff(base, tmp_path / "a.gguf")
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    assert report.memory_footprints[1] == sum(tensor.n_bytes for tensor in stored.values())
    name, tensor = "model.layers.1.mlp.up_proj.weight", stored["blk.1.ffn_up.weight"]
    [found] = [found for found in report.value_differences if found.parameter_name == name]
    decoded = gguf.dequantize(tensor.data, tensor.tensor_type)
    assert figures(found) == pytest.approx(by_numpy(tiny.weights(base)[name], decoded))


def test_a_wrappers_prefix_and_a_tied_head_are_matched(base):
    wrapped = {f"module.{name}": value.clone() for name, value in tiny.model().state_dict().items()}
    for pair in ((base, wrapped), (wrapped, base)):
        report = afinar.diff(*pair)
        assert not report.differs
        assert len(report.value_differences) == len(wrapped)
        assert "differ by a prefix" in report.warnings[0]


def test_task_vectors_worked_by_hand():
    base = {"w": np.float32([1, 1, 1, 1, 1]), "steps": np.int64([0])}
    first = {
        "w": base["w"] + np.float32([1, 2, -2, 0, 4]),
        "steps": np.int64([5]),
        "new": np.ones(1),
    }
    second = {
        "w": base["w"] + np.float32([2, -1, -2, 4, 0]),
        "steps": np.int64([7]),
        "new": np.ones(1),
    }
    report = afinar.diff(first, second, base=base)
    overall = report.task_vectors.overall
    assert overall.cosine_similarity == pytest.approx(4 / 25)
    assert (overall.overlap, overall.sign_conflict_percent) == (3, pytest.approx(100 / 3))
    assert "omit 1 tensor that" in report.warnings[0]
    with pytest.raises(afinar.InputError, match="is not a base of both"):
        afinar.diff(first, second, base={"other": np.ones(1)})


def test_config_vocabulary_and_template_differences(base, tmp_path, cli):
    other = shutil.copytree(base, tmp_path / "other")
    tokenizer = tiny.tokenizer(chat_template=tiny.CHAT_TEMPLATE.replace("assistant", "model"))
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(other)
    config, definition = (
        json.loads((other / f).read_text()) for f in ("config.json", "tokenizer.json")
    )
    config["rope_parameters"]["rope_theta"], config["transformers_version"] = 5e5, "4.0"
    ids = definition["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (other / "config.json").write_text(json.dumps(config))
    (other / "tokenizer.json").write_text(json.dumps(definition))

    printed = cli("diff", base, other).out
    assert "config.json:\n  rope_parameters.rope_theta: 10000.0 -> 500000.0\n\n" in printed
    assert "320 and 321 tokens\n  1 only in the second: '<tool>'" in printed
    assert "2 under different ids: 'a', 'b'" in printed
    assert "+{% endfor %}{% if add_generation_prompt %}<|im_start|>model" in printed
    bare = afinar.diff(base, base / "model.safetensors")
    assert bare.config_differences == bare.chat_template_difference == []
    assert bare.vocabulary_difference is None


def test_a_config_from_transformers_4_lines_up_with_one_from_5(base, tmp_path):
    config = json.loads((base / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 5e5, "rope_scaling": None, "torch_dtype": config.pop("dtype")}
    (shutil.copytree(base, tmp_path / "old") / "config.json").write_text(json.dumps(config))
    (found,) = afinar.diff(base, tmp_path / "old", values=False).config_differences
    assert (found.key, found.first, found.second) == ("rope_parameters.rope_theta", 1e4, 5e5)


def test_the_terminal_ranks_tensors_and_maps_them_by_layer(cli, tmp_path):
    scales = {"mlp": [1, 1.01, 1.05, 1.09], "attn": [1.03, 1, 1]}
    second = {f"h.{n}.{m}": np.full(2, s) for m in scales for n, s in enumerate(scales[m])}
    np.savez(tmp_path / "a.npz", **dict.fromkeys(second, np.ones(2)))
    np.savez(tmp_path / "b.npz", **second, **{"evil\x1b[2J[red]": np.ones(1)})
    printed = cli("diff", tmp_path / "a.npz", tmp_path / "b.npz").out
    assert "4 of 7 compared tensors changed" in printed
    assert printed.index("h.3.mlp") < printed.index("h.2.mlp") < printed.index("h.0.attn")
    assert printed.endswith("9 is 9%, a dot is none):\n  h.*   0\n  attn  3.. \n  mlp   .159\n")
    assert "evil\\x1b[2J[red]" in printed
