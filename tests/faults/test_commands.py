"""Each fault on each command that writes. All the paths have spaces and accents."""

import contextvars
import dataclasses
import errno
import os
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

from afinar import progress
from afinar.api.commands import COMMANDS
from afinar.cli.command import command_named
from afinar.storage import atomic
from tests.faults import disks
from tests.faults.commands import RECIPE, WRITERS
from tests.faults.disks import contents, under
from tests.support import hub, rows, tiny
from tests.support.hub import TOKEN

pytestmark = pytest.mark.slow

ACCENTS = "año 1" + os.fsdecode(b" caf\xe9") * (sys.platform == "linux")
"""The second is not UTF-8, as no accent is to a process in an ASCII locale."""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs") / "in"
    for name, seed in {"base": 0, "tuned": 1}.items():
        tiny.save(tiny.tuned(tiny.model(num_hidden_layers=1), seed), folder / name)
    config = transformers.LlamaConfig(**tiny.SIZES | {"num_hidden_layers": 1})
    tiny.save(transformers.LlamaForSequenceClassification(config), folder / "classifier")
    for path in folder.glob("*/tokenizer_config.json"):  # as older transformers saved it
        path.write_text(path.read_text().replace("{", f'{{"use_auth_token": "{TOKEN}",', 1))
    rows.uneven(folder / "rows.jsonl", 5)
    rows.write(folder / "texts.jsonl", [{"text": "red"}, {"text": "blue"}])
    (folder / "recipe.yaml").write_text(RECIPE)
    return folder.rename(folder.with_name(f"{ACCENTS} in"))


@pytest.fixture(params=WRITERS)
def writer(request):
    return WRITERS[request.param]


@pytest.fixture
def place(writer, tmp_path):
    """The output's folder, with an older output in it, and a file of the user's."""
    older = dict.fromkeys(writer.outputs, b"older")
    if "out" in older:
        older |= {"out": None, "out/model.safetensors": b"older", "out/config.json": b"{}"}
    return disks.restore(older | {".out.partial": b"mine"}, tmp_path / f"{ACCENTS} out")


@pytest.fixture
def run(writer, inputs, place, cli, monkeypatch):
    """It also checks what holds however a run ends."""
    monkeypatch.setenv("HF_TOKEN", TOKEN)

    def run(*flags, force=True, into=place, source=inputs):
        before = contents(inputs)
        done = cli(*writer.words(source, into), *flags, *["--force"] * (force and writer.forced))
        assert contents(inputs) == before
        assert TOKEN not in done.out + done.err
        assert not [
            name for name, data in contents(into).items() if TOKEN.encode() in (data or b"")
        ]
        assert not list(into.rglob("*.afinar-tmp"))
        return done

    return run


@pytest.fixture
def work(place, monkeypatch):
    """The long tasks that were begun, each with whether the output was claimed by then."""
    begun, task = {}, progress.task

    def noting(label, total, *rest):
        if total and label != "Tokenizing":
            begun[label] = any(place.glob(".*.afinar-tmp/lock"))
        return task(label, total, *rest)

    monkeypatch.setattr(progress, "task", noting)
    return begun


def lasting(state, writer):
    return {path: data for path, data in state.items() if path.split("/")[0] != writer.keeps}


def test_every_command_that_writes_is_in_the_table():
    def writes(command):
        fields = (
            f for c in (command.options, *command.more_options) for f in dataclasses.fields(c)
        )
        return any(field.type in (Path, Path | None) for field in fields)  # inputs are InputPath

    listed = {writer.line.split()[0] for writer in WRITERS.values()}
    assert listed == {name for name in COMMANDS if writes(command_named(name))}


def test_a_kill_at_any_moment_leaves_the_older_output_or_the_new(
    writer, run, place, work, tmp_path
):
    older = contents(place)
    with disks.as_a_kill_would_leave(place) as states:
        assert run("--json").json
    assert work
    assert all(work.values())
    newer = lasting(contents(place), writer)
    assert {path.split("/")[0] for path in newer} == {*writer.outputs, ".out.partial"}
    assert b"older" not in newer.values()

    wholes, gaps = [under(state, *writer.outputs) for state in (older, newer)], []
    for number, state in enumerate(states):
        if writer.outputs[0] in state:
            assert under(state, *writer.outputs) in wholes
        else:
            gaps.append(state)
        left = disks.restore(state, tmp_path / str(number))
        for name in (*writer.outputs, writer.keeps or "out"):
            with atomic.claim(left / name):
                pass
        assert lasting(contents(left), writer) in ([older] if state in gaps else [older, newer])
    assert bool(gaps) == ("out" in writer.outputs or len(writer.outputs) > 1)

    if gaps:  # the next run finds the older output in its way
        left = disks.restore(gaps[-1], tmp_path / "gap")
        assert "already exists" in run(force=False, into=left).err
        assert lasting(contents(left), writer) == older
    messiest = max(states, key=lambda state: str(list(state)).count("afinar-tmp"))
    assert run(into=disks.restore(messiest, tmp_path / "again")).status == 0
    assert under(contents(tmp_path / "again"), *writer.outputs) == wholes[1]


