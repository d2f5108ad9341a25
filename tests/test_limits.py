"""Small files that stand for vast ones, opened by a process with little memory and time."""

import gzip
import json
import pickle
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import afinar
from afinar import limits
from tests.fuzzing import samples

pytest.importorskip("resource")

CAPPED = """
import json, resource, sys
from pathlib import Path
import afinar
from afinar.data.rows import read_rows
from afinar.yaml_file import read_yaml

resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
if sys.platform == "linux":  # macOS does not enforce it
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + 2**27, used + 2**27))
for path in map(Path, sys.argv[1:]):
    read = {".yaml": read_yaml, ".gz": read_rows, ".xlsx": read_rows}.get(path.suffix, afinar.load)
    try:
        read(path)
        print(json.dumps("no error"))
    except afinar.InputError as error:
        print(json.dumps(str(error)))
"""
HUGE = 2**28 + 2**20


def hollow(start, size=HUGE):
    """A file that is mostly a hole, so that its length bears out what its header claims."""

    def write(path):
        with path.open("wb") as file:
            file.write(start)
            file.truncate(size)

    return write


def in_folder(name, write):
    def fill(path):
        afinar.save({"v": np.ones(1), "w": np.ones(1)}, path, max_shard_size=8, sync=False)
        write(path / name)

    return fill


def holding(content):
    return lambda path: path.write_bytes(content)


def safetensors(header):
    return holding(struct.pack("<Q", len(header)) + header.encode())


def empty_tensor(shape):
    return safetensors(json.dumps({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}))


def pytorch(pickled):
    entries = {"a/data.pkl": b"\x80\x02" + pickled + pickle.STOP, "a/data/0": bytes(4)}
    return lambda path: samples.zipped(path, entries)


def claiming(entry, size):
    """An archive whose list of contents gives this size for an entry of one byte."""

    def write(path):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(entry, b"0")
            archive.getinfo(entry).file_size = size

    return write


def nested_graphs(path):
    graph = b""
    for _ in range(200):  # an attribute's graph, a node's attribute, and a graph's node
        for tag in (b"\x32", b"\x2a", b"\x0a"):
            graph = tag + bytes([len(graph) & 0x7F | 0x80, len(graph) >> 7]) + graph
    path.write_bytes(b"\x08\x08\x3a" + bytes([len(graph) & 0x7F | 0x80, len(graph) >> 7]) + graph)


