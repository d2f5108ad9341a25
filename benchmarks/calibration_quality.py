"""Size against KL divergence, for calibrated files from afinar and from llama.cpp.

Run `python -m benchmarks.calibration_quality MODEL CALIBRATION TEXT...`. Both tools calibrate on
the same first tokens of CALIBRATION, and llama-perplexity judges each file on each TEXT. All that
is made stays in the work folder, and is not made again.
"""

import argparse
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import afinar
from afinar.checkpoint.scheduler import thread_count, use_threads
from afinar.nn.loading import load_tokenizer
from benchmarks.quantize_quality import run
from benchmarks.tools import ROOT

WINDOW, CALIBRATION_WINDOWS = 512, 32
SERIES = {
    "llama": ("llama-quantize --imatrix", "#888888", "s"),
    "afinar": ("afinar --calibrate", "#1f77b4", "o"),
    "own": ("afinar --self-calibrate", "#2ca02c", "^"),
    "refined": ("afinar --self-calibrate --refine", "#9467bd", "v"),
    "budget": ("afinar --calibrate --target-size", "#d62728", "D"),
}


@dataclass(frozen=True)
class Bench:
    model: str
    calibration: Path
    work: Path

    @staticmethod
    def of(model: str, calibration: Path, work: Path | None) -> "Bench":
        work = work or ROOT / "benchmarks" / "work" / f"{Path(model).name}-{calibration.stem}"
        work.mkdir(parents=True, exist_ok=True)
        return Bench(model, calibration, work)

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        path = self.work / name
        if not path.exists():
            make(unfinished := path.with_stem("unfinished-" + path.stem))
            unfinished.rename(path)
        return path

    def llama(self, program: str, model: Path, *words: object) -> str:
        return run(program, "-m", model, "-c", WINDOW, "-t", thread_count(), *words)

    def exact(self) -> Path:
        return self.made("exact.gguf", lambda to: afinar.convert(self.model, to, dtype="float16"))

    def imatrix(self) -> Path:
        words = "-f", self.calibration, "--chunks", CALIBRATION_WINDOWS, "--no-ppl", "-o"
        return self.made(
            "imatrix.gguf", lambda to: self.llama("llama-imatrix", self.exact(), *words, to)
        )

    def opening(self) -> Path:
        """The text that llama-imatrix reads. afinar would take its windows from all of the file."""

        def make(to: Path) -> None:
            tokenizer = load_tokenizer(afinar.load(self.model))
            tokens = tokenizer.encode(self.calibration.read_text(), verbose=False)
            to.write_text(tokenizer.decode(tokens[: CALIBRATION_WINDOWS * (WINDOW - 1)]))

        return self.made("opening.txt", make)

    def file(self, series: str, preset: str) -> Path:
        def make(to: Path) -> object:
            if series == "llama":
                words = self.imatrix(), self.exact(), to, preset, thread_count()
                return run("llama-quantize", "--imatrix", *words)
            sample = {"calibrate": self.opening()}
            if series in ("own", "refined"):
                sample = {"self_calibrate": True, "refine": series == "refined"}
            model = afinar.quantize(self.model, preset, **sample)
            if series == "budget":
                size = afinar.save(model, to, dry_run=True, force=True).size_bytes
                model = afinar.quantize(self.model, target_size=size, calibrate=self.opening())
            return afinar.save(model, to, force=True)

        return self.made(f"{series}-{preset}.gguf", make)

    def divergence(self, file: Path, text: Path, windows: int) -> tuple[float, float]:
        """The mean, and its standard error."""

        def record(to: Path) -> None:
            words = "-f", self.as_text(text), "--chunks", windows, "--kl-divergence-base", to
            self.llama("llama-perplexity", self.exact(), *words)

        sample = f"{text.stem}-{windows}"
        words = "--kl-divergence-base", self.made(f"{sample}.logits", record), "--kl-divergence"
        printed = self.made(
            f"{file.stem}.{sample}.kl",
            lambda to: to.write_text(self.llama("llama-perplexity", file, *words)),
        )
        [found] = re.findall(r"Mean\s+KLD:\s+(\S+) ±\s+(\S+)", printed.read_text(errors="replace"))
        return float(found[0]), float(found[1])

    def as_text(self, path: Path) -> Path:
        if path.suffix != ".jsonl":
            return path
        rows = ("\n".join(json.loads(line).values()) for line in path.read_text().splitlines())
        return self.made(f"{path.stem}.txt", lambda to: to.write_text("\n\n".join(rows)))


def plot(points: dict[str, dict[str, tuple[float, float]]], title: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "afinar"})
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="File size, MB", ylabel="Mean KL divergence")
    for series, own in points.items():
        label, colour, marker = SERIES[series]
        axes.semilogy(
            *zip(*sorted(own.values()), strict=True), marker=marker, c=colour, label=label
        )
    for preset, point in points["llama"].items():
        axes.annotate(preset, point, (6, 4), textcoords="offset points", size=8)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.08)
    axes.grid(which="both", alpha=0.2)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("texts", nargs="*", type=Path, help="text, or JSON rows to join into one")
    parser.add_argument("--presets", nargs="+", default=["q4_0", "q4_k_m"])
    parser.add_argument("--own", nargs="+", help="presets to calibrate on the model's own text")
    parser.add_argument("--refined", nargs="+", help="presets to refine on it too")
    parser.add_argument("--budgets", nargs="+", help="presets whose sizes to aim for")
    parser.add_argument("--windows", type=int, default=8, help="how many of each text to judge on")
    parser.add_argument("--plot", type=Path, help="an image of the results on the first text")
    parser.add_argument("--work", type=Path, help="a folder for this model and calibration alone")
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()
    bench = Bench.of(given.model, given.calibration, given.work)
    bench.exact()
    bench.opening()
    if not given.texts:  # the timings in cases/ start from these two
        return

    print(f"| preset | made by | MB | {' | '.join(text.stem for text in given.texts)} |")
    print("|---|---" + "|--:" * (1 + len(given.texts)) + "|")
    wanted = {"llama": given.presets, "afinar": given.presets}
    wanted |= {"own": given.own, "refined": given.refined, "budget": given.budgets}
    points = {series: {} for series, presets in wanted.items() if presets}
    with use_threads(given.threads):
        for series, own in points.items():
            for preset in wanted[series]:
                file = bench.file(series, preset)
                size = file.stat().st_size / 1e6
                results = [bench.divergence(file, text, given.windows) for text in given.texts]
                own[preset] = size, results[0][0]
                cells = " | ".join(f"{mean:.5f} ± {error:.5f}" for mean, error in results)
                print(f"| {preset} | {SERIES[series][0]} | {size:.2f} | {cells} |", flush=True)
    if given.plot:
        plot(points, f"{Path(given.model).name} on {given.texts[0].stem}", given.plot)


if __name__ == "__main__":
    main()
