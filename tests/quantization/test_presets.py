"""The presets beside llama-quantize itself."""

import re

import gguf
import numpy as np
import pytest

import afinar
from afinar.formats.gguf import container
from afinar.quantization import planning
from afinar.quantization.presets import PRESETS
from benchmarks import quantize_quality, tools
from tests.architectures import examples
from tests.support import peers, tiny

pytestmark = pytest.mark.peer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
K_TYPES = ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k")
IQ_PRESETS = [name for name in PRESETS if name.startswith("iq")]
WIDE = {"hidden_size": 256, "intermediate_size": 256}


def read(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def both_files(source, exact, preset, folder, imatrix=None):
    ours, theirs = folder / "ours.gguf", folder / "theirs.gguf"
    afinar.save(afinar.quantize(source, preset, imatrix=imatrix), ours, force=True, sync=False)
    words = ("--imatrix", imatrix) if imatrix else ()
    peers.run_llama("llama-quantize", *words, exact, theirs, preset)
    return ours, theirs


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama", WIDE | {"num_hidden_layers": 17, "tie_word_embeddings": False}),
        ("llama", {"num_hidden_layers": 80, "intermediate_size": 256}),
        ("qwen2", {"hidden_size": 96, "intermediate_size": 256, "num_key_value_heads": 4}),
        ("mixtral", WIDE | {"num_hidden_layers": 4, "num_local_experts": 8}),
        ("phi3", WIDE | {"num_hidden_layers": 9}),
        ("gpt2", {"hidden_size": 256, "num_hidden_layers": 5, "num_key_value_heads": 8}),
    ],
)
def test_every_tensor_gets_llama_quantizes_type(tmp_path, family, sizes):
    source, exact = (
        tiny.save(tiny.model(family, **sizes), tmp_path / "model"),
        tmp_path / "f32.gguf",
    )
    afinar.save(source, exact)
    imatrix = even_imatrix(exact)
    for preset in (name for name in PRESETS if name not in (*IQ_PRESETS, "mxfp4_moe")):
        ours, theirs = map(read, both_files(source, exact, preset, tmp_path))
        types = [{name: t.tensor_type for name, t in file.items()} for file in (ours, theirs)]
        assert types[0] == types[1], preset
        for name, tensor in ours.items():
            if "_k" not in preset and not tensor.tensor_type.name.endswith("_K"):
                assert tensor.data.tobytes() == theirs[name].data.tobytes(), (preset, name)
    for preset, given in [*((name, imatrix) for name in IQ_PRESETS), ("iq4_xs", None)]:
        planned = planned_types(source, preset, given)
        assert planned == their_planned_types(exact, preset, given), preset


MIXTURE = WIDE | {"moe_intermediate_size": 256, "num_hidden_layers": 16}
SHARED = MIXTURE | {"shared_expert_intermediate_size": 256, "tie_word_embeddings": False}


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("qwen2moe", SHARED),
        ("glm4moe", MIXTURE | {"head_dim": 32}),
        ("granitemoe", WIDE | {"num_hidden_layers": 9, "num_local_experts": 8}),
        ("qwen35, text alone", WIDE | {"num_hidden_layers": 8, "linear_num_value_heads": 16}),
        ("lfm2", WIDE | {"num_hidden_layers": 9, "full_attn_idxs": [2, 4, 7]}),
        ("gemma4 with experts", MIXTURE | {"layer_types": None, "head_dim": 32}),
    ],
)
def test_experts_and_layers_that_differ_get_llama_quantizes_types(name, sizes, tmp_path):
    source = examples.build(name, tmp_path / "model", **sizes)
    imatrix = even_imatrix(exact := examples.to_gguf(source, tmp_path / "f32.gguf"))

    for preset in (name for name in PRESETS if "q" in name):
        planned = planned_types(source, preset, imatrix)
        assert planned == their_planned_types(exact, preset, imatrix), preset
    if "moe" in name or "experts" in name:
        planned = planned_types(source, "mxfp4_moe", None)
        assert planned == their_planned_types(exact, "mxfp4_moe", None)
    else:
        with pytest.raises(afinar.InputError, match="mixture's experts"):
            afinar.quantize(source, "mxfp4_moe")


