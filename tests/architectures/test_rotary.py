import math

import numpy as np
import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from afinar import InputError
from afinar.architectures import rotary, settings
from afinar.architectures.families import family_of
from afinar.checkpoint import Tensor
from tests.support import tiny

ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    ORIGINAL: 8192,
}
LONGROPE = {"type": "su", "long_factor": [2.0] * 4, "short_factor": [1.0] * 4}


def exported(model_type="llama", **config):
    config = tiny.SIZES | {"model_type": model_type} | config
    family = family_of(config)
    return rotary.to_gguf(settings.of_config(config, family), family)


def imported(metadata, tensors, head_dim=8):
    found = {"head_dim": head_dim, "max_position_embeddings": 131072}
    return rotary.from_gguf(metadata, tensors, found, family_of({"model_type": "llama"}))


def frequencies(config):
    built = transformers.LlamaConfig(head_dim=64, max_position_embeddings=131072, **config)
    return ROPE_INIT_FUNCTIONS[built.rope_parameters["rope_type"]](built)[0].numpy()


@pytest.mark.parametrize(
    "config",
    [{"rope_theta": 777.0}, {"rope_parameters": {"rope_type": "default", "rope_theta": 777}}],
)
def test_theta_is_found_in_either_place(config):
    assert exported(**config) == ({"rope.freq_base": 777, "rope.dimension_count": 8}, {})


def test_gemma3s_two_bases_under_their_old_keys():
    config = tiny.SIZES | {"model_type": "gemma3_text", "rope_local_base_freq": 50.0}
    config["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    family = family_of(config)
    found = settings.of_config(config, family)

    metadata = settings.to_metadata(found, family)[0] | rotary.to_gguf(found, family)[0]

    assert (metadata["rope.freq_base"], metadata["rope.freq_base_swa"]) == (1e6, 50)
    assert (metadata["rope.scaling.type"], metadata["rope.scaling.factor"]) == ("linear", 8)


def test_llama3s_divisors_give_transformers_frequencies_and_its_parameters_come_back():
    config = {"rope_theta": 5e5, "rope_scaling": LLAMA3}

    metadata, tensors = exported(head_dim=64, **config)

    assert imported(metadata, tensors, head_dim=64) == config
    unscaled = 5e5 ** -(np.arange(0, 64, 2) / 64)
    found = unscaled / tensors["rope_freqs.weight"].numpy()
    np.testing.assert_allclose(found, frequencies(config), rtol=1e-5)


def test_divisors_of_no_known_form_still_reach_transformers():
    divisors = np.random.default_rng(0).uniform(1, 5, 32).astype(np.float32)

    config = imported({}, {"rope_freqs.weight": Tensor.of(divisors, "")}, head_dim=64)

    expected = 1e4 ** -(np.arange(0, 64, 2) / 64) / divisors
    np.testing.assert_allclose(frequencies(config), expected, rtol=1e-5)


def test_longropes_gain_follows_from_the_two_contexts():
    metadata, tensors = exported("phi3", rope_scaling=LONGROPE, **{ORIGINAL: 16})

    assert metadata["rope.scaling.attn_factor"] == pytest.approx(math.sqrt(2))  # ln 16 / ln 16
    assert metadata["rope.scaling.original_context_length"] == 16
    assert tensors["rope_factors_long.weight"].numpy().tolist() == [2] * 4


@pytest.mark.parametrize(
    ("model_type", "scaling", "message"),
    [
        ("llama", {"type": "dynamic", "factor": 2.0}, "'dynamic' cannot.*linear, yarn"),
        ("qwen2", LLAMA3, "'llama3' cannot"),
        ("llama", {"type": "linear"}, "factor should be a positive number"),
        ("llama", {"type": "yarn", "factor": 2, "beta_fast": 8}, "beta_fast is 8"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor of 0.5"),
        ("phi3", LONGROPE | {"short_factor": [1.0]}, "short_factor should list 4"),
    ],
)
def test_a_scaling_that_llama_cpp_lacks_is_refused(model_type, scaling, message):
    with pytest.raises(InputError, match=message):
        exported(model_type, rope_scaling=scaling)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"rope.scaling.type": "spiral"}, "'spiral'"),
        ({"rope.dimension_count": np.uint32(4)}, "rotates 4 of a head's 8"),
    ],
)
def test_a_scaling_that_transformers_lacks_is_refused(metadata, message):
    with pytest.raises(InputError, match=message):
        imported(metadata, {})
