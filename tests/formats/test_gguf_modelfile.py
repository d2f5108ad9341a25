import json
import re
from dataclasses import replace

import pytest
import transformers

import afinar
from afinar import InputError
from afinar.data.named_templates import named
from afinar.formats.gguf.modelfile import modelfile
from benchmarks import tools
from benchmarks.converter import converter_file
from tests.architectures import examples
from tests.support import peers, rows, servers, tiny
from tests.support.rows import CALL

SCHEMA = {"type": "object", "required": ["x"], "properties": {"x": {"type": "integer"}}}
TOOL = {
    "type": "function",
    "function": {"name": "stock", "description": "Counts.", "parameters": SCHEMA},
}
CHATML = named("chatml", with_bos=False)
INLINE_SYSTEM = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}<<{{ m.content }}>> "
    "{% elif m.role == 'user' %}{{ m.content }} \"\"\"{{ '{{' }}answer: "
    "{% else %}{% generation %}{{ m.content + eos_token }}{% endgeneration %}"
    "{% endif %}{% endfor %}"
)
NO_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system role') }}"
    "{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
)


def with_template(folder, template):
    model = afinar.load(folder)
    content = template and template.encode()
    return replace(model, files=model.files.replacing({"chat_template.jinja": content}))


def test_it_has_the_file_the_template_the_stops_and_the_sampling(base):
    model = afinar.load(base)
    generation = {"eos_token_id": [2, 0], "temperature": 0.6, "repetition_penalty": 1.1}
    model = replace(model, files=model.files.updating("generation_config.json", generation))

    assert modelfile(model, "tiny.gguf").decode() == (
        "FROM ./tiny.gguf\n"
        'TEMPLATE """{{ if .System }}<|im_start|>system\n{{ .System }}<|im_end|>\n'
        "<|im_start|>user\n{{ else }}<|im_start|>user\n{{ end }}"
        '{{ $last := "" }}{{ range .Messages }}{{ if eq .Role "user" }}'
        '{{ if eq $last "assistant" }}<|im_end|>\n<|im_start|>user\n{{ end }}'
        "{{ .Content }}{{ $last = .Role }}"
        '{{ else if eq .Role "assistant" }}<|im_end|>\n<|im_start|>assistant\n'
        "{{ .Content }}{{ $last = .Role }}{{ end }}{{ end }}"
        '{{ if ne $last "assistant" }}<|im_end|>\n<|im_start|>assistant\n{{ end }}"""\n'
        'PARAMETER stop "<|im_end|>"\n'
        'PARAMETER stop "<|endoftext|>"\n'
        "PARAMETER temperature 0.6\n"
        "PARAMETER repeat_penalty 1.1\n"
    )


def test_a_base_model_gets_no_template(base):
    text = modelfile(with_template(base, None), "m.gguf")

    assert text == b'FROM ./m.gguf\nPARAMETER stop "<|im_end|>"\n'


def test_a_system_message_opens_the_first_request_where_the_template_has_no_place_for_it(base):
    text = modelfile(with_template(base, NO_SYSTEM), "m.gguf").decode()

    assert "{{ if .System }}[user]{{ .System }}\n\n{{ else }}[user]{{ end }}" in text


def test_the_first_token_is_left_to_ollama_if_the_tokenizer_adds_it(base, tmp_path):
    adds_bos = examples.build("llama", tmp_path)

    assert b"<|im_start|><<" in modelfile(with_template(base, INLINE_SYSTEM), "m.gguf")
    assert b"<|im_start|>" not in modelfile(with_template(adds_bos, INLINE_SYSTEM), "m.gguf")


@pytest.mark.parametrize(
    "template", ["{% for m in messages %}{{ loop.index }}: {{ m.content }}{% endfor %}", "{% if"]
)
def test_a_template_that_cannot_be_restated_is_refused(template, base):
    with pytest.raises(InputError, match="cannot be restated for Ollama"):
        modelfile(with_template(base, template), "m.gguf")


def test_what_a_modelfile_cannot_keep_is_said(base, tmp_path):
    calls = "{% for c in m.tool_calls or [] %}<{{ c.function.name }}>{% endfor %}"
    listed = "{{ tools | tojson if tools }}" + tiny.CHAT_TEMPLATE.replace(
        "<|im_end|>", calls + "<|im_end|>"
    )
    model = with_template(base, listed + "{{ '(no thought)' if not enable_thinking }}")
    warnings = afinar.save(model, tmp_path / "m.gguf", modelfile=True).warnings
    assert [warning.split(",")[0].split(".")[0] for warning in warnings] == [
        "The Modelfile has no tool calling",
        "The Modelfile has no thinking",
    ]
    assert not afinar.save(
        with_template(base, CHATML), tmp_path / "m.gguf", modelfile=True, force=True
    ).warnings


