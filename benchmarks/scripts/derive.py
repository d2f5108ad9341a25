"""Make a benchmark's input from a real model: with noise added, or with its rows repeated."""

import argparse
import zlib
from dataclasses import replace

import numpy as np

import afinar
from afinar.checkpoint import Tensor
from afinar.checkpoint.views import take_rows

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("output")
parser.add_argument("--noise", type=float, default=0, help="relative to each row's deviation")
parser.add_argument("--repeat", type=int, default=1)
options = parser.parse_args()


def derived(name: str, tensor: Tensor) -> Tensor:
    def read(rows: slice) -> np.ndarray:
        values = tensor.values(rows)
        random = np.random.default_rng([zlib.crc32(name.encode()), rows.start])
        spread = options.noise * values.std(axis=1, keepdims=True)
        return values + spread * random.standard_normal(values.shape, np.float32)

    noisy = replace(tensor, read=read) if options.noise else tensor
    return take_rows(noisy, np.tile(np.arange(tensor.shape[0]), options.repeat))


model = afinar.load(options.model)
tensors = {name: derived(name, tensor) for name, tensor in model.items()}
afinar.save(replace(model, tensors=tensors), options.output, sync=False)
