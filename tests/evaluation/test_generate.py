import pytest
import torch
import transformers

import afinar
from afinar.generation.engine import Engine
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


def test_half_a_character_or_a_stop_string_is_held_back(base, monkeypatch):
    generator, pieces = afinar.Generator(base), []

    def run(self, requests):
        [request] = requests
        for token in tiny.tokenizer().encode("é€!?!!x"):
            request.tokens.append(token)
            yield request
            if request.is_done:
                return

    monkeypatch.setattr(Engine, "run", run)
    answer = generator.generate("Say it", stop="!!", on_text=pieces.append)
    assert pieces == ["", "é", "", "", "€", "", "!?", "", ""]
    assert (answer.text, answer.tokens, answer.finished) == ("é€!?", 9, True)


@pytest.mark.parametrize("cut", [{"top_p": 0.8}, {"top_k": 4}, {"min_p": 0.3, "top_p": 0.9}])
def test_sampling_equals_transformers_with_the_same_seed(base, cut):
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(base), tiny.tokenizer()
    prompt = tokenizer.apply_chat_template(
        rows.chat("Hi"), add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    settings = {"temperature": 0.7} | cut
    torch.manual_seed(5)
    drawn = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=True,
        max_new_tokens=12,
        **{"top_k": 0} | settings,
    )
    report = afinar.generate(base, "Hi", seed=5, max_tokens=12, **settings)
    assert report.text == tokenizer.decode(drawn[0, prompt.shape[1] :])
    with pytest.raises(afinar.InputError, match="seed: has no effect"):
        afinar.generate(base, "Hi", seed=5)
