import os
import shlex
import shutil
import subprocess

import pytest

from tests.support import peers

TYPED = {
    "afinar me": ["merge"],
    "afinar merge a b --den": ["--density"],
    "afinar merge a b --method dare_": ["dare_linear", "dare_ties"],
    "afinar quantize a --type q5_k": ["q5_k_m", "q5_k_s"],
    "afinar train a --schedule warm": ["warmup_cosine"],
    "afinar train a --no-sh": ["--no-shuffle"],
    "afinar train a --data ro": ["rows.csv"],
    "afinar diff --check rows.csv ro": ["rows.csv"],
}


def ask_bash(line):
    words = line.split()
    return f"""COMP_WORDS=({shlex.join(words)}) COMP_CWORD={len(words) - 1} COMPREPLY=()
        $(complete -p afinar | sed 's/.*-F \\([^ ]*\\).*/\\1/') 2>/dev/null
        echo "${{COMPREPLY[@]}}"
    """


def ask_fish(line):
    return f"echo (complete -C {shlex.quote(line)} | cut -f1)"


@pytest.mark.parametrize(
    ("shell", "ask"), [("bash", ask_bash), pytest.param("fish", ask_fish, marks=pytest.mark.peer)]
)
def test_a_shell_completes_commands_flags_values_and_files(cli, tmp_path, shell, ask):
    if not shutil.which(shell):
        peers.missing(f"{shell} is not installed")
    (tmp_path / "rows.csv").touch()
    script = tmp_path / "script"
    script.write_text("\n".join([cli("--completion", shell).out, *map(ask, TYPED)]))
    printed = subprocess.check_output([shell, script], cwd=tmp_path, text=True)
    assert [sorted(line.split()) for line in printed.splitlines()] == list(TYPED.values())


@pytest.mark.peer
def test_zsh_completes_at_a_terminal(cli, tmp_path):
    if not shutil.which("zsh"):
        peers.missing("zsh is not installed")
    (tmp_path / "script").write_text(cli("--completion", "zsh").out)
    typed = [
        'bindkey -e; autoload -U compinit; compinit -Du; eval "$(cat script)"',
        "afinar me\ta b --den\t0.5 --method dare_t\t>line\x01echo ",  # Tab, and Ctrl-A
        "exit\n",
    ]
    keyboard, terminal = os.openpty()
    os.write(keyboard, "\n".join(typed).encode())
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    subprocess.run(["zsh", "-fi"], cwd=tmp_path, start_new_session=True, timeout=120, **streams)
    assert (tmp_path / "line").read_text() == "afinar merge a b --density 0.5 --method dare_ties\n"


@pytest.mark.parametrize("words", [[], ["bsh"], ["bash", "zsh"]])
def test_a_wrong_shell_gets_the_list(cli, words):
    done = cli("--completion", *words)
    assert (done.status, done.out, "bash, zsh, fish" in done.err) == (2, "", True)