def even_imatrix(exact):
    writer = gguf.GGUFWriter(path := exact.with_name("imatrix.gguf"), "llama")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name, tensor in read(exact).items():
        if name.startswith("blk.") and len(tensor.shape) > 1:
            experts = tensor.shape[2] if len(tensor.shape) == 3 else 1
            writer.add_tensor(f"{name}.in_sum2", np.ones((experts, tensor.shape[0]), np.float32))
            writer.add_tensor(f"{name}.counts", np.ones((experts, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def planned_types(source, preset, imatrix):
    plan = planning.plan(afinar.load(source), PRESETS[preset], (), bool(imatrix))
    kinds = {
        name: choice.scheme.name
        for choice in plan.choices.values()
        for name in (choice.gguf_name, *choice.other_gguf_names)
    }
    return {name: kind for name, kind in kinds.items() if "float" not in kind}


def their_planned_types(exact, preset, imatrix):
    """From a dry run, since llama-quantize takes seconds to set up each codebook."""
    words = ("--imatrix", imatrix) if imatrix else ()
    done = peers.run_llama("llama-quantize", "--dry-run", *words, exact, preset)
    found = re.findall(r"\] (\S+) +- \[.*-> .*\((i?q\w+|mxfp4)\)", done.stdout + done.stderr)
    return {name: kind.lower() for name, kind in found}


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    """The real model, its unquantized GGUF file, and some text for it."""
    peers.run_llama("llama-perplexity", "--version")
    folder, source = tmp_path_factory.mktemp("smol"), peers.hub_model(SMOL)
    afinar.save(source, folder / "bf16.gguf")
    return source, folder / "bf16.gguf", tools.ROOT / "LICENSE"


@pytest.mark.parametrize("with_importance", [False, True])
def test_each_type_is_as_exact_as_llama_quantizes_on_real_weights(smol, tmp_path, with_importance):
    source, exact, text = smol
    # Only ffn_down's rows divide by 256. Two layers, one with a massive activation, are enough.
    names = {f"blk.{i}.ffn_down.weight": f"model.layers.{i}.mlp.down_proj.weight" for i in (11, 20)}
    imatrix, importance = None, dict.fromkeys(names, 1)
    if with_importance:
        imatrix = tmp_path / "imatrix.gguf"
        peers.run_llama(
            "llama-imatrix", "-m", exact, "-f", text, "-o", imatrix, "-c", 256, "--chunks", 2
        )
        importance = {name: read(imatrix)[f"{name}.in_sum2"].data for name in names}
    needy = ("iq3_xxs", "iq2_xxs") if with_importance else ()
    for kind in (*K_TYPES, "q4_0", "q5_1", "iq4_xs", *needy):
        theirs = tmp_path / "theirs.gguf"
        words = ("--imatrix", imatrix) if imatrix else ()
        overrides = ("--tensor-type", rf"blk\.(11|20)\.ffn_down={kind}")
        peers.run_llama("llama-quantize", *words, *overrides, exact, theirs, "q8_0")
        ours = afinar.quantize(source, "q8_0", tensor_type=overrides[1], imatrix=imatrix)
        stored = container.read(theirs)[1]
        for name, own in names.items():
            values, blocks = afinar.load(source)[own].numpy().astype(np.float32), stored[name]
            assert blocks.stored_as == kind
            errors = [
                np.sum(importance[name] * (t.numpy() - values) ** 2) for t in (ours[own], blocks)
            ]
            assert errors[0] <= errors[1] * (1.05 if with_importance else 1), (kind, name)


@pytest.fixture(scope="module")
def logits(smol):
    _, exact, text = smol
    return quantize_quality.record_logits(exact, text, chunks=6)


@pytest.mark.parametrize("preset", ["q6_k", "q5_k_m", "q4_k_m", "q3_k_m", "q2_k"])
def test_kl_divergence_is_no_worse_than_llama_quantizes(smol, logits, tmp_path, preset):
    files = both_files(*smol[:2], preset, tmp_path)
    ours, theirs = (quantize_quality.divergence(path, logits) for path in files)
    assert ours <= 1.03 * theirs
