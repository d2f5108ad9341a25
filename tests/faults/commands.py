"""Every way in which a command writes. Each fault is tried on each row."""

from dataclasses import dataclass

RECIPE = """version: 1
steps:
  both: {merge: {models: [base, tuned], method: linear}}
  last: {convert: {model: both, dtype: float16, output: out}}
"""


@dataclass(frozen=True)
class Writer:
    line: str
    """A word that starts with < is an input, and one that starts with > is the output."""
    outputs: tuple[str, ...] = ("out",)
    """What it writes: the output, then the files that go with it."""
    reads: str = "base"
    forced: bool = True
    """Whether it needs --force to replace its output, and so has a size known beforehand."""
    keeps: str | None = None
    """What it may leave for the next run's sake."""

    def words(self, inputs, outputs):
        places = {"<": inputs, ">": outputs}
        words = [places[w[0]] / w[1:] if w[0] in places else w for w in self.line.split()]
        return [*words, "--threads", 1]


_CALIBRATE = "--calibrate <rows.jsonl --calibration-tokens 32"

WRITERS = {
    "train": Writer(
        "train <base --data <rows.jsonl --rank 2 --steps 2 --checkpoint-every 1 -o >out",
        keeps="out.run",
    ),
    "train-by-rewards": Writer(
        "train <base --data <rows.jsonl --objective grpo --reward match --samples 2 --max-tokens 2 "
        "--rank 2 --steps 1 -o >out",
        keeps="out.run",
    ),
    "merge": Writer("merge <base <tuned --method linear --max-shard-size 200KB -o >out"),
    "merge-tuned": Writer(
        "merge <base <tuned --method linear --tune <rows.jsonl --steps 1 -o >out",
        ("out", "out.tuned.yaml"),
    ),
    "quantize": Writer(
        f"quantize <base --type q8_0 {_CALIBRATE} --save-imatrix --modelfile -o >out.gguf",
        ("out.gguf", "out.imatrix.gguf", "Modelfile"),
        keeps="out.gguf.afinar-calibration",
    ),
    "quantize-refined": Writer(
        "quantize <base --type q4_0 --self-calibrate --calibration-tokens 32 --max-length 16 "
        "--refine -o >out.gguf",
        ("out.gguf",),
        keeps="out.gguf.afinar-calibration",
    ),
    "prune": Writer("prune <base --sparsity 0.5 -o >out.safetensors", ("out.safetensors",)),
    "extract": Writer("extract <tuned --base <base --rank 2 -o >out"),
    "convert": Writer("convert <base -o >out.pt", ("out.pt",)),
    "predict": Writer(
        "predict <classifier --data <texts.jsonl -o >out.csv", ("out.csv",), reads="classifier"
    ),
    "generate": Writer(
        "generate <base --data <rows.jsonl --max-tokens 2 -o >out.csv",
        ("out.csv",),
        keeps="out.csv.run",
    ),
    "eval": Writer(
        "eval <base --data <rows.jsonl --metric match --max-tokens 2 -o >out.csv", ("out.csv",)
    ),
    "run": Writer("run <recipe.yaml -o >", keeps=".recipe.afinar.json"),
    "diff": Writer("diff <base <tuned --html >out.html", ("out.html",), forced=False),
    "sweep": Writer("sweep <base --types q8_0 --html >out.html", ("out.html",), forced=False),
}
