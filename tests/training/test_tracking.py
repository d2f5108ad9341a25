"""Who hears of a run's steps: callbacks, and experiment trackers."""

import json
import socket
import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest

import afinar
from tests.support import rows


@pytest.fixture
def options(tmp_path):
    data = rows.uneven(tmp_path / "rows.jsonl", 4)
    return {"data": data, "output": tmp_path / "tuned", "rank": 2, "steps": 3, "batch_size": 2}


def logged(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def stand_in(monkeypatch, name):
    library = mock.MagicMock(__spec__=ModuleSpec(name, None))
    monkeypatch.setitem(sys.modules, name, library)
    return library


def test_a_callback_sees_each_step_and_can_end_the_run(base, options):
    seen = []
    callbacks = [lambda history: seen.append(history.losses[-1]), lambda h: h.steps == 2]
    report = afinar.train(base, **options, callbacks=callbacks)
    assert seen == [record["loss"] for record in logged(options["output"])]
    assert (len(seen), report.steps, report.stopped_early) == (2, 2, True)
    assert str(report).endswith("stopped early")


def test_trackio_holds_what_the_metrics_file_does(base, options, tmp_path, cli, monkeypatch):
    def no_network(_, address):
        calls.append(address)
        raise OSError("offline")

    calls = []
    monkeypatch.setattr(socket.socket, "connect", no_network)
    monkeypatch.setenv("TRACKIO_DIR", str(tmp_path / "trackio"))  # it is read on import
    monkeypatch.setenv("TRACKIO_PROJECT", "mine")
    flags = [word for name, v in options.items() for word in (f"--{name.replace('_', '-')}", v)]
    done = cli("train", base, *flags, "--validation-split", 0.3, "--report-to", "trackio", "--json")
    assert (done.json["steps"], calls) == (3, [])

    from trackio.sqlite_storage import SQLiteStorage

    held = SQLiteStorage.get_logs("mine", "tuned")
    assert [{k: v for k, v in row.items() if k != "timestamp"} for row in held] == logged(
        options["output"]
    )
    assert SQLiteStorage.get_run_config("mine", "tuned")["rank"] == 2


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_tracker_that_fails_on_the_way_costs_no_work(name, base, options, monkeypatch):
    library = stand_in(monkeypatch, name)
    run = library.init if name == "wandb" else library.start_run
    log = run.return_value.__enter__.return_value.log if name == "wandb" else library.log_metrics
    log.side_effect = [None, ConnectionError("no route")]
    assert afinar.train(base, **options, report_to=name).steps == 3
    records = logged(options["output"])[:2]
    assert [call.args[0] | call.kwargs for call in log.call_args_list] == records
    run.return_value.__exit__.assert_called_once()


def test_a_tracker_that_cannot_start_stops_the_run_before_a_step(base, options, monkeypatch):
    stand_in(monkeypatch, "wandb").init.side_effect = RuntimeError("no key")
    with pytest.raises(afinar.AfinarError, match="wandb cannot start a run: no key"):
        afinar.train(base, **options, report_to="wandb", callbacks=[pytest.fail])
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(afinar.InputError, match="pip install wandb"):
        afinar.train(base, **options, report_to="wandb")
