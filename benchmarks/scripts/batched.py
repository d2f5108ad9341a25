"""Random prompts of 96 tokens, each continued for a fixed number. Prints new tokens per second.

`tokens_per_second` counts the prompts' time too, and `after_prompts` does not.
"""

import json
import os
import random
import subprocess
import sys
import time

PROMPT = 96
tool, model, rows, new, setting = *sys.argv[1:3], int(sys.argv[3]), int(sys.argv[4]), sys.argv[5]
prompts = [random.Random(row).sample(range(100, 40_000), PROMPT) for row in range(rows)]


def afinar():
    import afinar
    from afinar.generation.engine import Engine, Request
    from afinar.nn.inference import InferencePlan
    from afinar.nn.precision import choose_compute

    network = InferencePlan(afinar.load(model), choose_compute("cpu", setting)).load()
    list(Engine(network, [], 5).run(Request([row], 2) for row in range(5)))  # loads the kernels
    requests, read = [Request(prompt, new) for prompt in prompts], None
    started = time.perf_counter()
    for _ in Engine(network, [], rows).run(requests):
        if not read and requests[-1].tokens:
            read = time.perf_counter(), sum(len(each.tokens) for each in requests)
    ended = time.perf_counter()
    return ended - started, (rows * new - read[1]) / (ended - read[0])


def transformers():
    import torch
    import transformers

    module = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=setting)
    times = []

    def note(tokens, scores):
        times.append(time.perf_counter())
        return scores

    settings = {"do_sample": False, "min_new_tokens": new, "max_new_tokens": new}
    started = time.perf_counter()
    module.generate(torch.tensor(prompts), logits_processor=[note], **settings)
    return times[-1] - started, rows * (new - 1) / (times[-1] - times[0])


def llama():
    words = [setting, "-m", model, "-npp", PROMPT, "-ntg", new, "-npl", rows, "-c", 256 * rows]
    words += ["-t", len(os.sched_getaffinity(0)), "--output-format", "jsonl"]
    printed = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=True)
    [line] = [
        line for line in (printed.stdout + printed.stderr).splitlines() if '"speed_tg"' in line
    ]
    found = json.loads(line[line.index("{") :])
    return found["t"], found["speed_tg"]


seconds, after_prompts = {"afinar": afinar, "transformers": transformers, "llama": llama}[tool]()
print(json.dumps({"tokens_per_second": rows * new / seconds, "after_prompts": after_prompts}))
