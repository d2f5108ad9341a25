"""The docs' examples run, on tiny stand-ins; the flags that they name exist; their links lead on.

A page's blocks run in order, in this process and in a folder of the page's own. The output that
a `console` block shows is from real models, and is not compared.
"""

import re
import shlex
import shutil
import string
from pathlib import Path
from unittest import mock

import pytest
from markdown_it import MarkdownIt

from afinar.api.commands import COMMANDS
from afinar.cli import flags, main
from tests.support import docs_files, reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / f"{name}.md" for name in ("README", "CONTRIBUTING", "CHANGELOG")]
PAGES += sorted((ROOT / "docs").rglob("*.md"))
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

NOT_RUN = {
    "make ": "it installs, or runs a whole suite",
    "python -m benchmarks": "it needs real models and other tools",
    "pip install ": "tests/test_installing.py does",
    "llama-": "it is llama.cpp's",
    "torchrun ": "it starts processes, as tests/training/test_processes.py does",
    "srun ": "it needs Slurm",
    "first=$(scontrol ": "it needs Slurm",
}
"""How the only commands that are left out begin, and why. An afinar command in one is parsed."""

SCALED_DOWN = {
    "--mlp-width 2048": "--mlp-width 64",
    "--experts 24": "--experts 3",
    "--self-calibrate": "--self-calibrate --calibration-tokens 256",
}


def tokens(page):
    """Blocks, each followed by what is inside it."""
    blocks = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def commands(block):
    lines = block.content.replace("\\\n", " ").splitlines()
    if block.info == "console":
        return [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    return [line for line in lines if line.strip() and not line.startswith("#")]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory, base, fine_tunes):
    folder = tmp_path_factory.mktemp("stand-ins")
    docs_files.make(folder, base, fine_tunes)
    return folder


class _ParsedError(BaseException):
    """Ends a command whose words have been accepted."""


@pytest.fixture
def shell(cli):
    """Runs a line: an afinar command, assignments to variables, or one of NOT_RUN."""
    variables, parse = {}, flags.parse

    def parse_and_stop(*arguments):
        parse(*arguments)
        raise _ParsedError

    def run(line):
        if line.startswith(tuple(NOT_RUN)):
            if inner := re.search(r'-m afinar ([^"]*)', line):
                with mock.patch.object(flags, "parse", parse_and_stop), pytest.raises(_ParsedError):
                    main(shlex.split(inner[1], comments=True))
            return
        for real, small in SCALED_DOWN.items():
            line = line.replace(real, small)
        line = re.sub(r" \[-.*?\]", "", line)  # the optional parts of a synopsis
        words = shlex.split(string.Template(line).safe_substitute(variables), comments=True)
        if all(re.match(r"[A-Z]+=", word) for word in words):
            variables.update(word.split("=", 1) for word in words)
            return
        assert words[0] == "afinar", f"{line} is neither run nor listed in NOT_RUN"
        output = Path(words[words.index("-o") + 1]) if "-o" in words else None
        # A page may show several ways to make one output.
        done = cli(*words[1:], *["--force"] * bool(output and output.exists()))
        assert done.status == 0, f"{line}\n{done.err}"
        assert done.out
        assert not output or output.exists() or "--dry-run" in words

    return run


@pytest.mark.slow
@each_page
def test_the_examples_run(page, stand_ins, shell, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "page"))
    for block in (token for token in tokens(page) if token.type == "fence"):
        match block.info:
            case "sh" | "console":
                for line in commands(block):
                    shell(line)
            case "python":
                exec(compile("\n" * (block.map[0] + 1) + block.content, page, "exec"), {})
            case "yaml":
                Path("recipe.yaml").write_text(block.content, encoding="utf-8")
                for step in re.findall(r"(?m)^  (\w+):", block.content):  # it makes its own
                    shutil.rmtree(step, ignore_errors=True)
                shell("afinar run recipe.yaml")
            case language:
                assert language in ("json", "text"), (
                    f"line {block.map[0] + 1} has no known language"
                )


@pytest.fixture
def known_flags(capsys):
    def of(command):
        with pytest.raises(SystemExit):
            main([command, "--help"])
        return set(re.findall(r"(?m)(?:^  |, )(--[\w-]+)", capsys.readouterr().out))

    return {command: of(command) for command in COMMANDS}


def test_the_flags_in_the_text_exist(known_flags):
    """Another tool's flag is written after that tool's name."""
    every_flag, unknown = set().union(*known_flags.values(), {"--version"}), []
    for page in PAGES:
        for code in (token.content for token in tokens(page) if token.type == "code_inline"):
            if found := re.match(r"afinar (\w+)|--", code):
                named = set(re.findall(r"(?<!\S)--[\w-]+", code))
                unknown += [
                    (page.name, flag) for flag in named - known_flags.get(found[1], every_flag)
                ]
    assert not unknown


def anchors(page):
    """As GitHub makes them from headings."""
    found = tokens(page)
    titles = [found[at + 1].content for at, t in enumerate(found) if t.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in tokens(page))
    for target in targets:
        if target and "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@each_page
def test_the_links_resolve(page):
    assert not [
        f"{path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {path for path, _ in links(PAGES[0])}


def test_the_generated_pages_are_current():
    written = {page.name: page.read_text("utf-8") for page in reference.FOLDER.iterdir()}
    assert written == reference.pages(), "Run: python -m tests.support.reference"
