"""lm-evaluation-harness on local tasks, with our model class and with its own."""

import json

import pytest

import afinar
from tests.support import rows, tiny

pytestmark = pytest.mark.slow

WORDS = tiny.TEXT.split()
TASKS = {
    "multiple_choice": {
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": ["acc"],
    },
    "loglikelihood_rolling": {
        "doc_to_target": "{{question * 30}}",
        "metric_list": ["bits_per_byte"],
    },
    "generate_until": {
        "doc_to_target": "question",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 9, "do_sample": False},
        "metric_list": ["exact_match"],
    },
}


def test_a_lazy_merge_scores_as_its_saved_copy_does_in_transformers(
    fine_tunes, tmp_path, monkeypatch
):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    from afinar.harness import HarnessModel

    asked = [
        {"question": " ".join(WORDS[n : 2 * n + 3]), "choices": WORDS[n : n + 3], "label": n % 3}
        for n in range(8)
    ]
    data = rows.write(tmp_path / "rows.jsonl", asked)
    for kind, own in TASKS.items():
        task = {"task": kind, "output_type": kind, "doc_to_text": "question", "test_split": "test"}
        task |= {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        task |= own | {"metric_list": [{"metric": name} for name in own["metric_list"]]}
        (tmp_path / f"{kind}.yaml").write_text(json.dumps(task))
    merged = afinar.merge(fine_tunes[:2], method="linear")
    afinar.save(merged, tmp_path / "merged")

    def run(model):
        manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
        return lm_eval.simple_evaluate(
            model, tasks=[*TASKS], task_manager=manager, bootstrap_iters=0
        )

    ours, theirs = run(HarnessModel(merged)), run(HFLM(str(tmp_path / "merged"), device="cpu"))
    for kind, own in TASKS.items():
        key = f"{own['metric_list'][0]},none"
        assert ours["results"][kind][key] == pytest.approx(theirs["results"][kind][key], rel=1e-4)
    answers = [
        [row["resps"] for row in each["samples"]["generate_until"]] for each in (ours, theirs)
    ]
    assert answers[0] == answers[1]
