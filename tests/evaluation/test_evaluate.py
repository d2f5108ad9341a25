import pytest
import torch
import transformers

import afinar
from tests.support import rows, tiny


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A model that knows the colours."""
    folder = tmp_path_factory.mktemp("taught")
    base = tiny.save(tiny.model(initializer_range=0.2, pad_token_id=None), folder / "base")
    data = rows.colours(folder / "colours.jsonl")
    afinar.train(base, data=data, output=folder / "adapter", steps=60, lr=0.01, dtype="float32")
    afinar.save(folder / "adapter", folder / "model")
    return folder / "model"


def test_scores_equal_transformers_loss_and_greedy_answers(taught, tmp_path, cli):
    pairs = [*rows.COLOURS[:2], ("world", "green"), ("dog", "brown fox"), ("sky", "red")]
    chats = [rows.chat(f"The {thing}?", colour) for thing, colour in pairs]
    data = rows.write(tmp_path / "test.jsonl", [{"messages": messages} for messages in chats])
    report = cli("eval", taught, "--data", data, "--show", 3, "--json").json

    model = transformers.AutoModelForCausalLM.from_pretrained(taught)
    tokenizer, total, count, answers = tiny.tokenizer(), 0, 0, []
    for question, answer in chats:
        prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
        wanted = tokenizer.encode(answer["content"] + "<|im_end|>")
        labels = torch.tensor([[-100] * len(prompt) + wanted])
        total += model(torch.tensor([prompt + wanted]), labels=labels).loss.item() * len(wanted)
        count += len(wanted)
        written = model.generate(torch.tensor([prompt]), max_new_tokens=20)[0, len(prompt) :]
        answers.append(tokenizer.decode(written, skip_special_tokens=True))

    [result] = report["models"]
    assert answers == ["blue", "red", "green and blue", "brown", "blue"]
    assert result["scores"][0]["exact_match"] == 2 / 5
    assert result["scores"][0]["loss"] == pytest.approx(total / count, rel=1e-4)
    assert result["answers"] == answers[:3]
    assert report["questions"][2] == {"prompt": "The world?", "expected": "green"}


def test_the_table_has_a_row_for_each_model(taught, base, cli):
    data = taught.parent / "colours.jsonl"
    lines = cli("eval", base, taught, "--data", data, "--ask", "The fox?").out.splitlines()
    assert [line.split()[:2] for line in lines[3:5]] == [[str(base), "0%"], [str(taught), "100%"]]
    assert lines[-1].split() == [str(taught), "red"]


def test_generate_stops_at_the_end_token_or_says_that_it_was_cut(taught, cli):
    assert cli("generate", taught, "The world?").out == "green and blue\n"
    cut = cli("generate", taught, "The world?", "--max-tokens", 1)
    assert "green and blue".startswith(cut.out.strip())
    assert "cut off after 1 tokens" in cut.err


def test_a_gguf_file_answers_as_its_source_does(taught, tmp_path):
    afinar.save(afinar.quantize(taught, "q8_0"), tmp_path / "model.gguf")
    assert afinar.generate(tmp_path / "model.gguf", "The dog?").text == "brown"


@pytest.mark.parametrize(
    ("name", "content", "culprit"),
    [
        ("tokenizer.json", b'{"model":', "tokenizer"),
        ("config.json", b'{"model_type": "llama", "num_attention_heads": 7}', "config"),
    ],
)
def test_a_file_that_transformers_rejects_is_named(base, name, content, culprit):
    model = afinar.load(base)
    broken = afinar.Checkpoint(model.tensors, model.files.replacing({name: content}))
    with pytest.raises(afinar.InputError, match=f"cannot load the model's {culprit}"):
        afinar.generate(broken, "Hello")
