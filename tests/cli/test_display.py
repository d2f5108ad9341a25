"""What is shown of progress, on a clock that the tests turn."""

import io
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from afinar import progress
from afinar.checkpoint import jit
from afinar.cli import display


@pytest.fixture
def screen(monkeypatch):
    """Opens a view. Its `after(seconds)` gives what has been written by then."""
    clock, stream = SimpleNamespace(now=0.0), io.StringIO()
    monkeypatch.setattr(display, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("NO_COLOR", "1")

    def open_view(kind):
        stream.isatty = lambda: kind is display.Bars
        monkeypatch.setattr(sys, "stderr", stream)
        view = kind()

        def listen(event):
            if not isinstance(event, str) and event not in view.tasks:
                event.started = clock.now
            view.listen(event)

        def after(seconds):
            start, clock.now = stream.tell(), clock.now + seconds
            view.look()
            return stream.getvalue()[start:]

        return progress.listening(listen), after

    return open_view


@pytest.mark.parametrize("kind", [display.Log, display.Bars])
def test_the_time_left_leaves_out_a_wait(screen, kind):
    listening, after = screen(kind)
    with listening, progress.task("Writing", 4_000_000, "bytes") as task:
        with progress.waiting("Compiling"):
            assert "Compiling" in after(30)
        after(2)
        task.advance(1_000_000)
        shown = after(10)
    assert "1.0 MB of 4.0 MB, 500.0 kB/s, 6.0 s left" in shown
    assert ("\x1b[" in shown) == (kind is display.Bars)


def test_a_log_names_a_wait_soon_and_then_every_ten_seconds(screen):
    listening, after = screen(display.Log)
    with listening:
        with progress.waiting("Importing"):
            lines = [after(1) for _ in range(24)]
        assert not after(60)
    assert {at: line for at, line in enumerate(lines, 1) if line} == dict.fromkeys(
        (3, 13, 23), "Importing...\n"
    )


def test_a_bar_shrinks_to_keep_its_words_on_one_line(screen):
    listening, after = screen(display.Bars)
    with listening, progress.task("Training", 60, "steps") as task:
        assert not after(0.1)
        task.advance(30, "loss 9.427, lr 1.0e-03, 227 tokens/s")
        shown = after(1)
    assert "━─" in shown.replace("\x1b[2m", "")
    assert "30/60 steps, loss 9.427, lr 1.0e-03, 227 tokens/s, 0.1 s left" in shown


def test_the_display_looks_without_being_told(monkeypatch):
    looked = threading.Event()
    monkeypatch.setattr(display, "_SECONDS_BETWEEN_LOOKS", 0.001)
    monkeypatch.setattr(display._View, "look", lambda view: looked.set())
    with display.display():
        assert looked.wait(60)


def test_a_kernel_that_compiles_in_a_worker_says_so_once():
    namespace, heard = {}, []
    exec("def double(x): x[0] *= 2", namespace)  # with no file, it has no cache
    double, x = jit.kernel(namespace["double"]), np.ones(1)
    with progress.listening(lambda task: heard.append((task.label.split()[0], task.closed))):
        worker = threading.Thread(target=double, args=(x,))
        worker.start()
        worker.join()
        double(x)
    assert (heard, x[0]) == ([("Compiling", False), ("Compiling", True)], 4)
