"""Every kernel on awkward sizes. test_bounds.py runs this with bounds checks on.

Kernels are reached through their callers, since it is a caller that sizes their arrays. To cover a
new kernel, call it from one of these functions, or from a new one that is marked `@case`.
"""

import importlib
import itertools
import json
import re
from pathlib import Path

import numpy as np
import torch

import afinar
from afinar import autograd
from afinar.adapters.low_rank import Update, updated
from afinar.analysis import sums
from afinar.autograd import pointwise
from afinar.calibration.feedback import Feedback
from afinar.checkpoint import Checkpoint, Tensor, jit
from afinar.checkpoint.dtypes import BFLOAT16, FLOAT16, FLOAT32, narrow, widen
from afinar.codecs import ggml, nf4, schemes
from afinar.codecs.error import Tally
from afinar.codecs.integer_grid import Grid
from afinar.codecs.levels import levels_for
from afinar.kernels import backends
from afinar.kernels.cpu import integers, nf4_panels, outer_products
from afinar.kernels.cpu.emitting import targets
from afinar.kernels.cpu.tiles import COLUMNS
from afinar.merging import gradients
from afinar.merging.methods import METHODS
from afinar.merging.operands import Operands
from afinar.pruning import magnitude
from afinar.pruning.stats import with_stats
from afinar.pruning.targets import Pattern
from afinar.quantization.dithering import dithered
from afinar.quantization.planning import Choice
from tests.kernels import test_compact

SOURCE = Path(afinar.__file__).parent
CASES = []


def case(function):
    CASES.append(function)
    return function


def around(*widths):
    """One, some primes, and each width of a vector or a tile with its two neighbours."""
    return sorted({1, 2, 3, 7, 13, *(width + step for width in widths for step in (-1, 0, 1))})


SIZES = around(8, 16, 32, 64)
SHAPES = [*itertools.product((1, 3), SIZES), (67, 1), (1, 1023), (1, 1024), (5, 205), (129, 127)]
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def tensor(*shape, dtype=FLOAT32):
    return Tensor.of(floats(*shape).astype(dtype), "w")


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def both_ways(result):
    result.backward(torch.randn_like(result))


@case
def casts():
    for size, dtype in itertools.product([0, *SIZES], (BFLOAT16, FLOAT16, FLOAT32)):
        widen(narrow(floats(size), dtype)[0])


