"""Ollama and llama-server on loopback, each for as long as a test needs it."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

from benchmarks import tools
from tests.support import peers

_CLIENT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _vacant_port():
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        return vacant.getsockname()[1]


def _request(url, body=None):
    data, kind = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    with _CLIENT.open(urllib.request.Request(url, data, kind), timeout=120) as response:
        return json.load(response)


@contextmanager
def _serving(command, health, environment=None):
    with subprocess.Popen(command, env=environment) as server:
        try:
            while True:
                assert server.poll() is None
                with suppress(OSError):
                    _request(health)
                    break
                time.sleep(0.1)
            yield
        finally:
            server.terminate()


@contextmanager
def ollama(home):
    """With its cloud features off. Gives a function from a Modelfile to one that chats with it."""
    # It needs a prefix of its own: beside llama.cpp it loads that ggml, and crashes.
    own = tools.ROOT / ".venv-peers" / "ollama" / "bin"
    program = shutil.which("ollama", path=own) or shutil.which("ollama")
    if program is None:
        peers.missing(f"ollama is neither in {own} nor on the PATH")
    host = f"127.0.0.1:{_vacant_port()}"
    environment = {"PATH": os.environ["PATH"], "HOME": home, "OLLAMA_HOST": host}
    environment["OLLAMA_NO_CLOUD"] = "1"

    def create(modelfile):
        command = [program, "create", "tested", "-f", modelfile]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return lambda body: _request(
            f"http://{host}/api/chat", {"model": "tested", "stream": False, **body}
        )

    with _serving([program, "serve"], f"http://{host}/api/version", environment):
        yield create


@contextmanager
def llama_server(model, *flags, route="v1/chat/completions"):
    """Gives a function that sends a request to the route."""
    try:
        program, port = tools.llama_program("llama-server"), _vacant_port()
    except tools.MissingTool as error:
        peers.missing(error)
    url = f"http://127.0.0.1:{port}"
    words = ["-m", model, "--jinja", "--host", "127.0.0.1", "--port", port, "-c", 1024, "-t", 1]
    with _serving([program, *map(str, words), *flags], f"{url}/health"):
        yield lambda body: _request(f"{url}/{route}", body)
