"""Answering the rows of a file into another."""

import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

from afinar import progress
from afinar.checkpoint import Json
from afinar.checkpoint.fingerprint import fingerprint
from afinar.data.chat import Chat
from afinar.data.contents import Row
from afinar.data.rows import Rows
from afinar.data.writing import write_records
from afinar.errors import InputError
from afinar.generation.jobs import Decoding, answer_rows, survey
from afinar.generation.journal import journal_of
from afinar.generation.prompts import with_system
from afinar.generation.reports import AnswerFile
from afinar.generation.text import Answerer, Completion
from afinar.nn.inference import InferencePlan
from afinar.storage import atomic
from afinar.storage.disk_space import check_disk_space
from afinar.wording import counted

_ADDED = [field.name for field in fields(Completion)]


@dataclass(frozen=True, kw_only=True)
class FileJob:
    """`GenerateOptions` describes most fields."""

    rows: Rows
    plan: InferencePlan
    chat: Chat
    decoding: Decoding
    system: str | None
    batch_size: int | None
    output: Path
    dry_run: bool
    force: bool
    sync: bool

    def run(self) -> AnswerFile:
        rows, plan = self.rows, self.plan
        inputs = [*rows.files, *plan.model.sources]
        atomic.check_destination(self.output, inputs, is_folder=False, force=self.force)
        # The rows are written again, and their answers are kept meanwhile.
        check_disk_space(self.output, 2 * sum(file.stat().st_size for file in rows.files))
        names, warnings = self._names()
        prompts = survey(self._asked(), self.chat, plan.config, self.decoding.max_tokens)
        width = plan.rows(self.batch_size, prompts.count, prompts.longest)
        report = AnswerFile(str(self.output), self.dry_run, len(rows), warnings)
        if self.dry_run:
            return report

        settings = {"model": fingerprint(plan.model), "prompts": prompts.fingerprint}
        decoding = asdict(self.decoding)
        settings |= {"dtype": plan.compute.name, **decoding.pop("sampling"), **decoding}
        with journal_of(self.output, settings, self.force) as journal:
            if done := set(journal.offsets):
                progress.say(f"Resuming after {counted(len(done), 'row')}")
            answerer, tokens = Answerer(plan.load(), self.chat, width), 0
            started = time.perf_counter()
            asked = self._asked()
            for row, answer in answer_rows(
                answerer, asked, len(rows), self.decoding, "Answering", done
            ):
                journal.add(row, answer)
                tokens += answer.tokens
            seconds = time.perf_counter() - started
            cut = sum(not journal[row].finished for row in range(len(rows)))
            records: Iterator[Json] = (
                {names.get(key, key): value for key, value in row.record.items()}
                | asdict(journal[i])
                for i, row in enumerate(rows)
            )
            write_records(
                self.output, [*names.values(), *_ADDED], records, sync=self.sync, force=self.force
            )
        if cut:
            warnings.append(f"{cut} of {counted(len(rows), 'answer')} reached the limit on tokens.")
        return replace(
            report,
            rows_resumed=len(done),
            rows_cut=cut,
            tokens=tokens,
            seconds=seconds,
            tokens_per_second=tokens / seconds,
        )

    def _asked(self) -> Iterator[Row]:
        return (with_system(row, self.system) for row in self.rows)

    def _names(self) -> tuple[dict[str, str], list[str]]:
        """Each input column's name in the output, and warnings."""
        columns, warnings = self.rows.columns, [*self.plan.model.warnings]
        warnings += self.rows.warnings
        names = {name: f"input_{name}" if name in _ADDED else name for name in columns}
        for old, new in names.items():
            if old != new and new in columns:
                raise InputError(f"{self.rows.name} has the columns {old} and {new}. Rename one.")
            if old != new:
                warnings.append(f"The output has a {old} of its own, so the input's is {new}.")
        return names, warnings
