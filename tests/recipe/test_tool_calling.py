"""examples/tools.yaml from end to end: the servers return the calls that the model has learnt."""

import json
from pathlib import Path

import pytest

import afinar
from tests.support import peers, servers

EXAMPLES = Path(__file__).parents[2] / "examples"


def called(message):
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    return [(each["name"], parsed(each["arguments"])) for each in functions]


def parsed(arguments):
    return json.loads(arguments) if isinstance(arguments, str) else arguments


def share_right(answer):
    rows = [json.loads(line) for line in (EXAMPLES / "tools-test.jsonl").read_text().splitlines()]
    requests = [{"messages": row["messages"][:1], "tools": row["tools"]} for row in rows]
    right = [
        called(answer(request)) == called(row["messages"][1])
        for request, row in zip(requests, rows, strict=True)
    ]
    print(f"{sum(right)} of {len(right)} are right")
    return sum(right) / len(right)


@pytest.mark.peer
def test_held_out_requests_get_the_right_calls(tmp_path):
    peers.hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert not afinar.run(EXAMPLES / "tools.yaml", output=tmp_path).warnings

    with servers.llama_server(tmp_path / "out" / "tools.gguf") as complete:
        greedy = {"temperature": 0, "max_tokens": 64}
        assert (
            share_right(lambda request: complete(request | greedy)["choices"][0]["message"]) >= 0.8
        )
    with servers.ollama(tmp_path) as create:
        chat, greedy = create(tmp_path / "out" / "Modelfile"), {"temperature": 0, "num_predict": 64}
        assert share_right(lambda request: chat(request | {"options": greedy})["message"]) >= 0.8
