import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from dataclasses import replace

import pytest
import transformers

import afinar
from afinar import InputError
from afinar.formats.gguf.modelfile import modelfile
from benchmarks import tools
from tests.architectures import examples
from tests.support import peers, tiny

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


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """A private server, with its cloud features off. Gives a function that sends it a model."""
    # It needs a prefix of its own: beside llama.cpp it loads that ggml, and crashes.
    own = tools.ROOT / ".venv-peers" / "ollama" / "bin"
    program = shutil.which("ollama", path=own) or shutil.which("ollama")
    if program is None:
        peers.missing(f"ollama is neither in {own} nor on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        host = f"127.0.0.1:{vacant.getsockname()[1]}"
    home = tmp_path_factory.mktemp("ollama")
    environment = {"PATH": os.environ["PATH"], "HOME": home, "OLLAMA_HOST": host}
    environment["OLLAMA_NO_CLOUD"] = "1"
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def chat(request):
        body = json.dumps({"model": "tested", "stream": False, **request}).encode()
        with client.open(f"http://{host}/api/chat", body, timeout=120) as response:
            return json.load(response)

    def create(model, folder):
        examples.to_gguf(model, folder / "a model.gguf")
        (folder / "Modelfile").write_bytes(modelfile(model, "a model.gguf"))
        command = [program, "create", "tested", "-f", folder / "Modelfile"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return chat

    with subprocess.Popen([program, "serve"], env=environment) as server:
        try:
            while subprocess.run([program, "list"], env=environment).returncode:
                assert server.poll() is None
                time.sleep(0.1)
            yield create
        finally:
            server.terminate()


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
