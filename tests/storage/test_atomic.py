import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import afinar
from afinar.checkpoint import Tensor
from afinar.storage import atomic
from tests.faults import disks
from tests.faults.disks import contents
from tests.support import tiny
from tests.support.arrays import assert_holds

OLD, NEW = {"old": np.ones(3)}, {"new": np.zeros(2)}


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_an_existing_output_needs_force(tmp_path, name):
    afinar.save(OLD, tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(afinar.InputError, match="Use --force"):
        afinar.save(NEW, tmp_path / name)
    afinar.save(NEW, tmp_path / name, force=True, dry_run=True)
    assert contents(tmp_path) == before

    afinar.save(NEW, tmp_path / name, force=True)
    assert contents(tmp_path).keys() == before.keys()
    assert_holds(load_file(next(tmp_path.rglob("*.safetensors"))), NEW)


@pytest.mark.parametrize("name", ["out", "out.pt"])
@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(28, "No space left"), afinar.AfinarError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_the_old_output_survives_a_failure_and_nothing_is_left(tmp_path, name, failure, raised):
    def fail(rows):
        raise failure

    afinar.save(OLD, tmp_path / name)
    before = contents(tmp_path)
    broken = NEW | {"broken": replace(Tensor.of(np.ones(1), "broken"), read=fail)}
    with pytest.raises(raised):
        afinar.save(broken, tmp_path / name, force=True)
    assert contents(tmp_path) == before


def test_old_shards_are_never_mixed_with_new_files(base, tmp_path):
    afinar.save(base, tmp_path / "out", max_shard_size="100KB")
    afinar.save(NEW, tmp_path / "out", force=True)
    assert sorted(path.name for path in tmp_path.rglob("*")) == [
        *("afinar.json", "model.safetensors", "out")
    ]


@pytest.mark.parametrize("extra", ["notes.txt", "runs/log"])
def test_force_refuses_a_folder_that_holds_anything_else(tmp_path, extra):
    afinar.save(OLD, tmp_path / "out")
    (tmp_path / "out" / extra).parent.mkdir(exist_ok=True)
    (tmp_path / "out" / extra).touch()
    with pytest.raises(afinar.InputError, match=f"not part of a model .{extra.split('/')[0]}"):
        afinar.save(NEW, tmp_path / "out", force=True)


def test_force_refuses_a_folder_without_weights_and_an_empty_one_needs_none(tmp_path):
    afinar.save(NEW, tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "README.md")
    with pytest.raises(afinar.InputError, match="not part of a model"):
        afinar.save(NEW, tmp_path, force=True)


def test_an_output_that_is_an_input_or_a_link_to_one_is_refused(base, tmp_path):
    model = shutil.copytree(base, tmp_path / "model")
    (tmp_path / "link").symlink_to(model)
    (tmp_path / "soft.safetensors").symlink_to(model / "model.safetensors")
    (tmp_path / "hard.safetensors").hardlink_to(model / "model.safetensors")
    names = ("model", "link", "model/../model", "model/model.safetensors", "", "absent/../model")
    for name in (*names, "soft.safetensors", "hard.safetensors"):
        with pytest.raises(afinar.InputError, match="is, or holds, the input"):
            afinar.convert(model, tmp_path / name, dtype="float16", force=True)
    assert_holds(tiny.weights(model), tiny.weights(base))


def test_a_link_to_an_old_output_keeps_pointing_at_the_new_one(tmp_path):
    afinar.save(OLD, tmp_path / "v1")
    (tmp_path / "latest").symlink_to("v1")
    afinar.save(NEW, tmp_path / "latest", force=True)
    assert (tmp_path / "latest").is_symlink()
    assert_holds(tiny.weights(tmp_path / "v1"), NEW)


def test_the_folder_that_is_checked_is_the_one_that_would_be_replaced(tmp_path):
    afinar.save(OLD, tmp_path / "out")
    (tmp_path / "out/README.md").mkdir()
    with pytest.raises(afinar.InputError, match="not part of a model"):
        afinar.save(NEW, tmp_path / "absent/../out", force=True)


def test_a_file_in_the_way_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(afinar.InputError, match="is a file, and the output is a folder"):
        afinar.save(NEW, tmp_path / "file", force=True)
    with pytest.raises(afinar.InputError, match="file is a file"):
        afinar.save(NEW, tmp_path / "file" / "deeper" / "out")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "out.npz")
    with pytest.raises(afinar.InputError, match="a device or a pipe"):
        afinar.save(NEW, tmp_path / "out.npz", force=True)


