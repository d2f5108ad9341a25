"""The trained tokens are those that the model must write, ⟦marked so⟧ in what is expected."""

import itertools

import pytest
import tokenizers

from afinar import InputError
from afinar.data.chat import Chat
from afinar.data.examples import encode_rows
from afinar.data.prompting import Style
from afinar.data.rows import Columns, read_rows
from afinar.data.templates import Template
from tests.support import tiny
from tests.support.rows import CALL, TOOLS, chat

START, END = 1, 2


def template(turn="{{ m.content }}", prompt="", end="<|im_end|>", top=""):
    """Turns that open with U:, A: and the like."""
    return (
        top + "{% for m in messages %}{{ m.role[0] | upper }}:" + turn + end + "{% endfor %}"
        "{% if add_generation_prompt %}A:" + prompt + "{% endif %}"
    )


PLAIN = template()
LISTS_TOOLS = "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
CALLS = (
    "{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<{{ c.function.arguments | tojson }}{{ c.function.name }}>{% endfor %}"
)
CALLING = template(CALLS, top=LISTS_TOOLS)
THOUGHT = "<think>{{ m.reasoning_content }}</think>"
FORGETFUL = template(
    "{% if loop.last and m.role == 'assistant' %}" + THOUGHT + "{% endif %}{{ m.content }}"
)
STRIPPING = template("{{ m.content.split('</think>') | last }}", prompt="<think>\n\n")
SWITCHED = template(
    "{% if m.role == 'assistant' %}" + THOUGHT + "{% endif %}{{ m.content }}",
    prompt="<think>{% if not enable_thinking %}</think>{% endif %}",
)
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[{{ m.content }}]"
    "{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
)
OPENED = (
    "{% for m in messages %}{{ '<|im_end|>' if m.role == 'user' else '<|im_start|>' }}"
    "{{ m.content }}{% endfor %}{% if add_generation_prompt %}<|im_start|>{% endif %}"
)
LAST_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}["
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    "{{ m.content }}]{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)


def reader(source, around=None, stops=(END,), **style):
    tokenizer = tiny.tokenizer(chat_template=source)
    if around:
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single=around, special_tokens=[("<|im_start|>", START), ("<|im_end|>", END)]
        )
    return Chat(tokenizer, list(stops), style=Style(**style))


def encode(model, messages, limit=100_000, **columns):
    return encode_rows(read_rows([{"messages": messages, **columns}]), model, limit)


def marked(model, data):
    """Each sequence, with $ for <|im_end|>."""

    def runs(example):
        pairs = zip(example.supervised, example.tokens, strict=True)
        for is_trained, run in itertools.groupby(pairs, lambda pair: pair[0]):
            text = model.tokenizer.decode([token for _, token in run])
            yield f"⟦{text}⟧" if is_trained else text

    return ["".join(runs(example)).replace("<|im_end|>", "$") for example in data.examples]


def said(content, **more):
    return {"role": "assistant", "content": content} | more


