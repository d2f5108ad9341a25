"""The same YAML through mergekit and afinar, in float32."""

from pathlib import Path

import pytest
import torch
import transformers

import afinar
from tests.support import peers, tiny

pytestmark = pytest.mark.peer

THREE = """
base_model: $base
models:
  - model: $a
    parameters: {weight: [0.2, 0.9, 0.5] $own}
  - model: $b
    parameters:
      {weight: [{filter: mlp, value: 0.7}, {filter: q_proj, value: [1, 0.1]}, {value: 0.3}] $own}
  - model: $c
    parameters: {weight: -0.2 $own}
"""
WEIGHTED = THREE.replace("$own", "")
SPARSE = THREE.replace("$own", ", density: [0.3, 0.8]")
PLAIN = "base_model: $base\nmodels: [{model: $a}, {model: $b}, {model: $c}]\n"
ONE = "base_model: $base\nmodels: [{model: $a}]\n"
PAIR = """
models:
  - {model: $a, parameters: {weight: [0.2, 0.9]}}
  - {model: $b, parameters: {weight: 0.6}}
"""
BY_PART = """
parameters:
  t: [{filter: self_attn, value: [0, 0.5, 0.3, 0.7, 1]}, {filter: mlp, value: [1, 0]}, {value: 0.4}]
"""
VOCABULARIES = """
base_model: $base
models:
  - {model: $grown, parameters: {weight: 0.6}}
  - {model: $shuffled, parameters: {weight: 0.7}}
"""