def test_a_mount_point_is_refused_beforehand(tmp_path, monkeypatch):
    monkeypatch.setattr(os.path, "ismount", lambda path: path == tmp_path.resolve())
    with pytest.raises(afinar.InputError, match="Name a folder in it"):
        afinar.save(NEW, tmp_path, dry_run=True)


def test_a_file_that_is_put_in_the_older_output_meanwhile_is_not_lost(tmp_path):
    afinar.save(OLD, tmp_path / "out")
    slow = replace(afinar.load(NEW), preparations=((tmp_path / "out/notes.txt").touch,))
    with pytest.raises(afinar.InputError, match=r"notes\.txt"):
        afinar.save(slow, tmp_path / "out", force=True)
    assert (tmp_path / "out/notes.txt").exists()


def test_folders_that_were_made_for_a_failed_output_are_removed(tmp_path):
    with pytest.raises(afinar.InputError, match="does not exist"):
        afinar.convert(tmp_path / "absent", tmp_path / "new/deeper/out")
    assert not contents(tmp_path)


def test_a_kill_while_a_dead_run_is_undone_loses_nothing_either(tmp_path):
    def claim(folder):
        with atomic.claim(folder / "graph"):
            pass

    older = {"graph": b"older", "data": b"older"}
    place = disks.restore(older, tmp_path / "first")
    paths = [place / name for name in ("graph", "data", "notes")]
    with (
        disks.as_a_kill_would_leave(place) as states,
        atomic.staged_together(paths, sync=False, force=True) as stagings,
    ):
        for staging in stagings:
            staging.write_bytes(b"newer")
    place = disks.restore([s for s in states if "graph" not in s][-1], tmp_path / "second")
    with disks.as_a_kill_would_leave(place) as states:
        claim(place)
    assert contents(place) == older
    for number, state in enumerate(states):
        claim(left := disks.restore(state, tmp_path / str(number)))
        assert disks.under(contents(left), "graph", "data", "notes") == older


def test_the_current_folder_is_not_taken_from_under_its_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (".", tmp_path):
        with pytest.raises(afinar.InputError, match="is the current folder"):
            afinar.save(NEW, name)
    assert tmp_path.samefile(".")


@pytest.mark.parametrize("name", ["loop", "loop/out"])
@pytest.mark.parametrize("dry_run", [False, True])
def test_a_loop_of_links_is_named(tmp_path, name, dry_run):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(afinar.InputError, match="round in a loop"):
        afinar.save(NEW, tmp_path / name, dry_run=dry_run)


@pytest.mark.skipif(os.name == "nt", reason="no modes")
@pytest.mark.parametrize(("name", "mode"), [("out", 0o700), ("out.pt", 0o600)])
def test_a_private_output_is_replaced_by_a_private_one(tmp_path, name, mode):
    afinar.save(OLD, tmp_path / name)
    (tmp_path / name).chmod(mode)
    afinar.save(NEW, tmp_path / name, force=True)
    assert (tmp_path / name).stat().st_mode & 0o777 == mode


@pytest.fixture
def another_disk(tmp_path):
    memory = Path("/dev/shm")
    if not os.access(memory, os.W_OK) or memory.stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("no second file system")
    with tempfile.TemporaryDirectory(dir=memory) as folder:
        yield Path(folder)


def test_a_link_to_another_disk_takes_an_output_but_no_file_beside_it(base, tmp_path, another_disk):
    link, real = tmp_path / "model.gguf", another_disk / "model.gguf"
    link.symlink_to(real)
    afinar.save(base, link)
    older = contents(another_disk)
    assert older["model.gguf"].startswith(b"GGUF")
    with pytest.raises(afinar.InputError, match=f"another disk, so Modelfile .* {real}"):
        afinar.save(base, link, modelfile=True, force=True)
    assert contents(another_disk) == older
    assert list(tmp_path.iterdir()) == [link]
