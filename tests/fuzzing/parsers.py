"""Each parser that we wrote: its samples, and what a user would do with such files."""

import json
import random
import re
import shutil
import warnings
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import afinar
from afinar.data.rows import Columns, read_rows
from afinar.generation.journal import journal_of, journal_path
from afinar.merging.mergekit.plan import read_plan
from afinar.quantization import BenchmarkSuite
from afinar.recipe.parsing import read_recipe
from tests.fuzzing import mutation, samples


@dataclass(frozen=True)
class Parser:
    samples: Callable[[Path], None]
    """Fills a folder with a folder for each sample. One named `base` stays as it is."""
    uses: tuple[Callable[[Path], object], ...]
    """Each takes a sample's folder, and may write beside it."""
    damages: str = "."
    """A pattern for the names of the files to damage."""
    changes: tuple[int, ...] = (1, 1, 1, 2, 3)
    """How many a case may make."""


def _model(folder):
    is_folder = (folder / "config.json").exists() or (folder / "adapter_config.json").exists()
    return folder if is_folder else next(folder.glob("model.*"))


def _read_all(model):
    for name, tensor in model.items():
        for rows in tensor.tiles():
            assert tensor.stored(rows).shape == (rows.stop - rows.start, tensor.width), name
    return list(model.files.values())


def read(folder):
    _read_all(afinar.load(_model(folder)))


def inspect(folder):
    afinar.inspect(_model(folder))


def compare(folder):
    afinar.diff(_model(folder), _language_model(), values=False)


def merge(folder):
    merged = afinar.merge([_model(folder), _language_model()], method="linear")
    afinar.save(merged, folder.with_name("out"), dry_run=True)


def plan(name, folder, **options):
    afinar.convert(_model(folder), folder.with_name(name), dry_run=True, **options)


def copy(folder):
    """What is written in the input's own format must be readable in its turn."""
    output = folder.with_name(f"copy{_model(folder).suffix}")
    afinar.save(_model(folder), output, force=True, sync=False)
    _read_all(afinar.load(output))


def quantize_with(folder):
    path, types = next(folder.iterdir()), [r"blk\.0\.ffn_up=q4_0", "attn_[qkvo]|ffn_[gud]=q8_0"]
    _read_all(afinar.quantize(_language_model(), "q4_0", imatrix=path, tensor_type=types))


def resume(folder):
    import torch

    from afinar.training import Checkpoints, Validation, fit

    module = torch.nn.Linear(1, 1, bias=False)
    fit(
        module,
        lambda step: step,
        lambda module, _: module.weight.sum(),
        optimizer=afinar.optim.optimizer("adam", module, lr=0.5),
        steps=3,
        validation=Validation(lambda module: -module.weight.sum(), every=2, keep_best=True),
        checkpoints=Checkpoints(folder, resume=True, settings={"lr": 0.5}),
    )


def rank_suite(folder):
    suite = BenchmarkSuite.from_json((folder / "suite.json").read_text("utf-8", "replace"))
    return suite.sorted_by_quality(), suite.to_json()


def step_scheduler(folder):
    try:
        state = json.loads((folder / "scheduler.json").read_bytes())
    except ValueError:  # the caller parses it
        return
    scheduler = afinar.optim.Scheduler(afinar.optim.step_decay(1.0, 0.0, 2, 0.5, warmup_steps=2))
    scheduler.load_state_dict(state)
    assert 0 <= scheduler.get_lr() <= 1


def resume_answers(folder):
    kept = journal_path(folder.with_name("out.jsonl"))
    samples.write(kept.parent, {kept.name: (folder / kept.name).read_bytes()})
    with journal_of(folder.with_name("out.jsonl"), {"seed": 0}, force=False) as journal:
        return [journal[row] for row in journal.offsets]


def rows(columns, folder):
    for row in read_rows(next(folder.iterdir()), columns):
        texts = [row.text, row.label or "", *(message["content"] for message in row.messages)]
        "".join(texts).encode()  # as a tokenizer will


