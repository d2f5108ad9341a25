"""Random models through each format, and random tensors through each codec. Rows of the tables
get these tests by being there."""

import h5py
import numpy as np
import onnx
import pytest

import afinar
from afinar.checkpoint import Tensor
from afinar.checkpoint.dtypes import BFLOAT16, FLOAT32
from afinar.codecs import ggml, nf4, schemes
from afinar.codecs.integer_grid import Grid
from afinar.formats import safetensors, table
from tests.fuzzing import samples
from tests.support.arrays import assert_holds

WRITABLE = [table.FOLDER, *(name for name, row in table.FORMATS.items() if row.plan)]
DTYPES = ["f2", "f4", "f8", "i2", "i4", "i8", "u2", "?"]
CODECS = [
    *ggml.BLOCK_TYPES.values(),
    *(nf4.Nf4(size, double) for size in nf4.BLOCK_SIZES[:3] for double in (True, False)),
    *(
        Grid(bits, *sharing, symmetric=bits % 2 == 0)
        for bits in range(2, 9)
        for sharing in (("tensor", None), ("channel", None), ("group", 7 * bits))
    ),
]


def any_bits(random, shape, dtype):
    """Every value of the type, NaNs and subnormals among them."""
    dtype = np.dtype(dtype)
    bits = random.integers(
        2 if dtype.kind == "b" else 256, size=(*shape, dtype.itemsize), dtype="u1"
    )
    return bits.view(dtype).reshape(shape)


def any_arrays(random):
    return {
        f"{''.join(random.choice(list('ab.é_ 9'), 4))}{index}": any_bits(
            random, random.integers(5, size=random.integers(5)), random.choice(DTYPES)
        )
        for index in range(random.integers(1, 8))
    }


def any_model(format, random, folder):
    """A model that the format can hold, with its arrays."""
    if format == "gguf":
        model = samples.language_model(random.choice(["llama", "qwen2"]).item())
        arrays = {n: random.standard_normal(t.shape, np.float32) for n, t in model.items()}
        return afinar.Checkpoint(afinar.load(arrays).tensors, model.files), arrays
    arrays = any_arrays(random)
    if not (format in table.FORMATS and table.FORMATS[format].framework):
        return arrays, arrays
    # These are written as copies, so the source has the same layout and other values.
    blank = {name: np.zeros_like(array) for name, array in arrays.items()}
    source = afinar.load(CONTAINERS[format](blank, folder / "source"))
    return afinar.Checkpoint(afinar.load(arrays).tensors, container=source.container), arrays


def onnx_file(arrays, path):
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = onnx.helper.make_graph([], "graph", [], [], tensors)
    path.write_bytes(onnx.helper.make_model(graph).SerializeToString())
    return path


def h5_file(arrays, path):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def keras_file(arrays, path):
    return samples.zipped(path, {"model.weights.h5": h5_file(arrays, path).read_bytes()})


CONTAINERS = {"onnx": onnx_file, "h5": h5_file, "keras": keras_file}


@pytest.mark.parametrize("format", WRITABLE)
def test_a_format_gives_back_every_bit(format, tmp_path):
    for seed in range(8):
        model, arrays = any_model(format, np.random.default_rng(seed), tmp_path)
        afinar.save(model, tmp_path / str(seed), format=format, sync=False)
        assert_holds(afinar.load(tmp_path / str(seed)), arrays)


@pytest.mark.parametrize("codec", CODECS, ids=lambda codec: codec.name)
def test_a_codec_reloads_as_it_was_encoded_and_near_its_input(codec, tmp_path):
    random, originals, encoded = np.random.default_rng(0), {}, {}
    for name in "abcd":
        width = getattr(codec, "length", 1) * random.integers(1, 40)
        shape = (*random.integers(1, 4, size=random.integers(3)), int(width))
        values = random.uniform(-1, 1, shape) * 10 ** random.uniform(-2, 2)
        originals[name] = values.astype(random.choice([FLOAT32, BFLOAT16]))
        encoded[name] = schemes.encode(Tensor.of(originals[name], name), codec)
    samples.write(tmp_path, {"a": safetensors.plan_tensors(encoded, {})})

    reloaded = afinar.load(tmp_path / "a")

    assert_holds(reloaded, {name: tensor.numpy() for name, tensor in encoded.items()})
    for name, tensor in reloaded.items():
        values = originals[name].astype(float)
        # Evenly spaced levels are this far apart at most, and bfloat16 rounds once more.
        step = 2 * np.abs(values).max() / (2 ** _code_bits(codec) - 2)
        misses = tensor.numpy() - values
        assert tensor.stored_as == codec.name
        if getattr(codec, "table", None):  # its levels are uneven, and it may clip
            assert misses.std() < 3 * 2 ** (-8 * codec.nbytes / codec.length) * values.std()
        else:
            assert np.abs(misses).max() <= 1.1 * step + np.abs(values).max() / 128


def _code_bits(codec):
    return codec.top.bit_length() if hasattr(codec, "top") else getattr(codec, "bits", 4)
