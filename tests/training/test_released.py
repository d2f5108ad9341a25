"""Runs that version 0.1 began."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import afinar
from tests.architectures.examples import edit
from tests.support import rows, tiny

RUN = {"steps": 4, "batch_size": 2, "rank": 1, "targets": ["c_attn"], "lr": 0.05, "device": "cpu"}
LOSSES = [5.976931095123291, 5.846983432769775, 5.496087074279785, 5.363684177398682]
"""What 0.1 gave for the whole run."""


def inputs(folder):
    """A GPT-2, for which that version's `auto` was float32. Its weights need no random numbers."""
    built = tiny.model("gpt2", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    for index, weight in enumerate(built.parameters()):
        waves = (np.arange(weight.numel()) ** 2 * 7 + index) % 1009 / 4096 - 0.125
        weight.data = torch.from_numpy(waves).float().view_as(weight) + (weight.ndim == 1) / 2
    model = tiny.save(built, folder / "base")
    edit(model / "config.json", transformers_version="5.27.1")  # as the sample's model had it
    return {"model": model, "data": rows.colours(folder / "rows.jsonl")}


def test_a_checkpoint_resumes_with_the_same_losses(tmp_path):
    (tmp_path / "out.run").mkdir()
    sample = Path(__file__).parent / "data/train-v1.safetensors"  # from after step 2
    shutil.copy(sample, tmp_path / "out.run/checkpoint.safetensors")
    report = afinar.train(**inputs(tmp_path), **RUN, output=tmp_path / "out", resume=True)
    assert report.dtype == "float32"
    assert report.losses[:2] == tuple(LOSSES[:2])
    assert report.losses == pytest.approx(LOSSES, rel=1e-5)
