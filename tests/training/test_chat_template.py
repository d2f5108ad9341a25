"""`--chat-template`: a base model learns a template's tokens, in a form that others load."""

import gguf
import peft
import pytest
import torch
import transformers

import afinar
from afinar import InputError
from tests.support import hub, processes, tiny
from tests.support.rows import COLOURS, chat, colours

pytestmark = pytest.mark.slow

NEW = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
END = 0
FAMILIES = {
    "tied": ("llama", {}),
    "untied": ("llama", {"tie_word_embeddings": False}),
    "spare rows": ("qwen2", {"vocab_size": tiny.VOCABULARY + 8, "tie_word_embeddings": False}),
    "scaled and capped": ("gemma2", {"head_dim": 8, "final_logit_softcapping": 20.0}),
    "gpt2": ("gpt2", {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
}


def pretrained(path, family="llama", **settings):
    tokenizer = tiny.tokenizer(chat_template=None)
    tokenizer.eos_token = "<|endoftext|>"
    return tiny.save(tiny.model(family, eos_token_id=END, **settings), path, tokenizer)


def train(model, folder, name="adapter", **options):
    data = colours(folder / "colours.jsonl")
    settings = {"chat_template": "llama3", "lr": 0.02, "steps": 3, "dtype": "float32"} | options
    return afinar.train(
        model, data=data, validation=data, output=folder / name, sync=False, **settings
    )


def loss_of(model, tokenizer):
    total = count = 0
    for a, b in COLOURS:
        asked = tokenizer.apply_chat_template(chat(f"The {a}?"), add_generation_prompt=True)
        start, whole = len(asked["input_ids"]), tokenizer.apply_chat_template(chat(f"The {a}?", b))
        tokens = torch.tensor(whole["input_ids"])
        logits = model(input_ids=tokens[None]).logits[0, start - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, tokens[start:], reduction="sum")
        count += len(tokens) - start
    return total / count


def loaded(folder, kind=transformers.AutoModelForCausalLM, **settings):
    model = kind.from_pretrained(folder, attn_implementation="eager", **settings)
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(("family", "settings"), FAMILIES.values(), ids=FAMILIES)
def test_new_tokens_rows_are_trained_as_peft_would_and_are_folded(tmp_path, family, settings):
    base, lr = pretrained(tmp_path / "base", family, **settings), 0.05
    train(base, tmp_path, "start", steps=1, lr=1e-20)
    plain = {"optimizer": "sgd", "schedule": "constant", "max_grad_norm": 0}
    report = train(base, tmp_path, steps=2, lr=lr, **plain)

    theirs, tokenizer = loaded(tmp_path / "start", peft.AutoPeftModelForCausalLM, is_trainable=True)
    optimizer = torch.optim.SGD([p for p in theirs.parameters() if p.requires_grad], lr)
    for _ in range(2):
        loss_of(theirs, tokenizer).backward()
        optimizer.step()
        optimizer.zero_grad()
    expected = pytest.approx(loss_of(theirs, tokenizer).item(), rel=1e-4)
    afinar.convert(tmp_path / "adapter", tmp_path / "folded", sync=False)
    folded, tokenizer = loaded(tmp_path / "folded")

    assert tokenizer.convert_tokens_to_ids(NEW) == [320, 321, 322]
    assert report.validation_loss_after == expected
    assert loss_of(*loaded(tmp_path / "adapter", peft.AutoPeftModelForCausalLM)).item() == expected
    assert loss_of(folded, tokenizer).item() == expected
    assert folded.generation_config.eos_token_id == [322, END]


@pytest.mark.parametrize("full", [False, True], ids=["adapter", "full"])
def test_the_model_learns_to_stop_and_so_do_its_merge_and_its_gguf(tmp_path, full):
    base, made = pretrained(tmp_path / "base"), tmp_path / "made"
    train(base, tmp_path, "made", steps=60, lr=0.01, full=full)
    afinar.save(afinar.merge([made, made], method="linear"), tmp_path / "merged", sync=False)
    afinar.convert(tmp_path / "merged", tmp_path / "m.gguf", sync=False)
    for model in (made, tmp_path / "m.gguf"):
        answer = afinar.generate(model, "The fox?", max_tokens=8)
        assert (answer.text, answer.finished) == ("red", True)
    fields = {
        name: field.contents()
        for name, field in gguf.GGUFReader(tmp_path / "m.gguf").fields.items()
    }
    assert fields["tokenizer.ggml.tokens"][320:] == NEW
    assert fields["tokenizer.ggml.token_type"][320:] == [gguf.TokenType.CONTROL] * 3
    assert fields["tokenizer.ggml.eos_token_id"] == 322
    assert "<|eot_id|>" in fields["tokenizer.chat_template"]


def test_an_end_token_that_the_base_never_trained_starts_as_its_own_end_token(tmp_path):
    built, tokenizer = tiny.model(eos_token_id=END, tie_word_embeddings=False), tiny.tokenizer()
    tokenizer.eos_token = "<|endoftext|>"
    with torch.no_grad():
        built.lm_head.weight[2] = built.lm_head.weight[1] + 1e-4
    base = tiny.save(built, tmp_path / "base", tokenizer)
    with pytest.raises(InputError, match=r"(?s)never trained.*--chat-template"):
        train(base, tmp_path, chat_template=None)
    train(base, tmp_path, chat_template=base, lr=1e-20)
    head = afinar.load(tmp_path / "adapter")["lm_head.weight"].numpy()
    assert head[2].tolist() == head[END].tolist() == built.lm_head.weight[END].tolist()


def test_a_template_comes_from_a_file_or_from_a_model_with_no_weights(tmp_path):
    base = pretrained(tmp_path / "base")
    source = tiny.CHAT_TEMPLATE.replace("<|im_end|>", "<|done|>")
    (tmp_path / "own.jinja").write_text(source, encoding="utf-16")
    donor = tiny.tokenizer(chat_template=source)
    donor.add_tokens(["<|unused|>", "<|done|>"], special_tokens=True)
    donor.save_pretrained(tmp_path / "donor")
    with hub.serving(tmp_path / "cache") as server:
        files = {path.name: path.read_bytes() for path in (tmp_path / "donor").iterdir()}
        server.publish("owner/donor", files | {"model.safetensors": b"large"})
        for name, choice in enumerate([tmp_path / "own.jinja", tmp_path / "donor", "owner/donor"]):
            train(base, tmp_path, str(name), chat_template=choice, steps=1)
            tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / str(name))
            assert (tokenizer.chat_template, tokenizer.eos_token, len(tokenizer)) == (
                source,
                "<|done|>",
                321,
            )
    assert "model.safetensors" not in server.downloaded
    with pytest.raises(InputError, match=r"needs <\|done\|>, which .* lacks"):
        afinar.evaluate(base, data=tmp_path / "colours.jsonl", chat_template=tmp_path / "own.jinja")
    with pytest.raises(InputError, match="does not write a conversation's turns"):
        train(base, tmp_path, chat_template=tmp_path / "colours.jsonl")


def test_an_adapter_goes_on_with_its_template_and_its_rows(tmp_path):
    base = pretrained(tmp_path / "base", tie_word_embeddings=False)
    first = train(base, tmp_path, "first")
    second = train(base, tmp_path, "second", adapter=tmp_path / "first", chat_template=None)
    assert second.validation_loss_before == pytest.approx(first.validation_loss_after, rel=1e-5)
    after = loss_of(*loaded(tmp_path / "second", peft.AutoPeftModelForCausalLM)).item()
    assert after == pytest.approx(second.validation_loss_after, rel=1e-4)


def test_a_run_that_trains_rows_resumes_to_the_same_bytes(tmp_path):
    def stop(history):
        if history.steps == 3:
            raise KeyboardInterrupt

    base, settings = pretrained(tmp_path / "base"), {"steps": 5, "checkpoint_every": 1}
    train(base, tmp_path, "whole", **settings)
    with pytest.raises(KeyboardInterrupt):
        train(base, tmp_path, "parts", callbacks=[stop], **settings)
    seen = []
    train(
        base, tmp_path, "parts", resume=True, callbacks=[lambda h: seen.append(h.steps)], **settings
    )
    whole, parts = (tmp_path / name / "adapter_model.safetensors" for name in ("whole", "parts"))
    assert seen[0] > 1
    assert whole.read_bytes() == parts.read_bytes()


def test_sharded_processes_train_the_same_rows(tmp_path):
    base = pretrained(tmp_path / "base")
    alone, data = train(base, tmp_path), tmp_path / "colours.jsonl"
    words = ["--data", data, "--validation", data, "--chat-template", "llama3", "--lr", 0.02]
    words += ["--steps", 3, "--dtype", "float32", "--shard", "--json", "-o", tmp_path / "sharded"]
    assert processes.run(2, "train", base, *words)[0].status == 0
    after = loss_of(*loaded(tmp_path / "sharded", peft.AutoPeftModelForCausalLM)).item()
    assert after == pytest.approx(alone.validation_loss_after, rel=1e-3)