_language_model = cache(samples.language_model)
_TO_GGUF = partial(plan, "out.gguf")
_FILE = (read, inspect, partial(plan, "out.safetensors"))
_ROWS = tuple(partial(rows, Columns(task)) for task in ("generate", "classify", "predict"))
_PAIRS = Columns(alternatives=("chosen", "rejected"))
_CHATS = Columns(), Columns(asks=True), _PAIRS, replace(_PAIRS, verdicts=True)

PARSERS = {
    "safetensors": Parser(samples.safetensors_files, (*_FILE, partial(plan, "out.pt"))),
    "quantized": Parser(samples.quantized_folders, _FILE),
    "folder": Parser(samples.folders, (*_FILE, compare, merge), r"\.(json|txt)"),
    "gguf": Parser(samples.gguf_files, (read, inspect, _TO_GGUF)),
    "gguf-export": Parser(
        samples.folders_for_gguf, (partial(_TO_GGUF, modelfile=True),), r"\.(json|txt)"
    ),
    "families": Parser(samples.families, (_TO_GGUF, partial(plan, "out")), r"^config\.json|\.gguf"),
    "sentencepiece": Parser(samples.sentencepiece_folder, (_TO_GGUF,), r"\.model"),
    "adapter": Parser(samples.adapters, (read, inspect, partial(_TO_GGUF, as_adapter=True))),
    "pytorch": Parser(samples.pytorch_files, _FILE),
    "npz": Parser(samples.npz_files, _FILE),
    "onnx": Parser(samples.onnx_files, (read, inspect, copy), r"\.onnx"),
    # h5py can crash when it edits a file that an earlier change has damaged.
    "keras": Parser(samples.keras_files, (read, inspect, copy), changes=(1,)),
    "torsh": Parser(samples.torsh_file, _FILE),
    "imatrix": Parser(samples.imatrix_files, (quantize_with,)),
    "recipe": Parser(
        samples.recipes, (lambda folder: read_recipe(folder / "recipe.yaml", folder),), r"\.yaml"
    ),
    "mergekit": Parser(
        samples.mergekit_configurations, (lambda folder: read_plan(folder / "merge.yaml"),)
    ),
    "checkpoint": Parser(samples.training_checkpoint, (resume,)),
    "states": Parser(samples.saved_states, (rank_suite, step_scheduler)),
    "json-rows": Parser(samples.json_datasets, _ROWS),
    "chat-rows": Parser(samples.chat_datasets, tuple(partial(rows, each) for each in _CHATS)),
    "answers": Parser(samples.answer_journals, (resume_answers,)),
    "text-rows": Parser(samples.text_datasets, _ROWS),
}


class Cases:
    """A parser's damaged inputs. Each follows from its number alone."""

    def __init__(self, name, root):
        self.parser, self.folder = PARSERS[name], root / "case"
        self.parser.samples(root)
        folders = sorted(folder for folder in root.iterdir() if folder.name != "base")
        self.samples = [{f.name: f.read_bytes() for f in sorted(at.iterdir())} for at in folders]

    def damaged(self, number):
        chance = random.Random(number)
        files = dict(self.samples[number % len(self.samples)])
        names = [name for name in files if re.search(self.parser.damages, name)]
        for name in chance.choices(names, k=chance.choice(self.parser.changes)):
            files[name] = mutation.mutated(chance, name, files[name])
        return files

    def refusals(self, files):
        """How many uses end in our own error. Any other error, or a warning, is raised."""
        shutil.rmtree(self.folder, ignore_errors=True)
        samples.write(self.folder, files)
        count = 0
        for use in self.parser.uses:
            try:
                with _strictly():
                    use(self.folder)
            except afinar.AfinarError:
                count += 1
        return count


@contextmanager
def _strictly():
    with warnings.catch_warnings(), afinar.use_threads(1):
        warnings.simplefilter("error")
        yield
