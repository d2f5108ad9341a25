import struct

import gguf
import numpy as np
import pytest

import afinar
from afinar import InputError
from afinar.quantization import imatrix

NAME, WEIGHT = "blk.0.ffn_up.weight", "model.layers.0.mlp.up_proj.weight"


def write_gguf(path, sums, count=4):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("imatrix")
    for name, values in sums.items():
        writer.add_tensor(f"{name}.in_sum2", np.float32([values]))
        writer.add_tensor(f"{name}.counts", np.float32([[count]]))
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
