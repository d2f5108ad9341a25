"""Adapters on a mixture's experts, and experts on our kernels, beside PEFT and transformers."""

import json

import peft
import pytest
import torch

import afinar
from afinar.adapters.method import Method
from afinar.checkpoint import Tensor
from afinar.data.packing import pack
from afinar.formats.loading import open_source
from afinar.kernels.cpu.compact import Compact
from afinar.nn import experts
from afinar.nn import peft as our_peft
from afinar.nn.building import build_network
from afinar.nn.inference import InferencePlan
from afinar.nn.precision import choose_compute
from afinar.training.plan import plan_model
from tests.nn.test_network import export, summed_loss, trained
from tests.support import mixtures, tiny
from tests.support.networks import examples, losses

pytestmark = pytest.mark.filterwarnings("error:Found missing adapter keys")
LAYOUTS = [*((family, False) for family in mixtures.SETTINGS), ("mixtral", True)]
PARAMETERS = ["experts.gate_up_proj", "experts.down_proj"]
FLOAT32 = choose_compute("cpu", "float32")


def plan_for(base, **method):
    settings = {"rank": 4, "alpha": 6, "dtype": "float32", "targets": ("all-linear",)}
    return plan_model(afinar.load(base), Method(**settings | method), 0)


def partly_trained(base, path, **method):
    plan = plan_for(base, **method)
    network = plan.build()
    with torch.no_grad():
        for parameter in trained(network).values():
            parameter += 0.05 * torch.randn_like(parameter)
    return plan, network, export(plan, network, afinar.load(base), path)


def from_peft(base, path, **options):
    """PEFT's model with random factors, which it has saved at `path`."""
    config = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **options)
    live = peft.get_peft_model(mixtures.loaded(base), config)
    live.save_pretrained(path)
    return live


def loss_of(network):
    return losses(network, pack(examples())).sum()


def assert_trains_as_peft_does(plan, network, built, adapter):
    reference = peft.PeftModel.from_pretrained(built, adapter, is_trainable=True).eval()
    expected, loss = summed_loss(reference), loss_of(network.train())
    (expected + loss).backward()
    ours = {name: Tensor.of(p.grad.numpy(), name) for name, p in trained(network).items()}
    ours = our_peft.stored_tensors(ours, list(plan.lora))
    theirs = {name.replace(".default", ""): p.grad for name, p in trained(reference).items()}

    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert ours.keys() == theirs.keys()
    for name, wanted in theirs.items():
        assert (torch.from_numpy(ours[name].numpy()) - wanted).norm() < 1e-4 * wanted.norm(), name
    return reference


def folded_logits(reference, tmp_path):
    afinar.convert(reference, tmp_path / "folded", sync=False)
    return tiny.logits(tmp_path / "folded")


@pytest.mark.parametrize(("family", "fused"), LAYOUTS)
def test_all_linear_trains_and_folds_as_in_peft(tmp_path, family, fused):
    base = mixtures.save(family, tmp_path / "base", fused=fused)
    plan, network, adapter = partly_trained(base, tmp_path / "adapter")
    reference = assert_trains_as_peft_does(plan, network, mixtures.loaded(base), adapter)
    torch.testing.assert_close(folded_logits(adapter, tmp_path), tiny.logits(reference))
    assert tiny.weights(tmp_path / "folded").keys() == tiny.weights(base).keys()
    assert not plan.warnings


def test_experts_that_keep_their_own_code_are_adapted_too(tmp_path):
    """Llama 4's, whose down projection is square here, and which PEFT takes the other way round."""
    sizes = {"num_local_experts": 3, "head_dim": 8, "intermediate_size": 64}
    base = mixtures.save("llama4_text", tmp_path / "base", intermediate_size_mlp=32, **sizes)
    plan, network, adapter = partly_trained(base, tmp_path / "adapter")
    reference = assert_trains_as_peft_does(plan, network, mixtures.loaded(base), adapter)
    torch.testing.assert_close(folded_logits(adapter, tmp_path), tiny.logits(reference))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}),
        ("mixtral", {"target_modules": "all-linear", "use_rslora": True}),
        ("granitemoe", {"target_modules": [], "target_parameters": PARAMETERS[:1]}),
        ("gpt_oss", {"target_modules": [], "target_parameters": ["1.mlp.experts.down_proj"]}),
    ],
)
def test_pefts_adapter_folds_runs_and_goes_on_training(tmp_path, family, options):
    base = mixtures.save(family, tmp_path / "base")
    live, both = from_peft(base, tmp_path / "theirs", **options), f"{base}+{tmp_path / 'theirs'}"
    torch.testing.assert_close(folded_logits(both, tmp_path), tiny.logits(live))
    torch.testing.assert_close(tiny.logits(afinar.to_transformers(live)), tiny.logits(live))
    continued = plan_for(base, adapter=open_source(str(tmp_path / "theirs")))
    for network in (continued.build(), InferencePlan(afinar.load(both), FLOAT32).load()):
        assert loss_of(network).item() == pytest.approx(summed_loss(live).item(), rel=1e-5)


def test_all_linear_has_the_factors_that_pefts_has(tmp_path):
    base = mixtures.save("qwen3_moe", tmp_path / "base")
    from_peft(base, tmp_path / "theirs", target_modules="all-linear")
    *_, adapter = partly_trained(base, tmp_path / "ours")
    ours, theirs = (
        {k: v.shape for k, v in tiny.weights(p).items()} for p in (adapter, tmp_path / "theirs")
    )
    assert ours == theirs