EXACT = {
    "linear": PAIR,
    "linear-base": WEIGHTED + "parameters: {weight: 2, normalize: false}",
    "linear-adapter": PAIR.replace("$a", "$a+$adapter"),
    "linear-idle": PAIR.replace("0.6", "[{filter: absent, value: 2}, {value: 0.6}], density: 0.1")
    + "normalize: false\nname: first\nparameters: {int8_mask: true, t: 0.9}",
    "nuslerp-idle": PAIR + "parameters: {nuslerp_row_wise: true, normalize: false}",
    "linear-untied": PAIR.replace("$a", "$untied"),
    "slerp": ONE + BY_PART,
    "slerp-slices": """
base_model: $base
slices:
  - sources: [{model: $a, layer_range: [0, 3]}, {model: $base, layer_range: [1, 4]}]
  - sources: [{model: $b, layer_range: [2, 3]}, {model: $c, layer_range: [0, 1]}]
    base_model: $b
    parameters: {t: [0.1, 0.8]}
"""
    + BY_PART,
    "nuslerp": PAIR,
    "nuslerp-base": PAIR + "base_model: $base",
    "nuslerp-rows": PAIR + "base_model: $base\nparameters: {nuslerp_flatten: false}",
    "nuslerp-columns": PAIR + "parameters: {nuslerp_flatten: false, nuslerp_row_wise: true}",
    "multislerp": PAIR,
    "multislerp-base": WEIGHTED + "parameters: {normalize_weights: false}",
    "karcher": "models: [{model: $a}, {model: $b}, {model: $unrelated}]",
    "task_arithmetic": WEIGHTED + "parameters: {lambda: [0.5, 1.5]}",
    "task_arithmetic-normalize": WEIGHTED + "parameters: {normalize: [true, false, true]}",
    "ties": SPARSE + "parameters: {int8_mask: true}",
    "ties-dense": WEIGHTED,
    "ties-rescale": SPARSE + "parameters: {rescale: true, normalize: false, lambda: 0.7}",
    "breadcrumbs": SPARSE + "parameters: {gamma: 0.05}",
    "breadcrumbs_ties": SPARSE + "parameters: {gamma: 0.4}",
    "dare_ties-dense": WEIGHTED,
    "sce": PLAIN,
    "sce-select": PLAIN + "parameters: {select_topk: 0.3}",
    "model_stock": PLAIN,
    "model_stock-rows": PLAIN + "parameters: {filter_wise: true}",
    "nearswap": ONE + "parameters: {t: [0.001, 0.02]}",
    "arcee_fusion": ONE,
    "ram": PLAIN + "parameters: {epsilon: 0.02}",
    "ramplus_tl": PLAIN + "parameters: {epsilon: 0.02, r: 0.5, alpha: 5}",
    "ramplus_tl-capped": PLAIN + "parameters: {epsilon: 0.02}",
    "passthrough": """
slices:
  - sources: [{model: $a, layer_range: [0, 3]}]
  - sources:
      - model: $b
        layer_range: [1, 4]
        parameters: {scale: [{filter: layers.2.mlp, value: 0.5}, {filter: o_proj, value: [0, 1]}]}
""",
    "task_arithmetic-base_vocabulary": VOCABULARIES + "tokenizer_source: base",
    "task_arithmetic-own_vocabulary": VOCABULARIES + "tokenizer: {source: $shuffled}",
    "task_arithmetic-union": VOCABULARIES
    + """
tokenizer:
  pad_to_multiple_of: 64
  tokens:
    <tool>: {source: {kind: model_token, model: $shuffled, token: <|im_end|>}}
    <|im_start|>: {source: $grown, force: true}
    <new>: {source: {kind: zero}}
""",
}
RANDOM = {
    f"{method}-random": THREE.replace("$own", ", density: 0.4")
    for method in ("dare_linear", "dare_ties", "della", "della_linear")
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds each case's YAML file, and mergekit's result beside it."""
    peft = peers.library("peft")
    folder = tmp_path_factory.mktemp("mergekit")

    def deep(**settings):
        return tiny.model(num_hidden_layers=4, **settings)

    tiny.save(deep(), folder / "base")
    for seed, name in enumerate("abc"):
        tiny.save(tiny.tuned(tiny.tuned(deep(), 9, 0.01), seed), folder / name)
    tiny.save(deep(seed=5, tie_word_embeddings=False), folder / "untied")
    tiny.save(deep(seed=6), folder / "unrelated")
    grown = tiny.tokenizer()
    grown.add_tokens(["<tool>", "<call>"], special_tokens=True)
    model = deep()
    model.resize_token_embeddings(len(grown))
    tiny.save(tiny.tuned(model, 7), folder / "grown", grown)
    tiny.save(tiny.tuned(deep(), 8), folder / "shuffled", tiny.tokenizer(tiny.TEXT[::-1]))
    lora = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False)
    peft.get_peft_model(deep(), lora).save_pretrained(folder / "adapter")

    for case, text in (EXACT | RANDOM).items():
        text = f"merge_method: {case.split('-')[0]}\ndtype: float32\n{text}\n"
        (folder / f"{case}.yaml").write_text(text.replace("$", f"{folder}/"))
    peers.run_peer("python", Path(__file__).with_name("run_mergekit.py"), folder)
    return folder


def both(folder, case):
    afinar.save(afinar.merge(folder / f"{case}.yaml"), folder / f"{case}.afinar")
    return (tiny.weights(folder / f"{case}.{tool}") for tool in ("afinar", "mergekit"))


@pytest.mark.parametrize("case", [case for case in EXACT if "union" not in case])
def test_weights_equal_mergekits(folder, case):
    ours, theirs = both(folder, case)
    assert ours.keys() == theirs.keys()
    # Fusion's threshold is on a divergence that mergekit computes to about three digits.
    allowed = 0.001 if case == "arcee_fusion" else 0
    for name in theirs:
        differing = ~torch.isclose(ours[name], theirs[name], rtol=1e-5, atol=2e-6)
        assert differing.float().mean() <= allowed, name
    assert tiny.logits(folder / f"{case}.afinar").isfinite().all()


def test_a_union_has_mergekits_row_for_every_token(folder):
    case = "task_arithmetic-union"
    ours, theirs = (weights["model.embed_tokens.weight"] for weights in both(folder, case))
    our_ids, their_ids = (
        transformers.AutoTokenizer.from_pretrained(folder / f"{case}.{tool}").get_vocab()
        for tool in ("afinar", "mergekit")
    )
    assert our_ids.keys() == their_ids.keys()
    assert ours.shape == theirs.shape
    padding = list(range(len(our_ids), len(ours)))
    torch.testing.assert_close(
        ours[[*our_ids.values(), *padding]], theirs[[*(their_ids[t] for t in our_ids), *padding]]
    )


@pytest.mark.parametrize("case", RANDOM)
def test_random_methods_match_in_distribution(folder, case):
    base, first = tiny.weights(folder / "base"), tiny.weights(folder / "a")

    def figures(weights):
        delta, source = (
            torch.cat([(w[k] - base[k]).ravel() for k in base]) for w in (weights, first)
        )
        large = source.abs() > source.abs().median()
        untouched = (delta == 0).float()
        spread = [delta.abs().mean(), delta.std(), (delta @ source) / (source @ source)]
        return torch.stack([untouched[large].mean(), untouched[~large].mean(), *spread])

    ours, theirs = both(folder, case)
    torch.testing.assert_close(figures(ours), figures(theirs), rtol=0.03, atol=0)