def test_a_file_puts_no_end_token_after_a_prompt(tmp_path):
    tokenizer = examples.tokenizer("spm")
    tokenizer.add_eos_token = True
    tokenizer.save_pretrained(folder := examples.build("llama", tmp_path))
    [warning] = afinar.convert(folder, tmp_path / "m.gguf").warnings
    assert "llama.cpp cannot generate" in warning
    assert not examples.fields(tmp_path / "m.gguf")["tokenizer.ggml.add_eos_token"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    def create(model, folder):
        examples.to_gguf(model, folder / "a model.gguf")
        (folder / "Modelfile").write_bytes(modelfile(model, "a model.gguf"))
        return from_modelfile(folder / "Modelfile")

    with servers.ollama(tmp_path_factory.mktemp("ollama")) as from_modelfile:
        yield create


def assert_same_prompts(chat, tokenizer):
    roles = ["system", "user", "assistant", "user"]
    conversation = [{"role": role, "content": f"text {n}"} for n, role in enumerate(roles)]
    for messages in (conversation, conversation[:2], conversation[1:], conversation[1:2]):
        rendered = chat({"messages": messages, "_debug_render_only": True})["_debug_info"]
        assert rendered["rendered_template"] == tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )


@pytest.mark.peer
def test_ollama_prompts_smollm_as_transformers_does_and_gets_an_answer(ollama, tmp_path):
    folder = peers.hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")

    chat = ollama(afinar.quantize(folder, "q8_0"), tmp_path)

    assert_same_prompts(chat, transformers.AutoTokenizer.from_pretrained(folder))
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = chat({"messages": question, "options": {"temperature": 0, "num_thread": 1}})
    assert "Paris" in answer["message"]["content"]
    assert answer["done_reason"] == "stop"


@pytest.mark.peer
def test_ollama_renders_a_template_with_quotes_and_braces(ollama, base, tmp_path):
    chat = ollama(with_template(base, INLINE_SYSTEM), tmp_path)

    assert_same_prompts(chat, tiny.tokenizer(chat_template=INLINE_SYSTEM))


def real_template(name):
    try:
        return converter_file(f"models/templates/{name}.jinja").read_text()
    except tools.MissingTool as error:
        peers.missing(error)


@pytest.mark.peer
@pytest.mark.parametrize(
    "name", ["chatml", "Qwen-Qwen3-0.6B", "Qwen-Qwen2.5-7B-Instruct", "ibm-granite-granite-4.0"]
)
def test_ollama_prompts_with_tools_and_thinking_as_transformers_does(ollama, base, tmp_path, name):
    """Ollama writes JSON with no spaces, and a schema's keys in an order of its own."""
    template = CHATML if name == "chatml" else real_template(name)
    chat, tokenizer = (
        ollama(with_template(base, template), tmp_path),
        tiny.tokenizer(chat_template=template),
    )
    offered = [TOOL] * 2
    asked, answered = rows.chat("Lamps?", "Three.")
    called, result = answered | {"tool_calls": [CALL] * 2}, {"role": "tool", "content": "3"}
    turns = [asked, called, result, result, called | {"content": ""}, result, answered, asked]
    for messages in ([{"role": "system", "content": "Be brief."}, asked], turns[:4], turns):
        for think in (True, False) if "<think>" in template else (False,):
            request = {"messages": messages, "tools": offered, "think": think}
            found = chat(request | {"_debug_render_only": True})["_debug_info"]["rendered_template"]
            expected = tokenizer.apply_chat_template(
                messages, offered, tokenize=False, add_generation_prompt=True, enable_thinking=think
            )
            assert re.sub("([:,]) ", r"\1", found) == re.sub("([:,]) ", r"\1", expected)


@pytest.mark.peer
def test_both_servers_parse_the_reasoning_and_the_calls_that_were_trained(base, tmp_path):
    offered, [asked] = [TOOL], rows.chat("Lamps?")
    answer = {"role": "assistant", "reasoning_content": "Count them.", "tool_calls": [CALL]}
    compact = CHATML.replace(
        "tool | tojson", "tool | tojson(separators=(',', ':'))"
    )  # as Ollama has it
    (tmp_path / "t.jinja").write_text(compact)
    model = tiny.save(tiny.model(max_position_embeddings=1024), tmp_path / "base")
    data = [{"messages": [asked, answer], "tools": offered}]
    afinar.train(
        model,
        data=data,
        chat_template=tmp_path / "t.jinja",
        output=tmp_path / "t",
        full=True,
        lr=0.01,
        steps=200,
    )
    afinar.convert(tmp_path / "t", tmp_path / "m.gguf", modelfile=True)
    request = {"messages": [asked], "tools": offered}

    with servers.llama_server(tmp_path / "m.gguf") as complete:
        found = complete(request | {"temperature": 0, "max_tokens": 100})["choices"][0]["message"]
    [call] = found["tool_calls"]
    assert found["reasoning_content"].strip() == "Count them."
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
        "stock",
        {"x": 1},
    )
    with servers.ollama(tmp_path) as create:
        options = {"temperature": 0, "num_predict": 100, "repeat_penalty": 1, "num_thread": 1}
        found = create(tmp_path / "Modelfile")(request | {"options": options})["message"]
    [call] = found["tool_calls"]
    assert found["thinking"].strip() == "Count them."
    assert (call["function"]["name"], call["function"]["arguments"]) == ("stock", {"x": 1})
