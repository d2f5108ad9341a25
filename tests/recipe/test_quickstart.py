import shutil

import pytest

import afinar
from benchmarks.tools import ROOT
from tests.support import peers

pytestmark = pytest.mark.peer


def test_the_merge_and_its_gguf_file_keep_both_skills_and_llama_cpp_answers(tmp_path):
    peers.hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    ignored = shutil.ignore_patterns("out", ".*")
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=ignored)
    base, orders, tickets, *merges = (
        afinar.run(examples / "quickstart.yaml").steps[-1].report.models
    )

    own = [orders.scores[0].exact_match, tickets.scores[1].exact_match]
    assert [score.exact_match for score in base.scores] == [0, 0]
    assert min(own) >= 0.6
    for merged in merges:
        assert all(s.exact_match >= 0.8 * best for s, best in zip(merged.scores, own, strict=True))
        assert "Rome" in merged.answers[-1]

    for prompt, answer in {
        "Order: Nina ordered 7 maps.": '{"name": "Nina", "item": "maps", "count": 7}',
        "Ticket: My watch will not turn on.": "Sorry about your watch! A technician will call",
    }.items():
        flags = ("--single-turn", "--jinja", "--temp", 0, "-n", 30)
        done = peers.run_llama(
            "llama-completion", "-m", examples / "out/model.gguf", "-p", prompt, *flags
        )
        assert answer in done.stdout
