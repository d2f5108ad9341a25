"""SmolLM2-360M into a GGUF file and out again. The peers do not sync, so neither does afinar."""

import subprocess

from benchmarks.converter import converter_command
from benchmarks.harness import Contender, Setup
from benchmarks.tools import AFINAR, peer_program

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_THROUGH_TRANSFORMERS = """
import sys
from safetensors.torch import save_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GgufConfig
folder, name, output = sys.argv[1:]
AutoTokenizer.from_pretrained(folder, gguf_file=name).save_pretrained(output)
model = AutoModelForCausalLM.from_pretrained(
    folder, gguf_file=name, dtype="bfloat16", quantization_config=GgufConfig(dequantize=True)
)
model.config.save_pretrained(output)
save_model(model, f"{output}/model.safetensors")  # save_pretrained refuses a model from GGUF
"""


def to_gguf(setup: Setup) -> list[Contender]:
    model, output = setup.hub_model(MODEL), setup.output / "model.gguf"
    theirs = [*converter_command(), model, "--outfile", output, "--outtype", "bf16"]
    return [
        Contender("afinar", [[*AFINAR, "convert", model, "-o", output, "--no-sync"]], warm_up=True),
        Contender("convert_hf_to_gguf.py", [theirs]),
    ]


def from_gguf(setup: Setup) -> list[Contender]:
    source, output = setup.work / "smollm2-360m-q8_0.gguf", setup.output / "model"
    if not source.exists():
        make = [*converter_command(), setup.hub_model(MODEL), "--outfile", source]
        subprocess.run([*make, "--outtype", "q8_0"], check=True, capture_output=True)
    ours = [*AFINAR, "convert", source, "-o", output, "--dtype", "bfloat16", "--no-sync"]
    theirs = [peer_program("python"), "-c", _THROUGH_TRANSFORMERS, setup.work, source.name, output]
    return [
        Contender("afinar", [ours], warm_up=True),
        Contender("transformers, load and save", [theirs]),
    ]


CASES = {"to-gguf": to_gguf, "from-gguf": from_gguf}