def encode_and_decode(weight, codec, importance=None):
    encoded = schemes.encode(weight, codec, importance=importance, observe=Tally().observe)
    parts = {name: Tensor.of(part.numpy(), name) for name, part in encoded.encoding.parts.items()}
    decoded = schemes.decode(parts, weight.shape, weight.dtype, codec, "w")
    for each, rows in itertools.product((encoded, decoded), (0, weight.height // 2)):
        each.read(slice(rows, weight.height))  # which may begin inside a block, or inside a byte


@case
def ggml_blocks():
    kinds = dict.fromkeys([*ggml.BLOCK_TYPES.values(), *ggml.SEARCHING.values()])
    for kind in kinds:
        batch = 64 if kind.length == 32 else 8  # blocks that fill the search's lanes
        for height, blocks in ((1, 1), (3, 3), (batch - 1, 1), (batch, 1), (batch + 1, 1)):
            values = floats(height, blocks * kind.length)
            values[1::3, ::2] *= blocks == 1  # pruned rows are encoded apart
            for importance in (None, np.abs(floats(values.shape[1]))):
                encode_and_decode(Tensor.of(values, "w"), kind, importance)
    for kind, height in itertools.product(ggml.READABLE.values(), (1, 3)):
        kind.decode(np.full(height * kind.nbytes, 0x3B, np.uint8))


@case
def integer_grids_and_nf4():
    codecs = [
        *(Grid(bits, "group", 7, symmetric=bits % 2 == 0) for bits in range(2, 9)),
        Grid(4, "group", 32, range_method="mse"),
        Grid(3, "channel", range_method="percentile"),
        Grid(8, "tensor"),
        nf4.Nf4(32, double=True),
        nf4.Nf4(64, double=False),
    ]
    for codec, shape in itertools.product(codecs, SHAPES):
        encode_and_decode(tensor(*shape), codec)


@case
def merges_and_their_gradients():
    unusual = {"t": 0.3, "select_topk": 0.5, "density": 0.5}
    for method, shape in itertools.product(METHODS.values(), SHAPES):
        base, *models = (tensor(*shape, dtype=BFLOAT16) for _ in range(1 + min(method.most, 2)))
        own, shared = (
            {key: unusual.get(key, default) for key, default in given.items()}
            for given in (method.own, method.shared)
        )
        base = None if method.base == "unused" else base
        operands = Operands(models, base, [own] * len(models), shared, "stream")
        operands.result(method.merge(operands), "w").numpy()
        if method.terms:
            gradients.gradient(method.terms(operands), operands.weights, shared, tensor(*shape))


@case
def comparisons():
    for shape in SHAPES:
        a, b, base = (tensor(*shape) for _ in range(3))
        sums.spread(a), sums.gap(a, b), sums.agreement(a, b, base)


@case
def pruning():
    amounts = {0.5: 1, 1.0: 1, Pattern(2, 4): 4, Pattern(1, 3): 3}
    for (amount, group), (height, groups) in itertools.product(amounts.items(), SHAPES):
        model = Checkpoint({"w": tensor(height, groups * group)})
        sparse = magnitude.each(model, ["w"], amount)
        with_stats(sparse, ["w"], 0, [], None, None, None)["w"].numpy()


@case
def folding():
    for (height, width), rank in itertools.product(SHAPES, around(4)):
        update = Update(tensor(rank, width), tensor(height, rank), 0.5, transposed=False)
        updated(tensor(height, width), update).numpy()


@case
def fp8_rounding():
    for shape in ((1, 1), (3, 17)):
        schemes.encode(Tensor.of(floats(*shape), "w"), schemes.named("fp8-channel")).numpy()


@case
def dithering():
    for shape in ((1, 32), (3, 96)):
        kind = ggml.BLOCK_TYPES["q4_0"]
        dithered(schemes.encode(Tensor.of(floats(*shape), "w"), kind), Choice(kind)).numpy()


@case
def gptq_rounding():
    for height, width in itertools.product(around(128), around(64)):
        weight, x = floats(height, width), torch.randn(2 * width, width)
        levels = levels_for(Tensor.of(weight, "w"), Grid(4, "channel"), np.ones(width, np.float32))
        Feedback.of(x.T @ x).codes(torch.from_numpy(weight), levels)
    for name, height in itertools.product(("iq4_nl", "iq3_xxs"), around(64)):
        weight, x, kind = floats(height, 256), torch.randn(9, 256), ggml.BLOCK_TYPES[name]
        levels = levels_for(Tensor.of(weight, "w"), kind, np.ones(256, np.float32))
        Feedback.of(x.T @ x, bool(kind.codebook)).codes(torch.from_numpy(weight), levels)


@case
def sums_of_outer_products():
    band = outer_products.BAND
    for tokens, width in itertools.product((1, 2, 7, 1025), around(COLUMNS, band, 256)):
        left, total = torch.randn(tokens, width), torch.zeros(2 * [width + -width % band])
        for right in (left, torch.randn(tokens, width)):
            outer_products.add_outer_products(left, right, total)
        integers.product(torch.randn(3, tokens), outer_products.by_columns(left))
        outer_products.outer_products(left, torch.randn(tokens, 17))


@case
def integer_products():
    shapes = [*itertools.product(around(COLUMNS, 32), around(64)), (17, 1536), (3, 1537), (1, 3073)]
    for kind, (outputs, inputs) in itertools.product((integers.Int16, integers.Int8), shapes):
        weight = kind(torch.randn(outputs, inputs))
        for tokens in (0, 1, 5, 6, 7, 47, 49):
            weight.backward(weight.forward(torch.randn(tokens, inputs)))


@case
def pointwise_operations():
    for tokens, width in itertools.product((1, 3), SIZES):
        both_ways(autograd.rms_norm(leaf(tokens, width), torch.randn(width), 1e-5))
        both_ways(pointwise.gelu(leaf(tokens, width)))
        both_ways(pointwise.dropout(leaf(tokens, width), 0.5))
        both_ways(autograd.swiglu(leaf(tokens, 2 * width)))
        both_ways(autograd.rotate(leaf(tokens, 3, 2 * width), *torch.randn(2, tokens, 1, width)))


@case
def attention():
    heads = [(1, 1, 16), (3, 1, 48), (6, 2, 32), (2, 2, 17)]
    for (queries, keys, width), prefix, row in itertools.product(heads, (0, 1, 17), around(16, 18)):
        bounds = np.cumsum([prefix, row, 1, 37]).tolist()
        q, k, v = (leaf(bounds[-1], count, width) for count in (queries, keys, keys))
        both_ways(autograd.packed_attention(q, k, v, bounds, dropout=row % 2 / 2))
        both_ways(autograd.packed_attention(q, k, v, bounds, parents=[None, 0, 0]))


@case
def attention_to_a_cache():
    heads = [(1, 1, 16), (19, 1, 48), (6, 2, 32)]
    for (queries, keys, width), count, window in itertools.product(heads, around(16), (1, 17, 99)):
        spans, held = np.array([(2, 31, count), (0, 0, 1)]), torch.zeros(2, 3, keys, 48, width)
        q, k, v = (torch.randn(count + 1, each, width) for each in (queries, keys, keys))
        backends.NUMBA.cached_attention(q, k, v, held, spans, 1.0, window)


@case
def compact_weights():
    kinds = {BFLOAT16: 32, FLOAT16: 288, "q8_0": 32, "q5_1": 544, "q6_k": 512, "int3-g32-asym": 96}
    kinds |= {"mxfp4": 96}
    sizes = itertools.product(kinds.items(), (1, 17, 48), test_compact.BITS)
    for (kind, width), height, arithmetic in sizes:
        weight = test_compact.held([test_compact.stored(kind, (height, width))[0]], arithmetic)
        weight.rows(torch.tensor([height - 1]))
        for tokens in (1, 2, 7, 241):
            weight.forward(torch.randn(tokens, width))


@case
def lora():
    layers = [(16, [16]), (48, [32, 16, 80]), (17, [16]), (16, [15, 17])]
    for (inputs, widths), tokens, rank in itertools.product(layers, around(6, 24), (0, 1, 16, 17)):
        weight = torch.randn(sum(widths), inputs)
        factors = [(leaf(rank, inputs), leaf(width, rank)) for width in widths]
        for x, dropout in ((leaf(tokens, inputs), 0.5), (torch.randn(tokens, inputs), 0)):
            both_ways(autograd.lora_linear(x, weight, factors, dropout=dropout))


@case
def cross_entropy():
    for tokens, vocabulary in itertools.product((1, 7), around(COLUMNS, 48)):
        head, wanted = torch.randn(vocabulary, 5), torch.randint(vocabulary, (tokens,))
        both_ways(autograd.linear_cross_entropy(leaf(tokens, 5), head, wanted).total)


@case
def nf4_weights():
    for shape in ((1, 32), (32, 1), (7, 96)):
        autograd.Nf4Weight.of(torch.randn(shape), 32).decode()


@case
def repacked_nf4():
    for shape in ((1, 64), (15, 128), (17, 64), (65, 1600), (1537, 64)):
        stored = autograd.Nf4Weight.of(torch.randn(shape))
        weight = nf4_panels.RepackedNf4(stored.decode(), stored.codes, stored.scales, True)
        weight.backward(weight.forward(torch.randn(7, shape[1])))


NEED_AVX2 = {
    sums_of_outer_products: outer_products.__name__,
    integer_products: integers.__name__,
    repacked_nf4: nf4_panels.__name__,
}


def main():
    """Prints the kernels that no case reached."""
    for path in SOURCE.rglob("*.py"):
        if re.search(r"\bjit\b|\blaunch\b|@.*kernel", path.read_text("utf-8")):
            parts = path.relative_to(SOURCE.parent).with_suffix("").parts
            if "gpu" not in parts:  # those kernels are Triton's
                importlib.import_module(".".join(parts).removesuffix(".__init__"))
    torch.manual_seed(0)
    torch.set_num_threads(3)  # work is cut into uneven shares, though one thread runs them all
    unavailable = {} if targets("avx2") else NEED_AVX2
    for run in CASES:
        if run not in unavailable:
            run()
    missed = [each for each in jit.never_called if each.__module__ not in unavailable.values()]
    print(json.dumps(sorted(f"{each.__module__}.{each.__name__}" for each in missed)))


if __name__ == "__main__":
    main()