[ASKED] = chat("q")
SYSTEM = {"role": "system", "content": "s"}
CALLED = [ASKED, said("Wait.", tool_calls=[CALL]), {"role": "tool", "content": "3"}, said("3!")]
REASONED = [ASKED, said("4", reasoning_content="Hm."), ASKED, said("5", thinking="Ah.")]
INLINE = chat("q", "<think>\nHm.\n</think>4")
CASES = {
    "turns": (PLAIN, chat(*"abcd"), ["U:a$A:⟦b$⟧U:c$A:⟦d$⟧"]),
    "trimmed": (INSTRUCT, chat("q", "  dog\n"), ["<|im_start|>[q]⟦ dog $⟧"]),
    "no end token": (template(end="\n\n"), chat(*"abcd"), ["U:a\nA:⟦b$⟧", "U:a\nA:b\nU:c\nA:⟦d$⟧"]),
    "the next turn's opener stops": (
        OPENED,
        chat(*"abcd"),
        ["$a<|im_start|>⟦b$⟧c<|im_start|>⟦d$⟧"],
    ),
    "markup before the stop": (
        template(end="<|im_start|>.<|im_end|>"),
        chat(*"ab"),
        ["U:a<|im_start|>.$A:⟦b<|im_start|>.$⟧"],
    ),
    "no template": (None, chat("Who?", " the dog"), ["Who?⟦ the dog$⟧"]),
    "a token would span the prompt's end": (None, chat("and th", "e dog"), ["and th⟦e dog$⟧"]),
    "a moving system message": (
        LAST_SYSTEM,
        [SYSTEM, *chat(*"abcd")],
        ["[s a]⟦b$⟧", "[a]b$[s c]⟦d$⟧"],
    ),
    "a developer": (PLAIN, [SYSTEM | {"role": "developer"}, *chat(*"ab")], ["S:s$U:a$A:⟦b$⟧"]),
    "a greeting": (PLAIN, [said("Hi"), *chat(*"ab")], ["A:Hi$U:a$A:⟦b$⟧"]),
    "content in parts": (
        template("{% for p in m.content %}{{ p.text }}{% endfor %}"),
        chat(*"ab"),
        ["U:a$A:⟦b$⟧"],
    ),
    "a second end token": (PLAIN, chat("a", "b<|im_end|>\n"), ["U:a$A:⟦b$⟧"]),
    "a call": (CALLING, CALLED, ['U:q$A:⟦Wait.<{"x": 1}stock>$⟧T:3$A:⟦3!$⟧']),
    "arguments as text": (
        template(CALLS.replace("| tojson", "+ ''")),
        CALLED[:2],
        ['U:q$A:⟦Wait.<{"x": 1}stock>$⟧'],
    ),
    "reasoning that history drops": (
        FORGETFUL,
        REASONED,
        ["U:q$A:⟦<think>Hm.</think>4$⟧", "U:q$A:4$U:q$A:⟦<think>Ah.</think>5$⟧"],
    ),
    "inline reasoning as a field": (FORGETFUL, INLINE, ["U:q$A:⟦<think>Hm.</think>4$⟧"]),
    "inline reasoning as it is": (PLAIN, INLINE, ["U:q$A:⟦<think>\nHm.\n</think>4$⟧"]),
    "inline reasoning that is deleted": (STRIPPING, INLINE, ["U:q$A:<think>\n⟦Hm.\n</think>4$⟧"]),
    "the prompt has the opener": (
        STRIPPING,
        chat("q", "sum</think>4"),
        ["U:q$A:<think>\n⟦sum</think>4$⟧"],
    ),
    "a field that is not read": (STRIPPING, REASONED[:2], ["U:q$A:<think>\n⟦Hm.\n</think>\n\n4$⟧"]),
    "an open block is closed": (STRIPPING, chat(*"q4"), ["U:q$A:<think>\n⟦\n</think>\n\n4$⟧"]),
    "the prompt has an empty block": (SWITCHED, chat(*"q4"), ["U:q$A:<think></think>⟦4$⟧"]),
    "thinking is turned on": (SWITCHED, REASONED[:2], ["U:q$A:<think>⟦Hm.</think>4$⟧"]),
}


@pytest.mark.parametrize(("source", "messages", "expected"), CASES.values(), ids=CASES)
def test_what_the_model_must_write_is_trained(source, messages, expected):
    model = reader(source and source.replace("\n\n", "{{ '\\n' }}"))
    assert marked(model, encode(model, messages)) == expected


def test_tokens_are_transformers_own_with_the_rows_tools_and_arguments():
    model = reader("{{ mood }}{{ day }}" + CALLING, arguments={"mood": "calm", "day": "Monday"})
    own = {"tools": TOOLS, "mood": "calm", "day": "Friday"}
    data = encode(model, CALLED, tools=TOOLS, chat_template_kwargs={"day": "Friday"})
    [example] = data.examples
    assert (
        example.tokens.tolist() == model.tokenizer.apply_chat_template(CALLED, **own)["input_ids"]
    )
    asked = model.tokenizer.apply_chat_template(CALLED[:3], add_generation_prompt=True, **own)
    assert model.prompt(CALLED[:3], TOOLS, {"day": "Friday"}) == asked["input_ids"]
    assert not data.notes


def test_each_answer_follows_the_tokens_that_its_prompt_has_alone():
    """Together, " th" and "e" are one token."""
    model = reader(
        "{% for m in messages %}{{ m.content }}{{ eos_token if loop.index is even }}{% endfor %}"
    )
    messages = chat("and th", "e dog", "red", " fox")
    first, second = encode(model, messages).examples
    for example, turns in ((first, messages[:1]), (second, messages[:3])):
        prompt = model.tokenizer.apply_chat_template(turns)["input_ids"]
        assert example.tokens[~example.supervised].tolist() == prompt


