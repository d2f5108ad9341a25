import json
import subprocess
import sys

import pytest
import torch

from tests.support import tiny

_BOTH = """
import json, sys
import afinar
from afinar.checkpoint import jit
from afinar.kernels import ahead

def variants(run):
    return {(each.args[0].__name__, str(each.args[1])) for each in jit.compilations(run)}

def step():
    losses(network, pack(examples())).sum().backward()

from afinar.adapters.method import Method
from afinar.data.packing import pack
from afinar.training.plan import plan_model
from tests.support.networks import examples, losses

rehearsed = variants(ahead.rehearse)
network = plan_model(afinar.load(sys.argv[1]), Method(rank=16, dtype="int8"), 0).build()
print(json.dumps(sorted(variants(step) - rehearsed)))
"""


@pytest.mark.slow
@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs AVX2")
def test_helpers_compile_the_very_variants_that_a_training_step_calls(tmp_path):
    folder = tiny.save(tiny.model(num_attention_heads=4), tmp_path)
    assert json.loads(subprocess.check_output([sys.executable, "-c", _BOTH, folder])) == []
