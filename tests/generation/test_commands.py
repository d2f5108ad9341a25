"""`generate` on lists and files, and `chat`."""

import json
import os
import shutil
import sys
from pathlib import Path

import peft
import pexpect
import pytest
import torch
import transformers

import afinar
from afinar.generation.journal import Journal
from afinar.kernels.cpu.compact import Compact
from tests.support import rows, tiny

PROMPTS = [tiny.TEXT[: 5 + 9 * n] for n in range(7)]


def greedy(model, conversation, tokens=8):
    tokenizer = tiny.tokenizer()
    conversation = rows.chat(conversation) if isinstance(conversation, str) else conversation
    prompt = tokenizer.apply_chat_template(conversation, add_generation_prompt=True)["input_ids"]
    written = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=tokens)
    return tokenizer.decode(written[0, len(prompt) :]).removesuffix("<|im_end|>")


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_adapter_on_narrow_weights_answers_as_peft_does_in_float32(tmp_path, family):
    base = tiny.save(tiny.model(family, tie_word_embeddings=False).bfloat16(), tmp_path / "base")
    wide = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    config = peft.LoraConfig(
        r=3, lora_alpha=5, target_modules="all-linear", init_lora_weights=False
    )
    theirs = peft.get_peft_model(wide, config).eval()
    theirs.save_pretrained(tmp_path / "adapter")

    generator = afinar.Generator(tmp_path / "adapter", batch_size=3)
    held = [each.frozen for each in generator._network.modules() if hasattr(each, "frozen")]
    assert any(isinstance(each.weight, Compact) for each in held)
    assert {type(each).__name__ for each in held} == {"_Updated"}
    asked = [*PROMPTS, rows.chat("Hi", "Hello", "And then?")]
    expected = [greedy(theirs, prompt) for prompt in asked]
    assert [answer.text for answer in generator.generate(asked, max_tokens=8)] == expected
    assert generator.generate(asked[-1], max_tokens=8).text == expected[-1]


@pytest.mark.parametrize(
    "record",
    [
        lambda prompt: {"id": 1, "question": prompt},
        lambda prompt: {"prompt": prompt, "completion": "Unused."},
        lambda prompt: {"prompt": prompt, "chosen": "Yes.", "rejected": "No."},
        lambda prompt: {"messages": rows.chat(prompt)},
        lambda prompt: {"messages": rows.chat(prompt, "Unused.")},
    ],
)
def test_any_layout_is_answered_in_order_with_its_columns(base, tmp_path, record):
    records, model = [*map(record, PROMPTS[:3])], tiny.model()
    data = rows.write(tmp_path / "rows.jsonl", records)
    afinar.generate(base, data=data, output=tmp_path / "out.jsonl", max_tokens=8, batch_size=2)
    added = [{"text": greedy(model, p), "tokens": 8, "finished": False} for p in PROMPTS[:3]]
    assert lines(tmp_path / "out.jsonl") == [a | b for a, b in zip(records, added, strict=True)]


def test_a_column_called_text_is_kept(cli, base, tmp_path):
    (data := tmp_path / "prompts.txt").write_text("The fox?\r\nThe dog?\r\n")
    done = cli("generate", base, "--data", data, "-o", tmp_path / "out.jsonl", "--max-tokens", 2)
    assert [row["input_text"] for row in lines(tmp_path / "out.jsonl")] == ["The fox?", "The dog?"]
    assert "so the input's is input_text" in done.err


def test_a_killed_job_goes_on_with_the_same_samples(base, tmp_path, monkeypatch):
    job = {"data": [{"prompt": PROMPTS[0]}] * 7, "temperature": 1.5, "max_tokens": 6}
    afinar.generate(base, **job, output=tmp_path / "whole.jsonl")
    add = Journal.add

    def add_three(journal, *answer):
        if len(journal.offsets) == 3:
            raise KeyboardInterrupt
        add(journal, *answer)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Journal, "add", add_three)
        afinar.generate(base, **job, output=tmp_path / "out.jsonl", batch_size=2)
    with (tmp_path / "out.jsonl.run/answers.jsonl").open("a") as file:
        file.write('{"row": 3, "text": "half a li')
    with pytest.raises(afinar.InputError, match="seed: 0 against 1"):
        afinar.generate(base, **job, output=tmp_path / "out.jsonl", seed=1)
    assert afinar.generate(base, **job, output=tmp_path / "out.jsonl").rows_resumed == 3
    assert lines(tmp_path / "out.jsonl") == lines(tmp_path / "whole.jsonl")
    assert len({row["text"] for row in lines(tmp_path / "out.jsonl")}) == 7
    assert not (tmp_path / "out.jsonl.run").exists()


def test_a_journal_of_version_1_is_read(base, tmp_path):
    (tmp_path / "out.jsonl.run").mkdir()
    sample = Path(__file__).parent / "data/answers-v1.jsonl"
    shutil.copy(sample, tmp_path / "out.jsonl.run/answers.jsonl")
    afinar.generate(base, data=[{"prompt": "Hi"}] * 2, output=tmp_path / "out.jsonl", max_tokens=8)
    assert [row["text"] for row in lines(tmp_path / "out.jsonl")] == [
        greedy(tiny.model(), "Hi"),
        "Hé",
    ]


def test_a_conversation_has_a_history_until_it_is_reset(base):
    model = tiny.model()
    first = greedy(model, "Hi")
    kept = afinar.chat(base, turns=["The dog?", "/reset", "Hi", "And?"], max_tokens=8).messages
    assert kept == rows.chat("Hi", first, "And?", greedy(model, rows.chat("Hi", first, "And?")))


@pytest.mark.slow
def test_in_a_terminal_ctrl_c_ends_only_the_answer(tmp_path):
    endless = tiny.model(max_position_embeddings=10**6, tie_word_embeddings=False)
    with torch.no_grad():
        endless.lm_head.weight.zero_()  # so that it writes token 0 for ever
    words = ["-m", "afinar", "chat", str(tiny.save(endless, tmp_path)), "--max-tokens", "900000"]
    environment = os.environ | {"TERM": "xterm"}
    terminal = pexpect.spawn(sys.executable, words, timeout=600, encoding="utf-8", env=environment)
    try:
        for typed in ("Hello", "Again"):
            terminal.expect_exact("\n> ")
            terminal.sendline(typed)
            terminal.expect_exact("<|endoftext|><|endoftext|>")
            terminal.sendintr()
            terminal.expect_exact("The answer was interrupted.")
        terminal.expect_exact("\n> ")
        terminal.sendline("/reset")
        terminal.expect_exact("The conversation starts again.")
        terminal.expect_exact("\n> ")
        terminal.sendeof()
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 0
    finally:
        terminal.close(force=True)


def test_a_qlora_adapter_runs_on_packed_weights_as_its_folded_copy_does(base, tmp_path):
    data, adapter = rows.colours(tmp_path / "rows.jsonl"), tmp_path / "adapter"
    afinar.train(
        base, data=data, output=adapter, steps=2, lr=0.01, quantize_base="nf4", dtype="float32"
    )
    afinar.save(adapter, tmp_path / "folded")
    folded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "folded")
    generator = afinar.Generator(adapter)
    assert generator._network.layers[0].down.frozen.weight._panels.bits == 4
    assert generator.generate("Hi", max_tokens=8).text == greedy(folded, "Hi")