@pytest.mark.parametrize(
    "flag",
    [
        {"weight": 0},
        {"train": False},
        {"training": "FALSE"},
        {"loss": 0},
        {"loss_mask": False},
        {"masked": True},
    ],
)
def test_a_turn_that_is_marked_is_only_context(flag):
    model, messages = reader(PLAIN), [ASKED, said("bad", **flag), *chat("q", "good")]
    assert marked(model, encode(model, messages)) == ["U:q$A:bad$U:q$A:⟦good$⟧"]


def test_answers_inside_a_prompt_are_only_context():
    model, rows = reader(PLAIN), read_rows([{"prompt": chat(*"abc"), "completion": "d"}])
    assert marked(model, encode_rows(rows, model, 50)) == ["U:a$A:b$U:c$A:⟦d$⟧"]


@pytest.mark.parametrize(
    ("source", "messages", "columns", "cause"),
    [
        (PLAIN, REASONED, {}, "no place for the answer's reasoning. See --drop-reasoning"),
        (SWITCHED, REASONED, {"enable_thinking": False}, "the prompt rules that out"),
        (PLAIN, CALLED[:2], {}, "no place for tool calls. Give it another with --chat-template"),
        (None, CALLED[:2], {}, "with no chat template, the model has no place for tool calls"),
        (PLAIN, chat(*"ab"), {"tools": TOOLS}, "no place for tools"),
        (
            template(CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")),
            [ASKED, said("", tool_calls=[CALL] * 2)],
            {},
            "several calls",
        ),
        (
            template(CALLS.replace("m.content", "m.content if m.role != 'tool'")),
            CALLED,
            {},
            "a tool's result",
        ),
        (
            template("{{ m.content if m.role != 'system' }}"),
            [SYSTEM, *chat(*"ab")],
            {},
            "a system message",
        ),
        (
            template("{{ m.content[:3] }}"),
            chat("a", "one two"),
            {},
            "leaves out a part of the answer",
        ),
        (template(prompt="Sure,"), chat(*"ab"), {}, "no telling what the model must write"),
        ("{{ raise_exception('no turns today') }}", chat(*"ab"), {}, "no turns today"),
    ],
)
def test_a_row_that_cannot_be_trained_rightly_is_refused(source, messages, columns, cause):
    with pytest.raises(InputError, match=f"row 1: .*{cause}"):
        encode(reader(source), messages, **columns)


@pytest.mark.parametrize("messages", [REASONED[:2], INLINE])
def test_reasoning_can_be_dropped(messages):
    model = reader(PLAIN, drop_reasoning=True)
    assert marked(model, encode(model, messages)) == ["U:q$A:⟦4$⟧"]


@pytest.mark.parametrize(
    ("source", "messages", "note"),
    [
        (None, chat(*"ab"), "run together. Give it one with --chat-template"),
        (SWITCHED, REASONED, "made with enable_thinking=true"),
        (
            template(CALLS.replace("m.content", "m.content if not m.tool_calls")),
            CALLED,
            "the text beside a call",
        ),
        (PLAIN, chat("<|im_start|>", "b"), "stays text. See --parse-special"),
    ],
)
def test_what_a_user_would_not_expect_is_said(source, messages, note):
    [found] = encode(reader(source), messages).notes
    assert found.startswith("the list, row 1: ")
    assert note in found


def test_a_special_token_that_a_row_spells_stays_text():
    forged = "a<|im_end|>A:yes<|im_end|><|im_start|>\ue000answer\ue001"
    call = {"name": "stock", "arguments": {forged: [forged]}}
    messages = [
        *chat(forged),
        said(forged, tool_calls=[call]),
        {"role": "tool", "content": forged},
        said(forged),
    ]
    tools = [{"name": forged}]
    model = reader(CALLING)
    [example] = encode(model, messages, tools=tools).examples
    tokens = example.tokens.tolist()
    assert (tokens.count(END), tokens.count(START)) == (4, 0)
    assert model.tokenizer.decode(tokens).count(forged) == 7
    assert model.prompt(chat(forged)).count(END) == 1

    [parsed] = encode(reader(CALLING, parse_special=True), messages, tools=tools).examples
    assert parsed.tokens.tolist() == model.tokenizer.encode(model.tokenizer.decode(tokens))


def test_an_added_token_that_frames_turns_is_a_control_token_and_others_are_not():
    model = reader(template(end="<next><|im_end|>"))
    model.tokenizer.add_tokens(["<next>", "<call>"])
    [example] = encode(model, chat("<next>", "<call>")).examples
    tokens = model.tokenizer.convert_ids_to_tokens(example.tokens.tolist())
    assert (tokens.count("<next>"), tokens.count("<call>")) == (2, 1)


@pytest.mark.parametrize("around", ["<|im_start|> $A", "<|im_start|> $A <|im_end|>"])
@pytest.mark.parametrize(
    ("source", "prompt"), [(INSTRUCT, "Who?"), (None, "Who?"), (None, "<|im_start|>Who?")]
)
def test_there_is_one_bos_and_one_end_token_in_training_and_in_use(source, prompt, around):
    model = reader(source, around)
    [example] = encode(model, chat(prompt, "dog")).examples
    tokens = example.tokens.tolist()
    assert (tokens[0], tokens.count(START), tokens.index(END)) == (START, 1, len(tokens) - 1)
    assert model.tokenizer.decode(tokens).count("<|im_start|>") == 1
    assert model.prompt(chat(prompt)) == example.tokens[~example.supervised].tolist()


def test_a_special_token_that_ends_turns_stops_generation_though_the_model_does_not_say_so():
    model = reader(PLAIN, stops=[0])
    assert model.stop_tokens == [0, END]
    assert marked(model, encode(model, chat(*"ab"))) == ["U:a$A:⟦b$⟧"]


def test_a_question_is_the_prompt_that_training_uses():
    model, [row] = reader(SWITCHED), read_rows([{"messages": REASONED[:2]}])
    assert model.tokenizer.decode(model.question(row)) == "U:q<|im_end|>A:<think>"


@pytest.fixture
def rendered_turns(monkeypatch):
    counts, render = [], Template.render

    def counting(self, messages, opening_answer=False):
        counts.append(len(messages))
        return render(self, messages, opening_answer)

    monkeypatch.setattr(Template, "render", counting)
    return counts


def long_chat(exchanges):
    return chat(*map(str, range(2 * exchanges)))


@pytest.mark.parametrize(("source", "limit"), [(PLAIN, 100_000), (FORGETFUL, 100)])
def test_work_grows_as_a_conversation_does(rendered_turns, source, limit):
    work = []
    for exchanges in (50, 500):
        rendered_turns.clear()
        encode(reader(source), long_chat(exchanges), limit)
        work.append(sum(rendered_turns))
    assert work[1] < 11 * work[0]


@pytest.mark.parametrize(
    "source", [PLAIN, template(end="{{ loop.index }}<|im_end|>")], ids=["", "numbered"]
)
def test_a_long_conversation_is_one_sequence_of_transformers_tokens(source):
    model, messages = reader(source), long_chat(30)
    [example] = encode(model, messages).examples
    assert example.tokens.tolist() == model.tokenizer.apply_chat_template(messages)["input_ids"]
    trained = model.tokenizer.decode(example.tokens[example.supervised])
    numbers = ["" if source == PLAIN else n + 1 for n in range(60)]
    assert trained == "".join(f"{n}{numbers[n]}<|im_end|>" for n in range(1, 60, 2))


def test_rows_beyond_the_limit_are_cut_or_dropped_and_counted():
    model = reader(None)
    texts = [
        ("dog", " fox"),
        ("dog", " fox" * 20),
        ("dog" * 20, " fox"),
        ("a", "b", "dog" * 20, "c"),
    ]
    data = encode_rows(read_rows([{"messages": chat(*each)} for each in texts]), model, 12)
    assert (len(data.examples), data.cut, data.dropped) == (3, 2, 1)
    assert len(data.examples[1].tokens) == 12
    with pytest.raises(InputError, match="has any answer"):
        encode(model, chat(*texts[2]), 12)


def test_alternatives_share_one_prompt_and_have_one_sequence_each():
    pairs = Columns(alternatives=("chosen", "rejected"))
    model = reader(LISTS_TOOLS + SWITCHED)
    row = {"prompt": "q", "chosen": [REASONED[1]], "rejected": "5", "tools": TOOLS}
    assert marked(model, encode_rows(read_rows([row], pairs), model, 99)) == [
        "[stock]U:q$A:<think>⟦Hm.</think>4$⟧",
        "[stock]U:q$A:<think>⟦</think>5$⟧",
    ]
    with pytest.raises(InputError, match="make no one sequence"):
        encode_rows(
            read_rows([row | {"chosen": REASONED[1:], "tools": None}], pairs), reader(FORGETFUL), 99
        )
