"""The rule for the loss, on the chat templates that come with llama.cpp.

The oracle uses transformers alone. It asks for each answer's prompt as a server would, and checks
that one run of trained tokens follows exactly those tokens, and is what the template writes next.
"""

import itertools
import json
import re
from collections import Counter
from dataclasses import replace

import pytest
import tokenizers
import transformers

from afinar import InputError
from afinar.data.chat import Chat
from afinar.data.examples import encode_rows
from afinar.data.prompting import Style
from afinar.data.rows import read_rows
from benchmarks.converter import converter_file
from benchmarks.tools import MissingTool
from tests.support import peers

pytestmark = pytest.mark.peer

STOPS = """<|im_end|> <|eot_id|> <|eom_id|> <end_of_turn> <turn|> <|tool_response> <|return|>
<|call|> <｜end▁of▁sentence｜> <|END_OF_TURN_TOKEN|> <|end_of_text|> <seed:eos> <|assistant_end|>
<|tools_suffix|> <|message_sep|> <|end_of_msg|> [e~[ <SPECIAL_12> <end_of_sentence> <|role_end|>
<|eot|> </assistant> <|ifm|im_end|> <|content_model_end_sampling|> <|calls|> <sep>
<｜hy_eos:opensource｜>""".split()  # noqa: RUF001, SIM905
"""What the models declare, each of those that its template has. A few families have more."""
MORE_STOPS = {"GLM": ["<|user|>", "<|observation|>"], "Phi|Apriel|Solar": ["<|end|>"]}
CLOSERS = r"</think>|<channel\|>|<\|END_THINKING\|>|\[BEGIN FINAL RESPONSE\]"
OPENERS = r"<think>|<\|channel>thought|<\|START_THINKING\|>|Here are my reasoning steps:"
THINKING = [{}, {"enable_thinking": True}, {"reasoning_effort": "high"}]

SCHEMA = {"city": {"type": "string", "description": "Its name."}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Looks it up.",
            "parameters": {"type": "object", "properties": SCHEMA, "required": ["city"]},
        },
    }
    for name in ("get_weather", "get_time")
]


def user(number):
    return {"role": "user", "content": f"Question{number}?"}


def answer(number, **more):
    return {"role": "assistant", "content": f"Answer{number}."} | more


def calling(*numbers, **more):
    calls = [
        {
            "id": f"call0000{number}",
            "type": "function",
            "function": {"name": "get_weather", "arguments": {"city": f"City{number}"}},
        }
        for number in numbers
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls} | more


def result(number):
    named = {"name": "get_weather", "tool_call_id": f"call0000{number}"}
    return {"role": "tool", "content": f"Result{number}"} | named


def reasoned(number):
    return answer(number, reasoning_content=f"Reason{number}.")


SYSTEM = {"role": "system", "content": "System0."}
CONVERSATIONS = {
    "one answer": [user(1), answer(1)],
    "a system message": [SYSTEM, user(1), answer(1), user(2), answer(2)],
    "twenty answers": [turn for n in range(10, 30) for turn in (user(n), answer(n))],
    "a call": [user(1), calling(1), result(1), answer(1), user(2), answer(2)],
    "text and a call": [user(1), calling(1, content="Aside1."), result(1), answer(1)],
    "parallel calls": [user(1), calling(1, 2), result(1), result(2), answer(1)],
    "inline reasoning": [user(1), answer(1, content="<think>\nReason1.\n</think>\n\nAnswer1.")],
    "reasoning twice": [user(1), reasoned(1), user(2), reasoned(2)],
    "reasoning and a call": [
        *(user(1), calling(1, reasoning_content="Reason0."), result(1), reasoned(1))
    ],
}


