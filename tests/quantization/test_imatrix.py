import struct

import gguf
import numpy as np
import pytest

import afinar
from afinar import InputError
from afinar.nn.loading import load_module
from afinar.quantization import imatrix
from tests.support import mixtures

NAME, WEIGHT = "blk.0.ffn_up.weight", "model.layers.0.mlp.up_proj.weight"


def write_gguf(path, sums, count=4):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("imatrix")
    for name, values in sums.items():
        rows = np.atleast_2d(np.float32(values))
        writer.add_tensor(f"{name}.in_sum2", rows)
        writer.add_tensor(f"{name}.counts", np.full((len(rows), 1), count, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_both_file_formats_give_mean_squares(tmp_path):
    legacy = tmp_path / "i.dat"
    legacy.write_bytes(struct.pack("<ii1sii2fii1s", 1, 1, b"w", 4, 2, 8, 2, 4, 1, b"x"))
    assert imatrix.read(legacy)["w"].tolist() == [2, 0.5]
    assert imatrix.read(write_gguf(tmp_path / "i.gguf", {"w": [8, 2]}))["w"].tolist() == [2, 0.5]
    assert imatrix.read(write_gguf(tmp_path / "0.gguf", {"w": [0, 0]}, 0))["w"].tolist() == [1, 1]


def test_importance_reaches_its_own_tensor_and_column(wide, tmp_path):
    afinar.save(wide, stored := tmp_path / "wide.gguf")
    even = {t.name: np.ones(t.shape[0]) for t in gguf.GGUFReader(stored).tensors}
    path = write_gguf(tmp_path / "i.gguf", even | {NAME: 1 + 1e6 * (np.arange(256) == 77)})
    plain, weighted = afinar.quantize(wide, "q4_0"), afinar.quantize(wide, "q4_0", imatrix=path)
    exact = afinar.load(wide)[WEIGHT].numpy()
    before, after = ((model[WEIGHT].numpy() - exact)[:, 77].std() for model in (plain, weighted))
    assert after < before / 2
    assert weighted["model.layers.0.mlp.down_proj.weight"].stored_as == "q4_1"
    with pytest.raises(InputError, match="the input"):
        afinar.save(weighted, path, force=True)


@pytest.mark.parametrize(
    ("family", "fused", "entry"),
    [
        ("mixtral", False, "ffn_gate_exps"),
        ("mixtral", True, "ffn_gate_up_exps"),  # from a file that joins the two
        ("gpt_oss", False, "ffn_gate_exps"),
    ],
)
def test_each_expert_has_its_own_importance(family, fused, entry, tmp_path):
    base = mixtures.save(family, tmp_path / "base", fused=fused, intermediate_size=64)
    model = afinar.load(base)
    roles = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_down_exps", entry
    roles += () if fused else ("ffn_up_exps",)
    sums = {
        f"blk.{layer}.{role}.weight": np.ones((6 if "exps" in role else 1, 64))
        for layer in range(2)
        for role in roles
    }
    sums[key := f"blk.1.{entry}.weight"] += 1e6 * np.eye(6, 64)  # expert i leans on input i
    weighted = afinar.quantize(model, "q4_0", imatrix=write_gguf(tmp_path / "i.gguf", sums))

    def gates(each):
        stack = load_module(each).model.layers[1].mlp.experts.gate_up_proj
        return (stack.mT[:, ::2] if family == "gpt_oss" else stack[:, :64]).numpy()

    errors = (gates(weighted) - gates(model)).std(1)
    assert errors.argmin(1).tolist() == list(range(6))
    fewer = write_gguf(tmp_path / "j.gguf", sums | {key: sums[key][1:]})
    with pytest.raises(InputError, match="320 columns there, and 64 for each of 6 experts here"):
        afinar.quantize(model, "q4_0", imatrix=fewer)


@pytest.mark.parametrize(
    ("kind", "sums", "message"),
    [
        ("q4_0", {NAME: np.ones(128)}, "128 columns there, and 256 here"),
        ("q4_0", {"other.weight": np.ones(256)}, "no entry for any tensor"),
        ("q4_0", {NAME: np.ones(256)}, "(?s)no entry for.*blk.0.attn_k.weight"),
        ("q4_0", {NAME: np.full(256, np.nan)}, "NaN"),
        ("q8_0", {NAME: np.ones(256)}, "would change nothing"),
        ("int4", {NAME: np.ones(256)}, "does not apply to int4"),
    ],
)
def test_an_unusable_matrix_is_refused(wide, tmp_path, kind, sums, message):
    with pytest.raises(InputError, match=message):
        afinar.quantize(wide, kind, imatrix=write_gguf(tmp_path / "i.gguf", sums))


def test_another_kind_of_file_is_refused(base, tmp_path):
    afinar.save(base, tmp_path / "m.gguf")
    for path in (tmp_path / "m.gguf", base / "config.json"):
        with pytest.raises(InputError, match="not an importance matrix"):
            afinar.quantize(base, "q4_0", imatrix=path)
