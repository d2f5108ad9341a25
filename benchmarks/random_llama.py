"""Write a bf16 Llama of width 1024 with random weights: `python -m benchmarks.random_llama`.

No small public model has rows that divide by 256, which the K types need. The time to quantize
does not depend on the values.
"""

import argparse
from pathlib import Path

import numpy as np

import afinar
from afinar.checkpoint import Checkpoint, Tensor
from afinar.checkpoint.dtypes import BFLOAT16
from afinar.checkpoint.side_files import CONFIG

WIDTH, KEYS, INNER = 1024, 256, 3584
LAYER = {
    "input_layernorm": (WIDTH,),
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (KEYS, WIDTH),
    "self_attn.v_proj": (KEYS, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "post_attention_layernorm": (WIDTH,),
    "mlp.gate_proj": (INNER, WIDTH),
    "mlp.up_proj": (INNER, WIDTH),
    "mlp.down_proj": (WIDTH, INNER),
}


def random_tensor(seed: int, shape: tuple[int, ...]) -> Tensor:
    def read(rows: slice) -> np.ndarray:
        generator = np.random.default_rng([seed, rows.start])
        return 0.02 * generator.standard_normal((rows.stop - rows.start, shape[-1]), np.float32)

    return Tensor(shape, BFLOAT16, read, "a random tensor")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("donor", help="a tied Llama, whose tokenizer is taken")
    parser.add_argument("output", type=Path)
    parser.add_argument("layers", type=int)
    arguments = parser.parse_args()
    donor = afinar.load(arguments.donor)
    shapes = {"embed_tokens": (donor.config["vocab_size"], WIDTH), "norm": (WIDTH,)}
    for layer in range(arguments.layers):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in LAYER.items()}
    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": arguments.layers,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
    }
    tensors = {
        f"model.{name}.weight": random_tensor(seed, shape)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    afinar.save(Checkpoint(tensors, donor.files.updating(CONFIG, sizes)), arguments.output)


if __name__ == "__main__":
    main()
