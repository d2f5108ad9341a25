"""Adapters as Unsloth, mlx-lm and PEFT's newer initialisers leave them."""

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import save

import afinar
from tests.architectures.examples import edit
from tests.support import folders, tiny

UP, EMBEDDING = "model.layers.1.mlp.up_proj", "model.embed_tokens"


@pytest.mark.parametrize("initialiser", [True, "mica", "nora"])
def test_peft_adapters_fold_to_the_live_logits(base, tmp_path, initialiser):
    config = peft.LoraConfig(
        r=4, lora_alpha=6, target_modules=["up_proj"], init_lora_weights=initialiser
    )
    live = peft.get_peft_model(tiny.model(), config)
    with torch.no_grad():
        for factor in (p for p in live.parameters() if p.requires_grad):
            factor.normal_(0, 0.1)
    live.save_pretrained(tmp_path / "a")
    edit(tmp_path / "a/adapter_config.json", unsloth_training_method="lora", unsloth_fixed=True)
    afinar.save(f"{base}+{tmp_path}/a/adapter_model.safetensors", tmp_path / "out")
    torch.testing.assert_close(tiny.logits(tmp_path / "out"), tiny.logits(live), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["lora", "dora"])
@pytest.mark.parametrize("name", ["{base}+{mlx}", "{base}+{mlx}/adapters.safetensors", "{mlx}"])
def test_mlx_lms_adapters_add_the_scaled_product(base, tmp_path, kind, name):
    def random(*shape):
        return generator.normal(size=shape).astype(np.float32)

    generator, weights = np.random.default_rng(0), tiny.weights(base)
    shapes = {UP: (64, 96)} | ({EMBEDDING: (320, 64)} if kind == "lora" else {})
    tensors, expected = {}, {}
    for module, (inputs, outputs) in shapes.items():
        a, b = random(inputs, 3), random(3, outputs)
        tensors |= {f"{module}.lora_a": a, f"{module}.lora_b": b}
        change = 20 * (a @ b if module == EMBEDDING else b.T @ a.T)
        expected[module] = weights[f"{module}.weight"].numpy() + change
    if kind == "dora":
        tensors[f"{UP}.m"] = random(96)
        expected[UP] *= (tensors[f"{UP}.m"] / np.linalg.norm(expected[UP], axis=1))[:, None]
    config = {"model": str(base), "fine_tune_type": kind, "num_layers": 1, "learning_rate": 1e-5}
    config["lora_parameters"] = {"rank": 3, "dropout": 0.0, "scale": 20.0}
    files = {"adapters.safetensors": save(tensors), "adapter_config.json": config}

    folded = afinar.load(name.format(base=base, mlx=folders.write(tmp_path / "mlx", files)))
    for module, weight in expected.items():
        np.testing.assert_allclose(folded[f"{module}.weight"].numpy(), weight, rtol=1e-4, atol=1e-4)
    assert folded["lm_head.weight"] is folded[f"{EMBEDDING}.weight"]
