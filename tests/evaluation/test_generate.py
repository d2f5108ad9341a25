from types import SimpleNamespace

import pytest
import torch
import transformers

import afinar
from afinar.data.chat import Chat
from afinar.generation.engine import Request
from afinar.generation.text import complete
from tests.support import rows, tiny


def test_generate_stops_at_the_end_token_or_says_that_it_was_cut(taught, cli):
    assert cli("generate", taught, "The world?").out == "green and blue\n"
    cut = cli("generate", taught, "The world?", "--max-tokens", 1)
    assert "green and blue".startswith(cut.out.strip())
    assert "cut off after 1 token." in cut.err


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


def test_the_answer_streams_a_token_at_a_time_and_json_stays_clean(taught, cli, capfd):
    pieces = []
    report = afinar.generate(taught, "The world?", on_text=pieces.append)
    tokenizer = tiny.tokenizer()
    assert pieces == [*map(tokenizer.decode, tokenizer.encode("green and blue")), ""]
    assert report.text == "green and blue"
    assert capfd.readouterr().out == ""
    assert cli("generate", taught, "The world?", "--json").json["text"] == "green and blue"


def test_a_character_that_spans_tokens_is_held_back_until_it_is_whole(base):
    chat, pieces = Chat.of(afinar.load(base)), []

    def run(requests):
        for token in chat.tokenizer.encode("é€!<|im_end|>"):
            requests[0].tokens.append(token)
            requests[0].stopped = token in chat.stop_tokens
            yield requests[0]

    complete(SimpleNamespace(run=run), chat, Request([1], 9), on_text=pieces.append)
    assert pieces == ["", "é", "", "", "€", "!", ""]


def test_sampling_equals_transformers_with_the_same_seed(base):
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(base), tiny.tokenizer()
    prompt = tokenizer.apply_chat_template(
        rows.chat("Hi"), add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    settings = {"temperature": 0.7, "top_p": 0.8}
    torch.manual_seed(5)
    drawn = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=True,
        top_k=0,
        max_new_tokens=12,
        **settings,
    )
    report = afinar.generate(base, "Hi", seed=5, max_tokens=12, **settings)
    assert report.text == tokenizer.decode(drawn[0, prompt.shape[1] :])
    with pytest.raises(afinar.InputError, match="seed: has no effect"):
        afinar.generate(base, "Hi", seed=5)
