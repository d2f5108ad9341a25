import pytest
import tokenizers

from afinar import InputError
from afinar.data.chat import Chat
from afinar.data.examples import encode_rows
from afinar.data.rows import Row, read_rows
from tests.support import tiny
from tests.support.rows import chat, write

FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[{{ m.content }}] "
    "{% else %}{{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
)
UNENDED = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def reader(template, adds_bos=False):
    tokenizer = tiny.tokenizer(chat_template=template)
    if adds_bos:
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
        )
    return Chat(tokenizer, [tokenizer.eos_token_id])


def encode(model, messages):
    return next(model.encode([Row(messages, "line 1")]))


def rows_of(folder, *conversations):
    return read_rows(write(folder / "rows", [{"messages": chat(*c)} for c in conversations]))


@pytest.mark.parametrize(
    ("template", "texts", "expected"),
    [
        (tiny.CHAT_TEMPLATE, ("red", "red", "dog", "a"), "red<|im_end|>a<|im_end|>"),
        (
            FORGETFUL,
            ("one", "hm</think>fox", "two", "ah</think>dog"),
            "fox<|im_end|>ah</think>dog<|im_end|>",
        ),
        (INSTRUCT, ("Who?", "  the dog\n"), " the dog <|im_end|>"),
        (UNENDED, ("Who?", "dog"), "dog<|im_end|>"),
        (None, ("Who? ", "the dog"), " the dog<|im_end|>"),
        (None, ("and th", "e dog"), " dog<|im_end|>"),
    ],
    ids=["turns", "rewritten turn", "trimmed", "no end token", "plain", "token spans the prompt"],
)
def test_the_answers_and_their_end_tokens_are_supervised(template, texts, expected):
    model = reader(template)
    tokens, supervised = encode(model, chat(*texts))
    assert model.tokenizer.decode(tokens[supervised]) == expected


@pytest.mark.parametrize("template", [INSTRUCT, None])
def test_there_is_exactly_one_bos_in_training_and_generation(template):
    model = reader(template, adds_bos=True)
    for tokens in (encode(model, chat("Who?", "dog"))[0].tolist(), model.prompt(chat("Who?"))):
        assert (tokens[0], tokens.count(1)) == (1, 1)


def test_tokens_are_transformers_own():
    model, messages = reader(tiny.CHAT_TEMPLATE), chat("the quick", "brown fox")
    expected = model.tokenizer.apply_chat_template(messages)["input_ids"]
    assert encode(model, messages)[0].tolist() == expected


def test_rows_beyond_the_limit_are_cut_or_dropped_and_counted(tmp_path):
    model = reader(None)
    texts = [("dog", " fox"), ("dog", " fox" * 20), ("dog" * 20, " fox")]
    data = encode_rows(rows_of(tmp_path, *texts), model, 12)
    assert (len(data.examples), data.cut, data.dropped) == (2, 1, 1)
    assert len(data.examples[1].tokens) == 12
    with pytest.raises(InputError, match="has any answer"):
        encode_rows(rows_of(tmp_path, texts[2]), model, 12)


def test_a_templates_refusal_names_the_row(tmp_path):
    model = reader("{{ raise_exception('no turns today') }}")
    with pytest.raises(InputError, match=r"line 1: .*no turns today"):
        encode_rows(rows_of(tmp_path, ("a", "b")), model, 12)


def test_answers_inside_a_prompt_or_of_weight_0_are_only_context(tmp_path):
    turns = chat("one", "fox", "two", "dog")
    weighted = [turns[0], turns[1] | {"weight": 0}, *turns[2:]]
    rows = [{"prompt": turns[:3], "completion": "dog"}, {"messages": weighted}]
    model = reader(tiny.CHAT_TEMPLATE)
    for row in read_rows(write(tmp_path / "rows", rows)):
        tokens, supervised = encode(model, row.messages)
        assert model.tokenizer.decode(tokens[supervised]) == "dog<|im_end|>"
