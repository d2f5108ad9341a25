"""Fuzz parsers, and keep an input for each kind of failure.

Kernels are compiled with bounds checks. Memory is capped, and a case that takes too long counts as
a failure.
"""

import argparse
import faulthandler
import itertools
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

_MEMORY_BYTES, _CASE_SECONDS = 3 << 30, 10


class TooSlow(BaseException):
    """No handler for a library's errors must take it for one."""


def main():
    options = argparse.ArgumentParser("python -m tests.fuzzing", description=__doc__)
    options.add_argument("parsers", nargs="*", help="the default is all of them")
    options.add_argument("--minutes", type=float, default=2, help="of processor time, for each")
    options.add_argument("--first", type=int, default=0, help="the number of the first case")
    options.add_argument("--keep", type=Path, default=Path(tempfile.gettempdir(), "afinar-fuzzing"))
    given = options.parse_args()
    os.environ.update(NUMBA_BOUNDSCHECK="1", HF_HUB_OFFLINE="1")
    from tests.fuzzing.parsers import PARSERS

    if unknown := set(given.parsers) - PARSERS.keys():
        options.error(f"no parser {min(unknown)}; there are {', '.join(PARSERS)}")
    faulthandler.enable()
    _cap_memory()
    failures = [fuzz(name, given) for name in given.parsers or PARSERS]
    return any(failures)


def fuzz(name, given):
    from tests.fuzzing.parsers import Cases
    from tests.fuzzing.samples import write

    failures, read = set(), 0
    with tempfile.TemporaryDirectory() as root:
        cases = Cases(name, Path(root))
        for sample in cases.samples:  # which compiles the kernels
            cases.refusals(sample)
        started = time.process_time()
        for count, number in enumerate(itertools.count(given.first), 1):  # noqa: B007
            files = cases.damaged(number)
            try:
                _allow(_CASE_SECONDS)
                read += cases.refusals(files) < len(cases.parser.uses)
            except (Exception, TooSlow) as error:
                _allow(0)
                if (kind := _kind(error)) not in failures:
                    failures.add(kind)
                    kept = write(given.keep / f"{name}-{number}", files)
                    print(f"  {kept}: {kind}: {str(error)!a:.120}", flush=True)
            _allow(0)
            if (seconds := time.process_time() - started) > 60 * given.minutes:
                break
    summary = f"{count:,} cases in {seconds:.0f} s, {read / count:.0%} of them read"
    print(f"{name}: {summary}, {len(failures)} kinds of failure", flush=True)
    return failures


def _kind(error):
    """The error's type, and the last line of ours that it passed."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if "afinar" in Path(frame.filename).parts[-4:]] or frames
    place = "/".join(Path(ours[-1].filename).parts[-2:])
    return f"{type(error).__name__} at {place}:{ours[-1].lineno}"


def _cap_memory():
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))


def _allow(seconds):
    """Interrupt after so much processor time, where the system can. Zero is for ever."""

    def interrupt(*_):
        raise TooSlow

    if hasattr(signal, "setitimer"):
        signal.signal(signal.SIGPROF, interrupt)
        signal.setitimer(signal.ITIMER_PROF, seconds)


if __name__ == "__main__":
    sys.exit(main())