def tokenizer_for(path):
    """A token for each byte, and a special one for each tag in the template."""
    source = path.read_text()
    more = [each for family, each in MORE_STOPS.items() if re.search(family, path.name)]
    stops = [stop for stop in STOPS if stop in source] + [*itertools.chain(*more), "</s>"]
    if "Hy3" in path.name:  # it spells its tokens in parts
        stops.append(STOPS[-1])
    level = tokenizers.pre_tokenizers.ByteLevel
    alphabet = {character: i for i, character in enumerate(sorted(level.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(alphabet, []))
    backend.pre_tokenizer = level(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source
    )
    tokenizer.add_tokens(
        sorted({*stops, *re.findall(r"<\|[\w:]+\|>", source)}), special_tokens=True
    )
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer, stops


def forms(messages):
    """The ways in which servers hand one conversation to a template."""

    def restated(turn, content, strings, parts):
        turn = json.loads(json.dumps(turn))
        turn["content"] = turn["content"] or content
        for call in turn.get("tool_calls", ()) if strings else ():
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        if parts and (reasoning := turn.pop("reasoning_content", None)):
            text = {"type": "text", "text": turn["content"]}
            turn["content"] = [{"type": "thinking", "thinking": reasoning}, text]
        return turn

    for way in [(None, 0, 0), ("", 0, 0), ("", 1, 0), ("", 0, 1), ("", 1, 1)]:
        yield [restated(turn, *way) for turn in messages]
    yield [{"reasoning_content": ""} | restated(turn, "", 0, 0) for turn in messages]


def rendered(tokenizer, messages, tools, **settings):
    try:
        return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **settings)
    except Exception:
        return None


def words(value):
    return re.findall(r"(?:Reason|Aside|Answer|City|Result|Question|System)\d+", json.dumps(value))


def trained_runs(tokenizer, examples):
    """The tokens before each run of trained ones, and the run's text."""
    for example in examples:
        tokens, at = example.tokens.tolist(), 0
        for is_trained, run in itertools.groupby(example.supervised):
            count = len(list(run))
            if is_trained:
                yield tokens[:at], tokenizer.decode(tokens[at : at + count])
            at += count


def fault(tokenizer, stops, messages, tools, turn, before, written):
    """What is wrong with the trained tokens of one answer, if anything."""
    for form, thinking in itertools.product(
        forms(messages), THINKING if "Reason" in str(messages) else [{}]
    ):
        prompt = rendered(tokenizer, form[:turn], tools, add_generation_prompt=True, **thinking)
        if prompt and tokenizer.encode(prompt, add_special_tokens=False) == before:
            break
    else:
        return "it does not follow the generation prompt"
    stop = "|".join(map(re.escape, stops))
    if [found.end() for found in re.finditer(stop, written)] != [len(written)]:
        return "it does not end with its only stop token"
    own, given = words(written), sorted(words(messages[turn]))
    if sorted(own) not in (given, [word for word in given if "Aside" not in word]):
        return "it holds other words than the answer's"
    if "{'city'" in written or '\\"city' in written:
        return "the arguments are not written once, as JSON"
    since_asked = re.split(r"Question\d+|Result\d+", prompt)[-1] + written
    opened, closed = (len(re.findall(tags, since_asked)) for tags in (OPENERS, CLOSERS))
    if not opened <= closed <= 1:
        return "it has no one block of reasoning"

    # From the answer's last word on, and from the prompt where the template goes on from that.
    wholes = [rendered(tokenizer, f[: turn + 1], tools, **thinking) for f in forms(messages)]
    body = re.sub(rf"\s*({stop})$", "", written)
    ending = body.rpartition(own[-1])[2]
    if not any(whole.rpartition(own[-1])[2].startswith(ending) for whole in filter(None, wholes)):
        return "it does not end as the template ends it"
    exact = [
        re.split(stop, rest)[0].rstrip()
        for whole in filter(None, wholes)
        if whole.startswith(prompt) and words(rest := whole[len(prompt) :]) == own
    ]
    is_left_open = exact and closed and not re.search(CLOSERS, prompt[-30:] + exact[0])
    if exact and body not in exact and not is_left_open and "<think>" not in str(messages):
        return f"the template writes {exact[0]!r}"
    return None


def is_shown_whole(tokenizer, messages, tools):
    """Whether transformers renders a conversation with nothing left out of its newest turns."""

    def shows(form, thinking):
        for turn, message in enumerate(form[1:], 2):
            is_answer = message["role"] == "assistant"
            text = rendered(
                tokenizer, form[:turn], tools, add_generation_prompt=not is_answer, **thinking
            )
            needed = [word for word in words(message) if "Aside" not in word]
            if not text or not all(word in text for word in needed + ["get_time"] * bool(tools)):
                return False
        return True

    return any(shows(form, each) for form in [messages, *forms(messages)][:3] for each in THINKING)


def encoded(rows, chat):
    try:
        return encode_rows(rows, chat, 1 << 20).examples
    except InputError:
        return []


def test_no_answer_is_wrong_and_nearly_all_are_accepted(tmp_path):
    try:
        templates = sorted(converter_file("models/templates").glob("*.jinja"))
    except MissingTool as error:
        peers.missing(error)
    counts, faults = Counter(), []
    for path in templates:
        tokenizer, stops = tokenizer_for(path)
        chat = Chat(tokenizer, tokenizer.convert_tokens_to_ids(["</s>", *stops]))
        dropping = replace(chat, style=Style(drop_reasoning=True))
        for name, messages in CONVERSATIONS.items():
            tools = TOOLS if "call" in name else None
            rows = read_rows([{"messages": messages, "tools": tools}])
            examples = encoded(rows, chat)
            if rendered(tokenizer, messages, tools):
                is_whole = is_shown_whole(tokenizer, messages, tools)
                outcome = (
                    "accepted" if examples else "dropping" if encoded(rows, dropping) else "refused"
                )
                counts[is_whole, outcome] += 1
            turns = [
                turn
                for turn, each in enumerate(messages)
                if examples and each["role"] == "assistant"
            ]
            for turn, run in zip(turns, trained_runs(tokenizer, examples), strict=True):
                if why := fault(tokenizer, stops, messages, tools, turn, *run):
                    faults.append(f"{path.stem}, {name}, turn {turn}: {why}: {run[1]!r}")
    print(len(templates), "templates; by whether transformers shows them whole:", counts)
    assert not faults, "\n".join(faults)
    assert len(templates) > 70
    assert counts[True, "accepted"] > 0.97 * sum(n for (whole, _), n in counts.items() if whole)
    assert counts[True, "refused"] + counts[False, "refused"] < 0.1 * counts.total()
