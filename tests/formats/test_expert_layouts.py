"""A mixture is the same model whichever way its experts are stored."""

import peft
import pytest
import torch

import afinar
from tests.nn.test_experts import PARAMETERS, from_peft
from tests.support import mixtures, tiny


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
@pytest.mark.parametrize("fused_first", [False, True])
def test_models_that_differ_in_layout_are_merged_and_compared(tmp_path, family, fused_first):
    first = mixtures.save(family, tmp_path / "first", fused=fused_first)
    second = mixtures.save(family, tmp_path / "second", fused=not fused_first, seed=1)
    report = afinar.save(
        afinar.merge([first, second], method="linear", weights=[0.25, 0.75]), tmp_path / "merged"
    )
    a, b = (mixtures.loaded(each).state_dict() for each in (first, second))

    expected = {name: 0.25 * a[name] + 0.75 * b[name] for name in a}
    torch.testing.assert_close(mixtures.loaded(tmp_path / "merged").state_dict(), expected)
    assert tiny.weights(tmp_path / "merged").keys() == tiny.weights(first).keys()
    assert any("experts were laid out as" in line for line in report.warnings)
    same = mixtures.save(family, tmp_path / "same", fused=not fused_first)
    assert not afinar.diff(first, same).differs
    assert afinar.diff(first, second).differs


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "gpt_oss"])
def test_a_change_to_experts_is_extracted_for_peft(tmp_path, family):
    base = mixtures.save(family, tmp_path / "base")
    live = from_peft(base, tmp_path / "a", target_modules=["q_proj"], target_parameters=PARAMETERS)
    tuned = live.merge_and_unload()
    for name, weight in tuned.named_parameters():
        weight.data *= 1.5 if name.endswith(("gate.weight", "router.weight")) else 1
    tiny.save(tuned, tmp_path / "tuned", save_original_format=False)
    adapter = tmp_path / "adapter"
    report = afinar.extract(
        tmp_path / "tuned", output=adapter, base=base, rank=4, save_modules=True
    )

    assert report.energy_kept == pytest.approx(1, abs=1e-4)
    theirs = peft.PeftModel.from_pretrained(mixtures.loaded(base), adapter)
    for each in (theirs, afinar.to_transformers(adapter)):
        torch.testing.assert_close(tiny.logits(each), tiny.logits(tuned), atol=1e-3, rtol=1e-3)