def unwritten_dataset(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("w", (2**20, 2**20), "f4", chunks=(8, 8))


def aliases(level):
    lines = [f"k{n}: &k{n} {level.replace('*', f'*k{n - 1}')}\n" for n in range(1, 45)]
    return holding(("k0: &k0 {a: 1}\n" + "".join(lines)).encode())


GGUF = b"GGUF\3\0\0\0"
ONE_KEY = GGUF + struct.pack("<QQQc", 0, 1, 1, b"k")
LEGACY = pickle.dumps(0x1950A86A20F9469CFC6C, 2)
DOUBLING = pickle.DUP + pickle.TUPLE2
EXPANDED = (
    b"ctorch._utils\n_rebuild_tensor_v2\n((Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nK\1tQ"
    b"K\0(L1099511627776L\nt(K\0ttR"
)
FILES = {
    "header.safetensors": (hollow(struct.pack("<Qc", 2**28, b"{")), "bytes for a header"),
    "deep.safetensors": (safetensors('{"a":' + "[" * 99_999), "levels of nesting"),
    "axes.safetensors": (empty_tensor([2**62] * 99_999), "32 axes"),
    "empty.safetensors": (empty_tensor([2**62, 0]), "bytes unpacked"),
    "large config": (in_folder("config.json", hollow(b"{")), "or a side file"),
    "large index": (in_folder("model.safetensors.index.json", hollow(b"{")), "or a side file"),
    "deep config": (
        in_folder("config.json", holding(b'{"a":' * 101 + b"1" + b"}" * 101)),
        "levels of nesting",
    ),
    "count.gguf": (hollow(GGUF + struct.pack("<QQ", 10**7, 0)), "1,000,000 tensors"),
    "keys.gguf": (hollow(GGUF + struct.pack("<QQ", 0, 10**7)), "values in a header"),
    "string.gguf": (hollow(ONE_KEY + struct.pack("<IQ", 8, 2**28)), "bytes for a header"),
    "strings.gguf": (hollow(ONE_KEY + struct.pack("<IIQ", 9, 8, 10**7)), "values in a header"),
    "count.torsh": (hollow(b"TORSH_V1\xff\xff\xff\xff"), "1,000,000 tensors"),
    "bomb.npz": (claiming("w.npy", 2**31), "bytes unpacked"),
    "bomb.keras": (claiming("model.weights.h5", 2**31), "bytes unpacked"),
    "bomb.xlsx": (claiming("xl/workbook.xml", 2**31), "bytes unpacked"),
    "bomb.gz": (holding(gzip.compress(bytes(2**20)) * 300), "bytes unpacked"),
    "large pickle.pt": (claiming("a/data.pkl", 2**28), "bytes for a header"),
    "string.pt": (holding(LEGACY + b"\x8e" + struct.pack("<Q", 2**33)), "bytes for a header"),
    "memo.pt": (pytorch(b"Nr\xff\xff\xff\x7f"), "holds no model's tensors"),
    "deep key.pt": (pytorch(b"})" + pickle.TUPLE1 * 100_000 + b"Ns"), "holds no model's tensors"),
    "vast key.pt": (pytorch(b"})" + DOUBLING * 60 + b"Ns"), "holds no model's tensors"),
    "deep.pt": (pytorch(b")" + pickle.TUPLE1 * 101), "levels of nesting"),
    "shared.pt": (pytorch(b")" + DOUBLING * 60), "values in a header"),
    "expanded.pt": (pytorch(EXPANDED), "bytes unpacked"),
    "deep.onnx": (nested_graphs, "levels of nesting"),
    "unwritten.h5": (unwritten_dataset, "bytes unpacked"),
    "large.yaml": (hollow(b"a: "), "bytes of YAML"),
    "aliases.yaml": (aliases("[*, *]"), "aliases written out"),
    "merges.yaml": (aliases("{<<: [*, *]}"), "aliases written out"),
    "itself.yaml": (holding(b"a: &a [*a]"), "levels of nesting"),
    "brackets.yaml": (holding(b"[" * 99_999), "levels of nesting"),
    "dashes.yaml": (holding(b"- " * 9_999), "levels of nesting"),
}


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    for name, (write, _) in FILES.items():
        write(folder / name)
    command = [sys.executable, "-c", CAPPED, *(folder / name for name in FILES)]
    done = subprocess.run(command, capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert (done.returncode, done.stderr) == (0, ""), list(FILES)[len(lines) :][:1]
    return dict(zip(FILES, map(json.loads, lines), strict=True))


@pytest.mark.parametrize("name", FILES)
def test_it_is_refused_in_little_memory_and_time(errors, name):
    assert FILES[name][1] in errors[name]


def test_a_long_pickle_is_not_followed_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "VALUES", limits.Limit(100, "values"))
    pytorch(pickle.NONE * 200)(tmp_path / "a.pt")
    with pytest.raises(afinar.InputError, match=r"a\.pt: its pickle is past .* 100 values"):
        afinar.load(tmp_path / "a.pt")


def test_an_archive_that_would_unpack_without_bound_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("w.npy", b"")
    with pytest.raises(afinar.InputError, match="not by deflate"):
        afinar.load(tmp_path / "a.npz")


def test_a_long_history_loses_its_oldest_records_and_not_its_model(tmp_path):
    record = {"path": "first"}
    for _ in range(200):
        record = {"operation": "merge", "inputs": [{"made": record}]}
    in_folder("afinar.json", holding(json.dumps(record).encode()))(tmp_path / "a")
    assert json.dumps(afinar.load(tmp_path / "a").provenance).count("merge") == 34


def test_merging_merges_does_not_double_the_history_for_ever(tmp_path):
    afinar.save({"w": np.ones(2)}, tmp_path / "0")
    counts = []
    for step in range(10):
        merged = afinar.merge([tmp_path / str(step)] * 2, method="linear")
        afinar.save(merged, tmp_path / str(step + 1), sync=False)
        counts.append((tmp_path / str(step + 1) / "afinar.json").read_text().count('"merge"'))
    assert counts == [1, 3, 7, 15, 31, 63, 127, 127, 127, 127]


def test_the_docs_state_each_limit():
    page = (Path(__file__).parents[1] / "docs" / "limits.md").read_text("utf-8")
    for limit in vars(limits).values():
        if isinstance(limit, limits.Limit):
            in_bytes = limit.unit.startswith("bytes")
            assert (f"| {limit.most >> 20} MiB" if in_bytes else f"| {limit.most:,} ") in page