def _fill():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("moment", "fault", "status", "message"),
    [
        ("writing", lambda: signal.raise_signal(signal.SIGINT), 130, "interrupted"),
        ("last rename", lambda: signal.raise_signal(signal.SIGTERM), 130, "interrupted"),
        ("writing", _fill, 1, "No space left on device. Free some space"),
    ],
    ids=["ctrl-c", "sigterm", "full-disk"],
)
def test_a_run_that_is_stopped_changes_nothing(writer, run, place, moment, fault, status, message):
    older, pending = contents(place), [fault]

    def strike(name, *arguments):
        is_last = name == "replace" and Path(arguments[1]) == place / writer.outputs[0]
        if pending and (name in ("pwrite", "fsync") if moment == "writing" else is_last):
            pending.pop()()

    with disks.before_calls(strike):
        done = run()
    assert (done.status, message in done.err) == (status, True), done.err
    assert lasting(contents(place), writer) == older


@pytest.mark.parametrize("writer", [w for w in WRITERS if WRITERS[w].forced], indirect=True)
def test_too_little_room_is_found_before_the_work(run, place, work, monkeypatch):
    older = contents(place)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=10**9, free=10))
    done = run()
    assert (done.status, "There is no room for" in done.err, work) == (1, True, {}), done.err
    assert contents(place) == older


@pytest.mark.parametrize("writer", ["quantize"], indirect=True)
def test_so_is_too_little_for_what_calibration_spills(run, work, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    monkeypatch.setattr(
        shutil, "disk_usage", lambda at: SimpleNamespace(total=1, free=10 if at == scratch else 1e9)
    )
    done = run()
    assert (done.status, "Set TMPDIR" in done.err, work) == (1, True, {}), done.err


def test_a_read_only_folder_is_found_before_the_work(run, place, work):
    older = contents(place)
    with disks.read_only(place):
        done = run()
    assert (done.status, "is read-only" in done.err, work) == (2, True, {}), done.err
    assert contents(place) == older


def test_a_second_run_stops_before_the_work_and_leaves_the_first_alone(
    writer, inputs, place, cli, work
):
    words = [*writer.words(inputs, place), *["--force"] * writer.forced]
    with atomic.staged(place / writer.outputs[0]) as first:
        (shutil.copytree if "out" in writer.outputs else shutil.copy)(
            place / writer.outputs[0], first
        )
        before = contents(place)
        done = contextvars.Context().run(cli, *words)  # which knows nothing of this claim
        assert contents(place) == before
    assert (done.status, "Another run is writing" in done.err, work) == (1, True, {}), done.err


def test_a_model_that_the_hub_does_not_give_is_explained(writer, inputs, place, cli, tmp_path):
    older, recipe = contents(place), tmp_path / "recipe.yaml"
    with hub.serving(tmp_path / "cache") as fake:
        for name, fake.fault, status, message in [
            ("owner/unknown", None, 2, "neither a path here nor a model"),
            ("owner/gated", None, 2, "is gated"),
            ("owner/model", "hanging up", 1, "is not cached"),
        ]:
            recipe.write_text(RECIPE.replace("base, tuned", f"{name}, {name}"))
            instead = {inputs / writer.reads: name, inputs / "recipe.yaml": recipe}
            words = (instead.get(word, word) for word in writer.words(inputs, place))
            done = cli(*words, *["--force"] * writer.forced)
            assert (done.status, message in done.err) == (status, True), done.err
    assert contents(place) == older


def _overwrite(path):
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))


CHANGES = {
    "overwritten": _overwrite,
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "replaced": lambda path: Path(shutil.copy(path, path.with_name("copy"))).replace(path),
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_input_that_changes_during_the_run_is_an_error(
    writer, run, inputs, place, tmp_path, change
):
    source = shutil.copytree(inputs, tmp_path / "own")
    weights = source / writer.reads / "model.safetensors"
    older, pending = contents(place), [CHANGES[change]]
    data_start = 8 + int.from_bytes(weights.read_bytes()[:8], "little")

    def strike(name, descriptor, buffers, offset):
        if (
            pending
            and offset > data_start
            and os.path.samestat(os.fstat(descriptor), weights.stat())
        ):
            pending.pop()(weights)

    with disks.before_calls(strike, ["preadv"]):
        done = run(source=source)
    assert (done.status, f"{weights} changed while" in done.err) == (2, True), done.err
    assert contents(place) == older


@pytest.mark.parametrize("writer", ["predict"], indirect=True)
def test_predictions_never_go_beside_other_rows(run, inputs, place, tmp_path, monkeypatch):
    source, task = shutil.copytree(inputs, tmp_path / "own"), progress.task

    def reorder(label, total, *rest):
        if total and label != "Tokenizing":
            rows.write(source / "texts.jsonl", [{"text": "blue"}, {"text": "red"}])
        return task(label, total, *rest)

    monkeypatch.setattr(progress, "task", reorder)
    assert "texts.jsonl changed while" in run(source=source).err
    assert (place / "out.csv").read_bytes() == b"older"
