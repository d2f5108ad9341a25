"""Choosing the command, and turning its outcome into output and an exit status."""

import gc
import os
import sys
from collections.abc import Sequence

from afinar.api.commands import COMMANDS
from afinar.cli import terminal
from afinar.errors import AfinarError, InputError, choose, without_secrets
from afinar.memory import is_exhaustion, is_gpu_exhaustion, memory_limit
from afinar.version import __version__

_FAILED, _BAD_INPUT, _INTERRUPTED = 1, 2, 130


def program() -> int:
    """`main` for a process of its own, which can afford to collect garbage seldom.

    Imports make many objects and no garbage. Searching them, as they come and again at exit,
    would take a third of a second.
    """
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # the search reads every package
    gc.set_threshold(200_000)
    terminal.open_closed_streams()
    status = main(sys.argv[1:])
    gc.freeze()
    return status


def main(arguments: Sequence[str]) -> int:
    words = list(arguments)
    if not words or words[0] in ("-h", "--help"):
        print(_usage(), file=sys.stdout if words else sys.stderr)
        return 0 if words else _BAD_INPUT
    if words[0] == "--version":
        print(f"afinar {__version__}")
        return 0
    with terminal.outliving_the_terminal():
        try:
            return _dispatch(words[0], words[1:])
        except KeyboardInterrupt:
            return _fail("interrupted.", _INTERRUPTED)
        except BrokenPipeError:  # whoever reads the output, such as `head`, has had enough
            terminal.discard(sys.stdout)
            return _FAILED
        except AfinarError as error:
            return _fail(error, _BAD_INPUT if isinstance(error, InputError) else _FAILED)
        except Exception as error:
            return _fail(_explained(error), _FAILED)


def _explained(error: Exception) -> object:
    """A failure that afinar did not word."""
    if is_exhaustion(error):
        remedy = "Allow it more, or use a smaller model or fewer --threads."
        return f"ran out of memory, and {memory_limit()}. {remedy}"
    if is_gpu_exhaustion(error):
        return "the GPU ran out of memory. Free some, or use a smaller model or --device cpu."
    if isinstance(error, OSError):
        return error
    if os.environ.get("AFINAR_TRACEBACK"):
        raise error
    remedy = "This is probably a bug in afinar. AFINAR_TRACEBACK=1 shows where."
    return f"{type(error).__name__}: {error}\n{remedy}"


def _dispatch(name: str, words: list[str]) -> int:
    if name == "--completion":
        from afinar.cli.completion import script

        print(script(" ".join(words)))
        return 0
    from afinar.cli.command import execute

    return execute(name, choose(COMMANDS, name, "command").summary, words)


def _fail(message: object, status: int) -> int:
    from afinar.cli.text import printable

    print(f"afinar: {printable(without_secrets(str(message)))}", file=sys.stderr)
    return status


def _usage() -> str:
    commands = "\n".join(f"  {name:<10}{row.summary}" for name, row in COMMANDS.items())
    return (
        "usage: afinar COMMAND [options]\n\n"
        "Fine-tune, merge, quantize and compare neural-network checkpoints.\n\n"
        f"commands:\n{commands}\n\n"
        "A MODEL is a file, a folder, a hub id with an optional @revision, an adapter, or\n"
        "MODEL+ADAPTER. `afinar COMMAND --help` lists a command's options. `afinar --version`\n"
        "prints the version, and `afinar --completion bash|zsh|fish` a script for your shell."
    )