def test_the_default_targets_leave_experts_out_in_peft_too_and_say_so(tmp_path):
    base = mixtures.save("glm4_moe", tmp_path / "base")
    plan, network, adapter = partly_trained(base, tmp_path / "adapter", targets=())
    assert_trains_as_peft_does(plan, network, mixtures.loaded(base), adapter)
    assert not json.loads((adapter / "adapter_config.json").read_text()).get("target_parameters")
    [warning] = plan.warnings
    share = 6 * 3 * 64 * 96 / afinar.load(base).parameters
    assert f"leaves out the experts, which are {share:.0%}" in warning


@pytest.mark.parametrize(
    ("family", "targets", "endings", "warns"),
    [
        ("qwen3_moe", ["gate_proj", "up_proj"], {"experts.gate_up_proj"}, False),
        ("granitemoe", ["experts.*", "router"], {*PARAMETERS, "router.weight"}, False),
        ("glm4_moe", ["down_proj"], {"mlp.down_proj", "shared_experts.down_proj"}, True),
        ("glm4_moe", ["q_proj"], {"self_attn.q_proj"}, False),
    ],
)
def test_a_target_that_is_no_linear_layer_may_be_experts(tmp_path, family, targets, endings, warns):
    plan = plan_for(mixtures.save(family, tmp_path), targets=targets)
    assert {".".join(name.split(".")[-2:]) for name in plan.lora} == endings
    assert bool(plan.warnings) == warns


@pytest.mark.parametrize("option", [{"dora": True}, {"dropout": 0.1}])
def test_what_peft_could_not_load_is_refused(tmp_path, option):
    with pytest.raises(afinar.InputError, match=f"has --{next(iter(option))} and changes experts"):
        plan_for(mixtures.save("mixtral", tmp_path), **option)


def test_factors_for_another_number_of_experts_are_refused(tmp_path):
    other = mixtures.save("mixtral", tmp_path / "other", num_local_experts=4)
    from_peft(other, tmp_path / "adapter", target_modules=[], target_parameters=PARAMETERS)
    with pytest.raises(afinar.InputError, match="not factors of rank 4 for 6 experts"):
        afinar.load(f"{mixtures.save('mixtral', tmp_path / 'base')}+{tmp_path / 'adapter'}")


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "qwen3_moe"])
def test_qlora_holds_experts_as_bitsandbytes_would_and_routers_exactly(tmp_path, family):
    from bitsandbytes import functional

    base = mixtures.save(family, tmp_path / "base")
    _, network, adapter = partly_trained(base, tmp_path / "adapter", quantize_base="nf4")
    built = mixtures.loaded(base)
    for name, weight in built.model.layers.state_dict().items():
        if not name.endswith(("_proj", "_proj.weight")):
            continue
        if weight.ndim == 3 and family == "gpt_oss":
            weight = weight.mT
        elif name.endswith("gate_up_proj") and family == "qwen3_moe":
            weight = weight.view(12, -1, 64)
        for matrix in weight if weight.ndim == 3 else [weight]:
            packed = functional.quantize_4bit(
                matrix.reshape(-1, 64), blocksize=64, quant_type="nf4", compress_statistics=True
            )
            matrix.copy_(functional.dequantize_4bit(*packed).view(matrix.shape))
    expected = summed_loss(peft.PeftModel.from_pretrained(built, adapter)).item()
    unrounded = summed_loss(peft.PeftModel.from_pretrained(mixtures.loaded(base), adapter)).item()

    for each in (network, InferencePlan(afinar.load(adapter), FLOAT32).load()):
        assert abs(loss_of(each).item() - expected) < 0.05 * abs(unrounded - expected)


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs AVX2")
@pytest.mark.parametrize(("dtype", "low", "high"), [("int16", 1e-5, 3e-3), ("int8", 3e-3, 0.1)])
def test_experts_take_the_chosen_arithmetic(tmp_path, dtype, low, high):
    built = mixtures.model("granitemoe")
    network = build_network(afinar.load(tiny.save(built, tmp_path)), choose_compute("cpu", dtype))
    routed = torch.randn(40, 64), torch.randint(5, (40, 2)), torch.rand(40, 2)  # none for the last
    with torch.no_grad():
        ours, exact = (
            m.model.layers[0].block_sparse_moe.experts(*routed) for m in (network.module, built)
        )
    assert low < (ours - exact).norm() / exact.norm() < high


@pytest.mark.parametrize("family", ["granitemoe", "mixtral"])
def test_experts_that_only_run_stay_as_small_as_stored(tmp_path, family, monkeypatch):
    base = tiny.save(mixtures.model(family).bfloat16(), tmp_path / "base")
    held, frozen = [], experts.frozen
    monkeypatch.setattr(experts, "frozen", lambda *given: held.append(frozen(*given)) or held[-1])
    plan = InferencePlan(afinar.load(base), FLOAT32)
    loss = loss_of(plan.load()).item()

    assert loss == pytest.approx(summed_loss(mixtures.loaded(base)).item(), rel=1e-5)
    assert [type(each) for each in held] == 2 * 2 * 6 * [Compact]
    assert plan.weight_bytes < 1.3 * afinar.load(base).nbytes
