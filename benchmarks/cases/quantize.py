"""From a bf16 folder to a quantized GGUF file, beside llama.cpp's converter and llama-quantize."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.converter import converter_command
from benchmarks.harness import Command, Contender, Setup
from benchmarks.native_llama import fastest_program, native_program
from benchmarks.tools import AFINAR

LAYERS_FOR_350M, LAYERS_FOR_3500M = 22, 253
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def random_llama(setup: Setup, layers: int) -> Path:
    path = setup.work / f"random-llama-{layers}"
    if not path.exists():
        donor = setup.hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
        command = [sys.executable, "-m", "benchmarks.random_llama", donor, path, str(layers)]
        subprocess.run(command, check=True)
    return path


def afinar(model: Path, kind: str, setup: Setup) -> Command:
    # The peers do not wait for the disk either.
    return [*AFINAR, "quantize", model, "-o", setup.output / "a.gguf", "--type", kind, "--no-sync"]


def convert(model: Path, kind: str, output: Path) -> Command:
    return [*converter_command(), model, "--outtype", kind, "--outfile", output]


def llama_quantize(source: Path, kind: str, setup: Setup) -> Command:
    threads = str(os.cpu_count())
    return [fastest_program("llama-quantize"), source, setup.output / "l.gguf", kind, threads]


def q4_k_m(setup: Setup) -> list[Contender]:
    model = random_llama(setup, LAYERS_FOR_350M)
    converted, between = model.with_suffix(".gguf"), setup.output / "bf16.gguf"
    if not converted.exists():
        subprocess.run(convert(model, "bf16", converted), check=True, capture_output=True)
    both = [convert(model, "bf16", between), llama_quantize(between, "q4_k_m", setup)]
    return [
        Contender("afinar", [afinar(model, "q4_k_m", setup)], warm_up=True),
        Contender("llama-quantize alone", [llama_quantize(converted, "q4_k_m", setup)]),
        Contender("convert_hf_to_gguf.py, then llama-quantize", both),
    ]


def experts(setup: Setup) -> list[Contender]:
    model, between = setup.hub_model(MIXTURE), setup.output / "bf16.gguf"
    both = [convert(model, "bf16", between), llama_quantize(between, "q4_k_m", setup)]
    return [
        Contender("afinar", [afinar(model, "q4_k_m", setup)], warm_up=True),
        Contender("convert_hf_to_gguf.py, then llama-quantize", both, once=True),
    ]


def q8_0(setup: Setup) -> list[Contender]:
    model = random_llama(setup, LAYERS_FOR_350M)
    return [
        Contender("afinar", [afinar(model, "q8_0", setup)], warm_up=True),
        Contender("convert_hf_to_gguf.py", [convert(model, "q8_0", setup.output / "c.gguf")]),
    ]


def memory(setup: Setup) -> list[Contender]:
    """The same command on ten times the weights. It needs 10 GB of disk."""
    small, large = (random_llama(setup, layers) for layers in (LAYERS_FOR_350M, LAYERS_FOR_3500M))
    return [
        Contender("afinar, 350M weights", [afinar(small, "q4_k_m", setup)], warm_up=True),
        Contender("afinar, 3.5B weights", [afinar(large, "q4_k_m", setup)], once=True),
    ]


def calibrated(size: str, windows: int, setup: Setup) -> list[Contender]:
    """Both take windows of 512 tokens. llama.cpp is spared the conversion and the perplexity."""
    model = setup.hub_model(f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    text, work = setup.data_file("wikitext2-valid.txt"), setup.work / f"calibrate-{size}"
    converted, opening = work / "exact.gguf", work / "opening.txt"
    if not opening.exists():
        command = [sys.executable, "-m", "benchmarks.calibration_quality", model, text]
        subprocess.run([*command, "--work", work], check=True)
    matrix = setup.output / "imatrix.gguf"
    measure = [native_program("llama-imatrix"), "-m", converted, "-f", text, "-o", matrix]
    measure += ["-c", "512", "--chunks", str(windows), "--no-ppl", "-t", str(os.cpu_count())]
    program, *words = llama_quantize(converted, "q4_k_m", setup)
    sample = "--calibrate", opening, "--calibration-tokens", str(512 * windows)
    return [
        Contender("afinar", [[*afinar(model, "q4_k_m", setup), *sample]], warm_up=True),
        Contender(
            "llama-imatrix, then llama-quantize", [measure, [program, "--imatrix", matrix, *words]]
        ),
    ]


CASES = {
    "quantize-q4_k_m": q4_k_m,
    "quantize-experts": experts,
    "quantize-q8_0": q8_0,
    "quantize-memory": memory,
    "calibrate-135m": partial(calibrated, "135M", 32),
    "calibrate-360m": partial(calibrated, "360M", 32),
    "calibrate-1.7b": partial(calibrated, "1.7B", 8),
}
