"""Run benchmark cases by name. Each module in cases/ lists its own in `CASES`."""

import argparse
import importlib
import pkgutil
from pathlib import Path

from benchmarks import cases
from benchmarks.harness import Setup, compare
from benchmarks.tools import ROOT, MissingTool

CASES = {
    name: case
    for module in pkgutil.iter_modules(cases.__path__)
    for name, case in importlib.import_module(f"{cases.__name__}.{module.name}").CASES.items()
}

parser = argparse.ArgumentParser("python -m benchmarks", description="Time afinar beside a peer.")
parser.add_argument("cases", nargs="+", choices=CASES, metavar="CASE", help=", ".join(CASES))
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--data", type=Path, help="the folder of public data that some cases need")
parser.add_argument("--work", type=Path, default=ROOT / "benchmarks" / "work")
parser.add_argument("--device", default="cpu", help="for the training cases: cpu or cuda")
parser.add_argument("--skip", nargs="+", default=[], help="leave out contenders with these words")
arguments = parser.parse_args()

setup = Setup(arguments.work.resolve(), arguments.data, arguments.device)
setup.work.mkdir(parents=True, exist_ok=True)
try:
    for name in arguments.cases:
        kept = [c for c in CASES[name](setup) if not any(w in c.label for w in arguments.skip)]
        compare(name, kept, setup, arguments.repeats)
except MissingTool as error:
    raise SystemExit(str(error)) from None
